//! What the store keeps of a batch. A run is put here before it starts, and its verdict after its
//! record has it, so a kill at any point leaves a state to go on from.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use sandlease_sandbox_core::{Documents, LeaseStore, RunId, StoreLock, Table, random_id, rfc3339};
use serde::{Deserialize, Serialize};

use super::{Batch, Listed};
use crate::guards::forget_run;
use crate::{Error, ErrorKind, Result, Runner};

pub(super) const VERSION: u32 = 1;
const BATCHES: Table<BatchState> = Table::new("batch");
const TASKS: Table<TaskState> = Table::new("batch task");

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct BatchState {
    pub(super) version: u32,
    pub(super) name: String,
    pub(super) workspace: Option<String>,
    /// The commit that was asked for, unless its tasks start from the working files.
    pub(super) from: Option<String>,
    #[serde(with = "rfc3339")]
    pub(super) created_at: SystemTime,
    #[serde(with = "rfc3339")]
    pub(super) opened_at: SystemTime,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct TaskState {
    pub(super) task: Listed,
    pub(super) position: usize,
    /// The id that it has while it is queued, and that its first run then takes.
    pub(super) queued_id: RunId,
    pub(super) attempts: Vec<AttemptState>,
    pub(super) winner: Option<RunId>,
    /// The first run that passed with no change. It wins if no other does.
    pub(super) idle: Option<RunId>,
    pub(super) delivery: Option<Delivery>,
    /// Whether the command that follows it has passed.
    pub(super) is_announced: bool,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct AttemptState {
    /// Each goes on from the one before.
    pub(super) runs: Vec<RunId>,
    /// How many of them came before its last retry, and so do not count against its cap.
    pub(super) retried: usize,
    pub(super) stage: Stage,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Stage {
    /// It is to start, or to be resumed.
    #[default]
    Due,
    /// Its last run's record says how far it got.
    Started,
    /// It has failed, or its task is won.
    Ended,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Delivery {
    Unchanged,
    Branch { name: String, checked: Option<bool> },
    Refused { kind: String, message: String },
}

impl TaskState {
    pub(super) fn attempt(&mut self, index: usize) -> &mut AttemptState {
        if self.attempts.len() <= index {
            self.attempts.resize_with(index + 1, Default::default);
        }
        &mut self.attempts[index]
    }

    pub(super) fn runs(&self) -> impl DoubleEndedIterator<Item = &RunId> {
        self.attempts.iter().flat_map(|attempt| &attempt.runs)
    }

    pub(super) fn is_open(&self, index: usize) -> bool {
        self.winner.is_none() && self.attempts.get(index).is_none_or(|it| it.stage != Stage::Ended)
    }

    pub(super) fn is_finished(&self, attempts: usize) -> bool {
        !(0..attempts).any(|index| self.is_open(index))
    }

    pub(super) fn let_idle_win(&mut self, attempts: usize) {
        if self.winner.is_none() && self.is_finished(attempts) {
            self.winner.clone_from(&self.idle);
        }
    }

    pub(super) fn retry(&mut self) {
        self.is_announced = false;
        for attempt in &mut self.attempts {
            (attempt.stage, attempt.retried) = (Stage::Due, attempt.runs.len());
        }
    }
}

#[derive(Clone)]
pub(super) struct Ledger {
    store: Arc<dyn LeaseStore>,
    pub(super) name: String,
}

impl Ledger {
    pub(super) fn new(runner: &Runner, name: &str) -> Self {
        Self { store: runner.leases().store().clone(), name: name.to_owned() }
    }

    fn key(&self, task: &str) -> String {
        format!("{}/{}", self.name, task.to_lowercase())
    }

    /// The batch if there is one, and its tasks in their order.
    pub(super) async fn load(&self) -> Result<(Option<BatchState>, Vec<TaskState>)> {
        let (name, prefix) = (self.name.clone(), self.key(""));
        let read =
            move |it: &dyn Documents| Ok((BATCHES.get(it, &name)?, TASKS.scan(it, &prefix)?));
        let (batch, mut tasks) = self.store.read(read).await?;
        if let Some(batch) = batch.as_ref().filter(|it| it.version != VERSION) {
            let message =
                format!("batch {} has format {}; upgrade sandlease", batch.name, batch.version);
            return Err(Error::new(ErrorKind::Storage, message));
        }
        tasks.sort_by_key(|task| task.position);
        Ok((batch, tasks))
    }

    /// Stores the batch, and joins its list to the `known` tasks that it has already.
    pub(super) async fn queue(&self, state: BatchState, batch: Batch, known: usize) -> Result<()> {
        let (own, mut position) = (self.clone(), known);
        let write = move |documents: &mut dyn Documents| {
            for listed in &batch.list.tasks {
                let key = own.key(&listed.id);
                let before = TASKS.get(documents, &key)?;
                position += usize::from(before.is_none());
                let new =
                    TaskState { position, queued_id: random_id()?.into(), ..Default::default() };
                let after = batch.joined(before.clone().unwrap_or(new), listed.clone())?;
                if before.as_ref() != Some(&after) {
                    TASKS.put(documents, &key, &after)?;
                }
            }
            BATCHES.put(documents, &own.name, &state)
        };
        Ok(self.store.write(write).await?)
    }

    pub(super) async fn get(&self, task: &str) -> Result<TaskState> {
        let key = self.key(task);
        self.store.read(move |it| TASKS.get(it, &key)).await?.ok_or_else(|| self.gone())
    }

    pub(super) async fn update(
        &self,
        task: &str,
        change: impl FnOnce(&mut TaskState) + Send + 'static,
    ) -> Result<TaskState> {
        let key = self.key(task);
        let write = move |documents: &mut dyn Documents| {
            let Some(mut task) = TASKS.get(documents, &key)? else { return Ok(None) };
            change(&mut task);
            TASKS.put(documents, &key, &task).map(|()| Some(task))
        };
        self.store.write(write).await?.ok_or_else(|| self.gone())
    }

    /// The lock of a task, or with an empty id that of the batch's start.
    pub(super) async fn lock(&self, task: &str, wait: Duration) -> Result<Option<StoreLock>> {
        Ok(self.store.lock_within(&format!("batch\0{}", self.key(task)), wait).await?)
    }

    pub(super) fn gone(&self) -> Error {
        let message = format!("no batch {:?} is on record; check its name", self.name);
        Error::new(ErrorKind::NotFound, message)
    }
}

impl Runner {
    /// Forgets each batch that was last run before `before`, once none of its runs is on record.
    pub(crate) async fn prune_batches(&self, before: Option<SystemTime>) -> Result<()> {
        let store = self.leases().store();
        let batches = store.read(|it| BATCHES.scan(it, "")).await?;
        for batch in batches.into_iter().filter(|it| Some(it.opened_at) < before) {
            let ledger = Ledger::new(self, &batch.name);
            let tasks = ledger.load().await?.1;
            if tasks.iter().flat_map(TaskState::runs).any(|run| self.records().get(run).is_ok()) {
                continue;
            }
            self.change_store().unpin(&batch.name)?;
            let remove = move |documents: &mut dyn Documents| {
                tasks
                    .iter()
                    .flat_map(TaskState::runs)
                    .try_for_each(|run| forget_run(documents, run))?;
                tasks
                    .iter()
                    .try_for_each(|it| TASKS.remove(documents, &ledger.key(&it.task.id)))?;
                BATCHES.remove(documents, &batch.name)
            };
            store.write(remove).await?;
        }
        Ok(())
    }
}
