//! Run Claude Code unattended in a leased sandbox, and trust the outcome.
//!
//! ```
//! use sandlease::{Config, runner::Workspace};
//!
//! // `Config::from_env()` gives one with your key, and finds Claude Code.
//! async fn mend(config: Config) -> Result<(), Box<dyn std::error::Error>> {
//!     let workspace = Workspace::folder("examples/sample")?;
//!     let task = config.task("Mend the failing test")?.with_workspace(workspace);
//!     let report = config.runner()?.start(task)?.finish().await?;
//!
//!     assert!(report.outcome.is_success());
//!     report.changes.write_diff(std::io::stdout())?;
//!     Ok(())
//! }
//! # use sandlease::{runner::Credential, testing::{Reply, ScriptedModel}};
//! # let (model, state) = (ScriptedModel::start([Reply::text("Ok.")])?, tempfile::tempdir()?);
//! # let mut config = Config::default().with_home(state.path());
//! # config.claude = Some(std::fs::canonicalize(".tools/claude/node_modules/.bin/claude")?);
//! # config.credential = Some(Credential::ApiKey("dummy".into()));
//! # config.base_url = Some(model.url());
//! # tokio::runtime::Runtime::new()?.block_on(mend(config))?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! Each module is a crate of its own, which you can depend on alone.
//!
//! | Feature | Adds |
//! |---|---|
//! | always | [`naming`], [`stream_json`], [`sandbox`] |
//! | `gate` | The proxy, grants and the callback bridge |
//! | `changes` | Workspaces, change sets and `apply` |
//! | `runner` | Agent runs |
//! | `paperclip` | The crate of that name: a worker, a board and a preset for the bridge |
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
#[cfg(feature = "testing")]
pub mod testing;

#[cfg(feature = "config")]
pub use config::{
    BoxdConfig, BridgeConfig, Config, DockerConfig, Finding, KubernetesConfig,
    PaperclipEnvironments, Provider, Services, ShoreGuardConfig, parse_size,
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
