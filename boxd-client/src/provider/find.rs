//! Looks machines up, knowing that boxd may not find one that it has just made, and opens the Exec
//! stream under durable commands.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use async_trait::async_trait;
use parking_lot::{Mutex, MutexGuard};
use sandlease_sandbox_core::durable::Transport;
use sandlease_sandbox_core::{
    Ending, Error, ErrorKind, Execution, Input, Output, Result, Sandbox, SandboxName, Status,
    remote,
};

use super::power::has_alarm;
use super::{create, is_same, status};
use crate::{Client, Exec, ExecEvent, ExecEvents, ExecInput, Machine, MachineInfo, State};

const SECOND_LOOKS: usize = 6;

#[derive(Clone, Debug)]
pub(super) struct Finder {
    pub(super) client: Client,
    /// When each machine was made that is young and was not destroyed.
    pub(super) born: Arc<Mutex<HashMap<SandboxName, Instant>>>,
}

impl Finder {
    pub(super) fn young(&self) -> MutexGuard<'_, HashMap<SandboxName, Instant>> {
        let mut born = self.born.lock();
        born.retain(|_, at| at.elapsed() < create::YOUNG);
        born
    }

    /// One of boxd's servers may know a young machine, and another not.
    pub(super) fn machine(&self, name: &SandboxName, name_or_id: &str) -> Machine {
        let second_looks = if self.young().contains_key(name) { SECOND_LOOKS } else { 0 };
        Machine { second_looks, ..self.client.machine(name_or_id) }
    }

    pub(super) async fn find(&self, sandbox: &Sandbox) -> Result<(Machine, MachineInfo)> {
        let machine = self.machine(&sandbox.name, &sandbox.id);
        let is_it = |info: &MachineInfo| is_same(info, sandbox) && info.state != State::Destroying;
        remote::find(sandbox, machine.get().await, is_it).map(|info| (machine, info))
    }
}

#[async_trait]
impl Transport for Finder {
    async fn open(&self, sandbox: &Sandbox, argv: &[&str]) -> Result<Execution> {
        // Exec would wake a parked machine behind its lease's back. One with an alarm is held.
        let (machine, info) = self.find(sandbox).await?;
        let kind = match status(&info.state) {
            status if status == Status::Running || has_alarm(&info) => {
                let (input, events) = machine.exec(&Exec::new(argv.iter().copied())).await?;
                let read = |stdout, stderr| read(events, stdout, stderr);
                return Ok(Execution::over_connection(|stdin| feed(stdin, input), read));
            }
            Status::Starting => ErrorKind::Unavailable,
            _ => ErrorKind::NotRunning,
        };
        let message = format!("machine {} is {}; wake it first", sandbox.name, info.state);
        Err(Error::new(kind, message))
    }
}

async fn feed(mut stdin: Output, input: ExecInput) {
    while let Some(bytes) = stdin.chunk().await
        && input.write(&bytes).await.is_ok()
    {}
}

async fn read(mut events: ExecEvents, stdout: Input, stderr: Input) -> Ending {
    loop {
        let _ = match events.read().await {
            Ok(ExecEvent::Stdout(bytes)) => stdout.write(bytes).await,
            Ok(ExecEvent::Stderr(bytes)) => stderr.write(bytes).await,
            Ok(ExecEvent::Exit(code)) => return Ending::Exited(code),
            Err(error) => {
                let _ = stderr.write(error.to_string()).await;
                return Ending::Lost;
            }
        };
    }
}
