//! Running one command: what to run, and the handle to it.

mod command;
mod execution;
#[cfg(unix)]
mod pipes;

pub use command::Command;
pub use execution::{Captured, Driver, Ending, Execution, Input, Output, Process, Signal};
