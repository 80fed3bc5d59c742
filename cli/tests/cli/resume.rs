//! `run --resume`.

use rustix::process::Signal;
use sandlease::testing::{Reply, ScriptedModel};
use sandlease_peers::Boxd;
use serde_json::{Value, json};

use crate::fixture::*;
use crate::money::{MODEL, assert_calls};

const FIRST: &str =
    "echo one > one; git add one; git commit -qm one; echo two > two; echo first-$?";

fn slow_model() -> ScriptedModel {
    ScriptedModel::start([Reply::bash(FIRST), Reply::bash("sleep 621")]).unwrap()
}

fn next_model(file: &str) -> ScriptedModel {
    ScriptedModel::start([Reply::bash(format!("cat one two > {file}")), Reply::text("Done.")])
        .unwrap()
}

#[track_caller]
fn assert_went_on(report: &Value, model: &ScriptedModel, file: &str) {
    let first = &model.requests()[0];
    assert!(first.user_texts().iter().any(|text| text.trim() == "Count"));
    assert!(first.tool_results()[0].starts_with("first-0"));
    assert!(first.body()["model"].to_string().contains("sonnet-4-5"));
    assert_eq!(
        (changed_paths(report), &report["commits"][0]["subject"]),
        (vec![file, "one", "two"], &json!("one"))
    );
    assert_calls(&report["cost_usd"], 2);
}

#[test]
fn a_run_that_timed_out_is_resumed_twice_at_once() {
    let machine = Machine::new();
    let args = [MODEL, "--timeout=15s", "--run-id=slow", "--label=a=b", "Count"];
    machine.run(&slow_model(), &args).failure(1, "timeout");
    machine.assert_nothing_is_left();
    let both = ["a", "b"].map(|file| {
        let model = next_model(file);
        let mut command = machine.agent(&model, &["--resume=slow", "--run-id", file]);
        (file, command.current_dir(machine.path("home")).spawn().unwrap(), model)
    });
    for (file, child, model) in both {
        assert_went_on(&wait(child).json(), &model, file);
    }
    let shown = machine.call(&["show", "a", "--json"]).json();
    assert_eq!((&shown["resumes"], &shown["labels"]), (&json!("slow"), &json!({"a": "b"})));
    machine.call(&["apply", "a"]).success();
    assert_eq!(machine.read("repo/a"), "one\ntwo\n");

    let model = next_model("c");
    assert_eq!(changed_paths(&machine.run(&model, &["--resume=a", "More"]).json()), ["c"]);
    let earlier = model.requests()[0].body().to_string();
    assert!(
        earlier.contains("two > a") && !earlier.contains("two > b") && earlier.contains("More")
    );
}

#[test]
fn a_run_that_timed_out_or_was_killed_goes_on_with_another_provider() {
    let machine = crate::boxd::machine_on(Boxd::shared(), json!({}));
    let args = [MODEL, "--timeout=20s", "Count"];
    finish(&mut machine.remote_agent(&slow_model(), &args)).failure(1, "timeout");
    let model = next_model("a");
    assert_went_on(
        &machine.run(&model, &["--provider=local", "--resume=last"]).json(),
        &model,
        "a",
    );

    let slow = slow_model();
    let child = machine.agent(&slow, &["--provider=local", MODEL, "Count"]).spawn().unwrap();
    machine.wait_for_process("sleep 621");
    machine.run(&slow, &["--provider=local", "--resume=last"]).refused(2, "in progress");
    signal(&child, Signal::KILL);
    wait(child);
    let model = next_model("b");
    assert_went_on(
        &finish(&mut machine.remote_agent(&model, &["--resume=last"])).json(),
        &model,
        "b",
    );
    machine.assert_nothing_is_left();
}

#[test]
fn a_lost_conversation_is_named_and_without_its_changes_nothing_starts() {
    let machine = Machine::with_config(&json!({"transcripts": false}));
    let run = |script: &str, args: &[&str]| finish(&mut machine.scripted(script, args));
    run("touch one two", &["--run-id=r", "Count to three"]).success();
    let done = run("head -n 1 | grep -q 'Count to three' && cat one two > a", &["--resume=r"]);
    assert!(done.stderr.contains("conversation is gone"), "{done:?}");
    assert_eq!(changed_paths(&done.json()), ["a", "one", "two"]);

    machine.call(&["rm", "--changes", "r"]).success();
    run("true", &["--resume=r"]).failure(2, "not_found");
    run("true", &["--resume=none"]).failure(2, "not_found");
}

#[test]
fn a_killed_run_is_resumed_twice_at_once_and_through_a_resume_that_never_began() {
    let (machine, slow) = (Machine::new(), slow_model());
    let child = machine.agent(&slow, &[MODEL, "--run-id=k", "Count"]).spawn().unwrap();
    machine.wait_for_process("sleep 621");
    // Claude Code writes its conversation a moment after each turn.
    let mut saved = machine.command("grep");
    saved.args(["-rqsD", "skip", "first-0"]).arg(machine.path("state/sandboxes"));
    wait_until("the saved turn", || finish(&mut saved).code == Some(0));
    signal(&child, Signal::KILL);
    wait(child);
    let both = ["a", "b"].map(|file| {
        let model = next_model(file);
        (file, machine.agent(&model, &["--resume=k"]).spawn().unwrap(), model)
    });
    for (file, child, model) in both {
        assert_went_on(&wait(child).json(), &model, file);
    }

    let model = next_model("c");
    machine.run(&model, &["--resume=k", "--budget=absent"]).refused(2, "absent");
    let mut without_budget = machine.agent(&model, &["--resume=last", "--budget="]);
    let report = finish_with_input(&mut without_budget, "Piped").json();
    assert_went_on(&report, &model, "c");
    assert!(model.requests()[0].user_texts().iter().any(|text| text.contains("Piped")));
}

#[test]
fn runs_that_an_earlier_version_recorded_are_read_untouched_and_resumed() {
    let machine = Machine::new();
    machine.unpack("state-d462fbe.tar.gz");
    let files =
        || finish(machine.command("find").args(["../state", "-printf", "%p %s %T@\n"])).success();
    let (before, listed) = (files(), machine.call(&["runs", "--json"]).json());
    let told =
        |run: &Value| json!([run["id"], run["error_kind"], changed_paths(run), run["tool_calls"]]);
    assert_eq!(
        listed.as_array().unwrap().iter().map(told).collect::<Value>(),
        json!([
            ["command", "command_failed", ["made"], null],
            ["passed", null, ["one"], 1],
            ["failed", "check_failed", ["one"], 1]
        ])
    );
    assert!(machine.call(&["show", "failed"]).success().contains("it is wrong"));
    assert!(
        machine.call(&["logs", "last"]).code == Some(2)
            && machine.call(&["logs", "passed"]).success().contains("> Bash")
    );
    assert_eq!(files(), before);

    let model = ScriptedModel::start([Reply::bash("cp one two"), Reply::text("Done.")]).unwrap();
    let done = machine.run(&model, &["--resume=failed"]);
    assert!(done.stderr.contains("give any check, cap or host again"), "{done:?}");
    let report = done.json();
    assert!(model.requests()[0].tool_results()[0].starts_with("first-0"));
    assert_eq!(changed_paths(&report), ["one", "two"]);
    assert_eq!(json!([report["labels"], report["issue"]]), json!([{"a": "b"}, "7"]));
    machine.call(&["apply", "last"]).success();
    assert_eq!(machine.read("repo/two"), "one\n");
}
