//! A gateway as a back end for leases.

mod approvals;
mod create;
mod egress;
mod preflight;
mod rules;

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use futures::TryStreamExt;
use futures::future::BoxFuture;
use sandlease_sandbox_core::approvals::Approvals;
use sandlease_sandbox_core::durable::{DurableExec, EntryPoint, Transport};
use sandlease_sandbox_core::{
    Access, Attachment, Capabilities, Command, Ending, Error, ErrorKind, Execution, Input, Labels,
    NameRule, NewSandbox, Output, Persistence, Place, Result, Route, Sandbox, SandboxName,
    SandboxProvider, Spec, Status, remote,
};

use crate::{
    Client, ErrorKind as Cause, Exec, Gateway, Phase, SandboxInfo, TerminalEvent, TerminalInput,
    TerminalOutput,
};

const HOME: &str = "/sandbox";
const WORKSPACE: &str = "/sandbox/workspace";
/// The server makes the sandbox in the background, and may try the gateway more than once.
const CREATE_LAG: Duration = Duration::from_secs(120);
const DESCRIPTION: &str = "Made by sandlease";

/// Makes sandboxes on one gateway of a ShoreGuard server. It needs an operator's key.
///
/// A spec's service credentials are [OpenShell providers](crate::CredentialProvider).
/// ShoreGuard has no timer and cannot suspend: a parked sandbox keeps running, and an expired one
/// goes at the next sweep.
#[derive(Debug)]
pub struct ShoreGuardProvider {
    gateway: Gateway,
    capabilities: Capabilities,
    durable: DurableExec,
}

impl ShoreGuardProvider {
    /// A provider for the gateway of this name. It makes no request.
    pub fn new(client: Client, gateway: impl Into<String>) -> Self {
        let gateway = client.gateway(gateway);
        let place =
            Place::new("shoreguard", format!("{}, gateway {}", client.url(), gateway.name()));
        let mut capabilities = Capabilities::new(place, NameRule::SHOREGUARD);
        capabilities.confines = true;
        capabilities.relabels = true;
        capabilities.images = true;
        capabilities.gpu = true;
        capabilities.service_credentials = true;
        capabilities.egress_rules = true;
        capabilities.private_hosts = true;
        capabilities.routes = true;
        capabilities.parking = Persistence::Processes;
        capabilities.create_lag = CREATE_LAG;
        let durable = DurableExec::new(Arc::new(gateway.clone()));
        Self { gateway, capabilities, durable }
    }

    fn describe(name: SandboxName, info: SandboxInfo) -> Sandbox {
        let mut sandbox = Sandbox::new(name, info.id, WORKSPACE, HOME);
        sandbox.labels = info.labels;
        sandbox.status = match info.phase {
            Phase::Deleting => Status::Deleting,
            Phase::Error => Status::Failed,
            Phase::Ready => Status::Running,
            Phase::Provisioning => Status::Starting,
            // Newer gateways can stop a sandbox, which the server shows as `unknown`.
            Phase::Other(_) => Status::Asleep,
        };
        sandbox
    }
}

/// The server acts by name, so each call first checks that the name still means this sandbox.
async fn find(gateway: &Gateway, sandbox: &Sandbox) -> Result<(crate::Sandbox, Phase)> {
    let remote = gateway.sandbox(sandbox.name.as_str());
    let is_it = |info: &SandboxInfo| info.id == sandbox.id && info.phase != Phase::Deleting;
    let info = remote::find(sandbox, remote.get().await, is_it)?;
    Ok((remote, info.phase))
}

async fn find_ready(gateway: &Gateway, sandbox: &Sandbox) -> Result<crate::Sandbox> {
    let (remote, phase) = find(gateway, sandbox).await?;
    let kind = match phase {
        Phase::Ready => return Ok(remote),
        Phase::Provisioning => ErrorKind::Unavailable,
        _ => ErrorKind::NotRunning,
    };
    let name = &sandbox.name;
    let message =
        format!("sandbox {name} is in phase {phase}, not ready; see its log in ShoreGuard");
    Err(Error::new(kind, message))
}

/// Whether the server never stored its labels and description, which it does in one step.
fn is_unmarked(info: &SandboxInfo) -> bool {
    info.labels.is_empty() && info.description.is_none()
}

#[async_trait]
impl SandboxProvider for ShoreGuardProvider {
    fn capabilities(&self) -> &Capabilities {
        &self.capabilities
    }

    async fn create(&self, new: &NewSandbox) -> Result<Sandbox> {
        self.check(&new.spec).await.map_err(Error::nothing_made)?;
        Ok(Self::describe(new.name.clone(), self.make(new).await?))
    }

    async fn check(&self, spec: &Spec) -> Result<()> {
        self.capabilities.check_spec(spec)?;
        preflight::check(&self.gateway, spec).await
    }

    async fn inspect(&self, name: &SandboxName) -> Result<Option<Sandbox>> {
        let found = self.gateway.sandbox(name.as_str()).get().await;
        let found = remote::found(preflight::look_up(&self.gateway, found))?;
        let Some(info) = found else { return Ok(None) };
        // Passed on as it is, a lease would take it for a stranger's and drop its only record.
        if is_unmarked(&info) && info.phase != Phase::Deleting {
            let message = format!(
                "sandbox {name} has no labels, as when ShoreGuard dies while making it, so its \
                 owner is unknown; if this lasts, delete it in ShoreGuard"
            );
            return Err(Error::new(ErrorKind::Unavailable, message));
        }
        Ok(Some(Self::describe(name.clone(), info)))
    }

    async fn list(&self, labels: &Labels) -> Result<Vec<Sandbox>> {
        let wanted = self.gateway.sandboxes().try_filter_map(|info| {
            let name = SandboxName::try_from(info.name.clone()).ok();
            let sandbox = name.map(|name| Self::describe(name, info));
            std::future::ready(Ok(sandbox.filter(|sandbox| sandbox.has_labels(labels))))
        });
        preflight::look_up(&self.gateway, wanted.try_collect().await)
    }

    async fn set_egress(&self, sandbox: &Sandbox, access: &Access) -> Result<()> {
        self.capabilities.check_access(access)?;
        let remote = find_ready(&self.gateway, sandbox).await?;
        egress::allow_only(&remote, access).await
    }

    async fn submit_egress(
        &self,
        sandbox: &Sandbox,
        access: &Access,
    ) -> Result<BoxFuture<'static, Result<()>>> {
        self.capabilities.check_access(access)?;
        let remote = find_ready(&self.gateway, sandbox).await?;
        let state = egress::submit(&remote, access).await?;
        Ok(Box::pin(async { Ok(egress::in_force(remote, state).await?) }))
    }

    async fn open_routes(&self, sandbox: &Sandbox, routes: &[Route]) -> Result<Attachment> {
        sandlease_gate::relay_routes(&self.durable, sandbox, routes).await
    }

    async fn exec(&self, sandbox: &Sandbox, command: Command) -> Result<Execution> {
        self.durable.exec(sandbox, command).await
    }

    async fn stop(&self, sandbox: &Sandbox) -> Result<()> {
        self.durable.end_processes(sandbox, EntryPoint::OldestProcess).await
    }

    async fn park(&self, sandbox: &Sandbox) -> Result<()> {
        self.durable.close(sandbox).await;
        find(&self.gateway, sandbox).await.map(drop)
    }

    async fn wake(&self, sandbox: &Sandbox) -> Result<Persistence> {
        find_ready(&self.gateway, sandbox).await?;
        Ok(Persistence::Processes)
    }

    async fn renew(&self, sandbox: &Sandbox, labels: &Labels, _: SystemTime) -> Result<()> {
        let (remote, _) = find(&self.gateway, sandbox).await?;
        Ok(remote.set_labels(labels).await.map(drop)?)
    }

    async fn destroy(&self, sandbox: &Sandbox) -> Result<()> {
        self.durable.forget(sandbox);
        delete(&self.gateway.sandbox(sandbox.name.as_str()), &sandbox.id).await.map(drop)
    }

    fn approvals(&self) -> Option<&dyn Approvals> {
        Some(self)
    }
}

/// Sees to it that the sandbox of this id is being deleted, and says whether it is gone.
async fn delete(remote: &crate::Sandbox, id: &str) -> Result<bool> {
    match remote::found(remote.get().await)?.filter(|info| info.id == id) {
        None => Ok(true),
        Some(info) if info.phase == Phase::Deleting => Ok(false),
        Some(_) => Ok(remote::found(remote.delete().await)?.is_none()),
    }
}

impl From<crate::Error> for Error {
    fn from(mut error: crate::Error) -> Self {
        let kind = match error.kind() {
            Cause::InvalidInput | Cause::UnknownGateway => ErrorKind::InvalidInput,
            Cause::Unauthenticated | Cause::Forbidden | Cause::Pinned => ErrorKind::Denied,
            Cause::NotFound => ErrorKind::NotFound,
            Cause::Protocol => ErrorKind::Setup,
            _ => ErrorKind::Unavailable,
        };
        Self::new(kind, error.take_message()).with_source(error)
    }
}

/// A terminal over a WebSocket, as the plain exec under durable commands.
#[async_trait]
impl Transport for Gateway {
    async fn open(&self, sandbox: &Sandbox, argv: &[&str]) -> Result<Execution> {
        let remote = find_ready(self, sandbox).await?;
        let (input, output) = remote.open_terminal(&Exec::new(argv.iter().copied())).await?;
        let read = |stdout, stderr| read(output, stdout, stderr);
        Ok(Execution::over_connection(|stdin| feed(stdin, input), read))
    }
}

async fn feed(mut stdin: Output, mut input: TerminalInput) {
    while let Some(bytes) = stdin.chunk().await
        && input.write(&bytes).await.is_ok()
    {}
}

async fn read(mut output: TerminalOutput, stdout: Input, stderr: Input) -> Ending {
    loop {
        match output.read().await {
            Ok(TerminalEvent::Output(bytes)) => drop(stdout.write(bytes).await),
            Ok(TerminalEvent::Exit(code)) => return Ending::Exited(code),
            Err(error) => {
                let _ = stderr.write(error.to_string()).await;
                return Ending::Lost;
            }
        }
    }
}
