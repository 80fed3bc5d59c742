use std::path::PathBuf;
use std::sync::Arc;

use sandlease_gate::{Network, SystemNetwork};
use sandlease_sandbox_core::{Limits, Result};

use crate::{LocalProvider, Toolchains};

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

/// Sets up a [`LocalProvider`](crate::LocalProvider).
#[derive(Clone, Debug, derive_setters::Setters, smart_default::SmartDefault)]
#[setters(prefix = "with_", strip_option)]
#[must_use]
pub struct LocalBuilder {
    #[setters(skip)]
    pub(crate) folder: PathBuf,
    /// Names the folder in lease records, in place of its path. Use it if the folder and the lease
    /// store always move together, so that a move strands no lease.
    #[setters(into)]
    pub(crate) location: Option<String>,
    /// Uses this `bwrap`, in place of the one in `/usr/bin` or `/usr/local/bin`.
    #[setters(into)]
    pub(crate) bwrap: Option<PathBuf>,
    #[setters(skip)]
    pub(crate) programs: Vec<(String, PathBuf)>,
    #[setters(skip)]
    pub(crate) hidden: Vec<PathBuf>,
    #[setters(skip)]
    pub(crate) mounts: Vec<Mount>,
    /// Shows these toolchains in each sandbox, beside the system's programs.
    pub(crate) toolchains: Toolchains,
    /// Sets what each sandbox may use. A limit that is not set follows from the host's size.
    pub(crate) limits: Limits,
    /// Has the tools inside trust these PEM certificates as well as the system's.
    #[setters(into)]
    pub(crate) certificates: String,
    /// Has the proxy resolve and dial through `network`, as a test does.
    #[default(Arc::new(SystemNetwork))]
    pub(crate) network: Arc<dyn Network>,
}

impl LocalProvider {
    /// A provider that keeps its sandboxes' files under `folder`.
    pub fn builder(folder: impl Into<PathBuf>) -> LocalBuilder {
        LocalBuilder { folder: folder.into(), ..LocalBuilder::default() }
    }
}

impl LocalBuilder {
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

    /// Hides a private folder that lies inside a system folder, such as a home under `/usr`.
    /// Folders elsewhere are never visible.
    pub fn with_hidden(mut self, folder: impl Into<PathBuf>) -> Self {
        self.hidden.push(folder.into());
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
