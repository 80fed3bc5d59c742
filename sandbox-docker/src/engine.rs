//! The engine's containers, errors and exec in our terms.

use std::collections::HashMap;
use std::error::Error as _;

use bollard::Docker;
use bollard::container::LogOutput;
use bollard::errors::Error as Refusal;
use bollard::exec::{CreateExecOptions, StartExecOptions, StartExecResults};
use bollard::models::ContainerInspectResponse;
use bollard::query_parameters::RemoveContainerOptions;
use futures::StreamExt;
use sandlease_sandbox_core::durable::Transport;
use sandlease_sandbox_core::remote::found;
use sandlease_sandbox_core::{
    Ending, Error, ErrorKind, Exceeded, Execution, Result, Sandbox, Status, async_trait,
};
use tokio::io::AsyncWriteExt;

use crate::{HOME, PROGRAMS, WORKSPACE};

/// A container also has its image's labels, so ours are one label, in JSON.
pub(crate) const LABELS: &str = "sandlease.labels";
const READ_BYTES: usize = 256 << 10;

#[derive(Clone, Debug)]
pub(crate) struct Engine {
    pub(crate) docker: Docker,
    pub(crate) host: String,
}

impl Engine {
    pub(crate) fn error(&self, error: Refusal) -> Error {
        let host = &self.host;
        let (kind, message) = match &error {
            Refusal::DockerResponseServerError { status_code, message } => {
                let kind = match status_code {
                    400 => ErrorKind::InvalidInput,
                    401 | 403 => ErrorKind::Denied,
                    404 => ErrorKind::NotFound,
                    _ => ErrorKind::Unavailable,
                };
                (kind, format!("the engine at {host} answered: {}", message.trim()))
            }
            _ => {
                let cause = std::iter::successors(error.source(), |it| (*it).source()).last();
                let cause = cause.map_or_else(|| error.to_string(), ToString::to_string);
                let advice = "check that it runs, and that you may use its socket";
                (ErrorKind::Unavailable, format!("the engine at {host} failed ({cause}); {advice}"))
            }
        };
        Error::new(kind, message).with_source(error)
    }

    pub(crate) fn answer<T>(&self, answer: Result<T, Refusal>) -> Result<T> {
        answer.map_err(|error| self.error(error))
    }

    pub(crate) async fn inspect(&self, name_or_id: &str) -> Result<ContainerInspectResponse> {
        self.answer(self.docker.inspect_container(name_or_id, None).await)
    }

    pub(crate) async fn status(&self, sandbox: &Sandbox) -> Result<Status> {
        let found = sandbox_of(self.inspect(&sandbox.id).await?);
        Ok(found.map_or(Status::Failed, |found| found.status))
    }

    pub(crate) async fn start(&self, id: &str) -> Result<()> {
        self.answer(self.docker.start_container(id, None).await).map(drop)
    }

    pub(crate) async fn remove_container(&self, sandbox: &Sandbox) -> Result<()> {
        // `v` takes the volumes that the image declares.
        let options = RemoveContainerOptions { force: true, v: true, ..Default::default() };
        let Err(error) = self.docker.remove_container(&sandbox.id, Some(options)).await else {
            return Ok(());
        };
        match found(self.status(sandbox).await)? {
            None | Some(Status::Deleting) => Ok(()),
            Some(_) => Err(self.error(error)),
        }
    }
}

pub(crate) fn sandbox_of(container: ContainerInspectResponse) -> Option<Sandbox> {
    let (labels, state) = (container.config?.labels.unwrap_or_default(), container.state?);
    let mut sandbox = describe(&container.name?, container.id?, labels, state.status?.as_ref())?;
    // As `init.pl` exits.
    sandbox.exceeded = match state.exit_code.filter(|_| sandbox.status == Status::Asleep) {
        Some(160) => container.args.and_then(|it| it.last()?.parse().ok()).map(Exceeded::Disk),
        Some(code @ 161..224) => Some(Exceeded::Disk(1 << (code - 160))),
        _ => None,
    };
    Some(sandbox)
}

pub(crate) fn describe(
    name: &str,
    id: String,
    labels: HashMap<String, String>,
    state: &str,
) -> Option<Sandbox> {
    let mut sandbox = Sandbox::new(name.trim_start_matches('/').parse().ok()?, id, WORKSPACE, HOME);
    let labels = labels.get(LABELS).and_then(|json| serde_json::from_str(json).ok());
    sandbox.labels = labels.unwrap_or_default();
    sandbox.status = match state {
        "running" => Status::Running,
        "removing" => Status::Deleting,
        "dead" => Status::Failed,
        _ => Status::Asleep,
    };
    Some(sandbox)
}

#[async_trait]
impl Transport for Engine {
    async fn open(&self, sandbox: &Sandbox, argv: &[&str]) -> Result<Execution> {
        let with_programs = format!(r#"PATH=$PATH:{PROGRAMS}; exec "$@""#);
        let options = CreateExecOptions {
            cmd: Some([&["sh", "-c", &with_programs, "sh"], argv].concat()),
            attach_stdin: Some(true),
            attach_stdout: Some(true),
            attach_stderr: Some(true),
            ..Default::default()
        };
        let start = async {
            let exec = self.docker.create_exec(&sandbox.id, options).await?;
            let options =
                StartExecOptions { output_capacity: Some(READ_BYTES), ..Default::default() };
            self.docker.start_exec(&exec.id, Some(options)).await
        };
        let (mut output, mut input) = match start.await {
            Ok(StartExecResults::Attached { output, input }) => (output, input),
            // For a stopped container Docker says 409 and Podman 500.
            Err(error) if self.status(sandbox).await? == Status::Running => {
                return Err(self.error(error));
            }
            _ => {
                let message = format!("container {} is stopped", sandbox.name);
                return Err(Error::new(ErrorKind::NotRunning, message));
            }
        };
        Ok(Execution::over_connection(
            |mut stdin| async move {
                // Each in one write: Podman takes a lone byte for the start of its detach keys.
                while let Some(bytes) = stdin.chunk().await
                    && input.write_all(&bytes).await.is_ok()
                    && input.flush().await.is_ok()
                {}
            },
            |stdout, stderr| async move {
                while let Some(Ok(chunk)) = output.next().await {
                    let to =
                        if matches!(chunk, LogOutput::StdErr { .. }) { &stderr } else { &stdout };
                    let _ = to.write(chunk.into_bytes()).await;
                }
                Ending::Lost
            },
        ))
    }
}
