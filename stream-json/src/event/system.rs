use std::time::Duration;

use super::items;
use crate::{Json, Text};

view! {
    /// The start of a turn. It is not always the first line, and a start-up
    /// failure has none.
    Init {
        /// The conversation's id, for `--resume`.
        session_id: Text<'a> = "session_id",
        /// The main thread's model.
        model: Text<'a> = "model",
        /// Claude Code's version. 1.0 does not give it.
        version: Text<'a> = "claude_code_version",
        /// The working directory.
        cwd: Text<'a> = "cwd",
        /// The permission mode, such as `default`.
        permission_mode: Text<'a> = "permissionMode",
    }
}

impl<'a> Init<'a> {
    /// The names of the tools on offer.
    pub fn tools(self) -> impl Iterator<Item = Text<'a>> + use<'a> {
        items(self.0.get("tools")).filter_map(Json::as_text)
    }
}

view! {
    /// A failed call to the model that will be repeated. Even a 401 is.
    ApiRetry {
        /// Which retry this is, from 1.
        attempt: u64 = "attempt",
        /// How many retries there may be.
        max_retries: u64 = "max_retries",
        /// The wait before the next call.
        delay: Duration = "retry_delay_ms",
        /// The HTTP status, if there was an answer.
        status: u64 = "error_status",
        /// The cause, such as `authentication_failed`.
        error: Text<'a> = "error",
    }
}

view! {
    /// The background work that is live now. It keeps Claude Code running after a result.
    BackgroundTasks {}
}

impl<'a> BackgroundTasks<'a> {
    /// Every live task; none once the last has ended.
    pub fn tasks(self) -> impl Iterator<Item = BackgroundTask<'a>> + use<'a> {
        items(self.0.get("tasks")).map(BackgroundTask)
    }
}

view! {
    /// A command or subagent that runs in the background.
    BackgroundTask {
        /// The task's id.
        id: Text<'a> = "task_id",
        /// What runs, such as `local_bash`.
        kind: Text<'a> = "task_type",
        /// The model's description of it.
        description: Text<'a> = "description",
    }
}

view! {
    /// The state of a subscription's limit. Healthy runs report it too.
    RateLimit {
        /// `allowed`, `allowed_warning` or `rejected`.
        status: Text<'a> = "rate_limit_info"."status",
        /// Which limit, such as `five_hour`.
        kind: Text<'a> = "rate_limit_info"."rateLimitType",
        /// When the limit resets, in Unix seconds.
        resets_at: u64 = "rate_limit_info"."resetsAt",
        /// How much of the limit is used.
        utilization: f64 = "rate_limit_info"."utilization",
    }
}

impl RateLimit<'_> {
    /// Whether the limit has been reached.
    pub fn is_rejected(self) -> bool {
        self.status().is_some_and(|status| status == "rejected")
    }
}
