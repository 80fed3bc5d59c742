//! Runs a coding agent in a leased sandbox, and brings its changes back for review.
//!
//! A [`Runner`] takes a [`Task`] and gives a [`Run`]: a stream of events, and then a [`Report`].
//!
//! The agent works on a copy of a [`Workspace`]. A [`ChangeStore`] copies it in and saves what
//! changed as a [`ChangeSet`], which reaches the host's files only on [`ChangeSet::apply`].

mod changes;
mod error;
mod guards;
mod review;
mod run;
mod workspace;

pub use changes::{
    Applied, ApplyOptions, Change, ChangeKind, ChangeLimits, ChangeSet, ChangeStore, Commit,
    SavedRun, SkipReason, Skipped,
};
pub use error::{Error, ErrorKind, Result};
pub use guards::{Budget, Budgets, Drained, LoopBreaker, LoopEvidence, Reservation};
pub use review::{Review, ReviewDecision, ReviewEvent, ReviewState, Reviewed};
pub use run::{
    Canceller, Credential, Finished, Job, ModelApi, Permissions, Report, Run, RunEvent, Runner,
    Task, Trust,
};
pub use workspace::Workspace;
