//! A folder on the host, reached through its handle, in which no link is ever followed.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::io::ErrorKind::{NotADirectory, NotFound};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use cap_std::fs::{Dir, MetadataExt};
use rayon::prelude::*;
use rustix::fs::{AtFlags, FileType, Mode, OFlags, Stat};

use super::{Content, Entry, Raw, TreePath, components, is_executable};
use crate::error::{Context, Result};

pub(crate) struct Tree {
    pub(super) root: Dir,
}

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

/// How far the folders that lead to a path exist.
pub(crate) struct Way {
    /// The deepest of them, or the root.
    pub(crate) folder: Dir,
    /// The permissions of each, outermost first.
    pub(super) modes: Vec<u32>,
    /// Why the next one cannot be entered: it is not found, or not a directory.
    pub(crate) stop: Option<io::ErrorKind>,
}

impl Tree {
    pub(crate) fn open(root: &Path) -> io::Result<Self> {
        File::open(root.join(".")).map(|file| Self { root: Dir::from_std_file(file) })
    }

    pub(crate) fn walk(&self, path: &TreePath) -> io::Result<Way> {
        let (mut folder, mut modes) = (self.root.try_clone()?, Vec::new());
        for name in folder_names(path) {
            folder = match open_folder(&folder, name) {
                Ok(next) => next,
                Err(error) if error.kind() == NotFound => {
                    return Ok(Way { folder, modes, stop: Some(NotFound) });
                }
                // Systems differ in the error they give for a link.
                Err(_) if !folder.symlink_metadata(name)?.is_dir() => {
                    return Ok(Way { folder, modes, stop: Some(NotADirectory) });
                }
                Err(error) => return Err(error),
            };
            modes.push(folder.dir_metadata()?.mode() & 0o7777);
        }
        Ok(Way { folder, modes, stop: None })
    }

    /// Does `work` at the path of each item, on all cores. Neighbours in one folder share a walk.
    pub(crate) fn visit<T: Sync, R: Send>(
        &self,
        items: &[T],
        path: fn(&T) -> &TreePath,
        work: impl Fn(&Way, &T) -> Result<R> + Sync,
    ) -> Result<Vec<R>> {
        let folders = items.par_chunk_by(|a, b| path(a).is_beside(path(b))).map(|items| {
            let way = self.walk(path(&items[0])).on("read", path(&items[0]))?;
            items.par_iter().with_min_len(64).map(|item| work(&way, item)).collect()
        });
        Ok(folders.collect::<Result<Vec<Vec<_>>>>()?.into_iter().flatten().collect())
    }

    /// Removes the empty folders that lead to `path`, but for the outermost `keep`.
    pub(super) fn prune(&self, path: &TreePath, keep: usize) -> io::Result<()> {
        let Way { mut folder, modes, .. } = self.walk(path)?;
        let names: Vec<_> = folder_names(path).take(modes.len()).skip(keep).collect();
        // Upwards by `..`: a handle for each level could be more than a process may have.
        for name in names.into_iter().rev() {
            folder = open_folder(&folder, "..".as_ref())?;
            folder.remove_dir(name)?;
        }
        Ok(())
    }

    /// The same for many paths. A folder that cannot be removed stays.
    pub(super) fn tidy(&self, mut paths: Vec<(&TreePath, usize)>) {
        paths.dedup_by(|a, b| a.0.is_beside(b.0));
        paths.into_iter().for_each(|(path, keep)| _ = self.prune(path, keep));
    }

    pub(crate) fn look(&self, path: &TreePath) -> io::Result<Found> {
        self.walk(path)?.look(path)
    }
}

impl Way {
    /// The folder that holds the path, which must exist.
    pub(crate) fn parent(&self) -> io::Result<&Dir> {
        self.stop.map_or(Ok(&self.folder), |kind| Err(kind.into()))
    }

    pub(crate) fn open(&self, path: &TreePath) -> io::Result<File> {
        open_file(self.parent()?, path.name())
    }

    pub(crate) fn look(&self, path: &TreePath) -> io::Result<Found> {
        self.look_with(path, |_| Content::copy(self.open(path)?, io::sink()))
    }

    /// Looks at the path, and has `read` name the content if it is a file.
    pub(crate) fn look_with(
        &self,
        path: &TreePath,
        read: impl FnOnce(&Stat) -> io::Result<Content>,
    ) -> io::Result<Found> {
        let (Self { folder, modes, stop }, name) = (self, path.name());
        if let Some(stop) = *stop {
            let blocker = (stop == NotADirectory).then(|| path.parents().nth(modes.len()));
            return Ok(blocker.flatten().map_or(Found::Nothing, Found::Blocked));
        }
        // One system call, where cap-std makes three.
        let meta = match rustix::fs::statat(folder, name, AtFlags::SYMLINK_NOFOLLOW) {
            Err(rustix::io::Errno::NOENT) => return Ok(Found::Nothing),
            other => other?,
        };
        Ok(Found::Entry(match FileType::from_raw_mode(meta.st_mode) {
            FileType::RegularFile => {
                Entry::File { content: read(&meta)?, executable: is_executable(meta.st_mode as _) }
            }
            FileType::Symlink => {
                Entry::Symlink { target: Raw::of(folder.read_link_contents(name)?) }
            }
            FileType::Directory => return Ok(Found::Folder),
            _ => return Ok(Found::Special),
        }))
    }
}

/// `a` and `b` for `a/b/c`.
pub(super) fn folder_names(path: &TreePath) -> impl Iterator<Item = &OsStr> {
    let mut names = components(path.as_bytes());
    names.next_back();
    names.map(OsStr::from_bytes)
}

pub(crate) fn open_folder(parent: &Dir, name: &OsStr) -> io::Result<Dir> {
    open(parent, name, OFlags::DIRECTORY).map(Dir::from_std_file)
}

/// Without blocking, in case a FIFO has just taken the file's place.
pub(crate) fn open_file(parent: impl AsFd, name: &OsStr) -> io::Result<File> {
    open(parent, name, OFlags::NONBLOCK)
}

/// cap-std would follow a link that stays below the handle, and such a link can lead into `.git`.
fn open(parent: impl AsFd, name: &OsStr, flags: OFlags) -> io::Result<File> {
    let flags = flags | OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    Ok(rustix::fs::openat(parent, name, flags, Mode::empty())?.into())
}
