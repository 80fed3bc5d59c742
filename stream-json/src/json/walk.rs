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

/// Takes the colon, comma and space from around a value.
#[inline]
pub(super) fn trim_separators(mut json: &[u8]) -> &[u8] {
    // In valid JSON, a byte up to a space that is outside strings is space.
    while let [b':' | ..=b' ', rest @ ..] = json {
        json = rest;
    }
    while let [rest @ .., b',' | ..=b' '] = json {
        json = rest;
    }
    json
}

/// Where the next key, value or closing bracket starts.
#[inline]
pub(super) fn skip_separators(json: &[u8], mut at: usize) -> usize {
    while let Some(b',' | b':' | b' ' | b'\t' | b'\r' | b'\n') = json.get(at) {
        at += 1;
    }
    at
}

pub(super) fn nests_deeper(json: &[u8], limit: usize) -> bool {
    // Nearly every value has too few brackets to need a closer look.
    // Summing in bytes lets the compiler vectorise it.
    let count = |part: &[u8]| part.iter().map(|b| u8::from(matches!(b, b'{' | b'['))).sum::<u8>();
    json.len() > 2 * limit
        && json.chunks(128).map(|part| usize::from(count(part))).sum::<usize>() > limit
        && depths(json, 0).any(|(_, depth)| depth > limit)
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
