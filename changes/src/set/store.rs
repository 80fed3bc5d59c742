//! The folder that holds change sets, and the baselines of leases.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use sandlease_sandbox_core::RunId;
use serde::Deserialize;
use tempfile::TempDir;

use super::guard::STAGE;
use super::{Blobs, ChangeSet, Digest, Raw, SCRATCH, SetRecord, children, format, remove};
use crate::error::{Context, Error, ErrorKind, Result, blocking};

pub(super) const RECORD: &str = "changes.json";

/// How much one change set may hold. By default, 100,000 entries and 2 GiB.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, derive_setters::Setters, smart_default::SmartDefault,
)]
#[setters(prefix = "with_")]
pub struct ChangeLimits {
    /// The most paths that may be added, modified or skipped.
    #[default(100_000)]
    pub(crate) entries: usize,
    /// The most bytes of new content. The bundle of commits may be as large again.
    #[default(2 << 30)]
    pub(crate) bytes: u64,
}

/// A run whose change set is in a [`ChangeStore`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SavedRun {
    /// The id to [`load`](ChangeStore::load) it by.
    pub run_id: RunId,
    /// When its changes were exported.
    pub saved_at: SystemTime,
}

/// Copies workspaces into leases, and keeps the changes that come out.
///
/// Processes may share its folder. Only the holder of a lease may copy into it or export from it,
/// one call at a time.
#[derive(Clone, Debug)]
#[must_use]
pub struct ChangeStore {
    pub(crate) folder: PathBuf,
    excluded: Vec<PathBuf>,
    limits: ChangeLimits,
}

impl ChangeStore {
    /// A store in `folder`, which is created for its owner alone when first needed.
    pub fn new(folder: impl Into<PathBuf>) -> Self {
        let folder = folder.into();
        let folder = std::path::absolute(&folder).unwrap_or(folder);
        Self { excluded: vec![folder.clone()], folder, limits: ChangeLimits::default() }
    }

    /// Keeps a file or folder out of every copy and every change set, should it lie in a
    /// workspace. The store's own folder always is.
    pub fn with_excluded(mut self, path: impl Into<PathBuf>) -> Self {
        let path = path.into();
        self.excluded.push(std::path::absolute(&path).unwrap_or(path));
        self
    }

    /// Sets how much a change set may hold.
    pub fn with_limits(self, limits: ChangeLimits) -> Self {
        Self { limits, ..self }
    }

    /// The same store, where a change set takes no more new content than this.
    pub fn within(self, bytes: u64) -> Self {
        Self { limits: self.limits.with_bytes(self.limits.bytes.min(bytes)), ..self }
    }

    /// Its folder.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// The saved change set of a run. This blocks.
    ///
    /// # Errors
    /// [`NotFound`](ErrorKind::NotFound) if there is none, and [`Storage`](ErrorKind::Storage) if
    /// it is damaged or from a newer version.
    pub fn load(&self, run_id: impl Into<RunId>) -> Result<ChangeSet> {
        Ok(ChangeSet::new(self, self.record(&run_id.into())?))
    }

    pub(crate) fn record(&self, run_id: &RunId) -> Result<SetRecord> {
        format::read(&self.run_folder(run_id).join(RECORD))?.ok_or_else(|| {
            let place = self.folder.display();
            let message =
                format!("no changes of run {run_id:?} are saved in {place}; check the id");
            Error::new(ErrorKind::NotFound, message)
        })
    }

    /// A change set with no changes, for a run that never began. It is not saved.
    pub fn empty_set(&self, run_id: &str) -> ChangeSet {
        ChangeSet::new(self, SetRecord { run_id: run_id.into(), ..SetRecord::default() })
    }

    /// Makes the contents in `draft` and their record the run's change set, in one rename.
    pub(crate) fn save(&self, draft: &Path, record: SetRecord) -> Result<ChangeSet> {
        // The sandbox is destroyed next, so its work must be on the disk first.
        let is_empty =
            record.changes.is_empty() && record.undone.is_empty() && record.history.is_none();
        let has_work = !(is_empty && record.skipped.is_empty());
        let sync = |paths: &[PathBuf]| if has_work { format::sync(paths) } else { Ok(()) };
        let (runs, folder) = (self.folder.join("runs"), self.run_folder(&record.run_id));
        let (drafted, blobs, file) = (Blobs::of(draft), Blobs::of(&folder), draft.join(RECORD));
        self.pool().share(&drafted);
        let contents = children(drafted.folder())?;
        format::create(&file).and_then(|it| format::encode(&record, &it)).on("write", &file)?;
        sync(&[&contents[..], &children(draft)?, &[draft.into()]].concat())?;

        format::create_folder(&runs)?;
        if folder.exists() {
            // The old record stays whole until the new one, with all its contents, replaces it.
            format::create_folder(blobs.folder())?;
            for from in &contents {
                let to = blobs.folder().join(from.file_name().unwrap_or_default());
                fs::rename(from, &to).on("write", &to)?;
            }
            sync(&[blobs.folder().into()])?;
            fs::rename(file, folder.join(RECORD)).on("write in", &folder)?;
            sync(&[folder])?;
        } else {
            fs::rename(draft, &folder).on("create", &folder)?;
            sync(&[runs])?;
        }
        Ok(ChangeSet::new(self, record))
    }

    /// Whether a change set of this run is saved.
    pub fn contains(&self, run_id: &str) -> bool {
        self.run_folder(run_id).join(RECORD).exists()
    }

    /// The runs with a change set that this version can read, newest first. This blocks.
    ///
    /// # Errors
    /// [`Storage`](ErrorKind::Storage) if the folder cannot be listed.
    pub fn runs(&self) -> Result<Vec<SavedRun>> {
        #[derive(Deserialize)]
        struct Named {
            run_id: RunId,
        }

        let saved = |folder: PathBuf| {
            let path = folder.join(RECORD);
            let Named { run_id } = format::read(&path).ok()??;
            Some(SavedRun { run_id, saved_at: path.metadata().ok()?.modified().ok()? })
        };
        let folders = children(&self.folder.join("runs"))?;
        let mut runs: Vec<_> = folders.into_iter().filter_map(saved).collect();
        runs.sort_by_key(|run| std::cmp::Reverse(run.saved_at));
        Ok(runs)
    }

    /// Deletes a run's change set, if there is one. This blocks.
    ///
    /// # Errors
    /// [`Storage`](ErrorKind::Storage) if it cannot be removed.
    pub fn remove(&self, run_id: &str) -> Result<()> {
        let folder = self.run_folder(run_id);
        // The record first, so that a set is never there in part.
        remove(&folder.join(RECORD))?;
        // The last claim to end takes away what a killed run left of its own.
        drop(self.place("live", run_id).exists().then(|| self.claim(run_id)));
        self.pool().discard(&folder)
    }

    /// Removes the baseline of a lease whose sandbox is destroyed. It is as large as the workspace,
    /// so this is worth calling without waiting for [`tidy`](Self::tidy). Change sets stay.
    ///
    /// # Errors
    /// [`Storage`](ErrorKind::Storage) if it cannot be removed.
    pub async fn forget(&self, lease_id: &str) -> Result<()> {
        let (pool, folder) = (self.pool(), self.lease_folder(lease_id));
        blocking(move || pool.discard(&folder)).await
    }

    pub(crate) fn pool(&self) -> Blobs {
        Blobs::of(&self.folder)
    }

    /// Its limits, within the disk's free space. Sandboxes beside it end if an export fills that.
    pub(crate) fn limits(&self) -> ChangeLimits {
        let space = self.folder.ancestors().find_map(|it| rustix::fs::statvfs(it).ok());
        let free = space.map_or(u64::MAX, |it| it.f_bavail.saturating_mul(it.f_frsize));
        let is_raised = self.limits.bytes > ChangeLimits::default().bytes;
        let room = if is_raised { free / 10 * 9 } else { free / 2 };
        self.limits.with_bytes(self.limits.bytes.min(room))
    }

    /// Named by a hash: an id may be long, hold any character, or differ from another only in case.
    pub(crate) fn place(&self, kind: &str, id: &str) -> PathBuf {
        self.folder.join(kind).join(Digest::of(id.as_bytes()).as_str())
    }

    pub(crate) fn run_folder(&self, run_id: &str) -> PathBuf {
        self.place("runs", run_id)
    }

    pub(crate) fn lease_folder(&self, lease_id: &str) -> PathBuf {
        self.place("leases", lease_id)
    }

    /// A folder for work in progress. It lies with the lease, so that one left by a killed process
    /// is removed by the next holder or with the lease.
    pub(crate) fn scratch(&self, lease_id: &str) -> Result<TempDir> {
        let folder = self.lease_folder(lease_id);
        format::create_folder(&folder)?;
        for child in children(&folder)? {
            if child.file_name().is_some_and(|it| it.to_string_lossy().starts_with(SCRATCH)) {
                remove(&child)?;
            }
        }
        tempfile::Builder::new().prefix(SCRATCH).tempdir_in(&folder).on("write in", &folder)
    }

    /// The paths below `root`, which must be canonical, that never go in or come back.
    pub(crate) fn excluded_below(&self, root: &Path) -> Result<Vec<Raw>> {
        let mut below = vec![Raw(STAGE.into())];
        for path in self.excluded.iter().map(|path| resolve(path)) {
            if path == root {
                return Err(Error::invalid(format!(
                    "{} is both the workspace and sandlease's state folder; choose another for one",
                    root.display()
                )));
            }
            below.extend(path.strip_prefix(root).map(Raw::of));
        }
        Ok(below)
    }
}

/// The canonical form of a path whose end may not exist yet.
fn resolve(path: &Path) -> PathBuf {
    let resolved =
        |known: &Path| Some(known.canonicalize().ok()?.join(path.strip_prefix(known).ok()?));
    let path = path.ancestors().find_map(resolved).unwrap_or_else(|| path.to_owned());
    path.components().collect()
}
