//! Removes records, transcripts and change sets.

use std::path::Path;
use std::time::{Duration, SystemTime};
use std::{fs, io};

use sandlease_sandbox_core::{Query, RunId};
use serde::Serialize;

use super::layout::{self, TRANSCRIPTS, cannot, children};
use super::{Records, RunStatus};
use crate::Runner;
use crate::error::{Result, blocking};

/// A run that is removed for its age.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Pruned {
    /// The run's id.
    pub id: RunId,
    /// Whether changes go with it that were never applied, as far as is known.
    pub unapplied: bool,
}

impl Runner {
    /// Removes the runs that nothing has happened to for `age`, each with its record, its
    /// transcript and its change set, applied or not. A run that is live, or whose changes are
    /// still in a sandbox, stays. A batch goes with the last of its runs.
    ///
    /// # Errors
    /// If a store cannot be read, or a file cannot be removed. Those before it are gone.
    pub async fn prune(&self, age: Duration) -> Result<Vec<Pruned>> {
        let records = self.records().clone();
        blocking(move || records.adopt_all()).await?;
        let (pruned, records) =
            (self.visit_old(age, Records::delete).await?, self.records().clone());
        blocking(move || records.remove_empty_folders()).await?;
        self.prune_batches(SystemTime::now().checked_sub(age)).await.map(|()| pruned)
    }

    /// What [`prune`](Self::prune) would remove.
    ///
    /// # Errors
    /// If a store cannot be read.
    pub async fn plan_prune(&self, age: Duration) -> Result<Vec<Pruned>> {
        self.visit_old(age, |_, _, _| Ok(())).await
    }

    async fn visit_old(
        &self,
        age: Duration,
        visit: fn(&Records, &str, &Path) -> Result<()>,
    ) -> Result<Vec<Pruned>> {
        let leases = self.leases().list(Query::All).await?;
        let inside: Vec<_> = leases.into_iter().filter_map(|it| it.unsaved_run).collect();
        let (records, before) = (self.records().clone(), SystemTime::now().checked_sub(age));
        blocking(move || -> Result<_> {
            let mut pruned = Vec::new();
            let paths = records.paths(None)?.into_iter();
            let runs = paths.filter_map(|it| Some((records.read(&it).ok()??, it)));
            let orphans = records.orphans()?.into_iter().flatten();
            for (run, path) in runs.chain(orphans.map(|run| (run, Default::default()))) {
                let last = Some(run.updated_at).max(records.changes.applied_at(&run.id));
                if last < before && run.status != RunStatus::Running && !inside.contains(&run.id) {
                    let has_work = !run.changes.is_empty()
                        || run.saved.is_some_and(|it| !it.commits.is_empty());
                    let unapplied = has_work && !run.applied && records.changes.contains(&run.id);
                    visit(&records, &run.id, &path)?;
                    pruned.push(Pruned { id: run.id, unapplied });
                }
            }
            Ok(pruned)
        })
        .await
    }
}

impl Records {
    /// Deletes a run's change set, and keeps its record.
    ///
    /// # Errors
    /// [`Conflict`](crate::ErrorKind::Conflict) while the run is live, and
    /// [`Storage`](crate::ErrorKind::Storage) if it cannot be removed.
    pub fn remove_changes(&self, id: &str) -> Result<()> {
        self.changes.check_unclaimed(id)?;
        if self.changes.applied_at(id).is_some() && !self.changes.is_partly_applied(id) {
            self.reopen(id).set("applied", true);
        }
        Ok(self.changes.remove(id)?)
    }

    /// Deletes a run's record, its transcript and its change set.
    ///
    /// # Errors
    /// As [`remove_changes`](Self::remove_changes).
    pub fn remove(&self, id: &str) -> Result<()> {
        self.changes.check_unclaimed(id)?;
        match self.link(id).canonicalize() {
            Ok(path) => self.delete(id, &path),
            Err(_) => Ok(self.changes.remove(id)?),
        }
    }

    fn delete(&self, id: &str, path: &Path) -> Result<()> {
        let (link, fields) = (self.link(id), layout::read(path).ok().flatten().unwrap_or_default());
        let mut files =
            Vec::from(["jsonl", "tar", "json"].map(|it| self.transcript_of(&fields, it)));
        // The id may name a later run by now, and the changes are then that one's.
        if link.canonicalize().ok() == path.canonicalize().ok() {
            self.changes.remove(id)?;
            files.push(Some(link));
        }
        let mut files = files.iter().flatten().map(AsRef::as_ref).chain([path]);
        files.try_for_each(|file| removed(file, fs::remove_file(file)))
    }

    /// But for the present hour's, which a starting run may have just made.
    fn remove_empty_folders(&self) -> Result<()> {
        let now = layout::timestamp(SystemTime::now());
        let past = self.hours(None)?.into_iter().filter(|it| !it.ends_with(layout::hour(&now)));
        for hour in past {
            let _ = fs::remove_dir(&hour).map(|()| hour.parent().map(fs::remove_dir));
        }
        Ok(())
    }

    /// Deletes the transcripts and conversations whose last day is past.
    pub(crate) fn expire_transcripts(&self) -> Result<()> {
        let folder = self.folder.join(TRANSCRIPTS);
        let today = folder.join(layout::day(SystemTime::now()));
        let mut past = children(&folder)?.into_iter().filter(|day| *day < today);
        past.try_for_each(|day| removed(&day, fs::remove_dir_all(&day)))
    }
}

fn removed(path: &Path, result: io::Result<()>) -> Result<()> {
    match result {
        Err(error) if !layout::is_missing(&error) => Err(cannot("remove", path)(error)),
        _ => Ok(()),
    }
}
