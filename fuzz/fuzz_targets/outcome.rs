//! An outcome is a success only after a good result, and is sound in itself.
#![no_main]

use sandlease_stream_json::{Decoder, FailureKind, Fold, Line, Outcome};
use serde_json::Value;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let lines: Vec<Line> = Decoder::new().decode_slice(data).collect();
    let exit_code = [None, Some(0), Some(1), Some(137)][data.len() % 4];
    let outcome = Fold::from_iter(lines.clone()).finish(exit_code, "");

    assert_eq!(outcome.lines, lines.len() as u64);
    assert_eq!(outcome.is_success(), outcome.error_kind.is_none());
    assert_eq!(outcome.is_success(), outcome.error_message.is_none());
    assert!(outcome.cost_usd.is_none_or(|usd| usd.is_finite() && usd >= 0.0));
    assert!(outcome.results > 0 || !outcome.is_success());
    assert!(
        outcome.results > 0
            || outcome.cost_usd.is_none()
            || outcome.runs > 1
            || outcome.error_kind == Some(FailureKind::SessionLog)
    );

    // serde_json is the judge, where it can read every line that we could.
    let read = lines.iter().filter(|line| line.json().is_some());
    let values: Result<Vec<Value>, _> = read.map(|it| serde_json::from_slice(it.raw())).collect();
    if let Ok(values) = values
        && outcome.is_success()
    {
        let last = values.iter().rfind(|value| value["type"] == "result").unwrap();
        assert!(last["subtype"] == "success" && last["is_error"] == false, "{last}");
    }

    let json = serde_json::to_string(&outcome).unwrap();
    if outcome.structured_output.is_none() {
        assert_eq!(serde_json::from_str::<Outcome>(&json).unwrap().status, outcome.status);
    }
});
