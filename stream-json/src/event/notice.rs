//! What Claude Code has to tell the person who runs it.

use super::items;
use crate::{Json, Text};

view! {
    /// Text from Claude Code itself, or the output of a slash command.
    Notice {
        /// `informational`, `notification` or `local_command_output`.
        subtype: Text<'a> = "subtype",
        /// Whether the turn stops here.
        prevents_continuation: bool = "prevent_continuation",
    }
}

impl<'a> Notice<'a> {
    /// What to show.
    pub fn text(self) -> Option<Text<'a>> {
        self.0.text("content").or_else(|| self.0.text("text"))
    }

    /// How much it matters: a level such as `warning`, or a priority such as `high`.
    pub fn level(self) -> Option<Text<'a>> {
        self.0.text("level").or_else(|| self.0.text("priority"))
    }
}

view! {
    /// A tool call that was refused, as it happens.
    ToolDenied {
        /// The tool's name.
        tool_name: Text<'a> = "tool_name",
        /// The id of the call.
        tool_use_id: Text<'a> = "tool_use_id",
        /// What the model is told.
        message: Text<'a> = "message",
        /// Why it was refused.
        reason: Text<'a> = "decision_reason",
    }
}

view! {
    /// A refusal by the model.
    Refusal {
        /// The model that refused.
        model: Text<'a> = "original_model",
        /// The model that takes over, if any does.
        fallback_model: Text<'a> = "fallback_model",
        /// The API's category for it.
        category: Text<'a> = "api_refusal_category",
        /// The API's explanation.
        explanation: Text<'a> = "api_refusal_explanation",
    }
}

view! {
    /// The progress of a login.
    AuthStatus {
        /// Whether it is still going on.
        is_authenticating: bool = "isAuthenticating",
        /// Why it failed.
        error: Text<'a> = "error",
    }
}

impl<'a> AuthStatus<'a> {
    /// The lines that it printed.
    pub fn output(self) -> impl Iterator<Item = Text<'a>> + use<'a> {
        items(self.0.get("output")).filter_map(Json::as_text)
    }
}

view! {
    /// A failure to save, after which the session may not resume whole.
    WritesLost {
        /// `ENOSPC` or `EDQUOT`.
        error_code: Text<'a> = "error_code",
    }
}

impl<'a> WritesLost<'a> {
    /// What was not saved: `transcript` or `global_config`.
    pub fn lost(self) -> impl Iterator<Item = Text<'a>> + use<'a> {
        items(self.0.get("lost")).filter_map(Json::as_text)
    }
}

view! {
    /// Notice that the process is about to end.
    ShuttingDown {
        /// Why.
        reason: Text<'a> = "reason",
    }
}
