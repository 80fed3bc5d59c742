//! Applying a change set: decide what is left to do, refuse what must be refused, then write.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use serde::Serialize;

use super::guard::{self, STAGE};
use super::hold::{Holds, by_name};
use super::journal::{Application, Journal, lock};
use super::path::{TreePath, is_within_any};
use super::swap::{Swap, clear_stage};
use super::{
    Change, ChangeRecord, ChangeSet, Entry, Found, HoldReason, Import, Tree, branch, plan,
};
use crate::error::{Context, Error, ErrorKind, Remedy, Result};

impl ChangeSet {
    /// Makes the changes on the host: all of them or none. This blocks.
    ///
    /// Files change in the working tree alone. Commits go on [their branch](Self::branch); `HEAD`
    /// and the index stay, and no hook runs. Changes that are there already are passed over, so a
    /// second call is harmless, and finishes the work of one that was killed.
    ///
    /// # Errors
    /// - [`Conflict`](ErrorKind::Conflict) if files changed on the host meanwhile or the run is
    ///   live, and
    ///   [`Held`](ErrorKind::Held) if held files were not asked for, and there are some or
    ///   the set [is incomplete](Self::is_incomplete).
    ///   [`Error::paths`] names them all.
    /// - [`InvalidInput`](ErrorKind::InvalidInput) if there is no folder to apply to.
    /// - [`Storage`](ErrorKind::Storage) or [`Git`](ErrorKind::Git) if writing fails.
    pub fn apply(&self, options: ApplyOptions) -> Result<Applied> {
        let target = options.target.as_deref().or(self.workspace()).ok_or_else(|| {
            Error::invalid("the run had an empty workspace; name a folder to apply its changes to")
        })?;
        if self.is_incomplete() && !options.include_held {
            let skipped = self.skipped().iter().map(|it| &it.path);
            let refused = Error::refuse(ErrorKind::Held, INCOMPLETE, skipped);
            refused.map_err(|error| error.with_remedy(Remedy::IncludeHeld))?;
        }
        let created = options.target.is_some() && options.branch.is_none() && !target.exists();
        if created {
            fs::create_dir_all(target).on("create", target)?;
        }
        let applied = apply_in(self, &options, target, created);
        if created && (applied.is_err() || options.is_dry_run) {
            let _ = fs::remove_dir(target);
        }
        applied
    }
}

fn apply_in(set: &ChangeSet, options: &ApplyOptions, target: &Path, made: bool) -> Result<Applied> {
    let opened = target.canonicalize().and_then(|root| Ok((Tree::open(&root)?, root)));
    let (tree, root) = opened.map_err(|error| {
        Error::invalid(format!(
            "cannot open the folder {}: {error}; if it has moved, name it as the target",
            target.display()
        ))
    })?;
    let journal = Journal::open(set)?;
    refuse_forbidden(set, &root)?;
    if let Some(name) = &options.branch {
        return branch::apply(set, options, root, name, journal);
    }

    let _lock = lock(&root)?;
    let changes = with_undoing(set, &tree)?;
    let pending = plan::pending(&tree, &changes, CONFLICT)?;
    let (history, lost_commits) = set.usable_history(&root, options.skips_commits)?;
    let history = history.filter(|_| options.target.is_none() || root.join(".git").exists());
    let import = history.map(|history| Import::plan(&root, set.run_id(), history)).transpose()?;
    let branch = history.and_then(|_| set.branch());
    let import = import.filter(|import| !import.missing.is_empty());
    keep_old(set, &tree, &pending)?;
    let holds = Holds::find(set, &root, &pending, &pending)?;
    if !options.include_held {
        holds.refuse(import.as_ref())?;
    }

    let applied = Applied {
        target: root.clone(),
        changes: pending.iter().map(|change| Change::of(change, &holds.reasons)).collect(),
        already_applied: changes.len() - pending.len(),
        branch,
        checked: set.is_checked(&root, None, &changes),
        lost_commits,
    };
    if options.is_dry_run {
        return Ok(applied);
    }

    clear_stage(&tree)?;
    let mut application = Application::of_files(&tree, &pending, &holds)?;
    application.made_target = made;
    application.delivery = Some(set.delivery_name(&root, None));
    if let Some(import) = &import {
        import.add_objects(&set.blobs)?;
        application.branches.extend(import.missing.clone());
    }
    let create_branch = || import.as_ref().map_or(Ok(()), Import::create_branches);
    if pending.is_empty() {
        journal.record(application, create_branch)?;
    } else {
        let swap = Swap::stage(&tree, &pending, None, &set.blobs)?;
        // Staging takes time, in which someone may have saved a file.
        plan::pending(&tree, &changes, CONFLICT)?;
        journal.record(application, || swap.commit(create_branch))?;
    }
    // As git does.
    tree.tidy(pending.iter().filter(|it| it.new.is_none()).map(|it| (&it.path, 0)).collect());
    set.record_delivery(&root, None)?;
    journal.finish().map(|()| applied)
}

/// What an apply to the set's own workspace would hold now.
pub(super) fn foresee(set: &ChangeSet) -> BTreeMap<TreePath, HoldReason> {
    let changes = &set.record.changes;
    let find = || {
        let root = set.workspace().filter(|_| !changes.is_empty())?.canonicalize().ok()?;
        let tree = Tree::open(&root).ok()?;
        let pending = plan::plan(&tree, changes).ok()?.0;
        keep_old(set, &tree, &pending).ok()?;
        Some(Holds::find(set, &root, changes, &pending).ok()?.reasons)
    };
    // What fails here fails an apply too, which then says why.
    find().unwrap_or_else(|| by_name(changes))
}

/// Stores what is about to be replaced, where that is an earlier set's version.
fn keep_old(set: &ChangeSet, tree: &Tree, pending: &[ChangeRecord]) -> Result<()> {
    let mut kept = Vec::new();
    for change in pending {
        let old = change.old.as_ref().and_then(Entry::content);
        if old.is_some_and(|old| !set.blobs.has_file(old)) {
            let file = tree.walk(&change.path).and_then(|way| way.open(&change.path));
            let content = file.and_then(|file| set.blobs.put(file)).on("keep", &change.path)?;
            kept.push(set.blobs.path(&content));
        }
    }
    kept.extend((!kept.is_empty()).then(|| set.blobs.folder().into()));
    super::sync(&kept)
}

/// The set's changes, and those that take back what the tree has from an earlier set.
fn with_undoing(set: &ChangeSet, tree: &Tree) -> Result<Vec<ChangeRecord>> {
    let mut changes = set.record.changes.clone();
    for undone in &set.record.undone {
        let current = match tree.look(&undone.path).on("read", &undone.path)? {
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
        escapes || is_within_any(path, &excluded)
    };
    let paths = set.record.changes.iter().chain(&set.record.undone).filter(forbidden);
    let what = format!(
        "nothing was applied, because these would lead out of the folder, or into {STAGE} or \
         sandlease's state"
    );
    let words = [&what, "apply to another folder"];
    Error::refuse(ErrorKind::InvalidInput, words, paths.map(|it| &it.path))
}

const INCOMPLETE: [&str; 2] = [
    "nothing was applied, because some of the agent's work did not come back",
    "to apply the rest without it, include the held changes",
];
const CONFLICT: [&str; 2] = [
    "nothing was applied, because these changed here since the agent got them, or hold files that it never saw",
    "set your versions aside and apply again, or merge the diff by hand",
];

/// How to apply a [`ChangeSet`]. By default: to the workspace it came from, without held files.
#[derive(Clone, Debug, Default, derive_setters::Setters)]
#[setters(prefix = "with_", into, strip_option)]
#[non_exhaustive]
pub struct ApplyOptions {
    /// Also applies the [held](Change::held) files, which a person has reviewed.
    #[setters(bool, rename = "with_held")]
    pub include_held: bool,
    /// Leaves the agent's commits out, as after a review, which sees only the files.
    #[setters(bool, rename = "without_commits")]
    pub skips_commits: bool,
    /// Commits the changes on this new branch, and touches no working file.
    ///
    /// The branch starts at the run's base. It gets the agent's commits, and then one commit of the
    /// rest in the user's name. The user's own uncommitted work stays off it.
    pub branch: Option<String>,
    /// The message of that commit. Trailers for the run and its check follow it.
    pub message: Option<String>,
    /// Lets that branch be one that is at the run's base, and is not checked out.
    #[setters(bool, rename = "following_up")]
    pub follows_up: bool,
    /// Refuses or reports as usual, but changes no file and no branch.
    #[setters(bool, rename = "dry_run")]
    pub is_dry_run: bool,
    /// Applies to this folder, created if need be, in place of the workspace.
    pub target: Option<PathBuf>,
}

impl ApplyOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }
}

/// What [`ChangeSet::apply`] did.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Applied {
    /// The folder that has the changes.
    #[serde(serialize_with = "super::change_set::serialize_path")]
    pub target: PathBuf,
    /// The changes that this call made.
    pub changes: Vec<Change>,
    /// How many changes the folder had already.
    pub already_applied: usize,
    /// The branch that was asked for, or else the one with the agent's commits. `None` if it made
    /// none, or if another target was given that is not a git repository.
    pub branch: Option<String>,
    /// Whether a check [passed](ChangeSet::set_checked) on the very tree that this made. It is
    /// another if the user has moved on, or a branch leaves out uncommitted work that the check
    /// saw. `None` if no check ran.
    pub checked: Option<bool>,
    /// Whether the agent's commits were left out, as the commit that they build on is gone.
    pub lost_commits: bool,
}
