//! Run Claude Code unattended in a leased sandbox, and trust the outcome.
//!
//! Start from a [`Config`]. [`Config::from_env`] has your key, and finds Claude Code and your
//! toolchains. The examples here run with the real Claude Code and a scripted model.
//!
//! # Run an agent and apply its work
//!
//! The agent works on a copy. A check decides whether it succeeded, and nothing reaches your files
//! until you apply it.
//!
//! ```
//! use sandlease::runner::{ApplyOptions, Workspace};
//!
//! # use sandlease::testing::Reply;
//! # #[tokio::main]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let (config, project, _kept) = include!("../tests/doc/machine.rs")(vec![Reply::bash("echo hello > greeting"), Reply::text("Ok.")]);
//! let task = config.task("Write a greeting")?.with_workspace(Workspace::folder(&project)?);
//! let report = config.runner()?.start(task.with_check("test -s greeting"))?.finish().await?;
//! assert!(report.outcome.is_success());
//! assert!(!project.path().join("greeting").exists());
//!
//! report.changes.apply(ApplyOptions::new())?;
//! assert_eq!(std::fs::read_to_string(project.path().join("greeting"))?, "hello\n");
//! # Ok(())
//! # }
//! ```
//!
//! # Limit what it spends
//!
//! A budget spans runs and processes. An agent that fails is no `Err`: its report says why.
//!
//! ```
//! use sandlease::stream_json::FailureKind;
//!
//! # use sandlease::testing::Reply;
//! # #[tokio::main]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let (config, project, _kept) = include!("../tests/doc/machine.rs")(vec![Reply::bash("true"), Reply::text("Ok.")]);
//! let runner = config.runner()?;
//! runner.budgets().set("nightly", 0.0001, None).await?;
//! let report = runner.start(config.task("Tidy up")?.with_budget("nightly"))?.finish().await?;
//! assert_eq!(report.outcome.error_kind, Some(FailureKind::MaxBudget));
//! # Ok(())
//! # }
//! ```
//!
//! # Read a run later, and go on from it
//!
//! Any process that shares the state folder can read a run's record, or resume the run.
//!
//! ```
//! # use sandlease::testing::Reply;
//! # #[tokio::main]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let (config, project, _kept) = include!("../tests/doc/machine.rs")(vec![Reply::text("Part one."), Reply::text("Part two.")]);
//! let runner = config.runner()?;
//! runner.start(config.task("Begin")?.with_run_id("first"))?.finish().await?;
//! assert!(!runner.records().get("first")?.has_failed());
//!
//! let report = runner.start(config.task("Go on")?.with_resume("first"))?.finish().await?;
//! assert_eq!(report.outcome.summary.as_deref(), Some("Part two."));
//! assert_eq!(runner.records().list(None)?.runs.len(), 2);
//! # Ok(())
//! # }
//! ```
//!
//! # Run a command of your own in a sandbox
//!
//! A sandbox reaches no host but those that you allow.
//!
//! ```
//! use sandlease::sandbox::Command;
//!
//! # use sandlease::testing::Reply;
//! # #[tokio::main]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let (config, project, _kept) = include!("../tests/doc/machine.rs")(vec![]);
//! let config = config.with_json(r#"{"allowHosts": ["@cargo"]}"#)?;
//! let lease = config.runner()?.leases().acquire(config.lease_request()?).await?;
//! let refusal = lease.output(Command::shell("curl -s http://other.test")).await?.stdout;
//! assert!(String::from_utf8(refusal)?.contains("approval_pending"));
//! lease.release().await?;
//! # Ok(())
//! # }
//! ```
//!
//! # Choose a provider
//!
//! The same code runs on each. Turn on the provider's feature, and name it in the settings.
//! [`Config::with_provider`] takes one of your own.
//!
//! ```
//! use sandlease::{Config, Provider};
//!
//! let config = Config::default().with_json(r#"{"provider": "docker", "image": "rust:1"}"#)?;
//! assert_eq!(config.provider, Provider::Docker);
//! # Ok::<(), sandlease::Error>(())
//! ```
//!
//! # Features
//!
//! Each module is a crate of its own, which you can depend on alone.
//!
//! | Feature | Adds |
//! |---|---|
//! | always | [`naming`], [`stream_json`], [`sandbox`] |
//! | `gate` | The proxy, grants and the callback bridge |
//! | `changes` | Workspaces, change sets and `apply` |
//! | `runner` | Agent runs |
//! | `codex` | OpenAI's Codex as an agent |
//! | `paperclip` (default) | The crate of that name: a worker, a board and a preset for the bridge |
//! | `local` (default) | The bubblewrap provider |
//! | `config` (default) | `Config`, and leases in SQLite |
//! | `docker` | The Docker and Podman provider |
//! | `kubernetes` | The Kubernetes provider |
//! | `shoreguard` | The ShoreGuard client and provider |
//! | `boxd` | The boxd client and provider |
//! | `testing` | A scripted stand-in for the model API |

#[cfg(feature = "config")]
mod config;
#[cfg(feature = "config")]
mod error;
#[cfg(all(doctest, feature = "boxd", feature = "shoreguard"))]
mod manual;
#[cfg(feature = "testing")]
pub mod testing;

#[cfg(all(feature = "config", feature = "paperclip"))]
pub use config::PaperclipEnvironments;
#[cfg(feature = "config")]
pub use config::{
    BoxdConfig, BridgeConfig, Config, DockerConfig, Finding, KubernetesConfig, Provider, Services,
    ShoreGuardConfig,
};
#[cfg(feature = "config")]
pub use error::{Error, ErrorKind, Result};
#[cfg(feature = "boxd")]
pub use sandlease_boxd_client as boxd;
#[cfg(feature = "changes")]
pub use sandlease_changes as changes;
#[cfg(feature = "gate")]
pub use sandlease_gate as gate;
pub use sandlease_naming as naming;
#[cfg(feature = "paperclip")]
pub use sandlease_paperclip as paperclip;
#[cfg(feature = "runner")]
pub use sandlease_runner as runner;
pub use sandlease_sandbox_core as sandbox;
#[cfg(feature = "docker")]
pub use sandlease_sandbox_docker as docker;
#[cfg(feature = "kubernetes")]
pub use sandlease_sandbox_kubernetes as kubernetes;
#[cfg(feature = "local")]
pub use sandlease_sandbox_local as local;
#[cfg(feature = "shoreguard")]
pub use sandlease_shoreguard_client as shoreguard;
pub use sandlease_stream_json as stream_json;
