//! What an operator does to leases, from any process.

use std::time::{Duration, Instant};

use super::finalize::{Processes, condemn};
use super::{
    Disposition, GLANCE, LeaseRecord, LeaseRequest, LeaseState, Leases, Swept, to_the_end,
};
use crate::{Command, Error, ErrorKind, LeaseId, Query, Result, Spec};

const PROBE_TTL: Duration = Duration::from_secs(15 * 60);
const PROBE_COMMAND_TIME: Duration = Duration::from_secs(60);

impl Leases {
    /// Leases on record, in any place, oldest first.
    ///
    /// # Errors
    /// If the store cannot be read.
    pub async fn list(&self, query: Query) -> Result<Vec<LeaseRecord>> {
        let mut records = self.store().select(query).await?;
        records.sort_by_key(|record| record.created_at);
        Ok(records)
    }

    /// Whether a live process holds this lease now.
    ///
    /// # Errors
    /// If the store's locks cannot be read.
    pub async fn is_held(&self, id: impl Into<LeaseId>) -> Result<bool> {
        Ok(self.try_lock_lease(&id.into()).await?.is_none())
    }

    /// Ends every process in a lease's sandbox, whoever holds it, and keeps the files: on
    /// release it is parked or kept, not destroyed. It goes on if the future is dropped.
    ///
    /// # Errors
    /// `NotFound` if the lease or its sandbox is gone, or if the provider failed.
    pub async fn stop(&self, id: impl Into<LeaseId>) -> Result<()> {
        let (leases, id) = (self.clone(), id.into());
        to_the_end(async move {
            leases.get_here(&id).await?;
            let stop = |record: &mut LeaseRecord| {
                record.stopped = true;
                record.keep |= record.key.is_none();
            };
            let record = leases.update(&id, stop).await?;
            // A holder reads the mark once its sandbox exists, and nothing runs in a snapshot.
            if matches!(record.state, LeaseState::Creating | LeaseState::Snapshot) {
                return Ok(());
            }
            let Some(sandbox) = leases.sandbox_of(&record).await? else {
                let message = format!("lease {id} has no sandbox now, so nothing runs in it");
                return Err(Error::new(ErrorKind::NotFound, message));
            };
            leases.provider().stop(&sandbox).await?;
            if let Some(_lock) = leases.try_lock_lease(&id).await?
                && let Some(record) = leases.get(&id).await?
                && record.due_at().is_none()
            {
                leases.finalize(&record, Processes::Leave).await?;
            }
            Ok(())
        })
        .await
    }

    /// Destroys a lease's sandbox with all that is in it. It goes on if the future is dropped.
    ///
    /// # Errors
    /// `Busy` if it is held, or is a snapshot with a fork. `NotFound` if there is no such lease. If
    /// the deletion is not confirmed, the lease stays on record for the next sweep.
    pub async fn remove(&self, id: impl Into<LeaseId>) -> Result<()> {
        let leases = self.clone();
        let record = leases.get_here(&id.into()).await?;
        let lock = leases.lock_lease(&record, GLANCE).await?;
        to_the_end(async move {
            let _lock = lock;
            leases.destroy(&leases.get_here(&record.id).await?).await.map(drop)
        })
        .await
    }

    /// Destroys all sandboxes whose latest holder was this agent, held ones too: in one company, or with `None` in
    /// any. Those in other places are condemned for their own provider's next sweep, and reported
    /// as errors. It goes on if the future is dropped.
    ///
    /// # Errors
    /// If the store cannot be read. A failure with one sandbox is in the report.
    pub async fn end_agent(&self, company: Option<&str>, agent: &str) -> Result<Vec<Swept>> {
        let (company, agent) = (company.map(str::to_owned), Some(agent.to_owned()));
        let is_theirs = move |LeaseRecord { identity, .. }: &LeaseRecord| {
            identity.agent == agent && (company.is_none() || identity.company == company)
        };
        let mut records = self.list(Query::All).await?;
        records.retain(&is_theirs);
        let leases = self.clone();
        to_the_end(async move {
            let mut ended = Vec::new();
            for record in records {
                // Asked again, as another agent may have taken its key since the listing.
                let is_theirs = is_theirs.clone();
                let condemn_theirs = Box::new(move |record: &mut LeaseRecord| {
                    if is_theirs(record) {
                        condemn(record);
                    }
                });
                match leases.store().update(&record.id, condemn_theirs).await {
                    Ok(Some(record)) if record.state == LeaseState::Destroying => {
                        ended.push(Swept::of(&record, leases.evict(&record).await));
                    }
                    Ok(_) => {}
                    Err(error) => ended.push(Swept::of(&record, Err(error))),
                }
            }
            Ok(ended)
        })
        .await
    }

    /// Proves that the provider works: makes a sandbox that lives 15 minutes at most, writes and
    /// reads a file in it, destroys it, and confirms that. Returns how long it all took.
    ///
    /// # Errors
    /// The first step that failed. A failed deletion fails the probe.
    pub async fn probe(&self, spec: Spec) -> Result<Duration> {
        let start = Instant::now();
        let request = LeaseRequest::default().with_spec(spec).with_expiry(self.now() + PROBE_TTL);
        let lease = self.acquire(request).await?;
        let script = r#"printf %s "$1" > .probe && cat .probe"#;
        let command = Command::shell(script).arg(lease.id()).timeout(PROBE_COMMAND_TIME);
        let echoed = lease.output(command).await.and_then(|captured| captured.into_stdout());
        let intact = echoed.map(|echoed| echoed == lease.id().as_bytes());
        let released = lease.release().await;
        if !intact? {
            let message = "a file written in the sandbox read back differently; check its image";
            return Err(Error::new(ErrorKind::CommandFailed, message));
        }
        released.map(|_| start.elapsed())
    }

    async fn evict(&self, record: &LeaseRecord) -> Result<Disposition> {
        let id = &record.id;
        if !self.is_here(record) {
            return Err(Error::invalid(format!("it is on {}; sweep that provider", record.place)));
        }
        if let Some(_lock) = self.try_lock_lease(id).await? {
            let Some(record) = self.get(id).await? else { return Ok(Disposition::Destroyed) };
            return self.destroy(&record).await;
        }
        // Its holder removes the record on release.
        if let Some(sandbox) = self.sandbox_of(record).await? {
            self.destroy_sandbox(&sandbox).await?;
        }
        Ok(Disposition::Destroyed)
    }
}
