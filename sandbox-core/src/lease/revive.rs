//! Takes up an existing sandbox for a new holder. Callers have the lease's lock.

use tracing::Instrument;

use super::finalize::Processes;
use super::handle::Ready;
use super::{LeaseRecord, LeaseState, Leases, Origin, Replacement};
use crate::{Access, Error, ErrorKind, Result, Status};

impl Leases {
    /// Gives the sandbox, or why it must be replaced.
    pub(super) async fn revive(
        &self,
        record: LeaseRecord,
        access: &Access,
        take_over: impl FnOnce(&mut LeaseRecord) + Send + 'static,
    ) -> Result<Result<Ready, Replacement>> {
        match record.state {
            LeaseState::Creating => return Ok(Err(Replacement::Failed)),
            LeaseState::Destroying => return Ok(Err(Replacement::Vanished)),
            _ if record.is_expired(self.now()) => {
                return Ok(Err(Replacement::Expired));
            }
            _ => {}
        }
        let mut sandbox = match self.sandbox_of(&record).await? {
            Some(found) if found.status == Status::Failed => {
                return Ok(Err(Replacement::Failed));
            }
            Some(found) if found.status != Status::Deleting => found,
            _ => return Ok(Err(Replacement::Vanished)),
        };
        // Whether a holder may have left something running.
        let abandoned = record.state == LeaseState::Held && !record.is_unused;
        let earlier = record.clone();
        let renewed = self.deadline(self.settings.held_ttl, None);
        let hold = move |record: &mut LeaseRecord| {
            take_over(record);
            record.enter(LeaseState::Held);
            (record.holder_pid, record.stopped) = (std::process::id(), false);
            record.is_unused = false;
            record.expires_at = record.not_after.map_or(renewed, |end| end.min(renewed));
        };
        let record = self.update(&record.id, hold).await?;
        let wake = async {
            if abandoned {
                self.provider().stop(&sandbox).await?;
            }
            let survived = self.provider().wake(&sandbox).await?;
            let attachment = self.connect(&sandbox, record.holder(), access).await?;
            // Last, since it shortens a parked sandbox's timer, and an outage may follow.
            let labels = self.renew(&record, &sandbox, record.expires_at).await?;
            let record = self.get_here(&record.id).await?;
            record.check_wanted()?;
            sandbox.status = Status::Running;
            if self.provider().capabilities().relabels {
                sandbox.labels = labels;
            }
            let (origin, access) = (Origin::Reused(survived), access.clone());
            Ok::<_, Error>(Ready { record, sandbox, origin, access, attachment, locks: Vec::new() })
        };
        match wake.instrument(record.span()).await {
            Ok(ready) => Ok(Ok(ready)),
            Err(error)
                if error.kind() == ErrorKind::NotFound
                    && matches!(self.sandbox_of(&record).await, Ok(None)) =>
            {
                Ok(Err(Replacement::Vanished))
            }
            Err(error) => {
                let put_back = move |record: &mut LeaseRecord| {
                    (record.identity, record.labels) = (earlier.identity, earlier.labels);
                    (record.holder_pid, record.not_after) = (earlier.holder_pid, earlier.not_after);
                    record.stopped |= earlier.stopped;
                    record.is_unused = !abandoned;
                };
                // The caller started nothing, so what was parked may live on.
                let processes = if abandoned { Processes::End } else { Processes::Leave };
                let finalize = async {
                    self.finalize(&self.update(&record.id, put_back).await?, processes).await
                };
                record.warn_if_left(finalize.await);
                Err(error)
            }
        }
    }
}
