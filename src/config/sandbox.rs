//! What a sandbox is given, and its limits.

use std::path::{Path, PathBuf};

use super::{Config, Provider};
use crate::{Error, Result, runner::Workspace};

/// Reads a size such as `512M`, `2G` or `1.5GiB`, in any letter case. `K`, `M`, `G` and `T` are
/// powers of 1,024, with or without `B` or `iB`, and a bare number is bytes.
///
/// # Errors
/// [`Config`](crate::ErrorKind::Config) for anything else, and for zero.
pub fn parse_size(text: &str) -> Result<u64> {
    let text = text.trim().to_ascii_lowercase();
    let number = text.trim_end_matches(|it: char| it.is_ascii_alphabetic());
    let power = match &text[number.len()..] {
        "" | "b" => Some(0),
        unit => ["k", "m", "g", "t"].into_iter().zip(1..).find_map(|(prefix, power)| {
            matches!(unit.strip_prefix(prefix)?, "" | "b" | "ib").then_some(power)
        }),
    };
    let bytes = number.trim().parse::<f64>().ok().zip(power).map(|(it, n)| it * 1024_f64.powi(n));
    let bytes = bytes.filter(|bytes| (1.0..i64::MAX as f64).contains(bytes));
    let wrong = || Error::config("expected a size above zero and below 8 EiB, such as 512M or 2G");
    bytes.map(|bytes| bytes as u64).ok_or_else(wrong)
}

impl Config {
    /// Adds to [`mounts`](Self::mounts) from `HOST[:INSIDE]`. By default a path shows in the place
    /// that it has on the host. `HOST` may be relative, or start with `~/`.
    ///
    /// # Errors
    /// [`Config`](crate::ErrorKind::Config) if a side is blank, or `INSIDE` is not absolute.
    pub fn with_mount(mut self, mount: &str) -> Result<Self> {
        self.mounts.push(self.parse_mount(mount, Path::new(""))?);
        Ok(self)
    }

    pub(super) fn parse_mount(&self, mount: &str, base: &Path) -> Result<(PathBuf, PathBuf)> {
        let (host, inside) = mount.rsplit_once(':').map_or((mount, None), |(a, b)| (a, Some(b)));
        let wrong = || {
            Error::config(format!(
                "cannot mount {mount:?}; write HOST or HOST:INSIDE, where INSIDE starts with /"
            ))
        };
        if host.is_empty() || inside.is_some_and(|inside| !inside.starts_with('/')) {
            return Err(wrong());
        }
        let mut host = std::path::absolute(self.host_path(host, base)).map_err(|_| wrong())?;
        if host.iter().any(|name| name == "..") {
            host = host.canonicalize().unwrap_or(host);
        }
        let inside = inside.map_or_else(|| host.clone(), PathBuf::from);
        Ok((host, inside))
    }

    /// No shell expands the `~` in a file, or in `--flag=~/path`.
    pub(super) fn host_path(&self, path: &str, base: &Path) -> PathBuf {
        match (Path::new(path).strip_prefix("~"), &self.host.home) {
            (Ok(below), Some(home)) => home.join(below),
            _ => base.join(path),
        }
    }

    /// `workspace` with [`include`](Self::include), [`clean`](Self::clean) and
    /// [`no_toolchains`](Self::no_toolchains) applied, for
    /// [`Runner::begin`](crate::runner::Runner::begin). A task applies them itself.
    ///
    /// # Errors
    /// As [`Workspace::with_included`].
    pub fn workspace(&self, workspace: Workspace) -> Result<Workspace> {
        let workspace =
            if self.no_toolchains { workspace.without_dependencies() } else { workspace };
        let workspace = if self.clean { workspace.clean() } else { workspace };
        let included = self.include.iter().try_fold(workspace, Workspace::with_included);
        included.map_err(|error| Error::config(error.to_string()))
    }

    /// The toolchains that local sandboxes get: those on the `PATH` that
    /// [`from_env`](Self::from_env) saw, and none under [`no_toolchains`](Self::no_toolchains).
    #[cfg(feature = "local")]
    pub fn toolchains(&self) -> crate::local::Toolchains {
        if self.no_toolchains { Default::default() } else { self.host.toolchains.clone() }
    }

    /// Refuses, by name, the settings that the provider cannot honour.
    pub(super) fn check_remote(&self) -> Result<()> {
        let has_snapshot = self.boxd.snapshot.is_some() || self.image.is_some();
        let honoured: &[&str] = match self.provider {
            Provider::Local => return Ok(()),
            Provider::Docker => &["allow-private", "memory", "cpus", "processes"],
            Provider::Kubernetes => &["allow-private", "memory", "cpus", "disk"],
            Provider::ShoreGuard => &["allow-private"],
            Provider::Boxd if has_snapshot => &[],
            Provider::Boxd => &["cpus"],
            // Its capabilities decide.
            Provider::Custom => &["allow-private", "memory", "cpus", "processes", "disk"],
        };
        let others = [("mount", self.mounts.len()), ("allow-private", self.private_hosts.len())];
        let others = others.into_iter().filter_map(|(name, count)| (count > 0).then_some(name));
        others.chain(self.limits.names()).find(|name| !honoured.contains(name)).map_or(
            Ok(()),
            |name| {
                let message = format!("the {} provider cannot honour {name:?}", self.provider);
                let remedy = "use the local provider, or leave it out";
                Err(Error::unsupported(format!("{message}; {remedy}")).about(name))
            },
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_read_as_people_write_them() {
        for text in ["512M", "512m", " 512 MB", "512mib", "0.5G", "524288K", "536870912"] {
            assert_eq!(parse_size(text).unwrap(), 512 << 20, "{text}");
        }
        for text in ["", "0", "-1G", "G", "2X", "2Gi2", "inf", "NaN", "1e30", "99999999T", "2é"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }
}
