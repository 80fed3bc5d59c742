//! The keys of a configuration file.

use std::{
    collections::BTreeMap,
    fs::File,
    io::Read,
    path::Path,
    time::{Duration, SystemTime},
};

use encoding_rs_io::DecodeReaderBytesBuilder;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{
    Config, Provider, boxd, docker,
    json::{Object, at_most, lay, lay_limit, paths, size},
    kubernetes, shoreguard,
};
use crate::{
    Error, Result,
    gate::{Price, Prices},
    runner::{Credential, Permissions},
    sandbox::{Command, HostRule, Reuse, Route},
};

const MAX_FILE_BYTES: usize = 1 << 20;
const MAX_SECS: u32 = 30 * 24 * 3600;
const DAY: Duration = Duration::from_secs(24 * 3600);
const MAX_MILLIS: u32 = MAX_SECS * 1000;
const STRATEGIES: [(&str, Reuse); 3] =
    [("per-run", Reuse::PerRun), ("per-agent", Reuse::PerAgent), ("per-issue", Reuse::PerIssue)];

/// The keys that are no one provider's.
#[derive(Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
struct Keys {
    provider: Option<String>,
    image: Option<String>,
    model: Option<String>,
    max_turns_per_run: Option<u32>,
    env: Option<Value>,
    company_name: Option<String>,
    allow_hosts: Option<Vec<String>>,
    deny_hosts: Option<Vec<String>>,
    allow_private: Option<Vec<String>>,
    forward: Option<Vec<String>>,
    prices: Option<Value>,
    bridge: Option<Value>,
    owner: Option<String>,
    name_prefix: Option<String>,
    #[serde(deserialize_with = "at_most::<MAX_SECS, _>")]
    timeout_sec: Option<u32>,
    #[serde(deserialize_with = "at_most::<MAX_MILLIS, _>")]
    timeout_ms: Option<u32>,
    dangerously_skip_permissions: Option<bool>,
    reuse_strategy: Option<String>,
    #[serde(skip_serializing)]
    reuse_lease: Option<bool>,
    prompt_template: Option<String>,
    #[serde(skip_serializing)]
    claude_credentials: Option<Value>,
    #[serde(deserialize_with = "paths")]
    mount: Option<Vec<String>>,
    #[serde(deserialize_with = "paths")]
    include: Option<Vec<String>>,
    no_toolchains: Option<bool>,
    clean: Option<bool>,
    #[serde(deserialize_with = "size")]
    memory: Option<u64>,
    cpus: Option<u32>,
    processes: Option<u32>,
    #[serde(deserialize_with = "size")]
    disk: Option<u64>,
    setup: Option<String>,
    patch: Option<String>,
    check: Option<String>,
    #[serde(deserialize_with = "at_most::<100, _>")]
    check_retries: Option<u32>,
    tools: Option<Vec<String>>,
    mcp_config: Option<Value>,
    json_schema: Option<Value>,
    system_prompt: Option<String>,
    transcripts: Option<bool>,
    #[serde(deserialize_with = "at_most::<36_500, _>")]
    transcript_days: Option<u32>,
}

impl Config {
    /// Lays a JSON file's settings over these. If the file holds a secret, it is never copied
    /// into a sandbox. Relative host paths in it start from its folder.
    ///
    /// # Errors
    /// As [`with_json`](Self::with_json), and if the file cannot be read.
    pub fn with_file(self, path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let config = read(path).and_then(|json| self.with_text(&json, Some(path)));
        config.map_err(|error| error.within(path.display()))
    }

    /// Lays the settings of a JSON object, of up to 1 MiB, over these. A Paperclip
    /// `adapterConfig` or environment loads as it is, bare or inside its agent or environment.
    ///
    /// # Errors
    /// [`Config`](crate::ErrorKind::Config) for bad JSON, a bad value, or a key that is repeated
    /// or unknown.
    pub fn with_json(self, json: &str) -> Result<Self> {
        self.with_text(json, None)
    }

    fn with_text(mut self, json: &str, file: Option<&Path>) -> Result<Self> {
        if json.len() > MAX_FILE_BYTES {
            return Err(Error::config("a configuration is 1 MiB at most; is this the right file?"));
        }
        let outer = Object::parse(json.strip_prefix('\u{feff}').unwrap_or(json))?;
        // The rest of a Paperclip agent or environment is Paperclip's own business.
        let inner = outer.get("adapterConfig").or(outer.get("driver").and(outer.get("config")));
        let mut object = inner.map_or(Ok(outer), Object::parse)?;
        let (keys, shoreguard, boxd): (Keys, shoreguard::Keys, boxd::Keys) =
            (object.take()?, object.take()?, object.take()?);
        let (docker, kubernetes): (docker::Keys, kubernetes::Keys) =
            (object.take()?, object.take()?);
        object.finish()?;

        let may_be_secret = [&keys.env, &keys.bridge, &keys.mcp_config, &keys.claude_credentials];
        let has_secret = may_be_secret.into_iter().flatten().any(|value| *value != json!({}))
            || shoreguard.shoreguard_api_key.is_some()
            || boxd.api_key.is_some();
        if let Some(file) = file.filter(|_| has_secret) {
            self.secret_files.extend(file.canonicalize());
            self.secret_files.push(file.to_owned());
        }
        let has_keys = [
            (Provider::Docker, docker != Default::default()),
            (Provider::Kubernetes, kubernetes != Default::default()),
            (Provider::ShoreGuard, shoreguard != Default::default()),
            (Provider::Boxd, boxd != Default::default()),
        ];
        let mut meant = has_keys.into_iter().filter_map(|(provider, has)| has.then_some(provider));
        self.provider = match (&keys.provider, meant.next(), meant.next()) {
            (Some(name), ..) => name.parse().map_err(|it: Error| it.within("provider"))?,
            (None, Some(a), Some(b)) => {
                let message = format!("it has keys of both {a} and {b}; choose with \"provider\"");
                return Err(Error::config(message));
            }
            (None, only, _) => only.unwrap_or(self.provider),
        };
        let base = file.and_then(Path::parent).unwrap_or(Path::new(""));
        self.docker.apply(docker);
        self.apply_kubernetes(kubernetes, base);
        self.shoreguard.apply(shoreguard);
        self.boxd.apply(boxd);
        self.apply(keys, base)
    }

    fn apply(mut self, keys: Keys, base: &Path) -> Result<Self> {
        lay(&mut self.reuse, keys.reuse()?);
        lay(&mut self.image, keys.image);
        lay(&mut self.model, keys.model);
        lay_limit(&mut self.max_turns, keys.max_turns_per_run);
        lay(&mut self.identity.company_name, keys.company_name);
        lay(&mut self.owner, keys.owner);
        lay(&mut self.name_prefix, keys.name_prefix);
        let time = |n: Option<u32>, unit: Duration| n.filter(|n| *n > 0).map(|n| unit * n);
        lay(&mut self.timeout, time(keys.timeout_sec, Duration::from_secs(1)));
        lay(&mut self.command_timeout, time(keys.timeout_ms, Duration::from_millis(1)));
        let permissions = |skip| if skip { Permissions::Bypass } else { Permissions::ByName };
        lay(&mut self.permissions, keys.dangerously_skip_permissions.map(permissions));
        lay(&mut self.prompt_template, keys.prompt_template);
        self.include = keys.include.map_or(self.include, |it| it.iter().map(Into::into).collect());
        lay(&mut self.no_toolchains, keys.no_toolchains);
        lay(&mut self.clean, keys.clean);
        lay_limit(&mut self.limits.memory, keys.memory);
        lay_limit(&mut self.limits.cpus, keys.cpus);
        lay_limit(&mut self.limits.processes, keys.processes);
        lay_limit(&mut self.limits.disk, keys.disk);
        lay(&mut self.setup, keys.setup);
        self.patch = keys.patch.map(Into::into).or(self.patch);
        lay(&mut self.check, keys.check);
        lay(&mut self.check_retries, keys.check_retries);
        lay(&mut self.tools, keys.tools);
        lay(&mut self.system_prompt, keys.system_prompt);
        lay(&mut self.transcripts, keys.transcripts);
        lay(&mut self.transcript_ttl, keys.transcript_days.map(|days| DAY * days));

        lay(&mut self.allow_hosts, under("allowHosts", keys.allow_hosts, host_rules)?);
        lay(&mut self.deny_hosts, under("denyHosts", keys.deny_hosts, host_rules)?);
        lay(&mut self.private_hosts, under("allowPrivate", keys.allow_private, host_rules)?);
        let forwards = |all: Vec<String>| all.iter().map(|it| Ok(Route::forward(it)?)).collect();
        self.forwards = under("forward", keys.forward, forwards)?.unwrap_or(self.forwards);
        lay(&mut self.prices, under("prices", keys.prices, prices)?);
        under("env", keys.env, |it| self.set_variables(variables(&it)?))?;
        under("claudeCredentials", keys.claude_credentials, |it| self.set_claude_credentials(&it))?;
        under("bridge", keys.bridge, |it| self.bridge.apply(it))?;
        under("mcpConfig", keys.mcp_config, |it| self.add_mcp_servers(&it, base))?;
        let schema = under("jsonSchema", keys.json_schema, |it| self.object(&it, base))?;
        lay(&mut self.json_schema, schema);
        let parse = |all: Vec<String>| all.iter().map(|it| self.parse_mount(it, base)).collect();
        self.mounts = under("mount", keys.mount, parse)?.unwrap_or(self.mounts);
        Ok(self)
    }

    /// The settings in force as a JSON object, under the file's keys, with only the names of
    /// variables and MCP servers and no secret.
    pub fn describe(&self) -> Value {
        let hosts = |rules: &[HostRule]| Some(rules.iter().map(ToString::to_string).collect());
        let mounts = self.mounts.iter().map(|(a, b)| format!("{}:{}", a.display(), b.display()));
        let forward =
            |it: &Route| Some(format!("{}:{}", it.forwarded_port?, it.upstream.authority()?));
        let strategy = STRATEGIES.into_iter().find(|(_, reuse)| *reuse == self.reuse);
        let mut settings = json!(Keys {
            provider: Some(self.provider.to_string()),
            image: self.image.clone(),
            model: self.model.clone(),
            max_turns_per_run: self.max_turns,
            env: Some(self.env.keys().cloned().collect()),
            company_name: self.identity.company_name.clone(),
            allow_hosts: hosts(&self.allow_hosts),
            deny_hosts: hosts(&self.deny_hosts),
            allow_private: hosts(&self.private_hosts),
            forward: Some(self.forwards.iter().filter_map(forward).collect()),
            prices: Some(json!(self.prices)),
            bridge: Some(self.bridge.is_on.into()),
            owner: self.owner.clone(),
            name_prefix: self.name_prefix.clone(),
            timeout_sec: self.timeout.as_secs().try_into().ok(),
            timeout_ms: self.command_timeout.as_millis().try_into().ok(),
            dangerously_skip_permissions: Some(self.permissions == Permissions::Bypass),
            reuse_strategy: Some(strategy.map_or("per-run", |it| it.0).into()),
            prompt_template: self.prompt_template.clone(),
            mount: Some(mounts.collect()),
            include: Some(self.include.iter().map(|it| it.display().to_string()).collect()),
            no_toolchains: Some(self.no_toolchains),
            clean: Some(self.clean),
            memory: self.limits.memory,
            cpus: self.limits.cpus,
            processes: self.limits.processes,
            disk: self.limits.disk,
            setup: self.setup.clone(),
            patch: self.patch.as_ref().map(|it| it.display().to_string()),
            check: self.check.clone(),
            check_retries: Some(self.check_retries),
            tools: self.tools.clone(),
            mcp_config: Some(self.mcp_servers.0.keys().cloned().collect()),
            json_schema: self.json_schema.clone(),
            system_prompt: self.system_prompt.clone(),
            transcripts: Some(self.transcripts),
            transcript_days: (self.transcript_ttl.as_secs() / DAY.as_secs()).try_into().ok(),
            ..Keys::default()
        });
        let own = match self.provider {
            Provider::ShoreGuard => json!(self.shoreguard.keys()),
            Provider::Docker => json!(self.docker.keys()),
            Provider::Kubernetes => json!(self.kubernetes.keys()),
            Provider::Boxd => json!(self.boxd.keys()),
            _ => Value::Null,
        };
        own.as_object().into_iter().flatten().for_each(|(key, it)| settings[key] = it.clone());
        settings
    }

    /// Sets a variable as the key `env` does. The model's own variables set the model API, and
    /// stay on the host.
    ///
    /// # Errors
    /// [`Config`](crate::ErrorKind::Config) for a bad name, a NUL byte, or over 128 KiB in one.
    pub fn with_env(mut self, name: impl Into<String>, value: impl Into<String>) -> Result<Self> {
        self.set_variables(vec![(name.into(), value.into())]).map(|()| self)
    }

    /// The model's own variables stay on the host, as they would from the environment.
    fn set_variables(&mut self, mut variables: Vec<(String, String)>) -> Result<()> {
        self.take_model_variables(|name| {
            let at = variables.iter().position(|(other, _)| other == name)?;
            Some(variables.remove(at).1).filter(|value| !value.trim().is_empty())
        });
        Command::new("env").envs(variables.clone()).check()?;
        self.env.extend(variables.into_iter().map(|(name, value)| (name, value.into())));
        Ok(())
    }

    fn set_claude_credentials(&mut self, value: &Value) -> Result<()> {
        let parsed = value.as_str().and_then(|text| serde_json::from_str::<Value>(text).ok());
        let oauth = &parsed.as_ref().unwrap_or(value)["claudeAiOauth"];
        let token = oauth["accessToken"].as_str().ok_or_else(|| {
            Error::config("expected the text of .credentials.json, with claudeAiOauth.accessToken")
        })?;
        self.credential = Some(Credential::OAuthToken(token.into()));
        let expiry = oauth["expiresAt"].as_u64().map(Duration::from_millis);
        self.token_expires_at = expiry.and_then(|it| SystemTime::UNIX_EPOCH.checked_add(it));
        Ok(())
    }
}

/// A file's text, however it is encoded.
pub(super) fn read(path: &Path) -> Result<String> {
    let mut text = String::new();
    let read = File::open(path).and_then(|file| {
        let decoded = DecodeReaderBytesBuilder::new().strip_bom(true).build(file);
        decoded.take(MAX_FILE_BYTES as u64 + 1).read_to_string(&mut text)
    });
    match read {
        Ok(0..=MAX_FILE_BYTES) => Ok(text),
        Ok(_) => Err(Error::config("it is over 1 MiB; is this the right file?")),
        Err(error) => Err(Error::config(format!("cannot read it: {error}"))),
    }
}

impl Keys {
    fn reuse(&self) -> Result<Option<Reuse>> {
        let Some(name) = &self.reuse_strategy else {
            return Ok(self.reuse_lease.map(|it| if it { Reuse::PerIssue } else { Reuse::PerRun }));
        };
        let found = STRATEGIES.into_iter().find(|it| it.0.eq_ignore_ascii_case(name));
        let wrong = || Error::config("reuseStrategy: expected per-run, per-agent or per-issue");
        let (_, reuse) = found.ok_or_else(wrong)?;
        if self.reuse_lease == Some(reuse == Reuse::PerRun) {
            return Err(Error::config("reuseLease contradicts reuseStrategy; remove one of them"));
        }
        Ok(Some(reuse))
    }
}

/// Uses a key's value, if it has one, and names the key in an error.
fn under<T, U>(key: &str, value: Option<T>, f: impl FnOnce(T) -> Result<U>) -> Result<Option<U>> {
    value.map(f).transpose().map_err(|error| error.within(key))
}

fn prices(value: Value) -> Result<Prices> {
    let example = r#"write it like {"my-model": {"input": 3, "output": 15}}"#;
    let all = BTreeMap::<String, Price>::deserialize(value);
    let all = all.map_err(|error| Error::config(format!("{error}; {example}")))?;
    Ok(all.iter().try_fold(Prices::default(), |prices, (model, it)| prices.with(model, *it))?)
}

fn host_rules(hosts: Vec<String>) -> Result<Vec<HostRule>> {
    let rules: Result<Vec<_>, _> = hosts.iter().map(|it| HostRule::expand(it)).collect();
    Ok(rules?.concat())
}

/// Values are texts, numbers, flags, or Paperclip's `{"type": "plain", "value": …}`.
fn variables(env: &Value) -> Result<Vec<(String, String)>> {
    let variable = |(name, value): (&String, &Value)| {
        let value = if value["type"] == "plain" { &value["value"] } else { value };
        match value {
            Value::String(text) => Ok((name.clone(), text.clone())),
            Value::Number(_) | Value::Bool(_) => Ok((name.clone(), value.to_string())),
            _ => Err(Error::config(format!(
                "{name:?} must be text; a reference to a secret has to be resolved first"
            ))),
        }
    };
    let env = env.as_object().ok_or_else(|| Error::config("expected an object"))?;
    env.iter().map(variable).collect()
}
