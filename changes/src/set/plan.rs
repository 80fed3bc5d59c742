//! Finds out which changes a folder still lacks, and which conflict with it.

use std::collections::BTreeSet;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use cap_std::fs::Dir;

use super::ChangeRecord;
use super::path::{TreePath, parents};
use super::tree::{Found, Tree, open_folder};
use crate::error::{Context, Error, ErrorKind, Result};

pub(super) struct Plan {
    /// The changes that the tree still lacks, each with what is there now as `old`.
    pub(super) pending: Vec<ChangeRecord>,
    conflicts: Vec<PathBuf>,
}

impl Plan {
    pub(super) fn or_refuse(self, words: [&str; 2]) -> Result<Vec<ChangeRecord>> {
        Error::refuse(ErrorKind::Conflict, words, self.conflicts).map(|()| self.pending)
    }
}

pub(super) fn plan(tree: &Tree, changes: &[ChangeRecord]) -> Result<Plan> {
    let paths = |deleted: bool| {
        changes.iter().filter(move |it| it.new.is_none() == deleted).map(|it| &it.path)
    };
    let deleted: BTreeSet<&[u8]> = paths(true).map(TreePath::as_bytes).collect();
    let written: BTreeSet<&TreePath> = paths(false).collect();
    let mut needed_folders = BTreeSet::new();
    for path in &written {
        // A folder that is known has its own parents there already.
        let _ = parents(path.as_bytes()).rev().all(|folder| needed_folders.insert(folder));
    }

    let (mut pending, mut conflicts) = (Vec::new(), Vec::new());
    for change in changes {
        let path = &change.path;
        let deletes = change.new.is_none();
        // What the path holds, once the rest of the set is taken into account.
        let current = match tree.look(path).on("read", path)? {
            Found::Nothing => Some(None),
            Found::Entry(entry) => Some(Some(entry)),
            Found::Blocked(parent) if deletes => written.contains(&parent).then_some(None),
            Found::Blocked(parent) => deleted.contains(parent.as_bytes()).then_some(None),
            Found::Folder if deletes => needed_folders.contains(path.as_bytes()).then_some(None),
            Found::Folder => {
                let folder = tree.parent(path).and_then(|up| open_folder(&up, path.name()));
                let empties = folder.and_then(|it| empties(&it, path.as_bytes(), &deleted));
                empties.on("read", path)?.then_some(None)
            }
            Found::Special => None,
        };
        match current {
            Some(current) if current == change.new => {}
            Some(current) if current == change.old || change.earlier.contains(&current) => {
                pending.push(ChangeRecord { old: current, ..change.clone() });
            }
            _ => conflicts.push(path.as_path().to_owned()),
        }
    }
    Ok(Plan { pending, conflicts })
}

/// Whether nothing but folders is left in `folder` after the deletions.
fn empties(folder: &Dir, path: &[u8], deleted: &BTreeSet<&[u8]>) -> io::Result<bool> {
    for entry in folder.entries()? {
        let name = entry?.file_name();
        let child = [path, b"/", name.as_bytes()].concat();
        let goes = if folder.symlink_metadata(&name)?.is_dir() {
            TreePath::new(&child).is_some()
                && empties(&open_folder(folder, &name)?, &child, deleted)?
        } else {
            deleted.contains(child.as_slice())
        };
        if !goes {
            return Ok(false);
        }
    }
    Ok(true)
}
