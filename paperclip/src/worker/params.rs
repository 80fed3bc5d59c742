//! The parameters of Paperclip's calls. It adds fields freely, so unknown ones are ignored.

use std::collections::BTreeMap;
use std::time::SystemTime;

use sandlease_sandbox_core::rfc3339;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::wire::{Answer, Fault};

pub(super) type Variables = BTreeMap<String, String>;

/// The fields of every call. It has no `Debug`, since `config`, `env` and `stdin` hold secrets.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Params {
    pub(super) config: Map<String, Value>,
    pub(super) company_id: Option<String>,
    pub(super) environment_id: Option<String>,
    pub(super) issue_id: Option<String>,
    pub(super) agent_id: Option<String>,
    pub(super) run_id: Option<String>,
    #[serde(deserialize_with = "rfc3339::optional::deserialize")]
    pub(super) requested_expires_at: Option<SystemTime>,
    provider_lease_id: Option<String>,
    lease_metadata: Value,
    lease: Value,
    /// What Paperclip's own methods must be called on behalf of.
    #[serde(skip)]
    pub(super) invocation: Option<String>,
    pub(super) command: String,
    pub(super) args: Option<Vec<String>>,
    pub(super) cwd: Option<String>,
    pub(super) env: Option<Variables>,
    pub(super) stdin: Option<String>,
    pub(super) timeout_ms: Option<f64>,
}

pub(super) fn read(params: Value, invocation: Option<&str>) -> Answer<Params> {
    // The parser's own message quotes the value, which may be a secret.
    let why =
        "a parameter has the wrong type or form; check that sandlease supports this Paperclip";
    let params = serde_json::from_value(params).map_err(|_| Fault::params(why))?;
    Ok(Params { invocation: invocation.map(str::to_owned), ..params })
}

impl Params {
    pub(super) fn lease_id(&self) -> Answer<&str> {
        let id = self.provider_lease_id.as_deref().or(self.lease["providerLeaseId"].as_str());
        id.ok_or_else(|| Fault::params("there is no providerLeaseId; acquire a lease first"))
    }

    /// Whether this acquire is the Test of a saved environment, which calls no probe.
    pub(super) fn is_test(&self) -> bool {
        self.agent_id.is_none() && self.config.get("archiveOnRelease") == Some(&Value::Bool(true))
    }

    /// What the acquire said about the lease.
    pub(super) fn metadata(&self) -> &Value {
        if self.lease_metadata.is_null() { &self.lease["metadata"] } else { &self.lease_metadata }
    }
}
