mod bwrap;
mod caches;
mod error;
mod etc;
mod folder;
mod fork;
mod init;
mod layout;
mod limits;
mod mounts;
mod protocol;
mod running;
#[expect(unsafe_code, reason = "the one module with unsafe calls")]
mod sys;
mod user;

use std::collections::HashMap;
use std::fs;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use error::{blocking, control_error, not_running, storage_error};
use folder::Folder;
use layout::Layout;
use parking_lot::Mutex;
use running::Running;
use sandlease_gate::Gate;
use sandlease_sandbox_core::{
    Access, Attachment, Capabilities, Command, Error, ErrorKind, Execution, Labels, NameRule,
    NewSandbox, Persistence, Place, Result, Route, Sandbox, SandboxId, SandboxName,
    SandboxProvider, Spec, async_trait, remote,
};

use self::bwrap::{Arguments, Node, Nodes};
use self::protocol::{Confinement, PROXY_PORT};
use self::user::{AGENT, Mapping, User};
use crate::LocalBuilder;

/// The bubblewrap provider.
///
/// A sandbox runs only as long as the process and the provider that started it. Its files last
/// until it is destroyed.
#[derive(Debug)]
pub struct LocalProvider {
    capabilities: Capabilities,
    root: PathBuf,
    layout: Arc<Layout>,
    /// By sandbox id.
    running: Mutex<HashMap<SandboxId, Arc<Running>>>,
}

impl LocalProvider {
    pub(crate) fn open(builder: LocalBuilder) -> Result<Self> {
        builder.limits.check()?;
        let mounts = mounts::check(&builder.mounts, &builder.folder)?;
        let made = fs::DirBuilder::new().recursive(true).mode(0o700).create(&builder.folder);
        let root = made.and_then(|()| builder.folder.canonicalize());
        let root = root.map_err(|error| storage_error(&builder.folder, error))?;
        let location = builder.location.clone().unwrap_or_else(|| root.to_string_lossy().into());
        let place = Place::new("local", location);
        let mut capabilities = Capabilities::new(place, NameRule::LOCAL);
        capabilities.confines = true;
        (capabilities.relabels, capabilities.forks) = (true, true);
        (capabilities.egress_rules, capabilities.asks, capabilities.routes) = (true, true, true);
        let layout = Arc::new(Layout::new(LocalBuilder { mounts, ..builder }, &root)?);
        capabilities.limits = Some(layout.enforcer.to_string());
        capabilities.limit_values = layout.settings.limits;
        capabilities.limit_values.memory = Some(layout.enforcer.memory);
        Ok(Self { capabilities, root, layout, running: Mutex::default() })
    }

    /// The sandbox's folder, unless its name has passed to another.
    async fn own_folder(&self, sandbox: &Sandbox) -> Result<Folder> {
        let (folder, sandbox) = (Folder::new(&self.root, &sandbox.name), sandbox.clone());
        blocking(move || sandbox.check_is(folder.read()?).map(|()| folder)).await
    }

    fn alive(&self, sandbox: &Sandbox) -> Option<Arc<Running>> {
        self.running.lock().get(&sandbox.id).filter(|it| it.is_alive()).cloned()
    }

    async fn running(&self, sandbox: &Sandbox) -> Result<Arc<Running>> {
        if let Some(running) = self.alive(sandbox) {
            return Ok(running);
        }
        self.own_folder(sandbox).await?;
        Err(not_running(&sandbox.name))
    }

    async fn start(&self, folder: &Folder, id: &str) -> Result<()> {
        let running = Running::start(self.layout.clone(), folder.clone()).await?;
        self.running.lock().insert(id.into(), Arc::new(running));
        Ok(())
    }

    async fn end_processes(&self, sandbox: &Sandbox) -> Result<Folder> {
        let running = self.running.lock().remove(&sandbox.id);
        let folder = self.own_folder(sandbox).await?;
        folder.stop().await?;
        if let Some(running) = running {
            running.gone().await;
            return Ok(folder);
        }
        // A process that was killed could not remove its own.
        blocking(move || {
            limits::remove_cgroups(&folder.path);
            Ok(folder)
        })
        .await
    }
}

#[async_trait]
impl SandboxProvider for LocalProvider {
    fn capabilities(&self) -> &Capabilities {
        &self.capabilities
    }

    async fn create(&self, new: &NewSandbox) -> Result<Sandbox> {
        self.capabilities.check_spec(&new.spec)?;
        let folder = Folder::new(&self.root, &new.name);
        let (made, layout, new) = (folder.clone(), self.layout.clone(), new.clone());
        let mut snapshot = match &new.fork_of {
            Some(snapshot) => Some(self.own_folder(snapshot).await.map_err(Error::nothing_made)?),
            None => None,
        };
        let lower = snapshot.take_if(|it| it.takes_overlays()).map(|it| it.name);
        let sandbox = blocking(move || made.create(&new, &layout, lower)).await?;
        let start = async {
            if let Some((folder, snapshot)) = Some(folder.clone()).zip(snapshot) {
                blocking(move || folder.copy_from(&snapshot)).await?;
            }
            self.start(&folder, &sandbox.id).await
        };
        if let Err(error) = start.await {
            let _ = self.destroy(&sandbox).await;
            return Err(error);
        }
        Ok(sandbox)
    }

    async fn inspect(&self, name: &SandboxName) -> Result<Option<Sandbox>> {
        let (folder, root) = (Folder::new(&self.root, name), self.root.clone());
        let read = blocking(move || match folder.read()? {
            // If the whole folder has moved, the sandbox has gone with it and is not lost.
            None if !root.exists() => {
                let message =
                    format!("{} was moved or deleted while in use; move it back", root.display());
                Err(Error::new(ErrorKind::Storage, message))
            }
            None => {
                folder.remove_if_empty();
                Ok(None)
            }
            found => Ok(found),
        });
        let Some(mut found) = read.await? else { return Ok(None) };
        let running = self.running.lock().get(&found.id).cloned();
        if let Some(running) = running {
            // Afresh, since a command can pass a limit and end between two checks.
            found.exceeded = blocking(move || Ok(running.watchdog.check())).await?;
        }
        Ok(Some(found))
    }

    async fn list(&self, labels: &Labels) -> Result<Vec<Sandbox>> {
        let (root, labels) = (self.root.clone(), labels.clone());
        blocking(move || {
            let mut found = Vec::new();
            for entry in fs::read_dir(&root).map_err(|error| storage_error(&root, error))? {
                let entry = entry.map_err(|error| storage_error(&root, error))?;
                let Ok(name) = entry.file_name().to_string_lossy().parse() else { continue };
                found.extend(Folder::new(&root, &name).read()?.filter(|it| it.has_labels(&labels)));
            }
            Ok(found)
        })
        .await
    }

    async fn set_egress(&self, sandbox: &Sandbox, access: &Access) -> Result<()> {
        self.capabilities.check_access(access)?;
        let gate = Gate::on(self.layout.settings.network.clone());
        let served = self.running(sandbox).await?.serve_proxy(gate, access).await;
        served.map_err(|error| control_error(&sandbox.name, error))
    }

    async fn open_routes(&self, sandbox: &Sandbox, routes: &[Route]) -> Result<Attachment> {
        let (running, mut gate) = (self.running(sandbox).await?, Gate::new());
        for route in routes {
            let listener = running.listen(route.forwarded_port.unwrap_or(0)).await;
            let served = listener.and_then(|it| gate.serve_route(it, route.clone()));
            served.map_err(|error| control_error(&sandbox.name, error))?;
        }
        Ok(Attachment::new(gate.env().clone(), gate))
    }

    async fn exec(&self, sandbox: &Sandbox, command: Command) -> Result<Execution> {
        command.check()?;
        let started = self.running(sandbox).await?.exec(command).await;
        started.map_err(|error| control_error(&sandbox.name, error))
    }

    async fn stop(&self, sandbox: &Sandbox) -> Result<()> {
        self.end_processes(sandbox).await.map(drop)
    }

    async fn wake(&self, sandbox: &Sandbox) -> Result<Persistence> {
        let folder = self.own_folder(sandbox).await?;
        if self.alive(sandbox).is_some() && folder.is_running() {
            return Ok(Persistence::Processes);
        }
        self.start(&folder, &sandbox.id).await?;
        Ok(Persistence::Files)
    }

    async fn renew(&self, sandbox: &Sandbox, labels: &Labels, _: SystemTime) -> Result<()> {
        let (folder, labels) = (self.own_folder(sandbox).await?, labels.clone());
        blocking(move || folder.relabel(labels)).await
    }

    async fn snapshot(&self, sandbox: &Sandbox) -> Result<u64> {
        let (folder, layout) = (self.end_processes(sandbox).await?, self.layout.clone());
        blocking(move || folder.freeze(layout.bwrap())).await
    }

    async fn fingerprint(&self, _: &Spec, source: Option<&Path>) -> Result<String> {
        let (layout, source) = (self.layout.clone(), source.map(Path::to_owned));
        blocking(move || Ok(layout.fingerprint(source.as_deref()))).await
    }

    async fn destroy(&self, sandbox: &Sandbox) -> Result<()> {
        let Some(folder) = remote::found(self.end_processes(sandbox).await)? else { return Ok(()) };
        blocking(move || folder.remove()).await
    }
}
