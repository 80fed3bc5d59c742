//! One process's view of the store and the provider: faulty, and dead after a crash.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime};

use sandlease_sandbox_core::faults::{Fault, FaultyProvider};
use sandlease_sandbox_core::*;

use super::world::{DAY, Sabotage, Shared};

#[derive(Clone, Debug)]
pub(crate) struct Process {
    pub(crate) leases: Leases,
    pub(crate) incarnation: Incarnation,
}

#[derive(Clone, Debug)]
pub(crate) struct Incarnation {
    shared: Arc<Shared>,
    crashed: Arc<AtomicBool>,
}

impl Process {
    pub(crate) fn start(shared: &Arc<Shared>) -> Self {
        let incarnation = Incarnation { shared: shared.clone(), crashed: Arc::default() };
        let (plan, clock) = (incarnation.clone(), shared.clone());
        let provider =
            FaultyProvider::new(Arc::new(Watched(shared.clone())), move |_, _| plan.fault());
        let leases = Leases::builder(Arc::new(provider), Arc::new(incarnation.clone()));
        let leases = leases.with_snapshot_limit(shared.snapshot_limit);
        Self { leases: leases.with_clock(move || clock.now()).build().unwrap(), incarnation }
    }
}

impl Incarnation {
    /// From now on none of its calls reaches anything, so its tasks unwind and free its locks.
    pub(crate) fn crash(&self) {
        self.crashed.store(true, Relaxed);
    }

    pub(crate) fn has_crashed(&self) -> bool {
        self.crashed.load(Relaxed)
    }

    fn fault(&self) -> Option<Fault> {
        let fail = Some(Fault::Fail(ErrorKind::Unavailable));
        let rate = self.shared.faults_per_thousand.load(Relaxed);
        if self.shared.roll(5000) < rate {
            self.crash();
        }
        if self.has_crashed() || self.shared.roll(1000) < rate {
            return fail;
        }
        (self.shared.roll(3) == 0).then(|| Fault::Delay(Duration::from_millis(self.shared.roll(4))))
    }

    async fn around<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let strike = async || match self.fault() {
            Some(fault) => fault.strike("the store").await,
            None => Ok(()),
        };
        strike().await?;
        let done = work.await;
        strike().await?;
        done
    }
}

#[async_trait]
impl LeaseStore for Incarnation {
    fn id(&self) -> &str {
        self.shared.store.id()
    }

    async fn insert(&self, record: &LeaseRecord) -> Result<()> {
        self.shared.number(&record.sandbox);
        self.around(self.shared.store.insert(record)).await
    }

    async fn update(&self, id: &str, change: RecordEdit) -> Result<Option<LeaseRecord>> {
        self.around(self.shared.store.update(id, change)).await
    }

    async fn remove(&self, id: &str) -> Result<()> {
        self.around(self.shared.store.remove(id)).await
    }

    async fn select(&self, query: Query) -> Result<Vec<LeaseRecord>> {
        if self.shared.sabotage == Sabotage::SweepsSeeNothing && matches!(query, Query::Due(_)) {
            return Ok(Vec::new());
        }
        let mut records = self.around(self.shared.store.select(query)).await?;
        records.sort_by_key(|record| self.shared.number(&record.sandbox));
        let now = self.shared.now();
        for record in records.iter_mut().filter(|it| it.is_snapshot() || it.fork_of.is_some()) {
            match (self.shared.sabotage, record.is_snapshot()) {
                (Sabotage::ForksAreUnseen, _) => record.fork_of = None,
                (Sabotage::SizesAreUnseen, _) => record.bytes = None,
                (Sabotage::SnapshotsLookWhole, true) => record.state = LeaseState::Snapshot,
                (Sabotage::SnapshotsLookNew, true) => record.created_at = now,
                (Sabotage::SnapshotsLookUsed, true) => record.expires_at = now + DAY,
                (Sabotage::SnapshotsLookUnused, true) => record.expires_at = now,
                _ => {}
            }
        }
        Ok(records)
    }

    async fn transact(&self, work: Transaction) -> Result<()> {
        self.around(self.shared.store.transact(work)).await
    }

    async fn try_lock(&self, name: &str) -> Result<Option<StoreLock>> {
        if let Some(Fault::Fail(kind)) = self.fault() {
            return Err(Error::new(kind, "a fault was injected at a lock"));
        }
        match self.shared.sabotage {
            Sabotage::LocksNeverExclude => Ok(Some(Box::new(()))),
            _ => self.shared.store.try_lock(name).await,
        }
    }
}

/// Shows the world each call that would end work or lose files.
#[derive(Debug)]
struct Watched(Arc<Shared>);

#[async_trait]
impl SandboxProvider for Watched {
    fn capabilities(&self) -> &Capabilities {
        self.0.provider.capabilities()
    }

    async fn create(&self, new: &NewSandbox) -> Result<Sandbox> {
        new.fork_of.iter().for_each(|snapshot| self.0.saw_fork_of(snapshot));
        self.0.provider.create(new).await
    }

    async fn snapshot(&self, sandbox: &Sandbox) -> Result<u64> {
        self.0.provider.snapshot(sandbox).await.inspect(|_| self.0.saw_freeze(sandbox))
    }

    async fn inspect(&self, name: &SandboxName) -> Result<Option<Sandbox>> {
        self.0.provider.inspect(name).await
    }

    async fn list(&self, labels: &Labels) -> Result<Vec<Sandbox>> {
        let mut listed = self.0.provider.list(labels).await?;
        listed.sort_by_key(|sandbox| self.0.number(&sandbox.name));
        Ok(listed)
    }

    async fn set_egress(&self, sandbox: &Sandbox, access: &Access) -> Result<()> {
        self.0.provider.set_egress(sandbox, access).await
    }

    async fn exec(&self, sandbox: &Sandbox, command: Command) -> Result<Execution> {
        self.0.provider.exec(sandbox, command).await
    }

    async fn stop(&self, sandbox: &Sandbox) -> Result<()> {
        self.0.check_may_disturb(sandbox);
        self.0.saw_stop(sandbox);
        self.0.provider.stop(sandbox).await
    }

    async fn park(&self, sandbox: &Sandbox) -> Result<()> {
        self.0.check_may_disturb(sandbox);
        self.0.provider.park(sandbox).await
    }

    async fn wake(&self, sandbox: &Sandbox) -> Result<Persistence> {
        self.0.saw_wake(sandbox);
        self.0.provider.wake(sandbox).await
    }

    async fn renew(&self, sandbox: &Sandbox, labels: &Labels, deadline: SystemTime) -> Result<()> {
        self.0.check_timer(sandbox, deadline);
        self.0.saw_renewal(sandbox, deadline);
        self.0.provider.renew(sandbox, labels, deadline).await
    }

    async fn destroy(&self, sandbox: &Sandbox) -> Result<()> {
        self.0.check_may_destroy(sandbox);
        self.0.saw_destroy(sandbox).await;
        self.0.provider.destroy(sandbox).await
    }
}
