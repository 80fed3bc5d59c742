//! What reading a stream allocates, by a counting allocator.

use std::borrow::Cow;
use std::hint::black_box;

use allocation_counter::measure;
use bytes::Bytes;
use sandlease_stream_json::{Block, Decoder, Event, Fold, Line, Text};

const RUNS: &str = concat!(
    include_str!("fixtures/2.1.358-background-bash.jsonl"),
    include_str!("fixtures/2.1.358-control-can-use-tool.jsonl"),
    include_str!("fixtures/2.1.358-compact-and-clear.jsonl"),
);
const TEXT_LEN: u64 = 1 << 20;

fn texts(line: &Line) -> impl Iterator<Item = Text<'_>> {
    let (said, heard) = match line.event() {
        Event::Assistant(message) => (Some(message.blocks()), None),
        Event::User(message) => (None, Some(message.blocks())),
        _ => (None, None),
    };
    let blocks = said.into_iter().flatten().chain(heard.into_iter().flatten());
    blocks.filter_map(|block| match block {
        Block::ToolResult(result) => result.blocks().find_map(Block::as_text),
        block => block.as_text(),
    })
}

fn read(lines: impl Iterator<Item = Line>) -> Fold {
    lines.inspect(|line| _ = black_box(texts(line).count())).collect()
}

/// A message, a tool result and a result, each with a long text.
fn long_lines(piece: &str) -> Bytes {
    let text = piece.repeat(TEXT_LEN as usize);
    [
        r#"{"type":"assistant","message":{"content":[{"type":"text","text":"@"}]}}"#,
        r#"{"type":"user","message":{"content":[{"type":"tool_result","content":"@"}]}}"#,
        r#"{"type":"result","subtype":"success","is_error":false,"result":"@"}"#,
    ]
    .map(|line| line.replace('@', &text) + "\n")
    .concat()
    .into()
}

#[test]
fn a_line_takes_less_than_one_allocation_on_average() {
    let copies = (0..200).map(|n| RUNS.replace("_mock", &format!("_{n:04}")));
    let stream = Bytes::from(copies.collect::<String>());
    let lines = stream.iter().filter(|&&byte| byte == b'\n').count() as u64;

    let shared = measure(|| _ = read(Decoder::new().decode_bytes(stream.clone()))).count_total;
    let piped = measure(|| _ = read(Decoder::new().decode_slice(&stream))).count_total;
    assert!(shared.max(piped) < lines, "{shared} and {piped} for {lines} lines");
}

#[test]
fn no_text_is_copied_until_it_is_asked_for() {
    let stream = long_lines("\\n");
    let mut fold = Fold::new();
    let reading = measure(|| fold = read(Decoder::new().decode_bytes(stream.clone())));
    assert!(reading.bytes_total < TEXT_LEN / 16, "{reading:?}");

    let asking = measure(|| assert!(fold.finish(None, "").is_success()));
    assert!(asking.bytes_total >= TEXT_LEN, "{asking:?}");
}

#[test]
fn decoding_copies_only_text_with_escapes() {
    for (piece, copies) in [("a", 0), ("\\n", 1)] {
        let line = Decoder::new().decode_bytes(long_lines(piece)).next().unwrap();
        let text = texts(&line).next().unwrap();
        assert_eq!(measure(|| _ = black_box(text.decode())).count_total, copies);
    }
}

#[test]
fn shared_text_outlives_its_line_on_another_thread_without_a_copy() {
    let line = Decoder::new().decode_bytes(long_lines("a")).next().unwrap();
    let text = texts(&line).next().unwrap();
    let address = text.escaped().as_ptr().addr();
    let mut shared = None;
    assert_eq!(measure(|| shared = Some(line.share(text))).count_total, 0);

    let other = Decoder::new().decode_slice(b"other").next().unwrap();
    assert!(other.share(text).as_text() == text);

    drop(line);
    let check = move || match shared.unwrap().as_text().decode() {
        Cow::Borrowed(text) => Some((text.as_ptr().addr(), text.len() as u64)),
        Cow::Owned(_) => None,
    };
    assert_eq!(std::thread::spawn(check).join().unwrap(), Some((address, TEXT_LEN)));
}
