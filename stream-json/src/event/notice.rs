//! What Claude Code has to tell the person who runs it.

use crate::{Json, Text};

view! {
    /// Text from Claude Code itself, or the output of a slash command.
    Notice {
        /// `informational`, `notification` or `local_command_output`.
        subtype: Text<'a> = "subtype",
        /// Whether the turn stops here.
        prevents_continuation: bool = "prevent_continuation",
        /// What to show.
        text: Text<'a> = "content" | "text",
        /// How much it matters: a level such as `warning`, or a priority such as `high`.
        level: Text<'a> = "level" | "priority",
    }

    /// A tool call that was refused, as it happens or as a result lists it.
    ToolDenied {
        /// The tool's name.
        tool_name: Text<'a> = "tool_name",
        /// The id of the call.
        tool_use_id: Text<'a> = "tool_use_id",
        /// What the tool would have run with. Only a result gives it.
        input: Json<'a> = "tool_input",
        /// What the model is told.
        message: Text<'a> = "message",
        /// Why it was refused.
        reason: Text<'a> = "decision_reason",
    }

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

    /// The progress of a login.
    AuthStatus {
        /// Whether it is still going on.
        is_authenticating: bool = "isAuthenticating",
        /// Why it failed.
        error: Text<'a> = "error",
    } arrays {
        /// The lines that it printed.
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
        /// Why.
        reason: Text<'a> = "reason",
    }
}
