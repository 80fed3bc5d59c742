#![doc = include_str!("../README.md")]

pub mod agent;
mod batch;
pub mod claude;
#[cfg(feature = "codex")]
mod codex;
mod error;
mod guards;
mod record;
mod review;
mod run;
pub mod settings;

pub use agent::{Agent, ModelApi};
pub use batch::{
    Attempt, Batch, BatchEvent, BatchPlan, BatchReport, PlannedTask, TaskList, TaskReport,
};
pub use claude::{ClaudeVersion, Credential};
pub use error::{Error, ErrorKind, Remedy, Result};
pub(crate) use guards::Reservation;
pub use guards::{Budget, Budgets};
pub use record::{
    Activity, Prepared, Pruned, Records, RunList, RunRecord, RunStatus, Saved, Transcript,
};
pub use review::{Review, ReviewDecision, ReviewEvent, ReviewState, Reviewed};
pub use run::{
    Canceller, Drained, Job, Observed, Report, Run, RunEvent, RunSpec, Runner, Step, StepOutput,
    Task, command_with_env, failure, quoted,
};
pub use sandlease_changes::{
    Applied, ApplyOptions, Change, ChangeKind, ChangeLimits, ChangeSet, ChangeStore, Checkpoint,
    Commit, HoldReason, Resumed, SavedRun, SkipReason, Skipped, Undone, Workspace,
};
pub use sandlease_stream_json::Outcome as RunResult;
pub use settings::{Permissions, Settings, Trust};
