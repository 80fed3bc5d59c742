use std::collections::BTreeMap;
use std::time::SystemTime;

use sandlease_naming::{Identity, Labels, Ownership, SandboxName};
use serde::{Deserialize, Serialize};

use crate::{
    Error, ErrorKind, Holder, LeaseId, Place, Result, RunId, Sandbox, SandboxId, Spec, rfc3339,
};

/// The state of a lease.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize, strum::Display)]
#[strum(serialize_all = "snake_case")]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum LeaseState {
    /// The name is chosen; the sandbox may exist.
    Creating,
    /// One holder is using it, or was when it died.
    Held,
    /// Waiting for the same reuse key.
    Parked,
    /// Stopped, with work that was not exported.
    Kept,
    /// Frozen, for forks to start from.
    Snapshot,
    /// Its deletion is not confirmed.
    Destroying,
}

/// What the store knows of one lease. It is written before the sandbox is made, and removed
/// only once its deletion is confirmed.
#[derive(Clone, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[non_exhaustive]
pub struct LeaseRecord {
    /// The lease's id, which stays the same across reuse.
    pub id: LeaseId,
    /// Its state.
    pub state: LeaseState,
    /// Where its sandbox lives.
    pub place: Place,
    /// The sandbox's name.
    pub sandbox: SandboxName,
    /// The provider's id for the sandbox, once known.
    pub sandbox_id: Option<SandboxId>,
    /// The owner label that the sandbox carries.
    pub owner: String,
    /// What the sandbox is made of.
    pub spec: Spec,
    /// The reuse key, if it is to be parked on release.
    pub key: Option<String>,
    /// Whom its latest holder worked for.
    pub identity: Identity,
    /// Its latest holder's own labels.
    pub labels: Labels,
    /// The process id of its latest holder, for people to read. Liveness is told by a lock.
    pub holder_pid: u32,
    /// When it was first acquired.
    #[serde(with = "rfc3339")]
    pub created_at: SystemTime,
    /// When it expires unless it is renewed.
    #[serde(with = "rfc3339")]
    pub expires_at: SystemTime,
    /// The caller's own expiry, which no renewal passes.
    #[serde(with = "rfc3339::optional")]
    pub not_after: Option<SystemTime>,
    /// The run whose changes are still inside.
    #[serde(rename = "changes_inside")]
    pub unsaved_run: Option<RunId>,
    /// Whether someone stopped it under its latest holder.
    pub stopped: bool,
    /// Whether it was ever stopped with no key, so that its files stay until it expires or is
    /// removed.
    pub keep: bool,
    /// What holders left for later holders.
    pub notes: BTreeMap<String, String>,
    /// The snapshot that its sandbox is a fork of.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fork_of: Option<LeaseId>,
    /// A snapshot's size.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bytes: Option<u64>,
    /// Held only by an acquire that failed, so its processes are still those that were parked.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) is_unused: bool,
}

impl LeaseRecord {
    /// When a sweep next has something to check: `None` for any time.
    pub fn due_at(&self) -> Option<SystemTime> {
        use LeaseState::{Kept, Parked, Snapshot};
        matches!(self.state, Parked | Kept | Snapshot).then_some(self.expires_at)
    }

    /// Whether it is a snapshot, or is being made one.
    pub fn is_snapshot(&self) -> bool {
        self.key.as_ref().is_some_and(|key| key.starts_with(super::snapshot::KEY_PREFIX))
    }

    /// A held lease outlives its deadline where the service allows, so that a crash loses no work.
    pub(crate) fn is_expired(&self, now: SystemTime) -> bool {
        self.due_at().into_iter().chain(self.not_after).any(|end| end <= now)
    }

    /// Its latest holder.
    pub fn holder(&self) -> Holder {
        Holder {
            run: self.identity.run.clone().unwrap_or_else(|| self.id.to_string()),
            key: self.key.clone(),
            issue: self.identity.issue.as_ref().map(|issue| match &self.identity.company {
                Some(company) => format!("{company}/{issue}"),
                None => issue.clone(),
            }),
        }
    }

    pub(crate) fn span(&self) -> tracing::Span {
        tracing::info_span!("lease", id = %self.id, sandbox = %self.sandbox)
    }

    /// For a step that the next sweep repeats.
    pub(crate) fn warn_if_left<T>(&self, done: Result<T>) {
        if let Err(error) = done {
            tracing::warn!(lease = %self.id, %error, "left for the next sweep");
        }
    }

    /// A stop that came while the sandbox was starting found nothing to end.
    pub(crate) fn check_wanted(&self) -> Result<()> {
        if self.state == LeaseState::Held && !self.stopped {
            return Ok(());
        }
        let message = format!("lease {} was stopped or removed while it started", self.id);
        Err(Error::new(ErrorKind::NotRunning, message))
    }

    pub(crate) fn has_work_to_keep(&self) -> bool {
        self.unsaved_run.is_some() || self.keep
    }

    /// Moves on, unless someone has condemned the lease meanwhile.
    pub(crate) fn enter(&mut self, state: LeaseState) {
        if self.state != LeaseState::Destroying {
            self.state = state;
        }
    }

    pub(crate) fn sandbox_labels(&self, expires_at: SystemTime) -> Labels {
        let mut ownership = Ownership::new(&self.owner, self.id.clone(), expires_at);
        ownership.identity = self.identity.clone();
        self.labels.clone().into_iter().chain(ownership.to_labels()).collect()
    }

    /// A name can be taken again, by anyone, so it proves nothing alone.
    pub(crate) fn owns(&self, sandbox: &Sandbox) -> bool {
        self.sandbox_id.as_ref().is_none_or(|id| *id == sandbox.id)
            && Ownership::from_labels(&sandbox.labels)
                .is_some_and(|found| found.owner == self.owner && self.id == found.lease)
    }
}
