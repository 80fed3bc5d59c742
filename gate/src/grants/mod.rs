//! Network access by a person's word: requests, grants and the audit log, on any provider.

mod approver;
mod filings;
mod hook;
mod ledger;
mod lists;

use std::sync::Arc;
use std::time::Duration;

pub use filings::ApprovalTicket;
use ledger::{AUDIT, Asked};
pub use ledger::{AuditAction, AuditEntry, Grant, Scope};
use sandlease_sandbox_core::approvals::{Approvals, Decision};
use sandlease_sandbox_core::{
    Documents, Error, ErrorKind, HostRule, LeaseStore, Query, Result, Sandbox, SandboxProvider,
};

const MAX_TTL: Duration = Duration::from_secs(30 * 24 * 3600);
const MAX_TEXT_BYTES: usize = 2048;

/// Applies grants to a provider's sandboxes. Give it to
/// [`with_egress_hook`](sandlease_sandbox_core::LeasesBuilder::with_egress_hook), for leases with
/// the same provider and store.
///
/// Any process with that store can decide. A provider that asks on each connection feels a
/// decision at once, and closes open connections about a second after a grant's end. Any other
/// is given its new list of hosts. Any call fails if the store cannot be read or written.
#[derive(Clone, Debug)]
pub struct Gatekeeper {
    inner: Arc<dyn SandboxProvider>,
    store: Arc<dyn LeaseStore>,
}

/// How far an approval reaches.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub enum Reach {
    /// The run that asked.
    Run,
    /// Every holder of its reuse key.
    Key,
    /// Every run on its issue.
    Issue,
}

#[expect(clippy::missing_errors_doc, reason = "the type has those of the store")]
impl Gatekeeper {
    /// How long a grant lasts if nobody says.
    pub const DEFAULT_TTL: Duration = Duration::from_secs(24 * 3600);

    /// A gatekeeper for `provider`'s sandboxes that keeps its grants in `store`.
    pub fn new(provider: Arc<dyn SandboxProvider>, store: Arc<dyn LeaseStore>) -> Self {
        Self { inner: provider, store }
    }

    /// Opens a host, for up to 30 days. Repeating it moves the grant's end.
    ///
    /// # Errors
    /// `InvalidInput` for a bad time to live or scope. A grant that the service refuses is revoked. If a
    /// running sandbox could not be reached, it stands all the same, and its holder goes on trying.
    pub async fn grant(&self, scope: Scope, host: HostRule, ttl: Duration) -> Result<Grant> {
        let (Scope::Run(name) | Scope::Key(name) | Scope::Issue(name)) = &scope;
        check(ttl, name)?;
        if name.is_empty() {
            return Err(Error::new(ErrorKind::InvalidInput, "a grant needs a run's id or a key"));
        }
        let scope = match scope {
            Scope::Key(key) => Scope::Key(self.stored_key(key).await?),
            run => run,
        };
        let grant = self.store.write(move |it| ledger::grant(it, scope, host, None, ttl)).await?;
        self.enforce_new(std::slice::from_ref(&grant)).await.map(|()| grant)
    }

    /// Approves a request, which grants its hosts. Repeating it changes nothing.
    ///
    /// # Errors
    /// `NotFound` if there is no such request, `InvalidInput` if it has no key to reach or is for
    /// an address, and as [`grant`](Self::grant). If the service refuses, nothing is granted.
    pub async fn approve(
        &self,
        sandbox: &Sandbox,
        request: &str,
        reach: Reach,
        ttl: Duration,
    ) -> Result<Vec<Grant>> {
        check(ttl, request)?;
        let asked = self.asked(sandbox, request).await?;
        asked.hosts.iter().try_for_each(|host| host.parse::<HostRule>().map(drop))?;
        let scope = match reach {
            Reach::Run => Some(Scope::Run(asked.holder.run.clone())),
            Reach::Key => asked.holder.key.clone().map(Scope::Key),
            Reach::Issue => asked.holder.issue.clone().map(Scope::Issue),
        };
        let message = "that sandbox has no reuse key or no issue; approve it for the run";
        let scope = scope.ok_or_else(|| Error::new(ErrorKind::InvalidInput, message))?;
        // A release waits for this, and so closes whatever the service has opened.
        let turn = self.turn(sandbox).await?;
        if let Some(service) = self.inner.approvals() {
            // The service may want more approvers, and a grant made first would go round them.
            let logged = asked.clone();
            self.store.write(move |it| logged.log(it, AuditAction::Forwarded, "")).await?;
            let holder = self.held(&sandbox.id).await?.map(|(holding, _)| holding.holder);
            self.edit_holding(sandbox, |holding| holding.applied = None).await?;
            service.endorse(sandbox, request, holder.as_ref()).await?;
        }
        let id = sandbox.id.clone();
        let grants = self.store.write(move |it| ledger::approve(it, &id, asked, &scope, ttl)).await;
        if let (Err(_), Some(service)) = (&grants, self.inner.approvals()) {
            service.decide(sandbox, request, &Decision::Undo).await?;
        }
        let grants = grants?;
        drop(turn);
        self.enforce_new(&grants).await.map(|()| grants)
    }

    /// Ends a grant and closes what it opened. Gives it, or `None` if there is no such grant.
    ///
    /// # Errors
    /// If a running sandbox could not be told. The grant is gone; its holder goes on trying, and so
    /// does a repeat of this call.
    pub async fn revoke(&self, id: &str) -> Result<Option<Grant>> {
        let id = id.to_owned();
        let revoked = self.store.write(move |documents| {
            let found = ledger::unexpired(documents, "")?.into_iter().find(|grant| grant.id == id);
            found.iter().try_for_each(|grant| ledger::revoke(documents, grant)).map(|()| found)
        });
        let revoked = revoked.await?;
        self.enforce().await.map(|()| revoked)
    }

    /// The grants that have not ended.
    pub async fn grants(&self) -> Result<Vec<Grant>> {
        self.store.read(|it| ledger::unexpired(it, "")).await
    }

    /// Up to `limit` entries of the audit log whose ids are above `after`, oldest first.
    pub async fn audit(&self, after: u64, limit: usize) -> Result<Vec<AuditEntry>> {
        let entries = self.store.read(move |it| AUDIT.read(it, after, limit)).await?;
        Ok(entries.into_iter().map(|(id, entry)| AuditEntry { id, ..entry }).collect())
    }

    /// The last `limit` entries of the audit log, oldest first.
    pub async fn recent_audit(&self, limit: usize) -> Result<Vec<AuditEntry>> {
        // The highest id that has an entry after it, bit by bit.
        let find_end = |documents: &dyn Documents| {
            (0..48).rev().try_fold(0, |found: u64, bit| {
                let is_below = !AUDIT.read(documents, found | 1 << bit, 1)?.is_empty();
                Ok(found | u64::from(is_below) << bit)
            })
        };
        let end = self.store.read(find_end).await? + 1;
        self.audit(end.saturating_sub(limit as u64), limit).await
    }

    /// A stored key starts with its kind. That of an agent or an issue is typed as it is stored.
    async fn stored_key(&self, key: String) -> Result<String> {
        let own = format!("key:{key}");
        for stored in [&own, &key] {
            if !self.store.select(Query::Key(stored.clone())).await?.is_empty() {
                return Ok(stored.clone());
            }
        }
        if key.starts_with("agent:") || key.starts_with("issue:") {
            let message = "no lease has that key; give it as the list of leases shows it";
            return Err(Error::new(ErrorKind::NotFound, message));
        }
        Ok(own)
    }

    async fn asked(&self, sandbox: &Sandbox, request: &str) -> Result<Asked> {
        // A service's requests enter the ledger when they are first seen.
        self.requests(sandbox).await?;
        let (id, name) = (sandbox.id.clone(), &sandbox.name);
        let all = self.store.read(move |documents| Asked::all(documents, &id)).await?;
        let message = format!("sandbox {name} has no such request; list them again");
        let found = all.into_iter().find(|asked| asked.id == request);
        found.ok_or_else(|| Error::new(ErrorKind::NotFound, message))
    }

    /// A grant that the service will never take must not stand, or it would block every revocation.
    async fn enforce_new(&self, grants: &[Grant]) -> Result<()> {
        let enforced = self.enforce().await;
        if let Err(ErrorKind::InvalidInput | ErrorKind::Unsupported) =
            enforced.as_ref().map_err(Error::kind)
        {
            for grant in grants {
                let _ = self.revoke(&grant.id).await;
            }
        }
        enforced
    }
}

fn check(ttl: Duration, text: &str) -> Result<()> {
    let invalid = |message| Err(Error::new(ErrorKind::InvalidInput, message));
    if ttl.is_zero() || ttl > MAX_TTL {
        invalid("a grant lasts for more than no time, and 30 days at most")
    } else if text.len() > MAX_TEXT_BYTES {
        invalid("an id, a key or a reason is 2 KiB at most")
    } else {
        Ok(())
    }
}
