//! Finds out which changes a folder still lacks, and which conflict with it.

use std::collections::BTreeMap;
use std::io;
use std::os::unix::ffi::OsStrExt;

use cap_std::fs::Dir;

use super::{ChangeRecord, Entry, Found, Tree, TreePath, Way, below, open_folder};
use crate::error::{Context, Error, ErrorKind, Result};

/// As [`plan`], but it refuses conflicts in these words.
pub(super) fn pending(tree: &Tree, changes: &[ChangeRecord], words: [&str; 2]) -> Result<Pending> {
    let (pending, conflicts) = plan(tree, changes)?;
    Error::refuse(ErrorKind::Conflict, words, conflicts).map(|()| pending)
}

/// The changes that a tree still lacks, each with what is there now as `old`.
type Pending = Vec<ChangeRecord>;
/// For each changed path, whether it is deleted.
type Deleted<'a> = BTreeMap<&'a [u8], bool>;

/// Also gives the paths that conflict.
pub(super) fn plan(tree: &Tree, changes: &[ChangeRecord]) -> Result<(Pending, Vec<TreePath>)> {
    let deleted = changes.iter().map(|it| (it.path.as_bytes(), it.new.is_none())).collect();
    let found = tree.visit(
        changes,
        |it| &it.path,
        |way, it| current(way, it, &deleted).on("read", &it.path),
    )?;
    let (mut pending, mut conflicts) = (Vec::new(), Vec::new());
    for (change, current) in changes.iter().zip(found) {
        match current {
            Some(current) if current == change.new => {}
            Some(current) if current == change.old || change.earlier.contains(&current) => {
                pending.push(ChangeRecord { old: current, ..change.clone() });
            }
            _ => conflicts.push(change.path.clone()),
        }
    }
    Ok((pending, conflicts))
}

/// What the path holds once the rest of the set is taken into account, unless something is in the way.
fn current(
    way: &Way,
    change: &ChangeRecord,
    deleted: &Deleted,
) -> io::Result<Option<Option<Entry>>> {
    let (path, deletes) = (&change.path, change.new.is_none());
    let is_free = match way.look(path)? {
        Found::Entry(entry) => return Ok(Some(Some(entry))),
        Found::Nothing => true,
        // A file that gives way to a folder, or one that has taken a folder's place already.
        Found::Blocked(parent) => deleted.get(parent.as_bytes()) == Some(&!deletes),
        Found::Folder if deletes => below(deleted, path.as_bytes()).any(|(_, goes)| !goes),
        Found::Folder => {
            empties(&open_folder(&way.folder, path.name())?, path.as_bytes(), deleted)?
        }
        Found::Special => false,
    };
    Ok(is_free.then_some(None))
}

/// Whether nothing but folders is left in `folder` after the deletions.
fn empties(folder: &Dir, path: &[u8], deleted: &Deleted) -> io::Result<bool> {
    for entry in folder.entries()? {
        let name = entry?.file_name();
        let child = [path, b"/", name.as_bytes()].concat();
        let goes = if folder.symlink_metadata(&name)?.is_dir() {
            TreePath::new(&child).is_some()
                && empties(&open_folder(folder, &name)?, &child, deleted)?
        } else {
            deleted.get(child.as_slice()) == Some(&true)
        };
        if !goes {
            return Ok(false);
        }
    }
    Ok(true)
}
