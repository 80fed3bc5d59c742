//! Each promise of leases, one at a time, on the in-memory provider and a paused clock.
#![cfg(unix)]
#![allow(clippy::unwrap_used)]

mod cleanup;
#[cfg(target_os = "linux")]
mod durable;
mod hosts;
mod model;
mod rescue;
mod reuse;
#[cfg(target_os = "linux")]
mod signals;
mod snapshots;
#[cfg(feature = "sqlite")]
mod sqlite;

use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use sandlease_sandbox_core::faults::{Call, Fault, FaultyProvider, Moment};
use sandlease_sandbox_core::*;

const DAY: Duration = Duration::from_secs(24 * 3600);
const FAIL: Fault = Fault::Fail(ErrorKind::Unavailable);

#[derive(Clone)]
struct Bench {
    provider: Arc<MemoryProvider>,
    store: Arc<dyn LeaseStore>,
    faults: Arc<Mutex<Vec<(Call, Moment, Fault)>>>,
    calls: Arc<Mutex<Vec<Call>>>,
    start: tokio::time::Instant,
}

impl Bench {
    fn new() -> Self {
        Self {
            provider: Arc::default(),
            store: Arc::new(MemoryStore::new().unwrap()),
            faults: Arc::default(),
            calls: Arc::default(),
            start: tokio::time::Instant::now(),
        }
    }

    fn now(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + 20_000 * DAY + self.start.elapsed()
    }

    fn builder(&self) -> LeasesBuilder {
        let (bench, clock) = (self.clone(), self.clone());
        let provider = FaultyProvider::new(self.provider.clone(), move |call, moment| {
            bench.calls.lock().unwrap().extend((moment == Moment::Before).then_some(call));
            let mut faults = bench.faults.lock().unwrap();
            let at = faults.iter().position(|fault| (fault.0, fault.1) == (call, moment))?;
            Some(faults.remove(at).2)
        });
        let builder = Leases::builder(Arc::new(provider), self.store.clone());
        builder.with_clock(move || clock.now()).with_sweep_interval(None)
    }

    /// Another process on the same store.
    fn leases(&self) -> Leases {
        self.builder().build().unwrap()
    }

    fn once(&self, call: Call, moment: Moment, fault: Fault) {
        self.faults.lock().unwrap().push((call, moment, fault));
    }

    /// Acquires in a runtime that then ends, which leaves things as a killed process does.
    fn abandon(&self, request: LeaseRequest, changes_of: Option<&'static str>) -> Sandbox {
        let leases = self
            .builder()
            .with_clock({
                let now = self.now();
                move || now
            })
            .build()
            .unwrap();
        let hold = async move {
            let lease = leases.acquire(request).await.unwrap();
            if let Some(run) = changes_of {
                lease.mark_unsaved(run).await.unwrap();
            }
            lease
        };
        let runtime =
            || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let bench = std::thread::spawn(move || runtime().block_on(hold));
        bench.join().unwrap().sandbox().clone()
    }

    async fn sandboxes(&self) -> Vec<Sandbox> {
        self.provider.list(&Labels::new()).await.unwrap()
    }

    async fn states(&self) -> Vec<LeaseState> {
        self.leases().list(Query::All).await.unwrap().iter().map(|record| record.state).collect()
    }

    async fn is_empty(&self) -> bool {
        self.sandboxes().await.is_empty() && self.states().await.is_empty()
    }
}

fn request() -> LeaseRequest {
    LeaseRequest::default().with_spec(Spec::default().unconfined())
}

fn keyed(key: &str) -> LeaseRequest {
    request().with_reuse(Reuse::Key(key.into()))
}

fn of_run(run: &str) -> Identity {
    Identity::default().with_run(run)
}

async fn park(leases: &Leases, request: LeaseRequest) -> (Sandbox, Origin) {
    let lease = leases.acquire(request).await.unwrap();
    let found = (lease.sandbox().clone(), lease.origin());
    assert_eq!(lease.release().await.unwrap(), Disposition::Parked);
    found
}

#[tokio::test(flavor = "multi_thread")]
async fn the_memory_provider_passes_the_conformance_suite_and_a_broken_one_does_not() {
    let spec = Spec::default().unconfined();
    let broken = FaultyProvider::new(Arc::new(MemoryProvider::new()), |call, _| {
        (call == Call::Renew).then_some(FAIL)
    });
    let forkless = MemoryProvider::new().with_capabilities(|it| it.forks = false);
    let (sound, forkless, broken) = tokio::join!(
        conformance::run(Arc::new(MemoryProvider::new()), spec.clone()),
        conformance::run(Arc::new(forkless), spec.clone()),
        conformance::run(Arc::new(broken), spec),
    );
    assert!(sound.passed() && forkless.passed(), "{sound}\n{forkless}");
    let failed: Vec<_> = broken.failures().map(|failure| failure.0).collect();
    assert_eq!(failed, ["renew_replaces_the_labels_if_it_claims_to", "a_stale_id_touches_nothing"]);
}

/// The in-memory provider, which enforces nothing, with every claim.
#[derive(Debug)]
struct Boastful(MemoryProvider, Capabilities);

#[async_trait]
impl SandboxProvider for Boastful {
    fn capabilities(&self) -> &Capabilities {
        &self.1
    }

    async fn create(&self, new: &NewSandbox) -> Result<Sandbox> {
        let mut new = new.clone();
        new.fork_of = None;
        self.0.create(&new).await
    }

    async fn inspect(&self, name: &SandboxName) -> Result<Option<Sandbox>> {
        self.0.inspect(name).await
    }

    async fn list(&self, labels: &Labels) -> Result<Vec<Sandbox>> {
        self.0.list(labels).await
    }

    async fn exec(&self, sandbox: &Sandbox, command: Command) -> Result<Execution> {
        self.0.exec(sandbox, command).await
    }

    async fn stop(&self, sandbox: &Sandbox) -> Result<()> {
        self.0.stop(sandbox).await
    }

    async fn destroy(&self, sandbox: &Sandbox) -> Result<()> {
        self.0.destroy(sandbox).await
    }

    async fn wake(&self, sandbox: &Sandbox) -> Result<Persistence> {
        self.0.wake(sandbox).await
    }

    async fn snapshot(&self, _: &Sandbox) -> Result<u64> {
        Ok(1)
    }

    async fn open_routes(&self, _: &Sandbox, _: &[Route]) -> Result<Attachment> {
        Ok(Attachment::default())
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_provider_that_claims_everything_and_does_nothing_fails_each_claim() {
    let mut claims = Capabilities::new(Place::new("boastful", ""), NameRule::LOCAL);
    (claims.confines, claims.egress_rules, claims.routes) = (true, true, true);
    (claims.forks, claims.limits) = (true, Some("all".to_owned()));
    let values = &mut claims.limit_values;
    (values.memory, values.processes, values.disk) = (Some(16 << 20), Some(8), Some(1 << 20));
    let provider = Arc::new(Boastful(MemoryProvider::new(), claims));
    let report = conformance::run(provider, Spec::default().unconfined()).await;
    assert_eq!(
        Vec::from_iter(report.failures().map(|failure| failure.0)),
        [
            "confinement_hides_the_hosts_files",
            "confinement_closes_the_network",
            "egress_opens_only_the_hosts_now_allowed",
            "a_route_adds_its_credential_and_forwards_only_its_endpoints",
            "a_metered_route_leads_only_through_its_meter",
            "passing_the_memory_limit_ends_the_sandbox",
            "passing_the_process_limit_ends_the_sandbox",
            "passing_the_disk_limit_ends_the_sandbox",
            "a_fork_has_the_snapshots_files_with_their_modes_and_times",
            "a_forks_writes_reach_no_other_fork_and_not_the_snapshot",
            "no_process_of_the_snapshot_runs_in_a_fork",
            "a_fork_keeps_its_files_over_stop_and_wake",
        ],
        "{report}"
    );
}
