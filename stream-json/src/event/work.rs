//! Work that goes on beside the model: tasks, hooks and tools.

use std::time::Duration;

use crate::{Json, Text};

view! {
    /// News of a subagent or a background command. Each event fills in what it knows, and an
    /// update holds the fields that changed in `patch`.
    Task {
        id: Text<'a> = "task_id",
        /// The call that started it, which a subagent's lines give as their parent.
        tool_use_id: Text<'a> = "tool_use_id",
        /// What runs, such as `local_bash`.
        kind: Text<'a> = "task_type",
        /// Which subagent, such as `general-purpose`.
        subagent_type: Text<'a> = "subagent_type",
        /// What the subagent was asked.
        prompt: Text<'a> = "prompt",
        last_tool_name: Text<'a> = "last_tool_name",
        summary: Text<'a> = "summary",
        /// Where its output is. May be empty.
        output_file: Text<'a> = "output_file",
        /// The subagent's tokens.
        total_tokens: u64 = "usage"."total_tokens",
        /// The subagent's tool calls.
        tool_uses: u64 = "usage"."tool_uses",
        error: Text<'a> = "patch"."error",
        /// Such as `running`, `completed`, `failed`, `killed` or `stopped`.
        status: Text<'a> = "patch"."status" | "status",
        description: Text<'a> = "patch"."description" | "description",
        /// Whether the turn goes on without it.
        is_backgrounded: bool = "patch"."is_backgrounded" | "is_backgrounded",
        duration: Duration = "duration_ms" | "usage"."duration_ms",
    }

    /// The background work that is live now. It keeps Claude Code running after a result.
    BackgroundTasks {} arrays {
        /// Every live task; none once the last has ended.
        tasks: Task<'a> = "tasks",
    }

    /// News of a hook. Each event fills in what it knows.
    Hook {
        /// The id shared by the events of one run of it. 2.0 gives none.
        id: Text<'a> = "hook_id",
        /// Such as `SessionStart:startup`.
        name: Text<'a> = "hook_name",
        /// What it runs on, such as `PreToolUse`.
        trigger: Text<'a> = "hook_event",
        stdout: Text<'a> = "stdout",
        stderr: Text<'a> = "stderr",
        exit_code: u64 = "exit_code",
        /// `success`, `error` or `cancelled`.
        outcome: Text<'a> = "outcome",
    }

    /// A sign of life from a slow tool.
    ToolProgress {
        tool_use_id: Text<'a> = "tool_use_id",
        tool_name: Text<'a> = "tool_name",
        /// The call that started the subagent; `None` on the main thread.
        parent_tool_use_id: Text<'a> = "parent_tool_use_id",
    }
}

impl ToolProgress<'_> {
    /// How long the tool has run.
    pub fn elapsed(self) -> Option<Duration> {
        Duration::try_from_secs_f64(self.0.get("elapsed_time_seconds")?.as_f64()?).ok()
    }
}

view! {
    /// A description of several tool calls.
    ToolSummary {
        summary: Text<'a> = "summary",
    } arrays {
        tool_use_ids: Text<'a> = "preceding_tool_use_ids",
    }
}
