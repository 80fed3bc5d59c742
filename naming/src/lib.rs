//! Sandbox names that fit every provider, and labels that say who owns a sandbox.
//!
//! ```
//! use sandlease_naming::{Identity, NameRule, Namer};
//!
//! let identity = Identity::default()
//!     .with_company("acme")
//!     .with_agent("7c9e6679")
//!     .with_agent_name("Code Reviewer");
//!
//! let name = Namer::new("ci", NameRule::LOCAL).name(&identity, "lease-1");
//! assert_eq!(name.as_str(), "pc-acme-code-reviewer-gwvs73xjqv");
//!
//! // A tighter rule cuts the readable part, never the hash.
//! let name = Namer::new("ci", NameRule::SHOREGUARD).name(&identity, "lease-1");
//! assert_eq!(name.as_str(), "pc-ac-co-gwvs73xjqv");
//! ```
//!
//! A name is for people to read. Programs learn whose sandbox it is from its
//! labels, through [`Ownership`].
#![cfg_attr(doctest, doc = include_str!("../README.md"))]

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
