//! Tells an agent that goes round in circles from one that works or waits.

use std::collections::{HashMap, VecDeque};
use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, Instant};

use sandlease_stream_json::event::{ToolResult, ToolUse};
use sandlease_stream_json::{Block, Event, Json, Line};

const MAX_PERIOD: usize = 6;
/// A loop has gone round at least this often, and has at least this many calls.
const MIN_ROUNDS: usize = 4;
const MIN_CALLS: usize = 8;
const MAX_OPEN_CALLS: usize = 256;
const MAX_THREADS: usize = 256;
const SHOWN_CHARS: usize = 200;

/// Tools, and words in a shell command, whose point is to let time pass.
const WAITING_TOOLS: [&str; 4] = ["BashOutput", "Monitor", "Sleep", "TaskOutput"];
const WAITING_WORDS: [&str; 5] = ["sleep", "wait", "watch", "--wait", "--watch"];
/// A call that takes this long has waited, whatever it is called.
const SLOW: Duration = Duration::from_secs(20);

/// Watches a stream for the same calls with the same results, alone or in a cycle of up to six.
///
/// Any other call or result is progress, and so is a call that waits: it is the run's timeout
/// that bounds those. Each subagent is watched apart. A [`Task`](crate::Task) has one by default,
/// and acts on it only if the workspace stays the same and the agent ignores a warning.
#[derive(Debug, Default)]
pub struct LoopBreaker {
    hasher: RandomState,
    threads: HashMap<u64, Thread>,
}

#[derive(Debug, Default)]
struct Thread {
    /// In the order of the calls, since results of parallel ones come in any order.
    open: VecDeque<Step>,
    done: VecDeque<Step>,
    /// The call that began the present streak of repeats, and how many calls it has had.
    streak: Option<(u64, usize)>,
}

#[derive(Debug)]
struct Step {
    id: u64,
    call: u64,
    result: Option<u64>,
    waits: bool,
    began: Instant,
    shown: String,
}

/// The calls that were repeated. They are the agent's text: escape them for a terminal.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LoopEvidence {
    /// One round: each call's tool and the start of its input.
    pub calls: Vec<String>,
    /// How often it went round.
    pub rounds: usize,
}

impl fmt::Display for LoopEvidence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "the agent repeated this {} times with the same results: {}",
            self.rounds,
            self.calls.join(", then ")
        )
    }
}

impl LoopBreaker {
    /// A breaker that has seen nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// Takes the next line into account, and gives the evidence if the agent is now in a loop.
    pub fn push(&mut self, line: &Line) -> Option<LoopEvidence> {
        self.streak(line).map(|(_, evidence)| evidence)
    }

    /// As `push`, with an id that stays the same until the agent does something else.
    pub(crate) fn streak(&mut self, line: &Line) -> Option<(u64, LoopEvidence)> {
        let (parent, blocks): (_, Vec<_>) = match line.event() {
            Event::Assistant(message) => (message.parent_tool_use_id(), message.blocks().collect()),
            Event::User(message) => (message.parent_tool_use_id(), message.blocks().collect()),
            _ => return None,
        };
        let (hasher, mut evidence) = (&self.hasher, None);
        let key = hasher.hash_one(parent.map(|id| id.decode()));
        if self.threads.len() >= MAX_THREADS && !self.threads.contains_key(&key) {
            self.threads.clear();
        }
        let thread = self.threads.entry(key).or_default();
        for block in blocks {
            match block {
                Block::ToolUse(call) => thread.call(hasher, call),
                Block::ToolResult(result) => evidence = thread.result(hasher, result).or(evidence),
                _ => {}
            }
        }
        Some((thread.streak?.0, evidence?))
    }
}

impl Thread {
    fn call(&mut self, hasher: &RandomState, call: ToolUse<'_>) {
        let id = hasher.hash_one(call.id().map(|id| id.decode()));
        if self.open.iter().any(|step| step.id == id) {
            return;
        } else if self.open.len() >= MAX_OPEN_CALLS {
            *self = Self::default();
        }
        let name = call.name().unwrap_or_default().decode();
        // A model rewords its description of a command that is the same.
        let members = call.input().into_iter().flat_map(Json::members);
        let members = members.filter(|(key, _)| name != "Bash" || *key != "description");
        let mut input: Vec<_> = members.map(|(key, value)| (key.decode(), value.raw())).collect();
        input.sort_unstable();
        let command = call.input().and_then(|input| input.get("command")?.as_text());
        let command = command.unwrap_or_default().decode();
        let mut words = command.split(|it: char| it.is_whitespace() || ";&|()'\"".contains(it));
        let shown = format!("{name} {}", call.input().map_or("", Json::raw));
        self.open.push_back(Step {
            id,
            call: hasher.hash_one((&name, input)),
            result: None,
            began: Instant::now(),
            waits: WAITING_TOOLS.contains(&&*name) || words.any(|it| WAITING_WORDS.contains(&it)),
            shown: shown.chars().take(SHOWN_CHARS).collect(),
        });
    }

    fn result(&mut self, hasher: &RandomState, result: ToolResult<'_>) -> Option<LoopEvidence> {
        let id = hasher.hash_one(result.tool_use_id().map(|id| id.decode()));
        // The raw content, so that a new image counts as a new result.
        let content = result.json().get("content").map(Json::raw);
        self.open.iter_mut().find(|step| step.id == id)?.result = Some(hasher.hash_one(content));
        let mut evidence = None;
        while self.open.front().is_some_and(|step| step.result.is_some()) {
            let step = self.open.pop_front()?;
            if step.waits || step.began.elapsed() >= SLOW {
                self.done.clear();
                self.streak = None;
                continue;
            }
            let (first, calls) = self.streak.unwrap_or((step.id, 0));
            self.done.push_front(step);
            self.done.truncate(MAX_PERIOD * MIN_ROUNDS);
            evidence = (1..=MAX_PERIOD).find_map(|period| self.cycle(period));
            self.streak = evidence.as_mut().map(|evidence| {
                evidence.rounds += calls / evidence.calls.len();
                (first, calls + 1)
            });
        }
        evidence
    }

    fn cycle(&self, period: usize) -> Option<LoopEvidence> {
        let rounds = MIN_ROUNDS.max(MIN_CALLS.div_ceil(period));
        let key = |at: usize| self.done.get(at).map(|step| (step.call, step.result));
        let repeats =
            (period..period * rounds).all(|at| key(at).is_some() && key(at) == key(at - period));
        let calls = self.done.iter().take(period).rev().map(|step| step.shown.clone());
        repeats.then(|| LoopEvidence { calls: calls.collect(), rounds })
    }
}
