//! What is stored on disk, and how it is read and written.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Seek, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use derive_more::Display;
use parking_lot::ReentrantMutex;
use rayon::ThreadPoolBuilder;
use rayon::prelude::*;
use sandlease_sandbox_core::RunId;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{Content, Digest, Lineage, Raw, TreePath};
use crate::error::{Context, Error, ErrorKind, Result};
use crate::git::ObjectId;

/// The version of every stored record.
const VERSION: u64 = 1;

/// What a path holds. Like git, we keep one permission bit and no empty folders.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", try_from = "Fields")]
pub(crate) enum Entry {
    File {
        #[serde(flatten)]
        content: Content,
        executable: bool,
    },
    Symlink {
        target: Raw,
    },
}

/// An entry's fields. Serde reads these several times as fast as a tagged enum, and a baseline has
/// one for each file.
#[derive(Deserialize)]
struct Fields {
    sha256: Option<Digest>,
    size: Option<u64>,
    executable: Option<bool>,
    target: Option<Raw>,
}

impl TryFrom<Fields> for Entry {
    type Error = &'static str;

    fn try_from(Fields { sha256, size, executable, target }: Fields) -> Result<Self, Self::Error> {
        match (sha256, size, executable, target) {
            (Some(sha256), Some(size), Some(executable), None) => {
                Ok(Self::File { content: Content { sha256, size }, executable })
            }
            (None, None, None, Some(target)) => Ok(Self::Symlink { target }),
            _ => Err("neither a file nor a symlink"),
        }
    }
}

impl Entry {
    pub(crate) fn content(&self) -> Option<&Content> {
        match self {
            Self::File { content, .. } => Some(content),
            Self::Symlink { .. } => None,
        }
    }

    /// What stays the same when it is renamed.
    pub(super) fn identity(&self) -> &[u8] {
        match self {
            Self::File { content, .. } => content.sha256.as_str().as_bytes(),
            Self::Symlink { target } => &target.0,
        }
    }

    /// Its mode in a git tree.
    pub(super) fn mode(&self) -> u32 {
        match self {
            Self::File { executable: false, .. } => 0o100_644,
            Self::File { executable: true, .. } => 0o100_755,
            Self::Symlink { .. } => 0o120_000,
        }
    }
}

pub(crate) fn is_executable(mode: u32) -> bool {
    mode & 0o100 != 0
}

/// `changes.json`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct SetRecord {
    pub(crate) run_id: RunId,
    pub(crate) workspace: Option<Raw>,
    pub(crate) changes: Vec<ChangeRecord>,
    /// Paths that an earlier set of the lease changed and the agent has put back: `old` and `new`
    /// are the same. They matter only where that set was applied.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) undone: Vec<ChangeRecord>,
    pub(crate) skipped: Vec<SkipRecord>,
    #[serde(default)]
    pub(crate) incomplete: bool,
    #[serde(default)]
    pub(crate) left_behind: Vec<Raw>,
    pub(crate) history: Option<HistoryRecord>,
    /// The host's `HEAD` when the workspace was copied in.
    pub(crate) base: Option<ObjectId>,
    #[serde(default)]
    pub(crate) lineage: Lineage,
    /// Stands for the files that the sandbox had beside the changed ones.
    pub(crate) rest: Option<Digest>,
    /// The verdict of a check on those together.
    pub(crate) checked: Option<bool>,
    /// Whether installed packages were edited, and no lock file.
    #[serde(default)]
    pub(crate) has_dependency_edits: bool,
    /// The files that still have a resume's conflict markers.
    #[serde(default)]
    pub(crate) unresolved: Vec<TreePath>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct ChangeRecord {
    pub(crate) path: TreePath,
    pub(crate) old: Option<Entry>,
    pub(crate) new: Option<Entry>,
    /// What earlier change sets of the same lease held here. If one of them was applied in the
    /// meantime, this change continues it and is no conflict.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) earlier: Vec<Option<Entry>>,
}

impl ChangeRecord {
    pub(crate) fn new(path: TreePath, old: Option<Entry>, new: Option<Entry>) -> Self {
        Self { path, old, new, earlier: Vec::new() }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct SkipRecord {
    pub(crate) path: Raw,
    pub(crate) reason: SkipReason,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) detail: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct HistoryRecord {
    pub(crate) bundle: Content,
    /// Of `HEAD`'s commits, if it has any.
    pub(crate) tip: Option<ObjectId>,
    /// What `HEAD` does not lead to.
    #[serde(default)]
    pub(crate) branches: Vec<BranchRecord>,
    pub(crate) commits: Vec<CommitRecord>,
    /// The commits as a diff shows them.
    pub(crate) preamble: Option<Content>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct BranchRecord {
    /// What follows `sandlease/RUN-`.
    pub(crate) name: String,
    pub(crate) tip: ObjectId,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct CommitRecord {
    pub(crate) id: ObjectId,
    pub(crate) subject: String,
    /// The held files that the commit touches.
    pub(crate) held: Vec<Raw>,
    /// The name of its [`BranchRecord`], unless `HEAD` leads to it.
    pub(crate) branch: Option<String>,
    /// Sorted by path.
    #[serde(default)]
    pub(crate) files: Vec<FileRecord>,
}

/// A path that a commit changes, and what it leaves there.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct FileRecord {
    pub(crate) path: Raw,
    pub(crate) mode: u32,
    pub(crate) blob: Option<ObjectId>,
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u64,
    #[serde(flatten)]
    record: T,
}

/// Reads a record, or `None` if there is no such file.
pub(crate) fn read<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    let Some(bytes) = if_there(fs::read(path)).on("read", path)? else { return Ok(None) };
    let damaged = |error: serde_json::Error| {
        let message = format!("{} is damaged ({error}); restore or remove it", path.display());
        Error::new(ErrorKind::Storage, message)
    };
    // As we write it, which spares reading a large record twice.
    let version = match bytes.starts_with(format!("{{\"version\":{VERSION},").as_bytes()) {
        true => VERSION,
        false => serde_json::from_slice::<Versioned<()>>(&bytes).map_err(damaged)?.version,
    };
    if version > VERSION {
        let message = format!(
            "{} has format {version}, and this version of sandlease reads up to {VERSION}; \
             upgrade sandlease",
            path.display()
        );
        return Err(Error::new(ErrorKind::Storage, message));
    }
    serde_json::from_slice(&bytes).map(Some).map_err(damaged)
}

pub(crate) fn encode(record: &impl Serialize, mut to: &File) -> io::Result<()> {
    to.write_all(&serde_json::to_vec(&Versioned { version: VERSION, record })?)
}

/// Replaces a record in one step, which survives a power cut.
pub(crate) fn write(path: &Path, record: &impl Serialize) -> Result<()> {
    let folder = path.parent().unwrap_or(path);
    let write = || {
        let file = tempfile::Builder::new().prefix(SCRATCH).tempfile_in(folder)?;
        encode(record, file.as_file())?;
        file.as_file().sync_all()?;
        file.persist(path)?;
        File::open(folder)?.sync_all()
    };
    write().on("write", path)
}

/// How the names of half-written files and folders begin.
pub(crate) const SCRATCH: &str = "tmp-";

/// Does what waits for the disk at many paths at once, so that they share its round trips.
pub(crate) fn together<P: AsRef<Path> + Sync>(
    paths: &[P],
    work: impl Fn(&P) -> io::Result<()> + Sync,
) -> Result<()> {
    // One large batch at a time, or they could use up the process's descriptors.
    static TURN: ReentrantMutex<()> = ReentrantMutex::new(());
    let (threads, work) = ((paths.len() / 8).min(64), |path| work(path).on("write", path));
    let pool =
        (threads > 1).then(|| (TURN.lock(), ThreadPoolBuilder::new().num_threads(threads).build()));
    match pool {
        Some((_turn, Ok(pool))) => pool.install(|| paths.par_iter().try_for_each(work)),
        _ => paths.iter().try_for_each(work),
    }
}

/// Puts files and folders on the disk. `syncfs` would also write out all that any sandbox has
/// made, and on FUSE it promises nothing.
pub(crate) fn sync(paths: &[impl AsRef<Path> + Sync]) -> Result<()> {
    together(paths, |path| File::open(path)?.sync_all())
}

/// Some network file systems report a failed write only here, and a drop would ignore it.
pub(crate) fn close(file: impl std::os::fd::IntoRawFd) -> io::Result<()> {
    Ok(nix::unistd::close(file)?)
}

/// A nameless file in `folder` with what `write` put in it, placed at its start.
pub(crate) fn spool(folder: &Path, write: impl FnOnce(&mut File) -> Result<()>) -> Result<File> {
    let mut file = tempfile::tempfile_in(folder).on("write in", folder)?;
    write(&mut file)?;
    file.rewind().on("read in", folder).map(|()| file)
}

/// A new file, for the owner alone.
pub(crate) fn create(path: &Path) -> io::Result<File> {
    File::options().write(true).create_new(true).mode(0o600).open(path)
}

/// Creates a folder and its parents, for the owner alone.
pub(crate) fn create_folder(path: &Path) -> Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path).on("create", path)
}

pub(crate) fn children(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries = if_there(fs::read_dir(folder)).on("list", folder)?;
    entries.into_iter().flatten().map(|it| Ok(it.on("list", folder)?.path())).collect()
}

pub(crate) fn remove(path: &Path) -> Result<()> {
    let removed = if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) };
    if_there(removed).map(drop).on("remove", path)
}

/// `None` in place of the error that there is no such file.
pub(crate) fn if_there<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

/// Why something could not come back.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, Display)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum SkipReason {
    /// A symlink that may lead out of the workspace, or into a `.git`.
    #[display("the symlink may lead out of the workspace or into .git")]
    LinkLeavesTree,
    /// A FIFO, socket, device or other entry that is no plain file.
    #[display("it is not a plain file or a symlink")]
    SpecialFile,
    /// A `.git` other than the workspace's own. The files beside it do come back.
    #[display("a .git is never copied back")]
    GitFolder,
    /// A file or folder that could not be read.
    #[display("it cannot be read")]
    Unreadable,
    /// A file for which [`ChangeLimits`](crate::ChangeLimits) leave no room. The smallest come back first.
    #[display("it is too large")]
    TooLarge,
    /// A path that is too long, or lies in a folder that is excluded on the host.
    #[display("the path is too long or is excluded on the host")]
    ForbiddenPath,
    /// Commits: the repository is broken, or they fail git's checks, a filter or a limit.
    #[display("commits did not come back")]
    Commits,
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn each_path_of_a_batch_is_done_once_and_a_failure_names_its_own() {
        for count in [1, 16, 1000] {
            let paths: Vec<_> = (0..count).map(|at| format!("{at:04}")).collect();
            let done = parking_lot::Mutex::new(BTreeMap::<_, u8>::new());
            let note = |path: &String| {
                *done.lock().entry(path.clone()).or_default() += 1;
                Ok(())
            };
            together(&paths, note).unwrap();
            assert_eq!(done.into_inner(), paths.iter().map(|it| (it.clone(), 1)).collect());

            let last = paths.last().unwrap();
            let fail = |path: &_| if path == last { Err(io::Error::other("no")) } else { Ok(()) };
            let error = together(&paths, fail).unwrap_err();
            assert_eq!(error.to_string(), format!("cannot write {last}: no"));
        }
    }
}
