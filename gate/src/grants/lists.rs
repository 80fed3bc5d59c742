//! Keeps the host lists of sandboxes whose providers cannot ask on each connection.

use std::time::Duration;

use sandlease_sandbox_core::{Access, Documents, Error, ErrorKind, Result, Sandbox, StoreLock};
use tokio::time::sleep;

use super::Gatekeeper;
use super::ledger::{HOLDINGS, Holding, HostList};

/// How soon a sandbox's holder notices that a grant has ended.
const WATCH_EVERY: Duration = Duration::from_secs(1);
const RETRY_AFTER: Duration = Duration::from_secs(5);
const POLL_EVERY: Duration = Duration::from_millis(100);
const TURN_TIME: Duration = Duration::from_secs(120);

impl Gatekeeper {
    pub(super) fn lists_hosts(&self) -> bool {
        self.inner.capabilities().egress_rules && !self.inner.capabilities().asks
    }

    /// The sole right to change a sandbox's list, among all processes.
    pub(super) async fn turn(&self, sandbox: &Sandbox) -> Result<StoreLock> {
        let turn = self.store.lock_within(&format!("egress\0{}", sandbox.id), TURN_TIME).await?;
        let busy = format!("another process is changing the hosts of {}; try again", sandbox.name);
        turn.ok_or_else(|| Error::new(ErrorKind::Busy, busy))
    }

    pub(super) async fn watch(self, sandbox: Sandbox) {
        loop {
            sleep(WATCH_EVERY).await;
            if self.is_stale(&sandbox.id).await.unwrap_or(false)
                && let Err(error) = self.apply(&sandbox).await
            {
                tracing::warn!(sandbox = %sandbox.name, %error, "its hosts are out of date");
                sleep(RETRY_AFTER).await;
            }
        }
    }

    /// Brings each held sandbox's list up to date. One that fails holds up no other.
    pub(super) async fn enforce(&self) -> Result<()> {
        let all = self.store.read(|it| HOLDINGS.scan(it, "")).await?;
        let mut enforced = Ok(());
        for holding in all.iter().filter(|it| it.place == self.inner.capabilities().place) {
            let update = async {
                if self.is_stale(&holding.sandbox_id).await?
                    && let Some(sandbox) = self.inner.inspect(&holding.sandbox).await?
                    && sandbox.id == holding.sandbox_id
                {
                    self.apply(&sandbox).await?;
                }
                Ok(())
            };
            enforced = enforced.and(update.await);
        }
        enforced
    }

    /// The sandbox's holding and the hosts that it should have, unless nobody holds it.
    pub(super) async fn held(&self, sandbox_id: &str) -> Result<Option<(Holding, HostList)>> {
        let id = sandbox_id.to_owned();
        let read = move |documents: &dyn Documents| {
            let holding = HOLDINGS.get(documents, &id)?.filter(|it| !it.is_released);
            holding.map(|it| it.wanted(documents).map(|hosts| (it, hosts))).transpose()
        };
        self.store.read(read).await
    }

    async fn is_stale(&self, sandbox_id: &str) -> Result<bool> {
        Ok(self.held(sandbox_id).await?.is_some_and(|(it, wanted)| !it.has(&wanted)))
    }

    pub(super) async fn edit_holding(
        &self,
        sandbox: &Sandbox,
        edit: impl FnOnce(&mut Holding) + Send + 'static,
    ) -> Result<()> {
        let id = sandbox.id.clone();
        let write = move |documents: &mut dyn Documents| {
            let Some(mut holding) = HOLDINGS.get(documents, &id)? else { return Ok(()) };
            edit(&mut holding);
            HOLDINGS.put(documents, &id, &holding)
        };
        self.store.write(write).await
    }

    /// It goes on if the future is dropped: a write that was given up could land after a later one.
    pub(super) async fn apply(&self, sandbox: &Sandbox) -> Result<()> {
        let (own, sandbox) = (self.clone(), sandbox.clone());
        let applied = tokio::spawn(async move { own.apply_in_turn(&sandbox).await }).await;
        applied.unwrap_or_else(|error| Err(Error::new(ErrorKind::Unavailable, error.to_string())))
    }

    async fn apply_in_turn(&self, sandbox: &Sandbox) -> Result<()> {
        let _turn = self.turn(sandbox).await?;
        while let Some((holding, wanted)) = self.held(&sandbox.id).await?
            && !holding.has(&wanted)
        {
            self.edit_holding(sandbox, |it| it.applied = None).await?;
            let mut access = Access::default();
            (access.allowed_hosts, access.programs) = wanted.clone();
            access.private_hosts = holding.private_hosts;
            let in_force = self.inner.submit_egress(sandbox, &access).await?;
            // A service can take seconds to load a list, so one that is overtaken is not waited for.
            let overtaken = async {
                while self.held(&sandbox.id).await?.is_some_and(|(_, now)| now == wanted) {
                    sleep(POLL_EVERY).await;
                }
                Ok::<_, Error>(false)
            };
            let is_set = tokio::select! {
                biased;
                set = in_force => set.map(|()| true)?,
                overtaken = overtaken => overtaken?,
            };
            let (hosts, programs) = wanted;
            let note = move |it: &mut Holding| {
                (it.applied, it.applied_programs) = (is_set.then_some(hosts), programs)
            };
            self.edit_holding(sandbox, note).await?;
        }
        Ok(())
    }
}
