//! The Messages API, and how its credential gets there.

use sandlease_sandbox_core::http::header::AUTHORIZATION;
use sandlease_sandbox_core::http::{HeaderName, Method};
use sandlease_sandbox_core::{Route, SecretString};
use secrecy::ExposeSecret;

use super::{BASE_URL, Claude};
use crate::{Error, ModelApi, Result};

pub(super) const ANTHROPIC: &str = "api.anthropic.com";

/// What pays for the model. `Debug` never shows it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Credential {
    /// An API key.
    ApiKey(SecretString),
    /// A subscription's OAuth token, as `claude setup-token` gives.
    OAuthToken(SecretString),
    /// A gateway's bearer token, as in `ANTHROPIC_AUTH_TOKEN`.
    AuthToken {
        /// Sent as `Authorization: Bearer`.
        token: SecretString,
        /// Sent beside it as `x-api-key`, as Claude Code does when it has both.
        key: Option<SecretString>,
    },
    /// None of ours: the sandbox's service gives it one, as an OpenShell provider does.
    FromSandbox,
}

impl ModelApi {
    /// Anthropic's own API, for Claude Code.
    ///
    /// # Errors
    /// As [`at`](Self::at).
    pub fn new(credential: Credential) -> Result<Self> {
        Self::of(None, credential, None)
    }

    /// The API at this base URL, or else Anthropic's, with any [headers](Self::with_headers).
    ///
    /// # Errors
    /// As [`at`](Self::at) and [`with_headers`](Self::with_headers).
    pub fn of(
        url: Option<&str>,
        credential: Credential,
        headers: Option<&SecretString>,
    ) -> Result<Self> {
        let api = Self::at(url.unwrap_or(&format!("https://{ANTHROPIC}")), credential)?;
        let api = headers.into_iter().try_fold(api, Self::with_headers);
        api.map_err(|error| Error::invalid(format!("{}: {error}", super::CUSTOM_HEADERS)))
    }

    /// The API at this base URL.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) unless the URL is a plain `http` or `https` one,
    /// and the credential is one word of printable ASCII, of up to 8 KiB.
    pub fn at(base_url: &str, credential: Credential) -> Result<Self> {
        let route = Route::new(BASE_URL, base_url)
            .map_err(Error::invalid)?
            .with_endpoint(Method::POST, "/v1/messages")
            .with_endpoint(Method::POST, "/v1/messages/count_tokens");
        let agent = Claude { is_oauth: matches!(credential, Credential::OAuthToken(_)) };
        let is_metered = !matches!(credential, Credential::FromSandbox);
        let api = Self { is_metered, ..Self::by(agent, route) };
        credential.variables().try_fold(api, |api, (variable, key)| match variable {
            "ANTHROPIC_API_KEY" => api.with_key(HeaderName::from_static("x-api-key"), "", key),
            _ => api.with_key(AUTHORIZATION, "Bearer ", key),
        })
    }

    /// Adds headers on the host, given as in `ANTHROPIC_CUSTOM_HEADERS`: `Name: Value` on each line.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) for any other line, for over 64 KiB, and with
    /// [`FromSandbox`](Credential::FromSandbox), whose calls do not pass the host.
    pub fn with_headers(mut self, lines: &SecretString) -> Result<Self> {
        if !self.is_metered {
            return Err(Error::invalid(
                "headers are added on the host, so they need a credential there",
            ));
        }
        let lines = lines.expose_secret();
        let wrong = || {
            Error::invalid("write each header as `Name: Value` on its own line, in 64 KiB at most")
        };
        for line in lines.lines().filter(|line| !line.trim().is_empty()) {
            let (name, value) =
                line.split_once(':').filter(|_| lines.len() <= 64 << 10).ok_or_else(wrong)?;
            let name = name.trim().parse().map_err(|_| wrong())?;
            self.route =
                self.route.with_credential(name, &value.trim().into()).map_err(Error::invalid)?;
        }
        Ok(self)
    }
}
