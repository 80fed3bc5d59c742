//! Grants, requests and the audit log as stored. A change and its entry share one transaction, and
//! what enforces a grant reads it from here, so nothing applies before it is logged.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, SystemTime};

use sandlease_sandbox_core::{
    Documents, Holder, HostRule, Log, Place, Result, SandboxName, Table, random_id, rfc3339,
};
use serde::{Deserialize, Serialize};

/// By scope and host.
const GRANTS: Table<Grant> = Table::new("grant");
/// By sandbox and request.
const REQUESTS: Table<Asked> = Table::new("request");
/// By sandbox.
pub(super) const HOLDINGS: Table<Holding> = Table::new("holding");
pub(super) const AUDIT: Log<AuditEntry> = Log::new("audit");

/// Whom a grant is for.
#[derive(Clone, Debug, Deserialize, Eq, PartialEq, Serialize, derive_more::Display)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Scope {
    /// The run of this id.
    #[display("run {_0}")]
    Run(String),
    /// Every holder of this reuse key: as given to [`Reuse::Key`](sandlease_sandbox_core::Reuse),
    /// or as a [`LeaseRecord`](sandlease_sandbox_core::LeaseRecord) has it. A grant has the latter.
    #[display("key {}", _0.strip_prefix("key:").unwrap_or(_0))]
    Key(String),
    /// Every run on this issue, as a [`Holder`] has it.
    #[display("issue {_0}")]
    Issue(String),
}

impl Scope {
    /// The scopes whose grants a holder has.
    pub fn of(holder: &Holder) -> impl Iterator<Item = Self> + use<> {
        let Holder { run, key, issue, .. } = holder.clone();
        [Some(Self::Run(run)), key.map(Self::Key), issue.map(Self::Issue)].into_iter().flatten()
    }

    /// Ends in a quote, so that it starts no other scope's.
    fn prefix(&self) -> String {
        serde_json::json!(self).to_string()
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
    /// The only programs that it is for, where the service's request named one. Empty for all.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub programs: BTreeSet<String>,
    /// When it ends.
    #[serde(with = "rfc3339")]
    pub expires_at: SystemTime,
}

impl Grant {
    pub(super) fn is_for(&self, program: Option<&String>) -> bool {
        self.programs.is_empty() || program.is_some_and(|it| self.programs.contains(it))
    }

    fn key(&self) -> String {
        format!("{}{}", self.scope.prefix(), self.host)
    }

    fn log(&self, to: &mut dyn Documents, action: AuditAction, detail: String) -> Result<()> {
        let (at, subject) = (SystemTime::now(), self.id.clone());
        let (host, scope) = (self.host.to_string(), self.scope.clone());
        AUDIT.append(to, &AuditEntry { id: 0, at, action, subject, host, scope, detail })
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
    #[serde(default)]
    pub(super) program: Option<String>,
    pub(super) hits: u64,
    pub(super) is_rejected: bool,
}

impl Asked {
    pub(super) fn new(id: String, hosts: Vec<String>, holder: Holder) -> Self {
        Self { id, hosts, holder, program: None, hits: 0, is_rejected: false }
    }

    pub(super) fn save(&self, documents: &mut dyn Documents, sandbox_id: &str) -> Result<()> {
        REQUESTS.put(documents, &format!("{sandbox_id}/{}", self.id), self)
    }

    pub(super) fn remove(&self, documents: &mut dyn Documents, sandbox_id: &str) -> Result<()> {
        REQUESTS.remove(documents, &format!("{sandbox_id}/{}", self.id))
    }

    pub(super) fn all(documents: &dyn Documents, sandbox_id: &str) -> Result<Vec<Self>> {
        REQUESTS.scan(documents, &format!("{sandbox_id}/"))
    }

    pub(super) fn log(&self, to: &mut dyn Documents, action: AuditAction, why: &str) -> Result<()> {
        let scope = Scope::Run(self.holder.run.clone());
        let (at, subject) = (SystemTime::now(), self.id.clone());
        let (host, detail) = (self.hosts.join(" "), why.to_owned());
        AUDIT.append(to, &AuditEntry { id: 0, at, action, subject, host, scope, detail })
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
    #[serde(default)]
    pub(super) private_hosts: Vec<HostRule>,
    /// A released sandbox has no hosts, but its requests are still this holder's.
    #[serde(default)]
    pub(super) is_released: bool,
    /// The whole list as the service last took it, unless a change is under way or failed.
    pub(super) applied: Option<Vec<HostRule>>,
    #[serde(default)]
    pub(super) applied_programs: Programs,
}

type Programs = BTreeMap<HostRule, BTreeSet<String>>;
pub(super) type HostList = (Vec<HostRule>, Programs);

impl Holding {
    pub(super) fn wanted(&self, documents: &dyn Documents) -> Result<HostList> {
        let (grants, mut programs) = (grants_of(documents, &self.holder)?, Programs::new());
        let for_all = grants.iter().filter(|it| it.programs.is_empty()).map(|it| &it.host);
        let for_all: Vec<_> = for_all.chain(&self.hosts).chain(&self.private_hosts).collect();
        for Grant { host, programs: some, .. } in &grants {
            if !for_all.iter().any(|rule| *rule == host || rule.allows_text(&host.to_string())) {
                programs.entry(host.clone()).or_default().extend(some.iter().cloned());
            }
        }
        let all: BTreeSet<_> = self.hosts.iter().chain(grants.iter().map(|it| &it.host)).collect();
        Ok((all.into_iter().cloned().collect(), programs))
    }

    pub(super) fn has(&self, (hosts, programs): &HostList) -> bool {
        self.applied.as_ref() == Some(hosts) && self.applied_programs == *programs
    }
}

pub(super) fn unexpired(documents: &dyn Documents, prefix: &str) -> Result<Vec<Grant>> {
    let mut grants = GRANTS.scan(documents, prefix)?;
    grants.retain(|grant| grant.expires_at > SystemTime::now());
    Ok(grants)
}

pub(super) fn grants_of(documents: &dyn Documents, holder: &Holder) -> Result<Vec<Grant>> {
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
    program: Option<String>,
    ttl: Duration,
) -> Result<Grant> {
    // To the millisecond, as it is stored.
    let end = (SystemTime::now() + ttl).duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    let expires_at =
        SystemTime::UNIX_EPOCH + Duration::new(end.as_secs(), end.subsec_millis() * 1_000_000);
    let programs = program.into_iter().collect();
    let mut grant = Grant { id: random_id()?, scope, host, programs, expires_at };
    for earlier in GRANTS.scan(documents, "")? {
        if earlier.expires_at <= SystemTime::now() {
            GRANTS.remove(documents, &earlier.key())?;
        } else if earlier.key() == grant.key() {
            grant.id = earlier.id;
            match earlier.programs.is_empty() || grant.programs.is_empty() {
                true => grant.programs.clear(),
                false => grant.programs.extend(earlier.programs),
            }
        }
    }
    let until = format!("until {}", humantime::format_rfc3339_seconds(grant.expires_at));
    grant.log(documents, AuditAction::Granted, until)?;
    GRANTS.put(documents, &grant.key(), &grant).map(|()| grant)
}

pub(super) fn revoke(documents: &mut dyn Documents, grant: &Grant) -> Result<()> {
    grant.log(documents, AuditAction::Revoked, String::new())?;
    GRANTS.remove(documents, &grant.key())
}

/// Logs the decision and grants the request's hosts, unless they are granted already.
pub(super) fn approve(
    documents: &mut dyn Documents,
    sandbox_id: &str,
    mut asked: Asked,
    scope: &Scope,
    ttl: Duration,
) -> Result<Vec<Grant>> {
    let hosts: Vec<HostRule> =
        asked.hosts.iter().map(|host| host.parse()).collect::<Result<_>>()?;
    let mut standing = unexpired(documents, &scope.prefix())?;
    standing.retain(|grant| hosts.contains(&grant.host) && grant.is_for(asked.program.as_ref()));
    if standing.len() == hosts.len() {
        return Ok(standing);
    }
    asked.is_rejected = false;
    asked.log(documents, AuditAction::Approved, "")?;
    asked.save(documents, sandbox_id)?;
    let open = |host| grant(documents, scope.clone(), host, asked.program.clone(), ttl);
    hosts.into_iter().map(open).collect()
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
