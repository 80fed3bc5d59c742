//! Tells a run to end early.

use tokio::sync::watch;

/// How soon a run is to end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Urgency {
    None,
    /// A set-up or the agent is interrupted, but a check may finish: the work is paid for.
    Drain,
    Now,
}

pub(super) fn channel() -> (Canceller, Cancelled) {
    let (sender, receiver) = watch::channel(Urgency::None);
    (Canceller(sender), Cancelled(receiver))
}

/// Cancels one [`Run`](super::Run).
#[derive(Clone, Debug)]
pub struct Canceller(watch::Sender<Urgency>);

impl Canceller {
    /// As [`Run::cancel`](super::Run::cancel). It does nothing once the agent and any check have
    /// ended.
    pub fn cancel(&self) {
        self.raise(Urgency::Now);
    }

    pub(crate) fn raise(&self, urgency: Urgency) {
        self.0.send_modify(|now| *now = urgency.max(*now));
    }
}

pub(super) struct Cancelled(watch::Receiver<Urgency>);

impl Cancelled {
    pub(super) fn has_reached(&self, urgency: Urgency) -> bool {
        *self.0.borrow() >= urgency
    }

    pub(super) async fn reaches(&mut self, urgency: Urgency) {
        drop(self.0.wait_for(|now| *now >= urgency).await);
    }
}
