//! What a run does about repeated calls: it looks for progress, then warns, and only then stops.

use std::collections::{HashMap, HashSet};

use sandlease_stream_json::Line;

use super::{LoopBreaker, LoopEvidence};

/// The fewest repeated calls between two looks at the workspace, and twice that after a warning.
const MIN_CALLS_BETWEEN: usize = 3;
const MAX_STREAKS: usize = 256;
const MAX_STATES: usize = 1024;

pub(crate) enum Verdict {
    Warn(LoopEvidence),
    Stop(LoopEvidence),
}

/// The agent does not wait while we look, so a look shows the workspace at some unknown call. Calls
/// are therefore counted only between looks, and a verdict takes two looks with a whole round
/// between them.
#[derive(Default)]
pub(crate) struct LoopWatch {
    breaker: LoopBreaker,
    streaks: HashMap<u64, Streak>,
    /// The streak that is being looked into.
    suspect: Option<(u64, LoopEvidence)>,
}

#[derive(Default)]
struct Streak {
    /// All are kept, since going back and forth between two states is no progress.
    states: HashSet<Option<u64>>,
    calls_until_look: usize,
    is_warned: bool,
}

impl LoopWatch {
    /// Takes the next line into account. After `true`, give a fingerprint to [`Self::judge`].
    pub(crate) fn push(&mut self, line: &Line) -> bool {
        let Some((id, evidence)) = self.breaker.streak(line).filter(|_| self.suspect.is_none())
        else {
            return false;
        };
        if self.streaks.len() >= MAX_STREAKS && !self.streaks.contains_key(&id) {
            self.streaks.clear();
        }
        let streak = self.streaks.entry(id).or_default();
        streak.calls_until_look = streak.calls_until_look.saturating_sub(1);
        self.suspect = (streak.calls_until_look == 0).then_some((id, evidence));
        self.suspect.is_some()
    }

    /// A workspace with no fingerprint counts as unchanged, so that a loop there still ends.
    pub(crate) fn judge(&mut self, fingerprint: Option<u64>) -> Option<Verdict> {
        let (id, evidence) = self.suspect.take()?;
        let streak = self.streaks.get_mut(&id)?;
        if streak.states.len() >= MAX_STATES {
            streak.states.clear();
        }
        streak.calls_until_look = MIN_CALLS_BETWEEN.max(evidence.calls.len() + 1);
        if streak.states.insert(fingerprint) {
            streak.is_warned = false;
            None
        } else if std::mem::replace(&mut streak.is_warned, true) {
            Some(Verdict::Stop(evidence))
        } else {
            streak.calls_until_look *= 2;
            Some(Verdict::Warn(evidence))
        }
    }
}
