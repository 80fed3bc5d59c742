#![doc = include_str!("../README.md")]

mod builder;
mod create;
mod engine;
mod links;
mod snapshot;

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::time::Duration;

use bollard::query_parameters::{ListContainersOptions, StopContainerOptions};
pub use builder::{DockerBuilder, find_host};
use engine::{Engine, describe};
use sandlease_gate::Relay;
use sandlease_sandbox_core::remote::found;
use sandlease_sandbox_core::{
    Access, Attachment, Capabilities, Command, Error, ErrorKind, Execution, Labels, NewSandbox,
    Persistence, Result, Route, Sandbox, SandboxName, SandboxProvider, Spec, Status, async_trait,
};

const HOME: &str = "/sandbox";
const WORKSPACE: &str = "/sandbox/workspace";
/// Where the host's programs show. It comes last in `PATH`, so the image's own win.
const PROGRAMS: &str = "/opt/sandlease/bin";
const CREATE_LAG: Duration = Duration::from_secs(10);

/// Makes containers on one Docker or Podman engine. A spec must name an image that has bash, Perl,
/// git and the GNU tools. A parked container is stopped.
///
/// The engine has no timer, so a dead caller's container stays until the next sweep.
#[derive(Debug)]
pub struct DockerProvider {
    engine: Engine,
    capabilities: Capabilities,
    relay: Relay,
    programs: Vec<(String, PathBuf)>,
    progress: fn(&str),
}

#[async_trait]
impl SandboxProvider for DockerProvider {
    fn capabilities(&self) -> &Capabilities {
        &self.capabilities
    }

    async fn check(&self, spec: &Spec) -> Result<()> {
        self.capabilities.check_spec(spec)?;
        self.engine.answer(self.engine.docker.ping().await).map(drop)
    }

    async fn create(&self, new: &NewSandbox) -> Result<Sandbox> {
        self.make(new).await
    }

    async fn inspect(&self, name: &SandboxName) -> Result<Option<Sandbox>> {
        // The engine also takes the start of an id for a name.
        let container = found(self.engine.inspect(name.as_str()).await)?;
        match container.and_then(engine::sandbox_of).filter(|it| it.name == *name) {
            None => Ok(self.engine.image(name).await?.map(|image| image.sandbox)),
            container => Ok(container),
        }
    }

    async fn list(&self, labels: &Labels) -> Result<Vec<Sandbox>> {
        let ours = vec![engine::LABELS.to_owned()];
        let filters = Some(HashMap::from([("label".to_owned(), ours)]));
        let options = ListContainersOptions { all: true, filters, ..Default::default() };
        let listed = self.engine.answer(self.engine.docker.list_containers(Some(options)).await)?;
        let sandboxes = listed
            .into_iter()
            .filter_map(|it| describe(it.names?.first()?, it.id?, it.labels?, it.state?.as_ref()));
        // Snapshots come last, as they can go only after their forks.
        let (mut all, mut seen) = (Vec::from_iter(sandboxes), HashSet::new());
        all.extend(self.engine.snapshots().await?);
        all.retain(|sandbox| sandbox.has_labels(labels) && seen.insert(sandbox.id.clone()));
        Ok(all)
    }

    async fn exec(&self, sandbox: &Sandbox, command: Command) -> Result<Execution> {
        self.relay.exec(sandbox, command).await
    }

    async fn set_egress(&self, sandbox: &Sandbox, access: &Access) -> Result<()> {
        self.capabilities.check_access(access)?;
        self.relay.set_egress(sandbox, access).await
    }

    async fn open_routes(&self, sandbox: &Sandbox, routes: &[Route]) -> Result<Attachment> {
        self.relay.open_routes(sandbox, routes).await
    }

    async fn stop(&self, sandbox: &Sandbox) -> Result<()> {
        self.relay.forget(sandbox);
        let now = StopContainerOptions { t: Some(0), ..Default::default() };
        let Err(error) = self.engine.docker.stop_container(&sandbox.id, Some(now)).await else {
            return Ok(());
        };
        // Podman refuses while another caller is stopping it.
        match self.engine.status(sandbox).await? {
            Status::Running => Err(self.engine.error(error)),
            _ => Ok(()),
        }
    }

    async fn wake(&self, sandbox: &Sandbox) -> Result<Persistence> {
        self.engine.start(&sandbox.id).await.map(|()| Persistence::Files)
    }

    async fn destroy(&self, sandbox: &Sandbox) -> Result<()> {
        self.relay.forget(sandbox);
        self.engine.remove_container(sandbox).await?;
        self.engine.remove_image(sandbox).await
    }

    async fn snapshot(&self, sandbox: &Sandbox) -> Result<u64> {
        self.engine.commit(sandbox).await
    }

    async fn fingerprint(&self, spec: &Spec, _: Option<&Path>) -> Result<String> {
        let Some(name) = spec.image.as_deref().filter(|it| !it.is_empty()) else {
            return Ok(String::new());
        };
        let image = self.image(name).await?;
        let mut volumes = image.config.and_then(|it| it.volumes).into_iter().flatten();
        if volumes.any(|path| Path::new(&path).starts_with(HOME)) {
            let message = format!("a commit would leave out the volume that {name} has in {HOME}");
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        Ok(image.id.unwrap_or_default())
    }
}
