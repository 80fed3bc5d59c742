use std::path::Path;
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use serde::Serialize;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tracing::{Instrument, Span};

use super::finalize::{Processes, condemn};
use super::{Disposition, LeaseRecord, LeaseState, Leases, to_the_end};
use crate::approvals::AccessRequest;
use crate::{
    Access, Attachment, Capabilities, Captured, Command, Error, ErrorKind, Exceeded, Execution,
    LeaseId, Persistence, Result, Sandbox, StoreLock,
};

/// A timer stands still while the machine sleeps, so deadlines are checked against the clock.
const CHECK_EVERY: Duration = Duration::from_secs(30);
/// Deletion takes time, so it starts this long before a caller's expiry.
const EXPIRY_MARGIN: Duration = Duration::from_secs(5);
const SWEEP_PATIENCE: Duration = Duration::from_secs(30);
const MAX_NOTE_BYTES: usize = 16 * 1024;

/// Where a lease's sandbox came from.
#[derive(Clone, Copy, Debug, Eq, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Origin {
    /// It is new, and there was none to reuse.
    Created,
    /// It is an earlier holder's, with this much of what that holder left.
    Reused(Persistence),
    /// It is new, as the earlier one could not be reused.
    Replaced(Replacement),
}

impl Origin {
    /// Whether an earlier holder's files are there.
    pub fn is_reused(self) -> bool {
        matches!(self, Self::Reused(_))
    }
}

/// Why a sandbox was not reused.
#[derive(Clone, Copy, Debug, Eq, PartialEq, Serialize, derive_more::Display)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Replacement {
    /// The provider no longer has it.
    #[display("its sandbox is gone")]
    Vanished,
    /// It broke, or never finished starting.
    #[display("its sandbox failed")]
    Failed,
    /// It had expired.
    #[display("its sandbox expired")]
    Expired,
    /// Another image, size, limit or preparation was asked for.
    #[display("another image, size or limit was asked for, or its preparation is out of date")]
    SpecChanged,
}

/// The sole use of one sandbox. Its deadline is renewed for as long as it is held.
///
/// End it with [`release`](Self::release). Dropping it never blocks: the release then happens in
/// the background, or at the next sweep if the runtime ends first.
#[derive(Debug)]
#[must_use = "dropping a lease releases it"]
pub struct Lease {
    pub(super) handle: Arc<Handle>,
    is_repeat: bool,
}

/// Orders this process's acquires for one run, and remembers the lease they got.
pub(super) type RunSlot = tokio::sync::Mutex<Weak<Handle>>;

/// What the handles of one lease share. Dropping it tells the keeper to release.
#[derive(Debug)]
pub(super) struct Handle {
    held: Arc<Held>,
    _dropped: oneshot::Sender<()>,
}

pub(super) struct Ready {
    pub(super) record: LeaseRecord,
    pub(super) sandbox: Sandbox,
    pub(super) origin: Origin,
    pub(super) access: Access,
    pub(super) attachment: Attachment,
    pub(super) locks: Vec<StoreLock>,
}

#[derive(Debug)]
struct Held {
    leases: Leases,
    id: LeaseId,
    span: Span,
    sandbox: Sandbox,
    origin: Origin,
    access: Mutex<Access>,
    record: Mutex<LeaseRecord>,
    /// `None` once the release has begun.
    attachment: Mutex<Option<Attachment>>,
    /// Locked around each change, so that none lands after the release.
    tenure: tokio::sync::Mutex<Tenure>,
    sweep: Mutex<Option<JoinHandle<()>>>,
}

#[derive(Debug)]
enum Tenure {
    Holding { _locks: Vec<StoreLock>, renewal_failed: bool },
    Ended(Option<Disposition>),
}

impl Lease {
    pub(super) fn start(leases: Leases, ready: Ready, sweep: Option<JoinHandle<()>>) -> Self {
        let Ready { record, sandbox, origin, access, attachment, locks } = ready;
        let held = Arc::new(Held {
            leases,
            id: record.id.clone(),
            span: record.span(),
            sandbox,
            origin,
            access: Mutex::new(access),
            record: Mutex::new(record),
            attachment: Mutex::new(Some(attachment)),
            tenure: Tenure::Holding { _locks: locks, renewal_failed: false }.into(),
            sweep: Mutex::new(sweep),
        });
        let (dropped, on_drop) = oneshot::channel();
        tokio::spawn(held.clone().keep(on_drop).instrument(held.span.clone()));
        Self { handle: Arc::new(Handle { held, _dropped: dropped }), is_repeat: false }
    }

    pub(super) fn repeat(handle: Arc<Handle>, key: &Option<String>) -> Option<Self> {
        let same = handle.held.attachment.lock().is_some() && handle.held.record.lock().key == *key;
        same.then_some(Self { handle, is_repeat: true })
    }

    /// The lease's id, which stays the same across reuse.
    pub fn id(&self) -> &LeaseId {
        &self.handle.held.id
    }

    /// The sandbox.
    pub fn sandbox(&self) -> &Sandbox {
        &self.handle.held.sandbox
    }

    /// What the sandbox's provider can do.
    pub fn capabilities(&self) -> &Capabilities {
        self.handle.held.leases.provider().capabilities()
    }

    /// Whether the sandbox was reused, what survived, and if not, why.
    pub fn origin(&self) -> Origin {
        self.handle.held.origin
    }

    /// Whether an earlier acquire for the same run id already holds this lease.
    pub fn is_repeat(&self) -> bool {
        self.is_repeat
    }

    /// The record as this holder last wrote it.
    pub fn record(&self) -> LeaseRecord {
        self.handle.held.record.lock().clone()
    }

    /// Starts a command, with the variables that this holder's routes need.
    ///
    /// # Errors
    /// As [`SandboxProvider::exec`](crate::SandboxProvider::exec), and `NotRunning` once the lease
    /// has ended.
    pub async fn exec(&self, command: Command) -> Result<Execution> {
        let held = &self.handle.held;
        let command = held.attachment.lock().as_ref().map(|it| command.with_default_env(it.env()));
        let command = command.ok_or_else(|| held.ended())?;
        held.leases.provider().exec(&held.sandbox, command).instrument(held.span.clone()).await
    }

    /// Runs a command with no input and collects its output. Cancelling kills it.
    ///
    /// # Errors
    /// As [`exec`](Self::exec) and [`Execution::capture`]. A command that fails is no error.
    pub async fn output(&self, command: Command) -> Result<Captured> {
        self.exec(command).await?.capture(Bytes::new()).await
    }

    /// Writes a file whole or not at all, readable by its owner only, making its folders. A
    /// relative path is taken from the workspace. Cancelling kills the command that writes it.
    ///
    /// # Errors
    /// As [`exec`](Self::exec), and `CommandFailed` if the file could not be written.
    pub async fn upload(&self, path: impl AsRef<Path>, content: impl Into<Bytes>) -> Result<()> {
        let content = content.into();
        let command = Command::upload(self.sandbox(), path.as_ref(), content.len());
        self.exec(command).await?.capture(content).await?.into_stdout().map(drop)
    }

    /// Reads a file of up to 64 MiB. A relative path is taken from the workspace.
    ///
    /// # Errors
    /// As [`output`](Self::output), and `CommandFailed` if the file could not be read.
    pub async fn download(&self, path: impl AsRef<Path>) -> Result<Vec<u8>> {
        let path = Path::new(&self.sandbox().workspace).join(path);
        self.output(Command::new("cat").arg(path)).await?.into_stdout()
    }

    /// The sandbox's requests for network access; none if its provider records none.
    ///
    /// # Errors
    /// As [`Approvals::requests`](crate::approvals::Approvals::requests).
    pub async fn access_requests(&self) -> Result<Vec<AccessRequest>> {
        let held = &self.handle.held;
        let Some(approvals) = held.leases.approvals() else { return Ok(Vec::new()) };
        approvals.flush(&held.sandbox).await?;
        approvals.requests(&held.sandbox).await
    }

    /// The limit that has ended the sandbox's processes, if any has. Ask before a
    /// [`restart`](Self::restart), which forgets it.
    pub async fn exceeded(&self) -> Option<Exceeded> {
        let Held { leases, sandbox, .. } = &*self.handle.held;
        let Capabilities { limits, spec_limits, .. } = leases.provider().capabilities();
        (limits.is_some() || !spec_limits.is_empty()).then_some(())?;
        leases.provider().inspect(&sandbox.name).await.ok()??.exceeded
    }

    /// Ends every process in the sandbox and makes it ready again, with its files and routes.
    /// It goes on if the future is dropped.
    ///
    /// # Errors
    /// If the provider could not stop or wake it.
    pub async fn restart(&self) -> Result<()> {
        let access = self.handle.held.access.lock().clone();
        self.restart_with(access).await
    }

    /// As [`restart`](Self::restart), with other hosts and routes from now on.
    ///
    /// # Errors
    /// Also `Unsupported` for rules that the provider cannot enforce.
    pub async fn restart_with(&self, access: Access) -> Result<()> {
        self.capabilities().check_access(&access)?;
        let held = self.handle.held.clone();
        held.access.lock().clone_from(&access);
        to_the_end(async move {
            let mut tenure = held.holding().await?;
            let provider = &held.leases.provider();
            provider.stop(&held.sandbox).await?;
            provider.wake(&held.sandbox).await?;
            let holder = held.record.lock().holder();
            let attachment = held.leases.connect(&held.sandbox, holder, &access).await?;
            *held.attachment.lock() = Some(attachment);
            // The stop may have ended what was to act if this holder dies.
            if held.record.lock().has_work_to_keep() {
                held.renew(&mut tenure).await;
            }
            Ok(())
        })
        .await
    }

    /// What this or an earlier holder of the sandbox noted under `key`.
    pub fn note(&self, key: &str) -> Option<String> {
        self.handle.held.record.lock().notes.get(key).cloned()
    }

    /// Leaves a note for later holders. Notes are stored in clear: keep secrets out.
    ///
    /// # Errors
    /// `InvalidInput` if the notes would pass 16 KiB in all. `Storage` if it was not stored.
    pub async fn set_note(&self, key: impl Into<String>, value: impl Into<String>) -> Result<()> {
        let (key, value) = (key.into(), value.into());
        let notes = self.record().notes;
        let others = notes.iter().filter(|(other, _)| **other != key);
        let size: usize = others.chain([(&key, &value)]).map(|(k, v)| k.len() + v.len()).sum();
        if size > MAX_NOTE_BYTES {
            return Err(Error::invalid("a lease's notes come to 16 KiB at most; store a file"));
        }
        self.change(|record| drop(record.notes.insert(key, value))).await
    }

    /// Records that `run` has work in the sandbox, so that it is kept after a release, and after
    /// this holder's death.
    ///
    /// # Errors
    /// `Storage` if it was not stored.
    pub async fn mark_unsaved(&self, run: impl Into<String>) -> Result<()> {
        let run = run.into();
        self.change(|record| record.unsaved_run = Some(run.into())).await
    }

    /// Records that the work has been exported.
    ///
    /// # Errors
    /// `Storage` if it was not stored.
    pub async fn clear_unsaved(&self) -> Result<()> {
        self.change(|record| record.unsaved_run = None).await
    }

    /// Ends the lease, for every handle to it: closes its routes, then parks, keeps or destroys
    /// the sandbox. It goes on if the future is dropped.
    ///
    /// # Errors
    /// If the provider or the store failed. The lease then stays on record, unheld, and the next
    /// sweep or acquire finishes the work.
    pub async fn release(self) -> Result<Disposition> {
        let held = self.handle.held.clone();
        to_the_end(async move {
            let disposition = held.release().await;
            // A short-lived program would otherwise end before any of its sweeps did.
            let sweep = held.sweep.lock().take();
            if let Some(sweep) = sweep {
                let _ = tokio::time::timeout(SWEEP_PATIENCE, sweep).await;
            }
            drop(self);
            disposition
        })
        .await
    }

    /// As [`release`](Self::release), but destroys the sandbox, whatever its key or its contents.
    ///
    /// # Errors
    /// As [`release`](Self::release).
    pub async fn discard(self) -> Result<Disposition> {
        let condemned = self.change(condemn).await;
        condemned.and(self.release().await)
    }

    /// Ends a lease that [`Leases::snapshot`](crate::Leases::snapshot) gave, and makes its sandbox
    /// that snapshot. It goes on if the future is dropped.
    ///
    /// # Errors
    /// `InvalidInput` for any other lease. If the provider or the store failed, the lease is still
    /// held, and its release destroys the sandbox.
    pub async fn snapshot(&self) -> Result<()> {
        let held = self.handle.held.clone();
        to_the_end(async move {
            let mut tenure = held.holding().await?;
            held.leases.freeze(&held.id, &held.sandbox).await?;
            held.attachment.lock().take();
            *tenure = Tenure::Ended(Some(Disposition::Kept));
            Ok(())
        })
        .await
    }

    async fn change(&self, change: impl FnOnce(&mut LeaseRecord) + Send + 'static) -> Result<()> {
        let held = self.handle.held.clone();
        to_the_end(async move {
            let mut tenure = held.holding().await?;
            let record = held.leases.update(&held.id, change).await?;
            let has_work = record.has_work_to_keep();
            let earlier = std::mem::replace(&mut *held.record.lock(), record);
            if has_work && !earlier.has_work_to_keep() {
                held.renew(&mut tenure).await;
            }
            Ok(())
        })
        .await
    }
}

impl Held {
    fn ended(&self) -> Error {
        let message = format!("lease {} was released or has expired; acquire another", self.id);
        Error::new(ErrorKind::NotRunning, message)
    }

    async fn holding(&self) -> Result<tokio::sync::MutexGuard<'_, Tenure>> {
        let tenure = self.tenure.lock().await;
        match *tenure {
            Tenure::Holding { .. } => Ok(tenure),
            Tenure::Ended(_) => Err(self.ended()),
        }
    }

    async fn release(&self) -> Result<Disposition> {
        let mut tenure = self.tenure.lock().await;
        if let Tenure::Ended(disposition) = *tenure {
            return disposition.ok_or_else(|| self.ended());
        }
        self.attachment.lock().take();
        // Read again: another process may have stopped or condemned the lease.
        let finalize = async {
            self.leases.finalize(&self.leases.get_here(&self.id).await?, Processes::Leave).await
        };
        let disposition = finalize.instrument(self.span.clone()).await;
        if disposition.is_err() {
            // The sandbox must wait for a sweep, but its commands need not run until then.
            let _ = self.leases.provider().stop(&self.sandbox).await;
        }
        *tenure = Tenure::Ended(disposition.as_ref().ok().copied());
        disposition
    }

    /// Renews the deadline until the last handle is dropped or the caller's expiry comes.
    async fn keep(self: Arc<Self>, dropped: oneshot::Receiver<()>) {
        tokio::select! {
            _ = dropped => {}
            () = self.renew_forever() => {}
            () = self.expiry() => {
                if let Ok(_tenure) = self.holding().await
                    && self.leases.update(&self.id, condemn).await.is_err()
                {
                    let _ = self.leases.provider().stop(&self.sandbox).await;
                }
            }
        }
        if matches!(*self.tenure.lock().await, Tenure::Ended(_)) {
            return;
        }
        let released = self.release().await;
        self.record.lock().warn_if_left(released);
    }

    async fn expiry(&self) {
        let Some(end) = self.record.lock().not_after else { return std::future::pending().await };
        let left = || end.duration_since(self.leases.now()).unwrap_or_default();
        let margin = EXPIRY_MARGIN.min(left() / 4);
        while left() > margin {
            tokio::time::sleep(CHECK_EVERY.min(left().saturating_sub(margin))).await;
        }
    }

    async fn renew_forever(&self) {
        let ttl = self.leases.settings.held_ttl;
        loop {
            tokio::time::sleep(CHECK_EVERY.min(ttl / 6)).await;
            let Ok(mut tenure) = self.holding().await else { return };
            let record = self.record.lock().clone();
            let is_due = self.leases.deadline(ttl, record.not_after) >= record.expires_at + ttl / 4;
            if is_due || matches!(*tenure, Tenure::Holding { renewal_failed: true, .. }) {
                self.renew(&mut tenure).await;
            }
        }
    }

    async fn renew(&self, tenure: &mut Tenure) {
        let record = self.record.lock().clone();
        let (Tenure::Holding { renewal_failed, .. }, LeaseState::Held) = (tenure, record.state)
        else {
            return;
        };
        let expires_at = self.leases.deadline(self.leases.settings.held_ttl, record.not_after);
        let renew = async {
            self.leases.renew(&record, &self.sandbox, expires_at).await?;
            self.leases.update(&self.id, move |record| record.expires_at = expires_at).await
        };
        let renewed = renew.await;
        *renewal_failed = renewed.is_err();
        match renewed {
            Ok(record) => *self.record.lock() = record,
            Err(error) => tracing::warn!(lease = %self.id, %error, "will renew again shortly"),
        }
    }
}
