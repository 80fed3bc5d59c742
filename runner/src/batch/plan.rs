//! Checks a batch before anything runs, and says what it would do.

use std::collections::{HashMap, HashSet};
use std::time::SystemTime;

use sandlease_sandbox_core::{self as core, Reuse, rfc3339};
use serde::Serialize;

use super::list::{Listed, MAX_ATTEMPTS, check_name, slug};
use super::{Batch, BatchState, Delivery, Ledger, TaskState};
use crate::agent::pinned_reviewer;
use crate::error::{Error, Result, blocking};
use crate::{Runner, Settings, Task, Workspace};

const MAX_JOBS: u32 = 1000;
const MEMORY_PER_JOB_KIB: usize = 2 << 20;

/// What a batch would do now.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct BatchPlan {
    /// Its name.
    pub name: String,
    /// When it began, if this goes on with it. Its tasks start from the files of that time.
    #[serde(with = "rfc3339::optional")]
    pub began_at: Option<SystemTime>,
    /// How many agents run at once.
    pub jobs: usize,
    /// The list's tasks.
    pub tasks: Vec<PlannedTask>,
    /// The most that they can cost, by their caps and any budget. A cap can be passed by one call.
    pub max_cost_usd: Option<f64>,
}

/// One task of a [`BatchPlan`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct PlannedTask {
    /// Its id.
    pub id: String,
    /// What the agent is asked.
    pub prompt: String,
    /// How many attempts it may still get: none once it is finished.
    pub attempts: usize,
    /// The most that those can cost, if they have a cap.
    pub max_cost_usd: Option<f64>,
}

impl Runner {
    /// Checks all that [`run_batch`](Self::run_batch) checks first, and changes nothing.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) for a setting or a task that is wrong, for an
    /// edited prompt of a finished task, and for a branch that is taken.
    pub async fn plan_batch(&self, batch: &Batch) -> Result<BatchPlan> {
        let (template, workspace) = batch.checked_template()?;
        let (name, earlier, states) = self.find_batch(batch, &workspace).await?;
        earlier.iter().try_for_each(|earlier| earlier.check_is_of(&workspace))?;
        let cap = self.cap(&template.settings).await?;
        let mut states: HashMap<_, _> =
            states.into_iter().map(|it| (it.task.id.to_lowercase(), it)).collect();
        let (mut tasks, mut branches) = (Vec::new(), Vec::new());
        for listed in &batch.list.tasks {
            let at = |error: Error| error.at(&listed.place);
            let own_cap = batch.check_task(&template, listed, cap).map_err(at)?;
            let state = states.remove(&listed.id.to_lowercase()).unwrap_or_default();
            let state = batch.joined(state, listed.clone()).map_err(|error| at(error.into()))?;
            let attempts = (0..batch.attempts_of(listed)).filter(|it| state.is_open(*it)).count();
            let is_new = |branch: &String| match &state.delivery {
                Some(Delivery::Branch { name, .. }) => name != branch,
                // A winner's branch may be this batch's own.
                _ => state.winner.is_none(),
            };
            branches.extend(batch.branch_of(&listed.id).filter(is_new));
            let max_cost_usd =
                if attempts == 0 { Some(0.0) } else { own_cap.map(|usd| usd * attempts as f64) };
            let Listed { id, prompt, .. } = state.task;
            tasks.push(PlannedTask { id, prompt, attempts, max_cost_usd });
        }
        if batch.branches.is_some() {
            blocking(move || workspace.check_new_branches(&branches)).await?;
        }
        let mut max_cost_usd = tasks.iter().map(|task| task.max_cost_usd).sum::<Option<f64>>();
        if let Some(name) = &template.settings.budget {
            let left = self.budgets().get(name).await?.left_usd();
            max_cost_usd = Some(max_cost_usd.map_or(left, |most| most.min(left)));
        }
        let jobs = batch.jobs.map_or_else(default_jobs, |jobs| jobs as usize);
        Ok(BatchPlan { name, began_at: earlier.map(|it| it.created_at), jobs, tasks, max_cost_usd })
    }

    async fn find_batch(
        &self,
        batch: &Batch,
        workspace: &Workspace,
    ) -> Result<(String, Option<BatchState>, Vec<TaskState>)> {
        let path = batch.list.path.as_deref();
        let stem = path.and_then(|it| it.file_stem()?.to_str()).unwrap_or("batch");
        let first = slug(stem, &format!("{:?}", (workspace.root(), path)));
        let ids: HashSet<_> = batch.list.ids().collect();
        let (mut name, mut count) = (batch.name.clone().unwrap_or_else(|| first.clone()), 1);
        check_name("name", &name)?;
        loop {
            let (earlier, tasks) = Ledger::new(self, &name).load().await?;
            let is_same = tasks.iter().any(|it| ids.contains(&*it.task.id));
            if batch.name.is_some() || earlier.is_none() || is_same {
                return Ok((name, earlier, tasks));
            }
            count += 1;
            name = format!("{first}-{count}");
        }
    }
}

impl BatchState {
    fn check_is_of(&self, workspace: &Workspace) -> Result<()> {
        let root = workspace.root().map(|it| it.to_string_lossy());
        if (self.workspace.as_deref(), self.from.as_deref())
            == (root.as_deref(), workspace.commit())
        {
            return Ok(());
        }
        let files = self.from.as_deref().unwrap_or("the working files");
        let root = self.workspace.as_deref().unwrap_or("an empty workspace");
        Err(Error::invalid(format!(
            "batch {} began on {files} of {root}; go on with those, or give this batch another name",
            self.name
        )))
    }
}

impl Batch {
    /// The settings that all tasks share, and the files that they start from.
    pub(super) fn checked_template(&self) -> Result<(Task, Workspace)> {
        let mut task = self.template.clone();
        task.prompt = "Stands for each task's.".to_owned();
        task.settings.absorb(&task.lease);
        let settings = &task.settings;
        let for_one_run = [
            ("apply", settings.apply),
            ("patch", settings.patch.is_some()),
            ("runId", settings.identity.run.is_some()),
            ("reuse", settings.reuse != Reuse::PerRun),
            ("resume", settings.resume.is_some()),
        ];
        if let Some((key, _)) = for_one_run.into_iter().find(|(_, is_set)| *is_set) {
            let message = format!("{key} suits one run only; leave it out of a batch");
            return Err(Error::invalid(message).about(key));
        } else if task.api().is_none() {
            return Err(Error::invalid("a batch runs agents; make its template with `Task::new`"));
        } else if !(1..=MAX_ATTEMPTS).contains(&self.attempts) {
            return Err(Error::invalid(format!("a task gets from 1 to {MAX_ATTEMPTS} attempts")));
        } else if self.jobs.is_some_and(|jobs| !(1..=MAX_JOBS).contains(&jobs)) {
            return Err(Error::invalid(format!("a batch runs from 1 to {MAX_JOBS} jobs at once")));
        }
        task = if self.branches.is_some() { task.clean() } else { task };
        task.settings.normalize()?;
        task.validate()?;
        let workspace = task.workspace()?;
        Ok((task, workspace))
    }

    /// Gives the task's cap, which is at most the batch's `cap`.
    fn check_task(
        &self,
        template: &Task,
        listed: &Listed,
        cap: Option<f64>,
    ) -> Result<Option<f64>> {
        let can_choose = |task: &Task| task.check().is_some() || task.settings.review.is_some();
        let (mut own_cap, mut has_judge) = (None, can_choose(template));
        if !listed.settings.is_empty() {
            let task = template.for_listed(listed)?;
            task.validate()?;
            own_cap = task.settings.max_budget_usd;
            has_judge = can_choose(&task);
        }
        if let Some((own, cap)) = own_cap.zip(cap).filter(|(own, cap)| own > cap) {
            let message = format!("its cap of ${own} is over the batch's ${cap}; lower it");
            return Err(Error::invalid(message));
        } else if self.attempts_of(listed) > 1 && !has_judge {
            let message =
                "several attempts need a check or a review to choose among them; give one";
            return Err(Error::invalid(message).about("check"));
        }
        Ok(own_cap.or(cap))
    }

    /// A task's stored state, with what the list now says of it.
    pub(super) fn joined(&self, mut state: TaskState, listed: Listed) -> core::Result<TaskState> {
        let is_finished = state.is_finished(self.attempts_of(&state.task));
        state.idle.take_if(|_| state.task.prompt != listed.prompt);
        state.let_idle_win(self.attempts_of(&listed));
        if is_finished && state.task.prompt != listed.prompt {
            let message = format!(
                "task {} has finished with another prompt; give it a new id, or the batch a new name",
                listed.id
            );
            return Err(core::Error::new(core::ErrorKind::InvalidInput, message));
        } else if is_finished && self.retries_failed && state.winner.is_none() {
            state.retry();
        }
        Ok(TaskState { task: Listed { place: String::new(), ..listed }, ..state })
    }

    pub(super) fn attempts_of(&self, task: &Listed) -> usize {
        task.attempts.unwrap_or(self.attempts) as usize
    }

    pub(super) fn branch_of(&self, id: &str) -> Option<String> {
        self.branches.as_ref().map(|prefix| format!("{}/{id}", prefix.trim_end_matches('/')))
    }
}

impl Task {
    pub(super) fn for_listed(&self, listed: &Listed) -> Result<Self> {
        let mut settings = self.settings.clone();
        listed.lay_over(&mut settings)?;
        let mut task = self.clone().with_settings(settings);
        let [own, shared] = [&task, self].map(|it| it.api().map_or("", |api| api.agent.name()));
        if own != shared {
            // The batch's model and reviewer are those of its own agent.
            let Settings { model, review, .. } = &mut task.settings;
            model.take_if(|_| !listed.settings.contains_key("model"));
            let shared_review = review.as_mut().filter(|_| !listed.settings.contains_key("review"));
            shared_review.into_iter().for_each(|it| *it = pinned_reviewer(it, shared));
        }
        task.prompt.clone_from(&listed.prompt);
        let check = task.settings.check.clone().filter(|_| listed.settings.contains_key("check"));
        Ok(check.into_iter().fold(task, Self::with_check))
    }
}

fn default_jobs() -> usize {
    let cores = std::thread::available_parallelism().map_or(1, Into::into);
    let memory = std::fs::read_to_string("/proc/meminfo").unwrap_or_default();
    let free = memory.split_whitespace().skip_while(|it| *it != "MemAvailable:").nth(1);
    let free = free.and_then(|kib| kib.parse::<usize>().ok());
    free.map_or(cores, |kib| (kib / MEMORY_PER_JOB_KIB).clamp(1, cores))
}
