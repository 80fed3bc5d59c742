//! Removes what the host kept for leases that are gone.

use std::collections::HashSet;

use sandlease_sandbox_core::LeaseId;

use crate::error::{Error, Result, blocking};
use crate::set::{ChangeStore, children, remove};

impl ChangeStore {
    /// Removes the baselines and half-written files of leases that are no longer on record, and
    /// says of how many leases. Change sets stay.
    ///
    /// `on_record` must list the ids of all leases that use this store. It is called after the
    /// candidates are listed, so a lease that starts meanwhile is never mistaken for a dead one.
    ///
    /// # Errors
    /// The error of `on_record`, with nothing removed, or [`Storage`](crate::ErrorKind::Storage).
    pub async fn tidy<F, E>(&self, on_record: impl FnOnce() -> F) -> Result<usize>
    where
        F: Future<Output = Result<Vec<LeaseId>, E>>,
        Error: From<E>,
    {
        let leases = self.folder.join("leases");
        let mut dead = blocking(move || children(&leases)).await?;
        let live: HashSet<_> = on_record().await?.iter().map(|id| self.lease_folder(id)).collect();
        dead.retain(|folder| !live.contains(folder));
        let store = self.clone();
        blocking(move || {
            dead.iter().try_for_each(|folder| remove(folder))?;
            // A cache that earlier releases kept.
            remove(&store.folder.join("packs"))?;
            store.tidy_deliveries()?;
            store.tidy_pins()?;
            store.pool().tidy();
            Ok(dead.len())
        })
        .await
    }
}
