//! What all the runs and jobs of a runner share.

use std::time::Duration;

use sandlease_sandbox_core::{LeaseRecord, Leases, Query, Sweep};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::kept;
use crate::{Budgets, ChangeStore, Error, ErrorKind, Records, Result};

/// What a [drain](Runner::drain) found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Drained {
    /// The runs that ended by themselves.
    pub finished: usize,
    /// The runs that were still active at the deadline.
    pub interrupted: usize,
}

/// Runs agents in the sandboxes of any provider. Clones are cheap.
#[derive(Clone, Debug)]
pub struct Runner {
    pub(super) leases: Leases,
    pub(super) changes: ChangeStore,
    pub(super) records: Records,
    pub(super) runs: TaskTracker,
    /// Cancelled at the end of a drain's grace.
    pub(crate) late: CancellationToken,
}

impl Runner {
    /// A runner that takes its sandboxes from `leases` and saves change sets in `changes`. That
    /// becomes their [saver](Leases::set_saver), so that no work expires with its sandbox.
    pub fn new(leases: Leases, changes: ChangeStore) -> Self {
        let records = Records::new(changes.clone());
        leases.set_saver(records.clone());
        Self { leases, changes, records, runs: TaskTracker::new(), late: CancellationToken::new() }
    }

    /// Where its sandboxes come from.
    pub fn leases(&self) -> &Leases {
        &self.leases
    }

    /// Where its change sets are saved.
    pub fn change_store(&self) -> &ChangeStore {
        &self.changes
    }

    /// The records of its runs, and of any others on its change store.
    pub fn records(&self) -> &Records {
        &self.records
    }

    /// The budgets that are stored with its leases.
    pub fn budgets(&self) -> Budgets {
        Budgets::new(self.leases.store().clone())
    }

    /// Stops new runs, here and in every clone, gives active ones `grace` to finish, and then
    /// interrupts the rest, but for a check, which may finish. It returns once each has saved its
    /// changes and released its lease. A [`Job`](crate::Job) or lease of your own stays yours to finish.
    ///
    /// If the future is dropped, no run starts, and those not yet interrupted go on.
    pub async fn drain(&self, grace: Duration) -> Drained {
        self.runs.close();
        let active = self.runs.len();
        let _ = tokio::time::timeout(grace, self.runs.wait()).await;
        let interrupted = self.runs.len();
        self.late.cancel();
        self.runs.wait().await;
        Drained { finished: active.saturating_sub(interrupted), interrupted }
    }

    pub(crate) fn check_open(&self) -> Result<()> {
        if self.runs.is_closed() {
            let message = "the runner is draining, and starts nothing new";
            return Err(Error::new(ErrorKind::Cancelled, message));
        }
        Ok(())
    }

    /// Sweeps the leases, and removes what was kept on the host for those that are gone, and
    /// transcripts that have expired. Records and change sets stay.
    ///
    /// # Errors
    /// If the lease store or the change store cannot be read.
    pub async fn sweep(&self) -> Result<Sweep> {
        let sweep = self.leases.sweep().await?;
        kept::tidy(&self.records, &self.leases).await.map(|()| sweep)
    }

    pub(super) async fn lease_with(&self, run_id: &str) -> Result<Option<LeaseRecord>> {
        let records = self.leases.list(Query::All).await?;
        Ok(records.into_iter().find(|record| record.unsaved_run.as_deref() == Some(run_id)))
    }
}
