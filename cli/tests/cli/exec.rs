//! `sandlease exec`.

use std::io::Read;
use std::process::Stdio;

use rustix::process::Signal;

use crate::fixture::*;

#[test]
fn stdio_and_the_exit_code_pass_through() {
    let machine = Machine::new();
    let input = "line\n".repeat(1 << 20);
    let mut command = machine.sandlease(&["exec", "--", "sh", "-c", "cat; echo oops >&2; exit 7"]);
    let finished = finish_with_input(&mut command, input.clone());
    assert_eq!((finished.code, finished.stderr.as_str()), (Some(7), "oops\n"));
    assert!(finished.stdout == input);
    assert_eq!(machine.call(&["exec", "no-such-program"]).code, Some(127));
    assert_eq!(machine.call(&["exec", "--timeout", "200ms", "sleep", "600"]).code, Some(124));
    machine.assert_nothing_is_left();
}

#[test]
fn the_workspace_is_the_enclosing_repository_or_else_empty() {
    let machine = Machine::new();
    machine.write("repo/sub/file", "");
    let list = |folder| {
        finish(machine.sandlease(&["exec", "ls", "/workspace/"]).current_dir(machine.path(folder)))
    };
    assert_eq!(list("repo/sub").success(), "README\nsub\n");
    assert_eq!(list("home").success(), "");
}

#[test]
fn a_signal_reaches_the_command_even_if_the_caller_ignored_it_at_birth() {
    let machine = Machine::new();
    let script = "trap 'exit 9' INT; sleep 600";
    let mut command = std::process::Command::new("/bin/sh");
    command.args(["-c", r#"trap '' INT; exec "$@""#, "sh", env!("CARGO_BIN_EXE_sandlease")]);
    command
        .args(["exec", "sh", "-c", script])
        .current_dir(machine.path("home"))
        .stdin(Stdio::null());
    let child =
        command.env_clear().env("SANDLEASE_STATE_DIR", machine.path("state")).spawn().unwrap();
    machine.wait_for_process("sleep 600");
    signal(&child, Signal::TERM);
    assert_eq!(wait(child).code, Some(9));
    machine.assert_nothing_is_left();
}

#[test]
fn a_reader_that_leaves_ends_the_command() {
    let machine = Machine::new();
    let mut child = machine.sandlease(&["exec", "yes"]).spawn().unwrap();
    child.stdout.take().unwrap().read_exact(&mut [0; 2]).unwrap();
    let finished = wait(child);
    assert_eq!((finished.code, finished.stderr.as_str()), (Some(141), ""));
    machine.assert_nothing_is_left();
}
