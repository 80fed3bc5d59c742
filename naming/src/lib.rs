#![doc = include_str!("../README.md")]
//!
//! A name is for people to read. Programs learn whose sandbox it is from its labels, through
//! [`Ownership`].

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
