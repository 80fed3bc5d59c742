//! What follows a task's verdict: its branch, and the user's command. Each may be done again.

use std::io::{Seek, Write};
use std::process::Stdio;
use std::time::Duration;

use sandlease_sandbox_core::RunId;

use super::{Batch, BatchEvent, Delivery, Schedule, Stage, TaskState};
use crate::RunRecord;
use crate::error::{Result, blocking};

const HOOK_TIMEOUT: Duration = Duration::from_secs(600);

impl Batch {
    fn lacks_branch(&self, state: &TaskState) -> bool {
        let is_delivered = match &state.delivery {
            Some(Delivery::Branch { name, .. }) => {
                self.branch_of(&state.task.id).as_ref() == Some(name)
            }
            other => *other == Some(Delivery::Unchanged),
        };
        self.branches.is_some() && state.winner.is_some() && !is_delivered
    }

    pub(super) fn is_done(&self, state: &TaskState) -> bool {
        state.is_finished(self.attempts_of(&state.task))
            && state.attempts.iter().all(|it| it.stage == Stage::Ended)
            && !self.lacks_branch(state)
            && (state.is_announced || self.on_finish.is_none())
    }
}

impl Schedule<'_> {
    pub(super) async fn finish(&self, mut state: TaskState) -> Result<()> {
        let id = state.task.id.clone();
        if let Some(winner) = state.winner.clone() {
            let rivals = state.attempts.iter().filter(|it| it.stage != Stage::Ended);
            let rivals = rivals.filter_map(|it| it.runs.last()).chain(&state.idle);
            for rival in rivals.filter(|it| **it != winner) {
                // That frees the sandbox of one that died.
                let _ = self.runner.changes(rival).await;
                self.runner.records().reopen(rival).set("superseded", true);
            }
            let mut delivery = None;
            if let Some(branch) =
                self.batch.branch_of(&id).filter(|_| self.batch.lacks_branch(&state))
            {
                delivery = Some(self.deliver(winner, branch).await.unwrap_or_else(|error| {
                    Delivery::Refused { kind: error.code().to_owned(), message: error.to_string() }
                }));
            }
            let end = move |state: &mut TaskState| {
                // A task that gets its branch later is announced again.
                state.is_announced &= !matches!(delivery, Some(Delivery::Branch { .. }));
                state.delivery = delivery.or(state.delivery.take());
                state.attempts.iter_mut().for_each(|it| it.stage = Stage::Ended);
            };
            state = self.ledger.update(&id, end).await?;
        }
        let (report, record) = self.task_report(&state).await?;
        (self.on_event)(BatchEvent::Finished(&report));
        let command = self.batch.on_finish.as_ref().filter(|_| !state.is_announced);
        let Some((command, record)) = command.zip(record) else { return Ok(()) };
        let mut errors = self.hook_errors.lock().await;
        match self.run_hook(command, &record).await {
            Ok(()) => drop(self.ledger.update(&id, |state| state.is_announced = true).await?),
            Err(error) => drop(errors.insert(id, error.to_string())),
        }
        Ok(())
    }

    async fn deliver(&self, winner: RunId, name: String) -> Result<Delivery> {
        let set = self.runner.changes(&winner).await?;
        if set.is_empty() {
            return Ok(Delivery::Unchanged);
        }
        let (records, options) =
            (self.runner.records().clone(), self.template.apply_options().with_branch(&name));
        let applied = blocking(move || records.apply(&set, options)).await?;
        Ok(Delivery::Branch { name, checked: applied.checked })
    }

    /// Files carry its input and output, so that it may read none, and leave children behind.
    async fn run_hook(&self, command: &str, record: &RunRecord) -> std::io::Result<()> {
        if self.is_interrupted() {
            return Err(std::io::Error::other("the batch was interrupted first"));
        }
        let (mut input, mut output) = (tempfile::tempfile()?, tempfile::tempfile()?);
        input.write_all(format!("{}\n", serde_json::to_string(record)?).as_bytes())?;
        input.rewind()?;
        let mut shell = tokio::process::Command::new("sh");
        shell.args(["-c", command]).stdin(Stdio::from(input)).kill_on_drop(true);
        let ended = shell.stdout(output.try_clone()?).stderr(output.try_clone()?).status();
        let ended = tokio::time::timeout(HOOK_TIMEOUT, ended).await;
        output.rewind()?;
        let mut printed = Vec::new();
        std::io::copy(&mut std::io::Read::take(output, 1 << 20), &mut printed)?;
        if !printed.is_empty() {
            (self.on_event)(BatchEvent::Printed(&String::from_utf8_lossy(&printed)));
        }
        match ended.map_err(|_| std::io::Error::other("it took over ten minutes"))?? {
            status if status.success() => Ok(()),
            status => Err(std::io::Error::other(status.to_string())),
        }
    }
}
