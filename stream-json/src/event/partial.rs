//! A message while it is being written.

use crate::{Block, Json, Text};

view! {
    /// One of the API's streaming events. The finished blocks still come as
    /// [`Assistant`](super::Assistant) lines.
    Partial {
        /// Such as `message_start`, `content_block_delta` or `message_stop`.
        kind: Text<'a> = "event"."type",
        /// The block's place in its message.
        index: u64 = "event"."index",
        /// The message's id, at `message_start`.
        message_id: Text<'a> = "event"."message"."id",
        /// Why the model stopped, at `message_delta`.
        stop_reason: Text<'a> = "event"."delta"."stop_reason",
        /// The message's output tokens, at `message_delta`.
        output_tokens: u64 = "event"."usage"."output_tokens",
        /// The call that started the subagent; `None` on the main thread.
        parent_tool_use_id: Text<'a> = "parent_tool_use_id",
    }
}

impl<'a> Partial<'a> {
    /// The block that begins, still empty, at `content_block_start`.
    pub fn block(self) -> Option<Block<'a>> {
        self.0.get("event")?.get("content_block").map(Block::new)
    }

    /// What is added to the block, at `content_block_delta`.
    pub fn delta(self) -> Option<Delta<'a>> {
        let delta = self.0.get("event")?.get("delta")?;
        let known = match &*delta.text("type")?.bytes() {
            b"text_delta" => delta.text("text").map(Delta::Text),
            b"thinking_delta" => delta.text("thinking").map(Delta::Thinking),
            b"input_json_delta" => delta.text("partial_json").map(Delta::ToolInput),
            _ => None,
        };
        Some(known.unwrap_or(Delta::Other(delta)))
    }
}

/// What is added to a block.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Delta<'a> {
    /// More prose.
    Text(Text<'a>),
    /// More reasoning.
    Thinking(Text<'a>),
    /// More of a tool's arguments. Only all the pieces together are JSON.
    ToolInput(Text<'a>),
    /// Anything else, such as a signature.
    Other(Json<'a>),
}

view! {
    /// The progress of reasoning whose text may be withheld.
    ThinkingTokens {
        /// Its tokens so far.
        estimate: u64 = "estimated_tokens",
    }
}
