//! Saves change sets in their store, and loads them.

use std::fs;
use std::path::Path;

use sandlease_sandbox_core::RunId;

use super::apply;
use super::blobs::Blobs;
use super::change::{Change, Commit, Skipped};
use super::change_set::ChangeSet;
use super::format::{self, Flush, SetRecord};
use super::store::{ChangeStore, RECORD, children};
use crate::error::{Context, Error, ErrorKind, Result};

impl ChangeStore {
    /// The saved change set of a run. This blocks.
    ///
    /// # Errors
    ///
    /// [`NotFound`](ErrorKind::NotFound) if there is none, and [`Storage`](ErrorKind::Storage) if
    /// it is damaged or from a newer version.
    pub fn load(&self, run_id: impl Into<RunId>) -> Result<ChangeSet> {
        let run_id = run_id.into();
        let folder = self.run_folder(&run_id);
        let record = format::read(&folder.join(RECORD))?.ok_or_else(|| {
            let place = self.folder.display();
            let message =
                format!("no changes of run {run_id:?} are saved in {place}; check the id");
            Error::new(ErrorKind::NotFound, message)
        })?;
        Ok(ChangeSet::new(self.clone(), record, Blobs::of(&folder)))
    }

    /// A change set with no changes, for a run that never began. It is not saved.
    pub fn empty_set(&self, run_id: &str) -> ChangeSet {
        let record = SetRecord { run_id: run_id.into(), ..SetRecord::default() };
        ChangeSet::new(self.clone(), record, Blobs::of(&self.run_folder(run_id)))
    }

    /// Makes the contents in `draft` and their record the run's change set, in one rename.
    pub(crate) fn save(&self, draft: &Path, record: SetRecord) -> Result<ChangeSet> {
        // The sandbox is destroyed next, so its work must be on the disk first.
        let is_empty =
            record.changes.is_empty() && record.undone.is_empty() && record.history.is_none();
        let flush = if is_empty && record.skipped.is_empty() { Flush::No } else { Flush::ToDisk };
        let sync = |path: &Path| match flush {
            Flush::ToDisk => format::sync(path).on("write", path),
            Flush::No => Ok(()),
        };
        self.pool().share(&Blobs::of(draft));
        let contents = children(Blobs::of(draft).folder())?;
        contents.iter().try_for_each(|path| sync(path))?;
        sync(Blobs::of(draft).folder())?;
        format::write(&draft.join(RECORD), &record, flush)?;

        let (runs, folder) = (self.folder.join("runs"), self.run_folder(&record.run_id));
        let blobs = Blobs::of(&folder);
        format::create_folder(&runs)?;
        if folder.exists() {
            // The old record stays whole until the new one, with all its contents, replaces it.
            format::create_folder(blobs.folder())?;
            for from in &contents {
                let to = blobs.folder().join(from.file_name().unwrap_or_default());
                fs::rename(from, &to).on("write", &to)?;
            }
            sync(blobs.folder())?;
            fs::rename(draft.join(RECORD), folder.join(RECORD)).on("write in", &folder)?;
            sync(&folder)?;
        } else {
            fs::rename(draft, &folder).on("create", &folder)?;
            sync(&runs)?;
        }
        Ok(ChangeSet::new(self.clone(), record, blobs))
    }
}

impl ChangeSet {
    fn new(store: ChangeStore, record: SetRecord, blobs: Blobs) -> Self {
        let commits = record.history.iter().flat_map(|history| &history.commits);
        let mut set = Self {
            changes: Vec::new(),
            left_behind: record.left_behind.iter().map(|it| it.as_path().into()).collect(),
            skipped: record.skipped.iter().map(Skipped::of).collect(),
            commits: commits.map(|commit| Commit::of(commit, &record.run_id)).collect(),
            store,
            record,
            blobs,
        };
        let holds = apply::foresee(&set);
        set.changes = set.record.changes.iter().map(|it| Change::of(it, &holds.reasons)).collect();
        set
    }
}
