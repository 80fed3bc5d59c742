#![doc = include_str!("../README.md")]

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
