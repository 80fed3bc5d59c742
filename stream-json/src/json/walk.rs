//! Steps over JSON that is already known to be valid, which is faster than `scan` on long strings.

use memchr::memchr;

use super::scan;

/// The key and the value that follow an opening bracket or a comma, and the text after them.
/// An array's items have empty keys.
pub(super) fn child(text: &[u8], has_key: bool) -> Option<(&[u8], &[u8], &[u8])> {
    let (mut key, mut text) = (&[][..], text.trim_ascii_start().get(1..)?.trim_ascii_start());
    if has_key {
        let rest = after_string(text.strip_prefix(b"\"")?)?;
        (key, text) = (text.get(1..text.len() - rest.len() - 1)?, scan::colon(rest)?);
    }
    let rest = after_value(text)?;
    Some((key, text.get(..text.len() - rest.len())?, rest))
}

fn after_value(mut text: &[u8]) -> Option<&[u8]> {
    let mut depth = 0_usize;
    loop {
        match text.split_first()? {
            (b'"', rest) => text = after_string(rest)?,
            (b'{' | b'[', rest) => (depth, text) = (depth + 1, rest),
            (b'}' | b']', rest) => (depth, text) = (depth.checked_sub(1)?, rest),
            _ if depth == 0 => text = scan::value(text, 0)?,
            (_, rest) => text = rest,
        }
        if depth == 0 {
            return Some(text);
        }
    }
}

/// `text` starts after the opening quote.
fn after_string(mut text: &[u8]) -> Option<&[u8]> {
    loop {
        let (before, quote) = text.split_at(memchr(b'"', text)?);
        text = quote.get(1..)?;
        if before.iter().rev().take_while(|&&byte| byte == b'\\').count() % 2 == 0 {
            return Some(text);
        }
    }
}
