//! Leases across real processes that race, die and run out of disk.

use std::process::Command;

use rustix::process::Signal;
use sandlease::testing::ScriptedModel;

use crate::fixture::*;

/// `exec` with an empty workspace.
fn bare(machine: &Machine, flags: &[&str], script: &str) -> Command {
    let mut command = machine.sandlease(&[&["exec"], flags, &["--", "sh", "-ec", script]].concat());
    command.current_dir(machine.path("home"));
    command
}

fn field(machine: &Machine, name: &str) -> Vec<String> {
    let mut values: Vec<_> =
        machine.leases().iter().map(|it| it[name].as_str().unwrap().to_owned()).collect();
    values.sort();
    values
}

#[test]
fn two_hundred_killed_processes_leak_nothing_and_lose_nothing() {
    let machine = Machine::new();
    let keys = ["k0", "k1", "k2"];
    for key in keys {
        machine
            .call(&["exec", "--reuse", key, "--", "sh", "-c", "echo kept | tee mine ~/mine"])
            .success();
    }
    let edit = r#"echo edited > "$PAPERCLIP_RUN_ID"; echo '{"type":"assistant","message":{"content":"edited"}}'"#;
    let claude = machine.claude_script(&format!("setsid sleep 600 & {edit}; sleep 0.03"));
    let model = ScriptedModel::start([]).unwrap();
    let command = |number: usize| {
        let (run, key) = (format!("run{number}"), keys[number / 5 % 3]);
        match number % 5 {
            0 => bare(&machine, &[], "setsid sleep 600 &"),
            1 => machine.sandlease(&["exec", "--reuse", key, "true"]),
            2 => machine.agent_of(&claude, &model, &["--run-id", &run, "--reuse", key, "Go"]),
            3 => machine.agent_of(&claude, &model, &["--run-id", &run, "Go"]),
            _ if number % 25 == 4 => machine.sandlease(&["gc"]),
            _ => bare(&machine, &["--reuse", key], "true"),
        }
    };
    // Each kind is timed first, so that kills fall all over its life on any machine.
    let lives = [1000, 1001, 1002, 1003, 1009].map(|number| {
        let start = std::time::Instant::now();
        finish(&mut command(number));
        start.elapsed()
    });
    let (mut killed, mut edited, mut random) = (0, Vec::new(), 1_u32);
    for number in 0..2000 {
        random = random.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        let mut child = command(number).spawn().unwrap();
        std::thread::sleep(lives[number % 5].mul_f64(f64::from(random) / f64::from(u32::MAX)));
        child.kill().unwrap();
        let finished = wait(child);
        assert!(matches!(finished.code, None | Some(0 | 1)), "{number}: {finished:?}");
        killed += usize::from(finished.code.is_none());
        edited.extend(finished.stderr.contains("\nedited\n").then(|| format!("run{number}")));
        if killed == 200 {
            break;
        }
    }
    assert!(killed == 200 && !edited.is_empty(), "{killed} killed, {} after an edit", edited.len());

    machine.call(&["gc"]).success();
    assert_eq!(machine.processes(), [""; 0]);
    assert_eq!(machine.sandbox_folders(), field(&machine, "sandbox"));
    assert!(field(&machine, "state").iter().all(|state| state == "parked" || state == "kept"));
    for run in edited {
        let diff = machine.call(&["diff", &run]).success();
        assert!(diff.contains(&format!("+++ b/{run}\n@@ -0,0 +1 @@\n+edited")), "{run}: {diff}");
    }
    for key in keys {
        let files =
            machine.call(&["exec", "--reuse", key, "--", "sh", "-c", "cat README mine ~/mine"]);
        assert_eq!(files.success(), "hello\nkept\nkept\n");
    }
}

#[test]
fn thirty_two_processes_race_for_one_key_and_never_overlap() {
    let machine = Machine::new();
    let script =
        "mkdir busy; n=$(cat count || echo 0); sleep 0.02; echo $((n + 1)) | tee count; rmdir busy";
    let race = |_| bare(&machine, &["--reuse", "k", "--wait", "5m"], script).spawn().unwrap();
    let racers: Vec<_> = (0..32).map(race).collect();
    let mut counts: Vec<u32> =
        racers.into_iter().map(|it| wait(it).success().trim().parse().unwrap()).collect();
    counts.sort_unstable();
    assert_eq!(counts, Vec::from_iter(1..=32));
    assert_eq!(machine.sandbox_folders().len(), 1);
}

#[test]
fn stop_ends_work_in_another_process_and_keeps_the_files() {
    let machine = Machine::new();
    let flags = ["--run-id", "r", "--agent", "a", "--label", "team=x"];
    let child = bare(&machine, &flags, "echo kept > file; sleep 600").spawn().unwrap();
    machine.wait_for_process("sleep 600");
    for (filter, count) in [
        ("--agent=a", 1),
        ("--agent=b", 0),
        ("--issue=i", 0),
        ("--label=team", 1),
        ("--label=team=y", 0),
    ] {
        assert_eq!(
            machine.call(&["ls", "--json", filter]).json().as_array().unwrap().len(),
            count,
            "{filter}"
        );
    }
    machine.call(&["rm", "r"]).refused(3, "stop it first");
    machine.call(&["stop", "r"]).success();
    wait(child).refused(3, "stopped");
    assert_eq!((machine.processes(), field(&machine, "state")), (vec![], vec!["kept".to_owned()]));
    machine.call(&["exec", "--run-id", "r", "true"]).refused(2, "another workspace");
    assert_eq!(finish(&mut bare(&machine, &flags, "cat file")).success(), "kept\n");
    machine.call(&["rm", "r"]).success();
    machine.assert_nothing_is_left();
}

#[test]
fn a_stopped_run_is_interrupted_and_its_changes_are_saved() {
    let machine = Machine::new();
    let claude = machine.claude_script("touch begun; sleep 600");
    let model = ScriptedModel::start([]).unwrap();
    let child = machine
        .agent_of(&claude, &model, &["--run-id", "r", "--agent", "a", "Go"])
        .spawn()
        .unwrap();
    machine.wait_for_process("sleep 600");
    machine.call(&["stop", "r"]).success();
    assert_eq!(changed_paths(&wait(child).failure(1, "interrupted")), ["begun"]);
    machine.call(&["rm", "--agent", "a"]).success();
    machine.assert_nothing_is_left();
}

fn kill_a_holder(machine: &Machine) {
    let child = bare(machine, &[], "sleep 600").spawn().unwrap();
    machine.wait_for_process("sleep 600");
    signal(&child, Signal::KILL);
    wait(child);
}

#[test]
fn a_dry_run_changes_nothing() {
    let machine = Machine::new();
    kill_a_holder(&machine);
    assert!(machine.call(&["gc", "--dry-run"]).success().ends_with("would be destroyed\n"));
    assert!(machine.call(&["ls"]).success().contains("held (holder gone)"));
    assert_eq!(machine.call(&["gc", "--json"]).json()[0]["fate"], "destroyed");
    machine.assert_nothing_is_left();
}

/// Spoils a copy of the state folder on a small disk of its own. The copy is mounted over the
/// original, since a lease names the place of its sandbox.
fn assert_refused_and_intact(spoil: &str, saying: &str) {
    let machine = Machine::new();
    finish(&mut bare(&machine, &["--reuse", "k"], "echo kept > file")).success();
    kill_a_holder(&machine);
    let script = format!(
        r#"cd "$HOME/.."; cp -a state copy; mount -t tmpfs -o size=4m tmpfs state; cp -a copy/. state
        list() {{ find state/sandboxes | sort; }}; before=$(list)
        {spoil}
        for call in "exec true" "exec --reuse k true" gc "rm k"; do "$0" $call || echo $?; done
        [ "$before" = "$(list)" ] && cat state/sandboxes/*/workspace/file"#
    );
    let mut command = Command::new("unshare");
    if !rustix::process::geteuid().is_root() {
        command.arg("--map-root-user");
    }
    command.args(["--mount", "sh", "-ec", &script, env!("CARGO_BIN_EXE_sandlease")]);
    command.env_clear().env("PATH", "/usr/bin:/bin").env("HOME", machine.path("home"));
    let finished = finish(command.env("SANDLEASE_STATE_DIR", machine.path("state")));
    assert_eq!(finished.stderr.matches(saying).count(), 4, "{finished:#?}");
    assert_eq!(finished.success(), "3\n3\n3\n3\nkept\n");
}

#[test]
fn a_read_only_state_folder_deletes_nothing() {
    assert_refused_and_intact("mount -o remount,ro,bind state", "make the folder writable");
}

#[test]
fn a_damaged_store_deletes_nothing() {
    assert_refused_and_intact(
        "rm state/leases.db-*; yes | head -c 9000 > state/leases.db",
        "damaged",
    );
}

#[test]
fn a_damaged_log_deletes_nothing() {
    let spoil = "dd if=/dev/zero of=state/leases.db-wal bs=64 count=1 conv=notrunc status=none";
    assert_refused_and_intact(spoil, "damaged");
}

#[test]
fn an_emptied_store_deletes_nothing() {
    assert_refused_and_intact("rm state/leases.db-*; : > state/leases.db", "damaged");
}

#[test]
fn a_store_from_a_newer_version_deletes_nothing() {
    // The version is the four bytes at offset 60.
    let newer = r"rm state/leases.db-*; printf '\0\0\0\77' | dd of=state/leases.db bs=1 seek=60 conv=notrunc status=none";
    assert_refused_and_intact(newer, "upgrade sandlease");
}

#[test]
fn a_killed_runs_changes_survive_a_locked_workspace_a_moved_state_folder_and_the_next_holder() {
    let machine = Machine::new();
    let work = "echo work > new; chmod 600 .; cd /; sleep 600";
    let child = machine
        .sandlease(&["exec", "--reuse", "k", "--run-id", "r", "sh", "-c", work])
        .spawn()
        .unwrap();
    machine.wait_for_process("sleep 600");
    signal(&child, Signal::KILL);
    wait(child);
    std::fs::rename(machine.path("state"), machine.path("moved")).unwrap();
    let call =
        |mut command: Command| finish(command.env("SANDLEASE_STATE_DIR", machine.path("moved")));
    call(bare(&machine, &["--reuse", "k"], "rm README new")).success();
    assert_eq!(changed_paths(&call(machine.sandlease(&["diff", "r", "--json"])).json()), ["new"]);
}

#[test]
fn changes_that_cannot_come_out_keep_the_next_holder_out() {
    let machine = Machine::new();
    let exec =
        |run, script| machine.call(&["exec", "--reuse", "k", "--run-id", run, "sh", "-c", script]);
    exec("big", "echo work > small; truncate -s 3G one two").refused(1, "sandlease diff big");
    exec("next", "rm small").refused(3, "big");
    exec("big", "rm one two").success();
    assert_eq!(changed_paths(&machine.call(&["diff", "big", "--json"]).json()), ["small"]);
}
