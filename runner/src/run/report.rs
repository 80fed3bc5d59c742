//! How a run went.

use sandlease_sandbox_core::{Disposition, Exceeded, Origin, RunId, SandboxName};
use sandlease_stream_json::{FailureKind, Outcome, Status, Tokens};
use serde::{Serialize, Serializer};

use crate::{Applied, ChangeSet, Error, Reviewed, RunRecord, StepOutput};

/// How a run went. It serialises as its [record](Self::record).
#[derive(Clone, Debug)]
#[must_use = "the agent may have failed: check the outcome"]
#[non_exhaustive]
pub struct Report {
    /// The id under which its changes are saved.
    pub run_id: RunId,
    /// The sandbox it ran in.
    pub sandbox: SandboxName,
    /// Whether that sandbox was reused.
    pub origin: Origin,
    /// Whether every step succeeded, and what this run cost. Its kind of failure is one of the
    /// agent's, or of [`failure`](crate::failure).
    pub outcome: Outcome,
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

/// The outcome of a run in which nothing has failed and no agent has started.
pub(crate) fn idle() -> Outcome {
    let mut idle = Outcome::empty();
    (idle.status, idle.error_kind, idle.error_message) = (Status::Success, None, None);
    (idle.cost_usd, idle.tokens, idle.tokens_at_least) = (Some(0.0), Some(Tokens::default()), None);
    idle
}

/// Makes this a failure, though the agent's answer stands.
pub(super) fn overrule(outcome: &mut Outcome, kind: FailureKind, message: String) {
    (outcome.status, outcome.error_kind) = (Status::Error, Some(kind));
    outcome.error_message = Some(message);
}

/// Adds the cost and the counts of an earlier attempt.
pub(super) fn add_earlier(last: &mut Outcome, earlier: Outcome) {
    let is_whole =
        |it: &Outcome| it.cost_usd.and(it.tokens).is_some() && it.tokens_at_least.is_none();
    let least = |it: &Outcome| it.tokens_at_least.or(it.tokens).unwrap_or_default();
    // With a part unknown, the rest is a lower bound and is marked as one.
    last.tokens_at_least =
        (!is_whole(&earlier) || !is_whole(last)).then(|| least(&earlier) + least(last));
    last.tokens = earlier.tokens.into_iter().chain(last.tokens).reduce(|a, b| a + b);
    last.cost_usd = earlier.cost_usd.into_iter().chain(last.cost_usd).reduce(|a, b| a + b);
    last.session_id = last.session_id.take().or(earlier.session_id);
    last.model = last.model.take().or(earlier.model);
    last.lines += earlier.lines;
    last.bad_lines += earlier.bad_lines;
    last.results += earlier.results;
    last.tool_calls += earlier.tool_calls;
    last.permission_denials += earlier.permission_denials;
    last.denied_tools.retain(|name| !earlier.denied_tools.contains(name));
    last.denied_tools.splice(..0, earlier.denied_tools);
}
