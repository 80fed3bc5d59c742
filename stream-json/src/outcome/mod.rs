//! From lines to one verdict.

mod classify;
mod failure;
mod fold;
mod last_message;
mod recent;
mod run;
mod spend;

use serde::{Deserialize, Serialize};

pub use failure::FailureKind;
pub use fold::Fold;
pub use spend::Tokens;

/// Whether a run succeeded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    /// The last turn ended with a whole, successful result.
    Success,
    /// Anything else.
    Error,
}

/// How a run ended and what it spent. It serialises as one flat object.
///
/// Of several runs in one log, the cost and the counts are sums, and the rest is the last run's.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, smart_default::SmartDefault)]
#[non_exhaustive]
pub struct Outcome {
    /// The verdict.
    #[default(Status::Error)]
    pub status: Status,
    /// What went wrong; `None` on success.
    pub error_kind: Option<FailureKind>,
    /// On failure, the result's `errors` joined with `; `, else its text. Where
    /// there is neither, stderr or a description of how the stream ends.
    pub error_message: Option<String>,
    /// On success, the result's text, or if that is empty the text of the last
    /// main-thread message.
    pub summary: Option<String>,
    /// Claude Code's estimate of what this process spent, up to its last result.
    /// `None` when unknown, zero only when reported.
    pub cost_usd: Option<f64>,
    /// The tokens behind `cost_usd`, over all models.
    pub tokens: Option<Tokens>,
    /// A lower bound, given when no result accounts for the last turn.
    pub tokens_at_least: Option<Tokens>,
    /// The last one in the stream. After [`FailureKind::SessionNotFound`] it is the
    /// unknown id echoed back.
    pub session_id: Option<String>,
    /// The main thread's model.
    pub model: Option<String>,
    /// Runs in the stream: more than one if they were appended to one log.
    #[serde(default = "one")]
    #[default(1)]
    pub runs: u64,
    /// Runs before the last one that failed.
    #[serde(default)]
    pub earlier_failures: u64,
    /// Non-blank lines, bad ones included.
    pub lines: u64,
    /// Lines that could not be read.
    pub bad_lines: u64,
    /// Result lines.
    #[serde(default)]
    pub results: u64,
    /// Distinct tool calls, subagents' included.
    pub tool_calls: u64,
    /// Refused tool calls, over all results. They do not make a run fail.
    pub permission_denials: u64,
    /// The names of the first 64 tools that were refused, each once.
    #[serde(default)]
    pub denied_tools: Vec<String>,
    /// On success, the answer under `--json-schema`. `None` if the model ignored
    /// the schema, or the answer nests more than 127 deep.
    pub structured_output: Option<serde_json::Value>,
    /// When the usage limit that ended the run resets, in Unix seconds.
    pub limit_resets_at: Option<u64>,
    /// The exit code given to [`Fold::finish`].
    pub exit_code: Option<i32>,
    /// On failure, the first 4 KiB of the stderr given to [`Fold::finish`].
    pub stderr: Option<String>,
}

fn one() -> u64 {
    1
}

impl Outcome {
    /// Whether the run succeeded.
    pub fn is_success(&self) -> bool {
        self.status == Status::Success
    }

    /// Makes this a failure for a reason that the stream cannot show, such as a
    /// timeout. The answer goes; cost, session and counts stay.
    #[must_use]
    pub fn into_failure(self, kind: FailureKind, message: impl Into<String>) -> Self {
        Self {
            status: Status::Error,
            error_kind: Some(kind),
            error_message: Some(message.into()),
            summary: None,
            structured_output: None,
            ..self
        }
    }

    /// The best account of a failure: its message, else stderr.
    pub fn cause(&self) -> Option<&str> {
        self.error_message.as_deref().filter(|text| !text.is_empty()).or(self.stderr.as_deref())
    }

    /// Adds the cost and the counts of the runs before this one.
    fn add_earlier(&mut self, earlier: Self) {
        let at_least = |it: &Self| it.tokens_at_least.or(it.tokens).unwrap_or_default();
        if self.tokens_at_least.or(earlier.tokens_at_least).is_some() {
            self.tokens_at_least = Some(at_least(self) + at_least(&earlier));
        }
        self.cost_usd = spend::total(self.cost_usd, earlier.cost_usd);
        self.tokens = spend::total(self.tokens, earlier.tokens);
        self.runs += earlier.runs;
        self.earlier_failures += earlier.earlier_failures + u64::from(!earlier.is_success());
        self.lines += earlier.lines;
        self.bad_lines += earlier.bad_lines;
        self.results += earlier.results;
        self.tool_calls += earlier.tool_calls;
        self.permission_denials += earlier.permission_denials;
        let later = std::mem::replace(&mut self.denied_tools, earlier.denied_tools);
        later.iter().for_each(|name| run::add_denied(&mut self.denied_tools, name));
    }
}
