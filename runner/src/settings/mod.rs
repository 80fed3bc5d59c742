//! A run's settings as data.
//!
//! Each is declared once, and its field, key, flag, limit and setter come from there. The layers
//! are, weakest first: the defaults, a file, a resumed run's own settings, and the caller's.

mod bridge;
#[doc(hidden)]
mod file;
mod key;
#[doc(hidden)]
pub mod kinds;
mod layers;
mod run;
mod values;

pub use self::bridge::BridgeConfig;
pub(crate) use self::file::read_text;
#[doc(hidden)]
pub use self::file::{MAX_FILE_BYTES, Object, read_file};
pub use self::key::{Base, Key, Keyed, Rule};
#[doc(hidden)]
pub use self::key::{Parsed, key};
pub use self::layers::Stored;
pub(crate) use self::layers::withheld;
pub use self::run::Settings;
pub use self::values::{McpServers, Permissions, Provider, Trust};

/// The names that the declarations' types and defaults need.
#[doc(hidden)]
pub mod types {
    pub use std::collections::BTreeMap;
    pub use std::path::PathBuf;
    pub use std::time::Duration;

    pub use sandlease_gate::Prices;
    pub use sandlease_sandbox_core::{
        Command as SandboxCommand, HostRule, Identity, Limits, Reuse, Route, RunId, SecretString,
    };
    pub use serde_json::Value;

    pub use super::layers::Layers;
    pub use super::{BridgeConfig, McpServers, Permissions, Provider, Trust};
}
