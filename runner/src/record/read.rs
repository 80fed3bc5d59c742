//! Lists records, and finds one.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use sandlease_sandbox_core::RunId;
use sandlease_stream_json::Outcome;
use serde_json::{Value, json};

use super::layout::{self, Fields, IDS, STARTED, TRANSCRIPT_KEY, children};
use super::{Reviewed, RunRecord, RunStatus, Secrets};
use crate::ChangeStore;
use crate::error::{Error, ErrorKind, Result};

/// Its presence says that each change set from before there were records has been given one.
const ADOPTED: &str = "adopted";
const CANDIDATES_IN_MESSAGE: usize = 5;

/// The records of the runs whose changes go to one [`ChangeStore`]. They lie in its folder, so
/// reading them needs no provider. Every call blocks.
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
}

impl Records {
    /// The records beside these change sets.
    pub fn new(changes: ChangeStore) -> Self {
        Self { folder: changes.folder().join("records"), changes, secrets: Arc::default() }
    }

    /// The runs that started at `since` or later, or all. Older ones cost no time.
    ///
    /// # Errors
    ///
    /// [`Storage`](ErrorKind::Storage) if a folder cannot be listed.
    pub fn list(&self, since: Option<SystemTime>) -> Result<RunList> {
        let mut list = RunList::default();
        if since.is_none() || !self.folder.join(ADOPTED).exists() {
            list.damaged = self.adopt_all()?;
        }
        for hour in self.hours(since)? {
            for path in children(&hour)? {
                match self.read(&path) {
                    Ok(run) => list.runs.extend(run.filter(|it| Some(it.started_at) >= since)),
                    Err(error) => list.damaged.push(error),
                }
            }
        }
        list.runs.sort_by_key(|run| std::cmp::Reverse(run.started_at));
        Ok(list)
    }

    /// The record of the run with this id.
    ///
    /// # Errors
    ///
    /// [`NotFound`](ErrorKind::NotFound) if there is none, and [`Storage`](ErrorKind::Storage) if
    /// it is damaged.
    pub fn get(&self, id: &str) -> Result<RunRecord> {
        if self.changes.contains(id) && !self.link(id).exists() {
            self.adopt_all()?;
        }
        self.read(&self.link(id))?.ok_or_else(|| {
            let place = self.changes.folder().display();
            let message = format!("no run {id:?} is on record in {place}; check the id");
            Error::new(ErrorKind::NotFound, message)
        })
    }

    /// The id that `name` stands for: a whole id, the start of one, or `last` for the latest run
    /// that is no reviewer's. A name that fits no run is given back as it is.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](ErrorKind::InvalidInput) if it is the start of several ids.
    pub fn resolve(&self, name: &str) -> Result<RunId> {
        if name.is_empty() || self.link(name).exists() || self.changes.contains(name) {
            return Ok(name.into());
        }
        if !self.folder.join(ADOPTED).exists() {
            self.adopt_all()?;
        }
        if name == "last" {
            return Ok(self.last()?.unwrap_or_else(|| name.into()));
        }
        let (start, links) = (layout::readable(name), children(&self.folder.join(IDS))?);
        let fits = |link: &&PathBuf| {
            link.file_name().is_some_and(|it| it.as_encoded_bytes().starts_with(start.as_bytes()))
        };
        let id = |link: &PathBuf| Some(layout::read(link).ok()??.get("id")?.as_str()?.to_owned());
        let ids = links.iter().filter(fits).filter_map(id).filter(|id| id.starts_with(name));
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

    fn last(&self) -> Result<Option<RunId>> {
        for hour in self.hours(None)?.iter().rev() {
            // Passing over a damaged one could give another run than the user means.
            let runs = children(hour)?.into_iter().filter_map(|it| self.read(&it).transpose());
            let runs = runs.collect::<Result<Vec<_>>>()?.into_iter();
            if let Some(run) = runs.filter(|it| it.reviews.is_none()).max_by_key(|it| it.started_at)
            {
                return Ok(Some(run.id));
            }
        }
        Ok(None)
    }

    pub(super) fn link(&self, id: &str) -> PathBuf {
        self.folder.join(IDS).join(layout::name(id))
    }

    /// The folders that may hold runs from `since` on, oldest first.
    pub(super) fn hours(&self, since: Option<SystemTime>) -> Result<Vec<PathBuf>> {
        let started = self.folder.join(STARTED);
        let first = started.join(layout::hour(since.unwrap_or(SystemTime::UNIX_EPOCH)));
        let mut hours = Vec::new();
        for month in children(&started)?.iter().filter(|it| Some(it.as_path()) >= first.parent()) {
            hours.extend(children(month)?.into_iter().filter(|hour| *hour >= first));
        }
        Ok(hours)
    }

    /// Gives a record to each change set that has none, and names those that cannot be read.
    pub(super) fn adopt_all(&self) -> Result<Vec<Error>> {
        let mut damaged = Vec::new();
        for saved in self.changes.runs()?.into_iter().filter(|it| !self.link(&it.run_id).exists()) {
            let adopted = self.changes.load(&saved.run_id).map_err(Error::from).and_then(|set| {
                let mut keys = json!(set);
                keys["workspace"] = json!(set.workspace().map(Path::to_string_lossy));
                (keys["base"], keys["status"]) = (json!(set.base()), json!(RunStatus::Unknown));
                keys["updated_at"] = json!(layout::timestamp(saved.saved_at));
                self.create(&saved.run_id, saved.saved_at, Default::default(), keys)
            });
            // Another process may have been quicker.
            damaged.extend(adopted.map(|record| record.withdraw()).err());
        }
        if damaged.is_empty() && self.folder.exists() {
            let _ = layout::create(&self.folder.join(ADOPTED));
        }
        Ok(damaged)
    }

    pub(super) fn read(&self, path: &Path) -> Result<Option<RunRecord>> {
        // Asked first, so that a run which ends meanwhile is not taken for dead.
        let was_live = layout::is_live(path);
        let Some(mut stored) = layout::read(path)? else { return Ok(None) };
        stored.remove(TRANSCRIPT_KEY);
        let mut fields = blank();
        fields.insert("run_id".into(), stored.get("id").cloned().unwrap_or_default());
        fields.extend(stored);
        let run = serde_json::from_value(fields.into());
        let mut run: RunRecord = run.map_err(|error| layout::damaged(path, error))?;
        run.applied |= self.changes.applied_at(&run.id).is_some();
        if run.status != RunStatus::Unknown {
            run.judge(was_live || layout::is_live(path));
        }
        Ok(Some(run))
    }
}

/// A report's keys, for a run of which nothing is known yet.
fn blank() -> Fields {
    let mut fields = json!(Outcome::empty()).as_object().cloned().unwrap_or_default();
    fields.values_mut().for_each(|value| *value = Value::Null);
    fields.insert("status".into(), json!(RunStatus::Running));
    fields
}

impl RunRecord {
    fn judge(&mut self, is_live: bool) {
        if is_live && self.review.as_ref().is_some_and(|review| !review.state.is_final()) {
            self.ended_at = None;
        }
        let refusal = self.review.as_ref().and_then(Reviewed::refusal);
        let failure = match self.ended_at {
            None if is_live => None,
            None => Some(("died", "its process ended before the run did".to_owned())),
            Some(_) => refusal.filter(|_| self.error_kind.is_none()),
        };
        if let Some((kind, message)) = failure {
            (self.error_kind, self.error_message) = (Some(kind.into()), Some(message));
        }
        self.status = match (self.ended_at, &self.error_kind) {
            (None, _) if is_live => RunStatus::Running,
            (None, _) => RunStatus::Died,
            (Some(_), Some(_)) => RunStatus::Error,
            (Some(_), None) => RunStatus::Success,
        };
    }
}
