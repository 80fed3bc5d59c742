//! Tells a gateway that cannot work, with the cause, which the server does not pass on.

use reqwest::Method;
use sandlease_sandbox_core::{Error, ErrorKind, Result, Spec, remote};
use serde::Deserialize;

use crate::wire::Page;
use crate::{ErrorKind as Cause, Gateway, Policy, Sandbox, SandboxInfo};

type Version = [u32; 3];

/// Every call needs a `workspace_scope`, which ShoreGuard does not send.
const SCOPED: Version = [0, 1, 0];
/// `gpu` has another wire type than the one that ShoreGuard sends.
const GPU_CHANGED: Version = [0, 0, 69];
/// A provider whose type has no profile costs a sandbox all its credentials.
const PROFILES_NEEDED: Version = [0, 0, 103];
/// A build from source says 0.0.0, and is taken for the newest that works.
const NEWEST: Version = [0, 0, 111];
const GLOBAL_SOURCE: u32 = 2;

fn unsupported(message: String) -> Error {
    Error::new(ErrorKind::Unsupported, message).nothing_made()
}

fn too_new(gateway: &Gateway, evidence: &str) -> Error {
    unsupported(format!(
        "gateway {} {evidence}, and ShoreGuard cannot drive OpenShell 0.1.0 or later; use a \
         gateway of 0.0.111 or earlier",
        gateway.name()
    ))
}

/// For a call that no gateway before 0.1.0 refuses.
pub(super) fn look_up<T>(gateway: &Gateway, result: crate::Result<T>) -> Result<T> {
    result.map_err(|error| match error.kind() {
        Cause::InvalidInput if error.request_id().is_some() => {
            too_new(gateway, "refuses a plain look-up").with_source(error)
        }
        _ => error.into(),
    })
}

pub(super) async fn check(gateway: &Gateway, spec: &Spec) -> Result<()> {
    let said = gateway.info().await?.version.unwrap_or_default();
    let numbers =
        said.trim_start_matches('v').split(['.', '-', '+']).map_while(|it| it.parse().ok());
    let version = Version::try_from(numbers.take(3).collect::<Vec<_>>()).ok();
    let version = version.filter(|it| *it != [0; 3]).unwrap_or(NEWEST);
    if version >= SCOPED {
        return Err(too_new(gateway, &format!("runs OpenShell {said}")));
    }
    let first = gateway.call(Method::GET, &["sandboxes"]).query("limit", 1);
    let Page::<SandboxInfo> { items } = look_up(gateway, first.json().await)?;
    if spec.gpu && version >= GPU_CHANGED {
        let message = "ShoreGuard cannot ask OpenShell 0.0.69 or later for a GPU; leave `gpu` out";
        return Err(unsupported(message.to_owned()));
    }
    // A global policy shows only in a sandbox's settings. Another's sandbox may be on its way out.
    if let Some(other) = items.first()
        && let Err(error) = effective_policy(&gateway.sandbox(&other.name)).await
        && error.kind() == ErrorKind::Unsupported
    {
        return Err(error.nothing_made());
    }
    for name in spec.service_credentials.iter().filter(|_| version >= PROFILES_NEEDED) {
        check_provider(gateway, name).await?;
    }
    Ok(())
}

async fn check_provider(gateway: &Gateway, name: &str) -> Result<()> {
    // The create names one that is missing.
    let Some(provider) = remote::found(gateway.provider(name).await)? else { return Ok(()) };
    let kind = provider.kind.trim().to_ascii_lowercase();
    let profile = match kind.as_str() {
        "claude" | "claude_code" => "claude-code",
        "gh" => "github",
        "glab" => "gitlab",
        "gcp" => "google-cloud",
        "vertex" | "vertex-ai" | "google-vertex" | "gcp-vertex" => "google-vertex-ai",
        other => other,
    };
    let found = gateway.call(Method::GET, &["provider-profiles", profile]).send().await;
    remote::found(found)?.map(drop).ok_or_else(|| {
        unsupported(format!(
            "provider {name:?} has the type {kind:?}, for which the gateway has no profile, so it \
             would give the sandbox no credentials at all; make it again with a type that has one \
             (for Anthropic's key, type `claude`)"
        ))
    })
}

/// The policy that the sandbox is sent: its own, and any rules that its providers bring.
pub(super) async fn effective_policy(remote: &Sandbox) -> Result<Policy> {
    #[derive(Deserialize)]
    struct Config {
        policy: Option<Policy>,
        #[serde(default)]
        policy_source: u32,
    }
    let config: Config = remote.call(Method::GET, &["config"]).json().await?;
    if config.policy_source == GLOBAL_SOURCE {
        let message = "the gateway has a global policy, so a sandbox cannot have hosts of its own; \
                       use another gateway, or run `openshell policy delete --global`";
        return Err(Error::new(ErrorKind::Unsupported, message));
    }
    Ok(config.policy.unwrap_or_default())
}
