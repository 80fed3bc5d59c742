//! Commands that survive a dropped connection, for providers whose own exec does not.
//! The [front page](crate#commands-that-survive-a-dropped-connection) says how.

mod channel;
mod link;
mod listener;
mod session;

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use link::{Link, retry};
pub use listener::Listener;
use parking_lot::Mutex;
use session::{Session, Start};

use crate::{Command, Error, ErrorKind, Execution, Result, Sandbox};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
const END_PROCESSES: &str = include_str!("end_processes.pl");

/// A provider's plain exec.
#[async_trait]
pub trait Transport: fmt::Debug + Send + Sync + 'static {
    /// Runs `argv`, which holds no secret and no line break, for as long as the handle lives. A
    /// terminal will do, and so will input that cannot be closed. Its ending is not relied on.
    ///
    /// # Errors
    /// `Unavailable` is tried again. While commands run, so is all but `NotFound`, `NotRunning` and
    /// `Denied`.
    async fn open(&self, sandbox: &Sandbox, argv: &[&str]) -> Result<Execution>;
}

/// Which process keeps a sandbox alive. Nothing inside tells it from one that a command left behind.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub enum EntryPoint {
    /// Process 1, or another user's process.
    Init,
    /// The user's oldest process but for process 1, as under a supervisor. Its descendants count too.
    OldestProcess,
}

/// Runs commands over a [`Transport`], with one connection for each sandbox.
///
/// A command is [lost](crate::Ending::Lost) only if its sandbox was stopped, or could not be
/// reached for five minutes.
#[derive(Debug)]
pub struct DurableExec {
    transport: Arc<dyn Transport>,
    /// By sandbox id.
    sessions: Mutex<HashMap<crate::SandboxId, Session>>,
}

impl DurableExec {
    /// Connects to nothing yet.
    pub fn new(transport: Arc<dyn Transport>) -> Self {
        Self { transport, sessions: Mutex::default() }
    }

    /// As [`SandboxProvider::exec`](crate::SandboxProvider::exec). The workspace is made if it is
    /// missing. Commands inherit the variables of the plain exec.
    ///
    /// # Errors
    /// As [`Command::check`] and the transport, and `Setup` if the sandbox lacks Perl.
    pub async fn exec(&self, sandbox: &Sandbox, command: Command) -> Result<Execution> {
        command.check()?;
        self.start(sandbox, command, "").await
    }

    async fn start(&self, sandbox: &Sandbox, command: Command, socket: &str) -> Result<Execution> {
        // A session that ends before it takes the command has not started it.
        for _ in 0..3 {
            let (start, started) = Start::new(command.clone(), socket);
            self.submit(sandbox, start)?;
            if let Ok(started) = started.await {
                return started;
            }
        }
        let message = format!("sandbox {} keeps being stopped under us", sandbox.name);
        Err(Error::new(ErrorKind::Unavailable, message))
    }

    fn submit(&self, sandbox: &Sandbox, start: Start) -> Result<()> {
        let mut sessions = self.sessions.lock();
        sessions.retain(|_, session| !session.starts.is_closed());
        let spawn = || Session::spawn(self.transport.clone(), sandbox.clone());
        let session = sessions.remove(&sandbox.id).map_or_else(spawn, Ok)?;
        let _ = session.starts.send(start);
        sessions.insert(sandbox.id.clone(), session);
        Ok(())
    }

    /// Kills every process of the sandbox's user, whoever started it, and confirms that. It spares
    /// process 1 and the image's own entry point.
    ///
    /// # Errors
    /// As the transport, and `Unavailable` if a process would not end.
    pub async fn end_processes(&self, sandbox: &Sandbox, entry_point: EntryPoint) -> Result<()> {
        self.forget(sandbox);
        let spares_oldest = u8::from(entry_point == EntryPoint::OldestProcess);
        let program = format!("$::spares_oldest = {spares_oldest};\n{END_PROCESSES}");
        let end = || async {
            let (_, left) = Link::open(&*self.transport, sandbox, &program, "").await?;
            if left.count() == Some(0_u32) {
                return Ok(());
            }
            let message = format!("processes in sandbox {} would not end; remove it", sandbox.name);
            Err(Error::new(ErrorKind::Unavailable, message))
        };
        retry(CONNECT_TIMEOUT, end).await
    }

    /// As [`forget`](Self::forget), for a sandbox that is being parked: first dismisses the relay,
    /// if it has no commands, so that none piles up there.
    pub async fn close(&self, sandbox: &Sandbox) {
        let session = self.sessions.lock().remove(&sandbox.id);
        if let Some(session) = session {
            session.close().await;
        }
    }

    /// Drops the connection to a sandbox that is being stopped or destroyed. Its commands
    /// are reported as lost; any that still run there end at their timeouts.
    pub fn forget(&self, sandbox: &Sandbox) {
        self.sessions.lock().remove(&sandbox.id);
    }
}
