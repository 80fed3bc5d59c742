//! A run's settings, as Codex takes them.

use std::path::Path;

use jsonschema::Validator;
use serde_json::{Map, Value, json};

use crate::agent::Launch;
use crate::{Error, Result, Settings};

/// It calls nothing but the gate. A login shell would reset `PATH`, a shell's snapshot would put
/// every variable on disk, and Codex neither shows a subagent's commands nor waits for it.
const FIXED: &str = r#"model_provider = "gate"
model_providers.gate.name = "gate"
model_providers.gate.auth = { command = "cat", args = ["/dev/fd/3"], refresh_interval_ms = 0 }
web_search = "disabled"
analytics.enabled = false
features.plugins = false
features.shell_snapshot = false
features.unbounded_connection_retries = false
allow_login_shell = false
agents.enabled = false
project_doc_fallback_filenames = ["CLAUDE.md"]
project_doc_max_bytes = 1048576
"#;

pub(super) fn flags(launch: &Launch<'_>) -> Vec<String> {
    let settings = launch.settings;
    let flags = [
        (true, "--json --skip-git-repo-check"),
        (settings.tools.is_none(), "--dangerously-bypass-approvals-and-sandbox"),
        // Its tool for edits cannot be taken away, only made to fail.
        (settings.tools.is_some(), "--sandbox=read-only --disable=shell_tool --disable=view_image"),
        (settings.trust_repo, "--dangerously-bypass-hook-trust"),
        (
            settings.json_schema.as_ref().is_some_and(|it| it["type"] == "object" && is_strict(it)),
            "--output-schema=/dev/fd/4",
        ),
    ];
    let flags = flags.into_iter().filter(|it| it.0).flat_map(|it| it.1.split(' ')).map(Into::into);
    let resume = launch.resume.into_iter().flat_map(|id| ["resume".to_owned(), id.to_owned()]);
    flags.chain(settings.model.iter().map(|it| format!("--model={it}"))).chain(resume).collect()
}

/// What `launch.sh` reads, and then the prompt.
pub(super) fn input(launch: &Launch<'_>) -> String {
    let schema = launch.settings.json_schema.as_ref().map(Value::to_string).unwrap_or_default();
    let mut system = launch.system_prompt.clone();
    if !schema.is_empty() {
        system +=
            &format!("Your final answer is JSON alone, and follows this schema: {schema}\n\n");
    }
    // A resumed conversation keeps the instructions that it began with.
    let before = if launch.resume.is_some() && !launch.is_restart { &*system } else { "" };
    let mut own = json!({"developer_instructions": system});
    if launch.settings.trust_repo {
        let top = Path::new(&launch.lease.sandbox().workspace);
        for folder in [top.to_owned(), top.join(launch.task.cwd()).components().collect()] {
            own["projects"][folder.to_string_lossy().as_ref()]["trust_level"] = "trusted".into();
        }
    }
    let own = toml::to_string(&own).unwrap_or_default();
    let (token, servers) = (launch.token(), servers(launch.settings).unwrap_or_default());
    format!("{token}\0{FIXED}{own}\0{servers}\0{schema}\0{before}{}", launch.prompt)
}

/// The servers of an `.mcp.json`, as TOML.
pub(super) fn servers(settings: &Settings) -> Result<String> {
    let refusal = |why: String| Error::invalid(format!("mcpConfig: {why}")).about("mcpConfig");
    let mut all = Map::new();
    for (name, server) in &settings.mcp_servers.0 {
        let mut own = json!({"required": true, "default_tools_approval_mode": "approve"});
        for (key, value) in server.as_object().into_iter().flatten() {
            let key = match &**key {
                "type" if value == "stdio" || value == "http" => continue,
                "command" | "args" | "env" | "url" | "headers"
                    if !value.to_string().contains("${") =>
                {
                    key
                }
                _ => {
                    let why = "it takes stdio and http servers, and expands no ${NAME}";
                    return Err(refusal(format!("Codex cannot honour {key:?} of {name:?}; {why}")));
                }
            };
            own[key.replace("headers", "http_headers")] = value.clone();
        }
        if server["command"].is_string() {
            own["env_vars"] = json!([]);
        }
        all.insert(name.clone(), own);
    }
    toml::to_string(&json!({"mcp_servers": all})).map_err(|error| refusal(error.to_string()))
}

pub(super) fn validator(settings: &Settings) -> Result<Option<Validator>> {
    let wrong =
        |error| Error::invalid(format!("jsonSchema: {error}; fix the schema")).about("jsonSchema");
    settings.json_schema.as_ref().map(jsonschema::validator_for).transpose().map_err(wrong)
}

/// The API refuses a schema unless each of its objects is closed and requires all its properties.
fn is_strict(schema: &Value) -> bool {
    match schema {
        _ if ["oneOf", "allOf", "not", "if"].iter().any(|it| schema.get(it).is_some()) => false,
        Value::Array(items) => items.iter().all(is_strict),
        Value::Object(members) => {
            let count = schema["properties"].as_object().map(Map::len);
            let is_closed = schema["additionalProperties"] == false
                && count == schema["required"].as_array().map(Vec::len);
            (is_closed || (count.is_none() && schema["type"] != "object"))
                && members.values().all(is_strict)
        }
        _ => true,
    }
}
