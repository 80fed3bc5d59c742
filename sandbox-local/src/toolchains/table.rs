//! Where each version manager keeps things. A path starts with a variable of [`HOMES`], or lies in
//! its manager's [`home`](Manager::home).

use super::planner::Planner;

/// Each variable that names a folder, and where that is when it is unset: the first that exists.
pub(super) const HOMES: &[(&str, &[&str])] = &[
    ("HOME", &[]),
    ("XDG_BIN_HOME", &["$HOME/.local/bin"]),
    ("XDG_CACHE_HOME", &["$HOME/.cache"]),
    ("XDG_CONFIG_HOME", &["$HOME/.config"]),
    ("XDG_DATA_HOME", &["$HOME/.local/share"]),
    ("ASDF_CONFIG_FILE", &["$HOME/.asdfrc"]),
    ("ASDF_DATA_DIR", &["$HOME/.asdf"]),
    ("ASDF_DIR", &["$HOME/.asdf"]),
    ("BUN_INSTALL", &["$HOME/.bun"]),
    ("CARGO_HOME", &["$HOME/.cargo"]),
    ("COREPACK_HOME", &["$XDG_CACHE_HOME/node/corepack"]),
    ("FNM_DIR", &["$XDG_DATA_HOME/fnm", "$HOME/.fnm"]),
    ("GOBIN", &["$GOPATH/bin"]),
    ("GOMODCACHE", &["$GOPATH/pkg/mod"]),
    ("GOPATH", &["$HOME/go"]),
    ("MISE_CONFIG_DIR", &["$XDG_CONFIG_HOME/mise"]),
    ("MISE_DATA_DIR", &["$XDG_DATA_HOME/mise"]),
    ("MISE_GLOBAL_CONFIG_FILE", &["$MISE_CONFIG_DIR/config.toml"]),
    ("NIX_STORE_DIR", &[]),
    ("NVM_DIR", &["$HOME/.nvm", "$XDG_CONFIG_HOME/nvm"]),
    ("PYENV_ROOT", &["$HOME/.pyenv"]),
    ("RUSTUP_HOME", &["$HOME/.rustup"]),
    ("SDKMAN_CANDIDATES_DIR", &["$SDKMAN_DIR/candidates"]),
    ("SDKMAN_DIR", &["$HOME/.sdkman"]),
    ("UV_PYTHON_BIN_DIR", &["$XDG_BIN_HOME"]),
    ("UV_PYTHON_INSTALL_DIR", &["$XDG_DATA_HOME/uv/python"]),
    ("UV_TOOL_BIN_DIR", &["$XDG_BIN_HOME"]),
    ("UV_TOOL_DIR", &["$XDG_DATA_HOME/uv/tools"]),
    ("VOLTA_HOME", &["$HOME/.volta"]),
    ("BUNDLE_PATH", &[]),
    ("GEM_HOME", &[]),
    ("YARN_CACHE_FOLDER", &[]),
    ("YARN_GLOBAL_FOLDER", &[]),
];

/// A manager is in use if `PATH` leads into what it `shows`, or to one of its `programs`.
pub(super) struct Manager {
    /// Never its whole home, which is where credentials are kept.
    pub(super) shows: &'static [&'static str],
    /// Executables that need no other file, and so can be shown from any folder on `PATH`.
    pub(super) programs: &'static [&'static str],
    /// The installations, in which [`SECRETS`] are looked for. `*` is any name.
    pub(super) prefixes: &'static [&'static str],
    /// The variable by which it finds its files, as `HOME` is another folder inside.
    pub(super) home: Option<&'static str>,
    pub(super) sets: &'static [(&'static str, &'static str)],
    /// Files that choose a version from a folder above the workspace.
    pub(super) version_files: &'static [&'static str],
    /// Stands in for settings that cannot be shown as they are.
    pub(super) quirk: fn(&mut Planner<'_>),
}

const PLAIN: Manager = Manager {
    shows: &[],
    programs: &[],
    prefixes: &[],
    home: None,
    sets: &[],
    version_files: &[],
    quirk: |_| {},
};

pub(super) const MANAGERS: &[Manager] = &[
    Manager {
        shows: &["$CARGO_HOME/bin", "$HOME/.cargo/bin", "toolchains"],
        programs: &["rustup"],
        home: Some("RUSTUP_HOME"),
        sets: &[("RUSTUP_AUTO_INSTALL", "0")],
        quirk: |planner| planner.rustup(),
        ..PLAIN
    },
    Manager { shows: &["$NVM_DIR/versions"], prefixes: &["$NVM_DIR/versions/*/*"], ..PLAIN },
    Manager {
        shows: &["$FNM_DIR/node-versions"],
        prefixes: &["$FNM_DIR/node-versions/*/installation"],
        ..PLAIN
    },
    // The Yarn and pnpm that come with Node are stubs, which run what is kept here.
    Manager {
        shows: &["$COREPACK_HOME"],
        programs: &["corepack"],
        home: Some("COREPACK_HOME"),
        ..PLAIN
    },
    Manager {
        shows: &["bin", "tools", "layout.v3", "layout.v4"],
        prefixes: &["tools/image/node/*"],
        home: Some("VOLTA_HOME"),
        ..PLAIN
    },
    Manager {
        shows: &["installs", "migrations", "plugins", "shims", "$HOME/.local/bin/mise"],
        programs: &["mise"],
        // Some archives, such as Maven's, unpack into a folder of their own.
        prefixes: &["installs/*/*", "installs/maven/*/*"],
        home: Some("MISE_DATA_DIR"),
        // Trust guards a host from a repository's code, which a sandbox is there to run.
        sets: &[("MISE_TRUSTED_CONFIG_PATHS", "/"), ("MISE_OFFLINE", "1")],
        version_files: &[".nvmrc", ".node-version", ".python-version", ".go-version"],
        quirk: |planner| planner.mise(),
    },
    Manager {
        shows: &["installs", "plugins", "shims", "$ASDF_DIR/bin", "$ASDF_DIR/lib"],
        programs: &["asdf"],
        prefixes: &["installs/*/*"],
        home: Some("ASDF_DATA_DIR"),
        version_files: &[".nvmrc", ".node-version", ".python-version", ".go-version"],
        quirk: |planner| planner.asdf(),
        ..PLAIN
    },
    Manager {
        shows: &["bin", "libexec", "shims", "version", "versions"],
        prefixes: &["versions/*"],
        home: Some("PYENV_ROOT"),
        version_files: &[".python-version"],
        quirk: |planner| planner.pyenv(),
        ..PLAIN
    },
    Manager {
        shows: &["$UV_PYTHON_INSTALL_DIR", "$UV_TOOL_DIR"],
        programs: &["uv", "uvx"],
        prefixes: &["$UV_PYTHON_INSTALL_DIR/*", "$UV_TOOL_DIR/*"],
        home: Some("UV_PYTHON_INSTALL_DIR"),
        version_files: &[".python-version"],
        quirk: |planner| planner.uv(),
        ..PLAIN
    },
    Manager {
        shows: &["$SDKMAN_CANDIDATES_DIR"],
        prefixes: &["$SDKMAN_CANDIDATES_DIR/*/*"],
        ..PLAIN
    },
    Manager {
        shows: &["$BUN_INSTALL/bin", "$BUN_INSTALL/install/global"],
        programs: &["bun", "bunx"],
        prefixes: &["$BUN_INSTALL/install/global"],
        ..PLAIN
    },
    Manager { programs: &["pixi"], ..PLAIN },
    Manager {
        shows: &["$GOBIN"],
        programs: &["go", "gofmt"],
        quirk: |planner| planner.go(),
        ..PLAIN
    },
];

/// Files in an installation that may hold credentials, and what a sandbox reads in their place.
pub(super) const SECRETS: &[(&str, &str)] = &[
    (".condarc", ""),
    (".npmrc", ""),
    ("bunfig.toml", ""),
    ("conf/settings.xml", "<settings/>\n"),
    ("etc/gemrc", ""),
    ("etc/npmrc", ""),
    ("gradle.properties", ""),
    ("init.d/*.gradle", ""),
    ("init.d/*.kts", ""),
    ("lib/node_modules/npm/npmrc", ""),
    ("pip.conf", ""),
    ("uv-receipt.toml", "[tool]\n"),
];

/// Folders in an installation that show as empty: Bundler's clones of other projects' git
/// dependencies, whose addresses may hold a token.
pub(super) const PRIVATE: [&str; 2] =
    ["lib/ruby/gems/*/cache/bundler", "lib/ruby/gems/*/bundler/gems"];

/// Credential files in `CARGO_HOME`, which Rust's container images put under `/usr`.
pub(super) const CARGO_SECRETS: [&str; 4] =
    ["config", "config.toml", "credentials", "credentials.toml"];

/// Cargo's names for the sparse index of crates.io, since and before Cargo 1.85.
pub(super) const CRATES_IO: [&str; 2] =
    ["index.crates.io-1949cf8c6b5b557f", "index.crates.io-6f17d22bba15001f"];

/// Folders that also hold the user's own scripts. They are never shown whole, whatever variable
/// names them, but their links into a manager's folders are.
pub(super) const SHARED: [&str; 5] =
    ["$HOME/bin", "$HOME/.local/bin", "$XDG_BIN_HOME", "$UV_PYTHON_BIN_DIR", "$UV_TOOL_BIN_DIR"];

/// Variables that are passed on if the sandbox has the folder that they name.
pub(super) const LOCATIONS: &[&str] = &[
    "CONDA_PREFIX",
    "GDAL_DATA",
    "GOROOT",
    "GRADLE_HOME",
    "JAVA_HOME",
    "MAVEN_HOME",
    "PROJ_DATA",
    "RBENV_ROOT",
    "VIRTUAL_ENV",
];

/// Variables that choose a version, and are passed on as they are.
pub(super) const PASSED: &[&str] = &[
    "CONDA_DEFAULT_ENV",
    "GOTOOLCHAIN",
    "MISE_ENV",
    "PYENV_VERSION",
    "RBENV_VERSION",
    "RUSTUP_TOOLCHAIN",
    "UV_PYTHON",
    "VOLTA_FEATURE_PNPM",
];

/// `<prefix><TOOL>_VERSION` chooses the version of each tool in the folder.
pub(super) const VERSION_PREFIXES: [(&str, &str); 2] =
    [("ASDF_", "$ASDF_DATA_DIR/installs"), ("MISE_", "$MISE_DATA_DIR/installs")];
