//! One agent run: acquire, copy in, run Claude Code, bring the changes out, release.

mod agent;
mod cancel;
mod conversation;
mod environment;
mod events;
mod full_disk;
mod job;
mod kept;
mod launch;
mod model_api;
mod step;
mod task;
mod work;

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use futures::Stream;
use sandlease_sandbox_core::{Ending, Exceeded, Fate, Leases, Origin, SandboxName};
use sandlease_stream_json::{FailureKind, Outcome};
use tokio::task::JoinHandle;

use self::cancel::Cancelled;
pub use self::cancel::Canceller;
pub(crate) use self::cancel::Urgency;
use self::conversation::Conversation;
pub use self::environment::command_with_env;
pub use self::events::RunEvent;
pub use self::job::{FinishedJob, Job};
pub use self::model_api::{Credential, ModelApi};
pub use self::step::{Step, StepOutput};
pub use self::task::{Permissions, Task, Trust};
use self::work::Work;
use crate::brief::Brief;
use crate::error::blocking;
use crate::error::{Error, ErrorKind, Result};
use crate::guards::drain::Roster;
use crate::{Budgets, ChangeSet, ChangeStore, Drained, Reservation};

/// Runs Claude Code in the sandboxes of any provider. Clones are cheap.
#[derive(Clone, Debug)]
pub struct Runner {
    leases: Leases,
    changes: ChangeStore,
    roster: Roster,
}

impl Runner {
    /// A runner that takes its sandboxes from `leases` and saves change sets in `changes`. That
    /// becomes their [saver](Leases::set_saver), so that no work expires with its sandbox.
    pub fn new(leases: Leases, changes: ChangeStore) -> Self {
        leases.set_saver(kept::SaveTo(changes.clone()));
        Self { leases, changes, roster: Roster::default() }
    }

    /// Where its sandboxes come from.
    pub fn leases(&self) -> &Leases {
        &self.leases
    }

    /// Where its change sets are saved.
    pub fn change_store(&self) -> &ChangeStore {
        &self.changes
    }

    /// The budgets that are stored with its leases.
    pub fn budgets(&self) -> Budgets {
        Budgets::new(self.leases.store().clone())
    }

    /// Stops new runs, here and in every clone, gives active ones `grace` to finish, and then
    /// interrupts the rest, but for a check, which may finish. It returns once each has saved its
    /// changes and released its lease. A [`Job`] or lease of your own stays yours to finish.
    ///
    /// If the future is dropped, no run starts, and those not yet interrupted go on.
    pub async fn drain(&self, grace: Duration) -> Drained {
        self.roster.drain(grace).await
    }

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
        task.api.grant(&mut task.lease.access, self.leases.provider().capabilities());
        if let Some(bridge) = &task.bridge {
            bridge.prepare(&mut task.lease.access, self.leases.provider().capabilities(), &id)?;
        }
        let (events, receiver) = events::channel();
        let (cancel, cancelled) = cancel::channel();
        let (runner, place) = (self.clone(), self.roster.admit(cancel.clone())?);
        let work = tokio::spawn(async move {
            let _place = place;
            runner.run_on_budget(task, events, cancelled).await
        });
        Ok(Run { id, events: receiver, canceller: cancel, work })
    }

    async fn run_on_budget(
        self,
        mut task: Task,
        events: events::Sender,
        cancelled: Cancelled,
    ) -> Result<Report> {
        let Some(budget) = &task.budget else {
            return self.run(task, None, events, cancelled).await;
        };
        let reservation = self.budgets().reserve(budget, task.max_budget_usd).await?;
        task.max_budget_usd = Some(reservation.usd());
        let report = self.run(task, Some(&reservation), events, cancelled).await;
        let outcome = report.as_ref().map_or_else(Error::outcome, |report| Some(&report.outcome));
        // A last turn with no result may have spent all that it could.
        let least =
            |it: &Outcome| if it.tokens_at_least.is_some() { reservation.usd() } else { 0.0 };
        let cost = outcome.and_then(|outcome| Some(outcome.cost_usd?.max(least(outcome))));
        if let Err(error) = reservation.book(cost).await {
            tracing::warn!(%error, "the whole reservation will be booked");
        }
        report
    }

    async fn run(
        self,
        task: Task,
        reservation: Option<&Reservation>,
        mut events: events::Sender,
        mut cancelled: Cancelled,
    ) -> Result<Report> {
        // Only a wait for a key is cut short: a start in progress is finished and then undone.
        let acquire = self.admit(task.lease.clone());
        let lease = tokio::select! {
            lease = acquire => lease?,
            () = cancelled.reaches(Urgency::Drain), if !task.lease.wait.is_zero() => {
                return Err(Error::new(ErrorKind::Cancelled, "cancelled before it had a sandbox"));
            }
        };
        let (sandbox, origin) = (lease.sandbox().name.clone(), lease.origin());
        let lease_id = lease.id().to_owned();
        events.send(RunEvent::Acquired { sandbox: sandbox.clone(), origin });
        let job = self.fill(lease, &task.workspace).await?;

        let run_id = job.run_id().to_owned();
        let (outcome, check, denied_hosts) = Default::default();
        let mut brief = Brief { prompt: task.prompt.clone(), model: task.model.clone() };
        let mut work = Work { task, reservation, events, cancelled, outcome, check, denied_hosts };
        let finished = work.run(job).await;
        let Work { outcome, check, denied_hosts, .. } = work;
        let FinishedJob { changes, released, incomplete, .. } = match finished {
            Ok(finished) => finished,
            Err(error) => return Err(outcome.into_iter().fold(error, Error::with_outcome)),
        };
        let mut outcome = outcome.unwrap_or_else(agent::unstarted);
        brief.model = outcome.model.clone().or(brief.model);
        let set = changes.clone();
        if let Err(error) = blocking(move || set.set_note(&brief)).await {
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
            check,
            denied_hosts,
            changes,
            released,
        })
    }
}

/// Says which limit ended a sandbox, and which flag raises it.
fn limit_message(exceeded: Exceeded) -> String {
    format!("{exceeded}; raise it with --{}", exceeded.code())
}

/// Whether someone asked it to end, with SIGHUP, SIGINT or SIGTERM. A service manager sends those
/// to the sandbox's processes as well as to ours.
fn was_terminated(ending: Ending) -> bool {
    matches!(ending, Ending::Signaled(1 | 2 | 15))
}

/// A run in progress, and a [`Stream`] of its events.
///
/// Dropping it cancels the run. The changes are still saved and the lease is still released, as
/// long as the runtime lives.
#[derive(Debug)]
#[must_use = "dropping a run cancels it"]
pub struct Run {
    id: String,
    events: events::Receiver,
    canceller: Canceller,
    work: JoinHandle<Result<Report>>,
}

impl Run {
    /// The caller's run id, or the one made up for it.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// The next event, or `None` once the run has ended. Cancelling loses nothing.
    pub async fn event(&mut self) -> Option<RunEvent> {
        std::future::poll_fn(|context| self.events.poll(context)).await
    }

    /// Interrupts the agent, so that it reports its cost, and kills it if it does not end. A
    /// set-up or a check is killed at once.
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
    pub run_id: String,
    /// The lease it ran in.
    pub lease_id: String,
    /// The sandbox it ran in.
    pub sandbox: SandboxName,
    /// Whether that sandbox was reused.
    pub origin: Origin,
    /// Whether the agent succeeded, and what this run cost.
    pub outcome: Outcome,
    /// The check's last run, if it ran.
    pub check: Option<StepOutput>,
    /// Each `host:port` that the sandbox asked for and did not get. The texts are the agent's.
    pub denied_hosts: Vec<String>,
    /// What the agent changed, also if it failed.
    pub changes: ChangeSet,
    /// What became of the sandbox. After an error it is on record for the next sweep.
    pub released: sandlease_sandbox_core::Result<Fate>,
}
