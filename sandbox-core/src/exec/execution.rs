use std::{
    fmt,
    pin::Pin,
    task::{Context, Poll},
};

use bytes::Bytes;
use futures::Stream;
use tokio::sync::{mpsc, watch};

use crate::{Error, ErrorKind, Result};

/// Chunks in flight on each stream: a reader that stops reading soon stops the command.
const CHUNKS_IN_FLIGHT: usize = 8;
const MAX_CAPTURE_BYTES: usize = 64 << 20;
const STDERR_IN_ERRORS: usize = 2000;

/// A running command. Take it apart to feed and read it at once.
///
/// The command waits while its output is neither read nor dropped. Dropping every copy of
/// `process` kills it.
#[derive(Debug)]
pub struct Execution {
    /// Its standard input. Drop it to send end-of-file.
    pub stdin: Input,
    /// Its standard output.
    pub stdout: Output,
    /// Its standard error.
    pub stderr: Output,
    /// Its signals and its ending.
    pub process: Process,
}

/// A provider's end of an [`Execution`].
#[derive(Debug)]
pub struct Driver {
    /// Input for the command. It closes for end-of-file.
    pub stdin: mpsc::Receiver<Bytes>,
    /// The command's output. If sending fails, go on reading and discard.
    pub stdout: mpsc::Sender<Bytes>,
    /// The command's errors, likewise.
    pub stderr: mpsc::Sender<Bytes>,
    /// Signals for the command's process group. When it closes, kill the command.
    pub signals: mpsc::UnboundedReceiver<Signal>,
    /// Takes the ending. Dropping it unset reports [`Ending::Lost`].
    pub ending: watch::Sender<Option<Ending>>,
}

impl Execution {
    /// For providers: a handle to return from `exec`, and the end that drives it.
    pub fn channel() -> (Self, Driver) {
        let (input, stdin) = mpsc::channel(CHUNKS_IN_FLIGHT);
        let (stdout, output) = mpsc::channel(CHUNKS_IN_FLIGHT);
        let (stderr, errors) = mpsc::channel(CHUNKS_IN_FLIGHT);
        let (signal, signals) = mpsc::unbounded_channel();
        let (ending, ended) = watch::channel(None);
        let execution = Self {
            stdin: Input(input),
            stdout: Output(output),
            stderr: Output(errors),
            process: Process { signal, ended },
        };
        (execution, Driver { stdin, stdout, stderr, signals, ending })
    }

    /// Closes stdin, discards the output and waits for the end. Cancelling kills the command.
    pub async fn wait(self) -> Ending {
        drop((self.stdin, self.stdout, self.stderr));
        self.process.wait().await
    }

    /// Sends `input`, closes stdin and collects the output. Cancelling kills the command.
    ///
    /// # Errors
    /// [`ErrorKind::TooLarge`] past 64 MiB on either stream; the command is then killed.
    pub async fn capture(self, input: impl Into<Bytes>) -> Result<Captured> {
        let Self { stdin, stdout, stderr, process } = self;
        let input = input.into();
        let feed = async move {
            // A command may end without reading its input; its ending tells how it went.
            let _ = stdin.write(input).await;
            Ok(())
        };
        let ((), stdout, stderr) = tokio::try_join!(feed, stdout.capture(), stderr.capture())?;
        Ok(Captured { ending: process.wait().await, stdout, stderr })
    }
}

/// A command's standard input.
#[derive(Debug)]
pub struct Input(mpsc::Sender<Bytes>);

impl Input {
    /// Queues bytes for the command, waiting while it is behind. Cancelling queues nothing.
    ///
    /// # Errors
    /// [`ErrorKind::NotRunning`] once the command has ended or closed its input.
    pub async fn write(&self, bytes: impl Into<Bytes>) -> Result<()> {
        let sent = self.0.send(bytes.into()).await;
        sent.map_err(|_| Error::new(ErrorKind::NotRunning, "the command no longer reads its input"))
    }
}

/// A command's standard output or error, as a [`Stream`] of chunks.
///
/// It ends after all that was written before the command ended, however it ended.
#[derive(Debug)]
pub struct Output(mpsc::Receiver<Bytes>);

impl Output {
    /// The next chunk, or `None` at the end. Cancelling loses nothing.
    pub async fn chunk(&mut self) -> Option<Bytes> {
        self.0.recv().await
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

    async fn capture(mut self) -> Result<Vec<u8>> {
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
        self.0.poll_recv(context)
    }
}

/// Signals a running command and learns how it ended.
#[derive(Clone, Debug)]
pub struct Process {
    signal: mpsc::UnboundedSender<Signal>,
    ended: watch::Receiver<Option<Ending>>,
}

impl Process {
    /// Sends SIGINT to the command's process group, unless the command has ended.
    pub fn interrupt(&self) {
        let _ = self.signal.send(Signal::Interrupt);
    }

    /// Sends SIGKILL to the command's process group, unless the command has ended.
    pub fn kill(&self) {
        let _ = self.signal.send(Signal::Kill);
    }

    /// Waits for the command to end. Output may still be unread. Cancelling does nothing.
    pub async fn wait(&self) -> Ending {
        let mut ended = self.ended.clone();
        let ending = ended.wait_for(Option::is_some).await;
        ending.ok().and_then(|ending| *ending).unwrap_or(Ending::Lost)
    }
}

/// What a caller can send to a command.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Signal {
    /// SIGINT.
    Interrupt,
    /// SIGKILL.
    Kill,
}

/// How a command ended.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Ending {
    /// It exited with this code.
    Exited(i32),
    /// This signal ended it.
    Signaled(i32),
    /// It was killed at its timeout.
    TimedOut,
    /// The sandbox was stopped or the connection broke, so its result is unknown.
    Lost,
}

impl Ending {
    /// Whether it exited with code 0.
    pub fn is_success(self) -> bool {
        self == Self::Exited(0)
    }
}

impl fmt::Display for Ending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Exited(code) => write!(f, "exited with code {code}"),
            Self::Signaled(signal) => write!(f, "was ended by signal {signal}"),
            Self::TimedOut => f.write_str("timed out"),
            Self::Lost => f.write_str("was cut off, as the sandbox stopped or was lost"),
        }
    }
}

/// A finished command and all that it wrote.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Captured {
    /// How it ended.
    pub ending: Ending,
    /// Its standard output.
    pub stdout: Vec<u8>,
    /// Its standard error.
    pub stderr: Vec<u8>,
}

impl Captured {
    /// The standard output of a command that had to succeed.
    ///
    /// # Errors
    /// [`ErrorKind::CommandFailed`] with the ending and the end of stderr, escaped.
    pub fn into_stdout(self) -> Result<Vec<u8>> {
        if self.ending.is_success() {
            return Ok(self.stdout);
        }
        let tail = &self.stderr[self.stderr.len().saturating_sub(STDERR_IN_ERRORS)..];
        let message = match String::from_utf8_lossy(tail).trim() {
            "" => format!("the command {}", self.ending),
            stderr => format!("the command {}: {stderr:?}", self.ending),
        };
        Err(Error::new(ErrorKind::CommandFailed, message))
    }
}
