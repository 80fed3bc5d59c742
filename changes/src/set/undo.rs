//! Takes an apply back, by its journal.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use serde::Serialize;

use super::journal::{Journal, Replaced, lock};
use super::swap::{Swap, clear_stage};
use super::{Change, ChangeRecord, ChangeSet, Repository, Tree, TreePath, plan, remove};
use crate::error::{Context, Error, ErrorKind, Result};

const CHANGED: [&str; 2] = [
    "nothing was undone, because these have changed since they were applied",
    "put them back as they were applied, and undo again",
];

/// What [`ChangeSet::undo`] did.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Undone {
    /// The folder that the changes had been applied to.
    #[serde(serialize_with = "super::change_set::serialize_path")]
    pub target: PathBuf,
    /// What this call did to its files: one that the apply added is deleted.
    pub changes: Vec<Change>,
    /// The branches that the apply made, and that are gone again.
    pub deleted_branches: Vec<String>,
    /// Those that it added to, and that are back where they were.
    pub reset_branches: Vec<String>,
    /// Those that stay, because they have moved since.
    pub kept_branches: Vec<String>,
}

impl ChangeSet {
    /// Takes back the latest [`apply`](Self::apply) that is not undone yet, even one that was
    /// killed: all of it or nothing. A branch that has moved since stays. This blocks.
    ///
    /// # Errors
    /// - [`Conflict`](ErrorKind::Conflict) if files have changed since, which
    ///   [`Error::paths`] names, or if its branch is checked out.
    /// - [`NotFound`](ErrorKind::NotFound) if there is nothing to undo.
    /// - [`Storage`](ErrorKind::Storage) or [`Git`](ErrorKind::Git) if writing fails.
    pub fn undo(&self) -> Result<Undone> {
        let mut journal = Journal::open(self)?;
        let application = journal.record.applies.pop().ok_or_else(|| {
            let run = self.run_id();
            let message =
                format!("no apply of run {run:?} is on record, so there is nothing to undo");
            Error::new(ErrorKind::NotFound, message)
        })?;
        let root = application.target.as_path();
        let (_lock, tree) = (lock(root)?, Tree::open(root).on("open", root)?);
        let reverse = |(path, it): (&TreePath, &Replaced)| {
            ChangeRecord::new(path.clone(), it.new.clone(), it.old.clone())
        };
        let reverse: Vec<_> = application.files.iter().map(reverse).collect();
        let pending = plan::pending(&tree, &reverse, CHANGED)?;
        let (mut git, mut commands) = (None, String::new());
        let changes = pending.iter().map(|it| Change::of(it, &BTreeMap::new())).collect();
        let mut undone = Undone { target: root.to_owned(), changes, ..Undone::default() };
        for (name, made_at) in &application.branches {
            let git = git.insert(Repository::required(root)?.git);
            let reference = format!("refs/heads/{name}");
            let Some(tip) = git.resolve(&reference)? else { continue };
            if tip != *made_at {
                undone.kept_branches.push(name.clone());
            } else if git.is_checked_out(&reference)? {
                let message = format!(
                    "nothing was undone, because the branch {name} is checked out; switch to another and undo again"
                );
                return Err(Error::new(ErrorKind::Conflict, message));
            } else if let Some(before) = &application.followed {
                commands += &format!("update {reference}\0{before}\0{tip}\0");
                undone.reset_branches.push(name.clone());
            } else {
                commands += &format!("delete {reference}\0{tip}\0");
                undone.deleted_branches.push(name.clone());
            }
        }
        let delete_branches = || git.map_or(Ok(()), |git| git.update_refs(&commands));

        clear_stage(&tree)?;
        if pending.is_empty() {
            journal.change(delete_branches)?;
        } else {
            let swap = Swap::stage(&tree, &pending, Some(&application.files), &self.blobs)?;
            plan::pending(&tree, &reverse, CHANGED)?;
            journal.change(|| swap.commit(delete_branches))?;
        }
        tree.tidy(application.files.iter().map(|(path, it)| (path, it.folders.len())).collect());
        if application.made_target {
            let _ = fs::remove_dir(root);
        }
        application.delivery.iter().try_for_each(|name| remove(&self.delivery_file(name)))?;
        journal.save()?;
        journal.finish().map(|()| undone)
    }
}
