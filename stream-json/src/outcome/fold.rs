//! Tells the runs in a stream apart, and adds them up.

use super::Outcome;
use super::run::{Run, Seen};
use crate::{Event, Line};

/// Works out a run's [`Outcome`] from its lines, in memory that does not grow
/// with the stream.
///
/// Push every line, bad ones too, to the end of the stream: a result need not be
/// the last.
///
/// A log may hold several runs, one after another. [`finish`](Self::finish) adds
/// them up, and [`ended_run`](Self::ended_run) gives each one's own outcome.
#[derive(Clone, Debug, Default)]
pub struct Fold {
    run: Run,
    seen: Seen,
    /// The run as it was after its last result. A resumed run keeps its session id, so
    /// only the next result tells whether the turn since then was a new run's.
    before_turn: Option<Run>,
    ended: Option<Run>,
    /// The sum of the runs before `run`.
    earlier: Option<Outcome>,
}

impl Fold {
    /// A fold that has seen nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// Takes the next line into account.
    pub fn push(&mut self, line: &Line) {
        self.ended = None;
        let event = line.event();
        match event {
            // A run that was cut off in the middle of a line takes the next one's `init` with it.
            Event::Init(_) | Event::Assistant(_) | Event::Result(_)
                if self.run.is_other_session(line) =>
            {
                self.seen.clear();
                self.before_turn = None;
                let ended = std::mem::take(&mut self.run);
                self.end(ended);
            }
            Event::Init(_) if self.run.is_settled() => self.before_turn = Some(self.run.clone()),
            Event::Result(result) => {
                let before = self.before_turn.take();
                if before.as_ref().unwrap_or(&self.run).is_over_by(result, &self.run) {
                    let before = before.unwrap_or_else(|| self.run.clone());
                    self.run.forget(&before, result);
                    self.end(before);
                }
            }
            _ => {}
        }
        self.run.push(line, event, &mut self.seen);
    }

    fn end(&mut self, run: Run) {
        self.earlier = Some(after(self.earlier.take(), run.figures()));
        self.ended = Some(run);
    }

    /// Whether the latest turn has its result. It turns false when another begins.
    pub fn is_settled(&self) -> bool {
        self.run.is_settled()
    }

    /// The outcome of the run before, if the line just pushed showed that another has begun.
    pub fn ended_run(&self) -> Option<Outcome> {
        self.ended.as_ref().map(Run::outcome_before_another)
    }

    /// As [`finish`](Self::finish), for the last run alone.
    pub fn last_run(&self, exit_code: Option<i32>, stderr: &str) -> Outcome {
        self.run.outcome(exit_code, stderr.trim())
    }

    /// Gives the outcome.
    ///
    /// Exit codes mislead both ways, so `exit_code` and `stderr` never change the
    /// verdict. They name the failure when no turn began. Pass `None` and `""` if
    /// you do not have them, and 128 plus its number for a signal.
    pub fn finish(self, exit_code: Option<i32>, stderr: &str) -> Outcome {
        let last = self.last_run(exit_code, stderr);
        after(self.earlier, last)
    }
}

/// `run`, with the runs before it added.
fn after(earlier: Option<Outcome>, mut run: Outcome) -> Outcome {
    if let Some(earlier) = earlier {
        run.runs += earlier.runs;
        run.earlier_failures += earlier.earlier_failures + u64::from(!earlier.is_success());
        run.add_earlier(earlier);
    }
    run
}

impl FromIterator<Line> for Fold {
    fn from_iter<I: IntoIterator<Item = Line>>(lines: I) -> Self {
        let mut fold = Self::new();
        lines.into_iter().for_each(|line| fold.push(&line));
        fold
    }
}
