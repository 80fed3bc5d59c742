#![doc = include_str!("README.md")]

#[cfg(feature = "config")]
mod config;
#[cfg(feature = "config")]
mod error;
#[cfg(all(doctest, feature = "boxd", feature = "shoreguard"))]
#[path = "../tests/doc/manual.rs"]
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
