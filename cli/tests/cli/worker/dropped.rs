//! What Paperclip's export leaves behind.

use super::pages::started;
use super::*;

const COMMIT: &str = "git -c user.name=a -c user.email=a@a.test commit -qm A";

fn with_vendor() -> Machine {
    let machine = Machine::new();
    for path in ["vendor/lib.js", "web/dist/old.js"] {
        machine.write(&format!("repo/{path}"), "one\n");
    }
    machine.write("repo/.gitignore", "out\n");
    machine.git("add .");
    machine.git("commit -qm Vendor");
    machine
}

/// Uploads the repository as Paperclip does, runs `work`, and gives the receipt and the comment.
fn run(machine: &Machine, work: &str) -> (Worker, Value, String) {
    let mut worker = started(machine, json!({}));
    let asked = json!({"runId": "r1", "agentId": "a1", "issueId": "i1"});
    let lease = worker.call("environmentAcquireLease", &asked);
    let workspace = json!({"localPath": machine.path("repo")});
    worker.call("environmentRealizeWorkspace", &json!({"lease": lease, "workspace": workspace}));
    let pack = "mkdir ../up; git clone -q --depth 1 file://$PWD ../up; tar cC ../up . | base64 -w0";
    let files = finish(machine.command("sh").args(["-c", pack])).success();
    let more = json!({"stdin": files, "env": {"PAPERCLIP_RUN_ID": "r1"}});
    let command = merged(shell(&lease, &format!("set -e; base64 -d | tar x; {work}")), &more);
    assert_eq!(worker.call("environmentExecute", &command)["exitCode"], 0);
    let state = worker.end("Release", &lease);
    let comment = worker.asked["issues.createComment"]["body"].as_str().unwrap_or_default().into();
    (worker, state, comment)
}

fn wait_for_the_set(machine: &Machine) {
    wait_until("the set", || !machine.path("state/changes/r1-dropped.patch").exists());
    machine.assert_nothing_is_left();
}

#[test]
fn it_is_saved_as_a_change_set_and_named_on_the_issue() {
    let machine = with_vendor();
    let work = format!(
        "echo 2 > vendor/lib.js; echo new > vendor/committed; git add vendor; {COMMIT}
        echo 1 > vendor/lib.js; rm web/dist/old.js; printf 'a\\0' > 'web/dist/n ew'
        mkdir -p out node_modules .paperclip-runtime/build
        touch out/a out/forced node_modules/b .paperclip-runtime/build/c other; git add -f out/forced"
    );
    let (_worker, state, comment) = run(&machine, &work);
    assert!(state == "destroyed" && comment.contains("`sandlease apply r1-dropped`"), "{comment}");
    wait_for_the_set(&machine);

    machine.write("repo/vendor/lib.js", "the user's own");
    assert!(machine.call(&["apply", "r1-dropped"]).stderr.contains("changed here"));
    machine.git("checkout vendor");
    machine.call(&["apply", "r1-dropped", "--include-held"]).success();
    assert_eq!(machine.read("repo/vendor/lib.js"), "1\n");
    assert_eq!(
        machine.git("status --short --ignored -uall"),
        " M vendor/lib.js\n D web/dist/old.js\n?? vendor/committed\n?? \"web/dist/n ew\"\n!! out/forced\n"
    );
}

#[test]
fn nothing_is_said_if_there_is_none() {
    let (_, state, comment) = run(&with_vendor(), "echo 1 > other");
    assert!(state == "destroyed" && comment.is_empty(), "{comment}");
}

#[test]
fn it_is_saved_outside_a_repository_too() {
    let machine = Machine::new();
    std::fs::remove_dir_all(machine.path("repo/.git")).unwrap();
    let _worker = run(&machine, "mkdir dist; echo hi > dist/site.html");
    wait_for_the_set(&machine);
    machine.call(&["apply", "r1-dropped"]).success();
    assert_eq!(machine.read("repo/dist/site.html"), "hi\n");
}

#[test]
fn it_stays_a_patch_if_no_set_can_be_made() {
    let machine = with_vendor();
    // The host never gets this commit.
    let (_worker, _, comment) =
        run(&machine, &format!("{COMMIT} --amend; echo kept > vendor/lib.js"));
    wait_until("the failure", || machine.read("log").contains("stays a patch"));
    machine.call(&["diff", "r1-dropped"]).refused(2, "no changes");
    machine.git(comment.rsplit_once("`git ").unwrap().1.trim_end_matches(['`', '.']));
    assert_eq!(machine.read("repo/vendor/lib.js"), "kept\n");
}

#[test]
fn the_sandbox_is_kept_if_no_patch_can_be_taken() {
    let machine = with_vendor();
    let (_, state, comment) = run(&machine, "echo kept > vendor/lib.js; echo broken > .git/index");
    assert!(state == "stopped" && comment.contains("`sandlease diff r1`"), "{comment}");
    assert!(machine.call(&["diff", "r1"]).success().contains("+kept"));
}
