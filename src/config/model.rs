//! Claude Code and its model API.

use std::path::PathBuf;
use std::time::SystemTime;

use super::{Config, Provider};
use crate::gate::Upstream;
use crate::runner::claude::ModelVariables;
use crate::runner::{Credential, ModelApi};
use crate::sandbox::SecretString;
use crate::{Error, Result};

impl Config {
    /// The model API with its credential.
    ///
    /// # Errors
    /// If there is no credential, or it has expired, or a setting is malformed, or Bedrock, Vertex
    /// or Foundry is selected.
    pub fn model_api(&self) -> Result<ModelApi> {
        if let Some((variable, name)) = self.clouds.first_key_value() {
            return Err(Error::unsupported(format!(
                "{variable} selects {name}, which sandlease cannot use; unset it to use Anthropic's \
                 API, or a gateway at ANTHROPIC_BASE_URL"
            )));
        }
        self.uplink.check()?;
        let is_provided =
            self.provider == Provider::ShoreGuard && !self.shoreguard.providers.is_empty();
        let provided = is_provided.then_some(Credential::FromSandbox);
        let credential = self.credential.clone().or(provided).ok_or_else(|| {
            Error::config(
                "there is no model credential; set ANTHROPIC_API_KEY, or CLAUDE_CODE_OAUTH_TOKEN \
                 to what `claude setup-token` prints",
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
        let api = ModelApi::of(self.base_url.as_deref(), credential, self.custom_headers.as_ref());
        Ok(api?.with_prices(self.prices.clone()))
    }

    /// Claude Code's executable for the local provider: [`claude`](Self::claude) if set, or else
    /// the first on `PATH` or where npm or its own installer put it. Only that one file shows in
    /// the sandbox.
    ///
    /// # Errors
    /// [`Config`](crate::ErrorKind::Config) if there is none, or it is an old one that needs Node.
    pub fn find_claude(&self) -> Result<PathBuf> {
        Ok(self.host.claude(self.claude.as_deref())?)
    }

    /// Checks that this machine can reach the model API. It sends no credential, so it is free.
    ///
    /// # Errors
    /// As [`model_api`](Self::model_api), and with the cause if there is no answer.
    pub async fn reach_model(&self) -> Result<()> {
        let url = self.model_api()?.route().upstream.clone();
        Upstream::new(url.clone(), self.uplink.clone()).reach().await.map_err(|error| {
            Error::config(format!(
                "no answer from {url}: {error}; check ANTHROPIC_BASE_URL, HTTPS_PROXY and \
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
        ModelVariables::take_clouds(&mut self.clouds, take);
    }
}
