//! What the first process gives up, for itself and all that it starts.

use std::{fs, io};

use rustix::process::{self, DumpableBehavior, Gid, Resource, Rlimit, Signal, Uid};
use rustix::thread::{self, CapabilitySet, CpuSet};

use super::seccomp;
use crate::linux::{AGENT, Confinement};

pub(super) fn apply(confinement: &Confinement) -> io::Result<()> {
    // When the host runs out of memory, the kernel picks a sandbox before the user's programs.
    fs::write("/proc/self/oom_score_adj", "1000")?;
    if confinement.drops_root {
        leave_root().map_err(|error| io::Error::other(format!("cannot leave root: {error}")))?;
    }
    process::set_parent_process_death_signal(Some(Signal::KILL))?;
    process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    if let Some(most) = confinement.processes {
        // Set in here, it counts this sandbox's processes alone.
        let most = process::getrlimit(Resource::Nproc).maximum.map_or(most, |it| it.min(most));
        process::setrlimit(Resource::Nproc, Rlimit { current: Some(most), maximum: Some(most) })?;
    }
    if !confinement.cpus.is_empty() {
        let mut cpus = CpuSet::new();
        confinement.cpus.iter().for_each(|cpu| cpus.set(*cpu));
        thread::sched_setaffinity(None, &cpus)?;
    }
    seccomp::apply(confinement).map_err(io::Error::other)
}

fn leave_root() -> io::Result<()> {
    for capability in [CapabilitySet::SETUID, CapabilitySet::SETGID, CapabilitySet::SETPCAP] {
        thread::remove_capability_from_bounding_set(capability)?;
    }
    let (user, group) = (Uid::from_raw(AGENT), Gid::from_raw(AGENT));
    thread::set_thread_groups(&[])?;
    thread::set_thread_res_gid(group, group, group)?;
    Ok(thread::set_thread_res_uid(user, user, user)?)
}
