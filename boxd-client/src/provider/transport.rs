//! One Exec stream, as the plain exec under durable commands.

use async_trait::async_trait;
use sandlease_sandbox_core::{
    Driver, Ending, Error, ErrorKind, Execution, Result, Sandbox, Status, durable::Transport,
};

use super::{find, status};
use crate::{Client, Exec, ExecEvent, ExecEvents, ExecInput};

#[derive(Debug)]
pub(super) struct Execs(pub(super) Client);

#[async_trait]
impl Transport for Execs {
    async fn open(&self, sandbox: &Sandbox, argv: &[&str]) -> Result<Execution> {
        // Exec would wake a parked machine behind its lease's back.
        let (machine, info) = find(&self.0, sandbox).await?;
        let kind = match status(&info.state) {
            Status::Running => {
                let (input, events) = machine.exec(&Exec::new(argv.iter().copied())).await?;
                let (execution, driver) = Execution::channel();
                tokio::spawn(drive(input, events, driver));
                return Ok(execution);
            }
            Status::Starting => ErrorKind::Unavailable,
            _ => ErrorKind::NotRunning,
        };
        let message = format!("machine {} is {}; wake it first", sandbox.name, info.state);
        Err(Error::new(kind, message))
    }
}

async fn drive(input: ExecInput, mut events: ExecEvents, driver: Driver) {
    let Driver { mut stdin, stdout, stderr, mut signals, ending } = driver;
    let feed = async move {
        while let Some(bytes) = stdin.recv().await
            && input.write(&bytes).await.is_ok()
        {}
        drop((stdin, input));
        // Output may still be on its way, so only the reader ends the call.
        std::future::pending().await
    };
    let read = async move {
        loop {
            match events.read().await {
                Ok(ExecEvent::Stdout(bytes)) => drop(stdout.send(bytes.into()).await),
                Ok(ExecEvent::Stderr(bytes)) => drop(stderr.send(bytes.into()).await),
                Ok(ExecEvent::Exit(code)) => return Ending::Exited(code),
                Err(error) => {
                    let _ = stderr.try_send(error.to_string().into());
                    return Ending::Lost;
                }
            }
        }
    };
    let end = tokio::select! {
        end = read => end,
        end = feed => end,
        // Hanging up is the only signal there is.
        _ = signals.recv() => Ending::Lost,
    };
    ending.send_replace(Some(end));
}
