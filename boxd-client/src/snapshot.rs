//! Saved memory and disk, to make machines from.

use std::time::Duration;

use derive_more::Display;
use serde::Serialize;
use strum::{AsRefStr, EnumString};

use crate::error::printable;
use crate::machine::poll;
use crate::wire::pb;
use crate::{Client, Error, ErrorKind, Machine, Result, check};

/// How far a snapshot has come.
#[derive(Clone, Debug, Eq, PartialEq, Serialize, Display, AsRefStr, EnumString)]
#[display("{}", printable(self.as_ref()))]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
#[non_exhaustive]
pub enum SnapshotStatus {
    /// Being saved.
    Pending,
    /// Can be restored.
    Ready,
    /// Could not be saved.
    Failed,
    /// A value that this client does not know.
    #[serde(untagged)]
    #[strum(default, transparent)]
    Other(String),
}

/// A snapshot as boxd last saw it.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Snapshot {
    /// boxd's id.
    pub id: String,
    /// Its name.
    pub name: String,
    /// Its latest version. Saving under the same name adds one.
    pub version: u64,
    /// Its status.
    pub status: SnapshotStatus,
    /// The latest version that could not be saved, or 0.
    pub failed_version: u64,
    /// Why that failed.
    pub failure_reason: String,
    /// Where it is kept. Only a `local` one can be restored at once.
    pub storage: String,
}

impl Snapshot {
    fn read(info: pb::SnapshotInfo) -> Self {
        Self {
            id: info.snapshot_id,
            name: info.name,
            version: info.version,
            status: info.status.parse().unwrap_or(SnapshotStatus::Other(info.status)),
            failed_version: info.failed_version,
            failure_reason: info.failure_reason,
            storage: info.storage,
        }
    }
}

fn checked(name: &str) -> Result<String> {
    check::reference("a snapshot's name", name).map(|()| name.to_owned())
}

impl Machine {
    /// Starts saving its memory and disk, and gives the version for
    /// [`Client::wait_for_snapshot`].
    ///
    /// # Errors
    /// `Conflict` unless it is running.
    pub async fn save_snapshot(&self, name: &str) -> Result<u64> {
        let request = pb::CreateSnapshotRequest { vm: self.checked_id()?, name: checked(name)? };
        Ok(self.client.call(name, request).once().send().await?.version)
    }
}

impl Client {
    /// The snapshot of this name.
    ///
    /// # Errors
    /// `NotFound` if this region has none.
    pub async fn snapshot(&self, name: &str) -> Result<Snapshot> {
        let request =
            pb::GetSnapshotRequest { name: checked(name)?, org: self.settings.org.clone() };
        let call = self.call(name, request);
        call.send().await?.snapshot.map(Snapshot::read).ok_or_else(|| call.cut_short())
    }

    /// The snapshots of this region.
    #[expect(clippy::missing_errors_doc, reason = "it adds none to those of any call")]
    pub async fn snapshots(&self) -> Result<Vec<Snapshot>> {
        let request = pb::ListSnapshotsRequest { org: self.settings.org.clone() };
        let reply = self.call("", request).send().await?;
        Ok(reply.snapshots.into_iter().map(Snapshot::read).collect())
    }

    /// Waits until this version of a snapshot is saved.
    ///
    /// # Errors
    /// `Failed` if it could not be, and `TimedOut` after `timeout`.
    pub async fn wait_for_snapshot(
        &self,
        name: &str,
        version: u64,
        timeout: Duration,
    ) -> Result<Snapshot> {
        poll(&format!("snapshot {name:?} was not saved"), timeout, || async move {
            let found = self.snapshot(name).await?;
            if found.version >= version && found.status == SnapshotStatus::Ready {
                return Ok(found);
            }
            if found.failed_version >= version.max(1) || found.status == SnapshotStatus::Failed {
                let why = printable(&found.failure_reason);
                let message = format!("snapshot {name:?} failed: {why}; save it again");
                return Err(Error::new(ErrorKind::Failed, message));
            }
            let message = format!("it is {} at version {}", found.status, found.version);
            Err(Error::new(ErrorKind::Conflict, message))
        })
        .await
    }

    /// Deletes a snapshot.
    ///
    /// # Errors
    /// `NotFound` if this region has none.
    pub async fn delete_snapshot(&self, name: &str) -> Result<()> {
        let org = self.settings.org.clone();
        let request = pb::DeleteSnapshotRequest { name: checked(name)?, org };
        self.call(name, request).send().await.map(drop)
    }
}
