//! Seeded properties of the decoder, with serde_json as the oracle.
#![cfg(test)]

use std::iter;

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use sandlease_stream_json::{Block, Decoder, Event, Fold, Json, Line};
use serde::de::IgnoredAny;
use serde_json::{Value, json};

const STREAM: &[u8] = concat!(
    include_str!("../fixtures/non-json-noise.jsonl"),
    include_str!("../fixtures/ansi-prefix.jsonl"),
    include_str!("../fixtures/lone-surrogate.jsonl"),
    include_str!("../fixtures/1.0.128-oauth-usage-limit.jsonl"),
)
.as_bytes();

/// Favours the keys that the index descends into.
fn values() -> impl Strategy<Value = Value> {
    let key = select(&["message", "content", "usage", "modelUsage", "", "a", "\n"][..]);
    let leaf = prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::from),
        any::<i32>().prop_map(Value::from),
        r#"[a "\\/,:{}\[\]é🦀\x00-\x1f]{0,8}"#.prop_map(Value::from),
    ];
    leaf.prop_recursive(4, 24, 3, move |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..3).prop_map(Value::from),
            prop::collection::vec((key.clone(), inner), 0..3).prop_map(Value::from_iter),
        ]
    })
}

/// Reads a value through the accessors alone.
fn rebuild(json: Json<'_>) -> Value {
    let value = match json.raw().as_bytes()[0] {
        b'{' => json.members().map(|(k, _)| (k, rebuild(json.get(&k.decode()).unwrap()))).collect(),
        b'[' => json.items().map(rebuild).collect(),
        b'"' => json.as_text().unwrap().decode().into(),
        _ => json.raw().parse().unwrap(),
    };
    assert_eq!(json.deserialize::<Value>().unwrap(), value);
    assert_eq!(json.raw(), json.raw().trim());
    value
}

/// Writes a value with its keys rotated, and an unknown field in each object that has a `type`.
fn disturb(value: &Value, turn: usize, unknown: &Value) -> String {
    match value {
        Value::Object(members) => {
            let member = |(key, value): (&String, &Value)| {
                // These two are the model's own data, which is passed on as it is.
                let is_data = key == "structured_output" || key == "input";
                format!(
                    "{}:{}",
                    json!(key),
                    if is_data { value.to_string() } else { disturb(value, turn, unknown) }
                )
            };
            let mut parts: Vec<_> = members.iter().map(member).collect();
            parts.extend(members.contains_key("type").then(|| format!(r#""novel":{unknown}"#)));
            let by = turn % parts.len().max(1);
            parts.rotate_left(by);
            format!("{{{}}}", parts.join(","))
        }
        Value::Array(items) => {
            format!(
                "[{}]",
                items.iter().map(|it| disturb(it, turn, unknown)).collect::<Vec<_>>().join(",")
            )
        }
        other => other.to_string(),
    }
}

/// The kind of event, and what its typed accessors give.
fn typed(line: &Line) -> String {
    let block = |block| match block {
        Block::ToolUse(call) => {
            format!("{:?}", (call.id(), call.name(), call.input().map(Json::raw)))
        }
        Block::ToolResult(result) => format!("{:?}", (result.tool_use_id(), result.text())),
        other => format!("{:?}", other.as_text()),
    };
    let fields = match line.event() {
        Event::Init(it) => format!("{:?}", (it.session_id(), it.model(), it.version())),
        Event::Assistant(it) => {
            it.blocks().map(block).chain([format!("{:?}", it.usage())]).collect()
        }
        Event::User(it) => it.blocks().map(block).collect(),
        Event::RateLimit(it) => format!("{:?}", (it.status(), it.resets_at())),
        Event::BackgroundTasks(it) => format!("{:?}", Vec::from_iter(it.tasks().map(|it| it.id()))),
        Event::ControlRequest(it) => format!("{:?}", it.can_use_tool().map(|it| it.tool_name)),
        _ => String::new(),
    };
    format!("{:?} {fields}", std::mem::discriminant(&line.event()))
}

const RUNS: [&str; 5] = [
    include_str!("../fixtures/2.1.358-background-bash.jsonl"),
    include_str!("../fixtures/2.1.358-control-can-use-tool.jsonl"),
    include_str!("../fixtures/2.1.358-resume-second.jsonl"),
    include_str!("../fixtures/2.1.358-oauth-usage-limit.jsonl"),
    include_str!("../fixtures/several-results.jsonl"),
];

const PIECES: [&str; 26] = [
    "", "\"", "\\", "\\u", "\\u12", "\\/", "{", "}", "[", "]", ",", ":", " ", "\t", "\r", "\0",
    "\x1f", "\x7f", "0", "1", "-", "+", ".", "e", "null", "é",
];

fn describe(line: Line) -> String {
    format!("{line:?} {:?}", line.raw())
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_chunking_gives_the_same_lines(len in 1..400_usize, limit in 0..1200_usize) {
        let decoder = || Decoder::new().with_max_line_len(limit);
        let event = json!({"type": "a", "text": ["]}\"\\", {}]});
        let documents = format!("{:#}\n{event:#}\n[{event},{event}]\n", json!([event, event]));
        let stream = [documents.as_bytes(), STREAM].concat();
        let whole: Vec<_> = decoder().decode_slice(&stream).map(describe).collect();
        let (mut decoder, mut chunked) = (decoder(), Vec::new());
        for chunk in stream.chunks(len) {
            decoder.push(chunk.to_vec());
            chunked.extend(iter::from_fn(|| decoder.next_line()).map(describe));
        }
        prop_assert_eq!(chunked, whole);
    }

    #[test]
    fn any_line_reads_as_in_serde_json(a in values(), b in values(), spaced: bool) {
        let blocks = json!([{"a": a, "b": b}, {"c": 1}]);
        for message in [a.clone(), json!({"content": b}), json!({"content": blocks, "usage": b})] {
            let value = json!({"message": message, "modelUsage": b, "type": "assistant"});
            let text = if spaced { format!("{value:#}").replace('\n', "\t") } else { value.to_string() };
            let line = Decoder::new().decode_bytes(text.into()).next().unwrap();
            prop_assert_eq!(rebuild(line.json().unwrap()), value);
        }
    }

    #[test]
    fn the_scanner_accepts_what_serde_json_accepts(
        value in values(),
        text in r#"([a-z ]{0,40}(\\n|\\\\|\\"|\\u00e9|\\ud83e|é)?){0,5}"#,
        edits in prop::collection::vec((any::<Index>(), select(&PIECES[..]), 0..2_usize), 40),
    ) {
        let valid = format!(r#"{{"type":"a","n":[-0.5e+10,0,12],"message":{value},"t":"{text}"}}"#);
        for (at, piece, replaced) in edits {
            let mut chars: Vec<_> = valid.chars().collect();
            // The type stays, so that the line is good exactly if it is JSON.
            let at = 11 + at.index(chars.len() - 11);
            chars.splice(at..at + replaced, piece.chars());
            let text = String::from_iter(chars);
            let is_json = serde_json::from_str::<IgnoredAny>(&text).is_ok();
            let line = Decoder::new().decode_slice(text.as_bytes()).next().unwrap();
            prop_assert_eq!((Json::parse(&text).is_ok(), line.json().is_some()), (is_json, is_json), "{}", text);
            // A whole line in one chunk, and an event of an array, take a shorter way.
            let mut ended = Decoder::new().decode_bytes(format!("{text}\n{valid}\n").into());
            prop_assert_eq!(describe(ended.next().unwrap()), describe(line));
            for line in Decoder::new().decode_bytes(format!("[{valid},{text},{valid}]").into()) {
                prop_assert!(line.json().is_none() || serde_json::from_slice::<IgnoredAny>(line.raw()).is_ok());
            }
        }
    }

    #[test]
    fn key_order_and_unknown_fields_change_nothing(run in select(&RUNS[..]), turn in 0..40_usize, unknown in values()) {
        let read = |stream: &str| {
            let lines: Vec<_> = Decoder::new().decode_slice(stream.as_bytes()).collect();
            let kinds: Vec<_> = lines.iter().map(typed).collect();
            (kinds, json!(Fold::from_iter(lines).finish(None, "")))
        };
        let rewrite = |line: &str| disturb(&line.parse().unwrap(), turn, &unknown) + "\n";
        let plain = |line: &str| format!("{}\n", line.parse::<Value>().unwrap());
        prop_assert_eq!(read(&run.lines().map(rewrite).collect::<String>()), read(&run.lines().map(plain).collect::<String>()));
    }

    #[test]
    fn no_cut_before_the_end_of_the_first_result_is_a_success(run in select(&RUNS[..]), at: Index) {
        let result = run.find(r#""type":"result""#).unwrap();
        let end = result + run[result..].find('\n').unwrap();
        let cut = &run.as_bytes()[..at.index(end)];
        prop_assert!(!Fold::from_iter(Decoder::new().decode_slice(cut)).finish(Some(0), "").is_success());
    }

    #[test]
    fn damage_loses_no_line_and_no_valid_line_is_bad(
        edits in prop::collection::vec((any::<Index>(), select(&b"{}[]\":,\\u0 \x1b\xff"[..])), 1..20),
    ) {
        let mut stream = STREAM.to_vec();
        for (at, byte) in edits {
            *at.get_mut(&mut stream) = byte;
        }
        let lines: Vec<_> = Decoder::new().decode_slice(&stream).collect();
        for line in &lines {
            if let Ok(value) = serde_json::from_slice::<Value>(line.raw()) {
                prop_assert_eq!(line.json().map(rebuild), value["type"].is_string().then_some(value));
            }
        }
        // An event may be spread over lines, as a lone `{` and an indented line are, and an array
        // may put several on one. So lines are accounted for by their numbers.
        let numbered = (1..).zip(stream.split(|&b| b == b'\n'));
        let written: Vec<(u64, _)> = numbered.filter(|(_, it)| !it.trim_ascii().is_empty()).collect();
        let last = |line: &Line| line.number() + line.raw().iter().filter(|&&b| b == b'\n').count() as u64;
        for (number, text) in &written {
            let line = lines.iter().find(|it| (it.number()..=last(it)).contains(number));
            let is_event = serde_json::from_slice::<Value>(text).is_ok_and(|it| it["type"].is_string());
            prop_assert!(line.is_some_and(|it| !is_event || it.json().is_some()), "line {}", number);
        }
        let has_document = lines.iter().any(|it| last(it) > it.number())
            || written.iter().any(|(_, it)| it.trim_ascii().strip_prefix(b"[").is_some_and(|it| it.trim_ascii().starts_with(b"{")));
        let count = if has_document { lines.len() } else { written.len() };
        prop_assert_eq!(Fold::from_iter(lines).finish(None, "").lines, count as u64);
    }
}
