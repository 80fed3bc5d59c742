//! boxd's timer counts from when a request arrives, and a lease has a deadline.

use std::time::{Duration, SystemTime};

use tokio::time::Instant;

use crate::{Machine, Result};

const MARGIN: Duration = Duration::from_secs(5);
const SHORTEST: Duration = Duration::from_secs(1);
const LONGEST: Duration = Duration::from_secs(u32::MAX as u64);

/// A timer that fires by a deadline, provided that its request is not slow.
pub(super) struct Timer {
    pub(super) after: Duration,
    slack: Duration,
    made: Instant,
}

impl Timer {
    pub(super) fn until(deadline: SystemTime) -> Self {
        let left = deadline.duration_since(SystemTime::now()).unwrap_or_default();
        // Never 0, which would clear the timer.
        let seconds = (left - MARGIN.min(left / 10)).clamp(SHORTEST, LONGEST).as_secs();
        let after = Duration::from_secs(seconds);
        Self { after, slack: left.saturating_sub(after), made: Instant::now() }
    }

    /// Whether the timer meets its deadline if boxd has it by now.
    pub(super) fn is_in_time(&self) -> bool {
        self.made.elapsed() < self.slack
    }
}

pub(super) async fn set(machine: &Machine, deadline: SystemTime) -> Result<()> {
    for _ in 0..3 {
        let timer = Timer::until(deadline);
        machine.set_delete_after(Some(timer.after)).await?;
        if timer.is_in_time() || timer.after == SHORTEST {
            break;
        }
    }
    Ok(())
}
