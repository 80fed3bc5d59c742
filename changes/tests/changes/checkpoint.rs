use sandlease_changes::{ChangeLimits, ErrorKind, Workspace};
use sandlease_sandbox_core::Lease;

use crate::fixture::{Fixture, REPO, apply, inside, listed};

async fn set_up(f: &Fixture, lease: &Lease, script: &str) {
    let checkpoint = f.store.checkpoint(lease).await.unwrap();
    inside(lease, script).await;
    f.store.disown(lease, checkpoint).await.unwrap();
}

#[tokio::test]
async fn a_set_ups_changes_come_back_only_where_the_agent_changes_them() {
    let mut f = Fixture::new(REPO);
    f.store = f.store.with_limits(ChangeLimits::default().with_entries(4).with_bytes(100));
    let lease = f.start().await;
    let script = "echo s | tee a.txt b.txt; rm -r src; mkdir made; ln -s /etc link; git init -q dep
        for name in $(seq 200); do seq 100 >made/$name; done; git commit -qam setup; mkfifo pipe";
    set_up(&f, &lease, script).await;
    inside(&lease, "echo agent | tee b.txt made/7 made/new; seq 100 >made/8; rm made/9").await;
    let set = f.store.bring_out(&lease, "run").await.unwrap();
    assert_eq!(listed(&set), ["modified b.txt", "added made/7", "added made/new"]);
    assert!(set.skipped().is_empty() && set.commits().is_empty(), "{set:?}");
    f.host("echo host >a.txt");
    apply(&set).unwrap();
    assert_eq!(f.host("cat a.txt b.txt src/lib.rs"), "host\nagent\nlib\n");
}

#[tokio::test]
async fn the_agents_earlier_versions_outlive_set_ups_on_a_reused_sandbox() {
    let f = Fixture::new(REPO);
    f.run("one", "echo agent | tee a.txt new gone hidden; rm b.txt").await;
    let script = "git checkout -q .; echo s >new; rm -f gone; echo hidden >>.gitignore";
    for run in ["two", "three"] {
        let lease = f.start().await;
        set_up(&f, &lease, script).await;
        f.store.bring_out(&lease, run).await.unwrap();
        lease.release().await.unwrap();
    }
    let set = f.run("four", ":").await;
    let work = ["modified a.txt", "deleted b.txt", "added gone", "added hidden", "added new"];
    assert_eq!(listed(&set), work);
    apply(&set).unwrap();
    assert_eq!(f.host("cat a.txt new gone hidden | uniq"), "agent\n");
    assert_eq!(listed(&f.run("five", ":").await), [""; 0]);
}

#[tokio::test]
async fn the_hosts_newer_files_replace_a_set_ups() {
    let f = Fixture::new(REPO);
    let lease = f.start().await;
    set_up(&f, &lease, "echo s | tee a.txt b.txt made file").await;
    lease.release().await.unwrap();
    f.host("echo s >a.txt; mkdir file; echo host | tee b.txt made file/x");
    assert_eq!(f.look("cat a.txt b.txt made file/x").await, "s\nhost\nhost\nhost\n");
    assert_eq!(listed(&f.run("run", ":").await), [""; 0]);
}

#[tokio::test]
async fn a_checkpoint_holds_without_its_disown_and_on_an_empty_workspace() {
    let f = Fixture::new(":");
    let lease = f.lease().await;
    inside(&lease, "echo agent >mine").await;
    drop(f.store.checkpoint(&lease).await.unwrap());
    inside(&lease, "echo check | tee mine report").await;
    f.store.copy_in(&lease, &Workspace::empty(), "run").await.unwrap();
    inside(&lease, ": >later").await;
    let stale = f.store.checkpoint(&lease).await.unwrap();
    inside(&lease, "rm later").await;
    let set = f.store.bring_out(&lease, "run").await.unwrap();
    assert_eq!(listed(&set), ["added later", "added mine"]);
    assert!(crate::fixture::diff(&set).ends_with("+agent\n"));

    let other = Fixture::new(":");
    let error = f.store.disown(&other.lease().await, stale).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
}

#[tokio::test]
async fn a_fingerprint_follows_content_and_head_but_not_times() {
    let f = Fixture::new(REPO);
    let lease = f.start().await;
    let mut last = f.store.fingerprint(&lease).await.unwrap();
    for (script, is_change) in [
        ("touch a.txt; echo b >b.txt; : >x.log; git status", false),
        ("cp -p a.txt ~/old; echo z >a.txt; touch -r ~/old a.txt", true),
        ("echo 1 >new", true),
        ("echo 1 >new", false),
        ("echo 2 >new", true),
        ("mv new other", true),
        ("rm other", true),
        ("git commit -qm empty --allow-empty", true),
    ] {
        inside(&lease, script).await;
        let now = f.store.fingerprint(&lease).await.unwrap();
        assert_eq!(std::mem::replace(&mut last, now) != now, is_change, "{script}");
    }
    inside(&lease, "sleep 0.02").await;
    f.store.fingerprint(&lease).await.unwrap();
    f.provider.execs();
    f.store.fingerprint(&lease).await.unwrap();
    assert_eq!(f.provider.execs(), 2, "files and HEAD are listed, and no file is read");
}

#[tokio::test]
async fn a_baseline_from_before_checkpoints_and_extras_opens() {
    let f = Fixture::new(REPO);
    let lease = f.start().await;
    f.host(r#"cd ../state/leases/*; grep -q extras *.json; sed -i 's/,"extras".*/}/' *.json"#);
    inside(&lease, "echo x >a.txt").await;
    assert_eq!(listed(&f.store.bring_out(&lease, "run").await.unwrap()), ["modified a.txt"]);
}

#[tokio::test]
async fn an_edit_to_a_filtered_file_outlives_a_set_up_that_rewrites_it() {
    let filter =
        "git config filter.r.clean 'tr a-z n-za-m'; git config filter.r.smudge 'tr a-z n-za-m'
        echo 'coded filter=r' >.gitattributes; echo old >coded; git add .; git commit -qm coded";
    let f = Fixture::new(&format!("{REPO}; {filter}"));
    let lease = f.start().await;
    inside(&lease, "echo agent >coded").await;
    set_up(&f, &lease, "echo set-up >coded").await;
    let set = f.store.bring_out(&lease, "run").await.unwrap();
    assert_eq!(set.skipped(), []);
    apply(&set).unwrap();
    assert_eq!(f.host("cat coded"), "agent\n");
}
