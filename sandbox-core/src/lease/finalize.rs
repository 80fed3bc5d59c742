//! What becomes of a lease that nobody holds any more. Callers have the lease's lock.

use serde::Serialize;

use super::{LeaseRecord, LeaseState, Leases};
use crate::{Access, Error, ErrorKind, Persistence, Result, Sandbox, Status};

/// What became of a sandbox when its lease ended.
#[derive(Clone, Copy, Debug, Eq, PartialEq, Serialize, strum::Display)]
#[strum(serialize_all = "snake_case")]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Disposition {
    /// It waits for the same reuse key.
    Parked,
    /// It is stopped and kept, as it holds work that was not exported.
    Kept,
    /// It is gone, and its provider confirmed that.
    Destroyed,
}

/// Whether the last holder's processes may go on in a parked sandbox.
#[derive(Clone, Copy, Eq, PartialEq)]
pub(super) enum Processes {
    Leave,
    End,
}

pub(super) fn condemn(record: &mut LeaseRecord) {
    record.state = LeaseState::Destroying;
}

impl Leases {
    pub(super) fn disposition(&self, record: &LeaseRecord) -> Disposition {
        match record.state {
            LeaseState::Creating | LeaseState::Destroying => Disposition::Destroyed,
            _ if record.is_expired(self.now()) => Disposition::Destroyed,
            _ if record.is_snapshot() => Disposition::Destroyed,
            _ if record.key.is_some() => Disposition::Parked,
            _ if record.has_work_to_keep() => Disposition::Kept,
            _ => Disposition::Destroyed,
        }
    }

    /// On an error the record stays as it is, so the next sweep or acquire tries again.
    pub(super) async fn finalize(
        &self,
        record: &LeaseRecord,
        processes: Processes,
    ) -> Result<Disposition> {
        let disposition = self.disposition(record);
        if disposition == Disposition::Destroyed {
            return self.destroy(record).await;
        }
        let Some(sandbox) = self.sandbox_of(record).await? else {
            return self.destroy(record).await;
        };
        let disposition = match sandbox.status {
            Status::Failed if record.has_work_to_keep() => Disposition::Kept,
            Status::Failed | Status::Deleting => return self.destroy(record).await,
            _ => disposition,
        };
        let (state, ttl) = match disposition {
            Disposition::Parked => (LeaseState::Parked, self.settings.parked_ttl),
            _ => (LeaseState::Kept, self.settings.kept_ttl),
        };
        // First, so that a service's timer does not delete the work if the rest fails.
        let expires_at = self.deadline(ttl, record.not_after);
        self.provider().renew(&sandbox, &record.sandbox_labels(expires_at), expires_at).await?;
        if let Some(hook) = &self.settings.hook {
            hook.release(&sandbox).await?;
        }
        if sandbox.status != Status::Failed {
            let ends = (processes == Processes::End && !record.is_unused)
                || disposition == Disposition::Kept;
            if ends {
                self.provider().stop(&sandbox).await?;
            }
            // Neither processes that live on nor a service's approvals may keep this holder's hosts.
            let capabilities = self.provider().capabilities();
            let lives_on = !ends && capabilities.parking == Persistence::Processes;
            if capabilities.egress_rules && (lives_on || self.provider().approvals().is_some()) {
                match self.provider().set_egress(&sandbox, &Access::default()).await {
                    // Nothing runs in it, and its next holder sets the hosts anew.
                    Err(error) if ends => tracing::warn!(%error, "its hosts are left as they were"),
                    closed => closed?,
                }
            }
            self.provider().park(&sandbox).await?;
        }
        let set_aside = move |record: &mut LeaseRecord| {
            record.enter(state);
            record.expires_at = expires_at;
            record.key.take_if(|_| state == LeaseState::Kept);
        };
        let record = self.update(&record.id, set_aside).await?;
        if record.state == LeaseState::Destroying {
            return self.destroy(&record).await;
        }
        Ok(disposition)
    }

    pub(super) async fn destroy(&self, record: &LeaseRecord) -> Result<Disposition> {
        if let Some(fork) = self.fork_of(record).await? {
            let message =
                format!("snapshot {} is in use by lease {}; remove that first", record.id, fork.id);
            return Err(Error::new(ErrorKind::Busy, message));
        }
        // First on record, so that a half-deleted sandbox is never reused, and so that nothing
        // is deleted while the store cannot be written.
        let record = self.update(&record.id, condemn).await?;
        if let Some(sandbox) = self.sandbox_of(&record).await? {
            self.destroy_sandbox(&sandbox).await?;
        } else if let Some(id) = &record.sandbox_id {
            self.forget(id).await?;
        } else if let Ok(age) = self.now().duration_since(record.created_at)
            && let Some(wait) = self.provider().capabilities().create_lag.checked_sub(age)
            && !wait.is_zero()
        {
            let (name, seconds) = (&record.sandbox, wait.as_secs() + 1);
            let message =
                format!("sandbox {name} may yet appear; sweep again in {seconds} seconds");
            return Err(Error::new(ErrorKind::Unavailable, message));
        }
        self.store().remove(&record.id).await?;
        Ok(Disposition::Destroyed)
    }

    pub(super) async fn destroy_sandbox(&self, sandbox: &Sandbox) -> Result<()> {
        crate::remote::destroy(&**self.provider(), sandbox).await?;
        tracing::info!(sandbox = %sandbox.name, "destroyed");
        self.forget(&sandbox.id).await
    }

    async fn forget(&self, sandbox_id: &str) -> Result<()> {
        let Some(hook) = &self.settings.hook else { return Ok(()) };
        hook.forget(sandbox_id).await
    }
}
