//! The toolchains on the caller's `PATH`.

use std::{
    ffi::OsString,
    path::{Path, PathBuf},
};

/// The host's toolchains that a sandbox may use. The default is none.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Toolchains {}

/// What a sandbox needs in order to have them.
#[derive(Debug, Default)]
pub(crate) struct Plan {
    /// The host's path, and where it shows.
    pub(crate) mounts: Vec<(PathBuf, PathBuf)>,
    /// The target, and where the link is.
    pub(crate) links: Vec<(PathBuf, PathBuf)>,
    /// Read-only and executable. One may cover a file in a mount.
    pub(crate) files: Vec<(PathBuf, Vec<u8>)>,
    pub(crate) path: Vec<PathBuf>,
    pub(crate) env: Vec<(String, OsString)>,
    pub(crate) jdks: Vec<PathBuf>,
}

impl Toolchains {
    /// Those that these environment variables lead to.
    pub fn find(_get: impl Fn(&str) -> Option<OsString>) -> Self {
        Self {}
    }

    pub(crate) fn plan(&self, _source: Option<&Path>) -> Plan {
        Plan::default()
    }
}
