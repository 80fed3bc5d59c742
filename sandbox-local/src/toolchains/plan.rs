//! Works out what of the host one sandbox must see.

use std::{
    ffi::OsString,
    fs::{self, File},
    io::Read,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use super::{
    Toolchains, children,
    table::{CARGO_SECRETS, CRATES_IO, LOCATIONS, MANAGERS, Manager, SECRETS, SHARED},
};

pub(super) const OURS: &str = "/opt/sandlease";
const WORKSPACE: &str = "/workspace";
/// Every sandbox has these.
const SYSTEM: [&str; 5] = ["/usr", "/bin", "/sbin", "/lib", "/lib64"];

/// What to add to a sandbox. Each pair of paths ends with the one inside.
#[derive(Debug, Default)]
pub(crate) struct Plan {
    /// Read-only.
    pub(crate) mounts: Vec<(PathBuf, PathBuf)>,
    pub(crate) links: Vec<(PathBuf, PathBuf)>,
    /// Read-only and executable. One may cover a file in a mount.
    pub(crate) files: Vec<(PathBuf, Vec<u8>)>,
    /// The caller's `PATH`, less what the sandbox lacks.
    pub(crate) path: Vec<PathBuf>,
    pub(crate) env: Vec<(String, OsString)>,
    /// The homes of the JDKs that are shown.
    pub(crate) jdks: Vec<PathBuf>,
}

pub(super) struct Planner<'a> {
    pub(super) host: &'a Toolchains,
    pub(super) source: Option<&'a Path>,
    source_id: Option<(u64, u64)>,
    shared: Vec<PathBuf>,
    /// The folders on `PATH` that the repository has no say in.
    folders: Vec<PathBuf>,
    pub(super) plan: Plan,
}

impl Toolchains {
    /// `source` is the host's folder of which the workspace is a copy.
    pub(crate) fn plan(&self, source: Option<&Path>) -> Plan {
        let mut planner = Planner {
            host: self,
            source,
            source_id: source.and_then(identity),
            shared: SHARED.iter().filter_map(|it| self.expand(it)).collect(),
            folders: Vec::new(),
            plan: Plan::default(),
        };
        planner.shared.dedup();
        for folder in self.path.iter().filter(|it| !is_windows_drive(it)) {
            if !planner.folders.contains(folder) && planner.in_workspace(folder).is_none() {
                planner.folders.push(folder.clone());
            }
        }
        planner.add_managers();
        planner.add_crates();
        planner.add_variables();
        planner.plan
    }
}

impl Planner<'_> {
    fn add_managers(&mut self) {
        let shared = self.folders.iter().filter(|it| self.shared.contains(it));
        let links: Vec<_> = shared
            .flat_map(|folder| children(folder))
            .filter_map(|link| Some((link.parent()?.join(link.read_link().ok()?), link)))
            .collect();
        // fnm's folder on PATH is a link that it makes for each shell.
        let mut reached: Vec<_> =
            self.folders.iter().filter_map(|it| it.canonicalize().ok()).collect();
        reached.extend(self.folders.iter().chain(links.iter().map(|it| &it.0)).cloned());
        // A virtualenv leads to its Python, though only a manager's folders ever show.
        let virtualenvs =
            self.source.into_iter().flat_map(|it| [it.join(".venv"), it.join("venv")]);
        reached.extend(virtualenvs.filter_map(|it| it.join("bin/python").canonicalize().ok()));

        let mut used = Vec::new();
        for manager in MANAGERS {
            let shows: Vec<_> =
                manager.shows.iter().filter_map(|it| self.host.expand(it)).collect();
            let programs: Vec<_> =
                manager.programs.iter().filter_map(|it| self.which(it)).collect();
            let leads_into = |folder: &Path| reached.iter().any(|it| it.starts_with(folder));
            let is_reached = |shown: &PathBuf| {
                shown.exists()
                    && (leads_into(shown) || shown.canonicalize().is_ok_and(|it| leads_into(&it)))
            };
            if !programs.is_empty() || shows.iter().any(is_reached) {
                shows.iter().for_each(|it| self.show(it));
                used.push((manager, programs));
            }
        }
        // Only now is it known which programs lie in a folder that shows anyway.
        for (manager, programs) in used {
            self.set_up(manager);
            programs.iter().filter(|it| is_standalone(it)).for_each(|it| self.show(it));
        }
        for (target, link) in links {
            if let Some(target) = self.seen(&target).filter(|it| !self.is_system(it)) {
                self.link(target, &link);
            }
        }
    }

    fn set_up(&mut self, manager: &Manager) {
        for pattern in manager.prefixes.iter().filter_map(|it| self.host.expand(it)) {
            glob(Path::new(""), &pattern).iter().for_each(|prefix| self.add_prefix(prefix));
        }
        if let Some(name) = manager.home
            && let Some(home) = self.host.expand(&format!("${name}")).filter(|it| it.exists())
        {
            self.set(name, inside(&home));
        }
        for (name, value) in manager.sets {
            self.set(name, value);
        }
        for name in manager.version_files {
            self.add_version_file(name);
        }
        if let Some(quirk) = manager.quirk {
            self.add_settings(quirk);
        }
    }

    fn add_prefix(&mut self, prefix: &Path) {
        let names: Vec<_> = children(prefix).collect();
        let has = |name: &str| names.iter().any(|it| it.ends_with(name));
        for (pattern, blank) in SECRETS {
            if pattern.split('/').next().is_some_and(has) {
                glob(prefix, Path::new(pattern)).iter().for_each(|it| self.cover(it, *blank));
            }
        }
        if has("release") && prefix.join("bin/java").exists() {
            let jdk = self.real_inside(prefix).filter(|it| !self.plan.jdks.contains(it));
            self.plan.jdks.extend(jdk);
        }
    }

    /// Cargo must be able to write beside its cache, so `cargo.sh` links that into the home.
    fn add_crates(&mut self) {
        let Some(home) = self.host.expand("$CARGO_HOME") else { return };
        if self.is_system(&home) {
            CARGO_SECRETS.iter().for_each(|name| self.cover(&home.join(name), ""));
        }
        let cargo = self.which("cargo").and_then(|it| self.seen(&it));
        if cargo.is_none() || self.in_workspace(&home).is_some() {
            return;
        }
        let shown = self.plan.mounts.len();
        for name in CRATES_IO {
            let parts = ["cache", "index"].map(|part| Path::new("registry").join(part).join(name));
            if parts.iter().all(|part| home.join(part).is_dir()) {
                self.plan.mounts.extend(parts.map(|it| (home.join(&it), Path::new(OURS).join(it))));
            }
        }
        if self.plan.mounts.len() > shown {
            self.write(Path::new(OURS).join("bin/cargo"), include_str!("cargo.sh"));
        }
    }

    fn add_variables(&mut self) {
        for folder in self.host.path.iter().filter(|it| !is_windows_drive(it)) {
            let partly = inside(folder);
            let mut added = self.plan.mounts.iter().chain(&self.plan.links);
            let partly = added.any(|it| it.1.parent() == Some(&partly)).then_some(partly);
            let found = self.locate(folder).or(partly).filter(|it| !self.plan.path.contains(it));
            self.plan.path.extend(found);
        }
        if self.which("npm").is_some() {
            // Or each run would ask for the registry, only to look for a newer npm.
            self.set("npm_config_update_notifier", "false");
        }
        for (name, value) in &self.host.variables {
            if LOCATIONS.contains(&name.as_str()) {
                self.locate(Path::new(value)).into_iter().for_each(|it| self.set(name, it));
            } else if name.ends_with("_VERSION")
                || MANAGERS.iter().any(|it| it.passes.contains(&name.as_str()))
            {
                self.set(name, value);
            }
        }
    }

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

    fn is_system(&self, path: &Path) -> bool {
        let is_under = |path: &Path| SYSTEM.iter().any(|system| path.starts_with(system));
        // A home under `/usr` is hidden.
        let home = self.host.variables.get("HOME").map(Path::new);
        is_under(path) && !home.is_some_and(|home| is_under(home) && path.starts_with(home))
    }

    /// Whether the sandbox has `path` under that very name.
    fn has(&self, path: &Path) -> bool {
        let mut added = self.plan.mounts.iter().chain(&self.plan.links);
        let inside = inside(path);
        self.is_system(path) || added.any(|(_, shown)| inside.starts_with(shown))
    }

    fn real_inside(&self, path: &Path) -> Option<PathBuf> {
        path.canonicalize().ok().filter(|real| self.has(real)).map(|real| inside(&real))
    }

    fn seen(&self, path: &Path) -> Option<PathBuf> {
        if self.has(path) { Some(inside(path)) } else { self.real_inside(path) }
    }

    fn locate(&self, path: &Path) -> Option<PathBuf> {
        self.in_workspace(path).or_else(|| self.seen(path))
    }

    /// Where a path of the workspace's is inside. No such path is ever followed on the host, where
    /// a link in the repository could lead anywhere.
    pub(super) fn in_workspace(&self, path: &Path) -> Option<PathBuf> {
        let source = self.source_id?;
        let top = path.ancestors().find(|it| identity(it) == Some(source))?;
        Some(Path::new(WORKSPACE).join(path.strip_prefix(top).ok()?).components().collect())
    }
}

/// A host's path inside: the same, unless the workspace is in the way.
pub(super) fn inside(path: &Path) -> PathBuf {
    match path.strip_prefix("/") {
        Ok(rest) if path.starts_with(WORKSPACE) => Path::new(OURS).join("host").join(rest),
        _ => path.to_owned(),
    }
}

fn identity(path: &Path) -> Option<(u64, u64)> {
    fs::metadata(path).ok().map(|it| (it.dev(), it.ino()))
}

/// WSL puts dozens of these on `PATH`, and each look at one is slow.
fn is_windows_drive(path: &Path) -> bool {
    path.strip_prefix("/mnt").is_ok_and(|it| it.iter().next().is_some_and(|it| it.len() == 1))
}

/// A script of that name is the user's own wrapper, and may hold a token.
fn is_standalone(program: &Path) -> bool {
    let mut start = [0; 4];
    File::open(program).and_then(|mut file| file.read_exact(&mut start)).is_ok()
        && start == *b"\x7fELF"
}

/// The paths under `root` that fit `pattern`, in which a name may start with `*`.
fn glob(root: &Path, pattern: &Path) -> Vec<PathBuf> {
    pattern.iter().fold(vec![root.to_owned()], |found, name| {
        let Some(end) = name.as_encoded_bytes().strip_prefix(b"*") else {
            return found.iter().map(|it| it.join(name)).collect();
        };
        let all = found.iter().flat_map(|it| children(it));
        all.filter(|it| it.as_os_str().as_encoded_bytes().ends_with(end)).collect()
    })
}
