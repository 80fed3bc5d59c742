//! Where the model is, and how its credential gets there.

use sandlease_gate::Prices;
use sandlease_sandbox_core::http::header::AUTHORIZATION;
use sandlease_sandbox_core::http::{HeaderName, Method};
use sandlease_sandbox_core::{Route, SecretString, random_id};
use secrecy::ExposeSecret;

use super::BASE_URL;
use crate::error::{Error, Result};

const ANTHROPIC: &str = "api.anthropic.com";
const MAX_CREDENTIAL_BYTES: usize = 8192;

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

/// The Messages API and its credential.
///
/// The credential stays on the host. Claude Code gets a token for one run, through a pipe.
#[derive(Clone, Debug)]
pub struct ModelApi {
    credential: Credential,
    route: Route,
    pub(crate) prices: Prices,
}

impl ModelApi {
    /// Anthropic's own API.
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
        let mut route = Route::new(BASE_URL, base_url)
            .map_err(Error::invalid)?
            .with_endpoint(Method::POST, "/v1/messages")
            .with_endpoint(Method::POST, "/v1/messages/count_tokens");
        for (variable, secret) in credential.variables() {
            let (header, scheme) = match variable {
                "ANTHROPIC_API_KEY" => (HeaderName::from_static("x-api-key"), ""),
                _ => (AUTHORIZATION, "Bearer "),
            };
            let text = secret.expose_secret().trim();
            if !(1..=MAX_CREDENTIAL_BYTES).contains(&text.len())
                || !text.bytes().all(|byte| byte.is_ascii_graphic())
            {
                return Err(Error::invalid(
                    "the model's credential is empty, too long, or holds a space or an \
                               unusual character; copy it again",
                ));
            }
            route = route
                .with_credential(header, &format!("{scheme}{text}").into())
                .map_err(Error::invalid)?;
        }
        Ok(Self { credential, route, prices: Prices::default() })
    }

    /// Adds headers on the host, given as in `ANTHROPIC_CUSTOM_HEADERS`: `Name: Value` on each line.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) for any other line, for over 64 KiB, and with
    /// [`FromSandbox`](Credential::FromSandbox), whose calls do not pass the host.
    pub fn with_headers(mut self, lines: &SecretString) -> Result<Self> {
        if !self.is_metered() {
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

    /// Prices its calls by these, in place of the published prices alone.
    #[must_use]
    pub fn with_prices(self, prices: Prices) -> Self {
        Self { prices, ..self }
    }

    /// The route that adds the credential on the host, for a command that you start yourself.
    pub fn route(&self) -> &Route {
        &self.route
    }

    /// Whether its calls pass the host.
    pub(crate) fn is_metered(&self) -> bool {
        !matches!(self.credential, Credential::FromSandbox)
    }

    /// Whether the API is Anthropic's own, which Claude Code cannot see behind the gate.
    pub(crate) fn is_anthropic(&self) -> bool {
        self.route.upstream.host() == Some(ANTHROPIC)
    }

    /// Makes this one run's own: its route then takes only a new, random token.
    ///
    /// # Errors
    /// If the system has no randomness.
    pub fn require_token(&mut self) -> Result<()> {
        let token = ["sandlease-".to_owned(), random_id()?, random_id()?].concat();
        self.route.token = self.is_metered().then(|| token.into());
        Ok(())
    }

    /// The base URL, where no route sets it.
    pub(crate) fn direct_url(&self) -> Option<String> {
        (!self.is_metered())
            .then(|| self.route.upstream.to_string().trim_end_matches('/').to_owned())
    }

    /// The variable that names the token's pipe, and the token.
    pub(crate) fn piped(&self) -> Option<(&'static str, &str)> {
        // Claude Code words its requests for the kind of credential that it believes it has.
        let variable = match self.credential {
            Credential::OAuthToken(_) => "CLAUDE_CODE_OAUTH_TOKEN_FILE_DESCRIPTOR",
            _ => "CLAUDE_CODE_API_KEY_FILE_DESCRIPTOR",
        };
        Some((variable, self.route.token.as_ref()?.expose_secret()))
    }
}
