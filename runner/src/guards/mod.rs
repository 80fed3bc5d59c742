//! What keeps unattended runs within bounds. Each part stands alone.

mod budget;
mod deadline;
pub(crate) mod loops;

pub use self::budget::{Budget, Budgets};
pub(crate) use self::budget::{Reservation, forget_run};
pub(crate) use self::deadline::Deadline;
