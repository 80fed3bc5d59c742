//! One lease while Paperclip has it, and its end.

use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use sandlease_gate::Gatekeeper;
use sandlease_runner::Observed;
use sandlease_sandbox_core::remote::found;
use sandlease_sandbox_core::{Disposition, Lease, LeaseState, Sandbox};
use serde_json::{Value, json};
use tokio::sync::OnceCell;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::wire::{Answer, Fault, Host};
use super::{Backend, Params, Variables, dropped};
use crate::Board;

/// Slow enough for ShoreGuard's rate limit with several sandboxes.
const LOOK_EVERY: Duration = Duration::from_secs(3);
const LAST_LOOK_TIME: Duration = Duration::from_secs(15);

pub(super) struct Held {
    pub(super) lease: Lease,
    pub(super) backend: Arc<Backend>,
    filer: Filer,
    /// Files its requests until it is dropped.
    follower: JoinSet<Infallible>,
    pub(super) usage: Mutex<Usage>,
    /// All commands of its run share this, and so one cap.
    observed: OnceCell<Observed>,
}

/// What a lease's commands have shown.
#[derive(Default)]
pub(super) struct Usage {
    /// Paperclip's id of the run, which a resume does not give.
    pub(super) run: Option<String>,
    /// The variables that were kept out of the sandbox's Claude Code settings.
    pub(super) seeded: Variables,
    /// The workspace's folder on the server.
    pub(super) source: Option<PathBuf>,
    pub(super) started: u64,
    /// Each running command has a clone.
    pub(super) running: Arc<()>,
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

impl Held {
    pub(super) fn new(
        lease: Lease,
        backend: Arc<Backend>,
        board: Option<Board>,
        params: &Params,
    ) -> Self {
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
        Self { lease, backend, filer, follower, usage: usage.into(), observed: OnceCell::new() }
    }

    fn run(&self) -> String {
        self.usage.lock().run.clone().or(self.lease.record().identity.run).unwrap_or_default()
    }

    /// The run goes on record at the first call, by when a resumed lease knows its id.
    pub(super) async fn observed(&self) -> Answer<&Observed> {
        let Backend { runner, settings, .. } = &*self.backend;
        let observe = async || runner.observe(&self.lease, &self.run(), settings).await;
        self.observed.get_or_try_init(observe).await.map_err(|error| Fault::new(error.to_string()))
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
    pub(super) fn describe(&self) -> Value {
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
    pub(super) async fn end(
        mut self,
        end: End,
        host: &Host,
        call: Option<&str>,
    ) -> Answer<Disposition> {
        let run = self.run();
        let source = self.usage.get_mut().source.take().filter(|_| self.observed.initialized());
        let Self { lease, backend, filer, mut follower, usage, observed } = self;
        follower.shutdown().await;
        if let Some(observed) = observed.into_inner() {
            observed.end().await;
        }
        if let Some(source) = source
            && let Some(body) = dropped::save(&backend, &lease, &run, source).await
        {
            let company = lease.record().identity.company;
            let comment = json!({"companyId": company, "issueId": filer.issue, "body": body});
            if host.ask("issues.createComment", comment, call).await.is_none() {
                tracing::warn!("{body}");
            }
        }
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
        let stopped = if is_parked { found(backend.leases().stop(&id).await) } else { Ok(None) };
        match found(lease.release().await) {
            Ok(Some(Disposition::Destroyed)) => Ok(Disposition::Destroyed),
            Ok(Some(disposition)) if end == End::Release => Ok(stopped.map(|_| disposition)?),
            _ => end_stored(&backend, &id, end).await,
        }
    }
}

/// For a release that nobody waits for.
pub(super) async fn release(held: Option<Held>, host: &Host) {
    let Some(held) = held else { return };
    let id = held.lease.id().to_owned();
    if let Err(Fault { message, .. }) = held.end(End::Release, host, None).await {
        tracing::warn!("lease {id} is left for the next sweep: {message}");
    }
}

/// Ends a lease that this process does not hold, such as one of a worker that was killed.
pub(super) async fn end_stored(backend: &Backend, id: &str, end: End) -> Answer<Disposition> {
    let Some(record) = backend.record(id).await? else { return Ok(Disposition::Destroyed) };
    let is_wanted = record.key.is_some() || record.keep;
    if end == End::Release
        && is_wanted
        && record.state != LeaseState::Destroying
        && found(backend.leases().stop(id).await)?.is_some()
        && backend.record(id).await?.is_some()
    {
        return Ok(Disposition::Parked);
    }
    match backend.leases().remove(id).await {
        // Only a confirmed deletion takes a lease off the record.
        Err(error) if backend.record(id).await?.is_some() => Err(error.into()),
        _ => Ok(Disposition::Destroyed),
    }
}
