//! The command that starts Claude Code.

use sandlease_sandbox_core::Command;
use serde_json::json;

use super::api::ANTHROPIC;
use super::{Claude, ClaudeVersion, tools};
use crate::Permissions;
use crate::agent::Launch;

const FLAGS: &str = "--print --verbose --output-format=stream-json --input-format=stream-json \
    --append-system-prompt-file=/dev/fd/4";
/// So that a resumed conversation gets the system prompt of today, as it does in older versions.
const NO_SNAPSHOT: &str = "--system-prompt-snapshot=off";

const SWITCHES: [&str; 4] = [
    // A refusal of the first call would start a search for an older model.
    "CLAUDE_CODE_NO_MODEL_FALLBACK",
    // They would keep the process alive after its result, and then call the model again.
    "CLAUDE_CODE_DISABLE_BACKGROUND_TASKS",
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC",
    "CLAUDE_CODE_STARTUP_FAILURE_RESULTS",
];

const TOOL_SEARCH: &str = "ENABLE_TOOL_SEARCH";

/// In a cloud's mode, the token is taken from nothing but a helper.
const KEY_HELPER: &str = r#"read -r token < /proc/$PPID/fd/3; echo "$token""#;

/// A longer timer would fire at once in JavaScript.
const MAX_COMMAND_MINUTES: u64 = i32::MAX as u64 / 60_000;

/// Never the source `user`: that is the sandbox's home, which an earlier run could write.
const SOURCES: &str = "--setting-sources=project,local";

impl Claude {
    pub(super) fn command(self, launch: &Launch<'_>) -> Command {
        let Launch { settings, resume, time_left, .. } = *launch;
        let version = ClaudeVersion::parse(launch.version);
        let is_from = |first| version.is_none_or(|version| version >= first);
        // How Claude Code comes by the repository's instructions.
        let (mode, switch, instructions): (_, _, &[&str]) = if settings.trust_repo {
            ("", None, &[SOURCES])
        } else if is_from(ClaudeVersion::CONFIG_ROOT) {
            // Settings are read from a folder that has none, so no key in them needs to be known here.
            // A subagent's front matter would choose its model.
            let switch = Some("CLAUDE_CODE_SUBAGENT_MODEL_FORCE");
            ("without-settings", switch, &[SOURCES, "--strict-mcp-config"])
        } else {
            // Only the top folder's, as this version cannot read settings from elsewhere.
            let switch = Some("CLAUDE_CODE_ADDITIONAL_DIRECTORIES_CLAUDE_MD");
            ("", switch, &["--setting-sources", "", "--strict-mcp-config", "--add-dir=."])
        };
        // The model is shown this figure, so it is rounded to keep the prompt cache valid.
        let minutes = time_left.as_secs().div_ceil(60).clamp(1, MAX_COMMAND_MINUTES);
        let longest = (minutes * 60_000).to_string();
        let switches = SWITCHES.into_iter().chain(switch).map(|name| (name, "1"));
        // Short of the time left, so that a run that waited in vain fails with the API's cause.
        let patience = (time_left * 9 / 10).as_millis().clamp(1, i32::MAX as u128).to_string();
        let watchdog = [
            ("CLAUDE_CODE_RETRY_WATCHDOG", "1"),
            ("CLAUDE_CODE_RETRY_WATCHDOG_MAX_WAIT_MS", patience.as_str()),
            ("CLAUDE_CODE_RETRY_WATCHDOG_MAX_USAGE_LIMIT_WAIT_MS", patience.as_str()),
        ];
        let env = switches
            // The token's pipe can be read once.
            .chain([
                ("BASH_MAX_TIMEOUT_MS", &*longest),
                ("CLAUDE_CODE_API_KEY_HELPER_TTL_MS", "2147483647"),
            ])
            .chain(watchdog.into_iter().filter(|_| is_from(ClaudeVersion::WATCHDOG)))
            .chain(
                (!is_from(ClaudeVersion::KEYLESS)).then_some(("ANTHROPIC_FOUNDRY_API_KEY", "none")),
            )
            .chain(is_anthropic(launch).then_some((TOOL_SEARCH, "true")));
        let kind = if self.is_oauth { "OAUTH_TOKEN" } else { "API_KEY" };
        let pipe = (format!("CLAUDE_CODE_{kind}_FILE_DESCRIPTOR"), "3");
        launch
            .command(include_str!("launch.sh"), &Vec::from_iter(env))
            .args([mode, resume.unwrap_or_default(), &launch.lease.sandbox().workspace])
            .args(flags(launch))
            .args(is_from(ClaudeVersion::SNAPSHOTS).then_some(NO_SNAPSHOT))
            .args(instructions)
            .arg(own_settings(launch))
            .envs(launch.api.variables.clone())
            .envs((launch.api.is_metered && launch.api.variables.is_empty()).then_some(pipe))
            // Some images run commands as root, where the flag for this is otherwise refused.
            .envs((settings.permissions == Permissions::Bypass).then_some(("IS_SANDBOX", "1")))
    }
}

fn own_settings(launch: &Launch<'_>) -> String {
    // WebFetch would first ask Anthropic about each host, which a sandbox cannot reach.
    let mut own = json!({"skipWebFetchPreflight": true});
    if !launch.settings.trust_repo {
        // A skill's front matter can hold hooks, and its text commands that run as it loads.
        (own["disableAllHooks"], own["disableSkillShellExecution"]) = (true.into(), true.into());
    }
    if !launch.api.variables.is_empty() {
        own["apiKeyHelper"] = KEY_HELPER.into();
    }
    format!("--settings={own}")
}

/// Claude Code cannot see that behind the gate.
fn is_anthropic(launch: &Launch<'_>) -> bool {
    launch.api.route.upstream.host() == Some(ANTHROPIC)
}

/// Each value is joined to its flag, so that none can be taken for a flag itself.
fn flags(launch: &Launch<'_>) -> Vec<String> {
    let settings = launch.settings;
    let mut flags: Vec<String> = FLAGS.split_whitespace().map(Into::into).collect();
    let mut add = |words: &[&str]| flags.extend(words.iter().map(|word| (*word).to_owned()));
    let mut tools = tools::names(settings);
    // Without it, each call carries the definition of every MCP tool. Not every gateway serves it.
    let may_search = is_anthropic(launch) || launch.task.variables().any(|it| it.0 == TOOL_SEARCH);
    if may_search && (settings.trust_repo || !settings.mcp_servers.0.is_empty()) {
        tools.push("ToolSearch");
    }
    let tools = tools.join(",");
    if settings.permissions == Permissions::Bypass {
        add(&["--dangerously-skip-permissions"]);
    } else {
        add(&["--permission-mode=default", "--permission-prompt-tool=stdio"]);
        add(&["--allowedTools", &tools]);
    }
    if settings.permissions == Permissions::ByName || settings.tools.is_some() {
        add(&["--tools", &tools]);
    }
    let values = [
        ("mcp-config", (!settings.mcp_servers.0.is_empty()).then(|| "/dev/fd/5".to_owned())),
        ("model", settings.model.clone()),
        ("max-turns", launch.max_turns.map(|turns| turns.to_string())),
        ("max-budget-usd", launch.max_budget_usd.map(|usd| usd.to_string())),
        ("json-schema", settings.json_schema.as_ref().map(ToString::to_string)),
        ("add-dir", settings.cwd.as_ref().map(|_| launch.lease.sandbox().workspace.clone())),
        ("resume", launch.resume.map(str::to_owned)),
    ];
    let values =
        values.into_iter().filter_map(|(flag, value)| Some(format!("--{flag}={}", value?)));
    flags.into_iter().chain(values).collect()
}
