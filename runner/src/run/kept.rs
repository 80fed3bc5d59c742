//! Work that is still in a sandbox: saving it, and saying how to get at it.

use sandlease_sandbox_core::{self as core, Disposition, Lease, Persistence, Query, RunId, Saver};

use super::Runner;
use crate::agent::conversation;
use crate::error::{ErrorKind, Remedy, Result, blocking};
use crate::record::Recorder;
use crate::{ChangeSet, Records};

pub(super) const ADVICE: &str =
    "fix that in the sandbox, or raise the limits, and fetch the run's changes again";
const SKIPS_IN_MESSAGE: usize = 3;

/// What a sandbox holds of a run's work.
#[derive(Default)]
pub(super) enum Stage {
    /// The copy is not whole, so a new sandbox holds nothing worth keeping.
    #[default]
    Empty,
    /// Its background processes `may_stay`, if the provider can park them.
    Unsaved { may_stay: bool },
    /// Whatever differs by now is a check's, or there is no copy and nothing is to be saved.
    Saved(Box<ChangeSet>),
}

pub(super) struct Left {
    pub(super) changes: ChangeSet,
    pub(super) released: core::Result<Disposition>,
    pub(super) was_stopped: bool,
}

impl Runner {
    /// Saves what `stage` says is still inside, and releases the lease either way.
    pub(super) async fn leave(
        &self,
        lease: Lease,
        run: &RunId,
        stage: Stage,
        recorder: &Recorder,
    ) -> Result<Left> {
        let is_worthless = matches!(stage, Stage::Empty) && !lease.origin().is_reused();
        let saved = match stage {
            // A run that was taken up again keeps the set that it had.
            Stage::Empty => self.load(run).await.or_else(|_| Ok(self.changes.empty_set(run))),
            Stage::Saved(changes) => Ok(*changes),
            Stage::Unsaved { may_stay } => {
                let stays = may_stay && lease.capabilities().parking == Persistence::Processes;
                match if stays { Ok(()) } else { lease.restart().await } {
                    Ok(()) => self.save(&lease, run, recorder).await,
                    Err(error) => Err(error.into()),
                }
            }
        };
        let (id, sandbox) = (lease.id().to_owned(), lease.sandbox().name.clone());
        let was_stopped = lease.record().stopped;
        let released = if is_worthless { lease.discard().await } else { lease.release().await };
        if matches!(released, Ok(Disposition::Destroyed))
            && let Err(error) = self.changes.forget(&id).await
        {
            tracing::warn!(%error, "left for the next sweep");
        }
        let error = match saved {
            Ok(changes) => return Ok(Left { changes, released, was_stopped }),
            Err(error) => error,
        };
        let fetch = format!("fetch the changes of run {run:?} again");
        let (error, advice) = match released {
            Ok(Disposition::Destroyed) => {
                let message =
                    format!("the changes were not exported ({error}); sandbox {sandbox} is gone");
                return Err(error.context(ErrorKind::Sandbox, message));
            }
            Ok(_) => (error, format!("sandbox {sandbox} is kept: {fetch}")),
            // The state folder is the cause, whatever the sandbox seemed to be.
            Err(cause) if cause.kind() == core::ErrorKind::Storage => {
                (cause.into(), format!("then {fetch}"))
            }
            Err(_) => (error, format!("if sandbox {sandbox} is still there, {fetch}")),
        };
        let message = format!("the changes were not exported ({error}); {advice}");
        Err(error.context(ErrorKind::Sandbox, message).with_remedy(Remedy::Fetch(run.clone())))
    }

    pub(super) async fn save(
        &self,
        lease: &Lease,
        run: &str,
        recorder: &Recorder,
    ) -> Result<ChangeSet> {
        // This fails if the state folder has moved, which must not be made anew at its old place.
        self.leases.list(Query::Id(lease.id().to_owned())).await?;
        save(&self.records, lease, run, recorder).await
    }
}

#[core::async_trait]
impl Saver for Records {
    async fn save(&self, lease: &Lease, run: &str) -> core::Result<()> {
        let message = match save(self, lease, run, &self.reopen(run)).await {
            Ok(set) if set.is_incomplete() => what_is_missing(&set),
            Ok(_) => return Ok(()),
            Err(error) => error.to_string(),
        };
        Err(core::Error::new(core::ErrorKind::Storage, message))
    }

    async fn tidy(&self, leases: &core::Leases) {
        if let Err(error) = tidy(self, leases).await {
            tracing::warn!(%error, "left for the next sweep");
        }
    }
}

pub(super) async fn save(
    records: &Records,
    lease: &Lease,
    run_id: &str,
    recorder: &Recorder,
) -> Result<ChangeSet> {
    // First, as the sandbox may go once the changes are out.
    if let Err(error) = conversation::save(records, run_id, lease, &recorder.secrets).await {
        tracing::warn!(%error, "if this run is resumed, it will be without its conversation");
    }
    let set = records.changes.bring_out(lease, run_id).await?;
    recorder.add(&set);
    if !recorder.has_id() {
        records.reopen(run_id).add(&set);
    }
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
    let names = sandlease_sandbox_core::first_few(set.skipped().iter(), SKIPS_IN_MESSAGE);
    format!("some changes are only in the sandbox: {}; {ADVICE}", names.join(", "))
}
