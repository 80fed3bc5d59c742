//! A plan in the making, and the ways to add to it.

use std::ffi::OsString;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::Toolchains;
pub(super) use crate::paths::OURS;
use crate::paths::{SYSTEM, WORKSPACE};

/// What to add to a sandbox. Each pair of paths ends with the one inside.
#[derive(Debug, Default)]
pub(crate) struct Plan {
    /// Read-only.
    pub(crate) mounts: Vec<(PathBuf, PathBuf)>,
    pub(crate) links: Vec<(PathBuf, PathBuf)>,
    /// Read-only and executable. One may cover a file in a mount.
    pub(crate) files: Vec<(PathBuf, Vec<u8>)>,
    /// Folders in a mount that show as empty.
    pub(crate) hidden: Vec<PathBuf>,
    /// The caller's `PATH`, less what the sandbox lacks.
    pub(crate) path: Vec<PathBuf>,
    pub(crate) env: Vec<(String, OsString)>,
    /// The homes of the JDKs that are shown.
    pub(crate) jdks: Vec<PathBuf>,
}

pub(super) struct Planner<'a> {
    pub(super) host: &'a Toolchains,
    pub(super) source: Option<&'a Path>,
    pub(super) source_id: Option<(u64, u64)>,
    /// Where its copy lies inside.
    pub(super) workspace: &'a Path,
    pub(super) shared: Vec<PathBuf>,
    /// The folders on `PATH` that the repository has no say in.
    pub(super) folders: Vec<PathBuf>,
    pub(super) plan: Plan,
}

impl Planner<'_> {
    /// Shows a file or folder under the names that the host has for it, since shims, scripts and
    /// virtualenvs hold those.
    pub(super) fn show(&mut self, path: &Path) {
        if !path.exists() || self.in_workspace(path).is_some() {
            return;
        }
        let Ok(real) = path.canonicalize() else { return };
        let mut private = self.shared.iter().map(PathBuf::as_path).chain(self.source);
        if private.any(|it| it.starts_with(path) || it.starts_with(&real))
            || self.source.is_some_and(|source| real.starts_with(source))
        {
            return;
        }
        if !self.has(&real) {
            self.plan.mounts.retain(|(host, _)| !host.starts_with(&real));
            self.plan.links.retain(|(_, at)| !at.starts_with(inside(&real)));
            self.plan.mounts.push((real.clone(), inside(&real)));
        }
        self.link(inside(&real), path);
    }

    pub(super) fn link(&mut self, target: PathBuf, path: &Path) {
        if !self.has(path) {
            self.plan.links.push((target, inside(path)));
        }
    }

    /// Puts `content` in place of a file, if that would show.
    pub(super) fn cover(&mut self, file: &Path, content: impl Into<Vec<u8>>) {
        if let Some(inside) = self.real_inside(file).filter(|_| file.is_file()) {
            self.write(inside, content);
        }
    }

    pub(super) fn write(&mut self, inside: impl Into<PathBuf>, content: impl Into<Vec<u8>>) {
        let inside = inside.into();
        if !self.plan.files.iter().any(|(path, _)| *path == inside) {
            self.plan.files.push((inside, content.into()));
        }
    }

    pub(super) fn set(&mut self, name: &str, value: impl Into<OsString>) {
        self.plan.env.push((name.to_owned(), value.into()));
    }

    pub(super) fn which(&self, program: &str) -> Option<PathBuf> {
        self.folders.iter().map(|folder| folder.join(program)).find(|it| it.is_file())
    }

    pub(super) fn is_system(&self, path: &Path) -> bool {
        let is_under = |path: &Path| SYSTEM.iter().any(|system| path.starts_with(system));
        // A home under `/usr` is hidden.
        let home = self.host.variables.get("HOME").map(Path::new);
        is_under(path) && !home.is_some_and(|home| is_under(home) && path.starts_with(home))
    }

    /// Whether the sandbox has `path` under that very name.
    pub(super) fn has(&self, path: &Path) -> bool {
        let mut added = self.plan.mounts.iter().chain(&self.plan.links);
        let inside = inside(path);
        self.is_system(path) || added.any(|(_, shown)| inside.starts_with(shown))
    }

    pub(super) fn real_inside(&self, path: &Path) -> Option<PathBuf> {
        path.canonicalize().ok().filter(|real| self.has(real)).map(|real| inside(&real))
    }

    pub(super) fn seen(&self, path: &Path) -> Option<PathBuf> {
        if self.has(path) { Some(inside(path)) } else { self.real_inside(path) }
    }

    /// Where `path` is inside, if it shows whole or in part.
    pub(super) fn locate(&self, path: &Path) -> Option<PathBuf> {
        self.in_workspace(path).or_else(|| self.seen(path)).or_else(|| {
            let folder = inside(path);
            let mut added = self.plan.mounts.iter().chain(&self.plan.links);
            added.any(|it| it.1.parent() == Some(&folder)).then_some(folder)
        })
    }

    /// Where a path of the workspace's is inside. No such path is ever followed on the host, where
    /// a link in the repository could lead anywhere.
    pub(super) fn in_workspace(&self, path: &Path) -> Option<PathBuf> {
        let source = self.source_id?;
        let top = path.ancestors().find(|it| identity(it) == Some(source))?;
        Some(self.workspace.join(path.strip_prefix(top).ok()?).components().collect())
    }
}

/// A host's path inside: the same, unless the workspace is in the way.
pub(super) fn inside(path: &Path) -> PathBuf {
    match path.strip_prefix("/") {
        Ok(rest) if path.starts_with(WORKSPACE) => Path::new(OURS).join("host").join(rest),
        _ => path.to_owned(),
    }
}

pub(super) fn identity(path: &Path) -> Option<(u64, u64)> {
    fs::metadata(path).ok().map(|it| (it.dev(), it.ino()))
}
