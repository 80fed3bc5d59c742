//! Gets a run a sandbox that has its preparation: a fork of a snapshot, or where the provider has no
//! forks, one in which the command has just run. No agent's work is in a sandbox until then.

use std::time::{Duration, SystemTime};

use sandlease_sandbox_core::ErrorKind::Unsupported;
use sandlease_sandbox_core::{Access, Lease, LeaseRequest, Query, Snapshot};
use sandlease_stream_json::FailureKind;
use sha2::{Digest, Sha256};

use super::pipeline::{Pipeline, cancelled};
use super::secret_search::{self, Secrets};
use super::{PREPARE_FAILED, RunEvent, Step, Task};
use crate::error::{Error, Result, blocking};
use crate::record::Prepared;
use crate::{Settings, Workspace};

/// The note of a lease whose own preparation is done.
const DONE: &str = "prepared";

/// Each fork copies what has changed since, so a snapshot that costs only a copy is kept fresh.
const MAX_UNPREPARED_AGE: Duration = Duration::from_secs(24 * 3600);

impl Pipeline {
    /// As [`prepare`](Self::prepare), up to the end of any preparation.
    pub(super) async fn prepared_lease(&mut self) -> Result<(Lease, Result<()>)> {
        let (mut request, mut prepared) = (self.task.lease.clone(), Prepared::Reused);
        // A run that is taken up again gets its own sandbox back.
        let earlier = self.runner.leases.list(Query::Run(self.id.to_string())).await?;
        let earlier = earlier.into_iter().find(|it| it.unsaved_run.as_ref() == Some(&self.id));
        request.spec.preparation = earlier.and_then(|it| it.spec.preparation);
        let (files, tip) = &self.files_to_prepare().await?;
        let Some(name) = self.snapshot_name(files.clone(), tip).await? else {
            return Ok((self.admit(request).await?, Ok(())));
        };
        let has_command = self.task.settings.prepare.is_some();
        request.spec.preparation = has_command.then(|| name.clone()).or(request.spec.preparation);
        let found =
            if self.forks() { Some(self.find_snapshot(&name, &request).await) } else { None };
        // Some images cannot be forked.
        let is_unsupported = |error: &Error| error.sandbox_kind() == Some(Unsupported);
        if let Some(found) = found.filter(|it| !it.as_ref().is_err_and(is_unsupported)) {
            request.fork_of = Some(match found? {
                Snapshot::Found(id) => id,
                Snapshot::Missing(lease) => {
                    let made = self.prepare_in(&lease, files, Access::default()).await;
                    if made.is_err() || self.result.is_some() {
                        return Ok((lease, made));
                    }
                    prepared = Prepared::Made;
                    lease.id().clone()
                }
            });
        }
        let is_ready = |it: &Lease| it.record().fork_of.is_some() || it.note(DONE).is_some();
        let mut lease = self.admit(request.clone()).await?;
        // One that was killed in its preparation may hold a secret.
        let is_stale = has_command && (self.task.settings.prepare_again || !is_ready(&lease));
        if is_stale && lease.origin().is_reused() && lease.record().unsaved_run.is_none() {
            lease.discard().await?;
            lease = self.admit(request.clone()).await?;
        }
        if has_command && !is_ready(&lease) {
            if lease.origin().is_reused() {
                let message = format!(
                    "lease {} holds an agent's work, which no preparation may run on; leave the \
                     preparation out, or give this run another id",
                    lease.id()
                );
                let _ = lease.release().await;
                return Err(Error::invalid(message));
            }
            let made = self.prepare_in(&lease, files, request.access).await;
            if made.is_err() || self.result.is_some() {
                return Ok((lease, made));
            }
            prepared = Prepared::Made;
        }
        if is_ready(&lease) {
            self.recorder.set("prepared", prepared);
        }
        Ok((lease, Ok(())))
    }

    fn forks(&self) -> bool {
        self.runner.leases.provider().capabilities().forks && !self.task.settings.no_fork
    }

    /// What the preparation alone may have must not meet an agent's commits. If it does run on
    /// some, this gives their tip too, since no other run may share that snapshot.
    async fn files_to_prepare(&mut self) -> Result<(Workspace, Option<String>)> {
        let (store, workspace) = (self.runner.changes.clone(), self.workspace.clone());
        let Settings { prepare, prepare_env, prepare_hosts, from, .. } = &self.task.settings;
        if prepare.is_none() || from.is_none() {
            return Ok((workspace, None));
        }
        let has_secrets = !(prepare_env.is_empty() && prepare_hosts.is_empty());
        blocking(move || {
            Ok::<_, Error>(match store.before_agents(&workspace)? {
                Some([before, _]) if has_secrets => (workspace.starting_from(before), None),
                found => (workspace, found.map(|[_, tip]| tip)),
            })
        })
        .await
    }

    async fn snapshot_name(
        &mut self,
        workspace: Workspace,
        tip: &Option<String>,
    ) -> Result<Option<String>> {
        let settings = &self.task.settings;
        let further = settings.prepare.as_ref().map(|_| settings.prepare_keys.clone());
        if further.is_none() && !(self.forks() && workspace.root().is_some()) {
            return Ok(None);
        }
        let files = blocking(move || {
            let is_wanted = further.is_some() || workspace.is_large();
            is_wanted.then(|| workspace.fingerprint(further.as_deref())).transpose()
        });
        let Some(files) = files.await? else { return Ok(None) };
        let own = self.task.variables().filter(|it| settings.env.contains_key(it.0));
        let names: std::collections::BTreeSet<_> = settings.prepare_env.iter().collect();
        let command = settings.prepare.as_ref();
        let command = command.map(|it| (it, self.task.cwd(), Vec::from_iter(own), names));
        Ok(Some(hex::encode(Sha256::digest(format!("{:?}", (files, tip, command))))))
    }

    async fn find_snapshot(&mut self, name: &str, request: &LeaseRequest) -> Result<Snapshot> {
        self.events.send(RunEvent::FindingSnapshot);
        let since = self.task.prepared_since.unwrap_or_else(SystemTime::now);
        let mut not_before = match self.task.settings.prepare {
            _ if self.task.settings.prepare_again => Some(since),
            Some(_) => None,
            None => since.checked_sub(MAX_UNPREPARED_AGE),
        };
        let request = request.clone().with_access(Access::default());
        loop {
            let found = self.runner.leases.snapshot(name, &request, not_before);
            let found = self.canceller.work.run_until_cancelled(found).await;
            let found = found.ok_or_else(|| cancelled("before it had a sandbox"))??;
            let Snapshot::Found(id) = &found else { return Ok(found) };
            let (store, workspace, lease_id) =
                (self.runner.changes.clone(), self.workspace.clone(), id.clone());
            if !blocking(move || store.has_lost_commits(&lease_id, &workspace)).await? {
                return Ok(found);
            }
            let stale = self.runner.leases.list(Query::Id(id.clone())).await?.pop();
            not_before = not_before.max(stale.map(|it| it.created_at + Duration::from_millis(1)));
        }
    }

    async fn keep(&mut self, lease: &Lease) -> Result<()> {
        if !lease.record().is_snapshot() {
            return Ok(lease.set_note(DONE, "").await?);
        }
        let root = self.workspace.root().map(|it| it.to_string_lossy().into_owned());
        let about = Vec::from_iter(root.into_iter().chain(self.task.settings.prepare.clone()));
        lease.set_note("about", format!("{:.200}", about.join(": "))).await?;
        Ok(lease.snapshot().await?)
    }

    /// Copies the user's files in, runs any command, and keeps that. Then it has only `later`.
    async fn prepare_in(&mut self, lease: &Lease, files: &Workspace, later: Access) -> Result<()> {
        let (mut task, secrets) = self.task.for_preparation()?;
        let store = self.runner.changes.clone();
        let Some(seeded) = self.canceller.work.run_until_cancelled(store.seed(lease, files)).await
        else {
            self.fail(FailureKind::Interrupted, "cancelled in its preparation");
            return Ok(());
        };
        if let Err(error) = seeded {
            return Err(self.explain_full_disk(lease, error.into()).await);
        }
        let Some(command) = task.settings.prepare.clone() else { return self.keep(lease).await };
        task.enter(lease).await?;
        let checkpoint = store.checkpoint(lease).await?;
        lease.restart_with(task.lease.access.clone()).await?;
        let since = secret_search::now(lease).await?;
        self.events.send(RunEvent::Preparing);
        let show = |lines: String| self.events.send(RunEvent::Output(secrets.mask(&lines)));
        let mut ended = Step::from(command).run(lease, &task, &self.canceller.work, show).await;
        ended.output = secrets.mask(&ended.output);
        if !ended.is_success()
            && let denied = self.denied_hosts(lease).await.join(", ")
            && !denied.is_empty()
        {
            ended.output +=
                &format!("\nit was denied {denied:.1000}; allow that with prepareAllow");
        }
        self.judge(lease, &ended, PREPARE_FAILED, "preparation").await;
        if self.result.is_some() {
            return Ok(());
        }
        lease.restart_with(later).await?;
        if let Some(found) = secrets.find(lease, &since).await? {
            self.fail(PREPARE_FAILED, found);
            return Ok(());
        }
        store.disown(lease, checkpoint).await?;
        self.keep(lease).await
    }
}

impl Task {
    /// The task with its preparation's hosts and variables, and without the model's route.
    fn for_preparation(&self) -> Result<(Self, Secrets)> {
        let (mut task, mut secrets) = (self.clone(), Secrets::default());
        let access = &mut task.lease.access;
        access.allowed_hosts.extend(self.settings.prepare_hosts.iter().cloned());
        access.routes.retain(|route| route.forwarded_port.is_some());
        for name in self.settings.prepare_env.iter().filter(|_| self.settings.prepare.is_some()) {
            let inherited = || std::env::var(name).ok().filter(|it| !it.is_empty()).map(Into::into);
            let value = self.prepare_secrets.get(name).cloned().or_else(inherited);
            let unset =
                || Error::invalid(format!("{name} is not set; export it")).about("prepareEnv");
            let value = value.ok_or_else(unset)?;
            secrets.add(name, &value);
            task.settings.env.insert(name.clone(), value);
        }
        Ok((task, secrets))
    }
}

impl Settings {
    /// Those that bear on the preparation, with a run's time limit for it.
    pub(super) fn preparation(&self) -> Self {
        Self {
            prepare: self.prepare.clone(),
            prepare_hosts: self.prepare_hosts.clone(),
            prepare_env: self.prepare_env.clone(),
            prepare_keys: self.prepare_keys.clone(),
            prepare_again: self.prepare_again,
            no_fork: self.no_fork,
            env: self.env.clone(),
            cwd: self.cwd.clone(),
            command_timeout: self.timeout,
            ..Self::default()
        }
    }
}
