use sandlease_changes::{ChangeStore, Error, ErrorKind};

use crate::fixture::{Fixture, REPO, apply, listed};

#[tokio::test]
async fn any_text_is_a_run_id() {
    let f = Fixture::new(REPO);
    let long = "\u{e9}".repeat(126);
    let ids = ["../../x", "/", "-f", "a b\n$(x)", "a.lock", "a..b", "v1.2", &long];
    for id in ids {
        let set = f.run(id, "git commit -qm x --allow-empty").await;
        assert_eq!(set.run_id(), id);
        assert_eq!(apply(&set).unwrap().branch.as_deref(), set.branch().as_deref());
    }
    assert_eq!(f.host("git branch --list 'sandlease/*'").lines().count(), ids.len());
    let runs = f.store.runs().unwrap();
    assert!(ids.iter().all(|id| runs.iter().any(|run| run.run_id == *id)));
    assert_eq!(f.host("ls ..; find ../state -type d ! -perm 700"), "project\nstate\n");
}

#[test]
fn an_unused_store_touches_nothing() {
    let temp = tempfile::tempdir().unwrap();
    let store = ChangeStore::new(temp.path().join("state"));
    assert_eq!(store.load("run").unwrap_err().kind(), ErrorKind::NotFound);
    assert!(!store.contains("run") && store.runs().unwrap().is_empty());
    assert!(!temp.path().join("state").exists());
}

#[tokio::test]
async fn a_newer_format_says_to_upgrade() {
    let f = Fixture::new(":");
    f.run("run", ":").await;
    f.host(
        r#"for f in ../state/runs/*; do echo '{"version":2,"changes":7}' >$f/changes.json; done"#,
    );
    let error = f.store.load("run").unwrap_err();
    assert!(error.kind() == ErrorKind::Storage && error.to_string().contains("upgrade"), "{error}");
}

#[tokio::test]
async fn saving_a_run_again_replaces_its_set() {
    let f = Fixture::new(":");
    f.run("run", "echo 1 >a").await;
    apply(&f.run("run", "echo 2 >a").await).unwrap();
    assert_eq!(f.host("cat a"), "2\n");
}

#[tokio::test]
async fn tidy_removes_only_what_no_lease_needs() {
    let f = Fixture::new(REPO);
    // This run starts after the leases were listed.
    let stale_list = async || {
        f.run("one", "echo x >a.txt").await;
        Ok::<_, Error>(Vec::new())
    };
    assert_eq!(f.store.tidy(stale_list).await.unwrap(), 0);

    let lease = f.lease().await;
    let on_record = async || Ok::<_, Error>(vec![lease.id().to_owned()]);
    assert_eq!(f.store.tidy(on_record).await.unwrap(), 0);
    assert_eq!(listed(&f.store.bring_out(&lease, "two").await.unwrap()), ["modified a.txt"]);

    assert_eq!(f.store.tidy(async || Ok::<_, Error>(Vec::new())).await.unwrap(), 1);
    assert_eq!(f.host("ls ../state/leases"), "");
    assert_eq!(apply(&f.store.load("one").unwrap()).unwrap().changes.len(), 1);
}

#[tokio::test]
async fn a_lease_keeps_one_copy_of_the_workspace_until_it_is_forgotten() {
    let f = Fixture::new("echo 1 >a");
    f.run("one", ":").await;
    f.host("echo 2 >a; for f in ../state/leases/*; do mkdir $f/tmp-killed; done");
    let lease = f.start().await;
    f.store.bring_out(&lease, "two").await.unwrap();
    assert_eq!(f.host("cd ../state/leases/*; find . -name 'tmp-*'; tail -c2 pack"), "2\n");
    f.store.forget(lease.id()).await.unwrap();
    assert_eq!(f.host("ls ../state/leases"), "");
}

#[tokio::test]
async fn a_providers_error_keeps_its_kind() {
    let f = Fixture::new(":");
    let error = Error::from(f.leases.remove("none").await.unwrap_err());
    assert_eq!(error.kind().code(), "sandbox");
    assert_eq!(error.sandbox_kind(), Some(sandlease_sandbox_core::ErrorKind::NotFound));
}

#[tokio::test]
async fn a_baseline_is_written_only_when_it_differs() {
    let f = Fixture::new(REPO);
    let written = || f.host("stat -c '%i %z' ../state/leases/*/baseline.json");
    f.run("one", ":").await;
    let first = written();
    f.run("two", ":").await;
    assert_eq!(written(), first);
    f.run("three", "echo x >a.txt").await;
    assert_ne!(written(), first);
}

#[test]
fn removing_a_run_takes_the_claim_that_a_kill_left_but_no_live_one() {
    let f = Fixture::new("");
    let claim = f.store.claim("run").unwrap();
    let file = f.host("ls ../state/live");
    f.store.remove("run").unwrap();
    assert!(f.store.check_unclaimed("run").is_err());
    drop(claim);
    f.host(&format!("touch ../state/live/{file}"));
    f.store.remove("run").unwrap();
    assert_eq!(f.host("ls ../state/live"), "");
}
