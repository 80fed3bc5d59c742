//! A machine's state and settings.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use backon::{ConstantBuilder, Retryable};
use derive_more::Display;
use serde::Serialize;
use strum::{AsRefStr, EnumString};
use tokio::time::sleep;

use crate::error::printable;
use crate::wire::{self, Request, pb};
use crate::{Client, Error, ErrorKind, Exec, Result, check};

/// A machine's labels: at most 64, with keys of up to 63 bytes and values of up to 256.
pub type Labels = BTreeMap<String, String>;

const NO_EGRESS: &str = "none";
const SECOND_LOOKS: ConstantBuilder = ConstantBuilder::new().with_delay(Duration::from_millis(500));

/// The state of a machine.
#[derive(Clone, Debug, Eq, PartialEq, Serialize, Display, AsRefStr, EnumString)]
#[display("{}", printable(self.as_ref()))]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
#[non_exhaustive]
pub enum State {
    /// Not placed on a host yet.
    Pending,
    /// Booting.
    Starting,
    /// Up, though it may not take commands yet.
    Running,
    /// Moving to another host.
    Migrating,
    /// Frozen, with its memory kept.
    #[strum(to_string = "suspended", serialize = "standby")]
    Suspended,
    /// Frozen, with its memory on disk.
    Hibernated,
    /// Shutting down.
    Stopping,
    /// Off, with only its disk kept.
    Stopped,
    /// Broken, and still holding its name.
    Failed,
    /// On its way out.
    #[strum(to_string = "destroying", serialize = "destroyed")]
    Destroying,
    /// A value that this client does not know.
    #[serde(untagged)]
    #[strum(default, transparent)]
    Other(String),
}

/// What a machine may connect to.
#[derive(Clone, Debug, Eq, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Egress {
    /// Anything.
    Open,
    /// Nothing.
    Blocked,
    /// Up to 256 hosts, `*.host` patterns, and public IPv4 addresses or ranges, on any port. An
    /// empty list allows nothing.
    Only(Vec<String>),
}

impl Egress {
    /// boxd reads an empty list as no limit at all.
    pub(crate) fn entries(&self) -> Result<Vec<String>> {
        match self {
            Self::Open => Ok(Vec::new()),
            Self::Only(hosts) if !hosts.is_empty() => {
                check::references("an egress entry", hosts)?;
                check::ensure(hosts.iter().all(|host| !host.trim().is_empty()), || {
                    "an egress entry is blank; leave it out".to_owned()
                })?;
                Ok(hosts.clone())
            }
            _ => Ok(vec![NO_EGRESS.to_owned()]),
        }
    }

    fn read(mut entries: Vec<String>) -> Self {
        entries.sort();
        match entries.as_slice() {
            [] => Self::Open,
            [only] if only == NO_EGRESS => Self::Blocked,
            _ => Self::Only(entries),
        }
    }
}

/// A machine as boxd last saw it.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct MachineInfo {
    /// boxd's id. A later machine of the same name has another.
    pub id: String,
    /// Its name.
    pub name: String,
    /// Its state.
    pub state: State,
    /// Its labels.
    pub labels: Labels,
    /// Whether it is cut off from its peers and from boxd's credentials.
    pub isolated: bool,
    /// The networks whose machines it reaches, even if it is isolated and whatever its egress.
    pub networks: Vec<String>,
    /// What it may connect to, in sorted order.
    pub egress: Egress,
    /// Its number of CPUs.
    pub vcpu: u32,
    /// Its memory.
    pub memory_bytes: u64,
    /// Its region's id.
    pub region: String,
    /// When it was made.
    pub created_at: Option<SystemTime>,
    /// When boxd will delete it.
    pub delete_at: Option<SystemTime>,
    /// How long a quiet network takes to suspend it.
    pub auto_suspend: Option<Duration>,
    /// How long a quiet network takes to hibernate it.
    pub auto_hibernate: Option<Duration>,
}

impl MachineInfo {
    pub(crate) fn read(vm: pb::GetVmResponse) -> Self {
        let timer = |seconds: u32| (seconds > 0).then(|| Duration::from_secs(seconds.into()));
        Self {
            id: vm.vm_id,
            name: vm.name,
            state: vm.status.parse().unwrap_or(State::Other(vm.status)),
            labels: vm.labels,
            isolated: vm.isolated,
            networks: vm.networks,
            egress: Egress::read(vm.egress_allow),
            vcpu: vm.vcpu,
            memory_bytes: vm.memory_bytes,
            region: vm.region,
            created_at: wire::time(vm.created_at, Duration::from_secs),
            delete_at: wire::time(vm.delete_at_ms, Duration::from_millis),
            auto_suspend: timer(vm.auto_suspend_timeout_secs),
            auto_hibernate: timer(vm.auto_hibernate_timeout_secs),
        }
    }
}

/// One machine, by id or by name.
///
/// Every call fails with `NotFound` if the machine is not in the client's region. A change of
/// state returns once boxd has accepted it.
#[derive(Clone, Debug)]
pub struct Machine {
    pub(crate) client: Client,
    pub(crate) id: String,
    /// How often NOT_FOUND is asked again, for a machine that boxd has only just made.
    pub(crate) second_looks: usize,
}

impl Client {
    /// The machine of this id or name. It makes no request.
    pub fn machine(&self, id: impl Into<String>) -> Machine {
        Machine { client: self.clone(), id: id.into(), second_looks: 0 }
    }

    /// The machines of this region that have all of these labels, which may be 64 at most.
    ///
    /// # Errors
    /// `InvalidInput` for a label that no machine could have.
    pub async fn machines(&self, labels: &Labels) -> Result<Vec<MachineInfo>> {
        check::selector(labels)?;
        let label_selector = labels.iter().map(|(key, value)| format!("{key}={value}")).collect();
        let request = pb::ListVmsRequest { org: self.settings.org.clone(), label_selector };
        let mut listed = self.call("", request).send().await?.vms;
        // Old servers ignore the selector.
        listed.retain(|vm| labels.iter().all(|(key, value)| vm.labels.get(key) == Some(value)));
        Ok(listed.into_iter().map(MachineInfo::read).collect())
    }
}

/// Declares the calls whose request is only the machine's id, each with the error that it adds.
macro_rules! state_changes {
    ($($(#[$doc:meta])* $name:ident: $request:ident, $error:literal;)*) => {$(
        $(#[$doc])*
        ///
        /// # Errors
        #[doc = $error]
        pub async fn $name(&self) -> Result<()> {
            self.send(|vm_id| pb::$request { vm_id }).await.map(drop)
        }
    )*};
}

impl Machine {
    pub(crate) fn checked_id(&self) -> Result<String> {
        check::reference("a machine's id or name", &self.id).map(|()| self.id.clone())
    }

    async fn send<Q: Request>(&self, request: impl FnOnce(String) -> Q) -> Result<Q::Reply> {
        self.client.call(&self.id, request(self.checked_id()?)).send().await
    }

    /// Its state and settings.
    ///
    /// # Errors
    /// `NotFound` once it is deleted.
    pub async fn get(&self) -> Result<MachineInfo> {
        let look = || self.send(|vm_id| pb::GetVmRequest { vm_id });
        let looks = SECOND_LOOKS.with_max_times(self.second_looks);
        look.retry(looks).when(|it| it.kind() == ErrorKind::NotFound).await.map(MachineInfo::read)
    }

    state_changes! {
        /// Boots a stopped machine.
        start: StartVmRequest, "`Conflict` unless it is stopped.";
        /// Shuts it down, keeping only its disk.
        stop: StopVmRequest, "`Conflict` if it is asleep or stopped.";
        /// Freezes it with its processes.
        suspend: SuspendVmRequest, "`Conflict` unless it is running.";
        /// Undoes [`suspend`](Self::suspend).
        resume: ResumeVmRequest, "`Conflict` unless it is suspended, as when it woke by itself.";
        /// Freezes it and writes its memory to disk.
        hibernate: HibernateVmRequest, "`Conflict` if it is stopped.";
        /// Undoes [`hibernate`](Self::hibernate).
        wake: WakeVmRequest, "`Conflict` unless it is hibernated, as when it woke by itself.";
        /// Starts deleting it.
        delete: DestroyVmRequest, "`NotFound` if it is gone already.";
    }

    /// Boots it again, which also updates boxd's agent in it.
    ///
    /// # Errors
    /// `Conflict` unless it is running.
    pub async fn reboot(&self) -> Result<()> {
        let request = pb::RebootVmRequest { vm_id: self.checked_id()? };
        self.client.call(&self.id, request).once().send().await.map(drop)
    }

    /// Waits until it is running and has run a command.
    ///
    /// `stopped` does not end the wait, since it may be stale just after a start.
    ///
    /// # Errors
    /// `Failed` if it broke, and `TimedOut` after `timeout`.
    pub async fn wait_until_ready(&self, timeout: Duration) -> Result<MachineInfo> {
        self.watch("ready", timeout, |info| async move {
            match info.state {
                State::Running => self.output(&Exec::new(["true"]), &[]).await.map(|_| Some(info)),
                State::Failed => Err(self.broken()),
                _ => Ok(None),
            }
        })
        .await
    }

    pub(crate) fn broken(&self) -> Error {
        let message = format!("machine {:?} has failed; delete it and make another", self.id);
        Error::new(ErrorKind::Failed, message)
    }

    /// Looks at the machine until `step` gives a value. A conflict means that the state moved
    /// under the step, so it is outwaited like a transient failure.
    pub(crate) async fn watch<T, F: Future<Output = Result<Option<T>>>>(
        &self,
        goal: &str,
        timeout: Duration,
        step: impl Fn(MachineInfo) -> F,
    ) -> Result<T> {
        let goal = format!("machine {:?} was not {goal}", self.id);
        let step = &step;
        poll(&goal, timeout, || async move {
            let info = self.get().await?;
            let waiting = Error::new(ErrorKind::Conflict, format!("it is {}", info.state));
            step(info).await?.ok_or(waiting)
        })
        .await
    }

    /// Replaces its labels.
    ///
    /// # Errors
    /// `InvalidInput` for a label that boxd refuses.
    pub async fn set_labels(&self, labels: &Labels) -> Result<()> {
        check::labels(labels)?;
        let request = |vm| pb::UpdateVmLabelsRequest { vm, set: labels.clone(), replace_all: true };
        self.send(request).await.map(drop)
    }

    /// Has boxd delete it this long from now, in any state; `None` clears the timer.
    ///
    /// # Errors
    /// `InvalidInput` for less than a second. Timers are rounded down to seconds.
    pub async fn set_delete_after(&self, after: Option<Duration>) -> Result<()> {
        let delete_after_secs = check::timer(after)?.into();
        self.send(|vm_id| pb::SetDeleteAfterRequest { vm_id, delete_after_secs }).await.map(drop)
    }

    /// Suspends it once its network has been quiet this long; `None` is never.
    ///
    /// # Errors
    /// `InvalidInput` for less than a second.
    pub async fn set_auto_suspend(&self, after: Option<Duration>) -> Result<()> {
        let timeout_secs = check::timer(after)?;
        self.send(|vm_id| pb::SetAutoSuspendTimeoutRequest { vm_id, timeout_secs }).await.map(drop)
    }

    /// Hibernates it once its network has been quiet this long; `None` is never.
    ///
    /// # Errors
    /// `InvalidInput` for less than a second.
    pub async fn set_auto_hibernate(&self, after: Option<Duration>) -> Result<()> {
        let timeout_secs = check::timer(after)?;
        let request = |vm_id| pb::SetAutoHibernateTimeoutRequest { vm_id, timeout_secs };
        self.send(request).await.map(drop)
    }

    /// Replaces its egress list. The change takes about a second to apply.
    ///
    /// # Errors
    /// `InvalidInput` for an entry that boxd refuses.
    pub async fn set_egress(&self, egress: &Egress) -> Result<()> {
        let entries = egress.entries()?;
        self.send(|vm| pb::SetVmEgressAllowRequest { vm, entries }).await.map(drop)
    }

    /// Replaces its networks, and gives those now in effect. With none, an isolated machine has no
    /// peers, and any other is on the org's default network.
    ///
    /// # Errors
    /// `NotFound` if it is gone.
    pub async fn set_networks(&self, networks: Vec<String>) -> Result<Vec<String>> {
        Ok(self.send(|vm_id| pb::SetVmNetworksRequest { vm_id, networks }).await?.networks)
    }
}

/// Repeats `step` through conflicts and transient failures. `missed` starts the timeout's message.
pub(crate) async fn poll<T, F: Future<Output = Result<T>>>(
    missed: &str,
    timeout: Duration,
    step: impl Fn() -> F,
) -> Result<T> {
    let mut last = Error::new(ErrorKind::TimedOut, "boxd did not answer");
    let wait = async {
        let mut pause = Duration::from_millis(100);
        loop {
            match step().await {
                Err(error) if error.is_transient() || error.kind() == ErrorKind::Conflict => {
                    last = error;
                }
                Err(error) if error.kind() == ErrorKind::RateLimited => {
                    last = error;
                    sleep(Duration::from_secs(2)).await;
                }
                done => return done,
            }
            sleep(pause).await;
            pause = Duration::from_millis(500).min(pause * 2);
        }
    };
    let done = tokio::time::timeout(timeout, wait).await;
    done.unwrap_or_else(|_| {
        Err(last.context(ErrorKind::TimedOut, &format!("{missed} in {timeout:?}: ")))
    })
}

#[cfg(test)]
mod tests {
    use super::State;

    #[test]
    fn a_state_reads_its_aliases_and_keeps_an_unknown_word() {
        for (word, shown) in [("standby", "suspended"), ("destroyed", "destroying"), ("new", "new")]
        {
            let state: State = word.parse().unwrap();
            assert_eq!(state.to_string(), shown);
            assert_eq!(serde_json::json!(state), shown);
        }
    }
}
