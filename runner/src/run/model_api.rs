//! Where the model is, and how its credential gets there.

use sandlease_sandbox_core::http::{HeaderName, Method, header::AUTHORIZATION};
use sandlease_sandbox_core::{Access, Capabilities, HostRule, Route, SecretString};
use secrecy::ExposeSecret;

use crate::error::{Error, ErrorKind, Result};

pub(super) const BASE_URL: &str = "ANTHROPIC_BASE_URL";
const PLACEHOLDER: &str = "sandlease-placeholder";
const MAX_CREDENTIAL_BYTES: usize = 8192;

/// What pays for the model. `Debug` never shows it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Credential {
    /// An API key.
    ApiKey(SecretString),
    /// A subscription's OAuth token, as `claude setup-token` gives.
    OAuthToken(SecretString),
    /// None of ours: the sandbox's service gives it one, as an OpenShell provider does.
    FromSandbox,
}

/// The Messages API and its credential.
///
/// Where the provider has routes, the credential stays on the host. Elsewhere it reaches Claude
/// Code through a pipe, and is in no argument, variable or file.
#[derive(Clone, Debug)]
pub struct ModelApi {
    credential: Credential,
    route: Route,
}

impl ModelApi {
    /// Anthropic's own API.
    ///
    /// # Errors
    ///
    /// As [`at`](Self::at).
    pub fn new(credential: Credential) -> Result<Self> {
        Self::at("https://api.anthropic.com", credential)
    }

    /// The API at this base URL.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](ErrorKind::InvalidInput) unless the URL is a plain `http` or `https` one,
    /// and the credential is one word of printable ASCII, of up to 8 KiB.
    pub fn at(base_url: &str, mut credential: Credential) -> Result<Self> {
        let invalid = |error: sandlease_sandbox_core::Error| {
            Error::new(ErrorKind::InvalidInput, error.to_string())
        };
        let route = Route::new(BASE_URL, base_url)
            .map_err(invalid)?
            .with_endpoint(Method::POST, "/v1/messages")
            .with_endpoint(Method::POST, "/v1/messages/count_tokens");
        let (header, scheme, secret) = match &mut credential {
            Credential::ApiKey(key) => (HeaderName::from_static("x-api-key"), "", key),
            Credential::OAuthToken(token) => (AUTHORIZATION, "Bearer ", token),
            Credential::FromSandbox => return Ok(Self { credential, route }),
        };
        *secret = secret.expose_secret().trim().into();
        let text = secret.expose_secret();
        if !(1..=MAX_CREDENTIAL_BYTES).contains(&text.len())
            || !text.bytes().all(|byte| byte.is_ascii_graphic())
        {
            let message = "the model's credential is empty, too long, or holds a space or an \
                           unusual character; copy it again";
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        let route =
            route.with_credential(header, &format!("{scheme}{text}").into()).map_err(invalid)?;
        Ok(Self { credential, route })
    }

    /// The route that adds the credential on the host, for a command that you start yourself.
    pub fn route(&self) -> &Route {
        &self.route
    }

    /// Lets a sandbox of this provider reach the model.
    pub(super) fn grant(&self, access: &mut Access, provider: &Capabilities) {
        if provider.routes {
            access.routes.push(self.route.clone());
        } else if provider.egress_rules {
            access.allowed_hosts.push(HostRule::for_upstream(&self.route.upstream));
        }
    }

    /// The base URL for a provider that sets none through a route.
    pub(super) fn direct_url(&self, provider: &Capabilities) -> Option<String> {
        (!provider.routes).then(|| self.route.upstream.to_string().trim_end_matches('/').to_owned())
    }

    /// The variable that names the credential's pipe, and what goes down that pipe.
    pub(super) fn piped(&self, provider: &Capabilities) -> Option<(&'static str, &str)> {
        let (variable, secret) = match &self.credential {
            Credential::ApiKey(key) => ("CLAUDE_CODE_API_KEY_FILE_DESCRIPTOR", key),
            Credential::OAuthToken(token) => ("CLAUDE_CODE_OAUTH_TOKEN_FILE_DESCRIPTOR", token),
            Credential::FromSandbox => return None,
        };
        Some((variable, if provider.routes { PLACEHOLDER } else { secret.expose_secret() }))
    }
}
