//! One attempt at a task: a run, and the resumes that take it to a verdict.

use std::time::{Duration, SystemTime};

use sandlease_sandbox_core::{RunId, random_id};

use super::{Attempt, AttemptState, BatchEvent, Claim, Listed, Schedule, Stage, TaskState};
use crate::error::{ErrorKind, Result, blocking};
use crate::{Review, RunRecord, RunStatus, Task};

/// Failures that every other task would meet too.
const SHARED_FAILURES: [&str; 11] = [
    "auth",
    "billing",
    "budget_spent",
    "prepare_failed",
    "startup",
    "setup",
    "invalid_input",
    "unsupported",
    "denied",
    "storage",
    "git",
];
/// For a limit whose reset should be past. It doubles each time.
const FIRST_WAIT: Duration = Duration::from_secs(1);
const LONGEST_WAIT: Duration = Duration::from_secs(900);
/// The least cap that there is, which lets no second call through.
const LEAST_USD: f64 = 1e-6;

enum Verdict {
    Passed,
    /// It passed with no change, as a project's tests do before any work. Any rival goes first.
    Idle,
    Failed,
    /// It was stopped from outside, and is resumed when the batch next runs.
    CutShort,
    /// Likewise, and no other task would fare better.
    Blocked(String),
    Limited(SystemTime),
}

impl Schedule<'_> {
    pub(super) async fn attempt(&self, task: &Listed, index: usize, claim: &Claim) -> Result<()> {
        let (batch, number) = (self.ledger.name.clone(), index as u32 + 1);
        let place = &Attempt { batch, task: task.id.clone(), attempt: number };
        let mut state = self.ledger.get(&task.id).await?;
        let (mut is_own, mut least_wait) = (false, FIRST_WAIT);
        while state.is_open(index) {
            let attempt = state.attempt(index).clone();
            let last = attempt.runs.last();
            let verdict = match attempt.stage {
                Stage::Started => self.judge(task, self.record(last).await?).await?,
                _ => Verdict::CutShort,
            };
            let (stage, winner, idle) = match verdict {
                Verdict::Passed => (Stage::Started, last.cloned(), None),
                Verdict::Idle => (Stage::Ended, None, last.cloned()),
                Verdict::Failed => (Stage::Ended, None, None),
                _ => (Stage::Due, None, None),
            };
            let attempts = self.batch.attempts_of(task);
            let is_news = stage != attempt.stage || winner.is_some();
            let settle = move |state: &mut TaskState| {
                state.attempt(index).stage = stage;
                state.idle = state.idle.take().or(idle);
                state.winner = state.winner.take().or(winner);
                state.let_idle_win(attempts);
            };
            if is_news {
                state = self.ledger.update(&task.id, settle).await?;
            }
            match verdict {
                Verdict::Passed => claim.won.cancel(),
                Verdict::Limited(reset) => {
                    self.pause_until(reset.max(SystemTime::now() + least_wait));
                    least_wait = LONGEST_WAIT.min(least_wait * 2);
                }
                Verdict::Blocked(why) if is_own => drop(self.stopped.set(why)),
                _ if is_own => break,
                _ => {}
            }
            if !state.is_open(index) {
                break;
            }
            self.wait_out_limit(claim).await;
            if self.is_stopped() || claim.won.is_cancelled() {
                break;
            }
            let id = if state.runs().next().is_none() && index == 0 {
                state.queued_id
            } else {
                random_id()?.into()
            };
            let mut run = self.next_run(task, &attempt).await?.with_run_id(&id);
            run.attempt = Some(place.clone());
            let review = self.missing_review(task, &run, last).await?;
            let id = review.is_none().then_some(id);
            let start = move |state: &mut TaskState| {
                let attempt = state.attempt(index);
                attempt.runs.extend(id);
                attempt.stage = Stage::Started;
            };
            state = self.ledger.update(&task.id, start).await?;
            match review.zip(last) {
                Some((review, run)) => self.review_again(review, run, place, claim).await?,
                None => self.follow(run, place, claim).await?,
            }
            is_own = true;
        }
        Ok(())
    }

    pub(super) async fn record(&self, run: Option<&RunId>) -> Result<Option<RunRecord>> {
        let Some(run) = run.cloned() else { return Ok(None) };
        let records = self.runner.records().clone();
        match blocking(move || records.get(&run)).await {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            record => record.map(Some),
        }
    }

    async fn judge(&self, task: &Listed, record: Option<RunRecord>) -> Result<Verdict> {
        let Some(run) = record.filter(|it| it.ended_at.is_some()) else {
            return Ok(Verdict::CutShort);
        };
        // A record reads as ended while its review runs.
        let has_reviewer =
            self.template.settings.review.is_some() || task.settings.contains_key("review");
        let wants_review = has_reviewer && run.error_kind.is_none();
        if run.review.as_ref().map_or(wants_review, |it| !it.state.is_final()) {
            return Ok(Verdict::CutShort);
        }
        // What blocks a review may stop the batch, or make it wait, as it would from an agent.
        let blocked = run.review.as_ref().filter(|_| is_unreviewed(&run));
        let reviewer = self.record(blocked.and_then(|it| it.run_id.as_ref())).await?;
        let reviewer = reviewer.filter(RunRecord::has_failed);
        let has_own_model =
            task.settings.contains_key(if reviewer.is_some() { "review" } else { "model" });
        let run = reviewer.unwrap_or(run);
        let kind = run.error_kind.as_deref().unwrap_or_default();
        let why = format!("{kind}: {}", run.cause().unwrap_or_default().trim());
        let budget = match (kind, &self.template.settings.budget) {
            ("max_budget" | "review_blocked", Some(name)) => {
                Some(self.runner.budgets().get(name).await?)
            }
            _ => None,
        };
        Ok(match kind {
            "" if run.status != RunStatus::Success => Verdict::CutShort,
            "" if run.files_changed() == Some(0) => Verdict::Idle,
            "" => Verdict::Passed,
            "interrupted" | "cancelled" => Verdict::CutShort,
            "review_blocked" if self.is_interrupted() => Verdict::CutShort,
            "usage_limit" => {
                let reset = run.activity.limit_resets_at.map(Duration::from_secs);
                let reset = reset.and_then(|it| SystemTime::UNIX_EPOCH.checked_add(it));
                reset.map_or(Verdict::Blocked(why), Verdict::Limited)
            }
            "model_not_found" if !has_own_model => Verdict::Blocked(why),
            // In a resume, the agent's files may be the cause.
            "setup_failed" if run.resumes.is_none() => Verdict::Blocked(why),
            _ if SHARED_FAILURES.contains(&kind) => Verdict::Blocked(why),
            _ if budget.is_some_and(|it| it.left_usd() <= 0.0) => Verdict::Blocked(why),
            _ => Verdict::Failed,
        })
    }

    fn pause_until(&self, end: SystemTime) {
        let mut paused_until = self.paused_until.lock();
        if end > *paused_until {
            *paused_until = end;
            (self.on_event)(BatchEvent::Waiting(end));
        }
    }

    /// A resume of the attempt's latest run that got anywhere, or else a clean start.
    async fn next_run(&self, listed: &Listed, attempt: &AttemptState) -> Result<Task> {
        let mut task = self.template.for_listed(listed)?;
        let (mut spent, mut resumed) = (0.0, None);
        for (at, id) in attempt.runs.iter().enumerate().rev() {
            let Some(run) = self.record(Some(id)).await? else { continue };
            spent += run.total_cost_usd().filter(|_| at >= attempt.retried).unwrap_or(0.0);
            if resumed.is_none() {
                // This also frees the sandbox of a run that died.
                let has_work = match self.runner.changes(id).await {
                    Ok(set) => !set.is_empty() || run.cost_usd != Some(0.0),
                    Err(error) => error.kind() != ErrorKind::NotFound,
                };
                resumed = has_work.then_some((run, at < attempt.retried));
            }
        }
        if let Some(cap) = self.runner.cap(&task.settings).await?.filter(|_| spent > 0.0) {
            task = task.with_max_budget_usd(LEAST_USD.max(cap - spent));
        }
        let Some((run, is_retry)) = resumed else { return Ok(task) };
        task.prompt =
            format!("Go on from where you stopped, and finish this task:\n\n{}", task.prompt);
        if let Some(cause) = run.cause().filter(|_| is_retry) {
            let output = run.check.as_ref().map_or("", |check| &check.output);
            task.prompt += &format!("\n\nYour last run failed: {cause}\n{output}");
        }
        // The batch's settings of now count, not those of the run that it resumes.
        task.settings.layers.resumed = Some(run.id.to_string());
        Ok(task.with_resume(run.id))
    }

    /// The review that is all a run lacks. Its agent need not be paid again.
    async fn missing_review(
        &self,
        of: &Listed,
        task: &Task,
        id: Option<&RunId>,
    ) -> Result<Option<Review>> {
        let Some(model) = &task.settings.review else { return Ok(None) };
        let lacks_it = |run: &RunRecord| {
            (run.status == RunStatus::Success || is_unreviewed(run))
                && run.prompt.as_ref().is_some_and(|it| it.contains(&of.prompt))
                && run.known_settings().get("check") == task.spec().settings.get("check")
        };
        let Some(run) = self.record(id).await?.filter(lacks_it) else { return Ok(None) };
        Review::of_saved(task, &run, self.runner.changes(&run.id).await?, model).map(Some)
    }

    async fn review_again(
        &self,
        it: Review,
        run: &RunId,
        attempt: &Attempt,
        claim: &Claim,
    ) -> Result<()> {
        (self.on_event)(BatchEvent::Started { run, attempt, is_resume: true });
        tokio::select! {
            _ = self.runner.review(it, |_| {}) => {}
            () = self.called_off(claim) => {}
        }
        self.note_end(run, claim).await
    }

    async fn called_off(&self, claim: &Claim) {
        claim.won.run_until_cancelled(self.batch.canceller.work.cancelled()).await;
    }

    async fn follow(&self, task: Task, attempt: &Attempt, claim: &Claim) -> Result<()> {
        let is_resume = task.settings.resume.is_some();
        let mut run = match self.runner.start(task) {
            Err(error) if error.kind() == ErrorKind::Cancelled => return Ok(()),
            run => run?,
        };
        let id = &run.id().clone();
        (self.on_event)(BatchEvent::Started { run: id, attempt, is_resume });
        let (meter, mut usage, mut is_cancelled) = (run.meter.clone(), Default::default(), false);
        loop {
            tokio::select! {
                event = run.event() => match &event {
                    Some(event) => (self.on_event)(BatchEvent::Run { run: id, event }),
                    None => break,
                },
                Some(next) = async { Some(meter.as_ref()?.next_usage(&usage).await) } => {
                    usage = next;
                    (self.on_event)(BatchEvent::Spent { run: id, cost_usd: usage.cost_usd });
                }
                () = self.called_off(claim), if !is_cancelled => {
                    is_cancelled = true;
                    run.cancel();
                }
            }
        }
        let _ = run.finish().await;
        self.note_end(id, claim).await
    }

    async fn note_end(&self, id: &RunId, claim: &Claim) -> Result<()> {
        if claim.won.is_cancelled() {
            self.runner.records().reopen(id).set("superseded", true);
        }
        self.record(Some(id)).await?.iter().for_each(|run| (self.on_event)(BatchEvent::Ended(run)));
        Ok(())
    }
}

fn is_unreviewed(run: &RunRecord) -> bool {
    run.error_kind.as_deref() == Some(crate::failure::REVIEW_BLOCKED.code())
}
