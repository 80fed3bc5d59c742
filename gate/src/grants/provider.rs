//! The gatekeeper in a provider's place.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use sandlease_sandbox_core::{
    Access, Attachment, Capabilities, Command, Documents, Execution, Labels, NewSandbox, Result,
    Sandbox, SandboxName, SandboxProvider, Survived,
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
    fn lists_hosts(&self) -> bool {
        self.inner.capabilities().egress_rules && !self.inner.capabilities().asks
    }

    async fn set_holding(&self, sandbox: &Sandbox, holding: Option<Holding>) -> Result<()> {
        let id = sandbox.id.clone();
        let write = move |documents: &mut dyn Documents| match holding {
            Some(holding) => documents.save(HOLDING, &id, &holding),
            None => documents.set(HOLDING, &id, None),
        };
        self.store.with_documents(write).await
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
#[deny(clippy::missing_trait_methods)]
impl SandboxProvider for Gatekeeper {
    fn capabilities(&self) -> &Capabilities {
        self.inner.capabilities()
    }

    async fn create(&self, new: &NewSandbox) -> Result<Sandbox> {
        self.inner.create(new).await
    }

    async fn inspect(&self, name: &SandboxName) -> Result<Option<Sandbox>> {
        self.inner.inspect(name).await
    }

    async fn list(&self, labels: &Labels) -> Result<Vec<Sandbox>> {
        self.inner.list(labels).await
    }

    async fn attach(&self, sandbox: &Sandbox, access: &Access) -> Result<Attachment> {
        let mut access = access.clone();
        if !self.lists_hosts() {
            if let Some(holder) = access.holder.clone().filter(|_| self.capabilities().asks) {
                let desk = Desk::new(self.store.clone(), &sandbox.id, holder, &access);
                access.approver = Some(Arc::new(desk));
            }
            return self.inner.attach(sandbox, &access).await;
        }
        let holding = access.holder.clone().map(|holder| Holding {
            place: self.capabilities().place.clone(),
            sandbox: sandbox.name.clone(),
            sandbox_id: sandbox.id.clone(),
            holder,
            hosts: access.allowed_hosts.clone(),
            applied: None,
        });
        let is_held = holding.is_some();
        self.set_holding(sandbox, holding).await?;
        if !is_held {
            return self.inner.attach(sandbox, &access).await;
        }
        access.allowed_hosts = self.note_applied(sandbox, None).await?;
        let attachment = self.inner.attach(sandbox, &access).await?;
        self.note_applied(sandbox, Some(access.allowed_hosts)).await?;
        let mut watcher = JoinSet::new();
        watcher.spawn(self.clone().watch(sandbox.clone()));
        Ok(Attachment::new(attachment.env().clone(), (attachment, watcher)))
    }

    async fn exec(&self, sandbox: &Sandbox, command: Command) -> Result<Execution> {
        self.inner.exec(sandbox, command).await
    }

    async fn stop(&self, sandbox: &Sandbox) -> Result<()> {
        self.inner.stop(sandbox).await
    }

    async fn park(&self, sandbox: &Sandbox) -> Result<()> {
        if self.lists_hosts() {
            self.set_holding(sandbox, None).await?;
            self.undo_approvals(sandbox, &[]).await;
        }
        self.inner.park(sandbox).await
    }

    async fn wake(&self, sandbox: &Sandbox) -> Result<Survived> {
        self.inner.wake(sandbox).await
    }

    async fn renew(&self, sandbox: &Sandbox, labels: &Labels, deadline: SystemTime) -> Result<()> {
        self.inner.renew(sandbox, labels, deadline).await
    }

    async fn destroy(&self, sandbox: &Sandbox) -> Result<()> {
        self.inner.destroy(sandbox).await?;
        let id = sandbox.id.clone();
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

    fn approvals(&self) -> Option<&dyn Approvals> {
        Some(self)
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
            Decision::Undo => None,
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
