use sandlease_changes::{ChangeSet, ErrorKind, SkipReason};

use crate::fixture::{Fixture, REPO, apply, diff, inside, listed};

const CRYPT: &str = "git-crypt init 2>/dev/null; echo 'vault* filter=git-crypt' >.gitattributes
    echo old-secret >vault; git add .; git commit -qm old; echo secret >vault; git commit -qam new";
const LFS: &str = "git lfs install --local --skip-repo; git lfs track '*.bin'
    seq 10 >a.bin; git add .; git commit -qm old; seq 50000 >a.bin; git commit -qam new";

/// Each commit's branch and files.
fn commits(set: &ChangeSet) -> Vec<String> {
    let line = |it: &sandlease_changes::Commit| format!("{} {:?}", it.branch, it.files);
    let mut lines: Vec<_> = set.commits().iter().map(|it| line(it).replace('"', "")).collect();
    lines.sort();
    assert_eq!(set.skipped(), []);
    lines
}

#[tokio::test]
async fn what_is_clean_on_the_host_is_clean_inside_and_git_gives_it_back() {
    let crlf = r"printf 'x\r\n' >dos; git add .; git commit -qm dos";
    let rot13 =
        "git config filter.r.clean 'tr a-z n-za-m'; git config filter.r.smudge 'tr a-z n-za-m'";
    for setup in [
        CRYPT.to_owned(),
        LFS.to_owned(),
        format!("git config core.autocrlf input; {crlf}"),
        format!("git config core.eol crlf; echo 'dos text' >.git/info/attributes; {crlf}"),
        format!("echo 'dos eol=crlf' >../rules; git config core.attributesFile ../rules; {crlf}"),
        format!("{rot13}; echo 'dos filter=r eol=crlf' >.gitattributes; {crlf}"),
    ] {
        let f = Fixture::new(&format!("{REPO}; {setup}"));
        // With `autocrlf=input`, the host's checkout would not give the CRLF back either.
        let spoil =
            if setup.contains("input") { ":" } else { "git ls-files | grep -v '^[.]' | xargs rm" };
        let work = format!(
            r#"test -z "$(git status -s)"; {spoil}; git checkout -q -- .; {spoil}; git stash -q
            {spoil}; git stash clear; test {0} = : || git reset -q --hard; git ls-files | xargs cksum"#,
            &spoil[..1]
        );
        assert_eq!(f.look(&work).await, f.host("git ls-files | xargs cksum"), "{setup}");
        let set = f.run("run", ":").await;
        assert!(set.is_empty() && set.skipped().is_empty(), "{setup}: {set:?}");
    }
    let f = Fixture::new(&format!("{REPO}; git config core.fileMode false; chmod +x a.txt"));
    assert_eq!(f.look("git status -s").await, "");
}

#[tokio::test]
async fn no_commit_brings_back_a_secret_in_the_clear() {
    let f = Fixture::new(&format!("{REPO}; {CRYPT}"));
    let work = "echo x >a.txt; git commit -qam plain; git rev-parse HEAD >id.log
        echo secret-2 >vault; cp b.txt vault2; git add .; git commit -qm 'edit\n\nwhy' --date=@1500000000
        echo 'key filter=git-crypt' >>.gitattributes; echo secret-3 >key; git add .; git commit -qm key
        echo secret-4 >vault; git stash -q";
    let set = f.run("run", work).await;
    let expected =
        ["run [.gitattributes, key]", "run [a.txt]", "run [vault, vault2]", "run-stash [vault]"];
    assert_eq!(commits(&set), expected.map(|it| format!("sandlease/{it}")));
    assert!(diff(&set).contains("# -secret-2\n# +secret-4\n"), "{}", diff(&set));
    assert_eq!(f.look("cat id.log").await.trim(), set.commits()[0].id);
    apply(&set).unwrap();
    let check = "git cat-file --batch-all-objects --batch | grep -ac secret || :
        git cat-file blob sandlease/run:vault2 | grep -ac GITCRYPT; git cat-file --filters sandlease/run:vault
        git log -1 --format='%an %at %B' sandlease/run~";
    assert_eq!(f.host(check), "0\n1\nsecret-2\nsandlease agent 1500000000 edit\n\nwhy\n\n");

    // The host has taken them, if under other ids.
    f.host("git checkout -qf sandlease/run");
    assert_eq!(f.look("git status -s; git rev-parse HEAD").await, f.host("git rev-parse HEAD"));
    assert_eq!(commits(&f.run("two", ":").await), [""; 0]);
}

#[tokio::test]
async fn an_lfs_asset_is_committed_as_a_pointer_and_never_replaced_by_one() {
    let f = Fixture::new(&format!("{REPO}; {LFS}"));
    let set = f
        .run("one", "seq 7 >b.bin; git add .; git commit -qam add; git checkout -q HEAD~2 a.bin")
        .await;
    assert_eq!(listed(&set), ["modified a.bin", "added b.bin"]);
    apply(&set).unwrap();
    let sizes = "git show sandlease/one:b.bin | tail -1; git diff --name-only main sandlease/one; wc -l <a.bin";
    assert_eq!(f.host(sizes), "size 14\nb.bin\n10\n");

    let f = Fixture::new(&format!("{REPO}; {LFS}; rm -r .git/lfs/objects"));
    let set = f.run("run", "git checkout -q HEAD~ a.bin").await;
    assert!(set.is_empty() && set.skipped()[0].path.ends_with("a.bin"), "{set:?}");
}

#[tokio::test]
async fn commits_stay_out_if_the_hosts_filter_fails() {
    let f = Fixture::new(&format!(
        "{REPO}; git config filter.f.clean false; echo 'key filter=f' >.gitattributes"
    ));
    let set = f.run("run", "echo secret >key; git add key; git commit -qm key").await;
    assert_eq!((listed(&set), set.commits().len()), (vec!["added key".into()], 0));
    assert_eq!(set.skipped()[0].reason, SkipReason::Commits);
}

#[tokio::test]
async fn the_diff_shows_all_that_the_commits_hold_and_still_applies() {
    let f = Fixture::new(&format!("{REPO}; echo token >notes.env; echo mine >>b.txt"));
    f.host("echo private >.git/info/exclude");
    let work = "echo x >a.txt; echo agent >>b.txt; echo brief >gone; : >private; git add -A
        git commit -qm 'one\n\ndiff --git a/body b/body'; git rm -q gone; git commit -qm two
        git switch -qc side main~; git commit -q --allow-empty -m side; git switch -q main
        git merge -q --no-commit side 2>/dev/null; echo sly >merged; git add .; git commit -qm merge; rm merged";
    let set = f.run("run", work).await;
    let text = diff(&set);
    for line in [
        "+token",
        "+brief",
        "+mine",
        "+sly",
        "    diff --git a/body b/body",
        "a.txt: as in the patch below",
    ] {
        assert!(text.contains(&format!("\n# {line}\n")), "{line}: {text}");
    }
    let json = serde_json::to_value(&set.commits()[0]).unwrap();
    assert_eq!(json["files"], serde_json::json!(["a.txt", "b.txt", "gone", "notes.env"]));
    std::fs::write(f.temp.path().join("patch"), text).unwrap();
    assert_eq!(f.host("git apply ../patch; cat a.txt"), "x\n");
}

#[tokio::test]
async fn work_that_head_does_not_lead_to_comes_back_on_further_branches() {
    let f = Fixture::new(&format!("{REPO}; echo mine >>b.txt; echo mine >notes"));
    let work = "git stash -qu; add() { echo $1 >$1; git add $1; git commit -qm $1; }
        echo fix >a.txt; echo new >untracked; git stash -qu
        echo staged >a.txt; git add a.txt; echo later >a.txt; git stash -q
        git switch -qc idea/x; add branch; git switch -qd main; add tagged; git tag -am v v1.0
        git switch -qd main; add left; git switch -q main
        git worktree add -qd ~/second; echo edit >~/second/edit; git stash apply -q stash@{2}";
    let set = f.run("run", work).await;
    let expected = [
        "detached [left]",
        "idea-x [branch]",
        "stash [a.txt]",
        "stash [a.txt]",
        "stash-2 [a.txt, untracked]",
        "v1-0 [tagged]",
        "worktree-second [edit]",
    ];
    assert_eq!(commits(&set), expected.map(|it| format!("sandlease/run-{it}")));
    assert!(set.changes().is_empty() && set.branch().is_none() && diff(&set).contains("# +edit\n"));
    apply(&set).unwrap();
    let show = "for file in stash~:a.txt stash:a.txt stash-2:untracked worktree-second:edit
        do git show sandlease/run-$file; done";
    assert_eq!(f.host(show), "staged\nlater\nnew\nedit\n");
    assert_eq!(commits(&f.run("two", ":").await), [""; 0], "the host has them now");

    let set = f.run("three", "git init -q ~/second/unborn").await;
    assert!(set.skipped()[0].to_string().contains("worktree-second"), "{set:?}");
}

#[tokio::test]
async fn a_set_ups_files_are_taken_out_of_commits() {
    let f = Fixture::new(REPO);
    let lease = f.start().await;
    let checkpoint = f.store.checkpoint(&lease).await.unwrap();
    inside(&lease, "echo setup | tee made b.txt; rm src/lib.rs").await;
    f.store.disown(&lease, checkpoint).await.unwrap();
    let work = "git check-ignore made; git add -f made; git commit -qm only; echo x >a.txt; git commit -qam work";
    inside(&lease, work).await;
    let set = f.store.bring_out(&lease, "run").await.unwrap();
    assert_eq!(commits(&set), ["sandlease/run [a.txt]"]);
}

#[tokio::test]
async fn a_commit_is_not_held_for_what_the_user_has_or_for_deleting_ci() {
    let setup = "echo ci >.travis.yml; git add .; git commit -qm ci; git switch -qc own
        echo own >.envrc; git add .; git commit -qm own; git switch -q main";
    let f = Fixture::new(&format!("{REPO}; {setup}"));
    let undo = "git commit -qm work; git checkout -q HEAD~ .travis.yml; rm .envrc";
    let work = format!("git checkout -q own .envrc; git rm -q .travis.yml; {undo}");
    apply(&f.run("one", &work).await).unwrap();
    let set = f.run("two", "echo new >.envrc; git commit -qam new; rm .envrc").await;
    assert_eq!(apply(&set).unwrap_err().kind(), ErrorKind::Held);
    let f = Fixture::new(&format!("{REPO}; git config core.hooksPath src"));
    let set = f.run("run", ": >src/hook; git add .; git commit -qm hook; rm src/hook").await;
    assert_eq!(apply(&set).unwrap_err().kind(), ErrorKind::Held);
}

#[tokio::test]
async fn only_the_reachable_history_goes_in() {
    let f = Fixture::new(
        r"git init -qb main; for n in $(seq 1000 2700); do
        printf 'commit refs/heads/main\ncommitter a <a@a> %s +0000\ndata 0\nM 644 inline f\ndata 4\n%s\n' $n $n
        done | git fast-import --quiet; git reset -q --hard; git tag -am v v1 HEAD~500",
    );
    let start = async || {
        let lease = f.start().await;
        let objects = "git fsck; git cat-file --batch-all-objects --batch-check | wc -l";
        assert_eq!(inside(&lease, objects).await, f.host("git rev-list --objects --all | wc -l"));
        let id = lease.id().to_owned();
        f.store.bring_out(&lease, "run").await.unwrap();
        lease.release().await.unwrap();
        f.leases.remove(&id).await.unwrap();
    };
    start().await;
    f.host("git reset -q --hard HEAD~5; git tag -d v1");
    start().await;

    f.host("mkdir -p ../state/packs/of-an-earlier-release");
    f.store.tidy(async || Ok::<_, sandlease_changes::Error>(Vec::new())).await.unwrap();
    assert_eq!(f.host("ls ../state | grep -c packs || :"), "0\n");
}
