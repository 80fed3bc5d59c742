//! boxd as a back end for leases.

mod create;
mod egress;
mod find;
mod power;
mod timer;

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use async_trait::async_trait;
use sandlease_sandbox_core::durable::DurableExec;
use sandlease_sandbox_core::{
    Access, Attachment, Capabilities, Command, Error, ErrorKind, Execution, Labels, NameRule,
    NewSandbox, Persistence, Place, Result, Route, Sandbox, SandboxName, SandboxProvider, Status,
    remote,
};

use self::find::Finder;
use crate::create::CPU_COUNTS;
use crate::{Client, ErrorKind as Cause, MachineInfo, State, check};

const HOME: &str = "/home/boxd";
const WORKSPACE: &str = "/home/boxd/workspace";

/// Makes isolated machines in the client's region, which delete themselves unless renewed.
///
/// A spec's `image` names a snapshot and its `cpus` a size; it may not have both. boxd's egress
/// list has no ports, so **a rule opens its host on every port**.
#[derive(Debug)]
pub struct BoxdProvider {
    capabilities: Capabilities,
    durable: DurableExec,
    finder: Finder,
}

impl BoxdProvider {
    /// A provider for the client's endpoint and org. It makes no request.
    pub fn new(client: Client) -> Self {
        let org = client.org().map(|org| format!(", org {org}")).unwrap_or_default();
        let place = Place::new("boxd", format!("{}{org}", client.url()));
        let mut capabilities = Capabilities::new(place, NameRule::BOXD);
        capabilities.confines = true;
        capabilities.relabels = true;
        capabilities.images = true;
        capabilities.cpu_counts = CPU_COUNTS.to_vec();
        capabilities.egress_rules = true;
        capabilities.routes = true;
        capabilities.parking = Persistence::Processes;
        // The server is told each request's deadline, and may take a while to act on it.
        capabilities.create_lag = client.settings.timeout + Duration::from_secs(30);
        let finder = Finder { client, born: Arc::default() };
        let durable = DurableExec::new(Arc::new(finder.clone()));
        Self { capabilities, durable, finder }
    }

    async fn set_times(
        &self,
        sandbox: &Sandbox,
        labels: &Labels,
        stop_at: Option<SystemTime>,
        deadline: SystemTime,
    ) -> Result<()> {
        check::labels(labels)?;
        let (machine, info) = self.finder.find(sandbox).await?;
        timer::set(&machine, deadline).await?;
        machine.set_labels(labels).await?;
        if power::has_alarm(&info) || (stop_at.is_some() && power::is_on(&info)) {
            let after = stop_at.map(|at| at.duration_since(SystemTime::now()).unwrap_or_default());
            power::set_alarm(&machine, after).await?;
        }
        Ok(())
    }
}

fn describe(name: SandboxName, info: MachineInfo) -> Sandbox {
    let mut sandbox = Sandbox::new(name, info.id, WORKSPACE, HOME);
    sandbox.labels = own_labels(info.labels);
    sandbox.status = status(&info.state);
    sandbox
}

fn status(state: &State) -> Status {
    match state {
        State::Running => Status::Running,
        State::Suspended | State::Hibernated | State::Stopping | State::Stopped => Status::Asleep,
        State::Failed => Status::Failed,
        State::Destroying => Status::Deleting,
        State::Pending | State::Starting | State::Migrating | State::Other(_) => Status::Starting,
    }
}

fn own_labels(mut labels: Labels) -> Labels {
    labels.retain(|key, _| !key.starts_with(check::RESERVED_LABELS));
    labels
}

/// boxd takes a name wherever it takes an id, so a match on one alone could be a stranger.
fn is_same(info: &MachineInfo, sandbox: &Sandbox) -> bool {
    info.id == sandbox.id && info.name == sandbox.name.as_str()
}

#[async_trait]
impl SandboxProvider for BoxdProvider {
    fn capabilities(&self) -> &Capabilities {
        &self.capabilities
    }

    async fn create(&self, new: &NewSandbox) -> Result<Sandbox> {
        self.capabilities.check_spec(&new.spec)?;
        let mut sandbox = describe(new.name.clone(), create::make(&self.finder.client, new).await?);
        (sandbox.status, sandbox.labels) = (Status::Running, new.labels.clone());
        self.finder.young().insert(new.name.clone(), Instant::now());
        Ok(sandbox)
    }

    async fn inspect(&self, name: &SandboxName) -> Result<Option<Sandbox>> {
        let found = remote::found(self.finder.machine(name, name.as_str()).get().await)?;
        Ok(found.filter(|info| info.name == name.as_str()).map(|info| describe(name.clone(), info)))
    }

    async fn list(&self, labels: &Labels) -> Result<Vec<Sandbox>> {
        let listed = self.finder.client.machines(labels).await?;
        let named = |info: MachineInfo| Some(describe(info.name.clone().try_into().ok()?, info));
        Ok(listed.into_iter().filter_map(named).collect())
    }

    async fn set_egress(&self, sandbox: &Sandbox, access: &Access) -> Result<()> {
        self.capabilities.check_access(access)?;
        let wanted = egress::of_rules(&access.allowed_hosts)?;
        let (machine, info) = self.finder.find(sandbox).await?;
        Ok(egress::enforce(&machine, &info, &wanted).await?)
    }

    async fn open_routes(&self, sandbox: &Sandbox, routes: &[Route]) -> Result<Attachment> {
        sandlease_gate::relay_routes(&self.durable, sandbox, routes).await
    }

    async fn exec(&self, sandbox: &Sandbox, command: Command) -> Result<Execution> {
        self.durable.exec(sandbox, command).await
    }

    async fn stop(&self, sandbox: &Sandbox) -> Result<()> {
        self.durable.forget(sandbox);
        Ok(power::stop(&self.finder.find(sandbox).await?.0).await?)
    }

    async fn park(&self, sandbox: &Sandbox) -> Result<()> {
        self.durable.close(sandbox).await;
        Ok(power::park(&self.finder.find(sandbox).await?.0).await?)
    }

    async fn wake(&self, sandbox: &Sandbox) -> Result<Persistence> {
        Ok(power::wake(&self.finder.find(sandbox).await?.0).await?)
    }

    async fn renew(&self, sandbox: &Sandbox, labels: &Labels, deadline: SystemTime) -> Result<()> {
        self.set_times(sandbox, labels, None, deadline).await
    }

    async fn renew_keeping(
        &self,
        sandbox: &Sandbox,
        labels: &Labels,
        stop_at: SystemTime,
        deadline: SystemTime,
    ) -> Result<()> {
        self.set_times(sandbox, labels, Some(stop_at), deadline).await
    }

    async fn destroy(&self, sandbox: &Sandbox) -> Result<()> {
        self.durable.forget(sandbox);
        let machine = self.finder.machine(&sandbox.name, &sandbox.id);
        let found = remote::found(machine.get().await)?;
        if found.is_some_and(|info| is_same(&info, sandbox)) {
            power::delete(&machine).await?;
            self.finder.young().remove(&sandbox.name);
        }
        Ok(())
    }
}

impl From<crate::Error> for Error {
    fn from(mut error: crate::Error) -> Self {
        let kind = match error.kind() {
            Cause::InvalidInput => ErrorKind::InvalidInput,
            Cause::Unauthenticated | Cause::Forbidden => ErrorKind::Denied,
            Cause::NotFound => ErrorKind::NotFound,
            Cause::AlreadyExists => ErrorKind::AlreadyExists,
            Cause::Unsupported => ErrorKind::Unsupported,
            Cause::Failed => ErrorKind::NotRunning,
            Cause::Protocol => ErrorKind::Setup,
            Cause::TooLarge => ErrorKind::TooLarge,
            _ => ErrorKind::Unavailable,
        };
        Self::new(kind, error.take_message()).with_source(error)
    }
}
