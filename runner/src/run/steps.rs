//! A run's middle: a command, or the agent and the check in turns.

use sandlease_sandbox_core::{Command, Ending, Lease};
use sandlease_stream_json::FailureKind;

use super::converse::Turn;
use super::task::Attach;
use super::{
    CHECK_FAILED, COMMAND_FAILED, Pipeline, RunEvent, Stage, Step, Work, command_with_env,
    exit_code, was_terminated,
};
use crate::ModelApi;
use crate::agent::{self, Ended};
use crate::error::{Error, ErrorKind, Result, blocking};
use crate::guards::Deadline;

impl Pipeline {
    pub(super) async fn work(&mut self, lease: &Lease) -> Result<()> {
        if let Some(bridge) = &self.task.bridge {
            bridge.check(lease).await?;
        }
        match (self.task.api().cloned(), self.task.work.clone()) {
            (Some(api), _) => self.agent(lease, &api).await,
            (_, Work::Command(command, attach)) => self.command(lease, &command, &*attach).await,
            _ => Ok(()),
        }
    }

    /// What has ended by itself may have left processes that are meant to stay.
    fn let_processes_stay(&mut self) {
        if let Stage::Unsaved { may_stay } = &mut self.stage {
            *may_stay = true;
        }
    }

    async fn command(&mut self, lease: &Lease, command: &Command, attach: &Attach) -> Result<()> {
        if self.canceller.work.is_cancelled() {
            self.fail(FailureKind::Interrupted, agent::CANCELLED);
            return Ok(());
        }
        let whole = command_with_env(command.get_program(), self.task.variables());
        let whole = whole.args(command.get_args()).envs(command.get_env());
        // An empty workspace gives the command's own folder, which may be absolute.
        let whole = whole.cwd(self.task.cwd().join(command.get_cwd("")));
        self.events.send(RunEvent::Starting);
        let own = Some(command.get_timeout()).filter(|it| *it != Command::DEFAULT_TIMEOUT);
        let execution = lease.exec(whole.timeout(own.unwrap_or(self.task.step_timeout()))).await?;
        let (process, mut attached) = (execution.process.clone(), attach(execution));
        let ending = tokio::select! {
            ending = async { (&mut attached).await; process.wait().await } => ending,
            () = self.canceller.work.cancelled() => {
                process.kill();
                process.wait().await
            }
        };
        self.result.insert(Default::default()).exit_code = exit_code(ending);
        let is_over_limit = self.passed_a_limit(lease).await;
        if is_over_limit || matches!(ending, Ending::TimedOut | Ending::Signaled(_)) {
            // Children that left its process group must not live on in a parked sandbox.
            lease.restart().await?;
        }
        self.let_processes_stay();
        let message = format!("the command {ending}");
        match ending {
            _ if is_over_limit || ending.is_success() => {}
            Ending::Lost => return Err(Error::new(ErrorKind::Sandbox, message)),
            Ending::TimedOut => self.fail(FailureKind::Timeout, message),
            Ending::Exited(_) | Ending::Signaled(_) => self.fail(COMMAND_FAILED, message),
        }
        Ok(())
    }

    async fn agent(&mut self, lease: &Lease, api: &ModelApi) -> Result<()> {
        let mut turn = Turn {
            prompt: self.task.prompt.clone() + &self.news,
            max_turns: self.task.settings.max_turns,
            max_budget_usd: self.billing.cap,
            earlier_prompts: self.task.earlier_prompts.clone(),
        };
        for retries_left in (0..=self.task.settings.check_retries).rev() {
            self.billing.start().await?;
            let Ended { outcome: mut result, was_forced, turns, .. } =
                self.converse(lease, api, &mut turn).await?;
            let (is_success, cost) = (result.is_success(), result.cost_usd);
            self.result.take().into_iter().for_each(|earlier| result.add_earlier(earlier));
            self.result = Some(result);
            if self.passed_a_limit(lease).await {
                return Ok(());
            }
            let Some(check) = self.task.check().filter(|_| is_success) else {
                if !was_forced {
                    self.let_processes_stay();
                }
                return Ok(());
            };
            // What the agent left running must not write on, but the check may need a service that
            // the set-up started.
            if self.task.setup().is_none() || was_forced {
                lease.restart().await?;
            } else {
                lease.output(agent::end_leftovers(lease.id())).await?;
            }
            self.events.send(RunEvent::Saving);
            let changes = self.runner.save(lease, &self.id, &self.recorder).await?;
            let has_markers = self.left_markers(&changes);
            self.stage = Stage::Saved(changes.into());
            if has_markers {
                return Ok(());
            }
            let may_be_fixed = self.check(lease, &check, retries_left > 0).await?;
            turn.max_turns = turn.max_turns.map(|most| most.saturating_sub(turns));
            turn.max_budget_usd = self.billing.left(turn.max_budget_usd, cost);
            if !(may_be_fixed && retries_left > 0 && self.may_retry(&mut turn, &check)) {
                return Ok(());
            }
            // If the save stood, it would hide later work after a kill.
            lease.mark_unsaved(&self.id).await?;
            self.stage = Stage::Unsaved { may_stay: false };
            let (store, id) = (self.runner.changes.clone(), self.id.clone());
            blocking(move || store.remove(&id)).await?;
        }
        Ok(())
    }

    /// Runs the check, and says whether it failed in a way that the agent might fix.
    async fn check(&mut self, lease: &Lease, check: &Step, may_retry: bool) -> Result<bool> {
        // Its files matter only where an agent works again, or changes are fetched again.
        let (record, store) = (lease.record(), self.runner.changes.clone());
        let is_used_again = may_retry || record.key.is_some() || record.unsaved_run.is_some();
        let checkpoint =
            if is_used_again { Some(store.checkpoint_to_rewind(lease).await?) } else { None };
        self.events.send(RunEvent::Checking);
        let show = |lines| self.events.send(RunEvent::Output(lines));
        let checked = check.run(lease, &self.task, &self.canceller.check, show).await;
        self.recorder.set("check", &checked);
        self.events.send(RunEvent::Checked(checked.clone()));
        let is_over_limit = self.passed_a_limit(lease).await;
        let is_cancelled = self.canceller.check.is_cancelled() || was_terminated(checked.ending());
        if !is_over_limit && !checked.is_success() {
            match is_cancelled {
                true => self.fail(FailureKind::Interrupted, "the run was cancelled in its check"),
                false => self.fail(CHECK_FAILED, format!("the check {}", checked.ending())),
            }
        }
        if let Stage::Saved(set) = &self.stage {
            let has_passed = checked.is_success()
                && !is_over_limit
                && store.is_as_saved(lease, set).await.unwrap_or(false);
            let mut set = set.clone();
            self.stage =
                Stage::Saved(blocking(move || set.set_checked(has_passed).map(|()| set)).await?);
        }
        let has_exited = matches!(checked.ending(), Ending::Exited(_)) && !is_over_limit;
        let may_be_fixed = has_exited && !checked.is_success();
        self.check = Some(checked);
        let Some(checkpoint) = checkpoint else { return Ok(may_be_fixed) };
        let disown = async {
            if !has_exited || self.task.setup().is_none() {
                lease.restart().await?;
            }
            store.disown(lease, checkpoint).await
        };
        // The verdict and the saved changes stand either way.
        let disowned = disown.await.inspect_err(|error| {
            tracing::warn!(%error, "the agent cannot go on after this check");
        });
        Ok(may_be_fixed && disowned.is_ok())
    }

    /// Makes `turn` that of the next attempt, if its caps leave room for one.
    fn may_retry(&mut self, turn: &mut Turn, check: &Step) -> bool {
        let Some(checked) = &self.check else { return false };
        let deadline = Deadline { at: self.deadline, meter: self.billing.meter.as_ref() };
        let spent = [
            (turn.max_turns == Some(0), "turns"),
            (turn.max_budget_usd.is_some_and(|usd| usd <= 0.0), "budget"),
            (deadline.left().is_zero() || self.canceller.work.is_cancelled(), "time"),
        ];
        if let Some((_, what)) = spent.into_iter().find(|(is_spent, _)| *is_spent) {
            let message = format!("the check {}, with no {what} left to retry", checked.ending());
            self.fail(CHECK_FAILED, message);
            return false;
        }
        turn.go_on(format!(
            "Your work must pass a check, and does not yet. Fix the cause, and then give your \
             final answer again. The check{} {checked}",
            check.text().map(|it| format!(" `{it}`")).unwrap_or_default(),
        ));
        true
    }
}
