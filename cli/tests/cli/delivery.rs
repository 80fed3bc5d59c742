//! What is applied is what was checked, and no work is dropped unseen.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::fixture::*;

fn machine() -> Machine {
    let machine = Machine::new();
    machine.git("config user.name test");
    machine.git("config user.email test@example.invalid");
    machine.write("repo/code", "1\n2\n3\n4\n5\n6\n7\n8\n9\n");
    machine.commit();
    machine
}

fn run(machine: &Machine, script: &str, args: &[&str]) -> Finished {
    finish(&mut machine.scripted(script, &[args, &["Go"]].concat()))
}

fn sh(machine: &Machine, script: &str) -> String {
    finish(machine.command("sh").args(["-ec", script])).success()
}

fn apply(machine: &Machine, args: &[&str]) -> Value {
    machine.call(&[&["apply", "--json"], args].concat()).json()
}

const WAIT: &str = "until [ -e ~/go ]; do sleep 0.05; done";

/// Ends that wait.
fn go(machine: &Machine) {
    machine.write(&format!("state/sandboxes/{}/home/go", machine.sandbox_folders()[0]), "");
}

#[test]
fn a_resume_that_is_killed_while_the_earlier_work_goes_in_cuts_nothing_out() {
    let machine = machine();
    let work = "echo fix > z; git add z; git commit -qm fix; head -c 80M /dev/zero > data";
    run(&machine, work, &["--run-id=one"]).success();
    let two = machine.scripted("sleep 600", &["--resume=one", "--run-id=two"]).spawn().unwrap();
    let has_begun =
        |it: &String| machine.path(&format!("state/sandboxes/{it}/workspace/data")).exists();
    while !machine.sandbox_folders().iter().any(has_begun) {}
    signal(&two, Signal::KILL);
    wait(two);
    let three = run(&machine, "", &["--resume=two", "--apply"]).json();
    assert_eq!(
        (changed_paths(&three), &three["commits"][0]["subject"]),
        (vec!["data", "z"], &json!("fix"))
    );
    assert_eq!(machine.path("repo/data").metadata().unwrap().len(), 80 << 20);
}

#[test]
fn what_the_user_did_to_an_applied_change_stands() {
    let by_files = "$S apply one";
    let by_merge = "$S apply one --branch b; git merge -q --no-ff b";
    let by_squash = "$S diff one | git apply; git add -A; git commit -qm squashed";
    for deliver in [by_files, by_merge, by_squash, "$S apply one; $S rm --changes one"] {
        for next in ["--resume=two", "--reuse=key"] {
            let machine = machine();
            run(&machine, "echo x | tee -a README code > notes", &["--run-id=one", "--reuse=key"])
                .success();
            run(&machine, "", &["--run-id=two", "--resume=one"]).success();
            let mut user = machine.command("sh");
            user.env("S", env!("CARGO_BIN_EXE_sandlease"))
                .env("SANDLEASE_STATE_DIR", machine.path("state"));
            finish(user.args(["-ec", &format!("{deliver}; echo hello > README; rm notes")]))
                .success();
            let report = run(&machine, "cat README > log", &[next, "--apply"]).json();
            assert_eq!(changed_paths(&report), ["log"], "{deliver}, {next}");
            assert_eq!(
                sh(&machine, "cat README log; tail -1 code; ls notes 2>&1 | grep -c No"),
                "hello\nhello\nx\n1\n"
            );
        }
    }
}

#[test]
fn what_the_user_took_out_of_a_branch_stays_out_however_it_was_merged() {
    let on_branch = "git switch -q b; git rm -q junk";
    let moved_on = "sed -i 9s/.*/user/ code; git commit -qam mine";
    let squash = "git merge -q --squash b; git commit -q";
    for merge in [
        format!("{on_branch}; git commit -qm tidy; git switch -q -; {squash} -m squashed"),
        format!(
            "{on_branch}; git commit -qm tidy; git switch -q -; {squash} --no-edit; git branch -qD b"
        ),
        format!("{on_branch}; git commit -q --amend -m tidy; git switch -q -; git merge -q b"),
        format!("{moved_on}; {squash} -m squashed; git branch -qD b; git revert --no-edit HEAD"),
        "git merge -q b; git reset -q --hard HEAD~".to_owned(),
    ] {
        let machine = machine();
        run(&machine, "sed -i 1s/.*/agent/ code; echo x > junk", &["--run-id=one"]).success();
        apply(&machine, &["one", "--branch=b"]);
        sh(&machine, &merge);
        let report = run(&machine, "touch more", &["--resume=one"]).json();
        assert_eq!(changed_paths(&report), ["more"], "{merge}");
    }
}

#[test]
fn a_branch_is_not_merged_by_a_commit_that_shares_a_part_of_it() {
    let machine = machine();
    run(&machine, "echo x | tee same > own", &["--run-id=one"]).success();
    apply(&machine, &["one", "--branch=b"]);
    sh(&machine, "echo x > same; git add same; git commit -qm 'Apply the changes of run one-2'");
    assert_eq!(changed_paths(&run(&machine, "", &["--resume=one"]).json()), ["own"]);
}

#[test]
fn a_later_set_does_not_bring_back_unasked_what_the_user_took_out() {
    let machine = machine();
    run(&machine, "echo x > README", &["--run-id=one"]).success();
    run(&machine, "touch more", &["--run-id=two", "--resume=one"]).success();
    apply(&machine, &["one"]);
    machine.git("checkout README");
    machine
        .call(&["apply", "two"])
        .refused(1, "brings back what you took out after an earlier apply: README");
    machine.call(&["apply", "two", "--branch=b"]).refused(1, "brings back what you took out");
    apply(&machine, &["two", "--include-held"]);
    assert_eq!(machine.read("repo/README"), "x\n");
}

#[test]
fn applied_work_that_is_not_committed_is_still_part_of_a_clean_resume() {
    let machine = machine();
    run(&machine, "echo x > README", &["--clean", "--apply"]).success();
    let report = run(&machine, "cp README copy", &["--resume=last", "--apply"]).json();
    assert_eq!(
        (changed_paths(&report), machine.read("repo/copy")),
        (vec!["README", "copy"], "x\n".into())
    );
}

#[test]
fn a_resume_checks_a_merge_of_the_users_files_and_the_agents() {
    let machine = machine();
    run(&machine, "sed -i 1s/.*/agent/ code", &["--run-id=one"]).success();
    sh(&machine, "sed -i 9s/.*/user/ code; git commit -qam mine");
    let report = run(&machine, "", &["--resume=one", "--check=sed -n '1p;9p' code"]).json();
    assert_eq!(report["check"]["output"], "agent\nuser\n");
    assert_eq!(apply(&machine, &["last", "--branch=b"])["checked"], true);
    assert_eq!(sh(&machine, "git show b:code | sed -n '1p;9p'"), "agent\nuser\n");
}

#[test]
fn the_agent_is_told_of_conflicts_and_a_run_that_leaves_markers_fails() {
    let machine = machine();
    run(&machine, "sed -i 1s/.*/agent/ code; echo more >> README", &["--run-id=one"]).success();
    sh(&machine, "sed -i 1s/.*/user/ code; git rm -q README; git commit -qam mine");
    let listen = r#"head -n 1 | tr -d '\0' > told"#;
    let left = run(&machine, listen, &["--resume=one", "--run-id=two", "--check=true"])
        .failure(1, "conflict");
    assert_eq!(
        json!([left["merge"]["conflicts"], left["merge"]["unmerged"], left["check"]]),
        json!([["code"], ["README"], null])
    );
    assert!(
        machine.call(&["diff", "two"]).success().contains(r"the run fails if any is left:\ncode")
    );
    machine.call(&["apply", "two"]).refused(1, "has conflict markers: code");

    run(&machine, "", &["--resume=two"]).failure(1, "conflict");
    run(&machine, "sed -i '/^[<=>]/d' code", &["--resume=two", "--apply"]).success();
    assert!(machine.read("repo/code").starts_with("user\nagent\n2\n"));
}

#[test]
fn apply_says_when_it_makes_another_tree_than_the_one_that_was_checked() {
    let machine = machine();
    machine.write("repo/uncommitted", "");
    run(&machine, "touch made", &["--run-id=r", "--check=test -e uncommitted"]).success();
    assert_eq!(apply(&machine, &["r", "--branch=b"])["checked"], false);
    assert_eq!(apply(&machine, &["r"])["checked"], true);
    machine.write("repo/README", "moved on");
    let again = machine.call(&["apply", "r", "--json"]);
    assert!(again.stderr.contains("not checked"), "{again:?}");
    assert_eq!(again.json()["checked"], false);

    run(&machine, "touch other", &["--check=false"]).failure(1, "check_failed");
    assert_eq!(apply(&machine, &["last"])["checked"], false);
    assert_eq!(run(&machine, "touch third", &["--check=true", "--apply"]).json()["checked"], true);
}

#[test]
fn a_tree_that_a_step_rewrote_is_not_the_one_that_was_checked() {
    let checked = |args: &[&str]| {
        run(&machine(), "echo bad > new", &[args, &["--apply"]].concat()).json()["checked"].clone()
    };
    assert_eq!(checked(&["--check=echo good > new"]), false);
    assert_eq!(checked(&["--check=rm code"]), false);
    assert_eq!(checked(&["--setup=echo more >> code", "--check=true"]), false);
    assert_eq!(checked(&["--setup=touch built", "--check=touch code coverage"]), true);
}

#[test]
fn a_run_does_not_apply_to_another_branch_than_it_began_on() {
    let machine = machine();
    let child =
        machine.scripted(&format!("touch made; {WAIT}"), &["--apply", "--run-id=r", "Go"]).spawn();
    machine.wait_for_process("sleep 0.05");
    machine.git("switch -qc release");
    go(&machine);
    let refused = wait(child.unwrap()).failure(1, "conflict");
    let message = refused["error_message"].as_str().unwrap();
    assert!(
        message.contains("began on main, and release") && message.contains("`sandlease apply r`"),
        "{message}"
    );
    assert!(!machine.path("repo/made").exists());
    machine.git("switch -q main");
    assert_eq!(changed_paths(&apply(&machine, &["r"])), ["made"]);
}

#[test]
fn a_live_runs_changes_are_neither_applied_nor_removed() {
    let machine = machine();
    let child = machine.scripted("touch made", &["--check", WAIT, "--run-id=r", "Go"]).spawn();
    machine.wait_for_process("sleep 0.05");
    for command in [&["apply", "r"][..], &["apply", "r", "--branch=b"], &["rm", "--changes", "r"]] {
        machine.call(command).refused(1, "still at work");
    }
    assert!(machine.call(&["diff", "r"]).success().contains("made"));
    go(&machine);
    wait(child.unwrap()).success();
    assert_eq!(changed_paths(&apply(&machine, &["r"])), ["made"]);
}

#[test]
fn in_a_repository_last_is_that_repositorys() {
    let machine = machine();
    sh(&machine, "git init -q ../other; git init -q nested; mkdir part");
    let in_other =
        |args: &[&str]| finish(machine.sandlease(args).current_dir(machine.path("other")));
    machine.call(&["exec", "--workspace=part", "touch", "ours"]).success();
    in_other(&["apply", "last"]).refused(2, "no run of");
    in_other(&["exec", "touch", "theirs"]).success();
    machine.call(&["exec", "--workspace=nested", "touch", "nested"]).success();
    assert_eq!(changed_paths(&apply(&machine, &["last"])), ["ours"]);
    assert!(!machine.path("other/theirs").exists());
    let table = machine.call(&["runs"]).success();
    assert!(table.lines().nth(2).unwrap().contains(" other "), "{table}");
}

#[test]
fn only_a_generated_id_is_named_by_its_start() {
    let machine = machine();
    for id in ["issue-120", "abcdef0123456789"] {
        machine.call(&["exec", "--run-id", id, "touch", "made"]).success();
        let start = &id[..id.len() - 1];
        machine.call(&["apply", start]).refused(2, start);
        machine.call(&["rm", "--changes", start]).refused(2, start);
    }
    let id = run(&machine, "touch made", &[]).json()["id"].as_str().unwrap().to_owned();
    machine.call(&["apply", &id[..2]]).refused(2, &id[..2]);
    assert_eq!(apply(&machine, &[&id[..8]])["run_id"], id);
}

#[test]
fn edits_to_installed_packages_are_named_and_stop_an_apply_unless_a_lock_file_changed() {
    let machine = machine();
    machine.write("repo/.gitignore", "node_modules\n");
    for file in
        ["dep/index.js", "dep/gone.js", "dep/same.js", "set-up/a.js", "set-up/b.js", ".cache/x"]
    {
        machine.write(&format!("repo/node_modules/{file}"), "given\n");
    }
    let setup = "--setup=cd node_modules/set-up; echo other > a.js; rm b.js";
    let harmless = "touch made; cd node_modules; touch dep/new.js dep/same.js set-up/c.js; echo 1 > .cache/x; cd ..";
    assert_eq!(run(&machine, harmless, &[setup, "--apply"]).json()["left_behind"], json!([]));

    let edit = "touch more; echo patched > node_modules/dep/index.js; rm node_modules/dep/gone.js";
    let refused = run(&machine, edit, &["--check=true", "--check-retries=1", "--apply"])
        .failure(1, "conflict");
    assert_eq!(
        refused["left_behind"],
        json!(["node_modules/dep/gone.js", "node_modules/dep/index.js"])
    );
    assert_eq!(apply(&machine, &["last"])["checked"], false);
    let elsewhere = format!("{edit}; mkdir web; touch web/package-lock.json");
    run(&machine, &elsewhere, &["--apply"]).failure(1, "conflict");

    let reused = ["--check=true", "--apply", "--reuse=key"];
    let locked = run(&machine, &format!("{edit}; touch package-lock.json"), &reused);
    assert_eq!(locked.json()["checked"], true);
    assert_eq!(run(&machine, "touch later", &reused).json()["checked"], true);
    run(&machine, "echo patched > node_modules/dep/same.js", &reused).failure(1, "conflict");
}

#[test]
fn a_set_whose_base_was_amended_and_pruned_is_applied_and_resumed_without_its_commits() {
    let machine = machine();
    run(&machine, "sed -i 1s/.*/agent/ code; git commit -qam work", &["--run-id=r"]).success();
    sh(
        &machine,
        "echo mine > mine; git add .; git commit -q --amend -m amended; git reflog expire --expire=now --all; git gc -q --prune=now",
    );
    let resumed = run(&machine, "", &["--resume=r"]).json();
    assert_eq!(
        (changed_paths(&resumed), &resumed["merge"]["lost_commits"]),
        (vec!["code"], &json!(true))
    );
    assert_eq!(apply(&machine, &["r", "--branch=b"])["lost_commits"], true);
    assert_eq!(sh(&machine, "git show b:mine; git show b:code | head -1"), "mine\nagent\n");
    assert!(machine.call(&["apply", "r"]).stderr.contains("commits are left out"));
    assert!(machine.read("repo/code").starts_with("agent\n"));
}

#[test]
fn an_apply_that_was_killed_shows_as_partly_done_until_it_is_finished() {
    let machine = machine();
    // Git is asked for the branch once the files are in place.
    machine.script(
        "slow/git",
        "case $* in *update-ref*) kill -KILL $PPID; exit 1;; esac; exec /usr/bin/git \"$@\"",
    );
    run(&machine, "touch made; git add .; git commit -qm work", &["--run-id=r"]).success();
    let path = format!("{}:/usr/bin:/bin", machine.path("slow").display());
    assert_eq!(finish(machine.sandlease(&["apply", "r"]).env("PATH", path)).code, None);
    let state = || {
        let shown = machine.call(&["show", "r", "--json"]).json();
        json!([shown["applied"], shown["partly_applied"]])
    };
    assert_eq!(state(), json!([false, true]));
    assert!(machine.call(&["show", "r"]).success().contains("partly applied"));
    apply(&machine, &["r"]);
    assert_eq!(state(), json!([true, false]));
}

#[test]
fn a_workspace_whose_path_is_not_utf8_is_resumed() {
    let machine = machine();
    let folder = machine.path("").join(OsStr::from_bytes(b"caf\xe9"));
    std::fs::rename(machine.path("repo"), &folder).unwrap();
    finish(machine.scripted("touch one", &["Go"]).current_dir(&folder)).success();
    finish(machine.scripted("cp one two", &["--resume=last", "--apply"]).current_dir(&folder))
        .success();
    assert!(folder.join("two").exists());
}

#[test]
fn held_changes_go_beside_the_patch() {
    let machine = machine();
    let work = "echo run > .envrc; echo x > made";
    run(&machine, work, &["--patch=../p"]).failure(1, "held");
    let files = |patch| {
        machine.read(patch).lines().filter(|it| it.starts_with("+++")).collect::<Vec<_>>().join(" ")
    };
    assert_eq!([files("p"), files("p.held")], ["+++ b/made", "+++ b/.envrc"]);
    assert!(machine.call(&["diff", "last"]).success().contains(".envrc"));
    let exec = machine.call(&["exec", "--patch=../p", "sh", "-c", work]);
    assert!(exec.code == Some(0) && exec.stderr.contains("p.held"), "{exec:?}");

    run(&machine, work, &["--patch=../p", "--include-held"]).success();
    assert_eq!(files("p"), "+++ b/.envrc +++ b/made");
    assert!(!machine.path("p.held").exists());
}
