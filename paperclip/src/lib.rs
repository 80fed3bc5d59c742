#![doc = include_str!("../README.md")]
//!
//! [`serve`] is the worker of a sandbox-provider plugin, a [`Board`] has people decide network
//! requests there, and [`BridgePreset`] lets an agent of your own runs call Paperclip. [`install`]
//! puts the plugin into a server.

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
