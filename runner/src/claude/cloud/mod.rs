//! Claude through Bedrock, Vertex or Foundry, as Claude Code's own variables describe it.

#[cfg(any(feature = "bedrock", feature = "foundry", feature = "vertex"))]
mod endpoints;

use std::collections::BTreeMap;
use std::env;
use std::path::PathBuf;

use sandlease_gate::{Cloud, Signer};
use sandlease_sandbox_core::SecretString;
use sandlease_sandbox_core::http::HeaderName;
use secrecy::ExposeSecret;

use super::{BASE_URL, Claude};
use crate::{Error, ModelApi, Result, Settings};

const USE: &str = "CLAUDE_CODE_USE_";
/// Claude Code's modes, each with its cloud. Those that have none are refused.
const MODES: [(&str, &str); 7] = [
    ("BEDROCK", "bedrock"),
    ("MANTLE", "bedrock"),
    ("VERTEX", "vertex"),
    ("FOUNDRY", "foundry"),
    ("ANTHROPIC_AWS", ""),
    ("ANTHROPIC_GOOGLE_CLOUD", ""),
    ("GATEWAY", ""),
];
/// How the names of each cloud's variables start.
const BEDROCK: &str = "ANTHROPIC_BEDROCK_ CLAUDE_CODE_SKIP_BEDROCK CLAUDE_CODE_SKIP_MANTLE \
    AWS_ACCESS_KEY_ID AWS_BEARER_TOKEN AWS_DEFAULT_REGION AWS_ENDPOINT_URL_BEDROCK AWS_PROFILE \
    AWS_REGION AWS_SECRET_ AWS_SESSION_TOKEN AWS_SHARED_CREDENTIALS AWS_USE_FIPS AWS_WEB_IDENTITY \
    AWS_CONFIG_FILE AWS_CONTAINER_ AWS_SECURITY_TOKEN";
const VERTEX: &str = "ANTHROPIC_VERTEX_ CLAUDE_CODE_SKIP_VERTEX CLOUD_ML_REGION VERTEX_REGION_ \
    GOOGLE_APPLICATION_CREDENTIALS";
const FOUNDRY: &str = "ANTHROPIC_FOUNDRY_ CLAUDE_CODE_SKIP_FOUNDRY AZURE_CLIENT_ AZURE_TENANT_ID \
    AZURE_FEDERATED_TOKEN AZURE_TOKEN_CREDENTIALS";

/// The variables by which Claude Code is set up for a cloud. `Debug` shows no value.
#[derive(Clone, Debug, Default)]
pub struct CloudVariables(BTreeMap<String, SecretString>);

struct Service {
    /// Base URLs with paths.
    endpoints: Vec<(String, String)>,
    /// Variables with their headers. The first that is set spares the signer.
    keys: &'static [(&'static str, &'static str)],
    signer: Signer,
    advice: String,
    variables: Vec<(String, String)>,
}

impl CloudVariables {
    /// Those of this process.
    pub fn from_env() -> Self {
        let mut all = Self::default();
        for (name, value) in env::vars_os() {
            let name = name.to_string_lossy();
            if MODES.iter().any(|mode| is_of(Some(mode.1), &name)) {
                all.set(&name, value.to_string_lossy().into_owned().into());
            }
        }
        all
    }

    /// Lays the chosen cloud's variables in the settings' `env` over these, and removes them there.
    pub fn take_from(&mut self, settings: &mut Settings) {
        while let Some(name) = settings.env.keys().find(|it| is_of(self.name(), it)).cloned() {
            self.set(&name, settings.take_variable(&name).unwrap_or_default());
        }
    }

    /// Has a resume of a run with these settings ask for the same cloud.
    pub fn bind(&self, settings: &mut Settings) {
        self.modes().for_each(|(mode, _)| settings.layers.needs(format!("{USE}{mode}")));
    }

    /// The cloud that they choose: `bedrock`, `vertex` or `foundry`.
    pub fn name(&self) -> Option<&'static str> {
        self.modes().next().map(|mode| mode.1)
    }

    /// The files with that cloud's credentials, which no sandbox may get.
    pub fn files(&self) -> impl Iterator<Item = PathBuf> {
        self.file_variables().map(|(_, path)| path.into())
    }

    /// The base URL of that cloud's first endpoint, unless its variables are wrong.
    pub fn base_url(&self) -> Option<String> {
        Some(self.service().ok()??.endpoints.into_iter().next()?.0)
    }

    /// That cloud's API, if one is chosen. `token` is a gateway's, for a mode whose auth is skipped.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if a variable is missing or malformed, if
    /// two clouds are chosen, or one that this build lacks.
    pub fn api(&self, token: Option<&SecretString>) -> Result<Option<ModelApi>> {
        let Some(mut service) = self.service()? else { return Ok(None) };
        for (mode, _) in self.modes() {
            let switches = [format!("{USE}{mode}"), format!("CLAUDE_CODE_SKIP_{mode}_AUTH")];
            service.variables.extend(switches.map(|name| (name, "1".to_owned())));
        }
        let Service { endpoints, keys, signer, advice, variables } = service;
        let key = keys.iter().find_map(|(name, header)| Some((*header, self.0.get(*name)?)));
        let key = key.or(token.filter(|_| self.skips_auth()).map(|it| ("authorization", it)));
        let signer = (key.is_none() && !self.skips_auth()).then_some(signer);
        let mut route = Cloud::route(endpoints, signer, advice).map_err(Error::invalid)?;
        route.url_variable = BASE_URL.to_owned();
        let api = ModelApi { variables, ..ModelApi::by(Claude { is_oauth: false }, route) };
        let Some((header, key)) = key else { return Ok(Some(api)) };
        let scheme = if header == "authorization" { "Bearer " } else { "" };
        api.with_key(HeaderName::from_static(header), scheme, key).map(Some)
    }

    fn service(&self) -> Result<Option<Service>> {
        let Some((mode, name)) = self.modes().next() else { return Ok(None) };
        let refused = |why: &str| Err(Error::invalid(format!("{USE}{mode} {why}")));
        if let Some((other, _)) = self.modes().find(|it| it.1 != name) {
            return refused(&format!("and {USE}{other} are both set; unset one"));
        }
        // That is where the vendors' crates look.
        let is_ours = |name, path| env::var(name).is_ok_and(|it| it.trim() == path);
        if let Some((name, _)) = self.file_variables().find(|it| !is_ours(it.0, it.1)) {
            return refused(&format!("takes {name} from the shell; set it there, not in `env`"));
        }
        match name {
            #[cfg(feature = "bedrock")]
            "bedrock" => endpoints::bedrock(self).map(Some),
            #[cfg(feature = "foundry")]
            "foundry" => endpoints::foundry(self).map(Some),
            #[cfg(feature = "vertex")]
            "vertex" => endpoints::vertex(self).map(Some),
            "" => refused("is not supported; unset it"),
            _ => refused(&format!("needs a build with the feature `{name}`")),
        }
    }

    fn set(&mut self, name: &str, value: SecretString) {
        if !value.expose_secret().trim().is_empty() {
            self.0.insert(name.to_owned(), value);
        }
    }

    fn get(&self, name: &str) -> Option<&str> {
        Some(self.0.get(name)?.expose_secret().trim())
    }

    fn is_on(&self, name: &str) -> bool {
        let value = self.get(name).unwrap_or_default().to_lowercase();
        ["1", "true", "yes", "on"].contains(&&*value)
    }

    fn modes(&self) -> impl Iterator<Item = (&'static str, &'static str)> {
        MODES.into_iter().filter(|mode| self.is_on(&format!("{USE}{}", mode.0)))
    }

    fn skips_auth(&self) -> bool {
        self.modes().all(|mode| self.is_on(&format!("CLAUDE_CODE_SKIP_{}_AUTH", mode.0)))
    }

    fn file_variables(&self) -> impl Iterator<Item = (&str, &str)> {
        let is_file = |name: &str| {
            ["_FILE", "_PATH", "APPLICATION_CREDENTIALS"].iter().any(|it| name.ends_with(it))
        };
        let names = self.0.keys().filter(move |it| is_file(it) && is_of(self.name(), it));
        names.filter_map(|name| Some((&**name, self.get(name)?)))
    }
}

/// Whether this variable chooses a cloud, or is one of `cloud`'s.
fn is_of(cloud: Option<&str>, name: &str) -> bool {
    let starts = match cloud {
        Some("bedrock") => BEDROCK,
        Some("foundry") => FOUNDRY,
        Some("vertex") => VERTEX,
        _ => "",
    };
    MODES.iter().any(|mode| name.strip_prefix(USE) == Some(mode.0))
        || starts.split_whitespace().any(|start| name.starts_with(start))
}
