//! An edit and a test in a fork of a prepared project, against the same on the warm host.
//!
//! `cargo bench -p sandlease-cli --bench prepared -- REPOSITORY FILE TEST`. A `//` comment is added
//! to `FILE` for each round, so use a clone of your own. `TEST` is also the preparation.
#![allow(clippy::print_stdout)]

mod turns;

use std::process::{Command, Stdio};

use turns::{Result, compare, run};

fn main() -> Result<()> {
    let args: Vec<_> = std::env::args().skip(1).filter(|word| word != "--bench").collect();
    let [repository, file, test] = &args[..] else {
        println!("skipped: name a repository, a file of it to edit, and its test command");
        return Ok(());
    };
    let (state, script) =
        (tempfile::tempdir()?, format!(r#"echo "// $(date +%N)" >> "$0"; {test}"#));
    let quiet = |program: &str| {
        let mut command = Command::new(program);
        command.current_dir(repository).stdout(Stdio::null()).stderr(Stdio::null());
        command
    };
    let (mut ours, mut host) = (quiet(env!("CARGO_BIN_EXE_sandlease")), quiet("bash"));
    ours.env("SANDLEASE_STATE_DIR", state.path()).args(["exec", "--prepare", test, "bash"]);
    for command in [&mut host, &mut ours] {
        run(command.args(["-c", &script, file]))?;
    }
    compare(&format!("an edit and `{test}`"), 9, || run(&mut ours), || run(&mut host))
}
