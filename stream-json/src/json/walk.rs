//! Finds where things end by strings and brackets alone. It validates nothing.

use fearless_simd::{Level, dispatch};

use super::block::{LEN, Strings, positions};

/// How far a container has been read. It may come in pieces.
#[derive(Debug, Default)]
pub(crate) struct Walk {
    /// How many brackets are open.
    pub(crate) depth: usize,
    strings: Strings,
}

impl Walk {
    /// Finds the bracket that closes the container, or before it a `byte` that `stops`.
    /// That is given the position, and the depth there unless it lies in a string.
    #[inline(always)]
    pub(crate) fn find(
        &mut self,
        text: &[u8],
        byte: u8,
        mut stops: impl FnMut(usize, Option<usize>) -> bool,
    ) -> Option<usize> {
        dispatch!(Level::new(), simd => {
            for start in (0..text.len()).step_by(LEN) {
                let block = self.strings.read(simd, &text[start..]);
                let (outside, [openers, closers]) = (!block.inside, block.brackets());
                let wanted = block.equal(byte);
                for at in positions(openers | closers | wanted) {
                    let is = |mask: u64| mask >> at & 1 == 1;
                    self.depth = self.depth + usize::from(is(openers)) - usize::from(is(closers));
                    let depth = is(outside).then_some(self.depth);
                    if self.depth == 0 || is(wanted) && stops(start + at, depth) {
                        return Some(start + at);
                    }
                }
            }
            None
        })
    }
}

/// Whether the valid JSON `text` nests deeper than `limit`.
pub(super) fn is_deeper(text: &[u8], limit: usize) -> bool {
    let find = |opener| Walk::default().find(text, opener, |_, depth| depth > Some(limit));
    matches!(text, [b'{' | b'[', ..]) && b"{[".iter().any(|&it| find(it) != Some(text.len() - 1))
}

/// The part of a child that `text` starts with, up to a `separator` or its parent's end.
pub(super) fn until(text: &[u8], separator: u8) -> Option<&[u8]> {
    let mut walk = Walk { depth: 1, ..Walk::default() };
    Some(text[..walk.find(text, separator, |_, depth| depth == Some(1))?].trim_ascii_end())
}

/// The text after a colon and the space around it.
#[inline(always)]
pub(super) fn after_colon(text: &[u8]) -> Option<&[u8]> {
    match text {
        [b':', b'!'..=0xff, ..] => text.get(1..),
        _ => Some(text.trim_ascii_start().get(1..)?.trim_ascii_start()),
    }
}
