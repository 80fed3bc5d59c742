//! Lists records, and finds one.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use parking_lot::Mutex;
use sandlease_sandbox_core::RunId;
use serde_json::json;

use super::layout::{self, ADOPTED, Fields, IDS, STARTED, children};
use super::{Reviewed, RunRecord, RunStatus, Secrets, is_like_generated};
use crate::{ChangeStore, Error, ErrorKind, Result, SavedRun, Workspace};

const CANDIDATES_IN_MESSAGE: usize = 5;
/// A shorter start, or a number, is more likely a whole id of the user's own.
const MIN_PREFIX: usize = 4;
const MIN_DIGITS: usize = 8;

/// The records of the runs whose changes go to one [`ChangeStore`]. They lie in its folder, so
/// reading them needs no provider. Every call blocks, and reading writes nothing.
///
/// ```
/// use std::time::{Duration, SystemTime};
///
/// # let folder = tempfile::tempdir()?;
/// # let records = sandlease_runner::Records::new(sandlease_runner::ChangeStore::new(folder.path()));
/// let night = records.list(Some(SystemTime::now() - Duration::from_secs(12 * 3600)))?;
/// for run in night.runs.iter().filter(|run| run.has_failed()) {
///     println!("{}: {:?}", run.id, run.error_message);
/// }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct Records {
    pub(crate) changes: ChangeStore,
    pub(super) folder: PathBuf,
    pub(super) secrets: Arc<Mutex<Secrets>>,
}

/// What [`Records::list`] found.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct RunList {
    /// Newest first.
    pub runs: Vec<RunRecord>,
    /// An error that names each record that could not be read.
    pub damaged: Vec<Error>,
    pub(crate) unsettled: Option<HashSet<RunId>>,
}

impl RunList {
    /// Keeps the runs that failed or died, but for those that a later resume put right.
    pub fn keep_failed(&mut self) {
        if let Some(ids) = &self.unsettled {
            return self.runs.retain(|it| ids.contains(&it.id) && it.status != RunStatus::Running);
        }
        self.runs.retain(Self::failed());
    }

    /// The filter of [`keep_failed`](Self::keep_failed), for runs that come newest first.
    pub fn failed() -> impl FnMut(&RunRecord) -> bool {
        let mut put_right = HashSet::new();
        move |run| {
            let is_good = run.status == RunStatus::Success || run.status == RunStatus::Superseded;
            let is_fixed = run.prompt.is_some() && is_good || put_right.contains(&run.id);
            put_right.extend(run.resumes.clone().filter(|_| is_fixed));
            run.has_failed() && !is_fixed
        }
    }
}

impl Records {
    /// The records beside these change sets.
    pub fn new(changes: ChangeStore) -> Self {
        Self { folder: changes.folder().join("records"), changes, secrets: Arc::default() }
    }

    /// The runs that started at `since` or later, or all. Older ones cost no time.
    ///
    /// # Errors
    /// [`Storage`](ErrorKind::Storage) if a folder cannot be listed.
    pub fn list(&self, since: Option<SystemTime>) -> Result<RunList> {
        let mut list = RunList::default();
        self.each(since)?.for_each(|run| match run {
            Ok(run) => list.runs.push(run),
            Err(error) => list.damaged.push(error),
        });
        Ok(list)
    }

    /// As [`list`](Self::list), with one record in memory at a time.
    ///
    /// # Errors
    /// As `list`. An item is an error if its record cannot be read.
    pub fn each(
        &self,
        since: Option<SystemTime>,
    ) -> Result<impl Iterator<Item = Result<RunRecord>>> {
        let has_orphans = since.is_none() || !self.folder.join(ADOPTED).exists();
        let orphans = if has_orphans { self.unrecorded()? } else { Vec::new() };
        let orphans = orphans.into_iter().map(|it| (Some(it.saved_at), Err(it)));
        let recorded = self.paths(since)?.into_iter().map(|it| (layout::started_at(&it), Ok(it)));
        let mut all = Vec::from_iter(orphans.chain(recorded));
        all.retain(|(at, _)| at.is_none() || *at >= since);
        all.sort_by_key(|(at, _)| std::cmp::Reverse(*at));
        Ok(all.into_iter().filter_map(|(_, source)| match source {
            Ok(path) => self.read(&path).transpose(),
            Err(saved) => Some(self.orphan(&saved).and_then(|it| self.typed(it, false))),
        }))
    }

    /// The record of the run with this id.
    ///
    /// # Errors
    /// [`NotFound`](ErrorKind::NotFound) if there is none, and [`Storage`](ErrorKind::Storage) if
    /// it is damaged.
    pub fn get(&self, id: &str) -> Result<RunRecord> {
        let is_orphan = self.changes.contains(id) && !self.link(id).exists();
        if is_orphan && let Some(saved) = self.changes.runs()?.iter().find(|it| it.run_id == id) {
            return self.typed(self.orphan(saved)?, false);
        }
        self.read(&self.link(id))?.ok_or_else(|| {
            let place = self.changes.folder().display();
            let message = format!("no run {id:?} is on record in {place}; check the id");
            Error::new(ErrorKind::NotFound, message)
        })
    }

    /// The id that `name` stands for: a whole id, the start of a generated one, or `last` for the
    /// latest run that is no reviewer's. A name that fits no run is given back as it is.
    ///
    /// # Errors
    /// [`InvalidInput`](ErrorKind::InvalidInput) if it is the start of several ids.
    pub fn resolve(&self, name: &str) -> Result<RunId> {
        self.resolve_in(&Workspace::empty(), name)
    }

    /// As [`resolve`](Self::resolve), where `last` is the latest run in this repository or below
    /// it, unless the workspace is empty.
    ///
    /// # Errors
    /// Also [`NotFound`](ErrorKind::NotFound) if there is no such last run.
    pub fn resolve_in(&self, repository: &Workspace, name: &str) -> Result<RunId> {
        if name.is_empty() || self.link(name).exists() || self.changes.contains(name) {
            return Ok(name.into());
        }
        let orphans = if self.folder.join(ADOPTED).exists() { Vec::new() } else { self.orphans()? };
        let unadopted: Vec<_> = orphans.into_iter().flatten().collect();
        if name.eq_ignore_ascii_case("last") {
            return self.last(repository.root(), unadopted);
        }
        let least =
            if name.bytes().all(|it| it.is_ascii_digit()) { MIN_DIGITS } else { MIN_PREFIX };
        if name.len() < least || !is_like_generated(name) {
            return Ok(name.into());
        }
        let links = children(&self.folder.join(IDS))?;
        let fits = |link: &&PathBuf| {
            link.file_name().is_some_and(|it| it.as_encoded_bytes().starts_with(name.as_bytes()))
        };
        let runs =
            links.iter().filter(fits).filter_map(|link| self.read(link).ok()?).chain(unadopted);
        let ids =
            runs.filter(|it| it.has_generated_id() && it.id.starts_with(name)).map(|it| it.id);
        match &ids.take(CANDIDATES_IN_MESSAGE).collect::<Vec<_>>()[..] {
            [] => Ok(name.into()),
            [id] => Ok(id.into()),
            ids => {
                let message =
                    format!("several runs start with {name:?}, such as {ids:?}; give more");
                Err(Error::new(ErrorKind::InvalidInput, message))
            }
        }
    }

    fn last(&self, repository: Option<&Path>, mut runs: Vec<RunRecord>) -> Result<RunId> {
        let is_here = |run: &RunRecord| {
            let Some(top) = repository else { return true };
            let top_as_stored = &*top.to_string_lossy();
            let below = run.workspace.as_ref().and_then(|it| it.strip_prefix(top_as_stored).ok());
            let folders = below.map(|it| it.ancestors().filter(|it| !it.as_os_str().is_empty()));
            folders.is_some_and(|mut all| !all.any(|nested| top.join(nested).join(".git").exists()))
        };
        runs.retain(is_here);
        for hour in self.hours(None)?.iter().rev() {
            // Passing over a damaged one could give another run than the user means.
            let all = children(hour)?.into_iter().filter_map(|it| self.read(&it).transpose());
            let mut all = all.collect::<Result<Vec<_>>>()?;
            all.retain(|run| run.reviews.is_none() && is_here(run));
            if !all.is_empty() {
                runs.append(&mut all);
                break;
            }
        }
        runs.into_iter().max_by_key(|run| run.started_at).map(|run| run.id).ok_or_else(|| {
            let place = repository.map(|it| format!(" of {}", it.display())).unwrap_or_default();
            let message = format!("no run{place} is on record; name one by its id");
            Error::new(ErrorKind::NotFound, message)
        })
    }

    pub(super) fn link(&self, id: &str) -> PathBuf {
        self.folder.join(IDS).join(layout::name(id))
    }

    /// The folders that may hold runs from `since` on, oldest first.
    pub(super) fn hours(&self, since: Option<SystemTime>) -> Result<Vec<PathBuf>> {
        let started = self.folder.join(STARTED);
        let first =
            started.join(layout::hour(&layout::timestamp(since.unwrap_or(SystemTime::UNIX_EPOCH))));
        let mut hours = Vec::new();
        for month in children(&started)?.iter().filter(|it| Some(it.as_path()) >= first.parent()) {
            hours.extend(children(month)?.into_iter().filter(|hour| *hour >= first));
        }
        Ok(hours)
    }

    /// The records in those folders.
    pub(super) fn paths(&self, since: Option<SystemTime>) -> Result<Vec<PathBuf>> {
        Ok(self.hours(since)?.iter().map(|it| children(it)).collect::<Result<Vec<_>>>()?.concat())
    }

    /// The change sets that have no record, newest first.
    pub(super) fn unrecorded(&self) -> Result<Vec<SavedRun>> {
        Ok(self.changes.runs()?.into_iter().filter(|it| !self.link(&it.run_id).exists()).collect())
    }

    /// The record that each of those would have.
    pub(super) fn orphans(&self) -> Result<Vec<Result<RunRecord>>> {
        Ok(self.unrecorded()?.iter().map(|saved| self.typed(self.orphan(saved)?, false)).collect())
    }

    pub(super) fn orphan(&self, saved: &SavedRun) -> Result<Fields> {
        let set = self.changes.load(&saved.run_id)?;
        let mut first = layout::first_line(&saved.run_id, saved.saved_at, &set);
        first.extend(layout::fields(json!({
            "status": RunStatus::Unknown,
            "workspace": set.workspace().map(|it| it.to_string_lossy()),
            "base": set.base(),
            "updated_at": layout::timestamp(saved.saved_at),
        })));
        Ok(first)
    }

    pub(super) fn read(&self, path: &Path) -> Result<Option<RunRecord>> {
        // Asked first, so that a run which ends meanwhile is not taken for dead.
        let was_live = layout::is_live(path);
        let typed = layout::read(path)?.map(|it| self.typed(it, was_live || layout::is_live(path)));
        typed.transpose().map_err(|error| layout::damaged(path, error))
    }

    fn typed(&self, fields: Fields, is_live: bool) -> Result<RunRecord> {
        let run = RunRecord::of(fields, is_live);
        let mut run = run.map_err(|error| Error::new(ErrorKind::Storage, error.to_string()))?;
        run.partly_applied = self.changes.is_partly_applied(&run.id);
        run.applied |= self.changes.applied_at(&run.id).is_some() && !run.partly_applied;
        run.branch = run.branch.filter(|_| run.applied);
        Ok(run)
    }
}

impl RunRecord {
    pub(super) fn of(fields: Fields, is_live: bool) -> serde_json::Result<Self> {
        let is_superseded = fields.contains_key("superseded");
        let mut run: Self = serde_json::from_value(fields.into())?;
        run.run_id = Some(run.id.clone());
        if is_superseded {
            (run.status, run.error_kind, run.error_message) = (RunStatus::Superseded, None, None);
        }
        if is_superseded || run.status == RunStatus::Unknown {
            return Ok(run);
        }
        run.ended_at = run.ended_at.filter(|_| !is_live);
        let refusal = run.review.as_ref().and_then(Reviewed::refusal);
        let (status, failure) = match (run.ended_at, refusal) {
            (None, _) if is_live => (RunStatus::Running, None),
            (None, _) => {
                (RunStatus::Died, Some(("died", "its process ended before the run did".into())))
            }
            _ if run.error_kind.is_some() => (RunStatus::Error, None),
            (_, Some((kind, message))) => (RunStatus::Error, Some((kind.code(), message))),
            _ => (RunStatus::Success, None),
        };
        if let Some((kind, message)) = failure {
            (run.error_kind, run.error_message) = (Some(kind.into()), Some(message));
        }
        Ok(Self { status, ..run })
    }
}
