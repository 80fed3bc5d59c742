use std::path::Path;

use sandlease_changes::{ErrorKind, Workspace};

use crate::fixture::{Fixture, REPO, TREE, apply, inside, listed};

#[tokio::test]
async fn the_hosts_newer_work_goes_in_and_the_agents_stays() {
    let f = Fixture::new(REPO);
    f.run("one", "echo agent >a.txt; : >mine; : >cache.log; : >src/cache.log").await;
    f.host("rm -r b.txt src; echo host >src; mkdir b.txt; : >b.txt/x; git add .; git commit -qm second");
    let seen =
        f.look("git log --format=%s; git status --short; cat src; ls cache.log b.txt/x").await;
    assert_eq!(seen, "second\nfirst\n M a.txt\n?? mine\nhost\nb.txt/x\ncache.log\n");
    let set = f.run("two", ":").await;
    assert_eq!(
        (listed(&set), set.commits()),
        (vec!["modified a.txt".into(), "added mine".into()], &[][..])
    );
}

#[tokio::test]
async fn where_both_changed_the_agents_version_stays_and_conflicts() {
    let f = Fixture::new(REPO);
    f.run("one", "echo agent >a.txt; rm b.txt; ln -s src docs; mkdir notes; : >notes/x").await;
    f.host("echo host | tee a.txt b.txt notes; mkdir docs; echo host >docs/x");
    let set =
        f.run("two", "grep agent a.txt; test ! -e b.txt; test ! -e src/x; test -e notes/x").await;
    assert_eq!(
        apply(&set).unwrap_err().paths(),
        ["a.txt", "b.txt", "docs", "notes/x"].map(Path::new)
    );
}

#[tokio::test]
async fn applied_work_is_no_longer_a_change() {
    let f = Fixture::new(REPO);
    apply(&f.run("one", "echo x >a.txt; rm b.txt; : >new; git add .; git commit -qm mine").await)
        .unwrap();
    assert!(f.run("two", "git log | grep mine").await.is_empty());
    f.host("git add .; git commit -qm reworded");
    assert_eq!(f.look("git log --format=%s; git status --short").await, "reworded\nfirst\n");
}

#[tokio::test]
async fn sets_of_one_lease_apply_one_after_another() {
    let f = Fixture::new(REPO);
    let one = f.run("one", "echo 1 >a.txt; git commit -qam 1").await;
    let two = f.run("two", "echo 2 >a.txt; git commit -qam 2").await;
    f.run("three", "echo 3 >a.txt").await;
    apply(&one).unwrap();
    apply(&two).unwrap();
    let four = f.run("four", "git commit -qam 3").await;
    assert!(crate::fixture::diff(&four).ends_with("-2\n+3\n"));
    assert_eq!(four.commits().len(), 1);
    apply(&four).unwrap();
    assert_eq!(apply(&one).unwrap_err().kind(), ErrorKind::Conflict);
}

#[tokio::test]
async fn unapplied_commits_stay_beside_the_hosts() {
    let f = Fixture::new(&format!("{REPO}; git branch old"));
    f.run("one", "echo x >a.txt; git commit -qam mine; git branch idea/x; : >.git/index.lock")
        .await;
    f.host("echo y >b.txt; git commit -qam theirs; git branch -qD old; git branch old/new; git branch idea");
    let seen = f
        .look("git show -s --format=%s HEAD host/main old/new host/idea; cat b.txt; git add .")
        .await;
    assert_eq!(seen, "mine\ntheirs\ny\n");
    let set = f.run("two", ":").await;
    assert_eq!((listed(&set), set.commits().len()), (vec!["modified a.txt".into()], 1));
}

#[tokio::test]
async fn another_workspace_is_refused() {
    let (f, other) = (Fixture::new(REPO), Fixture::new(REPO));
    f.run("one", ": >mine").await;
    f.host("rm -rf .git; git init -q; git commit -qm unrelated --allow-empty");
    let lease = f.lease().await;
    for workspace in [other.workspace(), Workspace::empty(), f.workspace()] {
        let error = f.store.copy_in(&lease, &workspace, "two").await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        assert!(error.to_string().contains(f.root.to_str().unwrap()), "{error}");
    }
    assert_eq!(listed(&f.store.bring_out(&lease, "two").await.unwrap()), ["added mine"]);
}

#[tokio::test]
async fn a_copy_that_broke_off_is_never_taken_for_work() {
    for cut in [0, 5, 20, 300, 3000, 50_000] {
        let f = Fixture::new(&format!("{REPO}; seq 20000 >big"));
        // Only the command that writes is cut off; the scan before it is not.
        let cut =
            format!(r#"case $3 in *--extract*) head -c {cut} | "$@"; exit 9;; esac; exec "$@""#);
        let change = "seq 30000 >big; rm src/lib.rs; echo 2 >b.txt; git commit -qam second";
        for (change, work) in [(":", &[][..]), (change, &["added src/mine"])] {
            f.host(change);
            let lease = f.lease().await;
            f.provider.wrap(Some(&cut));
            let error = f.store.copy_in(&lease, &f.workspace(), "run").await.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Sandbox);
            f.provider.wrap(None);
            let set = f.store.bring_out(&lease, "run").await.unwrap();
            assert_eq!(listed(&set), work, "{cut}");
            assert!(set.commits().is_empty() && set.skipped().is_empty(), "{cut}: {set:?}");

            f.store.copy_in(&lease, &f.workspace(), "run").await.unwrap();
            let state = format!(
                ": >src/mine; {}; git status -s; git log; rm src/mine",
                TREE.replace("%m", "")
            );
            assert_eq!(inside(&lease, &state).await, f.host(&state), "{cut}");
            inside(&lease, ": >src/mine").await;
            lease.release().await.unwrap();
        }
    }
}

#[tokio::test]
async fn a_later_set_takes_back_what_the_agent_undid() {
    let f = Fixture::new(REPO);
    let one = f.run("one", "echo bad >a.txt; rm -r b.txt src; : >src; : >scratch").await;
    let two = f.run("two", "rm src scratch; git checkout -q .; : >good").await;
    assert_eq!(listed(&two), ["added good"]);
    let mut diff = Vec::new();
    two.write_diff(&mut diff).unwrap();
    let diff = String::from_utf8(diff).unwrap();
    for path in ["a.txt", "b.txt", "scratch"] {
        assert!(diff.contains(&format!("# an earlier run's change to {path} is taken")), "{diff}");
    }
    apply(&one).unwrap();
    apply(&two).unwrap();
    assert_eq!(f.host("git status --short"), "?? good\n");
}
