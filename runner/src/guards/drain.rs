//! Knows a runner's active runs, so that they can be brought to an end.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;

use crate::Canceller;
use crate::error::{Error, ErrorKind, Result};
use crate::run::Urgency;

/// What a [drain](crate::Runner::drain) found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Drained {
    /// The runs that ended by themselves.
    pub finished: usize,
    /// The runs that were still active at the deadline.
    pub interrupted: usize,
}

#[derive(Debug, Default)]
struct State {
    is_draining: bool,
    admitted: u64,
    active: HashMap<u64, Canceller>,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Roster(Arc<watch::Sender<State>>);

/// A run's place on the roster, which it gives up once its lease is released.
pub(crate) struct Place(Roster, u64);

impl Roster {
    pub(crate) fn check_open(&self) -> Result<()> {
        if self.0.borrow().is_draining {
            return Err(Error::new(
                ErrorKind::Cancelled,
                "the runner is draining, and starts nothing new",
            ));
        }
        Ok(())
    }

    pub(crate) fn admit(&self, canceller: Canceller) -> Result<Place> {
        let mut number = 0;
        self.0.send_modify(|state| {
            state.admitted += 1;
            number = state.admitted;
            state.active.insert(number, canceller);
        });
        // Checked after, so that a drain either sees this run or is seen by it.
        let place = Place(self.clone(), number);
        self.check_open().map(|()| place)
    }

    pub(crate) async fn drain(&self, grace: Duration) -> Drained {
        self.0.send_modify(|state| state.is_draining = true);
        let mut state = self.0.subscribe();
        let active = state.borrow().active.len();
        let mut all_ended = async || drop(state.wait_for(|state| state.active.is_empty()).await);
        let _ = tokio::time::timeout(grace, all_ended()).await;
        let late: Vec<_> = self.0.borrow().active.values().cloned().collect();
        late.iter().for_each(|run| run.raise(Urgency::Drain));
        all_ended().await;
        Drained { finished: active.saturating_sub(late.len()), interrupted: late.len() }
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.0.0.send_modify(|state| drop(state.active.remove(&self.1)));
    }
}
