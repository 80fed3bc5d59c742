#![doc = include_str!("../README.md")]
//!
//! A sandbox has an empty root, read-only system folders, a private workspace and home, uid 1000,
//! an empty environment, and no network but through the gate. It needs bubblewrap 0.8 or later.
//!
//! There is no second binary to install and nothing to add to `main`: a sandbox's first process is
//! your own executable, taken over before `main` runs. So this crate must be linked into the
//! executable, not into a library that it loads.

mod builder;
#[cfg(target_os = "linux")]
mod linux;
#[cfg_attr(not(target_os = "linux"), expect(dead_code))]
mod paths;
#[cfg_attr(not(target_os = "linux"), expect(dead_code))]
mod toolchains;
#[cfg(not(target_os = "linux"))]
mod unsupported;

pub use builder::{LocalBuilder, Mount};
#[cfg(target_os = "linux")]
pub use linux::LocalProvider;
pub use toolchains::Toolchains;
#[cfg(not(target_os = "linux"))]
pub use unsupported::LocalProvider;
