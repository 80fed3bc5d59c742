//! Sets money aside for calls, under a cap and on an account.
//!
//! A call gets more only while what was spent and what all other calls hold is under the limit.
//! So whichever call got more last is the only one that can pass it.

use std::fmt;
use std::pin::pin;
use std::time::Duration;

use backon::{ExponentialBuilder, Retryable};
use futures::{Stream, stream};
use sandlease_sandbox_core::{Error, ErrorKind, Result, async_trait};
use tokio::time::{Instant, timeout};

use super::{Meter, State, Usage};

/// How often a call that waits asks again. Other processes cannot wake it.
const ASK_EVERY: Duration = Duration::from_millis(100);
/// Below this, sums of floats differ only by their rounding.
const ROUNDING_USD: f64 = 1e-9;
/// A new stream leaves those under way room to grow, since a wait is cheaper than a cut.
const HEADROOM: f64 = 1.2;

/// What to set aside for a call.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Quote {
    /// The call's number, which no other in this process has.
    pub call: u64,
    /// The most that it can cost before it ends, is renewed or is cut.
    pub worst_usd: f64,
    /// An estimate of its cost so far, to book if this process dies.
    pub likely_usd: f64,
    /// How much more the API may then have billed.
    pub unconfirmed_usd: f64,
    pub(super) is_slice: bool,
}

impl Quote {
    /// Whether the call may start with `left_usd` unspent, of which other calls hold `others_usd`.
    pub fn may_start(&self, left_usd: f64, others_usd: f64) -> bool {
        let headroom = if self.is_slice { HEADROOM } else { 1.0 };
        others_usd == 0.0 || (others_usd + self.worst_usd) * headroom <= left_usd
    }

    /// Whether the call may hold this in place of `held_usd`. The rest is as in
    /// [`may_start`](Self::may_start).
    pub fn may_go_on(&self, held_usd: f64, left_usd: f64, others_usd: f64) -> bool {
        self.worst_usd <= held_usd + ROUNDING_USD || others_usd + ROUNDING_USD < left_usd
    }
}

/// Money that several meters share, such as a named budget.
#[async_trait]
pub trait Account: fmt::Debug + Send + Sync + 'static {
    /// Sets the quote aside if it [may start](Quote::may_start). `false` means that it has to wait.
    ///
    /// # Errors
    /// `Denied` once nothing is left. After any other, the agent may try again.
    async fn reserve(&self, quote: Quote) -> Result<bool>;

    /// Puts the quote in place of its call's last, if that has not ended and
    /// [may go on](Quote::may_go_on).
    ///
    /// # Errors
    /// If that was not stored. As after `false`, the call is cut unless a later try succeeds.
    async fn renew(&self, quote: Quote) -> Result<bool>;

    /// Books a call, and frees what was set aside for it. [`Usage::unconfirmed_usd`] is no cost,
    /// but is not there to be spent again.
    ///
    /// # Errors
    /// If that was not stored. It is tried three more times.
    async fn commit(&self, call: u64, usage: &Usage) -> Result<()>;
}

/// What a call waits for room in.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub enum Wait {
    /// The meter's cap.
    Cap,
    /// Its account.
    Account,
}

/// The time in which any call waited.
#[derive(Debug, Default)]
pub(super) struct Waits {
    calls: usize,
    since: Option<Instant>,
    earlier: Duration,
}

impl Waits {
    fn total(&self) -> Duration {
        self.earlier + self.since.map(|it| it.elapsed()).unwrap_or_default()
    }

    fn set_calls(&mut self, calls: usize) {
        *self = Self { calls, earlier: self.total(), since: (calls > 0).then(Instant::now) };
    }
}

/// Counts one call as waiting, until it is dropped.
struct Waiting<'a>(&'a Meter);

impl<'a> Waiting<'a> {
    fn begin(meter: &'a Meter, wait: Wait) -> Self {
        meter.state.send_modify(|State { waits, .. }| {
            if waits.calls == 0 {
                meter.wait.send_replace(wait);
            }
            waits.set_calls(waits.calls + 1);
        });
        Self(meter)
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.state.send_modify(|State { waits, .. }| waits.set_calls(waits.calls - 1));
    }
}

impl Meter {
    /// For how long at least one call has waited for money that other calls held.
    pub fn waited(&self) -> Duration {
        self.state.borrow().waits.total()
    }

    /// An item each time that a call begins to wait while no other does.
    pub fn waits(&self) -> impl Stream<Item = Wait> + use<> {
        stream::unfold(self.wait.subscribe(), async |mut waits| {
            waits.changed().await.ok()?;
            let wait = *waits.borrow_and_update();
            Some((wait, waits))
        })
    }

    /// Holds the quote under the cap if `may`, given what is left and what other calls hold.
    fn hold(&self, quote: Quote, may: impl FnOnce(&State, f64, f64) -> bool) -> bool {
        self.state.send_if_modified(|state| {
            let others = state.holds.iter().filter(|(call, _)| **call != quote.call);
            let may = may(state, self.left(&state.usage), others.map(|(_, usd)| usd).sum());
            state.holds.extend(may.then_some((quote.call, quote.worst_usd)));
            may
        })
    }

    fn left(&self, usage: &Usage) -> f64 {
        self.cap_usd - usage.cost_usd - usage.unconfirmed_usd
    }

    fn reserve_under_cap(&self, quote: Quote) -> Result<bool> {
        if self.hold(quote, |_, left, others| left > ROUNDING_USD && quote.may_start(left, others))
        {
            return Ok(true);
        }
        let usage = self.usage();
        if self.left(&usage) > ROUNDING_USD {
            return Ok(false);
        }
        let mut spent = format!("${:.4}", usage.cost_usd);
        if usage.unconfirmed_usd > 0.0 {
            spent += &format!(" and up to ${:.4} more on cut replies", usage.unconfirmed_usd);
        }
        let message = format!("the run has spent {spent}, and its cap is ${}", self.cap_usd);
        Err(Error::new(ErrorKind::Denied, message))
    }

    /// Reserves under the cap and on the account. `false` if `gone` came first.
    pub(super) async fn admit(&self, quote: Quote, gone: impl Future<Output = ()>) -> Result<bool> {
        let (mut gone, mut waiting) = (pin!(gone), None);
        let mut changes = self.state.subscribe();
        while !self.reserve_under_cap(quote)? {
            waiting.get_or_insert_with(|| Waiting::begin(self, Wait::Cap));
            tokio::select! {
                _ = changes.changed() => {}
                () = &mut gone => return Ok(false),
            }
        }
        let Some(account) = &self.account else { return Ok(true) };
        loop {
            let ended = match account.reserve(quote).await {
                Ok(true) => return Ok(true),
                Ok(false) => {
                    waiting.get_or_insert_with(|| Waiting::begin(self, Wait::Account));
                    let Ok(()) = timeout(ASK_EVERY, &mut gone).await else { continue };
                    Ok(false)
                }
                failed => failed,
            };
            self.state.send_modify(|state| _ = state.holds.remove(&quote.call));
            return ended;
        }
    }

    /// Whether the call now holds this quote, under the cap and on the account.
    pub(super) async fn renew(&self, quote: Quote) -> bool {
        let is_held = self.hold(quote, |state, left, others| {
            state.holds.get(&quote.call).is_some_and(|held| quote.may_go_on(*held, left, others))
        });
        let Some(account) = self.account.as_ref().filter(|_| is_held) else { return is_held };
        let renewed = account.renew(quote).await;
        renewed.inspect_err(|error| tracing::warn!(%error, "a reply may be cut")).unwrap_or(false)
    }

    pub(super) async fn book(&self, call: u64, mut usage: Usage) {
        usage.cost_usd = to_millionths(usage.cost_usd);
        if let Some(account) = &self.account
            && let Err(error) =
                (|| account.commit(call, &usage)).retry(ExponentialBuilder::new()).await
        {
            tracing::warn!(%error, "a call of ${} is booked by its estimate", usage.cost_usd);
        }
        self.state.send_modify(|State { usage: total, holds, .. }| {
            holds.remove(&call);
            total.cost_usd = to_millionths(total.cost_usd + usage.cost_usd);
            total.unconfirmed_usd += usage.unconfirmed_usd;
            total.tokens = total.tokens + usage.tokens;
            total.is_unpriced |= usage.is_unpriced;
            total.is_partial |= usage.is_partial;
            total.is_unreachable = usage.is_unreachable;
            total.model = total.model.take().or(usage.model);
        });
    }
}

/// As a budget counts, so that both come to the same figure.
fn to_millionths(usd: f64) -> f64 {
    (usd * 1e6).round() / 1e6
}
