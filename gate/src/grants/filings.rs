//! Requests as they are put before people elsewhere. An answer often comes after the run has ended.

use std::time::{Duration, SystemTime};

use sandlease_sandbox_core::approvals::{Approvals, Decision, RequestStatus};
use sandlease_sandbox_core::{
    Documents, Holder, Identity, Labels, Query, Result, Sandbox, Table, random_id, rfc3339,
};
use serde::{Deserialize, Serialize};

use super::ledger::{self, Asked};
use super::{Gatekeeper, Reach, Scope};

/// By sandbox and request.
const FILINGS: Table<ApprovalTicket> = Table::new("filing");
const TTL: Duration = Duration::from_secs(7 * 24 * 3600);
/// For each run, so that an agent cannot bury people in them.
const MAX_FILINGS: usize = 20;

/// A request that is put before people in another system, such as an orchestrator's board. It is
/// stored before it is sent, so that after a lost reply it is found and not sent again. It lasts
/// seven days, whatever becomes of its sandbox.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
#[non_exhaustive]
pub struct ApprovalTicket {
    /// The request's id.
    pub request: String,
    /// The run that asked.
    pub run: String,
    /// Random, so that an agent cannot file a harmless-looking approval that passes for ours.
    pub mark: String,
    /// Its id in the other system, once known.
    pub approval: Option<String>,
    /// Whether the answer has been put in force.
    pub is_applied: bool,
    /// When it was rejected, if it was. Its issue's runs then do not ask again for 24 hours.
    #[serde(with = "rfc3339::optional")]
    pub rejected_at: Option<SystemTime>,
    /// The id of the sandbox that asked.
    pub sandbox_id: String,
    /// Each `host:port` that approving it opens. Escape them for a terminal or a page.
    pub hosts: Vec<String>,
    /// The program that asked, if the provider knows.
    pub program: Option<String>,
    /// What the provider finds worrying about it.
    pub warning: Option<String>,
    /// Who asked. An approval is for its issue if it has one, and otherwise for its run.
    pub holder: Option<Holder>,
    /// Whom that holder worked for.
    pub identity: Identity,
    /// Its lease's labels.
    pub labels: Labels,
    /// When it was stored.
    #[serde(with = "rfc3339::optional")]
    pub filed_at: Option<SystemTime>,
}

impl ApprovalTicket {
    fn key(&self) -> String {
        format!("{}/{}", self.sandbox_id, self.request)
    }

    fn is_old(&self) -> bool {
        self.filed_at.is_none_or(|at| at + TTL < SystemTime::now())
    }

    fn issue(&self) -> Option<&String> {
        self.holder.as_ref()?.issue.as_ref()
    }

    /// Whether it stands for `new` too: a later run on an issue asks for the same hosts again.
    fn covers(&self, new: &Self) -> bool {
        let is_same_need = self.issue().is_some()
            && (self.issue(), &self.hosts, &self.program)
                == (new.issue(), &new.hosts, &new.program);
        let is_refused =
            self.rejected_at.is_some_and(|at| at + Gatekeeper::DEFAULT_TTL > SystemTime::now());
        // A service keeps a request from run to run, and an answer was for one of them.
        (self.key() == new.key() && (self.run == new.run || !self.is_applied))
            || (is_same_need && (!self.is_applied || is_refused))
    }
}

#[expect(clippy::missing_errors_doc, reason = "the type has those of the store")]
impl Gatekeeper {
    /// The filings of the last seven days, decided or not.
    pub async fn filings(&self) -> Result<Vec<ApprovalTicket>> {
        let all = self.store.read(|it| FILINGS.scan(it, "")).await?;
        Ok(all.into_iter().filter(|filing| !filing.is_old()).collect())
    }

    /// Stores a filing, in place of any other for its request. One that was applied stays so.
    pub async fn save_filing(&self, mut filing: ApprovalTicket) -> Result<()> {
        let save = move |it: &mut dyn Documents| {
            let stored = FILINGS.get(it, &filing.key())?;
            if let Some(stored) = stored.filter(|stored| stored.mark == filing.mark) {
                filing.is_applied |= stored.is_applied;
                filing.rejected_at = filing.rejected_at.or(stored.rejected_at);
                filing.approval = filing.approval.or(stored.approval);
            }
            FILINGS.put(it, &filing.key(), &filing)
        };
        self.store.write(save).await
    }

    /// Stores a filing for each of the sandbox's pending requests that has none, up to 20 for a run.
    /// Gives the undecided ones that bear on it.
    ///
    /// # Errors
    /// As [`Approvals::requests`].
    pub async fn file(&self, sandbox: &Sandbox) -> Result<Vec<ApprovalTicket>> {
        let (requests, id) = (self.requests(sandbox).await?, sandbox.id.clone());
        let noted = self.store.read(move |it| Asked::all(it, &id)).await?;
        let (mut filings, mut open) = (self.filings().await?, Vec::new());
        for request in requests.into_iter().filter(|it| it.status == RequestStatus::Pending) {
            let Some(asked) = noted.iter().find(|it| it.id == request.id) else { continue };
            let run = asked.holder.run.clone();
            let records = self.store.select(Query::Run(run.clone())).await?;
            let record = records.into_iter().find(|it| it.sandbox == sandbox.name);
            let new = ApprovalTicket {
                request: request.id,
                run,
                mark: random_id()?,
                sandbox_id: sandbox.id.to_string(),
                hosts: request.hosts,
                program: request.program,
                warning: request.warning,
                holder: record.as_ref().map(|it| it.holder()),
                identity: record.as_ref().map(|it| it.identity.clone()).unwrap_or_default(),
                labels: record.map(|it| it.labels).unwrap_or_default(),
                filed_at: Some(SystemTime::now()),
                ..ApprovalTicket::default()
            };
            if let Some(earlier) = filings.iter().find(|it| it.covers(&new)) {
                open.extend(Some(earlier.clone()).filter(|it| !it.is_applied));
            } else if filings.iter().filter(|it| it.run == new.run).count() < MAX_FILINGS {
                self.store.write(remove_old).await?;
                self.save_filing(new.clone()).await?;
                filings.push(new.clone());
                open.push(new);
            }
        }
        Ok(open)
    }

    /// Puts an answer in force, once: a later revocation stands.
    ///
    /// # Errors
    /// As [`approve`](Self::approve) and [`Approvals::decide`].
    pub async fn answer(&self, filing: &ApprovalTicket, decision: &Decision) -> Result<()> {
        let key = filing.key();
        let stored = self.store.read(move |it| FILINGS.get(it, &key)).await?;
        let Some(mut filing) = stored.filter(|it| it.mark == filing.mark && !it.is_applied) else {
            return Ok(());
        };
        let id = filing.request.clone();
        let reach = if filing.issue().is_some() { Reach::Issue } else { Reach::Run };
        match (self.still_asking(&filing).await?, decision, filing.holder.clone()) {
            (Some(sandbox), Decision::Approve, _) => {
                self.approve(&sandbox, &id, reach, Self::DEFAULT_TTL).await?;
            }
            (Some(sandbox), ..) => self.decide(&sandbox, &id, decision).await?,
            (None, _, Some(holder)) => {
                let scope =
                    holder.issue.clone().map_or(Scope::Run(holder.run.clone()), Scope::Issue);
                let mut asked = Asked::new(id, filing.hosts.clone(), holder);
                asked.program = filing.program.clone();
                let decision = decision.clone();
                let record = move |it: &mut dyn Documents| {
                    let mut grants = Vec::new();
                    if let Decision::Approve = decision {
                        grants = ledger::approve(it, "", asked.clone(), &scope, Self::DEFAULT_TTL)?;
                    } else if let Decision::Reject { reason } = &decision {
                        ledger::deny(it, "", asked.clone(), Some(reason))?;
                    }
                    asked.remove(it, "").map(|()| grants)
                };
                self.enforce_new(&self.store.write(record).await?).await?;
            }
            (None, _, None) => {}
        }
        filing.is_applied = true;
        filing.rejected_at = matches!(decision, Decision::Reject { .. }).then(SystemTime::now);
        self.save_filing(filing).await
    }

    /// The filing's sandbox, if that still has the request for the same run.
    async fn still_asking(&self, filing: &ApprovalTicket) -> Result<Option<Sandbox>> {
        let id = filing.sandbox_id.clone();
        let asked = self.store.read(move |it| Asked::all(it, &id)).await?;
        if !asked.iter().any(|it| it.id == filing.request && it.holder.run == filing.run) {
            return Ok(None);
        }
        let mut records = self.store.select(Query::All).await?;
        records.retain(|it| it.place == self.inner.capabilities().place);
        let record = records.iter().find(|it| it.sandbox_id.as_deref() == Some(&filing.sandbox_id));
        let Some(record) = record else { return Ok(None) };
        Ok(self.inner.inspect(&record.sandbox).await?.filter(|it| it.id == filing.sandbox_id))
    }
}

fn remove_old(documents: &mut dyn Documents) -> Result<()> {
    let old = FILINGS.scan(documents, "")?.into_iter().filter(ApprovalTicket::is_old);
    old.into_iter().try_for_each(|filing| FILINGS.remove(documents, &filing.key()))
}
