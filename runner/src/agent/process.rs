//! One process of an agent, from its prompt to its outcome.

use std::pin::pin;
use std::time::Duration;

use futures::future::{Fuse, FusedFuture};
use futures::{FutureExt, StreamExt, stream};
use sandlease_gate::{Meter, Wait};
use sandlease_sandbox_core::{Ending, Execution, Process};
use sandlease_stream_json::FailureKind::{self, Interrupted, Timeout};
use sandlease_stream_json::{Decoder, Event, Fold, Line};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;

use super::{Control, Dialogue, Launch, conversation};
use crate::guards::Deadline;
use crate::guards::loops::{LoopBreaker, Verdict};
use crate::run::{events, exit_code, was_terminated};
use crate::{ChangeStore, Result, RunEvent, RunResult, Settings};

/// How long an interrupted agent gets to report its cost, and a finished one to exit.
const GRACE: Duration = Duration::from_secs(10);
/// The provider's own limit, for when this process can no longer enforce ours.
const BACKSTOP: Duration = Duration::from_secs(30);
const STDERR_BYTES: usize = 4096;
/// An agent that leaves this many answers unread is not reading.
const MAX_UNREAD_ANSWERS: usize = 1024;
pub(crate) const CANCELLED: &str = "the run was cancelled";

#[derive(Default)]
pub(crate) struct Ended {
    pub(crate) outcome: RunResult,
    /// Whether it was interrupted or killed, and so may have left anything running.
    pub(crate) was_forced: bool,
    /// The main thread's model calls.
    pub(crate) turns: u32,
    /// The warning of a loop, if it was interrupted only to be told that.
    pub(crate) warning: Option<String>,
}

/// One start of an agent, which `is_warned` if it starts with the warning of a loop.
pub(crate) async fn drive(
    launch: Launch<'_>,
    store: &ChangeStore,
    deadline: Deadline<'_>,
    cancelled: &CancellationToken,
    is_warned: bool,
    events: &mut events::Sender,
) -> Result<Ended> {
    let Launch { settings, lease, api, .. } = launch;
    if cancelled.is_cancelled() {
        let outcome = RunResult::default().into_failure(Interrupted, CANCELLED);
        return Ok(Ended { outcome, ..Ended::default() });
    }
    let (command, mut dialogue) = api.agent.start(&launch);
    let mut waits = pin!(stream::iter(deadline.meter.map(Meter::waits)).flatten().fuse());
    let execution = lease.exec(command.timeout(deadline.left_at_most() + BACKSTOP)).await?;
    let Execution { stdin, stdout, stderr, process } = execution;

    // Written apart from the reading, so that neither can wait on the other.
    let (answers, mut to_write) = mpsc::channel::<(Duration, String)>(MAX_UNREAD_ANSWERS);
    tokio::spawn(async move {
        while let Some((delay, text)) = to_write.recv().await {
            if !delay.is_zero() {
                sleep(delay).await;
            }
            let Ok(()) = stdin.write(text).await else { return };
        }
    });
    let stderr = tokio::spawn(stderr.tail(STDERR_BYTES));
    let mut lines = Decoder::new().decode_stream(stdout);
    let mut watch = Watch { process: Some(process.clone()), is_warned, ..Watch::default() };
    watch.control.stdin = Some(answers);
    dialogue.begin(&mut watch.control);
    let mut noted = conversation::of(lease, api.agent.name());
    let mut exit = pin!(process.wait());
    let (mut ending, mut is_reading) = (None, true);
    let too_slow = too_slow(settings);
    // A note can wait long for the lease, which must not hold up output or an interrupt.
    let (mut look, mut note) = (pin!(Fuse::terminated()), pin!(Fuse::terminated()));

    while is_reading || ending.is_none() {
        let may_interrupt = watch.reason.is_none() && ending.is_none();
        tokio::select! {
            line = lines.next(), if is_reading => {
                let Some(line) = line else { is_reading = false; continue };
                let line = dialogue.read(line, &mut watch.control);
                if let Some((kind, why)) = watch.control.stop.take() {
                    watch.interrupt(kind, why);
                }
                let Some(line) = line else { continue };
                watch.observe(&line);
                if !settings.no_loop_breaker && watch.loops.push(&line) {
                    look.set(store.fingerprint(lease).fuse());
                }
                // Noted at once, so that even a killed run's conversation is resumed.
                let begun = conversation::begun_by(&line);
                if let Some(id) = begun.filter(|id| noted.as_ref() != Some(id)) {
                    noted = Some(id.clone());
                    note.set(conversation::note(lease, api.agent.name(), id).fuse());
                }
                events.send(RunEvent::Line(line));
            }
            Some(wait) = waits.next() => {
                let budget = settings.budget.clone().filter(|_| wait == Wait::Account);
                events.send(RunEvent::WaitingForMoney { budget });
            }
            _ = &mut note => {}
            ended = &mut exit, if ending.is_none() => ending = Some(ended),
            seen = &mut look, if may_interrupt => watch.judge_loop(seen.ok(), &mut *dialogue),
            () = cancelled.cancelled(), if may_interrupt => watch.interrupt(Interrupted, CANCELLED),
            () = deadline.passed(), if may_interrupt => watch.interrupt(Timeout, &too_slow),
            () = sleep_until(watch.kill_at.unwrap_or(deadline.at)), if watch.kill_at.is_some() => {
                watch.kill_at = None;
                process.kill();
            }
        }
    }
    if !note.is_terminated() {
        let _ = note.await;
    }
    let stderr = stderr.await.unwrap_or_default();
    let (ending, stderr) = (ending.unwrap_or(Ending::Lost), String::from_utf8_lossy(&stderr));
    let outcome = watch.fold.clone().finish(exit_code(ending), &stderr);
    let outcome = watch.verdict(dialogue.finish(outcome, &stderr), ending, &launch);
    if outcome.error_kind == Some(FailureKind::PromptTooLong) {
        // Resuming it could only fail the same way.
        let _ = conversation::note(lease, api.agent.name(), String::new()).await;
    }
    let was_forced = watch.reason.is_some() || !matches!(ending, Ending::Exited(_));
    let warning = watch.warning.filter(|_| !outcome.is_success());
    Ok(Ended { outcome, was_forced, turns: watch.turns, warning })
}

pub(crate) fn too_slow(settings: &Settings) -> String {
    format!("the agent did not finish in {}", humantime::format_duration(settings.timeout))
}

#[derive(Default)]
struct Watch {
    process: Option<Process>,
    control: Control,
    fold: Fold,
    loops: LoopBreaker,
    is_warned: bool,
    warning: Option<String>,
    turns: u32,
    /// The main thread's latest message, which comes as a line for each block.
    message_id: Option<String>,
    reason: Option<(FailureKind, String)>,
    /// What it is waiting out, if it has retried since its last message.
    outage: Option<FailureKind>,
    kill_at: Option<Instant>,
}

impl Watch {
    fn is_done(&self) -> bool {
        self.fold.is_settled() && !self.control.is_busy
    }

    fn observe(&mut self, line: &Line) {
        self.fold.push(line);
        if self.reason.is_some() {
            return;
        }
        match line.event() {
            // It would try the same credential ten times, for minutes.
            Event::ApiRetry(retry) if retry.status() == Some(401) && retry.attempt() >= Some(2) => {
                let why = "the model API refused the credential (401)";
                return self.interrupt(FailureKind::Auth, why);
            }
            Event::ApiRetry(retry) => {
                self.outage = Some(match retry.status() {
                    Some(429) => FailureKind::RateLimit,
                    Some(529) => FailureKind::Overloaded,
                    Some(_) => FailureKind::ServerError,
                    None => FailureKind::Connection,
                });
            }
            Event::Assistant(message) => {
                let id = message.message_id().map(String::from);
                if message.parent_tool_use_id().is_none() && id != self.message_id {
                    (self.message_id, self.turns) = (id, self.turns.saturating_add(1));
                }
                self.outage = None;
            }
            Event::User(_) => self.outage = None,
            _ => {}
        }
        if self.is_done() {
            self.control.close();
            self.kill_at.get_or_insert_with(|| Instant::now() + GRACE);
        } else {
            self.kill_at = None;
        }
    }

    fn judge_loop(&mut self, fingerprint: Option<u64>, dialogue: &mut dyn Dialogue) {
        let verdict = self.loops.judge(fingerprint).filter(|_| !self.is_done());
        let Some(Verdict { why, warning }) = verdict else { return };
        self.warning = warning.filter(|_| !self.is_warned);
        if self.warning.take_if(|text| dialogue.tell(text, &mut self.control)).is_none() {
            self.interrupt(FailureKind::Loop, why);
        }
    }

    /// SIGINT first, since an agent that is killed neither reports nor saves its conversation.
    fn interrupt(&mut self, kind: FailureKind, why: impl Into<String>) {
        if self.reason.is_none() {
            self.reason = Some((kind, why.into()));
            self.process.iter().for_each(Process::interrupt);
            self.kill_at = Some(Instant::now() + GRACE);
        }
    }

    /// Names the failures that the agent's own lines cannot.
    fn verdict(&self, outcome: RunResult, ending: Ending, launch: &Launch<'_>) -> RunResult {
        let Launch { settings, api, .. } = launch;
        let backstop = (ending == Ending::TimedOut).then(|| (Timeout, too_slow(settings)));
        // An agent may catch those signals, and exit as a shell would.
        let signal = outcome.exit_code.map(|code| Ending::Signaled(code.saturating_sub(128)));
        let (kind, message) = match (self.reason.clone().or(backstop), self.outage) {
            (Some((Timeout, _)), Some(kind)) => {
                (kind, "the run's time ran out while it waited for the API".to_owned())
            }
            (Some(reason @ (FailureKind::Startup, _)), _) => reason,
            (Some(reason), _) if !(self.is_done() && outcome.is_success()) => reason,
            _ if ending == Ending::Lost && !self.is_done() => {
                (FailureKind::NoResult, format!("the agent {ending}"))
            }
            _ if outcome.error_kind == Some(FailureKind::NoResult)
                && signal.is_some_and(was_terminated) =>
            {
                (Interrupted, "a signal ended the agent".to_owned())
            }
            _ if outcome.is_success()
                && settings.json_schema.is_some()
                && outcome.structured_output.is_none() =>
            {
                (FailureKind::StructuredOutput, "the answer did not follow the schema".to_owned())
            }
            _ if outcome.lines == 0 && outcome.exit_code == Some(127) => {
                let (name, said) = (api.agent.name(), outcome.cause().unwrap_or_default().trim());
                let needs = format!("the sandbox needs `bash` and `{name}` on its PATH ({said})");
                (FailureKind::Startup, needs + "; for an image, see sandlease's Containerfile")
            }
            _ => return outcome,
        };
        outcome.into_failure(kind, message)
    }
}
