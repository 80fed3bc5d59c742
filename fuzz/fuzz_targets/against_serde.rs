//! We accept what serde_json accepts, and it reads the same through our accessors.
#![no_main]

use sandlease_stream_json::{Block, Decoder, Event, Json};
use serde::de::IgnoredAny;
use serde_json::Value;

fn rebuild(json: Json<'_>) -> Value {
    let member = |(key, _): (sandlease_stream_json::Text<'_>, _)| {
        let key = key.decode().into_owned();
        let value = rebuild(json.get(&key).unwrap());
        (key, value)
    };
    match json.raw().as_bytes()[0] {
        b'{' => json.members().map(member).collect(),
        b'[' => json.items().map(rebuild).collect(),
        b'"' => json.as_text().unwrap().decode().into(),
        _ => json.raw().parse().unwrap(),
    }
}

/// With a repeated key, `rebuild` would visit one value again and again at each depth.
fn has_repeated_keys(json: Json<'_>) -> bool {
    let mut keys = std::collections::BTreeSet::new();
    json.members().any(|(key, it)| !keys.insert(key.decode()) || has_repeated_keys(it))
        || json.items().any(has_repeated_keys)
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    // Shorter text cannot pass our limit on nesting, which serde_json does not have here.
    if let Ok(text) = str::from_utf8(data)
        && text.len() <= 2048
    {
        assert_eq!(Json::parse(text).is_ok(), serde_json::from_str::<IgnoredAny>(text).is_ok());
    }
    for line in Decoder::new().decode_slice(data) {
        assert!(line.json().is_none() || serde_json::from_slice::<IgnoredAny>(line.raw()).is_ok());
        let Ok(value) = serde_json::from_slice::<Value>(line.raw()) else { continue };
        assert_eq!(line.json().is_some(), value["type"].is_string());
        let Some(json) = line.json() else { continue };
        if !has_repeated_keys(json) {
            assert_eq!(rebuild(json), value);
        }
        let id = line.session_id().map(|id| id.decode());
        assert_eq!(id.as_deref(), value["session_id"].as_str());
        assert_eq!(matches!(line.event(), Event::Result(_)), value["type"] == "result");

        if let Event::Assistant(message) = line.event()
            && let Some(blocks) = value["message"]["content"].as_array()
        {
            let ours = message.blocks().filter_map(Block::as_text).map(|text| text.decode());
            let texts = blocks.iter().filter(|block| block["type"] == "text");
            assert!(ours.eq(texts.filter_map(|block| block["text"].as_str())));
        }
    }
});
