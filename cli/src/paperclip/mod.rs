//! `sandlease paperclip-worker`: Paperclip's sandbox-provider protocol, on our leases.

mod backend;
mod environment;
mod execute;
mod leases;
mod model;
mod params;
mod probe;
mod settings;
mod wire;

use std::sync::Arc;

use backend::Backends;
use leases::{End, Holdings};
use serde_json::{Value, json};
use tokio::task::JoinSet;
use wire::{Answer, Fault, Host, Request};

use crate::{
    failure::{Outcome, SUCCESS},
    signals,
};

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

struct Worker {
    host: Host,
    backends: Backends,
    holdings: Holdings,
}

/// Answers requests until `shutdown`, the end of stdin or a signal, then gives up every lease.
pub(crate) async fn serve() -> Outcome {
    let mut signals = signals::count(2)?;
    let (host, mut requests) = wire::connect();
    let worker =
        Arc::new(Worker { host, backends: Backends::default(), holdings: Holdings::default() });
    let (mut commands, mut others) = (JoinSet::new(), JoinSet::new());
    let shutdown = loop {
        let request = tokio::select! {
            request = requests.recv() => request,
            _ = signals.changed() => None,
            () = worker.host.gone() => None,
            Some(_) = commands.join_next() => continue,
            Some(_) = others.join_next() => continue,
        };
        let Some(request) = request else { break None };
        let tasks = match request.method.as_str() {
            "shutdown" => break Some(request.id),
            "environmentExecute" => &mut commands,
            _ => &mut others,
        };
        let worker = worker.clone();
        tasks.spawn(async move {
            let id = request.id.clone();
            let answer = worker.answer(request).await;
            worker.host.reply(&id, answer).await;
        });
    };
    // Dropping a command kills it. An acquire must finish, or its sandbox would be missed.
    commands.shutdown().await;
    while others.join_next().await.is_some() {}
    worker.holdings.release_all().await;
    if let Some(id) = shutdown {
        worker.host.reply(&id, Ok(Value::Null)).await;
    }
    worker.host.flush().await;
    Ok(SUCCESS)
}

impl Worker {
    async fn answer(&self, Request { method, params, invocation, .. }: Request) -> Answer {
        let read = || params::read(params);
        match method.as_str() {
            "initialize" => Ok(json!({"ok": true, "supportedMethods": METHODS})),
            "health" => Ok(json!({"status": "ok"})),
            "environmentValidateConfig" => Ok(settings::validate(read()?.config)),
            "environmentProbe" => Ok(self.probe(&read()?).await),
            "environmentAcquireLease" => self.acquire(&read()?).await,
            "environmentResumeLease" => self.resume(&read()?).await,
            "environmentRealizeWorkspace" => self.realize(&read()?).await,
            "environmentExecute" => self.execute(read()?, invocation).await,
            "environmentReleaseLease" => self.end(&read()?, End::Release).await,
            "environmentDestroyLease" => self.end(&read()?, End::Destroy).await,
            _ => Err(Fault::not_implemented(&method)),
        }
    }
}
