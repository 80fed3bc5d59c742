//! The model API, from the variables that Claude Code itself reads.

use std::time::SystemTime;

use super::{Config, Provider};
use crate::{
    Error, Result,
    gate::Upstream,
    runner::{Credential, ModelApi},
};

const CLOUDS: [(&str, &str); 3] = [
    ("CLAUDE_CODE_USE_BEDROCK", "Amazon Bedrock"),
    ("CLAUDE_CODE_USE_VERTEX", "Google Vertex AI"),
    ("CLAUDE_CODE_USE_FOUNDRY", "Microsoft Foundry"),
];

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
        let api = self.model_api_for(credential)?.with_prices(self.prices.clone());
        let api = self.custom_headers.iter().try_fold(api, ModelApi::with_headers);
        api.map_err(|error| Error::config(error.to_string()).within("ANTHROPIC_CUSTOM_HEADERS"))
    }

    pub(super) fn model_api_for(&self, credential: Credential) -> Result<ModelApi> {
        let api = match &self.base_url {
            Some(url) => ModelApi::at(url, credential),
            None => ModelApi::new(credential),
        };
        api.map_err(|error| Error::config(error.to_string()))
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
        mut take: impl FnMut(&'static str) -> Option<String>,
    ) {
        let mut secret = |name| take(name).map(Into::into);
        let (key, oauth) = (secret("ANTHROPIC_API_KEY"), secret("CLAUDE_CODE_OAUTH_TOKEN"));
        let credential = match secret("ANTHROPIC_AUTH_TOKEN") {
            Some(token) => Some(Credential::AuthToken { token, key }),
            None => key.map(Credential::ApiKey).or(oauth.map(Credential::OAuthToken)),
        };
        if credential.is_some() {
            (self.credential, self.token_expires_at) = (credential, None);
        }
        self.custom_headers = secret("ANTHROPIC_CUSTOM_HEADERS").or(self.custom_headers.take());
        self.base_url = take("ANTHROPIC_BASE_URL").or(self.base_url.take());
        for (variable, name) in CLOUDS {
            match take(variable).map(|value| value.trim().to_ascii_lowercase()).as_deref() {
                Some("1" | "true" | "yes" | "on") => self.clouds.insert(variable, name),
                Some(_) => self.clouds.remove(variable),
                None => None,
            };
        }
    }
}
