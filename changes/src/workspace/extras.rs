//! Chooses the extras: the ignored paths that go into a sandbox, and never come back.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use rayon::prelude::*;

use super::{Contents, Ignores, Snapshot, Workspace};
use crate::git::is_repository;
use crate::set::path::{Raw, TreePath, ends_like, folder_of, has_within, is_like, is_within_any};
use crate::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    /// Installed packages.
    Dependencies,
    /// What an install leaves outside its folder of packages, as an editable one does.
    Editable,
    /// Taken as it is.
    Plain,
    /// A folder from which Markdown files and whole skills are taken. Anything else there may be
    /// ignored because it is secret.
    Instructions,
}

const DEPENDENCIES: &str = "node_modules .yarn/cache .yarn/unplugged vendor/bundle .pixi/envs";
const EDITABLE: &str = ".pnp.cjs .pnp.data.json .pnp.loader.mjs .yarn/install-state.gz
    *.egg-info build/__editable__.*";
const PLAIN: &str = "Cargo.lock Gemfile.lock .python-version .tool-versions .nvmrc .node-version
    CLAUDE.md CLAUDE.local.md AGENTS.md AGENTS.override.md .claude/CLAUDE.md";
const INSTRUCTIONS: &str =
    ".agents/skills .claude/rules .claude/skills .claude/agents .claude/commands";

/// How a path [ends](ends_like); the last row that fits decides. A virtualenv is known by its
/// `pyvenv.cfg`, and a conda environment by its `conda-meta`.
static DEFAULTS: LazyLock<Vec<(&str, Kind)>> = LazyLock::new(|| {
    let rows = |names: &'static str, kind| names.split_whitespace().map(move |name| (name, kind));
    let installed = rows(DEPENDENCIES, Kind::Dependencies).chain(rows(EDITABLE, Kind::Editable));
    installed
        .chain(rows(PLAIN, Kind::Plain))
        .chain(rows(INSTRUCTIONS, Kind::Instructions))
        .collect()
});

/// Files that stay out of a default extra, since they may hold credentials.
/// Bundler's clones are among them, as their addresses may hold a token.
const SECRETS: &str = "
    .env .env.* pip.conf pip.ini uv.toml .pypirc .npmrc .netrc .condarc conda-meta/state
    bin/p*activate bin/activate.csh bin/activate.fish bin/activate.nu bin/*ctivate.ps1
    activate.d/env_vars.* bundler/git/*/config bundler/gems/*/.git/config";

pub(super) fn is_secret(path: &[u8]) -> bool {
    is_like(path, SECRETS)
}

/// What a folder of the workspace holds, and whether each is a folder. A link is none.
pub(super) fn children(root: &Path, folder: &[u8]) -> Vec<(TreePath, bool)> {
    let entries = fs::read_dir(root.join(Raw(folder.to_vec()).as_path()));
    let child = |entry: fs::DirEntry| {
        let slash = if folder.is_empty() { &b""[..] } else { b"/" };
        let path = TreePath::new(&[folder, slash, entry.file_name().as_bytes()].concat())?;
        Some((path, entry.file_type().ok()?.is_dir()))
    };
    let mut children: Vec<_> = entries.into_iter().flatten().flatten().filter_map(child).collect();
    children.sort_unstable();
    children
}

/// Finds the extras of a workspace whose ordinary files are `host`. None holds an ordinary file or
/// another extra, so each can be hidden, replaced or removed whole.
pub(super) fn find(
    workspace: &Workspace,
    host: &Snapshot,
    excluded: &[Raw],
) -> Result<BTreeMap<TreePath, Kind>> {
    let Some(root) = workspace.root() else { return Ok(BTreeMap::new()) };
    let mut search = Search { root, host, excluded, found: BTreeMap::new() };
    search.defaults(!workspace.omits_dependencies);
    for path in &workspace.included {
        let is_excluded = search.is_excluded(path);
        if is_excluded || root.join(path.as_path()).symlink_metadata().is_err() {
            let why = if is_excluded { "is sandlease's own" } else { "is gone" };
            return Err(Error::invalid(format!("cannot include {path}: it {why}; leave it out")));
        }
        search.take(path.clone(), Kind::Plain);
    }
    let is_outermost = |path: &TreePath| !path.parents().any(|it| search.found.contains_key(&it));
    let outermost = search.found.iter().filter(|(path, _)| is_outermost(path));
    Ok(outermost.map(|(path, kind)| (path.clone(), *kind)).collect())
}

struct Search<'a> {
    root: &'a Path,
    host: &'a Snapshot,
    excluded: &'a [Raw],
    found: BTreeMap<TreePath, Kind>,
}

impl Search<'_> {
    fn is_excluded(&self, path: &TreePath) -> bool {
        is_within_any(path.as_bytes(), self.excluded)
    }

    /// Ignored folders are not searched: what lies in build output or in another checkout is not
    /// the workspace's own.
    fn defaults(&mut self, with_dependencies: bool) {
        let (root, mut ignores) = (self.root, Ignores::new(&self.host.outer_rules));
        let names = DEFAULTS.iter().map(|row| row.0).chain([".gitignore"]);
        let matters = |(path, is_folder): &(TreePath, bool)| {
            *is_folder || names.clone().any(|it| ends_like(path.as_bytes(), it))
        };
        let list =
            |folder: &[u8]| Vec::from_iter(children(root, folder).into_iter().filter(matters));
        let (mut folders, mut listed) = (vec![Vec::new()], Vec::new());
        loop {
            if listed.is_empty() {
                listed.par_extend(folders.par_drain(..).map(|it| (list(&it), it)));
            }
            let Some((mut candidates, folder)) = listed.pop() else { break };
            let is_in_use = |path: &[u8]| path.is_empty() || has_within(&self.host.files, path);
            let mut deeper = BTreeSet::new();
            for (path, is_folder) in &candidates {
                let bytes = path.as_bytes();
                let leads_on = |(pattern, _): &(&str, _)| {
                    pattern.split_once('/').is_some_and(|(first, _)| ends_like(bytes, first))
                };
                if *is_folder && !is_in_use(bytes) && DEFAULTS.iter().any(leads_on) {
                    deeper.extend(children(self.root, bytes));
                } else if ends_like(bytes, ".gitignore") && self.root.join(path).is_file() {
                    ignores.add(bytes, fs::read(self.root.join(path)).unwrap_or_default());
                }
            }
            candidates.extend(deeper);

            for (path, is_folder) in candidates {
                let (bytes, full) = (path.as_bytes(), self.root.join(&path));
                let row = DEFAULTS.iter().rfind(|(pattern, _)| ends_like(bytes, pattern));
                let is_environment = is_folder
                    && (full.join("pyvenv.cfg").is_file() || full.join("conda-meta").is_dir());
                let parent = folder_of(bytes);
                // Only a table row of two names reaches into an ignored folder.
                let is_own = parent == folder || row.is_some_and(|row| row.0.contains('/'));
                match row.map(|row| row.1).or(is_environment.then_some(Kind::Dependencies)) {
                    _ if !is_own || self.is_excluded(&path) => {}
                    Some(Kind::Dependencies | Kind::Editable) if !with_dependencies => {}
                    Some(Kind::Dependencies | Kind::Instructions) if !is_folder => {}
                    Some(Kind::Dependencies) => self.take(path, Kind::Dependencies),
                    Some(kind) if is_in_use(&folder) => self.take(path, kind),
                    _ if is_folder
                        && (is_in_use(bytes)
                            || !(ignores.ignores(bytes, true) || is_repository(&full))) =>
                    {
                        folders.push(bytes.to_vec());
                    }
                    _ => {}
                }
            }
        }
    }

    /// Takes all that is ignored at and below `path`.
    fn take(&mut self, path: TreePath, kind: Kind) {
        let mut paths = vec![path];
        while let Some(path) = paths.pop() {
            let (bytes, full) = (path.as_bytes(), self.root.join(&path));
            let Ok(meta) = full.symlink_metadata() else { continue };
            let is_wanted = match kind {
                Kind::Instructions if meta.is_dir() => full.join("SKILL.md").exists(),
                Kind::Instructions => ends_like(bytes, "*.md"),
                _ => true,
            };
            // Nothing shows that an empty folder is ignored.
            let is_empty = || full.read_dir().is_ok_and(|mut all| all.next().is_none());
            if self.is_excluded(&path) || (kind != Kind::Plain && is_empty()) {
                continue;
            }
            if is_wanted && !has_within(&self.host.files, bytes) {
                self.found.entry(path).or_insert(kind);
            } else if meta.is_dir() {
                paths.extend(children(self.root, bytes).into_iter().map(|(path, _)| path));
            }
        }
    }
}

impl Workspace {
    /// The ignored folders of packages and environments that a sandbox gets, relative to the
    /// workspace. This blocks.
    ///
    /// # Errors
    /// [`Git`](crate::ErrorKind::Git) or [`Storage`](crate::ErrorKind::Storage) if the workspace cannot be
    /// listed, and [`InvalidInput`](crate::ErrorKind::InvalidInput) if an included path is gone.
    pub fn dependencies(&self) -> Result<Vec<PathBuf>> {
        let Some(root) = self.root() else { return Ok(Vec::new()) };
        let names = Snapshot::read(root, &[], &Contents::Unread, None)?;
        let found = find(self, &names, &[])?.into_iter().filter(|it| it.1 == Kind::Dependencies);
        Ok(found.map(|it| it.0.as_path().to_owned()).filter(|it| root.join(it).is_dir()).collect())
    }
}
