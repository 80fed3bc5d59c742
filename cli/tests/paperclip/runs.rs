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

#[test]
#[ignore = "needs a real Paperclip: run scripts/test --paperclip"]
fn what_paperclip_drops_is_saved_and_named_on_the_issue() {
    let model = model_running(format!("echo two > vendor/lib.js; echo bye > README; {CLOSE}"));
    let company = Company::new(json!({"backend": "local"}), &model);
    company.machine.write("repo/vendor/lib.js", "one\n");
    company.machine.git("add vendor");
    company.machine.git("commit -qm Vendor");
    let issue = company.assign("shared_workspace");
    company.assert_run_succeeds(0);
    let set = format!("{}-dropped", id(&company.ended_run(0)));
    company.wait_for("the comment", || {
        company.get(&format!("issues/{issue}/comments")).to_string().contains(&set)
    });
    let files =
        || ["README", "vendor/lib.js"].map(|it| company.machine.read(&format!("repo/{it}")));
    assert_eq!(files(), ["bye\n", "one\n"]);
    company.wait_for("the set", || company.machine.call(&["diff", &set]).code == Some(0));
    company.wait_until_idle();
    company.machine.call(&["apply", &set]).success();
    assert_eq!(files(), ["bye\n", "two\n"]);
    company.assert_nothing_is_left();
    assert_eq!(company.list("heartbeat-runs").len(), 1);
}

#[test]
#[ignore = "needs a real Paperclip: run scripts/test --paperclip"]
fn codex_works_an_issue_on_the_meter_and_never_has_the_key() {
    let look = format!(
        "env | grep ^OPENAI; grep -rlsa {}[{}] . ~ /tmp /proc/[0-9]*/environ",
        &KEY[..KEY.len() - 1],
        &KEY[KEY.len() - 1..]
    );
    let model = model_running(format!("echo bye > README; {CLOSE}; echo [$({look})]"));
    let codex = concat!(env!("CARGO_MANIFEST_DIR"), "/../.tools/codex/node_modules/.bin/codex");
    let adapter = json!({
        "engine": "cli", "dangerouslyBypassApprovalsAndSandbox": true,
        "env": {"OPENAI_BASE_URL": format!("{}/v1", model.url())},
    });
    let config =
        json!({"backend": "local", "codex": codex, "boardUrl": sandlease_peers::Paperclip::URL});
    let company = Company::with_adapter(config, adapter.clone(), &model);
    company.assign("shared_workspace");
    company.assert_run_succeeds(0);
    assert_eq!(company.machine.read("repo/README"), "bye\n");
    assert_eq!(model.requests()[0].header("authorization"), Some(&*format!("Bearer {KEY}")));
    let seen = tool_results(&model).remove(0);
    assert!(seen.contains("OPENAI_BASE_URL=") && !seen.contains(KEY), "{seen}");
    assert!(!seen.contains("environ") && !seen.contains("auth.json"), "{seen}");
    company.assert_nothing_is_left();
    let record = &company.machine.call(&["runs", "--json"]).json()[0];
    assert!(record["status"] == "success" && record["cost_usd"].as_f64() > Some(0.0), "{record}");
    assert_eq!(company.list("approvals"), [Value::Null; 0]);

    // The agent's Test gives Codex the key in another way.
    let mut test = json!({"adapterConfig": adapter, "environmentId": company.environment});
    test["adapterConfig"]["env"]["OPENAI_API_KEY"] = KEY.into();
    let path = format!("companies/{}/adapters/codex_local/test-environment", company.id);
    let calls = model.requests().len();
    company.server.call("POST", &path, &test);
    let seen = model.requests()[calls + 1].tool_results().remove(0);
    assert!(seen.contains("OPENAI_BASE_URL=") && !seen.contains("auth.json"), "{seen}");
}
