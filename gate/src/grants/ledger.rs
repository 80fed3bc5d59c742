//! Grants, requests and the audit log as stored. A change and its entry share one transaction, and
//! what enforces a grant reads it from here, so nothing applies before it is logged.

use std::{
    collections::BTreeSet,
    fmt,
    time::{Duration, SystemTime},
};

use sandlease_sandbox_core::{
    Documents, Holder, HostRule, Place, Result, SandboxName, random_id, rfc3339,
};
use serde::{Deserialize, Serialize};

pub(super) const GRANT: &str = "grant";
pub(super) const REQUEST: &str = "request";
pub(super) const HOLDING: &str = "holding";
pub(super) const AUDIT: &str = "audit";

/// Whom a grant is for.
#[derive(Clone, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Scope {
    /// The run of this id.
    Run(String),
    /// Every holder of this key, as a [`LeaseRecord`](sandlease_sandbox_core::LeaseRecord) has it.
    Key(String),
}

impl Scope {
    pub(super) fn of(holder: &Holder) -> impl Iterator<Item = Self> {
        [Self::Run(holder.run.clone())].into_iter().chain(holder.key.clone().map(Self::Key))
    }

    /// Ends in a quote, so that it starts no other scope's.
    fn prefix(&self) -> String {
        serde_json::json!(self).to_string()
    }
}

impl fmt::Display for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Run(run) => write!(f, "run {run}"),
            Self::Key(key) => write!(f, "key {}", key.strip_prefix("key:").unwrap_or(key)),
        }
    }
}

/// A person's word that a host is open, for whom and until when.
#[derive(Clone, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Grant {
    /// The id to revoke it by.
    pub id: String,
    /// Whom it is for.
    pub scope: Scope,
    /// The host and port.
    pub host: HostRule,
    /// When it ends.
    #[serde(with = "rfc3339")]
    pub expires_at: SystemTime,
}

impl Grant {
    fn key(&self) -> String {
        format!("{}{}", self.scope.prefix(), self.host)
    }
}

/// One step in the audit log.
#[derive(Clone, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[non_exhaustive]
pub struct AuditEntry {
    /// Its place in the log.
    #[serde(default)]
    pub id: u64,
    /// When it happened.
    #[serde(with = "rfc3339")]
    pub at: SystemTime,
    /// What happened.
    pub action: AuditAction,
    /// The id of the request or the grant.
    pub subject: String,
    /// The host and port. Escape it for a terminal.
    pub host: String,
    /// The run that asked, or whom the grant is for.
    pub scope: Scope,
    /// A rejection's reason, or a grant's expiry.
    pub detail: String,
}

/// What an [`AuditEntry`] records.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum AuditAction {
    /// A sandbox asked for a host.
    Requested,
    /// A person approved that, and the service is being asked to agree.
    Forwarded,
    /// A person approved it.
    Approved,
    /// A person rejected it.
    Rejected,
    /// A grant was made or extended.
    Granted,
    /// A grant was taken back.
    Revoked,
}

/// A sandbox's request for one host.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub(super) struct Asked {
    pub(super) id: String,
    pub(super) hosts: Vec<String>,
    pub(super) holder: Holder,
    pub(super) hits: u64,
    pub(super) is_rejected: bool,
}

impl Asked {
    pub(super) fn save(&self, documents: &mut dyn Documents, sandbox_id: &str) -> Result<()> {
        documents.save(REQUEST, &format!("{sandbox_id}/{}", self.id), self)
    }

    pub(super) fn all(documents: &mut dyn Documents, sandbox_id: &str) -> Result<Vec<Self>> {
        documents.load_all(REQUEST, &format!("{sandbox_id}/"))
    }

    pub(super) fn log(
        &self,
        documents: &mut dyn Documents,
        action: AuditAction,
        detail: &str,
    ) -> Result<()> {
        let scope = Scope::Run(self.holder.run.clone());
        log(documents, action, &self.id, self.hosts.join(" "), scope, detail.to_owned())
    }

    pub(super) fn is_opened_by(&self, grant: &Grant) -> bool {
        self.hosts.iter().any(|host| grant.host.allows_text(host))
    }
}

/// A remote sandbox's holder and its own hosts, so that any process can work out the whole list.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub(super) struct Holding {
    pub(super) place: Place,
    pub(super) sandbox: SandboxName,
    pub(super) sandbox_id: String,
    pub(super) holder: Holder,
    pub(super) hosts: Vec<HostRule>,
    /// The whole list as the service last took it, unless a change is under way or failed.
    pub(super) applied: Option<Vec<HostRule>>,
}

impl Holding {
    /// The hosts that its sandbox should have now.
    pub(super) fn wanted(&self, documents: &mut dyn Documents) -> Result<Vec<HostRule>> {
        let granted = grants_of(documents, &self.holder)?.into_iter().map(|grant| grant.host);
        let all: BTreeSet<_> = self.hosts.iter().cloned().chain(granted).collect();
        Ok(all.into_iter().collect())
    }
}

fn log(
    documents: &mut dyn Documents,
    action: AuditAction,
    subject: &str,
    host: String,
    scope: Scope,
    detail: String,
) -> Result<()> {
    let (at, subject) = (SystemTime::now(), subject.to_owned());
    documents.log(AUDIT, &AuditEntry { id: 0, at, action, subject, host, scope, detail })
}

fn unexpired(documents: &mut dyn Documents, prefix: &str) -> Result<Vec<Grant>> {
    let (grants, now) = (documents.load_all::<Grant>(GRANT, prefix)?, SystemTime::now());
    let (live, expired): (Vec<_>, Vec<_>) = grants.into_iter().partition(|it| it.expires_at > now);
    expired.iter().try_for_each(|grant| documents.set(GRANT, &grant.key(), None))?;
    Ok(live)
}

pub(super) fn all_grants(documents: &mut dyn Documents) -> Result<Vec<Grant>> {
    unexpired(documents, "")
}

pub(super) fn grants_of(documents: &mut dyn Documents, holder: &Holder) -> Result<Vec<Grant>> {
    let each: Result<Vec<_>> =
        Scope::of(holder).map(|it| unexpired(documents, &it.prefix())).collect();
    Ok(each?.concat())
}

/// The one way in which a grant is made. There is one for each scope and host, so a repeat keeps
/// its id and only moves its end.
pub(super) fn grant(
    documents: &mut dyn Documents,
    scope: Scope,
    host: HostRule,
    life: Duration,
) -> Result<Grant> {
    // To the millisecond, as it is stored.
    let end = (SystemTime::now() + life).duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    let expires_at =
        SystemTime::UNIX_EPOCH + Duration::new(end.as_secs(), end.subsec_millis() * 1_000_000);
    let mut grant = Grant { id: random_id()?, scope, host, expires_at };
    if let Some(earlier) = documents.load::<Grant>(GRANT, &grant.key())? {
        grant.id = earlier.id;
    }
    let until = format!("until {}", humantime::format_rfc3339_seconds(grant.expires_at));
    log(
        documents,
        AuditAction::Granted,
        &grant.id,
        grant.host.to_string(),
        grant.scope.clone(),
        until,
    )?;
    documents.save(GRANT, &grant.key(), &grant).map(|()| grant)
}

pub(super) fn revoke(documents: &mut dyn Documents, grant: &Grant) -> Result<()> {
    log(
        documents,
        AuditAction::Revoked,
        &grant.id,
        grant.host.to_string(),
        grant.scope.clone(),
        String::new(),
    )?;
    documents.set(GRANT, &grant.key(), None)
}

/// Logs the decision and grants the request's hosts, unless they are granted already.
pub(super) fn approve(
    documents: &mut dyn Documents,
    sandbox_id: &str,
    mut asked: Asked,
    scope: &Scope,
    life: Duration,
) -> Result<Vec<Grant>> {
    let hosts: Vec<HostRule> =
        asked.hosts.iter().map(|host| host.parse()).collect::<Result<_>>()?;
    let mut standing = unexpired(documents, &scope.prefix())?;
    standing.retain(|grant| hosts.contains(&grant.host));
    if standing.len() == hosts.len() {
        return Ok(standing);
    }
    asked.is_rejected = false;
    asked.log(documents, AuditAction::Approved, "")?;
    asked.save(documents, sandbox_id)?;
    hosts.into_iter().map(|host| grant(documents, scope.clone(), host, life)).collect()
}

/// Revokes whatever opens the request's hosts, and with a reason marks it as rejected.
pub(super) fn deny(
    documents: &mut dyn Documents,
    sandbox_id: &str,
    mut asked: Asked,
    reason: Option<&str>,
) -> Result<()> {
    if let Some(reason) = reason.filter(|_| !asked.is_rejected) {
        asked.is_rejected = true;
        asked.log(documents, AuditAction::Rejected, reason)?;
        asked.save(documents, sandbox_id)?;
    }
    let grants = grants_of(documents, &asked.holder)?;
    grants.iter().filter(|grant| asked.is_opened_by(grant)).try_for_each(|it| revoke(documents, it))
}
