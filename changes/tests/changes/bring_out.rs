use sandlease_changes::{ChangeLimits, ChangeSet, ChangeStore, ErrorKind, SkipReason};
use sandlease_sandbox_core::Access;

use crate::fixture::{Fixture, REPO, TREE, apply, inside, listed};

fn skipped(set: &ChangeSet) -> Vec<(&str, SkipReason)> {
    set.skipped().iter().map(|it| (it.path.to_str().unwrap(), it.reason)).collect()
}

#[tokio::test]
async fn every_kind_of_change_comes_back_byte_for_byte() {
    let setup = format!(
        r#"{REPO}; echo '* text=auto eol=crlf ident' >.gitattributes; mkdir -p folder/deep
        touch folder/deep/x file script tool tracked.log; chmod +x tool; ln -s a.txt link
        ln -s src to-folder; git add -f . 2>/dev/null; git commit -qm more"#
    );
    let work = r#"printf 'one\r\n$Id$\n' >a.txt; rm b.txt; seq 100000 | tr '\n' '\0' >blob.bin
        chmod +x script; chmod -x tool; ln -sfn src/lib.rs link; echo x >tracked.log
        rm -r folder; echo x >folder; rm file to-folder; mkdir file to-folder; touch file/x to-folder/lib.rs
        mkdir build vendor; echo x >build/x; ln build/x vendor/x; ln -s ../a.txt vendor/up
        long=$(printf 'n%.0s' $(seq 200)); mkdir $long; echo x >$long/$long; ln $long/$long hard
        for name in -rf 'a "b' "it's" '$(touch x)' 'back\slash' ' ' %41 "$(printf 'new\nline')" "$(printf '\377')"
        do echo odd >"./$name"; done"#;
    let f = Fixture::new(&setup);
    let expected = Fixture::new(&format!("{setup}; {work}"));
    let set = f.run("run", work).await;
    assert_eq!(set.skipped(), []);
    apply(&set).unwrap();
    let tree =
        TREE.replace("%m ", "") + "; find . -name .git -prune -o -type f -perm -100 -print | sort";
    assert_eq!(f.host(&tree), expected.host(&tree));
    assert!(expected.run("run", ":").await.is_empty(), "they go in unchanged too");

    let json = serde_json::to_value(set.changes()).unwrap();
    let first = serde_json::json!({ "path": " ", "kind": "added", "held": false });
    assert_eq!(json[0], first);
    assert_eq!(json[set.changes().len() - 1]["path"], r#""\377""#);
}

#[tokio::test]
async fn new_files_are_ignored_as_git_would() {
    let f = Fixture::new(REPO);
    let lease = f.start().await;
    let work = r#"printf '/top\nout/\n!out/back\n*.{a,b}\ndoc/**/*.o\n\\#x\n' >>.gitignore
        mkdir -p out sub/out doc/x/y; echo '!keep.log' >sub/.gitignore
        touch top sub/top out/back sub/out/x x.a 'x.{a,b}' doc/x/y/z.o z.o '#x' sub/keep.log keep.log forced.log
        git add -f forced.log; git add .; git diff --cached --name-only"#;
    let by_git = inside(&lease, work).await;
    let set = f.store.bring_out(&lease, "run").await.unwrap();
    let ours: Vec<_> = set.changes().iter().map(|it| it.path.to_str().unwrap()).collect();
    assert_eq!(ours, by_git.lines().collect::<Vec<_>>());
    assert!(ours.contains(&"forced.log") && ours.contains(&"x.a"));
}

#[tokio::test]
async fn files_come_back_from_a_wrecked_repository() {
    for wreck in
        ["rm -rf .git", "echo x >.git/HEAD", "rm .git/objects/pack/*", "rm -rf .git; : >.git"]
    {
        let f = Fixture::new(REPO);
        let set = f.run("run", &format!("echo x >a.txt; touch new x.log; {wreck}")).await;
        assert_eq!(listed(&set), ["modified a.txt", "added new"], "{wreck}");
        assert_eq!(skipped(&set), [(".git", SkipReason::Commits)], "{wreck}");
        assert_eq!(f.look("git log --format=%s; cat a.txt").await, "first\nx\n", "{wreck}");
    }
}

#[tokio::test]
async fn what_cannot_come_back_is_listed_and_costs_nothing_else() {
    let f = Fixture::new(REPO);
    let work =
        "echo x >good; ln -s /etc/passwd absolute; ln -s ../x up; ln -s . self; ln -s self/.. sly
        ln -s .git/config config; rm a.txt; mkfifo a.txt; mv src ~; ln -s ~/src src
        git init -q dep; : >dep/file; mkdir -p x/.GiT; : >x/.GiT/config; : >x/git~1";
    let set = f.run("run", work).await;
    assert_eq!(listed(&set), ["added dep/file", "added good", "added self"]);
    let (link, git) = (SkipReason::LinkLeavesTree, SkipReason::GitFolder);
    let expected = [
        ("a.txt", SkipReason::SpecialFile),
        ("absolute", link),
        ("config", link),
        ("dep/.git", git),
        ("sly", link),
        ("src", link),
        ("up", link),
        ("x/.GiT", git),
        ("x/git~1", git),
    ];
    assert_eq!(skipped(&set), expected);
}

#[tokio::test]
async fn what_cannot_be_read_is_not_taken_for_deleted() {
    let f = Fixture::new(REPO);
    let lease = f.start().await;
    inside(&lease, "echo x >b.txt; chmod 0 a.txt src; mkdir ~/bin; ln -s /bin/false ~/bin/chmod")
        .await;
    // Root reads everything, unless it gives up its capabilities.
    f.provider.wrap(Some(r#"[ "$(id -u)" = 0 ] && set -- setpriv --bounding-set=-all --inh-caps=-all "$@"; PATH=~/bin:$PATH exec "$@""#));
    let set = f.store.bring_out(&lease, "run").await.unwrap();
    f.provider.wrap(None);
    inside(&lease, "chmod 700 src").await;
    assert_eq!(listed(&set), ["modified b.txt"]);
    assert_eq!(skipped(&set), [("a.txt", SkipReason::Unreadable), ("src", SkipReason::Unreadable)]);
    assert!(set.is_incomplete() && lease.record().unsaved_run.is_some());
}

#[tokio::test]
async fn only_changed_content_crosses_the_wire() {
    let f = Fixture::new("seq 300000 >big; cp big tool; echo a >a");
    let lease = f.start().await;
    inside(&lease, "echo b >a; chmod +x tool; touch big").await;
    f.provider.execs();
    f.provider.wrap(Some(r#""$@" | tee -a ~/wire"#));
    let set = f.store.bring_out(&lease, "run").await.unwrap();
    assert_eq!(f.provider.execs(), 3, "list, hash and fetch");
    f.provider.wrap(None);
    assert_eq!(listed(&set), ["modified a", "modified tool"]);
    inside(&lease, "test $(wc -c <~/wire) -lt 20000").await;
    apply(&set).unwrap();
    f.host("test -x tool; cmp big tool");
}

#[tokio::test]
async fn output_that_is_cut_short_saves_nothing_and_keeps_the_mark() {
    let f = Fixture::new(REPO);
    let lease = f.start().await;
    inside(&lease, "seq 10000 >a.txt").await;
    for cut in [40, 2000] {
        f.provider.wrap(Some(&format!(r#""$@" | head -c {cut}"#)));
        assert_eq!(f.store.bring_out(&lease, "run").await.unwrap_err().kind(), ErrorKind::Sandbox);
        assert!(!f.store.contains("run") && lease.record().unsaved_run.is_some());
    }
    f.provider.wrap(None);
    assert_eq!(listed(&f.store.bring_out(&lease, "run").await.unwrap()), ["modified a.txt"]);
}

#[tokio::test]
async fn limits_hold_at_their_edges_and_lose_nothing() {
    let f = Fixture::new(":");
    let lease = f.start().await;
    inside(&lease, "mkdir out; printf 1234 >out/a; printf 1234 >out/b; seq 100 >huge").await;
    let within = async |entries, bytes| {
        let limits = ChangeLimits::default().with_entries(entries).with_bytes(bytes);
        f.store.clone().with_limits(limits).bring_out(&lease, "run").await
    };
    let error = within(2, 8).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::TooLarge);
    assert!(error.to_string().contains("is in out;"), "{error}");
    let set = within(3, 7).await.unwrap();
    assert_eq!((listed(&set), set.is_incomplete()), (vec!["added out/a".into()], true));
    assert!(lease.record().unsaved_run.is_some());
    let tight = f.store.clone().with_limits(ChangeLimits::default().with_entries(2));
    tight.copy_in(&lease, &f.workspace(), "run").await.unwrap();
    let set = within(3, 8).await.unwrap();
    assert_eq!(listed(&set), ["added out/a", "added out/b"]);
    assert_eq!(skipped(&set), [("huge", SkipReason::TooLarge)]);
}

#[tokio::test]
async fn edits_are_saved_beside_what_a_disk_hog_wrote() {
    let many = "seq 200 | while read -r name; do seq 100 >$name; done";
    for hog in [
        "truncate -s 3G hog",
        &format!("mkdir hog.log; cd hog.log; {many}"),
        &format!("cd; {many}"),
    ] {
        let mut f = Fixture::new(REPO);
        f.store = f.store.with_limits(ChangeLimits::default().with_entries(5).with_bytes(1000));
        assert_eq!(
            listed(&f.run("run", &format!("echo x >a.txt; {hog}")).await),
            ["modified a.txt"]
        );
    }
}

#[tokio::test]
async fn a_later_holder_fetches_the_changes_of_a_run_that_died() {
    let f = Fixture::new(REPO);
    let lease = f.start().await;
    inside(&lease, "echo x >a.txt; git commit -qam mine").await;
    let id = lease.id().to_owned();
    lease.release().await.unwrap();

    let lease = f.leases.resume(&id, Access::default()).await.unwrap();
    let elsewhere = ChangeStore::new(f.temp.path().join("other"));
    assert_eq!(elsewhere.bring_out(&lease, "run").await.unwrap_err().kind(), ErrorKind::Storage);
    let store = ChangeStore::new(f.temp.path().join("state"));
    let set =
        tokio::spawn(async move { store.bring_out(&lease, "run").await }).await.unwrap().unwrap();
    assert_eq!((listed(&set), &*set.commits()[0].subject), (vec!["modified a.txt".into()], "mine"));
}

#[tokio::test]
async fn the_agents_git_config_never_runs_on_the_host() {
    let f = Fixture::new(REPO);
    let ran = f.temp.path().join("ran");
    let work = format!(
        r#"echo x >a.txt; git commit -qam mine; mkdir .git/hooks
        printf '#!/bin/sh\ntouch {}\n' >.git/hooks/reference-transaction; chmod +x .git/hooks/*
        git config core.fsmonitor "$PWD/.git/hooks/reference-transaction""#,
        ran.display()
    );
    apply(&f.run("run", &work).await).unwrap();
    assert_eq!(
        f.host("git status --short; git log -1 --format=%s sandlease/run"),
        " M a.txt\nmine\n"
    );
    assert!(!ran.exists());
}

#[tokio::test]
async fn commits_that_fail_gits_checks_stay_out() {
    let f = Fixture::new(REPO);
    let work = r#"echo x >a.txt; blob=$(git hash-object -w a.txt)
        tree=$(printf '100644 blob %s\t.GIT\n' $blob | git mktree)
        git update-ref HEAD $(git commit-tree -p HEAD -m sly $tree)"#;
    let set = f.run("run", work).await;
    assert_eq!((listed(&set), set.commits()), (vec!["modified a.txt".into()], &[][..]));
    assert!(set.skipped()[0].to_string().contains("hasDotgit"), "{set:?}");
}
