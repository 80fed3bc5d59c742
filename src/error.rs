use crate::sandbox;

/// The result of reading or using a [`Config`](crate::Config).
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A configuration that cannot be used. Its message says what to change, and holds no secret.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
    #[source]
    source: Option<Box<dyn std::error::Error + Send + Sync>>,
}

/// What went wrong, named for what the caller does next.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A setting is wrong or missing.
    Config,
    /// A setting asks for what this build or this system cannot do.
    Unsupported,
    /// The settings are right, but the provider or the state folder cannot be used.
    Sandbox,
}

impl ErrorKind {
    /// A stable name for logs and JSON.
    pub fn code(self) -> &'static str {
        match self {
            Self::Config => "config",
            Self::Unsupported => "unsupported",
            Self::Sandbox => "sandbox",
        }
    }
}

impl Error {
    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    pub(crate) fn config(message: impl Into<String>) -> Self {
        Self { kind: ErrorKind::Config, message: message.into(), source: None }
    }

    pub(crate) fn unsupported(message: impl Into<String>) -> Self {
        Self { kind: ErrorKind::Unsupported, ..Self::config(message) }
    }

    pub(crate) fn within(self, place: impl std::fmt::Display) -> Self {
        Self { message: format!("{place}: {}", self.message), ..self }
    }
}

impl From<sandbox::Error> for Error {
    fn from(error: sandbox::Error) -> Self {
        let kind = match error.kind() {
            sandbox::ErrorKind::InvalidInput => ErrorKind::Config,
            sandbox::ErrorKind::Unsupported => ErrorKind::Unsupported,
            _ => ErrorKind::Sandbox,
        };
        Self { kind, message: error.to_string(), source: Some(error.into()) }
    }
}
