//! The settings of a Paperclip environment, as a [`Config`].

use std::env;
use std::error::Error as StdError;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde_json::{Value, json};

use super::{Config, Provider, Services};
use crate::paperclip::{Backend, Board, Environments, Settings};
use crate::runner::agent::BUILT_IN;
use crate::runner::settings::kinds::{is_blank, word};
use crate::runner::settings::{Base, Keyed, Object, key};
use crate::runner::{Credential, ModelApi};
use crate::sandbox::{HostRule, Reuse};
use crate::{Error, Result};

/// These and the providers' keys mean what they do in a file.
const FILE_KEYS: &str = "reuseLease timeoutMs env allowHosts denyHosts companyName namePrefix owner \
    image memory cpus maxBudgetUsd budget prices codex";
/// Beside the selected keys: where the agents are now, so that one that has moved is taken up.
const FOUND: &str = "found";
const DEFAULT_TIMEOUT_MS: u64 = 300_000;
/// Without `timeoutMs`, Paperclip waits 30 seconds for a lease.
const UNSTATED_TIMEOUT: Duration = Duration::from_secs(25);

sandlease_runner::declare_settings! {
    /// The keys that only an environment has.
    Keys {}
    /// The provider.
    backend: Option<String> => [key("backend", word("NAME"))];
    /// The state folder.
    state_dir: Option<String> => [key("stateDir", word("DIR"))];
    /// Claude Code's executable.
    claude_path: Option<String> => [key("claudePath", word("PATH"))];
    /// Node's.
    node_path: Option<String> => [key("nodePath", word("PATH"))];
    /// The endpoint of a boxd region.
    boxd_url: Option<String> => [key("boxdUrl", word("URL"))];
    /// Paperclip's URL, for its board.
    board_url: Option<String> => [key("boardUrl", word("URL"))];
    /// A token for that.
    board_token: Option<String> => [key("boardToken", word("TOKEN"))];
}

/// The plugin's settings, laid over [`Config::from_env`], for [`serve`](crate::paperclip::serve).
#[derive(Clone, Copy, Debug)]
pub struct PaperclipEnvironments;

impl Environments for PaperclipEnvironments {
    fn select(&self, all: &Settings, metadata: &Value) -> Settings {
        let filled_in = |key: &str| {
            // A lease stays where it was made, however the environment is edited afterwards.
            let kept = metadata.get(key).filter(|_| ["backend", "stateDir"].contains(&key));
            let mut value = kept.or(all.get(key)).filter(|value| !is_blank(value))?.clone();
            match &mut value {
                Value::Array(rows) => rows.retain(|row| !is_blank(row)),
                Value::Object(env) => env.retain(|k, v| k != "ANTHROPIC_BASE_URL" || !is_blank(v)),
                _ => {}
            }
            Some((key.to_owned(), value))
        };
        let own = Keys::keys().iter().map(|key| key.name);
        let keys = FILE_KEYS.split(' ').chain(own).chain(Config::provider_keys());
        let mut ours: Settings = keys.filter_map(filled_in).collect();
        let found = read(&ours).map(|(config, _)| BUILT_IN.map(|it| config.find_agent(it).ok()));
        ours.insert(FOUND.to_owned(), format!("{:?}", found.ok()).into());
        ours
    }

    fn validate(&self, all: &mut Settings) -> Result<Vec<String>, Box<dyn StdError>> {
        let ours = self.select(all, &Value::Null);
        let (config, keys) = read(&ours)?;
        let warnings = check(&config, &keys, &ours)?;
        // Paperclip reads the first two itself, and only as a number and a boolean.
        let is_default =
            config.command_timeout == Config::default().command_timeout && !states_timeout(&ours);
        let millis = u64::try_from(config.command_timeout.as_millis()).ok().filter(|_| !is_default);
        all.insert("timeoutMs".to_owned(), millis.unwrap_or(DEFAULT_TIMEOUT_MS).into());
        all.insert("reuseLease".to_owned(), (config.reuse != Reuse::PerRun).into());
        all.extend(config.max_budget_usd.map(|usd| ("maxBudgetUsd".to_owned(), usd.into())));
        all.insert("backend".to_owned(), config.provider.to_string().into());
        Ok(warnings)
    }

    fn open(&self, ours: &Settings) -> Result<Backend, Box<dyn StdError>> {
        let (config, keys) = read(ours)?;
        let Services { runner, gatekeeper, .. } = config.open()?;
        let (settings, mut request) = (config.settings(), config.any_lease_request());
        if !request.spec.service_credentials.is_empty() {
            request.access.allowed_hosts.push(model_host(&config)?);
        }
        let state = config.state_dir.as_ref().map(|it| it.to_string_lossy());
        let place = [("backend", json!(config.provider.to_string())), ("stateDir", json!(state))];
        let Config { env, base_url, custom_headers, command_timeout, .. } = config;
        Ok(Backend {
            runner,
            settings,
            gatekeeper,
            request,
            env,
            base_url,
            custom_headers,
            acquire_timeout: if states_timeout(ours) { command_timeout } else { UNSTATED_TIMEOUT },
            command_timeout,
            board: keys.board_url.map(|url| (url, keys.board_token.map(Into::into))),
            metadata: place.into_iter().map(|(key, value)| (key.to_owned(), value)).collect(),
        })
    }
}

fn read(ours: &Settings) -> Result<(Config, Keys)> {
    let mut keys = Keys::default();
    Object::parse(&json!(ours).to_string())?.lay(&mut keys, Base::default())?;
    let absolute = |key: &str, path: &Option<String>| match path.as_ref().map(PathBuf::from) {
        Some(it) if it.is_relative() => Err(Error::config("give an absolute path").within(key)),
        path => Ok(path),
    };
    let backend = keys.backend.as_deref().unwrap_or("local").parse::<Provider>();
    let backend = backend.map_err(|error| Error::from(error).within("backend"))?;
    let mut file = ours.clone();
    file.retain(|name, _| name != FOUND && Keys::keys().iter().all(|key| key.name != name));
    file.insert("provider".to_owned(), backend.to_string().into());

    // Paperclip gives a worker no HOME, and this then reads the user's passwd entry.
    let mut config = env::home_dir().into_iter().fold(Config::from_env(), Config::with_home);
    // Only what a command is given pays for its model, never the server's own key.
    (config.credential, config.custom_headers) = (None, None);
    let mut config = config.with_json(&Value::Object(file).to_string())?;
    config.state_dir = absolute("stateDir", &keys.state_dir)?.or(config.state_dir);
    if config.state_dir.is_none() {
        return Err(Error::config("this user has no home folder; set stateDir"));
    }
    config.claude = absolute("claudePath", &keys.claude_path)?;
    // One that an upgrade took away must not keep a lease from being ended.
    let node = absolute("nodePath", &keys.node_path)?.filter(|it| it.is_file());
    config.programs.extend(node.or(own_node(&config.host.path)).map(|it| ("node".into(), it)));
    config.boxd.url = keys.boxd_url.clone().or(config.boxd.url);
    Ok((config, keys))
}

/// For sandboxes that call the model API themselves.
fn model_host(config: &Config) -> Result<HostRule> {
    let api = ModelApi::of(config.base_url.as_deref(), Credential::FromSandbox, None)?;
    Ok(HostRule::for_upstream(&api.route().upstream))
}

/// What is wrong, or else what is doubtful.
fn check(config: &Config, keys: &Keys, ours: &Settings) -> Result<Vec<String>> {
    if config.credential.is_some() {
        return Err(Error::config(
            "env: Paperclip shows these in clear; set the model's key on the agent instead",
        ));
    }
    config.check()?;
    if let Some(url) = &keys.board_url {
        let board = Board::new(url, keys.board_token.clone().map(Into::into).as_ref(), "company");
        board.map_err(|error| Error::from(error).within("boardUrl or boardToken"))?;
    }
    model_host(config)?;
    if keys.node_path.as_ref().is_some_and(|it| !Path::new(it).is_file()) {
        return Err(Error::config("nodePath: there is no such file"));
    }
    if keys.state_dir.as_ref().is_some_and(|it| Path::new(it).is_file()) {
        return Err(Error::config("stateDir: that is a file; name a folder"));
    }
    let mut warnings = Vec::new();
    for (key, backend) in [("apiKey", Provider::Boxd), ("shoreguardUrl", Provider::ShoreGuard)] {
        if ours.contains_key(key) && config.provider != backend {
            warnings.push(format!("{key} does nothing unless backend is {backend}"));
        }
    }
    if keys.board_url.is_some() && config.provider == Provider::Boxd {
        warnings.push("boardUrl does nothing, as boxd reports no denied hosts".to_owned());
    }
    if config.provider == Provider::Local && config.find_claude().is_err() {
        warnings.push("no usable Claude Code was found; set claudePath".to_owned());
    }
    if keys.board_token.is_some() && keys.board_url.is_none() {
        warnings.push("boardToken does nothing without boardUrl".to_owned());
    }
    Ok(warnings)
}

fn states_timeout(ours: &Settings) -> bool {
    ours.get("timeoutMs").and_then(Value::as_f64).is_some_and(|millis| millis > 0.0)
}

/// Paperclip's bridge needs Node inside, and a version manager's is not among the system's files.
fn own_node(path: &[PathBuf]) -> Option<PathBuf> {
    if ["/usr/bin/node", "/usr/local/bin/node"].iter().any(|it| Path::new(it).is_file()) {
        return None;
    }
    path.iter().filter_map(|it| it.join("node").canonicalize().ok()).find(|it| it.ends_with("node"))
}
