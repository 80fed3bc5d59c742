//! A typed client for boxd, whose virtual machines suspend and resume with their processes.
//!
//! ```
//! use std::time::Duration;
//!
//! use sandlease_boxd_client::{Client, CreateMachine, Egress, Exec};
//!
//! # #[tokio::main]
//! # async fn main() -> sandlease_boxd_client::Result<()> {
//! # let server = sandlease_peers::Boxd::start(sandlease_peers::Mode::Current);
//! # let (url, key) = (server.url(), server.key());
//! let client = Client::builder(key.into()).with_url(url).build()?;
//! let request = CreateMachine::new("demo")
//!     .isolated()
//!     .with_egress(Egress::Blocked)
//!     .with_delete_after(Duration::from_secs(900));
//! let machine = client.machine(client.create(&request).await?.id);
//! machine.wait_until_ready(Duration::from_secs(90)).await?;
//!
//! let output = machine.output(&Exec::new(["tr", "a-z", "A-Z"]), b"hello").await?;
//! assert_eq!((output.exit_code, &output.stdout[..]), (0, &b"HELLO"[..]));
//! machine.delete().await?;
//! # Ok(())
//! # }
//! ```
//!
//! A [`Client`] speaks for an account in one region, and a [`Machine`] for one id or name there.
//! With the `provider` feature, `BoxdProvider` makes boxd a back end for sandlease's leases.
//!
//! The crate is tested against a server built on the stubs of boxd's Python SDK 0.3.5. It has not
//! been run against the service.
//!
//! # Errors, retries and cancelling
//!
//! Any call can fail with the [kinds](ErrorKind) that concern the key and the connection; a
//! call's own docs name only what it adds. A call that is safe to repeat is repeated after a
//! transient failure. Creating, rebooting and saving a snapshot are not.
//!
//! A write whose future is dropped, or that fails with [`ErrorKind::Unavailable`] or
//! [`ErrorKind::TimedOut`], may have taken effect. Unknown fields are ignored, and unknown states
//! are kept as text. One message may be 4 MiB on its way out and 64 MiB on its way in.
#![cfg_attr(doctest, doc = include_str!("../README.md"))]

mod account;
mod auth;
mod check;
mod client;
mod create;
mod endpoint;
mod error;
mod exec;
mod files;
mod machine;
#[cfg(feature = "provider")]
mod provider;
mod rpc;
mod snapshot;
mod wire;

pub use account::{Region, SecretScope, User};
pub use client::{Client, ClientBuilder};
pub use create::CreateMachine;
pub use error::{Error, ErrorKind, Result};
pub use exec::{Exec, ExecEvent, ExecEvents, ExecInput, ExecOutput};
pub use machine::{Egress, Labels, Machine, MachineInfo, State};
#[cfg(feature = "provider")]
pub use provider::BoxdProvider;
pub use secrecy::{ExposeSecret, SecretString};
pub use snapshot::{Snapshot, SnapshotStatus};
