//! A provider of one's own, under the conformance suite. Its sandboxes are plain temporary folders
//! and it confines nothing, so it says so and callers must accept that.
//!
//! `cargo run --example own_provider`
#![allow(clippy::print_stdout)]

use std::collections::HashMap;
use std::io;
use std::process::ExitCode;
use std::sync::Arc;

use sandlease::sandbox::{
    Capabilities, Command, Error, ErrorKind, Execution, Labels, NameRule, NewSandbox, Place,
    ProcessGroup, Result, Sandbox, SandboxName, SandboxProvider, Spec, async_trait, conformance,
    random_id,
};
use tempfile::TempDir;
use tokio::sync::Mutex;

#[derive(Debug)]
struct Folders {
    capabilities: Capabilities,
    sandboxes: Mutex<HashMap<SandboxName, Folder>>,
}

#[derive(Debug)]
struct Folder {
    sandbox: Sandbox,
    groups: Vec<ProcessGroup>,
    _files: [TempDir; 2],
}

fn unavailable(error: io::Error) -> Error {
    Error::new(ErrorKind::Unavailable, error.to_string())
}

impl Folders {
    /// A name can be taken again, so the id must match too.
    async fn with<T>(&self, sandbox: &Sandbox, act: impl FnOnce(&mut Folder) -> T) -> Result<T> {
        let mut all = self.sandboxes.lock().await;
        let found = all.get_mut(&sandbox.name).filter(|it| it.sandbox.id == sandbox.id);
        found.map(act).ok_or_else(|| Error::new(ErrorKind::NotFound, "no such sandbox"))
    }
}

#[async_trait]
impl SandboxProvider for Folders {
    fn capabilities(&self) -> &Capabilities {
        &self.capabilities
    }

    async fn create(&self, new: &NewSandbox) -> Result<Sandbox> {
        self.capabilities.check_spec(&new.spec)?;
        let mut all = self.sandboxes.lock().await;
        if all.contains_key(&new.name) {
            return Err(Error::new(ErrorKind::AlreadyExists, "the name is taken").nothing_made());
        }
        let files = [TempDir::new().map_err(unavailable)?, TempDir::new().map_err(unavailable)?];
        let [workspace, home] = files.each_ref().map(|folder| folder.path().to_string_lossy());
        let mut sandbox = Sandbox::new(new.name.clone(), random_id()?, workspace, home);
        sandbox.labels = new.labels.clone();
        all.insert(
            new.name.clone(),
            Folder { sandbox: sandbox.clone(), groups: Vec::new(), _files: files },
        );
        Ok(sandbox)
    }

    async fn inspect(&self, name: &SandboxName) -> Result<Option<Sandbox>> {
        Ok(self.sandboxes.lock().await.get(name).map(|folder| folder.sandbox.clone()))
    }

    async fn list(&self, labels: &Labels) -> Result<Vec<Sandbox>> {
        let all = self.sandboxes.lock().await;
        Ok(all.values().map(|it| it.sandbox.clone()).filter(|it| it.has_labels(labels)).collect())
    }

    async fn exec(&self, sandbox: &Sandbox, command: Command) -> Result<Execution> {
        command.check()?;
        let start = |folder: &mut Folder| {
            let (execution, group) = ProcessGroup::spawn(&folder.sandbox, &command)?;
            folder.groups.push(group);
            Ok(execution)
        };
        self.with(sandbox, start).await?.map_err(unavailable)
    }

    async fn stop(&self, sandbox: &Sandbox) -> Result<()> {
        self.with(sandbox, |folder| folder.groups.clear()).await
    }

    async fn destroy(&self, sandbox: &Sandbox) -> Result<()> {
        if self.stop(sandbox).await.is_ok() {
            self.sandboxes.lock().await.remove(&sandbox.name);
        }
        Ok(())
    }
}

#[tokio::main]
async fn main() -> ExitCode {
    let capabilities = Capabilities::new(Place::new("folders", ""), NameRule::LOCAL);
    let provider = Arc::new(Folders { capabilities, sandboxes: Mutex::default() });
    let report = conformance::run(provider, Spec::default().unconfined()).await;
    println!("{report}");
    if report.passed() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

#[test]
fn passes_the_conformance_suite() {
    assert_eq!(main(), ExitCode::SUCCESS);
}
