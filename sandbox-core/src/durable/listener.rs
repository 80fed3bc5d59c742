//! A port on the sandbox's loopback. Each of its connections is a command of the relay, whose stdin
//! and stdout are the connection, so it has a command's flow control and survives a cut as one does.

use std::time::Duration;

use tokio::io::AsyncReadExt;
use tokio::sync::mpsc::WeakUnboundedSender;

use super::DurableExec;
use super::session::Start;
use crate::{Command, Ending, Error, ErrorKind, Execution, Result, Sandbox, random_id};

/// Beyond any lease's use of one session.
const TTL: Duration = Duration::from_secs(365 * 24 * 3600);

/// A listening port inside a sandbox. Dropping it closes the port.
#[derive(Debug)]
pub struct Listener {
    port: u16,
    socket: String,
    /// Weak, so that it neither keeps a session open nor starts another after a stop.
    starts: WeakUnboundedSender<Start>,
    _holder: Execution,
}

fn perl(mode: &str) -> Command {
    Command::new("perl").args(["-e", include_str!("listener.pl"), mode]).timeout(TTL)
}

impl DurableExec {
    /// Listens on this port of the sandbox's loopback, or with 0 on a free one.
    ///
    /// # Errors
    /// As [`exec`](Self::exec), and `Unavailable` if the port cannot be had.
    pub async fn listen(&self, sandbox: &Sandbox, port: u16) -> Result<Listener> {
        let socket = format!("{port}:{}", random_id()?);
        let mut holder = self.start(sandbox, perl("port"), &socket).await?;
        let bound = holder.stdout.read_u16().await.ok();
        let starts = self.sessions.lock().get(&sandbox.id).map(|it| it.starts.downgrade());
        let Some((port, starts)) = bound.zip(starts) else {
            let why = String::from_utf8_lossy(&holder.stderr.tail(500).await).into_owned();
            let (name, why) = (&sandbox.name, why.trim());
            let message = format!("sandbox {name} cannot listen on port {port} ({why:?})");
            return Err(Error::new(ErrorKind::Unavailable, message));
        };
        Ok(Listener { port, socket, starts, _holder: holder })
    }
}

impl Listener {
    /// The port inside.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// The next connection, as a command that ends once both sides have closed. `None` once the
    /// sandbox is stopped or lost.
    pub async fn accept(&self) -> Option<Execution> {
        loop {
            let (start, started) = Start::new(perl("connection"), &self.socket);
            self.starts.upgrade()?.send(start).ok()?;
            let mut connection = started.await.ok()?.ok()?;
            if connection.stdout.read_u8().await.is_ok() {
                return Some(connection);
            }
            if connection.process.wait().await == Ending::Lost {
                return None;
            }
            // Something inside killed it, or there was no process to spare.
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }
}
