//! A run that another program drives, such as an orchestrator, with our meter and our record.

use std::convert::Infallible;

use sandlease_gate::{Meter, Prices};
use sandlease_sandbox_core::{Lease, Route};
use sandlease_stream_json::FailureKind;
use serde_json::json;
use tokio::task::JoinSet;

use super::Runner;
use super::billing::record_spending;
use crate::record::Recorder;
use crate::{Result, Settings};

/// The meter and the [record](crate::RunRecord) of a run whose commands are the caller's. If it is
/// dropped, the run counts as having died.
#[derive(Debug)]
pub struct Observed {
    meter: Meter,
    recorder: Recorder,
    _follower: JoinSet<Infallible>,
}

impl Runner {
    /// Puts a run in this lease on record, with the cap, the budget and the prices of `settings`.
    /// What is on record as spent under this id counts against the cap.
    ///
    /// # Errors
    /// If there is no such budget, or the record cannot be made.
    pub async fn observe(&self, lease: &Lease, id: &str, settings: &Settings) -> Result<Observed> {
        let spent = self.records.get(id).ok().and_then(|it| it.cost_usd).unwrap_or(0.0);
        let cap = self.cap(settings).await?.map_or(f64::INFINITY, |cap| cap - spent);
        let mut meter = Meter::new(Prices::default().and(&settings.prices)).with_cap(cap);
        if let Some(name) = &settings.budget {
            meter = meter.with_account(self.budgets().account(name).await?);
        }
        let recorder = self.records.start_observed(id, &lease.record())?;
        let (mut follower, own) = (JoinSet::new(), (meter.clone(), recorder.clone()));
        follower.spawn(async move { record_spending(Some(own.0), &own.1).await });
        Ok(Observed { meter, recorder, _follower: follower })
    }
}

impl Observed {
    /// The route, with its calls counted as this run's. Until then its cost is unknown.
    pub fn meter(&self, route: Route) -> Route {
        self.recorder.set("cost_usd", self.meter.usage().cost_usd);
        self.meter.attach(route)
    }

    /// Ends the calls that are under way, and the record.
    pub async fn end(self) {
        let usage = self.meter.flush().await;
        if usage.model.is_some() {
            self.recorder.add(json!({
                "cost_usd": usage.cost_usd, "cost_is_estimate": usage.is_unpriced,
                "tokens": usage.tokens, "model": usage.model,
            }));
        }
        usage.refusal.inspect(|why| self.recorder.fail(FailureKind::MaxBudget.code(), why));
        self.recorder.end();
    }
}
