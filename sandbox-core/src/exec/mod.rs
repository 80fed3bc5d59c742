//! Running one command: what to run, and the handle to it.

mod command;
mod execution;
mod pipes;
mod streams;

pub use command::Command;
pub use execution::{Captured, Control, Driver, Ending, Execution, Process, Signal};
pub use streams::{Input, Output};
