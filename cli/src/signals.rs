//! Ctrl-C and SIGTERM.

use tokio::{
    signal::unix::{SignalKind, signal},
    sync::watch,
};

use crate::failure::Failure;

pub(crate) const INTERRUPTED: u8 = 130;

#[derive(Clone, Copy, Default)]
pub(crate) struct Seen {
    pub(crate) count: u8,
    /// Whether the latest was SIGTERM, which is in less of a hurry than Ctrl-C.
    pub(crate) is_terminate: bool,
}

/// Counts the signals from now on, so that the caller can wind down. At the `last` one the user
/// has insisted: the process ends at once, and a sweep tidies up after it.
///
/// It runs on a worker thread, so it works while the main thread is stuck writing.
pub(crate) fn count(last: u8) -> Result<watch::Receiver<Seen>, Failure> {
    let listen = |kind| {
        signal(kind).map_err(|error| Failure::sandbox(format!("cannot handle signals: {error}")))
    };
    let mut interrupt = listen(SignalKind::interrupt())?;
    let mut terminate = listen(SignalKind::terminate())?;
    let (counter, seen) = watch::channel(Seen::default());
    tokio::spawn(async move {
        for count in 1..=last {
            let is_terminate = tokio::select! {
                _ = interrupt.recv() => false,
                _ = terminate.recv() => true,
            };
            counter.send_replace(Seen { count, is_terminate });
        }
        #[allow(clippy::exit, reason = "this is the program, not a library")]
        std::process::exit(INTERRUPTED.into());
    });
    Ok(seen)
}
