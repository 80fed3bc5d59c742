//! A typed client for ShoreGuard 0.40, the control plane for NVIDIA OpenShell sandboxes.
//!
//! ```
//! use sandlease_shoreguard_client::{Client, ErrorKind, Phase};
//! # use wiremock::{Mock, MockServer, ResponseTemplate, matchers::path};
//!
//! # #[tokio::main]
//! # async fn main() -> sandlease_shoreguard_client::Result<()> {
//! # let server = MockServer::start().await;
//! # let body = serde_json::json!({"id": "1", "name": "build", "phase": "ready"});
//! # let reply = ResponseTemplate::new(200).set_body_json(body);
//! # Mock::given(path("/api/gateways/dev/sandboxes/build")).respond_with(reply).mount(&server).await;
//! # let url = server.uri();
//! let client = Client::builder(url, "sg_secret".into()).build()?;
//! let gateway = client.gateway("dev");
//! assert_eq!(gateway.sandbox("build").get().await?.phase, Phase::Ready);
//!
//! let error = gateway.sandbox("../other").delete().await.unwrap_err();
//! assert_eq!(error.kind(), ErrorKind::InvalidInput);
//! # Ok(())
//! # }
//! ```
//!
//! A [`Client`] speaks for the server, a [`Gateway`] for one of its gateways and a [`Sandbox`]
//! for one name on it. With the `provider` feature, `ShoreGuardProvider` makes a gateway a back
//! end for sandlease's leases.
//!
//! # Errors, retries and cancelling
//!
//! Any call can fail with the [kinds](ErrorKind) that concern the key, the gateway and the
//! connection; a call's own docs name only what it adds. Reads, and writes that carry an
//! idempotency key, are repeated after a transient failure. Other writes are repeated only when
//! they certainly had no effect: no connection was made, or the answer was 429.
//!
//! A write whose future is dropped, or that fails with [`ErrorKind::Unavailable`], may have taken
//! effect. Unknown fields are ignored, and unknown states are kept as text. A reply may be 32 MiB
//! at most.
#![cfg_attr(doctest, doc = include_str!("../README.md"))]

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
