//! One trait for sandbox providers, and leases that never leak a sandbox or hand one out twice.
//!
//! [`Leases`] states the flow, the guarantees and the assumptions.
//!
//! # Reuse a sandbox
//!
//! A key has one holder. Another caller fails at once, or waits with [`LeaseRequest::with_wait`].
//!
//! ```
//! use std::sync::Arc;
//!
//! use sandlease_sandbox_core::{
//!     Command, ErrorKind, LeaseRequest, Leases, MemoryProvider, MemoryStore, Reuse, Spec,
//! };
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> sandlease_sandbox_core::Result<()> {
//! let leases = Leases::new(Arc::new(MemoryProvider::new()), Arc::new(MemoryStore::new()?));
//! let request = LeaseRequest::default()
//!     .with_spec(Spec::default().unconfined())
//!     .with_reuse(Reuse::Key("nightly".into()));
//!
//! let lease = leases.acquire(request.clone()).await?;
//! lease.upload("notes.txt", "halfway").await?;
//! assert_eq!(leases.acquire(request.clone()).await.unwrap_err().kind(), ErrorKind::Busy);
//! lease.release().await?;
//!
//! let lease = leases.acquire(request).await?;
//! assert!(lease.origin().is_reused());
//! let notes = lease.output(Command::new("cat").arg("notes.txt")).await?;
//! assert_eq!(notes.stdout, b"halfway");
//! lease.release().await?;
//! # Ok(())
//! # }
//! ```
//!
//! # Tell how a command ended
//!
//! An exit code, a signal, a timeout and a lost connection are never confused.
//!
//! ```
//! # use std::sync::Arc;
//! # use sandlease_sandbox_core::*;
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<()> {
//! # let leases = Leases::new(Arc::new(MemoryProvider::new()), Arc::new(MemoryStore::new()?));
//! # let request = LeaseRequest::default().with_spec(Spec::default().unconfined());
//! let lease = leases.acquire(request).await?;
//! assert_eq!(lease.output(Command::shell("exit 3")).await?.ending, Ending::Exited(3));
//! let slow = Command::shell("sleep 60").timeout(std::time::Duration::from_millis(50));
//! assert_eq!(lease.output(slow).await?.ending, Ending::TimedOut);
//! assert_eq!(lease.release().await?, Disposition::Destroyed);
//! # Ok(())
//! # }
//! ```
//!
//! # Write a provider
//!
//! To write a provider, implement [`SandboxProvider`] and run the `conformance` suite. It comes
//! with the `testing` feature, as do `faults` and `MemoryProvider`. The `sqlite` feature adds
//! `SqliteStore`, whose leases outlive the process and are shared between processes. Everything
//! here runs on Tokio.
#![cfg_attr(doctest, doc = include_str!("../README.md"))]

mod access;
pub mod approvals;
#[cfg(feature = "testing")]
pub mod conformance;
pub mod durable;
mod error;
mod exec;
#[cfg(feature = "testing")]
pub mod faults;
#[cfg(unix)]
mod group;
mod guard;
mod host;
mod id;
mod lease;
mod limits;
#[cfg(all(unix, feature = "testing"))]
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
#[cfg(unix)]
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
#[cfg(all(unix, feature = "testing"))]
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

/// A task's result. Its panic goes on in the caller, since that is a bug and no outage.
/// Shared with our other crates.
#[doc(hidden)]
pub async fn joined<T>(task: tokio::task::JoinHandle<Result<T>>) -> Result<T> {
    task.await.unwrap_or_else(|error| match error.try_into_panic() {
        Ok(panic) => std::panic::resume_unwind(panic),
        Err(_) => Err(Error::new(ErrorKind::Unavailable, "the runtime is shutting down")),
    })
}
