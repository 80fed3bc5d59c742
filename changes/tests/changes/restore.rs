use sandlease_changes::{ChangeSet, ErrorKind, Result};
use sandlease_sandbox_core::{LeaseRequest, Spec};

use crate::fixture::{Fixture, REPO, apply, inside, listed};

const WORK: &str = "echo agent >a.txt; rm b.txt; echo new >new; ln -s new link";

/// Goes on from `set` in a new sandbox, and gives what `script` printed there.
async fn resume(f: &Fixture, set: &ChangeSet, script: &str) -> Result<(ChangeSet, String)> {
    let request = LeaseRequest::default().with_spec(Spec::default().unconfined());
    let lease = f.leases.acquire(request).await.unwrap();
    f.store.resume(&lease, &f.workspace(), "next", set).await?;
    let seen = inside(&lease, script).await;
    Ok((f.store.bring_out(&lease, "next").await.unwrap(), seen))
}

#[tokio::test]
async fn the_next_set_holds_all_the_work_and_follows_a_later_apply_of_the_first() {
    let f = Fixture::new(REPO);
    let first = f.run("run", WORK).await;
    f.host("echo mine >mine");
    let (next, seen) = resume(&f, &first, "cat a.txt link mine; echo more >>a.txt").await.unwrap();
    assert_eq!((listed(&next), seen.as_str()), (listed(&first), "agent\nnew\nmine\n"));
    apply(&first).unwrap();
    assert_eq!(apply(&next).unwrap().changes.len(), 1);
    assert_eq!(f.host("cat a.txt"), "agent\nmore\n");
}

#[tokio::test]
async fn what_was_applied_is_left_out_even_if_it_was_edited_since() {
    let f = Fixture::new(REPO);
    let first = f.run("run", &format!("{WORK}; git add .; git commit -qm work")).await;
    apply(&first).unwrap();
    f.host("echo edited >a.txt; git add .; git commit -qm mine");
    let (next, seen) = resume(&f, &first, "cat a.txt; git log -1 --format=%s").await.unwrap();
    assert!(next.is_empty() && seen == "edited\nmine\n", "{next:?} {seen}");
}

#[tokio::test]
async fn a_file_that_both_changed_gets_markers_or_stays_the_users_and_is_held() {
    let f = Fixture::new(REPO);
    let first = f.run("run", WORK).await;
    f.host("echo mine >a.txt; echo mine >new; echo mine >b.txt");
    let (next, seen) = resume(&f, &first, "cat a.txt b.txt").await.unwrap();
    assert_eq!(
        seen,
        "<<<<<<< the user's version\nmine\n=======\nagent\n>>>>>>> the agent's version\nmine\n"
    );
    assert!(next.unresolved().eq(["a.txt", "new"].map(std::path::Path::new)));
    assert_eq!(apply(&next).unwrap_err().paths().len(), 2);
}

#[tokio::test]
async fn a_folder_of_the_users_in_a_files_place_is_never_taken_for_deleted() {
    for (agent, user) in
        [("echo a >x", "mkdir x; echo u >x/u"), ("mkdir x; echo a >x/a", "echo u >x")]
    {
        let f = Fixture::new(REPO);
        let first = f.run("run", agent).await;
        f.host(user);
        assert_eq!(resume(&f, &first, "true").await.unwrap_err().kind(), ErrorKind::Conflict);
    }
}

#[tokio::test]
async fn commits_and_stashes_go_on_even_if_their_base_was_amended() {
    for (host, below) in [
        ("true", "first"),
        ("git commit -q --amend -m amended", "amended"),
        ("echo mine >mine; git add mine; git commit -qm mine", "mine\nfirst"),
    ] {
        let f = Fixture::new(REPO);
        let work =
            "echo 1 >a.txt; git commit -qam one; echo 2 >b.txt; git stash -qm kept; echo 3 >c";
        let first = f.run("run", work).await;
        f.host(host);
        let more = "git status -s; git add c; git commit -qm two";
        let (next, seen) = resume(&f, &first, more).await.unwrap();
        assert_eq!((seen.as_str(), next.is_incomplete()), ("?? c\n", false));
        apply(&next).unwrap();
        assert_eq!(f.host("git log --format=%s sandlease/next"), format!("two\none\n{below}\n"));
        assert_eq!(f.host("git show sandlease/next-stash:b.txt"), "2\n");
    }
}

#[tokio::test]
async fn commits_that_clash_with_the_hosts_go_on_a_branch() {
    let f = Fixture::new(REPO);
    let first = f.run("run", "echo agent >a.txt; git commit -qam one").await;
    f.host("echo mine | tee a.txt >mine; git add .; git commit -qm mine");
    let look = "git status -s; git log -1 --format=%s resumed";
    assert_eq!(resume(&f, &first, look).await.unwrap().1, " M a.txt\none\n");
}

#[tokio::test]
async fn an_ignored_file_that_was_added_by_force_stays_in_the_set() {
    let f = Fixture::new(REPO);
    f.host("echo '*.gen' >.gitignore; git add .; git commit -qm ignore");
    let first = f.run("run", "echo x >a.gen; git add -f a.gen").await;
    let (next, _) = resume(&f, &first, "true").await.unwrap();
    assert_eq!((listed(&next), next.is_empty()), (listed(&first), false));
}
