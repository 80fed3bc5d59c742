//! A folder on the host, reached through its handle, in which no link is ever followed.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use cap_std::fs::{Dir, MetadataExt};
use rustix::fs::{Mode, OFlags};

use super::content::Content;
use super::format::{Entry, is_executable};
use super::path::{Raw, TreePath, components, parents};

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

/// How far the folders that lead to a path exist.
pub(super) struct Way {
    /// The deepest of them, or the root.
    pub(super) folder: Dir,
    /// The permissions of each, outermost first.
    pub(super) modes: Vec<u32>,
    end: End,
}

#[derive(PartialEq)]
enum End {
    Reached,
    Missing,
    NotAFolder,
}

impl Tree {
    pub(crate) fn open(root: &Path) -> io::Result<Self> {
        File::open(root.join(".")).map(|file| Self(Dir::from_std_file(file)))
    }

    pub(crate) fn root(&self) -> &Dir {
        &self.0
    }

    pub(super) fn walk(&self, path: &TreePath) -> io::Result<Way> {
        let (mut folder, mut modes) = (self.0.try_clone()?, Vec::new());
        for name in folder_names(path) {
            folder = match open_folder(&folder, name) {
                Ok(next) => next,
                Err(error) if error.kind() == io::ErrorKind::NotFound => {
                    return Ok(Way { folder, modes, end: End::Missing });
                }
                // Systems differ in the error they give for a link.
                Err(_) if !folder.symlink_metadata(name)?.is_dir() => {
                    return Ok(Way { folder, modes, end: End::NotAFolder });
                }
                Err(error) => return Err(error),
            };
            modes.push(folder.dir_metadata()?.mode() & 0o7777);
        }
        Ok(Way { folder, modes, end: End::Reached })
    }

    /// The folder that holds `path`, if there is one.
    pub(crate) fn find_parent(&self, path: &TreePath) -> io::Result<Option<Dir>> {
        self.walk(path).map(|way| (way.end == End::Reached).then_some(way.folder))
    }

    /// The folder that holds `path`, which must exist.
    pub(crate) fn parent(&self, path: &TreePath) -> io::Result<Dir> {
        let Way { folder, end, .. } = self.walk(path)?;
        match end {
            End::Reached => Ok(folder),
            End::Missing => Err(io::ErrorKind::NotFound.into()),
            End::NotAFolder => Err(io::ErrorKind::NotADirectory.into()),
        }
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

    pub(crate) fn look(&self, path: &TreePath) -> io::Result<Found> {
        self.look_with(path, |file| Content::copy(file, io::sink()))
    }

    /// Looks at a path, and has `read` name the content if it is a file.
    pub(crate) fn look_with(
        &self,
        path: &TreePath,
        read: impl FnOnce(File) -> io::Result<Content>,
    ) -> io::Result<Found> {
        let Way { folder, modes, end } = self.walk(path)?;
        if end != End::Reached {
            let blocker = parents(path.as_bytes()).nth(modes.len());
            let blocker = blocker.filter(|_| end == End::NotAFolder).and_then(TreePath::new);
            return Ok(blocker.map_or(Found::Nothing, Found::Blocked));
        }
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

/// `a` and `b` for `a/b/c`.
pub(super) fn folder_names(path: &TreePath) -> impl Iterator<Item = &OsStr> {
    let mut names = components(path.as_bytes());
    names.next_back();
    names.map(OsStr::from_bytes)
}

pub(crate) fn open_folder(parent: &Dir, name: &OsStr) -> io::Result<Dir> {
    open(parent, name, OFlags::DIRECTORY).map(Dir::from_std_file)
}

/// cap-std would follow a link that stays below the handle, and such a link can lead into `.git`.
fn open(parent: &Dir, name: &OsStr, flags: OFlags) -> io::Result<File> {
    let flags = flags | OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    Ok(rustix::fs::openat(parent, name, flags, Mode::empty())?.into())
}
