//! Approvals and grants from the command line. Local sandboxes are held by the test itself, so
//! that their proxy resolves only `*.test`, to loopback.

use std::io::{Read, Write};
use std::net::TcpListener;
use std::sync::Arc;
use std::time::Duration;

use sandlease::Config;
use sandlease::runner::Credential;
use sandlease::testing::{LoopbackNetwork, Reply, ScriptedModel};
use sandlease_peers::{Boxd, ShoreGuard};
use serde_json::{Value, json};

use crate::fixture::*;

/// Serves a download that never ends, and gives its URL.
fn endless() -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://site.test:{}", listener.local_addr().unwrap().port());
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let _ = stream.read(&mut [0; 4096]);
            let _ = stream.write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 1000000000\r\n\r\n");
            while stream.write_all(&[b'x'; 8192]).is_ok() {
                std::thread::sleep(Duration::from_millis(20));
            }
        }
    });
    url
}

fn actions(machine: &Machine) -> Vec<Value> {
    machine
        .call(&["audit", "--json"])
        .json()
        .as_array()
        .unwrap()
        .iter()
        .map(|it| it["action"].clone())
        .collect()
}

#[test]
fn a_denied_host_is_approved_used_and_revoked_in_mid_download() {
    let (machine, url) = (Machine::new(), endless());
    let retry =
        format!("until curl -sf {url} -o /tmp/got; [ -s /tmp/got ]; do sleep 0.2; done; echo cut");
    let replies = [Reply::bash(format!("curl -s {url}")), Reply::bash(retry), Reply::text("Ok.")];
    let model = ScriptedModel::start(replies).unwrap();
    let mut config = Config::default();
    (config.state_dir, config.claude) = (Some(machine.path("state")), Some(claude()));
    (config.credential, config.base_url) =
        (Some(Credential::ApiKey(KEY.into())), Some(model.url()));
    config.network = Arc::new(LoopbackNetwork);
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let run =
        runtime.block_on(async { config.runner().unwrap().start(config.task("Fetch").unwrap()) });

    wait_until("the refusal", || model.requests().len() == 2);
    let id = machine.wait_for_request("site.test");
    assert!(
        tool_results(&model)[0].contains(&format!("approval, which is asked for as request {id}"))
    );
    let grant = machine.call(&["approvals", "approve", &id, "--json"]).json()["grants"][0].clone();
    assert_eq!(machine.call(&["grants", "list", "--json"]).json(), json!([grant]));
    let curl = format!("curl -sf {url} -o /tmp/got");
    let has_begun = |process: &std::path::PathBuf| {
        std::fs::read_to_string(process.join("cmdline"))
            .is_ok_and(|it| it.replace('\0', " ").trim() == curl)
            && std::fs::read_dir(process.join("fd"))
                .into_iter()
                .flatten()
                .flatten()
                .any(|fd| fd.path().read_link().is_ok_and(|to| to.ends_with("got")))
    };
    wait_until("the download", || {
        std::fs::read_dir("/proc").unwrap().flatten().any(|it| has_begun(&it.path()))
    });
    machine.call(&["grants", "revoke", grant["id"].as_str().unwrap()]).success();

    assert!(runtime.block_on(run.unwrap().finish()).unwrap().outcome.is_success());
    assert!(tool_results(&model)[1].starts_with("cut"), "{:?}", tool_results(&model));
    assert_eq!(actions(&machine), ["requested", "approved", "granted", "revoked"]);
    assert_eq!(machine.call(&["audit"]).success().matches("site.test").count(), 4);
}

/// With the real resolver behind it, so the answer is always no, and nothing is looked up.
#[test]
fn ask_prompts_on_a_terminal_and_waits_for_another_process_off_one() {
    let machine = Machine::new();
    let child =
        machine.sandlease(&["exec", "--ask", "curl", "-s", "http://a.invalid"]).spawn().unwrap();
    machine
        .call(&["approvals", "reject", &machine.wait_for_request("a.invalid"), "--reason=no"])
        .success();
    assert!(wait(child).success().contains("host_not_allowed"));

    let line = format!("{} exec --ask curl -s http://b.invalid", env!("CARGO_BIN_EXE_sandlease"));
    let mut terminal = std::process::Command::new("script");
    terminal
        .args(["-qec", &line, "/dev/null"])
        .env_clear()
        .env("PATH", "/usr/bin:/bin")
        .current_dir("/");
    terminal.env("SANDLEASE_STATE_DIR", machine.path("state"));
    let mut child = terminal
        .stdin(std::process::Stdio::piped())
        .stdout(std::process::Stdio::piped())
        .spawn()
        .unwrap();
    let (mut shown, mut stdout) = (Vec::new(), child.stdout.take().unwrap());
    while !shown.ends_with(b"reach b.invalid:80? [y/N]") {
        let mut byte = [0];
        stdout.read_exact(&mut byte).unwrap();
        shown.extend(byte);
    }
    child.stdin.as_ref().unwrap().write_all(b"\n").unwrap();
    assert!(std::io::read_to_string(stdout).unwrap().contains("host_not_allowed"));
    child.wait().unwrap();
    assert_eq!(actions(&machine), ["requested", "rejected", "requested", "rejected"]);
}

#[test]
fn a_parked_sandboxs_request_is_approved_for_its_key() {
    let machine = Machine::new();
    let denied = machine.call(&["exec", "--reuse=k", "curl", "-s", "https://a.invalid"]);
    assert!(denied.stderr.contains("denied hosts: a.invalid:443"), "{denied:?}");
    let approved =
        machine.call(&["approvals", "approve", &machine.wait_for_request("a.invalid"), "--json"]);
    assert_eq!(approved.json()["grants"][0]["scope"], json!({"key": "key:k"}));
}

/// A sandbox waits for a host to open, and then for it to close.
fn is_opened_and_closed(machine: &Machine, open: impl Fn(&str) -> Value) {
    let site = ScriptedModel::start([]).unwrap();
    let host = site.url().replace("http://127.0.0.1", "site.test");
    let script = format!(
        "up() {{ curl -s http://{host} | grep -q scripted; }}; up || echo closed; until up; do sleep 0.2; done; while up; do sleep 0.2; done"
    );
    let mut child =
        machine.sandlease(&["exec", "--run-id=r", "sh", "-c", &script]).spawn().unwrap();
    child.stdout.as_mut().unwrap().read_exact(&mut [0; 7]).unwrap();
    let grant = open(&host);
    wait_until("its use", || !site.requests().is_empty());
    machine.call(&["grants", "revoke", grant["id"].as_str().unwrap()]).success();
    wait(child).success();
}

#[test]
fn a_grant_on_shoreguard_is_an_approval_and_its_end_an_undo() {
    let machine = crate::shoreguard::machine_on(ShoreGuard::shared(), json!({}));
    is_opened_and_closed(&machine, |host| {
        machine.call(&["approvals", "approve", &machine.wait_for_request(host), "--json"]).json()["grants"][0].clone()
    });
    assert_eq!(actions(&machine), ["requested", "forwarded", "approved", "granted", "revoked"]);
    machine.call(&["exec", "--ask", "true"]).refused(2, "cannot hold a connection");
}

#[test]
fn a_grant_on_boxd_changes_its_egress_list() {
    let machine = crate::boxd::machine_on(Boxd::shared(), json!({}));
    is_opened_and_closed(&machine, |host| {
        machine.call(&["grants", "add", "none", "--run-id=r"]).refused(2, "none");
        machine.call(&["grants", "add", host, "--run-id=r", "--json"]).json()[0].clone()
    });
    assert_eq!(actions(&machine), ["granted", "revoked", "granted", "revoked"]);
}
