//! What a sandbox costs, as a ratio to the bare thing, in one run.
//!
//! `cargo bench -p sandlease-cli --bench overhead`
#![allow(clippy::print_stdout)]

use std::{
    error::Error,
    process::{self, Stdio},
    time::{Duration, Instant},
};

use sandlease::{
    Config,
    sandbox::{Command, LeaseRequest},
};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const ROUNDS: usize = 300;
const BARE_BWRAP: &str = "--unshare-all --ro-bind /usr /usr --symlink usr/lib /lib \
    --symlink usr/lib64 /lib64 --proc /proc --dev /dev /usr/bin/true";

fn run(command: &mut process::Command) -> Result<()> {
    let status = command.stdin(Stdio::null()).status()?;
    status.success().then_some(()).ok_or_else(|| format!("{command:?}: {status}").into())
}

/// Takes turns, so that both see the same machine, and compares medians.
fn compare(
    what: &str,
    mut ours: impl FnMut() -> Result<()>,
    mut peer: impl FnMut() -> Result<()>,
) -> Result<()> {
    let mut times = [Vec::new(), Vec::new()];
    for _ in 0..ROUNDS {
        for (times, step) in times.iter_mut().zip([&mut ours as &mut dyn FnMut() -> _, &mut peer]) {
            let start = Instant::now();
            step()?;
            times.push(start.elapsed());
        }
    }
    let [ours, peer] = times.map(|mut times: Vec<Duration>| {
        times.sort_unstable();
        times[ROUNDS / 2]
    });
    println!("{what}: {ours:.2?} against {peer:.2?}, {:.1} times", ours.div_duration_f64(peer));
    Ok(())
}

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
    compare("cold `sandlease exec -- true`, bare bwrap", || run(&mut cold), || run(&mut bwrap))?;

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
    compare("`sh -c true` in a live lease, bare", live, || run(&mut sh))?;
    runtime.block_on(lease.release())?;
    Ok(())
}
