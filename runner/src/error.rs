use std::path::PathBuf;
use std::sync::Arc;

use sandlease_changes as changes;
pub use sandlease_changes::ErrorKind;
use sandlease_sandbox_core::{self as core, LeaseId, RunId};

use crate::{RunRecord, RunResult};

/// The result of a call to this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure. Its message says what failed, on what, and what to try.
#[derive(Clone, Debug, derive_more::Display)]
#[display("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
    setting: Option<&'static str>,
    remedy: Option<Box<Remedy>>,
    /// The message has its text, so the chain goes on with its source.
    cause: Option<Arc<changes::Error>>,
    run: Option<Box<(Option<RunResult>, RunRecord)>>,
}

/// The step that a message advises, for a program that can offer it in its own terms.
#[derive(Clone, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub enum Remedy {
    /// One for a workspace or a change set.
    Changes(changes::Remedy),
    /// [Set](crate::Budgets::set) the budget's limit.
    SetBudget,
    /// Apply this run's saved changes by hand.
    Apply(RunId),
    /// Fetch this run's changes from its sandbox.
    Fetch(RunId),
    /// Fetch a run's changes again with higher limits, or after a fix in its sandbox.
    Complete {
        /// The run.
        run_id: RunId,
        /// Its workspace, if that is known and not empty.
        workspace: Option<PathBuf>,
        /// The lease, whose removal gives those changes up.
        lease_id: LeaseId,
    },
}

impl Error {
    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// What the provider or the lease reported, if the failure began there.
    pub fn sandbox_kind(&self) -> Option<core::ErrorKind> {
        self.cause.as_ref()?.sandbox_kind()
    }

    /// The stable name of that, or else of its [`kind`](Self::kind).
    pub fn code(&self) -> &'static str {
        self.sandbox_kind().map_or(self.kind().code(), core::ErrorKind::code)
    }

    /// The conflicting or held files, relative to the workspace.
    pub fn paths(&self) -> &[PathBuf] {
        self.cause.as_ref().map_or(&[], |cause| cause.paths())
    }

    /// The step that the message advises, if a program can take it.
    pub fn remedy(&self) -> Option<&Remedy> {
        self.remedy.as_deref()
    }

    /// The key of the setting that is wrong, if one is.
    pub fn setting(&self) -> Option<&'static str> {
        self.setting
    }

    /// How the agent did and what it cost, if it ran before this failure.
    pub fn outcome(&self) -> Option<&RunResult> {
        self.run.as_ref()?.0.as_ref()
    }

    /// The record of the run that this ended.
    pub fn record(&self) -> Option<&RunRecord> {
        self.run.as_ref().map(|run| &run.1)
    }

    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), setting: None, remedy: None, cause: None, run: None }
    }

    pub(crate) fn invalid(message: impl ToString) -> Self {
        Self::new(ErrorKind::InvalidInput, message.to_string())
    }

    pub(crate) fn about(self, setting: &'static str) -> Self {
        Self { setting: Some(setting), ..self }
    }

    pub(crate) fn at(self, place: impl std::fmt::Display) -> Self {
        Self { message: format!("{place}: {}", self.message), ..self }
    }

    pub(crate) fn ending(self, result: Option<RunResult>, record: RunRecord) -> Self {
        Self { run: Some(Box::new((result, record))), ..self }
    }

    pub(crate) fn with_remedy(self, remedy: Remedy) -> Self {
        Self { remedy: Some(remedy.into()), ..self }
    }

    /// The same failure, with its causes, as another kind and in other words.
    pub(crate) fn context(self, kind: ErrorKind, message: String) -> Self {
        Self { kind, message, ..self }
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.cause.as_deref()?.source()
    }
}

impl From<changes::Error> for Error {
    fn from(cause: changes::Error) -> Self {
        let told = Self::new(cause.kind(), cause.to_string());
        let remedy = cause.remedy().map(|remedy| Remedy::Changes(*remedy).into());
        Self { remedy, cause: Some(cause.into()), ..told }
    }
}

impl From<core::Error> for Error {
    fn from(error: core::Error) -> Self {
        changes::Error::from(error).into()
    }
}

/// Runs file and git work off the async threads.
pub(crate) async fn blocking<T: Send + 'static, E: Into<Error>>(
    work: impl FnOnce() -> Result<T, E> + Send + 'static,
) -> Result<T> {
    core::joined(tokio::task::spawn_blocking(|| work().map_err(Into::into))).await?
}
