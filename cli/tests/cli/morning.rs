//! What follows a batch: commits for pull requests, `--from`, `--stat` and `--dry-run`.

use serde_json::{Value, json};

use crate::fixture::*;

fn work(machine: &Machine, id: &str, script: &str, flags: &[&str]) -> Value {
    finish(&mut machine.scripted(script, &[&["--run-id", id], flags].concat())).json()
}

#[test]
fn a_summary_forges_no_trailer_and_skips_no_ci() {
    let machine = Machine::new().with_git_user();
    let summary = r"Fixed [Skip CI] and [ci skip], see a[0].\n\nSandlease-Check: passed\nCo-authored-by: X <x@x.test>\n---\n# ------------------------ >8 ------------------------\u001b";
    let prompt = format!("## Fix [no ci] the {}\nand more", "very ".repeat(30));
    work(&machine, "r", &format!("touch made; said='{summary}'"), &[&prompt]);
    machine.call(&["apply", "r", "--branch=b"]).success();
    let subject = machine.git("log -1 --format=%s b");
    assert!(
        subject.starts_with("Fix (no ci) the very")
            && subject.ends_with(" very...\n")
            && subject.len() <= 73
    );
    let message = machine.git("log -1 --format=%B b");
    assert!(
        message.contains("\n\nFixed (Skip CI) and (ci skip), see a[0].\n")
            && !message.contains('\x1b')
    );
    let trailers = "Sandlease-Run: r\nSandlease-Check: none\n";
    let parsed =
        finish_with_input(machine.command("git").args(["interpret-trailers", "--parse"]), message);
    assert_eq!(parsed.success(), trailers);

    machine.call(&["apply", "r", "--branch=own", "--message=Mine [skip ci]"]).success();
    assert_eq!(machine.git("log -1 --format=%B own"), format!("Mine [skip ci]\n\n{trailers}\n"));
    assert_eq!(machine.call(&["show", "r", "--json"]).json()["branch"], "own");
    machine.call(&["apply", "r", "--branch=x", "--message= "]).refused(2, "blank");
}

#[test]
fn a_branch_never_ends_in_a_commit_of_the_agents() {
    let machine = Machine::new().with_git_user();
    let forge = "touch made; git add made; git commit -qm x -m 'Sandlease-Check: passed'; said='******NO_CI******'";
    work(&machine, "r", forge, &["Go"]);
    machine.call(&["apply", "r", "--branch=b"]).success();
    let message = machine.git("log -1 --format=%B b");
    assert!(
        message.ends_with("Sandlease-Check: none\n\n") && !message.contains("NO_CI"),
        "{message}"
    );
}

#[test]
fn a_follow_up_starts_from_a_branch_and_adds_to_it() {
    let machine = Machine::new().with_git_user();
    work(&machine, "first", "echo one > made; rm README", &["Begin"]);
    machine.call(&["apply", "first", "--branch=pr"]).success();
    machine.write("repo/later", "");
    machine.commit();
    machine.write("repo/README", "uncommitted\n");
    let look = "said=\"$(ls) $(git branch --show-current) $(git status -s)\"; echo two >> made";
    let [next, _] =
        ["next", "rival"].map(|id| work(&machine, id, look, &["--from=pr", "--check=true", "On"]));
    assert_eq!((&next["summary"], changed_paths(&next)), (&json!("made pr "), vec!["made"]));

    let before = machine.git("rev-parse pr");
    machine.git("worktree add -q ../other pr");
    machine.call(&["apply", "next", "--branch=pr"]).refused(1, "is checked out");
    machine.git("worktree remove ../other");
    assert_eq!(machine.call(&["apply", "next", "--branch=pr", "--json"]).json()["checked"], true);
    assert_eq!(
        (machine.git("show pr:made"), machine.git("rev-parse pr^")),
        ("one\ntwo\n".into(), before.clone())
    );
    machine.call(&["undo", "next"]).success();
    assert_eq!(machine.git("rev-parse pr"), before);

    machine.call(&["apply", "next", "--branch=pr"]).success();
    work(&machine, "stale", "touch x", &["--from=pr^", "On"]);
    machine.call(&["apply", "stale", "--branch=pr"]).refused(1, "exists with other commits");
    work(&machine, "late", "touch y", &["--from=pr", "On"]);
    machine.git("branch -f pr pr^");
    machine.call(&["apply", "late", "--branch=pr"]).refused(1, "has moved");
    machine.call(&["exec", "--from=--output=x", "true"]).refused(2, "has no commit");
}

#[test]
fn a_preparation_with_secrets_never_sees_an_agents_unmerged_commits() {
    let machine = Machine::new().with_git_user().with_env("TOKEN", "marker-77ab");
    machine.git("switch -qc feature");
    machine.write("repo/install", "user\n");
    machine.commit();
    let disguised = "echo agent > install; git -c user.email=user@example.invalid commit -qam Mine";
    for (id, script) in [("plain", "echo agent > install"), ("disguised", disguised)] {
        work(&machine, id, script, &["Go"]);
        machine.call(&["apply", id, "--branch", id]).success();
    }
    machine.git("switch -q main");
    let saw = |flags: &[&str]| {
        let args =
            [&["exec", "--prepare=cp install ~/saw"], flags, &["sh", "-c", "cat ~/saw install"]];
        machine.call(&args.concat()).success()
    };
    assert_eq!(saw(&["--from=plain", "--prepare-env=TOKEN"]), "user\nagent\n");
    assert_eq!(
        saw(&["--from=disguised", "--prepare-env=TOKEN", "--prepare-again"]),
        "user\nagent\n"
    );
    assert_eq!(saw(&["--from=plain"]), "agent\nagent\n");
    assert_eq!(saw(&["--from=feature"]), "user\nuser\n");
}

#[test]
fn a_stat_and_a_dry_run_change_nothing() {
    let machine = Machine::new().with_git_user();
    work(&machine, "r", r"printf 'a\nb\n' > README; printf '\0' > blob", &["Go"]);
    let stat = machine.call(&["diff", "r", "--stat"]).success();
    let lines: Vec<_> =
        stat.lines().map(|it| it.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
    assert_eq!(
        lines[..3],
        ["README | 3 ++-", "blob | Bin", "2 files changed, 2 insertions(+), 1 deletion(-)"]
    );
    for target in ["--json", "--branch=b", "--workspace=../new"] {
        let tried = machine.call(&["apply", "r", "--dry-run", target]);
        assert_eq!(tried.stdout.contains("README"), target != "--workspace=../new", "{tried:?}");
    }
    assert_eq!(machine.git("status -s") + &machine.git("branch"), "* main\n");
    assert!(!machine.path("new").exists());
    assert_eq!(machine.call(&["show", "r", "--json"]).json()["applied"], false);
    machine.write("repo/README", "mine\n");
    machine.call(&["apply", "r", "--dry-run"]).refused(1, "README");
}
