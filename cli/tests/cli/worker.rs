//! `sandlease paperclip-worker`, driven over stdio as Paperclip drives it.

mod dropped;
mod pages;

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufRead, BufReader, Lines, Write};
use std::process::{Child, ChildStdout, Stdio};
use std::time::{Duration, SystemTime};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use sandlease::testing::{Reply, ScriptedModel};
use sandlease_peers::{Boxd, ShoreGuard};
use serde_json::{Value, json};

use crate::fixture::*;

struct Worker {
    process: Child,
    lines: Lines<BufReader<ChildStdout>>,
    config: Value,
    sent: u64,
    answers: HashMap<u64, Value>,
    logs: Vec<Value>,
    /// What Paperclip answers to each of the worker's own calls, by method.
    facts: Value,
    /// The parameters of its latest call of each.
    asked: Value,
}

fn merged(mut base: Value, more: &Value) -> Value {
    more.as_object().unwrap().iter().for_each(|(key, value)| base[key] = value.clone());
    base
}

impl Worker {
    fn start(machine: &Machine, config: &Value) -> Self {
        let log = File::options().create(true).append(true).open(machine.path("log")).unwrap();
        let mut command = machine.sandlease(&["paperclip-worker"]);
        command.env_remove("HOME").env_remove("SANDLEASE_STATE_DIR");
        let mut process = command.stdin(Stdio::piped()).stderr(log).spawn().unwrap();
        let lines = BufReader::new(process.stdout.take().unwrap()).lines();
        let ours = json!({"stateDir": machine.path("state"), "claudePath": claude()});
        // Paperclip adds keys of its own.
        let config = merged(merged(ours, &json!({"archiveOnRelease": true})), config);
        let (answers, logs) = Default::default();
        Self { process, lines, config, sent: 0, answers, logs, facts: json!({}), asked: json!({}) }
    }

    fn write(&mut self, line: impl std::fmt::Display) {
        writeln!(self.process.stdin.as_mut().unwrap(), "{line}").unwrap();
    }

    fn send(&mut self, method: &str, params: &Value) -> u64 {
        self.sent += 1;
        let common = json!({"companyId": "acme", "environmentId": "e1", "config": self.config});
        self.write(
            json!({
                "jsonrpc": "2.0",
                "id": self.sent,
                "method": method,
                "params": merged(common, params),
                "paperclipInvocation": {"id": format!("call-{}", self.sent)},
            })
            .to_string(),
        );
        self.sent
    }

    fn read(&mut self) {
        let message: Value = serde_json::from_str(&self.lines.next().unwrap().unwrap()).unwrap();
        if message["method"] == "execute.log" {
            self.logs.push(message);
        } else if let Some(method) = message["method"].as_str() {
            self.asked[method] = message["params"].clone();
            self.write(
                json!({"jsonrpc": "2.0", "id": message["id"], "result": self.facts[method]}),
            );
        } else {
            self.answers.insert(message["id"].as_u64().unwrap_or(0), message);
        }
    }

    fn answer(&mut self, id: u64) -> Value {
        while !self.answers.contains_key(&id) {
            self.read();
        }
        self.answers.remove(&id).unwrap()
    }

    #[track_caller]
    fn call(&mut self, method: &str, params: &Value) -> Value {
        let id = self.send(method, params);
        let answer = self.answer(id);
        answer.get("result").unwrap_or_else(|| panic!("{method}: {answer}")).clone()
    }

    #[track_caller]
    fn refuses(&mut self, method: &str, params: &Value, saying: &str) {
        let id = self.send(method, params);
        let answer = self.answer(id);
        assert!(answer["error"]["message"].to_string().contains(saying), "{answer}");
    }

    fn acquire(&mut self, run: &str) -> Value {
        self.call("environmentAcquireLease", &json!({"runId": run, "agentId": "a1"}))
    }

    fn stdout(&mut self, lease: &Value, script: &str) -> Value {
        self.call("environmentExecute", &shell(lease, script))["stdout"].clone()
    }

    /// The receipt's state, for `Release` or `Destroy`.
    fn end(&mut self, how: &str, lease: &Value) -> Value {
        let receipt = self.call(&format!("environment{how}Lease"), &by_id(lease));
        assert_eq!(receipt["providerLeaseId"], lease["providerLeaseId"]);
        receipt["state"].clone()
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }
}

fn shell(lease: &Value, script: &str) -> Value {
    json!({"lease": lease, "command": "sh", "args": ["-c", script], "timeoutMs": 120_000})
}

fn by_id(lease: &Value) -> Value {
    json!({"providerLeaseId": lease["providerLeaseId"], "leaseMetadata": lease["metadata"]})
}

#[track_caller]
fn assert_failed(answer: &Value) {
    let code = answer["result"]["exitCode"].as_u64();
    assert!(answer["error"].is_object() || code > Some(0), "{answer}");
}

fn on_boxd() -> Value {
    json!({"backend": "boxd", "boxdUrl": Boxd::shared().url(), "apiKey": Boxd::shared().key()})
}

fn serves_two_runs_across_a_restart(config: Value) {
    let (machine, config) = (Machine::new(), merged(config, &json!({"reuseLease": true})));
    let mut worker = Worker::start(&machine, &config);
    let lease = worker.acquire("r1");
    assert_eq!(worker.acquire("r1"), lease);
    let labels = &machine.leases()[0]["labels"];
    let found = ["provider", "environment", "run"].map(|it| &labels[format!("paperclip-{it}")]);
    assert_eq!(found, ["sandlease", "e1", "r1"]);
    let cwd = worker.call("environmentRealizeWorkspace", &json!({"lease": lease}))["cwd"].clone();
    assert_eq!(cwd, lease["metadata"]["remoteCwd"]);

    let script = r#"cat > in; printf '%s\0[%s]€' "$PWD" "${EMPTY-unset}"; echo no >&2; exit 3"#;
    let more = json!({"stdin": "kept\n", "env": {"EMPTY": ""}, "cwd": cwd});
    let ran = worker.call("environmentExecute", &merged(shell(&lease, script), &more));
    let stdout = format!("{}\0[]€", cwd.as_str().unwrap());
    assert_eq!(
        ran,
        json!({"exitCode": 3, "signal": null, "timedOut": false, "stdout": stdout, "stderr": "no\n"})
    );
    worker.stdout(&lease, "sleep 617 > /dev/null 2>&1 &");
    assert_eq!(worker.stdout(&lease, "pgrep -cfx 'sleep 617'"), "1\n");
    assert_eq!(worker.end("Release", &lease), "stopped");
    worker.refuses("environmentExecute", &shell(&lease, "true"), "was released");

    worker = Worker::start(&machine, &config);
    let resumed = worker.call("environmentResumeLease", &by_id(&lease));
    assert_eq!(resumed["providerLeaseId"], lease["providerLeaseId"]);
    assert_eq!(worker.stdout(&resumed, "cat in; pgrep -cfx 'sleep 617'"), "kept\n0\n");
    assert_eq!(worker.end("Destroy", &resumed), "destroyed");
    assert_eq!(worker.end("Destroy", &resumed), "destroyed");
    let gone = worker.call("environmentResumeLease", &by_id(&lease));
    assert_eq!(gone["providerLeaseId"], Value::Null);
    machine.assert_nothing_is_left();
}

#[test]
fn a_local_lease_serves_two_runs_across_a_restart() {
    serves_two_runs_across_a_restart(json!({}));
}

#[test]
fn a_boxd_lease_serves_two_runs_across_a_restart() {
    serves_two_runs_across_a_restart(on_boxd());
}

#[test]
fn a_shoreguard_lease_serves_two_runs_across_a_restart() {
    let server = ShoreGuard::shared();
    serves_two_runs_across_a_restart(json!({
        "backend": "shoreguard",
        "shoreguardUrl": server.url(),
        "shoreguardApiKey": server.operator_key(),
        "gateway": "dev",
    }));
}

#[test]
fn a_runs_decisions_do_not_reach_the_next_run_in_its_sandbox() {
    let machine = Machine::new();
    let mut worker = Worker::start(&machine, &json!({"reuseLease": true}));
    let lease = worker.acquire("r1");
    let ask = "curl -s http://yes.test http://no.test | grep -c approval_pending";
    assert_eq!(worker.stdout(&lease, ask), "2\n");
    machine.call(&["approvals", "approve", &machine.wait_for_request("yes.test")]).success();
    machine.call(&["approvals", "reject", &machine.wait_for_request("no.test")]).success();
    worker.end("Release", &lease);
    worker.call("environmentResumeLease", &by_id(&lease));
    assert_eq!(worker.stdout(&lease, ask), "2\n");
}

#[test]
fn commands_overlap_and_their_output_comes_before_they_end() {
    let machine = Machine::new();
    let mut worker = Worker::start(&machine, &json!({}));
    let lease = worker.acquire("r1");
    let script = r"printf 'one\342'; until [ -e go ]; do sleep 0.05; done; printf '\202\254'";
    let long = worker.send("environmentExecute", &shell(&lease, script));
    worker.read();
    assert_eq!(worker.logs[0]["params"], json!({"stream": "stdout", "chunk": "one"}));
    assert_eq!(worker.logs[0]["paperclipInvocationId"], format!("call-{long}"));
    worker.stdout(&lease, ": > go");
    assert_eq!(worker.answer(long)["result"]["stdout"], "one€");
}

#[test]
fn no_timeout_signal_or_release_passes_for_a_success() {
    let machine = Machine::new();
    let mut worker = Worker::start(&machine, &json!({}));
    let lease = worker.acquire("r1");
    let late = merged(shell(&lease, "echo so far; sleep 618"), &json!({"timeoutMs": 1000}));
    let late = worker.call("environmentExecute", &late);
    assert_eq!((&late["timedOut"], &late["exitCode"]), (&json!(true), &Value::Null));
    assert_eq!(late["stdout"], "so far\n");
    let killed = worker.call("environmentExecute", &shell(&lease, "kill -9 $$"));
    assert_eq!((&killed["exitCode"], &killed["signal"]), (&json!(137), &json!("SIGKILL")));

    let running = worker.send("environmentExecute", &shell(&lease, "sleep 619"));
    machine.wait_for_process("sleep 619");
    assert_eq!(worker.end("Release", &lease), "destroyed");
    machine.assert_nothing_is_left();
    assert_failed(&worker.answer(running));
}

#[test]
fn an_environments_headers_go_only_to_its_own_gateway() {
    let machine = Machine::new();
    let [gateway, other] = [(); 2].map(|()| ScriptedModel::start([Reply::text("Hi")]).unwrap());
    let env = json!({"ANTHROPIC_CUSTOM_HEADERS": "X-Team: a", "ANTHROPIC_BASE_URL": gateway.url()});
    let mut worker = Worker::start(&machine, &json!({"env": env}));
    let lease = worker.acquire("r1");
    let script =
        r#"curl -s "$ANTHROPIC_BASE_URL/v1/messages" -H "x-api-key: $ANTHROPIC_API_KEY" -d {}"#;
    for url in [String::new(), gateway.url() + "/", other.url()] {
        let env = json!({"ANTHROPIC_API_KEY": KEY, "ANTHROPIC_BASE_URL": url, "ANTHROPIC_CUSTOM_HEADERS": "X-Run: r1"});
        worker.call("environmentExecute", &merged(shell(&lease, script), &json!({"env": env})));
    }
    let teams = |model: &ScriptedModel| {
        Vec::from_iter(model.requests().iter().map(|it| it.header("x-team") == Some("a")))
    };
    assert_eq!((teams(&gateway), teams(&other)), (vec![true, true], vec![false]));

    let keyless = json!({"env": {"ANTHROPIC_CUSTOM_HEADERS": "X-Run: r1"}});
    let show = merged(shell(&lease, "env"), &keyless);
    let seen = worker.call("environmentExecute", &show).to_string();
    assert!(seen.contains("X-Run") && !seen.contains("X-Team"), "{seen}");
}

#[test]
fn secrets_stay_on_the_host_and_nothing_given_is_logged() {
    let (machine, model) = (Machine::new(), ScriptedModel::start([Reply::text("Hi")]).unwrap());
    let headers = json!({"env": {"ANTHROPIC_CUSTOM_HEADERS": format!("X-Team: {KEY}")}});
    let mut worker = Worker::start(&machine, &headers);
    let lease = worker.acquire("r1");
    let script = r#"curl -s "$ANTHROPIC_BASE_URL/v1/messages" -H "x-api-key: $ANTHROPIC_API_KEY" -d {}
        cat /proc/[0-9]*/environ 2> /dev/null"#;
    let env = json!({
        "ANTHROPIC_API_KEY": KEY, "ANTHROPIC_BASE_URL": model.url(), "OWN": "env-marker",
        "ANTHROPIC_CUSTOM_HEADERS": "X-Run: r1",
    });
    let more = json!({"env": env, "stdin": "stdin-marker"});
    let seen = worker.call("environmentExecute", &merged(shell(&lease, script), &more)).to_string();
    assert!(seen.contains("OWN=env-marker") && !seen.contains(KEY), "{seen}");
    assert_eq!(model.requests()[0].header("x-api-key"), Some(KEY));
    assert_eq!(model.requests()[0].header("x-team"), Some(KEY));
    assert_eq!(model.requests()[0].header("x-run"), Some("r1"));

    let name = "PAPERCLIP_PROCESS_SESSION_COMMAND_B64";
    let launch = BASE64_STANDARD.encode(json!({"command": "acp", "env": env}).to_string());
    let show = shell(&lease, &format!("echo ${name} | base64 -d"));
    let seen = worker.call("environmentExecute", &merged(show, &json!({"env": {name: &launch}})));
    let seen = seen["stdout"].as_str().unwrap();
    assert!(seen.contains("env-marker") && seen.contains("acp") && !seen.contains(KEY), "{seen}");
    let in_text = shell(&lease, &format!("{name}='{launch}' true"));
    worker.refuses("environmentExecute", &in_text, "command line");

    let servers = json!({"PAPERCLIP_LISTEN_PORT": "3100", "DATABASE_URL": KEY, "PATH": "/bin"});
    let look = merged(shell(&lease, "echo $PATH $DATABASE_URL"), &json!({"env": servers}));
    assert_eq!(worker.call("environmentExecute", &look)["stdout"], "/bin\n");

    let malformed =
        worker.send("environmentExecute", &json!({"lease": lease, "env": "env-marker"}));
    worker.write(r#"{"id": 9, "params": {"stdin": "stdin-marker""#);
    let refusals = [worker.answer(malformed), worker.answer(0)];
    assert_eq!(refusals.each_ref().map(|it| &it["error"]["code"]), [-32602, -32700]);
    assert!(!format!("{refusals:?}{}", machine.read("log")).contains("marker"));
}

#[test]
fn the_next_worker_ends_the_lease_of_one_that_was_killed() {
    let machine = Machine::new();
    let mut worker = Worker::start(&machine, &json!({}));
    let lease = worker.acquire("r1");
    worker.send("environmentExecute", &shell(&lease, "sleep 620"));
    machine.wait_for_process("sleep 620");
    drop(worker);

    // Whether to keep it was settled when it was acquired.
    let mut worker = Worker::start(&machine, &json!({"reuseLease": true, "nodePath": "/gone"}));
    assert_eq!(worker.end("Release", &lease), "destroyed");
    machine.assert_nothing_is_left();
}

#[test]
fn shutdown_and_the_end_of_stdin_each_end_every_lease() {
    for is_told in [true, false] {
        let machine = Machine::new();
        let mut worker = Worker::start(&machine, &json!({}));
        let lease = worker.acquire("r1");
        worker.send("environmentExecute", &shell(&lease, "sleep 621"));
        machine.wait_for_process("sleep 621");
        worker.send("environmentAcquireLease", &json!({"runId": "r2"}));
        if is_told {
            worker.call("shutdown", &json!({}));
        }
        drop(worker.process.stdin.take());
        assert!(worker.process.wait().unwrap().success());
        machine.assert_nothing_is_left();
    }
}

#[test]
fn an_acquire_that_took_too_long_is_undone() {
    let machine = Machine::new();
    let config = json!({"timeoutMs": 1, "reuseLease": true, "namePrefix": "late"});
    let mut worker = Worker::start(&machine, &merged(on_boxd(), &config));
    worker.refuses("environmentAcquireLease", &json!({"runId": "r1"}), "is destroyed; raise");
    machine.assert_nothing_is_left();
    assert!(!Boxd::shared().machine_names().iter().any(|name| name.starts_with("late")));
}

#[test]
fn a_sandbox_ends_at_the_expiry_that_was_asked_for() {
    let machine = Machine::new();
    let mut worker = Worker::start(&machine, &json!({}));
    let end = humantime::format_rfc3339_millis(SystemTime::now() + Duration::from_secs(6));
    let asked = json!({"runId": "r1", "requestedExpiresAt": end.to_string()});
    let lease = worker.call("environmentAcquireLease", &asked);
    assert!(lease["expiresAt"].as_str().unwrap() <= end.to_string().as_str(), "{lease}");
    let running = worker.send("environmentExecute", &shell(&lease, "sleep 100"));
    assert_failed(&worker.answer(running));
    wait_until("the lease's end", || machine.leases().is_empty());
    machine.assert_nothing_is_left();
    assert_eq!(worker.end("Release", &lease), "destroyed");
}

#[test]
fn settings_are_checked_and_a_probe_leaves_nothing() {
    let machine = Machine::new();
    let blanks = json!({"gateway": "", "allowHosts": [null], "env": {"ANTHROPIC_BASE_URL": ""}});
    let mut worker = Worker::start(&machine, &blanks);
    assert_eq!(
        worker.call("initialize", &json!({}))["supportedMethods"][7],
        "environmentDestroyLease"
    );
    worker.refuses("environmentSyncIn", &json!({}), "does not implement");
    let read = worker.call("environmentValidateConfig", &json!({}))["normalizedConfig"].clone();
    assert_eq!((&read["backend"], &read["timeoutMs"]), (&json!("local"), &json!(300_000)));
    for (config, saying) in [
        (json!({"backend": "cloud"}), "backend"),
        (json!({"backend": "boxd"}), "apiKey"),
        (json!({"stateDir": "here"}), "absolute"),
        (json!({"stateDir": machine.path("log")}), "a file"),
        (json!({"nodePath": "/gone"}), "nodePath"),
        (json!({"allowHosts": ["10.0.0.1"]}), "10.0.0.1"),
        (json!({"env": {"ANTHROPIC_API_KEY": KEY}}), "on the agent"),
    ] {
        let config = merged(worker.config.clone(), &config);
        let checked = worker.call("environmentValidateConfig", &json!({"config": config}));
        assert!(
            checked["ok"] == false && checked["errors"].to_string().contains(saying),
            "{checked}"
        );
    }
    let probed = worker.call("environmentProbe", &json!({}));
    assert_eq!((&probed["ok"], &probed["diagnostics"]), (&json!(true), &json!([])));
    machine.assert_nothing_is_left();
}

#[test]
fn settings_that_were_replaced_keep_nothing_open() {
    let machine = Machine::new();
    let mut worker = Worker::start(&machine, &json!({}));
    for edit in 0..6 {
        worker.config["env"] = json!({"EDIT": edit});
        assert_eq!(worker.end("Destroy", &json!({"providerLeaseId": "gone"})), "destroyed");
    }
    let open = std::fs::read_dir(format!("/proc/{}/fd", worker.process.id())).unwrap();
    let files = open.filter_map(|it| it.ok()?.path().read_link().ok());
    assert_eq!(files.filter(|it| it.ends_with("leases.db-wal")).count(), 1);
}
