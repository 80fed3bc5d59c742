//! What keeps unattended runs within bounds. Each part stands alone.

mod budget;
pub(crate) mod deadline;
pub(crate) mod loops;

pub(crate) use self::budget::forget_run;
pub(crate) use self::deadline::Deadline;
pub(crate) use budget::Reservation;
pub use budget::{Budget, Budgets};
