//! Steps over JSON that is already known to be valid.

use std::ops::Range;

use memchr::memchr;

/// The key and value of the first child of `container` past `at`, which is 0 or
/// the end of a child. An array's items have empty keys.
pub(super) fn child_after(container: &[u8], at: usize) -> Option<(Range<usize>, Range<usize>)> {
    let mut start = skip_separators(container, at.max(1));
    if matches!(container.get(start)?, b'}' | b']') {
        return None;
    }
    let mut key = 0..0;
    if container.starts_with(b"{") {
        let key_end = string_end(container, start)?;
        key = start + 1..key_end - 1;
        start = skip_separators(container, key_end);
    }
    Some((key, start..value_end(container, start)?))
}

/// Where the next key, value or closing bracket starts.
#[inline]
fn skip_separators(json: &[u8], mut at: usize) -> usize {
    while let Some(b',' | b':' | b' ' | b'\t' | b'\r' | b'\n') = json.get(at) {
        at += 1;
    }
    at
}

fn value_end(json: &[u8], start: usize) -> Option<usize> {
    match json.get(start)? {
        b'"' => string_end(json, start),
        b'{' | b'[' => depths(json, start).find(|&(_, depth)| depth == 0).map(|(end, _)| end),
        _ => {
            let ends = |byte: &u8| matches!(byte, b',' | b'}' | b']') || byte.is_ascii_whitespace();
            Some(start + json.get(start..)?.iter().position(ends)?)
        }
    }
}

/// The position and depth after each bracket outside strings.
fn depths(json: &[u8], mut at: usize) -> impl Iterator<Item = (usize, usize)> {
    let mut depth = 0_usize;
    std::iter::from_fn(move || {
        loop {
            let byte = json.get(at)?;
            at = if *byte == b'"' { string_end(json, at)? } else { at + 1 };
            match byte {
                b'{' | b'[' => depth += 1,
                b'}' | b']' => depth = depth.checked_sub(1)?,
                _ => continue,
            }
            return Some((at, depth));
        }
    })
}

/// The position after the string whose opening quote is at `start`.
fn string_end(json: &[u8], start: usize) -> Option<usize> {
    let mut at = start + 1;
    loop {
        let rest = json.get(at..)?;
        let quote = memchr(b'"', rest)?;
        at += quote + 1;
        if rest[..quote].iter().rev().take_while(|&&byte| byte == b'\\').count() % 2 == 0 {
            return Some(at);
        }
    }
}
