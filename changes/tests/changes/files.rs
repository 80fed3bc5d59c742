//! Files that are moved, locked, ignored, or the same as last time.

use crate::fixture::{Fixture, REPO, apply, inside, listed};

const TOOLS: &str =
    "echo lib/ >>.gitignore; mkdir tools; for f in x y z; do seq 9 | sed s/^/$f/ >tools/$f; done
    : >tools/empty; git add .; git commit -qm tools";

#[tokio::test]
async fn files_moved_under_an_ignored_name_come_back_and_stay() {
    let f = Fixture::new(&format!("{REPO}; {TOOLS}"));
    let work = "mkdir src/lib; mv tools/* src/lib; echo more >>src/lib/y; mv src/lib/z src/lib/w; echo >x.log";
    let set = f.run("one", work).await;
    let added: Vec<_> = listed(&set).into_iter().filter(|it| it.starts_with("added")).collect();
    assert_eq!(added, ["empty", "w", "x", "y"].map(|name| format!("added src/lib/{name}")));
    assert_eq!(set.left_behind(), [std::path::Path::new("x.log")]);
    apply(&set).unwrap();
    apply(&f.run("two", "echo x >a.txt").await).unwrap();
    assert_eq!(f.host("ls src/lib; tail -1 src/lib/y"), "empty\nw\nx\ny\nmore\n");
}

#[tokio::test]
async fn build_output_is_not_taken_for_a_moved_file() {
    let f = Fixture::new(&format!("{REPO}; {TOOLS}; mkdir lib; echo built >lib/x"));
    let work = "mkdir lib; echo rebuilt >lib/x; rm tools/x; cp tools/y lib/y; mv tools/y renamed";
    let set = f.run("run", work).await;
    assert_eq!(listed(&set), ["added renamed", "deleted tools/x", "deleted tools/y"]);
    assert_eq!(set.left_behind(), [std::path::Path::new("lib")]);
}

#[tokio::test]
async fn an_edited_file_comes_back_from_an_ignored_folder_that_the_host_has_too() {
    let f = Fixture::new(&format!("{REPO}; {TOOLS}; mkdir lib; echo built >lib/old"));
    let work = "mkdir lib; mv tools/x lib; echo more >>lib/x; rm tools/y; seq 9 >lib/y";
    let set = f.run("run", work).await;
    assert_eq!(listed(&set), ["added lib/x", "deleted tools/x", "deleted tools/y"]);
    apply(&set).unwrap();
    assert_eq!(f.host("ls lib; tail -1 lib/x"), "old\nx\nmore\n");
}

#[tokio::test]
async fn namesakes_among_packages_neither_come_back_nor_hide_a_moved_file() {
    let ignore = "printf 'node_modules\\n.venv\\nout\\n' >>.gitignore";
    let places =
        [("node_modules", 2), ("node_modules", 250), (".venv/site-packages", 2), ("out", 250)];
    for (folder, copies) in places {
        let f = Fixture::new(&format!("{REPO}; {ignore}; {TOOLS}"));
        let work = format!(
            "for n in $(seq {copies}); do mkdir -p {folder}/$n; (cat tools/x; echo $n) >{folder}/$n/x; done
            mv tools/x start.log; echo more >>start.log"
        );
        let set = f.run("run", &work).await;
        assert_eq!(listed(&set), ["added start.log", "deleted tools/x"], "{folder}");
    }
}

#[tokio::test]
async fn what_a_chmod_hid_comes_back() {
    let f = Fixture::new(REPO);
    let lease = f.start().await;
    inside(&lease, "mkdir -p new/deep; mv src new/deep; echo x >a.txt; chmod 0 a.txt; chmod 644 new/deep/src new/deep new").await;
    f.provider.wrap(Some(r#"[ "$(id -u)" = 0 ] && set -- setpriv --bounding-set=-all --inh-caps=-all "$@"; exec "$@""#));
    let set = f.store.bring_out(&lease, "run").await.unwrap();
    assert_eq!(listed(&set), ["modified a.txt", "added new/deep/src/lib.rs", "deleted src/lib.rs"]);
    assert!(!set.is_incomplete());
}

#[tokio::test]
async fn the_hosts_own_ignore_files_count_both_ways() {
    let f = Fixture::new(&format!(
        "{REPO}; echo '*.mine' >.git/info/exclude; echo '*.global' >../ignore
        git config core.excludesFile \"$PWD/../ignore\"; touch host.mine host.global"
    ));
    let set = f
        .run("run", "test ! -e host.mine -a ! -e host.global; touch a.mine src/a.global new")
        .await;
    assert_eq!((listed(&set), set.left_behind().len()), (vec!["added new".into()], 2));
}

#[tokio::test]
async fn a_clean_start_has_the_files_of_head() {
    let dirt = "echo edit >>a.txt; rm b.txt; echo new >staged; git add staged; : >untracked; chmod +x src/lib.rs";
    let f = Fixture::new(&format!("{REPO}; {dirt}"));
    let lease = f.lease().await;
    f.store.copy_in(&lease, &f.workspace().clean(), "run").await.unwrap();
    assert_eq!(inside(&lease, "git status -s; cat a.txt b.txt").await, "a\nb\n");

    let f = Fixture::new("echo a >a");
    let error = f.store.copy_in(&f.lease().await, &f.workspace().clean(), "run").await.unwrap_err();
    assert!(error.to_string().contains("no commit"), "{error}");
}

#[tokio::test]
async fn idle_calls_read_no_file_and_store_no_content_again() {
    let f = Fixture::new("seq 500000 >given; sleep 0.02");
    f.run("first", "seq 600000 >made; sleep 0.02").await;
    let stored = || f.host("du -sk ../state | cut -f1").trim().parse::<u32>().unwrap();
    let before = stored();
    f.provider.execs();
    for run in ["a", "b", "c"] {
        assert_eq!(listed(&f.run(run, ":").await), ["added made"]);
    }
    // The agent's own and the listing: none to hash or to fetch.
    assert_eq!(f.provider.execs(), 3 * 2);
    assert!(stored() < before + 200, "{} after {before}", stored());

    // The same size and modification time.
    let edit =
        "cp -p given ~/was; printf X | dd of=given conv=notrunc status=none; touch -r ~/was given";
    assert_eq!(listed(&f.run("edit", edit).await), ["modified given", "added made"]);
    f.store.forget(f.lease().await.id()).await.unwrap();
    ["first", "a", "b", "c", "edit"].iter().for_each(|run| f.store.remove(run).unwrap());
    assert!(stored() < 100);
}

#[tokio::test]
async fn a_file_that_was_renamed_and_edited_under_an_ignored_name_comes_back() {
    let f = Fixture::new(&format!("{REPO}; {TOOLS}"));
    let set =
        f.run("run", "mkdir lib; mv tools/x lib/new; echo more >>lib/new; seq 9 >lib/other").await;
    assert_eq!(listed(&set), ["added lib/new", "deleted tools/x"]);
}

#[tokio::test]
async fn a_nested_repositorys_stash_makes_the_set_incomplete() {
    let nested = "git init -q p; cd p; git config user.name a; git config user.email a@a.test
        echo 1 >f; git add f; git commit -qm one; echo 2 >f";
    for (last, is_incomplete) in [(":", false), ("git stash -q", true)] {
        let set = Fixture::new(REPO).run("run", &format!("{nested}; {last}")).await;
        assert_eq!(set.is_incomplete(), is_incomplete, "{set:?}");
    }
}

#[tokio::test]
async fn work_that_was_stashed_and_written_over_is_held() {
    let f = Fixture::new(&format!(
        "{REPO}; seq 3 >a.txt; git commit -qam n; sed -i s/2/mine/ a.txt; seq 9 >notes"
    ));
    let set = f.run("run", "git stash -qu; echo other >notes; sed -i s/3/agent/ a.txt").await;
    assert_eq!(apply(&set).unwrap_err().paths(), ["a.txt", "notes"].map(std::path::Path::new));
}

#[tokio::test]
async fn a_branch_is_refused_if_any_commit_holds_the_users_untracked_file() {
    for remove in ["git rm -q notes.env", "git rm -q --cached notes.env"] {
        let f = Fixture::new(&format!("{REPO}; echo SECRET >notes.env"));
        let set = f
            .run("run", &format!("git add -A; git commit -qm all; {remove}; git commit -qm out"))
            .await;
        let error = set
            .apply(sandlease_changes::ApplyOptions::new().with_held().with_branch("b"))
            .unwrap_err();
        assert_eq!(error.paths(), [std::path::Path::new("notes.env")], "{error}");
    }
}
