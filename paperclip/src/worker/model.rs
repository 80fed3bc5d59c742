//! Gets a command to the model API and, where the provider has routes, keeps its key on the host.

use sandlease_runner::{Credential, ModelApi};
use sandlease_sandbox_core::{Attachment, Route, random_id};
use secrecy::ExposeSecret;

use super::{
    leases::Held,
    params::Variables,
    wire::{Answer, Fault},
};

const BASE_URL: &str = "ANTHROPIC_BASE_URL";
const HEADERS: &str = "ANTHROPIC_CUSTOM_HEADERS";
const API_KEY: &str = "ANTHROPIC_API_KEY";
/// In Claude Code's order of preference. All but the API key are bearer tokens.
const CREDENTIALS: [&str; 3] = ["ANTHROPIC_AUTH_TOKEN", API_KEY, "CLAUDE_CODE_OAUTH_TOKEN"];

/// Swaps a credential in `env` for a random token and a route, which lasts as long as the result.
pub(super) async fn connect(held: &Held, env: &mut Variables) -> Answer<Option<Attachment>> {
    let (backend, sandbox) = (&held.backend, held.lease.sandbox());
    let is_set = |value: &String| !value.trim().is_empty();
    if env.contains_key("CLAUDE_CONFIG_DIR")
        && !CREDENTIALS.iter().any(|it| env.get(*it).is_some_and(is_set))
    {
        // An agent with no key of its own would have found one in its settings.
        let seeded = held.usage().seeded.clone();
        // That key is the server user's, and must not go to a URL that an agent's settings name.
        let is_redirected =
            env.get(BASE_URL).is_some_and(is_set) && !seeded.get(BASE_URL).is_some_and(is_set);
        if CREDENTIALS.iter().any(|it| seeded.contains_key(*it))
            && !is_redirected
            && backend.leases.provider().capabilities().routes
        {
            let is_for_model =
                |name: &str| CREDENTIALS.contains(&name) || [BASE_URL, HEADERS].contains(&name);
            env.extend(seeded.into_iter().filter(|(name, _)| is_for_model(name)));
        }
    }
    let url = env.remove(BASE_URL).filter(is_set).or(backend.base_url.clone());
    if let Some(headers) = &backend.custom_headers {
        env.entry(HEADERS.to_owned()).or_insert_with(|| headers.expose_secret().to_owned());
    }
    let provider = backend.leases.provider();
    let mut found = None;
    if provider.capabilities().routes {
        for name in CREDENTIALS {
            let secret = env.remove(name).filter(is_set);
            found = found.or(secret.map(|secret| (name, secret.into())));
        }
    }
    let Some((name, secret)) = found else {
        env.extend(url.map(|url| (BASE_URL.to_owned(), url)));
        return Ok(None);
    };
    let credential =
        if name == API_KEY { Credential::ApiKey(secret) } else { Credential::OAuthToken(secret) };
    let headers = env.remove(HEADERS).unwrap_or_default();
    let token = ["sandlease-".to_owned(), random_id()?, random_id()?].concat();
    let mut route = route(url.as_deref(), credential, headers)?;
    (route.token, route.uplink) =
        (Some(token.clone().into()), backend.request.access.uplink.clone());
    let attachment = provider.open_routes(sandbox, &[route]).await?;
    env.insert(name.to_owned(), token);
    env.extend(attachment.env().get(BASE_URL).map(|url| (BASE_URL.to_owned(), url.clone())));
    Ok(Some(attachment))
}

fn route(url: Option<&str>, credential: Credential, headers: String) -> Answer<Route> {
    let api = match url {
        Some(url) => ModelApi::at(url, credential),
        None => ModelApi::new(credential),
    };
    let api = api.and_then(|api| api.with_headers(&headers.into()));
    Ok(api.map_err(|error| Fault::new(error.to_string()))?.route().clone())
}
