//! A run's first steps: a prepared sandbox, the copy of its workspace, and the set-up.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use sandlease_sandbox_core::{Command, Exceeded, Lease, LeaseRequest, Reuse};
use sandlease_stream_json::FailureKind;
use serde_json::json;
use tokio::time::{Instant, sleep_until};

use super::kept::{self, Stage};
use super::pipeline::{Pipeline, cancelled};
use super::resume::Inheritance;
use super::{
    RunEvent, Runner, SETUP_FAILED, Step, StepOutput, Task, full_disk, prompt, was_terminated,
};
use crate::Resumed;
use crate::agent::{self, conversation};
use crate::error::{Error, ErrorKind, Remedy, Result, blocking};

const SAVED: &str = "has a saved change set";

impl Pipeline {
    /// Gives the lease, and how the steps in it went. One that failed leaves a result.
    pub(super) async fn prepare(&mut self) -> Result<(Lease, Result<()>)> {
        let opened = self.billing.open(&mut self.task, &self.runner).await;
        opened.inspect_err(|_| self.recorder.withdraw())?;
        let inheritance = self.runner.inheritance(self.task.resumes()).await?;
        let (lease, made) =
            self.prepared_lease().await.inspect_err(|_| self.recorder.withdraw())?;
        if made.is_err() || self.result.is_some() {
            return Ok((lease, made));
        }
        // Commands in an agent's kept sandbox do not change how that agent did.
        let is_agents = || self.runner.records.get(&self.id).is_ok_and(|run| run.prompt.is_some());
        if self.task.is_kept() && (self.task.api().is_some() || !is_agents()) {
            self.recorder.claim_id();
        }
        let (sandbox, origin) = (lease.sandbox().name.clone(), lease.origin());
        let reused = origin.is_reused();
        self.recorder.add(json!({"lease_id": lease.id(), "sandbox": sandbox, "reused": reused}));
        self.events.send(RunEvent::Acquired { sandbox, origin });
        self.deadline = Instant::now() + self.task.step_timeout();
        if !self.task.is_kept() {
            self.stage = Stage::Saved(self.runner.changes.empty_set(&self.id).into());
            return Ok((lease, Ok(())));
        }
        // Without it the run goes on, as it does without its record.
        self.claim =
            self.runner.changes.claim(&self.id).inspect_err(|error| tracing::warn!(%error)).ok();
        if reused {
            self.earlier_requests = lease.access_requests().await.unwrap_or_default();
        }
        let (cancel, deadline) = (self.canceller.work.clone(), self.deadline);
        let is_agent = self.task.api().is_some();
        let filled = tokio::select! {
            biased;
            filled = self.fill(&lease, inheritance) => Ok(filled),
            () = cancel.cancelled() => Err((FailureKind::Interrupted, agent::CANCELLED.into())),
            () = sleep_until(deadline), if is_agent => {
                Err((FailureKind::Timeout, agent::too_slow(&self.task.settings)))
            }
        };
        let prepared = match (filled, self.task.setup()) {
            (Ok(Ok(())), Some(setup)) if self.result.is_none() => self.set_up(&lease, &setup).await,
            (Ok(Ok(())), _) => Ok(()),
            (Ok(Err(error)), _) => Err(self.explain_full_disk(&lease, error).await),
            (Err((kind, why)), _) => {
                self.fail(kind, why);
                Ok(())
            }
        };
        Ok((lease, prepared))
    }

    pub(super) async fn admit(&mut self, request: LeaseRequest) -> Result<Lease> {
        // Only a wait for a key is cut short: a start in progress is finished and then undone.
        let may_wait = !request.wait.is_zero();
        tokio::select! {
            lease = self.runner.admit(request) => lease,
            () = self.canceller.work.cancelled(), if may_wait => {
                Err(cancelled("before it had a sandbox"))
            }
        }
    }

    async fn fill(&mut self, lease: &Lease, inheritance: Option<Inheritance>) -> Result<()> {
        // A set-up may install another.
        if self.task.setup().is_none() && !self.has_usable_agent(lease).await? {
            return Ok(());
        }
        let workspace = self.workspace.clone();
        if self.task.settings.apply {
            let workspace = workspace.clone();
            self.checked_out = blocking(move || Ok::<_, Error>(workspace.checked_out())).await?;
        }
        // First, since the run has work of its own from the end of the copy on.
        if let Some((from, api)) = inheritance.as_ref().zip(self.task.api()) {
            conversation::restore(&self.runner.records, &from.run, lease, api.agent()).await?;
        }
        let (store, mut merge) = (&self.runner.changes, Resumed::default());
        match inheritance.and_then(|it| it.changes) {
            Some(changes) => merge = store.resume(lease, &workspace, &self.id, &changes).await?,
            None => merge.base = store.copy_in(lease, &workspace, &self.id).await?,
        }
        self.stage = Stage::Unsaved { may_stay: false };
        self.recorder.add(json!({"base": merge.base.as_deref(), "merge": merge}));
        self.task.enter(lease).await?;
        self.news = prompt::news(&merge);
        if !self.news.is_empty() {
            self.events.send(RunEvent::Merged(merge));
        }
        Ok(())
    }

    async fn has_usable_agent(&mut self, lease: &Lease) -> Result<bool> {
        let Some(agent) = self.task.api().map(|api| api.agent.clone()) else { return Ok(true) };
        let path = self.task.variables().find(|it| it.0 == "PATH").map(|it| it.1);
        let said = lease.output(agent::version_command(&*agent, path)).await?.stdout;
        self.version = String::from_utf8_lossy(&said).into();
        agent.check(&self.task.settings, &self.version)?;
        let too_old = agent.too_old(&self.version);
        Ok(too_old.map(|why| self.fail(FailureKind::Startup, why)).is_none())
    }

    /// What it changes is no part of the run's changes, and its time is not the agent's.
    async fn set_up(&mut self, lease: &Lease, setup: &Step) -> Result<()> {
        self.events.send(RunEvent::SettingUp);
        let started = Instant::now();
        let checkpoint = self.runner.changes.checkpoint(lease).await?;
        let show = |lines| self.events.send(RunEvent::Output(lines));
        let ended = setup.run(lease, &self.task, &self.canceller.work, show).await;
        self.judge(lease, &ended, SETUP_FAILED, "set-up").await;
        if self.result.is_some() {
            lease.restart().await?;
        }
        self.runner.changes.disown(lease, checkpoint).await?;
        self.deadline += started.elapsed();
        if self.result.is_none() {
            self.has_usable_agent(lease).await?;
        }
        Ok(())
    }

    /// Fails the run unless this step before the agent has passed.
    pub(super) async fn judge(
        &mut self,
        lease: &Lease,
        ended: &StepOutput,
        kind: FailureKind,
        step: &str,
    ) {
        let is_cancelled = self.canceller.work.is_cancelled() || was_terminated(ended.ending());
        if !self.passed_a_limit(lease).await && !ended.is_success() {
            match is_cancelled {
                true => self.fail(FailureKind::Interrupted, format!("cancelled in its {step}")),
                false => self.fail(kind, format!("the {step} {ended}")),
            }
        }
    }

    pub(super) async fn explain_full_disk(&self, lease: &Lease, error: Error) -> Error {
        let limit = lease.exceeded().await.filter(|it| matches!(it, Exceeded::Disk(_)));
        if limit.is_none() && !full_disk::is_cause_of(&error) {
            return error;
        }
        let (workspace, store) = (self.workspace.clone(), self.runner.leases.store().clone());
        let large =
            blocking(move || Ok::<_, Error>(full_disk::what_is_large(&workspace, store.folder())));
        let cause = limit.map_or_else(|| error.to_string(), |limit| limit.to_string());
        let large = large.await.unwrap_or_default();
        Error::new(ErrorKind::Storage, format!("no room for the workspace ({cause}); {large}"))
    }
}

impl Task {
    /// Makes its starting folder one that the sandbox has.
    pub(super) async fn enter(&mut self, lease: &Lease) -> Result<()> {
        if let Some(folder) = &mut self.settings.cwd {
            let enter = Command::shell(include_str!("enter.sh")).arg(&*folder);
            *folder = OsStr::from_bytes(&lease.output(enter).await?.into_stdout()?).into();
        }
        Ok(())
    }
}

impl Runner {
    /// Acquires a lease and copies nothing in. If a killed run's changes are still inside, they
    /// are first saved under that run's id, so that nothing done from now on mixes with them.
    ///
    /// # Errors
    /// As [`begin`](Self::begin), and if those changes cannot be saved.
    pub async fn acquire(&self, request: LeaseRequest) -> Result<Lease> {
        self.check_open()?;
        self.admit(request).await
    }

    async fn admit(&self, request: LeaseRequest) -> Result<Lease> {
        let run = request.identity.run.clone().unwrap_or_default();
        let used =
            |how| Err(Error::invalid(format!("run {run:?} {how}; give this run another id")));
        let mut keyed = None;
        if self.changes.contains(&run) {
            // A run with changes still inside can be taken up again, and needs no key for that.
            let Some(kept) = self.lease_with(&run).await? else { return used(SAVED) };
            keyed = Some(kept).filter(|kept| kept.key.is_some() && request.reuse == Reuse::PerRun);
        }
        let lease = match keyed {
            Some(kept) => {
                let mut again = LeaseRequest::default().with_access(request.access);
                (again.identity, again.labels) = (kept.identity.with_run(&run), kept.labels);
                self.leases.resume_as(&kept.id, again).await?
            }
            None => self.leases.acquire(request).await?,
        };
        if lease.is_repeat() {
            return used("is in progress");
        }
        let inside = lease.record().unsaved_run;
        // Its own sandbox was replaced, and this one's changes would overwrite the saved ones.
        if inside.as_deref() != Some(&run) && self.changes.contains(&run) {
            let _ = lease.release().await;
            return used(SAVED);
        }
        let Some(earlier) = inside.filter(|earlier| *earlier != run) else { return Ok(lease) };
        let recorder = self.records.reopen(&earlier);
        let (error, workspace) = match kept::save(&self.records, &lease, &earlier, &recorder).await
        {
            Ok(set) if set.is_incomplete() => {
                let error = Error::new(ErrorKind::Sandbox, kept::what_is_missing(&set));
                (error, set.workspace().map(Into::into))
            }
            Ok(_) => return Ok(lease),
            Err(error) => {
                let message = format!("{error}; {}", kept::ADVICE);
                (error.context(ErrorKind::Sandbox, message), None)
            }
        };
        let lease_id = lease.id().to_owned();
        let message = format!(
            "the sandbox holds unsaved changes of run {earlier:?} ({error}); removing lease \
             {lease_id} gives them up"
        );
        let _ = lease.release().await;
        let remedy = Remedy::Complete { run_id: earlier, workspace, lease_id };
        Err(error.context(ErrorKind::Sandbox, message).with_remedy(remedy))
    }
}
