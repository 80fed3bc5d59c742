//! The ways in which a run fails that are not the agent's own.

pub use sandlease_stream_json::FailureKind;

pub(crate) const fn kind(code: &'static str, hint: &'static str) -> FailureKind {
    FailureKind::Caller { code, hint }
}

/// The preparation failed or left a secret on disk, so nothing else started.
pub const PREPARE_FAILED: FailureKind =
    kind("prepare_failed", "fix the preparation and run again; nothing of it was kept");
/// The set-up failed, so nothing else started.
pub const SETUP_FAILED: FailureKind =
    kind("setup_failed", "read the set-up's output; if it needs the network, allow its hosts");
/// An MCP server that was asked for did not start, so the model was not called.
pub const MCP_FAILED: FailureKind =
    kind("mcp_failed", "try the server's command in a sandbox; it may lack a file or a host");
/// The agent's work did not pass the check.
pub const CHECK_FAILED: FailureKind =
    kind("check_failed", "read its output; probe if it cannot start, else allow check retries");
/// The command did not exit with 0.
pub const COMMAND_FAILED: FailureKind = kind("command_failed", "read the command's output");
/// The sandbox passed one of its limits.
pub const LIMIT: FailureKind = kind("limit", "raise that limit, or ask for work that needs less");
/// Some of the work could not be exported from its sandbox.
pub const INCOMPLETE: FailureKind =
    kind("incomplete", "fetch or fix the rest, which is kept in the sandbox");
/// The agent left conflict markers that its resume had put in.
pub const CONFLICT: FailureKind = kind("conflict", "resume the run, for the agent to resolve them");
/// The reviewer asked for changes.
pub const CHANGES_REQUESTED: FailureKind =
    kind("changes_requested", "resume the run with the reviewer's reasons");
/// The review came to no decision.
pub const REVIEW_BLOCKED: FailureKind =
    kind("review_blocked", "review again, or read the diff and decide yourself");
