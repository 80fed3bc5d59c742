//! Looks machines up, knowing that boxd may not find one that it has just made.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Instant,
};

use sandlease_sandbox_core::{Result, Sandbox, SandboxName, remote};

use super::{create, is_same};
use crate::{Client, ErrorKind as Cause, Machine, MachineInfo, State};

const YOUNG_LOOKS: u32 = 5;

#[derive(Clone, Debug)]
pub(super) struct Finder {
    pub(super) client: Client,
    /// When each machine was made that is young and was not destroyed.
    pub(super) born: Arc<Mutex<HashMap<SandboxName, Instant>>>,
}

impl Finder {
    pub(super) fn young(&self) -> MutexGuard<'_, HashMap<SandboxName, Instant>> {
        let mut born = self.born.lock().unwrap_or_else(PoisonError::into_inner);
        born.retain(|_, at| at.elapsed() < create::YOUNG);
        born
    }

    /// Looks again for a young machine, which one of boxd's servers may know and another not.
    pub(super) async fn get(
        &self,
        name: &SandboxName,
        machine: &Machine,
    ) -> crate::Result<MachineInfo> {
        let looks = if self.young().contains_key(name) { YOUNG_LOOKS } else { 1 };
        for _ in 1..looks {
            match machine.get().await {
                Err(error) if error.kind() == Cause::NotFound => {
                    tokio::time::sleep(create::PAUSE).await
                }
                found => return found,
            }
        }
        machine.get().await
    }

    pub(super) async fn find(&self, sandbox: &Sandbox) -> Result<(Machine, MachineInfo)> {
        let machine = self.client.machine(&sandbox.id);
        let is_it = |info: &MachineInfo| is_same(info, sandbox) && info.state != State::Destroying;
        remote::find(sandbox, self.get(&sandbox.name, &machine).await, is_it)
            .map(|info| (machine, info))
    }
}
