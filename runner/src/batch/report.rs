//! Where a batch and its tasks stand.

use std::collections::HashMap;

use sandlease_sandbox_core::RunId;
use serde::Serialize;

use super::{Delivery, Ledger, Schedule, TaskState};
use crate::error::{Result, blocking};
use crate::{RunList, RunRecord, RunStatus, Runner};

/// How far a batch got.
#[derive(Clone, Debug, Serialize)]
#[must_use = "tasks may have failed"]
#[non_exhaustive]
pub struct BatchReport {
    /// Its name.
    pub name: String,
    /// The list's tasks, in order.
    pub tasks: Vec<TaskReport>,
    /// What they have cost, as far as that is known.
    pub cost_usd: f64,
    /// Why it stopped with tasks left, if it did.
    pub stopped: Option<String>,
}

/// How far one task got. Its texts are the agent's too: escape them for a terminal.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct TaskReport {
    /// Its id.
    pub id: String,
    /// `Success` once an attempt has won and has any branch that was asked for, `Error` once it
    /// cannot, and `Queued` while the batch has more to do for it.
    pub status: RunStatus,
    /// What went wrong with its last run, or with its branch.
    pub error_kind: Option<String>,
    /// The same in words.
    pub error_message: Option<String>,
    /// How many attempts have started.
    pub attempts: usize,
    /// What all its runs and their reviews have cost. Only a [`BatchReport`] has it.
    pub cost_usd: Option<f64>,
    /// The run that won, or else its last.
    pub run_id: Option<RunId>,
    /// How many files that run changed.
    pub files_changed: Option<usize>,
    /// Its branch. A success that changed nothing has none.
    pub branch: Option<String>,
    /// Whether its check passed on the very tree of that branch.
    pub checked: Option<bool>,
    /// How the command that follows it failed. That runs again when the batch does.
    pub on_finish_error: Option<String>,
}

impl BatchReport {
    /// Whether every task succeeded, and so did the command that follows each.
    pub fn is_success(&self) -> bool {
        self.tasks.iter().all(|it| it.status == RunStatus::Success && it.on_finish_error.is_none())
    }
}

impl Schedule<'_> {
    /// With the record of the run that it names.
    pub(super) async fn task_report(
        &self,
        state: &TaskState,
    ) -> Result<(TaskReport, Option<RunRecord>)> {
        let run_id = state.winner.as_ref().or(state.runs().next_back()).cloned();
        let record = self.record(run_id.as_ref()).await?;
        let failed = record.as_ref().filter(|_| state.winner.is_none());
        let mut report = TaskReport {
            id: state.task.id.clone(),
            status: match state.winner {
                Some(_) if self.batch.branches.is_some() && state.delivery.is_none() => {
                    RunStatus::Queued
                }
                Some(_) => RunStatus::Success,
                None if state.is_finished(self.batch.attempts_of(&state.task)) => RunStatus::Error,
                None => RunStatus::Queued,
            },
            error_kind: failed.and_then(|it| it.error_kind.clone()),
            error_message: failed.and_then(|it| Some(it.cause()?.to_owned())),
            attempts: state.attempts.iter().filter(|it| !it.runs.is_empty()).count(),
            cost_usd: None,
            run_id,
            files_changed: record.as_ref().and_then(RunRecord::files_changed),
            branch: None,
            checked: None,
            on_finish_error: None,
        };
        match state.delivery.clone() {
            Some(Delivery::Branch { name, checked }) => {
                (report.branch, report.checked) = (Some(name), checked)
            }
            Some(Delivery::Refused { kind, message }) => {
                report.status = RunStatus::Error;
                (report.error_kind, report.error_message) = (Some(kind), Some(message));
            }
            Some(Delivery::Unchanged) | None => {}
        }
        Ok((report, record))
    }

    pub(super) async fn report(self) -> Result<BatchReport> {
        let (batch, states) = self.ledger.load().await?;
        let since = batch.ok_or_else(|| self.ledger.gone())?.created_at;
        let (records, name) = (self.runner.records().clone(), Some(self.ledger.name.clone()));
        let runs = blocking(move || -> Result<Vec<_>> {
            let runs = records.each(Some(since))?.flatten().filter(|run| run.batch == name);
            Ok(runs.map(|run| (run.id, run.task, run.cost_usd, run.ended_at, run.status)).collect())
        });
        let mut costs = HashMap::<_, f64>::new();
        for (id, task, mut cost_usd, ended_at, status) in runs.await? {
            let has_died = ended_at.is_none() && status != RunStatus::Running;
            // The budget also has the call that was under way, and is written first.
            if let Some(budget) = self.template.settings.budget.as_ref().filter(|_| has_died)
                && let Some(booked) = self.runner.budgets().spent_by(budget, &id).await?
                && cost_usd.replace(booked) != Some(booked)
            {
                self.runner.records().reopen(&id).set("cost_usd", booked);
            }
            *costs.entry(task.unwrap_or_default().to_lowercase()).or_default() +=
                cost_usd.unwrap_or(0.0);
        }
        let mut states: HashMap<_, _> =
            states.into_iter().map(|it| (it.task.id.clone(), it)).collect();
        let (mut errors, mut tasks) = (self.hook_errors.lock().await, Vec::new());
        for state in self.batch.list.ids().filter_map(|id| states.remove(id)) {
            let report = self.task_report(&state).await?.0;
            let cost_usd = Some(costs.remove(&report.id.to_lowercase()).unwrap_or(0.0));
            tasks.push(TaskReport {
                cost_usd,
                on_finish_error: errors.remove(&report.id),
                ..report
            });
        }
        let is_left = tasks.iter().any(|task| task.status == RunStatus::Queued);
        let why = self.stopped.get().map_or("it was interrupted", String::as_str);
        Ok(BatchReport {
            name: self.ledger.name.clone(),
            cost_usd: tasks.iter().filter_map(|task| task.cost_usd).fold(0.0, |sum, usd| sum + usd),
            stopped: is_left.then(|| why.to_owned()),
            tasks,
        })
    }
}

impl Runner {
    /// A batch's runs and their reviews, newest first, and then a record of each task that has not
    /// started. Its [failures](RunList::keep_failed) are one run for each task that needs a person.
    ///
    /// # Errors
    /// [`NotFound`](crate::ErrorKind::NotFound) if there is no such batch, and as
    /// [`Records::list`](crate::Records::list).
    pub async fn batch_runs(&self, name: &str) -> Result<RunList> {
        let (ledger, records) = (Ledger::new(self, name), self.records().clone());
        let (batch, states) = ledger.load().await?;
        let batch = batch.ok_or_else(|| ledger.gone())?;
        let mut list = blocking(move || records.list(Some(batch.created_at))).await?;
        list.runs.retain(|run| run.batch.as_deref() == Some(name));
        let unsettled = |state: &TaskState| match (&state.winner, &state.delivery) {
            (None, _) => state.runs().next_back().cloned().filter(|_| state.idle.is_none()),
            (winner, Some(Delivery::Refused { .. })) => winner.clone(),
            _ => None,
        };
        list.unsettled = Some(states.iter().filter_map(unsettled).collect());
        let waiting = states.into_iter().filter(|state| state.runs().next().is_none());
        list.runs.extend(waiting.map(|TaskState { task, queued_id, .. }| RunRecord {
            run_id: Some(queued_id.clone()),
            id: queued_id,
            status: RunStatus::Queued,
            prompt: Some(task.prompt),
            workspace: batch.workspace.as_ref().map(Into::into),
            started_at: batch.created_at,
            updated_at: batch.opened_at,
            cost_usd: Some(0.0),
            batch: Some(batch.name.clone()),
            task: Some(task.id),
            ..RunRecord::default()
        }));
        Ok(list)
    }
}
