use std::{
    collections::BTreeMap,
    sync::{Arc, Weak},
    time::Duration,
};

use tokio::time::Instant;

use super::{
    Engine, Fate, Lease, LeaseRecord, LeaseRequest, LeaseState, Leases, Origin, Replacement,
    handle::{Handle, Ready},
    no_such_lease,
    settle::Processes,
    to_the_end,
};
use crate::{
    Access, Error, ErrorKind, Identity, NewSandbox, Query, Result, Status, StoreLock, lock,
    random_id,
};

const POLL: Duration = Duration::from_millis(20);
/// How long an acquire waits for a sweep that is busy with the very lease it wants.
const SWEEP_PATIENCE: Duration = Duration::from_secs(120);

/// Orders this process's acquires for one run, and remembers the lease they got.
pub(super) type RunSlot = tokio::sync::Mutex<Weak<Handle>>;

enum Claim<'a> {
    Key(&'a str),
    Run(&'a str),
}

pub(super) enum Revival {
    Ready(Box<Ready>),
    Replace(Replacement),
}

impl Leases {
    /// Gets a sandbox: the one parked under the request's key, or else a new one.
    ///
    /// One run id never gets two sandboxes. While this `Leases` holds the run's lease, a repeat
    /// gives another handle to it; after its holder died, a repeat takes it over.
    ///
    /// If the future is dropped, the acquire goes on in the background and the lease is released.
    ///
    /// # Errors
    /// `InvalidInput` or `Unsupported` before anything is made. `Busy`, naming the holder, if the
    /// key or run is held. After any other error a new sandbox is destroyed or on record for the
    /// next sweep, and a reusable one is intact.
    pub async fn acquire(&self, request: LeaseRequest) -> Result<Lease> {
        let engine = self.0.clone();
        request.check(engine.now())?;
        let key = request.key()?;
        engine.provider.capabilities().check_spec(&request.spec)?;
        engine.provider.capabilities().check_access(&request.access)?;

        let slot = engine.run_slot(request.identity.run.as_deref());
        let mut holding = slot.clone().lock_owned().await;
        if let Some(lease) = holding.upgrade().and_then(|handle| Lease::repeat(handle, &key)) {
            return Ok(lease);
        }
        let mut locks = Vec::new();
        if let Some(run) = &request.identity.run {
            locks.push(engine.claim(Claim::Run(run), request.wait).await?);
        }
        if let Some(key) = &key {
            locks.push(engine.claim(Claim::Key(key), request.wait).await?);
        }
        to_the_end(async move {
            let mut ready = engine.reuse_or_create(&request, key).await?;
            ready.locks.extend(locks);
            let sweep = engine.sweep_now_and_then().await;
            let lease = Lease::start(engine, ready, request.access, sweep, slot);
            *holding = lease.downgrade();
            Ok(lease)
        })
        .await
    }

    /// Holds an existing lease by its id, to bring work out of it or to go on with it. It is
    /// never replaced, and its release follows the choice made when it was acquired.
    ///
    /// # Errors
    /// `NotFound` if the lease or its sandbox is gone, or has expired with no changes inside.
    /// `Busy` if it is held.
    pub async fn resume(&self, id: &str, access: Access) -> Result<Lease> {
        self.hold_again(id, None, access).await
    }

    /// As [`resume`](Self::resume), for another run: the earlier run's grants do not apply to it.
    ///
    /// # Errors
    /// As [`resume`](Self::resume), and `InvalidInput` for a run id that cannot be a label.
    pub async fn resume_for(&self, id: &str, run: &str, access: Access) -> Result<Lease> {
        Identity::default().with_run(run).check()?;
        self.hold_again(id, Some(run.to_owned()), access).await
    }

    async fn hold_again(&self, id: &str, run: Option<String>, access: Access) -> Result<Lease> {
        let engine = self.0.clone();
        engine.provider.capabilities().check_access(&access)?;
        let seen = engine.get_here(id).await?;
        let mut locks = Vec::new();
        if let Some(run) = &run {
            locks.push(engine.claim(Claim::Run(run), Duration::ZERO).await?);
        }
        if let Some(key) = &seen.key {
            locks.push(engine.claim(Claim::Key(key), Duration::ZERO).await?);
        }
        locks.push(engine.lock_unheld(&seen).await?);
        to_the_end(async move {
            let mut record = engine.get_here(&seen.id).await?;
            if record.is_expired(engine.now()) && engine.unsaved_run(&record).is_some() {
                record.state = LeaseState::Held;
            }
            let take_over = |record: &mut LeaseRecord| {
                record.identity.run = run.or(record.identity.run.take());
            };
            match engine.revive(record, &access, take_over).await? {
                Revival::Ready(ready) => {
                    let ready = Ready { locks, ..*ready };
                    Ok(Lease::start(engine, ready, access, None, Arc::default()))
                }
                Revival::Replace(why) => Err(Error::new(
                    ErrorKind::NotFound,
                    format!("lease {} cannot be resumed: {why}", seen.id),
                )),
            }
        })
        .await
    }
}

impl Engine {
    fn run_slot(&self, run: Option<&str>) -> Arc<RunSlot> {
        let Some(run) = run else { return Arc::default() };
        let mut runs = lock(&self.runs);
        runs.retain(|_, slot| slot.strong_count() > 0);
        let slot = runs.get(run).and_then(Weak::upgrade).unwrap_or_default();
        runs.insert(run.to_owned(), Arc::downgrade(&slot));
        slot
    }

    /// The record of a lease whose sandbox this provider can reach.
    pub(super) async fn get_here(&self, id: &str) -> Result<LeaseRecord> {
        let record = self.get(id).await?.ok_or_else(|| no_such_lease(id))?;
        if record.place != *self.place() {
            return Err(Error::invalid(format!(
                "lease {id} is on {}, not on {}; use that provider's settings",
                record.place,
                self.place()
            )));
        }
        Ok(record)
    }

    pub(super) async fn get(&self, id: &str) -> Result<Option<LeaseRecord>> {
        Ok(self.store.select(Query::Id(id.to_owned())).await?.pop())
    }

    pub(super) fn try_lock_lease(&self, id: &str) -> Result<Option<StoreLock>> {
        self.store.try_lock(&lease_lock(id))
    }

    pub(super) async fn lock_unheld(&self, record: &LeaseRecord) -> Result<StoreLock> {
        // A glance at whether it is held takes the lock for an instant, so one miss is no proof.
        self.lock_within(&lease_lock(&record.id), POLL).await?.ok_or_else(|| {
            let message =
                format!("lease {} is held by {}; stop it first", record.id, holder(record));
            Error::new(ErrorKind::Busy, message)
        })
    }

    async fn lock_within(&self, name: &str, patience: Duration) -> Result<Option<StoreLock>> {
        let start = Instant::now();
        loop {
            let lock = self.store.try_lock(name)?;
            if lock.is_some() || start.elapsed() >= patience {
                return Ok(lock);
            }
            tokio::time::sleep(POLL).await;
        }
    }

    /// Takes the lock of a key or a run, or says who has it.
    async fn claim(&self, claim: Claim<'_>, patience: Duration) -> Result<StoreLock> {
        let (kind, value, query) = match claim {
            Claim::Key(key) => ("reuse key", key, Query::Key(key.to_owned())),
            Claim::Run(run) => ("run id", run, Query::Run(run.to_owned())),
        };
        let name = format!("{kind}\0{}\0{value}", self.place());
        if let Some(lock) = self.lock_within(&name, patience).await? {
            return Ok(lock);
        }
        let subject = format!("the {kind} {:?}", value.strip_prefix("key:").unwrap_or(value));
        let records = self.store.select(query).await?;
        let active = |record: &&LeaseRecord| {
            record.place == *self.place()
                && matches!(record.state, LeaseState::Creating | LeaseState::Held)
        };
        let by = records.iter().find(active).map_or_else(
            || "a caller that is just starting or ending".to_owned(),
            |record| format!("{} with lease {}", holder(record), record.id),
        );
        Err(Error::new(
            ErrorKind::Busy,
            format!("{subject} is held by {by}; wait for it or stop it"),
        ))
    }

    async fn reuse_or_create(
        self: &Arc<Self>,
        request: &LeaseRequest,
        key: Option<String>,
    ) -> Result<Ready> {
        let of_run = match &request.identity.run {
            Some(run) => self.store.select(Query::Run(run.clone())).await?,
            None => Vec::new(),
        };
        let is_live = |record: &&LeaseRecord| {
            record.place == *self.place() && self.fate(record) != Fate::Destroyed
        };
        if let Some(other) = of_run.iter().find(is_live)
            && !of_run.iter().any(|record| record.key == key)
        {
            return Err(Error::invalid(format!(
                "this run id has lease {} already, under another reuse key; use the same key, or \
                 another run id",
                other.id
            )));
        }
        let earlier = match &key {
            Some(key) => self.store.select(Query::Key(key.clone())).await?,
            None => of_run,
        };
        let is_candidate = |record: &LeaseRecord| {
            record.place == *self.place()
                && record.key == key
                && record.state != LeaseState::Destroying
        };
        let mut origin = Origin::Created;
        for seen in earlier.iter().filter(|record| is_candidate(record)) {
            let lock = match self.lock_within(&lease_lock(&seen.id), SWEEP_PATIENCE).await? {
                Some(lock) => lock,
                None => self.lock_unheld(seen).await?,
            };
            let Some(mut record) = self.get(&seen.id).await?.filter(is_candidate) else { continue };
            if record.is_expired(self.now()) {
                let rescued = self.rescue(&record).await;
                match self.get(&seen.id).await?.filter(is_candidate) {
                    // It was not given another life, so going on would destroy its work.
                    Some(left) if left.is_expired(self.now()) => drop(rescued?),
                    Some(renewed) => record = renewed,
                    None => {
                        origin = Origin::Replaced(Replacement::Expired);
                        continue;
                    }
                }
            }
            let revival = if record.spec == request.spec {
                let (identity, labels) = (request.identity.clone(), request.labels.clone());
                let labelled = record.not_after.filter(|_| self.is_bound_by_label());
                let not_after = labelled.into_iter().chain(request.expires_at).min();
                let take_over = move |record: &mut LeaseRecord| {
                    (record.identity, record.labels) = (identity, labels);
                    record.not_after = not_after;
                };
                self.revive(record.clone(), &request.access, take_over).await?
            } else {
                Revival::Replace(Replacement::SpecChanged)
            };
            match revival {
                Revival::Ready(ready) => return Ok(Ready { locks: vec![lock], ..*ready }),
                Revival::Replace(why) => {
                    self.retire(&record).await?;
                    origin = Origin::Replaced(why);
                }
            }
        }
        self.create(request, key, origin).await
    }

    /// Frees the key. The sandbox is kept if it holds work, and destroyed otherwise.
    async fn retire(&self, record: &LeaseRecord) -> Result<()> {
        let record = self.update(&record.id, |record| record.key = None).await?;
        if let Err(error) = self.settle(&record, Processes::End).await {
            tracing::warn!(lease = record.id, %error, "left for the next sweep");
        }
        Ok(())
    }

    pub(super) async fn revive(
        &self,
        record: LeaseRecord,
        access: &Access,
        take_over: impl FnOnce(&mut LeaseRecord) + Send + 'static,
    ) -> Result<Revival> {
        match record.state {
            LeaseState::Creating => return Ok(Revival::Replace(Replacement::Failed)),
            LeaseState::Destroying => return Ok(Revival::Replace(Replacement::Vanished)),
            _ if record.is_expired(self.now()) => {
                return Ok(Revival::Replace(Replacement::Expired));
            }
            _ => {}
        }
        let mut sandbox = match self.find(&record).await? {
            Some(found) if found.status == Status::Failed => {
                return Ok(Revival::Replace(Replacement::Failed));
            }
            Some(found) if found.status != Status::Deleting => found,
            _ => return Ok(Revival::Replace(Replacement::Vanished)),
        };
        let (abandoned, earlier_expiry) = (record.state == LeaseState::Held, record.not_after);
        let renewed = self.deadline(self.timing.held, None);
        let hold = move |record: &mut LeaseRecord| {
            take_over(record);
            record.enter(LeaseState::Held);
            (record.holder_pid, record.stopped) = (std::process::id(), false);
            record.expires_at = record.not_after.map_or(renewed, |end| end.min(renewed));
        };
        let record = self.update(&record.id, hold).await?;
        let wake = async {
            if abandoned {
                self.provider.stop(&sandbox).await?;
            }
            let survived = self.provider.wake(&sandbox).await?;
            let attachment = self.connect(&sandbox, record.holder(), access).await?;
            // Last, since it shortens a parked sandbox's timer, and an outage may follow.
            let labels = record.sandbox_labels(record.expires_at);
            self.provider.renew(&sandbox, &labels, record.expires_at).await?;
            let record = self.get_here(&record.id).await?;
            still_wanted(&record)?;
            Ok::<_, Error>((record, labels, survived, attachment))
        };
        match wake.await {
            Ok((record, labels, survived, attachment)) => {
                sandbox.status = Status::Running;
                if self.provider.capabilities().relabels {
                    sandbox.labels = labels;
                }
                let origin = Origin::Reused(survived);
                let ready = Ready { record, sandbox, origin, attachment, locks: Vec::new() };
                Ok(Revival::Ready(Box::new(ready)))
            }
            Err(error)
                if error.kind() == ErrorKind::NotFound
                    && matches!(self.find(&record).await, Ok(None)) =>
            {
                Ok(Revival::Replace(Replacement::Vanished))
            }
            Err(error) => {
                let put_back = async {
                    let undo = move |record: &mut LeaseRecord| record.not_after = earlier_expiry;
                    self.settle(&self.update(&record.id, undo).await?, Processes::End).await
                };
                if let Err(error) = put_back.await {
                    tracing::warn!(lease = record.id, %error, "left for the next sweep");
                }
                Err(error)
            }
        }
    }

    async fn create(
        &self,
        request: &LeaseRequest,
        key: Option<String>,
        origin: Origin,
    ) -> Result<Ready> {
        let id = random_id()?;
        let record = LeaseRecord {
            sandbox: self.namer.name(&request.identity, &id),
            id,
            state: LeaseState::Creating,
            place: self.place().clone(),
            sandbox_id: None,
            owner: self.owner.clone(),
            spec: request.spec.clone(),
            key,
            identity: request.identity.clone(),
            labels: request.labels.clone(),
            holder_pid: std::process::id(),
            created_at: self.now(),
            expires_at: self.deadline(self.timing.held, request.expires_at),
            not_after: request.expires_at,
            changes_inside: None,
            stopped: false,
            keep: false,
            notes: BTreeMap::new(),
        };
        let lock = self.lock_unheld(&record).await?;
        self.store.insert(&record).await?;

        let mut new =
            NewSandbox::new(record.sandbox.clone(), record.spec.clone(), record.expires_at);
        new.labels = record.sandbox_labels(match self.is_bound_by_label() {
            true => record.not_after.unwrap_or(self.now() + super::MAX_LIFE),
            false => record.expires_at,
        });
        new.source.clone_from(&request.source);
        let created = self.provider.create(&new).await;
        let may_exist = created.as_ref().err().is_none_or(Error::may_have_made);
        let start = async {
            let sandbox = created?;
            let attachment = self.connect(&sandbox, record.holder(), &request.access).await?;
            let sandbox_id = sandbox.id.clone();
            let hold = |record: &mut LeaseRecord| {
                record.sandbox_id = Some(sandbox_id);
                record.enter(LeaseState::Held);
            };
            let record = self.update(&record.id, hold).await?;
            still_wanted(&record)?;
            Ok(Ready { record, sandbox, origin, attachment, locks: Vec::new() })
        };
        match start.await {
            Ok(ready) => Ok(Ready { locks: vec![lock], ..ready }),
            Err(error) => {
                let undone = match may_exist {
                    true => self.destroy(&record).await.map(drop),
                    false => self.store.remove(&record.id).await,
                };
                if let Err(error) = undone {
                    tracing::warn!(lease = record.id, %error, "left for the next sweep");
                }
                Err(error)
            }
        }
    }
}

/// A stop that came while the sandbox was starting found nothing to end.
fn still_wanted(record: &LeaseRecord) -> Result<()> {
    if record.state == LeaseState::Held && !record.stopped {
        return Ok(());
    }
    let message = format!("lease {} was stopped or removed while it started", record.id);
    Err(Error::new(ErrorKind::NotRunning, message))
}

fn lease_lock(id: &str) -> String {
    format!("lease\0{id}")
}

fn holder(record: &LeaseRecord) -> String {
    match &record.identity.run {
        Some(run) => format!("run {run:?} in process {}", record.holder_pid),
        None => format!("process {}", record.holder_pid),
    }
}
