//! What runs before and after the agent: a set-up or a check.

use std::fmt;
use std::sync::Arc;

use futures::future::BoxFuture;
use sandlease_sandbox_core::{Ending, Execution, Lease, Output};
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;

use super::{Task, command_with_env};

const OUTPUT_BYTES: usize = 32 << 10;

type Verdict = Result<(), Box<dyn std::error::Error + Send + Sync>>;
type Closure = dyn for<'a> Fn(&'a Lease) -> BoxFuture<'a, Verdict> + Send + Sync;

/// A set-up or a check: a command for `bash`, or a closure. Text converts into one.
#[derive(Clone, derive_more::Debug)]
#[debug("Step")]
pub struct Step(Kind);

#[derive(Clone)]
enum Kind {
    Shell(String),
    Closure(Arc<Closure>),
}

/// How a [`Step`] ended.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct StepOutput {
    /// As a shell gives it, and 0 or 1 for a closure. `None` if it timed out or was cut off.
    pub exit_code: Option<i32>,
    /// The last 32 KiB of its stdout and stderr together, or a closure's error. It is the
    /// sandbox's text: escape it for a terminal.
    pub output: String,
    /// An ending that `exit_code` does not tell.
    #[serde(skip)]
    cut: Option<Ending>,
}

impl StepOutput {
    /// Whether it passed.
    pub fn is_success(&self) -> bool {
        self.ending().is_success()
    }

    /// How it ended.
    pub fn ending(&self) -> Ending {
        self.cut.or(self.exit_code.map(Ending::Exited)).unwrap_or(Ending::Lost)
    }

    pub(super) fn new(ending: Ending, output: &[u8]) -> Self {
        let cut = matches!(ending, Ending::Signaled(_) | Ending::TimedOut).then_some(ending);
        let tail = &output[output.len().saturating_sub(OUTPUT_BYTES)..];
        Self { exit_code: exit_code(ending), output: String::from_utf8_lossy(tail).into(), cut }
    }
}

/// How it ended, as in "exited with code 1", and then its output.
impl fmt::Display for StepOutput {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.output.trim_end() {
            "" => write!(f, "{}", self.ending()),
            output => write!(f, "{}:\n{output}", self.ending()),
        }
    }
}

impl Step {
    /// The longest command: what fits in one argument.
    pub(crate) const MAX_BYTES: usize = (128 << 10) - 1;

    /// A closure that runs on the host, and reaches the sandbox through its lease. The text of its
    /// error is the step's output. Its future is dropped at the time limit or a cancellation.
    pub fn from_fn(
        closure: impl for<'a> Fn(&'a Lease) -> BoxFuture<'a, Verdict> + Send + Sync + 'static,
    ) -> Self {
        Self(Kind::Closure(Arc::new(closure)))
    }

    pub(super) fn text(&self) -> Option<&str> {
        if let Kind::Shell(text) = &self.0 { Some(text) } else { None }
    }

    /// Runs it until it ends, its time is up or it is cancelled. `show` gets its output by lines.
    pub(super) async fn run(
        &self,
        lease: &Lease,
        task: &Task,
        cancelled: &CancellationToken,
        mut show: impl FnMut(String),
    ) -> StepOutput {
        let timeout = task.step_timeout();
        let text = match &self.0 {
            Kind::Shell(text) => text,
            Kind::Closure(closure) => {
                let verdict = tokio::time::timeout(timeout, closure(lease));
                let (ending, said) = match cancelled.run_until_cancelled(verdict).await {
                    Some(Ok(Ok(()))) => (Ending::Exited(0), String::new()),
                    Some(Ok(Err(error))) => (Ending::Exited(1), error.to_string()),
                    Some(Err(_)) => (Ending::TimedOut, String::new()),
                    None => (Ending::Lost, String::new()),
                };
                return StepOutput::new(ending, said.as_bytes());
            }
        };
        // One pipe keeps the two streams in order.
        let script = r#"exec "$BASH" --norc -c "$1" 2>&1"#;
        let command =
            command_with_env("bash", task.variables()).args(["--norc", "-c", script, "bash", text]);
        let Execution { stdin, stdout, stderr, process } =
            match lease.exec(command.cwd(task.cwd()).timeout(timeout)).await {
                Ok(execution) => execution,
                Err(error) => return StepOutput::new(Ending::Lost, error.to_string().as_bytes()),
            };
        drop(stdin);
        let ended = async {
            if cancelled.run_until_cancelled(process.wait()).await.is_none() {
                process.kill();
            }
            process.wait().await
        };
        let (ending, output, errors) =
            tokio::join!(ended, follow(stdout, &mut show), stderr.tail(OUTPUT_BYTES));
        StepOutput::new(ending, &[errors, output].concat())
    }
}

/// Sends whole lines as they come, and gives the end of them.
async fn follow(mut output: Output, mut show: impl FnMut(String)) -> Vec<u8> {
    let mut send = |bytes: &[u8]| show(String::from_utf8_lossy(bytes).into());
    let (mut tail, mut sent) = (Vec::new(), 0);
    while let Some(chunk) = output.chunk().await {
        tail.extend_from_slice(&chunk);
        let lines = memchr::memrchr(b'\n', &tail[sent..]).map_or(sent, |at| sent + at + 1);
        let end = if tail.len() - lines > OUTPUT_BYTES { tail.len() } else { lines };
        if end > sent {
            send(&tail[sent..end]);
        }
        let old = if tail.len() > 2 * OUTPUT_BYTES { tail.len() - OUTPUT_BYTES } else { 0 };
        tail.drain(..old);
        sent = end - old;
    }
    if sent < tail.len() {
        send(&tail[sent..]);
    }
    tail
}

/// As a shell gives it.
pub(crate) fn exit_code(ending: Ending) -> Option<i32> {
    match ending {
        Ending::Exited(code) => Some(code),
        Ending::Signaled(signal) => Some(128 + signal),
        Ending::TimedOut | Ending::Lost => None,
    }
}

/// Whether someone asked it to end, with SIGHUP, SIGINT or SIGTERM. A service manager sends those
/// to the sandbox's processes as well as to ours.
pub(crate) fn was_terminated(ending: Ending) -> bool {
    matches!(ending, Ending::Signaled(1 | 2 | 15))
}

impl<T: Into<String>> From<T> for Step {
    fn from(command: T) -> Self {
        Self(Kind::Shell(command.into()))
    }
}
