//! Network access by a person's word: requests, grants and the audit log, on any provider.

mod desk;
mod ledger;
mod provider;

use std::{sync::Arc, time::Duration};

use ledger::{AUDIT, Asked, HOLDING, Holding};
pub use ledger::{AuditAction, AuditEntry, Grant, Scope};
use sandlease_sandbox_core::{
    Access, Error, ErrorKind, HostRule, LeaseStore, Result, Sandbox, SandboxProvider, Target,
    approvals::{Approvals, Decision, RequestStatus},
};

const MAX_LIFE: Duration = Duration::from_secs(30 * 24 * 3600);
const MAX_TEXT_BYTES: usize = 2048;

/// Wraps a provider so that grants apply to its sandboxes. Give it to
/// [`Leases`](sandlease_sandbox_core::Leases) in the provider's place, with the same store.
///
/// Any process with that store can decide. A provider that asks on each connection feels a
/// decision at once, and closes open connections within half a second of a grant's end. Any other
/// is given its new list of hosts.
#[derive(Clone, Debug)]
pub struct Gatekeeper {
    inner: Arc<dyn SandboxProvider>,
    store: Arc<dyn LeaseStore>,
}

/// How far an approval reaches.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Reach {
    /// The run that asked.
    Run,
    /// Every holder of its reuse key.
    Key,
}

impl Gatekeeper {
    /// How long a grant lasts if nobody says.
    pub const DEFAULT_LIFE: Duration = Duration::from_secs(24 * 3600);

    /// Wraps `provider`, and keeps its grants in `store`.
    pub fn new(provider: Arc<dyn SandboxProvider>, store: Arc<dyn LeaseStore>) -> Self {
        Self { inner: provider, store }
    }

    /// Opens a host, for up to 30 days. Repeating it moves the grant's end.
    ///
    /// # Errors
    /// `InvalidInput` for a bad life or scope. If a running sandbox could not be told, the grant
    /// stands all the same, and its holder goes on trying.
    pub async fn grant(&self, scope: Scope, host: HostRule, life: Duration) -> Result<Grant> {
        let (Scope::Run(name) | Scope::Key(name)) = &scope;
        check(life, name)?;
        let grant =
            self.store.with_documents(move |it| ledger::grant(it, scope, host, life)).await?;
        self.enforce(&grant.scope).await.map(|()| grant)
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
        life: Duration,
    ) -> Result<Vec<Grant>> {
        check(life, request)?;
        let asked = self.asked(sandbox, request).await?;
        let scope = match (reach, &asked.holder.key) {
            (Reach::Run, _) => Scope::Run(asked.holder.run.clone()),
            (Reach::Key, Some(key)) => Scope::Key(key.clone()),
            (Reach::Key, None) => {
                return Err(Error::new(
                    ErrorKind::InvalidInput,
                    "that sandbox has no reuse key; approve it for the run",
                ));
            }
        };
        let (id, own_asked, own_scope) = (sandbox.id.clone(), asked.clone(), scope.clone());
        if let Some(service) = self.inner.approvals() {
            // The service may want more approvers, and a grant made first would go round them.
            let logged = asked.clone();
            self.store.with_documents(move |it| logged.log(it, AuditAction::Forwarded, "")).await?;
            service.decide(sandbox, request, &Decision::Approve).await?;
        }
        let grants = self
            .store
            .with_documents(move |it| ledger::approve(it, &id, own_asked, &own_scope, life))
            .await?;
        self.enforce(&scope).await.map(|()| grants)
    }

    /// Ends a grant and closes what it opened. Gives it, or `None` if there is no such grant.
    ///
    /// # Errors
    /// If a running sandbox could not be told. The grant is gone, and its holder goes on trying.
    pub async fn revoke(&self, id: &str) -> Result<Option<Grant>> {
        let id = id.to_owned();
        let revoked = self.store.with_documents(move |documents| {
            let found = ledger::all_grants(documents)?.into_iter().find(|grant| grant.id == id);
            found.iter().try_for_each(|grant| ledger::revoke(documents, grant)).map(|()| found)
        });
        let Some(grant) = revoked.await? else { return Ok(None) };
        self.enforce(&grant.scope).await.map(|()| Some(grant))
    }

    /// The grants that have not ended.
    ///
    /// # Errors
    /// If the store cannot be read.
    pub async fn grants(&self) -> Result<Vec<Grant>> {
        self.store.with_documents(ledger::all_grants).await
    }

    /// Up to `limit` entries of the audit log whose ids are above `after`, oldest first.
    ///
    /// # Errors
    /// If the store cannot be read.
    pub async fn audit(&self, after: u64, limit: usize) -> Result<Vec<AuditEntry>> {
        let entries = self.store.with_documents(move |it| it.read_log(AUDIT, after, limit)).await?;
        Ok(entries.into_iter().map(|(id, entry)| AuditEntry { id, ..entry }).collect())
    }

    async fn asked(&self, sandbox: &Sandbox, request: &str) -> Result<Asked> {
        // A service's requests enter the ledger when they are first seen.
        self.requests(sandbox).await?;
        let id = sandbox.id.clone();
        let all = self.store.with_documents(move |documents| Asked::all(documents, &id)).await?;
        all.into_iter().find(|asked| asked.id == request).ok_or_else(|| {
            Error::new(
                ErrorKind::NotFound,
                format!("sandbox {} has no such request; list them again", sandbox.name),
            )
        })
    }

    /// Gives each remote sandbox of this scope its new list of hosts.
    async fn enforce(&self, scope: &Scope) -> Result<()> {
        let all: Vec<Holding> = self.store.with_documents(|it| it.load_all(HOLDING, "")).await?;
        for holding in all {
            if holding.place == self.inner.capabilities().place
                && Scope::of(&holding.holder).any(|own| own == *scope)
                && let Some(sandbox) = self.inner.inspect(&holding.sandbox).await?
                && sandbox.id == holding.sandbox_id
            {
                self.apply(&sandbox).await?;
            }
        }
        Ok(())
    }

    /// The hosts that a remote sandbox should have now: none unless it is held.
    async fn hosts(&self, sandbox: &Sandbox) -> Result<Vec<HostRule>> {
        let id = sandbox.id.clone();
        self.store
            .with_documents(move |documents| {
                let Some(Holding { holder, mut hosts, .. }) = documents.load(HOLDING, &id)? else {
                    return Ok(Vec::new());
                };
                hosts.extend(
                    ledger::grants_of(documents, &holder)?.into_iter().map(|grant| grant.host),
                );
                hosts.sort();
                hosts.dedup();
                Ok(hosts)
            })
            .await
    }

    /// Goes on until the list is the same after as before, since another process may be at it too.
    async fn apply(&self, sandbox: &Sandbox) -> Result<Vec<HostRule>> {
        let mut hosts = self.hosts(sandbox).await?;
        loop {
            self.undo_approvals(sandbox, &hosts).await;
            self.inner
                .attach(sandbox, &hosts.iter().cloned().fold(Access::default(), Access::with_host))
                .await?;
            let applied = std::mem::replace(&mut hosts, self.hosts(sandbox).await?);
            if applied == hosts {
                return Ok(hosts);
            }
        }
    }

    /// Makes the service's own record agree. The list of hosts is what counts, so this may fail.
    async fn undo_approvals(&self, sandbox: &Sandbox, open: &[HostRule]) {
        let Some(service) = self.inner.approvals() else { return };
        let is_open = |host: &String| {
            Target::parse(host, 443).is_ok_and(|it| open.iter().any(|rule| rule.allows(&it)))
        };
        for request in service.requests(sandbox).await.unwrap_or_default() {
            if request.status == RequestStatus::Approved
                && !request.hosts.iter().all(is_open)
                && let Err(error) = service.decide(sandbox, &request.id, &Decision::Undo).await
            {
                tracing::debug!(%error, "an approval was not undone");
            }
        }
    }
}

fn check(life: Duration, text: &str) -> Result<()> {
    let invalid = |message| Err(Error::new(ErrorKind::InvalidInput, message));
    if life.is_zero() || life > MAX_LIFE {
        invalid("a grant lasts for more than no time, and 30 days at most")
    } else if text.len() > MAX_TEXT_BYTES {
        invalid("an id, a key or a reason is 2 KiB at most")
    } else {
        Ok(())
    }
}
