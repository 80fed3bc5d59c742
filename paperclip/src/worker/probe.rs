//! Tries a real sandbox, and looks in it for the programs that Paperclip needs.

use std::time::{Duration, SystemTime};

use sandlease_runner::ClaudeVersion;
use sandlease_sandbox_core::{Command, Lease, LeaseRequest};
use serde_json::{Value, json};

use super::Params;
use super::backend::Backends;
use super::wire::{Answer, Fault};
use crate::Board;

const TTL: Duration = Duration::from_secs(15 * 60);
const COMMAND_TIME: Duration = Duration::from_secs(60);
const ACP: &str = "claude-agent-acp";

/// Each with how to get it.
const PROGRAMS: [(&str, &str); 5] = [
    ("node", "set the path of Node, or use an image that has it"),
    ("claude", "set the path of Claude Code, or use an image that has it"),
    ("tar", "install it on this machine, or in the image"),
    ("base64", "install coreutils on this machine, or in the image"),
    ("git", "install it on this machine, or in the image"),
];

/// The form shows only the summary.
pub(super) async fn probe(backends: &Backends, params: &Params) -> Value {
    let tried = async {
        // Settings that are only being tried must not replace those that sweep.
        let backend = backends.open(&backends.environments.select(&params.config, &Value::Null))?;
        let board = backend.board(params)?;
        let request = LeaseRequest::default().with_spec(backend.request.spec.clone());
        let lease = backend.leases().acquire(request.with_expiry(SystemTime::now() + TTL)).await?;
        let examined = examine(&lease, board.as_ref()).await;
        lease.release().await?;
        examined
    };
    match tried.await {
        Ok(_) => {
            json!({"ok": true, "summary": "A sandbox was made, ran Claude Code and was destroyed.", "diagnostics": []})
        }
        Err(Fault { message, .. }) => json!({"ok": false, "summary": message}),
    }
}

/// Fails with all that would keep a run from working. Says whether the ACP engine can start.
pub(super) async fn examine(lease: &Lease, board: Option<&Board>) -> Answer<bool> {
    let command = Command::shell(include_str!("find_missing.sh")).arg(ACP);
    let command = command.args(PROGRAMS.map(|(name, _)| name));
    let said = lease.output(command.timeout(COMMAND_TIME)).await?.into_stdout()?;
    let said = String::from_utf8_lossy(&said);
    let missing = PROGRAMS.iter().filter(|(name, _)| said.lines().any(|it| it == *name));
    let mut problems = Vec::from_iter(
        missing.map(|(name, fix)| format!("the sandbox has no working {name}; {fix}")),
    );
    problems.extend(ClaudeVersion::parse(&said).and_then(ClaudeVersion::refusal));
    if let Some(board) = board {
        problems.extend(board.check().await.err().map(|error| error.to_string()));
    }
    if problems.is_empty() {
        Ok(!said.contains(ACP))
    } else {
        Err(Fault::new(problems.join(". Also, ")))
    }
}
