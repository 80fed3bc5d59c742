//! A run whose middle is the caller's.

use sandlease_sandbox_core::{Lease, LeaseRequest, RunId};

use super::{Canceller, Pipeline, Report, Runner, Stage, Task, Work};
use crate::{Error, ErrorKind, Result, Settings, Workspace};

/// A lease with a workspace copied in, for running commands of your own.
///
/// If it is dropped, or the process dies, the sandbox is kept and [`Runner::changes`] fetches its
/// changes. It has a [record](crate::RunRecord), as a run does.
#[derive(Debug)]
#[must_use = "finish it to save its changes"]
pub struct Job {
    pipeline: Box<Pipeline>,
    lease: Lease,
}

impl Runner {
    /// Acquires a lease and copies `workspace` into it. A request with no run id is given one.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the run id has been used, and otherwise
    /// as [`Leases::acquire`](sandlease_sandbox_core::Leases::acquire) and
    /// [`ChangeStore::copy_in`](crate::ChangeStore::copy_in). The lease is then released, and a
    /// new sandbox is destroyed.
    pub async fn begin(&self, lease: LeaseRequest, workspace: &Workspace) -> Result<Job> {
        self.begin_prepared(lease, workspace, &Settings::default()).await
    }

    /// As [`begin`](Self::begin), with the preparation that a run with these settings would get.
    ///
    /// # Errors
    /// As `begin`, and [`Sandbox`](ErrorKind::Sandbox) if the preparation fails.
    pub async fn begin_prepared(
        &self,
        lease: LeaseRequest,
        workspace: &Workspace,
        settings: &Settings,
    ) -> Result<Job> {
        let settings = settings.preparation();
        let task =
            Task { lease, settings, ..Task::of(Work::Job) }.with_workspace(workspace.clone());
        let (mut pipeline, _) = Pipeline::open(self, task, Canceller::default())?;
        let prepared = pipeline.prepare().await;
        let failure = pipeline.result.as_ref().map(|it| it.cause().unwrap_or_default());
        let (held, error) = match prepared {
            Ok((lease, Ok(()))) => match failure {
                None => return Ok(Job { pipeline: pipeline.into(), lease }),
                Some(why) => (Ok((lease, Ok(()))), Error::new(ErrorKind::Sandbox, why)),
            },
            Ok((lease, Err(error))) => (Ok((lease, Err(error.clone()))), error),
            Err(error) => (Err(error.clone()), error),
        };
        let report = pipeline.end(held).await?;
        Err(error.ending(Some(report.outcome), report.record))
    }
}

impl Job {
    /// The lease, to run commands in.
    pub fn lease(&self) -> &Lease {
        &self.lease
    }

    /// The id under which its changes will be saved.
    pub fn run_id(&self) -> &RunId {
        &self.pipeline.id
    }

    /// Saves the changes and releases the lease. Background processes are ended first, unless
    /// the provider can park them. If this is cancelled, the sandbox is kept.
    ///
    /// # Errors
    /// If the changes could not be exported. The sandbox is kept, and the message says how to
    /// fetch them.
    pub async fn finish(mut self) -> Result<Report> {
        self.pipeline.stage = Stage::Unsaved { may_stay: true };
        self.pipeline.end(Ok((self.lease, Ok(())))).await
    }
}
