//! Paperclip's sandbox-provider protocol, on our leases.

mod backend;
mod dropped;
mod environment;
mod events;
mod execute;
mod health;
mod held;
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
use leases::ActiveLeases;
use serde_json::{Value, json};
use tokio::task::JoinSet;
use wire::{Answer, Fault, Request};

use self::held::{End, Held};
use self::params::{Params, Variables};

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
    let active = Arc::new(ActiveLeases::new(host.clone(), Backends::new(environments)));
    let (mut stop, mut sweeper) = (pin!(stop), JoinSet::new());
    sweeper.spawn(active.backends.clone().sweep_forever());
    sweeper.spawn(events::check_agents_forever(active.clone()));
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
            let answer = answer(&active, request).await;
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
    host.close().await;
}

async fn answer(active: &ActiveLeases, request: Request) -> Answer {
    let Request { method, params, invocation, .. } = request;
    let invocation = invocation.as_deref();
    let read = |params| params::read(params, invocation);
    match method.as_str() {
        "initialize" => Ok(json!({"ok": true, "supportedMethods": METHODS})),
        "health" => Ok(active.health.summary().await),
        "configChanged" => Ok(Value::Null),
        "onEvent" => events::handle(active, &params["event"], invocation).await,
        "getData" => pages::data(active, &params, invocation).await,
        "performAction" => pages::act(active, &params).await,
        "environmentValidateConfig" => Ok(validate(&active.backends, read(params)?.config)),
        "environmentProbe" => Ok(probe::probe(&active.backends, &read(params)?).await),
        "environmentAcquireLease" => active.acquire(&read(params)?).await,
        "environmentResumeLease" => active.resume(&read(params)?).await,
        "environmentRealizeWorkspace" => {
            let source = params["workspace"]["localPath"].as_str().map(Into::into);
            let held = active.held(&read(params)?).await?;
            held.usage.lock().source = source;
            Ok(json!({"cwd": held.lease.sandbox().workspace}))
        }
        "environmentExecute" => execute::execute(active, read(params)?).await,
        "environmentReleaseLease" => active.end(&read(params)?, End::Release).await,
        "environmentDestroyLease" => active.end(&read(params)?, End::Destroy).await,
        _ => Err(Fault::not_implemented(&method)),
    }
}

fn validate(backends: &Backends, mut config: Settings) -> Value {
    match backends.environments.validate(&mut config) {
        Ok(warnings) => json!({"ok": true, "warnings": warnings, "normalizedConfig": config}),
        Err(error) => json!({"ok": false, "errors": [error.to_string()]}),
    }
}
