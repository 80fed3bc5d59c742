#![doc = include_str!("../README.md")]

mod access;
pub mod approvals;
#[cfg(feature = "testing")]
pub mod conformance;
pub mod durable;
mod error;
mod exec;
#[cfg(feature = "testing")]
pub mod faults;
mod group;
mod guard;
mod host;
mod id;
mod lease;
mod limits;
#[cfg(feature = "testing")]
mod memory;
mod provider;
pub mod remote;
#[doc(hidden)]
pub mod rfc3339;
mod route;
mod sandbox;
mod spec;
mod store;
mod uplink;
mod usage;

pub use access::{Access, Attachment, Holder};
pub use async_trait::async_trait;
pub use error::{Error, ErrorKind, Result};
pub use exec::{
    Captured, Command, Control, Driver, Ending, Execution, Input, Output, Process, Signal,
};
pub use group::ProcessGroup;
pub use guard::RouteGuard;
pub use host::{HostRule, Target};
pub use http;
pub use id::{LeaseId, RunId, SandboxId, random_id};
pub use lease::{
    Disposition, EgressHook, Lease, LeaseRecord, LeaseRequest, LeaseState, Leases, LeasesBuilder,
    Origin, Replacement, Reuse, Saver, Snapshot, Sweep, Swept,
};
pub use limits::{Exceeded, Limits};
#[cfg(feature = "testing")]
pub use memory::MemoryProvider;
pub use provider::SandboxProvider;
pub use route::{Bounds, Route};
pub use sandbox::{NewSandbox, Sandbox, Status};
pub use sandlease_naming::{Identity, Labels, NameRule, SandboxName};
pub use secrecy::SecretString;
pub use spec::{Capabilities, Persistence, Place, Spec};
#[cfg(feature = "sqlite")]
pub use store::SqliteStore;
pub use store::{
    Documents, LeaseStore, Log, MemoryStore, Query, RecordEdit, StoreLock, Table, Transaction,
};
pub use uplink::ProxyConfig;
pub use usage::describe_largest;

/// The first `most` items for a message, and how many more there are. Shared with our other crates.
#[doc(hidden)]
pub fn first_few(items: impl ExactSizeIterator<Item: ToString>, most: usize) -> Vec<String> {
    let more = (items.len() > most).then(|| format!("and {} more", items.len() - most));
    items.take(most).map(|it| it.to_string()).chain(more).collect()
}

/// A task's result. Its panic goes on in the caller, since that is a bug and no outage.
/// Shared with our other crates.
#[doc(hidden)]
pub async fn joined<T>(task: impl Future<Output = Result<T, tokio::task::JoinError>>) -> Result<T> {
    task.await.map_err(|error| match error.try_into_panic() {
        Ok(panic) => std::panic::resume_unwind(panic),
        Err(_) => Error::new(ErrorKind::Unavailable, "the runtime is shutting down"),
    })
}
