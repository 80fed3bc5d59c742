//! The keys of a configuration file.

use std::{
    fs::File,
    io::Read,
    path::Path,
    time::{Duration, SystemTime},
};

use encoding_rs_io::DecodeReaderBytesBuilder;
use serde_json::Value;

use super::{
    Config, Provider,
    json::{Object, Setting},
};
use crate::{
    Error, Result,
    runner::{Credential, Permissions},
    sandbox::{Command, HostRule, Reuse},
};

const MAX_FILE_BYTES: usize = 1 << 20;
const MAX_TIMEOUT_SECS: u32 = 30 * 24 * 3600;

const COMMON_KEYS: [&str; 33] = [
    "provider",
    "model",
    "maxTurnsPerRun",
    "env",
    "companyName",
    "allowHosts",
    "denyHosts",
    "bridge",
    "owner",
    "namePrefix",
    "timeoutSec",
    "timeoutMs",
    "dangerouslySkipPermissions",
    "reuseStrategy",
    "reuseLease",
    "promptTemplate",
    "claudeCredentials",
    "mount",
    "include",
    "noToolchains",
    "clean",
    "memory",
    "cpus",
    "processes",
    "disk",
    "setup",
    "patch",
    "check",
    "checkRetries",
    "tools",
    "mcpConfig",
    "jsonSchema",
    "systemPrompt",
];
const SHOREGUARD_KEYS: [&str; 6] =
    ["shoreguardUrl", "shoreguardApiKey", "gateway", "sandboxImage", "providers", "gpu"];
const BOXD_KEYS: [&str; 4] = ["apiKey", "org", "snapshot", "vcpu"];

/// A file's settings under their proper names, without the blank ones.
struct Settings(Vec<(&'static str, Setting)>);

impl Config {
    /// Lays a JSON file's settings over these. If the file holds a secret, it is never copied
    /// into a sandbox. Relative host paths in it start from its folder.
    ///
    /// # Errors
    /// As [`with_json`](Self::with_json), and if the file cannot be read.
    pub fn with_file(mut self, path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        read(path)
            .and_then(|json| Settings::parse(&json))
            .and_then(|settings| {
                if settings.may_hold_a_secret() {
                    self.secret_files.extend(path.canonicalize());
                    self.secret_files.push(path.to_owned());
                }
                self.apply(&settings, path.parent().unwrap_or(path))
            })
            .map_err(|error| error.within(path.display()))
    }

    /// Lays the settings of a JSON object, of up to 1 MiB, over these. A Paperclip
    /// `adapterConfig` or environment loads as it is, bare or inside its agent or environment.
    ///
    /// # Errors
    /// [`Config`](crate::ErrorKind::Config) for bad JSON, a bad value, or a key that is repeated
    /// or unknown.
    pub fn with_json(self, json: &str) -> Result<Self> {
        self.apply(&Settings::parse(json)?, Path::new(""))
    }

    fn apply(mut self, settings: &Settings, base: &Path) -> Result<Self> {
        // In the order of the key lists, so that the order in the file means nothing.
        for key in all_keys() {
            if let Some(setting) = settings.get(key) {
                self.set(key, setting, settings, base).map_err(|error| error.within(key))?;
            }
        }
        if settings.get("provider").is_none() {
            let has_any = |keys: &[&str]| keys.iter().any(|key| settings.get(key).is_some());
            match (has_any(&SHOREGUARD_KEYS), has_any(&BOXD_KEYS)) {
                (true, true) => {
                    let message =
                        "it has keys of both shoreguard and boxd; choose with \"provider\"";
                    return Err(Error::config(message));
                }
                (true, false) => self.provider = Provider::ShoreGuard,
                (false, true) => self.provider = Provider::Boxd,
                (false, false) => {}
            }
        }
        Ok(self)
    }

    fn set(&mut self, key: &str, setting: &Setting, all: &Settings, base: &Path) -> Result<()> {
        match key {
            "provider" => self.provider = setting.text()?.parse()?,
            "model" => self.model = Some(setting.text()?),
            "maxTurnsPerRun" => self.max_turns = setting.limit(u32::MAX)?,
            "env" => self.set_variables(setting.variables()?)?,
            "companyName" => self.identity.company_name = Some(setting.text()?),
            "allowHosts" => self.allow_hosts = host_rules(setting)?,
            "denyHosts" => self.deny_hosts = host_rules(setting)?,
            "bridge" => self.bridge.set(setting)?,
            "owner" => self.owner = Some(setting.text()?),
            "namePrefix" => self.name_prefix = Some(setting.text()?),
            "timeoutSec" => {
                let seconds = setting.limit(MAX_TIMEOUT_SECS)?;
                self.timeout = seconds.map_or(self.timeout, |it| Duration::from_secs(it.into()));
            }
            "timeoutMs" => {
                if let Some(millis) = setting.limit(MAX_TIMEOUT_SECS * 1000)? {
                    self.command_timeout = Duration::from_millis(millis.into());
                }
            }
            "dangerouslySkipPermissions" => {
                self.permissions =
                    if setting.flag()? { Permissions::Bypass } else { Permissions::ByName };
            }
            "reuseStrategy" => {
                self.reuse = match setting.text()?.to_ascii_lowercase().as_str() {
                    "per-run" => Reuse::PerRun,
                    "per-agent" => Reuse::PerAgent,
                    "per-issue" => Reuse::PerIssue,
                    _ => return Err(Error::config("expected per-run, per-agent or per-issue")),
                };
            }
            "reuseLease" => match (setting.flag()?, all.get("reuseStrategy")) {
                (reuse, None) => self.reuse = if reuse { Reuse::PerIssue } else { Reuse::PerRun },
                (reuse, Some(_)) if reuse == (self.reuse != Reuse::PerRun) => {}
                _ => return Err(Error::config("it contradicts reuseStrategy; remove one of them")),
            },
            "promptTemplate" => self.prompt_template = Some(setting.text()?),
            "claudeCredentials" => self.set_claude_credentials(setting)?,
            "mount" => {
                let mounts = setting.paths()?.into_iter().map(|it| self.parse_mount(&it, base));
                self.mounts = mounts.collect::<Result<_>>()?;
            }
            "include" => self.include = setting.paths()?.into_iter().map(Into::into).collect(),
            "noToolchains" => self.no_toolchains = setting.flag()?,
            "clean" => self.clean = setting.flag()?,
            "memory" => self.limits.memory = setting.size()?,
            "cpus" => self.limits.cpus = setting.limit(u32::MAX)?,
            "processes" => self.limits.processes = setting.limit(u32::MAX)?,
            "disk" => self.limits.disk = setting.size()?,
            "patch" => self.patch = Some(setting.text()?.into()),
            "setup" => self.setup = Some(setting.text()?),
            "check" => self.check = Some(setting.text()?),
            "checkRetries" => self.check_retries = setting.limit(100)?.unwrap_or(0),
            "tools" => self.tools = Some(setting.list()?),
            "mcpConfig" => {
                let all = setting.0.as_array().map_or(std::slice::from_ref(&setting.0), |it| it);
                all.iter().try_for_each(|it| self.add_mcp_servers(it, base))?;
            }
            "jsonSchema" => self.json_schema = Some(self.object(&setting.0, base)?),
            "systemPrompt" => self.system_prompt = Some(setting.text()?),
            "shoreguardUrl" => self.shoreguard.url = Some(setting.text()?),
            "shoreguardApiKey" => self.shoreguard.api_key = Some(setting.text()?.into()),
            "gateway" => self.shoreguard.gateway = Some(setting.text()?),
            "sandboxImage" => self.shoreguard.image = Some(setting.text()?),
            "providers" => self.shoreguard.providers = setting.list()?,
            "gpu" => self.shoreguard.gpu = setting.flag()?,
            "apiKey" => self.boxd.api_key = Some(setting.text()?.into()),
            "org" => self.boxd.org = Some(setting.text()?),
            "snapshot" => self.boxd.snapshot = Some(setting.text()?),
            "vcpu" => self.boxd.vcpu = setting.limit(u32::MAX)?,
            _ => return Err(Error::unsupported("this version does not use it")),
        }
        Ok(())
    }

    /// Sets a variable as the key `env` does. The model's key and base URL set the model API, and
    /// stay on the host.
    ///
    /// # Errors
    /// [`Config`](crate::ErrorKind::Config) for a bad name, a NUL byte, or over 128 KiB in one.
    pub fn with_env(mut self, name: impl Into<String>, value: impl Into<String>) -> Result<Self> {
        self.set_variables(vec![(name.into(), value.into())]).map(|()| self)
    }

    /// The model's own variables stay on the host, as they would from the environment.
    fn set_variables(&mut self, mut variables: Vec<(String, String)>) -> Result<()> {
        let mut take = |name: &str| {
            let at = variables.iter().position(|(other, _)| other == name)?;
            Some(variables.remove(at).1).filter(|value| !value.trim().is_empty())
        };
        let key = take("ANTHROPIC_API_KEY").map(|key| Credential::ApiKey(key.into()));
        let token = take("CLAUDE_CODE_OAUTH_TOKEN").map(|it| Credential::OAuthToken(it.into()));
        if let Some(credential) = key.or(token) {
            (self.credential, self.token_expires_at) = (Some(credential), None);
        }
        self.base_url = take("ANTHROPIC_BASE_URL").or(self.base_url.take());
        if take("ANTHROPIC_AUTH_TOKEN").is_some() {
            let message = "ANTHROPIC_AUTH_TOKEN is not supported; use ANTHROPIC_API_KEY";
            return Err(Error::unsupported(message));
        }
        Command::new("env").envs(variables.clone()).check()?;
        self.env.extend(variables.into_iter().map(|(name, value)| (name, value.into())));
        Ok(())
    }

    fn set_claude_credentials(&mut self, setting: &Setting) -> Result<()> {
        let parsed = setting.text().ok().and_then(|text| serde_json::from_str::<Value>(&text).ok());
        let oauth = &parsed.as_ref().unwrap_or(&setting.0)["claudeAiOauth"];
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

fn host_rules(setting: &Setting) -> Result<Vec<HostRule>> {
    let rules: Result<Vec<_>, _> = setting.list()?.iter().map(|it| HostRule::expand(it)).collect();
    Ok(rules?.concat())
}

fn all_keys() -> impl Iterator<Item = &'static str> + Clone {
    COMMON_KEYS.into_iter().chain(SHOREGUARD_KEYS).chain(BOXD_KEYS)
}

impl Settings {
    fn parse(json: &str) -> Result<Self> {
        if json.len() > MAX_FILE_BYTES {
            return Err(Error::config("a configuration is 1 MiB at most; is this the right file?"));
        }
        let outer = Object::parse(json.strip_prefix('\u{feff}').unwrap_or(json))?;
        // The rest of a Paperclip agent or environment is Paperclip's own business.
        let inner = outer.get("adapterConfig").or(outer.get("driver").and(outer.get("config")));
        let object = inner.map_or(Ok(outer), Object::parse)?;

        let mut settings: Vec<(&str, Setting)> = Vec::new();
        for (name, raw) in object.0 {
            let key = known_key(&name, all_keys())?;
            if settings.iter().any(|(earlier, _)| *earlier == key) {
                return Err(Error::config(format!("the key {key:?} is there twice; remove one")));
            }
            let value = serde_json::from_str(raw.get());
            let value = value.map_err(|error| Error::config(error.to_string()).within(key))?;
            settings.push((key, Setting(value)));
        }
        settings.retain(|(_, setting)| !setting.is_blank());
        Ok(Self(settings))
    }

    fn get(&self, key: &str) -> Option<&Setting> {
        self.0.iter().find(|(name, _)| *name == key).map(|(_, setting)| setting)
    }

    fn may_hold_a_secret(&self) -> bool {
        let is_set = |setting: &Setting| setting.0.as_object().is_none_or(|it| !it.is_empty());
        let keys =
            ["env", "bridge", "mcpConfig", "claudeCredentials", "shoreguardApiKey", "apiKey"];
        keys.iter().filter_map(|key| self.get(key)).any(is_set)
    }
}

pub(super) fn known_key(
    name: &str,
    keys: impl Iterator<Item = &'static str> + Clone,
) -> Result<&'static str> {
    if let Some(key) = keys.clone().find(|key| key.eq_ignore_ascii_case(name.trim())) {
        return Ok(key);
    }
    let name: String = name.chars().take(64).collect();
    let likeness = |key: &str| strsim::jaro_winkler(&key.to_lowercase(), &name.to_lowercase());
    let nearest = keys.max_by(|a, b| likeness(a).total_cmp(&likeness(b))).unwrap_or_default();
    Err(Error::config(format!("unknown key {name:?}; did you mean {nearest:?}?")))
}
