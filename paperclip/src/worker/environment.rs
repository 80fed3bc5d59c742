//! The variables that Paperclip gives a command, without what must stay on the host.

use std::env;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use sandlease_runner::ModelApi;
use sandlease_runner::claude::{BASE_URL, CREDENTIALS, ModelVariables};
use sandlease_sandbox_core::{Attachment, Command};
use secrecy::ExposeSecret;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::seed::{OPENAI_KEY, OPENAI_URL, OWN_PROVIDER};
use super::wire::{Answer, Fault};
use super::{Held, Variables};

/// The server sets this for itself, and never for an agent.
const SERVERS_MARK: &str = "PAPERCLIP_LISTEN_PORT";
const RUN: &str = "PAPERCLIP_RUN_ID";
/// The ACP engine starts a wrapper, and gives it the agent's command and variables in this.
const LAUNCH: &str = "PAPERCLIP_PROCESS_SESSION_COMMAND_B64";

#[derive(Deserialize, Serialize)]
struct Launch {
    #[serde(default)]
    env: Variables,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

/// Without incremental output, Paperclip puts the launch, key and all, in a script's text.
pub(super) fn check_arguments(args: &[String]) -> Answer<()> {
    if args.iter().any(|arg| arg.contains(&format!("{LAUNCH}='"))) {
        return Err(Fault::new(
            "this would put the agent's secrets in a command line; set its engine to `cli`",
        ));
    }
    Ok(())
}

/// The run whose agent this command is, or prepares for.
pub(super) fn run_of(env: &Variables) -> Option<String> {
    let launch =
        || serde_json::from_slice::<Launch>(&BASE64_STANDARD.decode(env.get(LAUNCH)?).ok()?).ok();
    env.get(RUN).cloned().or_else(|| launch()?.env.remove(RUN))
}

/// Makes `env` fit to enter the sandbox. The command needs the result for as long as it runs.
pub(super) async fn prepare(held: &Held, env: &mut Variables) -> Answer<Vec<Attachment>> {
    if env.contains_key(SERVERS_MARK) {
        // Paperclip looks for the agent with the server's whole environment, signing keys and all.
        let own_path = env::var("PATH").ok();
        env.retain(|name, value| name == "PATH" && own_path.as_ref() != Some(value));
    }
    let mut routes = Vec::from_iter(connect(held, env).await?);
    routes.extend(connect_codex(held, env).await?);
    if let Some(encoded) = env.get_mut(LAUNCH) {
        let unreadable = || {
            Fault::params(format!("{LAUNCH} has an unknown form; set the agent's engine to `cli`"))
        };
        let json = BASE64_STANDARD.decode(&*encoded).map_err(|_| unreadable())?;
        let mut launch: Launch = serde_json::from_slice(&json).map_err(|_| unreadable())?;
        routes.extend(connect(held, &mut launch.env).await?);
        routes.extend(connect_codex(held, &mut launch.env).await?);
        *encoded = BASE64_STANDARD.encode(serde_json::to_vec(&launch).map_err(|_| unreadable())?);
    }
    Ok(routes)
}

fn is_set(value: &impl AsRef<str>) -> bool {
    !value.as_ref().trim().is_empty()
}

/// Swaps Anthropic's credential in `env` for a random token and a route, which lasts as long as the result.
async fn connect(held: &Held, env: &mut Variables) -> Answer<Option<Attachment>> {
    let backend = &held.backend;
    if env.contains_key("CLAUDE_CONFIG_DIR")
        && !CREDENTIALS.iter().any(|it| env.get(*it).is_some_and(is_set))
    {
        // An agent with no key of its own would have found one in its settings.
        let seeded = held.usage.lock().seeded.clone();
        // That key is the server user's, and must not go to a URL that an agent's settings name.
        let is_redirected =
            env.get(BASE_URL).is_some_and(is_set) && !seeded.get(BASE_URL).is_some_and(is_set);
        if CREDENTIALS.iter().any(|it| seeded.contains_key(*it))
            && !is_redirected
            && backend.leases().provider().capabilities().routes
        {
            env.extend(seeded.into_iter().filter(|(name, _)| ModelVariables::includes(name)));
        }
    }
    if let Some(url) = backend.base_url.as_ref().filter(|_| !env.get(BASE_URL).is_some_and(is_set))
    {
        env.insert(BASE_URL.to_owned(), url.clone());
    }
    env.retain(|name, value| is_set(value) || !ModelVariables::includes(name));
    let provider = backend.leases().provider();
    let given = ModelVariables::take(|name| env.get(name).cloned().map(Into::into));
    let Some(credential) = given.credential.filter(|_| provider.capabilities().routes) else {
        return Ok(None);
    };
    env.retain(|name, _| !ModelVariables::includes(name));
    let variable = credential.variables().next().map_or("", |(name, _)| name);
    // The environment's headers may hold a secret of its gateway, which no other URL gets.
    let plain = |url: &String| url.trim().trim_end_matches('/').to_owned();
    let is_for_it =
        backend.base_url.iter().all(|it| Some(plain(it)) == given.base_url.as_ref().map(plain));
    let headers = backend.custom_headers.as_ref().filter(|_| is_for_it);
    let api = ModelApi::of(given.base_url.as_deref(), credential, headers);
    let api = api.and_then(|api| given.custom_headers.iter().try_fold(api, ModelApi::with_headers));
    open(held, env, api, variable).await.map(Some)
}

/// The same for OpenAI's key, if this command is Codex's and that calls OpenAI's API with a key.
async fn connect_codex(held: &Held, env: &mut Variables) -> Answer<Option<Attachment>> {
    let seeded = held.usage.lock().seeded.clone();
    let has_routes = held.backend.leases().provider().capabilities().routes;
    let home = env.get("CODEX_HOME").filter(|_| has_routes && !seeded.contains_key(OWN_PROVIDER));
    let Some(home) = home.cloned() else { return Ok(None) };
    let [for_exec, own, url] =
        ["CODEX_API_KEY", OPENAI_KEY, OPENAI_URL].map(|name| env.remove(name).filter(is_set));
    let own = for_exec.or(own);
    let Some(key) = own.as_ref().or(seeded.get(OPENAI_KEY)) else { return Ok(None) };
    // A seeded key may be the server user's, and must not go to a URL that an agent's settings name.
    let url = url.filter(|_| own.is_some()).or(seeded.get(OPENAI_URL).cloned());
    let url = url.as_deref().or(held.backend.env.get(OPENAI_URL).map(ExposeSecret::expose_secret));
    let attachment =
        open(held, env, ModelApi::openai(url, &key.as_str().into()), OPENAI_KEY).await?;
    // An agent's Test writes this to `auth.json`.
    env.entry("_PAPERCLIP_CODEX_AUTH_JSON".into()).and_modify(|it| *it = "{}".into());
    let point = Command::shell(include_str!("point_codex.sh")).env("CODEX_HOME", home);
    held.lease.output(point.args(env.get(OPENAI_URL))).await?.into_stdout()?;
    Ok(Some(attachment))
}

/// Opens a metered route, and puts its URL in `env`, and its token there as `variable`.
async fn open(
    held: &Held,
    env: &mut Variables,
    api: sandlease_runner::Result<ModelApi>,
    variable: &str,
) -> Answer<Attachment> {
    let api = api.and_then(|mut api| api.require_token().map(|()| api));
    let route = api.map_err(|error| Fault::new(error.to_string()))?.route().clone();
    env.extend(route.token.iter().map(|it| (variable.to_owned(), it.expose_secret().to_owned())));
    let route = route.with_uplink(held.backend.request.access.uplink.clone());
    let (name, routes) = (route.url_variable.clone(), [held.observed().await?.meter(route)]);
    let attachment =
        held.backend.leases().provider().open_routes(held.lease.sandbox(), &routes).await?;
    env.extend(attachment.env().get(&name).map(|url| (name.clone(), url.clone())));
    Ok(attachment)
}
