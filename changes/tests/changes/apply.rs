use std::path::Path;

use sandlease_changes::{ApplyOptions, ChangeSet, ErrorKind, Workspace};

use crate::fixture::{Fixture, REPO, TREE, apply, inside, listed};

/// Applies a set that must be refused, and checks that nothing moved.
#[track_caller]
fn refused(f: &Fixture, set: &ChangeSet, kind: ErrorKind, paths: &[&str]) {
    let state = format!("{TREE}; git for-each-ref");
    let before = f.host(&state);
    let error = apply(set).unwrap_err();
    assert_eq!(error.kind(), kind, "{error}");
    assert_eq!(error.paths(), paths.iter().map(Path::new).collect::<Vec<_>>());
    assert!(paths.iter().all(|path| error.to_string().contains(path)), "{error}");
    assert_eq!(f.host(&state), before);
}

#[tokio::test]
async fn commits_arrive_on_a_branch_and_a_repeat_is_harmless() {
    let f = Fixture::new(REPO);
    let head = "git symbolic-ref HEAD; git rev-parse HEAD; git ls-files --stage";
    let before = f.host(head);
    let set = f
        .run("run", "echo 1 >a.txt; git commit -qam one; rm -r src; git commit -qam two; : >new")
        .await;
    assert_eq!(set.commits().iter().map(|it| &it.subject).collect::<Vec<_>>(), ["one", "two"]);
    assert_eq!(apply(&set).unwrap().changes, set.changes());
    assert_eq!(
        f.host("git log --format=%s sandlease/run; ls"),
        "two\none\nfirst\na.txt\nb.txt\nnew\n"
    );
    assert_eq!(f.host(head), before);

    let again = apply(&set).unwrap();
    assert_eq!(
        (&again.changes[..], again.already_applied, again.branch.as_deref()),
        (&[][..], 3, Some("sandlease/run"))
    );
}

#[tokio::test]
async fn every_conflict_is_named_and_nothing_is_applied() {
    let f = Fixture::new(&format!("{REPO}; : >gone"));
    let set = f.run("run", "rm -r b.txt src; for f in a.txt gone new fine src; do echo x >$f; done; git commit -qam x").await;
    f.host("for f in a.txt b.txt new src/mine; do echo host >$f; done; rm gone");
    refused(&f, &set, ErrorKind::Conflict, &["a.txt", "b.txt", "gone", "new", "src"]);
}

#[tokio::test]
async fn a_link_on_the_host_is_never_followed() {
    let f = Fixture::new(REPO);
    let set = f
        .run("run", "mkdir hooks out; touch hooks/pre-commit out/x; echo x >a.txt; rm src/lib.rs")
        .await;
    f.host("mkdir ../outside; mv a.txt src ../outside; ln -s ../outside/* .; ln -s ../outside out; ln -s .git/hooks hooks");
    refused(&f, &set, ErrorKind::Conflict, &["a.txt", "hooks/pre-commit", "out/x", "src/lib.rs"]);
    assert_eq!(f.host("cd ../outside; ls . src; cat a.txt"), ".:\na.txt\nsrc\n\nsrc:\nlib.rs\na\n");
}

#[tokio::test]
async fn held_files_need_a_persons_word() {
    let f = Fixture::new(REPO);
    let held = [
        ".bashrc",
        ".claude/settings.json",
        ".envrc",
        ".github/workflows/ci.yml",
        ".gitmodules",
        ".idea/x",
        ".mcp.json",
        "app/.VSCode/tasks.json",
    ];
    let work = format!("for f in ok {}; do mkdir -p $(dirname $f); : >$f; done", held.join(" "));
    let set = f.run("run", &work).await;
    refused(&f, &set, ErrorKind::Held, &held);
    assert_eq!(set.apply(ApplyOptions::new().with_held()).unwrap().changes.len(), 9);
    assert_eq!(apply(&set).unwrap().already_applied, 9);
}

#[tokio::test]
async fn a_held_file_that_only_a_commit_has_is_held() {
    let f = Fixture::new(REPO);
    let work = "git commit -qm plain --allow-empty; : >.envrc; git add .; git commit -qm in; rm .envrc; git commit -qam out";
    let set = f.run("run", work).await;
    assert_eq!(set.changes(), []);
    assert_eq!(set.commits().iter().map(|it| it.held).collect::<Vec<_>>(), [false, true, true]);
    refused(&f, &set, ErrorKind::Held, &[".envrc"]);
}

#[tokio::test]
async fn a_failure_after_the_swap_puts_everything_back() {
    let f = Fixture::new(&format!("{REPO}; ln -s /etc/hostname link; chmod 600 a.txt"));
    let work = "echo x >a.txt; rm -r b.txt src; : >src; mkdir -p b.txt/c; : >b.txt/c/d; ln -sf a.txt link; git commit -qam x";
    let set = f.run("run", work).await;
    // Git cannot have both `sandlease` and `sandlease/run`, and the branch comes last.
    f.host("git branch sandlease");
    refused(&f, &set, ErrorKind::Git, &[]);
    f.host("git branch -qD sandlease; git branch sandlease/run");
    refused(&f, &set, ErrorKind::Conflict, &[]);
}

#[tokio::test]
async fn a_damaged_content_applies_nothing() {
    let f = Fixture::new(REPO);
    let set = f.run("run", "echo x >a.txt; echo y >b.txt").await;
    f.host("echo z >$(grep -lx y ../state/runs/*/blobs/*)");
    refused(&f, &set, ErrorKind::Storage, &[]);
}

#[tokio::test]
async fn an_edited_record_cannot_write_outside_or_into_git() {
    for path in ["../out", "/tmp/out", ".Git/config"] {
        let f = Fixture::new(REPO);
        f.run("run", ": >new").await;
        f.host(&format!(r#"sed -i 's|"new","old"|"{path}","old"|' ../state/runs/*/changes.json"#));
        assert_eq!(f.store.load("run").unwrap_err().kind(), ErrorKind::Storage);
    }
}

#[tokio::test]
async fn an_apply_that_was_killed_is_finished_by_the_next() {
    let f = Fixture::new(REPO);
    let set = f.run("run", "echo x >a.txt; echo x >b.txt; rm -r src; : >src").await;
    f.host("mkdir .sandlease-apply; mv src/lib.rs .sandlease-apply/old-3; echo x >a.txt");
    assert_eq!(apply(&set).unwrap().already_applied, 2);
    assert_eq!(f.host("ls -A; cat a.txt b.txt src"), ".git\n.gitignore\na.txt\nb.txt\nsrc\nx\nx\n");
}

#[tokio::test]
async fn setuid_is_dropped_and_a_private_file_stays_private() {
    let f = Fixture::new(&format!("{REPO}; chmod 600 a.txt; chmod 640 b.txt"));
    apply(&f.run("run", "echo x >a.txt; chmod 6777 b.txt; : >new; chmod 4755 new").await).unwrap();
    assert_eq!(f.host("stat -c %a a.txt b.txt; test -x new; test ! -u new"), "600\n750\n");
}

#[tokio::test]
async fn the_changes_of_an_empty_workspace_need_a_target() {
    let f = Fixture::new(":");
    let lease = f.lease().await;
    f.store.copy_in(&lease, &Workspace::empty(), "run").await.unwrap();
    inside(&lease, "echo x >made").await;
    let set = f.store.bring_out(&lease, "run").await.unwrap();
    assert_eq!(listed(&set), ["added made"]);
    assert_eq!(apply(&set).unwrap_err().kind(), ErrorKind::InvalidInput);
    set.apply(ApplyOptions::new().with_target(f.root.join("new/folder"))).unwrap();
    assert_eq!(f.host("cat new/folder/made"), "x\n");
}
