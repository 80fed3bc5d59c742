use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::mem;

use super::classify::{self, Clues};
use super::recent::Recent;
use super::spend::Spend;
use super::{FailureKind, Outcome, Status};
use crate::event::{Assistant, TurnResult};
use crate::{Block, Decoder, ErrorKind, Event, Line, Text};

const MAX_DENIED_TOOLS: usize = 64;
/// For session ids and the names of models and tools. Longer ones are not kept.
const MAX_NAME_LEN: usize = 1024;
const MAX_STDERR_LEN: usize = 4096;
/// As a `Value` it can take 90 times the memory. No model writes this much in one answer.
const MAX_ANSWER_LEN: usize = 1 << 20;
const MAX_MESSAGE_LINES: usize = 128;

/// Works out a run's [`Outcome`] from its lines, in memory that does not grow
/// with the stream.
///
/// Push every line, bad ones too, to the end of the stream: a result need not be
/// the last.
#[derive(Clone, Debug, Default)]
pub struct Fold {
    lines: u64,
    bad_lines: u64,
    results: u64,
    tool_calls: u64,
    permission_denials: u64,
    denied_tools: Vec<String>,
    session_id: Option<String>,
    model: Option<String>,
    seen_calls: Recent<bool>,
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

impl Fold {
    /// A fold that has seen nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// Takes the next line into account.
    pub fn push(&mut self, line: &Line) {
        self.lines += 1;
        remember(&mut self.session_id, line.session_id());
        match line.event() {
            Event::Init(init) => {
                self.phase = Phase::InTurn;
                remember(&mut self.model, init.model());
            }
            Event::Assistant(message) => self.push_message(line, message),
            Event::User(user) if user.parent_tool_use_id().is_none() => {
                let mut texts = user.blocks().filter_map(Block::as_text);
                self.clues.interrupted |= texts.any(|t| t.starts_with("[Request interrupted"));
            }
            // Both are paid for, and can come before their turn's `init`.
            Event::Activity(it) if it.status().is_some_and(|it| it == "compacting") => {
                self.phase = Phase::InTurn;
            }
            Event::Partial(it)
                if it.parent_tool_use_id().is_none()
                    && it.kind().is_some_and(|it| it == "message_start") =>
            {
                self.phase = Phase::InTurn;
            }
            Event::RateLimit(limit) => {
                self.clues.limit_reached = limit.is_rejected();
                self.clues.limit_resets_at = limit.resets_at().filter(|_| limit.is_rejected());
            }
            Event::Result(result) => self.push_result(line, result),
            Event::ConversationReset(_) => self.spend.restart_totals(),
            Event::Bad(error) => {
                self.bad_lines += 1;
                if error.kind() != ErrorKind::NoType && may_belong_to_turn(line.raw()) {
                    self.phase = Phase::InTurn;
                }
            }
            _ => {}
        }
    }

    fn push_message(&mut self, line: &Line, message: Assistant<'_>) {
        let id = message.message_id();
        self.spend.add_message(id, message.usage());
        let mut has_text = false;
        for block in message.blocks() {
            match block {
                Block::Text(_) => has_text = true,
                Block::ToolUse(call) => {
                    let seen = |id| mem::replace(self.seen_calls.entry(id), true);
                    self.tool_calls += u64::from(!call.id().is_some_and(seen));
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
        self.results += 1;
        self.spend.add_result(result);
        for denial in result.permission_denials() {
            self.permission_denials += 1;
            if let Some(name) = denial.tool_name()
                && self.denied_tools.len() < MAX_DENIED_TOOLS
                && name.escaped().len() <= MAX_NAME_LEN
                && !self.denied_tools.iter().any(|known| name == known.as_str())
            {
                self.denied_tools.push(name.into());
            }
        }
        self.last_message.id = None;
        // A limit is announced when it changes, so it outlasts the turn.
        let next = Clues { tag: None, interrupted: false, ..self.clues };
        self.phase = Phase::Ended(line.clone(), mem::replace(&mut self.clues, next));
    }

    /// Whether any result has been seen.
    pub fn has_result(&self) -> bool {
        self.results > 0
    }

    /// Whether the latest turn has its result. It turns false when another begins.
    pub fn is_settled(&self) -> bool {
        matches!(self.phase, Phase::Ended(..))
    }

    /// The last session id so far.
    pub fn session_id(&self) -> Option<&str> {
        self.session_id.as_deref()
    }

    /// Gives the outcome.
    ///
    /// Exit codes mislead both ways, so `exit_code` and `stderr` never change the
    /// verdict. They name the failure when no turn began. Pass `None` and `""` if
    /// you do not have them, and 128 plus its number for a signal.
    pub fn finish(self, exit_code: Option<i32>, stderr: &str) -> Outcome {
        let stderr = stderr.trim();
        let accounted = self.is_settled() && self.spend.tokens().is_some();
        let mut outcome = Outcome {
            status: Status::Error,
            error_kind: Some(FailureKind::NoResult),
            error_message: None,
            summary: None,
            cost_usd: self.spend.cost_usd(),
            tokens: self.spend.tokens(),
            tokens_at_least: (!accounted).then(|| self.spend.tokens_at_least()),
            session_id: self.session_id,
            model: self.model,
            lines: self.lines,
            bad_lines: self.bad_lines,
            results: self.results,
            tool_calls: self.tool_calls,
            permission_denials: self.permission_denials,
            denied_tools: self.denied_tools,
            structured_output: None,
            limit_resets_at: None,
            exit_code,
            stderr: None,
        };
        match &self.phase {
            Phase::Unstarted => outcome.error_kind = Some(classify::unstarted(exit_code, stderr)),
            Phase::InTurn => {}
            Phase::Ended(line, clues) => match line.event() {
                Event::Result(result) if result.is_success() => {
                    succeed(&mut outcome, result, &self.last_message);
                }
                Event::Result(result) => fail(&mut outcome, result, clues),
                _ => {}
            },
        }
        if !outcome.is_success() && !stderr.is_empty() {
            let start = (0..=MAX_STDERR_LEN).rev().find_map(|end| stderr.get(..end));
            outcome.stderr = start.map(str::to_owned);
        }
        outcome
    }
}

impl FromIterator<Line> for Fold {
    fn from_iter<I: IntoIterator<Item = Line>>(lines: I) -> Self {
        let mut fold = Self::new();
        lines.into_iter().for_each(|line| fold.push(&line));
        fold
    }
}

fn succeed(outcome: &mut Outcome, result: TurnResult<'_>, last_message: &LastMessage) {
    let text = result.text().filter(|text| !text.is_empty());
    outcome.status = Status::Success;
    outcome.error_kind = None;
    outcome.summary = Some(text.map_or_else(|| last_message.text(), String::from));
    outcome.structured_output = result
        .structured_output()
        .filter(|json| json.raw().len() <= MAX_ANSWER_LEN)
        .and_then(|json| json.deserialize().ok());
}

fn fail(outcome: &mut Outcome, result: TurnResult<'_>, clues: &Clues) {
    let errors = result.errors().map(Text::decode).collect::<Vec<_>>().join("; ");
    let text = || result.text().filter(|text| !text.is_empty()).map(String::from);
    let message = if errors.is_empty() { text() } else { Some(errors) };
    let kind = classify::failed_result(result, message.as_deref().unwrap_or_default(), clues);
    outcome.error_kind = Some(kind);
    outcome.error_message = message;
    outcome.limit_resets_at = clues.limit_resets_at.filter(|_| kind == FailureKind::UsageLimit);
}

/// Copies `name` only when it changes.
fn remember(slot: &mut Option<String>, name: Option<Text<'_>>) {
    if let Some(name) = name
        && slot.as_deref().is_none_or(|known| *name.bytes() != *known.as_bytes())
        && (1..=MAX_NAME_LEN).contains(&name.escaped().len())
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
    let Some(rest) = raw.strip_prefix(br#"{"type":""#) else { return raw.starts_with(br#"{""#) };
    let starts: [&[u8]; 3] = [br#"result""#, br#"assistant""#, br#"system","subtype":"init""#];
    starts.iter().any(|start| rest.starts_with(start) || start.starts_with(rest))
}

/// The lines with text of the last main-thread message, decoded only if the
/// result turns out to have none.
#[derive(Clone, Debug, Default)]
struct LastMessage {
    /// `None` once the message is known to be over.
    id: Option<u64>,
    lines: Vec<Line>,
    len: usize,
}

impl LastMessage {
    fn push(&mut self, id: Option<Text<'_>>, line: Option<&Line>) {
        let id = id.map(|id| BuildHasherDefault::<DefaultHasher>::new().hash_one(id.bytes()));
        if id.is_none() || id != self.id {
            self.id = id;
            self.lines.clear();
            self.len = 0;
        }
        if let Some(line) = line
            && self.lines.len() < MAX_MESSAGE_LINES
            && self.len < Decoder::DEFAULT_MAX_LINE_LEN
        {
            self.len += line.raw().len();
            self.lines.push(line.clone());
        }
    }

    fn text(&self) -> String {
        let messages = self.lines.iter().filter_map(|line| match line.event() {
            Event::Assistant(message) => Some(message),
            _ => None,
        });
        messages.flat_map(Assistant::blocks).filter_map(Block::as_text).map(Text::decode).collect()
    }
}
