//! The crate's one error.

use std::io;
use std::path::{Path, PathBuf};

use sandlease_sandbox_core as sandbox;

use crate::set::Raw;

/// The result of a call to this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

type Source = Box<dyn std::error::Error + Send + Sync>;

/// A message names this many paths; [`Error::paths`] has them all.
const PATHS_IN_MESSAGE: usize = 20;

/// A failure. Its message says what failed, on what, and what to try.
#[derive(Debug, derive_more::Display)]
#[display("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
    paths: Vec<PathBuf>,
    remedy: Option<Remedy>,
    /// The message has its text, so the chain goes on with its source.
    sandbox: Option<Box<sandbox::Error>>,
    source: Option<Source>,
}

/// What went wrong, named for what the caller does next. `sandlease-runner` has the same kinds.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq, strum::Display, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
#[non_exhaustive]
pub enum ErrorKind {
    /// The request cannot be carried out as it stands. Nothing was done.
    InvalidInput,
    /// The sandbox or its lease failed. See [`Error::sandbox_kind`].
    Sandbox,
    /// There is no such change set, run or budget.
    NotFound,
    /// Files changed on the host as well. Nothing was applied. See [`Error::paths`].
    Conflict,
    /// Files need a person's review. Nothing was applied. See [`Error::paths`].
    Held,
    /// The changes are over a limit. They are still in the sandbox.
    TooLarge,
    /// A file on the host cannot be read or written, is damaged, or is from a newer version.
    Storage,
    /// Git on the host is missing or failed.
    Git,
    /// A run was cancelled, or its runner was draining, before it had a sandbox.
    Cancelled,
    /// A run's budget has nothing left. No sandbox was made.
    BudgetSpent,
}

/// The step that a message advises, for a program that can offer it in its own terms.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub enum Remedy {
    /// Apply [with the held files](crate::ApplyOptions::with_held).
    IncludeHeld,
    /// Apply without a branch, or run again from a [clean](crate::Workspace::clean) workspace.
    NoBranch,
    /// Start from a workspace that is not [clean](crate::Workspace::clean).
    NotClean,
    /// Start [without dependencies](crate::Workspace::without_dependencies).
    NoDependencies,
}

impl ErrorKind {
    /// A stable name for logs and JSON.
    pub fn code(self) -> &'static str {
        self.into()
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.source.as_deref().map(|it| it as _).or_else(|| self.sandbox.as_ref()?.source())
    }
}

impl Error {
    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// What the provider or the lease reported, if the failure began there.
    pub fn sandbox_kind(&self) -> Option<sandbox::ErrorKind> {
        self.sandbox.as_ref().map(|error| error.kind())
    }

    /// The conflicting or held files, relative to the workspace.
    pub fn paths(&self) -> &[PathBuf] {
        &self.paths
    }

    /// The step that the message advises, if a program can take it.
    pub fn remedy(&self) -> Option<&Remedy> {
        self.remedy.as_ref()
    }

    pub(crate) fn with_remedy(self, remedy: Remedy) -> Self {
        Self { remedy: Some(remedy), ..self }
    }

    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        let message = message.into();
        Self { kind, message, paths: Vec::new(), remedy: None, sandbox: None, source: None }
    }

    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidInput, message)
    }

    /// Fails with `what: a, b; advice`, if there are any `paths`.
    pub(crate) fn refuse(
        kind: ErrorKind,
        [what, advice]: [&str; 2],
        paths: impl IntoIterator<Item: AsRef<Path>>,
    ) -> Result<()> {
        let paths: Vec<_> = paths.into_iter().map(|path| path.as_ref().to_owned()).collect();
        let error = Self::new(kind, format!("{what}: {}; {advice}", Self::list(&paths)));
        if paths.is_empty() { Ok(()) } else { Err(error.with_paths(paths)) }
    }

    pub(crate) fn list(paths: &[PathBuf]) -> String {
        sandbox::first_few(paths.iter().map(Raw::of), PATHS_IN_MESSAGE).join(", ")
    }

    pub(crate) fn with_paths(self, paths: Vec<PathBuf>) -> Self {
        Self { paths, ..self }
    }

    pub(crate) fn with_source(self, source: impl Into<Source>) -> Self {
        Self { source: Some(source.into()), ..self }
    }
}

impl From<sandbox::Error> for Error {
    fn from(error: sandbox::Error) -> Self {
        use sandbox::ErrorKind::{InvalidInput, Unsupported};
        let is_refusal = matches!(error.kind(), InvalidInput | Unsupported);
        let kind = if is_refusal { ErrorKind::InvalidInput } else { ErrorKind::Sandbox };
        let told = Self::new(kind, error.to_string());
        Self { sandbox: Some(Box::new(error)), ..told }
    }
}

/// Turns a failure of the host's files into `cannot <verb> <path>: <cause>`.
pub(crate) trait Context<T> {
    fn on(self, verb: &str, path: impl AsRef<Path>) -> Result<T>;
}

impl<T> Context<T> for io::Result<T> {
    fn on(self, verb: &str, path: impl AsRef<Path>) -> Result<T> {
        self.map_err(|error| {
            let advice = match error.kind() {
                io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => "; free some space",
                io::ErrorKind::PermissionDenied => "; check its owner and permissions",
                _ => "",
            };
            let message = format!("cannot {verb} {}: {error}{advice}", Raw::of(path));
            Error::new(ErrorKind::Storage, message).with_source(error)
        })
    }
}

/// Runs file and git work off the async threads. It starts at once, not at the first poll.
pub(crate) fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> impl Future<Output = Result<T>> {
    let task = tokio::task::spawn_blocking(work);
    async { sandbox::joined(task).await? }
}
