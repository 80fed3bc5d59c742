//! The host's handle to a sandbox that this process started.

use std::fs::File;
use std::io::{self, Read};
use std::net::TcpListener;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{self, ExitStatus, Stdio};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{AddressFamily, SendFlags, SocketFlags, SocketType, socketpair, sockopt};
use sandlease_gate::Gate;
use sandlease_sandbox_core::{
    Access, Command, Ending, Error, ErrorKind, Execution, Result, Signal,
};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::{Mutex, watch};

use super::bwrap::{self, Arguments};
use super::error::{blocking, control_error};
use super::folder::Folder;
use super::layout::{Env, Layout};
use super::limits::Watchdog;
use super::{Mapping, User, init, protocol, sys};

use crate::paths::LIBRARIES;

const START_PATIENCE: Duration = Duration::from_secs(60);
const EXIT_PATIENCE: Duration = Duration::from_secs(30);
const MAX_STDERR_BYTES: u64 = 4096;

/// Dropping it closes the control socket, which ends the sandbox.
#[derive(Debug)]
pub(super) struct Running {
    control: Socket,
    /// Set once bubblewrap has ended and been reaped, to what that means if it never got ready.
    ended: watch::Receiver<Option<Error>>,
    /// The variables that every command starts from.
    env: Env,
    workspace: String,
    user: User,
    /// The listener outlasts each set of rules, so that running commands keep their proxy's port.
    proxy: Mutex<Option<(TcpListener, Gate)>>,
    pub(super) watchdog: Arc<Watchdog>,
}

impl Running {
    pub(super) async fn start(layout: Arc<Layout>, folder: Folder) -> Result<Self> {
        if !sys::is_in_the_executable(&init::ENTRY) {
            return Err(Error::new(
                ErrorKind::Unsupported,
                "the local provider must be linked into the executable, not into a library that \
                 it loads; call the `sandlease` command in its place",
            ));
        }
        let running = blocking(move || Self::launch(&layout, &folder)).await?;
        match tokio::time::timeout(START_PATIENCE, running.control.receive()).await {
            Ok(Ok(mut root)) => {
                running.watchdog.watch(root.pop());
                Ok(running)
            }
            Ok(Err(_)) => Err(running.gone().await.unwrap_or_else(|| bwrap::explain("", ""))),
            Err(_) => Err(Error::new(
                ErrorKind::Unavailable,
                "the sandbox did not start in a minute; check the machine's load",
            )),
        }
    }

    fn launch(layout: &Layout, folder: &Folder) -> Result<Self> {
        let user = User::of_this_process()?;
        let stop = folder.claim(user)?;
        let record = folder.record()?.unwrap_or_default();
        let ((nodes, env), workspace) =
            (layout.plan(folder, &record, user)?, record.workspace().into());
        let (watchdog, cgroups, confinement) =
            layout.enforcer.prepare(folder, user).map_err(|error| folder.error(error))?;
        let watchdog = Arc::new(watchdog);
        let launch = || -> io::Result<_> {
            let mut arguments = Arguments::new(&nodes, layout.enforcer.memory)?;
            let mapping = user.add_to(&mut arguments)?;
            arguments.add("--setenv", &[&"LD_LIBRARY_PATH", &LIBRARIES]);
            arguments.add("--setenv", &[&init::MARKER, &serde_json::to_string(&confinement)?]);
            // Our executable is passed as stdout, so that it needs no path inside.
            arguments.flags("-- /proc/self/fd/1");

            let (control, theirs) = Socket::pair()?;
            // The kernel caps the descriptors in flight, so few messages may queue.
            sockopt::set_socket_send_buffer_size(&control.0, 0)?;
            protocol::send(&control.0, protocol::HELLO, &[stop.as_fd()])?;
            let mut bwrap = process::Command::new(layout.bwrap());
            bwrap.args(arguments.words).env_clear().current_dir("/");
            bwrap.stdin(theirs).stdout(File::open("/proc/self/exe")?).stderr(Stdio::piped());
            // Out of the terminal's process group, so that Ctrl-C is the caller's to handle.
            bwrap.process_group(0);
            sys::prepare(&mut bwrap, cgroups, arguments.fds);
            let (report, ended) = watch::channel(None);
            let own = watchdog.clone();
            thread::Builder::new().name("sandbox".to_owned()).spawn(move || {
                let ended = run(bwrap, mapping, &own);
                own.finish();
                report.send(Some(ended))
            })?;
            Ok(Self { control, ended, env, workspace, user, proxy: Mutex::default(), watchdog })
        };
        launch().map_err(|error| control_error(&folder.name, error))
    }

    pub(super) fn is_alive(&self) -> bool {
        self.ended.borrow().is_none()
    }

    /// Waits for bubblewrap itself to end, after a stop.
    pub(super) async fn gone(&self) -> Option<Error> {
        let mut ended = self.ended.clone();
        let ended = tokio::time::timeout(EXIT_PATIENCE, ended.wait_for(Option::is_some)).await;
        ended.ok()?.ok()?.clone()
    }

    /// A listener on the sandbox's own loopback, so that no relay is needed.
    pub(super) async fn listen(&self, port: u16) -> io::Result<TcpListener> {
        let (replies, theirs) = Socket::pair()?;
        rustix::net::send(&replies.0, &port.to_ne_bytes(), SendFlags::NOSIGNAL)?;
        self.control.send(protocol::LISTEN, &[theirs.as_fd()]).await?;
        drop(theirs);
        let listener = replies.receive().await?.pop();
        Ok(listener.ok_or_else(|| io::Error::other(format!("its port {port} is taken")))?.into())
    }

    /// Replaces the proxy's rules, which closes its connections.
    pub(super) async fn serve_proxy(&self, mut gate: Gate, access: &Access) -> io::Result<()> {
        let mut proxy = self.proxy.lock().await;
        let listener = match proxy.take() {
            Some((listener, _)) => listener,
            None => self.listen(protocol::PROXY_PORT).await?,
        };
        gate.serve_proxy(listener.try_clone()?, access)?;
        *proxy = Some((listener, gate));
        Ok(())
    }

    pub(super) async fn exec(&self, mut command: Command) -> io::Result<Execution> {
        if let Some((_, gate)) = &*self.proxy.lock().await {
            command = command.with_default_env(gate.env());
        }
        let (replies, theirs) = Socket::pair()?;
        let own = command.get_env().clone();
        let command = command.envs(self.env.clone()).envs(own);
        // In memory, since variables may be secret; in a file, since a message is too small.
        let request = bwrap::in_memory(&command.encode(&self.workspace))?;
        let ((input, stdin), (stdout, output), (stderr, errors)) =
            (io::pipe()?, io::pipe()?, io::pipe()?);
        let fds = [theirs.as_fd(), request.as_fd(), input.as_fd(), output.as_fd(), errors.as_fd()];
        // Opening `/dev/stdout` needs the pipe's owner.
        fds[2..].iter().try_for_each(|pipe| self.user.give(*pipe))?;
        self.control.send(protocol::EXEC, &fds).await?;

        let replies = Arc::new(replies);
        let signals = replies.clone();
        Execution::over_pipes(
            [stdin.into(), stdout.into(), stderr.into()],
            command.get_timeout(),
            async move { replies.ending().await.unwrap_or(Ending::Lost) },
            move |signal| signals.signal(signal),
        )
    }
}

/// Runs bubblewrap to its end under the watchdog, and explains what it printed.
fn run(mut bwrap: process::Command, mapping: Option<Mapping>, watchdog: &Watchdog) -> Error {
    let mut child = match bwrap.spawn() {
        Ok(child) => child,
        Err(error) => {
            let message = format!(
                "cannot run {}: {error}; install bubblewrap, with `apt install bubblewrap` or \
                 `dnf install bubblewrap`",
                bwrap.get_program().display()
            );
            return Error::new(ErrorKind::Setup, message).with_source(error);
        }
    };
    drop(bwrap);
    let mut printed = Vec::new();
    if let Some(Err(error)) = mapping.map(Mapping::write) {
        printed = format!("cannot map users: {error}\n").into_bytes();
    }
    if let Some(stderr) = child.stderr.take() {
        // It is silent until it ends.
        let mut is_silent = [PollFd::new(&stderr, PollFlags::IN)];
        while let Ok(pause) = Timespec::try_from(watchdog.pause())
            && matches!(poll(&mut is_silent, Some(&pause)), Ok(0) | Err(rustix::io::Errno::INTR))
        {
            watchdog.check();
        }
        let _ = stderr.take(MAX_STDERR_BYTES).read_to_end(&mut printed);
    }
    let status = child.wait().map_or_else(|error| error.to_string(), |status| status.to_string());
    let said = if printed.is_empty() { status.into() } else { String::from_utf8_lossy(&printed) };
    bwrap::explain(&said, &rustix::system::uname().release().to_string_lossy())
}

#[derive(Debug)]
struct Socket(AsyncFd<OwnedFd>);

impl Socket {
    /// Our end, and a blocking end for the sandbox.
    fn pair() -> io::Result<(Self, OwnedFd)> {
        let (ours, theirs) =
            socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        rustix::io::ioctl_fionbio(&ours, true)?;
        Ok((Self(sys::register(ours, Interest::READABLE | Interest::WRITABLE)?), theirs))
    }

    async fn send(&self, tag: u8, fds: &[BorrowedFd<'_>]) -> io::Result<()> {
        self.0.async_io(Interest::WRITABLE, |socket| protocol::send(socket, tag, fds)).await
    }

    async fn receive(&self) -> io::Result<Vec<OwnedFd>> {
        Ok(self.0.async_io(Interest::READABLE, |socket| protocol::receive(socket)).await?.1)
    }

    fn signal(&self, signal: Signal) {
        let _ = rustix::net::send(&self.0, &signal.number().to_ne_bytes(), SendFlags::NOSIGNAL);
    }

    async fn ending(&self) -> Option<Ending> {
        let mut status = [0; 4];
        let mut read = |socket: &OwnedFd| match rustix::io::read(socket, &mut status) {
            // A signal that came too late to be read shows as a reset, ahead of the status.
            Err(rustix::io::Errno::CONNRESET) => Ok(rustix::io::read(socket, &mut status)?),
            read => Ok(read?),
        };
        let length = self.0.async_io(Interest::READABLE, &mut read).await.ok()?;
        let status =
            (length == status.len()).then(|| ExitStatus::from_raw(i32::from_ne_bytes(status)))?;
        status.code().map(Ending::Exited).or(status.signal().map(Ending::Signaled))
    }
}
