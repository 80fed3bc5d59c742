//! Gets a run a sandbox that has its preparation: a fork of a snapshot, or where the provider has no
//! forks, one in which the command has just run. No agent's work is in a sandbox until then.

use std::ops::ControlFlow::{self, Break, Continue};
use std::time::SystemTime;

use sandlease_sandbox_core::approvals::RequestStatus;
use sandlease_sandbox_core::{Access, Lease, LeaseRequest, Snapshot};
use sandlease_stream_json::FailureKind;
use sha2::{Digest, Sha256};

use super::failure::PREPARE_FAILED;
use super::pipeline::{Pipeline, cancelled};
use super::secret_search::Secrets;
use super::{RunEvent, Step, Task};
use crate::error::{Error, Result, blocking};
use crate::record::{Entry, Prepared};

/// The note of a lease whose own preparation is done.
const DONE: &str = "prepared";

/// The sandbox of a preparation that failed, and its error unless it left a result.
type Failed = (Lease, Result<()>);

impl Pipeline {
    pub(super) async fn prepared_lease(&mut self) -> Result<ControlFlow<Failed, Lease>> {
        let (mut request, mut prepared) = (self.task.lease.clone(), Prepared::Reused);
        let Some(name) = self.snapshot_name().await? else {
            return self.admit(request).await.map(Continue);
        };
        let has_command = self.task.settings.prepare.is_some();
        request.spec.preparation = has_command.then(|| name.clone());
        if self.runner.leases.provider().capabilities().forks {
            request.fork_of = Some(match self.find_snapshot(&name, &request).await? {
                Snapshot::Found(id) => id,
                Snapshot::Missing(lease) => {
                    let mut made = self.prepare_in(&lease, Access::default()).await;
                    if made.is_ok() && self.result.is_none() {
                        made = lease.snapshot().await.map_err(Error::from);
                    }
                    if made.is_err() || self.result.is_some() {
                        return Ok(Break((lease, made)));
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
            let mut made = self.prepare_in(&lease, request.access).await;
            if made.is_ok() && self.result.is_none() {
                made = lease.set_note(DONE, "").await.map_err(Error::from);
            }
            if made.is_err() || self.result.is_some() {
                return Ok(Break((lease, made)));
            }
            prepared = Prepared::Made;
        }
        if is_ready(&lease) {
            self.recorder.add(Entry::Prepared { prepared });
        }
        Ok(Continue(lease))
    }

    /// A name for all that a snapshot of this task depends on, if it is to have one.
    async fn snapshot_name(&mut self) -> Result<Option<String>> {
        let (settings, workspace) = (&self.task.settings, self.workspace.clone());
        let forks = self.runner.leases.provider().capabilities().forks;
        let further = settings.prepare.as_ref().map(|_| settings.prepare_keys.clone());
        if further.is_none() && !(forks && workspace.root().is_some()) {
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
        Ok(Some(hex::encode(Sha256::digest(format!("{:?}", (files, command))))))
    }

    async fn find_snapshot(&mut self, name: &str, request: &LeaseRequest) -> Result<Snapshot> {
        self.events.send(RunEvent::FindingSnapshot);
        let since = self.task.prepared_since.unwrap_or_else(SystemTime::now);
        let not_before = self.task.settings.prepare_again.then_some(since);
        let request = request.clone().with_access(Access::default());
        tokio::select! {
            found = self.runner.leases.snapshot(name, &request, not_before) => Ok(found?),
            () = self.canceller.work.cancelled() => Err(cancelled("before it had a sandbox")),
        }
    }

    /// Copies the user's files in and runs any command. The sandbox then has only `later`.
    async fn prepare_in(&mut self, lease: &Lease, later: Access) -> Result<()> {
        let (mut task, secrets) = self.task.for_preparation()?;
        let store = self.runner.changes.clone();
        let seeded = tokio::select! {
            seeded = store.seed(lease, &self.workspace) => seeded,
            () = self.canceller.work.cancelled() => {
                self.fail(FailureKind::Interrupted, "cancelled in its preparation");
                return Ok(());
            }
        };
        if let Err(error) = seeded {
            return Err(self.explain_full_disk(lease, error.into()).await);
        }
        let Some(command) = task.settings.prepare.clone().map(Step::from) else { return Ok(()) };
        task.enter(lease).await?;
        let checkpoint = store.checkpoint(lease).await?;
        lease.restart_with(task.lease.access.clone()).await?;
        let search = secrets.start_search(lease).await?;
        self.events.send(RunEvent::Preparing);
        let show = |lines: String| self.events.send(RunEvent::Output(secrets.mask(&lines)));
        let mut ended = command.run(lease, &task, &self.canceller.work, show).await;
        ended.output = secrets.mask(&ended.output);
        if !ended.is_success() {
            ended.output += &denied_hosts(lease).await;
        }
        self.judge(lease, &ended, PREPARE_FAILED, "preparation").await;
        if self.result.is_some() {
            return Ok(());
        }
        lease.restart_with(later).await?;
        if let Some(found) = search.finish(lease).await? {
            self.fail(PREPARE_FAILED, found);
            return Ok(());
        }
        Ok(store.disown(lease, checkpoint).await?)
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

async fn denied_hosts(lease: &Lease) -> String {
    let requests = lease.access_requests().await.unwrap_or_default().into_iter();
    let denied = requests.filter(|it| it.status != RequestStatus::Approved);
    match denied.flat_map(|it| it.hosts).take(20).collect::<Vec<_>>().join(", ") {
        hosts if hosts.is_empty() => hosts,
        hosts => format!("\nit was denied {hosts}; allow what it needs with prepareAllow"),
    }
}
