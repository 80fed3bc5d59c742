//! Changes on their way from a real sandbox to the host.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use crate::fixture::*;

fn work(machine: &Machine, run: &str, script: &str) {
    machine.call(&["exec", "--run-id", run, "--", "sh", "-ec", script]).success();
}

#[test]
fn every_kind_of_change_comes_back() {
    let machine = Machine::new();
    for file in ["gone", "tool", "build/tracked"] {
        machine.write(&format!("repo/{file}"), "old\n");
    }
    machine.write("repo/.gitignore", "build\n");
    machine.commit();
    let head = machine.git("rev-parse HEAD");
    let script = r"echo more >> README; git commit -qam 'Say more'
        printf '\0\377\r\n' > binary; rm gone; chmod +x tool; ln -s README link
        echo new > build/tracked; touch build/ignored; mkdir vendor; echo new > vendor/lib";
    work(&machine, "r", script);
    let paths = ["README", "binary", "build/tracked", "gone", "link", "tool", "vendor/lib"];
    assert_eq!(changed_paths(&machine.call(&["apply", "r", "--json"]).json()), paths);

    assert_eq!(fs::read(machine.path("repo/binary")).unwrap(), b"\0\xff\r\n");
    assert!(!machine.path("repo/gone").exists());
    assert_ne!(machine.path("repo/tool").metadata().unwrap().permissions().mode() & 0o100, 0);
    assert_eq!(fs::read_link(machine.path("repo/link")).unwrap().as_os_str(), "README");
    assert_eq!(machine.read("repo/build/tracked") + &machine.read("repo/vendor/lib"), "new\nnew\n");
    assert_eq!(machine.git("log -1 --format=%s sandlease/r"), "Say more\n");
    assert_eq!(machine.git("rev-parse HEAD"), head);
    machine.assert_nothing_is_left();
}

#[test]
fn a_conflict_is_named_and_nothing_is_applied() {
    let machine = Machine::new();
    work(&machine, "r", "echo theirs > README; touch A");
    machine.write("repo/README", "mine\n");
    let error = machine.call(&["apply", "r", "--json"]).failure(1, "conflict");
    assert!(error["error_message"].as_str().unwrap().contains("README"));
    assert_eq!(machine.git("status --porcelain"), " M README\n");
    assert_eq!(machine.read("repo/README"), "mine\n");
}

#[test]
fn files_that_the_host_runs_need_a_word() {
    let machine = Machine::new();
    work(&machine, "r", "touch .envrc A");
    machine.call(&["apply", "r"]).refused(1, ".envrc");
    assert_eq!(machine.git("status --porcelain"), "");
    machine.call(&["apply", "r", "--include-held"]).success();
    assert_eq!(machine.git("status --porcelain"), "?? .envrc\n?? A\n");
}

#[test]
fn only_change_sets_with_something_in_them_stay_until_removed() {
    let machine = Machine::new();
    work(&machine, "idle", "true");
    work(&machine, "busy", "touch A");
    let listed = machine.call(&["diff", "--json"]).json();
    assert_eq!((listed.as_array().unwrap().len(), listed[0]["id"].as_str()), (1, Some("busy")));
    machine.call(&["rm", "--changes", "busy"]).success();
    machine.call(&["diff", "busy"]).refused(2, "busy");
}

#[test]
fn no_signal_leaves_an_apply_or_an_undo_half_done() {
    use rustix::process::Signal;

    let machine = Machine::new();
    work(&machine, "r", "touch $(seq 300); git add 1; git commit -qm one");
    // Git is held up at the branch, when the files have been swapped and could still go back.
    let [waiting, go] = ["waiting", "go"].map(|name| machine.path(name));
    let hold_up = format!(
        r#"case "$*" in *update-ref*) touch {waiting:?}; until rm {go:?}; do sleep 0.02; done; esac
        exec /usr/bin/git "$@""#
    );
    machine.script("bin/git", &hold_up);
    for (command, files) in [("apply", 300), ("undo", 0)] {
        let path = format!("{}:/usr/bin:/bin", machine.path("bin").display());
        let child = machine.sandlease(&[command, "r", "--json"]).env("PATH", path).spawn().unwrap();
        wait_until("the branch", || fs::remove_file(&waiting).is_ok());
        [Signal::INT, Signal::TERM, Signal::HUP]
            .repeat(3)
            .into_iter()
            .for_each(|it| signal(&child, it));
        machine.write("go", "");
        assert_eq!(changed_paths(&wait(child).json()).len(), 300);
        assert_eq!(machine.git("status --porcelain").lines().count(), files);
    }
}

#[test]
fn a_patch_is_written_on_request_and_a_bad_place_is_refused_first() {
    let machine = Machine::new();
    machine.call(&["exec", "--patch=no/where", "true"]).refused(2, "no/where");
    machine.call(&["exec", "--patch=../patch", "sh", "-c", r"printf '\0x' >README"]).success();
    machine.git("apply ../patch");
    assert_eq!(machine.read("repo/README"), "\0x");
}

#[test]
fn twenty_runs_become_twenty_branches_at_once() {
    let machine = Machine::new();
    machine.git("config user.name Me");
    machine.git("config user.email me@example.invalid");
    let runs: Vec<_> = (0..20).map(|n| format!("r{n}")).collect();
    runs.iter().for_each(|run| work(&machine, run, &format!("echo {run} >README")));
    let start = |run: &String| machine.sandlease(&["apply", run, "--branch", run]).spawn().unwrap();
    for (run, child) in runs.iter().zip(runs.iter().map(start).collect::<Vec<_>>()) {
        wait(child).success();
        assert_eq!(machine.git(&format!("show {run}:README")), format!("{run}\n"));
    }
    assert_eq!(machine.git("status --porcelain"), "");
}

#[test]
fn a_diff_on_a_terminal_shows_escapes_and_keeps_long_lines_whole() {
    let machine = Machine::new();
    let script = r"printf 'a\033]0;x\007\n' > text; yes é | head -n 99999 | tr -d '\n' >> text; echo end >> text";
    work(&machine, "r", script);
    let mut command = machine.command(env!("CARGO_BIN_EXE_sandlease"));
    command.args(["diff", "r"]).env("SANDLEASE_STATE_DIR", machine.path("state"));
    let mut terminal = Terminal::start(&command);
    let shown = terminal.expect("end\r\n");
    assert!(shown.contains(r"+a\u{1b}]0;x\u{7}"), "{shown:.300}");
    assert_eq!(shown.matches('é').count(), 99999);
    assert!(terminal.child.wait().unwrap().success());
}
