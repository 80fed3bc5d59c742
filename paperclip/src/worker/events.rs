//! What Paperclip announces, and what it does not: that an idle agent is gone.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use sandlease_gate::ApprovalTicket;
use sandlease_runner::failure::FailureKind;
use serde_json::{Value, json};

use super::Backend;
use super::leases::ActiveLeases;
use super::request::ENVIRONMENT_LABEL;
use super::wire::{Answer, Host};

const CHECK_AGENTS_EVERY: Duration = Duration::from_secs(30);
const FAILED: FailureKind = FailureKind::Caller { code: "run_failed", hint: "read its log there" };

/// Each may come more than once, and is safe to repeat.
pub(super) async fn subscribe(host: &Host) {
    host.start_asking();
    let subscribe =
        |name| host.ask("events.subscribe", json!({"eventPattern": name, "filter": null}), None);
    let events = ["agent.run.cancelled", "agent.run.failed", "approval.decided"];
    if join_all(events.map(subscribe)).await.contains(&None) {
        tracing::warn!("Stop will not reach an agent; run `sandlease paperclip-install` again");
    }
}

pub(super) async fn handle(
    active: &ActiveLeases,
    event: &Value,
    invocation: Option<&str>,
) -> Answer {
    let company = event["companyId"].as_str();
    match (event["eventType"].as_str(), event["payload"]["runId"].as_str()) {
        (Some("agent.run.cancelled"), Some(run)) => {
            active.cancel(run);
            active.release_when_idle(run).await;
            check_agents(active, company, invocation).await;
        }
        (Some("agent.run.failed"), Some(run)) => {
            let why = event["payload"]["error"].as_str().unwrap_or("it failed in Paperclip");
            active.backends.mark_failed(run, FAILED, why);
        }
        (Some("approval.decided"), _) => {
            let is_it =
                |filing: &ApprovalTicket| filing.approval.as_deref() == event["entityId"].as_str();
            for backend in active.backends.all() {
                sync(active, &backend, is_it).await;
            }
        }
        _ => {}
    }
    Ok(Value::Null)
}

/// Applies the board's answers to those undecided filings that are wanted.
pub(super) async fn sync(
    active: &ActiveLeases,
    backend: &Backend,
    is_wanted: impl Fn(&ApprovalTicket) -> bool,
) {
    let filings = backend.gatekeeper.filings().await.unwrap_or_default();
    for filing in filings.iter().filter(|it| !it.is_applied && is_wanted(it)) {
        let place = filing.identity.company.as_ref().zip(filing.labels.get(ENVIRONMENT_LABEL));
        if let Some(board) = place.and_then(|(company, it)| active.health.board(company, it))
            && let Err(error) = board.sync(&backend.gatekeeper, filing).await
        {
            tracing::warn!(%error, "an answer of the board's is not in force yet");
        }
    }
}

pub(super) async fn check_agents_forever(active: Arc<ActiveLeases>) {
    loop {
        tokio::time::sleep(CHECK_AGENTS_EVERY).await;
        check_agents(&active, None, None).await;
    }
}

/// Removes the sandboxes of agents that were terminated or deleted: in one company, or in all.
pub(super) async fn check_agents(
    active: &ActiveLeases,
    only: Option<&str>,
    invocation: Option<&str>,
) {
    for backend in active.backends.all() {
        let mut records = backend.records().await.unwrap_or_default();
        // A held one's run is still exporting its work.
        records.retain(|it| !active.is_held(&it.id));
        records.retain(|it| only.is_none() || only == it.identity.company.as_deref());
        let identities = records.iter().map(|it| &it.identity);
        let agents = identities.filter_map(|it| it.company.as_ref().zip(it.agent.as_ref()));
        for (company, agent) in BTreeSet::from_iter(agents) {
            let found = active.host.ask(
                "agents.get",
                json!({"companyId": company, "agentId": agent}),
                invocation,
            );
            if !found.await.is_some_and(|it| it.is_null() || it["status"] == "terminated") {
                continue;
            }
            for record in records.iter().filter(|it| it.identity.agent.as_ref() == Some(agent)) {
                if let Err(fault) = active.destroy(&backend, &record.id).await {
                    tracing::warn!("a gone agent's lease {} is left: {}", record.id, fault.message);
                }
            }
        }
    }
}
