//! Puts a batch on record, and hands its attempts to a fixed number of workers.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use sandlease_sandbox_core::StoreLock;
use tokio_util::sync::CancellationToken;

use super::{Batch, BatchEvent, BatchReport, BatchState, Ledger, Listed, VERSION};
use crate::error::{Result, blocking};
use crate::{Runner, Task};

const POLL: Duration = Duration::from_millis(100);

pub(super) struct Schedule<'a> {
    pub(super) runner: &'a Runner,
    pub(super) batch: &'a Batch,
    pub(super) ledger: Ledger,
    pub(super) template: Task,
    pub(super) on_event: &'a (dyn Fn(BatchEvent<'_>) + Sync),
    /// Every first attempt comes before any second one.
    queue: Mutex<VecDeque<(&'a Listed, usize)>>,
    claims: tokio::sync::Mutex<HashMap<&'a str, Weak<Claim>>>,
    /// The tasks that need nothing more of this process.
    done: Mutex<HashSet<&'a str>>,
    pub(super) stopped: OnceLock<String>,
    pub(super) paused_until: Mutex<SystemTime>,
    /// The command's failure for each task. It is held while the command runs, one at a time.
    pub(super) hook_errors: tokio::sync::Mutex<HashMap<String, String>>,
}

/// This process's hold on a task, which its rival attempts share.
pub(super) struct Claim {
    _lock: StoreLock,
    pub(super) won: CancellationToken,
}

impl Runner {
    /// Works through a batch until each task is finished, or something stops it. Any number of
    /// processes may run the same batch, at once or after a kill: no finished task runs again, and
    /// one that was cut short is resumed. Dropping the future cancels its runs.
    ///
    /// # Errors
    /// As [`plan_batch`](Self::plan_batch), and if the state folder fails. A task that fails is no
    /// error: see the report.
    pub async fn run_batch(
        &self,
        batch: &Batch,
        on_event: impl Fn(BatchEvent<'_>) + Sync,
    ) -> Result<BatchReport> {
        let plan = self.plan_batch(batch).await?;
        let ledger = Ledger::new(self, &plan.name);
        let template = self.queue_batch(batch, &ledger).await?;
        let states = ledger.load().await?.1.into_iter().filter(|it| batch.is_done(it));
        let done: HashSet<_> = states.map(|it| it.task.id).collect();
        let tasks = batch.list.tasks.iter().filter(|it| !done.contains(&it.id));
        let mut queue: Vec<_> =
            tasks.flat_map(|task| (0..batch.attempts_of(task)).map(move |it| (task, it))).collect();
        queue.sort_by_key(|(_, attempt)| *attempt);
        on_event(BatchEvent::Queued(&plan));
        if plan.began_at.is_some() {
            // A kill may have left sandboxes that hold no work.
            self.sweep().await?;
        }

        let schedule = Schedule {
            runner: self,
            batch,
            ledger,
            template,
            on_event: &on_event,
            queue: Mutex::new(queue.into()),
            claims: Default::default(),
            done: Mutex::default(),
            stopped: OnceLock::new(),
            paused_until: Mutex::new(SystemTime::UNIX_EPOCH),
            hook_errors: Default::default(),
        };
        futures::future::join_all((0..plan.jobs).map(|_| schedule.work())).await;
        schedule.report().await
    }

    /// Fixes the files that the tasks start from, puts them on record, and gives their template.
    async fn queue_batch(&self, batch: &Batch, ledger: &Ledger) -> Result<Task> {
        let _lock = ledger.lock("", Duration::MAX).await?;
        let ((mut template, workspace), now) = (batch.checked_template()?, SystemTime::now());
        let (earlier, known) = ledger.load().await?;
        let state = BatchState {
            version: VERSION,
            name: ledger.name.clone(),
            workspace: workspace.root().map(|it| it.to_string_lossy().into()),
            from: workspace.commit().map(Into::into),
            created_at: earlier.as_ref().map_or(now, |it| it.created_at),
            opened_at: now,
        };
        let (store, name) = (self.change_store().clone(), ledger.name.clone());
        let pinned = blocking(move || {
            // A start that was killed may have left one.
            earlier.map_or_else(|| store.unpin(&name), |_| Ok(()))?;
            store.pin(&name, workspace)
        });
        (template.pinned, template.prepared_since) = (Some(pinned.await?), Some(now));
        ledger.queue(state, batch.clone(), known.len()).await.map(|()| template)
    }
}

impl<'a> Schedule<'a> {
    async fn work(&self) {
        while !self.is_stopped()
            && let Some((task, attempt)) = { self.queue.lock().pop_front() }
        {
            if let Err(error) = self.take(task, attempt).await {
                let _ = self.stopped.set(error.to_string());
            }
        }
    }

    async fn take(&self, task: &'a Listed, attempt: usize) -> Result<()> {
        if self.done.lock().contains(&*task.id) {
            return Ok(());
        }
        let Some(claim) = self.claim(task).await? else {
            // Another process has it, and may yet die.
            self.queue.lock().push_back((task, attempt));
            tokio::time::sleep(POLL).await;
            return Ok(());
        };
        self.attempt(task, attempt, &claim).await?;
        // The last of the rivals to end sees to the rest.
        let Some(_claim) = Arc::into_inner(claim) else { return Ok(()) };
        let state = self.ledger.get(&task.id).await?;
        if state.is_finished(self.batch.attempts_of(task)) && self.done.lock().insert(&task.id) {
            self.finish(state).await?;
        }
        Ok(())
    }

    async fn claim(&self, task: &'a Listed) -> Result<Option<Arc<Claim>>> {
        let mut claims = self.claims.lock().await;
        claims.retain(|_, claim| claim.strong_count() > 0);
        if let Some(claim) = claims.get(&*task.id).and_then(Weak::upgrade) {
            return Ok(Some(claim));
        }
        let lock = self.ledger.lock(&task.id, Duration::ZERO).await?;
        let claim = lock.map(|_lock| Arc::new(Claim { _lock, won: CancellationToken::new() }));
        claims.extend(claim.as_ref().map(|claim| (&*task.id, Arc::downgrade(claim))));
        Ok(claim)
    }

    pub(super) fn is_interrupted(&self) -> bool {
        self.batch.canceller.work.is_cancelled() || self.runner.check_open().is_err()
    }

    pub(super) fn is_stopped(&self) -> bool {
        self.stopped.get().is_some() || self.is_interrupted()
    }

    /// By the clock, as a timer stands still while the machine sleeps.
    pub(super) async fn wait_out_limit(&self, claim: &Claim) {
        while SystemTime::now() < *self.paused_until.lock()
            && !(self.is_stopped() || claim.won.is_cancelled())
        {
            tokio::time::sleep(POLL).await;
        }
    }
}
