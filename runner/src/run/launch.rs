//! The command that starts Claude Code.

use sandlease_sandbox_core::{Capabilities, Command};
use sandlease_stream_json::Input;

use super::model_api::BASE_URL;
use super::{Permissions, Task, Trust};

const SCRIPT: &str = include_str!("launch.sh");

/// Without the snapshot, a resumed conversation reads the `CLAUDE.md` of today.
const FLAGS: &str = "--print --verbose --output-format=stream-json --input-format=stream-json \
    --system-prompt-snapshot=off --append-system-prompt-file=/dev/fd/4";

/// Background tasks would keep the process alive after its result, and then call the model again.
const SWITCHES: [&str; 3] = [
    "CLAUDE_CODE_DISABLE_BACKGROUND_TASKS",
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC",
    "CLAUDE_CODE_STARTUP_FAILURE_RESULTS",
];

/// The command, and what to write to its stdin first.
pub(super) fn command(
    task: &Task,
    provider: &Capabilities,
    resume: Option<&str>,
) -> (Command, String) {
    let trust = if task.trust == Trust::Trusted { "trusted" } else { "untrusted" };
    let (credential_variable, credential) = task.api.piped(provider).unzip();
    let credential = credential.unwrap_or_default();
    let identity = &task.lease.identity;
    let ids = [
        ("PAPERCLIP_AGENT_ID", &identity.agent),
        ("PAPERCLIP_COMPANY_ID", &identity.company),
        ("PAPERCLIP_RUN_ID", &identity.run),
        ("PAPERCLIP_TASK_ID", &identity.issue),
    ];
    let mut command = Command::new("bash")
        .args(["--norc", "-c", SCRIPT, "launch", trust])
        .args(flags(task, resume))
        .envs(SWITCHES.map(|name| (name, "1")))
        .envs(&task.env)
        .envs(ids.into_iter().filter_map(|(name, id)| Some((name, id.as_ref()?))))
        .envs(task.api.direct_url(provider).map(|url| (BASE_URL, url)))
        .envs(credential_variable.map(|name| (name, "3")));
    if task.permissions == Permissions::Bypass {
        // Some images run commands as root, where the flag is otherwise refused.
        command = command.env("IS_SANDBOX", "1");
    }
    let prompt = Input::User { text: &task.prompt }.to_line();
    (command, format!("{credential}\0{}\0{}\0{prompt}", task.system_prompt, task.mcp_config()))
}

/// Each value is joined to its flag, so that none can be taken for a flag itself.
fn flags(task: &Task, resume: Option<&str>) -> Vec<String> {
    let mut flags: Vec<String> = FLAGS.split_whitespace().map(Into::into).collect();
    let mut add = |words: &[&str]| flags.extend(words.iter().map(|word| (*word).to_owned()));
    match task.trust {
        // Never `user`: that is the sandbox's home, which an earlier run could write.
        Trust::Trusted => add(&["--setting-sources", "project,local"]),
        Trust::Untrusted => add(&["--setting-sources", "", "--strict-mcp-config"]),
    }
    let tools = task.tool_names().join(",");
    if task.permissions == Permissions::Bypass {
        add(&["--dangerously-skip-permissions"]);
    } else {
        add(&["--permission-mode=default", "--permission-prompt-tool=stdio"]);
        add(&["--allowedTools", &tools]);
    }
    if task.permissions == Permissions::ByName || task.tools.is_some() {
        add(&["--tools", &tools]);
    }
    let values = [
        ("mcp-config", (!task.mcp_servers.is_empty()).then(|| "/dev/fd/5".to_owned())),
        ("model", task.model.clone()),
        ("max-turns", task.max_turns.map(|turns| turns.to_string())),
        ("max-budget-usd", task.max_budget_usd.map(|usd| usd.to_string())),
        ("json-schema", task.json_schema.as_ref().map(ToString::to_string)),
        ("resume", resume.map(str::to_owned)),
    ];
    flags.extend(
        values.into_iter().filter_map(|(flag, value)| Some(format!("--{flag}={}", value?))),
    );
    flags
}
