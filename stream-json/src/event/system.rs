use std::time::Duration;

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
        cwd: Text<'a> = "cwd",
        /// The permission mode, such as `default`.
        permission_mode: Text<'a> = "permissionMode",
    } arrays {
        tools: Text<'a> = "tools",
    }

    /// A failed call to the model that will be repeated. Even a 401 is.
    ApiRetry {
        /// Which retry this is, from 1.
        attempt: u64 = "attempt",
        max_retries: u64 = "max_retries",
        delay: Duration = "retry_delay_ms",
        /// The HTTP status, if there was an answer.
        status: u64 = "error_status",
        /// The cause, such as `authentication_failed`.
        error: Text<'a> = "error",
        /// When the usage limit that is being waited for resets, in Unix seconds.
        limit_resets_at: u64 = "usage_limit"."resets_at",
    }

    /// The state of a subscription's limit. Healthy runs report it too.
    RateLimit {
        /// `allowed`, `allowed_warning` or `rejected`.
        status: Text<'a> = "rate_limit_info"."status",
        /// Which limit, such as `five_hour`.
        kind: Text<'a> = "rate_limit_info"."rateLimitType",
        /// When the limit resets, in Unix seconds.
        resets_at: u64 = "rate_limit_info"."resetsAt",
        utilization: f64 = "rate_limit_info"."utilization",
    }
}

impl RateLimit<'_> {
    /// Whether the limit has been reached.
    pub fn is_rejected(self) -> bool {
        self.status().is_some_and(|status| status == "rejected")
    }
}
