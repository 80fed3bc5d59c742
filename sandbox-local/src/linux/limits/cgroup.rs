//! Control groups, of version 1 or 2, where this user may make them.

use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Access, access};

const MOUNT: &str = "/sys/fs/cgroup";
/// In a sandbox's folder: the groups that were made for it, one a line.
const LIST: &str = "cgroups";

#[derive(Clone, Debug)]
pub(super) struct Group {
    controller: &'static str,
    path: PathBuf,
    is_v2: bool,
}

impl Group {
    /// This process's group for `controller`, given the text of `/proc/self/cgroup`.
    pub(super) fn own(memberships: &str, controller: &'static str) -> Option<Self> {
        let groups = || memberships.lines().filter_map(|it| it.split_once(':')?.1.split_once(":/"));
        let v1 = groups().find(|(names, _)| names.split(',').any(|name| name == controller));
        let (names, path) = v1.or_else(|| groups().find(|(names, _)| names.is_empty()))?;
        let path = Path::new(MOUNT).join(names).join(path);
        Some(Self { controller, path, is_v2: v1.is_none() })
    }

    pub(super) fn memory_limit(&self) -> Option<u64> {
        let name = if self.is_v2 { "memory.max" } else { "memory.limit_in_bytes" };
        let above = self.path.ancestors().take_while(|path| path.starts_with(MOUNT));
        above.filter_map(|it| fs::read_to_string(it.join(name)).ok()?.trim().parse().ok()).min()
    }

    /// The group below which sandboxes can get its controller, if there is one.
    pub(super) fn parent(mut self) -> Option<Self> {
        let controller = self.controller;
        let hands_down = |group: &Self| {
            group.read("cgroup.subtree_control").split_whitespace().any(|name| name == controller)
        };
        // In version 2 a group with processes hands nothing down, so a sandbox goes beside ours.
        // That must not take it out of limits that the operator set on ours.
        if self.is_v2 && !hands_down(&self) {
            let is_set = |file| self.read(file).starts_with(|first: char| first.is_ascii_digit());
            if is_set("memory.max") || is_set("cpu.max") {
                return None;
            }
            self.path.pop();
        }
        let may_write = |name| access(self.path.join(name), Access::WRITE_OK).is_ok();
        ((!self.is_v2 || hands_down(&self)) && may_write(".") && may_write("cgroup.procs"))
            .then_some(self)
    }

    pub(super) fn child(&self, name: &str) -> Self {
        Self { path: self.path.join(name), ..*self }
    }

    /// Makes the group, with one limit. A process of one thread joins by writing `0` to the file.
    pub(super) fn create(&self, value: u64) -> io::Result<OwnedFd> {
        fs::create_dir_all(&self.path)?;
        let set = |file: &str, value: u64| fs::write(self.path.join(file), value.to_string());
        // The files for swap are missing where there is none.
        match (self.controller, self.is_v2) {
            ("memory", true) => set("memory.max", value).map(|()| drop(set("memory.swap.max", 0))),
            ("memory", false) => set("memory.limit_in_bytes", value)
                .map(|()| drop(set("memory.memsw.limit_in_bytes", value))),
            // In microseconds of each period, which is a tenth of a second.
            ("cpu", true) => set("cpu.max", value * 100_000),
            ("cpu", false) => set("cpu.cfs_quota_us", value * 100_000),
            _ => set("pids.max", value),
        }?;
        // `tasks` spares a machine-wide lock that takes milliseconds.
        let name = if self.is_v2 { "cgroup.procs" } else { "tasks" };
        File::options().write(true).open(self.path.join(name)).map(Into::into)
    }

    /// Whether the kernel has killed for its memory, or refused it a process.
    pub(super) fn ran_out(&self) -> bool {
        let (file, event) = match (self.controller, self.is_v2) {
            ("memory", true) => ("memory.events", "oom_kill"),
            ("memory", false) => ("memory.oom_control", "oom_kill"),
            _ => ("pids.events", "max"),
        };
        let counts = self.read(file);
        counts.lines().filter_map(|it| it.split_once(' ')).any(|it| it.0 == event && it.1 != "0")
    }

    fn read(&self, file: &str) -> String {
        fs::read_to_string(self.path.join(file)).unwrap_or_default()
    }
}

/// Notes groups before they are made, so that any process can remove them.
pub(super) fn record<'a>(folder: &Path, groups: impl Iterator<Item = &'a Group>) -> io::Result<()> {
    let paths: Vec<_> = groups.map(|group| group.path.as_os_str().as_bytes()).collect();
    if paths.is_empty() { Ok(()) } else { fs::write(folder.join(LIST), paths.join(&b'\n')) }
}

/// Removes a sandbox's groups. The kernel refuses while any process is in one.
pub(in crate::linux) fn remove(folder: &Path) {
    for path in fs::read_to_string(folder.join(LIST)).unwrap_or_default().lines() {
        let _ = fs::remove_dir(path);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_controller_is_found_in_either_version() {
        let own = |text, name| Group::own(text, name).map(|it| (it.path, it.is_v2));
        let hybrid = "4:memory:/a:b\n3:cpu,cpuacct:/\n0::/user.slice/x.scope\n";
        assert_eq!(own(hybrid, "memory"), Some(("/sys/fs/cgroup/memory/a:b".into(), false)));
        assert_eq!(own(hybrid, "cpu"), Some(("/sys/fs/cgroup/cpu,cpuacct".into(), false)));
        assert_eq!(own(hybrid, "pids"), Some(("/sys/fs/cgroup/user.slice/x.scope".into(), true)));
        assert_eq!(own("", "pids"), None);
    }
}
