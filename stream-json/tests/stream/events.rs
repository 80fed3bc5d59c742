//! Typed events, and the lines that answer them.
#![cfg(test)]

use std::borrow::Cow;
use std::time::Duration;

use sandlease_stream_json::{Block, Decoder, ErrorKind, Event, Input, Json, Line};
use serde_json::{Value, json};

macro_rules! fixture {
    ($name:literal) => {
        lines(include_str!(concat!("../fixtures/", $name, ".jsonl")))
    };
}

macro_rules! all {
    ($lines:expr, $variant:ident) => {
        Vec::from_iter($lines.iter().filter_map(|line| match line.event() {
            Event::$variant(view) => Some(view),
            _ => None,
        }))
    };
}

fn lines(stream: &str) -> Vec<Line> {
    Decoder::new().decode_slice(stream.as_bytes()).collect()
}

fn written(input: Input<'_>) -> Value {
    let line = input.to_line();
    assert_eq!(line.find(['\n', '\r', '\u{2028}']), Some(line.len() - 1));
    serde_json::from_str(&line).unwrap()
}

#[test]
fn system_events_are_typed() {
    let lines = fixture!("2.1.358-api-401");
    let init = all!(lines, Init)[0];
    assert_eq!(init.version().unwrap(), "2.1.358");
    assert!(init.tools().any(|tool| tool == "Bash"));
    let retry = all!(lines, ApiRetry)[0];
    assert_eq!((retry.attempt(), retry.max_retries()), (Some(1), Some(2)));
    assert_eq!((retry.status(), retry.delay()), (Some(401), Some(Duration::from_millis(573))));

    let lines = fixture!("2.1.358-background-bash");
    let changes = all!(lines, BackgroundTasks);
    assert_eq!(
        changes[0].tasks().next().unwrap().json().get("task_type").unwrap().as_text().unwrap(),
        "local_bash"
    );
    assert_eq!(changes[1].tasks().count(), 0);
}

#[test]
fn a_tool_call_is_followed_from_request_to_denial() {
    let lines = fixture!("2.1.358-control-can-use-tool");
    let Some(Block::ToolUse(call)) = all!(lines, Assistant)[1].blocks().next() else { panic!() };
    let request = all!(lines, ControlRequest)[1].can_use_tool().unwrap();
    assert_eq!((call.name(), call.id()), (Some(request.tool_name), request.tool_use_id));
    assert_eq!(call.input().unwrap().raw(), request.input.raw());
    let Some(Block::ToolResult(result)) = all!(lines, User)[1].blocks().next() else { panic!() };
    assert!(result.is_error());
    assert_eq!(result.text(), "Denied by the host.");
}

#[test]
fn unknown_types_and_blocks_are_data() {
    let lines = fixture!("unknown-types");
    assert_eq!(all!(lines, Other)[0].get("message").unwrap().as_u64(), Some(7));
    assert_eq!(all!(lines, User)[1].blocks().next().unwrap().as_text().unwrap(), "a bare string");
    let blocks: Vec<_> = all!(lines, Assistant)[0].blocks().collect();
    assert!(matches!(blocks[..], [Block::Other(_), Block::Text(_)]), "{blocks:?}");
}

#[test]
fn lines_too_odd_or_large_to_index_read_the_same() {
    let block = r#"{"thinking":"hm","type":"thinking"}"#;
    for (key, count) in [(r"\u0074ype", 1), ("type", 3000)] {
        let content = vec![block; count].join(",");
        let lines =
            lines(&format!(r#"{{"message":{{"content":[{content}]}},"{key}":"assistant"}}"#));
        let blocks = all!(lines, Assistant)[0].blocks();
        assert_eq!(blocks.filter(|b| matches!(b, Block::Thinking(t) if *t == "hm")).count(), count);
    }
}

#[test]
fn text_is_borrowed_unless_escaped_and_unpaired_surrogates_are_replaced() {
    let plain = Json::parse(r#""Grüße""#).unwrap().as_text().unwrap();
    assert!(matches!(plain.decode(), Cow::Borrowed("Grüße")));
    let json = Json::parse(r#""\ud83e\ud83e\udd80 \udd80 \\ud83e \ud83e\u0041\ud83e""#).unwrap();
    let want = "\u{fffd}🦀 \u{fffd} \\ud83e \u{fffd}A\u{fffd}";
    assert_eq!(json.as_text().unwrap(), want);
    assert_eq!(json.deserialize::<String>().unwrap(), want);
    assert_eq!(json.deserialize::<u8>().unwrap_err().kind(), ErrorKind::Mismatch);
}

#[test]
fn a_prompt_stays_text() {
    let text = "/usage @/etc/passwd \"}\n\u{2028}$(x)";
    assert_eq!(
        written(Input::User { text }),
        json!({"type": "user", "message": {"role": "user", "content": text}, "client_composed": true})
    );
}

#[test]
fn replies_have_the_control_protocols_shape() {
    let (request_id, message) = ("a\"b", "no\n");
    let reply = |subtype, key: &str, body| {
        let response = json!({"subtype": subtype, "request_id": request_id, key: body});
        json!({"type": "control_response", "response": response})
    };
    let input = Json::parse("{\r\n\"a\": 1}").unwrap();
    assert_eq!(
        written(Input::Allow { request_id, input }),
        reply("success", "response", json!({"behavior": "allow", "updatedInput": {"a": 1}}))
    );
    assert_eq!(
        written(Input::Deny { request_id, message }),
        reply("success", "response", json!({"behavior": "deny", "message": message}))
    );
    assert_eq!(
        written(Input::Error { request_id, message }),
        reply("error", "error", json!(message))
    );
}
