//! A run from its start to its report.

use std::pin::Pin;
use std::task::{Context, Poll};

use futures::Stream;
use sandlease_gate::Meter;
use sandlease_sandbox_core::{Exceeded, Fate, LeaseId, Origin, RunId, SandboxName};
use sandlease_stream_json::{FailureKind, Outcome};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep_until};
use tracing::Instrument;

use super::agent::{self, Reason};
use super::funds::Funds;
use super::work::Work;
use super::{Canceller, FinishedJob, RunEvent, Runner, StepOutput, Task, events, job};
use crate::ChangeSet;
use crate::brief::Brief;
use crate::error::{Error, ErrorKind, Result, blocking};

impl Runner {
    /// Starts a run on the current Tokio runtime. It goes on whether or not its events are read.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](ErrorKind::InvalidInput) if the task is not valid, and
    /// [`Cancelled`](ErrorKind::Cancelled) after a [`drain`](Self::drain). Nothing was made.
    pub fn start(&self, mut task: Task) -> Result<Run> {
        task.validate()?;
        task.workspace = task.whole_workspace()?;
        task.lease.source = task.workspace.root().map(Into::into);
        let id = job::run_id(&mut task.lease)?;
        task.api.require_token()?;
        let meter = task.api.is_metered().then(|| Meter::new(task.api.prices.clone()));
        if let Some(bridge) = &task.bridge {
            bridge.prepare(&mut task.lease.access, self.leases.provider().capabilities(), &id)?;
        }
        let (events, receiver) = events::channel();
        // Counted before the check, so that a drain either sees this run or is seen by it.
        let _counted = self.runs.token();
        self.check_open()?;
        let canceller = Canceller { work: self.late.child_token(), check: Default::default() };
        let work = self.clone().run_on_budget(task, meter.clone(), events, canceller.clone());
        let work = self.runs.spawn(work.instrument(tracing::info_span!("run", %id)));
        Ok(Run { id, meter, events: receiver, canceller, work })
    }

    async fn run_on_budget(
        self,
        mut task: Task,
        meter: Option<Meter>,
        events: events::Sender,
        cancelled: Canceller,
    ) -> Result<Report> {
        let funds = Funds::open(&mut task, meter, &self).await?;
        let mut report = self.run(task, &funds, events, cancelled).await;
        match &mut report {
            Ok(report) => report.cost_is_estimate = funds.close(Some(&mut report.outcome)).await,
            Err(error) => drop(funds.close(error.outcome_mut()).await),
        }
        report
    }

    async fn run(
        self,
        task: Task,
        funds: &Funds,
        mut events: events::Sender,
        cancelled: Canceller,
    ) -> Result<Report> {
        // Only a wait for a key is cut short: a start in progress is finished and then undone.
        let acquire = self.admit(task.lease.clone());
        let lease = tokio::select! {
            lease = acquire => lease?,
            () = cancelled.work.cancelled(), if !task.lease.wait.is_zero() => {
                return Err(Error::new(ErrorKind::Cancelled, "cancelled before it had a sandbox"));
            }
        };
        let (sandbox, origin) = (lease.sandbox().name.clone(), lease.origin());
        let lease_id = lease.id().to_owned();
        events.send(RunEvent::Acquired { sandbox: sandbox.clone(), origin });
        let (outcome, check, exceeded, denied_hosts) = Default::default();
        let mut brief = Brief { prompt: task.prompt.clone(), model: task.model.clone() };
        let deadline = Instant::now() + task.timeout;
        let mut work = Work {
            task,
            funds,
            events,
            cancelled,
            deadline,
            outcome,
            check,
            exceeded,
            denied_hosts,
        };

        let job = self.job(lease).await;
        let run_id = job.run_id().to_owned();
        let copied = tokio::select! {
            biased;
            copied = job.copy_in(&work.task.workspace) => Ok(copied),
            () = work.cancelled.work.cancelled() => Err(Reason::Cancelled),
            () = sleep_until(deadline) => Err(Reason::Timeout),
        };
        let finished = match copied {
            Ok(Ok(())) => work.run(job).await,
            Ok(Err(error)) => Err(job.fail_to_fill(error, &work.task.workspace).await),
            Err(reason) => {
                work.outcome = Some(reason.fail(agent::unstarted(), &work.task));
                // A run that was taken up again keeps the set that it had.
                let changes =
                    self.load(&run_id).await.unwrap_or_else(|_| self.changes.empty_set(&run_id));
                let released = job.withdraw().await;
                Ok(FinishedJob { changes, released, was_stopped: false, incomplete: None })
            }
        };
        let Work { outcome, check, exceeded, denied_hosts, .. } = work;
        let FinishedJob { changes, released, incomplete, .. } = match finished {
            Ok(finished) => finished,
            Err(error) => return Err(outcome.into_iter().fold(error, Error::with_outcome)),
        };
        let mut outcome = outcome.unwrap_or_else(agent::unstarted);
        brief.model = outcome.model.clone().or(brief.model);
        let set = changes.clone();
        if self.changes.contains(&run_id)
            && let Err(error) = blocking(move || set.set_note(&brief)).await
        {
            tracing::warn!(%error, "this run cannot be reviewed later");
        }
        if let Some(missing) = incomplete {
            let kind = outcome.error_kind.unwrap_or(FailureKind::Incomplete);
            let cause = outcome.cause().filter(|_| !outcome.is_success());
            let cause = cause.map(|cause| format!("{}; also, ", cause.trim())).unwrap_or_default();
            outcome = outcome.into_failure(kind, cause + &missing);
        }
        Ok(Report {
            run_id,
            lease_id,
            sandbox,
            origin,
            outcome,
            cost_is_estimate: false,
            check,
            exceeded,
            denied_hosts,
            changes,
            released,
        })
    }
}

/// A run in progress, and a [`Stream`] of its events.
///
/// Dropping it cancels the run. The changes are still saved and the lease is still released, as
/// long as the runtime lives.
#[derive(Debug)]
#[must_use = "dropping a run cancels it"]
pub struct Run {
    id: RunId,
    meter: Option<Meter>,
    events: events::Receiver,
    canceller: Canceller,
    work: JoinHandle<Result<Report>>,
}

impl Run {
    /// The caller's run id, or the one made up for it.
    pub fn id(&self) -> &RunId {
        &self.id
    }

    /// What its model calls have cost so far. `None` on a credential that the service holds.
    pub fn cost_usd(&self) -> Option<f64> {
        self.meter.as_ref().map(|meter| meter.reading().cost_usd)
    }

    /// The next event, or `None` once the run has ended. Cancelling loses nothing.
    pub async fn event(&mut self) -> Option<RunEvent> {
        std::future::poll_fn(|context| self.events.poll(context)).await
    }

    /// Interrupts the agent, and kills it if it does not end. The
    /// copy of the workspace, a set-up or a check is ended at once.
    pub fn cancel(&self) {
        self.canceller.cancel();
    }

    /// A way to cancel from elsewhere.
    pub fn canceller(&self) -> Canceller {
        self.canceller.clone()
    }

    /// Discards unread events and waits for the end. Dropping the future cancels the run.
    ///
    /// An agent that failed is no error: see [`Report::outcome`].
    ///
    /// # Errors
    ///
    /// If there was no sandbox, or the workspace could not be copied in, or the changes could not
    /// be brought out. In the last case the sandbox is kept, and [`Error::outcome`] has the cost.
    pub async fn finish(mut self) -> Result<Report> {
        self.events.close();
        crate::error::joined((&mut self.work).await)
    }
}

impl Stream for Run {
    type Item = RunEvent;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<RunEvent>> {
        self.events.poll(context)
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        self.cancel();
    }
}

/// How a run went.
#[derive(Debug)]
#[must_use = "the agent may have failed: check the outcome"]
#[non_exhaustive]
pub struct Report {
    /// The id under which its changes are saved.
    pub run_id: RunId,
    /// The lease it ran in.
    pub lease_id: LeaseId,
    /// The sandbox it ran in.
    pub sandbox: SandboxName,
    /// Whether that sandbox was reused.
    pub origin: Origin,
    /// Whether the agent succeeded, and what this run cost.
    pub outcome: Outcome,
    /// Whether that cost is Claude Code's own estimate: for a model with no price, or on a
    /// credential that the service holds.
    pub cost_is_estimate: bool,
    /// The check's last run, if it ran.
    pub check: Option<StepOutput>,
    /// The limit that ended the sandbox, if one did.
    pub exceeded: Option<Exceeded>,
    /// Each `host:port` that the sandbox asked for and did not get. The texts are the agent's.
    pub denied_hosts: Vec<String>,
    /// What the agent changed, also if it failed.
    pub changes: ChangeSet,
    /// What became of the sandbox. After an error it is on record for the next sweep.
    pub released: sandlease_sandbox_core::Result<Fate>,
}
