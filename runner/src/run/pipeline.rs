//! The one way in which a run starts and ends.

use sandlease_changes::Claim;
use sandlease_gate::Meter;
use sandlease_sandbox_core::approvals::{AccessRequest, RequestStatus};
use sandlease_sandbox_core::{Ending, Exceeded, Lease, RunId, random_id};
use sandlease_stream_json::FailureKind;
use tokio::time::Instant;

use super::billing::Billing;
use super::kept::{self, Stage};
use super::{
    CHECK_FAILED, CONFLICT, Canceller, INCOMPLETE, LIMIT, Report, RunEvent, Runner, StepOutput,
    Task, Work, events, prompt,
};
use crate::record::Recorder;
use crate::{ChangeSet, Error, ModelApi, Result, RunResult, Workspace};

/// A run, and all that is known of it so far.
#[derive(derive_more::Debug)]
#[debug("Pipeline({id})")]
pub(super) struct Pipeline {
    pub(super) runner: Runner,
    pub(super) id: RunId,
    pub(super) task: Task,
    pub(super) workspace: Workspace,
    pub(super) recorder: Recorder,
    pub(super) events: events::Sender,
    pub(super) canceller: Canceller,
    pub(super) billing: Billing,
    pub(super) stage: Stage,
    /// For the copy and all of the agent's attempts together.
    pub(super) deadline: Instant,
    /// What the agent's program says to `--version`.
    pub(super) version: String,
    /// The requests that the sandbox's earlier holders left, as they stood.
    pub(super) earlier_requests: Vec<AccessRequest>,
    pub(super) claim: Option<Claim>,
    /// The user's branch at the copy, for a run that applies its changes.
    pub(super) checked_out: Option<String>,
    /// What the agent is told beside its prompt.
    pub(super) news: String,
    /// Of all attempts so far. `None` until something has run or failed.
    pub(super) result: Option<RunResult>,
    pub(super) check: Option<StepOutput>,
    pub(super) exceeded: Option<Exceeded>,
}

impl Pipeline {
    pub(super) fn open(
        runner: &Runner,
        mut task: Task,
        canceller: Canceller,
    ) -> Result<(Self, events::Receiver)> {
        task.settings.normalize()?;
        task.settings.absorb(&task.lease);
        runner.continue_task(&mut task)?;
        let stored = task.spec().settings;
        let id: RunId = task.lease.identity.run.get_or_insert(random_id()?).clone().into();
        if task.api().is_some() && task.prompt.trim().is_empty() {
            task.prompt = prompt::standing(&task.settings, &task.lease.identity);
        }
        task.settings.check_whole()?;
        task.validate()?;
        let workspace = task.workspace()?;
        task.lease.source = workspace.root().map(Into::into);
        let mut billing = Billing::default();
        if let Work::Agent(apis) = &mut task.work {
            apis.iter_mut().try_for_each(ModelApi::require_token)?;
        }
        let metered = task.api().filter(|api| api.is_metered);
        billing.meter =
            metered.map(|api| Meter::new(api.prices.clone().and(&task.settings.prices)));
        let capabilities = runner.leases.provider().capabilities();
        if let Some(bridge) = &task.bridge {
            bridge.prepare(&mut task.lease.access, capabilities, &id)?;
        }
        runner.check_open()?;

        let recorder = match task.is_kept() {
            true => runner.records.start(&task, stored, &capabilities.place)?,
            false => Recorder::unsaved(&id),
        };
        let settings = &task.settings;
        let ttl = settings.transcript_ttl + settings.timeout;
        let is_written = task.api().is_some() && settings.transcripts;
        let transcript = is_written.then(|| recorder.transcript(&runner.records, ttl, settings));
        let (events, receiver) = events::channel(transcript.transpose()?);
        let pipeline = Self {
            runner: runner.clone(),
            billing,
            stage: Stage::Empty,
            deadline: Instant::now(),
            version: String::new(),
            earlier_requests: Vec::new(),
            claim: None,
            checked_out: None,
            news: String::new(),
            result: None,
            check: None,
            exceeded: None,
            id,
            task,
            workspace,
            recorder,
            events,
            canceller,
        };
        Ok((pipeline, receiver))
    }

    pub(super) async fn run(mut self) -> Result<Report> {
        let (meter, recorder) = (self.billing.meter.clone(), self.recorder.clone());
        let steps = async {
            let (lease, mut worked) = self.prepare().await?;
            if worked.is_ok() && self.result.is_none() {
                worked = self.work(&lease).await;
            }
            Ok((lease, worked))
        };
        let held = tokio::select! {
            held = steps => held,
            never = super::billing::record_spending(meter, &recorder) => match never {},
        };
        self.end(held).await
    }

    /// Ends the run, however far it got: with no lease, or with one and how its steps went.
    pub(super) async fn end(mut self, held: Result<(Lease, Result<()>)>) -> Result<Report> {
        let mut report = match held {
            Ok((lease, worked)) => self.leave(lease, worked).await,
            Err(error) => Err(error),
        };
        let mut result = report.as_mut().map(|it| &mut it.outcome).ok().or(self.result.as_mut());
        let cost_is_estimate = self.billing.close(result.as_deref_mut()).await;
        if let Some(result) = result {
            self.recorder.set("cost_is_estimate", cost_is_estimate);
            self.recorder.add(result);
        }
        let mut report = match report {
            Ok(report) => report,
            Err(error) => {
                self.recorder.fail(error.code(), &error.to_string());
                return Err(error.ending(self.result, self.recorder.end()));
            }
        };
        report.cost_is_estimate = cost_is_estimate;
        report.unconfirmed_usd =
            self.billing.meter.as_ref().map_or(0.0, |it| it.usage().unconfirmed_usd);
        self.review(&mut report).await;
        self.claim = None;
        self.deliver(&mut report).await;
        report.record = self.recorder.end();
        report.record.applied = matches!(report.delivered, Ok(Some(_)));
        Ok(report)
    }

    async fn leave(&mut self, lease: Lease, mut worked: Result<()>) -> Result<Report> {
        if worked.is_err() && matches!(self.stage, Stage::Unsaved { .. }) {
            self.stage = Stage::Unsaved { may_stay: false };
            // A process in the background can end the sandbox between two steps.
            if self.passed_a_limit(&lease).await {
                worked = Ok(());
            }
        }
        let mut denied_hosts = Vec::new();
        if self.task.is_kept() && !matches!(self.stage, Stage::Empty) {
            denied_hosts = self.denied_hosts(&lease).await;
            self.recorder.set("denied_hosts", &denied_hosts);
        }
        if matches!(self.stage, Stage::Unsaved { .. }) {
            self.events.send(RunEvent::Saving);
        }
        let origin = lease.origin();
        let (sandbox, stage) = (lease.sandbox().name.clone(), std::mem::take(&mut self.stage));
        if let (Some(Exceeded::Disk(bytes)), None) = (self.exceeded, self.task.settings.limits.disk)
        {
            // It has taken half of the disk, and must not take the rest on its way out.
            self.runner.records.changes =
                self.runner.changes.clone().within((bytes / 16).max(16 << 20));
        }
        let lease_id = lease.id().clone();
        let left = self.runner.leave(lease, &self.id, stage, &self.recorder).await;
        let left = match (worked, left) {
            (Ok(()), left) => left?,
            (Err(error), Ok(_)) => return Err(error),
            (Err(error), Err(unsaved)) => {
                let (kind, message) = (unsaved.kind(), format!("{error}; also, {unsaved}"));
                return Err(unsaved.context(kind, message));
            }
        };
        if left.was_stopped && self.was_cut_off() {
            self.fail(FailureKind::Interrupted, "the sandbox was stopped");
        }
        self.left_markers(&left.changes);
        if left.changes.is_incomplete() {
            let failed = self.result.as_ref().and_then(|it| it.error_kind.zip(it.cause()));
            let cause = failed.map(|(_, cause)| format!("{}; also, ", cause.trim()));
            let message = cause.unwrap_or_default() + &kept::what_is_missing(&left.changes);
            self.fail(failed.map_or(INCOMPLETE, |it| it.0), message);
        }
        let mut outcome = self.result.take().unwrap_or_default();
        outcome.model = outcome.model.or(self.task.api().and(self.task.settings.model.clone()));
        Ok(Report {
            run_id: self.id.clone(),
            lease_id,
            sandbox,
            origin,
            outcome,
            cost_is_estimate: false,
            unconfirmed_usd: 0.0,
            check: self.check.take(),
            exceeded: self.exceeded,
            denied_hosts,
            changes: left.changes,
            released: left.released,
            review: None,
            delivered: Ok(None),
            record: Default::default(),
        })
    }

    /// Fails a run that would succeed with a resume's conflict markers still in its files.
    pub(super) fn left_markers(&mut self, changes: &ChangeSet) -> bool {
        let paths: Vec<_> = changes.unresolved().take(20).collect();
        let fails = !paths.is_empty() && self.result.as_ref().is_none_or(RunResult::is_success);
        if fails {
            self.fail(CONFLICT, format!("conflict markers are left in {paths:?}"));
        }
        fails
    }

    fn was_cut_off(&self) -> bool {
        self.result.as_ref().is_some_and(|result| match result.error_kind {
            Some(CHECK_FAILED) => self.check.as_ref().is_some_and(|it| it.ending() == Ending::Lost),
            None | Some(LIMIT) => false,
            Some(_) => result.exit_code.is_none(),
        })
    }

    /// Each `host:port` that the sandbox asked for and did not get, as far as can be found out.
    pub(super) async fn denied_hosts(&self, lease: &Lease) -> Vec<String> {
        let requests = lease.access_requests().await.unwrap_or_default().into_iter();
        let denied = requests.filter(|request| {
            request.status != RequestStatus::Approved && !self.earlier_requests.contains(request)
        });
        let mut denied_hosts: Vec<_> = denied.flat_map(|request| request.hosts).collect();
        denied_hosts.sort_unstable();
        denied_hosts.dedup();
        denied_hosts
    }

    pub(super) async fn passed_a_limit(&mut self, lease: &Lease) -> bool {
        self.exceeded = lease.exceeded().await;
        self.exceeded.map(|it| self.fail(LIMIT, format!("{it}; raise that limit"))).is_some()
    }

    pub(super) fn fail(&mut self, kind: FailureKind, message: impl Into<String>) {
        self.result = Some(self.result.take().unwrap_or_default().into_failure(kind, message));
    }
}

pub(super) fn cancelled(when: &str) -> Error {
    Error::new(crate::ErrorKind::Cancelled, format!("cancelled {when}"))
}
