//! Paperclip's sandbox-provider protocol, on our leases.

mod backend;
mod environment;
mod events;
mod execute;
mod health;
mod leases;
mod pages;
mod params;
mod probe;
mod request;
mod seed;
mod wire;

use std::io::{Read, Write};
use std::pin::pin;
use std::sync::Arc;

use backend::Backends;
pub use backend::{Backend, Environments, Settings};
use leases::{ActiveLeases, End};
use serde_json::{Value, json};
use tokio::task::JoinSet;
use wire::{Answer, Fault, Host, Request};

const METHODS: [&str; 8] = [
    "environmentValidateConfig",
    "environmentProbe",
    "environmentAcquireLease",
    "environmentResumeLease",
    "environmentRealizeWorkspace",
    "environmentExecute",
    "environmentReleaseLease",
    "environmentDestroyLease",
];

/// Answers the requests on `input` until `shutdown`, the end of `input` or `stop`, then gives up
/// every lease. A plugin's worker has them on stdin, and answers on stdout.
pub async fn serve(
    environments: impl Environments,
    input: impl Read + Send + 'static,
    output: impl Write + Send + 'static,
    stop: impl Future,
) {
    let (host, mut requests) = wire::connect(input, output);
    let (host, active) = (Arc::new(host), Arc::new(ActiveLeases::new(Backends::new(environments))));
    let (mut stop, mut sweeper) = (pin!(stop), JoinSet::new());
    sweeper.spawn(active.backends.clone().sweep_forever());
    sweeper.spawn(events::check_agents_forever(active.clone(), host.clone()));
    let (mut commands, mut others) = (JoinSet::new(), JoinSet::new());
    let shutdown = loop {
        let request = tokio::select! {
            request = requests.recv() => request,
            _ = &mut stop => None,
            () = host.gone() => None,
            Some(_) = commands.join_next() => continue,
            Some(_) = others.join_next() => continue,
        };
        let Some(request) = request else { break None };
        let tasks = match request.method.as_str() {
            "shutdown" => break request.id,
            "environmentExecute" | "onEvent" => &mut commands,
            _ => &mut others,
        };
        let (host, active) = (host.clone(), active.clone());
        tasks.spawn(async move {
            let id = request.id.clone();
            let is_first = request.method == "initialize";
            let answer = answer(&active, &host, request).await;
            if let Some(id) = id {
                host.reply(&id, answer).await;
            }
            if is_first {
                events::subscribe(&host).await;
            }
        });
    };
    // Dropping a command kills it. An acquire must finish, or its sandbox would be missed.
    commands.shutdown().await;
    while others.join_next().await.is_some() {}
    active.release_all().await;
    if let Some(id) = shutdown {
        host.reply(&id, Ok(Value::Null)).await;
    }
    host.flush().await;
}

async fn answer(active: &Arc<ActiveLeases>, host: &Arc<Host>, request: Request) -> Answer {
    let Request { method, params, invocation, .. } = request;
    match method.as_str() {
        "initialize" => return Ok(json!({"ok": true, "supportedMethods": METHODS})),
        "health" => return Ok(active.health.summary().await),
        "configChanged" => return Ok(Value::Null),
        "onEvent" => return events::handle(active, host, &params["event"], invocation).await,
        "getData" => return pages::data(active, host, &params, invocation).await,
        "performAction" => return pages::act(active, &params).await,
        _ => {}
    }
    let read = || params::read(params, invocation);
    match method.as_str() {
        "environmentValidateConfig" => Ok(validate(&active.backends, read()?.config)),
        "environmentProbe" => Ok(probe::probe(&active.backends, &read()?).await),
        "environmentAcquireLease" => active.acquire(host, &read()?).await,
        "environmentResumeLease" => active.resume(host, &read()?).await,
        "environmentRealizeWorkspace" => active.realize(&read()?).await,
        "environmentExecute" => execute::execute(active, host, read()?).await,
        "environmentReleaseLease" => active.end(&read()?, End::Release).await,
        "environmentDestroyLease" => active.end(&read()?, End::Destroy).await,
        _ => Err(Fault::not_implemented(&method)),
    }
}

fn validate(backends: &Backends, mut config: Settings) -> Value {
    match backends.environments.validate(&mut config) {
        Ok(warnings) => json!({"ok": true, "warnings": warnings, "normalizedConfig": config}),
        Err(error) => json!({"ok": false, "errors": [error.to_string()]}),
    }
}
