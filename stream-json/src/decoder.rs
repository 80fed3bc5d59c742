use std::collections::VecDeque;
use std::mem;

use bytes::{Buf, Bytes};
use fearless_simd::{Level, Simd, dispatch};
use memchr::memchr;

use crate::document::Document;
use crate::json::{Index, scan};
use crate::line::skip_noise;
use crate::{Error, Line};

/// Offsets are 32 bits, and replacing invalid UTF-8 can triple a line.
const HIGHEST_LIMIT: usize = 1 << 30;
/// How much of a line is looked at to tell what it starts, and kept if it is over the limit.
const HEAD_LEN: usize = 256;

/// Turns chunks of bytes, cut anywhere, into [`Line`]s.
///
/// It also reads `--output-format json` and pretty-printed events. Each event is then one
/// `Line`, however many lines it takes.
///
/// Time is linear in the input. A line is copied only if it spans chunks.
#[derive(derive_more::Debug, smart_default::SmartDefault)]
#[debug("Decoder {{ max_line_len: {max_line_len}, line: {number}, .. }}")]
pub struct Decoder {
    #[default(Self::DEFAULT_MAX_LINE_LEN)]
    max_line_len: usize,
    chunks: VecDeque<Bytes>,
    /// The current line so far, when it began in an earlier chunk.
    partial: Vec<u8>,
    /// The current line was reported as too long, and the rest of it is dropped.
    skipping: bool,
    pub(crate) finished: bool,
    /// The current line's number.
    #[default(1)]
    number: u64,
    document: Option<Document>,
}

impl Decoder {
    /// 64 MiB. A line with an image or a PDF in it runs to several MiB.
    pub const DEFAULT_MAX_LINE_LEN: usize = 64 << 20;

    /// A decoder with the default line limit.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets how many bytes a line may have before its LF. Over 1 GiB counts as 1 GiB.
    ///
    /// A longer line is reported as one bad line as soon as it passes the limit,
    /// and the rest of it is never held.
    #[must_use]
    pub fn with_max_line_len(self, bytes: usize) -> Self {
        Self { max_line_len: bytes.min(HIGHEST_LIMIT), ..self }
    }

    /// Adds a chunk. It is held until [`next_line`](Self::next_line) has gone through it.
    pub fn push(&mut self, chunk: impl Into<Bytes>) {
        self.chunks.push_back(chunk.into());
    }

    /// Ends the input, so that [`next_line`](Self::next_line) also gives a last
    /// line that has no LF.
    pub fn finish(&mut self) {
        if !mem::replace(&mut self.finished, true) {
            self.push("\n");
        }
    }

    /// The next line, or `None` until more is pushed.
    pub fn next_line(&mut self) -> Option<Line> {
        dispatch!(Level::new(), simd => match self.whole_event(simd) {
            Some((raw, number, index)) => Some(Line::new(raw, number, index)),
            None => self.framed_line(),
        })
    }

    /// The usual case: a valid, compact object that lies in one chunk. Validating it finds its end.
    #[inline(always)]
    fn whole_event(&mut self, simd: impl Simd) -> Option<(Bytes, u64, Index)> {
        let is_at_start = self.partial.is_empty() && !self.skipping;
        let chunk = self.chunks.front_mut().filter(|_| is_at_start)?;
        let start = match (&self.document, &chunk[..]) {
            (None, [b'{', ..]) => 0,
            (Some(document), [b',', b'{', ..]) if document.is_in_event(b'{') => 1,
            _ => return None,
        };
        let mut raw = chunk.slice(start..chunk.len().min(self.max_line_len).max(start));
        let (len, index) = scan::<true>(simd, &raw)?;
        let ending = match raw.get(len..)? {
            _ if self.document.is_some() => 0,
            [b'\n', ..] => 1,
            [b'\r', b'\n', ..] => 2,
            _ => return None,
        };
        raw.truncate(len);
        chunk.advance(start + len + ending);
        let next = self.number + u64::from(ending > 0);
        Some((raw, mem::replace(&mut self.number, next), index))
    }

    /// Any other line. Its end is found before it is read.
    #[inline(never)]
    fn framed_line(&mut self) -> Option<Line> {
        while let Some(chunk) = self.chunks.front_mut() {
            let end = match (&mut self.document, chunk.first().copied()) {
                (_, None) => None,
                (Some(document), Some(byte)) if document.is_in_event(byte) => {
                    document.event_end(chunk)
                }
                (Some(document), Some(byte)) => {
                    let line_ends = document.gap(byte).inspect(|_| chunk.advance(1));
                    self.number += line_ends.unwrap_or(0);
                    self.document.take_if(|_| line_ends.is_none());
                    continue;
                }
                (None, _) => match self.start_document() {
                    Some(()) => continue,
                    None => memchr(b'\n', self.chunks.front()?),
                },
            };
            let line = match end {
                Some(len) => self.end_line(len),
                None => self.chunks.pop_front().and_then(|it| self.extend_line(&it)),
            };
            if line.is_some() {
                return line;
            }
        }
        // An event that the end of the input cut off.
        let cut_off =
            self.document.take_if(|_| self.finished).map(|_| mem::take(&mut self.partial));
        Line::parse(cut_off?.into(), self.number)
    }

    /// Starts a document if the current line does, as soon as its head has arrived.
    #[cold]
    fn start_document(&mut self) -> Option<()> {
        let wanted = HEAD_LEN.min(self.max_line_len).saturating_sub(self.partial.len());
        let chunk = self.chunks.front_mut().filter(|_| wanted > 0 && !self.skipping)?;
        let more = chunk.get(..wanted).unwrap_or(chunk);
        let len = memchr(b'\n', more).or((more.len() == wanted).then_some(wanted))?;
        let head = [&self.partial, &more[..len]].concat();
        let head = skip_noise(&head);
        let document = Document::starting(head, len < wanted)?;
        chunk.advance(len);
        self.partial.clear();
        self.chunks.push_front(Bytes::copy_from_slice(head));
        self.document = Some(document);
        Some(())
    }

    /// Gives a line only to report that it has become too long.
    fn extend_line(&mut self, piece: &[u8]) -> Option<Line> {
        if self.skipping {
            return None;
        }
        if self.partial.len() + piece.len() <= self.max_line_len {
            self.partial.extend_from_slice(piece);
            return None;
        }
        self.skipping = true;
        let start = mem::take(&mut self.partial);
        let head_len = HEAD_LEN.min(self.max_line_len);
        let head: Vec<u8> = start.iter().chain(piece).take(head_len).copied().collect();
        let raw = Bytes::copy_from_slice(skip_noise(&head));
        Some(Line::bad(raw, self.number, Error::too_long(self.max_line_len)))
    }

    /// Ends the line with the next `len` bytes.
    fn end_line(&mut self, len: usize) -> Option<Line> {
        let chunk = self.chunks.front_mut()?;
        let piece = chunk.split_to(len);
        let line_ends = match &mut self.document {
            Some(document) => mem::take(&mut document.line_ends),
            None => {
                chunk.advance(1);
                1
            }
        };
        let whole = !self.skipping && self.partial.is_empty() && len <= self.max_line_len;
        let line = if whole {
            Line::parse(piece, self.number)
        } else {
            self.extend_line(&piece)
                .or_else(|| Line::parse(mem::take(&mut self.partial).into(), self.number))
        };
        self.skipping = false;
        self.number += line_ends;
        line
    }
}
