//! A terminal over a WebSocket, as the plain exec under durable commands.

use async_trait::async_trait;
use sandlease_sandbox_core::{
    Ending, Execution, Input, Output, Result, Sandbox, durable::Transport,
};

use super::find_ready;
use crate::{Exec, Gateway, TerminalEvent, TerminalInput, TerminalOutput};

#[derive(Debug)]
pub(super) struct Terminals(pub(super) Gateway);

#[async_trait]
impl Transport for Terminals {
    async fn open(&self, sandbox: &Sandbox, argv: &[&str]) -> Result<Execution> {
        let remote = find_ready(&self.0, sandbox).await?;
        let (input, output) = remote.open_terminal(&Exec::new(argv.iter().copied())).await?;
        Ok(Execution::over_connection(
            |stdin| feed(stdin, input),
            |stdout, stderr| read(output, stdout, stderr),
        ))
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
