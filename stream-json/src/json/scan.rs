//! Validates and indexes JSON in one pass.
//!
//! Which token may follow which is checked for a whole block at once, by its masks.
//! Only keys, brackets, rare escapes, numbers and literals are visited one by one.

use fearless_simd::Simd;
use serde::de::IgnoredAny;

use super::block::{LEN, Strings, positions};
use super::index::{Index, Writer};
use super::{MAX_DEPTH, walk};

/// The length and the index of the container that `text` starts with. If it is to be `COMPACT`,
/// as Claude Code writes it, it must lie on one line, and may be refused for a space.
///
/// `None` if it is not valid or not UTF-8, but also if it can have no index.
#[inline(always)]
pub(crate) fn scan<const COMPACT: bool>(simd: impl Simd, text: &[u8]) -> Option<(usize, Index)> {
    text.first().filter(|byte| matches!(byte, b'{' | b'['))?;
    let (mut strings, mut writer) = (Strings::default(), Writer::new());
    // What one block carries into the next. The text starts as a value after a colon does.
    let (mut to_value, mut to_child, mut in_bare, mut in_key) = (1, 0, 0, false);
    let (mut not_ascii, mut later, mut ahead) = (0, text, strings.read(simd, text));
    let len = loop {
        let (start, rest) = (text.len() - later.len(), later);
        // Finding strings is slow to give its answer, so it runs one block ahead.
        later = rest.get(LEN..).or((!rest.is_empty()).then_some(&[]))?;
        let block = std::mem::replace(&mut ahead, strings.read(simd, later));
        let (quotes, inside, controls) = (block.quotes, block.inside, block.below(b' '));
        not_ascii |= !block.below(0x80);
        if block.escaped != 0 {
            let mut rare = positions(block.escaped & !(block.equal(b'"') | block.equal(b'n')));
            rare.try_for_each(|at| escape(rest.get(at..)?))?;
        }
        // Most of a long text needs no more.
        if inside == u64::MAX && quotes | controls == 0 && !in_key {
            continue;
        }
        let outside = !(inside | quotes);
        let breaks = block.equal(b'\n') | block.equal(b'\r') | block.equal(b'\t');
        let spaces = if COMPACT { 0 } else { (block.equal(b' ') | breaks) & outside };
        let (colons, commas) = (block.equal(b':') & outside, block.equal(b',') & outside);
        let [openers, closers] = block.brackets();
        // Numbers, literals, and whatever has no place in JSON.
        let bare = outside & !(openers | closers | commas | colons | spaces);
        let scalars = bare & !after(bare, 0, &mut in_bare);

        // A value or a key starts exactly where one is due.
        let children = after(openers | commas, spaces, &mut to_child) & !closers;
        let due = after(colons | commas, spaces, &mut to_value) | children;
        let faults = due ^ (quotes & inside | openers | scalars) | controls & !spaces;

        // A key is a string, and colons follow keys and nothing else. Lookups compare a key's
        // bytes, so it may have no escape.
        let (keys, within) = writer.write(rest, start, openers | closers, children)?;
        let key_bytes = !(outside | block.escaped) | spaces;
        let (sum, overflows) = key_bytes.overflowing_add(keys | u64::from(in_key));
        in_key = overflows;

        ((faults | sum & !key_bytes ^ colons) & within == 0).then_some(())?;
        for at in positions(scalars & within) {
            scalar(rest.get(at..)?)?;
        }
        if writer.is_closed() {
            break start + within.count_ones() as usize;
        }
    };
    let is_valid = (not_ascii == 0 || simdutf8::basic::from_utf8(&text[..len]).is_ok())
        && (writer.len < MAX_DEPTH || !walk::is_deeper(&text[..len], MAX_DEPTH));
    is_valid.then_some((len, writer.index))
}

/// The first byte after each of `tokens` that is no space. A bit that is added at the start of
/// a run clears the run, and lands on the byte after it.
#[inline(always)]
fn after(tokens: u64, spaces: u64, carry: &mut u64) -> u64 {
    let (sum, overflows) = (tokens << 1 | *carry).overflowing_add(spaces);
    *carry = tokens >> 63 | u64::from(overflows);
    sum & !spaces
}

/// What follows a backslash.
#[inline(always)]
fn escape(text: &[u8]) -> Option<()> {
    match text {
        [b'n' | b't' | b'"' | b'\\' | b'r' | b'/' | b'b' | b'f', ..] => Some(()),
        [b'u', rest @ ..] => rest.get(..4)?.iter().all(u8::is_ascii_hexdigit).then_some(()),
        _ => None,
    }
}

/// A number or a literal, with nothing stuck to its end. Rare forms are left to serde_json.
#[inline(always)]
fn scalar(text: &[u8]) -> Option<()> {
    let len = match text.first_chunk() {
        Some(b"null" | b"true") => 4,
        Some(b"fals") if text.get(4) == Some(&b'e') => 5,
        _ if text.starts_with(b"0") => 1,
        _ => text.iter().position(|byte| !byte.is_ascii_digit())?,
    };
    let ends = |byte: &u8| matches!(byte, b',' | b'}' | b']');
    if ends(text.get(len)?) {
        return Some(());
    }
    serde_json::from_slice::<IgnoredAny>(text.split(ends).next()?).ok().map(drop)
}
