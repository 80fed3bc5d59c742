//! One command in the sandbox, fed and read by blocking code as it runs.

use std::io::{self, BufRead, BufWriter, Read, Write};

use sandlease_sandbox_core::{Command, Ending, Execution, Lease};
use tokio::sync::mpsc;

use super::blocking;
use crate::error::{Error, ErrorKind, Result};
use crate::set::path::one_line;

const CHUNK: usize = 64 * 1024;

/// Runs `command` while `feed` writes its input and `read` takes its output. `doing` completes
/// "cannot ...". Cancelling kills the command, which ends both closures.
pub(super) async fn exchange<T: Send + 'static>(
    lease: &Lease,
    doing: &str,
    command: Command,
    feed: impl FnOnce(&mut dyn Write) -> Result<()> + Send + 'static,
    read: impl FnOnce(&mut Incoming) -> Result<T> + Send + 'static,
) -> Result<T> {
    let Execution { stdin, mut stdout, stderr, process } = lease.exec(command).await?;
    let (to_sandbox, mut outgoing) = mpsc::channel::<Vec<u8>>(4);
    let (to_host, incoming) = mpsc::channel(4);

    let fed = blocking(move || {
        let mut out = BufWriter::with_capacity(CHUNK, Outgoing(to_sandbox));
        let fed = feed(&mut out);
        let _ = out.flush();
        // If the command stopped reading, its ending tells why.
        if out.get_ref().0.is_closed() { Ok(()) } else { fed }
    });
    let send = async move {
        while let Some(chunk) = outgoing.recv().await {
            if stdin.write(chunk).await.is_err() {
                break;
            }
        }
    };
    let receive = async move {
        while let Some(chunk) = stdout.chunk().await {
            if to_host.send(Vec::from(chunk)).await.is_err() {
                break;
            }
        }
    };
    let taken = blocking(move || {
        let mut incoming = Incoming { chunks: incoming, chunk: Vec::new(), at: 0, ended: false };
        Ok((read(&mut incoming), incoming.ended))
    });
    let take = async {
        let (taken, ended) = taken.await.unwrap_or_else(|error| (Err(error), false));
        let refused = taken.is_err() && !ended;
        if refused {
            process.kill();
        }
        (taken, refused)
    };
    let (fed, (), (), (taken, refused), said, ending) =
        tokio::join!(fed, send, receive, take, stderr.tail(2000), process.wait());

    fed?;
    // Output that stops short is explained by the ending; output that we refused is not.
    if refused || ending == Ending::Exited(0) {
        return taken;
    }
    let said = one_line(&said);
    let said = if said.is_empty() { said } else { format!(": {said}") };
    let message = format!("cannot {doing}: the command in the sandbox {ending}{said}");
    Err(Error::new(ErrorKind::Sandbox, message))
}

/// The error for output that our scripts would never print.
pub(super) fn garbled(what: impl std::fmt::Display) -> Error {
    let what = one_line(what.to_string().as_bytes());
    let message = format!(
        "the sandbox sent {what}, so nothing was taken from it; check that it has GNU tar, \
         coreutils and findutils, and that nothing still runs there"
    );
    Error::new(ErrorKind::Sandbox, message)
}

struct Outgoing(mpsc::Sender<Vec<u8>>);

impl Write for Outgoing {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let chunk = &bytes[..bytes.len().min(CHUNK)];
        self.0.blocking_send(chunk.to_vec()).map_err(|_| io::ErrorKind::BrokenPipe)?;
        Ok(chunk.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A command's output.
pub(super) struct Incoming {
    chunks: mpsc::Receiver<Vec<u8>>,
    chunk: Vec<u8>,
    at: usize,
    ended: bool,
}

impl BufRead for Incoming {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        while self.at >= self.chunk.len() && !self.ended {
            let next = self.chunks.blocking_recv();
            self.ended = next.is_none();
            (self.chunk, self.at) = (next.unwrap_or_default(), 0);
        }
        Ok(&self.chunk[self.at..])
    }

    fn consume(&mut self, count: usize) {
        self.at += count;
    }
}

impl Read for Incoming {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.fill_buf()?.read(buffer)?;
        self.consume(count);
        Ok(count)
    }
}
