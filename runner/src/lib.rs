#![doc = include_str!("../README.md")]
//!
//! A [`Runner`] takes a [`Task`] and gives a [`Run`]: a stream of events, and then a [`Report`].
//!
//! The agent works on a copy of a [`Workspace`]. A [`ChangeStore`] copies it in and saves what
//! changed as a [`ChangeSet`], which reaches the host's files only on [`ChangeSet::apply`].
//! Each run leaves a [`RunRecord`], which [`Records`] reads in any process.
//!
//! | To | Use |
//! |---|---|
//! | Work through a list of tasks | [`Batch`] |
//! | Install dependencies first, or test the work | [`Task::with_prepare`], [`Task::with_setup`], [`Task::with_check`] |
//! | Limit the cost | [`Task::with_budget`], [`Runner::budgets`] |
//! | Go on from an earlier run | [`Task::with_resume`] |
//! | Have another model read the diff | [`Task::with_review`], [`Runner::review`] |
//! | Deliver the changes | [`Task::with_apply`], [`Task::with_patch`] |
//! | Store a task, and run it later | [`RunSpec`] |
//! | Use another agent | [`Task::with_harness`], [`Agent`] |
//! | Shut down with all work saved | [`Runner::drain`] |
//! | Run commands of your own in place of an agent | [`Task::command`], [`Runner::begin`] |
//!
//! The `sandlease` crate builds a runner from settings, and its docs have examples that run.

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
