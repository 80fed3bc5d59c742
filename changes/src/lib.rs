#![doc = include_str!("../README.md")]
//!
//! A [`ChangeStore`] copies a [`Workspace`] in, and saves what changed as a [`ChangeSet`]. That
//! reaches the host's files only on [`ChangeSet::apply`]. Any process can load it later, or undo it.

mod error;
mod git;
mod set;
mod workspace;

pub use error::{Error, ErrorKind, Remedy, Result};
pub use set::{
    Applied, ApplyOptions, Change, ChangeKind, ChangeLimits, ChangeSet, ChangeStore, Claim, Commit,
    HoldReason, SavedRun, SkipReason, Skipped, Undone,
};
pub use workspace::{Checkpoint, Resumed, Workspace};
