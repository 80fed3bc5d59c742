//! Exit codes, and the errors behind them.

use std::io;
use std::path::Path;

use sandlease::runner::{self, Remedy};
use sandlease::{changes, sandbox};
use serde_json::json;

use crate::flags;
use crate::terminal::{note, print_json, quoted};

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
        // The reader has had enough, as `head` does. A shell shows that as SIGPIPE.
        if error.kind() == io::ErrorKind::BrokenPipe {
            return Self { exit_code: 141, ..Self::sandbox("") };
        }
        Self { kind: "storage", ..Self::sandbox(format!("cannot write to stdout: {error}")) }
    }
}

impl From<sandlease::Error> for Failure {
    fn from(error: sandlease::Error) -> Self {
        let exit_code = if error.kind() == sandlease::ErrorKind::Sandbox { SANDBOX } else { USAGE };
        let flag = name_flag(error.setting());
        Self { exit_code, kind: error.kind().code(), message: format!("{error}{flag}") }
    }
}

impl From<sandbox::Error> for Failure {
    fn from(error: sandbox::Error) -> Self {
        runner::Error::from(error).into()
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
        let how = error.remedy().map(how).unwrap_or_default();
        let message = format!("{error}{how}{}{}", name_flag(error.setting()), how_to_free(&error));
        Self { exit_code, kind: error.code(), message }
    }
}

impl From<changes::Error> for Failure {
    fn from(error: changes::Error) -> Self {
        runner::Error::from(error).into()
    }
}

fn name_flag(key: Option<&str>) -> String {
    key.and_then(flags::flag).map(|flag| format!(" ({flag})")).unwrap_or_default()
}

/// The commands that free space, if the cause is a full disk.
fn how_to_free(error: &dyn std::error::Error) -> &'static str {
    let cause = error.source().and_then(|it| it.downcast_ref::<io::Error>()).map(io::Error::kind);
    match cause {
        Some(io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded) => {
            " (see `sandlease gc`, `rm` and `rm --changes`)"
        }
        _ => "",
    }
}

/// The flag or command for a step that the library advises, to follow its message.
fn how(remedy: &Remedy) -> String {
    use changes::Remedy::{IncludeHeld, NoBranch, NoDependencies, NotClean};
    match remedy {
        Remedy::SetBudget => " (`sandlease budget set`)".to_owned(),
        Remedy::Changes(IncludeHeld) => " with --include-held".to_owned(),
        Remedy::Changes(NoBranch) => " (leave out --branch, or run with --clean)".to_owned(),
        Remedy::Changes(NotClean) => " (leave out --clean)".to_owned(),
        Remedy::Changes(NoDependencies) => " with --no-toolchains".to_owned(),
        Remedy::Apply(run) => format!(" with `sandlease apply {}`", quoted(run)),
        Remedy::Fetch(run) => format!(" with `sandlease diff {}`", quoted(run)),
        Remedy::Complete { run_id, workspace, lease_id } => {
            let complete = how_to_complete(run_id, workspace.as_deref());
            format!(" (`sandlease rm {lease_id}`). To keep them{complete}")
        }
        _ => String::new(),
    }
}

/// The commands that get the rest of an incomplete change set.
fn how_to_complete(run: &str, workspace: Option<&Path>) -> String {
    let run = quoted(run);
    let workspace = workspace.map(|it| format!(" --workspace {}", quoted(&it.to_string_lossy())));
    format!(
        ": `sandlease exec --run-id {run}{} -- CMD` runs a command there, and `sandlease diff {run} \
         --no-limit` fetches what is over a limit",
        workspace.unwrap_or_default()
    )
}

/// Ends the message of a failed run with the flags and commands for what it advises.
pub(crate) fn advise(report: &mut runner::Report) {
    let (set, limit) = (&report.changes, report.exceeded.map(sandbox::Exceeded::code));
    let limit = limit.map(|it| if it == "disk" { "disk, or free some space" } else { it });
    let mut how = limit.map(|limit| format!(" with --{limit}")).unwrap_or_default();
    if set.is_incomplete() {
        let raise = limit.map(|limit| format!("; raise the sandbox's limit with --{limit}"));
        how = how_to_complete(set.run_id(), set.workspace()) + &raise.unwrap_or_default();
    }
    let code = report.outcome.error_kind.map(|kind| kind.code());
    if let Some(error) = report.delivered.as_ref().err().filter(|it| Some(it.code()) == code) {
        how = error.remedy().map(self::how).unwrap_or_default();
    }
    let messages = [&mut report.outcome.error_message, &mut report.record.error_message];
    messages.into_iter().flatten().for_each(|message| *message += &how);
}
