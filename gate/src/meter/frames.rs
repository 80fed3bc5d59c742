//! Bedrock's streams, in which each event of the Messages API lies in a binary frame.

use std::io::Write;

use aws_smithy_eventstream::frame::{DecodedFrame, MessageFrameDecoder};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::BytesMut;
use serde_json::Value;

use super::scanner::Scanner;

/// AWS allows no larger frame.
const MAX_FRAME_BYTES: usize = 25 << 20;

#[derive(Default)]
pub(super) struct Frames {
    decoder: MessageFrameDecoder,
    unread: BytesMut,
}

impl Frames {
    pub(super) fn push(&mut self, bytes: &[u8], scanner: &mut Scanner) -> std::io::Result<()> {
        if self.unread.len() < MAX_FRAME_BYTES {
            self.unread.extend_from_slice(bytes);
        }
        while let Ok(DecodedFrame::Complete(frame)) = self.decoder.decode_frame(&mut self.unread) {
            let chunk: Value = serde_json::from_slice(frame.payload()).unwrap_or_default();
            let event = chunk["bytes"].as_str().and_then(|it| BASE64_STANDARD.decode(it).ok());
            // Any other frame is an exception, such as throttling.
            scanner.write_all(event.as_deref().unwrap_or(br#"{"error":{}}"#))?;
            scanner.write_all(b"\n")?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::super::messages::Messages;
    use super::super::protocol::{Protocol, Request};
    use super::*;

    fn frame(event: &str) -> Vec<u8> {
        let payload = format!(r#"{{"bytes":"{}"}}"#, BASE64_STANDARD.encode(event));
        let mut frame = [payload.len() as u32 + 16, 0].map(u32::to_be_bytes).concat();
        for rest in [payload.as_bytes(), b""] {
            let mut crc = flate2::Crc::new();
            crc.update(&frame);
            frame.extend(crc.sum().to_be_bytes().iter().chain(rest));
        }
        frame
    }

    #[test]
    fn frames_may_be_cut_anywhere() {
        let start = frame(r#"{"message":{"model":"m","usage":{"input_tokens":7}}}"#);
        let stream = [start, frame(r#"{"usage":{"output_tokens":9}}"#)].concat();
        for size in 1..=stream.len() {
            let mut scanner = Scanner::new(Messages.reader(&Request::default()), true);
            let mut frames = Frames::default();
            stream.chunks(size).for_each(|it| frames.push(it, &mut scanner).unwrap());
            let (progress, tokens) = (&scanner.progress, scanner.progress.parts[0].tokens);
            assert_eq!((tokens.input, tokens.output, progress.is_final), (7, 9, true));
        }
    }
}
