//! However the input is cut, and whatever the line limit, the lines are the same.
#![no_main]

use sandlease_stream_json::{Decoder, Line};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let (chunk_len, limit) = (data.len() % 97 + 1, data.len() * 7919 % 2000);
    let decoder = || Decoder::new().with_max_line_len(limit);
    let describe = |line: Line| format!("{} {:?} {:?}", line.number(), line.event(), line.raw());
    let whole: Vec<_> = decoder().decode_slice(data).map(describe).collect();

    let (mut decoder, mut chunked) = (decoder(), Vec::new());
    for chunk in data.chunks(chunk_len) {
        decoder.push(chunk.to_vec());
        chunked.extend(std::iter::from_fn(|| decoder.next_line()).map(describe));
    }
    decoder.finish();
    chunked.extend(std::iter::from_fn(|| decoder.next_line()).map(describe));
    assert_eq!(chunked, whole);
});
