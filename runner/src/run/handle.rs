//! A run in progress, as its caller holds it.

use std::pin::Pin;
use std::task::{Context, Poll};

use futures::{Stream, StreamExt};
use sandlease_gate::Meter;
use sandlease_sandbox_core::RunId;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::{Canceller, Pipeline, Report, RunEvent, Runner, Task, events};
use crate::Result;

impl Runner {
    /// Starts a run on the current Tokio runtime. It goes on whether or not its events are read.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the task is not valid,
    /// [`NotFound`](crate::ErrorKind::NotFound) if the run to resume is unknown,
    /// [`Storage`](crate::ErrorKind::Storage) if no record can be written, and
    /// [`Cancelled`](crate::ErrorKind::Cancelled) after a [`drain`](Self::drain). No sandbox was made.
    pub fn start(&self, task: Task) -> Result<Run> {
        self.start_under(task, &self.late)
    }

    pub(crate) fn start_under(&self, task: Task, parent: &CancellationToken) -> Result<Run> {
        // Counted before the check, so that a drain either sees this run or is seen by it.
        let _counted = self.runs.token();
        self.check_open()?;
        if parent.is_cancelled() {
            return Err(super::pipeline::cancelled("before it started"));
        }
        let canceller = Canceller { work: parent.child_token(), ..Default::default() };
        let (pipeline, events) = Pipeline::open(self, task, canceller.clone())?;
        let (id, meter) = (pipeline.id.clone(), pipeline.billing.meter.clone());
        let work = self.runs.spawn(pipeline.run().instrument(tracing::info_span!("run", %id)));
        Ok(Run { id, meter, events, canceller, work })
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
    pub(crate) meter: Option<Meter>,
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
        self.meter.as_ref().map(|meter| meter.usage().cost_usd)
    }

    /// The next event, or `None` once the run has ended. Cancelling loses nothing.
    pub async fn event(&mut self) -> Option<RunEvent> {
        self.next().await
    }

    /// Interrupts the agent or its reviewer, and kills it if it does not end. The copy of the
    /// workspace, a set-up, a command or a check is ended at once.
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
    /// If there was no sandbox, or the workspace could not be copied in, or the changes could not
    /// be exported. In the last case the sandbox is kept, and [`Error::outcome`](crate::Error::outcome) has the cost.
    pub async fn finish(mut self) -> Result<Report> {
        self.events.close();
        while self.events.try_recv().is_ok() {}
        sandlease_sandbox_core::joined(&mut self.work).await?
    }
}

impl Stream for Run {
    type Item = RunEvent;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<RunEvent>> {
        self.events.poll_recv(context).map(|queued| Some(queued?.0))
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        self.cancel();
    }
}
