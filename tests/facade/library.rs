//! What only a library caller can ask of the real Claude Code.
#![cfg(target_os = "linux")]
#![allow(clippy::unwrap_used, clippy::expect_used)]

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use sandlease::Config;
use sandlease::runner::{ChangeStore, Credential, ErrorKind, RunEvent, Runner, Task};
use sandlease::sandbox::{LeaseRequest, Leases, MemoryProvider, MemoryStore, Query, Spec};
use sandlease::stream_json::FailureKind;
use sandlease::testing::{Reply, ScriptedModel};
use serde_json::json;
use tempfile::TempDir;

fn config(model: &ScriptedModel) -> (TempDir, Config) {
    let state = tempfile::tempdir().unwrap();
    let claude =
        Path::new(env!("CARGO_MANIFEST_DIR")).join(".tools/claude/node_modules/.bin/claude");
    let mut config = Config::default();
    config.state_dir = Some(state.path().into());
    config.claude = Some(claude.canonicalize().expect("Claude Code is missing: run scripts/test"));
    config.credential = Some(Credential::ApiKey("dummy-key".into()));
    config.base_url = Some(model.url());
    (state, config)
}

/// Answers `initialize`, `tools/list` and `tools/call`, the last with a variable of its own.
const MCP_SERVER: &str = r#"
use JSON::PP; $| = 1;
while (<STDIN>) {
    my $call = decode_json $_;
    next unless defined $call->{id};
    my $result = {
        protocolVersion => $call->{params}{protocolVersion} // "2025-06-18",
        capabilities => { tools => {} },
        serverInfo => { name => "own", version => "1" },
        tools => [{ name => "word", description => "Gives the word", inputSchema => { type => "object" } }],
        content => [{ type => "text", text => $ENV{WORD} }],
    };
    print encode_json({ jsonrpc => "2.0", id => $call->{id}, result => $result }), "\n";
}"#;

#[tokio::test]
async fn a_caller_sets_the_system_prompt_servers_tools_and_schema() {
    let model = ScriptedModel::start([
        Reply::tool("mcp__own__word", json!({})),
        Reply::tool("StructuredOutput", json!({"word": "plugh"})),
        Reply::text("Done."),
    ])
    .unwrap();
    let (_state, config) = config(&model);
    let server = json!({"command": "perl", "args": ["-e", MCP_SERVER], "env": {"WORD": "plugh"}});
    let schema =
        json!({"type": "object", "properties": {"word": {"type": "string"}}, "required": ["word"]});
    let task = config.task("Find the word").unwrap().with_system_prompt("Be terse.");
    let task = task.with_mcp_server("own", server).with_tools(["Read"]).with_json_schema(schema);
    let runner = config.runner().unwrap();
    let outcome = runner.start(task.clone()).unwrap().finish().await.unwrap().outcome;
    assert_eq!(outcome.structured_output, Some(json!({"word": "plugh"})), "{outcome:#?}");
    assert_eq!(outcome.permission_denials, 0);

    let request = &model.requests()[1];
    assert!(request.tool_results()[0].starts_with("plugh"), "{:?}", request.tool_results());
    assert!(request.body()["system"].to_string().contains("Be terse."));
    // A deferred tool could not be called, as the agent has no tool to search for it.
    let tools = request.body()["tools"].as_array().unwrap().iter();
    let tools = tools.filter(|tool| tool["defer_loading"] != true).map(|tool| &tool["name"]);
    assert_eq!(tools.collect::<Vec<_>>(), ["Read", "StructuredOutput", "mcp__own__word"]);

    // The script is down to its last reply, which ignores the schema.
    let outcome = runner.start(task).unwrap().finish().await.unwrap().outcome;
    assert_eq!(outcome.error_kind, Some(FailureKind::StructuredOutput));
}

#[tokio::test]
async fn a_subagent_works_and_is_paid_for() {
    let delegate =
        json!({"description": "Touch", "prompt": "Touch it", "subagent_type": "general-purpose"});
    let replies = [Reply::tool("Agent", delegate), Reply::bash("touch it"), Reply::text("Done.")];
    let model = ScriptedModel::start(replies).unwrap();
    let (_state, config) = config(&model);
    let run = config.runner().unwrap().start(config.task("Delegate").unwrap()).unwrap();
    let report = run.finish().await.unwrap();
    assert_eq!(report.changes.changes()[0].to_string(), "added it");
    assert_eq!(
        (report.outcome.tokens.unwrap().output, report.outcome.permission_denials),
        (400, 0)
    );
}

#[tokio::test]
async fn a_dropped_run_is_cancelled_saved_and_released() {
    let model = ScriptedModel::start([Reply::bash("touch begun"), Reply::stall()]).unwrap();
    let (_state, config) = config(&model);
    let runner = config.runner().unwrap();
    let mut run = runner.start(config.task("Work").unwrap()).unwrap();
    assert!(matches!(run.event().await, Some(RunEvent::Acquired { .. })));
    let id = run.id().to_owned();
    let wait = async {
        while model.requests().len() < 2 {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        drop(run);
        while !runner.leases().list(Query::All).await.unwrap().is_empty() {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(120), wait).await.unwrap();
    assert_eq!(runner.changes(&id).await.unwrap().changes()[0].to_string(), "added begun");
}

#[tokio::test]
async fn a_provider_with_no_routes_is_never_given_the_key() {
    let (state, config) = config(&ScriptedModel::start([]).unwrap());
    let leases =
        Leases::new(Arc::new(MemoryProvider::new()), Arc::new(MemoryStore::new().unwrap()));
    let runner = Runner::new(leases, ChangeStore::new(state.path().join("changes")));
    let task = Task::new("Work", config.model_api().unwrap())
        .with_lease(LeaseRequest::default().with_spec(Spec::default().unconfined()));
    let error = runner.start(task).unwrap().finish().await.unwrap_err();
    assert!(error.to_string().contains("cannot add credentials on the host"), "{error}");
    assert!(runner.leases().list(Query::All).await.unwrap().is_empty());
}

#[tokio::test]
async fn a_bad_task_is_refused_before_a_sandbox_is_made() {
    let (_state, config) = config(&ScriptedModel::start([]).unwrap());
    let (runner, task) = (config.runner().unwrap(), config.task("Work").unwrap());
    for bad in [
        task.clone().with_env("ANTHROPIC_API_KEY", "real"),
        task.clone().with_env("A=B", ""),
        task.clone().with_tools(["--dangerously-skip-permissions"]),
        task.clone().with_max_budget_usd(f64::NAN),
        task.clone().with_timeout(Duration::MAX),
        Task::new("x".repeat((16 << 20) + 1), config.model_api().unwrap()),
    ] {
        assert_eq!(runner.start(bad).unwrap_err().kind(), ErrorKind::InvalidInput);
    }
}

#[tokio::test]
async fn a_config_opens_on_a_provider_of_ones_own_and_its_errors_name_no_flag() {
    let (state, provider) = (tempfile::tempdir().unwrap(), Arc::new(MemoryProvider::new()));
    let config = Config::default().with_home(state.path()).with_provider(provider);
    let services = config.open().unwrap();
    let request = config.lease_request().unwrap().with_spec(Spec::default().unconfined());
    let lease = services.runner.leases().acquire(request).await.unwrap();
    assert_eq!(lease.capabilities().place.provider, "memory");
    lease.release().await.unwrap();

    let limited = config.clone().with_json(r#"{"memory": "1G"}"#).unwrap().lease_request().unwrap();
    let spec = limited.spec.clone().unconfined();
    let error = services.runner.leases().acquire(limited.with_spec(spec)).await.unwrap_err();
    assert!(error.to_string().contains("memory"), "{error}");
    let error = config.clone().with_json(r#"{"mount": ["/usr"]}"#).unwrap().open().unwrap_err();
    assert!(error.setting() == Some("mount") && !error.to_string().contains("--"), "{error}");
    let error = config.with_json(r#"{"allowHosts": "a b"}"#).unwrap_err();
    assert!(std::error::Error::source(&error).is_none(), "the message would show twice");
}
