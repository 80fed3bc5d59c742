use sandlease_changes::{ApplyOptions, ErrorKind};

use crate::fixture::{Fixture, REPO, TREE, apply};

const SETUP: &str =
    "ln -s /etc/hostname link; git add .; git commit -qm link; chmod 604 a.txt b.txt
    chmod 750 src; mkdir empty";
const WORK: &str =
    "echo x >a.txt; chmod +x a.txt; rm -r b.txt src; : >src; mkdir -p b.txt/c empty/d
    : >b.txt/c/d; : >empty/d/e; ln -sf a.txt link; git commit -qam x";

#[tokio::test]
async fn undo_restores_everything_and_the_set_applies_again() {
    let f = Fixture::new(&format!("{REPO}; {SETUP}"));
    let (set, state) = (f.run("run", WORK).await, format!("{TREE}; git for-each-ref"));
    let before = f.host(&state);
    for _ in 0..2 {
        assert_eq!(set.undo().unwrap_err().kind(), ErrorKind::NotFound);
        apply(&set).unwrap();
        assert_eq!(apply(&set).unwrap().changes, []);
        assert_eq!(set.undo().unwrap().deleted_branches, ["sandlease/run"]);
        assert_eq!(f.host(&state), before);
    }
}

#[tokio::test]
async fn an_apply_that_was_killed_is_undone_finished_or_not() {
    for is_finished in [false, true] {
        let f = Fixture::new(&format!("{REPO}; {SETUP}"));
        let (set, before) = (f.run("run", WORK).await, f.host(TREE));
        apply(&set).unwrap();
        f.host("git branch -qD sandlease/run; rm src empty/d/e; mkdir .sandlease-apply; ln -sf /etc/hostname link");
        if is_finished {
            apply(&set).unwrap();
        }
        set.undo().unwrap();
        assert_eq!(f.host(TREE), before);
    }
}

#[tokio::test]
async fn a_changed_file_is_refused_and_a_moved_branch_stays() {
    let f = Fixture::new(&format!("{REPO}; {SETUP}"));
    let set = f.run("run", WORK).await;
    apply(&set).unwrap();
    let before = f.host(&format!("echo mine >a.txt; git branch -f sandlease/run main; {TREE}"));
    assert_eq!(set.undo().unwrap_err().paths(), [std::path::Path::new("a.txt")]);
    assert_eq!(f.host(TREE), before);
    f.host("echo x >a.txt");
    assert_eq!(set.undo().unwrap().kept_branches, ["sandlease/run"]);
}

#[tokio::test]
async fn a_deep_tree_in_a_new_target_is_taken_back() {
    let f = Fixture::new(REPO);
    let set = f.run("run", &format!("mkdir -p {0}; : >{0}/f", "d/".repeat(400))).await;
    let target = f.temp.path().join("target");
    set.apply(ApplyOptions::new().with_target(&target)).unwrap();
    set.undo().unwrap();
    assert!(!target.exists());
}

/// Enough files for many threads, in folders whose stretches alternate with their subfolders'.
const MANY: &str = "for d in a a/m b/x/y; do mkdir -p $d; for n in $(seq 40); do
    echo $d $n $text >$d/a$n; echo $text >$d/z$n; done; done";

#[tokio::test]
async fn many_files_are_applied_put_back_and_undone_as_few_are() {
    let f =
        Fixture::new(&format!("{REPO}; text=old; {MANY}; mv b gone; git add .; git commit -qm x"));
    let work = format!("rm -r gone a/m; text=new; {MANY}; rm a/z1?; git commit -qam x");
    let (set, before) = (f.run("run", &work).await, f.host(TREE));
    // Git cannot have both `sandlease` and `sandlease/run`, and the branch comes last.
    f.host("git branch sandlease");
    assert_eq!(apply(&set).unwrap_err().kind(), ErrorKind::Git);
    assert_eq!(f.host(&format!("git branch -qD sandlease; {TREE}")), before);

    let expected = f.host(&format!("cp -a . ../same; cd ../same; {work}; {TREE}"));
    assert_eq!(apply(&set).unwrap().changes.len(), 320);
    assert_eq!(f.host(TREE), expected);
    set.undo().unwrap();
    assert_eq!(f.host(TREE), before);
}
