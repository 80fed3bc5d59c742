//! Change sets: what a run changed, stored on the host until a person applies it.

mod apply;
mod binary;
pub(crate) mod blobs;
mod branch;
pub(crate) mod commits;
mod diff;
pub(crate) mod format;
pub(crate) mod guard;
pub(crate) mod hold;
mod pack;
pub(crate) mod path;
mod pool;
mod repository;
pub(crate) mod store;
mod swap;
pub(crate) mod tree;
mod undo;

use std::fmt;
use std::io::{BufWriter, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize, Serializer};

pub use self::apply::{Applied, ApplyOptions};
use self::blobs::Blobs;
use self::diff::Reader;
use self::format::{ChangeRecord, CommitRecord, SetRecord, SkipRecord};
pub use self::hold::HoldReason;
use self::hold::Holds;
use self::path::{Raw, shown};
use self::repository::{Hash, Repository};
pub use self::store::{ChangeLimits, ChangeStore, SavedRun};
pub use self::undo::Undone;
use crate::error::{Context, Error, ErrorKind, Result};

const NOTE: &str = "task.json";

/// What one run changed in its copy of a workspace.
///
/// It holds both sides of every change, so it does not depend on the sandbox, and its diff does not
/// depend on the workspace. Get one from [`ChangeStore::bring_out`] or [`ChangeStore::load`].
#[derive(Clone)]
pub struct ChangeSet {
    store: ChangeStore,
    record: SetRecord,
    blobs: Blobs,
    changes: Vec<Change>,
    skipped: Vec<Skipped>,
    left_behind: Vec<PathBuf>,
    commits: Vec<Commit>,
}

impl ChangeSet {
    fn new(store: ChangeStore, record: SetRecord, blobs: Blobs) -> Self {
        let commits = record.history.iter().flat_map(|history| &history.commits);
        let mut set = Self {
            changes: Vec::new(),
            left_behind: record.left_behind.iter().map(|it| it.as_path().into()).collect(),
            skipped: record.skipped.iter().map(Skipped::of).collect(),
            commits: commits.map(|commit| Commit::of(commit, &record.run_id)).collect(),
            store,
            record,
            blobs,
        };
        let holds = apply::foresee(&set);
        set.changes = set.record.changes.iter().map(|it| Change::of(it, &holds)).collect();
        set
    }

    /// The run that made the changes.
    pub fn run_id(&self) -> &str {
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
        self.record
            .history
            .as_ref()?
            .tip
            .as_ref()
            .map(|_| commits::branch_name(self.run_id(), None))
    }

    /// Whether there is nothing to apply. There may still be [`skipped`](Self::skipped) paths.
    pub fn is_empty(&self) -> bool {
        self.changes.is_empty() && self.commits.is_empty() && self.record.undone.is_empty()
    }

    /// Writes the changes as a patch that `git apply` accepts, binary files too.
    ///
    /// The lines are the agent's own bytes: escape control characters before a terminal gets them.
    ///
    /// # Errors
    ///
    /// [`Storage`](ErrorKind::Storage) if a stored file is damaged or `out` fails. The
    /// source is the [`std::io::Error`].
    pub fn write_diff(&self, out: impl Write) -> Result<()> {
        let hash = match &self.record.base {
            Some(base) if base.as_str().len() == 64 => Hash::Sha256,
            Some(_) => Hash::Sha1,
            None => {
                let repository = self.workspace().and_then(|root| Repository::around(root).ok()?);
                repository.map_or(Hash::Sha1, |it| it.hash)
            }
        };
        self.write_for(Reader::Git(hash), out)
    }

    /// As [`write_diff`](Self::write_diff), for a person: it only says that a binary file differs.
    ///
    /// # Errors
    ///
    /// The same.
    pub fn write_text_diff(&self, out: impl Write) -> Result<()> {
        self.write_for(Reader::Person, out)
    }

    /// Writes a diff in which a reviewer sees every change.
    ///
    /// # Errors
    ///
    /// The same, and [`InvalidInput`](ErrorKind::InvalidInput) if a binary file cannot be shown.
    pub fn write_for_review(&self, mut out: impl Write) -> Result<()> {
        let unreadable = diff::write_for_review(&self.record.changes, &self.blobs, &mut out);
        let paths: Vec<_> =
            unreadable.on("write", "the diff")?.iter().map(|it| it.as_path().to_owned()).collect();
        // One NUL byte makes a script binary, and nobody can approve what they cannot read.
        if paths.is_empty() {
            return Ok(());
        }
        let message = format!("a reviewer cannot read binary files: {}", Error::list(&paths));
        Err(Error::new(ErrorKind::InvalidInput, message))
    }

    /// Keeps a struct of your own beside the set, such as the task that led to it. This blocks.
    ///
    /// # Errors
    ///
    /// [`Storage`](ErrorKind::Storage) if it cannot be written.
    pub fn set_note(&self, note: &impl Serialize) -> Result<()> {
        format::write(&self.store.run_folder(self.run_id()).join(NOTE), note, format::Flush::No)
    }

    /// What [`set_note`](Self::set_note) kept, if anything. This blocks.
    ///
    /// # Errors
    ///
    /// [`Storage`](ErrorKind::Storage) if it is damaged or is no `T`.
    pub fn note<T: DeserializeOwned>(&self) -> Result<Option<T>> {
        format::read(&self.store.run_folder(self.run_id()).join(NOTE))
    }

    fn write_for(&self, mut reader: Reader, out: impl Write) -> Result<()> {
        let mut out = BufWriter::new(out);
        commits::write_preamble(self, &mut out).on("write", "the diff")?;
        for change in &self.record.changes {
            diff::write(change, &self.blobs, &mut reader, &mut out)
                .at("write the diff of", &change.path)?;
        }
        out.flush().on("write", "the diff")
    }

    /// Makes the changes on the host: all of them or none. This blocks.
    ///
    /// Files change in the working tree alone. Commits go on [their branch](Self::branch); `HEAD`
    /// and the index stay, and no hook runs. Changes that are there already are passed over, so a
    /// second call is harmless, and finishes the work of one that was killed.
    ///
    /// # Errors
    ///
    /// - [`Conflict`](ErrorKind::Conflict) if files changed on the host meanwhile, and
    ///   [`Held`](ErrorKind::Held) if held files were not asked for, and there are some or
    ///   the set [is incomplete](Self::is_incomplete).
    ///   [`Error::paths`] names them all.
    /// - [`InvalidInput`](ErrorKind::InvalidInput) if there is no folder to apply to.
    /// - [`Storage`](ErrorKind::Storage) or [`Git`](ErrorKind::Git) if writing fails.
    pub fn apply(&self, options: ApplyOptions) -> Result<Applied> {
        apply::apply(self, &options)
    }

    /// Takes back the latest [`apply`](Self::apply) that is not undone yet, even one that was
    /// killed: all of it or nothing. A branch that has moved since stays. This blocks.
    ///
    /// # Errors
    ///
    /// - [`Conflict`](ErrorKind::Conflict) if files have changed since, which
    ///   [`Error::paths`] names, or if its branch is checked out.
    /// - [`NotFound`](ErrorKind::NotFound) if there is nothing to undo.
    /// - [`Storage`](ErrorKind::Storage) or [`Git`](ErrorKind::Git) if writing fails.
    pub fn undo(&self) -> Result<Undone> {
        undo::undo(self)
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

/// One changed file or symlink. It displays as, say, `modified src/lib.rs`, safe for a terminal.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Change {
    #[serde(serialize_with = "serialize_path")]
    path: PathBuf,
    kind: ChangeKind,
    held: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    hold_reason: Option<HoldReason>,
}

impl Change {
    fn of(record: &ChangeRecord, holds: &Holds) -> Self {
        let kind = match (&record.old, &record.new) {
            (None, _) => ChangeKind::Added,
            (_, None) => ChangeKind::Deleted,
            _ => ChangeKind::Modified,
        };
        let hold_reason = holds.reasons.get(&record.path).copied();
        Self {
            path: record.path.as_path().to_owned(),
            kind,
            held: hold_reason.is_some(),
            hold_reason,
        }
    }

    /// The path, relative to the workspace.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// What happened to it.
    pub fn kind(&self) -> ChangeKind {
        self.kind
    }

    /// Whether applying it needs a person's word, as the workspace stood when the set was loaded.
    pub fn is_held(&self) -> bool {
        self.held
    }

    /// Why it is held.
    pub fn hold_reason(&self) -> Option<HoldReason> {
        self.hold_reason
    }
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.kind, shown(self.path.as_os_str().as_bytes()))?;
        match self.hold_reason {
            None => Ok(()),
            Some(HoldReason::MayRun) => f.write_str(" (held)"),
            Some(reason) => write!(f, " (held: it {reason})"),
        }
    }
}

/// What happened to a path. A rename is a deletion and an addition.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ChangeKind {
    /// It is new.
    Added,
    /// Its content, its executable bit or its type changed.
    Modified,
    /// It is gone.
    Deleted,
}

impl fmt::Display for ChangeKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Added => "added",
            Self::Modified => "modified",
            Self::Deleted => "deleted",
        })
    }
}

/// Something that could not come back. It displays as its path and reason, safe for a terminal.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Skipped {
    #[serde(serialize_with = "serialize_path")]
    path: PathBuf,
    reason: SkipReason,
    detail: Option<String>,
}

impl Skipped {
    fn of(record: &SkipRecord) -> Self {
        let (path, detail) = (record.path.as_path().to_owned(), record.detail.clone());
        Self { path, reason: record.reason, detail }
    }

    /// The path, relative to the workspace. The host's files at and below it stay as they are.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Why it was skipped.
    pub fn reason(&self) -> SkipReason {
        self.reason
    }
}

impl fmt::Display for Skipped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", shown(self.path.as_os_str().as_bytes()), self.reason)?;
        self.detail.iter().try_for_each(|detail| write!(f, " ({detail})"))
    }
}

/// Why something could not come back.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum SkipReason {
    /// A symlink that may lead out of the workspace, or into a `.git`.
    LinkLeavesTree,
    /// A FIFO, socket, device or other entry that is no plain file.
    SpecialFile,
    /// A `.git` other than the workspace's own. The files beside it do come back.
    GitFolder,
    /// A file or folder that could not be read.
    Unreadable,
    /// A file for which [`ChangeLimits`] leave no room. The smallest come back first.
    TooLarge,
    /// A path that is too long, or lies in a folder that is excluded on the host.
    ForbiddenPath,
    /// Commits: the repository is broken, or they fail git's checks, a filter or a limit.
    Commits,
}

impl fmt::Display for SkipReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::LinkLeavesTree => "the symlink may lead out of the workspace or into .git",
            Self::SpecialFile => "it is not a plain file or a symlink",
            Self::GitFolder => "a .git is never copied back",
            Self::Unreadable => "it cannot be read",
            Self::TooLarge => "it is too large",
            Self::ForbiddenPath => "the path is too long or is excluded on the host",
            Self::Commits => "commits did not come back",
        })
    }
}

/// One of the agent's commits.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Commit {
    id: String,
    subject: String,
    held: bool,
    branch: String,
    #[serde(serialize_with = "commits::serialize_files")]
    files: Vec<PathBuf>,
}

impl Commit {
    fn of(record: &CommitRecord, run_id: &str) -> Self {
        let (id, subject) = (record.id.as_str().to_owned(), record.subject.clone());
        let branch = commits::branch_name(run_id, record.branch.as_deref());
        let files = record.files.iter().map(|file| file.path.as_path().to_owned()).collect();
        Self { id, subject, held: !record.held.is_empty(), branch, files }
    }

    /// The full object id.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// The first line of the message, without control characters.
    pub fn subject(&self) -> &str {
        &self.subject
    }

    /// The branch on which [`apply`](ChangeSet::apply) puts it. A stash, a second worktree and
    /// whatever else `HEAD` does not lead to each get their own.
    pub fn branch(&self) -> &str {
        &self.branch
    }

    /// The paths that it adds, changes or deletes.
    pub fn files(&self) -> &[PathBuf] {
        &self.files
    }

    /// Whether it touches a [held](Change::is_held) file, even one that a later commit removes.
    pub fn is_held(&self) -> bool {
        self.held
    }
}

/// The path itself, or git's quoted form if JSON cannot hold it.
fn serialize_path<S: Serializer>(path: &Path, serializer: S) -> Result<S::Ok, S::Error> {
    match path.to_str() {
        Some(text) => serializer.serialize_str(text),
        None => serializer.serialize_str(&shown(path.as_os_str().as_bytes())),
    }
}
