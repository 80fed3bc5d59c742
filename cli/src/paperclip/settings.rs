//! An environment's `config`, as Paperclip's settings form fills it in.

use std::{
    env,
    path::{Path, PathBuf},
    time::Duration,
};

use sandlease::{Config, Provider, gate::Board, sandbox::SecretString};
use serde_json::{Map, Value, json};

use super::{
    model::BASE_URL,
    wire::{Answer, Fault},
};

/// Those that mean what they do in a configuration file.
const FILE_KEYS: [&str; 18] = [
    "reuseLease",
    "timeoutMs",
    "env",
    "allowHosts",
    "denyHosts",
    "companyName",
    "namePrefix",
    "owner",
    "shoreguardUrl",
    "shoreguardApiKey",
    "gateway",
    "sandboxImage",
    "providers",
    "gpu",
    "apiKey",
    "org",
    "snapshot",
    "vcpu",
];
const OWN_KEYS: [&str; 7] =
    ["backend", "stateDir", "claudePath", "nodePath", "boxdUrl", "boardUrl", "boardToken"];

const DEFAULT_TIMEOUT_MS: u64 = 300_000;
/// Without `timeoutMs`, Paperclip waits 30 seconds for a lease.
const UNSTATED_PATIENCE: Duration = Duration::from_secs(25);

pub(super) struct Settings {
    pub(super) config: Config,
    /// How long an acquire may take. Paperclip waits longer, so an answer in time is recorded.
    pub(super) patience: Duration,
    board_url: Option<String>,
    board_token: Option<SecretString>,
}

/// Our keys, without blanks and without those that Paperclip adds from call to call.
pub(super) fn ours(config: &Map<String, Value>) -> Map<String, Value> {
    let is_set = |value: &Value| {
        !value.is_null() && value.as_str().is_none_or(|text| !text.trim().is_empty())
    };
    let filled_in = |key: &str| {
        let mut value = config.get(key).filter(|value| is_set(value))?.clone();
        match &mut value {
            Value::Array(rows) => rows.retain(is_set),
            Value::Object(env) => env.retain(|name, value| name != BASE_URL || is_set(value)),
            _ => {}
        }
        Some((key.to_owned(), value))
    };
    FILE_KEYS.into_iter().chain(OWN_KEYS).filter_map(filled_in).collect()
}

impl Settings {
    pub(super) fn read(ours: &Map<String, Value>) -> Answer<Self> {
        let text = |key: &str| match ours.get(key) {
            None => Ok(None),
            Some(Value::String(text)) => Ok(Some(text.trim().to_owned())),
            Some(_) => Err(Fault::new(format!("{key}: expected text"))),
        };
        let path = |key: &str| match text(key)?.map(PathBuf::from) {
            Some(path) if path.is_relative() => {
                Err(Fault::new(format!("{key}: give an absolute path")))
            }
            path => Ok(path),
        };
        let backend = text("backend")?.map_or(Ok(Provider::Local), |name| name.parse());
        let backend = backend.map_err(|error| Fault::new(format!("backend: {error}")))?;
        let mut file = ours.clone();
        file.retain(|key, _| FILE_KEYS.contains(&key.as_str()));
        file.insert("provider".to_owned(), backend.to_string().into());

        // Paperclip gives a worker no HOME, and this then reads the user's passwd entry.
        let mut config = env::home_dir().into_iter().fold(Config::from_env(), Config::with_home);
        // Only what a command is given pays for its model, never the server's own key.
        config.credential = None;
        let mut config = config.with_json(&Value::Object(file).to_string())?;
        config.state_dir = path("stateDir")?.or(config.state_dir);
        if config.state_dir.is_none() {
            return Err(Fault::new("this user has no home folder; set stateDir"));
        }
        config.claude = path("claudePath")?;
        // One that an upgrade took away must not keep a lease from being ended.
        let node = path("nodePath")?.filter(|it| it.is_file()).or_else(own_node);
        config.programs.extend(node.map(|it| ("node".into(), it)));
        config.boxd.url = text("boxdUrl")?.or(config.boxd.url);
        Ok(Self {
            patience: if states_timeout(ours) { config.command_timeout } else { UNSTATED_PATIENCE },
            config,
            board_url: text("boardUrl")?,
            board_token: text("boardToken")?.map(Into::into),
        })
    }

    pub(super) fn board(&self, company: &str) -> Answer<Option<Board>> {
        let board = |url: &String| Board::new(url, self.board_token.as_ref(), company);
        let board = self.board_url.as_ref().map(board).transpose();
        board.map_err(|error| Fault::new(format!("boardUrl or boardToken: {error}")))
    }

    /// What is wrong, or else what is doubtful.
    fn check(&self, ours: &Map<String, Value>) -> Answer<Vec<String>> {
        if self.config.credential.is_some() {
            return Err(Fault::new(
                "env: Paperclip shows these in clear; set the model's key on the agent instead",
            ));
        }
        self.config.check()?;
        self.board("company")?;
        super::model::host(&self.config)?;
        let path = |key: &str| Some(Path::new(ours.get(key)?.as_str()?.trim()));
        if path("nodePath").is_some_and(|it| !it.is_file()) {
            return Err(Fault::new("nodePath: there is no such file"));
        }
        if path("stateDir").is_some_and(Path::is_file) {
            return Err(Fault::new("stateDir: that is a file; name a folder"));
        }
        let mut warnings = Vec::new();
        for (key, backend) in [("apiKey", Provider::Boxd), ("shoreguardUrl", Provider::ShoreGuard)]
        {
            if ours.contains_key(key) && self.config.provider != backend {
                warnings.push(format!("{key} does nothing unless backend is {backend}"));
            }
        }
        if self.board_url.is_some() && self.config.provider == Provider::Boxd {
            warnings.push("boardUrl does nothing, as boxd reports no denied hosts".to_owned());
        }
        if self.config.provider == Provider::Local && self.config.find_claude().is_err() {
            warnings.push("no usable Claude Code was found; set claudePath".to_owned());
        }
        if self.board_token.is_some() && self.board_url.is_none() {
            warnings.push("boardToken does nothing without boardUrl".to_owned());
        }
        Ok(warnings)
    }
}

fn states_timeout(ours: &Map<String, Value>) -> bool {
    ours.get("timeoutMs").and_then(Value::as_f64).is_some_and(|millis| millis > 0.0)
}

/// Paperclip's bridge needs Node inside, and a version manager's is not among the system's files.
fn own_node() -> Option<PathBuf> {
    if ["/usr/bin/node", "/usr/local/bin/node"].iter().any(|it| Path::new(it).is_file()) {
        return None;
    }
    let path = env::var_os("PATH")?;
    let folders = env::split_paths(&path).filter(|folder| folder.is_absolute());
    folders.filter_map(|it| it.join("node").canonicalize().ok()).find(|it| it.ends_with("node"))
}

pub(super) fn validate(mut config: Map<String, Value>) -> Value {
    let ours = ours(&config);
    match Settings::read(&ours).and_then(|settings| Ok((settings.check(&ours)?, settings))) {
        Ok((warnings, Settings { config: read, .. })) => {
            // Paperclip reads these two itself, and only as a number and a boolean.
            let is_default =
                read.command_timeout == Config::default().command_timeout && !states_timeout(&ours);
            let millis = u64::try_from(read.command_timeout.as_millis()).ok();
            let millis = millis.filter(|_| !is_default).unwrap_or(DEFAULT_TIMEOUT_MS);
            config.insert("timeoutMs".to_owned(), millis.into());
            config.insert("reuseLease".to_owned(), is_reusable(&read).into());
            config.insert("backend".to_owned(), read.provider.to_string().into());
            json!({"ok": true, "warnings": warnings, "normalizedConfig": config})
        }
        Err(fault) => json!({"ok": false, "errors": [fault.message]}),
    }
}

pub(super) fn is_reusable(config: &Config) -> bool {
    config.reuse != sandlease::sandbox::Reuse::PerRun
}
