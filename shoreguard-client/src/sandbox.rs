use std::collections::BTreeMap;
use std::time::Duration;

use futures::stream::BoxStream;
use reqwest::Method;
use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::check::{self, Env};
use crate::http::Call;
use crate::wire::open_enum;
use crate::{Error, ErrorKind, Gateway, Result};

/// The server itself gives up on an operation after about this long.
pub(crate) const OPERATION_TIME: Duration = Duration::from_secs(600);

/// A sandbox's labels: 20 at most, with keys of up to 63 characters and values of up to 253.
pub type Labels = BTreeMap<String, String>;

/// A sandbox's name on a gateway. Calls act on whichever sandbox has the name at the time.
#[derive(Clone, Debug)]
pub struct Sandbox {
    pub(crate) gateway: Gateway,
    name: String,
}

/// A sandbox as the server last saw it.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[non_exhaustive]
pub struct SandboxInfo {
    /// The gateway's id. A later sandbox of the same name has another.
    pub id: String,
    /// Its name.
    pub name: String,
    /// Its state.
    pub phase: Phase,
    /// Its image, if one was named.
    pub image: Option<String>,
    /// Whether it has a GPU.
    #[serde(default)]
    pub gpu: bool,
    /// Its labels. The server stores them just after the gateway has made the sandbox.
    #[serde(default)]
    pub labels: Labels,
    /// Its description, stored with the labels.
    pub description: Option<String>,
    /// When it was made, in milliseconds since 1970.
    #[serde(default)]
    pub created_at_ms: u64,
}

open_enum! {
    /// The state of a sandbox.
    Phase {
        /// Starting.
        Provisioning = "provisioning",
        /// Ready for commands.
        Ready = "ready",
        /// Broken, and still holding its name.
        Error = "error",
        /// On its way out.
        Deleting = "deleting",
    }
}

/// One line of a sandbox's log.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
#[non_exhaustive]
pub struct LogEntry {
    /// When it was written, in milliseconds since 1970.
    pub timestamp_ms: u64,
    /// Its level, such as `INFO`.
    pub level: String,
    /// Who wrote it: `sandbox` or `gateway`.
    pub source: String,
    /// Its text.
    pub message: String,
    /// Its structured fields.
    pub fields: BTreeMap<String, Value>,
}

/// What [`Gateway::create`] makes. It has no policy, since the server would drop it. It serialises
/// without its variables, which are secret.
#[derive(Clone, Debug, Default, Deserialize, Serialize, derive_setters::Setters)]
#[serde(default)]
#[setters(prefix = "with_", into, strip_option)]
#[must_use]
pub struct CreateSandbox {
    /// Sets the name.
    name: String,
    /// Starts from this image, named in 512 bytes at most.
    image: String,
    /// Asks for a GPU.
    #[setters(bool)]
    gpu: bool,
    #[setters(skip)]
    providers: Vec<String>,
    #[setters(skip)]
    presets: Vec<String>,
    #[setters(skip)]
    #[serde(rename = "environment", skip_serializing)]
    env: Env,
    /// Sets the labels.
    #[setters(into = false)]
    labels: Labels,
    /// Sets the description, of 1000 characters at most.
    description: Option<String>,
}

impl CreateSandbox {
    /// A sandbox of the gateway's default image. A name is 1 to 19 of `a-z0-9-`.
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), ..Self::default() }
    }

    /// Attaches a [credential provider](crate::CredentialProvider), of 20 at most.
    pub fn with_provider(mut self, name: impl Into<String>) -> Self {
        self.providers.push(name.into());
        self
    }

    /// Adds a preset's network rules, of 20 at most.
    pub fn with_preset(mut self, name: impl Into<String>) -> Self {
        self.presets.push(name.into());
        self
    }

    /// Sets a variable, of 100 at most, to one line of up to 8192 characters.
    pub fn with_env(mut self, key: impl Into<String>, value: impl Into<SecretString>) -> Self {
        self.env.insert(key.into(), value.into());
        self
    }

    pub(crate) fn check(&self) -> Result<()> {
        check::sandbox_name(&self.name)?;
        check::at_most("bytes in the image's name", self.image.len(), 512)?;
        check::at_most("providers", self.providers.len(), 20)?;
        check::at_most("presets", self.presets.len(), 20)?;
        let description = self.description.as_deref().unwrap_or_default();
        check::at_most("characters in the description", description.chars().count(), 1000)?;
        check::env(&self.env)?;
        check::labels(&self.labels)
    }
}

impl Gateway {
    /// The handle for a sandbox. It makes no request.
    pub fn sandbox(&self, name: impl Into<String>) -> Sandbox {
        Sandbox { gateway: self.clone(), name: name.into() }
    }

    /// All its sandboxes, fetched a thousand at a time. Filter by label on the stream: the server
    /// filters after paging, so its filter cannot tell where the list ends.
    pub fn sandboxes(&self) -> BoxStream<'static, Result<SandboxInfo>> {
        self.paged("sandboxes")
    }

    /// Starts to make a sandbox, and gives the id of the [operation](crate::Operation).
    ///
    /// # Errors
    /// `InvalidInput` for what is over a limit, and for a preset that the server does not have.
    pub async fn start_create(&self, new: &CreateSandbox) -> Result<String> {
        new.check()?;
        if !new.presets.is_empty() {
            let known = self.client.presets().await?;
            for preset in &new.presets {
                check::ensure(known.iter().any(|known| known.name == *preset), || {
                    format!("ShoreGuard has no preset {preset:?}; use one that it lists")
                })?;
            }
        }
        let mut body = json!(new);
        body["environment"] = new.env.iter().map(|(key, it)| (key, it.expose_secret())).collect();
        self.call(Method::POST, &["sandboxes"]).body(&body).start().await
    }

    /// Makes a sandbox and returns once it is ready.
    ///
    /// # Errors
    /// `Conflict` if the name is taken. `Failed` if the sandbox broke and `TimedOut` if it is
    /// still starting; in both cases it holds the name until it is deleted.
    pub async fn create(&self, new: &CreateSandbox) -> Result<SandboxInfo> {
        let id = self.start_create(new).await?;
        let operation = self.client.wait_for_operation(&id, OPERATION_TIME).await?;
        let made: SandboxInfo = operation.result(&format!("creating sandbox {}", new.name))?;
        if made.phase != Phase::Ready {
            return Err(not_ready(&new.name));
        }
        Ok(made)
    }
}

pub(crate) fn not_ready(name: &str) -> Error {
    let message = format!(
        "sandbox {name} did not become ready in time; if its image is slow to pull, raise \
         SHOREGUARD_SANDBOX_READY_TIMEOUT on the server"
    );
    Error::new(ErrorKind::TimedOut, message)
}

impl Sandbox {
    /// Its name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The sandbox as it is now.
    ///
    /// # Errors
    /// `NotFound` only if the gateway says that there is none.
    pub async fn get(&self) -> Result<SandboxInfo> {
        self.call(Method::GET, &[]).json().await
    }

    /// Replaces all its labels.
    ///
    /// # Errors
    /// `InvalidInput` for labels over the [limits](Labels).
    pub async fn set_labels(&self, labels: &Labels) -> Result<SandboxInfo> {
        self.mark(labels, None).await
    }

    pub(crate) async fn mark(&self, labels: &Labels, about: Option<&str>) -> Result<SandboxInfo> {
        check::labels(labels)?;
        let body = json!({"labels": labels, "description": about});
        self.call(Method::PATCH, &[]).body(&body).json().await
    }

    /// Deletes it. It may linger as [`Phase::Deleting`], without its labels.
    ///
    /// # Errors
    /// `NotFound` if it is gone already.
    pub async fn delete(&self) -> Result<()> {
        self.call(Method::DELETE, &[]).send().await.map(drop)
    }

    /// The last `lines` of its log.
    ///
    /// # Errors
    /// `InvalidInput` unless `lines` is from 1 to 10,000.
    pub async fn logs(&self, lines: usize) -> Result<Vec<LogEntry>> {
        check::at_most("lines", lines, 10_000)?;
        self.call(Method::GET, &["logs"]).query("lines", lines).json().await
    }

    pub(crate) fn call<'a>(&'a self, method: Method, path: &[&'a str]) -> Call<'a> {
        self.gateway.call(method, &["sandboxes", &self.name]).under(path)
    }
}
