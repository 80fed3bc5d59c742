//! Follows one run, which is the output of one process.

use std::mem;

use super::classify::{self, Clues};
use super::last_message::LastMessage;
use super::recent::Recent;
use super::spend::Spend;
use super::{FailureKind, Outcome, Status, Tokens};
use crate::event::{Assistant, TurnResult};
use crate::{Block, ErrorKind, Event, Json, Line, Text};

const MAX_DENIED_TOOLS: usize = 64;
/// For session ids and the names of models and tools. Longer ones are not kept.
const MAX_NAME_LEN: usize = 1024;
const MAX_STDERR_LEN: usize = 4096;
/// As a `Value` it can take 90 times the memory. No model writes this much in one answer.
const MAX_ANSWER_LEN: usize = 1 << 20;

/// The ids that have been counted.
#[derive(Clone, Debug, Default)]
pub(super) struct Seen {
    calls: Recent<bool>,
    /// Each message's largest usage so far.
    messages: Recent<Tokens>,
}

impl Seen {
    pub(super) fn clear(&mut self) {
        self.calls.clear();
        self.messages.clear();
    }
}

#[derive(Clone, Debug, Default)]
pub(super) struct Run {
    /// Only the counts and the denied tools are filled in.
    counts: Outcome,
    session_id: Option<String>,
    model: Option<String>,
    /// The session of the last `init` or result. The next run's hooks speak before its `init`.
    session: Option<String>,
    is_session_log: bool,
    /// What a session log says that its whole conversation has cost.
    logged_usd: Option<f64>,
    first_bad: Option<String>,
    spend: Spend,
    last_message: LastMessage,
    clues: Clues,
    phase: Phase,
}

#[derive(Clone, Debug, Default)]
enum Phase {
    #[default]
    Unstarted,
    InTurn,
    /// Holds the result, and the clues that led up to it.
    Ended(Line, Clues),
}

impl Run {
    #[inline]
    pub(super) fn push(&mut self, line: &Line, event: Event<'_>, seen: &mut Seen) {
        self.counts.lines += 1;
        // Partial messages are most of a stream's lines, and never change the session.
        let is_known = matches!(event, Event::Partial(_)) && self.session.is_some();
        let session_id = if is_known { None } else { line.session_id() };
        remember(&mut self.session_id, session_id);
        if self.session.is_none()
            && let Some(id) = line.json().and_then(|json| json.text("sessionId"))
        {
            self.is_session_log = true;
            remember(&mut self.session_id, Some(id));
        }
        match event {
            Event::Init(init) => {
                (self.phase, self.is_session_log) = (Phase::InTurn, false);
                remember(&mut self.session, session_id);
                remember(&mut self.model, init.model());
            }
            Event::Assistant(message) => self.push_message(line, message, seen),
            Event::User(user) if user.parent_tool_use_id().is_none() => {
                let mut texts = user.blocks().filter_map(Block::as_text);
                self.clues.interrupted |=
                    texts.any(|t| t.escaped.starts_with(b"[Request interrupted"));
            }
            // Both are paid for, and can come before their turn's `init`.
            Event::Activity(it) if it.status().is_some_and(|it| it == "compacting") => {
                self.phase = Phase::InTurn;
            }
            Event::Partial(it)
                if !matches!(self.phase, Phase::InTurn)
                    && it.parent_tool_use_id().is_none()
                    && it.kind().is_some_and(|it| it == "message_start") =>
            {
                self.phase = Phase::InTurn;
            }
            Event::RateLimit(limit) => {
                self.clues.limit_reached = limit.is_rejected();
                self.clues.limit_resets_at = limit.resets_at().filter(|_| limit.is_rejected());
            }
            Event::Result(result) => {
                remember(&mut self.session, session_id);
                self.push_result(line, result);
            }
            Event::ConversationReset(_) => {
                self.session = None;
                self.spend.restart_totals();
            }
            Event::Other(json) if self.is_session_log => {
                let usd = json.get("totalCostUSD").and_then(Json::as_f64);
                self.logged_usd = usd.filter(|usd| *usd >= 0.0).or(self.logged_usd);
            }
            Event::Bad(error) => {
                self.counts.bad_lines += 1;
                self.first_bad.get_or_insert_with(|| error.to_string());
                if error.kind() != ErrorKind::NoType && may_belong_to_turn(line.raw()) {
                    self.phase = Phase::InTurn;
                }
            }
            _ => {}
        }
    }

    fn push_message(&mut self, line: &Line, message: Assistant<'_>, seen: &mut Seen) {
        let id = message.message_id();
        if let Some(usage) = message.usage() {
            self.spend.add_message(seen.messages.entry(id.unwrap_or_default()), usage);
        }
        let mut has_text = false;
        for block in message.blocks() {
            match block {
                Block::Text(_) => has_text = true,
                Block::ToolUse(call) => {
                    let seen = |id| mem::replace(seen.calls.entry(id), true);
                    self.counts.tool_calls += u64::from(!call.id().is_some_and(seen));
                }
                _ => {}
            }
        }
        // A background subagent speaks between turns without starting one.
        if message.parent_tool_use_id().is_some() {
            return;
        }
        self.phase = Phase::InTurn;
        self.clues.tag = message.error().and_then(classify::from_tag);
        self.last_message.push(id, has_text.then_some(line));
        if self.model.is_none() {
            remember(&mut self.model, message.model().filter(|model| *model != "<synthetic>"));
        }
    }

    fn push_result(&mut self, line: &Line, result: TurnResult<'_>) {
        self.counts.results += 1;
        self.spend.add_result(result);
        for denial in result.permission_denials() {
            self.counts.permission_denials += 1;
            if let Some(name) = denial.tool_name().filter(|it| it.escaped.len() <= MAX_NAME_LEN) {
                add_denied(&mut self.counts.denied_tools, &name.decode());
            }
        }
        self.last_message.id = None;
        // A limit is announced when it changes, so it outlasts the turn.
        let next = Clues { tag: None, interrupted: false, ..self.clues };
        self.phase = Phase::Ended(line.clone(), mem::replace(&mut self.clues, next));
    }

    pub(super) fn is_settled(&self) -> bool {
        matches!(self.phase, Phase::Ended(..))
    }

    pub(super) fn is_other_session(&self, line: &Line) -> bool {
        self.session.as_deref().zip(line.session_id()).is_some_and(|(ours, id)| id != ours)
    }

    /// Whether this run has its result, and the next one is another process's. `now` is this run
    /// with the lines since then.
    pub(super) fn is_over_by(&self, result: TurnResult<'_>, now: &Self) -> bool {
        self.is_settled()
            && match result.json().get("result_index").and_then(Json::as_u64) {
                Some(index) => index == 0,
                None => self.spend.starts_again(result) && !now.spend.is_zeroed_by(result),
            }
    }

    /// Keeps only what came after `before`, an earlier state with as many results.
    pub(super) fn forget(&mut self, before: &Self, next: TurnResult<'_>) {
        self.counts.lines -= before.counts.lines;
        self.counts.bad_lines -= before.counts.bad_lines;
        self.counts.tool_calls -= before.counts.tool_calls;
        (self.counts.results, self.counts.permission_denials) = (0, 0);
        self.counts.denied_tools.clear();
        self.first_bad.take_if(|_| before.counts.bad_lines > 0);
        self.spend = self.spend.since(&before.spend, next);
        if self.counts.lines == 0 {
            self.last_message = LastMessage::default();
        }
    }

    fn result(&self) -> Option<(TurnResult<'_>, &Clues)> {
        let Phase::Ended(line, clues) = &self.phase else { return None };
        let Event::Result(result) = line.event() else { return None };
        Some((result, clues))
    }

    /// The verdict, the cost and the counts, which take no text to be copied.
    pub(super) fn figures(&self) -> Outcome {
        let is_success = self.result().is_some_and(|(result, _)| result.is_success());
        let status = if is_success { Status::Success } else { Status::Error };
        self.spend.report(Outcome { status, ..self.counts.clone() }, self.is_settled())
    }

    pub(super) fn outcome_before_another(&self) -> Outcome {
        Outcome { session_id: self.session.clone(), ..self.outcome(None, "") }
    }

    pub(super) fn outcome(&self, exit_code: Option<i32>, stderr: &str) -> Outcome {
        let (session_id, model) = (self.session_id.clone(), self.model.clone());
        let mut outcome = Outcome { session_id, model, exit_code, ..self.figures() };
        if !outcome.is_success() && !stderr.is_empty() {
            let start = (0..=MAX_STDERR_LEN).rev().find_map(|end| stderr.get(..end));
            outcome.stderr = start.map(str::to_owned);
        }
        match self.result() {
            Some((result, _)) if outcome.is_success() => self.succeed(outcome, result),
            Some((result, clues)) => fail(outcome, result, clues),
            None if self.is_session_log && self.counts.results == 0 => {
                (outcome.cost_usd, outcome.tokens) = (self.logged_usd, outcome.tokens_at_least);
                let message = "this is a session log, which is no stream and has no result";
                outcome.into_failure(FailureKind::SessionLog, message)
            }
            None => {
                let kind = match self.phase {
                    Phase::Unstarted => classify::unstarted(exit_code, stderr),
                    _ => FailureKind::NoResult,
                };
                let message = self.why_no_result(outcome.stderr.as_deref());
                outcome.into_failure(kind, message)
            }
        }
    }

    fn succeed(&self, outcome: Outcome, result: TurnResult<'_>) -> Outcome {
        let text = result.text().filter(|text| !text.is_empty());
        let summary = Some(text.map_or_else(|| self.last_message.text(), String::from));
        let answer = result.structured_output().filter(|json| json.raw().len() <= MAX_ANSWER_LEN);
        let structured_output = answer.and_then(|json| json.deserialize().ok());
        Outcome { summary, structured_output, ..outcome }
    }

    fn why_no_result(&self, stderr: Option<&str>) -> String {
        const CUT: &str = "the stream ends without a result for its last turn";
        match (&self.first_bad, stderr) {
            (Some(bad), Some(stderr)) => format!("{stderr}; and {bad}"),
            (Some(bad), None) if self.counts.bad_lines == self.counts.lines => bad.clone(),
            (Some(bad), None) => format!("{CUT}, and {bad}"),
            (None, Some(stderr)) => stderr.to_owned(),
            (None, None) if self.counts.lines == 0 => "the stream is empty".to_owned(),
            (None, None) => CUT.to_owned(),
        }
    }
}

pub(super) fn add_denied(tools: &mut Vec<String>, name: &str) {
    if tools.len() < MAX_DENIED_TOOLS && !tools.iter().any(|known| known == name) {
        tools.push(name.to_owned());
    }
}

fn fail(outcome: Outcome, result: TurnResult<'_>, clues: &Clues) -> Outcome {
    let errors = result.errors().map(Text::decode).collect::<Vec<_>>().join("; ");
    let text = || result.text().filter(|text| !text.is_empty()).map(String::from);
    let message = if errors.is_empty() { text() } else { Some(errors) };
    let kind = classify::failed_result(result, message.as_deref().unwrap_or_default(), clues);
    let message = message.unwrap_or_else(|| {
        let subtype = result.subtype().filter(|it| it.escaped.len() <= MAX_NAME_LEN);
        format!("the run ended with {:?} and gave no reason", subtype.unwrap_or_default())
    });
    let limit_resets_at = clues.limit_resets_at.filter(|_| kind == FailureKind::UsageLimit);
    Outcome { limit_resets_at, ..outcome.into_failure(kind, message) }
}

/// Copies `name` only when it changes.
fn remember(slot: &mut Option<String>, name: Option<Text<'_>>) {
    if let Some(name) = name
        && slot.as_deref().is_none_or(|known| name != known)
        && (1..=MAX_NAME_LEN).contains(&name.escaped.len())
    {
        *slot = Some(name.into());
    }
}

/// Whether an unreadable line may have been a result or the start of a turn, in
/// which case an earlier result is not the last word. A result's `type` comes late,
/// so only log text and lines that open with some other type are ruled out.
fn may_belong_to_turn(raw: &[u8]) -> bool {
    if memchr::memmem::find(raw, br#""type":"result""#).is_some() {
        return true;
    }
    let Some(rest) = raw.strip_prefix(br#"{"type":""#) else {
        return raw.strip_prefix(b"{").is_some_and(|it| it.trim_ascii_start().starts_with(b"\""));
    };
    let starts: [&[u8]; 3] = [br#"result""#, br#"assistant""#, br#"system","subtype":"init""#];
    starts.iter().any(|start| rest.starts_with(start) || start.starts_with(rest))
}
