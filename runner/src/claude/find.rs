//! Finds Claude Code on this machine.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use crate::error::{Error, Result};

const INSTALL: &str = "install it with `npm install -g --allow-scripts=@anthropic-ai/claude-code \
    @anthropic-ai/claude-code`";

/// Where its own installer and the package managers put it, should `PATH` not lead there.
const UNDER_HOME: [&str; 6] = [
    ".local/bin",
    ".claude/local/node_modules/.bin",
    ".npm-global/bin",
    ".bun/bin",
    ".volta/tools/image/packages/@anthropic-ai/claude-code/bin",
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
    /// Claude Code's executable: `named` if given, or else the first on `PATH` or where npm or its
    /// own installer put it.
    ///
    /// # Errors
    /// If there is none, it is an old one that needs Node, or npm left only a stub.
    pub fn claude(&self, named: Option<&Path>) -> Result<PathBuf> {
        let found = match named {
            Some(path) => path.canonicalize().map_err(|error| {
                Error::invalid(format!("cannot use {} as Claude Code: {error}", path.display()))
            })?,
            None => self.find_claude().ok_or_else(|| {
                let message = format!("Claude Code was not found; {INSTALL}, or give its path");
                Error::invalid(message).about("claude")
            })?,
        };
        if found.ends_with("cli.js") {
            let path = found.display();
            return Err(Error::invalid(format!("{path} is too old a Claude Code; {INSTALL}")));
        }
        past_stub(&found).ok_or_else(|| {
            let path = found.display();
            Error::invalid(format!("{path} is a stub, as npm ran no install script; {INSTALL}"))
        })
    }

    /// The first file of this name on `PATH`.
    pub fn program(&self, name: &str) -> Option<PathBuf> {
        self.path.iter().map(|folder| folder.join(name)).find(|path| path.is_file())
    }

    fn find_claude(&self) -> Option<PathBuf> {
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
        let found = folders.iter().filter_map(|folder| folder.join("claude").canonicalize().ok());
        // A version manager's link leads to the manager, and its script to files the sandbox lacks.
        let found: Vec<_> = found
            .filter(|path| path.is_file() && path.to_string_lossy().contains("claude"))
            .collect();
        found
            .iter()
            .find(|path| !begins(path, b"#!") && past_stub(path).is_some())
            .or(found.first())
            .cloned()
    }
}

fn npmrc_prefix(home: &Path) -> Option<PathBuf> {
    let npmrc = fs::read_to_string(home.join(".npmrc")).ok()?;
    let mut settings = npmrc.lines().filter_map(|line| line.split_once('='));
    let prefix = settings.rfind(|(key, _)| key.trim() == "prefix")?.1.trim().trim_matches('"');
    Some(home.join(prefix.strip_prefix("~/").or(prefix.strip_prefix("${HOME}/")).unwrap_or(prefix)))
}

/// Since npm 12, the package's executable is a stub unless its script may run. The program itself is
/// in a package for the platform, beside that one or below it.
fn past_stub(path: &Path) -> Option<PathBuf> {
    if !cfg!(target_os = "linux") || begins(path, b"#!") || begins(path, b"\x7fELF") {
        return Some(path.to_owned());
    }
    let package = path.parent()?.parent()?;
    let scopes = [package.join("node_modules/@anthropic-ai"), package.parent()?.to_owned()];
    let arch = if cfg!(target_arch = "aarch64") { "arm64" } else { "x64" };
    let names = ["", "-musl"].map(|libc| format!("claude-code-linux-{arch}{libc}/claude"));
    let programs = names.iter().flat_map(|name| scopes.iter().map(move |it| it.join(name)));
    programs.filter_map(|it| it.canonicalize().ok()).find(|it| begins(it, b"\x7fELF"))
}

fn begins(path: &Path, with: &[u8]) -> bool {
    let mut start = vec![0; with.len()];
    File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok() && start == with
}

#[cfg(test)]
mod tests {
    use super::*;

    fn put(home: &Path, path: &str, content: &str) -> PathBuf {
        let path = home.join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        path.canonicalize().unwrap()
    }

    #[test]
    #[cfg(target_os = "linux")]
    fn a_stub_leads_to_the_program_or_to_the_command_that_installs_it() {
        for scope in ["scope", "scope/claude-code/node_modules/@anthropic-ai"] {
            let home = tempfile::tempdir().unwrap();
            let stub = put(home.path(), "scope/claude-code/bin/claude.exe", "echo Error >&2");
            let find = || Search::default().claude(Some(&stub));
            assert!(find().unwrap_err().to_string().contains("--allow-scripts="));
            let real = ["arm64", "x64"].map(|arch| {
                put(home.path(), &format!("{scope}/claude-code-linux-{arch}/claude"), "\x7fELF")
            });
            assert!(real.contains(&find().unwrap()));
        }
    }

    #[test]
    fn the_executable_behind_a_shim_is_found() {
        for place in
            [".nvm/versions/node/v22.1.0/bin/claude", "own/bin/claude", ".local/bin/claude"]
        {
            let home = tempfile::tempdir().unwrap();
            let home = home.path();
            put(home, "shims/claude", "#!/bin/sh");
            put(home, ".npmrc", "fund=false\r\nprefix = ~/own\r\n");
            let real = put(home, place, "\x7fELF");
            let host = Search {
                home: Some(home.into()),
                path: vec![home.join("shims")],
                npm_prefix: None,
            };
            assert_eq!(host.find_claude(), Some(real));
        }
    }
}
