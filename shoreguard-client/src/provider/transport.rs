//! A terminal over a WebSocket, as the plain exec under durable commands.

use async_trait::async_trait;
use sandlease_sandbox_core::{Driver, Ending, Execution, Result, Sandbox, durable::Transport};

use super::find_ready;
use crate::{Exec, Gateway, TerminalEvent, TerminalInput, TerminalOutput};

#[derive(Debug)]
pub(super) struct Terminals(pub(super) Gateway);

#[async_trait]
impl Transport for Terminals {
    async fn open(&self, sandbox: &Sandbox, argv: &[&str]) -> Result<Execution> {
        let remote = find_ready(&self.0, sandbox).await?;
        let (input, output) = remote.open_terminal(&Exec::new(argv.iter().copied())).await?;
        let (execution, driver) = Execution::channel();
        tokio::spawn(drive(input, output, driver));
        Ok(execution)
    }
}

async fn drive(mut input: TerminalInput, mut output: TerminalOutput, driver: Driver) {
    let Driver { mut stdin, stdout, stderr, mut signals, ending } = driver;
    let feed = async {
        while let Some(bytes) = stdin.recv().await {
            if input.write(&bytes).await.is_err() {
                break;
            }
        }
        stdin.close();
        // Output may still be on its way, so only the reader ends the session.
        std::future::pending().await
    };
    let read = async {
        loop {
            match output.read().await {
                Ok(TerminalEvent::Output(bytes)) => drop(stdout.send(bytes.into()).await),
                Ok(TerminalEvent::Exit(code)) => return Ending::Exited(code),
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
