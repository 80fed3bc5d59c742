use std::collections::BTreeMap;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::time::SystemTime;
use std::{fs, io};

use async_trait::async_trait;
use parking_lot::Mutex;

use crate::{
    Capabilities, Command, Error, ErrorKind, Execution, Labels, NameRule, NewSandbox, Persistence,
    Place, ProcessGroup, Result, Sandbox, SandboxName, SandboxProvider, Status, random_id, remote,
};

/// A provider for tests that keeps its sandboxes in memory and needs nothing installed.
///
/// Commands really run, **unconfined**, as this user, in a temporary folder per sandbox. So it
/// accepts only a [`Spec::unconfined`](crate::Spec::unconfined). A parked sandbox keeps its
/// processes. Dropping the provider ends them and removes the folders.
#[derive(Debug)]
pub struct MemoryProvider {
    capabilities: Capabilities,
    sandboxes: Mutex<BTreeMap<SandboxName, Entry>>,
}

#[derive(Debug)]
struct Entry {
    sandbox: Sandbox,
    survived: Persistence,
    groups: Vec<ProcessGroup>,
    /// Made at the first command, so that tests of lease logic never touch the disk.
    has_folder: bool,
}

impl Entry {
    fn folder(&self) -> &Path {
        Path::new(&self.sandbox.home).parent().unwrap_or(Path::new(&self.sandbox.home))
    }

    fn stop(&mut self) {
        self.groups.clear();
        self.survived = Persistence::Files;
    }

    fn sleep(&mut self) {
        if self.sandbox.status == Status::Running {
            self.sandbox.status = Status::Asleep;
        }
    }

    fn spawn(&mut self, command: &Command) -> io::Result<Execution> {
        if !self.has_folder {
            fs::DirBuilder::new().mode(0o700).create(self.folder())?;
            self.has_folder = true;
            fs::create_dir(&self.sandbox.workspace)?;
            fs::create_dir(&self.sandbox.home)?;
        }
        let (execution, group) = ProcessGroup::spawn(&self.sandbox, command)?;
        self.groups.push(group);
        Ok(execution)
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        self.stop();
        if self.has_folder {
            let _ = fs::remove_dir_all(self.folder());
        }
    }
}

impl MemoryProvider {
    /// A provider with no sandboxes. It accepts, and ignores, any image and up to 8 CPUs.
    pub fn new() -> Self {
        let mut capabilities = Capabilities::new(Place::new("memory", ""), NameRule::LOCAL);
        capabilities.parking = Persistence::Processes;
        capabilities.relabels = true;
        (capabilities.images, capabilities.forks) = (true, true);
        capabilities.cpu_counts = (1..=8).collect();
        Self { capabilities, sandboxes: Mutex::default() }
    }

    /// Changes what it says it can do, to play another provider.
    #[must_use]
    pub fn with_capabilities(mut self, change: impl FnOnce(&mut Capabilities)) -> Self {
        change(&mut self.capabilities);
        self
    }

    /// Breaks a sandbox for good, as a service's can break. Says whether there was one.
    pub fn fail(&self, name: &SandboxName) -> bool {
        let mut sandboxes = self.sandboxes.lock();
        let Some(entry) = sandboxes.get_mut(name) else { return false };
        entry.stop();
        entry.sandbox.status = Status::Failed;
        true
    }

    fn with<T>(&self, sandbox: &Sandbox, act: impl FnOnce(&mut Entry) -> T) -> Result<T> {
        let mut sandboxes = self.sandboxes.lock();
        let entry = sandboxes.get_mut(&sandbox.name).filter(|entry| entry.sandbox.id == sandbox.id);
        let gone = || Error::new(ErrorKind::NotFound, format!("sandbox {} is gone", sandbox.name));
        entry.map(act).ok_or_else(gone)
    }
}

impl Default for MemoryProvider {
    fn default() -> Self {
        Self::new()
    }
}

#[async_trait]
impl SandboxProvider for MemoryProvider {
    fn capabilities(&self) -> &Capabilities {
        &self.capabilities
    }

    async fn create(&self, new: &NewSandbox) -> Result<Sandbox> {
        self.capabilities.check_spec(&new.spec)?;
        let mut sandboxes = self.sandboxes.lock();
        if sandboxes.contains_key(&new.name) {
            return Err(remote::taken(&new.name).nothing_made());
        }
        let id = random_id()?;
        let folder = format!("/tmp/sandlease-memory-{id}");
        let (workspace, home) = (format!("{folder}/workspace"), format!("{folder}/home"));
        let mut sandbox = Sandbox::new(new.name.clone(), id, workspace, home);
        sandbox.labels = new.labels.clone();
        let origin = new.fork_of.as_ref().and_then(|it| sandboxes.get(&it.name));
        let origin = origin.filter(|it| it.has_folder).map(Entry::folder);
        let mut copy = std::process::Command::new("cp");
        let copied = origin.map(|origin| copy.arg("-a").args([origin, folder.as_ref()]).status());
        let entry = Entry {
            sandbox: sandbox.clone(),
            survived: Persistence::Processes,
            groups: Vec::new(),
            has_folder: copied.is_some(),
        };
        if copied.is_some_and(|it| !it.is_ok_and(|it| it.success())) {
            let message = "cannot copy the snapshot; check the free space in /tmp";
            return Err(Error::new(ErrorKind::Storage, message).nothing_made());
        }
        sandboxes.insert(new.name.clone(), entry);
        Ok(sandbox)
    }

    async fn inspect(&self, name: &SandboxName) -> Result<Option<Sandbox>> {
        Ok(self.sandboxes.lock().get(name).map(|entry| entry.sandbox.clone()))
    }

    async fn list(&self, labels: &Labels) -> Result<Vec<Sandbox>> {
        let sandboxes = self.sandboxes.lock();
        let all = sandboxes.values().map(|entry| &entry.sandbox);
        Ok(all.filter(|sandbox| sandbox.has_labels(labels)).cloned().collect())
    }

    async fn exec(&self, sandbox: &Sandbox, command: Command) -> Result<Execution> {
        command.check()?;
        self.with(sandbox, |entry| {
            if entry.sandbox.status != Status::Running {
                let message = format!("sandbox {} is not running; wake it", sandbox.name);
                return Err(Error::new(ErrorKind::NotRunning, message));
            }
            entry.spawn(&command).map_err(|error| {
                Error::new(ErrorKind::Unavailable, "cannot start a process").with_source(error)
            })
        })?
    }

    async fn stop(&self, sandbox: &Sandbox) -> Result<()> {
        self.with(sandbox, |entry| {
            entry.stop();
            entry.sleep();
        })
    }

    async fn snapshot(&self, sandbox: &Sandbox) -> Result<u64> {
        if !self.capabilities.forks {
            return Err(self.capabilities.no_forks());
        }
        // Each counts as one byte, so that a test can reach a limit.
        self.with(sandbox, |_| 1)
    }

    async fn park(&self, sandbox: &Sandbox) -> Result<()> {
        self.with(sandbox, Entry::sleep)
    }

    async fn wake(&self, sandbox: &Sandbox) -> Result<Persistence> {
        self.with(sandbox, |entry| {
            if entry.sandbox.status == Status::Failed {
                let message = format!("sandbox {} has failed; make a new one", sandbox.name);
                return Err(Error::new(ErrorKind::NotRunning, message));
            }
            entry.sandbox.status = Status::Running;
            Ok(std::mem::replace(&mut entry.survived, Persistence::Processes))
        })?
    }

    async fn renew(&self, sandbox: &Sandbox, labels: &Labels, _: SystemTime) -> Result<()> {
        self.with(sandbox, |entry| {
            if self.capabilities.relabels {
                entry.sandbox.labels = labels.clone();
            }
        })
    }

    async fn destroy(&self, sandbox: &Sandbox) -> Result<()> {
        let mut sandboxes = self.sandboxes.lock();
        if sandboxes.get(&sandbox.name).is_some_and(|entry| entry.sandbox.id == sandbox.id) {
            sandboxes.remove(&sandbox.name);
        }
        Ok(())
    }
}
