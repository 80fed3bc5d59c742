use std::sync::Arc;

use bytes::{Buf, Bytes};

use crate::event::{Event, Type};
use crate::json::{Index, Indexer, Json, SharedText, Text};
use crate::{Error, ErrorKind};

const BOM: &[u8] = "\u{feff}".as_bytes();

/// One non-blank line of the stream, or one event of a JSON document, good or bad.
///
/// It shares the chunk it came in, so cloning it or sending it to another thread
/// copies no text, and keeping it keeps that chunk in memory.
#[derive(Clone, derive_more::Debug)]
#[debug("Line {{ number: {number}, event: {:?} }}", self.event())]
pub struct Line {
    raw: Bytes,
    number: u64,
    parsed: Result<(Type, Index), Arc<Error>>,
}

impl Line {
    /// `None` if the line is blank.
    pub(crate) fn parse(mut raw: Bytes, number: u64, indexer: &mut Indexer) -> Option<Self> {
        raw.truncate(raw.trim_ascii_end().len());
        if raw.is_empty() || raw == BOM {
            return None;
        }
        raw.advance(raw.len() - skip_noise(&raw).len());
        let index = match simdutf8::basic::from_utf8(&raw) {
            Ok(text) => indexer.index(text),
            Err(_) => {
                let text = String::from_utf8_lossy(&raw).into_owned();
                let index = indexer.index(&text);
                raw = text.into();
                index
            }
        };
        let parsed = index.and_then(|index| {
            let kind = Type::of(index.json(&raw));
            Ok((kind.ok_or_else(|| Error::new(ErrorKind::NoType))?, index))
        });
        Some(Self { raw, number, parsed: parsed.map_err(|error| Arc::new(error.at_line(number))) })
    }

    pub(crate) fn too_long(head: &[u8], number: u64, limit: usize) -> Self {
        let error = Error::too_long(limit).at_line(number);
        Self { raw: Bytes::copy_from_slice(skip_noise(head)), number, parsed: Err(Arc::new(error)) }
    }

    /// What the line says. This parses nothing again, so call it freely.
    #[inline]
    pub fn event(&self) -> Event<'_> {
        match &self.parsed {
            Ok((kind, index)) => kind.event(index.json(&self.raw)),
            Err(error) => Event::Bad(error),
        }
    }

    /// The whole line as JSON, unless it is bad.
    #[inline]
    pub fn json(&self) -> Option<Json<'_>> {
        let (_, index) = self.parsed.as_ref().ok()?;
        Some(index.json(&self.raw))
    }

    /// The `session_id` that most lines carry.
    pub fn session_id(&self) -> Option<Text<'_>> {
        self.json()?.text("session_id")
    }

    /// Keeps a text of this line beyond the line, without a copy. A text from
    /// anywhere else is copied.
    ///
    /// ```
    /// use sandlease_stream_json::Decoder;
    ///
    /// let stream = br#"{"type":"system","session_id":"s1"}"#;
    /// let line = Decoder::new().decode_slice(stream).next().unwrap();
    /// let id = line.share(line.session_id().unwrap());
    /// drop(line);
    /// assert_eq!(std::thread::spawn(move || id.to_string()).join().unwrap(), "s1");
    /// ```
    pub fn share(&self, text: Text<'_>) -> SharedText {
        text.share(&self.raw)
    }

    /// The line's bytes, without its ending or any BOM, space or terminal escapes
    /// in front, and with U+FFFD for invalid UTF-8. Of a line over the limit, only
    /// the first 256 bytes, as they came.
    pub fn raw(&self) -> &Bytes {
        &self.raw
    }

    /// The line that it starts on, from 1. Blank lines count, as in an editor.
    pub fn number(&self) -> u64 {
        self.number
    }
}

/// Skips what editors and terminals leave in front of a line.
pub(crate) fn skip_noise(mut line: &[u8]) -> &[u8] {
    loop {
        line = line.trim_ascii_start();
        match line.strip_prefix(BOM).or_else(|| skip_escape(line)) {
            Some(rest) => line = rest,
            None => return line,
        }
    }
}

/// Skips one whole ECMA-48 escape sequence.
fn skip_escape(line: &[u8]) -> Option<&[u8]> {
    const ESC: u8 = 0x1b;
    const BEL: u8 = 0x07;
    let (body, end) = match line {
        [ESC, b'[', body @ ..] => (body, body.iter().position(|b| !(0x20..0x40).contains(b))?),
        [ESC, b']' | b'P' | b'X' | b'^' | b'_', body @ ..] => {
            // A string ends with BEL, or with `ESC \`, which is a sequence of its own.
            let rest = body.get(memchr::memchr2(BEL, ESC, body)?..)?;
            return Some(rest.strip_prefix(&[BEL]).unwrap_or(rest));
        }
        [ESC, body @ ..] => (body, body.iter().position(|b| !(0x20..0x30).contains(b))?),
        _ => return None,
    };
    body.get(end + 1..)
}
