//! Making a machine: from boxd's image, or from a snapshot.

use std::mem::take;
use std::time::Duration;

use crate::wire::pb;
use crate::{Client, Egress, ErrorKind, Labels, MachineInfo, Result, check};

pub(crate) const CPU_COUNTS: [u32; 4] = [1, 2, 4, 8];
const GIB_PER_CPU: u32 = 4;

/// What [`Client::create`] makes. What is left unset is boxd's default, or is inherited.
#[derive(Clone, Debug, Default, derive_setters::Setters)]
#[setters(prefix = "with_", strip_option)]
#[must_use]
pub struct CreateMachine {
    #[setters(skip)]
    name: String,
    /// Restores this snapshot, with its size, labels and processes. `name@version` pins a version.
    #[setters(into)]
    snapshot: Option<String>,
    /// Its size: 1, 2, 4 or 8 CPUs, with 4 GiB for each. Not for a restore.
    vcpu: Option<u32>,
    /// Cuts it off, for good, from its peers and from boxd's credentials.
    #[setters(bool, rename = "isolated")]
    isolated: bool,
    /// Labels it, over any labels that it inherits.
    labels: Labels,
    /// What it may connect to from birth.
    egress: Option<Egress>,
    #[setters(skip)]
    secrets: Vec<String>,
    /// Has boxd delete it after this long, a second at least.
    delete_after: Option<Duration>,
    /// Suspends it once its network has been quiet this long; `None` is never.
    auto_suspend: Option<Option<Duration>>,
    /// Turns inbound SSH off.
    #[setters(bool, rename = "without_ssh")]
    no_ssh: bool,
}

impl CreateMachine {
    /// A machine from boxd's default image. The name becomes a public host name: up to 63
    /// lower-case letters, digits and inner hyphens.
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), ..Self::default() }
    }

    /// Gives it this [unattached](crate::SecretScope::Unattached) secret.
    pub fn with_secret(mut self, name: impl Into<String>) -> Self {
        self.secrets.push(name.into());
        self
    }

    /// Only a spec carries these two, and it may not be mixed with the fields that it repeats.
    fn needs_spec(&self) -> bool {
        self.egress.is_some() || !self.secrets.is_empty()
    }

    pub(crate) fn check(&self) -> Result<()> {
        check::machine_name(&self.name)?;
        check::labels(&self.labels)?;
        check::references("a secret's name", &self.secrets)?;
        self.egress.as_ref().map(Egress::entries).transpose()?;
        check::ensure(self.vcpu.is_none_or(|vcpu| CPU_COUNTS.contains(&vcpu)), || {
            format!("boxd has no machine of that size; ask for one of {CPU_COUNTS:?} CPUs")
        })?;
        let Some(snapshot) = &self.snapshot else { return Ok(()) };
        check::reference("a snapshot's name", snapshot)?;
        check::ensure(self.vcpu.is_none(), || {
            "a snapshot brings its own size; leave the CPU count out".to_owned()
        })
    }

    fn config(&self) -> Result<Option<pb::VmConfig>> {
        let vcpu = self.vcpu.filter(|_| !self.needs_spec()).unwrap_or_default();
        let idle = self.auto_suspend.map(check::timer).transpose()?;
        let config = pb::VmConfig {
            vcpu,
            memory_bytes: u64::from(vcpu * GIB_PER_CPU) << 30,
            srf: idle.map(|seconds| pb::SrfConfig { auto_suspend_timeout_secs: Some(seconds) }),
            network: self.no_ssh.then_some(pb::NetworkConfig { ssh: Some(false) }),
        };
        Ok(Some(config).filter(|config| *config != pb::VmConfig::default()))
    }
}

impl Client {
    /// Makes a machine, and returns once it is scheduled: see
    /// [`wait_until_ready`](crate::Machine::wait_until_ready).
    ///
    /// boxd has no idempotency key, so the request is never repeated. After `Unavailable`,
    /// `TimedOut` or a cancelled call, look the machine up by its name.
    ///
    /// # Errors
    /// `AlreadyExists` if the name is taken, `RateLimited` at the quota, `NotFound` without the
    /// snapshot, and `Conflict` while a snapshot is being fetched from storage.
    pub async fn create(&self, new: &CreateMachine) -> Result<MachineInfo> {
        let reply = self.send_create(new).await?;
        let timed = |vm: &pb::GetVmResponse| new.delete_after.is_none() || vm.delete_at_ms > 0;
        if let Some(vm) = reply.machine.filter(timed) {
            return Ok(MachineInfo::read(vm));
        }
        // An old server ignores the timer in the request, and does not describe the machine.
        let machine = self.machine(reply.vm_id);
        let finish = async {
            if new.delete_after.is_some() {
                machine.set_delete_after(new.delete_after).await?;
            }
            machine.get().await
        };
        let error = match finish.await {
            Ok(info) => return Ok(info),
            Err(error) => error,
        };
        let disposition =
            if machine.delete().await.is_ok() { "was deleted" } else { "may still exist" };
        let prefix = format!("machine {} could not be set up, and {disposition}: ", new.name);
        Err(error.context(ErrorKind::Unavailable, &prefix))
    }

    async fn send_create(&self, new: &CreateMachine) -> Result<pb::CreateVmResponse> {
        new.check()?;
        let (name, org, config) = (new.name.clone(), self.settings.org.clone(), new.config()?);
        let timer = new.delete_after.map(|after| check::timer(Some(after))).transpose()?;
        let delete_after_secs = timer.map(u64::from);
        let (mut spec, mut isolated, mut labels) = (None, new.isolated, new.labels.clone());
        if new.needs_spec() {
            let size = new.vcpu.map(|vcpu| format!("{vcpu}x{}", vcpu * GIB_PER_CPU));
            spec = Some(pb::MachineSpec {
                version: 1,
                size: size.unwrap_or_default(),
                labels: take(&mut labels),
                isolated: take(&mut isolated),
                egress: new.egress.as_ref().map(Egress::entries).transpose()?.unwrap_or_default(),
                secrets: new.secrets.clone(),
            });
        }
        match new.snapshot.clone() {
            None => {
                let restart_policy = "always".to_owned();
                let request = pb::CreateVmRequest {
                    name,
                    restart_policy,
                    config,
                    org,
                    isolated,
                    labels,
                    spec,
                    delete_after_secs,
                };
                self.call(&new.name, request).once().send().await
            }
            Some(snapshot) => {
                let request = pb::CreateVmFromSnapshotRequest {
                    snapshot,
                    name,
                    config,
                    org,
                    isolated,
                    labels,
                    spec,
                    delete_after_secs,
                };
                self.call(&new.name, request).once().send().await
            }
        }
    }
}
