//! Bubblewrap's command line, and its failures.

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File, Metadata};
use std::io::{self, Seek, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::fs::{MemfdFlags, memfd_create};
use sandlease_sandbox_core::{Error, ErrorKind};

/// Not `--die-with-parent`: killed while it starts, bubblewrap leaves a child that waits for ever.
/// Our first process ends the sandbox once the host's socket closes.
const CONFINEMENT: &str = "--unshare-user --unshare-pid --unshare-net --unshare-ipc --unshare-uts \
    --unshare-cgroup --cap-drop ALL --hostname sandbox --new-session --as-pid-1 \
    --chdir /";

pub(super) type Nodes = Vec<(PathBuf, Node)>;

#[derive(Debug)]
pub(super) enum Node {
    /// This path of the host's.
    ReadOnly(PathBuf),
    Writable(PathBuf),
    /// As `ReadOnly`, but through an overlay, in which sockets and FIFOs lead nowhere.
    Overlay {
        host: PathBuf,
        /// An overlay needs two layers.
        empty: PathBuf,
    },
    /// The files of `lower`, with what is written going to `upper`.
    Fork {
        lower: PathBuf,
        upper: PathBuf,
    },
    Link(PathBuf),
    File(Vec<u8>),
    /// An empty, read-only folder.
    Hidden,
    /// An empty folder in memory, which the agent can write.
    Scratch,
}

impl Node {
    /// Shows a path of the host's. A small file that anyone may read is copied, which is quicker.
    pub(super) fn shown(host: PathBuf) -> Self {
        let is_small = |it: &Metadata| it.is_file() && it.len() < 1 << 18 && it.mode() & 0o004 != 0;
        let copy = host.metadata().ok().filter(is_small).and_then(|_| fs::read(&host).ok());
        copy.map_or(Self::ReadOnly(host), Self::File)
    }
}

pub(super) struct Arguments {
    pub(super) words: Vec<OsString>,
    pub(super) fds: Vec<OwnedFd>,
}

impl Arguments {
    /// The root starts empty and ends read-only. `nodes` are made in their order.
    pub(super) fn new(nodes: &[(PathBuf, Node)], shared_memory: u64) -> io::Result<Self> {
        let mut arguments = Self { words: Vec::new(), fds: Vec::new() };
        arguments.flags(CONFINEMENT);
        arguments.flags("--proc /proc --dev /dev --perms 1777");
        arguments.flags(&format!("--size {shared_memory} --tmpfs /dev/shm --remount-ro /dev"));
        let mut mounted: Vec<&Path> = Vec::new();
        let mut made = HashSet::new();
        for (inside, node) in nodes {
            let is_in_mount = mounted.iter().any(|mount| inside.starts_with(mount));
            // Left to itself, bubblewrap would make parents that only its own user can enter.
            if let Some(parent) = inside.parent().filter(|it| !made.contains(it)) {
                made.extend(parent.ancestors());
                arguments.add("--dir", &[&parent]);
            }
            match node {
                Node::ReadOnly(host) => arguments.add("--ro-bind", &[host, inside]),
                Node::Writable(host) => arguments.add("--bind", &[host, inside]),
                Node::Overlay { host, empty } => {
                    arguments.add("--overlay-src", &[empty]);
                    arguments.add("--overlay-src", &[host]);
                    arguments.add("--ro-overlay", &[inside]);
                }
                Node::Fork { lower, upper } => {
                    arguments.add("--overlay-src", &[lower]);
                    arguments.add("--overlay", &[upper, &work_folder(upper), inside]);
                }
                Node::Link(target) => arguments.add("--symlink", &[target, inside]),
                Node::Hidden => arguments.add("--tmpfs", &[inside]),
                Node::Scratch => {
                    arguments.flags(&format!("--perms 1777 --size {}", 64 << 20));
                    arguments.add("--tmpfs", &[inside]);
                }
                Node::File(content) => {
                    // A mount costs ten times as much as a file in the root.
                    let flag = if is_in_mount { "--ro-bind-data" } else { "--file" };
                    let fd = arguments.pass(in_memory(content)?.into());
                    arguments.flags("--perms 0555");
                    arguments.add(flag, &[&fd, inside]);
                }
            }
            if !matches!(node, Node::File(_) | Node::Link(_)) {
                mounted.push(inside);
            }
        }
        for (inside, _) in nodes.iter().filter(|(_, node)| matches!(node, Node::Hidden)) {
            arguments.add("--remount-ro", &[inside]);
        }
        arguments.flags("--remount-ro /");
        Ok(arguments)
    }

    pub(super) fn flags(&mut self, flags: &str) {
        self.words.extend(flags.split_whitespace().map(Into::into));
    }

    pub(super) fn add(&mut self, flag: &str, values: &[&dyn AsRef<OsStr>]) {
        self.words.push(flag.into());
        self.words.extend(values.iter().map(|value| value.as_ref().to_owned()));
    }

    /// The number by which bubblewrap will know `fd`.
    pub(super) fn pass(&mut self, fd: OwnedFd) -> String {
        let number = fd.as_raw_fd().to_string();
        self.fds.push(fd);
        number
    }
}

/// Where an overlay keeps what is on its way to `upper`.
pub(super) fn work_folder(upper: &Path) -> PathBuf {
    upper.with_extension("work")
}

/// Whether `flags` can lay an overlay over `lower`. That takes
/// bubblewrap 0.11, a file system that supports it, and no further mount below a layer.
pub(super) fn can_overlay(bwrap: &Path, lower: &Path, flags: &[&dyn AsRef<OsStr>]) -> bool {
    let mut trial = Command::new(bwrap);
    trial.env_clear().args(["--unshare-user", "--ro-bind", "/", "/", "--overlay-src"]).arg(lower);
    trial.args(flags).arg(lower).arg("/bin/true");
    trial.output().is_ok_and(|tried| tried.status.success())
}

pub(super) fn in_memory(content: &[u8]) -> io::Result<File> {
    let mut file = File::from(memfd_create("sandlease", MemfdFlags::CLOEXEC)?);
    file.write_all(content)?;
    file.rewind().map(|()| file)
}

/// Turns what bubblewrap printed into what to do about it. We never run unconfined instead.
pub(super) fn explain(stderr: &str, kernel_release: &str) -> Error {
    let said = |clues: &[&str]| clues.iter().any(|clue| stderr.contains(clue));
    let remedy = if kernel_release.ends_with("-Microsoft") {
        "WSL1 has no user namespaces: convert the distribution with `wsl --set-version NAME 2`"
    } else if said(&["Unknown option"]) {
        "install bubblewrap 0.8 or later; Ubuntu 22.04 has none, so use the Docker provider there"
    } else if said(&["cannot leave root"]) {
        "a security module such as AppArmor's bwrap-userns-restrict denies what root needs for \
         that: run sandlease as an ordinary user"
    } else if said(&["RTM_NEWADDR", "uid map", "gid map"]) {
        "user namespaces are restricted: on Ubuntu 24.04 and later, install `apparmor-profiles`, \
         link /usr/share/apparmor/extra-profiles/bwrap-userns-restrict into /etc/apparmor.d and \
         load it with `apparmor_parser -r`"
    } else if said(&["namespace"]) {
        "allow user namespaces: set the sysctls user.max_user_namespaces above 0 and \
         kernel.unprivileged_userns_clone to 1; a container also needs a seccomp profile that \
         allows them"
    } else if said(&["mount proc", "max_user_namespaces"]) {
        "a container must leave /proc unmasked: with Docker, `--security-opt systempaths=unconfined`"
    } else {
        "check that `bwrap --unshare-all --ro-bind /usr /usr --symlink usr/lib /lib \
         --symlink usr/lib64 /lib64 /usr/bin/true` works"
    };
    Error::new(ErrorKind::Setup, format!("the sandbox did not start ({}); {remedy}", stderr.trim()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_known_failure_gets_its_own_remedy() {
        for (stderr, kernel, remedy) in [
            ("bwrap: loopback: Failed RTM_NEWADDR: Operation not permitted", "6.8", "bwrap-userns"),
            ("bwrap: setting up uid map: Permission denied", "6.8", "bwrap-userns"),
            ("bwrap: Unknown option --disable-userns", "5.15", "0.8 or later"),
            ("the sandbox's first process failed: cannot leave root", "6.14", "an ordinary user"),
            ("bwrap: No permissions to create new namespace", "6.1", "max_user_namespaces"),
            ("bwrap: Creating new namespace failed", "4.4.0-19041-Microsoft", "WSL1"),
        ] {
            assert!(explain(stderr, kernel).to_string().contains(remedy), "{stderr}");
        }
    }
}
