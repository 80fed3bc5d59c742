//! Keeps signals from ending the process while it writes the user's files.

use parking_lot::Mutex;
use sandlease::runner::Canceller;
use tokio::signal::unix::SignalKind;

use crate::failure::Failure;

/// Says whether the process may end now.
type MayExit = Box<dyn Fn() -> bool + Send>;

static SHIELD: Mutex<Option<MayExit>> = Mutex::new(None);

/// From now on SIGINT, SIGTERM and SIGHUP do nothing: all that is left is to write and to report.
pub(crate) fn raise() -> Result<(), Failure> {
    *SHIELD.lock() = Some(Box::new(|| false));
    // Tokio's handlers stay for the life of the process.
    let kinds = [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()];
    kinds.into_iter().try_for_each(|kind| crate::signals::listen(kind).map(drop))
}

/// Raises the shield once this run begins to apply its changes.
pub(crate) fn guard(run: Canceller) {
    *SHIELD.lock() = Some(Box::new(move || run.forbid_apply()));
}

/// Ends the process, unless the shield is raised.
pub(crate) fn exit(code: i32) {
    // Held to the end, so that no writing starts meanwhile.
    let shield = SHIELD.lock();
    if shield.as_ref().is_none_or(|may_exit| may_exit()) {
        #[allow(clippy::exit, reason = "this is the program, not a library")]
        std::process::exit(code);
    }
}
