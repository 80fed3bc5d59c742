//! The variables by which Claude Code is told of its model API, and what they mean.

use std::time::{Duration, SystemTime};

use sandlease_sandbox_core::SecretString;
use secrecy::ExposeSecret;
use serde_json::Value;

use super::Credential;

/// The variable for the API's base URL.
pub const BASE_URL: &str = "ANTHROPIC_BASE_URL";
/// The variable for more headers.
pub const CUSTOM_HEADERS: &str = "ANTHROPIC_CUSTOM_HEADERS";
/// The variables for a credential, in Claude Code's order of preference.
pub const CREDENTIALS: [&str; 3] =
    ["ANTHROPIC_AUTH_TOKEN", "ANTHROPIC_API_KEY", "CLAUDE_CODE_OAUTH_TOKEN"];
/// The variables by which a user chooses models and how they are called. None holds a secret.
pub const CHOICES: [&str; 18] = [
    "ANTHROPIC_MODEL",
    "ANTHROPIC_DEFAULT_MODEL",
    "ANTHROPIC_DEFAULT_FABLE_MODEL",
    "ANTHROPIC_DEFAULT_HAIKU_MODEL",
    "ANTHROPIC_DEFAULT_HAIKU_MODEL_SUPPORTED_CAPABILITIES",
    "ANTHROPIC_DEFAULT_OPUS_MODEL",
    "ANTHROPIC_DEFAULT_OPUS_MODEL_SUPPORTED_CAPABILITIES",
    "ANTHROPIC_DEFAULT_SONNET_MODEL",
    "ANTHROPIC_DEFAULT_SONNET_MODEL_SUPPORTED_CAPABILITIES",
    "ANTHROPIC_SMALL_FAST_MODEL",
    "CLAUDE_CODE_DISABLE_EXPERIMENTAL_BETAS",
    "CLAUDE_CODE_EFFORT_LEVEL",
    "CLAUDE_CODE_MAX_OUTPUT_TOKENS",
    "CLAUDE_CODE_SUBAGENT_MODEL",
    "DISABLE_PROMPT_CACHING",
    "ENABLE_PROMPT_CACHING_1H",
    "ENABLE_TOOL_SEARCH",
    "MAX_THINKING_TOKENS",
];

/// What some variables say of the model API.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ModelVariables {
    /// What pays.
    pub credential: Option<Credential>,
    /// The base URL.
    pub base_url: Option<String>,
    /// More headers, `Name: Value` on each line.
    pub custom_headers: Option<SecretString>,
}

impl ModelVariables {
    /// Reads them, calling `take` once for each. A blank one counts as unset.
    pub fn take(mut take: impl FnMut(&'static str) -> Option<SecretString>) -> Self {
        let mut take = |name| take(name).filter(|it| !it.expose_secret().trim().is_empty());
        let credential = match CREDENTIALS.map(&mut take) {
            [Some(token), key, _] => Some(Credential::AuthToken { token, key }),
            [None, key, oauth] => key.map(Credential::ApiKey).or(oauth.map(Credential::OAuthToken)),
        };
        let base_url = take(BASE_URL).map(|url| url.expose_secret().to_owned());
        Self { credential, base_url, custom_headers: take(CUSTOM_HEADERS) }
    }

    /// Whether this variable would put a key in reach of the agent's shell, or send ours elsewhere.
    pub fn includes(name: &str) -> bool {
        CREDENTIALS.contains(&name) || [BASE_URL, CUSTOM_HEADERS].contains(&name)
    }
}

impl Credential {
    /// The OAuth token in Claude Code's `.credentials.json`, and when it stops working.
    pub fn of_login(file: &Value) -> Option<(Self, Option<SystemTime>)> {
        let oauth = &file["claudeAiOauth"];
        let expiry = oauth["expiresAt"].as_u64().map(Duration::from_millis);
        let expiry = expiry.and_then(|it| SystemTime::UNIX_EPOCH.checked_add(it));
        Some((Self::OAuthToken(oauth["accessToken"].as_str()?.into()), expiry))
    }

    /// Each of its secrets with the variable that holds it, the one that counts first.
    pub fn variables(&self) -> impl Iterator<Item = (&'static str, &SecretString)> {
        let secrets = match self {
            Self::AuthToken { token, key } => [Some(token), key.as_ref(), None],
            Self::ApiKey(key) => [None, Some(key), None],
            Self::OAuthToken(token) => [None, None, Some(token)],
            Self::FromSandbox => [None; 3],
        };
        CREDENTIALS.into_iter().zip(secrets).filter_map(|(name, secret)| Some((name, secret?)))
    }
}
