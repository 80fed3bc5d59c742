//! The step of `apply` that writes: stage every file, swap them in, and undo on failure.
//!
//! Each path goes from old to new in one rename, so after a kill it holds one or the other and the
//! same apply can finish the job.

use std::io;

use cap_std::fs::{Dir, MetadataExt, OpenOptions, OpenOptionsExt, Permissions, PermissionsExt};

use super::blobs::Blobs;
use super::format::{ChangeRecord, Entry, is_executable};
use super::guard::STAGE;
use super::path::TreePath;
use super::tree::{Parent, Tree, open_folder};
use crate::error::{Context, Error, ErrorKind, Result};

pub(super) struct Swap<'a> {
    tree: &'a Tree,
    changes: &'a [&'a ChangeRecord],
    stage: Dir,
    undo: Vec<Undo>,
    keep_stage: bool,
}

enum Undo {
    /// Put back what was at this path from the stage, where it has this name.
    Restore(TreePath, String),
    RemoveFile(TreePath),
    RemoveFolder(TreePath),
}

/// Removes what a killed apply left.
pub(super) fn clear_stage(tree: &Tree) -> Result<()> {
    match tree.root().symlink_metadata(STAGE) {
        Ok(meta) if meta.is_dir() => tree.root().remove_dir_all(STAGE).on("remove", STAGE),
        _ => Ok(()),
    }
}

impl<'a> Swap<'a> {
    /// Writes the new files beside the tree's own, which stay untouched.
    pub(super) fn stage(
        tree: &'a Tree,
        changes: &'a [&'a ChangeRecord],
        blobs: &Blobs,
    ) -> Result<Self> {
        tree.root().create_dir(STAGE).on("create", STAGE)?;
        let stage = open_folder(tree.root(), STAGE.as_ref()).on("open", STAGE)?;
        let swap = Self { tree, changes, stage, undo: Vec::new(), keep_stage: false };
        // So that a leftover is never committed.
        swap.stage.write(".gitignore", "*\n").on("write in", STAGE)?;
        for (index, change) in changes.iter().enumerate() {
            swap.stage_one(index, change, blobs).at("stage", &change.path)?;
        }
        Ok(swap)
    }

    fn stage_one(&self, index: usize, change: &ChangeRecord, blobs: &Blobs) -> io::Result<()> {
        let name = format!("new-{index}");
        let (content, executable) = match &change.new {
            None => return Ok(()),
            Some(Entry::Symlink { target }) => return self.stage.symlink(target.as_path(), name),
            Some(Entry::File { content, executable }) => (content, *executable),
        };
        let mut options = OpenOptions::new();
        options.write(true).create_new(true).mode(if executable { 0o777 } else { 0o666 });
        let mut file = self.stage.open_with(name, &options)?;

        // An edited file keeps its other permissions and its owner: a private file stays private,
        // and an apply by root does not take it away from its user.
        let old = self.tree.parent(&change.path);
        let old = old.and_then(|folder| folder.symlink_metadata(change.path.name()));
        if let Some(old) = old.ok().filter(|old| old.is_file()) {
            let mode = old.mode() & 0o777;
            let mode = match (is_executable(mode), executable) {
                (false, true) => mode | 0o100 | (mode & 0o044) >> 2,
                (true, false) => mode & !0o111,
                _ => mode,
            };
            let _ = std::os::unix::fs::fchown(&file, Some(old.uid()), Some(old.gid()));
            file.set_permissions(Permissions::from_mode(mode))?;
        }
        blobs.read(content, &mut file)?;
        file.sync_all()
    }

    /// Swaps the files in and then calls `finish`. If either fails, the tree is as it was.
    pub(super) fn commit(mut self, finish: impl FnOnce() -> Result<()>) -> Result<()> {
        match self.swap_all().and_then(|()| finish()) {
            Ok(()) => {
                self.prune_folders();
                Ok(())
            }
            Err(error) => Err(self.roll_back(error)),
        }
    }

    fn swap_all(&mut self) -> Result<()> {
        // Deletions make room first, for a file that becomes a folder or the reverse.
        let all = self.changes.iter().enumerate();
        let (deletions, writes): (Vec<_>, Vec<_>) = all.partition(|(_, it)| it.new.is_none());
        for (index, change) in deletions {
            self.set_aside(index, &change.path).at("delete", &change.path)?;
        }
        for (index, change) in writes {
            self.put(index, &change.path).at("write", &change.path)?;
        }
        Ok(())
    }

    fn set_aside(&mut self, index: usize, path: &TreePath) -> io::Result<()> {
        let old = format!("old-{index}");
        self.tree.parent(path)?.rename(path.name(), &self.stage, &old)?;
        self.undo.push(Undo::Restore(path.clone(), old));
        Ok(())
    }

    fn put(&mut self, index: usize, path: &TreePath) -> io::Result<()> {
        let folder = self.make_parent(path)?;
        let (name, old) = (path.name(), format!("old-{index}"));
        let undo = match folder.symlink_metadata(name) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Undo::RemoveFile(path.clone()),
            Err(error) => return Err(error),
            Ok(meta) if meta.is_dir() => {
                self.set_aside(index, path)?;
                Undo::RemoveFile(path.clone())
            }
            Ok(meta) => {
                if meta.is_symlink() {
                    self.stage.symlink_contents(folder.read_link_contents(name)?, &old)?;
                } else if folder.hard_link(name, &self.stage, &old).is_err() {
                    folder.copy(name, &self.stage, &old)?;
                }
                Undo::Restore(path.clone(), old)
            }
        };
        self.stage.rename(format!("new-{index}"), &folder, name)?;
        self.undo.push(undo);
        Ok(())
    }

    fn make_parent(&mut self, path: &TreePath) -> io::Result<Dir> {
        loop {
            match self.tree.find_parent(path)? {
                Parent::Open(folder) => return Ok(folder),
                Parent::NotAFolder(_) => return Err(io::ErrorKind::NotADirectory.into()),
                Parent::Missing(parent) => {
                    self.tree.parent(&parent)?.create_dir(parent.name())?;
                    self.undo.push(Undo::RemoveFolder(parent));
                }
            }
        }
    }

    /// Removes the folders that deletions left empty, as git does.
    fn prune_folders(&self) {
        for change in self.changes.iter().filter(|change| change.new.is_none()) {
            for parent in change.path.parents().rev() {
                if self.tree.parent(&parent).and_then(|up| up.remove_dir(parent.name())).is_err() {
                    break;
                }
            }
        }
    }

    fn roll_back(&mut self, cause: Error) -> Error {
        let mut stuck = Vec::new();
        while let Some(undo) = self.undo.pop() {
            let (Undo::Restore(path, _) | Undo::RemoveFile(path) | Undo::RemoveFolder(path)) =
                &undo;
            let undone = self.tree.parent(path).and_then(|folder| match &undo {
                Undo::Restore(_, old) => self.stage.rename(old, &folder, path.name()),
                Undo::RemoveFile(_) => folder.remove_file(path.name()),
                Undo::RemoveFolder(_) => folder.remove_dir(path.name()),
            });
            if undone.is_err() {
                stuck.push(path.as_path().to_owned());
            }
        }
        if stuck.is_empty() {
            return cause;
        }
        self.keep_stage = true;
        let advice = format!("the old files are in {STAGE}; mend the cause and apply again");
        let what = format!("{cause}; and these could not be put back");
        Error::naming(ErrorKind::Storage, &what, stuck, &advice).with_source(cause)
    }
}

impl Drop for Swap<'_> {
    fn drop(&mut self) {
        if !self.keep_stage {
            let _ = clear_stage(self.tree);
        }
    }
}
