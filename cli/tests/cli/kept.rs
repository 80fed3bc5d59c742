//! No work is lost to a limit, a signal, a full disk, a move or an upgrade.

use std::fs;
use std::process::{Child, Command};

use rustix::process::{Pid, Signal, kill_process};
use sandlease::testing::{Reply, ScriptedModel};
use serde_json::json;

use crate::fixture::*;

const TOO_LARGE: &str = "echo work > small; truncate -s 3G huge";

fn sh(machine: &Machine, script: &str) -> Command {
    let mut command = machine.command("sh");
    command.args(["-ec", &format!(r#"sandlease() {{ "$0" "$@"; }}; {script}"#)]);
    command.arg(env!("CARGO_BIN_EXE_sandlease")).env("SANDLEASE_STATE_DIR", machine.path("state"));
    command
}

fn changes_of(machine: &Machine, run: &str) -> String {
    changed_paths(&machine.call(&["diff", run, "--json"]).json()).join(" ")
}

#[test]
fn an_incomplete_run_applies_nothing_and_its_message_gives_a_command_that_works() {
    for reuse in [&[][..], &["--reuse", "k"]] {
        let machine = Machine::new();
        let args = [reuse, &["--apply", "--run-id", "it's", "Go"]].concat();
        let report = finish(&mut machine.scripted(TOO_LARGE, &args)).failure(1, "incomplete");
        assert_eq!(changed_paths(&report), ["small"]);
        assert!(!machine.path("repo/small").exists());
        assert!(machine.call(&["diff", "--json"]).json()[0]["sandbox"].is_string());

        let message = report["error_message"].as_str().unwrap();
        let fix = message.split('`').find(|it| it.ends_with("CMD")).unwrap();
        finish(&mut sh(&machine, &format!("cd; {}", fix.replace("CMD", "truncate -s 1 huge"))))
            .success();
        assert_eq!(changes_of(&machine, "it's"), "huge small");
        assert_eq!(machine.leases().len(), reuse.len() / 2);
        machine.call(&["exec", "--run-id", "it's", "true"]).refused(2, "another id");
    }
}

#[test]
fn another_failure_keeps_its_kind_and_no_limit_fetches_again() {
    let machine = Machine::new();
    let claude = machine.claude_script(&format!("{TOO_LARGE}; exit 1"));
    let model = ScriptedModel::start([]).unwrap();
    let failed = finish(&mut machine.agent_of(&claude, &model, &["--run-id", "r", "Go"]));
    let message = failed.failure(1, "startup")["error_message"].to_string();
    assert!(message.contains("sandlease diff r --no-limit"), "{message}");

    // Shrunk from outside, so that the test need not copy gigabytes.
    let sandbox = machine.sandbox_folders().remove(0);
    machine.write(&format!("state/sandboxes/{sandbox}/workspace/huge"), "");
    assert_eq!(changes_of(&machine, "r"), "small");
    machine.call(&["diff", "r", "--no-limit"]).success();
    assert_eq!(changes_of(&machine, "r"), "huge small");
    machine.assert_nothing_is_left();
}

#[test]
fn clean_starts_from_head_and_new_ignored_paths_are_named() {
    let machine = Machine::new();
    machine.write("repo/.gitignore", "*.log\n");
    machine.commit();
    machine.write("repo/README", "uncommitted\n");
    let script = "cat README; touch out.log new";
    let done = machine.call(&["exec", "--clean", "--run-id", "r", "sh", "-c", script]);
    assert!(done.stderr.contains(r#"left behind: "out.log""#), "{done:?}");
    assert_eq!(done.success(), "hello\n");
    assert_eq!(machine.call(&["diff", "r", "--json"]).json()["left_behind"], json!(["out.log"]));
}

fn start_working(machine: &Machine, model: &ScriptedModel, drain: &str) -> Child {
    let child = machine.agent(model, &["--run-id", "r", "--drain", drain, "Go"]).spawn().unwrap();
    machine.wait_for_process("sleep 600");
    child
}

fn busy_model() -> ScriptedModel {
    ScriptedModel::start([Reply::bash("touch work; sleep 600"), Reply::stall()]).unwrap()
}

#[test]
fn sighup_winds_run_and_exec_down_with_nobody_to_write_to() {
    let (machine, model) = (Machine::new(), busy_model());
    let exec = ["exec", "--run-id", "e", "sh", "-c", "touch work; sleep 601"];
    let exec = machine.sandlease(&exec).spawn().unwrap();
    machine.wait_for_process("sleep 601");
    for (run, mut child) in [("e", exec), ("r", start_working(&machine, &model, "1ms"))] {
        drop((child.stdout.take(), child.stderr.take()));
        while child.try_wait().unwrap().is_none() {
            signal(&child, Signal::HUP);
            std::thread::sleep(std::time::Duration::from_millis(20));
        }
        assert!(machine.leases().iter().all(|lease| lease["run_id"] != run));
        assert_eq!(changes_of(&machine, run), "work");
    }
    machine.assert_nothing_is_left();
}

#[test]
fn nohup_is_honoured() {
    let machine = Machine::new();
    let child = sh(&machine, r#"exec nohup "$0" exec sleep 600"#).spawn().unwrap();
    machine.wait_for_process("sleep 600");
    let status = fs::read_to_string(format!("/proc/{}/status", child.id())).unwrap();
    let ignored = status.lines().find_map(|line| line.strip_prefix("SigIgn:\t")).unwrap();
    assert_eq!(u64::from_str_radix(ignored, 16).unwrap() & 1, 1);
    signal(&child, Signal::TERM);
    wait(child);
}

fn process_tree(pid: &str) -> Vec<Pid> {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let children: String =
        threads.filter_map(|it| fs::read_to_string(it.path().join("children")).ok()).collect();
    let own = Pid::from_raw(pid.parse().unwrap());
    own.into_iter().chain(children.split_whitespace().flat_map(process_tree)).collect()
}

#[test]
fn sigterm_to_the_whole_process_tree_interrupts_and_saves() {
    let (machine, model) = (Machine::new(), busy_model());
    let child = start_working(&machine, &model, "10m");
    let tree = process_tree(&child.id().to_string());
    assert!(tree.len() > 4, "{tree:?}");
    for pid in tree {
        let _ = kill_process(pid, Signal::TERM);
    }
    assert_eq!(changed_paths(&wait(child).failure(1, "interrupted")), ["work"]);
    machine.assert_nothing_is_left();
}

#[test]
fn a_killed_runs_work_is_listed() {
    let machine = Machine::new();
    let child = machine.scripted("touch work; sleep 600", &["--run-id=r", "Go"]).spawn().unwrap();
    machine.wait_for_process("sleep 600");
    signal(&child, Signal::KILL);
    wait(child);
    let sandbox = machine.sandbox_folders().remove(0);
    let listed = machine.call(&["diff", "--json"]).json();
    assert_eq!(listed, json!([{"id": "r", "saved_at": null, "sandbox": sandbox}]));
}

#[test]
fn a_state_folder_that_is_moved_during_a_run_loses_nothing() {
    for is_made_anew in [false, true] {
        let machine = Machine::new();
        let mut exec = machine.sandlease(&["exec", "--run-id", "r", "sh", "-c", "cat > work"]);
        let child = exec.stdin(std::process::Stdio::piped()).spawn().unwrap();
        machine.wait_for_process("cat");
        fs::rename(machine.path("state"), machine.path("moved")).unwrap();
        if is_made_anew {
            machine.call(&["gc"]).success();
        }
        wait(child).refused(3, "was moved");
        assert_eq!(machine.path("state").exists(), is_made_anew);
        let mut diff = machine.sandlease(&["diff", "r", "--json"]);
        let diff = finish(diff.env("SANDLEASE_STATE_DIR", machine.path("moved")));
        assert_eq!(changed_paths(&diff.json()), ["work"]);
    }
}

/// Runs a script with the state folder on a disk of 16 MiB.
fn on_a_small_disk(machine: &Machine, script: &str) -> Finished {
    on_a_disk_of(16, machine, script)
}

fn on_a_disk_of(mib: u32, machine: &Machine, script: &str) -> Finished {
    let user = if rustix::process::geteuid().is_root() { "" } else { "--map-root-user" };
    let mount = format!("mkdir ../state; mount -t tmpfs -o size={mib}m tmpfs ../state");
    let mut command = sh(machine, &format!(r#"unshare {user} --mount sh -ec "$SCRIPT" "$0""#));
    finish(command.env("SCRIPT", format!("{mount}; {script}")))
}

#[test]
fn on_a_full_disk_rm_and_gc_free_space() {
    let script = r#"
        "$0" exec --run-id saved --reuse k sh -c 'head -c 1M /dev/urandom > made'
        "$0" exec sh -c 'head -c 1M /dev/urandom > ~/made; echo; sleep 600' > ../begun &
        until [ -s ../begun ]; do sleep 0.02; done; kill -KILL $!; wait
        free() { stat -f -c %a ../state; }
        for call in "rm k" "rm --changes saved" "rm $("$0" ls | awk '/holder gone/ { print $1 }')" gc; do
            if [ "$call" = gc ]; then
                rm ../state/filler ../begun; cd
                "$0" exec sh -c 'head -c 1M /dev/urandom > made; echo; sleep 600' > ../begun &
                until [ -s ../begun ]; do sleep 0.02; done; kill -KILL $!; wait
                [ "$(stat -c %s ../state/ballast)" = 1048576 ]
            fi
            cat /dev/zero >> ../state/filler 2> /dev/null || [ "$(free)" = 0 ]
            if "$0" exec true; then exit 9; fi
            "$0" $call
            [ "$(free)" -gt 200 ]
        done"#;
    let finished = on_a_small_disk(&Machine::new(), script);
    assert_eq!(finished.stderr.matches(r#"state are "filler""#).count(), 4, "{finished:#?}");
    finished.success();
}

#[test]
fn a_sandbox_that_fills_the_disk_keeps_its_edits_and_ends_no_other() {
    let script = r#"
        mkfifo ../hold
        "$0" exec sh -c 'echo; cat' < ../hold > ../begun & exec 3> ../hold
        until [ -s ../begun ]; do sleep 0.02; done
        if "$0" exec --run-id loud sh -c 'echo fix > README; yes > log'; then exit 9; fi
        # The other looks at the disk a few times a second.
        sleep 2; exec 3>&-; wait $!
        "$0" diff loud | grep -x +fix"#;
    assert_eq!(on_a_disk_of(300, &Machine::new(), script).success(), "+fix\n");
}

#[test]
fn a_copy_that_does_not_fit_removes_itself_and_names_what_is_large() {
    // Too large for the host's own copy, and then only for the sandbox's.
    for mib in [20, 9] {
        let machine = Machine::new();
        let script = format!(
            r#"head -c {mib}M /dev/urandom > data.bin; "$0" exec --reuse k true || echo $?
            "$0" ls --json; find ../state/sandboxes -mindepth 1; find ../state/changes -name records -prune -o -type f -print"#
        );
        let finished = on_a_small_disk(&machine, &script);
        assert!(finished.stderr.contains(&format!(r#""data.bin" ({mib}.0 MiB)"#)), "{finished:#?}");
        assert_eq!(finished.success(), "3\n[]\n");
    }
}

#[test]
fn what_an_earlier_version_stored_still_opens_and_applies() {
    let machine = Machine::new();
    machine.unpack("state-0e2afee.tar.gz");

    let listed = machine.call(&["runs", "--since=100years", "--json"]).json();
    let saved = listed.as_array().unwrap().iter().find(|it| it["id"] == "saved").unwrap();
    assert_eq!((&saved["status"], &saved["cost_usd"]), (&json!("unknown"), &json!(null)));
    assert_eq!(changed_paths(saved), ["README", "saved"]);
    assert_eq!(saved["workspace"], json!(machine.path("repo").canonicalize().unwrap()));
    assert_eq!(machine.call(&["runs", "--json"]).json(), listed);
    assert_eq!(machine.call(&["show", "saved", "--json"]).json(), *saved);
    assert!(!machine.path("state/changes/records").exists());

    machine.call(&["gc"]).success();
    assert_eq!(machine.sandbox_folders().len(), 2);
    let again = "cat parked ~/mine; git log --format=%s; echo again > again";
    let reused = machine.call(&["exec", "--reuse", "key", "--run-id", "again", "sh", "-c", again]);
    assert_eq!(reused.success(), "parked\nparked\nfirst\n");
    for run in ["saved", "parked", "kept", "expired", "again"] {
        assert!(machine.call(&["diff", run]).success().contains(&format!("+{run}\n")));
        machine.call(&["apply", run]).success();
        assert_eq!(machine.read(&format!("repo/{run}")), format!("{run}\n"));
    }
    assert_eq!(machine.read("repo/README"), "hello\nedited\n");
    assert_eq!(machine.git("log --format=%s sandlease/saved"), "From the agent\nfirst\n");
}
