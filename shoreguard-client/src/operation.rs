use std::time::Duration;

use reqwest::Method;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::time::Instant;

use crate::wire::{self, open_enum};
use crate::{Client, Error, ErrorKind, Result};

/// Under the idle timeout of common reverse proxies.
const LONG_POLL_SECONDS: u64 = 30;
const POLL_EVERY: Duration = Duration::from_secs(1);
/// How long a server may be away before we take it for more than a restart.
pub(crate) const RESTART_TIME: Duration = Duration::from_secs(90);

/// Work that the server does in the background: a create or a command.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[non_exhaustive]
pub struct Operation {
    /// Its id.
    pub id: String,
    /// Its state.
    pub status: OperationStatus,
    /// What it does: `sandbox` or `exec`.
    #[serde(default)]
    pub resource_type: String,
    /// How far it is, in percent.
    #[serde(default)]
    pub progress: f64,
    /// Why it failed.
    pub error: Option<String>,
    /// How it failed: `cancelled`, `timeout`, `orphaned` (by a restart) or `internal`.
    pub error_code: Option<String>,
    /// Private, so that cut output cannot be taken for whole.
    #[serde(skip_serializing)]
    result: Option<Value>,
}

open_enum! {
    /// The state of an operation.
    OperationStatus {
        /// Not started.
        Pending = "pending",
        /// At work.
        Running = "running",
        /// Asked to stop.
        Cancelling = "cancelling",
        /// Over. For a create this does not mean ready, nor for a command that it exited with 0.
        Succeeded = "succeeded",
        /// Failed, cancelled or orphaned.
        Failed = "failed",
    }
}

impl Operation {
    /// Whether it is over.
    pub fn is_finished(&self) -> bool {
        matches!(self.status, OperationStatus::Succeeded | OperationStatus::Failed)
    }

    pub(crate) fn result<T: DeserializeOwned>(&self, what: &str) -> Result<T> {
        let (id, status) = (&self.id, &self.status);
        if *status == OperationStatus::Succeeded {
            return wire::decode(self.result.clone().unwrap_or_default(), what);
        }
        let why = self.error.clone().unwrap_or_else(|| status.to_string());
        let kind = match self.error_code.as_deref() {
            _ if !self.is_finished() => ErrorKind::Conflict,
            Some("orphaned") => ErrorKind::Unavailable,
            Some("timeout") => ErrorKind::TimedOut,
            _ => ErrorKind::of_gateway_text(&why),
        };
        let message =
            format!("{what} did not succeed ({why}); see operation {id} and the gateway's log");
        Err(Error::new(kind, message))
    }
}

impl Client {
    /// An operation as it is now.
    ///
    /// # Errors
    /// `NotFound` if there is none of this id.
    pub async fn operation(&self, id: &str) -> Result<Operation> {
        Ok(self.tidy(self.call(Method::GET, &["api", "operations", id]).json().await?))
    }

    /// Long-polls until an operation is over, well or badly. It waits through a restart of the
    /// server, of up to 90 seconds. Cancelling leaves the operation running.
    ///
    /// # Errors
    /// `TimedOut` if it is still at work after `timeout`.
    pub async fn wait_for_operation(&self, id: &str, timeout: Duration) -> Result<Operation> {
        let (start, mut away_since) = (Instant::now(), None);
        loop {
            let asked = Instant::now();
            let wait =
                timeout.saturating_sub(start.elapsed()).as_secs().clamp(1, LONG_POLL_SECONDS);
            let call = self.call(Method::GET, &["api", "operations", id]).query("wait", wait);
            match call.held_for(Duration::from_secs(wait)).json::<Operation>().await {
                Ok(operation) if operation.is_finished() => return Ok(self.tidy(operation)),
                Ok(_) if start.elapsed() < timeout => away_since = None,
                Ok(_) => {
                    let message =
                        format!("operation {id} is not over after {timeout:?}; wait, or cancel it");
                    return Err(Error::new(ErrorKind::TimedOut, message));
                }
                Err(error) => {
                    let away = away_since.get_or_insert_with(Instant::now).elapsed();
                    if !error.is_transient() || away >= RESTART_TIME || start.elapsed() >= timeout {
                        return Err(error);
                    }
                }
            }
            // The server does not hold the answer back in a state that we do not know.
            tokio::time::sleep_until(asked + POLL_EVERY).await;
        }
    }

    /// Stops the server's work on an operation. A command's process goes on in the sandbox.
    ///
    /// # Errors
    /// `InvalidInput` if it is unknown or over.
    pub async fn cancel_operation(&self, id: &str) -> Result<Operation> {
        Ok(self.tidy(self.call(Method::POST, &["api", "operations", id, "cancel"]).json().await?))
    }

    fn tidy(&self, operation: Operation) -> Operation {
        Operation { error: operation.error.as_deref().map(|why| self.quote(why)), ..operation }
    }
}
