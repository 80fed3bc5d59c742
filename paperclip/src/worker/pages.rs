//! The data and the actions of the plugin's pages. One worker serves every company, and Paperclip
//! lets an agent's key call any action.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use sandlease_gate::{ApprovalTicket, Scope};
use sandlease_sandbox_core::approvals::Decision;
use sandlease_sandbox_core::{Holder, Identity, Labels, LeaseRecord};
use serde_json::{Value, json};
use tokio::task::spawn_blocking;

use super::leases::ActiveLeases;
use super::request::PROVIDER_LABEL;
use super::wire::{Answer, Fault};
use super::{Backend, events};
use crate::ISSUE_LABEL;

/// Of all companies' entries, so that a busy one does not hide a quiet one's.
const AUDIT_READ: usize = 1000;
const ROWS_SHOWN: usize = 30;
const RUNS_SHOWN_FOR: Duration = Duration::from_secs(7 * 24 * 3600);

/// What one company has in one place.
struct Share {
    backend: Arc<Backend>,
    records: Vec<LeaseRecord>,
    filings: Vec<ApprovalTicket>,
}

impl Share {
    /// A store that cannot be read is the problem of its own environments, and hides no other.
    async fn all(active: &ActiveLeases, company: &str) -> Vec<Self> {
        let is_theirs = |identity: &Identity| identity.company.as_deref() == Some(company);
        let mut shares = Vec::new();
        for backend in active.backends.all() {
            let read: Answer<_> =
                async { Ok((backend.records().await?, backend.gatekeeper.filings().await?)) }.await;
            let problem = read.as_ref().err().map(|fault| &fault.message);
            active.health.note_store(&backend.metadata, problem);
            let Ok((mut records, mut filings)) = read else { continue };
            records.retain(|it| is_theirs(&it.identity));
            filings.retain(|it| is_theirs(&it.identity));
            shares.push(Self { backend, records, filings });
        }
        shares
    }

    /// Whom a scope is for, if it is this company's.
    fn whose(&self, scope: &Scope, host: &str, at: SystemTime) -> Option<Value> {
        let has_scope = |holder: &Holder| Scope::of(holder).any(|it| it == *scope);
        let of_records = self.records.iter().map(|it| (it.holder(), &it.identity, &it.labels));
        let filings = self.filings.iter();
        let of_filings =
            filings.filter_map(|it| Some((it.holder.clone()?, &it.identity, &it.labels)));
        let mut holders = of_records.chain(of_filings);
        let (_, identity, labels) = holders.find(|it| has_scope(&it.0))?;
        let mut names = names(identity, labels);
        if let Scope::Issue(_) = scope {
            // Several agents may work on it, and the one that counts had asked for this host.
            let asked = self.filings.iter().filter(|it| it.holder.iter().any(has_scope));
            let asked =
                asked.filter(|it| it.hosts.iter().any(|it| it == host) && it.filed_at <= Some(at));
            names["agent"] =
                json!(asked.max_by_key(|it| it.filed_at).and_then(|it| agent(&it.identity)));
        }
        Some(names)
    }
}

fn agent(identity: &Identity) -> Option<&String> {
    identity.agent_name.as_ref().or(identity.agent.as_ref())
}

fn names(identity: &Identity, labels: &Labels) -> Value {
    let issue = labels.get(ISSUE_LABEL).or(identity.issue.as_ref());
    json!({"agent": agent(identity), "issue": issue, "issueId": identity.issue})
}

fn with(mut names: Value, more: Value) -> Value {
    more.as_object().into_iter().flatten().for_each(|(key, it)| names[key] = it.clone());
    names
}

pub(super) async fn data(active: &ActiveLeases, call: &Value, invocation: Option<&str>) -> Answer {
    let company = call["companyId"].as_str().ok_or_else(|| Fault::params("choose a company"))?;
    if call["key"] != "overview" {
        return Err(Fault::params("there is no such data"));
    }
    events::check_agents(active, Some(company), invocation).await;
    let time = |at| humantime::format_rfc3339_seconds(at).to_string();
    let (now, issue) = (SystemTime::now(), call["params"]["issueId"].as_str());
    // By id, as two places may share a store.
    let [mut sandboxes, mut requests, mut grants, mut audit, mut runs] =
        [(); 5].map(|()| BTreeMap::new());
    for share in Share::all(active, company).await {
        for it in &share.records {
            let row = json!({
                "id": it.id, "name": it.sandbox, "backend": it.place.provider, "state": it.state, "isReusable": it.key.is_some(),
                "run": active.run_of(&it.id),
                "createdAt": time(it.created_at), "expiresAt": time(it.expires_at),
            });
            let key = format!("{}{}", time(it.created_at), it.id);
            sandboxes.insert(key, with(names(&it.identity, &it.labels), row));
        }
        let records = share.backend.runner.records().clone();
        let listed = spawn_blocking(move || records.list(Some(now - RUNS_SHOWN_FOR))).await;
        for it in listed.into_iter().flatten().flat_map(|it| it.runs) {
            let is_wanted = it.company.as_deref() == Some(company)
                && issue.is_none_or(|id| it.issue.as_deref() == Some(id));
            let row = json!({
                "id": it.id, "at": time(it.started_at), "agentId": it.agent, "issue": it.labels.get(ISSUE_LABEL),
                "status": it.status, "errorKind": it.error_kind, "costUsd": it.cost_usd,
            });
            let key = format!("{}{}", humantime::format_rfc3339_millis(it.started_at), it.id);
            runs.extend(
                (is_wanted && it.labels.contains_key(PROVIDER_LABEL)).then_some((key, row)),
            );
        }
        for it in share.filings.iter().filter(|it| !it.is_applied) {
            let at = it.filed_at.map(time).unwrap_or_default();
            let row = json!({"id": it.request, "hosts": it.hosts, "warning": it.warning, "approval": it.approval, "at": at});
            requests.insert(at + &it.request, with(names(&it.identity, &it.labels), row));
        }
        for it in share.backend.gatekeeper.grants().await? {
            let row = json!({"id": it.id, "host": it.host, "expiresAt": time(it.expires_at)});
            grants.extend(
                share
                    .whose(&it.scope, &it.host.to_string(), now)
                    .map(|names| (it.id, with(names, row))),
            );
        }
        let entries = share.backend.gatekeeper.recent_audit(AUDIT_READ).await?;
        let theirs = entries
            .into_iter()
            .rev()
            .filter_map(|it| Some((share.whose(&it.scope, &it.host, it.at)?, it)));
        for (names, it) in theirs.take(ROWS_SHOWN) {
            let id = format!("{}{:020}", time(it.at), it.id);
            let row = json!({"id": id, "at": time(it.at), "action": it.action, "host": it.host});
            audit.insert(id, with(names, row));
        }
    }
    Ok(json!({
        "sandboxes": Vec::from_iter(sandboxes.into_values()),
        "requests": Vec::from_iter(requests.into_values()),
        "grants": Vec::from_iter(grants.into_values()),
        "audit": Vec::from_iter(audit.into_values().rev().take(ROWS_SHOWN)),
        "spentUsd": runs.values().filter_map(|it| it["costUsd"].as_f64()).sum::<f64>(),
        "runs": Vec::from_iter(runs.into_values().rev().take(ROWS_SHOWN)),
        "tests": active.health.tests(company),
        "problems": active.health.problems(Some(company)).await,
    }))
}

pub(super) async fn act(active: &ActiveLeases, call: &Value) -> Answer {
    let (actor, action) = (&call["actorContext"], call["key"].as_str().unwrap_or_default());
    let company = actor["companyId"].as_str().filter(|_| actor["type"] == "user");
    let company = company.ok_or_else(|| Fault::new("only a user of the company may do this"))?;
    let id = call["params"]["id"].as_str().unwrap_or_default();
    for share in Share::all(active, company).await {
        let (backend, gatekeeper) = (&share.backend, &share.backend.gatekeeper);
        let has_lease = share.records.iter().any(|it| it.id == id);
        let filing = share.filings.iter().find(|it| it.request == id && !it.is_applied);
        match (action, filing) {
            ("stop", _) if has_lease => match active.run_of(id) {
                Some(run) => active.cancel(&run),
                None => backend.leases().stop(id).await?,
            },
            ("remove", _) if has_lease => drop(active.destroy(backend, id).await?),
            ("approve", Some(filing)) => gatekeeper.answer(filing, &Decision::Approve).await?,
            ("reject", Some(filing)) => {
                let rejection = Decision::Reject { reason: "in Paperclip".into() };
                gatekeeper.answer(filing, &rejection).await?;
            }
            ("revoke", _) => {
                let grants = gatekeeper.grants().await?;
                if !grants
                    .iter()
                    .any(|it| it.id == id && share.whose(&it.scope, "", it.expires_at).is_some())
                {
                    continue;
                }
                gatekeeper.revoke(id).await?;
            }
            _ => continue,
        }
        return Ok(json!({}));
    }
    Err(Fault::new("this company has no such item, or it is gone; reload the page"))
}
