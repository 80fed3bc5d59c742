//! The step of `apply` that writes: stage every file, swap them in, and undo on failure.
//!
//! Each path goes from old to new in one rename, so after a kill it holds one or the other and the
//! same apply can finish the job.

use std::collections::BTreeMap;
use std::io;

use cap_std::fs::{Dir, MetadataExt, OpenOptions, OpenOptionsExt, Permissions, PermissionsExt};

use super::format::{ChangeRecord, Entry, if_there, is_executable};
use super::guard::STAGE;
use super::tree::{Tree, Way, folder_names, open_folder};
use super::{Blobs, Replaced, TreePath};
use crate::error::{Context, Error, ErrorKind, Result};

pub(super) struct Swap<'a> {
    tree: &'a Tree,
    changes: &'a [ChangeRecord],
    /// For an undo: the exact permissions of each file, and of folders that have to be made.
    replaced: Option<&'a BTreeMap<TreePath, Replaced>>,
    stage: Dir,
    undo: Vec<(&'a TreePath, Undo)>,
    keep_stage: bool,
}

/// How a path is taken back.
enum Undo {
    /// Put back what was there from the stage, where it has this name.
    Restore(String),
    RemoveFile,
    /// Remove the folders that lead to it, but for so many.
    RemoveFolders(usize),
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
        changes: &'a [ChangeRecord],
        replaced: Option<&'a BTreeMap<TreePath, Replaced>>,
        blobs: &Blobs,
    ) -> Result<Self> {
        tree.root().create_dir(STAGE).on("create", STAGE)?;
        let stage = open_folder(tree.root(), STAGE.as_ref()).on("open", STAGE)?;
        let swap = Self { tree, changes, replaced, stage, undo: Vec::new(), keep_stage: false };
        // So that a leftover is never committed.
        swap.stage.write(".gitignore", "*\n").on("write in", STAGE)?;
        for (index, change) in changes.iter().enumerate() {
            swap.stage_one(index, change, blobs).on("stage", &change.path)?;
        }
        Ok(swap)
    }

    fn stage_one(&self, index: usize, change: &ChangeRecord, blobs: &Blobs) -> io::Result<()> {
        let name = format!("new-{index}");
        let (content, executable) = match &change.new {
            None => return Ok(()),
            Some(Entry::Symlink { target }) => {
                return self.stage.symlink_contents(target.as_path(), name);
            }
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
        if let Some(mode) = self.replaced.and_then(|all| all.get(&change.path)?.mode) {
            file.set_permissions(Permissions::from_mode(mode))?;
        }
        blobs.read(content, &mut file)?;
        file.sync_all()
    }

    /// Swaps the files in and then calls `finish`. If either fails, the tree is as it was.
    pub(super) fn commit(mut self, finish: impl FnOnce() -> Result<()>) -> Result<()> {
        self.swap_all().and_then(|()| finish()).map_err(|error| self.roll_back(error))
    }

    fn swap_all(&mut self) -> Result<()> {
        // Deletions make room first, for a file that becomes a folder or the reverse.
        let all = self.changes.iter().enumerate();
        let (deletions, writes): (Vec<_>, Vec<_>) = all.partition(|(_, it)| it.new.is_none());
        for (index, change) in deletions {
            self.set_aside(index, &change.path).on("delete", &change.path)?;
        }
        for (index, change) in writes {
            self.put(index, &change.path).on("write", &change.path)?;
        }
        Ok(())
    }

    fn set_aside(&mut self, index: usize, path: &'a TreePath) -> io::Result<()> {
        let old = format!("old-{index}");
        self.tree.parent(path)?.rename(path.name(), &self.stage, &old)?;
        self.undo.push((path, Undo::Restore(old)));
        Ok(())
    }

    fn put(&mut self, index: usize, path: &'a TreePath) -> io::Result<()> {
        let (folder, name, old) = (self.make_parent(path)?, path.name(), format!("old-{index}"));
        let undo = match if_there(folder.symlink_metadata(name))? {
            None => Undo::RemoveFile,
            Some(meta) if meta.is_dir() => {
                self.set_aside(index, path)?;
                Undo::RemoveFile
            }
            Some(meta) => {
                if meta.is_symlink() {
                    self.stage.symlink_contents(folder.read_link_contents(name)?, &old)?;
                } else if folder.hard_link(name, &self.stage, &old).is_err() {
                    folder.copy(name, &self.stage, &old)?;
                }
                Undo::Restore(old)
            }
        };
        self.stage.rename(format!("new-{index}"), &folder, name)?;
        self.undo.push((path, undo));
        Ok(())
    }

    fn make_parent(&mut self, path: &'a TreePath) -> io::Result<Dir> {
        let Way { mut folder, modes, .. } = self.tree.walk(path)?;
        for (depth, name) in folder_names(path).enumerate().skip(modes.len()) {
            folder.create_dir(name)?;
            if depth == modes.len() {
                self.undo.push((path, Undo::RemoveFolders(depth)));
            }
            folder = open_folder(&folder, name)?;
            if let Some(&mode) = self.replaced.and_then(|all| all.get(path)?.folders.get(depth)) {
                folder.set_permissions(".", Permissions::from_mode(mode))?;
            }
        }
        Ok(folder)
    }

    fn roll_back(&mut self, cause: Error) -> Error {
        let mut stuck = Vec::new();
        while let Some((path, undo)) = self.undo.pop() {
            let (folder, name) = (|| self.tree.parent(path), path.name());
            let undone = match undo {
                Undo::Restore(old) => folder().and_then(|it| self.stage.rename(old, &it, name)),
                Undo::RemoveFile => folder().and_then(|it| it.remove_file(name)),
                Undo::RemoveFolders(keep) => self.tree.prune(path, keep),
            };
            stuck.extend(undone.is_err().then_some(path));
        }
        let advice = format!("the old files are in {STAGE}; fix the cause and apply again");
        let what = format!("{cause}; and these could not be put back");
        let Err(error) = Error::refuse(ErrorKind::Storage, [&what, &advice], stuck) else {
            return cause;
        };
        self.keep_stage = true;
        error.with_source(cause)
    }
}

impl Drop for Swap<'_> {
    fn drop(&mut self) {
        if !self.keep_stage {
            let _ = clear_stage(self.tree);
        }
    }
}
