//! What the host and a sandbox's first process say to each other.
//!
//! Both ends are the same executable. Each message is one byte with descriptors attached. A
//! request brings a socket of its own for its replies, so that requests never wait on each other.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process;

use rustix::fs::{Access, access};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use serde::{Deserialize, Serialize};

/// What the first process does to itself before it starts anything. It comes in a variable.
#[derive(Deserialize, Serialize)]
pub(super) struct Confinement {
    /// Whether it starts as root, and must become the agent.
    pub(super) drops_root: bool,
    /// The limits that no cgroup enforces.
    pub(super) processes: Option<u64>,
    pub(super) cpus: Vec<usize>,
    /// The most disk space that one call may reserve.
    pub(super) allocation: u64,
}

/// Where the proxy listens: a JVM's settings must name it beforehand.
pub(super) const PROXY_PORT: u16 = 61080;

/// The first message in, with the `stop` FIFO; and the reply, with the sandbox's root folder.
pub(super) const HELLO: u8 = b'H';
/// With the reply socket, a file holding the command, and its stdin, stdout and stderr. The reply
/// socket then takes signal numbers, and gives the wait status.
pub(super) const EXEC: u8 = b'E';
/// With the reply socket, which holds a port; and the reply, with a listener on the sandbox's loopback.
pub(super) const LISTEN: u8 = b'L';

const MAX_FDS: usize = 5;

pub(super) fn send(socket: impl AsFd, tag: u8, fds: &[BorrowedFd<'_>]) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(fds));
    sendmsg(socket, &[IoSlice::new(&[tag])], &mut control, SendFlags::NOSIGNAL)?;
    Ok(())
}

pub(super) fn receive(socket: impl AsFd) -> io::Result<(u8, Vec<OwnedFd>)> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let mut tag = [0];
    let flags = RecvFlags::CMSG_CLOEXEC;
    if recvmsg(socket, &mut [IoSliceMut::new(&mut tag)], &mut control, flags)?.bytes == 0 {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    match control.drain().next() {
        Some(RecvAncillaryMessage::ScmRights(fds)) => Ok((tag[0], fds.collect())),
        _ => Ok((tag[0], Vec::new())),
    }
}

/// Reads what `Command::encode` wrote.
pub(super) fn decode(encoded: &[u8]) -> Option<process::Command> {
    let mut fields = encoded.strip_suffix(&[0])?.split(|byte| *byte == 0).map(OsStr::from_bytes);
    let cwd = fields.next()?;
    let mut env = Vec::new();
    while let Some(name) = fields.next().filter(|name| !name.is_empty()) {
        env.push((name, fields.next()?));
    }
    let name = fields.next()?;
    let path = env.iter().rfind(|it| it.0 == "PATH").filter(|_| !name.as_bytes().contains(&b'/'));
    let found = path.and_then(|it| native_program(it.1, name));
    let mut command = process::Command::new(found.as_deref().map_or(name, Path::as_os_str));
    command.arg0(name).args(fields).current_dir(cwd).process_group(0).env_clear().envs(env);
    Some(command)
}

/// Given a path, std starts a program with no costly fork. Scripts are left to its own search.
fn native_program(path: &OsStr, name: &OsStr) -> Option<PathBuf> {
    let mut all = std::env::split_paths(path).map(|folder| folder.join(name));
    let first = all.find(|it| it.is_relative() || access(it, Access::EXEC_OK).is_ok())?;
    let mut magic = [0; 4];
    (first.is_absolute() && first.is_file()).then(|| File::open(&first)?.read_exact(&mut magic));
    (magic == *b"\x7fELF").then_some(first)
}
