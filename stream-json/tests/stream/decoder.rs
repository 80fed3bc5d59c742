//! Framing, limits and the adapters.
#![cfg(test)]

use std::io::{self, Read};

use bytes::Bytes;
use sandlease_stream_json::{Decoder, ErrorKind, Event, Line};

const PING: &str = r#"{"type":"ping"}"#;

fn fault(line: &Line) -> Option<ErrorKind> {
    if let Event::Bad(error) = line.event() { Some(error.kind()) } else { None }
}

fn faults(stream: impl AsRef<[u8]>) -> Vec<Option<ErrorKind>> {
    Decoder::new().decode_slice(stream.as_ref()).map(|line| fault(&line)).collect()
}

#[test]
fn boms_escapes_and_line_endings_are_dropped() {
    let stream = format!(
        "\u{feff}{PING}\r\n \r\n\x1b[2J\x1b[?25l\x1bc\x1b(B{PING}\n\x1b]0;a\x07\x1b]0;b\x1b\\ {PING}"
    );
    let lines: Vec<_> = Decoder::new().decode_slice(stream.as_bytes()).collect();
    assert_eq!(lines.iter().map(Line::number).collect::<Vec<_>>(), [1, 3, 4]);
    assert!(lines.iter().all(|line| line.raw() == PING && fault(line).is_none()));
}

#[test]
fn a_bad_line_is_reported_and_the_stream_goes_on() {
    for (line, kind) in [
        ("{", ErrorKind::NotJson),
        ("\x1b[", ErrorKind::NotJson),
        (r#"{"type":"a"}{"type":"b"}"#, ErrorKind::NotJson),
        (r#"{"type":"a","x":"\q"}"#, ErrorKind::NotJson),
        ("42", ErrorKind::NoType),
        (r#"["a", {"type":"a"}]"#, ErrorKind::NoType),
        ("[debug] ready", ErrorKind::NotJson),
        (r#"{"type":7,"message":{"type":"a"}}"#, ErrorKind::NoType),
    ] {
        assert_eq!(faults(format!("{line}\n{PING}")), [Some(kind), None], "{line}");
    }
}

#[test]
fn an_event_that_is_cut_off_is_one_bad_line_and_hides_no_other() {
    for cut in ["{\n 2", "{\n  \"a\": 1,", "{\n\"a\": 1", "{\n\"a\": [\n{\n\"b\": {\r\n"] {
        let stream = format!("{cut}\n{PING}\n{PING}\n");
        assert_eq!(faults(stream), [Some(ErrorKind::NotJson), None, None], "{cut}");
    }
}

#[test]
fn a_line_too_large_for_an_index_reads_the_same() {
    for members in [100, 1000, 20_000] {
        let many = String::from_iter((0..members).map(|n| format!(r#""key{n}":[{n}],"#)));
        let stream = format!("{{{many}\"type\":\"a\"}}\n");
        let line = Decoder::new().decode_bytes(stream.into()).next().unwrap().clone();
        let json = line.json().unwrap();
        assert_eq!(
            (json.get("key99").unwrap().raw(), json.members().count()),
            ("[99]", members + 1)
        );
        assert!(json.get("key0\":[0],\"key1").is_none());
    }
}

#[test]
fn invalid_utf8_is_fixed() {
    let line = Decoder::new().decode_slice(b"{\"type\":\"a\",\"x\":\"b\xffc\"}").next().unwrap();
    assert_eq!(line.json().unwrap().get("x").unwrap().as_text().unwrap(), "b\u{fffd}c");
}

#[test]
fn nesting_is_limited_but_brackets_in_text_are_not() {
    let nested = |n| format!(r#"{{"type":"a","x":{}{}}}"#, "[".repeat(n), "]".repeat(n));
    assert_eq!(faults(nested(1023)), [None]);
    assert_eq!(faults(nested(1024)), [Some(ErrorKind::TooDeep)]);
    assert_eq!(faults(nested(100_000)), [Some(ErrorKind::TooDeep)]);
    assert_eq!(faults("[".repeat(100_000)), [Some(ErrorKind::NotJson)]);
    assert_eq!(faults(format!(r#"{{"type":"a","x":"\"{}"}}"#, "[".repeat(5000))), [None]);
}

#[test]
fn a_line_of_megabytes_is_read() {
    let text = "x".repeat(3 << 20);
    assert_eq!(faults(format!(r#"{{"type":"user","message":{{"content":"{text}"}}}}"#)), [None]);
}

#[test]
fn a_line_over_the_limit_is_reported_once_and_before_it_ends() {
    let mut decoder = Decoder::new().with_max_line_len(PING.len());
    decoder.push(format!("{PING}\n{PING}x"));
    assert_eq!(fault(&decoder.next_line().unwrap()), None);
    let line = decoder.next_line().unwrap();
    let Event::Bad(error) = line.event() else { panic!("{line:?}") };
    assert_eq!(error.to_string(), "line 2 is over 15 bytes and was skipped; raise the line limit");

    let rest = Bytes::from(PING.as_bytes().to_vec());
    decoder.push(rest.clone());
    assert!(decoder.next_line().is_none() && rest.is_unique());
    decoder.push(format!("\n{PING}\n"));
    assert_eq!(decoder.next_line().unwrap().number(), 3);
}

#[test]
fn a_line_shares_its_chunk_and_crosses_threads() {
    let chunk = Bytes::from(format!("{PING}\n"));
    let line = Decoder::new().decode_bytes(chunk.clone()).next().unwrap();
    let line = std::thread::spawn(move || line.clone()).join().unwrap();
    assert_eq!(line.json().unwrap().raw().as_ptr(), chunk.as_ptr());
}

#[test]
fn a_read_error_comes_after_what_was_read() {
    struct Failing(Vec<io::ErrorKind>);
    impl Read for Failing {
        fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
            Err(self.0.pop().expect("no read after a failure").into())
        }
    }
    let failing = Failing(vec![io::ErrorKind::BrokenPipe, io::ErrorKind::Interrupted]);
    let items = Decoder::new().decode_reader(PING.as_bytes().chain(failing));
    let items: Vec<_> = items.map(|item| item.map(|l| l.number()).map_err(|e| e.kind())).collect();
    assert_eq!(items, [Ok(1), Err(io::ErrorKind::BrokenPipe)]);
}

#[cfg(feature = "futures")]
#[test]
fn streams_wait_for_whole_lines_and_end_at_an_error() {
    use futures::channel::mpsc;
    use futures::{FutureExt, StreamExt, TryStreamExt, stream};

    let (send, chunks) = mpsc::unbounded();
    let mut lines = Decoder::new().decode_stream(chunks);
    send.unbounded_send(Bytes::from(&PING[..5])).unwrap();
    assert!(lines.next().now_or_never().is_none());
    send.unbounded_send(Bytes::from(&PING[5..])).unwrap();
    drop(send);
    assert_eq!(lines.next().now_or_never().flatten().unwrap().raw(), PING);

    let chunks = stream::iter([Ok(Bytes::from(PING)), Err("lost"), Ok(Bytes::from(PING))]);
    let items = Decoder::new().decode_try_stream(chunks).map_ok(|line| line.number());
    assert_eq!(items.collect::<Vec<_>>().now_or_never().unwrap(), [Ok(1), Err("lost")]);
}
