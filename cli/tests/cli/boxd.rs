//! The whole product on the boxd test server.

use std::process::Command;
use std::time::Duration;

use sandlease::testing::{Reply, ScriptedModel};
use sandlease_peers::{Boxd, Mode};
use serde_json::{Value, json};

use crate::fixture::*;

/// A Paperclip environment.
pub(crate) fn machine_on(server: &Boxd, more: Value) -> Machine {
    let mut config =
        json!({"provider": "boxd", "apiKey": server.key(), "vcpu": 2, "timeoutMs": 300_000});
    more.as_object().unwrap().iter().for_each(|(key, value)| config[key] = value.clone());
    let environment = json!({"name": "boxd", "driver": "sandbox", "config": config});
    Machine::with_config(&environment).with_env("BOXD_BASE_URL", server.url())
}

#[test]
fn a_second_run_on_an_issue_finds_the_files_and_the_background_process() {
    let server = Boxd::shared();
    let more = json!({"reuseLease": true, "namePrefix": "own", "env": {"OWN": "env-marker-5f1c"}});
    let machine = machine_on(server, more);
    let replies =
        |command| ScriptedModel::start([Reply::bash(command), Reply::text("Ok.")]).unwrap();
    let model = replies("echo one > work; setsid sleep 600 > /dev/null 2>&1 &");
    let args = ["--issue=i", "--label=team=x", "A prompt-marker-5f1c,\non two lines."];
    let first = finish(&mut machine.remote_agent(&model, &args)).json();
    assert_eq!(changed_paths(&first), ["work"]);
    assert_eq!(model.requests()[0].header("x-api-key"), Some(KEY));

    let model = replies("cat work; pgrep -cfx 'sleep 600'; env");
    let second = finish(&mut machine.remote_agent(&model, &["--issue=i", "Again"])).json();
    assert_eq!((&second["reused"], &second["session_id"]), (&json!(true), &first["session_id"]));
    let seen = tool_results(&model).remove(1);
    assert!(seen.starts_with("one\n1\n") && seen.contains("env-marker-5f1c"), "{seen}");
    assert!(!seen.contains(KEY) && !seen.contains(server.key()), "{seen}");

    let name = first["sandbox"].as_str().unwrap();
    let requests: Value = server.journal().iter().map(|call| call["request"].clone()).collect();
    let requests = requests.to_string();
    assert!(name.starts_with("own-") && requests.contains(name) && requests.contains("perl"));
    assert!(!requests.contains("marker-5f1c") && !requests.contains(server.key()));
    let search = |text| {
        finish(Command::new("grep").args(["-rlD", "skip", text]).arg(server.disk(name))).code
    };
    assert_eq!([search("Again"), search(KEY), search(server.key())], [Some(0), Some(1), Some(1)]);

    machine.call(&["rm", name]).success();
    assert!(!server.machine_names().iter().any(|left| left == name));
}

#[test]
fn a_caller_killed_straight_after_create_leaves_a_machine_that_deletes_itself() {
    let server = Boxd::start(Mode::Current);
    let machine = machine_on(&server, json!({}));
    let mut caller = machine.sandlease(&["exec", "sleep", "600"]).spawn().unwrap();
    wait_until("the machine", || !server.machine_names().is_empty());
    caller.kill().unwrap();
    caller.wait().unwrap();
    assert_eq!(server.machine_names().len(), 1);
    server.skip_ahead(Duration::from_secs(2 * 3600));
    wait_until("the machine's end", || server.machine_names().is_empty());
}

#[test]
fn a_killed_callers_work_outlasts_two_nights_with_no_sweep() {
    let server = Boxd::start(Mode::Current);
    let machine = machine_on(&server, json!({}));
    let model = ScriptedModel::start([Reply::bash("echo night > work; sleep 601")]).unwrap();
    let mut caller = machine.remote_agent(&model, &["--run-id=night", "Work"]).spawn().unwrap();
    let sleeps = |name: &String| server.processes(name).contains(&"sleep 601".to_owned());
    wait_until("the edit", || server.machine_names().iter().any(sleeps));
    caller.kill().unwrap();
    caller.wait().unwrap();
    server.skip_ahead(Duration::from_secs(48 * 3600));
    assert!(machine.call(&["diff", "night"]).success().contains("+night"));
}

#[test]
fn bad_settings_are_refused_before_anything_is_made() {
    let server = Boxd::shared();
    for (more, code, saying) in [
        (json!({"vcpu": 3}), 2, "[1, 2, 4, 8]"),
        (json!({"snapshot": "base"}), 2, "snapshot"),
        (json!({"apiKey": ""}), 2, "BOXD_API_KEY"),
        (json!({"apiKey": "bxd_wrong"}), 3, "key"),
    ] {
        let machine = machine_on(server, more);
        machine.call(&["exec", "--company=bad", "true"]).refused(code, saying);
    }
    assert!(!server.machine_names().iter().any(|name| name.starts_with("pc-bad")));
}
