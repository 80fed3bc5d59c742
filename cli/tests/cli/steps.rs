//! `--setup` and `--check`, and the limits that can end them.

use rustix::process::Signal;
use sandlease::Config;
use sandlease::runner::{Credential, Step, Workspace};
use sandlease::testing::{Reply, ScriptedModel};
use serde_json::json;

use crate::fixture::*;

/// An agent that runs one of these commands in each attempt.
fn attempts(commands: &[&str]) -> ScriptedModel {
    let attempt = |command: &&str| [Reply::bash(*command), Reply::text("Done.")];
    ScriptedModel::start(commands.iter().flat_map(attempt)).unwrap()
}

#[test]
fn only_the_agents_changes_come_back_and_are_applied() {
    let machine = Machine::new();
    let setup = "--setup=echo $WORD > made; echo more >> README; sleep 600 & echo $! > /tmp/pid";
    let check = "--check=kill -0 $(< /tmp/pid) && cat work && echo err >&2 && touch litter";
    let flags = ["--env=WORD=hi", setup, check, "--apply", "--reuse=k", "Go"];
    let report = machine.run(&attempts(&["cp made work"]), &flags).json();
    assert_eq!(report["check"], json!({"exit_code": 0, "output": "hi\nerr\n"}));
    assert_eq!(machine.git("status -s"), "?? work\n");
    let next = machine.run(&attempts(&["touch next"]), &["--reuse=k", "Go"]).json();
    assert_eq!((changed_paths(&next), &next["check"]), (vec!["next"], &json!(null)));
}

#[test]
fn a_failed_set_up_starts_nothing_and_shows_its_output() {
    let (machine, model) = (Machine::new(), attempts(&["true"]));
    let setup = "--setup=touch made; echo no such package >&2; exit 4";
    let report = machine.run(&model, &[setup, "Go"]).failure(1, "setup_failed");
    assert_eq!(report["error_message"], "the set-up exited with code 4:\nno such package");
    assert_eq!((&report["cost_usd"], &report["changes"]), (&json!(0.0), &json!([])));
    assert!(model.requests().is_empty());

    let failed = machine.call(&["exec", setup, "echo", "started"]);
    assert_eq!(failed.stdout, "");
    failed.refused(1, "no such package");
    machine.call(&["exec", "--setup=touch made", "--run-id=r", "cp", "made", "own"]).success();
    assert_eq!(changed_paths(&machine.call(&["diff", "r", "--json"]).json()), ["own"]);
    let mut outside = machine.sandlease(&["exec", "--setup=echo hi > made", "cat", "made"]);
    assert_eq!(finish(outside.current_dir(machine.path("home"))).success(), "hi\n");
    machine.run(&model, &["--check= ", "Go"]).failure(2, "invalid_input");
    machine.assert_nothing_is_left();
}

const CHECK: &str = "--check=touch litter; test -e second || { echo needs-second; exit 3; }";

#[test]
fn a_failed_check_stops_apply_and_a_retry_goes_on_in_the_same_conversation() {
    let (machine, work) = (Machine::new(), ["touch first", "touch second"]);
    let once = machine.run(&attempts(&work), &[CHECK, "--apply", "Go"]).failure(1, "check_failed");
    assert_eq!(once["check"], json!({"exit_code": 3, "output": "needs-second\n"}));
    assert_eq!((changed_paths(&once), &*machine.git("status -s")), (vec!["first"], ""));

    let model = attempts(&work);
    let twice = machine.run(&model, &[CHECK, "--check-retries=5", "Begin"]).json();
    assert_eq!(changed_paths(&twice), ["first", "second"]);
    assert_eq!((&twice["tokens"]["input"], &twice["tool_calls"]), (&json!(4000), &json!(2)));
    let [once, twice] = [once, twice].map(|report| report["cost_usd"].as_f64().unwrap());
    assert!((twice - 2.0 * once).abs() < 1e-9, "{once} {twice}");
    let told = model.requests().pop().unwrap().user_texts().join("\n");
    assert!(told.contains("Begin") && told.contains("code 3:\nneeds-second"), "{told}");
    machine.assert_nothing_is_left();
}

#[test]
fn retries_share_the_runs_caps() {
    let machine = Machine::new();
    let run = |flags: &[&str], kind| {
        let model = ScriptedModel::start([Reply::text("Done.")]).unwrap();
        let report = machine.run(&model, &[flags, &[CHECK, "Go"]].concat()).failure(1, kind);
        (model.requests().len(), report["cost_usd"].as_f64().unwrap())
    };
    let (calls, cost) = run(&["--check-retries=1"], "check_failed");
    assert_eq!(calls, 2);
    assert_eq!(run(&["--check-retries=9", "--max-turns=2"], "check_failed").0, 2);
    let cap = format!("--max-budget-usd={}", cost * 1.25);
    assert_eq!(run(&["--check-retries=9", &cap], "check_failed").0, 3);
}

#[test]
fn a_kill_at_any_stage_leaves_just_the_agents_changes() {
    let machine = Machine::new();
    let retried: &[_] = &[CHECK, "--check-retries=1"];
    for (flags, wanted) in [
        (&["--setup=touch made; sleep 600"][..], &[][..]),
        (&["--check=touch litter; sleep 600"], &["first"]),
        (retried, &["first", "second"]),
    ] {
        let work = "if [ -e first ]; then touch second; sleep 600; fi; touch first";
        let id = wanted.len().to_string();
        let child = machine.scripted(work, flags).args(["--run-id", &id, "Go"]).spawn().unwrap();
        machine.wait_for_process("sleep 600");
        signal(&child, Signal::KILL);
        wait(child);
        wait_until("its end", || machine.processes().is_empty());
        assert_eq!(changed_paths(&machine.call(&["diff", &id, "--json"]).json()), wanted);
    }
}

#[test]
fn a_drain_lets_a_check_finish_and_ctrl_c_does_not() {
    let machine = Machine::new();
    let stop = |nap: &str, with| {
        let args = [&*format!("--check={nap}"), "--drain=1ms", "Go"];
        let child = machine.scripted("touch work", &args).spawn().unwrap();
        machine.wait_for_process(nap);
        signal(&child, with);
        wait(child)
    };
    assert_eq!(stop("sleep 3", Signal::TERM).json()["check"]["exit_code"], 0);
    assert_eq!(changed_paths(&stop("sleep 600", Signal::INT).failure(1, "interrupted")), ["work"]);
    machine.assert_nothing_is_left();
}

#[test]
fn a_limit_is_named_at_any_stage_and_the_edits_are_kept() {
    let machine = Machine::new();
    let hog = "head -c 100M /dev/zero > /tmp/big; sleep 600";
    let (setup, check) = (format!("--setup={hog}"), format!("--check={hog}"));
    for (step, work, wanted) in [
        (&*setup, "true", &[][..]),
        ("--check=true", &format!("touch work; {hog}"), &["work"]),
        (&check, "touch work", &["work"]),
    ] {
        let flags = ["--disk=50m", "--check-retries=1", "--config=../check.json", step, "Go"];
        machine.write("check.json", r#"{"check": "true"}"#);
        let report = finish(&mut machine.scripted(work, &flags)).failure(1, "limit");
        assert!(report["error_message"].as_str().unwrap().contains("--disk"), "{report}");
        assert_eq!(changed_paths(&report), wanted);
    }
    machine.call(&["exec", "--disk=50m", "sh", "-c", hog]).refused(137, "disk limit of 50 MiB");
    machine.assert_nothing_is_left();
}

#[tokio::test(flavor = "multi_thread")]
async fn closures_stand_in_for_commands_and_a_task_keeps_its_configs_includes() {
    let (machine, model) = (Machine::new(), attempts(&["cat made data > work", "touch second"]));
    machine.write("repo/.gitignore", "data");
    machine.write("repo/data", "included");
    let mut config =
        Config::default().with_json(r#"{"include": "data", "checkRetries": 1}"#).unwrap();
    (config.state_dir, config.claude) = (Some(machine.path("state")), Some(claude()));
    (config.credential, config.base_url) =
        (Some(Credential::ApiKey(KEY.into())), Some(model.url()));
    let setup =
        Step::from_fn(|lease| Box::pin(async { Ok(lease.upload("made", "set up, ").await?) }));
    let check = Step::from_fn(|lease| {
        Box::pin(async {
            assert_eq!(lease.download("work").await?, b"set up, included");
            lease.download("second").await.map(drop).map_err(|_| "needs-second".into())
        })
    });
    let task = config.task("Go").unwrap().with_setup(setup).with_check(check);
    let task = task.with_workspace(Workspace::folder(machine.path("repo")).unwrap());
    let report = config.runner().unwrap().start(task).unwrap().finish().await.unwrap();
    assert!(report.outcome.is_success() && report.check.unwrap().is_success());
    let changes: Vec<_> = report.changes.changes().iter().map(ToString::to_string).collect();
    assert_eq!(changes, ["added second", "added work"]);
    assert!(model.requests()[2].user_texts().concat().contains("needs-second"));
}

#[test]
fn a_check_has_the_set_ups_services_and_none_of_the_agents_processes() {
    let replies = [Reply::bash("setsid sleep 602 > /dev/null 2>&1 &"), Reply::text("Ok.")];
    let args =
        ["--setup=sleep 601 > /dev/null 2>&1 &", "--check=pgrep -ax sleep | cut -d' ' -f3", "Go"];
    let report = Machine::new().run(&ScriptedModel::start(replies).unwrap(), &args).json();
    assert_eq!(report["check"]["output"].as_str().unwrap().trim(), "601");
}
