//! What is kept of each run: a record, a transcript and the conversation.

mod layout;
mod prune;
mod read;
mod recorder;
mod transcript;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::SystemTime;

use sandlease_sandbox_core::{RunId, rfc3339};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

pub use self::prune::Pruned;
pub use self::read::{Records, RunList};
pub(crate) use self::recorder::{Recorder, Secrets};
pub use self::transcript::Transcript;
pub(crate) use self::transcript::TranscriptWriter;
use crate::{Reviewed, StepOutput};

/// Where a run stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
#[non_exhaustive]
pub enum RunStatus {
    /// Its process is at work.
    Running,
    /// It succeeded, any check passed, and any review approved.
    Success,
    /// It ended in another way: see [`RunRecord::error_kind`].
    Error,
    /// Its process ended before it did.
    Died,
    /// Only its change set is known.
    Unknown,
}

/// What is on record about one run or [job](crate::Job). It serialises as a
/// [`Report`](crate::Report) does, with more keys.
///
/// Its texts are the user's and the agent's: escape them for a terminal.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RunRecord {
    /// The run's id.
    pub id: RunId,
    /// Where it stands.
    pub status: RunStatus,
    /// What went wrong, as the code of a failure or of an error.
    pub error_kind: Option<String>,
    /// The same in words.
    pub error_message: Option<String>,
    /// What the agent was asked. A job has none.
    pub prompt: Option<String>,
    /// What a job ran.
    pub command: Option<String>,
    /// The run that it went on from.
    pub resumes: Option<RunId>,
    /// The prompts of that run and of those before it, oldest first.
    #[serde(default)]
    pub earlier_prompts: Vec<String>,
    /// If it is a reviewer's run, the run that it reviewed.
    pub reviews: Option<RunId>,
    /// The folder that was copied in.
    pub workspace: Option<PathBuf>,
    /// That repository's `HEAD` at the time.
    pub base: Option<String>,
    /// The caller's labels.
    #[serde(default)]
    pub labels: BTreeMap<String, String>,
    /// The kind of provider.
    pub provider: Option<String>,
    /// The main thread's model.
    pub model: Option<String>,
    /// When it started. If its status is unknown, when its changes were saved.
    #[serde(with = "rfc3339")]
    pub started_at: SystemTime,
    /// When it ended.
    #[serde(default, with = "rfc3339::optional")]
    pub ended_at: Option<SystemTime>,
    /// When the record was last added to.
    #[serde(with = "rfc3339")]
    pub updated_at: SystemTime,
    /// What it has spent, if that is known.
    pub cost_usd: Option<f64>,
    /// The check's last run.
    pub check: Option<StepOutput>,
    /// Its latest review.
    pub review: Option<Reviewed>,
    /// Each `host:port` that the sandbox asked for and did not get.
    #[serde(default)]
    pub denied_hosts: Vec<String>,
    /// Whether its changes were applied, to files or to a branch, and not undone.
    #[serde(default)]
    pub applied: bool,
    /// Whether its transcript stops short, at the limit of 256 MiB or at a write that failed.
    #[serde(default)]
    pub transcript_cut: bool,
    /// The other keys of its report, such as `summary`, `tokens` and `changes`, as far as it got.
    #[serde(flatten)]
    pub details: Map<String, Value>,
}

impl RunRecord {
    /// Whether it ended badly, or died.
    pub fn has_failed(&self) -> bool {
        matches!(self.status, RunStatus::Error | RunStatus::Died)
    }

    /// How many files it changed, once its changes are saved.
    pub fn files_changed(&self) -> Option<usize> {
        Some(self.details.get("changes")?.as_array()?.len())
    }

    /// Its prompt, after those of the runs that it went on from.
    pub(crate) fn prompts(&self) -> Vec<String> {
        self.earlier_prompts.iter().chain(&self.prompt).cloned().collect()
    }
}
