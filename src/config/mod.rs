//! Settings from the environment, a file and the caller, and what they make.

mod boxd;
mod bridge;
mod build;
mod docker;
mod file;
mod kubernetes;
mod model;
#[cfg(feature = "paperclip")]
mod paperclip;
mod sandbox;
mod shoreguard;
mod survey;

use std::env;
use std::ffi::OsString;
use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

pub use boxd::BoxdConfig;
pub use build::Services;
pub use docker::DockerConfig;
pub use kubernetes::KubernetesConfig;
#[cfg(feature = "paperclip")]
pub use paperclip::PaperclipEnvironments;
pub use shoreguard::ShoreGuardConfig;
use smart_default::SmartDefault;
pub use survey::Finding;

use crate::Error;
use crate::gate::{Network, SystemNetwork};
use crate::runner::agent::Search;
use crate::runner::claude::CloudVariables;
use crate::runner::settings::types::*;
pub use crate::runner::settings::{BridgeConfig, Provider};
use crate::runner::{Credential, Settings};
use crate::sandbox::{ProxyConfig, SandboxProvider};

/// Makes a struct that has the fields of a run's [`Settings`] beside its own.
macro_rules! with_fields {
    (
        $(#[$meta:meta])* $name:ident { $($own:tt)* }
        $(
            $(#[$doc:meta])+ $field:ident: $type:ty $(= $default:expr)? => $keys:tt
            $(, $setter:ident $arguments:tt = $value:expr)?;
        )*
    ) => {
        $(#[$meta])*
        #[derive(Clone, Debug, SmartDefault)]
        #[non_exhaustive]
        pub struct $name {
            $($(#[$doc])+ $(#[default($default)])? pub $field: $type,)*
            $($own)*
        }

        impl $name {
            /// Those of its settings that are a run's.
            pub fn settings(&self) -> Settings {
                let mut settings = Settings::default();
                $(settings.$field = Clone::clone(&self.$field);)*
                settings.layers = self.layers.clone();
                self.cloud.bind(&mut settings);
                settings
            }

            fn with_settings(self, settings: Settings) -> Self {
                Self { $($field: settings.$field,)* layers: settings.layers, ..self }
            }
        }
    };
}

sandlease_runner::with_run_settings! { with_fields,
/// Everything that decides how a run is made.
///
/// Start from [`from_env`](Self::from_env), lay a [file](Self::with_file) over it, then set
/// fields. The default reads nothing, so it has no state folder and no credential. `Debug` shows no
/// secret.
Config {
    /// Where leases, change sets and local sandboxes are kept.
    pub state_dir: Option<PathBuf>,
    /// The owner label, in place of the store's own id.
    pub owner: Option<String>,
    /// What sandbox names start with, in place of `pc`.
    pub name_prefix: Option<String>,
    /// The most bytes that snapshots take together, in place of 32 GiB.
    pub snapshot_limit: Option<u64>,
    /// This machine's own proxy and certificates.
    pub uplink: ProxyConfig,
    /// How the proxy resolves and dials. Tests replace it.
    #[default(Arc::new(SystemNetwork))]
    pub network: Arc<dyn Network>,
    /// What pays for the model.
    pub credential: Option<Credential>,
    /// The model API's base URL, in place of Anthropic's.
    pub base_url: Option<String>,
    /// Headers for the model API, as in `ANTHROPIC_CUSTOM_HEADERS`.
    pub custom_headers: Option<SecretString>,
    /// What chooses and sets up Bedrock, Vertex or Foundry, in place of Anthropic's API.
    pub cloud: CloudVariables,
    /// What pays for Codex's model.
    pub openai_key: Option<SecretString>,
    /// Its API's base URL, in place of OpenAI's.
    pub openai_base_url: Option<String>,
    /// Other executables of this machine for local and Docker sandboxes, by their names there.
    pub programs: BTreeMap<String, PathBuf>,
    /// The settings of the Docker provider.
    pub docker: DockerConfig,
    /// The settings of the Kubernetes provider.
    pub kubernetes: KubernetesConfig,
    /// The settings of the ShoreGuard provider.
    pub shoreguard: ShoreGuardConfig,
    /// The settings of the boxd provider.
    pub boxd: BoxdConfig,
    /// When an OAuth token from `claudeCredentials` stops working.
    token_expires_at: Option<SystemTime>,
    layers: Layers,
    custom: Option<Arc<dyn SandboxProvider>>,
    host: Search,
    /// The harmless variables of this process.
    passed: BTreeMap<&'static str, String>,
    #[cfg(feature = "local")]
    toolchains: crate::local::Toolchains,
}}

impl Config {
    /// The defaults, with credentials, URLs, proxies, the state folder, toolchains and the places to look
    /// for agents taken from this process's environment. An empty variable counts as unset.
    pub fn from_env() -> Self {
        Self { cloud: CloudVariables::from_env(), ..Self::from_variables(|name| env::var_os(name)) }
    }

    /// [`from_env`](Self::from_env) with `file` laid over it, or else the file that
    /// `SANDLEASE_CONFIG` names, if any.
    ///
    /// # Errors
    /// As [`with_file`](Self::with_file).
    pub fn load(file: Option<&Path>) -> Result<Self, Error> {
        let config = Self::from_env();
        match (file, env::var_os("SANDLEASE_CONFIG").filter(|it| !it.is_empty())) {
            (Some(file), _) => config.with_file(file),
            (None, Some(file)) => {
                config.with_file(file).map_err(|it| it.within("SANDLEASE_CONFIG"))
            }
            (None, None) => Ok(config),
        }
    }

    /// Takes this for the home folder, in a process that has no `HOME`: agents are looked for
    /// there, and it holds the state folder unless one is set.
    #[must_use]
    pub fn with_home(mut self, home: impl Into<PathBuf>) -> Self {
        let home = self.host.home.insert(home.into());
        self.state_dir.get_or_insert_with(|| home.join(".local/state/sandlease"));
        self
    }

    /// Has this provider of your own make the sandboxes.
    #[must_use]
    pub fn with_provider(mut self, provider: Arc<dyn SandboxProvider>) -> Self {
        self.layers.replaces("provider");
        Self { provider: Provider::Custom, custom: Some(provider), ..self }
    }

    fn from_variables(get: impl Fn(&str) -> Option<OsString>) -> Self {
        #[cfg(feature = "local")]
        let toolchains = crate::local::Toolchains::find(&get);
        let uplink = ProxyConfig::from_variables(&get);
        let get = |name| get(name).filter(|value| !value.is_empty());
        let text = |name| get(name).map(|value| value.to_string_lossy().into_owned());
        let absolute = |name| get(name).map(PathBuf::from).filter(|path| path.is_absolute());
        // A relative entry would find programs in whichever repository we stand in.
        let path = get("PATH").unwrap_or_default();
        let path = env::split_paths(&path).filter(|folder| folder.is_absolute()).collect();
        let mut config = Self {
            state_dir: get("SANDLEASE_STATE_DIR")
                .map(PathBuf::from)
                .or_else(|| Some(absolute("XDG_STATE_HOME")?.join("sandlease"))),
            shoreguard: ShoreGuardConfig {
                url: text("SHOREGUARD_URL"),
                api_key: text("SHOREGUARD_API_KEY").map(Into::into),
                uplink: uplink.clone(),
                ..ShoreGuardConfig::default()
            },
            boxd: BoxdConfig {
                url: text("BOXD_BASE_URL"),
                api_key: text("BOXD_API_KEY").map(Into::into),
                is_region_asked: get("BOXD_REGION").is_some(),
                uplink: uplink.clone(),
                ..BoxdConfig::default()
            },
            passed: sandbox::passed_names().filter_map(|name| Some((name, text(name)?))).collect(),
            host: Search { home: None, path, npm_prefix: absolute("NPM_CONFIG_PREFIX") },
            #[cfg(feature = "local")]
            toolchains,
            uplink,
            ..Self::default()
        };
        config.openai_key = text("OPENAI_API_KEY").map(Into::into);
        config.openai_base_url = text("OPENAI_BASE_URL");
        config.bridge.url = text("PAPERCLIP_API_URL");
        config.bridge.token = text("PAPERCLIP_API_KEY").map(Into::into);
        config.take_model_variables(|name| text(name).map(Into::into));
        absolute("HOME").into_iter().fold(config, Self::with_home)
    }
}

#[cfg(any(feature = "boxd", feature = "shoreguard"))]
fn required<'a, T>(setting: &'a Option<T>, name: &str) -> crate::Result<&'a T> {
    setting.as_ref().ok_or_else(|| Error::config(format!("this provider needs the setting {name}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn config(variables: &[(&str, &str)]) -> Config {
        Config::from_variables(|name| {
            variables.iter().find(|it| it.0 == name).map(|it| it.1.into())
        })
    }

    #[test]
    fn the_state_folder_follows_xdg() {
        let state = |variables| config(variables).state_dir.map(PathBuf::into_os_string);
        assert_eq!(state(&[]), None);
        let home = [("HOME", "/h"), ("XDG_STATE_HOME", "relative"), ("SANDLEASE_STATE_DIR", "")];
        assert_eq!(state(&home).unwrap(), "/h/.local/state/sandlease");
        assert_eq!(state(&[("HOME", "/h"), ("XDG_STATE_HOME", "/x")]).unwrap(), "/x/sandlease");
        assert_eq!(state(&[("HOME", "/h"), ("SANDLEASE_STATE_DIR", "s")]).unwrap(), "s");
    }

    #[test]
    fn a_key_beats_a_token_and_neither_shows() {
        let both =
            config(&[("ANTHROPIC_API_KEY", "hunter2"), ("CLAUDE_CODE_OAUTH_TOKEN", "hunter3")]);
        assert!(matches!(both.credential, Some(Credential::ApiKey(_))));
        assert!(!format!("{both:?}").contains("hunter"));
    }
}
