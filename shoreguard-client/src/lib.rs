#![doc = include_str!("../README.md")]

mod approvals;
mod check;
mod client;
mod error;
mod exec;
mod gateway;
mod http;
mod operation;
mod policy;
#[cfg(feature = "provider")]
mod provider;
mod sandbox;
mod socket;
mod template;
mod webhook;
mod wire;

pub use approvals::{Approval, Chunk, ChunkStatus};
pub use client::{Client, ClientBuilder, Health, Role};
pub use error::{Error, ErrorKind, Result};
pub use exec::{Exec, ExecOutput, TerminalEvent, TerminalInput, TerminalOutput};
pub use gateway::{CredentialProvider, Gateway, GatewayInfo, GatewayStatus};
pub use operation::{Operation, OperationStatus};
pub use policy::{Binary, Endpoint, NetworkRule, Policy, PolicyState, Revision, RevisionStatus};
#[cfg(feature = "provider")]
pub use provider::ShoreGuardProvider;
pub use sandbox::{CreateSandbox, Labels, LogEntry, Phase, Sandbox, SandboxInfo};
pub use secrecy::{ExposeSecret, SecretString};
pub use socket::Event;
pub use template::Summary;
pub use webhook::{Delivery, Webhook};
