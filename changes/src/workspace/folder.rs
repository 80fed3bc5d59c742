//! Which files of the host go into a sandbox.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use crate::git::{Git, enclosing_repository};
use crate::set::path::{Raw, TreePath, is_git_name, one_line};
use crate::{Error, Result};

/// The files that an agent gets a copy of.
#[derive(Clone, Debug, Default, PartialEq, Eq, derive_setters::Setters)]
#[setters(generate = false)]
pub struct Workspace {
    root: Option<PathBuf>,
    start: Option<PathBuf>,
    pub(super) included: BTreeSet<TreePath>,
    /// Leaves the [`dependencies`](Self::dependencies) out.
    #[setters(generate, bool, rename = "without_dependencies")]
    pub(super) omits_dependencies: bool,
    pub(super) from: Option<String>,
    /// The folder in which its files are [pinned](crate::ChangeStore::pin).
    pub(super) pin: Option<PathBuf>,
}

impl Workspace {
    /// No files.
    pub fn empty() -> Self {
        Self::default()
    }

    /// A folder on the host, less what is ignored there. Of that, its
    /// [`dependencies`](Self::dependencies), its version and lock files and its instructions for
    /// the agent do go in, and never come back.
    ///
    /// The top of a git working tree goes in with its history. A folder further down goes in
    /// without, since the history would show the rest of the repository.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if `path` is not a readable folder, is
    /// `/`, or lies in a `.git`.
    pub fn folder(path: impl AsRef<Path>) -> Result<Self> {
        let root = readable_folder(path.as_ref())?;
        if root.parent().is_none() || root.iter().any(|name| is_git_name(name.as_encoded_bytes())) {
            let root = root.display();
            let message = format!("{root} cannot be a workspace; name a project's folder");
            return Err(Error::invalid(message));
        }
        Ok(Self { root: Some(root), ..Self::default() })
    }

    /// The git working tree that `start` lies in, or else an empty workspace.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if `start` is not a readable folder.
    pub fn discover(start: impl AsRef<Path>) -> Result<Self> {
        let start = readable_folder(start.as_ref())?;
        let Some(root) = enclosing_repository(&start) else { return Ok(Self::empty()) };
        let below = start.strip_prefix(root).ok().and_then(|it| TreePath::new(&Raw::of(it).0));
        Ok(Self { start: below.map(|it| it.as_path().to_owned()), ..Self::folder(root)? })
    }

    /// The folder below its top from which it was [discovered](Self::discover). A run starts there.
    pub fn start(&self) -> Option<&Path> {
        self.start.as_deref()
    }

    /// Also copies in an ignored file or folder, named relative to the workspace. It never comes
    /// back. Files in it that are not ignored stay ordinary files.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if `path` is missing, leads out of the
    /// workspace, or lies in a `.git`.
    pub fn with_included(mut self, path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let refuse = |why: &str| Error::invalid(format!("cannot include {}: {why}", Raw::of(path)));
        let root = self.root.as_ref().ok_or_else(|| refuse("the workspace is empty; name one"))?;
        let advice = format!("name a path below {}, outside .git", root.display());
        let full = root.join(path);
        let target = full.canonicalize().map_err(|error| refuse(&format!("{error}; {advice}")))?;
        // A link is of use only with what it points to.
        let link =
            full.parent().and_then(|up| Some(up.canonicalize().ok()?.join(full.file_name()?)));
        for found in link.into_iter().chain([target]) {
            let below = found.strip_prefix(root).ok().and_then(|it| TreePath::new(&Raw::of(it).0));
            let outside = || refuse(&format!("it is not one of the workspace's files; {advice}"));
            self.included.insert(below.ok_or_else(outside)?);
        }
        Ok(self)
    }

    /// Starts from `HEAD`, without uncommitted edits and untracked files. Copying it in then fails
    /// outside a git repository, and before its first commit.
    #[must_use]
    pub fn clean(self) -> Self {
        Self { from: self.from.or(Some("HEAD".into())), ..self }
    }

    /// As [`clean`](Self::clean), from this branch or commit.
    #[must_use]
    pub fn starting_from(self, revision: impl Into<String>) -> Self {
        Self { from: Some(revision.into()), pin: None, ..self }
    }

    /// The folder's canonical path, unless the workspace is empty.
    pub fn root(&self) -> Option<&Path> {
        self.root.as_deref()
    }

    /// The paths that were [included](Self::with_included), relative to the root.
    pub fn included(&self) -> impl Iterator<Item = &Path> {
        self.included.iter().map(|path| path.as_path())
    }

    /// What it starts from, if it is [clean](Self::clean).
    pub fn commit(&self) -> Option<&str> {
        self.from.as_deref()
    }

    /// The branch that its repository has checked out now, or else the commit. This blocks.
    pub fn checked_out(&self) -> Option<String> {
        let git = Git::at(enclosing_repository(self.root()?)?);
        let branch = git.call("symbolic-ref --quiet --short HEAD").ask().ok()?;
        branch.map(|it| one_line(&it)).or_else(|| Some(git.resolve("HEAD").ok()??.to_string()))
    }

    /// Whether it is [without dependencies](Self::without_dependencies).
    pub fn omits_dependencies(&self) -> bool {
        self.omits_dependencies
    }
}

fn readable_folder(path: &Path) -> Result<PathBuf> {
    path.canonicalize().and_then(|root| root.read_dir().map(|_| root)).map_err(|error| {
        let path = path.display();
        Error::invalid(format!("cannot use {path} as a workspace: {error}; name a readable folder"))
    })
}
