//! Keeps signals from ending the process while it writes the user's files.

use std::sync::{Mutex, PoisonError};

use tokio::signal::unix::{SignalKind, signal};

use crate::failure::Failure;

static IS_RAISED: Mutex<bool> = Mutex::new(false);

/// From now on SIGINT, SIGTERM and SIGHUP do nothing: all that is left is to write and to report.
pub(crate) fn raise() -> Result<(), Failure> {
    *IS_RAISED.lock().unwrap_or_else(PoisonError::into_inner) = true;
    // Tokio's handlers stay for the life of the process.
    [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()]
        .into_iter()
        .try_for_each(|kind| signal(kind).map(drop))
        .map_err(|error| Failure::sandbox(format!("cannot handle signals: {error}")))
}

/// Ends the process, unless the shield is raised.
pub(crate) fn exit(code: i32) {
    // Held to the end, so that no writing starts meanwhile.
    let is_raised = IS_RAISED.lock().unwrap_or_else(PoisonError::into_inner);
    if !*is_raised {
        #[allow(clippy::exit, reason = "this is the program, not a library")]
        std::process::exit(code);
    }
}
