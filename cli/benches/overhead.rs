//! What a sandbox costs, as a ratio to the bare thing, in one run.
//!
//! `cargo bench -p sandlease-cli --bench overhead`
#![allow(clippy::print_stdout)]

mod turns;

use std::process;

use sandlease::Config;
use sandlease::sandbox::{Command, LeaseRequest};
use turns::{Result, compare, run};

const ROUNDS: usize = 300;
const BARE_BWRAP: &str = "--unshare-all --ro-bind /usr /usr --symlink usr/lib /lib \
    --symlink usr/lib64 /lib64 --proc /proc --dev /dev /usr/bin/true";

fn main() -> Result<()> {
    // Not in /tmp, which may be memory and would make the store's commits free.
    let state = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
    let mut cold = process::Command::new(env!("CARGO_BIN_EXE_sandlease"));
    cold.args(["exec", "--", "true"])
        .current_dir("/")
        .env_clear()
        .env("SANDLEASE_STATE_DIR", state.path());
    // So that the toolchains of whoever runs this are found and mounted.
    let names = ["PATH", "HOME", "CARGO_HOME", "RUSTUP_HOME", "PYENV_ROOT"];
    cold.envs(names.into_iter().filter_map(|name| Some((name, std::env::var_os(name)?))));
    let mut bwrap = process::Command::new("bwrap");
    bwrap.args(BARE_BWRAP.split_whitespace());
    compare(
        "A cold empty `exec`, and bare bubblewrap",
        ROUNDS,
        || run(&mut cold),
        || run(&mut bwrap),
    )?;

    let runtime = tokio::runtime::Runtime::new()?;
    let mut config = Config::default();
    config.state_dir = Some(state.path().into());
    let lease = runtime.block_on(config.runner()?.leases().acquire(LeaseRequest::default()))?;
    let live = || {
        let captured = runtime.block_on(lease.output(Command::new("sh").args(["-c", "true"])))?;
        Ok(captured.into_stdout().map(drop)?)
    };
    let mut sh = process::Command::new("/bin/sh");
    sh.args(["-c", "true"]).env_clear();
    compare("`sh -c true` in a live lease, and bare", ROUNDS, live, || run(&mut sh))?;
    runtime.block_on(lease.release())?;
    Ok(())
}
