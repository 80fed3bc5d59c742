//! The steps, and what must hold after any sequence of them.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, SystemTime};

use sandlease_naming::Ownership;
use sandlease_sandbox_core::*;

use super::process::{Incarnation, Process};
use super::snapshots::Snapshots;

const HOUR: Duration = Duration::from_secs(3600);
pub(crate) const DAY: Duration = Duration::from_secs(24 * 3600);
/// Long enough for every call in flight to end.
pub(crate) const QUIET: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Breach {
    TwoHolders,
    WronglyDestroyed,
    LeftBehind,
    MadeTwice,
    HalfMade,
    PulledAway,
    Stale,
    OverLimit,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Sabotage {
    None,
    LocksNeverExclude,
    SweepsSeeNothing,
    ForksAreUnseen,
    SizesAreUnseen,
    SnapshotsLookWhole,
    SnapshotsLookNew,
    SnapshotsLookUsed,
    SnapshotsLookUnused,
}

#[derive(Debug)]
pub(crate) struct Shared {
    pub(crate) provider: MemoryProvider,
    pub(crate) store: MemoryStore,
    pub(crate) sabotage: Sabotage,
    pub(crate) faults_per_thousand: AtomicU64,
    /// Each snapshot counts as one.
    pub(crate) snapshot_limit: u64,
    random: AtomicU64,
    seconds: AtomicU64,
    facts: Mutex<Facts>,
}

/// What the test knows for itself, by sandbox id.
#[derive(Debug, Default)]
pub(crate) struct Facts {
    pub(crate) snapshots: Snapshots,
    holders: Vec<Holder>,
    foreign: HashSet<SandboxId>,
    /// Sandboxes with files that someone counts on, and until when.
    pub(crate) precious: HashMap<SandboxId, SystemTime>,
    /// Sandboxes with unsaved work, and until when a service's timer must spare them.
    unsaved: HashMap<SandboxId, SystemTime>,
    /// Names are random, so they are ordered by when they were first seen.
    numbers: HashMap<SandboxName, usize>,
    pub(crate) acquired: Vec<Sandbox>,
    pub(crate) breaches: Vec<(Breach, String)>,
}

#[derive(Debug)]
struct Holder {
    lease: Lease,
    incarnation: Incarnation,
    request: LeaseRequest,
}

impl Holder {
    fn is_live(&self, now: SystemTime) -> bool {
        !self.incarnation.has_crashed()
            && self.request.expires_at.is_none_or(|end| now + QUIET < end)
    }
}

impl Shared {
    /// SplitMix64.
    pub(crate) fn roll(&self, below: u64) -> u64 {
        let mut bits = self.random.fetch_add(0x9e37_79b9_7f4a_7c15, Relaxed);
        bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        (bits ^ (bits >> 31)) % below
    }

    pub(crate) fn pick(&self, count: usize) -> Option<usize> {
        (count > 0).then(|| self.roll(count as u64) as usize)
    }

    pub(crate) fn now(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_secs(self.seconds.load(Relaxed))
    }

    /// Moves the clock on by a second.
    pub(crate) fn tick(&self) -> SystemTime {
        self.seconds.fetch_add(1, Relaxed);
        self.now()
    }

    pub(crate) fn facts(&self) -> MutexGuard<'_, Facts> {
        self.facts.lock().unwrap()
    }

    pub(crate) fn number(&self, name: &SandboxName) -> usize {
        let numbers = &mut self.facts().numbers;
        let next = numbers.len();
        *numbers.entry(name.clone()).or_insert(next)
    }

    pub(crate) fn check_may_disturb(&self, sandbox: &Sandbox) {
        let mut facts = self.facts();
        let holds = |it: &Holder| it.lease.sandbox().id == sandbox.id && it.is_live(self.now());
        if facts.foreign.contains(&sandbox.id) || facts.holders.iter().any(holds) {
            facts
                .breaches
                .push((Breach::WronglyDestroyed, format!("foreign or held: {sandbox:?}")));
        }
    }

    pub(crate) fn check_may_destroy(&self, sandbox: &Sandbox) {
        self.check_may_disturb(sandbox);
        let mut facts = self.facts();
        if facts.precious.get(&sandbox.id).is_some_and(|until| self.now() < *until) {
            facts.breaches.push((Breach::WronglyDestroyed, format!("still wanted: {sandbox:?}")));
        }
    }

    pub(crate) fn check_timer(&self, sandbox: &Sandbox, deadline: SystemTime) {
        let mut facts = self.facts();
        if facts.unsaved.get(&sandbox.id).is_some_and(|until| deadline < *until) {
            facts.breaches.push((Breach::WronglyDestroyed, format!("timed early: {sandbox:?}")));
        }
    }

    fn acquired(&self, holder: Holder, started: SystemTime) {
        if holder.lease.is_repeat() || !holder.is_live(self.now()) {
            return;
        }
        let (mut facts, sandbox) = (self.facts(), holder.lease.sandbox());
        let clashes = |other: &Holder| {
            let same_key = holder.request.reuse != Reuse::PerRun
                && other.request.reuse == holder.request.reuse;
            other.is_live(self.now()) && (same_key || other.lease.sandbox().id == sandbox.id)
        };
        if facts.holders.iter().any(clashes) {
            facts.breaches.push((Breach::TwoHolders, format!("{:?}", holder.request.reuse)));
        }
        let is_steady = matches!(&holder.request.reuse, Reuse::Key(key) if key != "changing");
        if is_steady {
            facts.precious.entry(sandbox.id.clone()).or_insert(started + 7 * DAY);
        }
        facts.acquired.push(sandbox.clone());
        facts.holders.push(holder);
    }

    async fn plant(&self, name: SandboxName, labels: Labels) {
        let mut new = NewSandbox::new(name, Spec::default().unconfined(), self.now());
        new.labels = labels;
        if let Ok(sandbox) = self.provider.create(&new).await {
            self.facts().foreign.insert(sandbox.id);
        }
    }

    fn labels(&self, owner: &str, lease: &str, incarnation: Duration) -> Labels {
        let (owner, lease) = (owner.to_owned(), lease.to_owned());
        Ownership::new(owner, lease, self.now() + incarnation).to_labels()
    }
}

pub(crate) struct World {
    pub(crate) shared: Arc<Shared>,
    processes: Vec<Process>,
    /// Whether its steps include snapshots.
    forks: bool,
    /// Those that the world broke or removed, which nobody can count on any more.
    broken: HashSet<SandboxId>,
}

impl World {
    pub(crate) async fn new(seed: u64, forks: bool, sabotage: Sabotage) -> Self {
        let shared = Arc::new(Shared {
            provider: MemoryProvider::new(),
            store: MemoryStore::new().unwrap(),
            sabotage,
            faults_per_thousand: [0, 10, 30, 100][(seed % 4) as usize].into(),
            snapshot_limit: [u64::MAX, u64::MAX, 1, 2][(seed / 4 % 4) as usize],
            random: seed.wrapping_mul(0xd134_2543_de82_ef95).into(),
            seconds: 1_800_000_000.into(),
            facts: Mutex::default(),
        });
        let name = |name: &str| name.parse().unwrap();
        shared.plant(name("unlabelled"), Labels::new()).await;
        shared
            .plant(name("expired-but-anothers"), shared.labels("another", "x", Duration::ZERO))
            .await;
        shared
            .plant(name("another-stores"), shared.labels(shared.store.id(), "x", 3650 * DAY))
            .await;
        let processes = (0..3).map(|_| Process::start(&shared)).collect();
        Self { shared, processes, forks, broken: HashSet::new() }
    }

    pub(crate) async fn step(&mut self) {
        let shared = self.shared.clone();
        for process in self.processes.iter_mut().filter(|it| it.incarnation.has_crashed()) {
            *process = Process::start(&shared);
        }
        shared.facts().holders.retain(|holder| !holder.incarnation.has_crashed());
        let process = self.processes[shared.roll(3) as usize].clone();
        shared.check_snapshots_differ().await;
        match shared.roll(if self.forks { 125 } else { 100 }) {
            120.. => drop(shared.seconds.fetch_add(4 * DAY.as_secs(), Relaxed)),
            115.. => self.operate(process),
            100.. => drop(tokio::spawn(async move { shared.disturb_snapshots(&process).await })),
            0..36 => self.acquire(process),
            36..40 => self.operate(process),
            40..65 => self.release(),
            65..73 => self.mark_changes().await,
            73..83 => drop(tokio::spawn(async move { process.leases.sweep().await })),
            83..89 => process.incarnation.crash(),
            89..95 => {
                let jump = [HOUR, 2 * HOUR, 2 * DAY, 4 * DAY][shared.roll(4) as usize];
                shared.seconds.fetch_add(jump.as_secs(), Relaxed);
            }
            _ => self.meddle().await,
        }
    }

    fn acquire(&self, process: Process) {
        let shared = self.shared.clone();
        let mut request = LeaseRequest::default().with_spec(Spec::default().unconfined());
        match shared.roll(6) {
            0 => request.identity.run = Some(format!("run{}", shared.roll(3))),
            1 => request.expires_at = (shared.roll(2) == 0).then(|| shared.now() + 3 * HOUR),
            2 => {
                request.reuse = Reuse::Key("changing".into());
                request.spec.cpus = Some(1 + shared.roll(2) as u32);
                request.expires_at = (shared.roll(3) == 0).then(|| shared.now() + 3 * HOUR);
            }
            _ => request.reuse = Reuse::Key(format!("steady{}", shared.roll(2))),
        }
        request.wait = Duration::from_millis(shared.roll(2) * 50);
        // Some callers give up part way.
        let timeout =
            if shared.roll(6) == 0 { Duration::from_millis(shared.roll(15)) } else { QUIET };
        let is_fork = self.forks && shared.roll(4) > 0;
        tokio::spawn(async move {
            if is_fork {
                request.fork_of = shared.snapshot(&process).await;
            }
            let Process { leases, incarnation } = process;
            let started = shared.now();
            if let Ok(Ok(lease)) =
                tokio::time::timeout(timeout, leases.acquire(request.clone())).await
            {
                shared.acquired(Holder { lease, incarnation, request }, started);
            }
        });
    }

    /// Removes or resumes a lease by its id, either of which must leave a live holder alone.
    fn operate(&self, Process { leases, .. }: Process) {
        let mut facts = self.shared.facts();
        let Some(at) = self.shared.pick(facts.acquired.len()) else { return };
        let sandbox = facts.acquired[at].clone();
        let id = Ownership::from_labels(&sandbox.labels).unwrap().lease;
        if self.shared.roll(2) == 0 {
            facts.precious.insert(sandbox.id, SystemTime::UNIX_EPOCH);
            tokio::spawn(async move { leases.remove(&id).await });
        } else {
            tokio::spawn(
                async move { leases.resume(&id, Access::default()).await?.release().await },
            );
        }
    }

    fn release(&self) {
        let mut facts = self.shared.facts();
        let Some(at) = self.shared.pick(facts.holders.len()) else { return };
        let Holder { lease, .. } = facts.holders.remove(at);
        if self.shared.roll(4) > 0 {
            tokio::spawn(lease.release());
        }
    }

    async fn mark_changes(&self) {
        let holder = {
            let mut facts = self.shared.facts();
            let Some(at) = self.shared.pick(facts.holders.len()) else { return };
            facts.holders.remove(at)
        };
        let marked = holder.lease.mark_unsaved("run").await.is_ok();
        let mut facts = self.shared.facts();
        // A later holder of the changing key may bring an expiry, which beats everything.
        if marked && holder.request.expires_at.is_none() && holder.request.reuse == Reuse::PerRun {
            let id = holder.lease.sandbox().id.clone();
            facts.unsaved.entry(id.clone()).or_insert(self.shared.now() + 3 * DAY);
            facts.precious.entry(id).or_insert(self.shared.now() + 3 * DAY);
        }
        facts.holders.push(holder);
    }

    /// The service breaks a sandbox or loses it, and someone else may take its name.
    async fn meddle(&mut self) {
        let shared = &self.shared;
        let sandbox = {
            let mut facts = shared.facts();
            let Some(at) = shared.pick(facts.acquired.len()) else { return };
            let sandbox = facts.acquired[at].clone();
            facts.precious.insert(sandbox.id.clone(), SystemTime::UNIX_EPOCH);
            sandbox
        };
        if !self.broken.insert(sandbox.id.clone()) {
            return;
        }
        let how = shared.roll(4);
        if how == 0 {
            shared.provider.fail(&sandbox.name);
            return;
        }
        shared.provider.destroy(&sandbox).await.unwrap();
        let lease = Ownership::from_labels(&sandbox.labels).unwrap().lease;
        match how {
            1 => shared.plant(sandbox.name, Labels::new()).await,
            2 => {
                shared
                    .plant(sandbox.name, shared.labels(shared.store.id(), &lease, 3650 * DAY))
                    .await
            }
            _ => {}
        }
    }

    pub(crate) async fn end(self) -> Vec<(Breach, String)> {
        let shared = &self.shared;
        self.processes.iter().for_each(|process| process.incarnation.crash());
        shared.facts().holders.clear();
        tokio::time::sleep(QUIET).await;
        shared.faults_per_thousand.store(0, Relaxed);

        let sweeper = Process::start(shared).leases;
        for is_all_expired in [false, true] {
            assert!(sweeper.sweep().await.unwrap().is_clean());
            shared.check_snapshots_differ().await;
            let records = shared.store.select(Query::All).await.unwrap();
            let sandboxes = shared.provider.list(&Labels::new()).await.unwrap();
            let may_stay = |record: &LeaseRecord| {
                let is_set_aside = matches!(record.state, LeaseState::Parked | LeaseState::Kept)
                    && record.expires_at > shared.now();
                (is_set_aside || shared.snapshot_may_stay(record, &records)) && !is_all_expired
            };
            for record in records.iter().filter(|record| !may_stay(record)) {
                shared.facts().breaches.push((Breach::LeftBehind, format!("{record:?}")));
            }
            for sandbox in sandboxes {
                let mut facts = shared.facts();
                let is_recorded =
                    records.iter().any(|it| it.sandbox_id.as_ref() == Some(&sandbox.id));
                let is_at_rest = is_recorded && sandbox.status != Status::Running;
                if !is_at_rest && !facts.foreign.contains(&sandbox.id) {
                    facts.breaches.push((Breach::LeftBehind, format!("{sandbox:?}")));
                }
            }
            if self.forks {
                shared.check_eviction(&sweeper).await;
            }
            shared.seconds.fetch_add(8 * DAY.as_secs(), Relaxed);
        }
        std::mem::take(&mut shared.facts().breaches)
    }
}
