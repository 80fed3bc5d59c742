use crate::json::MAX_DEPTH;

/// Why a line or a value could not be read.
#[derive(Debug, thiserror::Error)]
#[error("{}", self.describe())]
pub struct Error {
    kind: ErrorKind,
    /// The limit that a line passed.
    limit: usize,
    /// Counted from 1. `None` for a value on its own.
    pub(crate) line: Option<u64>,
    source: Option<serde_json::Error>,
}

/// What is wrong with the input.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// It is not one whole JSON value: a log line, or a line that was cut off.
    NotJson,
    /// It is JSON, but not an object with a string `type`.
    NoType,
    /// It is longer than the limit.
    TooLong,
    /// Its arrays and objects nest more than 1,024 deep.
    TooDeep,
    /// It does not fit the type given to [`Json::deserialize`](crate::Json::deserialize).
    Mismatch,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind) -> Self {
        Self { kind, limit: 0, line: None, source: None }
    }

    pub(crate) fn too_long(limit: usize) -> Self {
        Self { limit, ..Self::new(ErrorKind::TooLong) }
    }

    pub(crate) fn caused(kind: ErrorKind, source: serde_json::Error) -> Self {
        Self { source: Some(source), ..Self::new(kind) }
    }

    /// What is wrong with the input.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    fn describe(&self) -> String {
        let what = self.line.map_or_else(|| "the value".to_owned(), |n| format!("line {n}"));
        let fault = match self.kind {
            ErrorKind::NotJson if self.line.is_none() => "is not JSON; check its syntax",
            ErrorKind::NotJson => {
                "is not JSON; look for logging on stdout, or output that was cut off"
            }
            ErrorKind::NoType => {
                "is not an object with a `type`; check that the input comes from \
                 `--output-format stream-json`"
            }
            ErrorKind::TooLong => {
                &format!("is over {} bytes and was skipped; raise the line limit", self.limit)
            }
            ErrorKind::TooDeep => {
                &format!("nests more than {MAX_DEPTH} deep; check the tool that produced it")
            }
            ErrorKind::Mismatch => {
                "does not fit the type asked for; try reading it with `Json::get`"
            }
        };
        format!("{what} {fault}")
    }
}
