//! Requests for network access, and a person's decisions on them, alike on every provider.

use std::fmt;

use async_trait::async_trait;
use futures::future::BoxFuture;
use serde::{Deserialize, Serialize};

use crate::{Holder, Result, Sandbox, Target};

/// The hosts that a sandbox was denied, and the means to let it through. Get one from
/// [`Leases::approvals`](crate::Leases::approvals).
#[async_trait]
pub trait Approvals: fmt::Debug + Send + Sync {
    /// The sandbox's requests, decided or not. A host that is asked for again is there once.
    ///
    /// # Errors
    /// `NotFound` if the sandbox is gone, or if the provider could not be reached.
    async fn requests(&self, sandbox: &Sandbox) -> Result<Vec<AccessRequest>>;

    /// Puts a decision in force, and returns once the running sandbox feels it. Repeating a
    /// decision is harmless, and a later one replaces an earlier.
    ///
    /// # Errors
    /// `NotFound` if there is no such request. `Busy` if the service wants more approvers first.
    async fn decide(&self, sandbox: &Sandbox, request: &str, decision: &Decision) -> Result<()>;

    /// Has the service agree to an approval that the caller then puts in force, with
    /// [`set_egress`](crate::SandboxProvider::set_egress). With no `holder` it opens nothing.
    ///
    /// # Errors
    /// As [`decide`](Self::decide).
    async fn endorse(
        &self,
        sandbox: &Sandbox,
        request: &str,
        holder: Option<&Holder>,
    ) -> Result<()> {
        match holder {
            Some(_) => self.decide(sandbox, request, &Decision::Approve).await,
            None => Ok(()),
        }
    }

    /// Returns once all that was denied so far is among the [requests](Self::requests), for a
    /// service that reports them late.
    ///
    /// # Errors
    /// As `requests`.
    async fn flush(&self, sandbox: &Sandbox) -> Result<()> {
        let _ = sandbox;
        Ok(())
    }
}

/// A host that a sandbox tried to reach. Its texts are the agent's: escape them for a terminal.
#[derive(Clone, Debug, Eq, PartialEq, Serialize)]
#[non_exhaustive]
pub struct AccessRequest {
    /// The provider's id for it.
    pub id: String,
    /// Each `host:port` that approving it opens.
    pub hosts: Vec<String>,
    /// Whether it has been decided.
    pub status: RequestStatus,
    /// How often it was asked for.
    pub hits: u64,
    /// The program that asked, if the provider knows.
    pub program: Option<String>,
    /// What the provider finds worrying about it.
    pub warning: Option<String>,
}

impl AccessRequest {
    /// A pending request that was made once.
    pub fn new(id: impl Into<String>, hosts: Vec<String>) -> Self {
        let status = RequestStatus::Pending;
        Self { id: id.into(), hosts, status, hits: 1, program: None, warning: None }
    }
}

/// Whether a request has been decided.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize, strum::Display)]
#[strum(serialize_all = "snake_case")]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum RequestStatus {
    /// It waits for a person. Meanwhile the host is denied.
    Pending,
    /// The host is open.
    Approved,
    /// The host is denied.
    Rejected,
}

/// A person's word on a request.
#[derive(Clone, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub enum Decision {
    /// Open its hosts, until the sandbox's next holder.
    Approve,
    /// Deny them, taking back an approval if there was one.
    Reject {
        /// Why, for the record.
        reason: String,
    },
    /// Take back an approval, so that the request is pending again.
    Undo,
}

/// Decides on a host that no rule allows. It cannot open one that is denied or is not public.
///
/// A closure will do: `|target: Target| async move { Verdict::Deny }`.
#[async_trait]
pub trait Approver: Send + Sync + 'static {
    /// The future is dropped, and the host denied, once the holder's timeout has run out.
    async fn ask(&self, target: &Target) -> Verdict;
}

#[async_trait]
impl<A, F> Approver for A
where
    A: Fn(Target) -> F + Send + Sync + 'static,
    F: Future<Output = Verdict> + Send,
{
    async fn ask(&self, target: &Target) -> Verdict {
        self(target.clone()).await
    }
}

/// An [`Approver`]'s answer.
#[derive(derive_more::Debug)]
#[non_exhaustive]
pub enum Verdict {
    /// Yes.
    Allow,
    /// Yes, until this future resolves, which closes the connection.
    AllowUntil(#[debug(skip)] BoxFuture<'static, ()>),
    /// Not yet: the request of this id waits for a person.
    Pending(String),
    /// No.
    Deny,
}
