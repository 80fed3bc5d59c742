//! Where a run's money comes from, and how its cost is known.

use std::convert::Infallible;

use sandlease_gate::{Meter, Usage};
use sandlease_sandbox_core::HostRule;
use sandlease_stream_json::FailureKind;
use serde_json::json;

use super::{Runner, Task};
use crate::record::Recorder;
use crate::{Reservation, Result, RunResult, Settings};

#[derive(Default)]
pub(super) struct Billing {
    /// Each call passes the gate, which holds it to the cap and the budget. With none, the service
    /// holds the credential, and the run is one long call on the agent's word.
    pub(super) meter: Option<Meter>,
    /// For that one long call.
    reservation: Option<Reservation>,
    is_estimate: bool,
    pub(super) cap: Option<f64>,
}

impl Billing {
    /// Finds the task's cap, and gives it its way to the model.
    pub(super) async fn open(&mut self, task: &mut Task, runner: &Runner) -> Result<()> {
        let Some(route) = task.api().map(|api| api.route().clone()) else { return Ok(()) };
        let budgets = runner.budgets();
        self.cap = runner.cap(&task.settings).await?;
        let Some(mut meter) = self.meter.clone() else {
            let host = HostRule::for_upstream(&route.upstream);
            let has_rules = runner.leases().provider().capabilities().egress_rules;
            task.lease.access.allowed_hosts.extend(has_rules.then_some(host));
            self.is_estimate = true;
            if let Some(name) = &task.settings.budget {
                let reservation = budgets.reserve(name, task.settings.max_budget_usd).await?;
                self.cap = Some(self.cap.unwrap_or(f64::MAX).min(reservation.usd()));
                self.reservation = Some(reservation);
            }
            return Ok(());
        };
        if let Some(name) = &task.settings.budget {
            let run = task.attempt.as_ref().and(task.lease.identity.run.as_deref());
            meter = meter.with_account(budgets.account_of(name, run).await?);
        }
        meter = self.cap.into_iter().fold(meter, Meter::with_cap);
        task.lease.access.routes.push(meter.attach(route));
        Ok(())
    }

    /// Before an agent starts.
    pub(super) async fn start(&self) -> Result<()> {
        let Some(reservation) = &self.reservation else { return Ok(()) };
        reservation.start().await
    }

    /// After an agent has ended: names the cause, where the gate knows it better.
    pub(super) async fn explain(&self, mut result: RunResult) -> RunResult {
        let Some(meter) = &self.meter else { return result };
        let is_stopped_by_us = matches!(
            result.error_kind,
            None | Some(FailureKind::Interrupted | FailureKind::Timeout | FailureKind::Loop)
        );
        match meter.flush().await {
            _ if is_stopped_by_us => result,
            Usage { refusal: Some(why), .. } => result.into_failure(FailureKind::MaxBudget, why),
            Usage { is_unreachable: true, .. } => {
                result.error_kind = Some(FailureKind::Connection);
                result
            }
            _ => result,
        }
    }

    /// What is left of the cap, after an attempt that had `before` and says that it cost `cost`.
    pub(super) fn left(&self, before: Option<f64>, cost: Option<f64>) -> Option<f64> {
        match &self.meter {
            Some(meter) => {
                let Usage { cost_usd, unconfirmed_usd, .. } = meter.usage();
                self.cap.map(|cap| cap - cost_usd - unconfirmed_usd)
            }
            None => before.map(|most| most - cost.unwrap_or(most)),
        }
    }

    /// Books the run and puts its cost in `result`. Says whether that is only an estimate.
    pub(super) async fn close(&mut self, result: Option<&mut RunResult>) -> bool {
        if let Some(meter) = &self.meter {
            let usage = meter.flush().await;
            if let Some(result) = result {
                (result.cost_usd, result.tokens) = (Some(usage.cost_usd), Some(usage.tokens));
                result.tokens_at_least = result.tokens.filter(|_| usage.is_partial);
                result.model = result.model.take().or(usage.model);
            }
            return usage.is_unpriced;
        } else if let Some(reservation) = self.reservation.take() {
            // A last turn with no result may have spent all that it could.
            let least =
                |it: &RunResult| if it.tokens_at_least.is_some() { reservation.usd() } else { 0.0 };
            let cost = result.and_then(|result| Some(result.cost_usd?.max(least(result))));
            if let Err(error) = reservation.book(cost).await {
                tracing::warn!(%error, "the whole reservation will be booked");
            }
        }
        self.is_estimate
    }
}

impl Runner {
    /// What a run with these settings may spend, together with its review.
    pub(crate) async fn cap(&self, settings: &Settings) -> Result<Option<f64>> {
        let mut cap = settings.max_budget_usd;
        if let (None, Some(name)) = (cap, &settings.budget) {
            let budget = self.budgets().get(name).await?;
            cap = budget.has_per_run.then_some(budget.per_run_usd);
        }
        Ok(cap.or((!settings.no_cap).then_some(Task::DEFAULT_CAP_USD)))
    }
}

/// Puts each call's cost on record as it is booked, for the case that this process dies.
pub(super) async fn record_spending(meter: Option<Meter>, recorder: &Recorder) -> Infallible {
    let Some(meter) = meter else { return std::future::pending().await };
    let mut usage = Usage::default();
    loop {
        usage = meter.next_usage(&usage).await;
        recorder.add(json!({"cost_usd": usage.cost_usd, "tokens": usage.tokens}));
    }
}
