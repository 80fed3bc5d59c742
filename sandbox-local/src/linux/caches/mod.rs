//! The packages in the host's caches that the repository's lock files name.

mod bundler;
mod cargo;
mod go;
mod locks;
mod node;
pub(super) mod shelves;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs;
use std::path::{Component, Path, PathBuf};

use self::locks::Lock;
use self::shelves::TREE;
use super::Node;
use crate::Toolchains;

type Ecosystem = fn(&Lock, &Toolchains, &mut Caches);

/// The name of each lock file, and what says which packages it names.
const ECOSYSTEMS: &[(&str, Ecosystem)] = &[
    ("go.sum", go::modules),
    ("go.work.sum", go::modules),
    ("pnpm-lock.yaml", node::pnpm),
    (".pnp.cjs", node::yarn),
    (".pnp.data.json", node::yarn),
    ("Cargo.lock", cargo::packages),
    ("Gemfile.lock", bundler::gems),
];

#[derive(Default)]
pub(super) struct Caches {
    pub(super) nodes: Vec<(PathBuf, Node)>,
    pub(super) env: Vec<(String, OsString)>,
    /// The host's file for each path inside. It may not exist.
    files: BTreeMap<OsString, PathBuf>,
}

impl Caches {
    /// `source` is the user's own repository: an agent's lock file must not open the host's caches.
    pub(super) fn find(host: &Toolchains, source: &Path) -> Self {
        let mut caches = Self::default();
        for (lock, ecosystem) in locks::find(source) {
            ecosystem(&lock, host, &mut caches);
        }
        caches
    }

    /// Shows the file `cache/name` as `inside/name`.
    fn file(&mut self, cache: &Path, name: &str, inside: &Path) {
        if stays_below(name) {
            self.files.insert(inside.join(name).into(), cache.join(name));
        }
    }

    /// Shows the folder `cache/name` as `inside/name`, less its git settings.
    fn folder(&mut self, cache: &Path, name: &str, inside: &Path) {
        let host = cache.join(name);
        if is_plain(name) && is_real_folder(&host) {
            let git = is_real_folder(&host.join(".git")).then(|| inside.join(name).join(".git"));
            self.nodes.push((inside.join(name), Node::ReadOnly(host)));
            self.nodes.extend(git.map(|git| (git, Node::Hidden)));
        }
    }

    fn set(&mut self, name: &str, value: impl Into<OsString>) {
        self.env.push((name.to_owned(), value.into()));
    }
}

fn stays_below(name: &str) -> bool {
    !name.contains([shelves::SLASH, '\0'])
        && Path::new(name).components().all(|it| matches!(it, Component::Normal(_)))
}

fn is_plain(name: &str) -> bool {
    !name.is_empty() && !name.contains('/') && stays_below(name)
}

fn is_real_folder(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|it| it.is_dir())
}

fn names(folder: &Path) -> impl Iterator<Item = String> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().into_string().ok())
}
