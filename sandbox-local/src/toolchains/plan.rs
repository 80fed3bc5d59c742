//! Works out what of the host one sandbox must see.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use super::planner::{OURS, Plan, Planner, identity, inside};
use super::table::{
    CARGO_SECRETS, CRATES_IO, LOCATIONS, MANAGERS, Manager, PASSED, PRIVATE, SECRETS, SHARED,
};
use super::{Toolchains, children};

impl Toolchains {
    /// `source` is the host's folder of which the workspace is a copy, at `workspace` inside.
    pub(crate) fn plan(&self, source: Option<&Path>, workspace: &Path) -> Plan {
        let mut planner = Planner {
            host: self,
            source,
            source_id: source.and_then(identity),
            workspace,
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
        planner.add_nix_closure();
        planner.add_managers();
        planner.add_crates();
        planner.add_variables();
        planner.plan
    }
}

impl Planner<'_> {
    fn add_managers(&mut self) {
        let shared = self.folders.iter().filter(|it| self.is_shared(it));
        let links: Vec<_> = shared
            .flat_map(children)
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
            let shows = self.paths_of(manager, manager.shows);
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
        self.add_installations(links.iter().map(|(_, link)| link.as_path()));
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

    /// What some of a manager's templates stand for on this host.
    fn paths_of(&self, manager: &Manager, templates: &[&str]) -> Vec<PathBuf> {
        let expand = |template: &&str| match manager.home.filter(|_| !template.starts_with('$')) {
            Some(home) => self.host.expand(&format!("${home}/{template}")),
            None => self.host.expand(template),
        };
        templates.iter().filter_map(expand).collect()
    }

    fn set_up(&mut self, manager: &Manager) {
        for pattern in self.paths_of(manager, manager.prefixes) {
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
        (manager.quirk)(self);
    }

    pub(super) fn add_prefix(&mut self, prefix: &Path) {
        let names: Vec<_> = children(prefix).collect();
        let has = |name: &str| names.iter().any(|it| it.ends_with(name));
        for (pattern, blank) in SECRETS {
            if pattern.split('/').next().is_some_and(has) {
                glob(prefix, pattern).iter().for_each(|it| self.cover(it, *blank));
            }
        }
        let private = PRIVATE.iter().filter(|_| has("lib"));
        let private = private.flat_map(|it| glob(prefix, it)).filter(|it| it.is_dir());
        let private: Vec<_> = private.filter_map(|it| self.real_inside(&it)).collect();
        self.plan.hidden.extend(private);
        if has("release") && prefix.join("bin/java").exists() {
            let jdk = prefix.canonicalize().ok().and_then(|it| self.locate(&it));
            let jdk = jdk.filter(|it| !self.plan.jdks.contains(it));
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
            let found = self.locate(folder).filter(|it| !self.plan.path.contains(it));
            self.plan.path.extend(found);
        }
        if self.which("npm").is_some() {
            // Or each run would ask for the registry, only to look for a newer npm.
            self.set("npm_config_update_notifier", "false");
        }
        for (name, value) in &self.host.variables {
            if LOCATIONS.contains(&name.as_str()) {
                self.locate(Path::new(value)).into_iter().for_each(|it| self.set(name, it));
            } else if name.ends_with("_VERSION") || PASSED.contains(&name.as_str()) {
                self.set(name, value);
            }
        }
    }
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

/// The paths under `root` that fit `pattern`, in which a name may have one `*`.
pub(super) fn glob(root: &Path, pattern: impl AsRef<Path>) -> Vec<PathBuf> {
    pattern.as_ref().iter().fold(vec![root.to_owned()], |found, name| {
        let Some((start, end)) = name.to_str().and_then(|name| name.split_once('*')) else {
            return found.iter().map(|it| it.join(name)).collect();
        };
        let all = found.iter().flat_map(children);
        let fits =
            |name: &[u8]| name.starts_with(start.as_bytes()) && name.ends_with(end.as_bytes());
        all.filter(|it| fits(it.file_name().unwrap_or_default().as_encoded_bytes())).collect()
    })
}
