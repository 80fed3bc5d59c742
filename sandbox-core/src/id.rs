use std::ffi::OsStr;

use serde::{Deserialize, Serialize};

use crate::{Error, ErrorKind, Result};

/// Text converts to any id, and an id reads as text. One kind of id never converts to another.
macro_rules! ids {
    ($($(#[$doc:meta])* $name:ident),*) => {$(
        $(#[$doc])*
        #[derive(Clone, Default, Deserialize, Eq, Hash, Ord, PartialEq, PartialOrd, Serialize)]
        #[derive(derive_more::Debug, derive_more::Display, derive_more::From, derive_more::Into)]
        #[derive(derive_more::AsRef, derive_more::Deref)]
        #[deref(forward)]
        #[as_ref(str, OsStr)]
        #[debug("{_0:?}")]
        #[from(String, &String, &str)]
        pub struct $name(String);

        impl $name {
            /// The id as text.
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl From<&Self> for $name {
            fn from(id: &Self) -> Self {
                id.clone()
            }
        }

        impl From<&$name> for String {
            fn from(id: &$name) -> Self {
                id.0.clone()
            }
        }

        ids!(@equals $name: str, &str, String);
    )*};
    (@equals $name:ident: $($text:ty),*) => {$(
        impl PartialEq<$text> for $name {
            fn eq(&self, text: &$text) -> bool {
                self.0 == *text
            }
        }

        impl PartialEq<$name> for $text {
            fn eq(&self, id: &$name) -> bool {
                id == self
            }
        }
    )*};
}

ids! {
    /// A lease's id, which stays the same across reuse.
    LeaseId,
    /// A run's id, under which its changes are saved.
    RunId,
    /// A provider's own id for a sandbox.
    SandboxId
}

/// A fresh id of 16 hex digits, fit for a label, a file name or a branch name.
///
/// # Errors
/// [`ErrorKind::Setup`] if the system has no source of random numbers.
pub fn random_id() -> Result<String> {
    let bits = getrandom::u64().map_err(|error| {
        Error::new(ErrorKind::Setup, format!("the system gave no random numbers: {error}"))
    })?;
    Ok(format!("{bits:016x}"))
}
