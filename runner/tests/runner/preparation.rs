//! A preparation on a provider that has no forks.

use std::sync::Arc;

use sandlease_runner::{ChangeStore, Prepared, Runner, Task};
use sandlease_sandbox_core::{Command, Leases, MemoryProvider, MemoryStore, Query, Reuse};
use tempfile::TempDir;

use crate::fixture::*;

const TOKEN: &str = "token-marker-81d0";
const COUNT: &str = r#"echo "${#TOKEN} $(cat given)" >> "$TEST/prepared"; touch made"#;

fn forkless(home: &TempDir) -> Runner {
    let provider = MemoryProvider::new().with_capabilities(|it| it.forks = false);
    let leases = Leases::new(Arc::new(provider), Arc::new(MemoryStore::new().unwrap()));
    Runner::new(leases, ChangeStore::new(home.path().join("changes")))
}

fn prepared(task: Task, command: &str) -> Task {
    task.with_prepare(command).with_prepare_secret("TOKEN", TOKEN)
}

fn keyed(task: Task) -> Task {
    task.with_lease(request().with_reuse(Reuse::Key("k".into())))
}

fn read(home: &TempDir, name: &str) -> String {
    std::fs::read_to_string(home.path().join(name)).unwrap_or_default()
}

#[tokio::test]
async fn it_runs_in_each_new_sandbox_and_never_on_an_agents_files() {
    let home = TempDir::new().unwrap();
    let runner = forkless(&home);
    let work = r#"echo "$(ls made) ${TOKEN-unset}" >> "$TEST/seen"; echo agent > given"#;
    let task = || prepared(agent(&home, work), COUNT);
    let mut states = Vec::new();
    for task in [task(), keyed(task()), keyed(task()), keyed(task()).prepare_again()] {
        let report = finish(&runner, task).await;
        assert_ended(&report, None);
        assert_eq!(listed(&report.changes), ["modified given"]);
        states.extend(report.record.prepared);
    }
    assert_eq!(states, [Prepared::Made, Prepared::Made, Prepared::Reused, Prepared::Made]);
    assert_eq!(read(&home, "prepared"), "17 \n".repeat(3));
    assert_eq!(read(&home, "seen"), "made unset\n".repeat(4));
}

#[tokio::test]
async fn a_secret_that_is_left_fails_it_and_its_sandbox_is_not_parked() {
    let home = TempDir::new().unwrap();
    let runner = forkless(&home);
    let task = prepared(agent(&home, r#"echo ran > "$TEST/seen""#), "echo $TOKEN > ~/.npmrc");
    let report = finish(&runner, keyed(task)).await;
    assert_ended(&report, Some("prepare_failed"));
    let cause = report.outcome.cause().unwrap();
    assert!(cause.contains("/home/.npmrc") && !cause.contains(TOKEN), "{cause}");
    assert_eq!(read(&home, "seen"), "");
    assert_eq!(runner.leases().list(Query::All).await.unwrap(), []);
}

/// A run with changes still inside gets its sandbox back by its id alone, whatever it asks for.
#[tokio::test]
async fn a_run_that_is_taken_up_again_is_not_prepared_on_its_agents_files() {
    let home = TempDir::new().unwrap();
    let runner = forkless(&home);
    let report = finish(&runner, keyed(agent(&home, "echo agent > given")).with_run_id("r")).await;
    let lease = runner.leases().resume(&report.lease_id, Default::default()).await.unwrap();
    lease.mark_unsaved("r").await.unwrap();
    lease.release().await.unwrap();

    let again = prepared(agent(&home, "true"), COUNT).with_run_id("r");
    let ended = ends(runner.start(again).unwrap().finish()).await;
    assert_eq!(read(&home, "prepared"), "");
    assert!(ended.unwrap_err().to_string().contains("holds an agent's work"));
    let lease = runner.leases().resume(&report.lease_id, Default::default()).await.unwrap();
    assert_eq!(lease.output(Command::shell("cat given")).await.unwrap().stdout, b"agent\n");
}
