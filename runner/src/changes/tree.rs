//! A folder on the host, reached through its handle, in which no link is ever followed.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::path::Path;

use cap_std::fs::{Dir, MetadataExt};
use rustix::fs::{Mode, OFlags};

use super::blobs::Content;
use super::format::{Entry, is_executable};
use super::path::{Raw, TreePath};

pub(crate) struct Tree(Dir);

/// What stands at a path.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Found {
    Nothing,
    Entry(Entry),
    Folder,
    /// A FIFO, socket or device.
    Special,
    /// This parent of the path is not a folder.
    Blocked(TreePath),
}

/// The way to a path's folder.
pub(crate) enum Parent {
    Open(Dir),
    Missing(TreePath),
    NotAFolder(TreePath),
}

impl Tree {
    pub(crate) fn open(root: &Path) -> io::Result<Self> {
        File::open(root.join(".")).map(|file| Self(Dir::from_std_file(file)))
    }

    pub(crate) fn root(&self) -> &Dir {
        &self.0
    }

    pub(crate) fn find_parent(&self, path: &TreePath) -> io::Result<Parent> {
        let mut folder = self.0.try_clone()?;
        for parent in path.parents() {
            folder = match open_folder(&folder, parent.name()) {
                Ok(next) => next,
                Err(error) if error.kind() == io::ErrorKind::NotFound => {
                    return Ok(Parent::Missing(parent));
                }
                // Systems differ in the error they give for a link.
                Err(_) if !folder.symlink_metadata(parent.name())?.is_dir() => {
                    return Ok(Parent::NotAFolder(parent));
                }
                Err(error) => return Err(error),
            };
        }
        Ok(Parent::Open(folder))
    }

    /// The folder that holds `path`, which must exist.
    pub(crate) fn parent(&self, path: &TreePath) -> io::Result<Dir> {
        match self.find_parent(path)? {
            Parent::Open(folder) => Ok(folder),
            Parent::Missing(_) => Err(io::ErrorKind::NotFound.into()),
            Parent::NotAFolder(_) => Err(io::ErrorKind::NotADirectory.into()),
        }
    }

    pub(crate) fn look(&self, path: &TreePath) -> io::Result<Found> {
        self.look_with(path, |file| Content::copy(file, io::sink()))
    }

    /// Looks at a path, and has `read` name the content if it is a file.
    pub(crate) fn look_with(
        &self,
        path: &TreePath,
        read: impl FnOnce(File) -> io::Result<Content>,
    ) -> io::Result<Found> {
        let folder = match self.find_parent(path)? {
            Parent::Open(folder) => folder,
            Parent::Missing(_) => return Ok(Found::Nothing),
            Parent::NotAFolder(parent) => return Ok(Found::Blocked(parent)),
        };
        let meta = match folder.symlink_metadata(path.name()) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Found::Nothing),
            other => other?,
        };
        Ok(if meta.is_dir() {
            Found::Folder
        } else if meta.is_symlink() {
            let target = folder.read_link_contents(path.name())?;
            Found::Entry(Entry::Symlink { target: Raw::from(target.as_path()) })
        } else if meta.is_file() {
            // Without blocking, in case a FIFO has just taken the file's place.
            let content = read(open(&folder, path.name(), OFlags::NONBLOCK)?)?;
            Found::Entry(Entry::File { content, executable: is_executable(meta.mode()) })
        } else {
            Found::Special
        })
    }
}

pub(crate) fn open_folder(parent: &Dir, name: &OsStr) -> io::Result<Dir> {
    open(parent, name, OFlags::DIRECTORY).map(Dir::from_std_file)
}

/// cap-std would follow a link that stays below the handle, and such a link can lead into `.git`.
fn open(parent: &Dir, name: &OsStr, flags: OFlags) -> io::Result<File> {
    let flags = flags | OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    Ok(rustix::fs::openat(parent, name, flags, Mode::empty())?.into())
}
