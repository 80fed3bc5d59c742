//! Drives a decoder from a `Stream`.

use std::convert::Infallible;
use std::task::{Poll, ready};

use bytes::Bytes;
use futures::stream::{Stream, StreamExt, poll_fn};

use crate::{Decoder, Line};

impl Decoder {
    /// The lines of a stream of chunks.
    ///
    /// Cancelling a wait for the next line loses nothing.
    pub fn decode_stream<S>(self, chunks: S) -> impl Stream<Item = Line> + Unpin + use<S>
    where
        S: Stream<Item = Bytes>,
    {
        self.decode_try_stream(chunks.map(Ok::<_, Infallible>)).map(|Ok(line)| line)
    }

    /// The lines of a stream of chunks that can fail.
    ///
    /// An error is the last item, after any line that it cut short. Cancelling a
    /// wait for the next line loses nothing.
    pub fn decode_try_stream<S, E>(
        mut self,
        chunks: S,
    ) -> impl Stream<Item = Result<Line, E>> + Unpin + use<S, E>
    where
        S: Stream<Item = Result<Bytes, E>>,
    {
        let mut chunks = Box::pin(chunks);
        let mut failure = None;
        poll_fn(move |cx| {
            loop {
                let line = self.next_line();
                if line.is_some() || self.finished {
                    return Poll::Ready(line.map(Ok).or_else(|| failure.take().map(Err)));
                }
                let next = ready!(chunks.as_mut().poll_next(cx));
                match next.and_then(|chunk| chunk.map_err(|error| failure = Some(error)).ok()) {
                    Some(chunk) => self.push(chunk),
                    None => self.finish(),
                }
            }
        })
    }
}
