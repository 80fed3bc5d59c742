use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use sandlease_naming::{Identity, Labels, check_label};

use crate::{Access, Error, LeaseId, Result, Spec};

const MAX_KEY_BYTES: usize = 1024;
/// ShoreGuard holds 20 labels, and some are ours.
const MAX_LABELS: usize = 12;
const MIN_TTL: Duration = Duration::from_secs(1);

/// Which later acquires get the same sandbox back.
#[derive(Clone, Debug, Default, Eq, PartialEq)]
#[non_exhaustive]
pub enum Reuse {
    /// None: the sandbox is destroyed on release.
    #[default]
    PerRun,
    /// Those for the same company and agent.
    PerAgent,
    /// Those for the same company, agent and issue.
    PerIssue,
    /// Those with the same key, of up to 1,024 bytes.
    Key(String),
}

/// What to [`acquire`](crate::Leases::acquire). The default is a fresh sandbox with no network.
#[derive(Clone, Debug, Default, derive_setters::Setters)]
#[setters(prefix = "with_", strip_option)]
#[non_exhaustive]
pub struct LeaseRequest {
    /// What the sandbox is made of.
    pub spec: Spec,
    /// What this holder lets it reach.
    pub access: Access,
    /// Whom it works for. One run id never gets two sandboxes.
    pub identity: Identity,
    /// Whether it is parked on release, and for whom.
    pub reuse: Reuse,
    /// Up to 12 labels of the caller's own.
    #[setters(skip)]
    pub labels: Labels,
    /// How long to wait for a key that is held, in place of failing at once.
    pub wait: Duration,
    /// When the sandbox must be gone, held or not, with all that is in it, unless a later holder
    /// reuses it first and brings an expiry of its own or none.
    #[setters(rename = "with_expiry")]
    pub expires_at: Option<SystemTime>,
    /// The folder on this machine that the workspace will be a copy of. A provider that shows the
    /// host's toolchains picks the versions that this folder gets.
    #[setters(skip)]
    pub source: Option<PathBuf>,
    /// The [snapshot](crate::Leases::snapshot) that a new sandbox is a fork of. If that is gone by
    /// then, the sandbox is an ordinary one: see [`LeaseRecord::fork_of`](crate::LeaseRecord::fork_of).
    pub fork_of: Option<LeaseId>,
}

impl LeaseRequest {
    /// Adds a label.
    #[must_use]
    pub fn with_label(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.labels.insert(key.into(), value.into());
        self
    }

    /// Refuses now what an acquire at that time would, whatever the provider.
    ///
    /// # Errors
    /// `InvalidInput` for a bad id, label or expiry.
    pub fn check(&self, now: SystemTime) -> Result<()> {
        self.identity.check()?;
        if self.labels.len() > MAX_LABELS {
            return Err(Error::invalid(format!("a lease takes at most {MAX_LABELS} labels")));
        }
        self.labels.iter().try_for_each(|(key, value)| check_label(key, value))?;
        match self.expires_at.map(|end| end.duration_since(now).unwrap_or_default()) {
            Some(ttl) if ttl < MIN_TTL => {
                Err(Error::invalid("the expiry is under a second away, or past; give a later one"))
            }
            Some(ttl) if ttl > super::MAX_TTL => {
                Err(Error::invalid("the expiry is over ten years away; leave it out"))
            }
            _ => Ok(()),
        }
    }

    /// The key as stored. Each kind has its own prefix, so that no two kinds share a sandbox.
    pub(crate) fn key(&self) -> Result<Option<String>> {
        let Identity { company, agent, issue, .. } = &self.identity;
        let escape = |id: &Option<String>| {
            id.as_deref().unwrap_or_default().replace('%', "%25").replace('/', "%2F")
        };
        let needs = |id| Error::invalid(format!("reuse per {id} needs an {id} id; give one"));
        let scope = format!("{}/{}", escape(company), escape(agent));
        match &self.reuse {
            Reuse::PerRun => Ok(None),
            Reuse::PerAgent if agent.is_none() => Err(needs("agent")),
            Reuse::PerAgent => Ok(Some(format!("agent:{scope}"))),
            Reuse::PerIssue if issue.is_none() => Err(needs("issue")),
            Reuse::PerIssue => Ok(Some(format!("issue:{scope}/{}", escape(issue)))),
            Reuse::Key(key) if key.is_empty() || key.len() > MAX_KEY_BYTES => {
                Err(Error::invalid(format!("a reuse key has from 1 to {MAX_KEY_BYTES} bytes")))
            }
            Reuse::Key(key) => Ok(Some(format!("key:{key}"))),
        }
    }
}
