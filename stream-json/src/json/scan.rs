//! Validates JSON, by the rules that serde_json applies to a value that it skips.
//!
//! Each function takes text that starts with something, and gives the text after it,
//! or `None` if it is not valid. The text is known to be UTF-8. Claude Code writes no
//! space between tokens, so space is looked for only where the expected byte is missing.

use wide::i8x16;

use super::MAX_DEPTH;

#[cold]
fn skip_space(mut text: &[u8]) -> &[u8] {
    while let [b' ' | b'\t' | b'\r' | b'\n', rest @ ..] = text {
        text = rest;
    }
    text
}

/// The text from its first token on.
#[inline(always)]
fn token(text: &[u8]) -> Option<&[u8]> {
    Some(if *text.first()? > b' ' { text } else { skip_space(text) })
}

/// A colon, and the space around it.
#[inline(always)]
pub(super) fn colon(text: &[u8]) -> Option<&[u8]> {
    match text {
        [b':', rest @ ..] => token(rest),
        _ => token(skip_space(text).strip_prefix(b":")?),
    }
}

/// Any value that lies inside `depth` containers.
#[inline(always)]
pub(super) fn value(text: &[u8], depth: usize) -> Option<&[u8]> {
    if let b'{' | b'[' = text.first()? { container(text, depth) } else { scalar(text) }
}

#[inline(always)]
fn scalar(text: &[u8]) -> Option<&[u8]> {
    if text.starts_with(b"\"") {
        return string(text);
    }
    match text.first()? {
        b'n' => text.strip_prefix(b"null"),
        b't' => text.strip_prefix(b"true"),
        b'f' => text.strip_prefix(b"false"),
        _ => number(text),
    }
}

/// A loop and not a recursion, so that deep nesting takes no stack.
fn container(mut text: &[u8], outer: usize) -> Option<&[u8]> {
    // One bit for each depth.
    let mut was_object = [0_u64; MAX_DEPTH / 64];
    let (mut depth, mut is_object) = (outer, false);
    loop {
        let mut has_more = false;
        if let [opener @ (b'{' | b'['), rest @ ..] = text {
            let bits = was_object.get_mut(depth / 64)?;
            *bits = *bits << 1 | u64::from(is_object);
            (depth, is_object, text) = (depth + 1, *opener == b'{', token(rest)?);
            has_more = !matches!(text.first()?, b'}' | b']');
        } else {
            text = scalar(text)?;
        }
        while !has_more {
            match (text.split_first()?, is_object) {
                ((b',', rest), _) => (text, has_more) = (token(rest)?, true),
                ((b'}', rest), true) | ((b']', rest), false) if depth == outer + 1 => {
                    return Some(rest);
                }
                ((b'}', rest), true) | ((b']', rest), false) => {
                    let bits = was_object.get_mut((depth - 1) / 64)?;
                    (depth, is_object, text) = (depth - 1, *bits & 1 == 1, rest);
                    *bits >>= 1;
                }
                ((b' ' | b'\t' | b'\r' | b'\n', rest), _) => text = rest,
                _ => return None,
            }
        }
        if is_object {
            text = colon(string(text)?)?;
        }
    }
}

/// A container, each of whose children is read by `child`.
#[inline(always)]
pub(super) fn children<'a>(
    text: &'a [u8],
    closer: u8,
    mut child: impl FnMut(&'a [u8]) -> Option<&'a [u8]>,
) -> Option<&'a [u8]> {
    let mut text = token(text.get(1..)?)?;
    if let Some(rest) = text.strip_prefix(&[closer]) {
        return Some(rest);
    }
    loop {
        text = child(text)?;
        if !text.starts_with(b",") {
            text = token(text)?;
        }
        match text.split_first()? {
            (b',', rest) => text = token(rest)?,
            (&byte, rest) => return (byte == closer).then_some(rest),
        }
    }
}

#[inline(always)]
fn number(text: &[u8]) -> Option<&[u8]> {
    let mut text = match text.strip_prefix(b"-").unwrap_or(text) {
        [b'0', rest @ ..] => rest,
        whole => digits(whole)?,
    };
    if let [b'.', fraction @ ..] = text {
        text = digits(fraction)?;
    }
    match text {
        [b'e' | b'E', b'+' | b'-', exponent @ ..] | [b'e' | b'E', exponent @ ..] => {
            digits(exponent)
        }
        _ => Some(text),
    }
}

#[inline(always)]
fn digits(mut text: &[u8]) -> Option<&[u8]> {
    text.first().filter(|byte| byte.is_ascii_digit())?;
    while let [b'0'..=b'9', rest @ ..] = text {
        text = rest;
    }
    Some(text)
}

#[inline(always)]
fn string(text: &[u8]) -> Option<&[u8]> {
    match plain_part(text)? {
        [b'"', rest @ ..] => Some(rest),
        rest => escaped_part(rest),
    }
}

/// A string's opening quote, and all that follows up to a quote, an escape or a fault.
#[inline(always)]
pub(super) fn plain_part(text: &[u8]) -> Option<&[u8]> {
    let mut text = text.strip_prefix(b"\"")?;
    while let Some((&block, rest)) = text.split_first_chunk() {
        match specials(block) {
            0 => text = rest,
            found => return text.get(found.trailing_zeros() as usize..),
        }
    }
    while let [b' ' | b'!' | b'#'..=b'[' | b']'.., rest @ ..] = text {
        text = rest;
    }
    Some(text)
}

/// The rest of a string. One look at a block finds all its escapes.
fn escaped_part(mut text: &[u8]) -> Option<&[u8]> {
    const LEN: usize = 32;
    // 1 if the block's first byte follows a backslash.
    let mut escaped = 0;
    loop {
        let block = text.first_chunk().copied().unwrap_or_else(|| {
            // Past the end lie control characters, which are a fault.
            let mut padded = [0; LEN];
            padded[..text.len()].copy_from_slice(text);
            padded
        });
        let halves = block.as_chunks().0;
        let mut found =
            (u64::from(specials(halves[0])) | u64::from(specials(halves[1])) << 16) & !escaped;
        escaped = 0;
        while found != 0 {
            let at = found.trailing_zeros();
            match text.get(at as usize..)? {
                [b'\\', b'n' | b't' | b'"' | b'\\' | b'r' | b'/' | b'b' | b'f', ..] => {}
                [b'"', rest @ ..] => return Some(rest),
                [b'\\', b'u', rest @ ..] if rest.get(..4)?.iter().all(u8::is_ascii_hexdigit) => {}
                _ => return None,
            }
            found &= !(0b11 << at);
            escaped = 0b10 << at >> LEN;
        }
        text = text.get(LEN..)?;
    }
}

/// A bit for each quote, backslash and control character.
#[inline(always)]
fn specials(block: [u8; 16]) -> u16 {
    let (bytes, splat) =
        (i8x16::from(block.map(u8::cast_signed)), |byte: u8| i8x16::splat(byte.cast_signed()));
    // Flipping the low bit moves the quote next to the control characters. Flipping the high
    // one allows a signed comparison, the only kind that x86-64 has.
    let is_low = (bytes ^ splat(0x82)).simd_lt(splat(0x80 + b'!'));
    (is_low | bytes.simd_eq(splat(b'\\'))).to_bitmask() as u16
}
