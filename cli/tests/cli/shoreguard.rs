//! The whole product through the real ShoreGuard server, with a double of the gateway behind it.

use std::process::Command;

use rustix::process::Signal;
use sandlease::testing::{Reply, ScriptedModel};
use sandlease_peers::ShoreGuard;
use serde_json::{Value, json};

use crate::fixture::*;

/// A Paperclip agent's settings, as the ShoreGuard adapter has them.
pub(crate) fn machine_on(server: &ShoreGuard, more: Value) -> Machine {
    let mut config = json!({
        "shoreguardUrl": server.url(),
        "shoreguardApiKey": server.operator_key(),
        "gateway": "dev",
        "model": "sonnet",
        "sandboxImage": "",
        "timeoutSec": 600,
        "dangerouslySkipPermissions": true,
    });
    more.as_object().unwrap().iter().for_each(|(key, value)| config[key] = value.clone());
    Machine::with_config(&json!({"adapterConfig": config}))
}

fn is_gone(server: &ShoreGuard, report: &Value) -> bool {
    !server.sandbox_names().iter().any(|name| report["sandbox"] == *name)
}

#[test]
fn a_long_run_comes_back_whole_and_leaves_no_prompt_or_key_on_the_server() {
    let server = ShoreGuard::shared();
    let machine = machine_on(server, json!({"env": {"OWN": "env-marker-5f1c"}}));
    let long = "é word ".repeat(200_000);
    let replies = [Reply::bash("echo bye > README"), Reply::text(&long)];
    let model = ScriptedModel::start(replies).unwrap();
    let prompt = "First line, prompt-marker-5f1c.\nSecond 'line' $(id).";
    let report = finish(&mut machine.remote_agent(&model, &["--apply", prompt])).json();
    assert!(report["summary"].as_str().unwrap().trim() == long.trim());
    assert_eq!(machine.read("repo/README"), "bye\n");
    assert!(model.requests()[0].user_texts().contains(&prompt));
    assert_eq!(model.requests()[0].header("x-api-key"), Some(KEY));
    assert!(is_gone(server, &report) && machine.leases().is_empty());

    let journal = Value::from(server.journal()).to_string();
    let database = String::from_utf8_lossy(&server.database_bytes()).into_owned();
    for (place, text) in
        [("journal", journal), ("database", database), ("log", server.server_log())]
    {
        assert!(text.contains(report["sandbox"].as_str().unwrap()), "{place}");
        assert!(!text.contains("marker-5f1c"), "{place}");
    }
}

#[test]
fn an_agent_gets_its_sandbox_and_conversation_back_with_no_key_on_its_disk() {
    let server = ShoreGuard::shared();
    let machine = machine_on(server, json!({"reuseStrategy": "per-agent"}));
    let replies =
        |command| ScriptedModel::start([Reply::bash(command), Reply::text("Ok.")]).unwrap();
    let first =
        finish(&mut machine.remote_agent(&replies("echo one > work"), &["--agent=a", "First"]))
            .json();
    let model = replies("cat work");
    let second = finish(&mut machine.remote_agent(&model, &["--agent=a", "Second"])).json();
    assert_eq!((&second["reused"], &second["session_id"]), (&json!(true), &first["session_id"]));
    assert!(tool_results(&model)[1].starts_with("one"));

    let name = first["sandbox"].as_str().unwrap();
    wait_until("an idle sandbox", || {
        !server.processes(name).iter().any(|it| it.contains("sandlease"))
    });
    let search =
        |text| finish(Command::new("grep").args(["-rlD", "skip", text]).arg(server.disk(name)));
    assert_eq!((search("Second").code, search(KEY).code), (Some(0), Some(1)));
    let status = machine.call(&["status", "--json"]).json();
    assert_eq!(status["agents"][0]["sandboxes"][0]["name"], name, "{status}");
    machine.call(&["rm", "--agent", "a"]).success();
    assert!(is_gone(server, &first));
}

/// Keeps a command running until the test calls [`go`].
const AWAIT_GO: &str = "until [ -e /tmp/go ]; do sleep 0.1; done";

fn go(server: &ShoreGuard, machine: &Machine) {
    let leases = machine.leases();
    let disk = server.disk(leases[0]["sandbox"].as_str().unwrap());
    std::fs::write(disk.join("tmp/go"), "").unwrap();
}

#[test]
fn a_denied_host_is_approved_from_another_process_or_else_listed() {
    let server = ShoreGuard::shared();
    let machine = machine_on(server, json!({}));
    let site = ScriptedModel::start([]).unwrap();
    let url = site.url().replace("127.0.0.1", "site.test");
    let script = format!(
        "curl -s http://never.test; until curl -s {url} | grep scripted; do sleep 0.2; done; {AWAIT_GO}"
    );
    let model = ScriptedModel::start([
        Reply::bash(script),
        Reply::error(400, "invalid_request_error", "no"),
    ])
    .unwrap();
    let child = machine.remote_agent(&model, &["Fetch"]).spawn().unwrap();
    machine.call(&["approvals", "approve", &machine.wait_for_request("site.test")]).success();
    go(server, &machine);
    let finished = wait(child);
    assert!(
        finished.code == Some(1) && finished.stderr.contains("denied hosts: never.test:80;"),
        "{finished:#?}"
    );
    assert!(tool_results(&model)[0].contains("scripted"));
}

#[test]
fn a_killed_callers_command_ends_at_its_timeout() {
    let server = ShoreGuard::shared();
    let machine = machine_on(server, json!({}));
    let child = machine
        .sandlease(&["exec", "--timeout=5s", "--run-id=r", "sh", "-c", "touch new; sleep 600"])
        .spawn()
        .unwrap();
    wait_until("a lease", || machine.leases().first().is_some_and(|it| it["state"] == "held"));
    let name = machine.leases()[0]["sandbox"].as_str().unwrap().to_owned();
    let is_sleeping = || server.processes(&name).iter().any(|it| it.trim() == "sleep 600");
    wait_until("the command", is_sleeping);
    signal(&child, Signal::KILL);
    wait(child);
    wait_until("its end", || !is_sleeping());
    assert_eq!(changed_paths(&machine.call(&["diff", "r", "--json"]).json()), ["new"]);
    assert!(!server.sandbox_names().contains(&name));
}

#[test]
fn each_failure_has_its_own_message_and_leaves_nothing() {
    let server = ShoreGuard::shared();
    for (setting, saying) in [
        (json!({"shoreguardApiKey": "sg_wrong"}), "does not accept the API key"),
        (json!({"shoreguardApiKey": server.viewer_key()}), "operator"),
        (json!({"gateway": "nowhere"}), "nowhere"),
        (json!({"gateway": "down"}), "not connected"),
        (json!({"sandboxImage": "broken"}), "error phase"),
    ] {
        let machine = machine_on(server, setting);
        let finished = machine.call(&["exec", "--agent=x", "--company=x", "true"]);
        assert!(finished.code > Some(1) && finished.stderr.contains(saying), "{finished:#?}");
        assert!(!finished.stderr.contains("sg_"), "{finished:#?}");
        assert_eq!(machine.leases(), [""; 0], "{finished:#?}");
    }
    wait_until("no sandbox", || !server.sandbox_names().iter().any(|it| it.starts_with("pc-x-x-")));
    let down = machine_on(server, json!({"gateway": "down"})).call(&["status", "--json"]);
    assert!(down.failure(3, "unavailable")["service"]["gateway_status"].is_string());
}

#[test]
fn an_owner_who_lost_the_record_still_removes_an_expired_sandbox() {
    let server = ShoreGuard::shared();
    let machine = machine_on(server, json!({"owner": "ci"}));
    let mut config = sandlease::Config::default().with_file(machine.path("config.json")).unwrap();
    config.state_dir = Some(machine.path("lost"));
    let request =
        config.lease_request().unwrap().with_reuse(sandlease::sandbox::Reuse::Key("k".into()));
    let provider = config.runner().unwrap().leases().provider().clone();
    let leases = sandlease::sandbox::Leases::builder(
        provider,
        std::sync::Arc::new(sandlease::sandbox::MemoryStore::new().unwrap()),
    );
    let leases =
        leases.with_owner("ci").with_parked_ttl(std::time::Duration::from_secs(1)).build().unwrap();
    let name = tokio::runtime::Runtime::new().unwrap().block_on(async {
        let lease = leases.acquire(request).await.unwrap();
        let name = lease.sandbox().name.to_string();
        lease.release().await.map(|_| name).unwrap()
    });
    wait_until("the sweep", || machine.call(&["gc"]).success().contains(&name));
    assert!(!server.sandbox_names().contains(&name));
}

#[test]
fn ten_runs_fit_the_default_rate_limits_with_no_telemetry_host_and_one_survives_a_restart() {
    let server = ShoreGuard::start_with(&[]);
    let machine = machine_on(&server, json!({}));
    let model = ScriptedModel::start_with(|request| match request.tool_results().len() {
        0 => Reply::bash("curl -s http://statsig.anthropic.com; touch new"),
        _ => Reply::text("Ok."),
    })
    .unwrap();
    let children: Vec<_> =
        (0..10).map(|_| machine.remote_agent(&model, &["Go"]).spawn().unwrap()).collect();
    for report in children.into_iter().map(|child| wait(child).json()) {
        assert_eq!(
            (changed_paths(&report), &report["denied_hosts"]),
            (vec!["new"], &json!(["statsig.anthropic.com:80"]))
        );
    }
    assert!(!server.server_log().contains(r#"" 429"#), "{}", server.server_log());
    let mut requests = server.journal();
    requests.retain(|entry| entry["event"] == "request");
    let opens_nothing = |entry: &Value| entry["hosts"] == json!([]);
    assert!(requests.len() == 10 && requests.iter().all(opens_nothing), "{requests:#?}");

    let script = format!("echo before; touch /tmp/began; {AWAIT_GO}; echo after");
    let child = machine.sandlease(&["exec", "sh", "-c", &script]).spawn().unwrap();
    let has_begun = |name: &String| server.disk(name).join("tmp/began").exists();
    wait_until("the command", || server.sandbox_names().iter().any(has_begun));
    server.restart_server();
    go(&server, &machine);
    assert_eq!(wait(child).success(), "before\nafter\n");
    assert_eq!(server.sandbox_names(), [""; 0]);
}

/// docs/shoreguard.md says how to run this.
#[test]
#[ignore = "needs a ShoreGuard server, named in the environment"]
fn live() {
    let optional = |name| std::env::var(name).ok();
    let variable = |name| optional(name).unwrap_or_else(|| panic!("set {name}"));
    let mut settings = json!({
        "shoreguardUrl": variable("SHOREGUARD_URL"),
        "shoreguardApiKey": variable("SHOREGUARD_API_KEY"),
        "gateway": variable("SHOREGUARD_GATEWAY"),
        "sandboxImage": optional("SHOREGUARD_IMAGE").unwrap_or_default(),
    });
    let machine = Machine::with_config(&settings);
    let mut config = sandlease::Config::default().with_file(machine.path("config.json")).unwrap();
    config.state_dir = Some(machine.path("state"));
    let provider = config.runner().unwrap().leases().provider().clone();
    let suite = sandlease::sandbox::conformance::run(provider, config.spec());
    let report = tokio::runtime::Runtime::new().unwrap().block_on(suite);
    assert!(report.passed(), "{report}");

    let args = ["--apply", "--check=test -s live", "Write the word ok into a file named live."];
    let model = ScriptedModel::start([Reply::bash("echo ok > live"), Reply::text("Ok.")]).unwrap();
    finish(&mut machine.remote_agent(&model, &args)).success();
    assert_eq!((machine.read("repo/live").trim(), machine.leases()), ("ok", vec![]));

    if let Some(name) = optional("SHOREGUARD_PROVIDER") {
        settings["providers"] = json!([name]);
        let machine = Machine::with_config(&settings);
        machine.call(&[&["run", "--max-budget-usd=0.5"], &args[..]].concat()).success();
        assert_eq!((machine.read("repo/live").trim(), machine.leases()), ("ok", vec![]));
    }
}
