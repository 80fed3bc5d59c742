#![doc = include_str!("../README.md")]

mod adapters;
mod decoder;
mod document;
mod error;
pub mod event;
mod input;
mod json;
mod line;
mod outcome;
#[cfg(feature = "futures")]
mod stream;

pub use decoder::Decoder;
pub use error::{Error, ErrorKind};
#[doc(no_inline)]
pub use event::{Block, Event};
pub use input::Input;
pub use json::{Json, SharedText, Text};
pub use line::Line;
pub use outcome::{FailureKind, Fold, Outcome, Status, Tokens};
