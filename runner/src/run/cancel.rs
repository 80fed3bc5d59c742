//! Tells a run to end early.

use tokio_util::sync::CancellationToken;

/// Cancels one [`Run`](crate::Run).
#[derive(Clone, Debug)]
pub struct Canceller {
    /// Interrupts the copy, a set-up or the agent. A drain cancels only this: the work that a
    /// check judges is paid for.
    pub(super) work: CancellationToken,
    pub(super) check: CancellationToken,
}

impl Canceller {
    /// As [`Run::cancel`](crate::Run::cancel). It does nothing once the agent and any check have
    /// ended.
    pub fn cancel(&self) {
        self.check.cancel();
        self.work.cancel();
    }
}
