//! Streams in, outcomes out.
#![cfg(test)]

use std::fs;

use sandlease_stream_json::{Decoder, FailureKind, Fold, Outcome, Tokens};
use serde_json::{Value, json};

const INIT: &str = r#"{"type":"system","subtype":"init","session_id":"s","model":"m"}"#;
const GOOD: &str =
    r#"{"total_cost_usd":0.5,"is_error":false,"subtype":"success","result":"ok","type":"result"}"#;

fn fixture(name: &str) -> Vec<u8> {
    fs::read(format!("{}/tests/fixtures/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

fn fold(stream: impl AsRef<[u8]>) -> Fold {
    Decoder::new().decode_slice(stream.as_ref()).collect()
}

fn outcome(lines: &[&str]) -> Outcome {
    fold(lines.join("\n")).finish(Some(0), "")
}

fn said(id: &str, text: &str, parent: Option<&str>) -> String {
    let content = json!([{"type": "text", "text": text}]);
    let message = json!({"id": id, "content": content, "usage": {"output_tokens": text.len()}});
    json!({"type": "assistant", "message": message, "parent_tool_use_id": parent}).to_string()
}

#[test]
fn fixtures_give_their_outcomes() {
    let cases: Vec<Value> = serde_json::from_slice(&fixture("expected.json")).unwrap();
    for case in cases {
        let file = case["file"].as_str().unwrap();
        let exit_code = case["exit_code"].as_i64().map(|code| code as i32);
        let outcome = fold(fixture(file)).finish(exit_code, "");
        let got = serde_json::to_value(&outcome).unwrap();
        for (key, want) in case["expected"].as_object().unwrap() {
            match (got[key].as_f64(), want.as_f64()) {
                (Some(got), Some(want)) => assert!((got - want).abs() < 1e-9, "{file}: {key}"),
                _ => assert_eq!(&got[key], want, "{file}: {key}"),
            }
        }
        assert_eq!(outcome.error_message.is_none(), outcome.is_success(), "{file}");
        assert_eq!(outcome.runs, 1, "{file}");
        assert_eq!(serde_json::from_value::<Outcome>(got).unwrap(), outcome, "{file}");
    }
}

#[test]
fn the_model_denied_tools_and_reset_time_are_reported() {
    let denied = fold(fixture("2.1.358-control-can-use-tool.jsonl")).finish(None, "");
    assert_eq!(denied.denied_tools, ["Bash"]);
    assert_eq!(denied.model.as_deref(), Some("claude-opus-5-6"));
    let limited = fold(fixture("2.1.358-oauth-usage-limit.jsonl")).finish(None, "");
    assert_eq!(limited.limit_resets_at, Some(1_798_725_600));
}

#[test]
fn no_cut_before_the_end_of_the_result_is_a_success() {
    let stream = fixture("lone-surrogate.jsonl");
    let whole = stream.trim_ascii_end().len();
    for len in 0..=whole {
        assert_eq!(fold(&stream[..len]).finish(Some(0), "").is_success(), len == whole, "{len}");
    }
}

#[test]
fn a_turn_cut_off_after_a_good_result_fails_and_keeps_the_cost() {
    for next in [INIT, &INIT[..20], &GOOD[..30], &said("2", "more", None)] {
        let fold = fold([INIT, GOOD, next].join("\n"));
        assert!(fold.last_run(None, "").results > 0 && !fold.is_settled(), "{next}");
        let outcome = fold.finish(Some(0), "");
        assert_eq!(outcome.error_kind, Some(FailureKind::NoResult));
        assert_eq!((outcome.summary, outcome.cost_usd), (None, Some(0.5)));
    }
}

#[test]
fn other_lines_after_a_good_result_leave_it_standing() {
    let cut_notice = r#"{"type":"system","subtype":"task_upd"#;
    for next in ["[debug] done", "{", r#"{"level":1}"#, cut_notice, &said("2", "sub", Some("t"))] {
        assert_eq!(outcome(&[INIT, GOOD, next]).summary.as_deref(), Some("ok"), "{next}");
    }
}

#[test]
fn an_empty_result_falls_back_to_the_last_main_thread_message() {
    let lines = [
        &said("1", "old", None),
        &said("2", "a", None),
        &said("3", "sub", Some("t")),
        &said("2", "b", None),
        &GOOD.replace("ok", ""),
    ];
    assert_eq!(outcome(&lines.map(String::as_str)).summary.as_deref(), Some("ab"));
}

#[test]
fn the_lower_bound_takes_each_messages_largest_usage() {
    let outcome =
        outcome(&[&said("1", "abc", None), &said("2", "ab", None), &said("1", "a", None)]);
    let mut least = Tokens::default();
    least.output = 5;
    assert_eq!(outcome.tokens_at_least, Some(least));
    assert_eq!((outcome.tokens, outcome.cost_usd), (None, None));
}

#[test]
fn a_result_without_a_step_does_not_bring_back_resumed_cost() {
    let step = json!({"m": {"costUSD": 1}});
    let first =
        json!({"type": "result", "total_cost_usd": 9, "model_usage_since_last_result": step});
    let second = r#"{"type":"result","total_cost_usd":11}"#;
    assert_eq!(outcome(&[&first.to_string(), second]).cost_usd, Some(3.0));
}

#[test]
fn tool_calls_are_counted_once_in_a_long_stream() {
    let call = |n| format!(r#"{{"type":"tool_use","id":"t{n}"}}"#);
    let line = |n| {
        let calls: Vec<_> = (n..n + 200).map(call).collect();
        format!("{{\"type\":\"assistant\",\"message\":{{\"content\":[{}]}}}}\n", calls.join(","))
    };
    let stream: String = (0..26_000).step_by(100).map(line).collect();
    assert_eq!(fold(stream).finish(None, "").tool_calls, 26_100);
}

#[test]
fn failures_that_have_only_text_are_named() {
    for (text, kind) in [
        ("Credit balance is too low", FailureKind::Billing),
        ("API Error: 422 Budget has been exceeded! Current cost: 5", FailureKind::Billing),
        ("API Error: 429 ExceededBudget: User=a over budget", FailureKind::Billing),
        ("API Error: 400 LiteLLM Team: t, exceeded budget for model=m", FailureKind::Billing),
        ("API Error: 403 Key limit exceeded (total limit)", FailureKind::Billing),
        ("API Error: 412 Portkey API Key Usage Limit Exceeded", FailureKind::Billing),
        ("API Error: 429 You exceeded your current quota", FailureKind::Billing),
        ("API Error: 400 thinking.budget_tokens exceeded max_tokens", FailureKind::Other),
        ("API Error: 429 rate limit reached", FailureKind::RateLimit),
        ("Claude AI usage limit reached|1900000000", FailureKind::UsageLimit),
        ("API Error: 429 You have reached your monthly spend cap", FailureKind::UsageLimit),
        (
            "API Error: 400 You have reached your specified API usage limits",
            FailureKind::UsageLimit,
        ),
        ("API Error: 500 upstream connect error", FailureKind::ServerError),
        ("API Error: Repeated 529 Overloaded errors", FailureKind::Overloaded),
        ("API Error: Connection error.", FailureKind::Connection),
        (r#"API Error: 404 {"message":"model: x"}"#, FailureKind::ModelNotFound),
        (
            "API Error: response exceeded the 32000 output token maximum",
            FailureKind::MaxOutputTokens,
        ),
        ("API Error: 400 something new", FailureKind::Other),
    ] {
        let result =
            json!({"type": "result", "subtype": "success", "is_error": true, "result": text});
        assert_eq!(outcome(&[&result.to_string()]).error_kind, Some(kind), "{text}");
    }
}

#[test]
fn an_error_subtype_fails_whatever_is_error_says() {
    for (subtype, kind) in [
        ("error_max_budget_usd", FailureKind::MaxBudget),
        ("error_max_structured_output_retries", FailureKind::StructuredOutput),
        ("error_during_execution", FailureKind::Other),
        ("not_invented_yet", FailureKind::Other),
    ] {
        let result =
            json!({"type": "result", "subtype": subtype, "is_error": false, "errors": ["a", "b"]});
        let outcome = outcome(&[&result.to_string()]);
        assert_eq!((outcome.error_kind, outcome.cause()), (Some(kind), Some("a; b")));
    }
}

#[test]
fn an_empty_stream_is_named_by_exit_code_and_stderr() {
    for (exit_code, stderr, kind) in [
        (Some(1), "No conversation found with session ID: x", FailureKind::SessionNotFound),
        (Some(1), "error: unknown option", FailureKind::Startup),
        (None, "error: unknown option", FailureKind::Startup),
        (Some(137), "a warning", FailureKind::NoResult),
        (Some(0), "a warning", FailureKind::NoResult),
    ] {
        let outcome = Fold::new().finish(exit_code, stderr);
        assert_eq!((outcome.error_kind, outcome.cause()), (Some(kind), Some(stderr)));
        assert_eq!(outcome.error_message.as_deref(), Some(stderr));
    }
    assert_eq!(Fold::new().finish(None, "").error_kind, Some(FailureKind::NoResult));
    assert_eq!(Fold::new().finish(None, &"€".repeat(5000)).stderr.unwrap().len(), 4095);
}

#[test]
fn a_callers_failure_keeps_cost_and_session() {
    let outcome = outcome(&[INIT, GOOD]).into_failure(FailureKind::Timeout, "too slow");
    let json = serde_json::to_value(outcome).unwrap();
    let fields = ["status", "error_kind", "error_message", "summary", "cost_usd", "session_id"];
    assert_eq!(
        json!(fields.map(|field| &json[field])),
        json!(["error", "timeout", "too slow", null, 0.5, "s"])
    );
    assert_eq!(serde_json::from_str::<FailureKind>(r#""new""#).unwrap(), FailureKind::Other);
}

#[test]
fn a_good_result_does_not_stand_past_a_paid_call_or_a_damaged_result() {
    let good = r#"{"type":"result","subtype":"success","is_error":false}"#;
    for after in [
        r#"{"type":"system","subtype":"status","status":"compacting"}"#,
        r#"{"type":"stream_event","event":{"type":"message_start"},"parent_tool_use_id":null}"#,
        r#"warn: {"type":"result","subtype":"error_max_turns"}"#,
        r#"{"type":"user","mess{"subtype":"error_max_turns","type":"result"}"#,
    ] {
        assert_eq!(outcome(&[good, after]).error_kind, Some(FailureKind::NoResult), "{after}");
    }
}

#[test]
fn totals_from_before_a_reset_are_kept() {
    let total = |usd| format!(r#"{{"type":"result","subtype":"success","total_cost_usd":{usd}}}"#);
    let reset = r#"{"type":"conversation_reset"}"#;
    assert_eq!(outcome(&[&total(1.0), reset, &total(0.25), &total(0.5)]).cost_usd, Some(1.5));
}

#[test]
fn zeroed_totals_after_paid_messages_are_an_unknown_cost() {
    let crash = r#"{"type":"result","subtype":"error_during_execution","total_cost_usd":0,
        "usage":{"output_tokens":0},"modelUsage":{}}"#
        .replace('\n', "");
    let paid = outcome(&[INIT, &said("1", "abc", None), &crash]);
    assert_eq!((paid.cost_usd, paid.tokens), (None, None));
    assert_eq!(paid.tokens_at_least.unwrap().output, 3);
    assert_eq!(outcome(&[INIT, &crash]).cost_usd, Some(0.0));
    let later = outcome(&[INIT, GOOD, INIT, &said("1", "abc", None), &crash]);
    assert_eq!((later.cost_usd, later.runs), (Some(0.5), 1));
    assert!(later.tokens_at_least.is_some());
}

#[test]
fn a_failure_caused_by_bad_lines_names_the_first() {
    for (lines, number) in [(&["a,b", "c,d"][..], 1), (&[INIT, &GOOD[..30], "more"], 2)] {
        let message = outcome(lines).error_message.unwrap();
        assert!(message.contains(&format!("line {number} is not")), "{message}");
    }
}
