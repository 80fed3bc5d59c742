//! Copies a workspace into a sandbox, and brings its changes back to review and apply.
//!
//! Commands work on a copy of a [`Workspace`]. A [`ChangeStore`] copies it in and saves what
//! changed as a [`ChangeSet`], which reaches the host's files only on [`ChangeSet::apply`].
//! [`ChangeStore`] has an example.

mod blocking;
mod error;
mod git;
mod set;
mod workspace;

pub use error::{Error, ErrorKind, Remedy, Result};
pub use set::{
    Applied, ApplyOptions, Change, ChangeKind, ChangeLimits, ChangeSet, ChangeStore, Commit,
    HoldReason, SavedRun, SkipReason, Skipped, Undone,
};
pub use workspace::{Checkpoint, Workspace};
