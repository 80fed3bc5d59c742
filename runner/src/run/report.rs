//! How a run went.

use sandlease_sandbox_core::{Disposition, Exceeded, LeaseId, Origin, RunId, SandboxName};
use sandlease_stream_json::Outcome;
use serde::{Serialize, Serializer};

use super::StepOutput;
use crate::ChangeSet;

/// How a run went. It serialises as one flat object, with the keys of its outcome and its changes.
#[derive(Clone, Debug, Serialize)]
#[must_use = "the agent may have failed: check the outcome"]
#[non_exhaustive]
pub struct Report {
    /// The id under which its changes are saved.
    #[serde(skip)]
    pub run_id: RunId,
    /// The lease it ran in.
    pub lease_id: LeaseId,
    /// The sandbox it ran in.
    pub sandbox: SandboxName,
    /// Whether that sandbox was reused.
    #[serde(rename = "reused", serialize_with = "is_reused")]
    pub origin: Origin,
    /// Whether the agent succeeded, and what this run cost.
    #[serde(flatten)]
    pub outcome: Outcome,
    /// Whether that cost is Claude Code's own estimate: for a model with no price, or on a
    /// credential that the service holds.
    pub cost_is_estimate: bool,
    /// The check's last run, if it ran.
    pub check: Option<StepOutput>,
    /// The limit that ended the sandbox, if one did.
    #[serde(skip)]
    pub exceeded: Option<Exceeded>,
    /// Each `host:port` that the sandbox asked for and did not get. The texts are the agent's.
    pub denied_hosts: Vec<String>,
    /// What the agent changed, also if it failed.
    #[serde(flatten)]
    pub changes: ChangeSet,
    /// What became of the sandbox. After an error it is on record for the next sweep.
    #[serde(skip)]
    pub released: sandlease_sandbox_core::Result<Disposition>,
    /// Of the runs that it went on from.
    #[serde(skip)]
    pub(crate) earlier_prompts: Vec<String>,
}

fn is_reused<S: Serializer>(origin: &Origin, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_bool(origin.is_reused())
}
