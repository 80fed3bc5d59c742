//! Exit codes, and the errors behind them.

use std::io;

use sandlease::{changes, runner, sandbox};
use serde_json::json;

use crate::terminal::{note, print_json};

pub(crate) const SUCCESS: u8 = 0;
/// The agent failed, or a change set was refused.
pub(crate) const FAILED: u8 = 1;
pub(crate) const USAGE: u8 = 2;
pub(crate) const SANDBOX: u8 = 3;

/// A command's exit code, or why it could not do its work.
pub(crate) type Outcome = Result<u8, Failure>;

#[derive(Debug)]
pub(crate) struct Failure {
    pub(crate) exit_code: u8,
    pub(crate) kind: &'static str,
    pub(crate) message: String,
}

impl Failure {
    pub(crate) fn usage(message: impl Into<String>) -> Self {
        Self { exit_code: USAGE, kind: "invalid_input", message: message.into() }
    }

    pub(crate) fn sandbox(message: impl Into<String>) -> Self {
        Self { exit_code: SANDBOX, kind: "sandbox", message: message.into() }
    }

    pub(crate) fn report(self, json: bool) -> u8 {
        if self.message.is_empty() {
            return self.exit_code;
        }
        note(format_args!("error: {}", self.message));
        if json {
            let error =
                json!({"status": "error", "error_kind": self.kind, "error_message": self.message});
            let _ = print_json(&error);
        }
        self.exit_code
    }
}

/// A failure to write the result.
impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            // The reader has had enough, as `head` does. A shell shows that as SIGPIPE.
            io::ErrorKind::BrokenPipe => Self { exit_code: 141, ..Self::sandbox("") },
            _ => Self {
                kind: "storage",
                ..Self::sandbox(format!("cannot write to stdout: {error}"))
            },
        }
    }
}

impl From<sandlease::Error> for Failure {
    fn from(error: sandlease::Error) -> Self {
        let exit_code = if error.kind() == sandlease::ErrorKind::Sandbox { SANDBOX } else { USAGE };
        Self { exit_code, kind: error.kind().code(), message: error.to_string() }
    }
}

impl From<sandbox::Error> for Failure {
    fn from(error: sandbox::Error) -> Self {
        use sandbox::ErrorKind::{InvalidInput, Unsupported};
        let exit_code =
            if matches!(error.kind(), InvalidInput | Unsupported) { USAGE } else { SANDBOX };
        Self { exit_code, kind: error.kind().code(), message: error.to_string() }
    }
}

impl From<runner::Error> for Failure {
    fn from(error: runner::Error) -> Self {
        use runner::ErrorKind::{BudgetSpent, Cancelled, Conflict, Held, InvalidInput, NotFound};
        let exit_code = match error.kind() {
            InvalidInput | NotFound => USAGE,
            Conflict | Held | Cancelled | BudgetSpent => FAILED,
            _ => SANDBOX,
        };
        let kind = error.sandbox_kind().map_or(error.kind().code(), sandbox::ErrorKind::code);
        Self { exit_code, kind, message: error.to_string() }
    }
}

impl From<changes::Error> for Failure {
    fn from(error: changes::Error) -> Self {
        runner::Error::from(error).into()
    }
}
