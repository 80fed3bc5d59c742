//! From lines to one verdict.

mod classify;
mod failure;
mod fold;
mod recent;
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
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Outcome {
    /// The verdict.
    pub status: Status,
    /// What went wrong; `None` on success.
    pub error_kind: Option<FailureKind>,
    /// The result's `errors` joined with `; `, else its text. `None` when the
    /// stream gives no reason: see [`cause`](Self::cause).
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

impl Outcome {
    /// The outcome of a stream with nothing in it: [`FailureKind::NoResult`].
    pub fn empty() -> Self {
        Fold::new().finish(None, "")
    }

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
}
