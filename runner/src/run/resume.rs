//! Takes a run's settings, changes and conversation to a new sandbox.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fs, io};

use sandlease_sandbox_core::ErrorKind::Busy;
use sandlease_sandbox_core::{Lease, Reuse, RunId};
use serde_json::Value;

use super::{Runner, Task, kept};
use crate::agent::{self, Agent};
use crate::error::{Error, ErrorKind, Result, blocking};
use crate::record::Secrets;
use crate::settings::{Key, Rule};
use crate::{
    ChangeSet, ChangeStore, ModelApi, Records, Resumed, RunRecord, RunStatus, Settings, Workspace,
};

const FETCH_TIME: Duration = Duration::from_secs(300);

/// What a run starts with, beyond its workspace.
#[derive(Default)]
pub(super) struct Inheritance {
    changes: Option<ChangeSet>,
    conversation: Option<(Arc<dyn Agent>, Vec<u8>)>,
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

    pub(super) async fn inheritance(
        &self,
        from: Option<&RunId>,
        api: Option<&ModelApi>,
    ) -> Result<Inheritance> {
        let Some(id) = from else { return Ok(Inheritance::default()) };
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
                    return Box::pin(self.inheritance(run.resumes.as_ref(), api)).await;
                }
                None
            }
            set => Some(set?),
        };
        let (agent, kept) = (api.map(|api| api.agent.clone()), self.records.conversation(id));
        let same = agent.zip(kept).filter(|(agent, kept)| agent.name() == kept.harness);
        let read = || same.and_then(|(agent, kept)| Some((agent, fs::read(kept.file).ok()?)));
        Ok(Inheritance { changes, conversation: blocking(|| Ok::<_, Error>(read())).await? })
    }
}

impl Inheritance {
    /// Fills a sandbox with the workspace and with this.
    pub(super) async fn copy_in(
        self,
        store: &ChangeStore,
        lease: &Lease,
        workspace: &Workspace,
        id: &str,
    ) -> Result<Resumed> {
        // First, since the run has work of its own from the end of the copy on.
        if let Some((agent, archive)) = self.conversation {
            agent::unpack(lease, &*agent, archive).await?;
        }
        if let Some(changes) = &self.changes {
            return Ok(store.resume(lease, workspace, id, changes).await?);
        }
        let mut resumed = Resumed::default();
        resumed.base = store.copy_in(lease, workspace, id).await?;
        Ok(resumed)
    }
}

/// Keeps the lease's conversation with the run's record, if that keeps a transcript.
pub(super) async fn save_conversation(
    records: &Records,
    lease: &Lease,
    run_id: &str,
    secrets: &Secrets,
) -> Result<()> {
    let Some(kept) = records.conversation(run_id) else { return Ok(()) };
    let (archive, path) = (agent::pack(lease, &kept.harness, &kept.folder).await?, kept.file);
    let archive = records.secrets().and(secrets).mask(archive);
    if archive.is_empty() {
        return Ok(());
    }
    let write = move || -> io::Result<()> {
        let file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(Path::new(".")))?;
        fs::write(&file, archive)?;
        Ok(file.persist(path).map(drop)?)
    };
    blocking(|| write().map_err(|error| Error::new(ErrorKind::Storage, error.to_string()))).await
}
