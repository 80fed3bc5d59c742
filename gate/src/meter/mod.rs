//! Counts and prices the model calls that a route forwards, and holds them to a cap and a budget.

mod call;
#[cfg(feature = "bedrock")]
mod frames;
mod messages;
mod prices;
mod protocol;
mod responses;
mod room;
mod scanner;
mod tally;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use http::Method;
pub use prices::{Price, Prices};
pub(crate) use protocol::Endpoint;
use protocol::Protocol;
pub use room::{Account, Quote, Wait};
use sandlease_sandbox_core::Route;
use sandlease_stream_json::Tokens;
use tokio::sync::watch;

use self::protocol::{Activity, MAX_TOKENS, Part, Progress, Reader};
use crate::front::Front;
use crate::route::path_matches;

/// For what has to be estimated.
const BYTES_PER_TOKEN: u64 = 4;
const CUT_EVERY: Duration = Duration::from_millis(10);

/// The meter of a [`Route`] to the Messages API or the Responses API. Clones share their readings.
///
/// A stream reserves its input and its next seconds of output, and any other call its worst case.
/// Calls wait while there is no room, all streams but one are cut when the money runs out, and
/// then calls are refused. So a cap is passed by one call at most, as long as no model writes over
/// 400 tokens a second, or 1,000 in fast mode.
#[derive(Clone, Debug, derive_setters::Setters, smart_default::SmartDefault)]
#[setters(prefix = "with_", generate = false)]
#[must_use]
pub struct Meter {
    free: Vec<(Method, String)>,
    prices: Arc<Prices>,
    /// Refuses calls once they have cost this many dollars.
    #[setters(generate, rename = "with_cap")]
    #[default(f64::INFINITY)]
    cap_usd: f64,
    /// Also books each call on this account, and refuses calls once it is spent.
    #[setters(generate, strip_option)]
    account: Option<Arc<dyn Account>>,
    state: watch::Sender<State>,
    /// A change ends the calls that are under way.
    cut: watch::Sender<()>,
    /// The latest wait to begin.
    #[default(watch::Sender::new(Wait::Cap))]
    wait: watch::Sender<Wait>,
}

#[derive(Debug, Default)]
struct State {
    usage: Usage,
    /// The dollars set aside for each call under way.
    holds: BTreeMap<u64, f64>,
    waits: room::Waits,
}

/// What the calls that have ended came to.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Usage {
    /// Their cost.
    pub cost_usd: f64,
    /// How much more the API may have billed for those that were cut. It counts against a cap.
    pub unconfirmed_usd: f64,
    /// Their tokens.
    pub tokens: Tokens,
    /// Whether a model had no price, and so is counted at the highest rates.
    pub is_unpriced: bool,
    /// Whether a call ended without its last usage, so that the API may have billed more.
    pub is_partial: bool,
    /// Whether the latest call failed because the API could not be reached.
    pub is_unreachable: bool,
    /// Why a call was refused for lack of money, if one was.
    pub refusal: Option<String>,
    /// The model that the first of them asked for.
    pub model: Option<String>,
}

fn protocol_of(method: &Method, path: &str) -> &'static dyn Protocol {
    match responses::Responses.endpoint(method, path) {
        Endpoint::Refused => &messages::Messages,
        _ => &responses::Responses,
    }
}

impl Meter {
    /// A meter with no cap.
    pub fn new(prices: Prices) -> Self {
        Self { prices: prices.into(), ..Self::default() }
    }

    /// Lets an endpoint that would be refused pass uncounted. Write it as in [`Route::endpoints`].
    pub fn with_free_endpoint(mut self, method: Method, path: impl Into<String>) -> Self {
        self.free.push((method, path.into()));
        self
    }

    /// The route, with its `POST …/messages` and `POST …/responses` calls metered, and the clouds'
    /// forms of the first. Counting tokens and listing models are free, and all else is refused.
    ///
    /// That holds wherever a [`Gate`](crate::Gate) serves it, and in a lease on any provider.
    #[must_use]
    pub fn attach(&self, mut route: Route) -> Route {
        route.extensions.insert(self.clone());
        route.with_guard(Arc::new(Front))
    }

    /// `path` is the route's own, and `upstream_path` is where that leads.
    pub(crate) fn endpoint(&self, method: &Method, path: &str, upstream_path: &str) -> Endpoint {
        let is_declared = self.free.iter().any(|it| it.0 == method && path_matches(&it.1, path));
        match protocol_of(method, upstream_path).endpoint(method, upstream_path) {
            Endpoint::Refused if is_declared => Endpoint::Free,
            endpoint => endpoint,
        }
    }

    /// The totals so far.
    pub fn usage(&self) -> Usage {
        self.state.borrow().usage.clone()
    }

    /// The totals, once they are no longer `seen`.
    pub async fn next_usage(&self, seen: &Usage) -> Usage {
        let _ = self.state.subscribe().wait_for(|state| state.usage != *seen).await;
        self.usage()
    }

    /// Ends the calls that are under way, and gives the totals once each is booked.
    pub async fn flush(&self) -> Usage {
        // Each call holds a receiver to its very end, and more may begin meanwhile.
        while self.cut.send(()).is_ok() {
            let _ = tokio::time::timeout(CUT_EVERY, self.cut.closed()).await;
        }
        self.usage()
    }
}
