use sandlease_changes::{ChangeStore, ErrorKind, SkipReason, Workspace};

use crate::fixture::{Fixture, REPO, TREE, apply, inside, listed};

const FILES: &str = "find . -name .git -prune -o ! -type d -printf '%P\\n' | sort";

#[tokio::test]
async fn a_repository_goes_in_with_its_edits_and_history_in_two_commands() {
    let f = Fixture::new(REPO);
    f.host(
        "git tag -am one v1; git branch side; echo kept >kept.log; git add -f kept.log
        git commit -qm second; echo edit >>a.txt; rm b.txt; echo new >new.txt; echo no >ignored.log",
    );
    let lease = f.start().await;
    assert_eq!(f.provider.execs(), 2);
    assert_eq!(lease.record().unsaved_run.as_deref(), Some("run"));
    assert_eq!(inside(&lease, FILES).await, ".gitignore\na.txt\nkept.log\nnew.txt\nsrc/lib.rs\n");
    let state = "git status --short --branch; git log --format='%H %D'; git describe";
    assert_eq!(inside(&lease, state).await, f.host(state));

    let set = f.store.bring_out(&lease, "run").await.unwrap();
    assert!(set.is_empty() && set.skipped().is_empty(), "{set:?}");
    assert_eq!(lease.record().unsaved_run, None);
}

#[tokio::test]
async fn the_hosts_config_and_hooks_neither_go_in_nor_run() {
    let f = Fixture::new(REPO);
    f.host(
        r#"git remote add origin https://me:MARKER@example.com/x; git config user.name MARKER
        printf '#!/bin/sh\n: MARKER; touch "%s/../ran"\n' "$PWD" >../hook; chmod +x ../hook
        mkdir -p .git/hooks; git config core.fsmonitor "$PWD/../hook"
        for hook in pre-commit reference-transaction post-index-change; do cp ../hook .git/hooks/$hook; done"#,
    );
    let set = f.run("run", "grep -r MARKER . ~ && exit 1; echo x >a.txt; git commit -qam x").await;
    assert_eq!(apply(&set).unwrap().branch.as_deref(), Some("sandlease/run"));
    assert!(!f.temp.path().join("ran").exists());
}

#[tokio::test]
async fn the_agent_works_on_a_copy() {
    let f = Fixture::new(REPO);
    let state = format!("{TREE}; find .git -type f -exec sha256sum {{}} + | sort");
    let before = f.host(&state);
    let set = f.run("run", "echo x >a.txt; mkdir .claude; : >.claude/x; git commit -qam x").await;
    assert_eq!(listed(&set), ["added .claude/x (held)", "modified a.txt"]);
    assert_eq!(f.host(&state), before);
}

#[tokio::test]
async fn commits_come_back_from_every_shape_of_repository() {
    let cloned = |how: &str| {
        format!(
            "mkdir ../origin; cd ../origin; {REPO}; echo 2 >a.txt; git commit -qam second
            git config uploadpack.allowFilter true; {how}"
        )
    };
    let shapes = [
        "git init -qb trunk; echo a >a.txt".to_owned(),
        format!("{REPO}; git checkout -q --detach"),
        REPO.replace("init", "init --object-format=sha256"),
        format!("{REPO}; git sparse-checkout set docs"),
        cloned("git worktree add -qb work ../project"),
        cloned("git clone -q --depth 1 file://$PWD ../project"),
        cloned("git clone -q --filter=blob:none file://$PWD ../project"),
    ];
    for shape in shapes {
        let f = Fixture::new(&shape);
        let state = "git status --short; git symbolic-ref -q HEAD || :; git rev-list --all";
        assert_eq!(f.look(state).await, f.host(state), "{shape}");
        let set = f.run("run", "echo x >a.txt; git add .; git commit -qm mine").await;
        assert_eq!(
            (listed(&set), set.skipped()),
            (vec!["modified a.txt".into()], &[][..]),
            "{shape}"
        );
        apply(&set).unwrap();
        assert_eq!(f.host("git show --format=%s --name-only sandlease/run"), "mine\n\na.txt\n");
    }
}

#[tokio::test]
async fn submodules_and_nested_repositories_go_in_as_files() {
    let f = Fixture::new(&format!(
        "mkdir ../dep; (cd ../dep; {REPO}); {REPO}
        for name in full unused; do git -c protocol.file.allow=always submodule -q add ../dep $name; done
        git commit -qm modules; git submodule -q deinit unused; : >full/x.log
        git init -q nested; : >nested/file; : >nested/secret; echo secret >nested/.git/info/exclude"
    ));
    let seen = f.look("find . -mindepth 2 -name .git; ls full nested; git status --short").await;
    assert_eq!(seen, "full:\na.txt\nb.txt\nsrc\n\nnested:\nfile\n?? nested/\n");
    let set = f.run("run", "echo x >full/a.txt").await;
    assert_eq!(listed(&set), ["modified full/a.txt"]);
    apply(&set).unwrap();
    assert_eq!(f.host("cat full/a.txt"), "x\n");
}

#[tokio::test]
async fn a_subfolder_goes_in_alone_under_its_repositorys_rules() {
    let mut f =
        Fixture::new(&format!("{REPO}; mkdir ':a*' :ab; : >:ab/no; cd ':a*'; touch yes x.log"));
    f.root.push(":a*");
    assert_eq!(f.look("ls -A").await, "yes\n");
    assert_eq!(listed(&f.run("run", "touch new new.log").await), ["added new"]);
}

#[tokio::test]
async fn a_folder_that_its_repository_ignores_still_goes_in() {
    let mut f = Fixture::new(&format!("{REPO}; mkdir scratch.log; : >scratch.log/file"));
    f.root.push("scratch.log");
    assert_eq!(f.look("ls -A").await, "file\n");
}

#[tokio::test]
async fn a_plain_folder_goes_in_by_its_ignore_files_and_links_stay_links() {
    let f = Fixture::new(
        "echo out/ >.gitignore; mkdir out; touch out/x file; mkfifo pipe; mkdir ../private
        : >../private/key; ln -s ../private link; ln -s a//./b/ odd
        ln -s $(printf 'x/./%.0s' $(seq 50)) long; git init -q nested; : >nested/file",
    );
    assert_eq!(f.look(FILES).await, ".gitignore\nfile\nlink\nlong\nnested/file\nodd\n");
    let set = f.run("run", "test -L link; test ! -e nested/.git").await;
    assert!(set.is_empty() && set.skipped().is_empty(), "{set:?}");
}

#[tokio::test]
async fn the_state_folder_neither_goes_in_nor_can_be_written() {
    for setup in [REPO, ":"] {
        let mut f = Fixture::new(&format!("{setup}; mkdir state; : >state/leases.db"));
        f.store = ChangeStore::new(f.root.join("changes")).with_excluded(f.root.join("state"));
        f.run("first", "test ! -e state").await;
        let set = f.run("second", "mkdir state changes; touch state/leases.db changes/x").await;
        assert!(set.is_empty());
        let reasons: Vec<_> = set.skipped().iter().map(|it| it.reason).collect();
        assert_eq!(reasons, [SkipReason::ForbiddenPath; 2]);
    }
}

#[tokio::test]
async fn an_empty_workspace_takes_no_command_to_go_in_and_one_to_come_out() {
    let f = Fixture::new(":");
    let lease = f.lease().await;
    f.store.copy_in(&lease, &Workspace::empty(), "run").await.unwrap();
    assert_eq!(f.provider.execs(), 0);
    assert!(f.store.bring_out(&lease, "run").await.unwrap().is_empty());
    assert_eq!(f.provider.execs(), 1);
    assert_eq!(f.host("ls ../state/leases"), "");
}

#[tokio::test]
async fn a_sandbox_without_git_says_so_and_still_takes_a_plain_folder() {
    let without_git = r#"mkdir -p ~/bin; for tool in sh tar find xargs dd wc mktemp rm rmdir tr sha256sum timeout date sleep chmod
        do ln -sf "$(command -v $tool)" ~/bin; done; PATH=~/bin exec "$@""#;
    let f = Fixture::new(REPO);
    f.provider.wrap(Some(without_git));
    let error = f.store.copy_in(&f.lease().await, &f.workspace(), "run").await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Sandbox);
    assert!(error.to_string().contains("git is not installed"), "{error}");

    let f = Fixture::new("echo a >a");
    f.provider.wrap(Some(without_git));
    assert_eq!(listed(&f.run("run", "echo b >a").await), ["modified a"]);
}

#[test]
fn workspaces_are_checked_and_discovered() {
    let f = Fixture::new(REPO);
    for bad in ["missing", "a.txt", ".git/refs", "/"] {
        let error = Workspace::folder(f.root.join(bad)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput, "{bad}");
    }
    assert_eq!(Workspace::discover(f.root.join("src")).unwrap().root(), Some(&*f.root));
    assert_eq!(Workspace::discover(f.temp.path()).unwrap(), Workspace::empty());
}

#[tokio::test]
async fn a_plain_folders_rules_are_read_as_git_reads_them() {
    let f = Fixture::new(
        "mkdir -p d/out e; echo '*.{a,b}\nout/\n*.log' >.gitignore; echo '!keep.log' >d/.gitignore
        mkfifo e/.gitignore; touch x.a 'x.{a,b}' d/out/x d/keep.log d/x.log e/keep.log e/out",
    );
    let files = f.look("find . -type f | LC_ALL=C sort").await;
    assert_eq!(files, "./.gitignore\n./d/.gitignore\n./d/keep.log\n./e/out\n./x.a\n");
}
