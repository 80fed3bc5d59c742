//! The locks of runs, keys and leases.

use std::time::Duration;

use super::{LeaseRecord, LeaseState, Leases};
use crate::{Error, ErrorKind, Query, Result, StoreLock};

/// How long to wait for a sweep or a fork that is busy with the very lease that is wanted.
pub(super) const LEASE_TIMEOUT: Duration = Duration::from_secs(120);
/// A glance at whether a lease is held takes its lock for an instant, so one miss is no proof.
pub(super) const GLANCE: Duration = crate::store::LOCK_POLL;

impl Leases {
    pub(super) async fn try_lock_lease(&self, id: &str) -> Result<Option<StoreLock>> {
        self.store().try_lock(&lease_lock(id)).await
    }

    pub(super) async fn lock_lease(
        &self,
        record: &LeaseRecord,
        wait: Duration,
    ) -> Result<StoreLock> {
        self.store().lock_within(&lease_lock(&record.id), wait).await?.ok_or_else(|| {
            let message =
                format!("lease {} is held by {}; stop it first", record.id, holder(record));
            Error::new(ErrorKind::Busy, message)
        })
    }

    /// Takes the lock of a run and then that of a key, or says who has one.
    pub(super) async fn claim(
        &self,
        run: Option<&str>,
        key: Option<&str>,
        timeout: Duration,
    ) -> Result<Vec<StoreLock>> {
        let run = run.map(|run| ("run id", run, Query::Run(run.to_owned())));
        let key = key.map(|key| ("reuse key", key, Query::Key(key.to_owned())));
        let mut locks = Vec::new();
        for (kind, value, query) in [run, key].into_iter().flatten() {
            let name = format!("{kind}\0{}\0{value}", self.place());
            if let Some(lock) = self.store().lock_within(&name, timeout).await? {
                locks.push(lock);
                continue;
            }
            let subject = format!("the {kind} {:?}", value.strip_prefix("key:").unwrap_or(value));
            let records = self.store().select(query).await?;
            let active = |record: &&LeaseRecord| {
                self.is_here(record)
                    && matches!(record.state, LeaseState::Creating | LeaseState::Held)
            };
            let by = records.iter().find(active).map_or_else(
                || "a caller that is just starting or ending".to_owned(),
                |record| format!("{} with lease {}", holder(record), record.id),
            );
            let message = format!("{subject} is held by {by}; wait for it or stop it");
            return Err(Error::new(ErrorKind::Busy, message));
        }
        Ok(locks)
    }
}

fn lease_lock(id: &str) -> String {
    format!("lease\0{id}")
}

fn holder(record: &LeaseRecord) -> String {
    match &record.identity.run {
        Some(run) => format!("run {run:?} in process {}", record.holder_pid),
        None => format!("process {}", record.holder_pid),
    }
}
