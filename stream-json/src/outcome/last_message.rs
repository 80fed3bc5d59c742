use std::hash::BuildHasher;

use foldhash::fast::FixedState;

use crate::event::Assistant;
use crate::{Block, Decoder, Event, Line, Text};

const MAX_MESSAGE_LINES: usize = 128;

/// The lines with text of the last main-thread message, decoded only if the
/// result turns out to have none.
#[derive(Clone, Debug, Default)]
pub(super) struct LastMessage {
    /// `None` once the message is known to be over.
    pub(super) id: Option<u64>,
    lines: Vec<Line>,
    len: usize,
}

impl LastMessage {
    pub(super) fn push(&mut self, id: Option<Text<'_>>, line: Option<&Line>) {
        let id = id.map(|id| FixedState::default().hash_one(id.bytes()));
        if id.is_none() || id != self.id {
            self.id = id;
            self.lines.clear();
            self.len = 0;
        }
        if let Some(line) = line
            && self.lines.len() < MAX_MESSAGE_LINES
            && self.len < Decoder::DEFAULT_MAX_LINE_LEN
        {
            self.len += line.raw().len();
            self.lines.push(line.clone());
        }
    }

    pub(super) fn text(&self) -> String {
        let messages = self.lines.iter().filter_map(|line| match line.event() {
            Event::Assistant(message) => Some(message),
            _ => None,
        });
        messages.flat_map(Assistant::blocks).filter_map(Block::as_text).map(Text::decode).collect()
    }
}
