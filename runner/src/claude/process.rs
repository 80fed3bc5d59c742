//! One Claude Code process, from its prompt to its outcome.

use std::collections::BTreeSet;
use std::pin::pin;
use std::time::Duration;

use futures::future::{Fuse, FusedFuture};
use futures::{FutureExt, StreamExt, stream};
use sandlease_gate::{Meter, Wait};
use sandlease_sandbox_core::{Ending, Execution, Lease, Process};
use sandlease_stream_json::event::ControlRequest;
use sandlease_stream_json::{Block, Decoder, Event, FailureKind, Fold, Input, Line, Outcome};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;

use super::conversation::Conversation;
use super::servers::{self, Answer};
use super::{ClaudeVersion, ModelApi, launch, tools};
use crate::error::Result;
use crate::failure::MCP_FAILED;
use crate::guards::deadline::Deadline;
use crate::guards::loops::{LoopBreaker, Verdict};
use crate::run::{Turn, events, exit_code, idle, was_terminated};
use crate::{ChangeStore, RunEvent, Settings, Task};

/// How long an interrupted agent gets to report its cost, and a finished one to exit.
const GRACE: Duration = Duration::from_secs(10);
/// The provider's own limit, for when this process can no longer enforce ours.
const BACKSTOP: Duration = Duration::from_secs(30);
const STDERR_BYTES: usize = 4096;
/// An agent that leaves this many answers unread is not reading.
const MAX_UNREAD_ANSWERS: usize = 1024;
const MAX_UNKNOWN_TOOLS: usize = 64;
const MAX_NAME_BYTES: usize = 128;

/// One start of Claude Code.
#[derive(Clone, Copy)]
pub(crate) struct Attempt<'a> {
    pub(crate) task: &'a Task,
    pub(crate) api: &'a ModelApi,
    pub(crate) turn: &'a Turn,
    pub(crate) version: Option<ClaudeVersion>,
    pub(crate) lease: &'a Lease,
    pub(crate) store: &'a ChangeStore,
    pub(crate) deadline: Deadline<'a>,
    pub(crate) cancelled: &'a CancellationToken,
}

pub(crate) struct Ended {
    pub(crate) outcome: Outcome,
    /// Whether it was interrupted or killed, and so may have left anything running.
    pub(crate) was_forced: bool,
    /// The main thread's model calls.
    pub(crate) turns: u32,
}

impl Attempt<'_> {
    pub(crate) async fn run(
        self,
        mut conversation: Conversation<'_>,
        events: &mut events::Sender,
    ) -> Result<Ended> {
        let Self { task: Task { settings, .. }, lease, store, deadline, cancelled, .. } = self;
        if cancelled.is_cancelled() {
            let outcome = Reason::Cancelled.fail(idle(), settings);
            return Ok(Ended { outcome, was_forced: false, turns: 0 });
        }
        let (command, opening) = launch::command(&self, conversation.resumed(), deadline.left());
        let mut waits = pin!(stream::iter(deadline.meter.map(Meter::waits)).flatten().fuse());
        let command = command.env(launch::MARK, lease.id());
        let execution = lease.exec(command.timeout(deadline.left_at_most() + BACKSTOP)).await?;
        let Execution { stdin, stdout, stderr, process } = execution;

        // Written apart from the reading, so that neither can wait on the other.
        let (answers, mut to_write) = mpsc::channel::<String>(MAX_UNREAD_ANSWERS);
        tokio::spawn(async move {
            let mut next = Some(opening);
            while let Some(text) = next {
                next = if stdin.write(text).await.is_ok() { to_write.recv().await } else { None };
            }
        });
        let stderr = tokio::spawn(stderr.tail(STDERR_BYTES));
        let mut lines = Decoder::new().decode_stream(stdout);
        let mut agent = Agent::new(settings, process.clone(), answers);
        // The prompt is held back until the servers are up, so that a failure costs nothing.
        let mut prompt = Some(Input::User { text: &self.turn.prompt }.to_line());
        let has_servers = !settings.mcp_servers.0.is_empty();
        agent.send(prompt.take_if(|_| !has_servers).unwrap_or_else(servers::question));
        let mut ask_again = pin!(Fuse::terminated());
        let mut exit = pin!(process.wait());
        let (mut ending, mut is_reading) = (None, true);
        // A note can wait long for the lease, which must not hold up output or an interrupt.
        let (mut look, mut note) = (pin!(Fuse::terminated()), pin!(Fuse::terminated()));

        while is_reading || ending.is_none() {
            let may_interrupt = agent.reason.is_none() && ending.is_none();
            tokio::select! {
                line = lines.next(), if is_reading => {
                    let Some(line) = line else { is_reading = false; continue };
                    if let Some(answer) = servers::answer(settings, &line) {
                        match answer {
                            Answer::Ready => prompt.take().into_iter().for_each(|it| agent.send(it)),
                            Answer::Pending => ask_again.set(sleep(servers::ASK_EVERY).fuse()),
                            Answer::Failed(why) => agent.interrupt(Reason::Failed(MCP_FAILED, why)),
                        }
                        continue;
                    }
                    agent.observe(&line);
                    if agent.loops.as_mut().is_some_and(|loops| loops.push(&line)) {
                        look.set(store.fingerprint(lease).fuse());
                    }
                    if let Some(noting) = conversation.observe(&line) {
                        note.set(noting.fuse());
                    }
                    events.send(RunEvent::Line(line));
                }
                Some(wait) = waits.next() => {
                    let budget = settings.budget.clone().filter(|_| wait == Wait::Account);
                    events.send(RunEvent::WaitingForMoney { budget });
                }
                () = &mut ask_again => agent.send(servers::question()),
                _ = &mut note => {}
                ended = &mut exit, if ending.is_none() => ending = Some(ended),
                fingerprint = &mut look, if may_interrupt => agent.judge_loop(fingerprint.ok()),
                () = cancelled.cancelled(), if may_interrupt => {
                    agent.interrupt(Reason::Cancelled);
                }
                () = deadline.passed(), if may_interrupt => agent.interrupt(Reason::Timeout),
                () = sleep_until(agent.kill_at.unwrap_or(deadline.at)), if agent.kill_at.is_some() => {
                    agent.kill_at = None;
                    process.kill();
                }
            }
        }
        if !note.is_terminated() {
            note.await;
        }
        let stderr = stderr.await.unwrap_or_default();
        let ending = ending.unwrap_or(Ending::Lost);
        let turns = agent.turns;
        let (mut outcome, was_forced) = agent.finish(ending, &String::from_utf8_lossy(&stderr));
        conversation.close(&mut outcome).await;
        Ok(Ended { outcome, was_forced, turns })
    }
}

/// Why we interrupted the agent, or never started it.
#[derive(Clone, Debug)]
pub(crate) enum Reason {
    Cancelled,
    Timeout,
    Failed(FailureKind, String),
}

impl Reason {
    pub(crate) fn fail(&self, outcome: Outcome, settings: &Settings) -> Outcome {
        let (kind, message) = match self {
            Self::Cancelled => (FailureKind::Interrupted, "the run was cancelled".to_owned()),
            Self::Timeout => {
                let timeout = humantime::format_duration(settings.timeout);
                (FailureKind::Timeout, format!("the agent did not finish in {timeout}"))
            }
            Self::Failed(kind, message) => (*kind, message.clone()),
        };
        outcome.into_failure(kind, message)
    }
}

struct Agent<'a> {
    settings: &'a Settings,
    process: Process,
    fold: Fold,
    loops: Option<LoopBreaker>,
    turns: u32,
    /// The main thread's latest message, which comes as a line for each block.
    message_id: Option<String>,
    /// Claude Code exits when this closes, and denies every request from then on.
    answers: Option<mpsc::Sender<String>>,
    has_background_tasks: bool,
    reason: Option<Reason>,
    /// What it is waiting out, if it has retried since its last message.
    outage: Option<FailureKind>,
    kill_at: Option<Instant>,
    /// Calls to tools that were withheld. Claude Code fails them without counting a denial.
    withheld: BTreeSet<(String, String)>,
}

impl<'a> Agent<'a> {
    fn new(settings: &'a Settings, process: Process, answers: mpsc::Sender<String>) -> Self {
        Self {
            settings,
            process,
            fold: Fold::new(),
            loops: (!settings.no_loop_breaker).then(LoopBreaker::default),
            turns: 0,
            message_id: None,
            answers: Some(answers),
            has_background_tasks: false,
            reason: None,
            outage: None,
            kill_at: None,
            withheld: BTreeSet::new(),
        }
    }

    fn observe(&mut self, line: &Line) {
        self.fold.push(line);
        if self.reason.is_none() {
            self.outage = match line.event() {
                Event::ApiRetry(retry) => Some(match retry.status() {
                    Some(429) => FailureKind::RateLimit,
                    Some(529) => FailureKind::Overloaded,
                    Some(_) => FailureKind::ServerError,
                    None => FailureKind::Connection,
                }),
                Event::Assistant(_) | Event::User(_) => None,
                _ => self.outage,
            };
        }
        match line.event() {
            Event::Init(init) if init.json().get("tools").is_some() => {
                let has = |name: &str| init.tools().any(|it| it == name);
                if let Some(name) = tools::missing(self.settings, has) {
                    self.interrupt(Reason::Failed(FailureKind::Startup, tools::no_such_tool(name)));
                }
            }
            Event::ControlRequest(request) => self.answer(request),
            Event::BackgroundTasks(live) => self.has_background_tasks = live.tasks().count() > 0,
            // It would try the same credential ten times, for minutes.
            Event::ApiRetry(retry) if retry.status() == Some(401) && retry.attempt() >= Some(2) => {
                let why = "the model API refused the credential (401)";
                self.interrupt(Reason::Failed(FailureKind::Auth, why.into()));
            }
            Event::Assistant(message) => {
                let id = message.message_id().map(String::from);
                if message.parent_tool_use_id().is_none() && id != self.message_id {
                    (self.message_id, self.turns) = (id, self.turns.saturating_add(1));
                }
                message.blocks().for_each(|block| self.note_call(block));
            }
            Event::Result(result) => {
                for denial in result.permission_denials().filter_map(|it| it.tool_use_id()) {
                    self.withheld.retain(|(id, _)| denial != id.as_str());
                }
            }
            _ => {}
        }
        if self.reason.is_some() {
            return;
        }
        if self.fold.is_settled() && !self.has_background_tasks {
            self.answers = None;
            self.kill_at.get_or_insert_with(|| Instant::now() + GRACE);
        } else {
            self.kill_at = None;
        }
    }

    fn judge_loop(&mut self, fingerprint: Option<u64>) {
        let verdict = self.loops.as_mut().and_then(|loops| loops.judge(fingerprint));
        match verdict.filter(|_| self.answers.is_some()) {
            Some(Verdict::Warn(text)) => self.send(Input::User { text: &text }.to_line()),
            Some(Verdict::Stop(why)) => self.interrupt(Reason::Failed(FailureKind::Loop, why)),
            None => {}
        }
    }

    fn note_call(&mut self, block: Block<'_>) {
        if let Block::ToolUse(call) = block
            && let (Some(id), Some(name)) = (call.id(), call.name())
            && let (id, name) = (id.decode(), name.decode())
            && !tools::allows(self.settings, &name)
            && self.withheld.len() < MAX_UNKNOWN_TOOLS
            && id.len().max(name.len()) <= MAX_NAME_BYTES
        {
            self.withheld.insert((id.into_owned(), name.into_owned()));
        }
    }

    fn answer(&mut self, request: ControlRequest<'_>) {
        let Some(id) = request.request_id().map(|id| id.decode()) else { return };
        let request_id = &*id;
        let answer = match request.can_use_tool() {
            Some(asked) if tools::allows(self.settings, &asked.tool_name.decode()) => {
                Input::Allow { request_id, input: asked.input }
            }
            Some(_) => Input::Deny { request_id, message: "This tool is not allowed in this run." },
            None => Input::Error { request_id, message: "This run is unattended." },
        };
        self.send(answer.to_line());
    }

    fn send(&self, line: String) {
        if let Some(answers) = &self.answers {
            let _ = answers.try_send(line);
        }
    }

    /// SIGINT first, since an agent that is killed neither reports nor saves its conversation.
    fn interrupt(&mut self, reason: Reason) {
        if self.reason.is_none() {
            self.reason = Some(reason);
            self.process.interrupt();
            self.kill_at = Some(Instant::now() + GRACE);
        }
    }

    fn finish(self, ending: Ending, stderr: &str) -> (Outcome, bool) {
        let exit_code = exit_code(ending);
        let was_forced = self.reason.is_some() || !matches!(ending, Ending::Exited(_));
        let is_done = self.fold.is_settled() && !self.has_background_tasks;
        let mut outcome = self.fold.finish(exit_code, stderr);
        for (_, name) in self.withheld {
            outcome.permission_denials += 1;
            if !outcome.denied_tools.contains(&name) {
                outcome.denied_tools.push(name);
            }
        }
        let reason = self.reason.or((ending == Ending::TimedOut).then_some(Reason::Timeout));
        let outcome = match reason {
            Some(Reason::Timeout) if self.outage.is_some() => {
                let kind = self.outage.unwrap_or(FailureKind::Timeout);
                outcome.into_failure(kind, "the run's time ran out while it waited for the API")
            }
            Some(reason @ Reason::Failed(FailureKind::Startup, _)) => {
                reason.fail(outcome, self.settings)
            }
            Some(reason) if !(is_done && outcome.is_success()) => {
                reason.fail(outcome, self.settings)
            }
            _ if ending == Ending::Lost && !is_done => {
                outcome.into_failure(FailureKind::NoResult, format!("the agent {ending}"))
            }
            // Claude Code catches those signals, and exits as a shell would.
            _ if outcome.error_kind == Some(FailureKind::NoResult)
                && exit_code.is_some_and(|code| {
                    was_terminated(Ending::Signaled(code.saturating_sub(128)))
                }) =>
            {
                outcome.into_failure(FailureKind::Interrupted, "a signal ended the agent")
            }
            _ => diagnose(outcome, self.settings),
        };
        (outcome, was_forced)
    }
}

/// Names the failures that only we can tell from what Claude Code said.
fn diagnose(outcome: Outcome, settings: &Settings) -> Outcome {
    let said = outcome.cause().unwrap_or_default().to_owned();
    let never_began = outcome.lines == 0;
    if outcome.is_success() && settings.json_schema.is_some() && outcome.structured_output.is_none()
    {
        outcome.into_failure(FailureKind::StructuredOutput, "the answer did not follow the schema")
    } else if never_began && said.contains("unknown option") {
        let message = format!("this Claude Code is too old ({}); upgrade it", said.trim());
        outcome.into_failure(FailureKind::Startup, message)
    } else if never_began && outcome.exit_code == Some(127) {
        let message = format!(
            "the sandbox needs `bash` and `claude` on its PATH ({}); for an image, see sandlease's Containerfile",
            said.trim()
        );
        outcome.into_failure(FailureKind::Startup, message)
    } else {
        outcome
    }
}
