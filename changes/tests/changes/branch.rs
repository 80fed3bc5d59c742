use sandlease_changes::{Applied, ApplyOptions, ChangeSet, ErrorKind, Result};

use crate::fixture::{Fixture, REPO, TREE};

fn repository(more: &str) -> Fixture {
    Fixture::new(&format!(
        "{REPO}; git config user.name Me; git config user.email me@example.com; seq 20 >n; git add n
        git commit -qm n; {more}"
    ))
}

fn to(set: &ChangeSet, branch: &str) -> Result<Applied> {
    set.apply(ApplyOptions::new().with_branch(branch))
}

#[tokio::test]
async fn a_branch_gets_the_agents_work_alone_and_nothing_else_moves() {
    let f = repository(
        "git config filter.rot.clean 'tr a-z n-za-m'; git config core.autocrlf input
        echo '*.rot filter=rot' >.git/info/attributes; sed -i 2s/$/mine/ n; echo mine >notes",
    );
    let work = r#"echo 1 >a.txt; git commit -qm one a.txt; sed -i 18s/$/x/ n; echo abc >s.rot
        printf 'x\r\n' >'c "d'; rm -r src; ln -s n src; chmod +x b.txt"#;
    let set = f.run("run", work).await;
    f.host("git commit -qm later --allow-empty; cd .git/hooks; echo 'exit 1' >reference-transaction; chmod +x *");
    let state = format!("{TREE}; git rev-parse HEAD; cksum .git/index; git for-each-ref");
    let before = f.host(&state);
    assert_eq!(to(&set, "fix").unwrap().changes, set.changes());
    assert_eq!(f.host("git log -3 --format=%s fix"), "Apply the changes of run run\none\nn\n");
    assert_eq!(
        f.host(r#"git log -1 --format=%cn fix; git show fix:s.rot 'fix:c "d' fix:src"#),
        "Me\nnop\nx\nn"
    );
    assert_eq!(
        f.host("git show fix:n | grep '[a-z]'; git ls-tree fix b.txt notes | cut -c-6"),
        "18x\n100755\n"
    );
    assert_eq!(to(&set, "fix").unwrap().changes, []);
    assert_eq!(set.undo().unwrap().deleted_branches, ["fix"]);
    assert_eq!(f.host(&state), before);
}

#[tokio::test]
async fn the_users_work_never_slips_onto_a_branch() {
    for (work, path) in [
        ("sed -i 2s/$/x/ n", "n"),
        ("echo more >>notes", "notes"),
        ("mv notes moved", "moved"),
        ("git add notes; git commit -qm x", "notes"),
        ("sed -i 18s/$/x/ n; git commit -qam x", "n"),
    ] {
        let f = repository("sed -i 2s/$/mine/ n; echo mine >notes");
        let error = to(&f.run("run", work).await, "fix").unwrap_err();
        assert_eq!(error.paths(), [std::path::Path::new(path)], "{work}: {error}");
        assert_eq!(error.remedy(), Some(&sandlease_changes::Remedy::NoBranch));
        assert_eq!(f.host("git branch"), "* main\n");
    }
}

#[tokio::test]
async fn bad_names_taken_names_and_held_files_are_refused() {
    let f = repository(":");
    let set = f.run("run", ": >new").await;
    for name in ["", "-f", "a..b", "HEAD", "a b", "@{-1}", "a\0"] {
        assert_eq!(to(&set, name).unwrap_err().kind(), ErrorKind::InvalidInput, "{name}");
    }
    assert_eq!(to(&set, "main").unwrap_err().kind(), ErrorKind::Conflict);
    assert_eq!(to(&f.run("held", ": >.envrc").await, "fix").unwrap_err().kind(), ErrorKind::Held);
}
