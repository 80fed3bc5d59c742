//! What Codex 0.177.4 really printed, read by `parse` and by the library.

use std::path::{Path, PathBuf};

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use sandlease::runner::RunResult;
use sandlease::runner::agent::{self, Control};
use sandlease::stream_json::{Decoder, Fold};
use serde_json::{Value, json};

use crate::fixture::*;

/// The answer or the kind of failure, the tool calls, and the input and output tokens printed.
type Right = (Result<&'static str, &'static str>, u64, Option<(u64, u64)>);

const STREAMS: [(&str, Right); 14] = [
    ("success", (Ok("Hello."), 0, Some((420, 50)))),
    ("shell", (Ok("It printed hi."), 1, Some((840, 100)))),
    ("file-edit", (Ok("Edited a.txt."), 1, Some((840, 100)))),
    ("failed-command", (Ok("The command failed."), 1, Some((840, 100)))),
    ("api-400", (Err("other"), 0, None)),
    ("api-401", (Err("auth"), 0, None)),
    ("api-402", (Err("billing"), 1, None)),
    ("api-429", (Err("rate_limit"), 0, None)),
    ("cut-stream", (Err("connection"), 0, None)),
    ("cut-then-success", (Ok("Second try."), 0, Some((420, 50)))),
    ("resume-first", (Ok("I will remember PLUM."), 0, Some((420, 50)))),
    ("resume-second", (Ok("PLUM."), 0, Some((840, 100)))),
    ("subagent", (Ok("The subagent wrote sub.txt."), 2, Some((1260, 150)))),
    ("sigint", (Err("interrupted"), 1, None)),
];

fn path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/fixtures/codex/{name}.jsonl"))
}

fn bytes(name: &str) -> Vec<u8> {
    std::fs::read(path(name)).unwrap()
}

fn outcome(stream: &[u8], exit_code: Option<i32>) -> RunResult {
    let mut dialogue = agent::saved();
    let lines = Decoder::new().decode_slice(stream);
    let fold: Fold = lines.filter_map(|it| dialogue.read(it, &mut Control::default())).collect();
    dialogue.finish(fold.finish(exit_code, ""), "")
}

#[test]
fn each_transcript_gives_its_outcome() {
    let machine = Machine::new();
    for (name, (verdict, calls, tokens)) in STREAMS {
        let code = i32::from(verdict.is_err());
        let mut parse = machine.sandlease(&["parse", "--json", &format!("--exit-code={code}")]);
        let parsed = finish(parse.arg(path(name)));
        let got: Value = serde_json::from_str(&parsed.stdout).unwrap();
        let found = json!([
            parsed.code,
            got["summary"],
            got["error_kind"],
            got["tool_calls"],
            got["cost_usd"],
            got["bad_lines"]
        ]);
        assert_eq!(found, json!([code, verdict.ok(), verdict.err(), calls, null, 0]), "{name}");
        let sum =
            |keys: &[&str]| keys.iter().map(|it| got["tokens"][it].as_u64()).sum::<Option<u64>>();
        assert_eq!(
            sum(&["input", "cache_read", "cache_creation"]).zip(sum(&["output"])),
            tokens,
            "{name}"
        );
        let is_short = verdict.is_err() || ["cut-then-success", "subagent"].contains(&name);
        assert_eq!(!got["tokens_at_least"].is_null(), is_short, "{name}");
    }
}

#[test]
fn parse_shows_commands_edits_failures_and_retries() {
    let log = ["file-edit", "failed-command", "cut-then-success"].map(bytes).concat();
    let shown = finish_with_input(&mut Machine::new().sandlease(&["parse"]), log).success();
    for line in [
        "> Edit /workspace/a.txt",
        "exit 3'\n  failed: oops",
        "retrying the model (stream disconnected",
        "runs: 3",
    ] {
        assert!(shown.contains(line), "{shown}");
    }
}

#[test]
fn a_turn_that_completes_is_judged_by_what_was_said_of_its_helper_or_its_filter() {
    let kind = |stream: &[u8], stderr: &str| {
        let machine = Machine::new();
        machine.write("repo/stderr", stderr);
        let parsed = finish_with_input(
            &mut machine.sandlease(&["parse", "--json", "--stderr=stderr"]),
            stream,
        );
        serde_json::from_str::<Value>(&parsed.stdout).unwrap()["error_kind"].clone()
    };
    let missing = r#"{"type":"item.completed","item":{"id":"item_0","type":"error","message":"Code Mode is unavailable because failed to spawn code-mode host"}}"#;
    let success = String::from_utf8(bytes("success")).unwrap();
    assert_eq!(
        kind(success.replacen('\n', &format!("\n{missing}\n"), 1).as_bytes(), ""),
        "startup"
    );
    let died = "ERROR codex_core::tools::router: error=gRPC code-mode session closed";
    assert_eq!(kind(success.as_bytes(), died), "startup");
    assert_eq!(kind(&bytes("shell"), died), Value::Null);
    assert_eq!(
        kind(success.as_bytes(), "router: error=no such line: the code-mode host is here"),
        Value::Null
    );
    let filtered = r#"{"type":"turn.failed","error":{"message":"stream disconnected before completion: Incomplete response returned, reason: content_filter"}}"#;
    assert_eq!(kind(filtered.as_bytes(), ""), "refusal");
}

#[test]
fn a_log_of_a_run_and_its_resume_counts_each_token_once() {
    let both = outcome(&["resume-first", "resume-second"].map(bytes).concat(), Some(0));
    assert_eq!((both.runs, both.tokens.unwrap().output), (2, 100));
}

proptest! {
    #![proptest_config(Config { cases: 2000, rng_seed: RngSeed::Fixed(31), failure_persistence: None, ..Config::default() })]

    #[test]
    fn a_stream_that_is_cut_anywhere_is_no_success(
        (name, _) in proptest::sample::select(&STREAMS[..]),
        at in any::<proptest::sample::Index>(),
        exit_code in proptest::option::of(0..2),
    ) {
        let whole = bytes(name);
        let cut = &whole[..at.index(whole.trim_ascii_end().len())];
        prop_assert!(!outcome(cut, exit_code).is_success());
        // Nor does the success of the run before it stand.
        let after = outcome(&[&bytes("success"), cut].concat(), exit_code);
        prop_assert!(!after.is_success() || cut.len() < 2, "{:?}", str::from_utf8(cut));
    }
}
