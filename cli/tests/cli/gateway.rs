//! What OpenShell gateways of each version and setting do, behind the real ShoreGuard.

use std::process::Child;
use std::time::SystemTime;

use sandlease::testing::{Reply, ScriptedModel};
use sandlease_peers::ShoreGuard;
use serde_json::{Value, json};

use crate::fixture::*;
use crate::shoreguard::machine_on;

fn playing(settings: Value) -> ShoreGuard {
    let server = ShoreGuard::start();
    server.play(&settings);
    server
}

fn events(server: &ShoreGuard, event: &str) -> Vec<Value> {
    server.journal().into_iter().filter(|entry| entry["event"] == event).collect()
}

fn add_provider(server: &ShoreGuard, name: &str, kind: &str) {
    let provider = json!({"name": name, "type": kind, "api_key": "dummy"});
    let (status, reply) = server.request("POST /api/gateways/dev/providers", &provider);
    assert!(status < 300, "{reply}");
}

/// A run that is denied `host`, and then lasts until the function is called.
fn asking(server: &ShoreGuard, machine: &Machine, host: &str) -> (String, impl FnOnce() -> Child) {
    let script = format!("curl -s http://{host}; until [ -e /tmp/go ]; do sleep 0.1; done");
    let child = machine.sandlease(&["exec", "--reuse=k", "sh", "-c", &script]).spawn().unwrap();
    let request = machine.wait_for_request(host);
    let go = server.disk(machine.leases()[0]["sandbox"].as_str().unwrap()).join("tmp/go");
    (request, move || std::fs::write(go, "").map(|()| child).unwrap())
}

#[test]
fn the_default_images_claude_code_runs_and_resumes() {
    let machine = machine_on(ShoreGuard::shared(), json!({}));
    machine.write("repo/CLAUDE.md", "MARK_ROOT");
    let replies = || [Reply::bash("claude --version >> version"), Reply::text("Ok.")];
    for args in [&["First"][..], &["--resume=last", "--apply", "Second"]] {
        let model = ScriptedModel::start(replies()).unwrap();
        finish(&mut machine.remote_agent(&model, args)).success();
        let sent = model.requests().last().unwrap().body().to_string();
        assert!(sent.contains("MARK_ROOT") && sent.contains("First"));
    }
    assert_eq!(machine.read("repo/version"), "2.1.156 (Claude Code)\n".repeat(2));
    let probed = machine.call(&["probe"]).stdout;
    assert!(probed.contains("ok      claude: 2.1.156"), "{probed}");
}

/// `exec`, `probe` and `status` give this cause, and leave no new sandbox and no record.
#[track_caller]
fn assert_refused(server: &ShoreGuard, config: Value, saying: &str) {
    let (machine, made) = (machine_on(server, config), events(server, "create").len());
    for command in [&["exec", "true"][..], &["probe"], &["status"]] {
        let Finished { code, stdout, stderr } = machine.call(command);
        assert!(code != Some(0) && (stdout + &stderr).contains(saying), "{command:?}: {stderr}");
    }
    assert_eq!((events(server, "create").len(), machine.leases()), (made, vec![]));
}

#[test]
fn a_gateway_from_0_1_is_refused_whatever_version_it_reports() {
    let server = playing(json!({"version": "0.1.3"}));
    assert_refused(&server, json!({}), "0.0.111");
    server.play(&json!({"version": "0.1.3", "reported_version": "0.0.0"}));
    assert_refused(&server, json!({}), "0.0.111");
}

#[test]
fn a_gpu_is_refused_where_the_gateway_cannot_read_it() {
    let server = playing(json!({}));
    assert_refused(&server, json!({"gpu": true}), "leave `gpu` out");
    server.play(&json!({"version": "0.0.68"}));
    machine_on(&server, json!({"gpu": true})).call(&["exec", "true"]).success();
}

#[test]
fn a_global_policy_is_named_as_the_cause() {
    let server = playing(json!({"global_policy": true}));
    let machine = machine_on(&server, json!({}));
    machine.call(&["exec", "true"]).refused(2, "global policy");
    assert_eq!((server.sandbox_names(), machine.leases()), (vec![], vec![]));

    // Any sandbox shows it beforehand.
    server.request("POST /api/gateways/dev/sandboxes", &json!({"name": "other"}));
    wait_until("a sandbox", || !server.sandbox_names().is_empty());
    assert_refused(&server, json!({}), "global policy");
}

#[test]
fn a_provider_whose_credential_would_be_dropped_is_refused() {
    let server = playing(json!({}));
    add_provider(&server, "old", "anthropic");
    assert_refused(&server, json!({"providers": ["old"]}), "type `claude`");
    server.play(&json!({"version": "0.0.102"}));
    let machine = machine_on(&server, json!({"providers": ["old"]}));
    machine.call(&["exec", "printenv", "ANTHROPIC_API_KEY"]).success();
}

#[test]
fn a_providers_host_can_be_allowed() {
    let server = ShoreGuard::shared();
    add_provider(server, "key", "claude");
    let machine = machine_on(server, json!({"providers": ["key"]}));
    machine.call(&["exec", "--allow=api.anthropic.com", "printenv", "ANTHROPIC_API_KEY"]).success();
}

#[test]
fn the_hosts_that_a_provider_brings_stay_shut_unless_allowed() {
    let server = playing(json!({"providers_v2": true}));
    let kinds = ["claude", "github", "pypi"];
    kinds.iter().for_each(|kind| add_provider(&server, kind, kind));
    let machine = machine_on(&server, json!({"providers": kinds}));
    machine.call(&["exec", "--reuse=k", "--allow=api.anthropic.com", "true"]).success();
    let loaded: Vec<_> = events(&server, "policy").iter().map(|it| it["hosts"].clone()).collect();
    assert_eq!(loaded[1..], [json!([]), json!(["api.anthropic.com"]), json!([])]);
}

#[test]
fn an_old_gateways_first_policy_is_not_waited_for() {
    let server = playing(json!({"version": "0.0.79"}));
    machine_on(&server, json!({"sandboxImage": "offline"})).call(&["exec", "true"]).success();
}

#[test]
fn an_approval_takes_one_poll_and_one_that_is_overtaken_by_the_end_never_opens() {
    let server = playing(json!({}));
    let machine = machine_on(&server, json!({}));
    let (request, end) = asking(&server, &machine, "a.test");
    // The short poll that is under way must not fall in the middle of the approval.
    server.play(&json!({"poll_secs": 8}));
    std::thread::sleep(std::time::Duration::from_secs(1));
    let before = events(&server, "policy").len();
    machine.call(&["approvals", "approve", &request]).success();
    let loaded = events(&server, "policy");
    assert_eq!((loaded.len(), &loaded[before]["hosts"]), (before + 1, &json!(["a.test"])));
    server.play(&json!({}));
    wait(end()).success();
    machine.call(&["rm", "k"]).success();

    let (request, end) = asking(&server, &machine, "b.test");
    server.play(&json!({"poll_secs": 12}));
    std::thread::sleep(std::time::Duration::from_secs(1));
    let approver = machine.sandlease(&["approvals", "approve", &request]).spawn().unwrap();
    wait_until("the approval", || machine.call(&["audit"]).stdout.contains("b.test"));
    wait_until("the grant", || machine.call(&["grants", "list"]).stdout.contains("b.test"));
    let ended = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis() as u64;
    wait(end()).success();
    wait(approver).success();
    let mut later = events(&server, "policy");
    later.retain(|it| it["at_ms"].as_u64().unwrap() > ended);
    assert!(later.iter().all(|it| it["hosts"] == json!([])), "{later:?}");
    let path = format!("sandboxes/{}/policy", machine.leases()[0]["sandbox"].as_str().unwrap());
    let (_, stored) = server.request(&format!("GET /api/gateways/dev/{path}"), &Value::Null);
    assert!(!stored.to_string().contains("b.test"), "{stored}");
}

#[test]
fn a_short_runs_denied_host_is_reported_and_can_be_approved_for_the_next() {
    let server = playing(json!({"flush_secs": 8}));
    let (machine, site) = (machine_on(&server, json!({})), ScriptedModel::start([]).unwrap());
    let url = site.url().replace("127.0.0.1", "site.test");
    let fetch = || machine.call(&["exec", "--reuse=k", "curl", "-s", &url]);
    let denied = fetch();
    assert!(denied.stderr.contains("denied hosts: site.test:"), "{denied:?}");
    let loaded = events(&server, "policy").len();
    machine.call(&["approvals", "approve", &machine.wait_for_request("site.test")]).success();
    assert_eq!(machine.call(&["approvals", "list", "--json"]).json(), json!([]));
    assert_eq!(events(&server, "policy").len(), loaded);
    assert!(fetch().success().contains("scripted"));
    let grants = machine.call(&["grants", "list", "--json"]).json();
    assert_eq!(grants[0]["programs"], json!(["/usr/local/bin/claude"]));
}

#[test]
fn neither_a_rule_nor_an_approval_opens_a_private_address_or_another_program() {
    let server = ShoreGuard::shared();
    let (machine, site) = (machine_on(server, json!({})), ScriptedModel::start([]).unwrap());
    let host = site.url().replace("http://127.0.0.1", "a.private.test");
    let reaches = |flag: &str| {
        let fetched = machine.call(&["exec", flag, &host, "curl", "-s", &format!("http://{host}")]);
        fetched.success().contains("scripted")
    };
    assert!(!reaches("--allow") && reaches("--allow-private"));

    let (request, end) = asking(server, &machine, &host);
    machine.call(&["approvals", "approve", &request]).success();
    let path = format!("sandboxes/{}/policy", machine.leases()[0]["sandbox"].as_str().unwrap());
    let (_, stored) = server.request(&format!("GET /api/gateways/dev/{path}"), &Value::Null);
    let rules: Vec<_> =
        stored["policy"]["network_policies"].as_object().unwrap().values().collect();
    let program = rules[0]["binaries"][0]["path"].as_str().unwrap().trim_end_matches('*');
    assert_eq!((rules.len(), program), (1, "/usr/local/bin/claude"));
    assert!(rules[0]["endpoints"][0]["allowed_ips"].is_array(), "{stored}");
    wait(end()).success();
}

#[test]
fn a_request_for_a_host_that_has_a_rule_can_be_approved() {
    let server = ShoreGuard::shared();
    let machine = machine_on(server, json!({"allowHosts": ["b.private.test:80"]}));
    let (request, end) = asking(server, &machine, "b.private.test");
    machine.call(&["approvals", "approve", &request]).success();
    let path = format!("sandboxes/{}/policy", machine.leases()[0]["sandbox"].as_str().unwrap());
    let (_, stored) = server.request(&format!("GET /api/gateways/dev/{path}"), &Value::Null);
    assert_eq!(stored["policy"]["network_policies"]["sandlease"]["binaries"][0]["path"], "/**");
    wait(end()).success();
}
