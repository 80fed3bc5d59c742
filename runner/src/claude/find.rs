use std::path::{Path, PathBuf};

use crate::agent::{Search, is_native};
use crate::{Error, Result};

const INSTALL: &str = "install it with `npm install -g --allow-scripts=@anthropic-ai/claude-code \
    @anthropic-ai/claude-code`";

impl Search {
    /// Claude Code's executable: `named` if given, or else the first on `PATH` or where npm or its
    /// own installer put it.
    ///
    /// # Errors
    /// If there is none, it is an old one that needs Node, or npm left only a stub.
    pub fn claude(&self, named: Option<&Path>) -> Result<PathBuf> {
        let is_good = |path: &Path| is_native(path) != Some(false) && past_stub(path).is_some();
        let found = self.agent("claude", named, is_good)?.ok_or_else(|| {
            let message = format!("Claude Code was not found; {INSTALL}, or give its path");
            Error::invalid(message).about("claude")
        })?;
        if found.ends_with("cli.js") {
            let path = found.display();
            return Err(Error::invalid(format!("{path} is too old a Claude Code; {INSTALL}")));
        }
        past_stub(&found).ok_or_else(|| {
            let path = found.display();
            Error::invalid(format!("{path} is a stub, as npm ran no install script; {INSTALL}"))
        })
    }
}

/// Since npm 12, the package's executable is a stub unless its script may run. The program itself is
/// in a package for the platform, beside that one or below it.
fn past_stub(path: &Path) -> Option<PathBuf> {
    if !cfg!(target_os = "linux") || is_native(path).is_some() {
        return Some(path.to_owned());
    }
    let package = path.parent()?.parent()?;
    let scopes = [package.join("node_modules/@anthropic-ai"), package.parent()?.to_owned()];
    let arch = if cfg!(target_arch = "aarch64") { "arm64" } else { "x64" };
    let names = ["", "-musl"].map(|libc| format!("claude-code-linux-{arch}{libc}/claude"));
    let programs = names.iter().flat_map(|name| scopes.iter().map(move |it| it.join(name)));
    programs.filter_map(|it| it.canonicalize().ok()).find(|it| is_native(it) == Some(true))
}

#[cfg(test)]
mod tests {
    use std::fs;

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
            assert_eq!(host.claude(None).unwrap(), real);
        }
    }
}
