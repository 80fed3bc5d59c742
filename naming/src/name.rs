use std::str::FromStr;

use derive_more::{AsRef, Display};
use serde::{Deserialize, Serialize};

use crate::error::{Error, ErrorKind, quote};

/// The length of a DNS label.
const MAX_LEN: usize = 63;

/// A sandbox's name: 1 to 63 of `a-z0-9-`, with no leading, trailing or doubled hyphen.
///
/// It is safe as a file name, a DNS label, a URL segment and a shell word.
#[derive(
    Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, AsRef, Display,
)]
#[as_ref(str)]
#[serde(try_from = "String")]
pub struct SandboxName(pub(crate) String);

impl SandboxName {
    /// The name as text.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

pub(crate) fn syntax_fault(text: &str) -> Option<&'static str> {
    if text.is_empty() {
        Some("it is empty")
    } else if !text.bytes().all(|b| matches!(b, b'a'..=b'z' | b'0'..=b'9' | b'-')) {
        Some("it has a character outside a-z, 0-9 and `-`")
    } else if text.split('-').any(str::is_empty) {
        Some("it has a leading, trailing or doubled hyphen")
    } else if text.len() > MAX_LEN {
        Some("it is too long")
    } else {
        None
    }
}

impl TryFrom<String> for SandboxName {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        let Some(fault) = syntax_fault(&text) else { return Ok(Self(text)) };
        let message = format!(
            "{} is not a sandbox name: {fault}; use 1 to {MAX_LEN} lower-case letters, digits \
             and single inner hyphens",
            quote(&text)
        );
        Err(Error::new(ErrorKind::InvalidName, message))
    }
}

impl FromStr for SandboxName {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        text.to_owned().try_into()
    }
}

/// The names that a provider accepts. Providers differ only in length.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct NameRule {
    max_len: usize,
}

impl NameRule {
    /// The local provider: 63 bytes.
    pub const LOCAL: Self = Self { max_len: MAX_LEN };
    /// ShoreGuard: 19 bytes, the limit of the gateway behind it.
    pub const SHOREGUARD: Self = Self { max_len: 19 };
    /// boxd: 43 bytes, so that host names built on the name stay DNS labels.
    pub const BOXD: Self = Self { max_len: 43 };

    /// The rule of another provider.
    ///
    /// # Errors
    /// Unless `max_len` is from 13 (the default prefix and the hash) to 63.
    pub fn with_max_len(max_len: usize) -> Result<Self, Error> {
        let min_len = crate::namer::SHORTEST_NAME;
        if (min_len..=MAX_LEN).contains(&max_len) {
            return Ok(Self { max_len });
        }
        let message = format!(
            "sandbox names cannot be limited to {max_len} bytes; choose {min_len} to {MAX_LEN}"
        );
        Err(Error::new(ErrorKind::InvalidRule, message))
    }

    /// The length of the longest name, in bytes.
    pub const fn max_len(&self) -> usize {
        self.max_len
    }
}
