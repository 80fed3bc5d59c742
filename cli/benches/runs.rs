//! The time of `sandlease runs --since 1d` with 100,000 older records, as a ratio to that with 100.
//!
//! `cargo bench -p sandlease-cli --bench runs`
#![allow(clippy::print_stdout)]

use std::error::Error;
use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant, SystemTime};

const RECENT: u32 = 20;
const ROUNDS: usize = 101;
const MINUTE: Duration = Duration::from_secs(60);

fn write_record(state: &Path, number: u32, age: Duration) -> std::io::Result<()> {
    let time = humantime::format_rfc3339_millis(SystemTime::now() - age).to_string();
    let folder = state.join("changes/records/started").join(&time[..7]).join(&time[8..13]);
    let record = serde_json::json!({
        "version": 1, "id": format!("run-{number}"), "prompt": "Fix the failing test",
        "cost_usd": 0.25, "started_at": time, "ended_at": time, "updated_at": time,
    });
    fs::create_dir_all(&folder)?;
    fs::write(folder.join(format!("{number:016x}.jsonl")), format!("{record}\n"))
}

fn list(state: &Path) -> Result<Duration, Box<dyn Error>> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_sandlease"));
    command.args(["runs", "--since", "1d"]).env_clear().env("SANDLEASE_STATE_DIR", state);
    let began = Instant::now();
    let listed = String::from_utf8(command.output()?.stdout)?;
    let took = began.elapsed();
    listed.contains(&format!("\n{RECENT} runs")).then_some(took).ok_or_else(|| listed.into())
}

fn main() -> Result<(), Box<dyn Error>> {
    let states = [(100, tempfile::tempdir()?), (100_000, tempfile::tempdir()?)];
    for (older, state) in &states {
        (0..RECENT).try_for_each(|at| write_record(state.path(), at, MINUTE * 30 * at))?;
        // One every five minutes, which for the larger is almost a year.
        let age = |at| MINUTE * (24 * 60 + 5 * at);
        (0..*older).try_for_each(|at| write_record(state.path(), RECENT + at, age(at)))?;
    }
    let mut times = [Vec::new(), Vec::new()];
    for _ in 0..ROUNDS {
        for ((_, state), times) in states.iter().zip(&mut times) {
            times.push(list(state.path())?);
        }
    }
    let [few, many] = times.map(|mut times| *times.select_nth_unstable(ROUNDS / 2).1);
    println!("100 older: {few:.2?}; 100,000: {many:.2?}, {:.2} times", many.div_duration_f64(few));
    Ok(())
}
