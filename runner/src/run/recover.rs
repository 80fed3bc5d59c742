//! Gets a run's changes, from its sandbox if they are still there.

use sandlease_sandbox_core::{self as core, Access, LeaseRecord, LeaseState, RunId};

use super::{Runner, Stage};
use crate::ChangeSet;
use crate::error::{Result, blocking};

impl Runner {
    /// A run's change set. If the run was killed, or its changes could not be exported, this
    /// fetches them from its sandbox first. An incomplete set is given as it was saved.
    ///
    /// # Errors
    /// [`NotFound`](crate::ErrorKind::NotFound) if there is no such run, and
    /// [`Sandbox`](crate::ErrorKind::Sandbox) if it is still in progress or its sandbox is gone.
    pub async fn changes(&self, run_id: impl Into<RunId>) -> Result<ChangeSet> {
        let run_id = &run_id.into();
        let saved = self.load(run_id).await;
        let Some(record) = self.lease_with(run_id).await? else { return saved };
        // A later holder of the run id may have worked on after the set was saved.
        if record.state != LeaseState::Held && saved.as_ref().is_ok_and(ChangeSet::is_incomplete) {
            return saved;
        }
        match (self.fetch_from(&record, run_id).await, saved) {
            (Err(error), Ok(saved)) if error.sandbox_kind() != Some(core::ErrorKind::Busy) => {
                tracing::warn!("these are the changes as they were last saved, since {error}");
                Ok(saved)
            }
            (fetched, _) => fetched,
        }
    }

    /// As [`changes`](Self::changes), but it also fetches an incomplete set again, within this
    /// runner's [limits](crate::ChangeStore::with_limits).
    ///
    /// # Errors
    /// As [`changes`](Self::changes).
    pub async fn fetch_changes(&self, run_id: impl Into<RunId>) -> Result<ChangeSet> {
        let run_id = &run_id.into();
        match self.lease_with(run_id).await? {
            Some(record) => self.fetch_from(&record, run_id).await,
            None => self.load(run_id).await,
        }
    }

    async fn fetch_from(&self, record: &LeaseRecord, run_id: &RunId) -> Result<ChangeSet> {
        let lease = self.leases.resume(&record.id, Access::default()).await?;
        let (stage, recorder) = (Stage::Unsaved { may_stay: true }, self.records.reopen(run_id));
        Ok(self.leave(lease, run_id, stage, &recorder).await?.changes)
    }

    pub(super) async fn load(&self, run_id: &str) -> Result<ChangeSet> {
        let (store, records, id) = (self.changes.clone(), self.records.clone(), run_id.to_owned());
        blocking(move || {
            if store.contains(&id) || records.get(&id).is_err() {
                return Ok(store.load(&id)?);
            }
            let what = format!("run {id:?} has no changes: it saved none, or they were removed");
            Err(crate::Error::new(crate::ErrorKind::NotFound, what + "; read its record"))
        })
        .await
    }
}
