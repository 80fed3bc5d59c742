//! How a run went.

use sandlease_sandbox_core::{Disposition, Exceeded, LeaseId, Origin, RunId, SandboxName};
use sandlease_stream_json::{FailureKind, Outcome, Status, Tokens};
use serde::{Serialize, Serializer};
use smart_default::SmartDefault;

use crate::{Applied, ChangeSet, Error, Reviewed, RunRecord, StepOutput};

/// How a run went. It serialises as its [record](Self::record).
#[derive(Clone, Debug)]
#[must_use = "the agent may have failed: check the outcome"]
#[non_exhaustive]
pub struct Report {
    /// The id under which its changes are saved.
    pub run_id: RunId,
    /// The lease it ran in.
    pub lease_id: LeaseId,
    /// The sandbox it ran in.
    pub sandbox: SandboxName,
    /// Whether that sandbox was reused.
    pub origin: Origin,
    /// Whether every step succeeded, and what this run cost.
    pub outcome: RunResult,
    /// Whether that cost is an estimate: for a model with no price, or on a
    /// credential that the service holds.
    pub cost_is_estimate: bool,
    /// How much more the API may have billed for replies that were cut. It counts against the cap.
    pub unconfirmed_usd: f64,
    /// The check's last run, if it ran.
    pub check: Option<StepOutput>,
    /// The limit that ended the sandbox, if one did.
    pub exceeded: Option<Exceeded>,
    /// Each `host:port` that the sandbox asked for and did not get. The texts are the agent's.
    pub denied_hosts: Vec<String>,
    /// What was changed, also if the run failed.
    pub changes: ChangeSet,
    /// What became of the sandbox. After an error it is on record for the next sweep.
    pub released: sandlease_sandbox_core::Result<Disposition>,
    /// The review, if the task asked for one and got that far.
    pub review: Option<Reviewed>,
    /// What was applied, if the task asked for that and got that far, or why its patch or its
    /// apply failed.
    pub delivered: Result<Option<Applied>, Error>,
    /// What is on record about it.
    pub record: RunRecord,
}

impl Report {
    /// What it took of its cap: all, if its cost is unknown.
    pub(crate) fn taken_usd(&self) -> f64 {
        self.outcome.cost_usd.unwrap_or(f64::INFINITY) + self.unconfirmed_usd
    }

    /// What the run and its review cost together, if all of that is known.
    pub fn total_cost_usd(&self) -> Option<f64> {
        let review = self.review.as_ref().map_or(Some(0.0), |review| review.cost_usd);
        Some(self.outcome.cost_usd? + review?)
    }
}

impl Serialize for Report {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.record.serialize(serializer)
    }
}

/// A run's verdict, and what its agent did and spent. The default is that of a run in which
/// nothing has failed and no agent has started.
#[derive(Clone, Debug, PartialEq, Serialize, SmartDefault)]
#[non_exhaustive]
pub struct RunResult {
    /// The verdict.
    #[default(Status::Success)]
    pub status: Status,
    /// What went wrong: one of the agent's kinds, or of [`failure`](crate::failure).
    pub error_kind: Option<FailureKind>,
    /// The same in words.
    pub error_message: Option<String>,
    /// The agent's answer, if it succeeded and passed any check.
    pub summary: Option<String>,
    /// The same under a JSON schema.
    pub structured_output: Option<serde_json::Value>,
    /// What it spent, if that is known.
    #[default(Some(0.0))]
    pub cost_usd: Option<f64>,
    /// The tokens behind that.
    #[default(Some(Tokens::default()))]
    pub tokens: Option<Tokens>,
    /// A lower bound, given when some call was not counted to its end.
    pub tokens_at_least: Option<Tokens>,
    /// The agent's id for its conversation.
    pub session_id: Option<String>,
    /// The main thread's model.
    pub model: Option<String>,
    /// The runs in the agent's output: 1, unless it is a log that several were appended to.
    #[default(1)]
    pub runs: u64,
    /// Those of them before the last one that failed.
    pub earlier_failures: u64,
    /// Lines of its output.
    pub lines: u64,
    /// Those that could not be read.
    pub bad_lines: u64,
    /// Those that were results.
    pub results: u64,
    /// Its tool calls, subagents' included.
    pub tool_calls: u64,
    /// Those that were refused.
    pub permission_denials: u64,
    /// The names of the first 64 tools that were refused.
    pub denied_tools: Vec<String>,
    /// When the usage limit that ended the run resets, in Unix seconds.
    pub limit_resets_at: Option<u64>,
    /// The agent's or the command's exit code, as a shell gives it.
    pub exit_code: Option<i32>,
    /// On failure, the end of the agent's stderr.
    pub stderr: Option<String>,
}

impl RunResult {
    /// Whether the run succeeded.
    pub fn is_success(&self) -> bool {
        self.status == Status::Success
    }

    /// The best account of a failure: its message, else stderr.
    pub fn cause(&self) -> Option<&str> {
        self.error_message.as_deref().filter(|text| !text.is_empty()).or(self.stderr.as_deref())
    }

    /// Makes this a failure. The answer goes; cost and counts stay.
    #[must_use]
    pub fn into_failure(mut self, kind: FailureKind, message: impl Into<String>) -> Self {
        (self.summary, self.structured_output) = (None, None);
        self.overrule(kind, message.into());
        self
    }

    /// Makes this a failure, though the agent's answer stands.
    pub(crate) fn overrule(&mut self, kind: FailureKind, message: String) {
        (self.status, self.error_kind) = (Status::Error, Some(kind));
        self.error_message = Some(message);
    }

    /// Adds the cost and the counts of an earlier attempt.
    pub(crate) fn add_earlier(&mut self, earlier: Self) {
        let is_whole =
            |it: &Self| it.cost_usd.and(it.tokens).is_some() && it.tokens_at_least.is_none();
        let least = |it: &Self| it.tokens_at_least.or(it.tokens).unwrap_or_default();
        // With a part unknown, the rest is a lower bound and is marked as one.
        self.tokens_at_least =
            (!is_whole(&earlier) || !is_whole(self)).then(|| least(&earlier) + least(self));
        self.tokens = earlier.tokens.into_iter().chain(self.tokens).reduce(|a, b| a + b);
        self.cost_usd = earlier.cost_usd.into_iter().chain(self.cost_usd).reduce(|a, b| a + b);
        self.session_id = self.session_id.take().or(earlier.session_id);
        self.model = self.model.take().or(earlier.model);
        self.lines += earlier.lines;
        self.bad_lines += earlier.bad_lines;
        self.results += earlier.results;
        self.tool_calls += earlier.tool_calls;
        self.permission_denials += earlier.permission_denials;
        self.denied_tools.retain(|name| !earlier.denied_tools.contains(name));
        self.denied_tools.splice(..0, earlier.denied_tools);
    }
}

impl From<Outcome> for RunResult {
    fn from(it: Outcome) -> Self {
        Self {
            status: it.status,
            error_kind: it.error_kind,
            error_message: it.error_message,
            summary: it.summary,
            cost_usd: it.cost_usd,
            tokens: it.tokens,
            tokens_at_least: it.tokens_at_least,
            session_id: it.session_id,
            model: it.model,
            runs: it.runs,
            earlier_failures: it.earlier_failures,
            lines: it.lines,
            bad_lines: it.bad_lines,
            results: it.results,
            tool_calls: it.tool_calls,
            permission_denials: it.permission_denials,
            denied_tools: it.denied_tools,
            structured_output: it.structured_output,
            limit_resets_at: it.limit_resets_at,
            exit_code: it.exit_code,
            stderr: it.stderr,
        }
    }
}
