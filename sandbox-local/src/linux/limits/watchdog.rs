//! Ends a sandbox that has passed a limit, and remembers which.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use sandlease_sandbox_core::Exceeded;

use super::cgroup::{self, Group};
use super::usage::{self, Space};
use crate::linux::folder::Folder;
use crate::paths::WRITABLE;

const MIN_PAUSE: Duration = Duration::from_millis(5);
const MAX_PAUSE: Duration = Duration::from_millis(100);
/// Bytes a second. The next check comes before a hog this fast could use up what is left.
const FASTEST_HOG: f64 = 4e9;
/// A neighbour that frees space can hide a sandbox's growth, so it is measured now and then anyway.
const MEASURE_EVERY: Duration = Duration::from_secs(10);
/// A sandbox that wakes over its disk limit may write this much, so that its work can be fetched.
const SLACK: u64 = 8 << 20;

#[derive(Debug)]
pub(in crate::linux) struct Watchdog {
    folder: Folder,
    memory: (u64, Option<Group>),
    processes: (u32, Option<Group>),
    state: Mutex<State>,
}

#[derive(Debug)]
struct State {
    /// The sandbox's root folder, while it runs.
    root: Option<OwnedFd>,
    disk: Disk,
    exceeded: Option<Exceeded>,
    pause: Duration,
}

impl Watchdog {
    pub(super) fn new(
        folder: &Folder,
        memory: (u64, Option<Group>),
        processes: (u32, Option<Group>),
        disk: Option<u64>,
    ) -> io::Result<Self> {
        let disk = Disk::new(disk, &folder.path)?;
        let state = Mutex::new(State { root: None, disk, exceeded: None, pause: MIN_PAUSE });
        Ok(Self { folder: folder.clone(), memory, processes, state })
    }

    pub(in crate::linux) fn watch(&self, root: Option<OwnedFd>) {
        self.state.lock().root = root;
    }

    pub(in crate::linux) fn pause(&self) -> Duration {
        self.state.lock().pause
    }

    /// The limit that the sandbox has passed, if any. It is then asked to end.
    pub(in crate::linux) fn check(&self) -> Option<Exceeded> {
        let state = &mut *self.state.lock();
        if let (None, Some(root)) = (state.exceeded, &state.root) {
            let (root, start) = (format!("/proc/self/fd/{}", root.as_raw_fd()), Instant::now());
            match self.headroom(root.as_ref(), &mut state.disk) {
                Ok(bytes) => {
                    let safe = Duration::from_secs_f64(bytes as f64 / FASTEST_HOG);
                    state.pause = safe.max(start.elapsed()).clamp(MIN_PAUSE, MAX_PAUSE);
                }
                Err(exceeded) => {
                    state.exceeded = Some(exceeded);
                    let _ = self.folder.ask_to_stop();
                }
            }
        }
        state.exceeded
    }

    /// Call it once bubblewrap has ended, which the kernel may have killed for memory.
    pub(in crate::linux) fn finish(&self) {
        let mut state = self.state.lock();
        (state.root, state.exceeded) = (None, state.exceeded.or_else(|| self.by_cgroup()));
        cgroup::remove(&self.folder.path);
    }

    fn by_cgroup(&self) -> Option<Exceeded> {
        if self.memory.1.as_ref().is_some_and(Group::ran_out) {
            return Some(Exceeded::Memory(self.memory.0));
        }
        let is_out = self.processes.1.as_ref().is_some_and(Group::ran_out);
        is_out.then_some(Exceeded::Processes(self.processes.0))
    }

    /// The fewest bytes that are left of a limit which only we enforce.
    fn headroom(&self, root: &Path, disk: &mut Disk) -> Result<u64, Exceeded> {
        self.by_cgroup().map_or(Ok(()), Err)?;
        let mut headroom = u64::MAX;
        if self.memory.1.is_none() || self.processes.1.is_none() {
            let limit = if self.memory.1.is_none() { self.memory.0 } else { u64::MAX };
            let (threads, memory) = usage::threads_and_memory(root, limit);
            if threads > self.processes.0.into() {
                return Err(Exceeded::Processes(self.processes.0));
            }
            headroom = limit.checked_sub(memory).ok_or(Exceeded::Memory(limit))?;
        }
        Ok(headroom.min(disk.headroom(&self.folder.path, root)?))
    }
}

/// A sandbox may hold no more than its limit, and no more than the disk has left. So one sandbox
/// takes half of the free space at most, and the next one half of the rest.
///
/// Measuring it is slow, so that is done only when the disk's loss of free space could be enough.
#[derive(Debug)]
struct Disk {
    limit: u64,
    space: Space,
    /// The last measure, and all that the disk has lost since.
    at_most: u64,
    /// What it may hold in any case. `None` until a sandbox with files is first measured.
    floor: Option<u64>,
    due: Instant,
}

impl Disk {
    fn new(limit: Option<u64>, folder: &Path) -> io::Result<Self> {
        let is_empty =
            |name| folder.join(name).read_dir().is_ok_and(|mut all| all.next().is_none());
        let floor = WRITABLE.iter().all(|(name, _)| is_empty(name)).then_some(0);
        let is_urgent = limit.is_some() && floor.is_none();
        let due = Instant::now() + if is_urgent { Duration::ZERO } else { MEASURE_EVERY };
        let (limit, space) = (limit.unwrap_or(u64::MAX), Space::of(folder)?);
        Ok(Self { limit, space, at_most: 0, floor, due })
    }

    fn headroom(&mut self, folder: &Path, root: &Path) -> Result<u64, Exceeded> {
        let space = Space::of(folder).unwrap_or(self.space);
        self.at_most += space.taken_since(std::mem::replace(&mut self.space, space));
        let allowed = self.limit.min(space.left());
        let start = Instant::now();
        if self.at_most > allowed.max(self.floor.unwrap_or(0)) || start >= self.due {
            let used = usage::disk(folder, Some(root));
            let floor = *self.floor.get_or_insert(if used > allowed { used + SLACK } else { 0 });
            (self.at_most, self.due) = (used, start + MEASURE_EVERY.max(start.elapsed() * 50));
            if used > allowed.max(floor) {
                return Err(Exceeded::Disk(allowed));
            }
        }
        // Growth counts twice where it also shrinks what the disk has left.
        Ok(allowed.max(self.floor.unwrap_or(0)).saturating_sub(self.at_most) / 2)
    }
}
