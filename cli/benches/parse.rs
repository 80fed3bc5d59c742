//! The time and memory of `sandlease parse` as its input grows to a gigabyte.
//!
//! `cargo bench -p sandlease-cli --bench parse`
#![allow(clippy::print_stdout)]

use std::{
    error::Error,
    io::Write,
    process::{Command, Stdio},
    time::{Duration, Instant},
};

const ORDINARY: &[u8] =
    include_bytes!("../../stream-json/tests/fixtures/2.1.358-background-bash.jsonl");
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
    let outcome: serde_json::Value = serde_json::from_slice(&child.wait_with_output()?.stdout)?;
    let peak =
        status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap_or_default().trim();
    let (lines, bad) = (&outcome["lines"], &outcome["bad_lines"]);
    Ok((began.elapsed(), format!("peak {peak}, {lines} lines, {bad} bad")))
}

fn main() -> Result<(), Box<dyn Error>> {
    let (open, close) = (r#"{"type":"user","message":{"content":""#, r#""}}"#);
    for (what, start, piece, total, end) in [
        ("ordinary lines", "", ORDINARY, 1000 * MB, ""),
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
