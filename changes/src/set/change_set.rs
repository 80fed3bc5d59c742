//! What a change set holds.

use std::path::{Path, PathBuf};

use sandlease_sandbox_core::RunId;
use serde::Serialize;

use super::apply::foresee;
use super::blobs::Blobs;
use super::change::{Change, Commit, Skipped, branch_name};
use super::format::{ObjectId, SetRecord};
use super::path::Raw;
use super::store::ChangeStore;

/// What one run changed in its copy of a workspace.
///
/// It holds both sides of every change, so it does not depend on the sandbox, and its diff does not
/// depend on the workspace. Get one from [`ChangeStore::bring_out`] or [`ChangeStore::load`].
/// It serializes as what a person reviews: its paths and commits, with no contents.
#[derive(Clone, derive_more::Debug, Serialize)]
pub struct ChangeSet {
    run_id: RunId,
    pub(super) changes: Vec<Change>,
    skipped: Vec<Skipped>,
    pub(super) commits: Vec<Commit>,
    incomplete: bool,
    #[serde(serialize_with = "super::change::serialize_paths")]
    left_behind: Vec<PathBuf>,
    #[serde(skip)]
    pub(super) store: ChangeStore,
    #[serde(skip)]
    #[debug(skip)]
    pub(crate) record: SetRecord,
    #[serde(skip)]
    #[debug(skip)]
    pub(crate) blobs: Blobs,
}

impl ChangeSet {
    pub(super) fn new(store: &ChangeStore, record: SetRecord) -> Self {
        let commits = record.history.iter().flat_map(|history| &history.commits);
        let mut set = Self {
            run_id: record.run_id.clone(),
            changes: Vec::new(),
            skipped: record.skipped.iter().map(Skipped::of).collect(),
            commits: commits.map(|commit| Commit::of(commit, &record.run_id)).collect(),
            incomplete: record.incomplete,
            left_behind: record.left_behind.iter().map(|it| it.as_path().into()).collect(),
            store: store.clone(),
            blobs: Blobs::of(&store.run_folder(&record.run_id)),
            record,
        };
        let holds = foresee(&set);
        set.changes = set.record.changes.iter().map(|it| Change::of(it, &holds.reasons)).collect();
        set
    }

    /// The files that still have the conflict markers of a [resume](ChangeStore::resume).
    pub fn unresolved(&self) -> impl Iterator<Item = &Path> {
        self.record.unresolved.iter().map(|path| path.as_path())
    }

    /// Whether the agent edited installed packages, which stay [behind](Self::left_behind), and no
    /// lock file. What works in the sandbox may then fail anywhere else.
    pub fn lacks_dependency_edits(&self) -> bool {
        self.record.has_dependency_edits
    }

    /// The run that made the changes.
    pub fn run_id(&self) -> &RunId {
        &self.run_id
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
        self.incomplete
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

    /// The workspace's `HEAD` when it was copied in, if that is known.
    pub fn base(&self) -> Option<&str> {
        self.record.base.as_ref().map(ObjectId::as_str)
    }
}
