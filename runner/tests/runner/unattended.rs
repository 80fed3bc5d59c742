//! The loop breaker and draining.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use sandlease_runner::Report;
use sandlease_sandbox_core::{Labels, Query};
use tempfile::TempDir;

use crate::fixture::*;

const WARNING: &str = "You seem to be in a loop";

/// `call N COMMAND` is a call of the Bash tool. The nap stands for the model's turn, in which the
/// runner looks at the workspace.
const CALL: &str = r#"call() {
    printf '{"type":"assistant","message":{"content":[{"type":"tool_use","id":"%s","name":"Bash","input":{"command":"%s"}}]}}\n' "$1" "$2"
    printf '{"type":"user","message":{"content":[{"type":"tool_result","tool_use_id":"%s","content":"%s"}]}}\n' "$1" "$(sh -c "$2")"
    sleep 0.1
}"#;

/// Runs `calls` for each `$n` up to `times`.
async fn repeat(home: &TempDir, times: u64, calls: &str) -> Report {
    let script = format!("{CALL}; for n in $(seq {times}); do {calls}; done");
    finish(&runner(home, |_| None), agent(home, &script)).await
}

#[tokio::test]
async fn a_loop_is_warned_and_then_stopped() {
    let home = TempDir::new().unwrap();
    let report = repeat(&home, 1000, "call $n 'touch new; false'").await;
    assert_ended(&report, Some("loop"));
    assert!(heard(&home).contains(WARNING));
    assert_eq!(listed(&report.changes), ["added new"]);
}

#[tokio::test]
async fn repeats_that_change_the_workspace_or_are_few_are_not_even_warned() {
    let home = TempDir::new().unwrap();
    let history = "git init -q project; cd project; touch given; git add given
        for _ in $(seq 21); do git -c user.name=a -c user.email=a@example.invalid commit -q --allow-empty -m same; done";
    let mut shell = Command::new("sh");
    shell.env_clear().env("PATH", "/usr/bin:/bin").current_dir(home.path());
    assert!(shell.args(["-ec", history]).status().unwrap().success());
    for (command, times) in
        [("touch file$(ls | wc -l)", 25), ("git reset -q --hard HEAD~1", 20), ("echo passed", 10)]
    {
        let report = repeat(&home, times, &format!("call $n '{command}'")).await;
        assert_ended(&report, None);
        assert_eq!(report.outcome.tool_calls, times);
        assert!(!heard(&home).contains(WARNING), "{command}");
    }
}

#[tokio::test]
async fn fifty_calls_of_editing_and_testing_are_no_loop() {
    let calls = r#"call edit$n "echo $n > code"; call test$n 'echo FAIL; false'"#;
    let report = repeat(&TempDir::new().unwrap(), 25, calls).await;
    assert_ended(&report, None);
    assert_eq!(report.outcome.tool_calls, 50);
}

#[tokio::test]
async fn a_drain_of_eight_runs_leaves_no_lease_and_loses_no_changes() {
    let home = TempDir::new().unwrap();
    let script = format!(r#"touch new; echo $$ >> "$TEST/agents"; $NAP; {DONE}"#);
    let task = task(&home, &script);
    let agents = || fs::read_to_string(home.path().join("agents")).unwrap_or_default();

    let hasty = runner(&home, |_| None);
    let start = |_| hasty.start(task.clone().with_env("NAP", "exec sleep 600")).unwrap();
    let mut runs: Vec<_> = (0..5).map(start).collect();
    ends(async {
        while agents().lines().count() < 5 {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    })
    .await;
    let drained = ends(hasty.drain(Duration::ZERO)).await;
    assert_eq!((drained.finished, drained.interrupted), (0, 5));
    assert!(hasty.start(task.clone()).is_err());

    // On one thread, none of these can end before the drain begins.
    let patient = runner(&home, |_| None);
    runs.extend((0..3).map(|_| patient.start(task.clone().with_env("NAP", "true")).unwrap()));
    let drained = ends(patient.drain(FOREVER)).await;
    assert_eq!((drained.finished, drained.interrupted), (3, 0));

    for leases in [hasty.leases(), patient.leases()] {
        assert!(leases.list(Query::All).await.unwrap().is_empty());
        assert!(leases.provider().list(&Labels::default()).await.unwrap().is_empty());
    }
    assert!(agents().lines().all(|pid| !Path::new("/proc").join(pid).join("cwd").exists()));
    for run in runs {
        assert_eq!(listed(&patient.changes(run.id()).await.unwrap()), ["added new"]);
    }
}
