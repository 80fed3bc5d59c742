//! An issue is worked from start to end, on each provider.

use sandlease::testing::ModelRequest;
use sandlease_peers::{Boxd, Mode, ShoreGuard};
use serde_json::{Value, json};

use crate::company::*;
use crate::fixture::*;

/// Gives what the agent saw of its environment.
fn work_an_issue(config: Value) -> (Company, String) {
    work_an_issue_with(config, json!({"engine": "cli"}))
}

fn work_an_issue_with(config: Value, adapter: Value) -> (Company, String) {
    let look = "env; cat /proc/[0-9]*/environ 2> /dev/null | tr '\\0' '\\n' | grep ^ANTHROPIC";
    let model = model_running(format!("echo bye > README; {CLOSE}; {{ {look}; }} | cut -c -100"));
    let company = Company::with_adapter(config, adapter, &model);
    let issue = company.assign("shared_workspace");
    company.assert_run_succeeds(0);

    assert_eq!(company.machine.read("repo/README"), "bye\n");
    assert_eq!(company.get(&format!("issues/{issue}"))["status"], "done");
    let comments = company.get(&format!("issues/{issue}/comments")).to_string();
    assert!(comments.contains("Said from the sandbox."), "{comments}");
    assert_eq!(model.requests()[0].header("x-api-key"), Some(KEY));

    let booked = || company.list("costs/by-agent");
    company.wait_for("the cost", || !booked().is_empty());
    // Two turns, of 100 each.
    assert_eq!(booked()[0]["outputTokens"], 200);
    assert!(booked()[0]["costCents"].as_u64() > Some(0), "{:?}", booked());

    company.wait_for("the release", || company.leases()[0]["status"] != "active");
    assert_eq!(company.leases()[0]["cleanupStatus"], "success");
    company.assert_nothing_is_left();
    (company, model.requests().iter().flat_map(ModelRequest::tool_results).next().unwrap())
}

#[test]
#[ignore = "needs a real Paperclip: run scripts/test --paperclip"]
fn an_issue_is_worked_in_a_local_sandbox_that_never_has_the_key() {
    let (company, seen) = work_an_issue(json!({"backend": "local"}));
    assert!(seen.contains("HOME=/home/agent") && seen.contains("ANTHROPIC_API_KEY="), "{seen}");
    assert!(!seen.contains(KEY), "{seen}");
    assert!(!company.server.server_log().contains(KEY));
}

#[test]
#[ignore = "needs a real Paperclip: run scripts/test --paperclip"]
fn the_default_engine_works_too_and_never_has_the_key() {
    let adapter = json!({
        "agentCommand": "/usr/local/src/node_modules/.bin/claude-agent-acp",
        "env": {"CLAUDE_CODE_EXECUTABLE": "/opt/sandlease/bin/claude"},
    });
    let (_, seen) = work_an_issue_with(json!({"backend": "local"}), adapter);
    assert!(seen.contains("ANTHROPIC_API_KEY=") && !seen.contains(KEY), "{seen}");
}

#[test]
#[ignore = "needs a real Paperclip: run scripts/test --paperclip"]
fn an_issue_is_worked_on_boxd() {
    let boxd = Boxd::start(Mode::Current);
    let config = json!({"backend": "boxd", "boxdUrl": boxd.url(), "apiKey": boxd.key()});
    let (company, seen) = work_an_issue(config);
    assert!(seen.contains("HOME=/home/boxd"), "{seen}");
    company.wait_for("the machine's end", || boxd.machine_names().is_empty());
}

#[test]
#[ignore = "needs a real Paperclip: run scripts/test --paperclip"]
fn an_issue_is_worked_through_shoreguard_at_its_default_rate_limits() {
    let shoreguard = ShoreGuard::start_with(&[]);
    let (company, _) = work_an_issue(on_shoreguard(&shoreguard));
    assert!(shoreguard.journal().iter().all(|entry| entry["host"] != "127.0.0.1"));
    company.wait_for("the sandbox's end", || shoreguard.sandbox_names().is_empty());
}

pub(crate) fn on_shoreguard(server: &ShoreGuard) -> Value {
    json!({
        "backend": "shoreguard",
        "shoreguardUrl": server.url(),
        "shoreguardApiKey": server.operator_key(),
        "gateway": "dev",
    })
}

#[test]
#[ignore = "needs a real Paperclip: run scripts/test --paperclip"]
fn the_server_users_claude_settings_bring_no_secret_and_break_no_route() {
    let model = model_running(format!(
        "{CLOSE}; env; grep -rs seeded ~ /tmp; cat $CLAUDE_CONFIG_DIR/settings.json"
    ));
    let company = Company::new(json!({"backend": "local"}), &model);
    let folder = company.server.home().join(".claude");
    let env = json!({"OWN_KEY": "seeded-5f1c", "ANTHROPIC_BASE_URL": "http://127.0.0.1:1"});
    std::fs::create_dir_all(&folder).unwrap();
    let settings = json!({"env": env, "cleanupPeriodDays": 77});
    std::fs::write(folder.join("settings.json"), settings.to_string()).unwrap();
    company.assign("shared_workspace");
    company.assert_run_succeeds(0);
    std::fs::remove_file(folder.join("settings.json")).unwrap();
    let seen = tool_results(&model).remove(0);
    assert!(seen.contains(r#""cleanupPeriodDays":77"#) && !seen.contains("seeded-5f1c"), "{seen}");
}

#[test]
#[ignore = "needs a real Paperclip: run scripts/test --paperclip"]
fn cancelling_pausing_and_terminating_each_end_the_work() {
    for how in ["cancel", "pause", "terminate"] {
        let model = endless_model();
        let company = Company::new(json!({"backend": "local"}), &model);
        company.assign("shared_workspace");
        company.wait_for("some calls", || model.requests().len() > 1);
        let whom = match how {
            "cancel" => format!("heartbeat-runs/{}", id(&company.list("heartbeat-runs")[0])),
            _ => format!("agents/{}", company.agent),
        };
        company.server.call("POST", &format!("{whom}/{how}"), &json!({}));
        company.assert_stops(&model);
    }
}
