//! Tells an agent that goes round in circles from one that works or waits.

use std::collections::{HashMap, HashSet, VecDeque};
use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, Instant};

use sandlease_stream_json::event::{ToolResult, ToolUse};
use sandlease_stream_json::{Block, Event, Json, Line};

const MAX_PERIOD: usize = 6;
/// A loop has gone round at least this often, and has at least this many calls.
const MIN_ROUNDS: usize = 4;
const MIN_CALLS: usize = 8;
/// The fewest repeated calls between two looks at the workspace, and twice that after a warning.
const MIN_CALLS_BETWEEN: usize = 3;
const MAX_STATES: usize = 1024;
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
/// that bounds those. Each subagent is watched apart.
///
/// The agent does not wait while we look at the workspace, so a look shows it at some unknown call.
/// Calls are therefore counted only between looks, and a verdict takes two looks with a whole round
/// between them.
#[derive(Default)]
pub(crate) struct LoopBreaker {
    hasher: RandomState,
    threads: HashMap<u64, Thread>,
    /// The thread that is being looked into.
    suspect: Option<(u64, Evidence)>,
}

#[derive(Default)]
struct Thread {
    /// In the order of the calls, since results of parallel ones come in any order.
    open: VecDeque<Step>,
    done: VecDeque<Step>,
    streak: Option<Streak>,
}

/// Repeats, until the agent does something else.
#[derive(Default)]
struct Streak {
    calls: usize,
    /// All are kept, since going back and forth between two states is no progress.
    states: HashSet<Option<u64>>,
    calls_until_look: usize,
    is_warned: bool,
}

struct Step {
    id: u64,
    call: u64,
    result: Option<u64>,
    waits: bool,
    began: Instant,
    shown: String,
}

struct Evidence {
    /// One round: each call's tool and the start of its input.
    calls: Vec<String>,
    rounds: usize,
}

pub(crate) struct Verdict {
    /// Why the run would fail.
    pub(crate) why: String,
    /// What to tell the agent instead, unless it has been told.
    pub(crate) warning: Option<String>,
}

impl LoopBreaker {
    /// Takes the next line into account. After `true`, give a fingerprint to [`Self::judge`].
    pub(crate) fn push(&mut self, line: &Line) -> bool {
        let (parent, blocks): (_, Vec<_>) = match line.event() {
            Event::Assistant(message) => (message.parent_tool_use_id(), message.blocks().collect()),
            Event::User(message) => (message.parent_tool_use_id(), message.blocks().collect()),
            _ => return false,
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
        let streak = thread.streak.as_mut().filter(|_| self.suspect.is_none());
        let Some((streak, evidence)) = streak.zip(evidence) else { return false };
        streak.calls_until_look = streak.calls_until_look.saturating_sub(1);
        self.suspect = (streak.calls_until_look == 0).then_some((key, evidence));
        self.suspect.is_some()
    }

    /// A workspace with no fingerprint counts as unchanged, so that a loop there still ends.
    pub(crate) fn judge(&mut self, fingerprint: Option<u64>) -> Option<Verdict> {
        let (key, Evidence { calls, rounds }) = self.suspect.take()?;
        let streak = self.threads.get_mut(&key)?.streak.as_mut()?;
        if streak.states.len() >= MAX_STATES {
            streak.states.clear();
        }
        streak.calls_until_look = MIN_CALLS_BETWEEN.max(calls.len() + 1);
        let calls = calls.join(", then ");
        if streak.states.insert(fingerprint) {
            streak.is_warned = false;
            return None;
        }
        streak.calls_until_look *= 2;
        let why = format!("the agent repeated this {rounds} times with the same results: {calls}");
        let warning = format!(
            "You seem to be in a loop. You made these calls {rounds} times with the same results, \
             and the workspace no longer changes: {calls}\nIf you go on, the run is stopped. Try \
             something else, or make many repeats in one command. If you have finished, give your \
             final answer in full."
        );
        let was_warned = std::mem::replace(&mut streak.is_warned, true);
        Some(Verdict { why, warning: (!was_warned).then_some(warning) })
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

    fn result(&mut self, hasher: &RandomState, result: ToolResult<'_>) -> Option<Evidence> {
        let id = hasher.hash_one(result.tool_use_id().map(|id| id.decode()));
        // The raw content, so that a new image counts as a new result.
        let content = result.json().get("content").map(Json::raw);
        self.open.iter_mut().find(|step| step.id == id)?.result = Some(hasher.hash_one(content));
        let mut evidence = None;
        // A server that was started in the background has no result until it ends.
        while self.open.front().is_some_and(|it| it.result.is_some() || it.began.elapsed() >= SLOW)
        {
            let step = self.open.pop_front()?;
            if step.waits || step.began.elapsed() >= SLOW {
                self.done.clear();
                self.streak = None;
                continue;
            }
            let streak = self.streak.take().unwrap_or_default();
            self.done.push_front(step);
            self.done.truncate(MAX_PERIOD * MIN_ROUNDS);
            evidence = (1..=MAX_PERIOD).find_map(|period| self.cycle(period));
            self.streak = evidence.as_mut().map(|evidence| {
                evidence.rounds += streak.calls / evidence.calls.len();
                Streak { calls: streak.calls + 1, ..streak }
            });
        }
        evidence
    }

    fn cycle(&self, period: usize) -> Option<Evidence> {
        let rounds = MIN_ROUNDS.max(MIN_CALLS.div_ceil(period));
        let key = |at: usize| self.done.get(at).map(|step| (step.call, step.result));
        let repeats =
            (period..period * rounds).all(|at| key(at).is_some() && key(at) == key(at - period));
        let calls = self.done.iter().take(period).rev().map(|step| step.shown.clone());
        repeats.then(|| Evidence { calls: calls.collect(), rounds })
    }
}

#[cfg(test)]
mod tests {
    use sandlease_stream_json::Decoder;
    use serde_json::json;

    use super::*;

    /// The number of calls at which the breaker trips, out of 60.
    fn trips_at(step: impl Fn(usize) -> (String, String)) -> Option<usize> {
        let mut breaker = LoopBreaker::default();
        (1..=60).find(|number| {
            let ((command, output), id) = (step(*number), number.to_string());
            let input = json!({"command": command, "description": id});
            let call = json!({"type": "assistant", "message": {"content": [{"type": "tool_use", "id": id, "name": "Bash", "input": input}]}});
            let result = json!({"type": "user", "message": {"content": [{"type": "tool_result", "tool_use_id": id, "content": output}]}});
            Decoder::new().decode_bytes(format!("{call}\n{result}\n").into()).any(|it| breaker.push(&it))
        })
    }

    #[test]
    fn repeats_trip_the_breaker_and_progress_or_waiting_does_not() {
        let same = |command: String| (command, "same".to_owned());
        for (period, calls) in [(1, 8), (2, 8), (3, 12), (6, 24)] {
            assert_eq!(trips_at(|n| same(format!("try {}", n % period))), Some(calls));
        }
        assert_eq!(
            trips_at(|n| same(if n % 2 == 0 { "test".into() } else { format!("edit {n}") })),
            None
        );
        assert_eq!(trips_at(|n| ("poll".into(), format!("{}%", n / 5))), None);
        assert_eq!(trips_at(|n| same(["sleep 30", "cat status"][n % 2].into())), None);
        assert_eq!(trips_at(|_| same("jest --watch=false src/wait.js".into())), Some(8));
        assert_eq!(trips_at(|_| same("gh run watch 7".into())), None);
    }

    #[test]
    fn no_captured_run_trips_the_breaker() {
        let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../stream-json/tests/fixtures");
        let streams: Vec<_> =
            std::fs::read_dir(folder).unwrap().map(|it| it.unwrap().path()).collect();
        assert!(streams.len() > 20);
        for path in streams {
            let (mut breaker, stream) = (LoopBreaker::default(), std::fs::read(&path).unwrap());
            assert!(Decoder::new().decode_slice(&stream).all(|it| !breaker.push(&it)), "{path:?}");
        }
    }
}
