//! Makes a sandbox's network rules exactly one holder's.

use std::time::Duration;

use reqwest::Method;
use sandlease_sandbox_core::{Access, Result as CoreResult};
use serde::de::IgnoredAny;
use tokio::time::{Instant, sleep};

use super::{
    approvals, preflight,
    rules::{self, Plan},
};
use crate::{Chunk, ChunkStatus, Error, ErrorKind, Policy, PolicyState, Result, Sandbox};

const PROVIDER_RULE: &str = "_provider_";
const LOAD_TIME: Duration = Duration::from_secs(90);
const POLL_EVERY: Duration = Duration::from_secs(2);
const ROUNDS: usize = 3;

/// Returns once the sandbox has loaded a policy that allows the hosts of `access` and no others.
pub(super) async fn allow_only(remote: &Sandbox, access: &Access) -> CoreResult<()> {
    let mut effective = preflight::effective_policy(remote).await?;
    let is_closed = access.allowed_hosts.is_empty() && access.private_hosts.is_empty();
    let providers = remote.call(Method::GET, &["providers"]);
    let has_providers = !is_closed && !providers.json::<Vec<IgnoredAny>>().await?.is_empty();
    let choices: &[fn(u16) -> bool] = match has_providers {
        true => &[|port| matches!(port, 80 | 443), |_| true],
        false => &[|_| false],
    };
    for _ in 0..ROUNDS {
        let (mut state, mut policy) = current(remote).await?;
        if effective.other.is_empty() {
            // There was no policy yet for the providers' rules to join.
            effective = preflight::effective_policy(remote).await?;
        }
        let brought = effective.network.iter().filter(|(name, _)| name.starts_with(PROVIDER_RULE));
        let brought = brought.flat_map(|(_, rule)| rule.endpoints.clone()).collect();
        // The first version is the image's, so nothing has been approved.
        let approved = match state.revision.version {
            1 if is_closed => Vec::new(),
            _ => keep_approvals(remote, access).await?,
        };
        let plan = Plan { access, approved, brought };
        let mut wanted = choices.iter().map(|is_read| plan.rules(*is_read));
        if !wanted.clone().any(|wanted| rules::are_stored(&wanted, &policy.network)) {
            while let Some(rules) = wanted.next() {
                policy.network = rules;
                match remote.set_policy(&policy).await {
                    Err(error) if error.kind() == ErrorKind::Conflict && wanted.len() > 0 => {}
                    set => {
                        state = set?;
                        break;
                    }
                }
            }
        }
        let ours = state.revision.version;
        if until_loaded(remote, state).await? == ours {
            return Ok(());
        }
    }
    let message =
        format!("someone else keeps changing the policy of sandbox {}; try again", remote.name());
    Err(Error::new(ErrorKind::Conflict, message).into())
}

/// Gives the version that is in force.
pub(super) async fn until_loaded(remote: &Sandbox, state: PolicyState) -> Result<u64> {
    // The sandbox starts on the first, though gateways before 0.0.80 call it pending for ever.
    if state.revision.version == 1 {
        return Ok(1);
    }
    Ok(remote.wait_for_policy(state, LOAD_TIME).await?.revision.version)
}

/// A new sandbox reports its image's policy by itself, which may be after it is ready.
async fn current(remote: &Sandbox) -> Result<(PolicyState, Policy)> {
    let start = Instant::now();
    while start.elapsed() < LOAD_TIME {
        match remote.policy().await {
            Ok(mut state) => {
                if let Some(policy) = state.policy.take() {
                    return Ok((state, policy));
                }
            }
            // This tells a missing policy from a missing sandbox.
            Err(error) if error.kind() == ErrorKind::NotFound => drop(remote.get().await?),
            Err(error) => return Err(error),
        }
        sleep(POLL_EVERY).await;
    }
    let message = format!("sandbox {} reports no policy; use an image that has one", remote.name());
    Err(Error::new(ErrorKind::Failed, message))
}

/// Gives the approvals of hosts that stay open, and takes back the rest. Replacing the rules closes
/// their hosts, but they would still read as approved, and so could never be approved again.
async fn keep_approvals(remote: &Sandbox, access: &Access) -> Result<Vec<Chunk>> {
    let stays_open = |host: String| access.allowed_hosts.iter().any(|it| it.allows_text(&host));
    let mut kept = Vec::new();
    for chunk in remote.chunks().await?.into_iter().filter(|it| it.status == ChunkStatus::Approved)
    {
        if chunk.proposed_rule.endpoints.iter().flat_map(approvals::hosts).all(stays_open) {
            kept.push(chunk);
        } else if let Err(error) = remote.undo(&chunk.id).await {
            tracing::warn!(sandbox = remote.name(), %error, "cannot undo an approval");
        }
    }
    kept.sort_by(|a, b| a.id.cmp(&b.id));
    Ok(kept)
}
