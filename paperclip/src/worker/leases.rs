//! Acquires, holds and ends leases for Paperclip, which names them by id.

use std::{
    collections::HashMap,
    convert::Infallible,
    sync::{Arc, Mutex, PoisonError},
    time::{Duration, Instant},
};

use sandlease_sandbox_core::{
    self as sandbox, ErrorKind, Fate, Lease, LeaseRequest, LeaseState, Reuse, random_id,
};
use serde_json::{Value, json};
use tokio::{
    sync::{OwnedRwLockReadGuard, RwLock},
    task::JoinSet,
};

use super::{
    backend::{Backend, Backends},
    params::Params,
    wire::{Answer, Fault},
};
use crate::Board;

/// Paperclip waits a minute for a resume, whatever `timeoutMs` is.
const RESUME_TIMEOUT: Duration = Duration::from_secs(55);

/// Commands share it while they start. Whatever begins or ends the holding has it alone.
type Slot = Arc<RwLock<Option<Held>>>;

pub(super) struct Holdings {
    pub(super) backends: Arc<Backends>,
    slots: Mutex<HashMap<String, Slot>>,
}

pub(super) struct Held {
    pub(super) lease: Lease,
    pub(super) backend: Arc<Backend>,
    /// Follows the board until it is dropped.
    follower: JoinSet<Infallible>,
}

#[derive(Clone, Copy, Eq, PartialEq)]
pub(super) enum End {
    /// Keeps the sandbox if it was acquired for reuse.
    Release,
    Destroy,
}

impl Holdings {
    pub(super) fn new(backends: Backends) -> Self {
        Self { backends: Arc::new(backends), slots: Mutex::default() }
    }

    fn slot(&self, id: &str) -> Slot {
        let mut slots = self.slots.lock().unwrap_or_else(PoisonError::into_inner);
        slots.retain(|_, slot| {
            Arc::strong_count(slot) > 1 || slot.try_read().is_ok_and(|held| held.is_some())
        });
        slots.entry(id.to_owned()).or_default().clone()
    }

    pub(super) async fn release_all(&self) {
        let slots = std::mem::take(&mut *self.slots.lock().unwrap_or_else(PoisonError::into_inner));
        let mut releases = JoinSet::new();
        for (id, slot) in slots {
            releases.spawn(async move {
                let Some(held) = slot.write().await.take() else { return };
                if let Err(Fault { message, .. }) = held.end(End::Release).await {
                    tracing::warn!("lease {id} is left for the next sweep: {message}");
                }
            });
        }
        while releases.join_next().await.is_some() {}
    }
}

impl Held {
    fn new(lease: Lease, backend: Arc<Backend>, board: Option<Board>, params: &Params) -> Self {
        let mut follower = JoinSet::new();
        if let Some(board) = board {
            let (gatekeeper, sandbox) = (backend.gatekeeper.clone(), lease.sandbox().clone());
            follower.spawn(board.follow(gatekeeper, sandbox, params.issue_id.clone()));
        }
        Self { lease, backend, follower }
    }

    /// Anyone who can read Paperclip's API can read this.
    fn describe(&self) -> Value {
        let (record, sandbox) = (self.lease.record(), self.lease.sandbox());
        let mut metadata = json!({
            "remoteCwd": sandbox.workspace,
            "shellCommand": "sh",
            "sandboxName": sandbox.name.to_string(),
            "resumedLease": self.lease.origin().is_reused(),
        });
        self.backend.metadata.iter().for_each(|(key, value)| metadata[key] = value.clone());
        let expiry = record.not_after.map(|end| humantime::format_rfc3339_millis(end).to_string());
        json!({"providerLeaseId": record.id, "metadata": metadata, "expiresAt": expiry})
    }

    /// Running commands end either way: a receipt says that nothing runs any more.
    async fn end(self, end: End) -> Answer<Fate> {
        let Self { lease, backend, mut follower } = self;
        follower.shutdown().await;
        let id = lease.id().to_owned();
        // Some providers park a sandbox with its processes.
        let is_parked = end == End::Release && lease.record().key.is_some();
        let stopped = if is_parked { found(backend.leases.stop(&id).await) } else { Ok(None) };
        match found(lease.release().await) {
            Ok(Some(Fate::Destroyed)) => Ok(Fate::Destroyed),
            Ok(Some(fate)) if end == End::Release => Ok(stopped.map(|_| fate)?),
            _ => end_stored(&backend, &id, end).await,
        }
    }
}

/// Ends a lease that this process does not hold, such as one of a worker that was killed.
async fn end_stored(backend: &Backend, id: &str, end: End) -> Answer<Fate> {
    let Some(record) = backend.record(id).await? else { return Ok(Fate::Destroyed) };
    let is_wanted = record.key.is_some() || record.keep;
    if end == End::Release
        && is_wanted
        && record.state != LeaseState::Destroying
        && found(backend.leases.stop(id).await)?.is_some()
        && backend.record(id).await?.is_some()
    {
        return Ok(Fate::Parked);
    }
    match backend.leases.remove(id).await {
        // Only a confirmed deletion takes a lease off the record.
        Err(error) if backend.record(id).await?.is_some() => Err(error.into()),
        _ => Ok(Fate::Destroyed),
    }
}

fn found<T>(result: sandbox::Result<T>) -> sandbox::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

fn board(backend: &Backend, params: &Params) -> Answer<Option<Board>> {
    let given = backend.board.as_ref().zip(params.company_id.as_ref());
    let board = given.map(|((url, token), company)| Board::new(url, token.as_ref(), company));
    board.transpose().map_err(|error| Fault::new(format!("boardUrl or boardToken: {error}")))
}

fn lease_request(backend: &Backend, params: &Params) -> Answer<LeaseRequest> {
    let run = params.run_id.clone().map_or_else(random_id, Ok)?;
    let mut request = backend
        .request
        .clone()
        .with_label("paperclip-provider", "sandlease")
        .with_label("paperclip-run", &run);
    let identity = &mut request.identity;
    (identity.run, identity.company) = (Some(run.clone()), params.company_id.clone());
    (identity.agent, identity.issue) = (params.agent_id.clone(), params.issue_id.clone());
    if let Some(environment) = &params.environment_id {
        request = request.with_label("paperclip-environment", environment);
    }
    if request.reuse != Reuse::PerRun {
        // Paperclip decides who gets it back, and asks by id, so no two acquires share a key.
        request = request.with_reuse(Reuse::Key(format!("paperclip-{run}")));
    }
    request.expires_at = params.requested_expires_at;
    Ok(request)
}

/// Paperclip never releases a lease that it stopped waiting for, so a late one is ended here.
async fn keep_if_in_time(slot: &mut Option<Held>, held: Held, start: Instant, end: End) -> Answer {
    let timeout = held.backend.acquire_timeout;
    let (timeout, remedy) = match end {
        End::Release if timeout > RESUME_TIMEOUT => (RESUME_TIMEOUT, "start the run again"),
        _ => (timeout, "raise timeoutMs"),
    };
    if start.elapsed() <= timeout {
        return Ok(slot.insert(held).describe());
    }
    let fate = match held.end(end).await {
        Ok(fate) => fate.to_string(),
        Err(fault) => format!("left for the next sweep ({})", fault.message),
    };
    Err(Fault::new(format!(
        "the sandbox took over {} to get ready, and is {fate}; {remedy}",
        humantime::format_duration(timeout)
    )))
}

impl Holdings {
    pub(super) async fn acquire(&self, params: &Params) -> Answer {
        let start = Instant::now();
        let backend = self.backends.of(params)?;
        let board = board(&backend, params)?;
        let lease = backend.leases.acquire(lease_request(&backend, params)?).await?;
        let mut slot = self.slot(lease.id()).write_owned().await;
        if let Some(held) = &*slot {
            return Ok(held.describe());
        }
        let held = Held::new(lease, backend, board, params);
        keep_if_in_time(&mut slot, held, start, End::Destroy).await
    }

    pub(super) async fn resume(&self, params: &Params) -> Answer {
        let (start, id) = (Instant::now(), params.lease_id()?);
        let mut slot = self.slot(id).write_owned().await;
        if let Some(held) = slot.take() {
            // Its release never came, and what the last run left running must not meet the next.
            held.end(End::Release).await?;
        }
        // Paperclip does not say which run it is for, but the last run's grants must not last.
        let run = params.run_id.clone().map_or_else(random_id, Ok)?;
        match self.hold(id, Some(&run), params).await? {
            Some(held) => keep_if_in_time(&mut slot, held, start, End::Release).await,
            None => Ok(json!({"providerLeaseId": null, "metadata": {"expired": true}})),
        }
    }

    pub(super) async fn realize(&self, params: &Params) -> Answer {
        Ok(json!({"cwd": self.held(params).await?.lease.sandbox().workspace}))
    }

    pub(super) async fn end(&self, params: &Params, end: End) -> Answer {
        // Paperclip also ends leases that never got a sandbox, and takes no receipt for those.
        let Ok(id) = params.lease_id() else { return Ok(Value::Null) };
        let mut slot = self.slot(id).write_owned().await;
        let fate = match slot.take() {
            Some(held) => held.end(end).await?,
            None => end_stored(&*self.backends.of(params)?, id, end).await?,
        };
        let state = if fate == Fate::Destroyed { "destroyed" } else { "stopped" };
        Ok(json!({"providerLeaseId": id, "state": state}))
    }

    /// The call's lease, taken over from the store if an earlier worker died holding it.
    pub(super) async fn held(
        &self,
        params: &Params,
    ) -> Answer<OwnedRwLockReadGuard<Option<Held>, Held>> {
        let id = params.lease_id()?;
        let slot = self.slot(id);
        let shared = slot.clone().read_owned().await;
        if let Ok(held) = OwnedRwLockReadGuard::try_map(shared, Option::as_ref) {
            return Ok(held);
        }
        let mut slot = slot.write_owned().await;
        if slot.is_none() {
            // A straggling command must not wake what was released: nobody would release it again.
            let record = self.backends.of(params)?.record(id).await?;
            if record.is_some_and(|record| record.state == LeaseState::Held) {
                *slot = self.hold(id, None, params).await?;
            }
        }
        OwnedRwLockReadGuard::try_map(slot.downgrade(), Option::as_ref).map_err(|_| {
            Fault::new(format!("lease {id:.64} was released or has expired; acquire another"))
        })
    }

    async fn hold(&self, id: &str, run: Option<&str>, params: &Params) -> Answer<Option<Held>> {
        let backend = self.backends.of(params)?;
        let board = board(&backend, params)?;
        let lease = found(match run {
            Some(run) => backend.leases.resume_for(id, run, backend.request.access.clone()).await,
            None => backend.leases.resume(id, backend.request.access.clone()).await,
        })?;
        Ok(lease.map(|lease| Held::new(lease, backend, board, params)))
    }
}
