//! The toolchains on the caller's `PATH`, and how a sandbox gets to see them.

mod installations;
mod nix;
mod plan;
mod planner;
mod table;
#[cfg(test)]
#[cfg(target_os = "linux")]
mod tests;
mod versions;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

use table::{HOMES, LOCATIONS, PASSED, VERSION_PREFIXES};

/// The activated environment, and what version managers and installers have put on a `PATH`.
///
/// Sandboxes see those programs read-only, and no credential file beside them. The default is
/// none.
#[derive(Clone, Debug, Default)]
pub struct Toolchains {
    path: Vec<PathBuf>,
    /// Only those that the table names.
    variables: BTreeMap<String, OsString>,
}

impl Toolchains {
    /// The toolchains of the environment that `get` reads, as in
    /// `Toolchains::find(|name| std::env::var_os(name))`. Their folders are looked at each time a
    /// sandbox starts.
    pub fn find(get: impl Fn(&str) -> Option<OsString>) -> Self {
        let read = |name: &str| Some((name.to_owned(), get(name).filter(|it| !it.is_empty())?));
        let homes = HOMES.iter().map(|(name, _)| name);
        let path = get("PATH").unwrap_or_default();
        let mut found = Self {
            path: std::env::split_paths(&path).filter(|it| it.is_absolute()).collect(),
            variables: homes.chain(PASSED).chain(LOCATIONS).filter_map(|it| read(it)).collect(),
        };
        for (prefix, installs) in VERSION_PREFIXES {
            for tool in found.expand(installs).into_iter().flat_map(children) {
                let tool = tool.file_name().unwrap_or_default().to_string_lossy().replace('-', "_");
                found.variables.extend(read(&format!("{prefix}{}_VERSION", tool.to_uppercase())));
            }
        }
        found
    }

    /// The path that `$VARIABLE/rest` stands for.
    pub(crate) fn expand(&self, template: &str) -> Option<PathBuf> {
        let (name, rest) = template.split_once('/').unwrap_or((template, ""));
        let name = name.strip_prefix('$')?;
        // GOPATH is a list, and Go installs into its first folder.
        let set = self.variables.get(name).and_then(|it| std::env::split_paths(it).next());
        let home = set.filter(|it| it.is_absolute()).or_else(|| {
            let (_, defaults) = HOMES.iter().find(|(home, _)| *home == name)?;
            let mut paths = defaults.iter().filter_map(|it| self.expand(it));
            paths.find(|it| defaults.len() == 1 || it.exists())
        })?;
        Some(home.join(rest).components().collect())
    }
}

pub(crate) fn children(folder: impl AsRef<Path>) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}
