#![doc = include_str!("../README.md")]

mod error;
mod identity;
mod labels;
mod name;
mod namer;
pub mod paperclip;

pub use error::{Error, ErrorKind};
pub use identity::Identity;
pub use labels::{Labels, OWNER_LABEL, Ownership, check_label};
pub use name::{NameRule, SandboxName};
pub use namer::Namer;
