use std::collections::BTreeMap;
use std::time::Duration;

use reqwest::Method;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use tokio::time::Instant;

use crate::wire::open_enum;
use crate::{Client, Error, ErrorKind, Result, Sandbox, Summary};

const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// What a sandbox may do. Whatever this client does not know survives a read and a write.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Policy {
    /// The network rules, by key. With none, every connection is denied.
    #[serde(default, rename = "network_policies")]
    pub network: BTreeMap<String, NetworkRule>,
    /// The other sections, such as `filesystem`, which cannot change while the sandbox lives.
    #[serde(flatten)]
    pub other: Map<String, Value>,
}

/// Lets some programs reach some hosts.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
#[non_exhaustive]
#[must_use]
pub struct NetworkRule {
    /// Its name.
    pub name: String,
    /// The hosts.
    pub endpoints: Vec<Endpoint>,
    /// The programs. With none, the rule allows nothing.
    pub binaries: Vec<Binary>,
    /// Any other fields.
    #[serde(flatten)]
    pub other: Map<String, Value>,
}

/// A host in a [`NetworkRule`].
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Endpoint {
    /// Its name, which may start with `*.`.
    pub host: String,
    /// Its port.
    pub port: u16,
    /// Any other fields, such as `ports`, `protocol` and `rules`.
    #[serde(flatten)]
    pub other: Map<String, Value>,
}

/// A program in a [`NetworkRule`].
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Binary {
    /// Its path, or a glob: `/**` is any program.
    pub path: String,
    /// Any other fields.
    #[serde(flatten)]
    pub other: Map<String, Value>,
}

impl NetworkRule {
    /// A rule that allows nothing until it has an endpoint and a binary.
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), ..Self::default() }
    }

    /// Adds a host.
    pub fn with_endpoint(mut self, host: impl Into<String>, port: u16) -> Self {
        self.endpoints.push(Endpoint { host: host.into(), port, other: Map::new() });
        self
    }

    /// Adds a program.
    pub fn with_binary(mut self, path: impl Into<String>) -> Self {
        self.binaries.push(Binary { path: path.into(), other: Map::new() });
        self
    }
}

/// A sandbox's newest policy, which it may not have loaded yet.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[non_exhaustive]
pub struct PolicyState {
    /// The version in force.
    #[serde(default)]
    pub active_version: u64,
    /// The newest version.
    pub revision: Revision,
    /// The newest version's content, once the sandbox has reported its image's policy.
    pub policy: Option<Policy>,
}

/// One version of a policy.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[non_exhaustive]
pub struct Revision {
    /// Its number.
    pub version: u64,
    /// Whether the sandbox has loaded it.
    pub status: RevisionStatus,
}

open_enum! {
    /// Whether a sandbox has loaded a version of its policy.
    RevisionStatus {
        /// Not yet.
        Pending = "pending",
        /// It is in force.
        Loaded = "loaded",
        /// The sandbox refused it, and keeps an earlier one.
        Failed = "failed",
        /// A later one took its place.
        Superseded = "superseded",
    }
}

impl Client {
    /// The server's presets: named sets of network rules.
    #[expect(clippy::missing_errors_doc, reason = "it adds none to those of any call")]
    pub async fn presets(&self) -> Result<Vec<Summary>> {
        self.call(Method::GET, &["api", "policies", "presets"]).json().await
    }
}

/// An edit reads and writes the whole policy, so two edits at once can lose one.
impl Sandbox {
    /// Its newest policy.
    ///
    /// # Errors
    /// `NotFound` if there is no such sandbox, or it has no policy yet.
    pub async fn policy(&self) -> Result<PolicyState> {
        self.call(Method::GET, &["policy"]).json().await
    }

    /// Replaces its policy. See [`wait_for_policy`](Self::wait_for_policy).
    ///
    /// # Errors
    /// `Pinned` if the policy is. `InvalidInput` if the gateway refuses it.
    pub async fn set_policy(&self, policy: &Policy) -> Result<PolicyState> {
        self.call(Method::PUT, &["policy"]).body(&json!(policy)).json().await
    }

    /// Waits until the newest policy is in force, starting from the `state` that a read or an
    /// edit gave. That is a later version than the one in `state` if someone else has made one.
    ///
    /// # Errors
    /// `Failed` if the sandbox refused it. `TimedOut` after `timeout`.
    pub async fn wait_for_policy(
        &self,
        mut state: PolicyState,
        timeout: Duration,
    ) -> Result<PolicyState> {
        let (start, mut pause) = (Instant::now(), FIRST_PAUSE);
        loop {
            let (kind, fault) = match state.revision.status {
                RevisionStatus::Loaded => return Ok(state),
                RevisionStatus::Failed => (ErrorKind::Failed, "refused"),
                _ if start.elapsed() >= timeout => (ErrorKind::TimedOut, "has still not loaded"),
                _ => {
                    tokio::time::sleep(pause).await;
                    pause = LONGEST_PAUSE.min(pause * 2);
                    state = self.policy().await?;
                    continue;
                }
            };
            let (name, version) = (self.name(), state.revision.version);
            let message =
                format!("sandbox {name} {fault} version {version} of its policy; see its log");
            return Err(Error::new(kind, message));
        }
    }
}
