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
use super::hold::Holds;
use super::path::{TreePath, is_within, parents};
use super::swap::{Step, Swap, clear_stage};
use super::tree::{Found, Tree, open_folder};
use super::undo::{Application, Journal};
use super::{Change, ChangeSet, branch};
use crate::error::{Context, Error, ErrorKind, Remedy, Result};

/// How to apply a [`ChangeSet`]. By default: to the workspace it came from, without held files.
#[derive(Clone, Debug, Default)]
pub struct ApplyOptions {
    pub(super) include_held: bool,
    pub(super) skips_commits: bool,
    branch: Option<String>,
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

    /// Commits the changes on this new branch, and touches no working file.
    ///
    /// The branch starts at the run's base. It gets the agent's commits, and then one commit of the
    /// rest in the user's name. The user's own uncommitted work stays off it.
    #[must_use]
    pub fn with_branch(mut self, name: impl Into<String>) -> Self {
        self.branch = Some(name.into());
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
    pub(super) target: PathBuf,
    pub(super) changes: Vec<Change>,
    pub(super) already_applied: usize,
    pub(super) branch: Option<String>,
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

    /// The branch that was asked for, or else the one with the agent's commits. `None` if it made
    /// none, or if another target was given that is not a git repository.
    pub fn branch(&self) -> Option<&str> {
        self.branch.as_deref()
    }
}

pub(super) fn apply(set: &ChangeSet, options: &ApplyOptions) -> Result<Applied> {
    let target = options.target.as_deref().or(set.workspace()).ok_or_else(|| {
        let message = "the run had an empty workspace; name a folder to apply its changes to";
        Error::new(ErrorKind::InvalidInput, message)
    })?;
    if set.is_incomplete() && !options.include_held {
        return Err(Error::naming(
            ErrorKind::Held,
            "nothing was applied, because some of the agent's work did not come back",
            set.skipped().iter().map(|it| it.path().to_owned()).collect(),
            "to apply the rest without it, include the held changes",
        )
        .with_remedy(Remedy::IncludeHeld));
    }
    let created = options.target.is_some() && options.branch.is_none() && !target.exists();
    if created {
        fs::create_dir_all(target).on("create", target)?;
    }
    let applied = apply_in(set, options, target, created);
    if created && applied.is_err() {
        let _ = fs::remove_dir(target);
    }
    applied
}

/// Opens a folder and waits for its lock, where the file system has one: one apply at a time.
pub(super) fn lock(folder: &Path) -> Result<File> {
    let lock = File::open(folder).on("open", folder)?;
    let _ = lock.lock();
    Ok(lock)
}

fn apply_in(
    set: &ChangeSet,
    options: &ApplyOptions,
    target: &Path,
    created: bool,
) -> Result<Applied> {
    let opened = target.canonicalize().and_then(|root| Ok((Tree::open(&root)?, root)));
    let (tree, root) = opened.map_err(|error| {
        let message = format!(
            "cannot open the folder {}: {error}; if it has moved, name it as the target",
            target.display()
        );
        Error::new(ErrorKind::InvalidInput, message).with_source(error)
    })?;
    let journal = Journal::open(set)?;
    refuse_forbidden(set, &root)?;
    if let Some(name) = &options.branch {
        return branch::apply(set, options, root, name, journal);
    }

    let _lock = lock(&root)?;
    let changes = with_undoing(set, &tree)?;
    let pending = plan(&tree, &changes)?.or_refuse(CONFLICT)?;
    let history = set.record.history.as_ref().filter(|_| !options.skips_commits);
    let history = history.filter(|_| options.target.is_none() || root.join(".git").exists());
    let import = history.map(|history| Import::plan(&root, set.run_id(), history)).transpose()?;
    let branch = import.as_ref().and_then(Import::branch).map(str::to_owned);
    let import = import.filter(Import::is_needed);
    keep_old(set, &tree, &pending)?;
    let holds = Holds::find(set, &root, &pending, &pending)?;
    if !options.include_held {
        holds.refuse(import.iter().flat_map(Import::held))?;
    }

    clear_stage(&tree)?;
    let mut application = Application::of_files(&root, created, &tree, &pending, &holds)?;
    if let Some(import) = &import {
        import.add_objects(&set.blobs)?;
        application.branches.extend(import.new_branches());
    }
    let create_branch = || import.as_ref().map_or(Ok(()), Import::create_branches);
    if pending.is_empty() {
        journal.record(application, create_branch)?;
    } else {
        let steps = pending.iter();
        let steps =
            steps.map(|it| Step { path: &it.path, new: it.new.as_ref(), mode: None, folders: &[] });
        let steps: Vec<_> = steps.collect();
        let swap = Swap::stage(&tree, &steps, &set.blobs)?;
        // Staging takes time, in which someone may have saved a file.
        plan(&tree, &changes)?.or_refuse(CONFLICT)?;
        journal.record(application, || swap.commit(create_branch))?;
    }
    // As git does.
    for deleted in pending.iter().filter(|change| change.new.is_none()) {
        let _ = tree.prune(&deleted.path, 0);
    }
    Ok(Applied {
        target: root,
        already_applied: changes.len() - pending.len(),
        changes: pending.iter().map(|change| Change::of(change, &holds)).collect(),
        branch,
    })
}

/// What an apply to the set's own workspace would hold now.
pub(super) fn foresee(set: &ChangeSet) -> Holds {
    let changes = &set.record.changes;
    let find = || {
        let root = set.workspace().filter(|_| !changes.is_empty())?.canonicalize().ok()?;
        let tree = Tree::open(&root).ok()?;
        let pending = plan(&tree, changes).ok()?.pending;
        keep_old(set, &tree, &pending).ok()?;
        Holds::find(set, &root, changes, &pending).ok()
    };
    // What fails here fails an apply too, which then says why.
    find().unwrap_or_else(|| Holds::by_name(changes))
}

/// Stores what is about to be replaced, where that is an earlier set's version.
fn keep_old(set: &ChangeSet, tree: &Tree, pending: &[ChangeRecord]) -> Result<()> {
    for change in pending {
        let old = change.old.as_ref().and_then(Entry::content);
        if old.is_some_and(|old| !set.blobs.path(old).exists()) {
            tree.look_with(&change.path, |file| set.blobs.put(file)).at("keep", &change.path)?;
        }
    }
    Ok(())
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

const CONFLICT: [&str; 2] = [
    "nothing was applied, because these changed here since the agent got them, or hold files that it never saw",
    "set your versions aside and apply again, or merge the diff by hand",
];

pub(super) struct Plan {
    /// The changes that the tree still lacks, each with what is there now as `old`.
    pending: Vec<ChangeRecord>,
    conflicts: Vec<PathBuf>,
}

impl Plan {
    pub(super) fn or_refuse(self, [what, advice]: [&str; 2]) -> Result<Vec<ChangeRecord>> {
        if self.conflicts.is_empty() {
            return Ok(self.pending);
        }
        Err(Error::naming(ErrorKind::Conflict, what, self.conflicts, advice))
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
        let current = match tree.look(path).at("read", path)? {
            Found::Nothing => Some(None),
            Found::Entry(entry) => Some(Some(entry)),
            Found::Blocked(parent) if deletes => written.contains(&parent).then_some(None),
            Found::Blocked(parent) => deleted.contains(parent.as_bytes()).then_some(None),
            Found::Folder if deletes => needed_folders.contains(path.as_bytes()).then_some(None),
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
