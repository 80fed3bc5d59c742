//! Lays a file's, a stored run's and the caller's settings over a [`Config`].

use std::path::Path;

use serde_json::{Map, Value, json};

use super::{BoxdConfig, Config, DockerConfig, KubernetesConfig, Provider, ShoreGuardConfig};
use crate::runner::settings::{Base, Key, Keyed, Object, Rule, kinds, read_file};
use crate::runner::{Credential, RunSpec, Settings};
use crate::sandbox::Reuse;
use crate::{Error, Result};

impl Config {
    /// Lays a JSON file's settings over these. If the file holds a secret, it is never copied
    /// into a sandbox. Relative host paths in it start from its folder.
    ///
    /// # Errors
    /// As [`with_json`](Self::with_json), and if the file cannot be read.
    pub fn with_file(self, path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let json = read_file(path).map_err(Error::config);
        json.and_then(|json| self.with_text(&json, Some(path)))
            .map_err(|it| it.within(path.display()))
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
        let mut object = Object::parse(json)?;
        let is_environment = object.has("driver") && !object.has("adapterConfig");
        object.unwrap(if is_environment { "config" } else { "adapterConfig" })?;
        let home = self.host.home.clone();
        let base = Base { folder: file.and_then(Path::parent), home: home.as_deref() };

        let mut settings = self.settings();
        let laid = object.lay(&mut settings, base)?;
        laid.iter().for_each(|key| settings.layers.states(key.name));
        let has = |name| laid.iter().any(|key| key.name == name);
        if let Some(reuses) = take(&mut object, "reuseLease", &kinds::switch())? {
            if !(has("reuseStrategy") || has("reuse")) {
                settings.reuse = if reuses { Reuse::PerIssue } else { Reuse::PerRun };
            } else if reuses == (settings.reuse == Reuse::PerRun) {
                return Err(Error::config(
                    "reuseLease contradicts reuseStrategy; remove one of them",
                ));
            }
        }
        let mut has_secret = has("bridge")
            || has("env") && !settings.env.is_empty()
            || has("mcpConfig") && !settings.mcp_servers.0.is_empty();
        self = self.with_settings(settings);
        self.owner = take(&mut object, "owner", &kinds::word(""))?.flatten().or(self.owner);
        let prefix = take(&mut object, "namePrefix", &kinds::word(""))?;
        self.name_prefix = prefix.flatten().or(self.name_prefix);
        let limit = take(&mut object, "snapshotLimit", &kinds::size())?;
        self.snapshot_limit = limit.flatten().or(self.snapshot_limit);
        if let Some(login) = object.take("claudeCredentials")? {
            self.set_login(&login)?;
            has_secret = true;
        }

        fn had<S>(keys: Vec<&Key<S>>) -> Option<bool> {
            (!keys.is_empty()).then(|| keys.iter().any(|key| key.is(Rule::Secret)))
        }
        let providers = [
            (Provider::Docker, had(object.lay(&mut self.docker, base)?)),
            (Provider::Kubernetes, had(object.lay(&mut self.kubernetes, base)?)),
            (Provider::ShoreGuard, had(object.lay(&mut self.shoreguard, base)?)),
            (Provider::Boxd, had(object.lay(&mut self.boxd, base)?)),
        ];
        object.finish()?;
        let mut meant = providers.iter().filter_map(|(provider, had)| had.and(Some(*provider)));
        match (meant.next(), meant.next()) {
            _ if has("provider") => {}
            (Some(a), Some(b)) => {
                let message = format!("it has keys of both {a} and {b}; choose with \"provider\"");
                return Err(Error::config(message));
            }
            (only, _) => self.provider = only.unwrap_or(self.provider),
        }
        has_secret |= providers.iter().any(|(_, has_secret)| *has_secret == Some(true));
        if let Some(file) = file.filter(|_| has_secret) {
            self.secret_files.extend(file.canonicalize());
            self.secret_files.extend(std::path::absolute(file));
            self.secret_files.dedup();
        }
        self.edit(|_| Ok(()))
    }

    #[cfg(feature = "paperclip")]
    pub(super) fn provider_keys() -> Vec<&'static str> {
        fn names<S: Keyed>() -> Vec<&'static str> {
            S::keys().iter().map(|key| key.name).collect()
        }
        let all = [names::<DockerConfig>(), names::<KubernetesConfig>()];
        [all, [names::<ShoreGuardConfig>(), names::<BoxdConfig>()]].concat().concat()
    }

    /// Changes the run's settings. The model's own variables then leave `env` and set the model
    /// API, as they would from the environment.
    fn edit(
        mut self,
        change: impl FnOnce(&mut Settings) -> crate::runner::Result<()>,
    ) -> Result<Self> {
        let mut settings = self.settings();
        change(&mut settings)?;
        self.harness.clone_from(&settings.harness);
        self.cloud.take_from(&mut settings);
        self.take_model_variables(|name| settings.take_variable(name));
        Ok(self.with_settings(settings))
    }

    /// Sets one key of a run as its flag does: it beats a file and a resumed run, lists add to
    /// theirs, and in a resume an empty value clears it.
    ///
    /// # Errors
    /// [`Config`](crate::ErrorKind::Config) for an unknown key or a bad value.
    pub fn with_setting(self, key: &str, value: impl Into<Value>) -> Result<Self> {
        let home = self.host.home.clone();
        let base = Base { folder: None, home: home.as_deref() };
        self.edit(|settings| settings.set(key, &value.into(), base))
    }

    /// Makes these the settings of a resume of `run`: an id, the start of a generated one, or
    /// `last`. Unlike
    /// [`Task::with_resume`](crate::runner::Task::with_resume), it also carries over those that
    /// shape the provider.
    ///
    /// # Errors
    /// If there is no such run, or one of its settings is no longer valid.
    pub fn with_resume(self, run: &str) -> Result<Self> {
        let records = self.records()?;
        self.edit(|settings| settings.inherit_run(&records, &records.get(&records.resolve(run)?)?))
    }

    /// Lays a stored task's settings over a file's. Give its prompt to [`task`](Self::task).
    ///
    /// # Errors
    /// As [`Settings::inherit_spec`].
    pub fn with_spec(self, spec: &RunSpec) -> Result<Self> {
        self.edit(|settings| settings.inherit_spec(spec))
    }

    /// Sets a variable as the key `env` does. The model's own variables set the model API, and
    /// stay on the host.
    ///
    /// # Errors
    /// [`Config`](crate::ErrorKind::Config) for a bad name, a NUL byte, or over 128 KiB in one.
    pub fn with_env(self, name: impl Into<String>, value: impl Into<String>) -> Result<Self> {
        self.with_setting("env", json!({name.into(): value.into()}))
    }

    /// Sets [`json_schema`](Self::json_schema) from a file's path, or from text.
    ///
    /// # Errors
    /// [`Config`](crate::ErrorKind::Config) unless it is a JSON object.
    pub fn with_json_schema(self, file_or_json: &str) -> Result<Self> {
        self.with_setting("jsonSchema", file_or_json)
    }

    /// The settings in force as a JSON object, under the file's keys, with only the names of
    /// variables and MCP servers and no secret.
    pub fn describe(&self) -> Value {
        let mut all = self.settings().describe();
        all.extend(match self.provider {
            Provider::ShoreGuard => ShoreGuardConfig::describe(&self.shoreguard),
            Provider::Docker => DockerConfig::describe(&self.docker),
            Provider::Kubernetes => KubernetesConfig::describe(&self.kubernetes),
            Provider::Boxd => BoxdConfig::describe(&self.boxd),
            _ => Map::new(),
        });
        let mut all = Value::from(all);
        (all["owner"], all["namePrefix"]) = (json!(self.owner), json!(self.name_prefix));
        all["snapshotLimit"] = json!(self.snapshot_limit);
        all
    }

    fn set_login(&mut self, file: &Value) -> Result<()> {
        let parsed = file.as_str().and_then(|text| serde_json::from_str::<Value>(text).ok());
        let login = Credential::of_login(parsed.as_ref().unwrap_or(file));
        let wrong = "expected the text of .credentials.json, with claudeAiOauth.accessToken";
        let (token, expiry) =
            login.ok_or_else(|| Error::config(wrong).within("claudeCredentials"))?;
        (self.credential, self.token_expires_at) = (Some(token), expiry);
        Ok(())
    }
}

fn take<T: 'static>(
    object: &mut Object,
    key: &'static str,
    kind: &kinds::Kind<T>,
) -> Result<Option<T>> {
    let value = object.take(key)?.map(|value| kind.parse(&value, Base::default()));
    value.transpose().map_err(|why| Error::config(why).within(key))
}
