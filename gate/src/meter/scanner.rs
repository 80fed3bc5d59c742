//! Follows a reply's JSON, or its stream of events, in memory that does not grow with it.

use std::io;

use super::{Activity, MAX_TOKENS, Progress, Reader};

/// Far above any real `usage` object, and any key or model name.
const MAX_USAGE_BYTES: usize = 64 * 1024;
const MAX_NAME_BYTES: usize = 256;

/// Only the top two levels are the API's own words: whatever the model chose lies deeper, or
/// inside a string.
pub(super) struct Scanner {
    pub(super) progress: Progress,
    reader: Box<dyn Reader>,
    is_stream: bool,
    place: Place,
}

#[derive(Default)]
struct Place {
    /// The digits so far of an `estimated_tokens`.
    estimate: u64,
    depth: usize,
    is_in_string: bool,
    is_escaped: bool,
    /// What the string is, if it is the model's output.
    output: Option<Activity>,
    string: Vec<u8>,
    key: Vec<u8>,
    /// The `usage` object so far, and the depth that it began at.
    object: Option<(Vec<u8>, usize)>,
}

impl Scanner {
    pub(super) fn new(reader: Box<dyn Reader>, is_stream: bool) -> Self {
        Self { progress: Progress::default(), reader, is_stream, place: Place::default() }
    }

    fn push(&mut self, byte: u8) {
        let Self { progress, reader, place: at, .. } = self;
        if let Some((object, _)) = at.object.as_mut().filter(|it| it.0.len() < MAX_USAGE_BYTES) {
            object.push(byte);
        }
        match byte {
            b'\n' if self.is_stream => {
                (at.depth, at.is_in_string, at.is_escaped, at.object) = (0, false, false, None);
            }
            b'"' if at.is_in_string && !at.is_escaped => {
                at.is_in_string = false;
                if at.key == b"model" && at.depth <= 2 {
                    progress.model = String::from_utf8_lossy(&at.string).into_owned();
                } else if at.depth <= 2 {
                    reader.word(&at.key, &at.string, at.depth, progress);
                }
            }
            _ if at.is_in_string => {
                at.is_escaped = byte == b'\\' && !at.is_escaped;
                match at.output {
                    Some(Activity::Thinking) => progress.thinking_bytes += 1,
                    Some(_) => progress.shown_bytes += 1,
                    None if at.string.len() < MAX_NAME_BYTES => at.string.push(byte),
                    None => {}
                }
            }
            b'"' => {
                (at.is_in_string, at.output) = (true, reader.output(&at.key, progress.activity));
                progress.activity = at.output.unwrap_or(progress.activity);
                at.string.clear();
            }
            b':' if at.depth > 0 => std::mem::swap(&mut at.key, &mut at.string),
            b'0'..=b'9' if at.key == b"estimated_tokens" && at.depth == 2 => {
                at.estimate = (at.estimate * 10 + u64::from(byte - b'0')).min(MAX_TOKENS);
            }
            b'{' | b'[' => {
                if at.key == b"usage" && at.depth <= 2 && at.object.is_none() {
                    at.object = Some((vec![byte], at.depth));
                }
                progress.is_error |= at.key == b"error" && at.depth == 1;
                at.key.clear();
                at.depth += 1;
            }
            b',' | b'}' | b']' => {
                at.key.clear();
                progress.thinking_tokens += std::mem::take(&mut at.estimate);
                at.depth = at.depth.saturating_sub((byte != b',').into());
                if let Some((object, depth)) = at.object.take_if(|it| it.1 == at.depth) {
                    reader.usage(&object, depth, progress);
                }
            }
            _ => {}
        }
    }
}

impl io::Write for Scanner {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        bytes.iter().for_each(|byte| self.push(*byte));
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
