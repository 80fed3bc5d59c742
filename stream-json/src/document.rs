//! Finds the events in what `--output-format json` writes: an array of them, or
//! one that is spread over several lines.

use std::mem;

use crate::json::Walk;

/// How far a document has been read. Its events are found one by one, so that no
/// more than one is held.
#[derive(Debug, Default)]
pub(crate) struct Document {
    in_array: bool,
    /// Its depth is zero between events.
    event: Walk,
    at_line_start: bool,
    /// The current event's members are not indented.
    is_flat: bool,
    is_cut: bool,
    /// The last byte so far that is no space.
    last: u8,
    /// The line ends within the current event, for the caller to take.
    pub(crate) line_ends: u64,
}

impl Document {
    /// The document, if a line that starts with `head` starts one. A log line such as
    /// `[debug] ready` must not.
    pub(crate) fn starting(head: &[u8], is_whole_line: bool) -> Option<Self> {
        match head.trim_ascii_end() {
            [b'{' | b'['] if is_whole_line => Some(Self::default()),
            [b'[', rest @ ..] => rest.trim_ascii_start().starts_with(b"{").then(Self::default),
            _ => None,
        }
    }

    /// Whether an event goes on with `byte`, or starts with it.
    pub(crate) fn is_in_event(&self, byte: u8) -> bool {
        !self.is_cut && (self.event.depth > 0 || byte == b'{')
    }

    /// Passes over one byte of space or punctuation between events, and gives how many lines
    /// it ends. `None` if the document is over, and lines follow.
    pub(crate) fn gap(&mut self, byte: u8) -> Option<u64> {
        match byte {
            _ if self.is_cut => return None,
            b'[' if !self.in_array => self.in_array = true,
            b']' if self.in_array => self.in_array = false,
            b'\n' if self.in_array => return Some(1),
            b' ' | b'\t' | b'\r' | b',' => {}
            _ => return None,
        }
        Some(0)
    }

    /// How much of `chunk` the current event takes, if it ends there.
    pub(crate) fn event_end(&mut self, chunk: &[u8]) -> Option<usize> {
        if mem::take(&mut self.at_line_start) && self.is_cut_by(chunk) {
            return Some(0);
        }
        let (mut event, mut start) = (mem::take(&mut self.event), 0);
        let end = event.find(chunk, b'\n', |at, depth| {
            self.line_ends += 1;
            self.note_last(&chunk[mem::replace(&mut start, at)..at]);
            // No string goes on past the end of a line.
            self.is_cut = depth.is_none();
            self.is_cut || self.is_cut_by(&chunk[at + 1..])
        });
        if end.is_none() {
            self.event = event;
            self.note_last(&chunk[start..]);
        }
        Some(end? + 1)
    }

    fn note_last(&mut self, text: &[u8]) {
        self.last = *text.trim_ascii_end().last().unwrap_or(&self.last);
    }

    /// A line that is not indented starts something else: the event was cut off. In a flat
    /// event, so does an object where none is due.
    fn is_cut_by(&mut self, line: &[u8]) -> bool {
        self.at_line_start = line.is_empty();
        let Some(&byte) = line.first() else { return false };
        self.is_flat = if self.line_ends == 1 { byte == b'"' } else { self.is_flat };
        let fits_flat = self.is_flat && (byte != b'{' || b"[,:".contains(&self.last));
        self.is_cut = !(fits_flat || byte == b'}' || byte.is_ascii_whitespace());
        self.is_cut
    }
}
