use std::collections::VecDeque;
use std::{fmt, mem};

use bytes::{Buf, Bytes};
use memchr::memchr;

use crate::Line;
use crate::json::Indexer;

/// Offsets are 32 bits, and mending invalid UTF-8 can triple a line.
const HIGHEST_LIMIT: usize = 1 << 30;
/// How much of a line over the limit is kept, to show what it was.
const HEAD_LEN: usize = 256;

/// Turns chunks of bytes, cut anywhere, into [`Line`]s.
///
/// Time is linear in the input. A line is copied only if it spans chunks.
///
/// ```
/// use sandlease_stream_json::Decoder;
///
/// let mut decoder = Decoder::new();
/// decoder.push("{\"type\":\"keep_alive\"}\n{\"ty");
/// assert_eq!(decoder.next_line().unwrap().number(), 1);
/// assert!(decoder.next_line().is_none());
///
/// decoder.push("pe\":\"keep_alive\"}");
/// decoder.finish();
/// assert_eq!(decoder.next_line().unwrap().number(), 2);
/// ```
pub struct Decoder {
    max_line_len: usize,
    chunks: VecDeque<Bytes>,
    /// The current line so far, when it began in an earlier chunk.
    partial: Vec<u8>,
    /// The current line was reported as too long, and the rest of it is dropped.
    skipping: bool,
    finished: bool,
    /// The current line's number.
    number: u64,
    indexer: Indexer,
}

impl Decoder {
    /// 64 MiB. A line with an image or a PDF in it runs to several MiB.
    pub const DEFAULT_MAX_LINE_LEN: usize = 64 << 20;

    /// A decoder with the default line limit.
    pub fn new() -> Self {
        Self {
            max_line_len: Self::DEFAULT_MAX_LINE_LEN,
            chunks: VecDeque::new(),
            partial: Vec::new(),
            skipping: false,
            finished: false,
            number: 1,
            indexer: Indexer::default(),
        }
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

    pub(crate) fn is_finished(&self) -> bool {
        self.finished
    }

    /// The next line, or `None` until more is pushed.
    pub fn next_line(&mut self) -> Option<Line> {
        loop {
            let chunk = self.chunks.front_mut()?;
            let line = match memchr(b'\n', chunk) {
                Some(len) => {
                    let piece = chunk.split_to(len);
                    chunk.advance(1);
                    self.end_line(piece)
                }
                None => {
                    let piece = self.chunks.pop_front()?;
                    self.extend_line(&piece)
                }
            };
            if line.is_some() {
                return line;
            }
        }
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
        Some(Line::too_long(&head, self.number, self.max_line_len))
    }

    fn end_line(&mut self, piece: Bytes) -> Option<Line> {
        let whole = !self.skipping && self.partial.is_empty() && piece.len() <= self.max_line_len;
        let line = if whole {
            Line::parse(piece, self.number, &mut self.indexer)
        } else {
            self.extend_line(&piece).or_else(|| {
                Line::parse(mem::take(&mut self.partial).into(), self.number, &mut self.indexer)
            })
        };
        self.skipping = false;
        self.number += 1;
        line
    }
}

impl Default for Decoder {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Decoder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Decoder")
            .field("max_line_len", &self.max_line_len)
            .field("line", &self.number)
            .finish_non_exhaustive()
    }
}
