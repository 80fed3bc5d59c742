//! Finds an agent's program on this machine.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use crate::{Error, Result};

/// Where installers and package managers put one, should `PATH` not lead there.
const UNDER_HOME: [&str; 7] = [
    ".local/bin",
    ".claude/local/node_modules/.bin",
    ".npm-global/bin",
    ".bun/bin",
    ".volta/tools/image/packages/@anthropic-ai/claude-code/bin",
    ".volta/tools/image/packages/@openai/codex/bin",
    "node_modules/.bin",
];

/// Folders that hold one Node.js for each version, each with global packages of its own.
const NODE_VERSIONS: [(&str, &str); 4] = [
    (".nvm/versions/node", "bin"),
    (".local/share/fnm/node-versions", "installation/bin"),
    (".local/share/mise/installs/node", "bin"),
    (".asdf/installs/nodejs", "bin"),
];

/// Where to look for programs on this machine.
#[derive(Clone, Debug, Default)]
pub struct Search {
    /// The user's home.
    pub home: Option<PathBuf>,
    /// The folders of `PATH`.
    pub path: Vec<PathBuf>,
    /// npm's prefix for global packages.
    pub npm_prefix: Option<PathBuf>,
}

impl Search {
    /// The first file of this name on `PATH`.
    pub fn program(&self, name: &str) -> Option<PathBuf> {
        self.path.iter().map(|folder| folder.join(name)).find(|path| path.is_file())
    }

    /// `named`, or else the first program of this name that `is_good`, or else the first at all.
    pub(crate) fn agent(
        &self,
        name: &str,
        named: Option<&Path>,
        is_good: fn(&Path) -> bool,
    ) -> Result<Option<PathBuf>> {
        if let Some(path) = named {
            let unusable =
                |error| Error::invalid(format!("cannot use {} as {name}: {error}", path.display()));
            return path.canonicalize().map(Some).map_err(unusable);
        }
        let mut folders = self.path.clone();
        folders.extend(self.npm_prefix.iter().map(|prefix| prefix.join("bin")));
        if let Some(home) = &self.home {
            folders.extend(UNDER_HOME.map(|folder| home.join(folder)));
            folders.extend(npmrc_prefix(home).map(|prefix| prefix.join("bin")));
            for (versions, bin) in NODE_VERSIONS {
                let versions = fs::read_dir(home.join(versions)).into_iter().flatten().flatten();
                let mut bins: Vec<_> = versions.map(|version| version.path().join(bin)).collect();
                bins.sort_unstable_by(|a, b| b.cmp(a));
                folders.extend(bins);
            }
        }
        let found = folders.iter().filter_map(|folder| folder.join(name).canonicalize().ok());
        // A version manager's link leads to the manager, and its script to files the sandbox lacks.
        let found: Vec<_> =
            found.filter(|path| path.is_file() && path.to_string_lossy().contains(name)).collect();
        Ok(found.iter().find(|path| is_good(path)).or(found.first()).cloned())
    }
}

fn npmrc_prefix(home: &Path) -> Option<PathBuf> {
    let npmrc = fs::read_to_string(home.join(".npmrc")).ok()?;
    let mut settings = npmrc.lines().filter_map(|line| line.split_once('='));
    let prefix = settings.rfind(|(key, _)| key.trim() == "prefix")?.1.trim().trim_matches('"');
    Some(home.join(prefix.strip_prefix("~/").or(prefix.strip_prefix("${HOME}/")).unwrap_or(prefix)))
}

/// Whether it is a program for Linux (`true`), a script (`false`), or neither.
pub(crate) fn is_native(path: &Path) -> Option<bool> {
    let mut start = [0; 4];
    File::open(path).and_then(|mut file| file.read_exact(&mut start)).ok()?;
    (start == *b"\x7fELF" || start.starts_with(b"#!")).then_some(start[0] != b'#')
}
