//! What is kept of each run: a record, a transcript and the conversation.

mod apply;
mod layout;
mod prune;
mod read;
mod recorder;
mod secrets;
mod transcript;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::SystemTime;

use sandlease_sandbox_core::{LeaseId, RunId, rfc3339};
use sandlease_stream_json::Tokens;
use serde::{Deserialize, Serialize};
use smart_default::SmartDefault;

pub use self::prune::Pruned;
pub use self::read::{Records, RunList};
pub(crate) use self::recorder::Recorder;
pub(crate) use self::secrets::Secrets;
pub use self::transcript::Transcript;
pub(crate) use self::transcript::TranscriptWriter;
use crate::settings::Stored;
use crate::{Change, Commit, Resumed, Reviewed, Skipped, StepOutput};

/// Where a run stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
#[non_exhaustive]
pub enum RunStatus {
    /// It is a task of a batch, and has not started.
    Queued,
    /// Its process is at work.
    Running,
    /// It succeeded, any check passed, and any review approved.
    Success,
    /// It ended in another way: see [`RunRecord::error_kind`].
    Error,
    /// Its process ended before it did.
    Died,
    /// Another attempt at its task won.
    Superseded,
    /// Only its change set is known.
    Unknown,
}

/// Where a run's snapshot or preparation came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
#[non_exhaustive]
pub enum Prepared {
    /// The run made it.
    Made,
    /// An earlier run did.
    Reused,
}

/// What is on record about one run, as far as it got. It serialises as one flat object.
///
/// Its texts are the user's and the agent's: escape them for a terminal.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, SmartDefault)]
#[serde(default)]
#[non_exhaustive]
pub struct RunRecord {
    /// The run's id.
    pub id: RunId,
    /// The same, as a change set has it.
    pub run_id: Option<RunId>,
    /// Where it stands.
    #[default(RunStatus::Error)]
    pub status: RunStatus,
    /// What went wrong, as the code of a failure or of an error.
    pub error_kind: Option<String>,
    /// The same in words.
    pub error_message: Option<String>,
    /// What the agent was asked. A command has none.
    pub prompt: Option<String>,
    /// The command that ran in place of an agent.
    pub command: Option<String>,
    /// The run that it went on from.
    pub resumes: Option<RunId>,
    /// The prompts of that run and of those before it, oldest first.
    pub earlier_prompts: Vec<String>,
    /// If it is a reviewer's run, the run that it reviewed.
    pub reviews: Option<RunId>,
    /// Its settings, as in a [`RunSpec`](crate::RunSpec). A record of an earlier release has none.
    pub settings: Option<Stored>,
    /// The batch that it is part of.
    pub batch: Option<String>,
    /// Its task's id there.
    pub task: Option<String>,
    /// Which attempt at that task it is, from 1.
    pub attempt: Option<u32>,
    /// The branch that its changes were last put on, unless that was undone.
    pub branch: Option<String>,
    /// The folder that was copied in.
    pub workspace: Option<PathBuf>,
    /// That repository's `HEAD` at the time.
    pub base: Option<String>,
    /// The caller's labels.
    pub labels: BTreeMap<String, String>,
    /// The kind of provider.
    pub provider: Option<String>,
    /// Which agent worked. A command, and a run of an earlier release, has none.
    pub harness: Option<String>,
    /// The main thread's model.
    pub model: Option<String>,
    /// When it started. If its status is unknown, when its changes were saved.
    #[serde(with = "rfc3339")]
    #[default(SystemTime::now())]
    pub started_at: SystemTime,
    /// When it ended.
    #[serde(with = "rfc3339::optional")]
    pub ended_at: Option<SystemTime>,
    /// When the record was last added to.
    #[serde(with = "rfc3339")]
    #[default(SystemTime::now())]
    pub updated_at: SystemTime,
    /// What it has spent, if that is known.
    pub cost_usd: Option<f64>,
    /// The check's last run.
    pub check: Option<StepOutput>,
    /// Its latest review.
    pub review: Option<Reviewed>,
    /// Each `host:port` that the sandbox asked for and did not get.
    pub denied_hosts: Vec<String>,
    /// Whether its changes were applied, to files or to a branch, and not undone.
    pub applied: bool,
    /// Whether an apply or an undo of them is under way, or was killed.
    pub partly_applied: bool,
    /// If the run applied them itself: whether its check passed on the very tree that this made.
    pub checked: Option<bool>,
    /// What became of the earlier run's work, once the copy is whole.
    pub merge: Option<Resumed>,
    /// Whether its transcript stops short, at the limit of 256 MiB or at a write that failed.
    pub transcript_cut: bool,
    /// The company's id.
    pub company: Option<String>,
    /// The agent's id.
    pub agent: Option<String>,
    /// The issue's id.
    pub issue: Option<String>,
    /// The lease it ran in.
    pub lease_id: Option<LeaseId>,
    /// The sandbox it ran in.
    pub sandbox: Option<String>,
    /// Whether that was reused.
    pub reused: bool,
    /// Whether it made its snapshot or preparation, if it had one.
    pub prepared: Option<Prepared>,
    /// Whether its cost is an estimate.
    pub cost_is_estimate: bool,
    /// The files that it changed.
    pub changes: Vec<Change>,
    /// The rest of its change set, once that is saved.
    #[serde(flatten)]
    pub saved: Option<Saved>,
    /// What its agent or command did.
    #[serde(flatten)]
    pub activity: Activity,
}

/// What a record has of a [`ChangeSet`](crate::ChangeSet), beside its files.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Saved {
    /// The agent's commits.
    pub commits: Vec<Commit>,
    /// What could not come back.
    pub skipped: Vec<Skipped>,
    /// Whether work stayed in the sandbox.
    pub incomplete: bool,
    /// Ignored paths that stayed there.
    pub left_behind: Vec<String>,
}

/// The fields of a [`RunResult`](crate::RunResult) of these names, where they are known.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
#[expect(missing_docs, reason = "`RunResult` has them")]
pub struct Activity {
    pub summary: Option<String>,
    pub structured_output: Option<serde_json::Value>,
    pub tokens: Option<Tokens>,
    pub tokens_at_least: Option<Tokens>,
    pub session_id: Option<String>,
    pub runs: Option<u64>,
    pub earlier_failures: Option<u64>,
    pub lines: Option<u64>,
    pub bad_lines: Option<u64>,
    pub results: Option<u64>,
    pub tool_calls: Option<u64>,
    pub permission_denials: Option<u64>,
    pub denied_tools: Option<Vec<String>>,
    pub limit_resets_at: Option<u64>,
    pub exit_code: Option<i32>,
    pub stderr: Option<String>,
}

impl RunRecord {
    /// Whether it ended badly, or died.
    pub fn has_failed(&self) -> bool {
        matches!(self.status, RunStatus::Error | RunStatus::Died)
    }

    /// The best account of its failure: the message, else the agent's stderr.
    pub fn cause(&self) -> Option<&str> {
        self.error_message.as_deref().or(self.activity.stderr.as_deref())
    }

    /// What it and its review cost together, as far as that is known.
    pub fn total_cost_usd(&self) -> Option<f64> {
        Some(self.cost_usd? + self.review.as_ref().and_then(|it| it.cost_usd).unwrap_or(0.0))
    }

    /// Whether its id was made up for it, so that the start of that id names it too.
    pub fn has_generated_id(&self) -> bool {
        let is_named = self.batch.is_none()
            && self.settings.as_ref().is_some_and(|it| it.contains_key("runId"));
        !is_named && is_like_generated(&self.id) && self.id.len() == 16
    }

    /// How many files it changed, once its changes are saved.
    pub fn files_changed(&self) -> Option<usize> {
        self.saved.as_ref().map(|_| self.changes.len())
    }

    /// Its settings, or for a record from before they were stored, those that its fields give.
    pub(crate) fn known_settings(&self) -> Stored {
        self.settings.clone().unwrap_or_else(|| {
            let Self { workspace, labels, company, agent, issue, .. } = self;
            let labels = Some(labels).filter(|it| !it.is_empty());
            let known = serde_json::json!({
                "workspace": workspace, "label": labels, "company": company, "agent": agent, "issue": issue,
            });
            let known = known.as_object().into_iter().flatten().filter(|it| !it.1.is_null());
            known.map(|(key, value)| (key.clone(), value.clone())).collect()
        })
    }

    /// Its prompt, after those of the runs that it went on from.
    pub(crate) fn prompts(&self) -> Vec<String> {
        self.earlier_prompts.iter().chain(&self.prompt).cloned().collect()
    }
}

fn is_like_generated(id: &str) -> bool {
    id.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}
