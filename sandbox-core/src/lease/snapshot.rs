//! Snapshots: leases whose sandboxes are frozen for forks to start from. So each is on record before
//! it exists, and is listed, swept and removed as any lease is.

use std::time::{Duration, SystemTime};

use sha2::{Digest, Sha256};

use super::{
    LEASE_TIMEOUT, Lease, LeaseRecord, LeaseRequest, LeaseState, Leases, Origin, to_the_end,
};
use crate::{Error, ErrorKind, LeaseId, Query, Result, Sandbox, Status, StoreLock};

/// Alone, it is the key of a snapshot that was replaced and still has forks.
pub(super) const KEY_PREFIX: &str = "snapshot:";
/// A use this soon after the last one is not worth a write.
const USE_INTERVAL: Duration = Duration::from_secs(1);

/// What [`Leases::snapshot`] found.
#[derive(Debug)]
pub enum Snapshot {
    /// The snapshot's id, for [`LeaseRequest::fork_of`].
    Found(LeaseId),
    /// A new sandbox to fill and then make the [snapshot](Lease::snapshot). A release destroys it.
    Missing(Lease),
}

impl Leases {
    /// Finds the snapshot that has this name and the request's image and programs. One that was
    /// begun before `not_before` is replaced.
    ///
    /// While another caller makes it, this waits, for as long as that takes. Dropping the future
    /// ends the wait.
    ///
    /// # Errors
    /// `Unsupported` unless the provider [forks](crate::Capabilities::forks) such an image, and
    /// otherwise as
    /// [`acquire`](Self::acquire).
    pub async fn snapshot(
        &self,
        name: &str,
        request: &LeaseRequest,
        not_before: Option<SystemTime>,
    ) -> Result<Snapshot> {
        let LeaseRequest { spec, access, source, .. } = request.clone();
        let capabilities = self.provider().capabilities();
        if !capabilities.forks {
            return Err(capabilities.no_forks());
        }
        capabilities.check_spec(&spec)?;
        capabilities.check_access(&access)?;
        let request = LeaseRequest { spec, access, source, ..Default::default() };
        let programs =
            self.provider().fingerprint(&request.spec, request.source.as_deref()).await?;
        let digest = Sha256::digest(format!("{:?}", (name, &request.spec.image, programs)));
        let key = format!("{KEY_PREFIX}{}", hex::encode(&digest[..16]));
        let locks = self.claim(None, Some(&key), Duration::MAX).await?;
        let leases = self.clone();
        to_the_end(async move {
            for seen in leases.store().select(Query::Key(key.clone())).await? {
                if leases.is_here(&seen) && leases.keeps(&seen, not_before).await? {
                    return Ok(Snapshot::Found(seen.id));
                }
            }
            let mut ready = leases.create(&request, Some(key), Origin::Created).await?;
            ready.locks.extend(locks);
            Ok(Snapshot::Missing(Lease::start(leases, ready, None)))
        })
        .await
    }

    /// Says whether a snapshot still serves, and if not takes it out of use.
    async fn keeps(&self, seen: &LeaseRecord, not_before: Option<SystemTime>) -> Result<bool> {
        let _lock = self.lock_lease(seen, LEASE_TIMEOUT).await?;
        let Some(record) = self.get(&seen.id).await? else { return Ok(false) };
        let now = self.now();
        let is_fresh = !record.is_expired(now) && Some(record.created_at) >= not_before;
        if let Some(sandbox) = self.frozen(&record).await?.filter(|_| is_fresh) {
            let end = now + self.settings.parked_ttl;
            if end > record.expires_at + USE_INTERVAL {
                self.provider().renew(&sandbox, &record.sandbox_labels(end), end).await?;
                self.update(&record.id, move |record| record.expires_at = end).await?;
            }
            return Ok(true);
        }
        let replace = move |record: &mut LeaseRecord| {
            (record.key, record.expires_at) = (Some(KEY_PREFIX.to_owned()), now);
        };
        self.destroy_unforked(&self.update(&record.id, replace).await?).await;
        Ok(false)
    }

    async fn frozen(&self, record: &LeaseRecord) -> Result<Option<Sandbox>> {
        if record.state != LeaseState::Snapshot {
            return Ok(None);
        }
        let is_whole = |it: &Sandbox| !matches!(it.status, Status::Failed | Status::Deleting);
        Ok(self.sandbox_of(record).await?.filter(is_whole))
    }

    /// A snapshot's sandbox, with the lock that keeps it until a fork is on record.
    pub(super) async fn hold_snapshot(
        &self,
        id: Option<&str>,
    ) -> Result<Option<(StoreLock, Sandbox)>> {
        let Some(id) = id else { return Ok(None) };
        let Some(seen) = self.get(id).await? else { return Ok(None) };
        let lock = self.lock_lease(&seen, LEASE_TIMEOUT).await?;
        let Some(record) = self.get(id).await? else { return Ok(None) };
        Ok(self.frozen(&record).await?.map(|sandbox| (lock, sandbox)))
    }

    pub(super) async fn freeze(&self, id: &str, sandbox: &Sandbox) -> Result<()> {
        let record = self.get_here(id).await?;
        if !record.is_snapshot() {
            return Err(Error::invalid(format!("lease {id} is not from `Leases::snapshot`")));
        }
        self.provider().stop(sandbox).await?;
        let bytes = self.provider().snapshot(sandbox).await?;
        let end = self.now() + self.settings.parked_ttl;
        self.provider().renew(sandbox, &record.sandbox_labels(end), end).await?;
        if let Some(hook) = &self.settings.hook {
            hook.release(sandbox).await?;
        }
        let freeze = move |record: &mut LeaseRecord| {
            // A stop may have cut its filling short.
            if record.check_wanted().is_ok() {
                (record.state, record.bytes) = (LeaseState::Snapshot, Some(bytes));
                record.expires_at = end;
            }
        };
        let record = self.update(id, freeze).await?;
        if record.state != LeaseState::Snapshot {
            return record.check_wanted();
        }
        record.warn_if_left(self.evict_snapshots().await);
        Ok(())
    }

    /// Destroys the least recently used snapshots that are past the limit and have no fork.
    async fn evict_snapshots(&self) -> Result<()> {
        let mut all = self.store().select(Query::All).await?;
        all.retain(|it| it.state == LeaseState::Snapshot && self.is_here(it));
        all.sort_by_key(|it| it.expires_at);
        let mut total = all.iter().filter_map(|it| it.bytes).fold(0, u64::saturating_add);
        for seen in all {
            if total > self.settings.snapshot_limit
                && let Some(_lock) = self.try_lock_lease(&seen.id).await?
                && self.destroy_unforked(&seen).await
            {
                total = total.saturating_sub(seen.bytes.unwrap_or(0));
            }
        }
        Ok(())
    }

    /// Says whether it is gone. One that stays is a later sweep's.
    async fn destroy_unforked(&self, record: &LeaseRecord) -> bool {
        let destroyed = self.destroy(record).await;
        let is_gone = destroyed.is_ok();
        if !destroyed.as_ref().is_err_and(|error| error.kind() == ErrorKind::Busy) {
            record.warn_if_left(destroyed);
        }
        is_gone
    }

    /// A lease whose sandbox needs this one's.
    pub(super) async fn fork_of(&self, record: &LeaseRecord) -> Result<Option<LeaseRecord>> {
        if !record.is_snapshot() {
            return Ok(None);
        }
        let mut all = self.store().select(Query::All).await?.into_iter();
        Ok(all.find(|it| it.fork_of.as_ref() == Some(&record.id)))
    }
}
