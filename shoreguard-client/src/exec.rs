use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use futures::stream::{SplitSink, SplitStream};
use futures::{SinkExt, StreamExt};
use reqwest::Method;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio_tungstenite::tungstenite::Message;

use crate::sandbox::OPERATION_TIME;
use crate::socket::{Socket, lost, next_frame};
use crate::{Client, Error, ErrorKind, Operation, Result, Sandbox, check, wire};

/// Well under the gateway's limit for one message.
const INPUT_FRAME_BYTES: usize = 64 << 10;

/// A command: up to 1024 arguments of 32 KiB each, and 256 KiB in all.
///
/// Arguments reach the logs of the server or the gateway. Send secrets as
/// [terminal input](TerminalInput).
#[derive(Clone, Debug)]
#[must_use]
pub struct Exec {
    argv: Vec<String>,
}

impl Exec {
    /// A program and its arguments, which no shell interprets.
    pub fn new(argv: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { argv: argv.into_iter().map(Into::into).collect() }
    }

    fn to_json(&self) -> Result<Value> {
        check::ensure(!self.argv.is_empty(), || "the command is empty; name a program".to_owned())?;
        check::at_most("arguments", self.argv.len(), 1024)?;
        for argument in &self.argv {
            check::at_most("bytes in one argument", argument.len(), 32 << 10)?;
            check::ensure(!argument.contains('\0'), || {
                "an argument holds a NUL; send it on stdin".to_owned()
            })?;
        }
        check::at_most("bytes in a command", self.argv.iter().map(String::len).sum(), 256 << 10)?;
        Ok(json!({"command": self.argv}))
    }
}

/// All that a command wrote. Bytes that are not UTF-8 were replaced by the server.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[non_exhaustive]
pub struct ExecOutput {
    /// Its exit code, if the gateway reported one. A timeout gives 124.
    pub exit_code: Option<i32>,
    /// Its standard output.
    pub stdout: String,
    /// Its standard error.
    #[serde(default)]
    pub stderr: String,
}

impl Operation {
    /// The output of a command that is over.
    ///
    /// # Errors
    /// `Truncated` if the server cut it. `NotFound` if there was no such sandbox. `Conflict` if
    /// the sandbox was not ready, or the operation is not over.
    pub fn output(&self) -> Result<ExecOutput> {
        let result: Value = self.result("the command")?;
        if result["truncated"] == true {
            let message = "the command ran, but ShoreGuard cut its output, which was over 64 KiB; \
                           read large output through `open_terminal`";
            return Err(Error::new(ErrorKind::Truncated, message));
        }
        wire::decode(result, "the command")
    }
}

impl Sandbox {
    /// Starts a command with no input, and gives the id of the [`Operation`]. The server stores
    /// the command and its output, where any viewer can read them.
    ///
    /// At `timeout` the gateway stops waiting, but the process goes on.
    ///
    /// # Errors
    /// `InvalidInput` for a command over the [limits](Exec), or a timeout of 0 or over an hour.
    pub async fn start_exec(&self, exec: &Exec, timeout: Duration) -> Result<String> {
        check::ensure(!timeout.is_zero() && timeout <= Duration::from_secs(3600), || {
            format!("a timeout of {timeout:?} is out of range; use 1 second to 1 hour")
        })?;
        let mut body = exec.to_json()?;
        body["timeout_seconds"] =
            (timeout.as_secs() + u64::from(timeout.subsec_nanos() > 0)).into();
        self.call(Method::POST, &["exec"]).body(&body).start().await
    }

    /// Runs a short command with little output: [`start_exec`](Self::start_exec), then its
    /// [output](Operation::output). Cancelling leaves it running.
    ///
    /// # Errors
    /// As those two. `TimedOut` if the server gave up on it, as it may after ten minutes.
    pub async fn exec(&self, exec: &Exec, timeout: Duration) -> Result<ExecOutput> {
        let id = self.start_exec(exec, timeout).await?;
        self.gateway.client.wait_for_operation(&id, timeout + OPERATION_TIME).await?.output()
    }

    /// Starts a command on a terminal, over a WebSocket, with no limit on time or output.
    /// Unless the command changes the terminal's settings, input is echoed and LF becomes CRLF.
    ///
    /// Dropping both halves closes the socket, which need not end the process.
    ///
    /// # Errors
    /// `InvalidInput` for a command over the [limits](Exec). A sandbox that is missing or not
    /// ready shows in the output.
    pub async fn open_terminal(&self, exec: &Exec) -> Result<(TerminalInput, TerminalOutput)> {
        let mut start = exec.to_json()?;
        start["type"] = "start".into();
        let (sink, frames) = self.connect(&["exec"]).await?.split();
        let mut input = TerminalInput(sink);
        // If the server has hung up already, its reason is waiting in the output.
        let _ = input.send(&start).await;
        let client = self.gateway.client.clone();
        Ok((input, TerminalOutput { frames, client, exit: None }))
    }
}

/// What is typed into a terminal. It is not logged, and has no end-of-file.
#[derive(derive_more::Debug)]
#[debug("TerminalInput {{ .. }}")]
pub struct TerminalInput(SplitSink<Socket, Message>);

impl TerminalInput {
    /// Sends bytes. Cancelling may leave a part of them sent.
    ///
    /// # Errors
    /// `Unavailable` if the socket broke.
    pub async fn write(&mut self, bytes: &[u8]) -> Result<()> {
        for part in bytes.chunks(INPUT_FRAME_BYTES) {
            self.send(&json!({"type": "stdin", "data": BASE64_STANDARD.encode(part)})).await?;
        }
        Ok(())
    }

    async fn send(&mut self, frame: &Value) -> Result<()> {
        let sent = self.0.send(Message::text(frame.to_string())).await;
        sent.map_err(|error| lost().with_source(error))
    }
}

/// What a terminal shows. Keep reading it: the server drops a socket that leaves a ping unanswered.
#[derive(derive_more::Debug)]
#[debug("TerminalOutput {{ exit: {exit:?}, .. }}")]
pub struct TerminalOutput {
    frames: SplitStream<Socket>,
    client: Client,
    exit: Option<i32>,
}

/// One step of a command on a terminal.
#[derive(Clone, Debug, Eq, PartialEq)]
pub enum TerminalEvent {
    /// It wrote this, to either of its streams.
    Output(Vec<u8>),
    /// It exited with this code, and all its output has been given.
    Exit(i32),
}

impl TerminalOutput {
    /// The next event. After the exit it gives the exit again. Cancelling loses nothing.
    ///
    /// # Errors
    /// `Unavailable` if the socket ended before the command did. `NotFound` or `Conflict` if the
    /// sandbox is missing or not ready.
    pub async fn read(&mut self) -> Result<TerminalEvent> {
        let strange = || wire::strange("a terminal");
        loop {
            if let Some(code) = self.exit {
                return Ok(TerminalEvent::Exit(code));
            }
            let frame = next_frame(&mut self.frames, &self.client).await?.ok_or_else(lost)?;
            match frame["type"].as_str() {
                Some("stdout" | "stderr") => {
                    let bytes =
                        frame["data"].as_str().and_then(|data| BASE64_STANDARD.decode(data).ok());
                    return bytes.map(TerminalEvent::Output).ok_or_else(strange);
                }
                Some("exit") => {
                    let code = frame["exit_code"].as_i64().and_then(|code| code.try_into().ok());
                    self.exit = Some(code.ok_or_else(strange)?);
                }
                _ => {}
            }
        }
    }
}
