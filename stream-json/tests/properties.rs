//! Seeded properties of the decoder, with serde_json as the oracle.
#![cfg(test)]

use std::iter;

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use sandlease_stream_json::{Decoder, Fold, Json, Line};
use serde_json::{Value, json};

const STREAM: &[u8] = concat!(
    include_str!("fixtures/non-json-noise.jsonl"),
    include_str!("fixtures/ansi-prefix.jsonl"),
    include_str!("fixtures/lone-surrogate.jsonl"),
    include_str!("fixtures/1.0.128-oauth-usage-limit.jsonl"),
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
        let whole: Vec<_> = decoder().decode_bytes(STREAM.into()).map(describe).collect();
        let (mut decoder, mut chunked) = (decoder(), Vec::new());
        for chunk in STREAM.chunks(len) {
            decoder.push(chunk);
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
        let count = stream.split(|&b| b == b'\n').filter(|l| !l.trim_ascii().is_empty()).count();
        prop_assert_eq!(Fold::from_iter(lines).finish(None, "").lines, count as u64);
    }
}
