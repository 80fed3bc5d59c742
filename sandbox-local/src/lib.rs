//! Long-lived bubblewrap sandboxes on this machine.
//!
//! Each has an empty root, read-only system folders, a private `/workspace` and home, uid 1000,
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

#[cfg(target_os = "linux")]
mod linux;
#[cfg_attr(not(target_os = "linux"), expect(dead_code))]
mod toolchains;
#[cfg(not(target_os = "linux"))]
mod unsupported;

use std::{path::PathBuf, sync::Arc};

#[cfg(target_os = "linux")]
pub use linux::LocalProvider;
use sandlease_gate::{Network, SystemNetwork};
use sandlease_sandbox_core::{Limits, Result};
pub use toolchains::Toolchains;
#[cfg(not(target_os = "linux"))]
pub use unsupported::LocalProvider;

/// A file or folder of the host's that sandboxes see, read-only.
#[derive(Clone, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub struct Mount {
    /// Its path on the host.
    pub host: PathBuf,
    /// Its absolute path in a sandbox.
    pub inside: PathBuf,
}

impl Mount {
    /// Shows `host` at `inside`.
    pub fn new(host: impl Into<PathBuf>, inside: impl Into<PathBuf>) -> Self {
        Self { host: host.into(), inside: inside.into() }
    }
}

/// Sets up a [`LocalProvider`].
#[derive(Clone, Debug)]
#[must_use]
pub struct LocalBuilder {
    folder: PathBuf,
    location: Option<String>,
    bwrap: Option<PathBuf>,
    programs: Vec<(String, PathBuf)>,
    hidden: Vec<PathBuf>,
    mounts: Vec<Mount>,
    toolchains: Toolchains,
    limits: Limits,
    network: Arc<dyn Network>,
}

impl LocalProvider {
    /// A provider that keeps its sandboxes' files under `folder`.
    pub fn builder(folder: impl Into<PathBuf>) -> LocalBuilder {
        LocalBuilder {
            folder: folder.into(),
            location: None,
            bwrap: None,
            programs: Vec::new(),
            hidden: Vec::new(),
            mounts: Vec::new(),
            toolchains: Toolchains::default(),
            limits: Limits::default(),
            network: Arc::new(SystemNetwork),
        }
    }
}

impl LocalBuilder {
    /// Names the folder in lease records, in place of its path. Use it if the folder and the lease
    /// store always move together, so that a move strands no lease.
    pub fn with_location(mut self, name: impl Into<String>) -> Self {
        self.location = Some(name.into());
        self
    }

    /// Uses this `bwrap`, in place of the one in `/usr/bin` or `/usr/local/bin`.
    pub fn with_bwrap(mut self, path: impl Into<PathBuf>) -> Self {
        self.bwrap = Some(path.into());
        self
    }

    /// Puts one executable of the host's first on each sandbox's `PATH`, read-only, as `name`.
    /// Nothing else of the folder it is in shows.
    pub fn with_program(mut self, name: impl Into<String>, path: impl Into<PathBuf>) -> Self {
        self.programs.push((name.into(), path.into()));
        self
    }

    /// Shows a path of the host's in each sandbox. Sockets in it cannot be reached.
    pub fn with_mount(mut self, mount: Mount) -> Self {
        self.mounts.push(mount);
        self
    }

    /// Shows these toolchains in each sandbox, beside the system's programs.
    pub fn with_toolchains(mut self, toolchains: Toolchains) -> Self {
        self.toolchains = toolchains;
        self
    }

    /// Sets what each sandbox may use. A limit that is not set follows from the host's size.
    pub fn with_limits(mut self, limits: Limits) -> Self {
        self.limits = limits;
        self
    }

    /// Hides a private folder that lies inside a system folder, such as a home under `/usr`.
    /// Folders elsewhere are never visible.
    pub fn with_hidden(mut self, folder: impl Into<PathBuf>) -> Self {
        self.hidden.push(folder.into());
        self
    }

    /// Has the proxy resolve and dial through `network`, as a test does.
    pub fn with_network(mut self, network: Arc<dyn Network>) -> Self {
        self.network = network;
        self
    }

    /// Makes the folder if need be. Bubblewrap is first needed when a sandbox starts.
    ///
    /// # Errors
    /// `Unsupported` off Linux. `Storage` if the folder cannot be made. `InvalidInput` for a
    /// program that is not an executable file, or whose name is not a plain file name; for a limit
    /// that is too low; and for a mount that is missing, holds the provider's folder, or would
    /// cover the workspace or the system.
    pub fn build(self) -> Result<LocalProvider> {
        LocalProvider::open(self)
    }
}
