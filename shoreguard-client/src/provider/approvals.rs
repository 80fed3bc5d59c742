//! Draft chunks as requests for access.

use async_trait::async_trait;
use sandlease_sandbox_core::{
    Error, ErrorKind, Result, Sandbox,
    approvals::{AccessRequest, Approvals, Decision, RequestStatus},
};

use super::{ShoreGuardProvider, egress::LOAD_TIME, find};
use crate::{Approval, Chunk, ChunkStatus, Endpoint};

#[async_trait]
impl Approvals for ShoreGuardProvider {
    async fn requests(&self, sandbox: &Sandbox) -> Result<Vec<AccessRequest>> {
        let (remote, _) = find(&self.gateway, sandbox).await?;
        Ok(remote.chunks().await?.into_iter().map(request).collect())
    }

    async fn decide(&self, sandbox: &Sandbox, request: &str, decision: &Decision) -> Result<()> {
        let (remote, _) = find(&self.gateway, sandbox).await?;
        let chunks = remote.chunks().await?;
        let chunk = chunks.iter().find(|chunk| chunk.id == request).ok_or_else(|| {
            let message = format!("sandbox {} has no such request; list them again", sandbox.name);
            Error::new(ErrorKind::NotFound, message)
        })?;
        match (decision, &chunk.status) {
            (Decision::Approve, ChunkStatus::Approved)
            | (Decision::Reject { .. }, ChunkStatus::Rejected) => {}
            (Decision::Undo, ChunkStatus::Approved) => drop(remote.undo(request).await?),
            (Decision::Approve, _) => {
                if let Approval::Voted { votes, needed } = remote.approve(request).await? {
                    let message = format!(
                        "the request has {votes} of the {needed} approvals it needs; \
                         have someone else approve it too"
                    );
                    return Err(Error::new(ErrorKind::Busy, message));
                }
            }
            // The gateway withdraws the rule of a chunk that was approved.
            (Decision::Reject { reason }, _) => remote.reject(request, reason).await?,
            _ => {}
        }
        remote.wait_for_policy(remote.policy().await?, LOAD_TIME).await?;
        Ok(())
    }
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
