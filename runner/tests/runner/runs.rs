//! Real runners, with a script in the place of Claude Code.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use sandlease_runner::{ErrorKind, Remedy, RunEvent, Step, Task, Workspace};
use sandlease_sandbox_core::faults::{Call, Fault};
use sandlease_sandbox_core::{self as core, Access, LeaseRequest, Query, Reuse};
use sandlease_stream_json::FailureKind;
use tempfile::TempDir;

use crate::fixture::*;

#[tokio::test]
async fn a_run_that_waited_for_its_key_does_not_replace_a_set_saved_meanwhile() {
    let home = TempDir::new().unwrap();
    let runner = runner(&home, |_| None);
    let keyed = request().with_reuse(Reuse::Key("key".into()));
    let task = task(&home, DONE).with_lease(keyed.clone().with_wait(FOREVER)).with_run_id("x");
    let holder = runner.acquire(keyed).await.unwrap();
    let waiting = runner.start(task).unwrap();
    // It now checks its id, and goes on to wait.
    tokio::task::yield_now().await;
    holder.output(core::Command::shell("echo > first")).await.unwrap();
    runner.change_store().bring_out(&holder, "x").await.unwrap();
    holder.release().await.unwrap();

    assert_eq!(ends(waiting.finish()).await.unwrap_err().kind(), ErrorKind::InvalidInput);
    assert_eq!(runner.changes("x").await.unwrap().changes()[0].to_string(), "added first");
}

#[tokio::test]
async fn cancelling_a_drain_or_the_timeout_ends_a_copy_that_hangs() {
    for how in ["cancel", "drain", "timeout"] {
        let home = TempDir::new().unwrap();
        let runner = runner(&home, |call| (call == Call::Exec).then_some(Fault::Delay(FOREVER)));
        let timeout = if how == "timeout" { Duration::from_millis(50) } else { FOREVER };
        let mut run = runner.start(task(&home, DONE).with_timeout(timeout)).unwrap();
        assert!(matches!(run.event().await, Some(RunEvent::Acquired { .. })));
        match how {
            "cancel" => run.cancel(),
            "drain" => assert_eq!(ends(runner.drain(Duration::ZERO)).await.interrupted, 1),
            _ => {}
        }
        let outcome = ends(run.finish()).await.unwrap().outcome;
        let kind = if how == "timeout" { FailureKind::Timeout } else { FailureKind::Interrupted };
        assert_eq!((outcome.error_kind, outcome.cost_usd), (Some(kind), Some(0.0)));
        assert!(runner.leases().list(Query::All).await.unwrap().is_empty());
    }
}

#[tokio::test]
async fn a_run_on_the_services_credential_is_capped_and_booked_on_claude_codes_word() {
    let home = TempDir::new().unwrap();
    let usage = r#"{"m":{"inputTokens":1,"outputTokens":1,"costUSD":0.25}}"#;
    let (runner, done) = (
        runner(&home, |_| None),
        DONE.replace("}'", &format!(r#","total_cost_usd":0.25,"modelUsage":{usage}}}'"#)),
    );
    runner.budgets().set("b", 4.0, None).await.unwrap();
    let task = task(&home, &format!(r#"echo "$@" > "$TEST/args"; {INIT}; {done}"#));
    let report = ends(runner.start(task.with_budget("b")).unwrap().finish()).await.unwrap();
    assert_eq!((report.outcome.cost_usd, report.cost_is_estimate), (Some(0.25), true));
    assert_eq!(runner.budgets().get("b").await.unwrap().spent_usd, 0.25);
    let args = std::fs::read_to_string(home.path().join("args")).unwrap();
    assert!(args.contains("--max-budget-usd=1 "), "{args}");
}

#[tokio::test]
async fn a_version_that_reports_only_running_totals_is_not_billed_twice() {
    let home = TempDir::new().unwrap();
    let init = INIT.replace("}'", r#","claude_code_version":"2.1.280"}'"#);
    let usage = r#"{"m":{"inputTokens":1,"outputTokens":0,"costUSD":1}}"#;
    let done = DONE.replace("}'", &format!(r#","total_cost_usd":1,"modelUsage":{usage}}}'"#));
    let task = task(&home, &format!("{init}; {done}"));
    let task =
        task.with_lease(request().with_reuse(sandlease_sandbox_core::Reuse::Key("key".into())));
    let runner = runner(&home, |_| None);
    for cost in [Some(1.0), None] {
        assert_eq!(finish(&runner, task.clone()).await.outcome.cost_usd, cost);
    }
}

#[tokio::test]
async fn a_command_can_be_given_up_in_a_copy_that_hangs() {
    let home = TempDir::new().unwrap();
    let runner = runner(&home, |call| (call == Call::Exec).then_some(Fault::Delay(FOREVER)));
    let task = Task::command(core::Command::new("true"), |_| Box::pin(async {}));
    let task = task.with_lease(request()).with_workspace(Workspace::folder(&home).unwrap());
    let run = runner.start(task).unwrap();
    run.cancel();
    assert_ended(&ends(run.finish()).await.unwrap(), Some("interrupted"));
    assert!(runner.leases().list(Query::All).await.unwrap().is_empty());
}

#[tokio::test]
async fn if_the_start_and_the_export_both_fail_the_error_has_both_and_the_work_can_be_fetched() {
    let (home, is_down) = (TempDir::new().unwrap(), Arc::new(AtomicBool::new(true)));
    let (seen, outage) = (is_down.clone(), Fault::Fail(core::ErrorKind::Unavailable));
    // An empty workspace takes no command, so the agent's comes straight after the version's.
    let has_begun = AtomicBool::new(false);
    let runner = runner(&home, move |call| {
        (call == Call::Exec && has_begun.swap(true, SeqCst) && seen.load(SeqCst)).then_some(outage)
    });
    let task = task(&home, DONE).with_workspace(Workspace::empty()).with_run_id("x");
    let error = ends(runner.start(task).unwrap().finish()).await.unwrap_err();

    assert_eq!(error.to_string().matches("a fault was injected").count(), 2, "{error}");
    assert_eq!(error.remedy(), Some(&Remedy::Fetch("x".into())));
    assert!(std::error::Error::source(&error).is_none());
    is_down.store(false, SeqCst);
    assert_eq!(runner.changes("x").await.unwrap().run_id(), "x");
}

#[tokio::test]
async fn output_flows_while_a_renewal_hangs() {
    let home = TempDir::new().unwrap();
    let started = home.path().join("started");
    let runner = runner(&home, move |call| {
        let hangs = call == Call::Renew && std::fs::remove_file(&started).is_ok();
        hangs.then_some(Fault::Delay(FOREVER))
    });
    let wait = r#"touch "$TEST/started"; while [ -e "$TEST/started" ]; do sleep 0.05; done"#;
    let mut run = runner.start(task(&home, &format!("{wait}; {INIT}; {DONE}"))).unwrap();
    assert!(matches!(run.event().await, Some(RunEvent::Acquired { .. })));
    assert!(matches!(run.event().await, Some(RunEvent::Starting)));
    for _ in [INIT, DONE] {
        assert!(matches!(ends(run.event()).await, Some(RunEvent::Line(_))));
    }
}

#[tokio::test]
#[should_panic = "a bug in the set-up"]
async fn a_panic_is_not_taken_for_a_cancellation() {
    let home = TempDir::new().unwrap();
    let task = task(&home, DONE).with_setup(Step::from_fn(|_| panic!("a bug in the set-up")));
    let _ = runner(&home, |_| None).start(task).unwrap().finish().await;
}

#[test]
fn a_second_request_adds_to_the_first() {
    let access = |host: &str| Access::default().with_host(host.parse().unwrap());
    let first = request().with_access(access("a.test")).with_reuse(Reuse::Key("key".into()));
    let task = task(&TempDir::new().unwrap(), DONE).with_lease(first.clone());
    let task = task.with_lease(LeaseRequest::default().with_access(access("b.test")));
    assert_eq!((&task.lease().spec, &task.lease().reuse), (&first.spec, &first.reuse));
    assert_eq!(task.lease().access.allowed_hosts.len(), 2);
}
