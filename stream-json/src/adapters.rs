//! Drives a decoder from memory or a blocking reader.

use std::io::{self, Read};
use std::iter;

use bytes::{Bytes, BytesMut};

use crate::{Decoder, Line};

const READ_LEN: usize = 64 * 1024;
const MIN_READ_LEN: usize = 4 * 1024;

impl Decoder {
    /// The lines of a whole stream, sharing its buffer.
    pub fn decode_bytes(mut self, stream: Bytes) -> impl Iterator<Item = Line> + use<> {
        self.push(stream);
        self.finish();
        iter::from_fn(move || self.next_line())
    }

    /// The lines of a whole stream. Lines are owned, so it is copied as they are
    /// taken; [`decode_bytes`](Self::decode_bytes) avoids that.
    pub fn decode_slice(self, stream: &[u8]) -> impl Iterator<Item = Line> + use<'_> {
        // Reading a slice cannot fail.
        self.decode_reader(stream).flatten()
    }

    /// The lines of a reader, each as soon as it has arrived. It needs no `BufReader`.
    ///
    /// A read error is the last item, after any line that it cut short.
    pub fn decode_reader<R: Read>(
        mut self,
        mut reader: R,
    ) -> impl Iterator<Item = io::Result<Line>> + use<R> {
        let mut spare = BytesMut::new();
        let mut failure = None;
        iter::from_fn(move || {
            loop {
                if let Some(line) = self.next_line() {
                    return Some(Ok(line));
                }
                if self.finished {
                    return failure.take().map(Err);
                }
                // Short reads share a buffer, which is zeroed only once.
                if spare.len() < MIN_READ_LEN {
                    spare = BytesMut::zeroed(READ_LEN);
                }
                match reader.read(&mut spare) {
                    Ok(0) => self.finish(),
                    Ok(len) => self.push(spare.split_to(len.min(spare.len()))),
                    Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                    Err(error) => {
                        failure = Some(error);
                        self.finish();
                    }
                }
            }
        })
    }
}
