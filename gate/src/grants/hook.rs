//! The gatekeeper as a hook on leases.

use std::sync::Arc;

use sandlease_sandbox_core::approvals::{AccessRequest, Approvals, Decision, RequestStatus};
use sandlease_sandbox_core::{
    Access, Attachment, Documents, EgressHook, Holder, Result, Sandbox, async_trait,
};
use tokio::task::JoinSet;

use super::approver::QueueApprover;
use super::ledger::{self, Asked, HOLDINGS, Holding};
use super::{AuditAction, Gatekeeper, Reach, check};

#[async_trait]
impl EgressHook for Gatekeeper {
    async fn hold(&self, sandbox: &Sandbox, holder: Holder, access: &Access) -> Result<Attachment> {
        let mut access = access.clone();
        if !self.lists_hosts() {
            if self.inner.capabilities().asks {
                let approver = QueueApprover::new(self, &sandbox.id, holder, access.clone());
                access.approver = Some(Arc::new(approver));
            }
            return self.inner.set_egress(sandbox, &access).await.map(|()| Attachment::default());
        }
        let holding = Holding {
            place: self.inner.capabilities().place.clone(),
            sandbox: sandbox.name.clone(),
            sandbox_id: sandbox.id.to_string(),
            holder,
            hosts: access.allowed_hosts,
            private_hosts: access.private_hosts,
            is_released: false,
            applied: None,
            applied_programs: Default::default(),
        };
        self.store.write(move |it| HOLDINGS.put(it, &holding.sandbox_id, &holding)).await?;
        self.apply(sandbox).await?;
        let mut watcher = JoinSet::new();
        watcher.spawn(self.clone().watch(sandbox.clone()));
        Ok(Attachment::new(Default::default(), watcher))
    }

    async fn release(&self, sandbox: &Sandbox) -> Result<()> {
        if !self.lists_hosts() {
            return Ok(());
        }
        self.edit_holding(sandbox, |holding| holding.is_released = true).await?;
        // Whoever is changing its hosts sees that and stops. The caller then closes them.
        self.turn(sandbox).await.map(drop)
    }

    async fn forget(&self, sandbox_id: &str) -> Result<()> {
        let id = sandbox_id.to_owned();
        // The audit log and the sandbox's filings stay.
        let forget = move |it: &mut dyn Documents| {
            Asked::all(it, &id)?.iter().try_for_each(|asked| asked.remove(it, &id))?;
            HOLDINGS.remove(it, &id)
        };
        self.store.write(forget).await
    }
}

#[async_trait]
impl Approvals for Gatekeeper {
    async fn requests(&self, sandbox: &Sandbox) -> Result<Vec<AccessRequest>> {
        let id = sandbox.id.clone();
        let Some(service) = self.inner.approvals() else {
            return self.store.read(move |documents| own_requests(documents, &id)).await;
        };
        let (seen, own_id) = (service.requests(sandbox).await?, id.clone());
        let (requests, unnoted) = self.store.read(move |it| compare(it, &own_id, seen)).await?;
        if !unnoted.is_empty() {
            let seen = requests.clone();
            self.store.write(move |it| note(it, &id, seen)).await?;
        }
        Ok(requests)
    }

    async fn flush(&self, sandbox: &Sandbox) -> Result<()> {
        match self.inner.approvals() {
            Some(service) => service.flush(sandbox).await,
            None => Ok(()),
        }
    }

    async fn decide(&self, sandbox: &Sandbox, request: &str, decision: &Decision) -> Result<()> {
        if let Decision::Approve = decision {
            return self.approve(sandbox, request, Reach::Run, Self::DEFAULT_TTL).await.map(drop);
        }
        let reason = match decision {
            Decision::Reject { reason } => Some(reason.clone()),
            _ => None,
        };
        check(Self::DEFAULT_TTL, reason.as_deref().unwrap_or_default())?;
        let (asked, id) = (self.asked(sandbox, request).await?, sandbox.id.clone());
        self.store.write(move |it| ledger::deny(it, &id, asked, reason.as_deref())).await?;
        if let Some(service) = self.inner.approvals() {
            let closed = self.apply(sandbox).await;
            return service.decide(sandbox, request, decision).await.and(closed);
        }
        Ok(())
    }
}

fn own_requests(documents: &dyn Documents, sandbox_id: &str) -> Result<Vec<AccessRequest>> {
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

/// Requests that the ledger does not have under the sandbox's present holder, each with whether it
/// is wholly new.
type Unnoted = Vec<(Asked, bool)>;

/// Compares the service's requests with the ledger, and marks as approved what a grant opens
/// without the service's knowing.
fn compare(
    documents: &dyn Documents,
    sandbox_id: &str,
    mut requests: Vec<AccessRequest>,
) -> Result<(Vec<AccessRequest>, Unnoted)> {
    let Some(Holding { holder, .. }) = HOLDINGS.get(documents, sandbox_id)? else {
        return Ok((requests, Vec::new()));
    };
    let grants = ledger::grants_of(documents, &holder)?;
    let (known, mut unnoted) = (Asked::all(documents, sandbox_id)?, Vec::new());
    for request in &mut requests {
        let mut asked = Asked::new(request.id.clone(), request.hosts.clone(), holder.clone());
        (asked.program, asked.hits) = (request.program.clone(), request.hits);
        let mut grants = grants.iter().filter(|grant| grant.is_for(asked.program.as_ref()));
        if request.status == RequestStatus::Pending && grants.any(|it| asked.is_opened_by(it)) {
            request.status = RequestStatus::Approved;
        }
        let earlier = known.iter().find(|it| it.id == request.id);
        if earlier.is_none_or(|it| it.holder != holder) {
            unnoted.push((asked, earlier.is_none()));
        }
    }
    Ok((requests, unnoted))
}

fn note(documents: &mut dyn Documents, sandbox_id: &str, seen: Vec<AccessRequest>) -> Result<()> {
    for (asked, is_new) in compare(documents, sandbox_id, seen)?.1 {
        if is_new {
            asked.log(documents, AuditAction::Requested, "")?;
        }
        asked.save(documents, sandbox_id)?;
    }
    Ok(())
}
