use super::Field;
use crate::{Json, Text, Tokens};

view! {
    /// Part of a message from the model. Each block usually has its own line, which
    /// repeats the message's id and usage.
    Assistant {
        /// The id shared by the lines of one message.
        message_id: Text<'a> = "message"."id",
        /// The model, or `<synthetic>` when Claude Code itself reports a failure.
        model: Text<'a> = "message"."model",
        /// The call that started the subagent; `None` on the main thread.
        parent_tool_use_id: Text<'a> = "parent_tool_use_id",
        /// The kind of API failure that this message reports, such as `rate_limit`.
        error: Text<'a> = "error",
    }
}

impl<'a> Assistant<'a> {
    /// The content on this line.
    #[inline]
    pub fn blocks(self) -> impl Iterator<Item = Block<'a>> + use<'a> {
        blocks(content(self.0))
    }

    /// A lower bound on the message's tokens: `output` is often the count at the
    /// message's start, and a count that is missing or unreadable adds nothing.
    #[inline]
    pub fn usage(self) -> Option<Tokens> {
        let usage = self.0.get("message")?.get("usage").filter(|usage| usage.is_object())?;
        let count = |count: Option<Json<'_>>| count.and_then(u64::read).unwrap_or(0);
        Some(Tokens {
            input: count(usage.get("input_tokens")),
            output: count(usage.get("output_tokens")),
            cache_read: count(usage.get("cache_read_input_tokens")),
            cache_creation: count(usage.get("cache_creation_input_tokens")),
        })
    }
}

view! {
    /// A message to the model: tool results, or text that Claude Code added.
    User {
        /// The call that started the subagent; `None` on the main thread.
        parent_tool_use_id: Text<'a> = "parent_tool_use_id",
        /// The tool's output in the tool's own format.
        tool_use_result: Json<'a> = "tool_use_result",
    }
}

impl<'a> User<'a> {
    /// The content. A bare string is one [`Block::Text`].
    #[inline]
    pub fn blocks(self) -> impl Iterator<Item = Block<'a>> + use<'a> {
        blocks(content(self.0))
    }
}

/// One piece of a message or of a tool's result.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Block<'a> {
    /// Prose.
    Text(Text<'a>),
    /// The model's reasoning.
    Thinking(Text<'a>),
    /// A call to a tool.
    ToolUse(ToolUse<'a>),
    /// What a tool gave back.
    ToolResult(ToolResult<'a>),
    /// Any other block, such as an image.
    Other(Json<'a>),
}

impl<'a> Block<'a> {
    #[inline(always)]
    pub(super) fn new(json: Json<'a>) -> Self {
        let block = match &*json.text("type").unwrap_or_default().bytes() {
            b"text" => json.text("text").map(Self::Text),
            b"thinking" => json.text("thinking").map(Self::Thinking),
            b"tool_use" => Some(Self::ToolUse(ToolUse(json))),
            b"tool_result" => Some(Self::ToolResult(ToolResult(json))),
            _ => None,
        };
        block.unwrap_or(Self::Other(json))
    }

    /// The prose, if this is a [`Block::Text`].
    pub fn as_text(self) -> Option<Text<'a>> {
        if let Self::Text(text) = self { Some(text) } else { None }
    }
}

#[inline(always)]
fn content(line: Json<'_>) -> Option<Json<'_>> {
    line.get("message")?.get("content")
}

/// Content is a string or an array of blocks.
#[inline]
fn blocks<'a>(content: Option<Json<'a>>) -> impl Iterator<Item = Block<'a>> + use<'a> {
    let (mut bare, mut items) = (content.and_then(Json::as_text), content.map(Json::items));
    std::iter::from_fn(move || {
        bare.take().map(Block::Text).or_else(|| items.as_mut()?.next().map(Block::new))
    })
}

view! {
    /// A call to a tool.
    ToolUse {
        /// The id that its result repeats.
        id: Text<'a> = "id",
        name: Text<'a> = "name",
        input: Json<'a> = "input",
    }

    /// What a tool gave back. Results of parallel calls come in any order.
    ToolResult {
        tool_use_id: Text<'a> = "tool_use_id",
    }
}

impl<'a> ToolResult<'a> {
    /// Whether the tool failed or was denied.
    pub fn is_error(self) -> bool {
        self.0.get("is_error").and_then(Json::as_bool) == Some(true)
    }

    /// The content. A bare string is one [`Block::Text`].
    pub fn blocks(self) -> impl Iterator<Item = Block<'a>> + use<'a> {
        blocks(self.0.get("content"))
    }

    /// The text blocks, decoded and joined with line breaks.
    pub fn text(self) -> String {
        let parts: Vec<_> = self.blocks().filter_map(Block::as_text).map(Text::decode).collect();
        parts.join("\n")
    }
}
