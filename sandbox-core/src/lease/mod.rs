//! Leases: who may use a sandbox, for how long, and what becomes of it afterwards.
//!
//! Three locks order everything. A holder takes its run's lock, its key's lock and its lease's
//! lock, in that order. A sweep takes only the lease's, so a busy key always means a real holder.
//! Only whoever has a lease's lock removes its record, or puts a fork of it on record.

mod acquire;
mod finalize;
mod handle;
mod hook;
mod locks;
mod operate;
mod record;
mod request;
mod rescue;
mod revive;
mod snapshot;
mod sweep;

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, SystemTime};

pub use finalize::Disposition;
pub use handle::{Lease, Origin, Replacement};
pub use hook::EgressHook;
use parking_lot::Mutex;
pub use record::{LeaseRecord, LeaseState};
pub use request::{LeaseRequest, Reuse};
pub use rescue::Saver;
use sandlease_naming::{Labels, Namer};
pub use snapshot::Snapshot;
pub use sweep::{Sweep, Swept};
use tracing::Instrument;

use self::locks::{GLANCE, LEASE_TIMEOUT};
use crate::{Error, ErrorKind, LeaseStore, Place, Query, Result, Sandbox, SandboxProvider, joined};

const DAY: Duration = Duration::from_secs(24 * 3600);
const MAX_TTL: Duration = Duration::from_secs(3650 * DAY.as_secs());
const MAX_OWNER_BYTES: usize = 253;

/// Hands out sandboxes of one provider, and sees that each is reused or destroyed.
///
/// Clones are cheap and share their state. Any number of processes may share one store.
/// The [front page](crate#the-life-of-a-lease) states the flow, the guarantees and the assumptions.
#[derive(Clone, Debug)]
pub struct Leases {
    settings: Arc<LeasesBuilder>,
    /// The lease that each run holds in this process, so that a repeated acquire finds it.
    runs: Arc<Mutex<HashMap<String, Weak<handle::RunSlot>>>>,
    saver: Arc<Mutex<Option<Arc<dyn Saver>>>>,
}

/// Sets up [`Leases`].
#[derive(derive_more::Debug, derive_setters::Setters)]
#[setters(prefix = "with_", generate = false)]
#[must_use]
pub struct LeasesBuilder {
    provider: Arc<dyn SandboxProvider>,
    store: Arc<dyn LeaseStore>,
    hook: Option<Arc<dyn EgressHook>>,
    #[debug(skip)]
    clock: Box<dyn Fn() -> SystemTime + Send + Sync>,
    /// Labels sandboxes with this owner in place of the store's id, so that a caller whose store
    /// was lost, such as a CI job, can still sweep them once they expire.
    #[setters(generate, into)]
    owner: String,
    /// Starts names with this in place of `pc`.
    #[setters(generate, into, strip_option)]
    name_prefix: Option<String>,
    /// The most bytes that snapshots take together; 32 GiB by default. Past it the least recently
    /// used go, except for the newest and those in use.
    #[setters(generate)]
    snapshot_limit: u64,
    /// How far ahead a held sandbox's deadline is kept; one hour by default. Where the service
    /// has a timer, this is how long a sandbox with no work inside outlives a holder that died.
    #[setters(generate)]
    held_ttl: Duration,
    /// How long a parked sandbox waits for its key, and a snapshot for a fork; seven days by default.
    #[setters(generate)]
    parked_ttl: Duration,
    /// How long a sandbox with unfetched work is kept; three days by default.
    #[setters(generate)]
    kept_ttl: Duration,
    /// How often an acquire also sweeps, across all processes; ten minutes by default.
    #[setters(generate)]
    sweep_interval: Option<Duration>,
}

impl Leases {
    /// Leases with the default times to live, owned by the store's own id.
    pub fn new(provider: Arc<dyn SandboxProvider>, store: Arc<dyn LeaseStore>) -> Self {
        Self::builder(provider, store).finish()
    }

    /// Leases with other settings.
    pub fn builder(
        provider: Arc<dyn SandboxProvider>,
        store: Arc<dyn LeaseStore>,
    ) -> LeasesBuilder {
        LeasesBuilder {
            owner: store.id().to_owned(),
            provider,
            store,
            hook: None,
            clock: Box::new(SystemTime::now),
            name_prefix: None,
            snapshot_limit: 32 << 30,
            held_ttl: Duration::from_secs(3600),
            parked_ttl: 7 * DAY,
            kept_ttl: 3 * DAY,
            sweep_interval: Some(Duration::from_secs(600)),
        }
    }

    /// The owner label of the sandboxes that it makes.
    pub fn owner(&self) -> &str {
        &self.settings.owner
    }

    /// The store that they are recorded in.
    pub fn store(&self) -> &Arc<dyn LeaseStore> {
        &self.settings.store
    }

    /// The provider whose sandboxes these are.
    pub fn provider(&self) -> &Arc<dyn SandboxProvider> {
        &self.settings.provider
    }
}

impl LeasesBuilder {
    /// Has `hook` set each holder's host rules, so that its grants apply.
    pub fn with_egress_hook(mut self, hook: impl EgressHook) -> Self {
        self.hook = Some(Arc::new(hook));
        self
    }

    /// Reads the time from `clock`, so that a test can make leases expire.
    pub fn with_clock(mut self, clock: impl Fn() -> SystemTime + Send + Sync + 'static) -> Self {
        self.clock = Box::new(clock);
        self
    }

    /// Checks the settings.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidInput`] for an owner that cannot be a label, a prefix that cannot start
    /// a name, or a time to live outside one second to ten years.
    pub fn build(self) -> Result<Leases> {
        let Self { ref owner, held_ttl, parked_ttl, kept_ttl, .. } = self;
        if !(1..=MAX_OWNER_BYTES).contains(&owner.len()) || owner.contains(char::is_control) {
            return Err(Error::invalid(format!(
                "an owner has from 1 to {MAX_OWNER_BYTES} bytes and no control characters"
            )));
        }
        let allowed = Duration::from_secs(1)..=MAX_TTL;
        if ![held_ttl, parked_ttl, kept_ttl].iter().all(|ttl| allowed.contains(ttl)) {
            return Err(Error::invalid("a sandbox's time to live is from one second to ten years"));
        }
        self.namer()?;
        Ok(self.finish())
    }

    fn finish(self) -> Leases {
        Leases { settings: Arc::new(self), runs: Arc::default(), saver: Arc::default() }
    }

    fn namer(&self) -> Result<Namer> {
        let namer = Namer::new(&self.owner, self.provider.capabilities().name_rule);
        let Some(prefix) = &self.name_prefix else { return Ok(namer) };
        Ok(namer.with_prefix(prefix)?)
    }
}

impl Leases {
    fn now(&self) -> SystemTime {
        (self.settings.clock)()
    }

    fn place(&self) -> &Place {
        &self.provider().capabilities().place
    }

    fn is_here(&self, record: &LeaseRecord) -> bool {
        record.place == *self.place()
    }

    fn deadline(&self, ttl: Duration, not_after: Option<SystemTime>) -> SystemTime {
        let deadline = self.now() + ttl;
        not_after.map_or(deadline, |end| end.min(deadline))
    }

    /// Moves a held sandbox's deadline, and gives its new labels. One with work inside then outlasts
    /// its holder as a kept one would, though nothing sweeps.
    async fn renew(
        &self,
        record: &LeaseRecord,
        sandbox: &Sandbox,
        to: SystemTime,
    ) -> Result<Labels> {
        if !record.has_work_to_keep() {
            let labels = record.sandbox_labels(to);
            return self.provider().renew(sandbox, &labels, to).await.map(|()| labels);
        }
        let end = self.deadline(self.settings.held_ttl + self.settings.kept_ttl, record.not_after);
        let labels = record.sandbox_labels(end);
        self.provider().renew_keeping(sandbox, &labels, to, end).await.map(|()| labels)
    }

    /// Whether another store's sweep may act on an expiry label that we cannot move.
    fn is_bound_by_label(&self) -> bool {
        !self.provider().capabilities().relabels && self.settings.owner != self.store().id()
    }

    /// A lease's sandbox as its provider sees it now, or `None` if it is gone or in another place.
    ///
    /// # Errors
    /// If the provider cannot tell.
    pub async fn sandbox_of(&self, record: &LeaseRecord) -> Result<Option<Sandbox>> {
        if !self.is_here(record) {
            return Ok(None);
        }
        let found = self.provider().inspect(&record.sandbox).await?;
        Ok(found.filter(|sandbox| record.owns(sandbox)))
    }

    async fn get_here(&self, id: &str) -> Result<LeaseRecord> {
        let record = self.get(id).await?.ok_or_else(|| no_such_lease(id))?;
        if !self.is_here(&record) {
            let (there, here) = (&record.place, self.place());
            let message =
                format!("lease {id} is on {there}, not on {here}; use that provider's settings");
            return Err(Error::invalid(message));
        }
        Ok(record)
    }

    async fn get(&self, id: &str) -> Result<Option<LeaseRecord>> {
        Ok(self.store().select(Query::Id(id.into())).await?.pop())
    }

    async fn update(
        &self,
        id: &str,
        change: impl FnOnce(&mut LeaseRecord) + Send + 'static,
    ) -> Result<LeaseRecord> {
        self.store().update(id, Box::new(change)).await?.ok_or_else(|| no_such_lease(id))
    }
}

fn no_such_lease(id: &str) -> Error {
    Error::new(ErrorKind::NotFound, format!("there is no lease {id:?}; list them to see their ids"))
}

/// Runs `work` to its end even if the caller stops waiting, so that it never ends half done.
async fn to_the_end<T: Send + 'static>(
    work: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    joined(tokio::spawn(work.in_current_span())).await?
}
