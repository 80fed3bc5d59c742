//! Memory, process, CPU and disk limits: by cgroup where one can be had, else by a watchdog.

mod cgroup;
mod usage;
mod watchdog;

use std::num::NonZero;
use std::os::fd::OwnedFd;
use std::{fmt, fs, io};

use cgroup::Group;
pub(super) use cgroup::remove as remove_cgroups;
use rustix::thread::{CpuSet, sched_getaffinity};
use sandlease_sandbox_core::{Limits, random_id};
pub(super) use usage::disk;
pub(super) use watchdog::Watchdog;

use super::folder::Folder;
use super::{Confinement, User};

const PROCESSES_PER_CPU: u32 = 512;
const MIN_DEFAULT_PROCESSES: u32 = 4096;

#[derive(Debug)]
pub(super) struct Enforcer {
    pub(super) memory: u64,
    processes: u32,
    cpus: Option<u32>,
    disk: Option<u64>,
    /// Where groups can be made for memory, processes and CPUs.
    parents: [Option<Group>; 3],
}

impl Enforcer {
    pub(super) fn of_this_host(asked: Limits) -> Self {
        let memberships = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
        let own = |controller| Group::own(&memberships, controller);
        let memory = asked.memory.unwrap_or_else(|| {
            let host = rustix::system::sysinfo();
            let total = host.totalram as u64 * u64::from(host.mem_unit);
            own("memory").and_then(|it| it.memory_limit()).map_or(total, |it| it.min(total)) / 2
        });
        let processes = asked.processes.unwrap_or_else(|| {
            let cpus = std::thread::available_parallelism().map_or(1, NonZero::get) as u32;
            let kernel = ["pid_max", "threads-max"].into_iter().filter_map(|name| {
                fs::read_to_string(format!("/proc/sys/kernel/{name}")).ok()?.trim().parse().ok()
            });
            let wanted = (cpus * PROCESSES_PER_CPU).max(MIN_DEFAULT_PROCESSES);
            kernel.map(|most: u32| most / 4).fold(wanted, u32::min)
        });
        let mut parents = ["memory", "pids", "cpu"].map(|controller| own(controller)?.parent());
        parents[2].take_if(|_| asked.cpus.is_none());
        Self { memory, processes, cpus: asked.cpus, disk: asked.disk, parents }
    }

    /// For one start: its watchdog, the cgroups for bubblewrap to join, and the rest for our first
    /// process to set.
    pub(super) fn prepare(
        &self,
        folder: &Folder,
        user: User,
    ) -> io::Result<(Watchdog, Vec<OwnedFd>, Confinement)> {
        cgroup::remove(&folder.path);
        let id = random_id().map_err(io::Error::other)?;
        let name = format!("sandlease-{id}");
        let mut groups = self.parents.each_ref().map(|it| Some(it.as_ref()?.child(&name)));
        // On a full disk the sandbox must still start, to have its work fetched.
        if cgroup::record(&folder.path, groups.iter().flatten()).is_err() {
            groups = Default::default();
        }
        let values = [self.memory, self.processes.into(), self.cpus.unwrap_or(0).into()];
        let mut members = Vec::new();
        for (group, value) in groups.iter_mut().zip(values) {
            match group.as_ref().map(|it| it.create(value)) {
                Some(Ok(file)) => members.push(file),
                _ => *group = None,
            }
        }
        let [memory, processes, cpus] = groups;
        let pinned = self.cpus.filter(|_| cpus.is_none());
        let confinement = Confinement {
            drops_root: user == User::Unprivileged,
            // Above the limit, so that the watchdog sees it passed.
            processes: processes.is_none().then_some(u64::from(self.processes) * 5 / 4),
            cpus: pinned.map_or(Ok(Vec::new()), |it| pick_cpus(it, &id))?,
            allocation: usage::Space::of(&folder.path)?.bytes / 2,
        };
        let (memory, processes) = ((self.memory, memory), (self.processes, processes));
        Ok((Watchdog::new(folder, memory, processes, self.disk)?, members, confinement))
    }
}

/// Starts at a random one, so that sandboxes do not all share the first.
fn pick_cpus(count: u32, id: &str) -> io::Result<Vec<usize>> {
    let allowed = sched_getaffinity(None)?;
    let all: Vec<_> = (0..CpuSet::MAX_CPU).filter(|cpu| allowed.is_set(*cpu)).collect();
    let first = id.bytes().map(usize::from).sum();
    Ok(all.iter().copied().cycle().skip(first).take(all.len().min(count as usize)).collect())
}

impl fmt::Display for Enforcer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let by = |at: usize, other| if self.parents[at].is_some() { "a cgroup" } else { other };
        write!(f, "{} MiB of memory, by {}; ", self.memory >> 20, by(0, "a watchdog"))?;
        write!(f, "{} processes, by {}; ", self.processes, by(1, "an rlimit and a watchdog"))?;
        if let Some(cpus) = self.cpus {
            write!(f, "{cpus} CPUs, by {}; ", by(2, "affinity"))?;
        }
        match self.disk {
            Some(bytes) => write!(f, "{} MiB of disk, by a watchdog", bytes >> 20),
            None => f.write_str("half of the free disk space, by a watchdog"),
        }
    }
}
