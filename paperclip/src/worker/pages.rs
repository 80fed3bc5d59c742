//! The data and the actions of the plugin's pages. One worker serves every company, and Paperclip
//! lets an agent's key call any action.

use std::collections::BTreeMap;
use std::sync::Arc;

use sandlease_gate::{ApprovalTicket, Scope};
use sandlease_sandbox_core::approvals::Decision;
use sandlease_sandbox_core::{Identity, Labels, LeaseRecord};
use serde_json::{Value, json};

use super::leases::ActiveLeases;
use super::wire::{Answer, Fault};
use super::{Backend, events};
use crate::ISSUE_LABEL;

/// Of all companies' entries, so that a busy one does not hide a quiet one's.
const AUDIT_READ: usize = 1000;
const AUDIT_SHOWN: usize = 30;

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
    fn whose(&self, scope: &Scope) -> Option<Value> {
        let of_records = self.records.iter().map(|it| (it.holder(), &it.identity, &it.labels));
        let filings = self.filings.iter();
        let of_filings =
            filings.filter_map(|it| Some((it.holder.clone()?, &it.identity, &it.labels)));
        let mut holders = of_records.chain(of_filings);
        let (_, identity, labels) = holders.find(|it| Scope::of(&it.0).any(|it| it == *scope))?;
        Some(names(identity, labels))
    }
}

fn names(identity: &Identity, labels: &Labels) -> Value {
    let issue = labels.get(ISSUE_LABEL).or(identity.issue.as_ref());
    json!({"agent": identity.agent_name.as_ref().or(identity.agent.as_ref()), "issue": issue, "issueId": identity.issue})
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
    // By id, as two places may share a store.
    let [mut sandboxes, mut requests, mut grants, mut audit] = [(); 4].map(|()| BTreeMap::new());
    for share in Share::all(active, company).await {
        for it in &share.records {
            let row = json!({
                "id": it.id, "name": it.sandbox, "backend": it.place.provider, "state": it.state, "isReusable": it.key.is_some(),
                "run": active.run_of(&it.id), "spentUsd": active.peek(&it.id, |held| held.meter.usage().cost_usd),
                "createdAt": time(it.created_at), "expiresAt": time(it.expires_at),
            });
            let key = format!("{}{}", time(it.created_at), it.id);
            sandboxes.insert(key, with(names(&it.identity, &it.labels), row));
        }
        for it in share.filings.iter().filter(|it| !it.is_applied) {
            let at = it.filed_at.map(time).unwrap_or_default();
            let row = json!({"id": it.request, "hosts": it.hosts, "warning": it.warning, "approval": it.approval, "at": at});
            requests.insert(at + &it.request, with(names(&it.identity, &it.labels), row));
        }
        for it in share.backend.gatekeeper.grants().await? {
            let row = json!({"id": it.id, "host": it.host, "expiresAt": time(it.expires_at)});
            grants.extend(share.whose(&it.scope).map(|names| (it.id, with(names, row))));
        }
        let entries = share.backend.gatekeeper.recent_audit(AUDIT_READ).await?;
        let theirs = entries.into_iter().rev().filter_map(|it| Some((share.whose(&it.scope)?, it)));
        for (names, it) in theirs.take(AUDIT_SHOWN) {
            let id = format!("{}{:020}", time(it.at), it.id);
            let row = json!({"id": id, "at": time(it.at), "action": it.action, "host": it.host});
            audit.insert(id, with(names, row));
        }
    }
    Ok(json!({
        "sandboxes": Vec::from_iter(sandboxes.into_values()),
        "requests": Vec::from_iter(requests.into_values()),
        "grants": Vec::from_iter(grants.into_values()),
        "audit": Vec::from_iter(audit.into_values().rev().take(AUDIT_SHOWN)),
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
                None => backend.leases.stop(id).await?,
            },
            ("remove", _) if has_lease => drop(active.destroy(backend, id).await?),
            ("approve", Some(filing)) => gatekeeper.answer(filing, &Decision::Approve).await?,
            ("reject", Some(filing)) => {
                let rejection = Decision::Reject { reason: "in Paperclip".into() };
                gatekeeper.answer(filing, &rejection).await?;
            }
            ("revoke", _) => {
                let grants = gatekeeper.grants().await?;
                if !grants.iter().any(|it| it.id == id && share.whose(&it.scope).is_some()) {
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
