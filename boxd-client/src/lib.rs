#![doc = include_str!("../README.md")]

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

use self::endpoint::{CONNECT_TIME, Endpoint, USER_AGENT};
