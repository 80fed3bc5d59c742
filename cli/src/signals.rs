//! Ctrl-C and SIGTERM.

use tokio::{
    signal::unix::{SignalKind, signal},
    sync::watch,
};

use crate::failure::Failure;

pub(crate) const INTERRUPTED: u8 = 130;

/// Counts the signals from now on, so that the caller can wind down. At the `last` one the user
/// has insisted: the process ends at once, and a sweep tidies up after it.
///
/// It runs on a worker thread, so it works while the main thread is stuck writing.
pub(crate) fn count(last: u8) -> Result<watch::Receiver<u8>, Failure> {
    let listen = |kind| {
        signal(kind).map_err(|error| Failure::sandbox(format!("cannot handle signals: {error}")))
    };
    let mut interrupt = listen(SignalKind::interrupt())?;
    let mut terminate = listen(SignalKind::terminate())?;
    let (counter, count) = watch::channel(0);
    tokio::spawn(async move {
        for seen in 1..=last {
            tokio::select! {
                _ = interrupt.recv() => {}
                _ = terminate.recv() => {}
            }
            counter.send_replace(seen);
        }
        #[allow(clippy::exit, reason = "this is the program, not a library")]
        std::process::exit(INTERRUPTED.into());
    });
    Ok(count)
}
