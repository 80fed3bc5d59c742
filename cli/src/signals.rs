//! Ctrl-C, SIGTERM and SIGHUP.

use std::io::{self, IsTerminal};
use std::sync::OnceLock;

use sandlease::runner::Canceller;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::watch;

use crate::failure::Failure;

pub(crate) const INTERRUPTED: u8 = 130;

/// The run that may apply its changes. Once it has begun to, no signal ends the process.
pub(crate) static RUN: OnceLock<Canceller> = OnceLock::new();

#[derive(Clone, Copy, Default)]
pub(crate) struct Seen {
    pub(crate) count: u8,
    /// Whether the latest was SIGTERM or SIGHUP, which are in less of a hurry than Ctrl-C.
    pub(crate) is_terminate: bool,
}

/// Counts the signals from now on, so that the caller can wind down. At the `last` one the user
/// has insisted: the process ends at once, and a sweep tidies up after it. SIGHUP never
/// insists, since one closed terminal can send it twice.
///
/// It runs on a worker thread, so it works while the main thread is stuck writing.
pub(crate) fn count(last: u8) -> Result<watch::Receiver<Seen>, Failure> {
    let mut interrupt = listen(SignalKind::interrupt())?;
    let mut terminate = listen(SignalKind::terminate())?;
    let mut hangup = heeds_hangup().then(|| listen(SignalKind::hangup())).transpose()?;
    let (counter, seen) = watch::channel(Seen::default());
    tokio::spawn(async move {
        let mut count = 0;
        while count < last {
            let (step, is_terminate) = tokio::select! {
                _ = interrupt.recv() => (1, false),
                _ = terminate.recv() => (1, true),
                Some(()) = async { hangup.as_mut()?.recv().await }, if counter.borrow().count == 0 => (0, true),
            };
            count += step;
            counter.send_replace(Seen { count: count.max(1), is_terminate });
        }
        if RUN.get().is_none_or(Canceller::forbid_apply) {
            #[allow(clippy::exit, reason = "this is the program, not a library")]
            std::process::exit(INTERRUPTED.into());
        }
    });
    Ok(seen)
}

/// In place of [`count`], for a command that has only to write the user's files and to report.
pub(crate) fn ignore() -> Result<(), Failure> {
    // Tokio's handlers stay for the life of the process.
    let kinds = [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()];
    kinds.into_iter().try_for_each(|kind| listen(kind).map(drop))
}

fn listen(kind: SignalKind) -> Result<Signal, Failure> {
    signal(kind).map_err(|error| Failure::sandbox(format!("cannot handle signals: {error}")))
}

/// Not under `nohup`. Where there is no `/proc` to tell, its redirection does.
fn heeds_hangup() -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let ignored = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    let ignored = ignored.and_then(|mask| u128::from_str_radix(mask.trim(), 16).ok());
    ignored.map_or_else(|| io::stderr().is_terminal(), |mask| mask & 1 == 0)
}
