//! Makes a sandbox's network rules exactly one holder's.

use std::time::Duration;

use reqwest::Method;
use sandlease_sandbox_core::{Access, Result as CoreResult};
use serde::de::IgnoredAny;
use tokio::time::{Instant, sleep};

use super::{approvals, preflight, rules};
use crate::{ChunkStatus, Error, ErrorKind, PolicyState, Result, Sandbox};

const PROVIDER_RULE: &str = "_provider_";
const LOAD_TIME: Duration = Duration::from_secs(90);
const POLL_EVERY: Duration = Duration::from_secs(2);
const ROUNDS: usize = 3;

/// Returns once the sandbox has loaded a policy that allows the hosts of `access` and no others.
pub(super) async fn allow_only(remote: &Sandbox, access: &Access) -> CoreResult<()> {
    for _ in 1..ROUNDS {
        match in_force(remote.clone(), submit(remote, access).await?).await {
            Err(error) if error.kind() == ErrorKind::Conflict => {}
            loaded => return Ok(loaded?),
        }
    }
    Ok(in_force(remote.clone(), submit(remote, access).await?).await?)
}

/// Stores that policy, unless it is stored already.
pub(super) async fn submit(remote: &Sandbox, access: &Access) -> CoreResult<PolicyState> {
    let mut effective = preflight::effective_policy(remote).await?;
    let mut state = current(remote).await?;
    let mut policy = state.policy.take().unwrap_or_default();
    if effective.other.is_empty() {
        // There was no policy yet for the providers' rules to join.
        effective = preflight::effective_policy(remote).await?;
    }
    let is_closed = access.allowed_hosts.is_empty() && access.private_hosts.is_empty();
    // The first version is the image's, so nothing has been approved.
    if state.revision.version > 1 {
        take_back_approvals(remote, access).await?;
    }
    let providers = remote.call(Method::GET, &["providers"]);
    let has_providers = !is_closed && !providers.json::<Vec<IgnoredAny>>().await?.is_empty();
    let brought = effective.network.into_iter().filter(|(name, _)| name.starts_with(PROVIDER_RULE));
    let brought: Vec<_> = brought.flat_map(|(_, rule)| rule.endpoints).collect();
    let plan = |is_read: fn(u16) -> bool| rules::plan(access, &brought, is_read);
    let (wanted, otherwise) = match has_providers {
        true => (plan(|port| matches!(port, 80 | 443)), Some(plan(|_| true))),
        false => (plan(|_| false), None),
    };
    if otherwise.iter().chain([&wanted]).any(|it| rules::are_stored(it, &policy.network)) {
        return Ok(state);
    }
    policy.network = wanted;
    state = match (remote.set_policy(&policy).await, otherwise) {
        (Err(error), Some(all_read)) if error.kind() == ErrorKind::Conflict => {
            policy.network = all_read;
            remote.set_policy(&policy).await?
        }
        (set, _) => set?,
    };
    if let Some(stored) = &state.policy
        && rules::keep_programs(&mut policy.network, &stored.network)
    {
        state = remote.set_policy(&policy).await?;
    }
    Ok(state)
}

pub(super) async fn in_force(remote: Sandbox, state: PolicyState) -> Result<()> {
    if state.revision.version == until_loaded(&remote, state).await? {
        return Ok(());
    }
    let message =
        format!("someone else is changing the policy of sandbox {}; try again", remote.name());
    Err(Error::new(ErrorKind::Conflict, message))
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
async fn current(remote: &Sandbox) -> Result<PolicyState> {
    let start = Instant::now();
    while start.elapsed() < LOAD_TIME {
        match remote.policy().await {
            Ok(PolicyState { policy: None, .. }) => {}
            Ok(state) => return Ok(state),
            // This tells a missing policy from a missing sandbox.
            Err(error) if error.kind() == ErrorKind::NotFound => drop(remote.get().await?),
            Err(error) => return Err(error),
        }
        sleep(POLL_EVERY).await;
    }
    let message = format!("sandbox {} reports no policy; use an image that has one", remote.name());
    Err(Error::new(ErrorKind::Failed, message))
}

/// Replacing the rules closes the other hosts, but their chunks would still read as approved, and
/// so could never be approved again.
async fn take_back_approvals(remote: &Sandbox, access: &Access) -> Result<()> {
    let stays_open = |host: String| access.allowed_hosts.iter().any(|it| it.allows_text(&host));
    for chunk in remote.chunks().await? {
        if chunk.status == ChunkStatus::Approved
            && !chunk.proposed_rule.endpoints.iter().flat_map(approvals::hosts).all(stays_open)
            && let Err(error) = remote.undo(&chunk.id).await
        {
            tracing::warn!(sandbox = remote.name(), %error, "cannot undo an approval");
        }
    }
    Ok(())
}
