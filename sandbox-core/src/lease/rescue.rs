//! Saves the work in a sandbox that nobody holds, before the sandbox can expire.

use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;

use super::finalize::Processes;
use super::{Disposition, Lease, LeaseRecord, LeaseState, Leases};
use crate::{Access, Error, ErrorKind, Result};

/// Brings work out of a sandbox, for [`Leases::set_saver`].
#[async_trait]
pub trait Saver: fmt::Debug + Send + Sync + 'static {
    /// Saves the changes that `run` left in the lease's sandbox.
    ///
    /// # Errors
    /// Unless all of them were saved.
    async fn save(&self, lease: &Lease, run: &str) -> Result<()>;

    /// Drops what it keeps for leases that are gone. It is called after an acquire's own sweep.
    async fn tidy(&self, _leases: &Leases) {}
}

impl Leases {
    /// From now on, here and in every clone, `saver` gets each lease with changes inside whose
    /// holder has died or that has expired. An expired sandbox is destroyed only once they are
    /// saved, or at its caller's own expiry. This replaces any earlier saver.
    pub fn set_saver(&self, saver: impl Saver) {
        *self.saver.lock() = Some(Arc::new(saver));
    }

    /// The run whose work may be fetched even if the lease has expired.
    pub(super) fn unsaved_run(&self, record: &LeaseRecord) -> Option<String> {
        let exists = !matches!(record.state, LeaseState::Creating | LeaseState::Destroying);
        let is_in_time = record.not_after.is_none_or(|end| self.now() < end);
        record.unsaved_run.clone().map(String::from).filter(|_| exists && is_in_time)
    }

    /// Settles a lease that has unsaved work, and leaves any other alone. Callers have its lock.
    pub(super) async fn rescue(&self, record: &LeaseRecord) -> Result<Option<Disposition>> {
        let saver = self.saver.lock().clone();
        let Some((saver, run)) = saver.zip(self.unsaved_run(record)) else { return Ok(None) };
        let is_expired = record.is_expired(self.now());
        // A held lease does not expire, so whatever fails from here on, it is renewed.
        let held = self.update(&record.id, |record| record.enter(LeaseState::Held)).await?;
        let (saved, disposition) =
            match self.revive(held.clone(), &Access::default(), |_| {}).await? {
                Ok(ready) => {
                    let lease = Lease::start(self.clone(), ready, None);
                    let saved = saver.save(&lease, &run).await.map_err(|error| error.to_string());
                    if saved.is_ok() && is_expired {
                        return lease.discard().await.map(Some);
                    }
                    // Its run may yet be taken up again.
                    let marked = lease.mark_unsaved(&run).await;
                    (saved, marked.and(lease.release().await)?)
                }
                Err(why) => (Err(why.to_string()), self.finalize(&held, Processes::End).await?),
            };
        let Some(why) = saved.err().filter(|_| disposition != Disposition::Destroyed) else {
            return Ok(Some(disposition));
        };
        let message = format!(
            "the sandbox is kept, as not all changes of run {run:?} could be saved ({why}); fetch \
             them, or remove lease {} to give them up",
            record.id
        );
        if is_expired {
            return Err(Error::new(ErrorKind::Unavailable, message));
        }
        tracing::warn!("{message}");
        Ok(Some(disposition))
    }
}
