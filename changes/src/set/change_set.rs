//! A change set and its parts, as its user sees them.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};

use sandlease_sandbox_core::RunId;
use serde::{Deserialize, Serialize, Serializer};

use super::apply::foresee;
use super::{
    Blobs, ChangeRecord, ChangeStore, CommitRecord, Digest, Raw, SetRecord, SkipReason, SkipRecord,
    TreePath,
};
use crate::Result;
use crate::git::ObjectId;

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
    #[serde(serialize_with = "serialize_paths")]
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
        set.changes = set.record.changes.iter().map(|it| Change::of(it, &holds)).collect();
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

/// One changed file or symlink. It displays as, say, `modified src/lib.rs`, safe for a terminal.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Change {
    /// The path, relative to the workspace.
    #[serde(serialize_with = "serialize_path")]
    pub path: PathBuf,
    /// What happened to it.
    pub kind: ChangeKind,
    /// Whether applying it needs a person's word, as the workspace stood when the set was loaded.
    pub held: bool,
    /// Why it is held.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hold_reason: Option<HoldReason>,
}

impl Change {
    pub(super) fn of(record: &ChangeRecord, holds: &BTreeMap<TreePath, HoldReason>) -> Self {
        let kind = match (&record.old, &record.new) {
            (None, _) => ChangeKind::Added,
            (_, None) => ChangeKind::Deleted,
            _ => ChangeKind::Modified,
        };
        let (path, hold_reason) = (record.path.as_path().into(), holds.get(&record.path).copied());
        Self { path, kind, held: hold_reason.is_some(), hold_reason }
    }
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.kind, Raw::of(&self.path))?;
        match self.hold_reason {
            None => Ok(()),
            Some(HoldReason::MayRun) => f.write_str(" (held)"),
            Some(reason) => write!(f, " (held: it {reason})"),
        }
    }
}

/// What happened to a path. A rename is a deletion and an addition.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
#[non_exhaustive]
pub enum ChangeKind {
    /// It is new.
    Added,
    /// Its content, its executable bit or its type changed.
    Modified,
    /// It is gone.
    Deleted,
}

/// Something that could not come back. It displays as its path and reason, safe for a terminal.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Skipped {
    /// The path, relative to the workspace. The host's files at and below it stay as they are.
    #[serde(serialize_with = "serialize_path")]
    pub path: PathBuf,
    /// Why it was skipped.
    pub reason: SkipReason,
    detail: Option<String>,
}

impl Skipped {
    fn of(record: &SkipRecord) -> Self {
        let (path, detail) = (record.path.as_path().to_owned(), record.detail.clone());
        Self { path, reason: record.reason, detail }
    }
}

impl fmt::Display for Skipped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", Raw::of(&self.path), self.reason)?;
        self.detail.iter().try_for_each(|detail| write!(f, " ({detail})"))
    }
}

/// One of the agent's commits.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Commit {
    /// The full object id.
    pub id: String,
    /// The first line of the message, without control characters.
    pub subject: String,
    /// Whether it touches a [held](Change::held) file, even one that a later commit removes.
    pub held: bool,
    /// The branch on which [`apply`](crate::ChangeSet::apply) puts it. A stash, a second worktree
    /// and whatever else `HEAD` does not lead to each get their own.
    pub branch: String,
    /// The paths that it adds, changes or deletes.
    #[serde(default, serialize_with = "serialize_paths")]
    pub files: Vec<PathBuf>,
}

impl Commit {
    fn of(record: &CommitRecord, run_id: &str) -> Self {
        let (id, subject) = (record.id.as_str().to_owned(), record.subject.clone());
        let branch = branch_name(run_id, record.branch.as_deref());
        let files = record.files.iter().map(|file| file.path.as_path().to_owned()).collect();
        Self { id, subject, held: !record.held.is_empty(), branch, files }
    }
}

/// The path itself, or git's quoted form if JSON cannot hold it.
fn json_path(path: &Path) -> String {
    path.to_str().map_or_else(|| Raw::of(path).to_string(), str::to_owned)
}

pub(super) fn serialize_path<S: Serializer>(path: &Path, to: S) -> Result<S::Ok, S::Error> {
    to.serialize_str(&json_path(path))
}

fn serialize_paths<S: Serializer>(paths: &[PathBuf], to: S) -> Result<S::Ok, S::Error> {
    to.collect_seq(paths.iter().map(|path| json_path(path)))
}

/// Why a change is held.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::Display,
)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum HoldReason {
    /// The host may run the file unasked, as it does `.envrc`, a CI workflow or a git hook.
    #[strum(to_string = "touches files that this machine may run")]
    MayRun,
    /// It deletes a file of the user's that git has no copy of.
    #[strum(to_string = "deletes your uncommitted work")]
    DeletesUncommitted,
    /// It reverts an edit of the user's that git has no copy of.
    #[strum(to_string = "reverts your uncommitted edit")]
    RevertsUncommitted,
    /// Another run's apply brought it, and the user has taken it out since.
    #[strum(to_string = "brings back what you took out after an earlier apply")]
    BringsBack,
    /// It has the conflict markers of a resume.
    #[strum(to_string = "has conflict markers")]
    Unresolved,
}

/// `sandlease/<run>[-<further>]`. A run id that git could not take as a name is reduced to one that it can,
/// plus a hash that keeps it apart from others.
pub(crate) fn branch_name(run_id: &str, further: Option<&str>) -> String {
    if let Some(name) = further {
        return format!("{}-{name}", branch_name(run_id, None));
    }
    let plain = |c: char| c.is_ascii_alphanumeric() || matches!(c, '-' | '_');
    let dots_fit = run_id.split('.').all(|part| !part.is_empty()) && !run_id.ends_with(".lock");
    if run_id.len() <= 200 && dots_fit && run_id.chars().all(|c| plain(c) || c == '.') {
        return format!("sandlease/{run_id}");
    }
    let readable = run_id.chars().take(60).map(|c| if plain(c) { c } else { '-' });
    let hash = Digest::of(run_id.as_bytes());
    format!("sandlease/{}-{}", readable.collect::<String>(), &hash.as_str()[..12])
}
