use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;

use crate::fixture::{Fixture, REPO, TREE, apply, diff};

#[tokio::test]
async fn the_diff_outlives_the_hosts_files() {
    let f = Fixture::new(REPO);
    let set = f.run("run", r"printf 'a\nmore' >a.txt; chmod +x b.txt; printf '\0' >bin").await;
    let expected = r"diff --git a/a.txt b/a.txt
--- a/a.txt
+++ b/a.txt
@@ -1 +1,2 @@
 a
+more
\ No newline at end of file
diff --git a/b.txt b/b.txt
old mode 100644
new mode 100755
diff --git a/bin b/bin
new file mode 100644
Binary files /dev/null and b/bin differ
";
    apply(&set).unwrap();
    f.host("rm -r a.txt ../state/leases");
    let mut shown = Vec::new();
    set.write_text_diff(&mut shown).unwrap();
    assert_eq!(String::from_utf8(shown).unwrap(), expected);
}

#[tokio::test]
async fn git_applies_the_diff_of_every_kind_of_text_change() {
    let setup = format!("{REPO}; : >empty; seq 50 >'a b'; ln -s a.txt link; ln -s a.txt was-link");
    let work = r#"rm empty b.txt was-link; : >new-empty; sed -i '3d;10s/$/\r/;18d;50a end' 'a b'
        chmod +x 'a b'; ln -sf src link; ln -s a.txt b.txt; echo x >was-link; rm -r src; echo x >src
        echo x >"$(printf 'q"\n\377 z')"; echo x >café"#;
    let f = Fixture::new(&setup);
    std::fs::write(f.temp.path().join("patch"), diff(&f.run("run", work).await)).unwrap();
    f.host("git apply ../patch");
    assert_eq!(f.host(TREE), Fixture::new(&format!("{setup}; {work}")).host(TREE));
}

#[tokio::test]
async fn git_applies_and_reverses_binary_changes_with_either_hash() {
    for hash in ["sha1", "sha256"] {
        let setup = format!(
            r#"git init -q --object-format={hash}; for f in edit gone emptied 'to link'; do printf 'a\0b' >"$f"; done
            echo text >text; git add .; git commit -qm first"#
        );
        let work = r#"seq 30000 | gzip -n >>edit; chmod +x edit; rm gone; : >emptied; printf '\0' >text
            ln -sf edit 'to link'; printf '\0\r\n' >"$(printf 'q"\n\377 z')"; printf '\0' >'a b'"#;
        let f = Fixture::new(&setup);
        std::fs::write(f.temp.path().join("patch"), diff(&f.run("run", work).await)).unwrap();
        f.host("git apply ../patch");
        assert_eq!(f.host(TREE), Fixture::new(&format!("{setup}; {work}")).host(TREE));
        f.host("git apply -R --include=edit --include=gone ../patch; git diff --quiet edit gone");
    }
}

#[tokio::test]
async fn git_applies_the_diff_of_random_edits() {
    // Few distinct lines make for many ways to align them.
    let line = || "[abc]?\n";
    let edit = prop_oneof![
        6 => line().prop_map(|line| (line.clone(), line)),
        1 => (line(), line()),
        1 => line().prop_map(|line| (line, String::new())),
        1 => line().prop_map(|line| (String::new(), line)),
    ];
    let file = (prop::collection::vec(edit, 0..60), "z?", "z?");
    let files =
        prop::collection::vec(file, 300).new_tree(&mut TestRunner::deterministic()).unwrap();

    let f = Fixture::new("mkdir ../new");
    for (name, (edits, old_end, new_end)) in files.current().into_iter().enumerate() {
        let (old, new): (String, String) = edits.into_iter().unzip();
        std::fs::write(f.root.join(name.to_string()), old + &old_end).unwrap();
        std::fs::write(f.root.join(format!("../new/{name}")), new + &new_end).unwrap();
    }
    let set = f.run("run", &format!("cp {}/new/* .", f.temp.path().display())).await;
    std::fs::write(f.temp.path().join("patch"), diff(&set)).unwrap();
    let said = f.host("git apply --verbose ../patch 2>&1; diff -r . ../new");
    assert!(!said.contains("offset"), "{said}");
}
