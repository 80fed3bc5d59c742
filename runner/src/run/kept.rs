//! Work that is still in a sandbox: saving it, and saying how to get at it.

use sandlease_sandbox_core::{self as core, Lease, Saver};

use super::resume::save_conversation;
use crate::error::{Result, blocking};
use crate::record::Secrets;
use crate::{ChangeSet, Records};

pub(super) const ADVICE: &str =
    "fix that in the sandbox, or raise the limits, and fetch the run's changes again";
const SKIPS_IN_MESSAGE: usize = 3;

#[derive(Debug)]
pub(super) struct SaveTo(pub(super) Records);

#[core::async_trait]
impl Saver for SaveTo {
    async fn save(&self, lease: &Lease, run: &str) -> core::Result<()> {
        let message = match save(&self.0, lease, run, &Secrets::default()).await {
            Ok(set) if set.is_incomplete() => what_is_missing(&set),
            Ok(_) => return Ok(()),
            Err(error) => error.to_string(),
        };
        Err(core::Error::new(core::ErrorKind::Storage, message))
    }

    async fn tidy(&self, leases: &core::Leases) {
        if let Err(error) = tidy(&self.0, leases).await {
            tracing::warn!(%error, "left for the next sweep");
        }
    }
}

/// Saves a run's changes and its conversation, and adds them to its record.
pub(super) async fn save(
    records: &Records,
    lease: &Lease,
    run_id: &str,
    secrets: &Secrets,
) -> Result<ChangeSet> {
    // First, as the sandbox may go once the changes are out.
    if let Err(error) = save_conversation(records, lease, run_id, secrets).await {
        tracing::warn!(%error, "if this run is resumed, it will be without its conversation");
    }
    let set = records.changes.bring_out(lease, run_id).await?;
    records.add(run_id, serde_json::json!(set));
    Ok(set)
}

/// Removes what was kept on the host for leases that are gone, and expired transcripts.
pub(super) async fn tidy(records: &Records, leases: &core::Leases) -> Result<()> {
    let on_record = async || {
        let records = leases.list(core::Query::All).await?;
        Ok::<_, sandlease_changes::Error>(records.into_iter().map(|record| record.id).collect())
    };
    records.changes.tidy(on_record).await?;
    let records = records.clone();
    blocking(move || records.expire_transcripts()).await
}

/// Why a set is incomplete, and how to get the rest from its sandbox.
pub(super) fn what_is_missing(set: &ChangeSet) -> String {
    let mut names: Vec<_> =
        set.skipped().iter().take(SKIPS_IN_MESSAGE).map(ToString::to_string).collect();
    if set.skipped().len() > names.len() {
        names.push(format!("and {} more", set.skipped().len() - names.len()));
    }
    format!("some changes are only in the sandbox: {}; {ADVICE}", names.join(", "))
}
