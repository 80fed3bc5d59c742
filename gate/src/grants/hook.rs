//! The gatekeeper as a hook on leases.

use std::{sync::Arc, time::Duration};

use sandlease_sandbox_core::{
    Access, Attachment, Documents, EgressHook, Holder, Result, Sandbox,
    approvals::{AccessRequest, Approvals, Decision, RequestStatus},
    async_trait,
};
use tokio::task::JoinSet;

use super::{
    AuditAction, Gatekeeper, Reach, check,
    desk::Desk,
    ledger::{self, Asked, HOLDING, Holding, REQUEST},
};
use crate::board::{FILING, Filing};

/// How soon a remote sandbox's holder notices that a grant has ended.
const WATCH_EVERY: Duration = Duration::from_secs(1);
const RETRY_AFTER: Duration = Duration::from_secs(5);

impl Gatekeeper {
    /// Whether the provider is given a list of hosts, as it cannot ask on each connection.
    fn lists_hosts(&self) -> bool {
        self.inner.capabilities().egress_rules && !self.inner.capabilities().asks
    }

    async fn watch(self, sandbox: Sandbox) {
        loop {
            tokio::time::sleep(WATCH_EVERY).await;
            if self.is_stale(&sandbox.id).await.unwrap_or(false)
                && let Err(error) = self.apply(&sandbox).await
            {
                tracing::warn!(sandbox = %sandbox.name, %error, "its hosts are out of date");
                tokio::time::sleep(RETRY_AFTER).await;
            }
        }
    }
}

#[async_trait]
impl EgressHook for Gatekeeper {
    async fn hold(&self, sandbox: &Sandbox, holder: Holder, access: &Access) -> Result<Attachment> {
        let mut access = access.clone();
        if !self.lists_hosts() {
            if self.inner.capabilities().asks {
                let desk = Desk::new(self.store.clone(), &sandbox.id, holder, &access);
                access.approver = Some(Arc::new(desk));
            }
            return self.inner.set_egress(sandbox, &access).await.map(|()| Attachment::default());
        }
        let holding = Holding {
            place: self.inner.capabilities().place.clone(),
            sandbox: sandbox.name.clone(),
            sandbox_id: sandbox.id.clone(),
            holder,
            hosts: access.allowed_hosts,
            applied: None,
        };
        self.store
            .with_documents(move |it| it.save(HOLDING, &holding.sandbox_id, &holding))
            .await?;
        self.apply(sandbox).await?;
        let mut watcher = JoinSet::new();
        watcher.spawn(self.clone().watch(sandbox.clone()));
        Ok(Attachment::new(Default::default(), watcher))
    }

    async fn release(&self, sandbox: &Sandbox) -> Result<()> {
        if !self.lists_hosts() {
            return Ok(());
        }
        let id = sandbox.id.clone();
        self.store.with_documents(move |it| it.set(HOLDING, &id, None)).await
    }

    async fn forget(&self, sandbox_id: &str) -> Result<()> {
        let id = sandbox_id.to_owned();
        let forget = move |documents: &mut dyn Documents| {
            for asked in Asked::all(documents, &id)? {
                documents.set(REQUEST, &format!("{id}/{}", asked.id), None)?;
            }
            for filing in documents.load_all::<Filing>(FILING, &format!("{id}/"))? {
                documents.set(FILING, &format!("{id}/{}", filing.request), None)?;
            }
            documents.set(HOLDING, &id, None)
        };
        self.store.with_documents(forget).await
    }
}

#[async_trait]
impl Approvals for Gatekeeper {
    async fn requests(&self, sandbox: &Sandbox) -> Result<Vec<AccessRequest>> {
        let id = sandbox.id.clone();
        let Some(service) = self.inner.approvals() else {
            return self.store.with_documents(move |documents| own_requests(documents, &id)).await;
        };
        let requests = service.requests(sandbox).await?;
        self.store
            .with_documents(move |it| note_requests(it, &id, &requests).map(|()| requests))
            .await
    }

    async fn decide(&self, sandbox: &Sandbox, request: &str, decision: &Decision) -> Result<()> {
        let reason = match decision {
            Decision::Approve => {
                return self
                    .approve(sandbox, request, Reach::Run, Self::DEFAULT_LIFE)
                    .await
                    .map(drop);
            }
            Decision::Reject { reason } => Some(reason.clone()),
            _ => None,
        };
        check(Self::DEFAULT_LIFE, reason.as_deref().unwrap_or_default())?;
        let (asked, id) = (self.asked(sandbox, request).await?, sandbox.id.clone());
        self.store
            .with_documents(move |it| ledger::deny(it, &id, asked, reason.as_deref()))
            .await?;
        if let Some(service) = self.inner.approvals() {
            let told = service.decide(sandbox, request, decision).await;
            return self.apply(sandbox).await.and(told);
        }
        Ok(())
    }
}

fn own_requests(documents: &mut dyn Documents, sandbox_id: &str) -> Result<Vec<AccessRequest>> {
    let mut all = Asked::all(documents, sandbox_id)?;
    all.sort_by(|a, b| a.hosts.cmp(&b.hosts));
    let describe = |asked: Asked| {
        let is_open =
            ledger::grants_of(documents, &asked.holder)?.iter().any(|it| asked.is_opened_by(it));
        let mut request = AccessRequest::new(asked.id, asked.hosts);
        request.hits = asked.hits;
        request.status = match (is_open, asked.is_rejected) {
            (true, _) => RequestStatus::Approved,
            (false, true) => RequestStatus::Rejected,
            (false, false) => RequestStatus::Pending,
        };
        Ok(request)
    };
    all.into_iter().map(describe).collect()
}

/// Enters a service's requests in the ledger, under the sandbox's present holder.
fn note_requests(
    documents: &mut dyn Documents,
    sandbox_id: &str,
    requests: &[AccessRequest],
) -> Result<()> {
    let Some(Holding { holder, .. }) = documents.load(HOLDING, sandbox_id)? else { return Ok(()) };
    let known = Asked::all(documents, sandbox_id)?;
    for request in requests {
        let earlier = known.iter().find(|asked| asked.id == request.id);
        if earlier.is_some_and(|asked| asked.holder == holder) {
            continue;
        }
        let (id, hosts, hits) = (request.id.clone(), request.hosts.clone(), request.hits);
        let asked = Asked { id, hosts, holder: holder.clone(), hits, is_rejected: false };
        if earlier.is_none() {
            asked.log(documents, AuditAction::Requested, "")?;
        }
        asked.save(documents, sandbox_id)?;
    }
    Ok(())
}
