//! What a provider is set up with.

use std::{path::PathBuf, sync::Arc};

use sandlease_gate::Network;
use sandlease_sandbox_core::Limits;

use crate::toolchains::Toolchains;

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
#[derive(Clone, Debug)]
#[must_use]
pub struct LocalBuilder {
    pub(crate) folder: PathBuf,
    pub(crate) location: Option<String>,
    pub(crate) bwrap: Option<PathBuf>,
    pub(crate) programs: Vec<(String, PathBuf)>,
    pub(crate) hidden: Vec<PathBuf>,
    pub(crate) mounts: Vec<Mount>,
    pub(crate) toolchains: Toolchains,
    pub(crate) limits: Limits,
    pub(crate) certificates: String,
    pub(crate) network: Arc<dyn Network>,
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

    /// Has the tools inside trust these PEM certificates as well as the system's.
    pub fn with_certificates(mut self, pem: impl Into<String>) -> Self {
        self.certificates = pem.into();
        self
    }

    /// Has the proxy resolve and dial through `network`, as a test does.
    pub fn with_network(mut self, network: Arc<dyn Network>) -> Self {
        self.network = network;
        self
    }
}
