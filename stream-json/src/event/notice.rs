//! What Claude Code has to tell the person who runs it.

use crate::{Json, Text};

view! {
    /// Text from Claude Code itself, or the output of a slash command.
    Notice {
        /// `informational`, `notification` or `local_command_output`.
        subtype: Text<'a> = "subtype",
        prevents_continuation: bool = "prevent_continuation",
        text: Text<'a> = "content" | "text",
        /// How much it matters: a level such as `warning`, or a priority such as `high`.
        level: Text<'a> = "level" | "priority",
    }

    /// A tool call that was refused, as it happens or as a result lists it.
    ToolDenied {
        tool_name: Text<'a> = "tool_name",
        tool_use_id: Text<'a> = "tool_use_id",
        /// What the tool would have run with. Only a result gives it.
        input: Json<'a> = "tool_input",
        /// What the model is told.
        message: Text<'a> = "message",
        reason: Text<'a> = "decision_reason",
    }

    /// A refusal by the model.
    Refusal {
        model: Text<'a> = "original_model",
        /// The model that takes over, if any does.
        fallback_model: Text<'a> = "fallback_model",
        category: Text<'a> = "api_refusal_category",
        explanation: Text<'a> = "api_refusal_explanation",
    }

    /// The progress of a login.
    AuthStatus {
        is_authenticating: bool = "isAuthenticating",
        error: Text<'a> = "error",
    } arrays {
        output: Text<'a> = "output",
    }

    /// A failure to save, after which the session may not resume whole.
    WritesLost {
        /// `ENOSPC` or `EDQUOT`.
        error_code: Text<'a> = "error_code",
    } arrays {
        /// What was not saved: `transcript` or `global_config`.
        lost: Text<'a> = "lost",
    }

    /// Notice that the process is about to end.
    ShuttingDown {
        reason: Text<'a> = "reason",
    }
}
