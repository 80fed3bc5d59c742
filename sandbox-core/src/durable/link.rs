//! One connection to the relay, and the frames on it.
//!
//! A frame is a kind, a channel and a length, as `aNN` in Perl's `pack`, and then its payload.
//! `relay.pl` lists the kinds. All that arrives is the sandbox's word, and is held to limits.

use std::time::Duration;

use backon::{ExponentialBuilder, Retryable};
use bytes::{Buf, Bytes, BytesMut};
use tokio::time::{Instant, timeout};

use super::Transport;
use crate::{Error, ErrorKind, Execution, Input, Output, Process, Result, Sandbox};

pub(super) const CHUNK: usize = 32 * 1024;
const HEADER: usize = 9;
const HANDSHAKE_TIME: Duration = Duration::from_secs(60);
/// What a login shell may print before our own program speaks.
const MAX_NOISE: usize = 64 * 1024;
const PAUSES: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(100))
    .with_max_delay(Duration::from_secs(5))
    .without_max_times();

const READY: &[u8] = b"\0sandlease\0";
/// Says that the terminal is raw, then runs a program from stdin: its length, a newline, its text.
/// On a terminal, anything written to stderr would land among the frames. Elsewhere it stays open,
/// or containerd would close stdin too.
const ARGV: [&str; 4] = [
    "sh",
    "-c",
    r#"test -t 0 && stty raw -echo -iexten; exec perl -e "$0""#,
    r#"binmode $_ for STDIN, STDOUT; open STDERR, ">", "/dev/null" if -t STDERR; syswrite STDOUT, "\0sandlease\0"; sysread STDIN, $n, 1, length $n or exit until $n =~ /\n/; sysread STDIN, $s, $n - length $s, length $s or exit while length $s < $n; eval $s"#,
];

#[derive(Debug)]
pub(super) struct Frame {
    pub(super) kind: u8,
    pub(super) channel: u32,
    pub(super) payload: Bytes,
}

impl Frame {
    pub(super) fn new(kind: u8, channel: u32, payload: impl Into<Bytes>) -> Self {
        Self { kind, channel, payload: payload.into() }
    }

    pub(super) fn counting(kind: u8, channel: u32, count: impl ToString) -> Self {
        Self::new(kind, channel, count.to_string())
    }

    pub(super) fn count<T: std::str::FromStr>(&self) -> Option<T> {
        std::str::from_utf8(&self.payload).ok()?.parse().ok()
    }

    pub(super) fn encode(&self) -> Bytes {
        let length = u32::try_from(self.payload.len()).unwrap_or(u32::MAX).to_be_bytes();
        [&[self.kind][..], &self.channel.to_be_bytes(), &length, &self.payload].concat().into()
    }
}

pub(super) struct Link {
    pub(super) writer: Input,
    pub(super) reader: Reader,
    _process: Process,
}

pub(super) struct Reader {
    output: Output,
    buffer: BytesMut,
}

impl Reader {
    /// `None` once the connection is cut or garbled. Cancelling loses nothing.
    pub(super) async fn frame(&mut self) -> Option<Frame> {
        loop {
            if let Some(mut header) = self.buffer.get(..HEADER) {
                let (kind, channel) = (header.get_u8(), header.get_u32());
                let length = usize::try_from(header.get_u32()).ok().filter(|it| *it <= CHUNK)?;
                if self.buffer.len() >= HEADER + length {
                    self.buffer.advance(HEADER);
                    return Some(Frame::new(kind, channel, self.buffer.split_to(length)));
                }
            }
            self.buffer.extend_from_slice(&self.output.chunk().await?);
        }
    }

    /// Skips to our program's first word, or gives what was printed in its place.
    async fn ready(&mut self) -> Result<(), Vec<u8>> {
        loop {
            if let Some(at) = self.buffer.windows(READY.len()).position(|word| word == READY) {
                self.buffer.advance(at + READY.len());
                return Ok(());
            }
            match self.output.chunk().await.filter(|_| self.buffer.len() < MAX_NOISE) {
                Some(chunk) => self.buffer.extend_from_slice(&chunk),
                None => return Err(self.buffer.to_vec()),
            }
        }
    }
}

impl Link {
    /// Runs a Perl program on `input`, and gives its first frame.
    pub(super) async fn open(
        transport: &dyn Transport,
        sandbox: &Sandbox,
        program: &str,
        input: &str,
    ) -> Result<(Self, Frame)> {
        let name = &sandbox.name;
        let cut = |how: &str| {
            Error::new(ErrorKind::Unavailable, format!("the connection to sandbox {name} {how}"))
        };
        let Execution { stdin, stdout, stderr, process } = transport.open(sandbox, &ARGV).await?;
        let stderr = tokio::spawn(stderr.tail(1000));
        let handshake = async {
            let mut reader = Reader { output: stdout, buffer: BytesMut::new() };
            if let Err(mut printed) = reader.ready().await {
                drop(process);
                printed.extend(stderr.await.unwrap_or_default());
                let printed =
                    String::from_utf8_lossy(&printed[printed.len().saturating_sub(1000)..]);
                if printed.contains("perl") && printed.contains("not found") {
                    let message = format!("sandbox {name} has no perl; add perl-base to its image");
                    return Err(Error::new(ErrorKind::Setup, message));
                }
                return Err(cut(&format!("ended early, after {:?}", printed.trim())));
            }
            // If this fails, so does the read.
            let _ = stdin.write(format!("{}\n{program}{input}", program.len())).await;
            let first = reader.frame().await.ok_or_else(|| cut("ended early"))?;
            Ok((Self { writer: stdin, reader, _process: process }, first))
        };
        timeout(HANDSHAKE_TIME, handshake).await.map_err(|_| {
            cut("stayed silent for a minute; if a login profile there hangs, remove the sandbox")
        })?
    }
}

/// Tries again for this long while the failure is transient: at once, then ever more slowly.
pub(super) async fn retry<T, F: Future<Output = Result<T>>>(
    limit: Duration,
    attempt: impl Fn() -> F,
) -> Result<T> {
    let start = Instant::now();
    attempt
        .retry(PAUSES)
        .when(|error| error.kind() == ErrorKind::Unavailable && start.elapsed() < limit)
        .notify(|error, _| tracing::debug!(%error, "connecting again"))
        .await
}
