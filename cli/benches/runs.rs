//! `sandlease runs` and `gc --older-than` on many records.
//!
//! `cargo bench -p sandlease-cli --bench runs`
#![allow(clippy::print_stdout)]

mod turns;

use std::io::Read;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, SystemTime};
use std::{fs, io};

use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tempfile::TempDir;
use turns::{Result, compare, run};

const MINUTE: Duration = Duration::from_secs(60);
const OLD_RUNS: u32 = 4700;

fn folder() -> io::Result<TempDir> {
    tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))
}

fn sandlease(state: &Path, args: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_sandlease"));
    command.args(args.split(' ')).env_clear().env("PATH", "/usr/bin:/bin");
    command.env("SANDLEASE_STATE_DIR", state).stdout(Stdio::null());
    command
}

fn write_record(state: &Path, number: u32, age: Duration, bytes: usize) -> io::Result<()> {
    let time = humantime::format_rfc3339_millis(SystemTime::now() - age).to_string();
    let (records, id) = (state.join("changes/records"), format!("run-{number}"));
    let hour = Path::new("started").join(&time[..7]).join(&time[8..13]);
    let text = "Fix the \"failing\" test.\n".repeat(bytes / 56);
    let first = json!({"version": 1, "id": id, "prompt": text, "started_at": time});
    let last = json!({"summary": text, "cost_usd": 0.25, "ended_at": time, "updated_at": time});
    let path = hour.join(format!("{number:016x}.jsonl"));
    [hour, "ids".into()].iter().try_for_each(|it| fs::create_dir_all(records.join(it)))?;
    fs::write(records.join(&path), format!("{first}\n{last}\n"))?;
    let link = format!("ids/{id}.{}", hex::encode(&Sha256::digest(&id)[..12]));
    symlink(Path::new("..").join(path), records.join(link))
}

/// Older records must cost no time.
fn recent() -> Result<()> {
    let [many, few] = [folder()?, folder()?];
    for (older, state) in [(100_000, many.path()), (100, few.path())] {
        (0..20).try_for_each(|at| write_record(state, at, MINUTE * 30 * at, 56))?;
        // One every five minutes, which for the larger is almost a year.
        (0..older).try_for_each(|at| write_record(state, 20 + at, MINUTE * (1440 + 5 * at), 56))?;
    }
    let list = |state: &TempDir| run(&mut sandlease(state.path(), "runs --since 1d"));
    compare(
        "`runs --since 1d` beside 100,000 older records, and 100",
        51,
        || list(&many),
        || list(&few),
    )
}

/// As last seen while it waited for its output to be read.
fn peak_memory(mut command: Command) -> Result<String> {
    let mut child = command.stdout(Stdio::piped()).spawn()?;
    let (mut output, mut peak) = (child.stdout.take().ok_or("no stdout")?, None);
    while output.read(&mut [0; 1 << 16])? > 0 {
        let status = fs::read_to_string(format!("/proc/{}/status", child.id()))?;
        let kilobytes =
            |it: &str| it.strip_prefix("VmHWM:")?.split_whitespace().next()?.parse().ok();
        peak = peak.max(status.lines().find_map::<u64, _>(kilobytes));
    }
    child.wait()?;
    Ok(format!("{} MB", peak.ok_or("it ended too soon")? / 1000))
}

/// All in one hour, as a batch's are.
fn large() -> Result<()> {
    let [many, few] = [folder()?, folder()?];
    for (count, state) in [(5000, many.path()), (500, few.path())] {
        (0..count).try_for_each(|at| write_record(state, at, MINUTE, 22_000))?;
    }
    for args in ["runs", "runs --json"] {
        let list = |state: &TempDir| sandlease(state.path(), args);
        let what = format!("`{args}` on 5,000 records of 22 KB");
        compare(&format!("{what}, and 500"), 7, || run(&mut list(&many)), || run(&mut list(&few)))?;
        println!("row | Its peak memory | {} | -", peak_memory(list(&many))?);
    }
    Ok(())
}

/// Runs from the last few weeks, each with a copy of one real change set.
fn old_runs(set: &Path) -> Result<TempDir> {
    let state = folder()?;
    let mut record: Value = serde_json::from_slice(&fs::read(set.join("changes.json"))?)?;
    for number in 0..OLD_RUNS {
        write_record(state.path(), number, MINUTE * (1440 + 7 * number), 2000)?;
        let id = format!("run-{number}");
        let to = state.path().join("changes/runs").join(hex::encode(Sha256::digest(&id)));
        fs::create_dir_all(to.join("blobs"))?;
        record["run_id"] = id.into();
        fs::write(to.join("changes.json"), record.to_string())?;
        for blob in fs::read_dir(set.join("blobs"))?.flatten() {
            fs::copy(blob.path(), to.join("blobs").join(blob.file_name()))?;
        }
    }
    run(&mut Command::new("sync"))?;
    Ok(state)
}

fn gc() -> Result<()> {
    let (state, workspace) = (folder()?, folder()?);
    let mut exec = sandlease(state.path(), "exec --workspace . -- sh -c");
    run(exec.arg("date > a; echo b > b").current_dir(workspace.path()).stderr(Stdio::null()))?;
    let sets = fs::read_dir(state.path().join("changes/runs"))?;
    let set: PathBuf = sets.flatten().next().ok_or("nothing was saved")?.path();
    let (ours, peer) = (old_runs(&set)?, old_runs(&set)?);
    compare(
        "`gc --older-than` on 4,700 runs, and `rm -r`",
        1,
        || run(&mut sandlease(ours.path(), "gc --older-than 1h")),
        || run(Command::new("rm").arg("-r").arg(peer.path())),
    )?;
    let left = fs::read_dir(ours.path().join("changes/runs"))?.count();
    if left == 0 { Ok(()) } else { Err(format!("gc left {left} change sets").into()) }
}

fn main() -> Result<()> {
    large().and_then(|()| gc()).and_then(|()| recent())
}
