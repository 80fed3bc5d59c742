//! The speed of `sandlease parse` beside the library's, and its memory as its input grows to a gigabyte.
//!
//! `cargo bench -p sandlease-cli --bench parse [-- array]`; with `array` it stops after that row.
#![allow(clippy::print_stdout)]

use std::error::Error;
use std::hint::black_box;
use std::io::Write;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use sandlease::stream_json::{Decoder, Fold};
use serde_json::Value;

const ORDINARY: &str =
    include_str!("../../stream-json/tests/fixtures/2.1.358-background-bash.jsonl");
const MB: usize = 1_000_000;

/// Pipes `piece` in until `total` bytes have gone, and gives the time and a line of report.
fn parse(
    start: &str,
    piece: &[u8],
    total: usize,
    end: &str,
) -> Result<(Duration, String), Box<dyn Error>> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_sandlease"));
    command.args(["parse", "--json"]).env_clear().stdin(Stdio::piped()).stdout(Stdio::piped());
    let began = Instant::now();
    let mut child = command.spawn()?;
    let mut stdin = child.stdin.take().ok_or("no stdin")?;
    stdin.write_all(start.as_bytes())?;
    (0..total / piece.len()).try_for_each(|_| stdin.write_all(piece))?;
    // Blank lines beyond what a pipe holds, so that it has dealt with the rest when we look.
    stdin.write_all(format!("{end}{}", "\n".repeat(MB / 4)).as_bytes())?;
    let status = std::fs::read_to_string(format!("/proc/{}/status", child.id()))?;
    drop(stdin);
    let outcome: Value = serde_json::from_slice(&child.wait_with_output()?.stdout)?;
    let peak =
        status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap_or_default().trim();
    let (lines, bad) = (&outcome["lines"], &outcome["bad_lines"]);
    Ok((began.elapsed(), format!("peak {peak}, {lines} lines, {bad} bad")))
}

/// The best times of the library, on a stream in memory, and of the command, on it as a file.
fn rates(flags: &[&str]) -> Result<[f64; 2], Box<dyn Error>> {
    let transcripts = concat!(env!("CARGO_MANIFEST_DIR"), "/../stream-json/bench/transcripts");
    let mut mixed = Vec::new();
    for entry in std::fs::read_dir(transcripts)? {
        mixed.extend(std::fs::read(entry?.path())?);
    }
    let stream: &'static [u8] = mixed.repeat(200 * MB / mixed.len()).leak();
    let mut file = tempfile::NamedTempFile::new_in(env!("CARGO_TARGET_TMPDIR"))?;
    file.write_all(stream)?;
    let mut command = Command::new(env!("CARGO_BIN_EXE_sandlease"));
    command.arg("parse").args(flags).arg(file.path()).env_clear().stdout(Stdio::null());
    let mut best = [Duration::MAX; 2];
    for _ in 0..10 {
        let start = Instant::now();
        black_box(Fold::from_iter(Decoder::new().decode_bytes(stream.into())).finish(None, ""));
        let library = start.elapsed();
        command.status()?.success().then_some(()).ok_or("the stream read as a failure")?;
        best = [best[0].min(library), best[1].min(start.elapsed() - library)];
    }
    Ok(best.map(|time| (stream.len() / MB) as f64 / time.as_secs_f64()))
}

fn main() -> Result<(), Box<dyn Error>> {
    let events = ORDINARY.lines().map(str::parse).collect::<Result<Vec<Value>, _>>()?;
    let array = String::from_iter(events.iter().map(|event| format!("{event},")));
    // The two take turns and keep their best, so that a busy machine skews no ratio.
    let lines = String::from_iter(events.iter().map(|event| format!("{event}\n")));
    let mut best = [Duration::MAX; 2];
    for _ in 0..10 {
        best[0] = best[0].min(parse("", lines.as_bytes(), 200 * MB, "")?.0);
        best[1] = best[1].min(parse("[", array.as_bytes(), 200 * MB, "]")?.0);
    }
    let share = 100.0 * best[0].div_duration_f64(best[1]);
    let [as_lines, as_array] = best.map(|time| 200.0 / time.as_secs_f64());
    println!(
        "row | `parse` on a piped JSON array, and on lines | {as_array:.0} MB/s against {as_lines:.0} | {share:.0}%"
    );
    if std::env::args().any(|arg| arg == "array") {
        return Ok(());
    }
    for flags in [&["--json"][..], &[]] {
        let [library, command] = rates(flags)?;
        let share = 100.0 * command / library;
        let what = [&["parse"], flags].concat().join(" ");
        println!(
            "row | `{what}` on a file, and the library | {command:.0} MB/s against {library:.0} | {share:.0}%"
        );
    }
    let pretty = String::from_iter(events.iter().map(|event| format!("{event:#},\n")));
    let log =
        ORDINARY.replace("session_id", "sessionId").replace("init", "a").replace("result", "b");
    let (open, close) = (r#"{"type":"user","message":{"content":""#, r#""}}"#);
    for (what, start, piece, total, end) in [
        ("appended runs", "", ORDINARY.as_bytes(), 1000 * MB, ""),
        ("an array on one line", "[", array.as_bytes(), 1000 * MB, "]"),
        ("a pretty array", "[\n", pretty.as_bytes(), 1000 * MB, "]"),
        ("a session log", "", log.as_bytes(), 1000 * MB, ""),
        ("one line in chunks of 256 bytes", open, &[b'x'; 256], 60 * MB, close),
        ("one line with no end", open, &[b'x'; 65536], 1000 * MB, ""),
        ("nested brackets", r#"{"type":"user","message":"#, &[b'['; 1000], MB / 10, ""),
    ] {
        let (tenth, _) = parse(start, piece, total / 10, end)?;
        let (whole, report) = parse(start, piece, total, end)?;
        let ratio = whole.div_duration_f64(tenth);
        println!("{what}, {total} bytes: {whole:.2?}, {ratio:.1} times a tenth of it; {report}");
    }
    Ok(())
}
