//! Notes the keys and brackets of a line while it is validated, and looks keys up by hash.
//!
//! The index holds offsets, not references, so a line can own it. Nothing depends on
//! `type`, which may be the last key.

use std::cell::RefCell;
use std::mem;

use super::block::{LEN, positions};
use super::{Json, walk};

/// The first marks are the slots of a hash table. The line's own opening bracket follows them.
const SLOTS: usize = 32;
/// Keeps the index small whatever the line holds. Larger lines are walked.
const MAX_MARKS: usize = 16 * 1024;
/// The length of a new buffer. Only those that have not grown are used again.
const SPARE_LEN: usize = 256;
const MAX_SPARES: usize = 8;
/// Added to the number of an open bracket if it is square.
const ARRAY: usize = 1 << 15;

thread_local! {
    /// Dropped lines' buffers. To share one among lines would cost each two atomic operations.
    static SPARES: RefCell<Vec<Box<[Mark]>>> = const { RefCell::new(Vec::new()) };
}

/// A slot, a bracket or a key.
#[derive(Clone, Copy, Default)]
struct Mark {
    /// Its offset in the line. The decoder's limit keeps that within 32 bits.
    at: u32,
    /// The number of an opening bracket's closing one, or of a key's object.
    link: u16,
    /// A slot's last key, a key's forerunner in its slot, or a bracket's container.
    earlier: u16,
}

/// The marks of one line, in the order of its text. Stale ones may follow them.
#[derive(Default)]
pub(crate) struct Index(Box<[Mark]>);

impl Index {
    #[inline(always)]
    fn starting_with(marks: &[Mark]) -> Self {
        let spare = SPARES.try_with(|spares| spares.borrow_mut().pop()).ok().flatten();
        let mut buffer = spare.unwrap_or_else(|| [Mark::default(); SPARE_LEN].into());
        buffer[..marks.len()].copy_from_slice(marks);
        Self(buffer)
    }

    /// `line` must be the text that was indexed.
    #[inline]
    pub(crate) fn json<'a>(&'a self, line: &'a [u8]) -> Json<'a> {
        Json { raw: line, node: Node { marks: &self.0, number: SLOTS } }
    }
}

impl Clone for Index {
    fn clone(&self) -> Self {
        match self.0.get(SLOTS) {
            Some(root) if self.0.len() == SPARE_LEN => {
                Self::starting_with(&self.0[..=root.link.into()])
            }
            _ => Self(self.0.clone()),
        }
    }
}

impl Drop for Index {
    #[inline]
    fn drop(&mut self) {
        _ = SPARES.try_with(|spares| {
            if self.0.len() == SPARE_LEN && spares.borrow().len() < MAX_SPARES {
                spares.borrow_mut().push(mem::take(&mut self.0));
            }
        });
    }
}

/// The slot of a key, by its first bytes with the quotes and the number of its object.
#[inline(always)]
fn slot(head: [u8; 4], object: usize) -> usize {
    ((u32::from_le_bytes(head).wrapping_mul(0x9e37_79b1) >> 27) as usize + object) % SLOTS
}

/// Fills an index, and checks that brackets match.
pub(super) struct Writer {
    pub(super) index: Index,
    pub(super) len: usize,
    /// The innermost open bracket.
    container: usize,
}

impl Writer {
    #[inline(always)]
    pub(super) fn new() -> Self {
        let index = Index::starting_with(&[Mark::default(); SLOTS]);
        Self { index, len: SLOTS, container: ARRAY }
    }

    /// Takes the block that `text` starts with, at `start` in its line. Gives those of its
    /// `children` that are keys, and its bytes up to the end of the outermost container.
    #[inline(always)]
    pub(super) fn write(
        &mut self,
        text: &[u8],
        start: usize,
        mut brackets: u64,
        mut children: u64,
    ) -> Option<(u64, u64)> {
        if self.len + LEN > self.index.0.len() {
            self.index.0 = (self.index.0.len() < MAX_MARKS).then(|| self.index.0.repeat(2))?.into();
        }
        let (marks, mut keys) = (&mut *self.index.0, 0);
        let offset = |at: usize| (start + at) as u32;
        loop {
            let up_to_bracket = brackets ^ brackets.wrapping_sub(1);
            let link = self.container as u16;
            if self.container < ARRAY {
                keys |= children & up_to_bracket;
                for at in positions(children & up_to_bracket) {
                    let slot = slot(*text.get(at..at + 4)?.first_chunk()?, self.container);
                    let earlier = mem::replace(&mut marks.get_mut(slot)?.earlier, self.len as u16);
                    *marks.get_mut(self.len)? = Mark { at: offset(at), link, earlier };
                    self.len += 1;
                }
            }
            let Some(at) = positions(brackets).next() else { return Some((keys, u64::MAX)) };
            (brackets, children) = (brackets & !up_to_bracket, children & !up_to_bracket);
            *marks.get_mut(self.len)? = Mark { at: offset(at), link: 0, earlier: link };
            let bracket = *text.get(at)?;
            let kind = if let b'[' | b']' = bracket { ARRAY } else { 0 };
            if let b'{' | b'[' = bracket {
                self.container = self.len + kind;
            } else {
                // A bracket of the wrong kind gives a number that no mark has.
                let opener = marks.get_mut(self.container ^ kind)?;
                (opener.link, self.container) = (self.len as u16, opener.earlier.into());
            }
            self.len += 1;
            if self.container == ARRAY {
                return Some((keys, up_to_bracket));
            }
        }
    }

    pub(super) fn is_closed(&self) -> bool {
        self.container == ARRAY
    }
}

/// A place in an index. A value that has none has no marks.
#[derive(Clone, Copy, Default)]
pub(super) struct Node<'a> {
    marks: &'a [Mark],
    number: usize,
}

impl<'a> Node<'a> {
    #[inline(always)]
    pub(super) fn can_find(self, key: &str) -> bool {
        self.marks.len() > SLOTS && key.len() >= 2 && key.bytes().all(|byte| byte != b'"')
    }

    /// The last member named `key` in the container `raw`, which opens here.
    #[inline(always)]
    pub(super) fn find(self, raw: &'a [u8], key: &[u8]) -> Option<Json<'a>> {
        let head = [b'"', *key.first()?, *key.get(1)?, *key.get(2).unwrap_or(&b'"')];
        let origin = self.marks.get(self.number)?.at;
        let mut mark = self.marks.get(slot(head, self.number))?;
        while mark.earlier != 0 {
            let number = usize::from(mark.earlier);
            mark = self.marks.get(number)?;
            if usize::from(mark.link) == self.number
                && let Some(name) = raw.get((mark.at - origin) as usize + 1..)
                && let Some([b'"', rest @ ..]) = name.strip_prefix(key)
            {
                let (text, next) = (walk::after_colon(rest)?, self.marks.get(number + 1)?);
                if usize::from(next.link) > number {
                    return Self { number: number + 1, ..self }.container(text);
                }
                let len = (next.at - origin) as usize - (raw.len() - text.len());
                let value = text.get(..len)?.trim_ascii_end();
                let value = value.strip_suffix(b",").unwrap_or(value);
                return Some(Json::unindexed(value.trim_ascii_end()));
            }
        }
        None
    }

    /// The container that opens here, and that `text` starts with.
    #[inline(always)]
    fn container(self, text: &'a [u8]) -> Option<Json<'a>> {
        let opener = self.marks.get(self.number)?;
        let len = self.marks.get(usize::from(opener.link))?.at - opener.at;
        Some(Json { raw: text.get(..=len as usize)?, node: self })
    }

    /// Moves past the marks of the next child, whose value `text` starts with.
    /// Gives the value if it is a container.
    #[inline(always)]
    pub(super) fn step(&mut self, text: &'a [u8], has_key: bool) -> Option<Json<'a>> {
        self.number += usize::from(has_key);
        text.first().filter(|byte| matches!(byte, b'{' | b'['))?;
        let opener = Self { number: self.number + 1, ..*self };
        self.number = self.marks.get(opener.number)?.link.into();
        opener.container(text)
    }
}
