use std::borrow::Cow;

use bytes::Bytes;
use memchr::memchr;

/// A JSON string, borrowed from its line and unescaped only when asked.
///
/// An unpaired surrogate reads as U+FFFD. The text is the agent's: it may hold
/// terminal escapes, which `Display` passes on.
#[derive(Clone, Copy, Default, derive_more::Debug, derive_more::Display)]
#[debug("{:?}", self.decode())]
#[display("{}", self.decode())]
pub struct Text<'a> {
    /// What stands between the quotes of a valid JSON string.
    pub(crate) escaped: &'a [u8],
}

impl<'a> Text<'a> {
    /// The text. It is copied only if it has escapes.
    pub fn decode(self) -> Cow<'a, str> {
        let mut rest = self.escaped();
        if memchr(b'\\', self.escaped).is_none() {
            return Cow::Borrowed(rest);
        }
        let mut text = String::with_capacity(rest.len());
        while let Some((plain, escape)) = rest.split_once('\\') {
            let (char, len) = unescape(escape);
            text.push_str(plain);
            text.push(char.unwrap_or(char::REPLACEMENT_CHARACTER));
            rest = escape.get(len..).unwrap_or_default();
        }
        text.push_str(rest);
        Cow::Owned(text)
    }

    /// The text as it was written, without its quotes.
    pub fn escaped(self) -> &'a str {
        str::from_utf8(self.escaped).unwrap_or_default()
    }

    /// Whether the text is empty.
    pub fn is_empty(self) -> bool {
        self.escaped.is_empty()
    }

    /// Like `decode`, for ids and tags: it spares them a second UTF-8 check.
    #[inline(always)]
    pub(crate) fn bytes(self) -> Cow<'a, [u8]> {
        if has_backslash(self.escaped) {
            Cow::Owned(self.decode().into_owned().into_bytes())
        } else {
            Cow::Borrowed(self.escaped)
        }
    }

    /// Shares `line` if the text lies in it, and copies the text otherwise.
    pub(crate) fn share(self, line: &Bytes) -> SharedText {
        let (text, within) = (self.escaped.as_ptr_range(), line.as_ptr_range());
        if within.start <= text.start && text.end <= within.end {
            SharedText(line.slice_ref(self.escaped))
        } else {
            SharedText(Bytes::copy_from_slice(self.escaped))
        }
    }
}

/// A [`Text`] that outlives its line, from [`Line::share`](crate::Line::share).
///
/// Cloning it or sending it to another thread copies no text. It keeps the chunk
/// that it came in in memory.
#[derive(Clone, Default, derive_more::Debug, derive_more::Display)]
#[debug("{:?}", self.as_text())]
#[display("{}", self.as_text())]
pub struct SharedText(Bytes);

impl SharedText {
    /// The text, to decode or compare.
    pub fn as_text(&self) -> Text<'_> {
        Text { escaped: &self.0 }
    }
}

/// With no early exit this vectorises, which suits short text.
#[inline(always)]
fn has_backslash(text: &[u8]) -> bool {
    text.iter().fold(false, |found, &byte| found | (byte == b'\\'))
}

/// Reads the escape that follows a backslash. Gives its character, or `None` for
/// an unpaired surrogate, and its length.
fn unescape(escape: &str) -> (Option<char>, usize) {
    let simple = match escape.as_bytes().first() {
        Some(b'b') => '\u{8}',
        Some(b'f') => '\u{c}',
        Some(b'n') => '\n',
        Some(b'r') => '\r',
        Some(b't') => '\t',
        Some(b'u') | None => {
            let unit = |at: usize| u16::from_str_radix(escape.get(at..at + 4)?, 16).ok();
            let second = if escape.get(5..7) == Some("\\u") { unit(7) } else { None };
            let char = char::decode_utf16(unit(1).into_iter().chain(second)).next();
            let char = char.and_then(Result::ok);
            return (char, if char.is_some_and(|c| c.len_utf16() == 2) { 11 } else { 5 });
        }
        Some(&other) => char::from(other),
    };
    (Some(simple), 1)
}

/// Rewrites the unpaired surrogates in valid JSON, which serde_json refuses to decode.
pub(super) fn replace_surrogates(json: &str) -> Cow<'_, str> {
    let mut replaced = Cow::Borrowed(json);
    let mut rest = json;
    while let Some((_, escape)) = rest.split_once('\\') {
        let (char, len) = unescape(escape);
        if char.is_none() {
            let start = json.len() - escape.len();
            replaced.to_mut().replace_range(start..start + len, "ufffd");
        }
        rest = escape.get(len..).unwrap_or_default();
    }
    replaced
}

impl PartialEq<&str> for Text<'_> {
    #[inline(always)]
    fn eq(&self, other: &&str) -> bool {
        // An escape is longer than what it stands for, by up to six times.
        if self.escaped.len() <= other.len() {
            return self.escaped == other.as_bytes() && !has_backslash(other.as_bytes());
        }
        self.escaped.len() <= other.len().saturating_mul(6)
            && memchr(b'\\', self.escaped).is_some()
            && self.decode() == *other
    }
}

impl PartialEq for Text<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.escaped == other.escaped || self.bytes() == other.bytes()
    }
}

impl Eq for Text<'_> {}

impl From<Text<'_>> for String {
    fn from(text: Text<'_>) -> Self {
        text.decode().into_owned()
    }
}
