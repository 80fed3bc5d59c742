use serde::{Deserialize, Serialize};

use crate::{Error, Result};

const MIN_MEMORY: u64 = 16 << 20;
const MIN_DISK: u64 = 1 << 20;
const MIN_PROCESSES: u32 = 8;
/// Linux has no more process ids than this.
const MAX_PROCESSES: u32 = 1 << 22;

/// What one sandbox may use. `None` leaves the choice to the provider.
#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Limits {
    /// Bytes of memory.
    pub memory: Option<u64>,
    /// CPUs. A sandbox is slowed by this limit, never ended.
    pub cpus: Option<u32>,
    /// Processes and threads.
    pub processes: Option<u32>,
    /// Bytes on disk: the workspace, the home folder and `/tmp` together.
    pub disk: Option<u64>,
}

impl Limits {
    /// The names of those that are set: `memory`, `cpus`, `processes` and `disk`.
    pub fn names(&self) -> impl Iterator<Item = &'static str> + use<> {
        let Self { memory, cpus, processes, disk } = self;
        let are_set = [memory.is_some(), cpus.is_some(), processes.is_some(), disk.is_some()];
        let names = ["memory", "cpus", "processes", "disk"].into_iter().zip(are_set);
        names.filter_map(|(name, is_set)| is_set.then_some(name))
    }

    /// Refuses limits under which no sandbox could work.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput), naming the limit.
    pub fn check(&self) -> Result<()> {
        Err(Error::invalid(if self.memory.is_some_and(|bytes| bytes < MIN_MEMORY) {
            "the memory limit must be 16 MiB or more; write it with a unit, as in 512M"
        } else if self.disk.is_some_and(|bytes| bytes < MIN_DISK) {
            "the disk limit must be 1 MiB or more; write it with a unit, as in 10G"
        } else if self.processes.is_some_and(|it| !(MIN_PROCESSES..=MAX_PROCESSES).contains(&it)) {
            "the process limit must be from 8 to 4,194,304"
        } else if self.cpus == Some(0) {
            "the CPU limit must be 1 or more"
        } else {
            return Ok(());
        }))
    }
}

/// The limit that ended a sandbox, with its value. The sandbox's files are kept.
#[derive(Clone, Copy, Debug, Eq, PartialEq, derive_more::Display, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
#[non_exhaustive]
pub enum Exceeded {
    /// [`Limits::memory`].
    #[display("the sandbox passed its memory limit of {} MiB", _0 >> 20)]
    Memory(u64),
    /// [`Limits::processes`].
    #[display("the sandbox passed its limit of {_0} processes and threads")]
    Processes(u32),
    /// [`Limits::disk`], or the space that the host's disk had left.
    #[display("the sandbox passed its disk limit of {} MiB", _0 >> 20)]
    Disk(u64),
}

impl Exceeded {
    /// The limit's name: `memory`, `processes` or `disk`.
    pub fn code(self) -> &'static str {
        self.into()
    }
}
