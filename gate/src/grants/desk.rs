//! The approver behind a sandbox that asks on each connection: it queues requests and reads grants.
//!
//! However many connections ask, the store is consulted for all of them at once, and no more often
//! than every [`SYNC_EVERY`], so that one sandbox cannot keep it from the others.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, SystemTime},
};

use sandlease_sandbox_core::{
    Access, Documents, Holder, LeaseStore, Result, Target,
    approvals::{Approver, Verdict},
    async_trait, random_id,
};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::{
    AuditAction, Gatekeeper, Grant, Scope,
    ledger::{self, Asked, REQUEST},
};

const SYNC_EVERY: Duration = Duration::from_millis(25);
/// How old a view may be and still allow a host, and so how soon a revocation is felt.
const FRESH: Duration = Duration::from_millis(200);
/// Past this, a holder's further hosts are denied without being queued.
const MAX_REQUESTS: usize = 256;

#[derive(Clone)]
pub(super) struct Desk(Arc<Shared>);

struct Shared {
    store: Arc<dyn LeaseStore>,
    sandbox_id: String,
    holder: Holder,
    delegate: Option<Arc<dyn Approver>>,
    patience: Duration,
    unsaved_hits: Mutex<BTreeMap<Target, u64>>,
    /// The hosts that the delegate is being asked about.
    delegated: Mutex<BTreeSet<Target>>,
    latest: tokio::sync::Mutex<Option<(Instant, Arc<View>)>>,
}

#[derive(Default)]
struct View {
    grants: Vec<Grant>,
    requests: Vec<Asked>,
}

impl View {
    fn allows(&self, target: &Target) -> bool {
        self.grants.iter().any(|it| it.host.allows(target) && it.expires_at > SystemTime::now())
    }

    fn request(&self, target: &Target) -> Option<&Asked> {
        let host = target.to_string();
        self.requests.iter().find(|asked| asked.hosts.contains(&host))
    }
}

impl Desk {
    pub(super) fn new(
        store: Arc<dyn LeaseStore>,
        sandbox_id: &str,
        holder: Holder,
        access: &Access,
    ) -> Self {
        Self(Arc::new(Shared {
            store,
            sandbox_id: sandbox_id.to_owned(),
            holder,
            delegate: access.approver.clone(),
            patience: access.patience,
            unsaved_hits: Mutex::default(),
            delegated: Mutex::default(),
            latest: tokio::sync::Mutex::default(),
        }))
    }

    /// The store as it was at most `age` ago. One that cannot be read grants nothing.
    async fn view(&self, age: Duration) -> Arc<View> {
        let asked_at = Instant::now();
        let mut latest = self.0.latest.lock().await;
        if let Some((at, view)) = &*latest {
            if *at + age > asked_at {
                return view.clone();
            }
            sleep_until(*at + SYNC_EVERY).await;
        }
        let (at, shared) = (Instant::now(), self.0.clone());
        let view = self.0.store.with_documents(move |documents| shared.sync(documents)).await;
        let view = view.inspect_err(|error| tracing::warn!(%error, "no grant applies for now"));
        latest.insert((at, Arc::new(view.unwrap_or_default()))).1.clone()
    }

    fn allow(&self, target: &Target) -> Verdict {
        let (desk, target) = (self.clone(), target.clone());
        Verdict::AllowUntil(Box::pin(async move {
            sleep(FRESH).await;
            while desk.view(FRESH).await.allows(&target) {
                sleep(FRESH).await;
            }
        }))
    }

    /// Waits for a person or the delegate, whichever decides first.
    async fn decision(&self, target: &Target, asked: &Asked) -> Verdict {
        let watch = async {
            loop {
                let view = self.view(FRESH).await;
                if view.allows(target) {
                    return self.allow(target);
                } else if view.request(target).is_some_and(|asked| asked.is_rejected) {
                    return Verdict::Deny;
                }
                sleep(FRESH / 2).await;
            }
        };
        let delegate = async {
            if let Err(error) = self.delegate(target, asked.clone()).await {
                tracing::warn!(%error, "a decision was not recorded, and so does not apply");
            }
            std::future::pending().await
        };
        tokio::select! {
            verdict = watch => verdict,
            verdict = delegate => verdict,
        }
    }

    async fn delegate(&self, target: &Target, asked: Asked) -> Result<()> {
        struct Asking<'a>(&'a Shared, &'a Target);
        impl Drop for Asking<'_> {
            fn drop(&mut self) {
                lock(&self.0.delegated).remove(self.1);
            }
        }
        let Some(delegate) = &self.0.delegate else { return Ok(()) };
        if !lock(&self.0.delegated).insert(target.clone()) {
            return Ok(());
        }
        let _asking = Asking(&self.0, target);
        let is_allowed = match delegate.ask(target).await {
            Verdict::Allow => true,
            Verdict::Deny => false,
            _ => return Ok(()),
        };
        let (id, scope) = (self.0.sandbox_id.clone(), Scope::Run(self.0.holder.run.clone()));
        let record = move |documents: &mut dyn Documents| match is_allowed {
            true => {
                ledger::approve(documents, &id, asked, &scope, Gatekeeper::DEFAULT_LIFE).map(drop)
            }
            false => ledger::deny(documents, &id, asked, Some("by the approver")),
        };
        self.0.store.with_documents(record).await
    }
}

impl Shared {
    fn sync(&self, documents: &mut dyn Documents) -> Result<View> {
        let grants = ledger::grants_of(documents, &self.holder)?;
        let mut view = View { grants, requests: Asked::all(documents, &self.sandbox_id)? };
        let mut hits = std::mem::take(&mut *lock(&self.unsaved_hits));
        hits.retain(|target, _| !view.allows(target));
        if !hits.is_empty() {
            // An earlier holder's requests last only until this one has some of its own.
            for earlier in view.requests.iter().filter(|asked| asked.holder != self.holder) {
                documents.set(REQUEST, &format!("{}/{}", self.sandbox_id, earlier.id), None)?;
            }
        }
        view.requests.retain(|asked| asked.holder == self.holder);
        for (target, hits) in hits {
            let hosts = vec![target.to_string()];
            if !view.requests.iter().any(|asked| asked.hosts == hosts)
                && view.requests.len() < MAX_REQUESTS
            {
                let (id, holder) = (random_id()?, self.holder.clone());
                let asked = Asked { id, hosts: hosts.clone(), holder, hits: 0, is_rejected: false };
                asked.log(documents, AuditAction::Requested, "")?;
                view.requests.push(asked);
            }
            if let Some(asked) = view.requests.iter_mut().find(|asked| asked.hosts == hosts) {
                asked.hits += hits;
                asked.save(documents, &self.sandbox_id)?;
            }
        }
        Ok(view)
    }
}

#[async_trait]
impl Approver for Desk {
    async fn ask(&self, target: &Target) -> Verdict {
        if self.view(FRESH).await.allows(target) {
            return self.allow(target);
        }
        *lock(&self.0.unsaved_hits).entry(target.clone()).or_default() += 1;
        let view = self.view(Duration::ZERO).await;
        match view.request(target) {
            _ if view.allows(target) => self.allow(target),
            Some(asked) if !asked.is_rejected => {
                let pending = Verdict::Pending(asked.id.clone());
                if self.0.patience.is_zero() {
                    return pending;
                }
                timeout(self.0.patience, self.decision(target, asked)).await.unwrap_or(pending)
            }
            _ => Verdict::Deny,
        }
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
