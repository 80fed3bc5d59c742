//! Acquires, holds and ends leases for Paperclip, which names them by id.

use std::collections::{HashMap, VecDeque};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use sandlease_gate::{ApprovalTicket, Gatekeeper, Meter, Prices};
use sandlease_runner::Task;
use sandlease_sandbox_core::remote::found;
use sandlease_sandbox_core::{Disposition, Lease, LeaseState, Sandbox};
use serde_json::{Value, json};
use tokio::sync::{OwnedRwLockReadGuard, RwLock, watch};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::backend::{Backend, Backends};
use super::health::Health;
use super::request::lease_request;
use super::wire::{Answer, Fault, Host};
use super::{Params, Variables, events, probe};
use crate::Board;

/// Paperclip waits a minute for a resume, whatever `timeoutMs` is.
const RESUME_TIMEOUT: Duration = Duration::from_secs(55);
/// Slow enough for ShoreGuard's rate limit with several sandboxes.
const LOOK_EVERY: Duration = Duration::from_secs(3);
const BOARD_TIME: Duration = Duration::from_secs(10);
const LAST_LOOK_TIME: Duration = Duration::from_secs(15);
const REMEMBERED_CANCELLATIONS: usize = 1024;
/// Once its agent has ended, Paperclip exports a run's work and releases the lease itself.
const IDLE_TIME: Duration = Duration::from_secs(10);

/// Commands share it while they start. Whatever begins or ends the holding has it alone.
type Slot = Arc<RwLock<Option<Held>>>;

pub(super) struct ActiveLeases {
    pub(super) host: Arc<Host>,
    pub(super) backends: Arc<Backends>,
    pub(super) health: Health,
    slots: Mutex<HashMap<String, Slot>>,
    /// The latest runs that were cancelled. Their agents may not have started yet.
    cancellations: watch::Sender<VecDeque<String>>,
}

pub(super) struct Held {
    pub(super) lease: Lease,
    pub(super) backend: Arc<Backend>,
    filer: Filer,
    /// Files its requests until it is dropped.
    follower: JoinSet<Infallible>,
    pub(super) usage: Mutex<Usage>,
    /// All commands of its run share this, and so one cap.
    pub(super) meter: Meter,
    pub(super) budget: Option<String>,
}

/// What a lease's commands have shown.
#[derive(Default)]
pub(super) struct Usage {
    /// Paperclip's id of the run, which a resume does not give.
    pub(super) run: Option<String>,
    /// The variables that were kept out of the sandbox's Claude Code settings.
    pub(super) seeded: Variables,
    started: u64,
    /// Each running command has a clone.
    running: Arc<()>,
}

#[derive(Clone)]
struct Filer {
    gatekeeper: Gatekeeper,
    sandbox: Sandbox,
    board: Option<Board>,
    issue: Option<String>,
}

impl Filer {
    /// Files the sandbox's requests for the pages, and on the board if there is one.
    async fn look(&self) -> bool {
        let looked = match &self.board {
            Some(board) => board.look(&self.gatekeeper, &self.sandbox, self.issue.as_deref()).await,
            None => self.gatekeeper.file(&self.sandbox).await.map(drop),
        };
        let name = &self.sandbox.name;
        let warn =
            |error: &_| tracing::warn!(sandbox = %name, %error, "its requests are not filed");
        looked.inspect_err(warn).is_ok()
    }
}

#[derive(Clone, Copy, Eq, PartialEq)]
pub(super) enum End {
    /// Keeps the sandbox if it was acquired for reuse.
    Release,
    Destroy,
}

impl ActiveLeases {
    pub(super) fn new(host: Arc<Host>, backends: Backends) -> Self {
        let (health, slots, cancellations) = Default::default();
        Self { host, backends: Arc::new(backends), health, slots, cancellations }
    }

    fn slot(&self, id: &str) -> Slot {
        let mut slots = self.slots.lock();
        slots.retain(|_, slot| {
            Arc::strong_count(slot) > 1 || slot.try_read().is_ok_and(|held| held.is_some())
        });
        slots.entry(id.to_owned()).or_default().clone()
    }

    pub(super) async fn release_all(&self) {
        let slots = std::mem::take(&mut *self.slots.lock());
        let mut releases = JoinSet::new();
        for slot in slots.into_values() {
            releases.spawn(async move { release(slot.write().await.take()).await });
        }
        while releases.join_next().await.is_some() {}
    }
}

impl Held {
    fn new(lease: Lease, backend: Arc<Backend>, board: Option<Board>, params: &Params) -> Self {
        let (gatekeeper, sandbox) = (backend.gatekeeper.clone(), lease.sandbox().clone());
        let filer = Filer { gatekeeper, sandbox, board, issue: params.issue_id.clone() };
        // A service reports its requests late, and limits how often it is asked.
        let pause =
            LOOK_EVERY * if lease.capabilities().asks || filer.board.is_some() { 1 } else { 4 };
        let (mut follower, own) = (JoinSet::new(), filer.clone());
        follower.spawn(async move {
            loop {
                sleep(if own.look().await { pause } else { pause * 3 }).await;
            }
        });
        let usage = Usage { run: params.run_id.clone(), ..Usage::default() };
        let cap = params.config.get("maxBudgetUsd").and_then(Value::as_f64).filter(|it| *it > 0.0);
        let meter = Meter::new(Prices::default()).with_cap(cap.unwrap_or(Task::DEFAULT_CAP_USD));
        let budget = params.config.get("budget").and_then(Value::as_str).map(str::to_owned);
        Self { lease, backend, filer, follower, usage: usage.into(), meter, budget }
    }

    /// The command counts as running until the result is dropped.
    pub(super) fn start_command(&self, run: Option<String>, seeded: Option<Variables>) -> Arc<()> {
        let mut usage = self.usage.lock();
        usage.run = run.or(usage.run.take());
        seeded.into_iter().for_each(|seeded| usage.seeded = seeded);
        usage.started += 1;
        usage.running.clone()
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
    async fn end(self, end: End) -> Answer<Disposition> {
        let Self { lease, backend, filer, mut follower, usage, .. } = self;
        follower.shutdown().await;
        // A denial is often the last thing that a run does.
        let last_look = async {
            if usage.into_inner().started > 0 {
                let _ = lease.access_requests().await;
                filer.look().await;
            }
        };
        let _ = timeout(LAST_LOOK_TIME, last_look).await;
        let id = lease.id().to_owned();
        // Some providers park a sandbox with its processes.
        let is_parked = end == End::Release && lease.record().key.is_some();
        let stopped = if is_parked { found(backend.leases.stop(&id).await) } else { Ok(None) };
        match found(lease.release().await) {
            Ok(Some(Disposition::Destroyed)) => Ok(Disposition::Destroyed),
            Ok(Some(disposition)) if end == End::Release => Ok(stopped.map(|_| disposition)?),
            _ => end_stored(&backend, &id, end).await,
        }
    }
}

/// For a release that nobody waits for.
async fn release(held: Option<Held>) {
    let Some(held) = held else { return };
    let id = held.lease.id().to_owned();
    if let Err(Fault { message, .. }) = held.end(End::Release).await {
        tracing::warn!("lease {id} is left for the next sweep: {message}");
    }
}

/// Ends a lease that this process does not hold, such as one of a worker that was killed.
async fn end_stored(backend: &Backend, id: &str, end: End) -> Answer<Disposition> {
    let Some(record) = backend.record(id).await? else { return Ok(Disposition::Destroyed) };
    let is_wanted = record.key.is_some() || record.keep;
    if end == End::Release
        && is_wanted
        && record.state != LeaseState::Destroying
        && found(backend.leases.stop(id).await)?.is_some()
        && backend.record(id).await?.is_some()
    {
        return Ok(Disposition::Parked);
    }
    match backend.leases.remove(id).await {
        // Only a confirmed deletion takes a lease off the record.
        Err(error) if backend.record(id).await?.is_some() => Err(error.into()),
        _ => Ok(Disposition::Destroyed),
    }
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
    let disposition = match held.end(end).await {
        Ok(disposition) => disposition.to_string(),
        Err(fault) => format!("left for the next sweep ({})", fault.message),
    };
    Err(Fault::new(format!(
        "the sandbox took over {} to get ready, and is {disposition}; {remedy}",
        humantime::format_duration(timeout)
    )))
}

impl ActiveLeases {
    pub(super) async fn acquire(&self, params: &Params) -> Answer {
        let (start, mut store, mut board) = (Instant::now(), None, None);
        let acquire = async {
            let backend = self.backends.of(params)?;
            (store, board) = (Some(backend.metadata.clone()), backend.board(params)?);
            let request = lease_request(&backend, &self.host, params).await?;
            self.catch_up(&backend, &board, params).await;
            let lease = backend.leases.acquire(request).await?;
            if params.is_test()
                && let Err(fault) = probe::examine(&lease, board.as_ref()).await
            {
                return lease.discard().await.map_err(Fault::from).and(Err(fault));
            }
            let mut slot = self.slot(lease.id()).write_owned().await;
            if let Some(held) = &*slot {
                return Ok(held.describe());
            }
            let held = Held::new(lease, backend, board.clone(), params);
            keep_if_in_time(&mut slot, held, start, End::Destroy).await
        };
        let acquired = acquire.await;
        let problem = acquired.as_ref().err().map(|it| it.message.clone());
        self.health.note(params, store, board, problem);
        acquired
    }

    /// An approval wakes the agent, whose run may get here before the news of that approval.
    async fn catch_up(&self, backend: &Backend, board: &Option<Board>, params: &Params) {
        self.health.note(params, Some(backend.metadata.clone()), board.clone(), None);
        let is_for_it = |filing: &ApprovalTicket| {
            params.issue_id.is_some() && filing.identity.issue == params.issue_id
        };
        let _ = timeout(BOARD_TIME, events::sync(self, backend, is_for_it)).await;
    }

    pub(super) async fn resume(&self, params: &Params) -> Answer {
        let (start, id) = (Instant::now(), params.lease_id()?);
        let mut slot = self.slot(id).write_owned().await;
        if let Some(held) = slot.take() {
            // Its release never came, and what the last run left running must not meet the next.
            held.end(End::Release).await?;
        }
        let backend = self.backends.of(params)?;
        let (board, request) =
            (backend.board(params)?, lease_request(&backend, &self.host, params).await?);
        self.catch_up(&backend, &board, params).await;
        let Some(lease) = found(backend.leases.resume_as(id, request).await)? else {
            return Ok(json!({"providerLeaseId": null, "metadata": {"expired": true}}));
        };
        keep_if_in_time(&mut slot, Held::new(lease, backend, board, params), start, End::Release)
            .await
    }

    /// Ends a lease that Paperclip did not ask to end.
    pub(super) async fn destroy(&self, backend: &Backend, id: &str) -> Answer<Disposition> {
        let mut slot = self.slot(id).write_owned().await;
        match slot.take() {
            Some(held) => held.end(End::Destroy).await,
            None => end_stored(backend, id, End::Destroy).await,
        }
    }

    pub(super) async fn end(&self, params: &Params, end: End) -> Answer {
        // Paperclip also ends leases that never got a sandbox, and takes no receipt for those.
        let Ok(id) = params.lease_id() else { return Ok(Value::Null) };
        let mut slot = self.slot(id).write_owned().await;
        let disposition = match slot.take() {
            Some(held) => held.end(end).await?,
            None => end_stored(&*self.backends.of(params)?, id, end).await?,
        };
        let state = if disposition == Disposition::Destroyed { "destroyed" } else { "stopped" };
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
            let backend = self.backends.of(params)?;
            if backend.record(id).await?.is_some_and(|record| record.state == LeaseState::Held) {
                let board = backend.board(params)?;
                let lease = found(backend.leases.resume(id, backend.request.access.clone()).await)?;
                *slot = lease.map(|lease| Held::new(lease, backend, board, params));
            }
        }
        OwnedRwLockReadGuard::try_map(slot.downgrade(), Option::as_ref).map_err(|_| {
            Fault::new(format!("lease {id:.64} was released or has expired; acquire another"))
        })
    }

    /// Ends the work of a run that was cancelled, which Paperclip itself would leave running.
    pub(super) fn cancel(&self, run: &str) {
        self.cancellations.send_modify(|runs| {
            runs.push_front(run.to_owned());
            runs.truncate(REMEMBERED_CANCELLATIONS);
        });
    }

    pub(super) fn is_cancelled(&self, run: &str) -> bool {
        self.cancellations.borrow().iter().any(|it| it == run)
    }

    pub(super) async fn cancelled(&self, run: Option<&str>) {
        let is_cancelled = |runs: &VecDeque<String>| runs.iter().any(|it| Some(it.as_str()) == run);
        let _ = self.cancellations.subscribe().wait_for(is_cancelled).await;
    }

    pub(super) fn peek<T>(&self, id: &str, look: impl FnOnce(&Held) -> T) -> Option<T> {
        self.slot(id).try_read().ok()?.as_ref().map(look)
    }

    pub(super) fn is_held(&self, id: &str) -> bool {
        !self.slot(id).try_read().is_ok_and(|held| held.is_none())
    }

    pub(super) fn run_of(&self, id: &str) -> Option<String> {
        self.peek(id, |held| held.usage.lock().run.clone())?
    }

    /// Returns once the run's lease is released: by Paperclip, or here if that has gone quiet.
    pub(super) async fn release_when_idle(&self, run: &str) {
        let activity = |held: &Held| {
            let usage = held.usage.lock();
            let is_its =
                [usage.run.clone(), held.lease.record().identity.run].contains(&Some(run.into()));
            is_its.then(|| (usage.started, Arc::strong_count(&usage.running) > 1))
        };
        let ids = Vec::from_iter(self.slots.lock().keys().cloned());
        for id in ids {
            while let Some(before) = self.peek(&id, activity).flatten() {
                tokio::time::sleep(IDLE_TIME).await;
                let mut slot = self.slot(&id).write_owned().await;
                release(slot.take_if(|held| !before.1 && activity(held) == Some(before))).await;
            }
        }
    }
}
