//! What a change set holds.

use std::fmt;
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde::de::DeserializeOwned;

use sandlease_sandbox_core::RunId;

use super::blobs::Blobs;
use super::change::{Change, Commit, Skipped, branch_name};
use super::format::{self, SetRecord};
use super::path::Raw;
use super::store::ChangeStore;
use crate::error::Result;

const NOTE: &str = "task.json";

/// What one run changed in its copy of a workspace.
///
/// It holds both sides of every change, so it does not depend on the sandbox, and its diff does not
/// depend on the workspace. Get one from [`ChangeStore::bring_out`] or [`ChangeStore::load`].
#[derive(Clone)]
pub struct ChangeSet {
    pub(super) store: ChangeStore,
    pub(super) record: SetRecord,
    pub(super) blobs: Blobs,
    pub(super) changes: Vec<Change>,
    pub(super) skipped: Vec<Skipped>,
    pub(super) left_behind: Vec<PathBuf>,
    pub(super) commits: Vec<Commit>,
}

impl ChangeSet {
    /// The run that made the changes.
    pub fn run_id(&self) -> &RunId {
        &self.record.run_id
    }

    /// The folder that was copied in, unless the workspace was empty.
    pub fn workspace(&self) -> Option<&Path> {
        self.record.workspace.as_ref().map(Raw::as_path)
    }

    /// Every file that differs from what was copied in, committed or not, sorted by path.
    pub fn changes(&self) -> &[Change] {
        &self.changes
    }

    /// What could not come back. Show these to the user.
    pub fn skipped(&self) -> &[Skipped] {
        &self.skipped
    }

    /// Whether work could not come back: see [`skipped`](Self::skipped). The sandbox is then kept.
    pub fn is_incomplete(&self) -> bool {
        self.record.incomplete
    }

    /// The first 1,000 new files and folders that stayed in the sandbox because they are ignored.
    pub fn left_behind(&self) -> &[PathBuf] {
        &self.left_behind
    }

    /// The agent's commits, oldest first.
    pub fn commits(&self) -> &[Commit] {
        &self.commits
    }

    /// The branch on which [`apply`](Self::apply) puts the commits that the sandbox's `HEAD` leads to, if
    /// there are any. Each other [`Commit`] names its own.
    pub fn branch(&self) -> Option<String> {
        self.record.history.as_ref()?.tip.as_ref().map(|_| branch_name(self.run_id(), None))
    }

    /// Whether there is nothing to apply. There may still be [`skipped`](Self::skipped) paths.
    pub fn is_empty(&self) -> bool {
        self.changes.is_empty() && self.commits.is_empty() && self.record.undone.is_empty()
    }

    /// Keeps a struct of your own beside the set, such as the task that led to it. This blocks.
    ///
    /// # Errors
    ///
    /// [`Storage`](crate::ErrorKind::Storage) if it cannot be written.
    pub fn set_note(&self, note: &impl Serialize) -> Result<()> {
        format::write(&self.store.run_folder(self.run_id()).join(NOTE), note, format::Flush::No)
    }

    /// What [`set_note`](Self::set_note) kept, if anything. This blocks.
    ///
    /// # Errors
    ///
    /// [`Storage`](crate::ErrorKind::Storage) if it is damaged or is no `T`.
    pub fn note<T: DeserializeOwned>(&self) -> Result<Option<T>> {
        format::read(&self.store.run_folder(self.run_id()).join(NOTE))
    }
}

impl fmt::Debug for ChangeSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ChangeSet")
            .field("run_id", &self.run_id())
            .field("changes", &self.changes)
            .field("skipped", &self.skipped)
            .field("commits", &self.commits)
            .finish_non_exhaustive()
    }
}
