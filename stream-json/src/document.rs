//! Finds the events in what `--output-format json` writes: an array of them, or
//! one that is spread over several lines.

/// How far a document has been read. Its events are found one by one, so that no
/// more than one is held.
#[derive(Debug, Default)]
pub(crate) struct Document {
    in_array: bool,
    /// How many brackets of the current event are open. Zero between events.
    depth: usize,
    in_string: bool,
    is_escaped: bool,
    at_line_start: bool,
    /// The current event's members are not indented.
    is_flat: bool,
    is_cut: bool,
    /// The line ends within the current event, for the caller to take.
    pub(crate) line_ends: u64,
}

/// What the start of a chunk holds.
pub(crate) enum Piece {
    /// One byte of space or punctuation between events.
    Gap { line_ends: u64 },
    /// An event's last bytes.
    End(usize),
    /// All of the chunk is within an event.
    Middle,
    /// The document is over, and lines follow.
    Lines,
}

impl Document {
    /// Whether a line that starts with `head` starts a document. A log line such as
    /// `[debug] ready` must not.
    pub(crate) fn starts_at(head: &[u8], is_whole_line: bool) -> bool {
        match head.trim_ascii_end() {
            [b'{' | b'['] => is_whole_line,
            [b'[', rest @ ..] => rest.trim_ascii_start().starts_with(b"{"),
            _ => false,
        }
    }

    pub(crate) fn read(&mut self, chunk: &[u8]) -> Piece {
        if self.is_cut {
            return Piece::Lines;
        }
        if self.depth > 0 || chunk.starts_with(b"{") {
            return self.event_end(chunk).map_or(Piece::Middle, Piece::End);
        }
        match chunk.first() {
            Some(b'[') if !self.in_array => self.in_array = true,
            Some(b']') if self.in_array => self.in_array = false,
            Some(b'\n') if self.in_array => return Piece::Gap { line_ends: 1 },
            Some(b' ' | b'\t' | b'\r' | b',') => {}
            _ => return Piece::Lines,
        }
        Piece::Gap { line_ends: 0 }
    }

    fn event_end(&mut self, chunk: &[u8]) -> Option<usize> {
        for (at, &byte) in chunk.iter().enumerate() {
            if std::mem::take(&mut self.at_line_start) {
                self.is_flat = if self.line_ends == 1 { byte == b'"' } else { self.is_flat };
                // A line that is not indented starts something else: the event was cut off.
                let goes_on = self.is_flat || byte == b'}' || byte.is_ascii_whitespace();
                self.is_cut = self.in_string || !goes_on;
                if self.is_cut {
                    return Some(at);
                }
            }
            match byte {
                b'\n' => (self.at_line_start, self.line_ends) = (true, self.line_ends + 1),
                _ if self.is_escaped => self.is_escaped = false,
                b'"' => self.in_string = !self.in_string,
                _ if self.in_string => self.is_escaped = byte == b'\\',
                b'{' | b'[' => self.depth += 1,
                b'}' | b']' => self.depth -= 1,
                _ => {}
            }
            if self.depth == 0 {
                return Some(at + 1);
            }
        }
        None
    }
}
