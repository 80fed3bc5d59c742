//! A sandbox's first process: it starts commands for the host, reaps orphans, and takes every
//! process with it when it ends.
//!
//! The agent has its uid. Signals from inside do nothing to process 1; being undumpable keeps
//! debuggers out, and the seccomp filter closes the other ways in.

mod confine;
mod seccomp;

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::net::{Ipv4Addr, TcpListener};
use std::os::fd::{AsFd, OwnedFd};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::net::SendFlags;
use rustix::process::{self, Pid, Signal, WaitOptions};

use super::caches::shelves;
use super::{protocol, sys};

/// The exit codes that shells use for a command that could not be started.
const CANNOT_RUN: i32 = 126;
const NOT_FOUND: i32 = 127;

pub(super) const MARKER: &str = "SANDLEASE_SANDBOX_INIT";

#[used]
#[expect(unsafe_code, reason = "the loader calls it before `main`, and it needs no runtime")]
#[unsafe(link_section = ".init_array")]
pub(super) static ENTRY: extern "C" fn() = entry;

/// Runs in every program that links this crate, and does nothing there.
extern "C" fn entry() {
    if std::process::id() == 1
        && let Some(confinement) = std::env::var_os(MARKER)
    {
        let Err(error) = serve(confinement.as_encoded_bytes()) else { sys::exit(0) };
        // Bubblewrap's stderr is a pipe to the host, which puts this in its error.
        let _ = writeln!(io::stderr(), "the sandbox's first process failed: {error}");
        sys::exit(1);
    }
}

fn serve(confinement: &[u8]) -> io::Result<()> {
    sys::close_inherited_descriptors()?;
    sys::reset_signals();
    let (child_events, on_child) = io::pipe()?;
    signal_hook::low_level::pipe::register(libc::SIGCHLD, on_child)?;
    confine::apply(&serde_json::from_slice(confinement)?)?;
    shelves::unfold();
    let control = io::stdin();
    let stop = protocol::receive(&control)?.1.pop().ok_or(io::ErrorKind::InvalidData)?;
    protocol::send(&control, protocol::HELLO, &[File::open("/")?.as_fd()])?;

    // The socket on which the host follows each running command.
    let mut commands: HashMap<Pid, OwnedFd> = HashMap::new();
    loop {
        let (pids, sockets): (Vec<Pid>, Vec<_>) =
            commands.iter().map(|(pid, socket)| (*pid, socket.as_fd())).unzip();
        let watched =
            [stop.as_fd(), control.as_fd(), child_events.as_fd()].into_iter().chain(sockets);
        let mut watched: Vec<_> =
            watched.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        rustix::io::retry_on_intr(|| poll(&mut watched, None))?;
        let ready: Vec<bool> = watched.iter().map(|fd| !fd.revents().is_empty()).collect();

        if ready[0] {
            break;
        }
        for (pid, _) in pids.into_iter().zip(&ready[3..]).filter(|(_, ready)| **ready) {
            pass_on_signal(pid, &mut commands);
        }
        if ready[2] {
            let _ = rustix::io::read(&child_events, &mut [0; 4096]);
            while let Ok(Some((pid, status))) = process::wait(WaitOptions::NOHANG) {
                if let Some(socket) = commands.remove(&pid) {
                    report(&socket, status.as_raw());
                }
            }
        }
        if ready[1] {
            // The host is gone if this fails, and the sandbox must not outlive it.
            let Ok((tag, fds)) = protocol::receive(&control) else { break };
            match tag {
                protocol::EXEC => commands.extend(start(fds)),
                protocol::LISTEN => drop(listen(&fds)),
                _ => break,
            }
        }
    }
    // `stop` stays open until no process is left, so that its closing confirms the stop.
    let _ = process::kill_process_group(Pid::INIT, Signal::KILL);
    while !matches!(process::wait(WaitOptions::empty()), Err(Errno::CHILD)) {}
    Ok(())
}

fn pass_on_signal(pid: Pid, commands: &mut HashMap<Pid, OwnedFd>) {
    let mut number = [0; 4];
    let read = commands.get(&pid).map(|socket| rustix::io::read(socket, &mut number));
    let asked = Signal::from_named_raw(i32::from_ne_bytes(number));
    if read != Some(Ok(number.len())) {
        commands.remove(&pid);
    }
    let signal = asked.unwrap_or(Signal::KILL);
    let _ = process::kill_process_group(pid, signal);
    if signal == Signal::KILL {
        // The command may have moved itself to another group.
        let _ = process::kill_process(pid, signal);
    }
}

fn report(socket: &OwnedFd, wait_status: i32) {
    let _ = rustix::net::send(socket, &wait_status.to_ne_bytes(), SendFlags::NOSIGNAL);
}

/// A request that cannot be read is dropped, which the host sees as a lost command.
fn start(fds: Vec<OwnedFd>) -> Option<(Pid, OwnedFd)> {
    let [socket, request, stdin, stdout, stderr] = fds.try_into().ok()?;
    let (mut request, mut encoded) = (File::from(request), Vec::new());
    request.rewind().and_then(|()| request.read_to_end(&mut encoded)).ok()?;
    let mut command = protocol::decode(&encoded)?;
    match command.stdin(stdin).stdout(stdout).stderr(stderr.try_clone().ok()?).spawn() {
        Ok(child) => Some((Pid::from_child(&child), socket)),
        Err(error) => {
            let missing = command.get_current_dir().filter(|cwd| !cwd.is_dir());
            let is_unknown = missing.is_none() && error.kind() == io::ErrorKind::NotFound;
            let what = missing.map_or(command.get_program(), AsRef::as_ref);
            // Cut short, so that the write cannot block on the pipe.
            let what: String = what.to_string_lossy().chars().take(256).collect();
            let _ = rustix::io::write(stderr, format!("{what}: {error}\n").as_bytes());
            report(&socket, if is_unknown { NOT_FOUND } else { CANNOT_RUN } << 8);
            None
        }
    }
}

fn listen(fds: &[OwnedFd]) -> io::Result<()> {
    let socket = fds.first().ok_or(io::ErrorKind::InvalidData)?;
    let mut port = [0; 2];
    rustix::io::read(socket, &mut port)?;
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, u16::from_ne_bytes(port)))?;
    protocol::send(socket, protocol::LISTEN, &[listener.as_fd()])
}
