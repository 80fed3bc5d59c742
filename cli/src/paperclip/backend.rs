//! One provider and store for each distinct `config`.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use sandlease::{
    gate::Gatekeeper,
    sandbox::{Access, LeaseRecord, Leases, Query},
};
use serde_json::Value;

use super::{
    model,
    params::Params,
    settings::{self, Settings},
    wire::Answer,
};
use crate::terminal::note;

const SWEEP_EVERY: Duration = Duration::from_secs(600);

pub(super) struct Backend {
    pub(super) settings: Settings,
    pub(super) leases: Leases,
    pub(super) gatekeeper: Gatekeeper,
    /// What its sandboxes may reach.
    pub(super) access: Access,
}

#[derive(Default)]
pub(super) struct Backends(Mutex<HashMap<String, Arc<Backend>>>);

impl Backends {
    pub(super) fn of(&self, params: &Params) -> Answer<Arc<Backend>> {
        let mut ours = settings::ours(&params.config);
        // A lease stays where it was made, however the environment is edited afterwards.
        for key in ["backend", "stateDir"] {
            ours.extend(params.metadata(key).map(|value| (key.to_owned(), value.clone())));
        }
        let settings = Settings::read(&ours)?;
        ours.extend(settings.place());
        let key = Value::Object(ours).to_string();
        let mut open = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(backend) = open.get(&key) {
            return Ok(backend.clone());
        }
        let backend = Arc::new(Backend::open(settings)?);
        tokio::spawn(sweep_forever(backend.leases.clone()));
        open.insert(key, backend.clone());
        Ok(backend)
    }
}

impl Settings {
    /// The keys that say where leases are, with their defaults filled in.
    pub(super) fn place(&self) -> [(String, Value); 2] {
        let state = self.config.state_dir.as_ref().map(|it| it.to_string_lossy());
        [
            ("backend".to_owned(), self.config.provider.to_string().into()),
            ("stateDir".to_owned(), state.into()),
        ]
    }
}

impl Backend {
    fn open(settings: Settings) -> Answer<Self> {
        let config = &settings.config;
        let leases = config.runner()?.leases().clone();
        let mut access = config.access();
        let capabilities = leases.provider().capabilities();
        if !capabilities.routes && capabilities.egress_rules {
            access.allowed_hosts.push(model::host(config)?);
        }
        Ok(Self { gatekeeper: config.gatekeeper()?, settings, leases, access })
    }

    pub(super) async fn record(&self, id: &str) -> Answer<Option<LeaseRecord>> {
        Ok(self.leases.list(Query::Id(id.to_owned())).await?.pop())
    }
}

/// Paperclip forgets some stopped sandboxes, and an idle server makes no acquire that would sweep.
async fn sweep_forever(leases: Leases) {
    loop {
        tokio::time::sleep(SWEEP_EVERY).await;
        match leases.sweep().await {
            Ok(sweep) if sweep.is_clean() => {}
            Ok(_) => note("a sweep left something behind; `sandlease gc` says what"),
            Err(error) => note(format_args!("a sweep failed: {error}")),
        }
    }
}
