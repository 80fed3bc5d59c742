//! Takes a run's settings and changes to a new sandbox.

use std::time::{Duration, Instant};

use sandlease_sandbox_core::ErrorKind::Busy;
use sandlease_sandbox_core::{Reuse, RunId};
use serde_json::Value;

use super::{Runner, Task, kept};
use crate::error::{Error, ErrorKind, Result};
use crate::settings::{Key, Rule};
use crate::{ChangeSet, Records, RunRecord, RunStatus, Settings, agent};

const FETCH_TIME: Duration = Duration::from_secs(300);

/// The run whose conversation a resume goes on with, and its work if it has any.
pub(super) struct Inheritance {
    pub(super) run: RunId,
    pub(super) changes: Option<ChangeSet>,
}

impl Settings {
    /// Makes these the settings of a resume of `run`: its own lie over a file's, and under those
    /// that were [set](Self::set). What belongs to one call is not carried over.
    ///
    /// # Errors
    /// [`InvalidInput`](ErrorKind::InvalidInput) if one is no longer valid.
    pub fn inherit_run(&mut self, records: &Records, run: &RunRecord) -> Result<()> {
        let provider = self.layers.is_own("provider").then(|| self.provider.to_string());
        let is_moving = provider.is_some_and(|it| Some(it) != run.provider);
        self.carry_over(records, run, is_moving, |_| true)
    }

    fn carry_over(
        &mut self,
        records: &Records,
        run: &RunRecord,
        is_moving: bool,
        wanted: fn(&Key<Self>) -> bool,
    ) -> Result<()> {
        let (mut stored, mut private) = (run.known_settings(), records.private_settings(&run.id));
        let earlier = run.harness.as_deref().unwrap_or(agent::DEFAULT);
        let is_other = self.harness.as_deref().unwrap_or(agent::DEFAULT) != earlier;
        if is_other && self.layers.is_own("harness") {
            stored.remove("model");
            // One agent's project variables are the other's credentials.
            if let Some(Value::Array(names)) = stored.get_mut("env") {
                names.retain(|name| !agent::is_api_variable(name.as_str().unwrap_or_default()));
            }
            if let Some(Value::Object(values)) = private.get_mut("env") {
                values.retain(|name, _| !agent::is_api_variable(name));
            }
            if let Some(Value::String(review)) = stored.get_mut("review") {
                *review = agent::pinned_reviewer(review, earlier);
            }
        } else if run.prompt.is_some() {
            // The defaults may have changed since.
            if is_other {
                stored.insert("harness".to_owned(), earlier.into());
            }
            if let (None, Some(model)) = (&self.model, &run.model) {
                stored.entry("model").or_insert(model.clone().into());
            }
        }
        // An image's name means nothing to another provider.
        stored.retain(|key, _| !(is_moving && key == "image"));
        self.inherit(&stored, &private, |key| !key.is(Rule::OneCall) && wanted(key))?;
        (self.resume, self.reuse) = (Some(run.id.to_string()), Reuse::PerRun);
        self.layers.resumed.clone_from(&self.resume);
        Ok(())
    }
}

impl Runner {
    /// Gives a task that resumes a run whatever of that run's it does not state itself.
    pub(super) fn continue_task(&self, task: &mut Task) -> Result<()> {
        let Some(id) = task.resumes() else { return Ok(()) };
        let run = self.records.get(&id)?;
        if run.status == RunStatus::Running {
            let message = format!("run {id:?} is in progress; resume it once it has ended");
            return Err(Error::invalid(message));
        }
        let (settings, lease) = (&mut task.settings, &mut task.lease);
        if settings.layers.resumed != settings.resume {
            let provider = &self.leases.provider().capabilities().place.provider;
            let is_moving = run.provider.as_ref() != Some(provider);
            let (image, limits) = (settings.image.clone(), settings.limits);
            settings.carry_over(&self.records, &run, is_moving, |key| !key.is(Rule::Deployment))?;
            settings.fill(lease);
            if settings.image != image {
                lease.spec.image.clone_from(&settings.image);
            }
            if settings.limits != limits {
                lease.spec.limits = settings.limits;
            }
        }
        (task.earlier_prompts, lease.reuse) = (run.prompts(), Reuse::PerRun);
        Ok(())
    }

    pub(super) async fn inheritance(&self, from: Option<RunId>) -> Result<Option<Inheritance>> {
        let Some(id) = &from else { return Ok(None) };
        let start = Instant::now();
        let is_busy = |error: &Error| error.sandbox_kind() == Some(Busy);
        let mut changes = self.changes(id).await;
        // Another resume is fetching them.
        while changes.as_ref().is_err_and(is_busy) && start.elapsed() < FETCH_TIME {
            tokio::time::sleep(Duration::from_millis(250)).await;
            changes = self.changes(id).await;
        }
        let changes = match changes {
            Ok(set) if set.is_incomplete() && self.lease_with(id).await?.is_some() => {
                let message =
                    format!("run {id:?} cannot go on yet: {}", kept::what_is_missing(&set));
                return Err(Error::invalid(message));
            }
            Err(error) if error.kind() == ErrorKind::NotFound => {
                let run = self.records.get(id)?;
                // A record of this release says when its copy was whole.
                let has_begun =
                    run.cost_usd != Some(0.0) && (run.merge.is_some() || run.settings.is_none());
                let had_work = run.files_changed().map_or(has_begun, |it| it > 0);
                if had_work && !run.applied {
                    return Err(error);
                }
                // It ended before it had taken over the work of the run that it resumed.
                let is_older = |earlier: &RunId| {
                    !self.records.get(earlier).is_ok_and(|it| it.started_at >= run.started_at)
                };
                if !run.applied && run.resumes.as_ref().is_some_and(is_older) {
                    return Box::pin(self.inheritance(run.resumes)).await;
                }
                None
            }
            set => Some(set?),
        };
        Ok(Some(Inheritance { run: id.clone(), changes }))
    }
}
