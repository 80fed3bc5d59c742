use crate::json::MAX_DEPTH;

/// Why a line or a value could not be read.
#[derive(Debug, thiserror::Error)]
#[error("{}", self.describe())]
pub struct Error {
    cause: Cause,
    /// Counted from 1. `None` for a value on its own.
    line: Option<u64>,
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

#[derive(Clone, Copy, Debug)]
pub(crate) enum Cause {
    NotJson,
    NoType,
    TooLong { limit: usize },
    TooDeep,
    Mismatch,
}

impl Error {
    pub(crate) fn new(cause: Cause) -> Self {
        Self { cause, line: None, source: None }
    }

    pub(crate) fn with_source(self, source: serde_json::Error) -> Self {
        Self { source: Some(source), ..self }
    }

    pub(crate) fn at_line(self, line: u64) -> Self {
        Self { line: Some(line), ..self }
    }

    /// What is wrong with the input.
    pub fn kind(&self) -> ErrorKind {
        match self.cause {
            Cause::NotJson => ErrorKind::NotJson,
            Cause::NoType => ErrorKind::NoType,
            Cause::TooLong { .. } => ErrorKind::TooLong,
            Cause::TooDeep => ErrorKind::TooDeep,
            Cause::Mismatch => ErrorKind::Mismatch,
        }
    }

    fn describe(&self) -> String {
        let what = self.line.map_or_else(|| "the value".to_owned(), |n| format!("line {n}"));
        match self.cause {
            Cause::NotJson if self.line.is_none() => {
                format!("{what} is not JSON; check its syntax")
            }
            Cause::NotJson => {
                format!(
                    "{what} is not JSON; look for logging on stdout, or output that was cut off"
                )
            }
            Cause::NoType => format!(
                "{what} is not an object with a `type`; check that the input comes from \
                 `--output-format stream-json`"
            ),
            Cause::TooLong { limit } => {
                format!("{what} is over {limit} bytes and was skipped; raise the line limit")
            }
            Cause::TooDeep => {
                format!("{what} nests more than {MAX_DEPTH} deep; check the tool that produced it")
            }
            Cause::Mismatch => {
                format!("{what} does not fit the type asked for; try reading it with `Json::get`")
            }
        }
    }
}
