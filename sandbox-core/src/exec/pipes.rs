//! Drives an [`Execution`] for a process on this machine.

use std::io;
use std::os::fd::OwnedFd;
use std::pin::pin;
use std::time::Duration;

use bytes::Bytes;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::unix::pipe;
use tokio::sync::watch;

use super::{Control, Driver, Ending, Execution, Input, Output, Signal};

const READ_BYTES: usize = 64 * 1024;

type Ended = watch::Receiver<Option<Ending>>;

impl Execution {
    /// For providers whose commands are processes on this machine: relays our ends of the
    /// stdin, stdout and stderr pipes, and enforces `timeout`.
    ///
    /// `exit` resolves when the process has ended, and `signal` signals its process group.
    ///
    /// # Errors
    /// If the pipes cannot be registered with the Tokio runtime. The process is then killed.
    pub fn over_pipes(
        [stdin, stdout, stderr]: [OwnedFd; 3],
        timeout: Duration,
        exit: impl Future<Output = Ending> + Send + 'static,
        signal: impl Fn(Signal) + Send + 'static,
    ) -> io::Result<Self> {
        let register = || -> io::Result<_> {
            let reader = pipe::Receiver::from_owned_fd;
            Ok((pipe::Sender::from_owned_fd(stdin)?, reader(stdout)?, reader(stderr)?))
        };
        let (stdin, stdout, stderr) = register().inspect_err(|_| signal(Signal::Kill))?;
        let (execution, driver) = Self::channel();
        let Driver { stdin: input, stdout: output, stderr: errors, mut control } = driver;
        tokio::spawn(feed(stdin, input, control.ending.subscribe()));
        tokio::spawn(drain(stdout, output, control.ending.subscribe()));
        tokio::spawn(drain(stderr, errors, control.ending.subscribe()));
        tokio::spawn(async move {
            let ending = supervise(exit, signal, &mut control, timeout).await;
            control.end(ending);
        });
        Ok(execution)
    }
}

async fn supervise(
    exit: impl Future<Output = Ending>,
    mut signal: impl FnMut(Signal),
    control: &mut Control,
    timeout: Duration,
) -> Ending {
    let mut exit = pin!(exit);
    let until_dropped = async {
        while let Some(next) = control.signal().await {
            signal(next);
        }
    };
    let is_late = tokio::select! {
        biased;
        ending = &mut exit => return ending,
        dropped = tokio::time::timeout(timeout, until_dropped) => dropped.is_err(),
    };
    signal(Signal::Kill);
    let ending = exit.await;
    if is_late { Ending::TimedOut } else { ending }
}

async fn feed(mut pipe: pipe::Sender, mut input: Output, mut ended: Ended) {
    let copy = async {
        while let Some(chunk) = input.chunk().await
            && pipe.write_all(&chunk).await.is_ok()
        {}
    };
    tokio::select! {
        () = copy => {}
        _ = ended.changed() => {}
    }
}

async fn drain(mut pipe: pipe::Receiver, output: Input, mut ended: Ended) {
    let mut buffer = Vec::with_capacity(READ_BYTES);
    loop {
        buffer.clear();
        tokio::select! {
            biased;
            _ = ended.changed() => break,
            read = pipe.read_buf(&mut buffer) => if !matches!(read, Ok(1..)) { return },
        }
        let _ = output.write(Bytes::copy_from_slice(&buffer)).await;
    }
    // A background process may hold the pipe open, so the stream ends with what is in it now.
    let pending = rustix::io::ioctl_fionread(&pipe).unwrap_or(0);
    let mut rest = vec![0; usize::try_from(pending).unwrap_or(READ_BYTES)];
    if let Ok(read @ 1..) = rustix::io::read(&pipe, &mut rest) {
        rest.truncate(read);
        let _ = output.write(rest).await;
    }
    drop(output);
    // Closing the pipe would kill that process with SIGPIPE at its next write.
    let _ = tokio::io::copy(&mut pipe, &mut tokio::io::sink()).await;
}
