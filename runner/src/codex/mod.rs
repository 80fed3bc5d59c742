//! All that is particular to OpenAI's Codex: finding it, its API, its settings, and its output.

mod config;
mod stream;

use std::path::{Path, PathBuf};

use sandlease_sandbox_core::http::Method;
use sandlease_sandbox_core::http::header::AUTHORIZATION;
use sandlease_sandbox_core::{Command, Route, SecretString};

pub(crate) use self::stream::Stream;
use crate::agent::{Agent, Dialogue, Launch, Search, is_api_variable, is_native};
use crate::{Error, ModelApi, Result, Settings};

const BASE_URL: &str = "OPENAI_BASE_URL";
/// Its default model runs commands through this program, which must lie beside it.
const HELPER: &str = "codex-code-mode-host";
const INSTALL: &str = "install it with `npm install -g @openai/codex`";
/// An older one may ignore the settings that keep it to the gate.
const OLDEST: [u32; 2] = [0, 177];

#[derive(Debug)]
pub(crate) struct Codex;

impl Agent for Codex {
    fn name(&self) -> &'static str {
        "codex"
    }

    fn check(&self, settings: &Settings, _: &str) -> Result<()> {
        if let Some(name) = settings.env.keys().find(|it| is_api_variable(it)) {
            let why = "must not be in Codex's environment; export it, or give it as `ModelApi`";
            return Err(Error::invalid(format!("{name} {why}")).about("env"));
        } else if settings.tools.iter().any(|names| !names.is_empty()) {
            settings.refuse("Codex", &["tools"])?;
        }
        settings.refuse("Codex", &["maxTurnsPerRun"])?;
        config::servers(settings).and(config::validator(settings)).map(drop)
    }

    fn version_script(&self) -> &'static str {
        concat!(include_str!("find.sh"), r#"exec "$agent" --version"#)
    }

    fn too_old(&self, version: &str) -> Option<String> {
        let version = version.split_once("codex-cli ")?.1.lines().next()?;
        let numbers = Vec::from_iter(version.split('.').map_while(|it| it.parse::<u32>().ok()));
        let [major, minor] = OLDEST;
        (numbers[..] < OLDEST[..])
            .then(|| format!("Codex {version} is too old; use {major}.{minor} or later"))
    }

    fn start(&self, launch: &Launch<'_>) -> (Command, Box<dyn Dialogue>) {
        let mut stream = Stream::default();
        stream.input = config::input(launch);
        stream.validator = config::validator(launch.settings).ok().flatten();
        let command =
            launch.command(concat!(include_str!("find.sh"), include_str!("launch.sh")), &[]);
        (command.args(config::flags(launch)), Box::new(stream))
    }

    fn conversations(&self) -> Option<&'static str> {
        Some("$HOME/.sandlease-codex/sessions")
    }
}

impl ModelApi {
    /// The Responses API at this base URL, which ends in `/v1`, or else OpenAI's own, for Codex.
    ///
    /// # Errors
    /// As [`at`](Self::at).
    pub fn openai(base_url: Option<&str>, key: &SecretString) -> Result<Self> {
        let route = Route::new(BASE_URL, base_url.unwrap_or("https://api.openai.com/v1"));
        let route = route.map_err(Error::invalid)?.with_endpoint(Method::POST, "/responses");
        Self::by(Codex, route).with_key(AUTHORIZATION, "Bearer ", key)
    }
}

impl Search {
    /// Codex's native program and its helper, each with its name in a sandbox. They are found as
    /// [Claude Code](Self::claude) is, also from npm's launcher.
    ///
    /// # Errors
    /// If one of them is missing.
    pub fn codex(&self, named: Option<&Path>) -> Result<[(&'static str, PathBuf); 2]> {
        let missing = |why: String| {
            Error::invalid(format!("{why}; {INSTALL}, or give its path")).about("codex")
        };
        let found = self.agent("codex", named, |path| native(path).is_some())?;
        let found = found.ok_or_else(|| missing("Codex was not found".to_owned()))?;
        let why =
            format!("{} leads to no Codex for Linux with {HELPER} beside it", found.display());
        let program = native(&found).ok_or_else(|| missing(why))?;
        Ok([("codex", program.clone()), (HELPER, program.with_file_name(HELPER))])
    }
}

/// The launcher's program is in a package for the platform, beside the launcher's or below it.
fn native(path: &Path) -> Option<PathBuf> {
    let (arch, npm) =
        if cfg!(target_arch = "aarch64") { ("aarch64", "arm64") } else { ("x86_64", "x64") };
    let below = format!("codex-linux-{npm}/vendor/{arch}-unknown-linux-musl/bin/codex");
    let package = path.parent()?.join("..");
    let others = ["node_modules/@openai", ".."].map(|scope| package.join(scope).join(&below));
    let mut all =
        [path.to_owned()].into_iter().chain(others).filter_map(|it| it.canonicalize().ok());
    all.find(|it| is_native(it) == Some(true) && it.with_file_name(HELPER).is_file())
}
