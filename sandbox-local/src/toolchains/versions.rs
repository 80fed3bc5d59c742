//! Has each manager choose the version that it would on the host, where the folders above the
//! workspace hold files. Inside those folders are empty, so the choices go in `/`.

use std::fs;
use std::path::{Path, PathBuf};

use toml::{Table, Value};

use super::children;
use super::planner::{OURS, Planner, inside};

const MAX_FILE: u64 = 1 << 20;
const RUST_FILES: [&str; 2] = ["rust-toolchain", "rust-toolchain.toml"];
const TOOL_VERSIONS: &str = ".tool-versions";
/// In one folder, a later one wins.
const MISE_FILES: [&str; 9] = [
    TOOL_VERSIONS,
    ".config/mise/config.toml",
    ".config/mise.toml",
    ".mise/config.toml",
    "mise/config.toml",
    "mise.toml",
    ".mise.toml",
    "mise.local.toml",
    ".mise.local.toml",
];
const MISE_SETTINGS: [&str; 4] =
    ["disable_tools", "enable_tools", "idiomatic_version_file_enable_tools", "legacy_version_file"];

impl<'a> Planner<'a> {
    pub(super) fn add_version_file(&mut self, name: &str) {
        if let Some(text) = self.above().find_map(|folder| self.read_above(folder, name)) {
            self.write(Path::new("/").join(name), text);
        }
    }

    /// `uv run` takes a copied project for a changed one, and would need an index to rebuild it.
    pub(super) fn uv(&mut self) {
        if self.source.is_some_and(|it| it.join(".venv/pyvenv.cfg").exists()) {
            self.set("UV_NO_SYNC", "1");
        }
    }

    /// `rustup override` goes by the host's paths, and names the user's other projects.
    pub(super) fn rustup(&mut self) {
        let Some(file) = self.host.expand("$RUSTUP_HOME/settings.toml") else { return };
        let Some(Ok(mut settings)) = self.read_own(&file).map(|it| it.parse()) else { return };
        let on_host = table(&settings, "overrides");
        let mut overrides = Table::new();
        for (folder, toolchain) in &on_host {
            let folder = self.in_workspace(Path::new(folder));
            overrides.extend(folder.map(|it| (it.to_string_lossy().into(), toolchain.clone())));
        }
        for folder in self.above() {
            if let Some(toolchain) = on_host.get(&*folder.to_string_lossy()) {
                overrides.insert("/".into(), toolchain.clone());
                break;
            }
            if let Some(name) = RUST_FILES.iter().find(|name| folder.join(name).is_file()) {
                self.add_version_file(name);
                break;
            }
        }
        settings.insert("overrides".into(), overrides.into());
        self.write(inside(&file), settings.to_string());
    }

    /// `pyenv init` rewrites the shims, and would fail on read-only ones.
    pub(super) fn pyenv(&mut self) {
        if let Some(rehash) = self.host.expand("$PYENV_ROOT/libexec/pyenv-rehash") {
            self.cover(&rehash, "#!/bin/sh\n");
        }
    }

    pub(super) fn asdf(&mut self) {
        let mut texts: Vec<_> =
            self.above().filter_map(|it| self.read_above(it, TOOL_VERSIONS)).collect();
        texts.extend(self.read_home("$HOME/.tool-versions"));
        let mut tools = Table::new();
        texts.iter().rev().for_each(|text| tools.extend(tool_versions(text)));
        let lines = tools.iter().map(|(tool, versions)| {
            let versions = versions.as_array().into_iter().flatten().filter_map(Value::as_str);
            format!("{tool} {}\n", versions.collect::<Vec<_>>().join(" "))
        });
        self.write("/.tool-versions", lines.collect::<String>());

        let settings = self.read_home("$ASDF_CONFIG_FILE").unwrap_or_default();
        if let Some(line) = settings.lines().find(|it| it.starts_with("legacy_version_file")) {
            let file = Path::new(OURS).join("asdfrc");
            self.write(&file, format!("{line}\n"));
            self.set("ASDF_CONFIG_FILE", file);
        }
        // Before 0.16 asdf is a script, which looks in the home and never in `/`.
        if let Some(library) = self.host.expand("$ASDF_DIR/lib/utils.bash")
            && let Some(text) = self.read_own(&library)
        {
            self.cover(&library, text + "\nln -s /.tool-versions ~ 2> /dev/null || true\n");
        }
    }

    pub(super) fn mise(&mut self) {
        let home = self.read_home("$HOME/.tool-versions").map(|text| (TOOL_VERSIONS, text));
        let global = self.read_home("$MISE_GLOBAL_CONFIG_FILE").map(|text| ("config.toml", text));
        let file = Path::new(OURS).join("mise.toml");
        self.write(&file, mise_config(home.into_iter().chain(global)));
        self.set("MISE_GLOBAL_CONFIG_FILE", file);

        let folders: Vec<_> = self.above().collect();
        let files = folders.iter().rev().flat_map(|folder| MISE_FILES.map(|name| (folder, name)));
        let above = mise_config(files.filter_map(|(at, it)| Some((it, self.read_above(at, it)?))));
        if !above.is_empty() {
            self.write("/mise.toml", above);
        }
    }

    /// Go's archive may be unpacked anywhere. The newer ones that `go.mod` files have asked for
    /// are in the module cache, and Go looks for those on `PATH` before it downloads them.
    pub(super) fn go(&mut self) {
        let go = self.which("go").and_then(|it| it.canonicalize().ok());
        let root = go.as_deref().and_then(|it| it.ancestors().nth(2));
        if let Some(root) = root.filter(|it| it.join("pkg/tool").is_dir()) {
            self.show(root);
        }
        let modules = self.host.expand("$GOMODCACHE/golang.org");
        for folder in modules.iter().flat_map(children) {
            let name = folder.file_name().unwrap_or_default().to_string_lossy();
            if let Some(name) = name.strip_prefix("toolchain@v0.0.1-")
                && let Some((version, _)) = name.split_once(".linux-")
            {
                self.show(&folder);
                let program = Path::new(OURS).join("bin").join(version);
                self.link(inside(&folder.join("bin/go")), &program);
            }
        }
    }

    /// Nearest first.
    fn above(&self) -> impl Iterator<Item = &'a Path> + use<'a> {
        self.source.into_iter().flat_map(|source| source.ancestors().skip(1))
    }

    /// A folder above the workspace may be the repository's too, so only the home's links count.
    fn read_above(&self, folder: &Path, name: &str) -> Option<String> {
        let file = folder.join(name);
        let is_home = || self.host.expand("$HOME")?.canonicalize().ok().filter(|it| it == folder);
        let is_plain = |real: PathBuf| real == file || is_home().is_some();
        (file.exists() && file.canonicalize().is_ok_and(is_plain)).then(|| read(&file))?
    }

    fn read_home(&self, template: &str) -> Option<String> {
        self.read_own(&self.host.expand(template)?)
    }

    fn read_own(&self, file: &Path) -> Option<String> {
        self.in_workspace(file).is_none().then(|| read(file))?
    }
}

fn read(file: &Path) -> Option<String> {
    fs::metadata(file).ok().filter(|it| it.is_file() && it.len() <= MAX_FILE)?;
    let text = fs::read_to_string(file).ok()?;
    Some(text.trim_start_matches('\u{feff}').replace("\r\n", "\n"))
}

fn table(config: &Table, key: &str) -> Table {
    config.get(key).and_then(Value::as_table).cloned().unwrap_or_default()
}

fn tool_versions(text: &str) -> Table {
    let lines = text.lines().filter_map(|line| {
        let mut words = line.split('#').next()?.split_whitespace();
        Some((words.next()?.to_owned(), words.collect::<Vec<_>>().into()))
    });
    lines.collect()
}

/// Merges files into one that only chooses versions: `[env]`, tasks and tools' options hold tokens.
fn mise_config(files: impl Iterator<Item = (&'static str, String)>) -> String {
    let mut merged =
        ["alias", "settings", "tool_alias", "tools"].map(|section| (section, Table::new()));
    for (name, text) in files {
        let config = match name {
            TOOL_VERSIONS => Table::from_iter([("tools".into(), tool_versions(&text).into())]),
            _ => text.parse().unwrap_or_default(),
        };
        for (section, kept) in &mut merged {
            let mut entries = table(&config, section);
            match *section {
                "settings" => entries.retain(|key, _| MISE_SETTINGS.contains(&key)),
                "tools" => entries.iter_mut().for_each(|(_, tool)| drop_options(tool)),
                _ => {}
            }
            kept.extend(entries);
        }
    }
    let sections = merged.into_iter().filter(|(_, entries)| !entries.is_empty());
    sections.map(|(name, entries)| (name.into(), entries.into())).collect::<Table>().to_string()
}

fn drop_options(tool: &mut Value) {
    match tool {
        Value::Array(versions) => versions.iter_mut().for_each(drop_options),
        Value::Table(options) => options.retain(|key, _| {
            ["bin", "bin_path", "exe", "os", "path", "prefix", "ref", "version"].contains(&key)
        }),
        _ => {}
    }
}
