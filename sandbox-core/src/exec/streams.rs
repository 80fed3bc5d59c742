//! The two ends of a stream of bytes to or from a command.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use futures::{Stream, StreamExt};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::sync::mpsc;
use tokio_util::sync::PollSender;

use crate::{Error, ErrorKind, Result};

/// Chunks in flight on each stream: a reader that stops reading soon stops the command.
const CHUNKS_IN_FLIGHT: usize = 8;
const MAX_WRITE_BYTES: usize = 64 * 1024;
const MAX_CAPTURE_BYTES: usize = 64 << 20;

pub(super) fn stream() -> (Input, Output) {
    let (sender, chunks) = mpsc::channel(CHUNKS_IN_FLIGHT);
    (Input(PollSender::new(sender)), Output { chunks, unread: Bytes::new() })
}

/// A command's standard input, as an [`AsyncWrite`]. Drop it or shut it down for end-of-file.
#[derive(Debug)]
pub struct Input(PollSender<Bytes>);

impl Input {
    /// Queues all of the bytes, waiting while the command is behind. Cancelling queues nothing.
    ///
    /// # Errors
    /// [`ErrorKind::NotRunning`] once the command has ended or closed its input.
    pub async fn write(&self, bytes: impl Into<Bytes>) -> Result<()> {
        self.0.get_ref().ok_or_else(closed)?.send(bytes.into()).await.map_err(|_| closed())
    }
}

fn closed() -> Error {
    Error::new(ErrorKind::NotRunning, "the command no longer reads its input")
}

impl AsyncWrite for Input {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let bytes = &bytes[..bytes.len().min(MAX_WRITE_BYTES)];
        ready!(self.0.poll_reserve(context))
            .and_then(|()| self.0.send_item(Bytes::copy_from_slice(bytes)))
            .map_err(|_| io::Error::new(io::ErrorKind::BrokenPipe, closed()))?;
        Poll::Ready(Ok(bytes.len()))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.0.abort_send();
        self.0.close();
        Poll::Ready(Ok(()))
    }
}

/// A command's standard output or error, as an [`AsyncRead`] or a [`Stream`] of chunks.
///
/// It ends after all that was written before the command ended, however it ended.
#[derive(Debug)]
pub struct Output {
    chunks: mpsc::Receiver<Bytes>,
    /// What a short read left of a chunk.
    unread: Bytes,
}

impl Output {
    /// The next chunk, never empty, or `None` at the end. Cancelling loses nothing.
    pub async fn chunk(&mut self) -> Option<Bytes> {
        self.next().await
    }

    /// Reads to the end and keeps only the last `limit` bytes.
    pub async fn tail(mut self, limit: usize) -> Vec<u8> {
        let mut tail = Vec::new();
        while let Some(chunk) = self.chunk().await {
            tail.extend_from_slice(&chunk);
            if tail.len() > limit.saturating_mul(2) {
                tail.drain(..tail.len() - limit);
            }
        }
        tail.split_off(tail.len().saturating_sub(limit))
    }

    pub(super) async fn capture(mut self) -> Result<Vec<u8>> {
        let mut all = Vec::new();
        while let Some(chunk) = self.chunk().await {
            if all.len() + chunk.len() > MAX_CAPTURE_BYTES {
                let message = "the command wrote over 64 MiB; read it as a stream with `exec`";
                return Err(Error::new(ErrorKind::TooLarge, message));
            }
            all.extend_from_slice(&chunk);
        }
        Ok(all)
    }
}

impl Stream for Output {
    type Item = Bytes;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Bytes>> {
        // An empty chunk would read as end-of-file.
        while self.unread.is_empty() {
            let Some(chunk) = ready!(self.chunks.poll_recv(context)) else { return None.into() };
            self.unread = chunk;
        }
        Poll::Ready(Some(std::mem::take(&mut self.unread)))
    }
}

impl AsyncRead for Output {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let mut chunk = ready!(self.poll_next_unpin(context)).unwrap_or_default();
        self.unread = chunk.split_off(chunk.len().min(buffer.remaining()));
        buffer.put_slice(&chunk);
        Poll::Ready(Ok(()))
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    #[tokio::test]
    async fn reads_and_chunks_mix_and_only_a_shutdown_ends_them() {
        let (mut input, mut output) = stream();
        input.write("").await.unwrap();
        input.write_all(b"abc").await.unwrap();
        assert_eq!(output.read_u8().await.unwrap(), b'a');
        assert_eq!(output.chunk().await.unwrap(), "bc");

        let (sent, mut received) = (vec![7; 20 * MAX_WRITE_BYTES + 1], Vec::new());
        let send = async { input.write_all(&sent).await.and(input.shutdown().await) };
        tokio::try_join!(send, output.read_to_end(&mut received)).unwrap();
        assert!(received == sent);
        assert_eq!(input.write_all(b"x").await.unwrap_err().kind(), io::ErrorKind::BrokenPipe);
    }
}
