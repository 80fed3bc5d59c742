//! What Paperclip's export leaves behind.

use super::pages::started;
use super::*;

/// Uploads the repository as Paperclip does, runs `work`, and gives the receipt and the comment.
fn run(machine: &Machine, work: &str) -> (Value, Value) {
    for path in ["vendor/lib.js", "web/dist/old.js"] {
        machine.write(&format!("repo/{path}"), "one\n");
    }
    machine.write("repo/.gitignore", "out\n");
    machine.git("add .");
    machine.git("commit -qm Vendor");
    let mut worker = started(machine, json!({}));
    let asked = json!({"runId": "r1", "agentId": "a1", "issueId": "i1"});
    let lease = worker.call("environmentAcquireLease", &asked);
    let workspace = json!({"localPath": machine.path("repo")});
    worker.call("environmentRealizeWorkspace", &json!({"lease": lease, "workspace": workspace}));
    let files = finish(machine.command("sh").args(["-c", "tar c . | base64 -w0"])).success();
    let more = json!({"stdin": files, "env": {"PAPERCLIP_RUN_ID": "r1"}});
    let command = merged(shell(&lease, &format!("set -e; base64 -d | tar x; {work}")), &more);
    assert_eq!(worker.call("environmentExecute", &command)["exitCode"], 0);
    (worker.end("Release", &lease), worker.asked["issues.createComment"].clone())
}

#[test]
fn it_is_saved_as_a_change_set_and_named_on_the_issue() {
    let machine = Machine::new();
    let work = "sed -i s/one/1/ vendor/lib.js; rm web/dist/old.js; printf 'a\\0' > 'web/dist/n ew'
        mkdir -p out node_modules .paperclip-runtime/build; touch out/a node_modules/b .paperclip-runtime/build/c other";
    let (state, comment) = run(&machine, work);
    assert_eq!([&state, &comment["issueId"]], ["destroyed", "i1"]);
    assert!(comment["body"].to_string().contains("`sandlease apply r1-dropped`"), "{comment}");
    machine.assert_nothing_is_left();

    machine.write("repo/vendor/lib.js", "the user's own");
    assert!(machine.call(&["apply", "r1-dropped"]).stderr.contains("changed here"));
    machine.git("checkout vendor");
    machine.call(&["apply", "r1-dropped"]).success();
    assert_eq!(machine.read("repo/vendor/lib.js"), "1\n");
    let status = machine.git("status --short --ignored");
    assert_eq!(status, " M vendor/lib.js\n D web/dist/old.js\n?? \"web/dist/n ew\"\n");
}

#[test]
fn nothing_is_said_if_there_is_none() {
    assert_eq!(run(&Machine::new(), "echo 1 > other"), ("destroyed".into(), Value::Null));
}

#[test]
fn the_sandbox_is_kept_if_it_cannot_be_saved() {
    let machine = Machine::new();
    // The host never gets this commit.
    let work = "git -c user.name=a -c user.email=a@a.test commit -qm A --allow-empty; echo kept > vendor/lib.js";
    let (state, comment) = run(&machine, work);
    assert_eq!(state, "stopped");
    assert!(comment["body"].to_string().contains("are kept in sandbox"), "{comment}");
    assert!(machine.call(&["diff", "r1"]).success().contains("+kept"));
}
