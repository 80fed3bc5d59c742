//! What keeps unattended runs within bounds. Each part stands alone.

mod budget;
pub(crate) mod drain;
mod loops;
pub(crate) mod progress;

pub use budget::{Budget, Budgets, Reservation};
pub use drain::Drained;
pub use loops::{LoopBreaker, LoopEvidence};
