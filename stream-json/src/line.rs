use std::sync::Arc;

use bytes::{Buf, Bytes};

use crate::event::{Event, Type};
use crate::json::{self, Index, Json, SharedText, Text};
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
    index: Index,
    kind: Result<Type, Arc<Error>>,
}

impl Line {
    /// `None` if the line is blank.
    pub(crate) fn parse(mut raw: Bytes, number: u64) -> Option<Self> {
        raw.truncate(raw.trim_ascii_end().len());
        if raw.is_empty() || raw == BOM {
            return None;
        }
        raw.advance(raw.len() - skip_noise(&raw).len());
        if simdutf8::basic::from_utf8(&raw).is_err() {
            raw = String::from_utf8_lossy(&raw).into_owned().into();
        }
        Some(match json::validate(&raw) {
            Ok(index) => Self::new(raw, number, index),
            Err(error) => Self::bad(raw, number, error),
        })
    }

    #[inline(always)]
    pub(crate) fn new(raw: Bytes, number: u64, index: Index) -> Self {
        match Type::of(index.json(&raw)) {
            Some(kind) => Self { raw, number, index, kind: Ok(kind) },
            None => Self::bad(raw, number, Error::new(ErrorKind::NoType)),
        }
    }

    pub(crate) fn bad(raw: Bytes, number: u64, mut error: Error) -> Self {
        error.line = Some(number);
        Self { raw, number, index: Index::default(), kind: Err(Arc::new(error)) }
    }

    /// What the line says. This parses nothing again, so call it freely.
    #[inline]
    pub fn event(&self) -> Event<'_> {
        match &self.kind {
            Ok(kind) => kind.event(self.index.json(&self.raw)),
            Err(error) => Event::Bad(error),
        }
    }

    /// The whole line as JSON, unless it is bad.
    #[inline]
    pub fn json(&self) -> Option<Json<'_>> {
        self.kind.is_ok().then(|| self.index.json(&self.raw))
    }

    /// The `session_id` that most lines carry.
    pub fn session_id(&self) -> Option<Text<'_>> {
        self.json()?.text("session_id")
    }

    /// Keeps a text of this line beyond the line, without a copy. A text from
    /// anywhere else is copied.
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
