//! The variables that Paperclip gives a command, without what must stay on the host.

use std::env;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use sandlease_runner::claude::{BASE_URL, CREDENTIALS, ModelVariables};
use sandlease_runner::{Budgets, ModelApi};
use sandlease_sandbox_core::Attachment;
use secrecy::ExposeSecret;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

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
    if let Some(encoded) = env.get_mut(LAUNCH) {
        let unreadable = || {
            Fault::params(format!("{LAUNCH} has an unknown form; set the agent's engine to `cli`"))
        };
        let json = BASE64_STANDARD.decode(&*encoded).map_err(|_| unreadable())?;
        let mut launch: Launch = serde_json::from_slice(&json).map_err(|_| unreadable())?;
        routes.extend(connect(held, &mut launch.env).await?);
        *encoded = BASE64_STANDARD.encode(serde_json::to_vec(&launch).map_err(|_| unreadable())?);
    }
    Ok(routes)
}

/// Swaps a credential in `env` for a random token and a route, which lasts as long as the result.
async fn connect(held: &Held, env: &mut Variables) -> Answer<Option<Attachment>> {
    let (backend, sandbox) = (&held.backend, held.lease.sandbox());
    let is_set = |value: &String| !value.trim().is_empty();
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
            && backend.leases.provider().capabilities().routes
        {
            env.extend(seeded.into_iter().filter(|(name, _)| ModelVariables::includes(name)));
        }
    }
    if let Some(url) = backend.base_url.as_ref().filter(|_| !env.get(BASE_URL).is_some_and(is_set))
    {
        env.insert(BASE_URL.to_owned(), url.clone());
    }
    env.retain(|name, value| is_set(value) || !ModelVariables::includes(name));
    let provider = backend.leases.provider();
    let given = ModelVariables::take(|name| env.get(name).cloned().map(Into::into));
    let Some(credential) = given.credential.filter(|_| provider.capabilities().routes) else {
        return Ok(None);
    };
    env.retain(|name, _| !ModelVariables::includes(name));
    let variable = credential.variables().next().map(|(name, _)| name.to_owned());
    // The environment's headers may hold a secret of its gateway, which no other URL gets.
    let plain = |url: &String| url.trim().trim_end_matches('/').to_owned();
    let is_for_it =
        backend.base_url.iter().all(|it| Some(plain(it)) == given.base_url.as_ref().map(plain));
    let headers = backend.custom_headers.as_ref().filter(|_| is_for_it);
    let api = ModelApi::of(given.base_url.as_deref(), credential, headers);
    let api = api.and_then(|api| given.custom_headers.iter().try_fold(api, ModelApi::with_headers));
    let api = api.and_then(|mut api| api.require_token().map(|()| api));
    let route = api.map_err(|error| Fault::new(error.to_string()))?.route().clone();
    env.extend(variable.zip(route.token.as_ref().map(|token| token.expose_secret().to_owned())));
    let mut meter = held.meter.clone();
    if let Some(name) = held.budget.as_ref().filter(|it| !it.trim().is_empty()) {
        let account = Budgets::new(backend.leases.store().clone()).account(name).await;
        meter = meter.with_account(account.map_err(|error| Fault::new(error.to_string()))?);
    }
    let route = meter.attach(route.with_uplink(backend.request.access.uplink.clone()));
    let attachment = provider.open_routes(sandbox, &[route]).await?;
    env.extend(attachment.env().get(BASE_URL).map(|url| (BASE_URL.to_owned(), url.clone())));
    Ok(Some(attachment))
}
