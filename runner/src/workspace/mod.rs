//! Workspaces, and their way into and out of a sandbox.

mod baseline;
mod bring_out;
mod copy_in;
mod exchange;
mod fetch;
pub(crate) mod git;
mod history;
mod ignores;
mod merge;
mod scan;
mod snapshot;

use std::io;
use std::path::{Path, PathBuf};

pub(crate) use self::bring_out::bring_out;
pub(crate) use self::copy_in::copy_in;
use crate::changes::path::is_git_name;
use crate::error::{Error, ErrorKind, Result};

/// The files that an agent gets a copy of.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Workspace {
    root: Option<PathBuf>,
}

impl Workspace {
    /// No files.
    pub fn empty() -> Self {
        Self::default()
    }

    /// A folder on the host, less what is ignored there.
    ///
    /// The top of a git working tree goes in with its history. A folder further down goes in
    /// without, since the history would show the rest of the repository.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](ErrorKind::InvalidInput) if `path` is not a readable folder, is `/`, or
    /// lies in a `.git`.
    pub fn folder(path: impl AsRef<Path>) -> Result<Self> {
        let root = readable_folder(path.as_ref())?;
        if root.parent().is_none() || root.iter().any(|name| is_git_name(name.as_encoded_bytes())) {
            let message =
                format!("{} cannot be a workspace; name a project's folder", root.display());
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        Ok(Self { root: Some(root) })
    }

    /// The git working tree that `start` lies in, or else an empty workspace.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](ErrorKind::InvalidInput) if `start` is not a readable folder.
    pub fn discover(start: impl AsRef<Path>) -> Result<Self> {
        let start = readable_folder(start.as_ref())?;
        enclosing_repository(&start).map_or_else(|| Ok(Self::empty()), Self::folder)
    }

    /// The folder's canonical path, unless the workspace is empty.
    pub fn root(&self) -> Option<&Path> {
        self.root.as_deref()
    }
}

fn readable_folder(path: &Path) -> Result<PathBuf> {
    let open = || -> io::Result<_> {
        let root = path.canonicalize()?;
        root.read_dir().map(|_| root)
    };
    open().map_err(|error| {
        let path = path.display();
        let message = format!("cannot use {path} as a workspace: {error}; name a readable folder");
        Error::new(ErrorKind::InvalidInput, message).with_source(error)
    })
}

/// Whether this is the top of a working tree. In a linked worktree, `.git` is a file.
fn is_repository(folder: &Path) -> bool {
    let git = folder.join(".git");
    git.is_file() || git.read_dir().map_or_else(|_| git.is_dir(), |mut all| all.next().is_some())
}

fn enclosing_repository(folder: &Path) -> Option<&Path> {
    folder.ancestors().find(|folder| is_repository(folder))
}

/// Runs file and git work off the async threads. It starts at once, not at the first poll.
pub(crate) fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> impl Future<Output = Result<T>> {
    let task = tokio::task::spawn_blocking(work);
    async {
        task.await.map_err(|error| {
            Error::new(ErrorKind::Storage, format!("work on the host's files broke off: {error}"))
        })?
    }
}
