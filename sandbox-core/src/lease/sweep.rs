use std::time::SystemTime;

use futures::{StreamExt, stream};
use sandlease_naming::{Labels, OWNER_LABEL, Ownership, SandboxName};
use tokio::task::JoinHandle;
use tracing::Instrument;

use super::finalize::Processes;
use super::{Disposition, LeaseRecord, Leases, to_the_end};
use crate::{Error, LeaseId, Query, Result, Sandbox, Table};

/// So that one slow deletion does not hold up the rest.
const AT_ONCE: usize = 8;
/// When each place was last swept.
const SWEEPS: Table<SystemTime> = Table::new("sweep");

/// What a sweep did, or would do.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Sweep {
    /// The sandboxes it acted on.
    pub swept: Vec<Swept>,
    /// Leases that need a sweep by the provider of another place.
    pub elsewhere: Vec<LeaseRecord>,
    /// Why the provider's own listing could not be searched for sandboxes with no record.
    pub listing_error: Option<Error>,
}

impl Sweep {
    /// Whether it met no error.
    pub fn is_clean(&self) -> bool {
        self.listing_error.is_none() && self.swept.iter().all(|swept| swept.disposition.is_ok())
    }
}

/// One sandbox that was acted on.
#[derive(Debug)]
#[non_exhaustive]
pub struct Swept {
    /// Its lease's id.
    pub id: LeaseId,
    /// Its name.
    pub sandbox: SandboxName,
    /// What became of it. After an error it stays on record, to be tried again.
    pub disposition: Result<Disposition>,
}

impl Swept {
    pub(super) fn of(record: &LeaseRecord, disposition: Result<Disposition>) -> Self {
        Self { id: record.id.clone(), sandbox: record.sandbox.clone(), disposition }
    }
}

#[derive(Clone, Copy, Eq, PartialEq)]
enum Mode {
    Act,
    Plan,
}

impl Leases {
    /// Tidies up after dead holders, destroys what has expired, and tries unconfirmed deletions
    /// again. It also destroys sandboxes that carry our owner label, have no record and are past
    /// their expiry label. It never touches a lease that is held, and gives unsaved work to the
    /// [saver](Self::set_saver) first. It goes on if the future is dropped.
    ///
    /// # Errors
    /// If the store cannot be read. A failure with one sandbox is in the report.
    pub async fn sweep(&self) -> Result<Sweep> {
        let leases = self.clone();
        to_the_end(async move { leases.sweep_or_plan(Mode::Act).await }).await
    }

    /// What [`sweep`](Self::sweep) would do now. It changes nothing.
    ///
    /// # Errors
    /// If the store cannot be read.
    pub async fn plan_sweep(&self) -> Result<Sweep> {
        self.sweep_or_plan(Mode::Plan).await
    }

    pub(super) async fn sweep_now_and_then(&self) -> Option<JoinHandle<()>> {
        let (every, place, now) =
            (self.settings.sweep_interval?, self.place().to_string(), self.now());
        let claim = self.store().write(move |documents| {
            // A clock that was set back must not put sweeps off until it catches up.
            let gap = |last| now.duration_since(last).unwrap_or_else(|back| back.duration());
            if SWEEPS.get(documents, &place)?.is_some_and(|last| gap(last) < every) {
                return Ok(false);
            }
            SWEEPS.put(documents, &place, &now).map(|()| true)
        });
        claim.await.ok()?.then(|| tokio::spawn(self.clone().sweep_unasked()))
    }

    async fn sweep_unasked(self) {
        match self.sweep_or_plan(Mode::Act).await {
            Ok(sweep) => {
                let failed = sweep.swept.into_iter().filter_map(|swept| swept.disposition.err());
                for error in failed.chain(sweep.listing_error) {
                    tracing::warn!(%error, "a sweep left work for the next one");
                }
            }
            Err(error) => tracing::warn!(%error, "a sweep failed"),
        }
        let saver = self.saver.lock().clone();
        if let Some(saver) = saver {
            saver.tidy(&self).await;
        }
    }

    async fn sweep_or_plan(&self, mode: Mode) -> Result<Sweep> {
        let due = self.store().select(Query::Due(self.now())).await?;
        let (here, elsewhere): (Vec<_>, Vec<_>) =
            due.into_iter().partition(|record| self.is_here(record));
        let mut sweep = Sweep::default();
        for record in elsewhere {
            if self.try_lock_lease(&record.id).await?.is_some() {
                sweep.elsewhere.push(record);
            }
        }
        // Saving work takes space, so it comes after all that frees some.
        let (with_work, without): (Vec<_>, Vec<_>) =
            here.into_iter().partition(|record| self.unsaved_run(record).is_some());
        // A snapshot can go only after its forks.
        let (snapshots, without) = without.into_iter().partition(LeaseRecord::is_snapshot);
        for records in [without, with_work, snapshots] {
            let recorded = stream::iter(records).map(|record| async move {
                let disposition = self.sweep_record(&record.id, mode).instrument(record.span());
                Some(Swept::of(&record, disposition.await.transpose()?))
            });
            let swept: Vec<_> = recorded.buffered(AT_ONCE).collect().await;
            sweep.swept.extend(swept.into_iter().flatten());
        }

        let ours = Labels::from([(OWNER_LABEL.to_owned(), self.settings.owner.clone())]);
        let listed = self.provider().list(&ours).await;
        sweep.listing_error = listed.as_ref().err().cloned();
        for sandbox in listed.unwrap_or_default() {
            let Some(id) = self.expired_lease_of(&sandbox) else { continue };
            if let Some(disposition) = self.sweep_orphan(&id, &sandbox, mode).await.transpose() {
                sweep.swept.push(Swept { id: id.into(), sandbox: sandbox.name, disposition });
            }
        }
        if mode == Mode::Act {
            self.store().tidy().await;
        }
        Ok(sweep)
    }

    async fn sweep_record(&self, id: &str, mode: Mode) -> Result<Option<Disposition>> {
        let Some(_lock) = self.try_lock_lease(id).await? else { return Ok(None) };
        // Read again: its holder may have released it since the listing.
        let due = |record: &LeaseRecord| Query::Due(self.now()).matches(record);
        let Some(record) = self.get(id).await?.filter(due) else { return Ok(None) };
        if self.fork_of(&record).await?.is_some() {
            return Ok(None);
        }
        match mode {
            Mode::Act => match self.rescue(&record).await? {
                None => self.finalize(&record, Processes::End).await.map(Some),
                rescued => Ok(rescued),
            },
            Mode::Plan => Ok(Some(self.disposition(&record))),
        }
    }

    /// Another store may share our owner label, so only the expiry label can condemn a sandbox.
    fn expired_lease_of(&self, sandbox: &Sandbox) -> Option<String> {
        Ownership::from_labels(&sandbox.labels)
            .filter(|found| found.owner == self.settings.owner && found.expires_at <= self.now())
            .map(|found| found.lease)
    }

    async fn sweep_orphan(
        &self,
        id: &str,
        listed: &Sandbox,
        mode: Mode,
    ) -> Result<Option<Disposition>> {
        if self.get(id).await?.is_some() {
            return Ok(None);
        }
        // Look again: it may have been renewed since the listing.
        let found = self.provider().inspect(&listed.name).await?;
        let expired = |found: &Sandbox| self.expired_lease_of(found).as_deref() == Some(id);
        let Some(sandbox) = found.filter(expired) else { return Ok(None) };
        if mode == Mode::Act {
            self.destroy_sandbox(&sandbox).await?;
        }
        Ok(Some(Disposition::Destroyed))
    }
}
