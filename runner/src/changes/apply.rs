//! Applying a change set: decide what is left to do, refuse what must be refused, then write.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use cap_std::fs::Dir;
use serde::Serialize;

use super::commits::Import;
use super::format::{ChangeRecord, Entry};
use super::guard::{self, STAGE};
use super::path::{TreePath, is_within};
use super::swap::{Swap, clear_stage};
use super::tree::{Found, Tree, open_folder};
use super::{Change, ChangeSet};
use crate::error::{Context, Error, ErrorKind, Result};

/// How to apply a [`ChangeSet`]. By default: to the workspace it came from, without held files.
#[derive(Clone, Debug, Default)]
pub struct ApplyOptions {
    include_held: bool,
    skips_commits: bool,
    target: Option<PathBuf>,
}

impl ApplyOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Also applies the [held](Change::is_held) files, which a person has reviewed.
    #[must_use]
    pub fn with_held(mut self) -> Self {
        self.include_held = true;
        self
    }

    /// Leaves the agent's commits out, as after a review, which sees only the files.
    #[must_use]
    pub fn without_commits(mut self) -> Self {
        self.skips_commits = true;
        self
    }

    /// Applies to this folder, created if need be, in place of the workspace.
    #[must_use]
    pub fn with_target(mut self, folder: impl Into<PathBuf>) -> Self {
        self.target = Some(folder.into());
        self
    }
}

/// What [`ChangeSet::apply`] did.
#[derive(Clone, Debug, Serialize)]
pub struct Applied {
    #[serde(serialize_with = "super::serialize_path")]
    target: PathBuf,
    changes: Vec<Change>,
    already_applied: usize,
    branch: Option<String>,
}

impl Applied {
    /// The folder that has the changes.
    pub fn target(&self) -> &Path {
        &self.target
    }

    /// The changes that this call made.
    pub fn changes(&self) -> &[Change] {
        &self.changes
    }

    /// How many changes the folder had already.
    pub fn already_applied(&self) -> usize {
        self.already_applied
    }

    /// The branch with the agent's commits. `None` if it made none, or if another target was given
    /// that is not a git repository.
    pub fn branch(&self) -> Option<&str> {
        self.branch.as_deref()
    }
}

pub(super) fn apply(set: &ChangeSet, options: &ApplyOptions) -> Result<Applied> {
    let target = options.target.as_deref().or(set.workspace()).ok_or_else(|| {
        let message = "the run had an empty workspace; name a folder to apply its changes to";
        Error::new(ErrorKind::InvalidInput, message)
    })?;
    let created = options.target.is_some() && !target.exists();
    if created {
        fs::create_dir_all(target).on("create", target)?;
    }
    let applied = apply_in(set, options, target);
    if created && applied.is_err() {
        let _ = fs::remove_dir(target);
    }
    applied
}

fn apply_in(set: &ChangeSet, options: &ApplyOptions, target: &Path) -> Result<Applied> {
    let opened = target.canonicalize().and_then(|root| Ok((Tree::open(&root)?, root)));
    let (tree, root) = opened.map_err(|error| {
        let message = format!(
            "cannot open the folder {}: {error}; if it has moved, name it as the target",
            target.display()
        );
        Error::new(ErrorKind::InvalidInput, message).with_source(error)
    })?;
    // One apply at a time, where the file system can lock a folder.
    let lock = File::open(&root).on("open", &root)?;
    let _ = lock.lock();

    refuse_forbidden(set, &root)?;
    let changes = with_undoing(set, &tree)?;
    let pending = plan(&tree, &changes)?;
    let history = set.record.history.as_ref().filter(|_| !options.skips_commits);
    let history = history.filter(|_| options.target.is_none() || root.join(".git").exists());
    let import = history.map(|history| Import::plan(&root, set.run_id(), history)).transpose()?;
    let branch = import.as_ref().map(|import| import.branch().to_owned());
    let import = import.filter(Import::is_needed);
    if !options.include_held {
        refuse_held(&pending, import.as_ref())?;
    }

    clear_stage(&tree)?;
    let create_branch = || import.as_ref().map_or(Ok(()), Import::create_branch);
    if let Some(import) = &import {
        import.add_objects(&set.blobs)?;
    }
    if pending.is_empty() {
        create_branch()?;
    } else {
        let swap = Swap::stage(&tree, &pending, &set.blobs)?;
        // Staging takes time, in which someone may have saved a file.
        plan(&tree, &changes)?;
        swap.commit(create_branch)?;
    }
    Ok(Applied {
        target: root,
        already_applied: changes.len() - pending.len(),
        changes: pending.into_iter().map(Change::of).collect(),
        branch,
    })
}

/// The set's changes, and those that take back what the tree has from an earlier set.
fn with_undoing(set: &ChangeSet, tree: &Tree) -> Result<Vec<ChangeRecord>> {
    let mut changes = set.record.changes.clone();
    for undone in &set.record.undone {
        let current = match tree.look(&undone.path).at("read", &undone.path)? {
            Found::Entry(entry) => Some(entry),
            Found::Special => continue,
            // If something is in the way, the plan tells whether this set removes it.
            _ => None,
        };
        if current != undone.new && undone.earlier.contains(&current) {
            changes.push(ChangeRecord { old: current, ..undone.clone() });
        }
    }
    changes.sort_by(|a, b| a.path.cmp(&b.path));
    Ok(changes)
}

/// `bring_out` stores no such change, but the target may be another folder, and the record is a
/// file that anyone may have edited.
fn refuse_forbidden(set: &ChangeSet, root: &Path) -> Result<()> {
    let excluded = set.store.excluded_below(root)?;
    let forbidden = |change: &&ChangeRecord| {
        let path = change.path.as_bytes();
        let escapes = matches!(&change.new, Some(Entry::Symlink { target })
            if !guard::link_stays_inside(path, &target.0));
        escapes || excluded.iter().any(|folder| is_within(path, &folder.0))
    };
    let paths = set.record.changes.iter().chain(&set.record.undone).filter(forbidden);
    let paths: Vec<_> = paths.map(|change| change.path.as_path().to_owned()).collect();
    if paths.is_empty() {
        return Ok(());
    }
    let what = format!(
        "nothing was applied, because these would lead out of the folder, or into {STAGE} or \
         sandlease's state"
    );
    Err(Error::naming(ErrorKind::InvalidInput, &what, paths, "apply to another folder"))
}

fn refuse_held(pending: &[&ChangeRecord], import: Option<&Import<'_>>) -> Result<()> {
    let files = pending.iter().filter(|change| guard::is_held(change.path.as_bytes()));
    let files = files.map(|change| change.path.as_path());
    let held: BTreeSet<&Path> = files.chain(import.into_iter().flat_map(Import::held)).collect();
    if held.is_empty() {
        return Ok(());
    }
    Err(Error::naming(
        ErrorKind::Held,
        "nothing was applied, because the changes or commits touch files that this machine may run",
        held.into_iter().map(Path::to_owned).collect(),
        "review them, then apply with --include-held",
    ))
}

/// The changes that the tree still lacks, or an error that names every conflict.
fn plan<'a>(tree: &Tree, changes: &'a [ChangeRecord]) -> Result<Vec<&'a ChangeRecord>> {
    let paths = |deleted: bool| {
        changes.iter().filter(move |it| it.new.is_none() == deleted).map(|it| &it.path)
    };
    let deleted: BTreeSet<&[u8]> = paths(true).map(TreePath::as_bytes).collect();
    let written: BTreeSet<&TreePath> = paths(false).collect();
    let needed_folders: BTreeSet<TreePath> = paths(false).flat_map(TreePath::parents).collect();

    let (mut pending, mut conflicts) = (Vec::new(), Vec::new());
    for change in changes {
        let path = &change.path;
        let deletes = change.new.is_none();
        // What the path holds, once the rest of the set is taken into account.
        let current = match tree.look(path).at("read", path)? {
            Found::Nothing => Some(None),
            Found::Entry(entry) => Some(Some(entry)),
            Found::Blocked(parent) if deletes => written.contains(&parent).then_some(None),
            Found::Blocked(parent) => deleted.contains(parent.as_bytes()).then_some(None),
            Found::Folder if deletes => needed_folders.contains(path).then_some(None),
            Found::Folder => {
                let folder = tree.parent(path).and_then(|up| open_folder(&up, path.name()));
                let empties = folder.and_then(|it| empties(&it, path.as_bytes(), &deleted));
                empties.at("read", path)?.then_some(None)
            }
            Found::Special => None,
        };
        match current {
            Some(current) if current == change.new => {}
            Some(current) if current == change.old || change.earlier.contains(&current) => {
                pending.push(change);
            }
            _ => conflicts.push(path.as_path().to_owned()),
        }
    }
    if conflicts.is_empty() {
        return Ok(pending);
    }
    Err(Error::naming(
        ErrorKind::Conflict,
        "nothing was applied, because these changed here since the agent got them, or hold files that it never saw",
        conflicts,
        "set your versions aside and apply again, or merge the diff by hand",
    ))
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
