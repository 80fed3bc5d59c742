//! Shows the installations that the caller's shell uses, wherever they lie and whatever made them.

use std::fs;
use std::path::{Component, Path, PathBuf};

use super::plan::glob;
use super::planner::{Planner, identity, inside};

/// Variables that name an activated environment.
const ACTIVATED: [&str; 2] = ["$VIRTUAL_ENV", "$CONDA_PREFIX"];

/// What only an installer leaves. A `bin` and a `lib` alone may be the user's scripts, or another
/// project.
const MARKS: &[&str] = &[
    "pyvenv.cfg",
    "conda-meta",
    "Cellar",
    "include/node",
    "lib/erlang",
    "lib/jvm.cfg",
    "lib/ruby/gems",
    "lib/rustlib",
    "lib/python3*/os.py",
    "lib/pypy3*/os.py",
    "versions/*/bin",
];

/// All that shows of an installation. Settings, caches and other environments lie beside these.
const PARTS: &[&[&str]] = &[
    &["bin", "include", "lib", "lib64", "libexec", "sbin", "share"],
    // Conda's.
    &["*-linux-gnu", "compiler_compat", "etc/fonts", "ssl/cacert.pem", "ssl/cert.pem"],
    // Homebrew's.
    &["Cellar", "opt"],
    // Those of rbenv and its kin.
    &["shims", "version", "versions"],
];

const JDK_PARTS: &[&str] = &["conf/*.properties", "conf/security", "release"];
/// In place of all those, as a virtualenv may be made in a project's own folder.
const VIRTUALENV_PARTS: &[&str] =
    &["bin", "include", "lib/lib*", "lib/py*", "lib64/py*", "share", "pyvenv.cfg"];
/// What tells a tool's own virtualenv from another project's.
const TOOL_MARKS: [&str; 2] = ["pipx_metadata.json", "uv-receipt.toml"];

/// Users put their tokens in these, and a sandbox's environment is activated already.
const HOOKS: [&str; 4] = ["bin/activate*", "bin/Activate*", "bin/*activate", "bin/.env*"];

const NPM_PACKAGES: &str = "lib/node_modules";
const MAX_LINKS: usize = 8;

impl Planner<'_> {
    /// `links` are the programs on `PATH` that may lead into one, as those of pipx do.
    pub(super) fn add_installations<'a>(&mut self, links: impl Iterator<Item = &'a Path>) {
        for prefix in ACTIVATED.iter().filter_map(|it| self.host.expand(it)) {
            self.add_installation(&prefix);
        }
        for folder in self.folders.clone() {
            let is_bin = folder.ends_with("bin") || folder.ends_with("shims");
            let Some(prefix) = folder.parent().filter(|_| is_bin && !self.has(&folder)) else {
                continue;
            };
            self.add_installation(prefix);
            self.show_part(prefix, &prefix.join(NPM_PACKAGES));
            self.add_prefix(prefix);
        }
        links.for_each(|link| self.follow(link));
    }

    /// Whether the user's own scripts may lie in this folder on `PATH`, so that only links show.
    pub(super) fn is_shared(&self, folder: &Path) -> bool {
        let is_npms = |prefix: &Path| prefix.join(NPM_PACKAGES).is_dir() && !is_marked(prefix);
        self.shared.iter().any(|it| it == folder)
            || (!self.is_system(folder) && folder.parent().is_some_and(is_npms))
    }

    fn add_installation(&mut self, prefix: &Path) {
        let Some(prefix) = &plain(prefix).filter(|it| self.in_workspace(it).is_none()) else {
            return;
        };
        if self.has(&prefix.join("bin")) || self.is_personal(prefix) || !is_marked(prefix) {
            return;
        }
        let jdk = if prefix.join("lib/jvm.cfg").exists() { JDK_PARTS } else { &[] };
        let is_virtualenv = prefix.join("pyvenv.cfg").exists();
        let parts = if is_virtualenv { VIRTUALENV_PARTS } else { &[&PARTS.concat(), jdk].concat() };
        for part in parts.iter().flat_map(|it| glob(prefix, it)) {
            self.show_part(prefix, &part);
        }
        self.add_prefix(prefix);
        glob(prefix, "versions/*").iter().for_each(|it| self.add_prefix(it));
        HOOKS.iter().flat_map(|it| glob(prefix, it)).for_each(|it| self.cover(&it, ""));
        // Tools know conda by this file. The real folder holds variables and channels' tokens.
        if prefix.join("conda-meta").is_dir() && !self.has(prefix) {
            self.write(inside(&prefix.join("conda-meta/history")), "");
        }
        // Only once `bin` shows, or two virtualenvs could lead to each other for ever.
        if self.has(&prefix.join("bin")) {
            self.add_python(prefix);
        }
    }

    fn add_python(&mut self, prefix: &Path) {
        let Ok(settings) = fs::read_to_string(prefix.join("pyvenv.cfg")) else { return };
        let home = settings.lines().find_map(|it| it.strip_prefix("home = "));
        if let Some(base) = home.and_then(|it| Path::new(it).parent()) {
            self.add_installation(base);
        }
        self.follow(&prefix.join("bin/python"));
    }

    /// Shows the installations that a link leads through, and the links between them.
    fn follow(&mut self, link: &Path) {
        let next = |it: &PathBuf| plain(&it.parent()?.join(it.read_link().ok()?));
        let steps = std::iter::successors(Some(link.to_owned()), next).take(MAX_LINKS);
        let steps: Vec<_> = steps.take_while(|it| self.in_workspace(it).is_none()).collect();
        for folder in steps.iter().filter_map(|it| it.parent()).filter(|it| it.ends_with("bin")) {
            let is_a_projects = |prefix: &&Path| {
                prefix.join("pyvenv.cfg").exists()
                    && !prefix.ends_with("pypoetry/venv")
                    && !TOOL_MARKS.iter().any(|mark| prefix.join(mark).exists())
            };
            let prefix = folder.parent().filter(|it| !is_a_projects(it));
            prefix.into_iter().for_each(|prefix| self.add_installation(prefix));
        }
        if let Some((last, between)) = steps.get(1..).and_then(<[_]>::split_last)
            && let Some(target) = self.seen(last)
        {
            between.iter().for_each(|step| self.link(target.clone(), step));
        }
    }

    /// A part that links out of its installation could lead anywhere.
    fn show_part(&mut self, prefix: &Path, part: &Path) {
        let reals = part.canonicalize().ok().zip(prefix.canonicalize().ok());
        if reals.is_some_and(|(real, top)| real.starts_with(&top) && real != top) {
            plain(part).iter().for_each(|it| self.show(it));
        }
    }

    /// Whether it is the home, `~/.local` or a folder above one, whatever was installed there.
    fn is_personal(&self, prefix: &Path) -> bool {
        let own = identity(prefix);
        self.shared.iter().flat_map(|it| it.ancestors()).any(|it| identity(it) == own)
    }
}

impl super::Toolchains {
    /// Where the Rubies on `PATH` keep their own gems.
    pub(crate) fn gem_homes(&self) -> Vec<PathBuf> {
        let prefixes = self.path.iter().filter_map(|folder| folder.parent());
        let homes = |it| ["lib/ruby/gems/*", "versions/*/lib/ruby/gems/*"].map(|at| glob(it, at));
        prefixes.flat_map(homes).flatten().collect()
    }
}

fn is_marked(prefix: &Path) -> bool {
    MARKS.iter().any(|mark| glob(prefix, mark).iter().any(|it| it.exists()))
}

fn plain(path: &Path) -> Option<PathBuf> {
    let up = path.ancestors().find(|it| it.components().next_back() == Some(Component::ParentDir));
    let Some(up) = up else { return path.is_absolute().then(|| path.to_owned()) };
    Some(up.canonicalize().ok()?.join(path.strip_prefix(up).ok()?).components().collect())
}
