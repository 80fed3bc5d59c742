use std::time::Duration;

use super::{Field, ToolDenied};
use crate::{Json, Text, Tokens};

view! {
    /// The end of a turn. A run can have several, so leave the verdict and the
    /// cost to a [`Fold`](crate::Fold).
    TurnResult {
        /// `success`, even for an API failure, or one of the `error_*` subtypes.
        subtype: Text<'a> = "subtype",
        /// Set for an API failure. 1.0 and 2.0 leave it false for other failures.
        is_error: bool = "is_error",
        /// The answer, or the description of an API failure.
        text: Text<'a> = "result",
        /// The answer under `--json-schema`, unless the model ignored the schema.
        structured_output: Json<'a> = "structured_output",
        /// Why the turn ended, such as `completed` or `aborted_tools`.
        terminal_reason: Text<'a> = "terminal_reason",
        /// Why the model stopped, such as `end_turn` or `refusal`.
        stop_reason: Text<'a> = "stop_reason",
        /// Why Claude Code did not start, such as `resume_target_not_found`.
        startup_failure_reason: Text<'a> = "startup_failure_reason",
        /// The cause of an API failure, such as `usage_limit_reached`.
        api_error: Text<'a> = "api_error",
        api_error_status: u64 = "api_error_status",
        /// A running total in dollars, which can include resumed runs.
        total_cost_usd: f64 = "total_cost_usd",
        duration: Duration = "duration_ms",
    } arrays {
        /// The messages of an `error_*` result.
        errors: Text<'a> = "errors",
        /// The tool calls that were refused in this turn.
        permission_denials: ToolDenied<'a> = "permission_denials",
    }
}

impl<'a> TurnResult<'a> {
    /// Whether the subtype is `success` and `is_error` is false. Neither is enough alone.
    pub fn is_success(self) -> bool {
        self.subtype().is_some_and(|subtype| subtype == "success") && self.is_error() == Some(false)
    }

    /// Running totals by model, which can include resumed runs.
    pub fn model_usage(self) -> Option<impl Iterator<Item = ModelUsage<'a>> + use<'a>> {
        self.0.get("modelUsage").and_then(by_model)
    }

    /// What was spent since the last result. 1.0 and 2.0 do not say.
    pub fn model_usage_since_last_result(
        self,
    ) -> Option<impl Iterator<Item = ModelUsage<'a>> + use<'a>> {
        self.0.get("model_usage_since_last_result").and_then(by_model)
    }
}

fn by_model<'a>(table: Json<'a>) -> Option<impl Iterator<Item = ModelUsage<'a>> + use<'a>> {
    let rows = table.members().map(|(model, usage)| ModelUsage {
        model,
        tokens: tokens(usage),
        cost_usd: usage.get("costUSD").and_then(Json::as_f64),
    });
    table.is_object().then_some(rows)
}

fn tokens(usage: Json<'_>) -> Option<Tokens> {
    // Cache counts may be left out where no cache was used.
    let cached =
        |count: Option<Json<'_>>| count.filter(|n| !n.is_null()).map_or(Some(0), u64::read);
    Some(Tokens {
        input: u64::read(usage.get("inputTokens")?)?,
        output: u64::read(usage.get("outputTokens")?)?,
        cache_read: cached(usage.get("cacheReadInputTokens"))?,
        cache_creation: cached(usage.get("cacheCreationInputTokens"))?,
    })
}

/// What was spent on one model, subagents and compaction included.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct ModelUsage<'a> {
    /// The model's name.
    pub model: Text<'a>,
    /// Its tokens, unless a count is unreadable.
    pub tokens: Option<Tokens>,
    /// Claude Code's estimate of their price.
    pub cost_usd: Option<f64>,
}
