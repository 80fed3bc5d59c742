//! Work that is still in a sandbox: saving it, and saying how to get at it.

use std::path::Path;

use sandlease_sandbox_core::{self as core, Access, Lease, LeaseRecord, LeaseState, Query, Saver};

use super::{Job, Runner};
use crate::error::Result;
use crate::error::blocking;
use crate::{ChangeSet, ChangeStore};

const SKIPS_IN_MESSAGE: usize = 3;

impl Runner {
    /// A run's change set. If the run was killed, or its changes could not be brought out, this
    /// fetches them from its sandbox first. An incomplete set is given as it was saved.
    ///
    /// # Errors
    ///
    /// [`NotFound`](crate::ErrorKind::NotFound) if there is no such run, and
    /// [`Sandbox`](crate::ErrorKind::Sandbox) if it is still in progress or its sandbox is gone.
    pub async fn changes(&self, run_id: &str) -> Result<ChangeSet> {
        let saved = self.load(run_id).await;
        let Some(record) = self.lease_with(run_id).await? else { return saved };
        // A later holder of the run id may have worked on after the set was saved.
        if record.state != LeaseState::Held && saved.as_ref().is_ok_and(ChangeSet::is_incomplete) {
            return saved;
        }
        match (self.fetch_from(&record, run_id).await, saved) {
            (Err(error), Ok(saved)) if error.sandbox_kind() != Some(core::ErrorKind::Busy) => {
                tracing::warn!("these are the changes as they were last saved, since {error}");
                Ok(saved)
            }
            (fetched, _) => fetched,
        }
    }

    /// As [`changes`](Self::changes), but it also fetches an incomplete set again, within this
    /// runner's [limits](ChangeStore::with_limits).
    ///
    /// # Errors
    ///
    /// As [`changes`](Self::changes).
    pub async fn fetch_changes(&self, run_id: &str) -> Result<ChangeSet> {
        match self.lease_with(run_id).await? {
            Some(record) => self.fetch_from(&record, run_id).await,
            None => self.load(run_id).await,
        }
    }

    /// The lease that has this run's changes inside.
    pub(super) async fn lease_with(&self, run_id: &str) -> Result<Option<LeaseRecord>> {
        let records = self.leases.list(Query::All).await?;
        Ok(records.into_iter().find(|record| record.changes_inside.as_deref() == Some(run_id)))
    }

    async fn fetch_from(&self, record: &LeaseRecord, run_id: &str) -> Result<ChangeSet> {
        let lease = self.leases.resume(&record.id, Access::default()).await?;
        Ok(Job::new(self, lease, run_id.to_owned()).bring_out().await?.changes)
    }

    async fn load(&self, run_id: &str) -> Result<ChangeSet> {
        let (store, run_id) = (self.changes.clone(), run_id.to_owned());
        blocking(move || store.load(&run_id)).await
    }
}

#[derive(Debug)]
pub(super) struct SaveTo(pub(super) ChangeStore);

#[core::async_trait]
impl Saver for SaveTo {
    async fn save(&self, lease: &Lease, run: &str) -> core::Result<()> {
        let message = match self.0.bring_out(lease, run).await {
            Ok(set) if set.is_incomplete() => what_is_missing(&set),
            Ok(_) => return Ok(()),
            Err(error) => error.to_string(),
        };
        Err(core::Error::new(core::ErrorKind::Storage, message))
    }
}

/// Why a set is incomplete, and the commands that get the rest from its sandbox.
pub(super) fn what_is_missing(set: &ChangeSet) -> String {
    let mut names: Vec<_> =
        set.skipped().iter().take(SKIPS_IN_MESSAGE).map(ToString::to_string).collect();
    if set.skipped().len() > names.len() {
        names.push(format!("and {} more", set.skipped().len() - names.len()));
    }
    let (names, remedy) = (names.join(", "), remedy(set.run_id(), set.workspace()));
    format!("some changes are only in the sandbox: {names}; {remedy}")
}

pub(super) fn remedy(run: &str, workspace: Option<&Path>) -> String {
    let run = quoted(run);
    let workspace =
        workspace.map(|root| format!(" --workspace {}", quoted(&root.to_string_lossy())));
    format!(
        "fix that in the sandbox with `sandlease exec --run-id {run}{} -- CMD`, or fetch what is \
         over a limit with `sandlease diff {run} --no-limit`",
        workspace.unwrap_or_default()
    )
}

/// A word as it must be typed in a shell.
pub(super) fn quoted(word: &str) -> String {
    match word.contains(|it: char| !it.is_ascii_alphanumeric() && !"-_./:".contains(it)) {
        true => format!("'{}'", word.replace('\'', r"'\''")),
        false => word.to_owned(),
    }
}
