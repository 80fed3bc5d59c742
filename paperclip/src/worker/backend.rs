//! What an environment's settings open, and the sweeps of the places where its leases are.

use std::collections::{BTreeMap, HashMap};
use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use sandlease_gate::Gatekeeper;
use sandlease_runner::failure::FailureKind;
use sandlease_runner::{Runner, Settings as RunSettings};
use sandlease_sandbox_core::{LeaseRecord, LeaseRequest, Leases, Query, SecretString};
use serde_json::{Map, Value, json};

use super::Params;
use super::request::PROVIDER_LABEL;
use super::wire::{Answer, Fault, Host};
use crate::Board;

const SWEEP_EVERY: Duration = Duration::from_secs(600);

/// An environment's `config`, as Paperclip's form fills it in.
pub type Settings = Map<String, Value>;

/// Gives a meaning to the settings of Paperclip's environments.
#[expect(clippy::missing_errors_doc, reason = "any error, which Paperclip shows to people")]
pub trait Environments: Send + Sync + 'static {
    /// Only those that [`open`](Self::open) reads, as Paperclip adds others from call to call.
    /// For a lease that exists, its [`metadata`](Backend::metadata) says where it is.
    fn select(&self, all: &Settings, metadata: &Value) -> Settings;

    /// Checks settings, puts them in the form that Paperclip is to save, and gives warnings.
    fn validate(&self, all: &mut Settings) -> Result<Vec<String>, Box<dyn Error>>;

    /// Opens what selected settings describe.
    fn open(&self, selected: &Settings) -> Result<Backend, Box<dyn Error>>;
}

/// One environment's leases, and what they are given.
#[derive(Debug)]
pub struct Backend {
    /// Has its leases, and keeps the records of its runs.
    pub runner: Runner,
    /// Of these, a run has the cap, the budget and the prices.
    pub settings: RunSettings,
    /// Their grants.
    pub gatekeeper: Gatekeeper,
    /// What each acquire starts from. Any reuse but `PerRun` parks a sandbox at its release.
    pub request: LeaseRequest,
    /// Variables for every command.
    pub env: BTreeMap<String, SecretString>,
    /// The model API, for a command that names none.
    pub base_url: Option<String>,
    /// Headers for it, beside a command's own.
    pub custom_headers: Option<SecretString>,
    /// How long an acquire may take. Paperclip must wait longer, or it never records the lease.
    pub acquire_timeout: Duration,
    /// For a command with no limit of its own.
    pub command_timeout: Duration,
    /// The URL and token of the [`Board`](crate::Board) to file network requests on.
    pub board: Option<(String, Option<SecretString>)>,
    /// What names the store. It is saved with each lease, where anyone on Paperclip can read it.
    pub metadata: Settings,
}

impl Backend {
    pub(super) fn leases(&self) -> &Leases {
        self.runner.leases()
    }

    pub(super) async fn record(&self, id: &str) -> Answer<Option<LeaseRecord>> {
        Ok(self.leases().list(Query::Id(id.into())).await?.pop())
    }

    /// Paperclip's leases in its place.
    pub(super) async fn records(&self) -> Answer<Vec<LeaseRecord>> {
        let mut records = self.leases().list(Query::All).await?;
        let place = &self.leases().provider().capabilities().place;
        records.retain(|it| it.place == *place && it.labels.contains_key(PROVIDER_LABEL));
        Ok(records)
    }

    pub(super) fn board(&self, params: &Params) -> Answer<Option<Board>> {
        let given = self.board.as_ref().zip(params.company_id.as_ref());
        let board = given.map(|((url, token), company)| Board::new(url, token.as_ref(), company));
        board.transpose().map_err(|error| Fault::new(format!("boardUrl or boardToken: {error}")))
    }
}

pub(super) struct Backends {
    pub(super) environments: Box<dyn Environments>,
    /// The latest for each place that leases are in. An older one closes with its last lease.
    latest: Mutex<Latest>,
}

type Latest = HashMap<String, (Settings, Arc<Backend>)>;

impl Backends {
    pub(super) fn new(environments: impl Environments) -> Self {
        Self { environments: Box::new(environments), latest: Mutex::default() }
    }

    pub(super) fn of(&self, params: &Params) -> Answer<Arc<Backend>> {
        self.at(params, params.metadata())
    }

    fn at(&self, params: &Params, metadata: &Value) -> Answer<Arc<Backend>> {
        let settings = self.environments.select(&params.config, metadata);
        let mut latest = self.latest.lock();
        if let Some((_, backend)) = latest.values().find(|it| it.0 == settings) {
            return Ok(backend.clone());
        }
        let backend = Arc::new(self.open(&settings)?);
        let (leases, metadata) = (backend.leases(), &backend.metadata);
        let place = (&leases.provider().capabilities().place, leases.owner(), metadata);
        latest.insert(format!("{place:?}"), (settings, backend.clone()));
        Ok(backend)
    }

    /// Opens the environment's earlier places that still have leases. Paperclip keeps the list, as
    /// nothing else leads there after a restart.
    pub(super) async fn recall(&self, host: &Host, params: &Params, current: &Backend) {
        let mut state = json!({"scopeKind": "instance", "stateKey": params.environment_id});
        let invocation = params.invocation.as_deref();
        let Some(known) = host.ask("state.get", state.clone(), invocation).await else { return };
        let mut places = vec![json!(current.metadata)];
        for place in known.as_array().into_iter().flatten() {
            let is_empty =
                async || Ok::<_, Fault>(self.at(params, place)?.records().await?.is_empty());
            if !places.contains(place) && !is_empty().await.unwrap_or(false) {
                places.push(place.clone());
            }
        }
        state["value"] = places.into();
        host.ask("state.set", state, invocation).await;
    }

    pub(super) fn open(&self, settings: &Settings) -> Answer<Backend> {
        self.environments.open(settings).map_err(|error| Fault::new(error.to_string()))
    }

    /// One for each place that this worker has served.
    pub(super) fn all(&self) -> Vec<Arc<Backend>> {
        self.latest.lock().values().map(|it| it.1.clone()).collect()
    }

    pub(super) fn mark_failed(&self, run: &str, kind: FailureKind, message: &str) {
        self.all().iter().for_each(|it| it.runner.records().mark_failed(run, kind, message));
    }

    /// Paperclip forgets some stopped sandboxes, and an idle server makes no acquire to sweep.
    pub(super) async fn sweep_forever(self: Arc<Self>) {
        loop {
            tokio::time::sleep(SWEEP_EVERY).await;
            for backend in self.all() {
                match backend.runner.sweep().await {
                    Ok(sweep) if sweep.is_clean() => {}
                    Ok(_) => tracing::warn!("a sweep left something; `sandlease gc` says what"),
                    Err(error) => tracing::warn!(%error, "a sweep failed"),
                }
            }
        }
    }
}
