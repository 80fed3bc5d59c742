//! The journal that every apply writes first, and the claim that keeps a live run's changes from
//! being applied.

use std::collections::{BTreeMap, HashSet};
use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};

use cap_std::fs::MetadataExt;
use serde::{Deserialize, Serialize};

use super::format::{self, ChangeRecord, Entry, children};
use super::hold::Holds;
use super::{ChangeSet, ChangeStore, Raw, Tree, TreePath, Way};
use crate::error::{Context, Error, ErrorKind, Result};
use crate::git::ObjectId;

/// Opens a folder and waits for its lock, where the file system has one: one apply at a time.
pub(super) fn lock(folder: &Path) -> Result<File> {
    let lock = File::open(folder).on("open", folder)?;
    let _ = lock.lock();
    Ok(lock)
}

const JOURNAL: &str = "applied.json";
/// It is there while an apply or an undo is under way, and after one that was killed.
const UNFINISHED: &str = "unfinished";

/// `applied.json`: the applies of one run that are not undone, oldest first.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Record {
    pub(super) applies: Vec<Application>,
}

/// What one apply set out to do. If it was killed, any part of that may be done.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Application {
    pub(super) target: Raw,
    pub(super) made_target: bool,
    pub(super) files: BTreeMap<TreePath, Replaced>,
    /// Each with the commit it was made at.
    pub(super) branches: BTreeMap<String, ObjectId>,
    /// Where its one branch was before, if it added to one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) followed: Option<ObjectId>,
    /// The name of the delivery that it leaves once it is done.
    pub(super) delivery: Option<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Replaced {
    pub(super) old: Option<Entry>,
    pub(super) new: Option<Entry>,
    /// The old file's permissions.
    pub(super) mode: Option<u32>,
    /// Those of the folders that led to it, as far as they existed.
    pub(super) folders: Vec<u32>,
    /// Whether the new file carries on uncommitted work of the user's.
    uncommitted: bool,
}

impl Application {
    /// Notes what `changes` are about to replace.
    pub(super) fn of_files(tree: &Tree, changes: &[ChangeRecord], holds: &Holds) -> Result<Self> {
        let uncommitted = &holds.uncommitted;
        let users = changes.iter().filter(|it| uncommitted.contains(&it.path));
        let users: HashSet<_> =
            users.filter_map(|it| it.old.as_ref().map(Entry::identity)).collect();
        let replaced = |way: &Way, ChangeRecord { path, old, new, .. }: &ChangeRecord| {
            let meta = old.as_ref().map(|_| way.folder.symlink_metadata(path.name()));
            let mode = meta.transpose().on("read", path)?.map(|meta| meta.mode() & 0o7777);
            let is_renamed = new.as_ref().is_some_and(|new| users.contains(new.identity()));
            let uncommitted = is_renamed || uncommitted.contains(path);
            let (old, new, folders) = (old.clone(), new.clone(), way.modes.clone());
            Ok((path.clone(), Replaced { old, new, mode, folders, uncommitted }))
        };
        let files = tree.visit(changes, |it| &it.path, replaced)?.into_iter().collect();
        Ok(Self { target: Raw::of(holds.root), files, ..Self::default() })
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
    pub(super) record: Record,
    _lock: File,
}

impl Journal {
    pub(super) fn open(set: &ChangeSet) -> Result<Self> {
        set.store.check_unclaimed(set.run_id())?;
        let folder = set.store.run_folder(set.run_id());
        let (_lock, path) = (lock(&folder)?, folder.join(JOURNAL));
        Ok(Self { record: format::read(&path)?.unwrap_or_default(), path, _lock })
    }

    /// Writes `application` down, and then has `work` carry it out.
    pub(super) fn record(
        &self,
        application: Application,
        work: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        if application.files.is_empty() && application.branches.is_empty() {
            return work();
        }
        let mut next = self.record.clone();
        match next.applies.last_mut().filter(|last| last.is_continued_by(&application)) {
            Some(last) => {
                last.branches.extend(application.branches);
                last.delivery = application.delivery;
            }
            None => next.applies.push(application),
        }
        self.change(|| {
            format::write(&self.path, &next)?;
            work().inspect_err(|error| {
                // Paths are named only if they could not be put back, and those need the journal.
                if error.paths().is_empty() {
                    let _ = self.save();
                }
            })
        })
    }

    /// Has the run count as partly applied from the start of `work` until [`finish`](Self::finish),
    /// unless `work` fails and changes nothing.
    pub(super) fn change(&self, work: impl FnOnce() -> Result<()>) -> Result<()> {
        let mark = self.path.with_file_name(UNFINISHED);
        let was_finished = !mark.exists();
        File::create(&mark).on("write", &mark)?;
        work().inspect_err(|error| {
            if was_finished && error.paths().is_empty() {
                let _ = self.finish();
            }
        })
    }

    pub(super) fn finish(&self) -> Result<()> {
        format::remove(&self.path.with_file_name(UNFINISHED))
    }

    pub(super) fn save(&self) -> Result<()> {
        if self.record.applies.is_empty() {
            return fs::remove_file(&self.path).on("remove", &self.path);
        }
        format::write(&self.path, &self.record)
    }
}

/// What the applies of any saved run wrote in `root`, with none of the user's own work in it.
pub(super) fn put_by_applies(set: &ChangeSet, root: &Path) -> BTreeMap<TreePath, Vec<Entry>> {
    let runs = children(&set.store.folder.join("runs")).into_iter().flatten();
    let records = runs.filter_map(|run| format::read::<Record>(&run.join(JOURNAL)).ok()?);
    let applies = records.flat_map(|it| it.applies).filter(|it| it.target.as_path() == root);
    let mut put = BTreeMap::<_, Vec<_>>::new();
    for (path, file) in applies.flat_map(|it| it.files).filter(|(_, it)| !it.uncommitted) {
        put.entry(path).or_default().extend(file.new);
    }
    put
}

/// A live run's hold on its change set. It ends when this is dropped, or the process dies.
#[derive(Debug)]
pub struct Claim {
    path: PathBuf,
    lock: File,
}

impl Drop for Claim {
    fn drop(&mut self) {
        // Another holder may still need it.
        if self.lock.try_lock().is_ok() {
            let _ = fs::remove_file(&self.path);
        }
    }
}

impl ChangeStore {
    /// When a run's changes were last applied, unless that was undone.
    pub fn applied_at(&self, run_id: &str) -> Option<std::time::SystemTime> {
        self.run_folder(run_id).join(JOURNAL).metadata().and_then(|it| it.modified()).ok()
    }

    /// Whether an apply or an undo of a run's changes is under way, or was killed.
    pub fn is_partly_applied(&self, run_id: &str) -> bool {
        self.run_folder(run_id).join(UNFINISHED).exists() && self.applied_at(run_id).is_some()
    }

    /// Has `apply` and `undo` refuse this run's changes, in every process.
    ///
    /// # Errors
    /// [`Storage`](ErrorKind::Storage) if the lock cannot be made.
    pub fn claim(&self, run_id: &str) -> Result<Claim> {
        let path = self.place("live", run_id);
        format::create_folder(path.parent().unwrap_or(&path))?;
        let lock = File::create(&path).and_then(|file| file.lock_shared().map(|()| file));
        Ok(Claim { lock: lock.on("lock", &path)?, path })
    }

    /// Refuses a run that is [claimed](Self::claim).
    ///
    /// # Errors
    /// [`Conflict`](ErrorKind::Conflict) if it is.
    pub fn check_unclaimed(&self, run_id: &str) -> Result<()> {
        let locked = File::open(self.place("live", run_id)).map(|file| file.try_lock());
        if !matches!(locked, Ok(Err(TryLockError::WouldBlock))) {
            return Ok(());
        }
        let message = format!(
            "run {run_id:?} is still at work, and its changes are not final; wait for its end, or \
             stop it"
        );
        Err(Error::new(ErrorKind::Conflict, message))
    }
}
