//! The step of `apply` that writes: stage every file, swap them in, and undo on failure.
//!
//! Each path goes from old to new in one rename, so after a kill it holds one or the other and the
//! same apply can finish the job.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use cap_std::fs::{Dir, MetadataExt, OpenOptions, OpenOptionsExt, Permissions, PermissionsExt};

use super::format::{ChangeRecord, Entry, close, if_there, is_executable, together};
use super::guard::STAGE;
use super::tree::{Tree, Way, folder_names, open_file, open_folder};
use super::{Blobs, Raw, Replaced, TreePath, parents};
use crate::error::{Context, Error, ErrorKind, Result};

pub(super) struct Swap<'a> {
    tree: &'a Tree,
    changes: &'a [ChangeRecord],
    blobs: &'a Blobs,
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
    match tree.root.symlink_metadata(STAGE) {
        Ok(meta) if meta.is_dir() => tree.root.remove_dir_all(STAGE).on("remove", STAGE),
        _ => Ok(()),
    }
}

impl<'a> Swap<'a> {
    /// Writes the new files beside the tree's own, which stay untouched.
    pub(super) fn stage(
        tree: &'a Tree,
        changes: &'a [ChangeRecord],
        replaced: Option<&'a BTreeMap<TreePath, Replaced>>,
        blobs: &'a Blobs,
    ) -> Result<Self> {
        tree.root.create_dir(STAGE).on("create", STAGE)?;
        let stage = open_folder(&tree.root, STAGE.as_ref()).on("open", STAGE)?;
        let swap = Self { tree, changes, blobs, replaced, stage, undo: vec![], keep_stage: false };
        // So that a leftover is never committed.
        swap.stage.write(".gitignore", "*\n").on("write in", STAGE)?;
        let numbered: Vec<_> = changes.iter().enumerate().collect();
        let stage =
            |way: &_, it: &(_, &ChangeRecord)| swap.stage_one(way, it.0).on("stage", &it.1.path);
        let written = tree.visit(&numbered, |it| &it.1.path, stage)?;
        // No file takes another's place before it is on the disk.
        let written: Vec<_> = written.into_iter().flatten().collect();
        together(&written, |name| open_file(&swap.stage, name.as_ref())?.sync_all()).map(|()| swap)
    }

    /// Gives the name of the file that is still to be flushed, if there is one.
    fn stage_one(&self, way: &Way, index: usize) -> io::Result<Option<String>> {
        let (change, name) = (&self.changes[index], format!("new-{index}"));
        let (content, executable) = match &change.new {
            None => return Ok(None),
            Some(Entry::Symlink { target }) => {
                return self.stage.symlink_contents(target.as_path(), name).map(|()| None);
            }
            Some(Entry::File { content, executable }) => (content, *executable),
        };
        let mut options = OpenOptions::new();
        options.write(true).create_new(true).mode(if executable { 0o777 } else { 0o666 });
        let mut file = self.stage.open_with(&name, &options)?;

        // An edited file keeps its other permissions and its owner: a private file stays private,
        // and an apply by root does not take it away from its user.
        let old = way.parent().and_then(|folder| folder.symlink_metadata(change.path.name()));
        let kept = old.ok().filter(|old| old.is_file()).map(|old| {
            let _ = std::os::unix::fs::fchown(&file, Some(old.uid()), Some(old.gid()));
            let mode = old.mode() & 0o777;
            match (is_executable(mode), executable) {
                (false, true) => mode | 0o100 | (mode & 0o044) >> 2,
                (true, false) => mode & !0o111,
                _ => mode,
            }
        });
        let mode = self.replaced.and_then(|all| all.get(&change.path)?.mode).or(kept);
        mode.map(|mode| file.set_permissions(Permissions::from_mode(mode))).transpose()?;
        self.blobs.read(content, &mut file)?;
        // One that its owner may not read cannot be opened again.
        let is_locked = mode.is_some_and(|mode| mode & 0o400 == 0);
        if is_locked { file.sync_all().map(|()| None) } else { close(file).map(|()| Some(name)) }
    }

    /// Swaps the files in and then calls `finish`. If either fails, the tree is as it was.
    pub(super) fn commit(mut self, finish: impl FnOnce() -> Result<()>) -> Result<()> {
        self.swap_all().and_then(|()| finish()).map_err(|error| self.roll_back(error))?;
        // To free a file's blocks can wait for the disk. What stays goes with the stage.
        let old = |(_, undo)| if let Undo::Restore(old) = undo { Some(old) } else { None };
        let olds: Vec<_> = self.undo.drain(..).filter_map(old).collect();
        together(&olds, |old| self.stage.remove_file(old).or(Ok(())))
    }

    fn swap_all(&mut self) -> Result<()> {
        // Deletions make room first, for a file that becomes a folder or the reverse.
        let mut all: Vec<_> = self.changes.iter().enumerate().collect();
        all.sort_by_key(|(_, change)| change.new.is_some());
        for neighbours in all.chunk_by(|a, b| a.1.path.is_beside(&b.1.path)) {
            let first = &neighbours[0].1.path;
            let folder = self.make_parent(first).on("write", first)?;
            for &(index, ChangeRecord { path, new, .. }) in neighbours {
                match new {
                    None => self.set_aside(&folder, index, path).on("delete", path)?,
                    Some(_) => self.put(&folder, index, path).on("write", path)?,
                }
            }
        }
        self.flush_folders()
    }

    /// The journal may be on another disk. Some folders are gone, or cannot be flushed.
    fn flush_folders(&self) -> Result<()> {
        let folders = self.changes.iter().flat_map(|it| parents(it.path.as_bytes()));
        let folders = BTreeSet::from_iter(folders.chain([&[][..]])).into_iter();
        let folders = Vec::from_iter(folders.map(|it| Raw(it.into()).as_path().join(".")));
        together(&folders, |it| self.tree.root.open(it).and_then(|it| it.sync_all()).or(Ok(())))
    }

    fn set_aside(&mut self, folder: &Dir, index: usize, path: &'a TreePath) -> io::Result<()> {
        let old = format!("old-{index}");
        folder.rename(path.name(), &self.stage, &old)?;
        self.undo.push((path, Undo::Restore(old)));
        Ok(())
    }

    fn put(&mut self, folder: &Dir, index: usize, path: &'a TreePath) -> io::Result<()> {
        let (name, old) = (path.name(), format!("old-{index}"));
        let undo = match if_there(folder.symlink_metadata(name))? {
            None => Undo::RemoveFile,
            Some(meta) if meta.is_dir() => {
                self.set_aside(folder, index, path)?;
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
        self.stage.rename(format!("new-{index}"), folder, name)?;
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
            let undone = self.tree.walk(path).and_then(|way| match undo {
                Undo::Restore(old) => self.stage.rename(old, way.parent()?, path.name()),
                Undo::RemoveFile => way.parent()?.remove_file(path.name()),
                Undo::RemoveFolders(keep) => self.tree.prune(path, keep),
            });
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
