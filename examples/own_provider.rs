//! A provider of one's own, under the conformance suite. Its sandboxes are plain temporary folders
//! and it confines nothing, so it says so and callers must accept that.
//!
//! `cargo run --example own_provider`
#![allow(clippy::print_stdout)]

use std::{
    collections::HashMap,
    io,
    os::unix::process::{CommandExt, ExitStatusExt},
    process::{self, ExitCode, Stdio},
    sync::Arc,
};

use rustix::process::{Pid, kill_process_group};
use sandlease::sandbox::{
    Capabilities, Command, Ending, Error, ErrorKind, Execution, Labels, NameRule, NewSandbox,
    Place, Result, Sandbox, SandboxName, SandboxProvider, Signal, Spec, async_trait, conformance,
    random_id,
};
use tempfile::TempDir;
use tokio::{sync::Mutex, task::spawn_blocking};

#[derive(Debug)]
struct Folders {
    capabilities: Capabilities,
    sandboxes: Mutex<HashMap<SandboxName, Folder>>,
}

#[derive(Debug)]
struct Folder {
    sandbox: Sandbox,
    groups: Vec<Pid>,
    _files: [TempDir; 2],
}

impl Folder {
    fn stop(&mut self) {
        self.groups.drain(..).for_each(|group| send(group, Signal::Kill));
    }

    fn exec(&mut self, command: &Command) -> io::Result<Execution> {
        let ((input, stdin), (stdout, output), (stderr, errors)) =
            (io::pipe()?, io::pipe()?, io::pipe()?);
        // Through a shell, so that a missing program or folder is a failed command.
        let mut child = process::Command::new("/bin/sh")
            .args(["-c", r#"cd "$0" && exec "$@""#])
            .arg(command.get_cwd(&self.sandbox.workspace))
            .arg(command.get_program())
            .args(command.get_args())
            .env_clear()
            .envs([("PATH", "/usr/bin:/bin"), ("HOME", &self.sandbox.home)])
            .envs(command.get_env())
            .stdin(Stdio::from(input))
            .stdout(output)
            .stderr(errors)
            .process_group(0)
            .spawn()?;
        let group = Pid::from_child(&child);
        self.groups.push(group);
        let exit = async {
            let Ok(Ok(status)) = spawn_blocking(move || child.wait()).await else {
                return Ending::Lost;
            };
            status
                .code()
                .map(Ending::Exited)
                .or(status.signal().map(Ending::Signaled))
                .unwrap_or(Ending::Lost)
        };
        let pipes = [stdin.into(), stdout.into(), stderr.into()];
        Execution::over_pipes(pipes, command.get_timeout(), exit, move |signal| send(group, signal))
    }
}

fn send(group: Pid, signal: Signal) {
    use rustix::process::Signal as Unix;
    let _ = kill_process_group(group, if signal == Signal::Kill { Unix::KILL } else { Unix::INT });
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
            return Err(Error::new(ErrorKind::AlreadyExists, "the name is taken"));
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
        self.with(sandbox, |folder| folder.exec(&command)).await?.map_err(unavailable)
    }

    async fn stop(&self, sandbox: &Sandbox) -> Result<()> {
        self.with(sandbox, Folder::stop).await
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
