//! The journal that every apply writes first, and taking an apply back by it.

use std::collections::{BTreeMap, HashSet};
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use cap_std::fs::MetadataExt;
use serde::{Deserialize, Serialize};

use super::apply::{lock, plan};
use super::format::{self, ChangeRecord, Entry, Flush};
use super::hold::{Holds, identity};
use super::path::{Raw, TreePath, parents};
use super::repository::Repository;
use super::swap::{Step, Swap, clear_stage};
use super::tree::Tree;
use super::{Change, ChangeSet};
use crate::error::{Context, Error, ErrorKind, Result};

const JOURNAL: &str = "applied.json";

const CHANGED: [&str; 2] = [
    "nothing was undone, because these have changed since they were applied",
    "put them back as they were applied, and undo again",
];

/// What [`ChangeSet::undo`] did.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Undone {
    /// The folder that the changes had been applied to.
    #[serde(serialize_with = "super::serialize_path")]
    pub target: PathBuf,
    /// What this call did to its files: one that the apply added is deleted.
    pub changes: Vec<Change>,
    /// The branches that the apply made, and that are gone again.
    pub deleted_branches: Vec<String>,
    /// Those that stay, because they have moved since.
    pub kept_branches: Vec<String>,
}

/// `applied.json`: the applies of one run that are not undone, oldest first.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Record {
    applies: Vec<Application>,
}

/// What one apply set out to do. If it was killed, any part of that may be done.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Application {
    target: Raw,
    made_target: bool,
    files: BTreeMap<TreePath, Replaced>,
    /// Each with the commit it was made at.
    pub(super) branches: BTreeMap<String, String>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Replaced {
    old: Option<Entry>,
    new: Option<Entry>,
    /// The old file's permissions.
    mode: Option<u32>,
    /// Those of the folders that led to it, as far as they existed.
    folders: Vec<u32>,
    /// Whether the new file carries on uncommitted work of the user's.
    uncommitted: bool,
}

impl Application {
    pub(super) fn of_branch(root: &Path, name: &str, tip: &str) -> Self {
        Self {
            target: root.into(),
            branches: [(name.into(), tip.into())].into(),
            ..Self::default()
        }
    }

    pub(super) fn of_files(
        root: &Path,
        made_target: bool,
        tree: &Tree,
        changes: &[ChangeRecord],
        holds: &Holds,
    ) -> Result<Self> {
        let mut files = BTreeMap::new();
        let users = changes.iter().filter(|it| holds.uncommitted.contains(&it.path));
        let users: HashSet<_> = users.filter_map(|it| it.old.as_ref().map(identity)).collect();
        for ChangeRecord { path, old, new, .. } in changes {
            let way = tree.walk(path).at("read", path)?;
            let meta = old.as_ref().map(|_| way.folder.symlink_metadata(path.name()));
            let mode = meta.transpose().at("read", path)?.map(|meta| meta.mode() & 0o7777);
            let is_renamed = new.as_ref().is_some_and(|new| users.contains(identity(new)));
            let uncommitted = is_renamed || holds.uncommitted.contains(path);
            let (old, new) = (old.clone(), new.clone());
            files
                .insert(path.clone(), Replaced { old, new, mode, folders: way.modes, uncommitted });
        }
        Ok(Self { target: root.into(), made_target, files, ..Self::default() })
    }

    /// Whether `next` only finishes or repeats this apply, so that the two are undone as one.
    fn is_continued_by(&self, next: &Self) -> bool {
        self.target == next.target
            && next.branches.keys().all(|name| self.branches.contains_key(name))
            && next.files.iter().all(|(path, next)| {
                self.files.get(path).is_some_and(|it| it.old == next.old && it.new == next.new)
            })
    }
}

/// A run's journal, locked.
pub(super) struct Journal {
    path: PathBuf,
    record: Record,
    _lock: File,
}

impl Journal {
    pub(super) fn open(set: &ChangeSet) -> Result<Self> {
        let folder = set.store.run_folder(set.run_id());
        let (_lock, path) = (lock(&folder)?, folder.join(JOURNAL));
        Ok(Self { record: format::read(&path)?.unwrap_or_default(), path, _lock })
    }

    /// Writes `application` down, and then has `work` carry it out.
    pub(super) fn record(
        self,
        application: Application,
        work: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        if application.files.is_empty() && application.branches.is_empty() {
            return work();
        }
        let mut next = self.record.clone();
        match next.applies.last_mut().filter(|last| last.is_continued_by(&application)) {
            Some(last) => last.branches.extend(application.branches),
            None => next.applies.push(application),
        }
        format::write(&self.path, &next, Flush::ToDisk)?;
        work().inspect_err(|error| {
            // Paths are named only if they could not be put back, and those need the journal.
            if error.paths().is_empty() {
                let _ = self.save();
            }
        })
    }

    fn save(&self) -> Result<()> {
        if self.record.applies.is_empty() {
            return fs::remove_file(&self.path).on("remove", &self.path);
        }
        format::write(&self.path, &self.record, Flush::ToDisk)
    }
}

/// What the applies of any saved run wrote in `root`, with none of the user's own work in it.
pub(super) fn put_by_applies(set: &ChangeSet, root: &Path) -> BTreeMap<TreePath, Vec<Entry>> {
    let folder = set.store.run_folder(set.run_id());
    let runs = folder.parent().and_then(|runs| fs::read_dir(runs).ok()).into_iter().flatten();
    let records =
        runs.filter_map(|run| format::read::<Record>(&run.ok()?.path().join(JOURNAL)).ok()?);
    let applies = records.flat_map(|it| it.applies).filter(|it| it.target.as_path() == root);
    let mut put = BTreeMap::<_, Vec<_>>::new();
    for (path, file) in applies.flat_map(|it| it.files).filter(|(_, it)| !it.uncommitted) {
        put.entry(path).or_default().extend(file.new);
    }
    put
}

pub(super) fn undo(set: &ChangeSet) -> Result<Undone> {
    let mut journal = Journal::open(set)?;
    let application = journal.record.applies.pop().ok_or_else(|| {
        let message =
            format!("no apply of run {:?} is on record, so there is nothing to undo", set.run_id());
        Error::new(ErrorKind::NotFound, message)
    })?;
    let root = application.target.as_path();
    let (_lock, tree) = (lock(root)?, Tree::open(root).on("open", root)?);
    let reverse = application.files.iter().map(|(path, file)| ChangeRecord {
        path: path.clone(),
        old: file.new.clone(),
        new: file.old.clone(),
        earlier: Vec::new(),
    });
    let reverse: Vec<_> = reverse.collect();
    let pending = plan(&tree, &reverse)?.or_refuse(CHANGED)?;
    let mut undone = Undone {
        target: root.to_owned(),
        changes: pending.iter().map(|it| Change::of(it, &Holds::default())).collect(),
        deleted_branches: Vec::new(),
        kept_branches: Vec::new(),
    };
    let delete_branches = plan_branches(&application, &mut undone)?;

    clear_stage(&tree)?;
    if pending.is_empty() {
        delete_branches()?;
    } else {
        let steps = pending.iter().filter_map(|it| application.files.get_key_value(&it.path));
        let steps = steps.map(|(path, it)| Step {
            path,
            new: it.old.as_ref(),
            mode: it.mode,
            folders: &it.folders,
        });
        let steps: Vec<_> = steps.collect();
        let swap = Swap::stage(&tree, &steps, &set.blobs)?;
        plan(&tree, &reverse)?.or_refuse(CHANGED)?;
        swap.commit(delete_branches)?;
    }
    for (path, file) in &application.files {
        if file.folders.len() < parents(path.as_bytes()).count() {
            let _ = tree.prune(path, file.folders.len());
        }
    }
    if application.made_target {
        let _ = fs::remove_dir(root);
    }
    journal.save().map(|()| undone)
}

/// Sorts the branches of an apply into `undone`, and returns the step that deletes the unmoved.
fn plan_branches(
    application: &Application,
    undone: &mut Undone,
) -> Result<impl FnOnce() -> Result<()> + use<>> {
    let (mut repository, mut commands) = (None, String::new());
    for (name, made_at) in &application.branches {
        let repository = repository.insert(Repository::required(application.target.as_path())?);
        match repository.branch(name)? {
            None => {}
            Some((tip, _)) if tip != *made_at => undone.kept_branches.push(name.clone()),
            Some((_, true)) => {
                let message = format!(
                    "nothing was undone, because the branch {name} is checked out; switch to another and undo again"
                );
                return Err(Error::new(ErrorKind::Conflict, message));
            }
            Some((tip, false)) => {
                commands += &format!("delete refs/heads/{name} {tip}\n");
                undone.deleted_branches.push(name.clone());
            }
        }
    }
    let args = ["update-ref", "--no-deref", "--stdin"];
    Ok(move || {
        repository.iter().try_for_each(|it| it.git().feed(&args, commands.as_bytes()).map(drop))
    })
}
