//! The steps on snapshots, and what must hold of them.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, SystemTime};

use sandlease_sandbox_core::*;

use super::process::{Incarnation, Process};
use super::world::{Breach, DAY, QUIET, Shared};

const NAMES: u64 = 3;
const WEEK: Duration = Duration::from_secs(7 * DAY.as_secs());

/// What the test knows for itself.
#[derive(Debug, Default)]
pub(crate) struct Snapshots {
    all: HashMap<SandboxId, Known>,
    /// By name, the latest `not_before` that anyone has asked for.
    replaced_before: HashMap<u64, SystemTime>,
}

#[derive(Debug)]
struct Known {
    name: u64,
    lease: LeaseId,
    begun: SystemTime,
    /// Who is filling it now.
    maker: Option<Incarnation>,
    is_filled: bool,
    is_cut_short: bool,
    is_frozen: bool,
    /// The least and the most that its uses have earned it.
    wanted_until: SystemTime,
    deadline: Option<SystemTime>,
}

impl Known {
    fn is_being_filled(&self) -> bool {
        self.maker.as_ref().is_some_and(|it| !it.has_crashed())
    }

    fn is_whole(&self) -> bool {
        self.is_filled && self.is_frozen && !self.is_cut_short
    }
}

fn request() -> LeaseRequest {
    LeaseRequest::default().with_spec(Spec::default().unconfined())
}

impl Shared {
    fn known<T>(&self, sandbox: &Sandbox, act: impl FnOnce(&mut Known) -> T) -> Option<T> {
        self.facts().snapshots.all.get_mut(&sandbox.id).map(act)
    }

    fn check(&self, holds: bool, breach: Breach, what: impl std::fmt::Debug) {
        if !holds {
            self.facts().breaches.push((breach, format!("{what:?}")));
        }
    }

    /// Finds or makes a snapshot, as a run does before it asks for a fork.
    pub(crate) async fn snapshot(&self, process: &Process) -> Option<LeaseId> {
        let name = self.roll(NAMES);
        let not_before = (self.roll(6) == 0).then(|| self.tick());
        self.facts().snapshots.replaced_before.extend(not_before.map(|it| (name, it)));
        let timeout = if self.roll(8) == 0 { Duration::from_millis(self.roll(15)) } else { QUIET };
        let (started, text) = (self.now(), name.to_string());
        let request = request().with_identity(Identity::default().with_agent("forker"));
        let found = process.leases.snapshot(&text, &request, not_before);
        let id = match tokio::time::timeout(timeout, found).await.ok()?.ok()? {
            Snapshot::Found(id) => id,
            Snapshot::Missing(lease) => self.make(name, lease, &process.incarnation).await?,
        };
        let mut facts = self.facts();
        let known = facts.snapshots.all.values_mut().find(|it| it.lease == id);
        let seen = known.map(|known| {
            known.wanted_until = known.wanted_until.max(started + WEEK - Duration::from_secs(1));
            (known.is_whole(), known.name == name && Some(known.begun) >= not_before)
        });
        drop(facts);
        self.check(seen.is_some_and(|it| it.0), Breach::HalfMade, &id);
        self.check(seen.is_none_or(|it| it.1), Breach::Stale, &id);
        Some(id)
    }

    async fn make(&self, name: u64, lease: Lease, maker: &Incarnation) -> Option<LeaseId> {
        let (id, sandbox) = (lease.id().clone(), lease.sandbox().clone());
        let is_rival = |it: &Known| it.name == name && it.is_being_filled();
        let has_rival = self.facts().snapshots.all.values().any(is_rival);
        self.check(!has_rival || maker.has_crashed(), Breach::MadeTwice, name);
        let known = Known {
            name,
            lease: id.clone(),
            begun: lease.record().created_at,
            maker: Some(maker.clone()),
            is_filled: false,
            is_cut_short: false,
            is_frozen: false,
            wanted_until: SystemTime::UNIX_EPOCH,
            deadline: None,
        };
        self.facts().snapshots.all.insert(sandbox.id.clone(), known);
        self.facts().acquired.push(sandbox.clone());
        tokio::time::sleep(Duration::from_millis(self.roll(25))).await;
        let is_filled = self.roll(6) > 0;
        self.known(&sandbox, |it| (it.maker, it.is_filled) = (None, is_filled));
        if is_filled && lease.snapshot().await.is_ok() {
            return Some(id);
        }
        let released = lease.release().await.unwrap_or(Disposition::Destroyed);
        self.check(released == Disposition::Destroyed, Breach::LeftBehind, released);
        None
    }

    /// What must harm no snapshot, but for a stop of one that is being made.
    pub(crate) async fn disturb_snapshots(&self, process: &Process) {
        let mut all: Vec<_> = self.facts().acquired.clone();
        all.retain(|it| self.known(it, |_| ()).is_some());
        match (self.roll(3), self.pick(all.len())) {
            (0, _) => drop(process.leases.end_agent(None, "forker").await),
            (1, Some(at)) => {
                let id = self.known(&all[at], |it| it.lease.clone()).unwrap();
                let _ = process.leases.stop(id).await;
            }
            _ => {
                let mut request = request().with_identity(Identity::default().with_agent("forker"));
                request.fork_of = self.snapshot(process).await;
                let _held = process.leases.acquire(request).await;
                tokio::time::sleep(Duration::from_millis(self.roll(50))).await;
            }
        }
    }

    pub(crate) fn saw_fork_of(&self, snapshot: &Sandbox) {
        let is_whole = self.known(snapshot, |it| it.is_whole());
        self.check(is_whole == Some(true), Breach::HalfMade, snapshot);
    }

    pub(crate) fn saw_stop(&self, sandbox: &Sandbox) {
        self.known(sandbox, |it| it.is_cut_short |= !it.is_filled);
    }

    pub(crate) fn saw_freeze(&self, sandbox: &Sandbox) {
        self.known(sandbox, |it| it.is_frozen = true);
    }

    pub(crate) fn saw_wake(&self, sandbox: &Sandbox) {
        self.check(self.known(sandbox, |it| it.is_frozen) != Some(true), Breach::HalfMade, sandbox);
    }

    /// A use renews it for a week, and must come before the last week has run out.
    pub(crate) fn saw_renewal(&self, sandbox: &Sandbox, to: SystemTime) {
        let before = self.known(sandbox, |it| it.deadline.replace(to).filter(|_| it.is_frozen));
        let is_in_time = before.flatten().is_none_or(|before| to - WEEK < before);
        self.check(is_in_time && to <= self.now() + WEEK, Breach::Stale, sandbox);
    }

    pub(crate) async fn saw_destroy(&self, sandbox: &Sandbox) {
        let records = self.store.select(Query::All).await.unwrap();
        let facts = self.facts();
        let Some(known) = facts.snapshots.all.get(&sandbox.id) else { return };
        let fork = records.iter().find(|it| it.fork_of.as_ref() == Some(&known.lease));
        let is_excused = facts.precious.contains_key(&sandbox.id)
            || facts.snapshots.replaced_before.get(&known.name) > Some(&known.begun)
            || self.snapshot_limit < u64::MAX;
        let is_wanted = known.is_being_filled() || (self.now() < known.wanted_until && !is_excused);
        drop(facts);
        self.check(fork.is_none(), Breach::PulledAway, fork);
        self.check(!is_wanted, Breach::WronglyDestroyed, sandbox);
    }

    /// Of each name, one at most is in use.
    pub(crate) async fn check_snapshots_differ(&self) {
        let mut records = self.store.select(Query::All).await.unwrap();
        records.retain(|it| it.state == LeaseState::Snapshot && it.expires_at > self.now());
        let name = |record: &LeaseRecord| {
            Some(self.facts().snapshots.all.get(record.sandbox_id.as_ref()?)?.name)
        };
        let names: HashSet<_> = records.iter().map(name).collect();
        self.check(names.len() == records.len(), Breach::MadeTwice, records);
    }

    /// With nothing else going on, a new one leaves only those in use past the limit.
    pub(crate) async fn check_eviction(&self, leases: &Leases) {
        let Ok(Snapshot::Missing(lease)) = leases.snapshot("last", &request(), None).await else {
            return self.check(false, Breach::WronglyDestroyed, "no snapshot could be begun");
        };
        lease.snapshot().await.unwrap();
        let records = self.store.select(Query::All).await.unwrap();
        let snapshots = records.iter().filter(|it| it.state == LeaseState::Snapshot);
        let is_needed = |snapshot: &LeaseRecord| {
            snapshot.id == *lease.id()
                || records.iter().any(|it| it.fork_of.as_ref() == Some(&snapshot.id))
        };
        let fits = snapshots.clone().count() as u64 <= self.snapshot_limit;
        self.check(fits || snapshots.clone().all(is_needed), Breach::OverLimit, &records);
        let is_there = snapshots.clone().any(|it| it.id == *lease.id());
        self.check(is_there, Breach::WronglyDestroyed, "the newest");
        leases.remove(lease.id()).await.unwrap();
    }

    /// Whether a sweep may leave this record, as far as snapshots go.
    pub(crate) fn snapshot_may_stay(&self, record: &LeaseRecord, all: &[LeaseRecord]) -> bool {
        let is_whole = |it: &Known| it.lease == record.id && it.is_whole();
        let has_fork = all.iter().any(|it| it.fork_of.as_ref() == Some(&record.id));
        record.state == LeaseState::Snapshot
            && self.facts().snapshots.all.values().any(is_whole)
            && (has_fork || record.expires_at > self.now())
    }
}
