//! Makes a sandbox's network rules exactly one holder's.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use sandlease_sandbox_core::HostRule;
use tokio::time::{Instant, sleep};

use super::approvals;
use crate::{ChunkStatus, Error, ErrorKind, NetworkRule, Policy, PolicyState, Result, Sandbox};

const RULE: &str = "sandlease";
/// An empty list of programs would match none.
const ANY_PROGRAM: &str = "/**";
pub(super) const LOAD_TIME: Duration = Duration::from_secs(90);
const POLL_EVERY: Duration = Duration::from_secs(2);
const ROUNDS: usize = 3;

/// Returns once the sandbox has loaded a policy that allows `hosts` and nothing else.
pub(super) async fn allow_only(remote: &Sandbox, hosts: &[HostRule]) -> Result<()> {
    let wanted = rules(hosts);
    for _ in 0..ROUNDS {
        let (mut state, mut policy) = current(remote).await?;
        if policy.network != wanted {
            // The first version is the image's, so nothing has been approved.
            if state.revision.version > 1 {
                take_back_approvals(remote, hosts).await?;
            }
            policy.network.clone_from(&wanted);
            state = remote.set_policy(&policy).await?;
        }
        let ours = state.revision.version;
        if remote.wait_for_policy(state, LOAD_TIME).await?.revision.version == ours {
            return Ok(());
        }
    }
    let message =
        format!("someone else keeps changing the policy of sandbox {}; try again", remote.name());
    Err(Error::new(ErrorKind::Conflict, message))
}

fn rules(hosts: &[HostRule]) -> BTreeMap<String, NetworkRule> {
    if hosts.is_empty() {
        return BTreeMap::new();
    }
    let hosts: BTreeSet<_> = hosts.iter().collect();
    let rule = NetworkRule::new(RULE).with_binary(ANY_PROGRAM);
    let rule =
        hosts.iter().fold(rule, |rule, host| rule.with_endpoint(host.pattern(), host.port()));
    BTreeMap::from([(RULE.to_owned(), rule)])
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

/// Replacing the rules closes the other hosts, but their chunks would still read as approved, and
/// so could never be approved again.
async fn take_back_approvals(remote: &Sandbox, open: &[HostRule]) -> Result<()> {
    let stays_open = |host: String| open.iter().any(|rule| rule.allows_text(&host));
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
