//! Long-lived bubblewrap sandboxes on this machine.
//!
//! Each has an empty root, read-only system folders, a private workspace and home, uid 1000,
//! an empty environment, and no network but through the gate. It needs Linux and bubblewrap 0.8 or later, and works
//! for an ordinary user.
//!
//! ```
//! use std::sync::Arc;
//!
//! use sandlease_sandbox_core::{Command, LeaseRequest, Leases, MemoryStore};
//! use sandlease_sandbox_local::LocalProvider;
//!
//! # #[tokio::main]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let folder = tempfile::tempdir()?;
//! let provider = LocalProvider::builder(folder.path()).build()?;
//! let leases = Leases::new(Arc::new(provider), Arc::new(MemoryStore::new()?));
//!
//! let lease = leases.acquire(LeaseRequest::default()).await?;
//! let whoami = lease.output(Command::new("whoami")).await?.into_stdout()?;
//! assert_eq!(whoami, b"agent\n");
//! lease.release().await?;
//! # Ok(())
//! # }
//! ```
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

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;
