//! The agents and their model APIs.

use std::path::PathBuf;
use std::time::SystemTime;

use secrecy::ExposeSecret;

use super::{Config, Provider};
use crate::gate::{Cloud, Upstream};
use crate::runner::claude::ModelVariables;
use crate::runner::{Credential, ModelApi, agent};
use crate::sandbox::{Route, SecretString};
use crate::{Error, Result};

impl Config {
    /// The model API of the [harness](Self::harness), with its credential.
    ///
    /// # Errors
    /// If there is no credential, or it has expired, or a setting is malformed.
    pub fn model_api(&self) -> Result<ModelApi> {
        self.api_of(self.harness.as_deref())
    }

    pub(super) fn api_of(&self, harness: Option<&str>) -> Result<ModelApi> {
        self.uplink.check()?;
        let api = match agent::built_in(harness)?.name() {
            #[cfg(feature = "codex")]
            "codex" => {
                let missing = "there is no credential for Codex; set OPENAI_API_KEY, as the login of a \
                     ChatGPT subscription cannot be used";
                let key = self.openai_key.as_ref().ok_or_else(|| Error::config(missing))?;
                ModelApi::openai(self.openai_base_url.as_deref(), key)?
            }
            _ => self.anthropic()?,
        };
        Ok(api.with_prices(self.prices.clone()))
    }

    fn anthropic(&self) -> Result<ModelApi> {
        let token = match &self.credential {
            Some(Credential::AuthToken { token, .. }) => Some(token),
            _ => None,
        };
        if let Some(api) = self.cloud.api(token)? {
            return Ok(self.custom_headers.iter().try_fold(api, ModelApi::with_headers)?);
        }
        let is_provided =
            self.provider == Provider::ShoreGuard && !self.shoreguard.providers.is_empty();
        let provided = is_provided.then_some(Credential::FromSandbox);
        let credential = self.credential.clone().or(provided).ok_or_else(|| {
            Error::config(
                "there is no model credential; set ANTHROPIC_API_KEY, or CLAUDE_CODE_OAUTH_TOKEN \
                 to what `claude setup-token` prints, or choose the harness codex",
            )
        })?;
        if matches!(credential, Credential::OAuthToken(_))
            && self.token_expires_at.is_some_and(|end| end <= SystemTime::now())
        {
            return Err(Error::config(
                "the token in claudeCredentials has expired; log in again and copy the new file, \
                 or use `claude setup-token`",
            ));
        }
        Ok(ModelApi::of(self.base_url.as_deref(), credential, self.custom_headers.as_ref())?)
    }

    pub(super) fn find_claude(&self) -> Result<PathBuf> {
        Ok(self.host.claude(self.claude.as_deref())?)
    }

    /// This machine's programs that an agent needs, each with its name in a sandbox, its own first.
    /// Only those files show in the sandbox.
    ///
    /// # Errors
    /// [`Config`](crate::ErrorKind::Config) if one is missing, or is an old one that needs Node.
    pub fn find_agent(&self, harness: &str) -> Result<Vec<(&'static str, PathBuf)>> {
        match harness {
            #[cfg(feature = "codex")]
            "codex" => Ok(self.host.codex(self.codex.as_deref())?.into()),
            _ => Ok(vec![("claude", self.find_claude()?)]),
        }
    }

    /// Those that a sandbox gets. Only a task needs an agent, and says what is wrong if there is none.
    #[cfg(any(feature = "docker", feature = "local"))]
    pub(super) fn all_programs(&self) -> std::collections::BTreeMap<&str, PathBuf> {
        let agents = agent::BUILT_IN.map(|name| self.find_agent(name).unwrap_or_default());
        let own = self.programs.iter().map(|(name, path)| (&**name, path.clone()));
        agents.concat().into_iter().chain(own).collect()
    }

    /// Checks that this machine can reach the model API, and that a cloud takes its credential.
    /// Nothing is spent.
    ///
    /// # Errors
    /// As [`model_api`](Self::model_api), and with the cause if there is no answer or a refusal.
    pub async fn reach_model(&self) -> Result<()> {
        let route = self.model_api()?.route().clone().with_uplink(self.uplink.clone());
        if let Some(cloud) = route.extensions.get::<Cloud>() {
            return cloud.try_out(&route).await.map_err(Error::config);
        }
        let Route { upstream: url, url_variable, uplink, .. } = route;
        Upstream::new(url.clone(), uplink).reach().await.map_err(|error| {
            Error::config(format!(
                "no answer from {url}: {error}; check {url_variable}, HTTPS_PROXY and \
                 NODE_EXTRA_CA_CERTS"
            ))
        })
    }

    /// Lays those of the model's variables that `take` gives over the settings.
    pub(super) fn take_model_variables(
        &mut self,
        mut take: impl FnMut(&'static str) -> Option<SecretString>,
    ) {
        let ModelVariables { credential, base_url, custom_headers, .. } =
            ModelVariables::take(&mut take);
        if credential.is_some() {
            (self.credential, self.token_expires_at) = (credential, None);
        }
        self.custom_headers = custom_headers.or(self.custom_headers.take());
        self.base_url = base_url.or(self.base_url.take());
        // Under another agent they are the project's own.
        if self.harness.as_deref() == Some("codex") {
            let url = take("OPENAI_BASE_URL").map(|url| url.expose_secret().to_owned());
            self.openai_base_url = url.or(self.openai_base_url.take());
            self.openai_key = take("OPENAI_API_KEY").or(self.openai_key.take());
        }
    }
}
