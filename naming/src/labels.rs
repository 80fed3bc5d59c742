use std::collections::BTreeMap;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use crate::Identity;
use crate::error::{Error, ErrorKind, quote};

/// A sandbox's labels.
pub type Labels = BTreeMap<String, String>;

/// The key of the label that names a sandbox's owner.
pub const OWNER_LABEL: &str = "sandlease.owner";
const LEASE_LABEL: &str = "sandlease.lease";
const EXPIRES_LABEL: &str = "sandlease.expires";

const RESERVED_PREFIX: &str = "sandlease.";
const MAX_KEY_LEN: usize = 63;
const MAX_VALUE_LEN: usize = 253;

/// Checks one of the caller's own labels against the rules of every provider.
///
/// # Errors
/// Unless the key is 1 to 63 of `a-z0-9._-`, with a letter or digit at both ends
/// and not under `sandlease.`, and the value is at most 253 bytes with no control
/// character.
pub fn check_label(key: &str, value: &str) -> Result<(), Error> {
    let is_edge = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let well_formed = key.len() <= MAX_KEY_LEN
        && key.starts_with(is_edge)
        && key.ends_with(is_edge)
        && key.chars().all(|c| is_edge(c) || matches!(c, '.' | '_' | '-'));
    let message = if !well_formed {
        format!(
            "{} is not a label key; use 1 to {MAX_KEY_LEN} of a-z, 0-9, `.`, `_` and `-`, with a \
             letter or digit at both ends",
            quote(key)
        )
    } else if key.starts_with(RESERVED_PREFIX) {
        format!("the label key {key:?} is reserved; use one that is not under `{RESERVED_PREFIX}`")
    } else if let Some(fault) = value_fault(value) {
        format!("the value of the label {key:?} {fault}")
    } else {
        return Ok(());
    };
    Err(Error::new(ErrorKind::InvalidLabel, message))
}

/// Says why some provider would refuse `value`, without repeating it.
pub(crate) fn value_fault(value: &str) -> Option<String> {
    if value.len() > MAX_VALUE_LEN {
        return Some(format!("is {} bytes long; shorten it to {MAX_VALUE_LEN}", value.len()));
    }
    let control = value.chars().find(|c| c.is_control())?;
    Some(format!("has the control character {control:?}; remove it"))
}

/// Who owns a sandbox and until when, as written in its labels.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Ownership {
    /// The only party that may reuse or destroy the sandbox.
    pub owner: String,
    /// The lease that the sandbox was created for.
    pub lease: String,
    /// Whom the sandbox works for.
    pub identity: Identity,
    /// When its owner may destroy it, even with no record of the lease.
    pub expires_at: SystemTime,
}

impl Ownership {
    /// Ownership with an empty identity.
    pub fn new(owner: impl Into<String>, lease: impl Into<String>, expires_at: SystemTime) -> Self {
        Self { owner: owner.into(), lease: lease.into(), identity: Identity::default(), expires_at }
    }

    /// Gives three to nine labels, all under `sandlease.`.
    ///
    /// Values are written as they are: see [`Identity::check`]. The expiry is in
    /// whole Unix seconds, rounded up so that no sweep comes early.
    pub fn to_labels(&self) -> Labels {
        let since_epoch = self.expires_at.duration_since(UNIX_EPOCH).unwrap_or_default();
        let expires = since_epoch.as_nanos().div_ceil(1_000_000_000).to_string();
        let mut labels = Labels::from([
            (OWNER_LABEL.to_owned(), self.owner.clone()),
            (LEASE_LABEL.to_owned(), self.lease.clone()),
            (EXPIRES_LABEL.to_owned(), expires),
        ]);
        for (key, value) in identity_labels(&mut self.identity.clone()) {
            labels.extend(value.take().map(|value| (key.to_owned(), value)));
        }
        labels
    }

    /// Reads what [`to_labels`](Self::to_labels) wrote, ignoring other labels.
    ///
    /// `None` if the owner, lease or expiry is missing, empty or unreadable.
    /// Leave such a sandbox alone.
    pub fn from_labels(labels: &Labels) -> Option<Self> {
        let optional = |key| labels.get(key).cloned();
        let required = |key| optional(key).filter(|value| !value.is_empty());
        let expires = Duration::from_secs(required(EXPIRES_LABEL)?.parse().ok()?);
        let expires_at = UNIX_EPOCH.checked_add(expires)?;
        let mut ownership = Self::new(required(OWNER_LABEL)?, required(LEASE_LABEL)?, expires_at);
        for (key, value) in identity_labels(&mut ownership.identity) {
            *value = optional(key);
        }
        Some(ownership)
    }
}

fn identity_labels(identity: &mut Identity) -> [(&'static str, &mut Option<String>); 6] {
    [
        ("sandlease.company", &mut identity.company),
        ("sandlease.company-name", &mut identity.company_name),
        ("sandlease.agent", &mut identity.agent),
        ("sandlease.agent-name", &mut identity.agent_name),
        ("sandlease.issue", &mut identity.issue),
        ("sandlease.run", &mut identity.run),
    ]
}
