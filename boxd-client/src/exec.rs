//! Commands, as streams of bytes.

use std::pin::pin;
use std::time::Duration;

use futures::future::{Either, select};
use futures::{Stream, StreamExt, stream};
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tonic::Code;

use crate::rpc::Failure;
use crate::wire::pb;
use crate::{Error, ErrorKind, Machine, Result, check};

/// Linux takes 128 KiB in one argument, and the text is one.
const MAX_COMMAND_BYTES: usize = 120 * 1024;
const MAX_OUTPUT_BYTES: usize = 64 << 20;
const INPUT_CHUNK_BYTES: usize = 64 * 1024;
const CHUNKS_IN_FLIGHT: usize = 8;
const AGENT_PAUSES: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(3)];

/// A command writes this to stderr as it begins, and again if it succeeds. Exit code 0 is the absence
/// of a field, so a stream that merely ends would look like a success.
const MARK: &[u8] = b"\0sandlease-mark\0";
const SAY_MARK: &str = r"printf '\000sandlease-mark\000' >&2";

/// A command of up to 120 KiB. boxd sees its text, so pass secrets on stdin.
#[derive(Clone, Debug, derive_setters::Setters)]
#[setters(prefix = "with_", strip_option)]
#[must_use]
pub struct Exec {
    #[setters(skip)]
    argv: Vec<String>,
    /// Cancels it after this long. Whatever this is, boxd kills it after 30 minutes of silence.
    timeout: Option<Duration>,
}

impl Exec {
    /// A program and its arguments, which no shell interprets.
    pub fn new(argv: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { argv: argv.into_iter().map(Into::into).collect(), timeout: None }
    }

    /// A script for `sh`.
    pub fn shell(script: impl Into<String>) -> Self {
        Self::new(["sh".to_owned(), "-c".to_owned(), script.into()])
    }

    fn text(&self) -> Result<String> {
        let quote = |word: &String| format!("'{}'", word.replace('\'', r"'\''"));
        let words: Vec<_> = self.argv.iter().map(quote).collect();
        // The subshell keeps a builtin such as `exit` from skipping the last step.
        let text = format!("{SAY_MARK}; ({}) && {SAY_MARK}", words.join(" "));
        let fits = !words.is_empty() && text.len() <= MAX_COMMAND_BYTES && !text.contains('\0');
        check::ensure(fits, || {
            "a command needs a program, no NUL, and 120 KiB at most; send data on stdin".to_owned()
        })?;
        Ok(text)
    }
}

/// What a running command did next.
#[derive(Clone, Debug, Eq, PartialEq)]
pub enum ExecEvent {
    /// It wrote this to its standard output.
    Stdout(Vec<u8>),
    /// It wrote this to its standard error.
    Stderr(Vec<u8>),
    /// It ended with this code. Nothing follows.
    Exit(i32),
}

/// A finished command and all that it wrote.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ExecOutput {
    /// Its exit code.
    pub exit_code: i32,
    /// Its standard output.
    pub stdout: Vec<u8>,
    /// Its standard error.
    pub stderr: Vec<u8>,
}

/// A command's standard input. Drop it to send end-of-file.
#[derive(Debug)]
pub struct ExecInput(mpsc::Sender<Vec<u8>>);

impl ExecInput {
    /// Queues bytes, waiting while the command is behind. Cancelling may queue only some.
    ///
    /// # Errors
    /// `Conflict` once the command has ended.
    pub async fn write(&self, bytes: &[u8]) -> Result<()> {
        for piece in bytes.chunks(INPUT_CHUNK_BYTES) {
            let ended = |_| Error::new(ErrorKind::Conflict, "the command has ended");
            self.0.send(piece.to_vec()).await.map_err(ended)?;
        }
        Ok(())
    }
}

/// A command's output and ending. The command waits while this is not read.
///
/// Dropping it closes both directions, and boxd then kills the command's process group. Input
/// that the command has left unread may hold that up.
#[derive(Debug)]
pub struct ExecEvents {
    events: mpsc::Receiver<Result<ExecEvent>>,
    _task: JoinSet<()>,
}

impl ExecEvents {
    /// The next event. All output that arrived comes before an error. Cancelling loses nothing.
    ///
    /// # Errors
    /// `TimedOut` at the command's timeout, `Conflict` if the machine is stopped, and
    /// `Unavailable` if the stream ended without an exit code, so that the result is unknown.
    pub async fn read(&mut self) -> Result<ExecEvent> {
        let over = || Err(Error::new(ErrorKind::Conflict, "the command has ended"));
        self.events.recv().await.unwrap_or_else(over)
    }
}

impl Machine {
    /// Starts a command, waking the machine if it sleeps. A broken connection loses the command.
    ///
    /// # Errors
    /// `InvalidInput` for a malformed command. boxd's refusals come from [`ExecEvents::read`],
    /// since it need not answer before the command writes.
    pub async fn exec(&self, exec: &Exec) -> Result<(ExecInput, ExecEvents)> {
        let (vm_id, command) = (self.checked_id()?, exec.text()?);
        let first = pb::ExecChunk { vm_id, command, ..Default::default() };
        let (input, fresh) = mpsc::channel(CHUNKS_IN_FLIGHT);
        let (sink, events) = mpsc::channel(CHUNKS_IN_FLIGHT);
        let (machine, limit) = (self.clone(), exec.timeout.unwrap_or(Duration::MAX));
        let mut task = JoinSet::new();
        task.spawn(async move {
            let mut stderr = Stderr::default();
            let run = timeout(limit, machine.run(first, fresh, &mut stderr, &sink)).await;
            let ending = run.unwrap_or_else(|_| {
                let message = format!("the command was cancelled at its timeout of {limit:?}");
                Err(Error::new(ErrorKind::TimedOut, message))
            });
            if !stderr.held.is_empty() {
                let _ = sink.send(Ok(ExecEvent::Stderr(stderr.held))).await;
            }
            let _ = sink.send(ending.map(ExecEvent::Exit)).await;
        });
        Ok((ExecInput(input), ExecEvents { events, _task: task }))
    }

    /// Runs a command with this input and collects its output. Cancelling kills it.
    ///
    /// # Errors
    /// As [`ExecEvents::read`], and `TooLarge` past 64 MiB. A command that fails is no error.
    pub async fn output(&self, exec: &Exec, input: &[u8]) -> Result<ExecOutput> {
        let (stdin, mut events) = self.exec(exec).await?;
        // A command may end without reading its input; its exit code tells how it went.
        let feed = async move { drop(stdin.write(input).await) };
        let collect = async move {
            let mut output = ExecOutput::default();
            while output.stdout.len() + output.stderr.len() <= MAX_OUTPUT_BYTES {
                match events.read().await? {
                    ExecEvent::Stdout(bytes) => output.stdout.extend(bytes),
                    ExecEvent::Stderr(bytes) => output.stderr.extend(bytes),
                    ExecEvent::Exit(exit_code) => return Ok(ExecOutput { exit_code, ..output }),
                }
            }
            let message = "the command wrote over 64 MiB; read it as a stream with `exec`";
            Err(Error::new(ErrorKind::TooLarge, message))
        };
        let (feed, collect) = (pin!(feed), pin!(collect));
        match select(feed, collect).await {
            Either::Left(((), collect)) => collect.await,
            Either::Right((output, _)) => output,
        }
    }

    async fn run(
        &self,
        first: pb::ExecChunk,
        input: mpsc::Receiver<Vec<u8>>,
        stderr: &mut Stderr,
        sink: &mpsc::Sender<Result<ExecEvent>>,
    ) -> Result<i32> {
        let (call, settings) = (self.client.call(&self.id, first), &self.client.settings);
        let (mut pauses, mut renewed, mut input) = (AGENT_PAUSES.into_iter(), false, Some(input));
        loop {
            let bearer = settings.bearer().await;
            let attempt = async {
                // tonic cancels a call only once its request stream has ended too.
                let (_open, closed) = oneshot::channel::<()>();
                // Input waits until the command has begun, so that a refused start loses none.
                let (begin, begun) = oneshot::channel();
                let requests = stream::once(begun).flat_map(chunks).take_until(closed);
                let mut replies = call.open(&bearer, requests, None).await?;
                let (mut code, mut begin) = (0, Some(begin));
                while let Some(chunk) = replies.message().await? {
                    begin.take().map(|it| it.send(input.take()));
                    code = if chunk.exit_code == 0 { code } else { chunk.exit_code };
                    let (bytes, event): (_, fn(_) -> _) = match chunk.is_stderr {
                        true => (stderr.pass(chunk.data), ExecEvent::Stderr),
                        false => (chunk.data, ExecEvent::Stdout),
                    };
                    if !bytes.is_empty() {
                        let _ = sink.send(Ok(event(bytes))).await;
                    }
                }
                Ok::<_, Failure>(code)
            };
            let status = match attempt.await {
                Ok(0) if stderr.marks < 2 => return Err(self.lost()),
                Ok(code) => return Ok(code),
                Err(Failure::Status(status)) => status,
                Err(Failure::Ours(error)) => return Err(error),
            };
            // Only these two refusals show that the command never began.
            let repeatable = input.is_some();
            let agent_down = status.code() == Code::Unavailable
                && status.message().starts_with("cannot connect to VM agent");
            if repeatable && !renewed && bearer.is_outdated_by(&status) {
                renewed = true;
                settings.replace_bearer(&bearer).await?;
            } else if let Some(pause) = pauses.next().filter(|_| repeatable && agent_down) {
                sleep(pause).await;
            } else {
                return Err(call.explain(status.into(), &bearer));
            }
        }
    }

    fn lost(&self) -> Error {
        let message = format!(
            "a command on machine {:?} ended without an exit code; check whether the machine was \
             stopped",
            self.id
        );
        Error::new(ErrorKind::Unavailable, message)
    }
}

fn chunks<E>(
    input: Result<Option<mpsc::Receiver<Vec<u8>>>, E>,
) -> impl Stream<Item = pb::ExecChunk> + use<E> {
    stream::unfold(input.ok().flatten(), async |mut input| {
        let data = input.as_mut()?.recv().await?;
        Some((pb::ExecChunk { data, stdin: true, ..Default::default() }, input))
    })
}

/// Takes each [`MARK`] out of stderr, wherever the chunks are cut.
#[derive(Default)]
struct Stderr {
    held: Vec<u8>,
    marks: usize,
}

impl Stderr {
    fn pass(&mut self, chunk: Vec<u8>) -> Vec<u8> {
        let mut bytes = std::mem::take(&mut self.held);
        bytes.extend(chunk);
        while let Some(at) = bytes.windows(MARK.len()).position(|word| word == MARK) {
            bytes.drain(at..at + MARK.len());
            self.marks += 1;
        }
        let partial = (1..MARK.len()).rev().find(|length| bytes.ends_with(&MARK[..*length]));
        self.held = bytes.split_off(bytes.len() - partial.unwrap_or(0));
        bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_marker_is_found_at_any_cut_and_nothing_else_is_taken() {
        let written = [b"a\0sand\0", MARK, b"z\0"].concat();
        for size in 1..=written.len() {
            let mut stderr = Stderr::default();
            let mut passed: Vec<_> =
                written.chunks(size).flat_map(|chunk| stderr.pass(chunk.to_vec())).collect();
            passed.extend(&stderr.held);
            assert_eq!((stderr.marks == 1, &passed[..]), (true, &b"a\0sand\0z\0"[..]), "{size}");
        }
    }
}
