//! Who the agent is to the host's kernel.

use std::fs;
use std::io::{self, BufReader, PipeReader, PipeWriter, Write};
use std::os::fd::BorrowedFd;
use std::os::unix::fs::{MetadataExt, chown, fchown};
use std::path::Path;
use std::process::Command;

use sandlease_sandbox_core::{Error, ErrorKind, Result};
use serde_json::Value;

use super::Arguments;
use super::error::succeed;

/// The agent's user and group id inside.
pub(super) const AGENT: u32 = 1000;
/// Distributions give this id to no account, and containers with 65,536 ids have it.
const UNPRIVILEGED: u32 = 65533;
/// Swaps those two. The others stay, so that bubblewrap can still reach any user's folders.
const ID_MAP: &str = "0 0 1000\n1000 65533 1\n1001 1001 64532\n65533 1000 1\n";

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum User {
    /// The user who runs us.
    Caller,
    /// One who owns nothing on the host, since the caller is root.
    Unprivileged,
}

impl User {
    pub(super) fn of_this_process() -> Result<Self> {
        let own = rustix::process::geteuid();
        let map = fs::read_to_string("/proc/self/uid_map").unwrap_or_default();
        let has_ids = map.lines().any(|line| {
            let numbers: Vec<u64> = line.split_whitespace().flat_map(str::parse).collect();
            matches!(numbers[..], [first, _, count]
                if (first..first + count).contains(&UNPRIVILEGED.into()))
        });
        if own.is_root() && (has_ids || map.is_empty()) {
            Ok(Self::Unprivileged)
        } else if fs::metadata("/dev/null").is_ok_and(|null| null.uid() == own.as_raw())
            && map.split_whitespace().nth(1) == Some("0")
        {
            let message = "this is root in a user namespace that has no other user for the agent; \
                           run sandlease outside it, or map 65,536 ids into it";
            Err(Error::new(ErrorKind::Setup, message))
        } else {
            Ok(Self::Caller)
        }
    }

    fn id(self) -> Option<u32> {
        (self == Self::Unprivileged).then_some(UNPRIVILEGED)
    }

    /// Whether the host's `path` is open to the agent, as far as its own mode says.
    pub(super) fn can_read(self, path: &Path) -> bool {
        self == Self::Caller || fs::metadata(path).is_ok_and(|it| it.mode() & 0o004 != 0)
    }

    pub(super) fn create_folder(self, path: &Path) -> io::Result<()> {
        fs::create_dir(path)?;
        chown(path, self.id(), self.id())
    }

    pub(super) fn give(self, file: BorrowedFd<'_>) -> io::Result<()> {
        self.id().map_or(Ok(()), |id| fchown(file, Some(id), Some(id)))
    }

    /// Makes a stopped sandbox's folder the agent's, if it is another's, as a restored copy is.
    pub(super) fn take_over(self, folder: &Path) -> io::Result<()> {
        if self == Self::Caller || fs::metadata(folder)?.uid() == UNPRIVILEGED {
            return Ok(());
        }
        // It follows no link, takes any depth, and changes the top folder last.
        let owner = format!("{UNPRIVILEGED}:{UNPRIVILEGED}");
        succeed(Command::new("/bin/chown").args(["-hR", &owner]).arg(folder))
    }

    /// Bubblewrap can map only its own user. As root, it waits for us to map the agent's, makes
    /// the mounts, and leaves our first process just the capabilities to become that user.
    pub(super) fn add_to(self, arguments: &mut Arguments) -> io::Result<Option<Mapping>> {
        if self == Self::Caller {
            arguments.flags(&format!("--disable-userns --uid {AGENT} --gid {AGENT}"));
            return Ok(None);
        }
        let ((info, their_info), (their_go, go)) = (io::pipe()?, io::pipe()?);
        // Should we die first, its report must not end it by SIGPIPE and strand its child.
        arguments.pass(info.try_clone()?.into());
        let fds = (arguments.pass(their_info.into()), arguments.pass(their_go.into()));
        arguments.flags(&format!("--info-fd {} --userns-block-fd {}", fds.0, fds.1));
        arguments.flags("--cap-add CAP_SETUID --cap-add CAP_SETGID --cap-add CAP_SETPCAP");
        Ok(Some(Mapping { info, go }))
    }
}

/// A bubblewrap that waits for its users to be mapped.
pub(super) struct Mapping {
    info: PipeReader,
    go: PipeWriter,
}

impl Mapping {
    /// After a failure bubblewrap goes on with no users, and fails in turn.
    pub(super) fn write(mut self) -> io::Result<()> {
        // If it said nothing, it has failed, and its own message says why.
        let info: Value = serde_json::from_reader(BufReader::new(self.info)).unwrap_or_default();
        let Some(pid) = info["child-pid"].as_u64() else { return Ok(()) };
        for map in ["uid_map", "gid_map"] {
            fs::write(format!("/proc/{pid}/{map}"), ID_MAP)?;
        }
        self.go.write_all(b"\n")
    }
}
