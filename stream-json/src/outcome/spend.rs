//! Counts what a process spent, and counts it once.

use serde::{Deserialize, Serialize};

use super::Outcome;
use crate::Json;
use crate::event::{ModelUsage, TurnResult};

/// Token counts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Tokens {
    /// Input that was neither read from nor written to the cache.
    pub input: u64,
    /// Output.
    pub output: u64,
    /// Input read from the cache.
    pub cache_read: u64,
    /// Input written to the cache.
    pub cache_creation: u64,
}

impl Tokens {
    /// These counts.
    pub fn new(input: u64, output: u64, cache_read: u64, cache_creation: u64) -> Self {
        Self { input, output, cache_read, cache_creation }
    }

    /// All of the input, cached or not.
    pub fn prompt(self) -> u64 {
        self.input.saturating_add(self.cache_read).saturating_add(self.cache_creation)
    }

    fn zip(self, other: Self, f: impl Fn(u64, u64) -> u64) -> Self {
        Self {
            input: f(self.input, other.input),
            output: f(self.output, other.output),
            cache_read: f(self.cache_read, other.cache_read),
            cache_creation: f(self.cache_creation, other.cache_creation),
        }
    }
}

/// Each count saturates.
impl std::ops::Add for Tokens {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.plus(other)
    }
}

pub(super) trait Amount: Copy + Default {
    fn plus(self, other: Self) -> Self;
    /// Never below zero.
    fn minus(self, other: Self) -> Self;
}

impl Amount for Tokens {
    fn plus(self, other: Self) -> Self {
        self.zip(other, u64::saturating_add)
    }

    fn minus(self, other: Self) -> Self {
        self.zip(other, u64::saturating_sub)
    }
}

impl Amount for f64 {
    fn plus(self, other: Self) -> Self {
        (self + other).min(Self::MAX)
    }

    fn minus(self, other: Self) -> Self {
        (self - other).max(0.0)
    }
}

/// The sum of what is known.
pub(super) fn total<A: Amount>(a: Option<A>, b: Option<A>) -> Option<A> {
    a.into_iter().chain(b).reduce(A::plus)
}

/// Follows one figure through the results.
///
/// The running total includes resumed runs and is reset by `/clear`, so the steps
/// are summed where they are given. Versions that give none start at zero.
#[derive(Clone, Debug, Default)]
struct Meter<A> {
    spent: Option<A>,
    last_total: A,
    has_steps: bool,
    was_reset: bool,
}

impl<A: Amount> Meter<A> {
    fn restart(&mut self) {
        (self.last_total, self.was_reset) = (A::default(), true);
    }

    fn carried_over(&self) -> Self {
        Self { last_total: self.last_total, was_reset: true, ..Self::default() }
    }

    fn record(&mut self, total: Option<A>, step: Option<A>) {
        let spent = self.spent.unwrap_or_default();
        self.spent = match (step, total) {
            (Some(step), _) => Some(spent.plus(step)),
            (None, Some(total)) if self.has_steps || self.was_reset => {
                Some(spent.plus(total.minus(self.last_total)))
            }
            (None, total) => total.or(self.spent),
        };
        self.has_steps |= step.is_some();
        self.last_total = total.unwrap_or(self.last_total);
    }
}

#[derive(Clone, Debug, Default)]
pub(super) struct Spend {
    cost: Meter<f64>,
    tokens: Meter<Tokens>,
    /// A result's counts were unreadable, and no running total has made up for it.
    tokens_lost: bool,
    /// The sum of each message's largest usage.
    in_messages: Tokens,
    /// Messages have had usage, and no result has accounted for it.
    is_owed: bool,
    was_zeroed: bool,
}

impl Spend {
    pub(super) fn add_result(&mut self, result: TurnResult<'_>) {
        let step = result.model_usage_since_last_result().map(sum);
        let total = result.model_usage().map(sum);
        self.was_zeroed = self.is_zeroed_by(result);
        if self.was_zeroed {
            return;
        }
        self.is_owed = false;
        self.cost.record(result.total_cost_usd(), step.and_then(|(cost, _)| cost));
        let reported = total.is_some() || step.is_some();
        let [total, step] = [total, step].map(|sum| sum.and_then(|(_, tokens)| tokens));
        if reported && step.is_none() {
            self.tokens_lost = total.is_none();
        }
        self.tokens.record(total, step);
    }

    /// Whether `result` is a crash's, which has zeros for totals though messages were paid for.
    pub(super) fn is_zeroed_by(&self, result: TurnResult<'_>) -> bool {
        let is_zero = |json: Json<'_>| json.raw().bytes().all(|byte| matches!(byte, b'0' | b'.'));
        self.is_owed
            && result.json().get("total_cost_usd").is_some_and(is_zero)
            && total_tokens(result).unwrap_or_default() == Tokens::default()
            && turn_output(result) == 0
    }

    /// Whether `result`'s totals are too low to include those so far.
    pub(super) fn starts_again(&self, result: TurnResult<'_>) -> bool {
        let least = self.tokens.last_total.output.saturating_add(turn_output(result));
        result.total_cost_usd().is_some_and(|usd| {
            usd < self.cost.last_total
                || usd > 0.0 && total_tokens(result).is_some_and(|it| it.output < least)
        })
    }

    /// What was spent after `before`, an earlier state with as many results. The totals of a
    /// resumed run's `next` result may go on from that one's.
    pub(super) fn since(&self, before: &Self, next: TurnResult<'_>) -> Self {
        let in_messages = self.in_messages.minus(before.in_messages);
        let mut since =
            Self { in_messages, is_owed: in_messages != Tokens::default(), ..Self::default() };
        if total_tokens(next).is_some() && !before.starts_again(next) {
            (since.cost, since.tokens) = (before.cost.carried_over(), before.tokens.carried_over());
        }
        since
    }

    pub(super) fn restart_totals(&mut self) {
        self.cost.restart();
        self.tokens.restart();
    }

    pub(super) fn add_message(&mut self, largest: &mut Tokens, usage: Tokens) {
        let growth = usage.minus(*largest);
        *largest = largest.plus(growth);
        self.in_messages = self.in_messages.plus(growth);
        self.is_owed |= growth != Tokens::default();
    }

    /// Fills in what was spent. `is_settled` says that the last turn has its result.
    pub(super) fn report(&self, outcome: Outcome, is_settled: bool) -> Outcome {
        let tokens = self.tokens.spent.filter(|_| !self.tokens_lost);
        let is_accounted_for = is_settled && tokens.is_some() && !self.was_zeroed;
        // Results and messages overlap, so the bound is the larger, not the sum.
        let bound = self.in_messages.zip(self.tokens.spent.unwrap_or_default(), u64::max);
        let tokens_at_least = (!is_accounted_for).then_some(bound);
        Outcome { cost_usd: self.cost.spent, tokens, tokens_at_least, ..outcome }
    }
}

fn total_tokens(result: TurnResult<'_>) -> Option<Tokens> {
    sum(result.model_usage()?).1
}

/// The main thread's output in the turn.
fn turn_output(result: TurnResult<'_>) -> u64 {
    let output = || result.json().get("usage")?.get("output_tokens")?.as_u64();
    output().unwrap_or(0)
}

/// Cost and tokens, each known only if it is for every model.
fn sum<'a>(models: impl Iterator<Item = ModelUsage<'a>>) -> (Option<f64>, Option<Tokens>) {
    fn add<A: Amount>(sum: Option<A>, amount: Option<A>) -> Option<A> {
        Some(sum?.plus(amount?))
    }
    models.fold((Some(0.0), Some(Tokens::default())), |(cost, tokens), model| {
        (add(cost, model.cost_usd), add(tokens, model.tokens))
    })
}
