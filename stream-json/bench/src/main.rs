//! Compares the crate with other ways to read a stream.
//!
//! `cargo run --release [-- INPUT READER]`; the filters match parts of names, for profiling.
//! INPUT may also be a file of your own, whose last run succeeds.

use std::hint::black_box;
use std::time::{Duration, Instant};

use bytes::Bytes;
use sandlease_stream_json::{Block, Decoder, Event, Fold};
use serde::de::IgnoredAny;

const INPUT_LEN: usize = 1 << 20;
const ROUNDS: usize = 100;

/// Unedited output of Claude Code 2.1.358, run against a mock API.
macro_rules! transcripts {
    ($($name:literal),+) => { concat!($(include_str!(concat!("../transcripts/", $name, ".jsonl"))),+) };
}

const INPUTS: [(&str, &str); 3] = [
    (
        "Ordinary runs",
        transcripts!(
            "text",
            "thinking",
            "tools",
            "parallel-tools",
            "subagent",
            "hooks",
            "json-schema",
            "multi-result"
        ),
    ),
    ("Partial messages", transcripts!("partial-messages")),
    ("Large tool results", transcripts!("big-bash-output")),
];

/// Reads a stream, and gives how many lines it accepted.
type Reader = fn(&Bytes) -> usize;

const READERS: [(&str, Reader); 6] = [
    ("sandlease", sandlease),
    ("claude-codes", |s| each_line(s, serde_json::from_str::<claude_codes::ClaudeOutput>)),
    ("serde_json::Value", |s| each_line(s, serde_json::from_str::<serde_json::Value>)),
    ("sonic_rs::Value", |s| each_line(s, sonic_rs::from_str::<sonic_rs::Value>)),
    ("Minimal struct", |s| each_line(s, serde_json::from_str::<Minimal<'_>>)),
    ("IgnoredAny", |s| each_line(s, serde_json::from_str::<IgnoredAny>)),
];

/// The fastest of them that builds a value.
const PEER: usize = 3;

/// The least that a typed reader on serde_json can do.
#[derive(serde::Deserialize)]
#[expect(dead_code, reason = "only parsed")]
struct Minimal<'a> {
    r#type: &'a str,
    subtype: Option<&'a str>,
    session_id: Option<&'a str>,
}

/// Framing, each line's event with its blocks, and the outcome.
fn sandlease(stream: &Bytes) -> usize {
    let mut fold = Fold::new();
    let see = |block: Block<'_>| _ = black_box(block);
    for line in Decoder::new().decode_bytes(stream.clone()) {
        match black_box(line.event()) {
            Event::Assistant(message) => message.blocks().for_each(see),
            Event::User(message) => message.blocks().for_each(see),
            _ => {}
        }
        fold.push(&line);
    }
    let outcome = black_box(fold.finish(Some(0), ""));
    assert!(outcome.is_success());
    (outcome.lines - outcome.bad_lines) as usize
}

/// The peers only frame and parse: they work out no outcome.
fn each_line<'a, T, E>(stream: &'a [u8], parse: impl Fn(&'a str) -> Result<T, E>) -> usize {
    let mut start = 0;
    let accepts = |&end: &usize| {
        let line = &stream[std::mem::replace(&mut start, end + 1)..end];
        str::from_utf8(line).is_ok_and(|line| black_box(parse(line)).is_ok())
    };
    memchr::memchr_iter(b'\n', stream).filter(accepts).count()
}

/// Each copy gets its own message and call ids, as a long run would have.
fn repeat(transcripts: &str) -> Bytes {
    let copies = 0..INPUT_LEN.div_ceil(transcripts.len());
    copies.map(|n| transcripts.replace("_mock", &format!("_{n:04}"))).collect::<String>().into()
}

/// The same events as `--output-format json` writes them.
fn as_array(lines: &[u8]) -> Bytes {
    let events: Vec<_> = lines.trim_ascii_end().split(|&byte| byte == b'\n').collect();
    [b"[", &events.join(&b',')[..], b"]\n"].concat().into()
}

/// Readers take turns and keep their best, so that a busy machine skews no ratio.
fn best_times(turns: &[(Reader, &Bytes)]) -> Vec<Duration> {
    let mut best = vec![Duration::MAX; turns.len()];
    for _ in 0..ROUNDS {
        for ((read, stream), best) in turns.iter().zip(&mut best) {
            let start = Instant::now();
            black_box(read(black_box(stream)));
            *best = start.elapsed().min(*best);
        }
    }
    best
}

fn main() {
    let [input, reader] = [1, 2].map(|n| std::env::args().nth(n).unwrap_or_default());
    let readers: Vec<_> = READERS.iter().filter(|(name, _)| name.contains(&reader)).collect();
    let file = std::fs::read_to_string(&input);
    let inputs = match &file {
        Ok(transcripts) => vec![(&input[..], &transcripts[..])],
        Err(_) => INPUTS.into_iter().filter(|(name, _)| name.contains(&input)).collect(),
    };
    for (input, transcripts) in inputs {
        let stream = repeat(transcripts);
        let lines = memchr::memchr_iter(b'\n', &stream).count();
        let best = best_times(&Vec::from_iter(readers.iter().map(|(_, read)| (*read, &stream))));
        println!("{input}: {} bytes, {lines} lines", stream.len());
        let speed = |time: &Duration| stream.len() as f64 / time.as_secs_f64() / 1e6;
        for ((name, read), time) in readers.iter().zip(&best) {
            let (speed, ratio) = (speed(time), time.div_duration_f64(best[0]));
            let rejected = lines - read(&stream);
            println!("  {name:18} {speed:5.0} MB/s {ratio:6.2}x the time, {rejected} rejected");
        }
        if !reader.is_empty() {
            continue;
        }
        let ratio = best[PEER].div_duration_f64(best[0]);
        println!(
            "row | The parser, and `{}`: {} | {:.0} MB/s against {:.0} | {ratio:.2} as fast",
            READERS[PEER].0,
            input.to_lowercase(),
            speed(&best[0]),
            speed(&best[PEER]),
        );

        let array = as_array(&stream);
        assert_eq!(sandlease(&array), sandlease(&stream));
        let best = best_times(&[(sandlease, &stream), (sandlease, &array)]);
        let share = 100.0 * best[0].div_duration_f64(best[1]);
        println!(
            "row | The same as a JSON array, and as lines | {:.0} MB/s against {:.0} | {share:.0}%",
            speed(&best[1]),
            speed(&best[0]),
        );
    }
}
