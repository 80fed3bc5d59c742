//! The approver behind a sandbox that asks on each connection: it queues requests and reads grants.
//!
//! However many connections ask, the store is consulted for all of them at once, and no more often
//! than every [`SYNC_EVERY`], so that one sandbox cannot keep it from the others.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures::FutureExt;
use futures::future::select;
use parking_lot::Mutex;
use sandlease_sandbox_core::approvals::{Approver, Verdict};
use sandlease_sandbox_core::{
    Access, Documents, Holder, LeaseStore, Result, Target, async_trait, random_id,
};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::Gatekeeper;
use super::ledger::{self, Asked, AuditAction, Grant, Scope};

const SYNC_EVERY: Duration = Duration::from_millis(25);
/// How old a view may be and still allow a new connection.
const FRESH: Duration = Duration::from_millis(200);
/// How soon open connections feel a revocation. All of a sandbox's share one read.
const RECHECK_EVERY: Duration = Duration::from_secs(1);
/// What the holder's approver gets if connections are not to wait for a person.
const APPROVER_TIME: Duration = Duration::from_secs(5);
/// Past this, a holder's further hosts are denied without being queued.
const MAX_REQUESTS: usize = 256;

#[derive(Clone)]
pub(super) struct QueueApprover(Arc<Shared>);

struct Shared {
    store: Arc<dyn LeaseStore>,
    sandbox_id: String,
    holder: Holder,
    access: Access,
    unsaved_hits: Mutex<BTreeMap<Target, u64>>,
    /// The delegate is asked about a host for one connection at a time.
    turns: Mutex<BTreeMap<Target, Arc<tokio::sync::Mutex<()>>>>,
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

    fn rejects(&self, target: &Target) -> bool {
        self.request(target).is_some_and(|asked| asked.is_rejected)
    }
}

impl QueueApprover {
    pub(super) fn new(keeper: &Gatekeeper, id: &str, holder: Holder, access: Access) -> Self {
        let (store, sandbox_id) = (keeper.store.clone(), id.to_owned());
        let (unsaved_hits, turns, latest) = Default::default();
        Self(Arc::new(Shared { store, sandbox_id, holder, access, unsaved_hits, turns, latest }))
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
        let view = if self.0.unsaved_hits.lock().is_empty() {
            self.0.store.read(move |documents| shared.read(documents)).await
        } else {
            self.0.store.write(move |documents| shared.sync(documents)).await
        };
        let view = view.inspect_err(|error| tracing::warn!(%error, "no grant applies for now"));
        latest.insert((at, Arc::new(view.unwrap_or_default()))).1.clone()
    }

    /// Resolves once a later view has `ended` an open connection.
    async fn until(self, ended: impl Fn(&View) -> bool) {
        loop {
            let read_at = self.0.latest.lock().await.as_ref().map(|(at, _)| *at);
            sleep_until(read_at.unwrap_or_else(Instant::now) + RECHECK_EVERY).await;
            if ended(&*self.view(RECHECK_EVERY).await) {
                return;
            }
        }
    }

    fn decided(&self, view: &View, target: &Target) -> Option<Verdict> {
        if !view.allows(target) {
            return view.rejects(target).then_some(Verdict::Deny);
        }
        let target = target.clone();
        Some(Verdict::AllowUntil(self.clone().until(move |view| !view.allows(&target)).boxed()))
    }

    async fn wait_for_a_person(&self, target: &Target) -> Verdict {
        loop {
            if let Some(verdict) = self.decided(&*self.view(FRESH).await, target) {
                return verdict;
            }
            sleep(FRESH).await;
        }
    }

    /// The word of the holder's approver, if it has one and that was recorded.
    async fn delegate(&self, target: &Target, asked: Asked) -> Option<Verdict> {
        let delegate = self.0.access.approver.as_ref()?;
        let turn = self.0.turns.lock().entry(target.clone()).or_default().clone();
        let _turn = turn.lock().await;
        if let Some(verdict) = self.decided(&*self.view(Duration::ZERO).await, target) {
            return Some(verdict);
        }
        let (id, scope) = (self.0.sandbox_id.clone(), Scope::Run(self.0.holder.run.clone()));
        let verdict = delegate.ask(target).await;
        let recorded = self.0.store.write(move |documents| {
            match verdict {
                Verdict::Allow => {
                    drop(ledger::approve(documents, &id, asked, &scope, Gatekeeper::DEFAULT_TTL)?)
                }
                // No grant, which would outlast the approver's word.
                Verdict::AllowUntil(ended) => {
                    asked.log(documents, AuditAction::Approved, "for one connection")?;
                    return Ok(Some(ended));
                }
                Verdict::Deny => ledger::deny(documents, &id, asked, Some("by the approver"))?,
                _ => {}
            }
            Ok(None)
        });
        let warn = |error: &_| tracing::warn!(%error, "a decision was not recorded, and so does not apply");
        let Some(ended) = recorded.await.inspect_err(warn).ok()? else {
            return self.decided(&*self.view(Duration::ZERO).await, target);
        };
        let target = target.clone();
        let rejected = self.clone().until(move |view| view.rejects(&target)).boxed();
        Some(Verdict::AllowUntil(select(ended, rejected).map(drop).boxed()))
    }
}

impl Shared {
    fn read(&self, documents: &dyn Documents) -> Result<View> {
        let mut requests = Asked::all(documents, &self.sandbox_id)?;
        requests.retain(|asked| asked.holder == self.holder);
        Ok(View { grants: ledger::grants_of(documents, &self.holder)?, requests })
    }

    fn sync(&self, documents: &mut dyn Documents) -> Result<View> {
        let mut view = self.read(documents)?;
        let mut hits = std::mem::take(&mut *self.unsaved_hits.lock());
        hits.retain(|target, _| !view.allows(target));
        if !hits.is_empty() {
            // An earlier holder's requests last only until this one has some of its own.
            for earlier in Asked::all(documents, &self.sandbox_id)? {
                if earlier.holder != self.holder {
                    earlier.remove(documents, &self.sandbox_id)?;
                }
            }
        }
        for (target, hits) in hits {
            let hosts = vec![target.to_string()];
            if view.request(&target).is_none() && view.requests.len() < MAX_REQUESTS {
                let asked = Asked::new(random_id()?, hosts.clone(), self.holder.clone());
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
impl Approver for QueueApprover {
    async fn ask(&self, target: &Target) -> Verdict {
        let view = self.view(FRESH).await;
        if let Some(allowed @ Verdict::AllowUntil(_)) = self.decided(&view, target) {
            return allowed;
        }
        *self.0.unsaved_hits.lock().entry(target.clone()).or_default() += 1;
        let view = self.view(Duration::ZERO).await;
        if let Some(verdict) = self.decided(&view, target) {
            return verdict;
        }
        let Some(asked) = view.request(target) else { return Verdict::Deny };
        let delegate = self.delegate(target, asked.clone());
        let patience = self.0.access.approval_timeout;
        let verdict = if patience.is_zero() {
            timeout(APPROVER_TIME, delegate).await.ok().flatten()
        } else {
            tokio::select! {
                Some(verdict) = delegate => Some(verdict),
                verdict = timeout(patience, self.wait_for_a_person(target)) => verdict.ok(),
            }
        };
        verdict.unwrap_or_else(|| Verdict::Pending(asked.id.clone()))
    }
}
