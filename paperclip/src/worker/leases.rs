//! Acquires, holds and ends leases for Paperclip, which names them by id.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::future::join_all;
use parking_lot::Mutex;
use sandlease_gate::ApprovalTicket;
use sandlease_runner::failure::FailureKind;
use sandlease_sandbox_core::remote::found;
use sandlease_sandbox_core::{Disposition, LeaseState};
use serde_json::{Value, json};
use tokio::sync::{OwnedRwLockReadGuard, RwLock, watch};
use tokio::time::timeout;

use super::backend::{Backend, Backends};
use super::health::Health;
use super::held::{End, Held, end_stored, release};
use super::request::lease_request;
use super::wire::{Answer, Fault, Host};
use super::{Params, events, probe};
use crate::Board;

/// Paperclip waits a minute for a resume, whatever `timeoutMs` is.
const RESUME_TIMEOUT: Duration = Duration::from_secs(55);
const BOARD_TIME: Duration = Duration::from_secs(10);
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
        let end = async |slot: Slot| release(slot.write().await.take(), &self.host).await;
        join_all(slots.into_values().map(end)).await;
    }

    /// Paperclip never releases a lease that it stopped waiting for, so a late one is ended here.
    async fn keep_if_in_time(
        &self,
        slot: &mut Option<Held>,
        held: Held,
        start: Instant,
        end: End,
    ) -> Answer {
        let timeout = held.backend.acquire_timeout;
        let (timeout, remedy) = match end {
            End::Release if timeout > RESUME_TIMEOUT => (RESUME_TIMEOUT, "start the run again"),
            _ => (timeout, "raise timeoutMs"),
        };
        if start.elapsed() <= timeout {
            return Ok(slot.insert(held).describe());
        }
        let disposition = match held.end(end, &self.host, None).await {
            Ok(disposition) => disposition.to_string(),
            Err(fault) => format!("left for the next sweep ({})", fault.message),
        };
        Err(Fault::new(format!(
            "the sandbox took over {} to get ready, and is {disposition}; {remedy}",
            humantime::format_duration(timeout)
        )))
    }

    pub(super) async fn acquire(&self, params: &Params) -> Answer {
        let (start, mut store, mut board, mut has_acp) = (Instant::now(), None, None, None);
        let acquire = async {
            let backend = self.backends.of(params)?;
            (store, board) = (Some(backend.metadata.clone()), backend.board(params)?);
            let request = lease_request(&backend, &self.host, params).await?;
            self.catch_up(&backend, &board, params).await;
            let lease = backend.leases().acquire(request).await?;
            if params.is_test() {
                match probe::examine(&lease, board.as_ref()).await {
                    Ok(found) => has_acp = Some(found),
                    Err(fault) => {
                        return lease.discard().await.map_err(Fault::from).and(Err(fault));
                    }
                }
            }
            let mut slot = self.slot(lease.id()).write_owned().await;
            if let Some(held) = &*slot {
                return Ok(held.describe());
            }
            let held = Held::new(lease, backend, board.clone(), params);
            self.keep_if_in_time(&mut slot, held, start, End::Destroy).await
        };
        let acquired = acquire.await;
        let problem = acquired.as_ref().err().map(|it| it.message.clone());
        self.health.note(params, store, board, problem, has_acp);
        acquired
    }

    /// An approval wakes the agent, whose run may get here before the news of that approval.
    async fn catch_up(&self, backend: &Backend, board: &Option<Board>, params: &Params) {
        self.health.note(params, Some(backend.metadata.clone()), board.clone(), None, None);
        self.backends.recall(&self.host, params, backend).await;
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
            held.end(End::Release, &self.host, params.invocation.as_deref()).await?;
        }
        let backend = self.backends.of(params)?;
        let (board, request) =
            (backend.board(params)?, lease_request(&backend, &self.host, params).await?);
        self.catch_up(&backend, &board, params).await;
        let Some(lease) = found(backend.leases().resume_as(id, request).await)? else {
            return Ok(json!({"providerLeaseId": null, "metadata": {"expired": true}}));
        };
        self.keep_if_in_time(
            &mut slot,
            Held::new(lease, backend, board, params),
            start,
            End::Release,
        )
        .await
    }

    /// Ends a lease that Paperclip did not ask to end.
    pub(super) async fn destroy(&self, backend: &Backend, id: &str) -> Answer<Disposition> {
        let mut slot = self.slot(id).write_owned().await;
        match slot.take() {
            Some(mut held) => {
                // Whoever asked for this gives up the work.
                held.usage.get_mut().source = None;
                held.end(End::Destroy, &self.host, None).await
            }
            None => end_stored(backend, id, End::Destroy).await,
        }
    }

    pub(super) async fn end(&self, params: &Params, end: End) -> Answer {
        // Paperclip also ends leases that never got a sandbox, and takes no receipt for those.
        let Ok(id) = params.lease_id() else { return Ok(Value::Null) };
        let mut slot = self.slot(id).write_owned().await;
        let disposition = match slot.take() {
            Some(held) => held.end(end, &self.host, params.invocation.as_deref()).await?,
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
                let lease =
                    found(backend.leases().resume(id, backend.request.access.clone()).await)?;
                *slot = lease.map(|lease| Held::new(lease, backend, board, params));
            }
        }
        OwnedRwLockReadGuard::try_map(slot.downgrade(), Option::as_ref).map_err(|_| {
            Fault::new(format!("lease {id:.64} was released or has expired; acquire another"))
        })
    }

    /// Ends the work of a run that was cancelled, which Paperclip itself would leave running.
    pub(super) fn cancel(&self, run: &str) {
        self.backends.mark_failed(run, FailureKind::Interrupted, "it was cancelled in Paperclip");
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

    fn peek<T>(&self, id: &str, look: impl FnOnce(&Held) -> T) -> Option<T> {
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
                let idle = slot.take_if(|held| !before.1 && activity(held) == Some(before));
                release(idle, &self.host).await;
            }
        }
    }
}
