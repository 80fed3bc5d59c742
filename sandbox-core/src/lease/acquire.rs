use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use tracing::Instrument;

use super::finalize::Processes;
use super::handle::{Ready, RunSlot};
use super::{
    Disposition, GLANCE, LEASE_TIMEOUT, Lease, LeaseRecord, LeaseRequest, LeaseState, Leases,
    Origin, Replacement, to_the_end,
};
use crate::{
    Access, Error, ErrorKind, Identity, Labels, LeaseId, NewSandbox, Query, Result, random_id,
};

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
        let leases = self.clone();
        request.check(leases.now())?;
        let key = request.key()?;
        leases.provider().capabilities().check_spec(&request.spec)?;
        leases.provider().capabilities().check_access(&request.access)?;

        let run = request.identity.run.as_deref();
        let slot = leases.run_slot(run);
        let mut holding = slot.clone().lock_owned().await;
        if let Some(lease) = holding.upgrade().and_then(|handle| Lease::repeat(handle, &key)) {
            return Ok(lease);
        }
        let locks = leases.claim(run, key.as_deref(), request.wait).await?;
        to_the_end(async move {
            let mut ready = leases.reuse_or_create(&request, key).await?;
            ready.locks.extend(locks);
            ready.locks.push(Box::new(slot));
            let sweep = leases.sweep_now_and_then().await;
            let lease = Lease::start(leases, ready, sweep);
            *holding = Arc::downgrade(&lease.handle);
            Ok(lease)
        })
        .await
    }

    /// Holds an existing lease by its id, to export work from it or to go on with it. It is
    /// never replaced, and its release follows the choice made when it was acquired.
    ///
    /// # Errors
    /// `NotFound` if the lease or its sandbox is gone, or has expired with no changes inside.
    /// `Busy` if it is held.
    pub async fn resume(&self, id: impl Into<LeaseId>, access: Access) -> Result<Lease> {
        self.hold_again(&id.into(), None, access).await
    }

    /// As [`resume`](Self::resume), with the identity, labels and access of `request`. An earlier
    /// run's grants do not apply to another.
    ///
    /// # Errors
    /// As [`resume`](Self::resume), and `InvalidInput` for a request that is not valid.
    pub async fn resume_as(&self, id: impl Into<LeaseId>, request: LeaseRequest) -> Result<Lease> {
        request.check(self.now())?;
        self.hold_again(&id.into(), Some((request.identity, request.labels)), request.access).await
    }

    async fn hold_again(
        &self,
        id: &str,
        holder: Option<(Identity, Labels)>,
        access: Access,
    ) -> Result<Lease> {
        let leases = self.clone();
        leases.provider().capabilities().check_access(&access)?;
        let seen = leases.get_here(id).await?;
        if seen.is_snapshot() {
            return Err(Error::invalid(format!("lease {id} is a snapshot; acquire a fork of it")));
        }
        let run = holder.as_ref().and_then(|(identity, _)| identity.run.as_deref());
        let mut locks = leases.claim(run, seen.key.as_deref(), Duration::ZERO).await?;
        locks.push(leases.lock_lease(&seen, GLANCE).await?);
        to_the_end(async move {
            let mut record = leases.get_here(&seen.id).await?;
            if record.is_expired(leases.now()) && leases.unsaved_run(&record).is_some() {
                record.state = LeaseState::Held;
            }
            let take_over = |record: &mut LeaseRecord| {
                if let Some(holder) = holder {
                    (record.identity, record.labels) = holder;
                }
            };
            let ready = leases.revive(record, &access, take_over).await?.map_err(|why| {
                let message = format!("lease {} cannot be resumed: {why}", seen.id);
                Error::new(ErrorKind::NotFound, message)
            })?;
            Ok(Lease::start(leases, Ready { locks, ..ready }, None))
        })
        .await
    }

    fn run_slot(&self, run: Option<&str>) -> Arc<RunSlot> {
        let Some(run) = run else { return Arc::default() };
        let mut runs = self.runs.lock();
        runs.retain(|_, slot| slot.strong_count() > 0);
        let slot = runs.get(run).and_then(Weak::upgrade).unwrap_or_default();
        runs.insert(run.to_owned(), Arc::downgrade(&slot));
        slot
    }

    async fn reuse_or_create(&self, request: &LeaseRequest, key: Option<String>) -> Result<Ready> {
        let of_run = match &request.identity.run {
            Some(run) => self.store().select(Query::Run(run.clone())).await?,
            None => Vec::new(),
        };
        let is_live =
            |it: &&LeaseRecord| self.is_here(it) && self.disposition(it) != Disposition::Destroyed;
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
            Some(key) => self.store().select(Query::Key(key.clone())).await?,
            None => of_run,
        };
        let is_candidate = |record: &LeaseRecord| {
            self.is_here(record) && record.key == key && record.state != LeaseState::Destroying
        };
        let mut origin = Origin::Created;
        for seen in earlier.iter().filter(|record| is_candidate(record)) {
            let lock = self.lock_lease(seen, LEASE_TIMEOUT).await?;
            let Some(mut record) = self.get(&seen.id).await?.filter(is_candidate) else { continue };
            if record.is_expired(self.now()) {
                let rescued = self.rescue(&record).await;
                match self.get(&seen.id).await?.filter(is_candidate) {
                    // It was not renewed, so going on would destroy its work.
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
                Err(Replacement::SpecChanged)
            };
            match revival {
                Ok(ready) => return Ok(Ready { locks: vec![lock], ..ready }),
                Err(why) => {
                    // Frees the key. The sandbox is kept if it holds work, and destroyed otherwise.
                    let record = self.update(&record.id, |record| record.key = None).await?;
                    record.warn_if_left(self.finalize(&record, Processes::End).await);
                    origin = Origin::Replaced(why);
                }
            }
        }
        self.create(request, key, origin).await
    }

    pub(super) async fn create(
        &self,
        request: &LeaseRequest,
        key: Option<String>,
        origin: Origin,
    ) -> Result<Ready> {
        let (id, snapshot) = (random_id()?, self.hold_snapshot(request.fork_of.as_deref()).await?);
        let record = LeaseRecord {
            sandbox: self.settings.namer()?.name(&request.identity, &id),
            id: id.into(),
            state: LeaseState::Creating,
            place: self.place().clone(),
            sandbox_id: None,
            owner: self.settings.owner.clone(),
            spec: request.spec.clone(),
            key,
            identity: request.identity.clone(),
            labels: request.labels.clone(),
            holder_pid: std::process::id(),
            created_at: self.now(),
            expires_at: self.deadline(self.settings.held_ttl, request.expires_at),
            not_after: request.expires_at,
            unsaved_run: None,
            stopped: false,
            is_unused: false,
            keep: false,
            notes: BTreeMap::new(),
            fork_of: snapshot.as_ref().and(request.fork_of.clone()),
            bytes: None,
        };
        let lock = self.lock_lease(&record, GLANCE).await?;
        self.store().insert(&record).await?;
        let fork_of = snapshot.map(|(_lock, sandbox)| sandbox);

        let mut new =
            NewSandbox::new(record.sandbox.clone(), record.spec.clone(), record.expires_at);
        new.labels = record.sandbox_labels(match self.is_bound_by_label() {
            true => record.not_after.unwrap_or(self.now() + super::MAX_TTL),
            false => record.expires_at,
        });
        (new.source, new.fork_of) = (request.source.clone(), fork_of);
        let created = self.provider().create(&new).instrument(record.span()).await;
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
            record.check_wanted()?;
            let access = request.access.clone();
            Ok(Ready { record, sandbox, origin, access, attachment, locks: Vec::new() })
        };
        match start.instrument(record.span()).await {
            Ok(ready) => Ok(Ready { locks: vec![lock], ..ready }),
            Err(error) => {
                let undone = match may_exist {
                    true => self.destroy(&record).await.map(drop),
                    false => self.store().remove(&record.id).await,
                };
                record.warn_if_left(undone);
                Err(error)
            }
        }
    }
}
