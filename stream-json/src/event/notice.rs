//! What Claude Code has to tell beside the conversation.

use crate::{Json, Text};

view! {
    /// News of a task, a hook, a tool or the session. Each event fills in what it knows.
    Notice {
        /// The `system` line's subtype.
        subtype: Text<'a> = "subtype",
        /// The id shared by the events of one task or hook.
        id: Text<'a> = "task_id" | "hook_id",
        /// The call that it is about, which a subagent's lines give as their parent.
        tool_use_id: Text<'a> = "tool_use_id",
        /// Such as `compacting`, `idle`, `completed` or `failed`.
        status: Text<'a> = "patch"."status" | "status" | "state" | "outcome",
        /// What to show.
        text: Text<'a> = "content" | "text" | "summary" | "description" | "reason" | "trigger" | "error",
    }

    /// The background work that is live now. It keeps Claude Code running after a result.
    BackgroundTasks {} arrays {
        /// Every live task; none once the last has ended.
        tasks: Notice<'a> = "tasks",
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
}
