//! sandlease in [Paperclip](https://github.com/paperclipai/paperclip): [`serve`] is the worker of a
//! sandbox-provider plugin, a [`Board`] has people decide network requests there, and
//! [`BridgePreset`] lets an agent of your own runs call it. [`install`] puts the plugin into a server.
//!
//! # Let an agent of your own runs call Paperclip
//!
//! ```
//! use sandlease_gate::Bridge;
//! use sandlease_paperclip::BridgePreset;
//!
//! let bridge = Bridge::paperclip("http://127.0.0.1:3100", &"the run's token".into())?;
//! let bridge = bridge.with_opt_in("email")?;
//! assert!(bridge.with_opt_in("approvals").is_err());
//! # Ok::<(), sandlease_sandbox_core::Error>(())
//! ```
#![cfg_attr(doctest, doc = include_str!("../README.md"))]

mod api;
mod board;
mod bridge;
mod install;
mod worker;

pub use board::Board;
pub use bridge::BridgePreset;
pub use install::install;
pub use worker::{Backend, Environments, Settings, serve};

/// The label of a lease that holds its issue's id as people see it, such as `ACM-3`.
pub const ISSUE_LABEL: &str = "paperclip-issue";
