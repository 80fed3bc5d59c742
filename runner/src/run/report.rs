use sandlease_sandbox_core::{Disposition, Exceeded, LeaseId, Origin, RunId, SandboxName};
use serde::{Serialize, Serializer};

use crate::{Applied, ChangeSet, Error, Reviewed, RunRecord, RunResult, StepOutput};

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
    /// Whether every step succeeded, and what this run cost. Its `error_kind` may be one of
    /// [`failure`](crate::failure), and after a refused review or apply the answer stays.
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
