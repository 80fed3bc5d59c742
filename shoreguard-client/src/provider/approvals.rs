//! Draft chunks as requests for access.

use std::time::Duration;

use async_trait::async_trait;
use reqwest::Method;
use sandlease_sandbox_core::approvals::{AccessRequest, Approvals, Decision, RequestStatus};
use sandlease_sandbox_core::{Error, ErrorKind, Holder, HostRule, Result, Sandbox};
use serde_json::Value;
use tokio::time::{Instant, sleep};

use super::{ShoreGuardProvider, egress, find};
use crate::{Approval, Chunk, ChunkStatus, Endpoint, LogEntry};

/// A sandbox sends its log twice a second, and its denials every ten seconds.
const LOG_TIME: Duration = Duration::from_millis(700);
const FLUSH_TIME: Duration = Duration::from_secs(12);
const LOG_LINES: usize = 2000;

impl ShoreGuardProvider {
    async fn chunk(&self, sandbox: &Sandbox, id: &str) -> Result<(crate::Sandbox, Chunk)> {
        let (remote, _) = find(&self.gateway, sandbox).await?;
        let chunk = remote.chunks().await?.into_iter().find(|chunk| chunk.id == id);
        let missing = || format!("sandbox {} has no such request; list them again", sandbox.name);
        Ok((remote, chunk.ok_or_else(|| Error::new(ErrorKind::NotFound, missing()))?))
    }
}

#[async_trait]
impl Approvals for ShoreGuardProvider {
    async fn requests(&self, sandbox: &Sandbox) -> Result<Vec<AccessRequest>> {
        let (remote, _) = find(&self.gateway, sandbox).await?;
        Ok(remote.chunks().await?.into_iter().map(request).collect())
    }

    async fn decide(&self, sandbox: &Sandbox, request: &str, decision: &Decision) -> Result<()> {
        let (remote, chunk) = self.chunk(sandbox, request).await?;
        match (decision, chunk.status) {
            (Decision::Approve, ChunkStatus::Approved)
            | (Decision::Reject { .. }, ChunkStatus::Rejected) => {}
            (Decision::Undo, ChunkStatus::Approved) => drop(remote.undo(request).await?),
            (Decision::Approve, _) => approve(&remote, request).await?,
            // The gateway withdraws the rule of a chunk that was approved.
            (Decision::Reject { reason }, _) => remote.reject(request, reason).await?,
            _ => {}
        }
        Ok(egress::until_loaded(&remote, remote.policy().await?).await.map(drop)?)
    }

    async fn endorse(
        &self,
        sandbox: &Sandbox,
        request: &str,
        holder: Option<&Holder>,
    ) -> Result<()> {
        let (remote, chunk) = self.chunk(sandbox, request).await?;
        if chunk.status == ChunkStatus::Approved {
            return Ok(());
        } else if holder.is_some() {
            make_way(&remote, &chunk).await?;
            return approve(&remote, request).await;
        }
        // The last vote would open the host on a sandbox that nobody holds.
        let workflow: Value = remote.call(Method::GET, &["approval-workflow"]).json().await?;
        if workflow["required_approvals"].is_null() {
            return Ok(());
        }
        let message = "this sandbox's approvals go to a vote; approve while a run holds it";
        Err(Error::new(ErrorKind::Busy, message))
    }

    async fn flush(&self, sandbox: &Sandbox) -> Result<()> {
        let remote = self.gateway.sandbox(sandbox.name.as_str());
        sleep(LOG_TIME).await;
        let (log, start) = (remote.logs(LOG_LINES).await?, Instant::now());
        let newest = log.iter().map(|entry| entry.timestamp_ms).max().unwrap_or_default();
        let is_recent =
            |it: &&LogEntry| Duration::from_millis(newest - it.timestamp_ms) < FLUSH_TIME;
        let mut denials: Vec<_> = log.iter().filter(is_recent).collect();
        if denials.len() >= LOG_LINES {
            // The log has dropped recent lines, and perhaps a denial.
            sleep(FLUSH_TIME).await;
        }
        denials.retain(|entry| entry.message.contains("] DENIED "));
        // Some never become requests, such as one for a metadata address.
        while !denials.is_empty() && start.elapsed() < FLUSH_TIME {
            let chunks = remote.chunks().await?;
            denials.retain(|entry| !chunks.iter().any(|chunk| reports(chunk, entry)));
            if !denials.is_empty() {
                sleep(Duration::from_secs(1)).await;
            }
        }
        Ok(())
    }
}

/// The log names a target as `-> host:port`, or as `-> GET http://host/path`.
fn reports(chunk: &Chunk, denial: &LogEntry) -> bool {
    let names = |Endpoint { host, .. }: &Endpoint| {
        [format!(" {host}:"), format!("//{host}:"), format!("//{host}/")]
            .iter()
            .any(|text| denial.message.contains(text))
    };
    let is_as_late = chunk.last_seen_ms.saturating_add(100) >= denial.timestamp_ms;
    is_as_late && chunk.proposed_rule.endpoints.iter().any(names)
}

/// The gateway refuses a rule for a host that one of ours names with other settings, as when a
/// second program asks. The caller writes ours anew straight after.
async fn make_way(remote: &crate::Sandbox, chunk: &Chunk) -> Result<()> {
    let Some(before) = remote.policy().await?.policy else { return Ok(()) };
    let asked: Vec<_> = chunk.proposed_rule.endpoints.iter().flat_map(hosts).collect();
    let is_in_the_way = |endpoint: &Endpoint| {
        let mut rules = hosts(endpoint).into_iter().filter_map(|it| HostRule::try_from(it).ok());
        rules.any(|rule| asked.iter().any(|host| rule.allows_text(host)))
    };
    let mut policy = before.clone();
    policy.network.retain(|_, rule| {
        rule.endpoints.retain(|endpoint| !is_in_the_way(endpoint));
        !rule.endpoints.is_empty()
    });
    if policy != before {
        remote.set_policy(&policy).await?;
    }
    Ok(())
}

/// Does not wait for the sandbox to load the rule.
async fn approve(remote: &crate::Sandbox, chunk: &str) -> Result<()> {
    let call = remote.call(Method::POST, &["approvals", chunk, "approve"]);
    let Approval::Voted { votes, needed } = call.json().await? else { return Ok(()) };
    let message = format!(
        "the request has {votes} of the {needed} approvals it needs; have someone else approve it too"
    );
    Err(Error::new(ErrorKind::Busy, message))
}

fn request(chunk: Chunk) -> AccessRequest {
    let hosts = chunk.proposed_rule.endpoints.iter().flat_map(hosts).collect();
    let mut request = AccessRequest::new(chunk.id, hosts);
    request.status = match chunk.status {
        ChunkStatus::Approved => RequestStatus::Approved,
        ChunkStatus::Rejected => RequestStatus::Rejected,
        ChunkStatus::Pending | ChunkStatus::Other(_) => RequestStatus::Pending,
    };
    request.hits = chunk.hit_count.max(1);
    request.program = Some(chunk.binary).filter(|text| !text.is_empty());
    request.warning = Some(chunk.security_notes).filter(|text| !text.is_empty());
    request
}

/// A list of `ports` takes the place of `port`.
pub(super) fn hosts(Endpoint { host, port, other }: &Endpoint) -> Vec<String> {
    match other.get("ports").and_then(|ports| ports.as_array()).filter(|ports| !ports.is_empty()) {
        Some(ports) => ports.iter().map(|port| format!("{host}:{port}")).collect(),
        None => vec![format!("{host}:{port}")],
    }
}
