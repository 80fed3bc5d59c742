use std::collections::BTreeSet;
use std::time::Duration;

use sandlease_naming::NameRule;
use serde::{Deserialize, Serialize};

use crate::{Access, Error, ErrorKind, Limits, Result};

const MAX_RULES: usize = 1000;

/// What a sandbox is made of. A sandbox is reused only for an equal spec.
///
/// A spec is stored with its lease, so it holds no secret: see [`Access`].
#[derive(Clone, Debug, Default, Deserialize, Eq, PartialEq, Serialize, derive_setters::Setters)]
#[setters(prefix = "with_", strip_option)]
#[serde(default)]
#[non_exhaustive]
pub struct Spec {
    /// The image or snapshot to start from, if not the provider's default.
    #[setters(into)]
    pub image: Option<String>,
    /// The number of CPUs, if not the provider's default.
    pub cpus: Option<u32>,
    /// Its limits, on a provider that sets them [for each sandbox](Capabilities::spec_limits).
    #[serde(skip_serializing_if = "is_unlimited")]
    pub limits: Limits,
    /// Whether the sandbox needs a GPU.
    #[setters(bool)]
    pub gpu: bool,
    /// The names of credentials that the service keeps and gives the sandbox, such as OpenShell
    /// providers.
    pub service_credentials: BTreeSet<String>,
    /// Whether a provider may confine neither files nor network, as the in-memory one in a test.
    #[setters(bool, rename = "unconfined")]
    pub unconfined: bool,
    /// A name for what is installed in it before its first use. It means nothing to a provider.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[setters(skip)]
    pub preparation: Option<String>,
}

fn is_unlimited(limits: &Limits) -> bool {
    limits.names().next().is_none()
}

/// Where a provider keeps its sandboxes. Only that place can confirm a deletion.
#[derive(Clone, Debug, Default, Deserialize, Eq, Hash, PartialEq, Serialize)]
pub struct Place {
    /// The kind of provider, such as `local`.
    pub provider: String,
    /// What tells two providers of one kind apart: endpoint, gateway, org, region. No secrets.
    pub location: String,
}

impl Place {
    /// A place from its two parts.
    pub fn new(provider: impl Into<String>, location: impl Into<String>) -> Self {
        Self { provider: provider.into(), location: location.into() }
    }
}

impl std::fmt::Display for Place {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.location.as_str() {
            "" => f.write_str(&self.provider),
            location => write!(f, "{} ({location})", self.provider),
        }
    }
}

/// What a sandbox still had when it woke.
#[derive(Clone, Copy, Debug, Eq, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Persistence {
    /// The workspace and the home folder.
    Files,
    /// Files, memory and running processes.
    Processes,
}

/// What a provider can do and enforce. Start from [`Capabilities::new`] and set what holds.
#[derive(Clone, Debug, smart_default::SmartDefault)]
#[non_exhaustive]
pub struct Capabilities {
    /// Where its sandboxes live.
    pub place: Place,
    /// The names it accepts.
    #[default(NameRule::LOCAL)]
    pub name_rule: NameRule,
    /// Whether commands are kept from the host's files and from the network.
    pub confines: bool,
    /// How long after a create call that got no answer its sandbox may still appear.
    pub create_lag: Duration,
    /// The most that a parked sandbox keeps.
    #[default(Persistence::Files)]
    pub parking: Persistence,
    /// Whether it can change a sandbox's labels. If not, they stay those of its first holder.
    pub relabels: bool,
    /// Whether it makes [snapshots](crate::SandboxProvider::snapshot), and forks of them.
    pub forks: bool,
    /// Whether it honours [`Spec::image`].
    pub images: bool,
    /// The values of [`Spec::cpus`] that it honours.
    pub cpu_counts: Vec<u32>,
    /// The [names](Limits::names) of the [`Spec::limits`] that it honours.
    pub spec_limits: &'static [&'static str],
    /// Whether it honours [`Spec::gpu`].
    pub gpu: bool,
    /// Whether it honours [`Spec::service_credentials`].
    pub service_credentials: bool,
    /// Whether it can open the network to named hosts and no others.
    pub egress_rules: bool,
    /// Whether it decides on each connection as it is made, and so can apply deny rules, ask an
    /// [`Approver`](crate::approvals::Approver) and wait for the answer.
    pub asks: bool,
    /// Whether it honours [`Access::private_hosts`] though it does not [ask](Self::asks).
    pub private_hosts: bool,
    /// Whether it serves [routes](crate::Route), so that credentials stay on the host.
    pub routes: bool,
    /// If it ends sandboxes that pass a [limit](crate::Limits): which limits and by what means, in
    /// words.
    pub limits: Option<String>,
    /// The values of those limits, where they are fixed. The conformance suite passes them.
    pub limit_values: Limits,
}

impl Capabilities {
    /// A provider that can do nothing optional.
    pub fn new(place: Place, name_rule: NameRule) -> Self {
        Self { place, name_rule, ..Self::default() }
    }

    /// Refuses a spec that this provider cannot enforce.
    ///
    /// # Errors
    /// [`ErrorKind::Unsupported`], naming the setting.
    pub fn check_spec(&self, spec: &Spec) -> Result<()> {
        if !self.confines && !spec.unconfined {
            return Err(self.cannot("confine commands", "accept that with `Spec::unconfined`"));
        }
        if spec.image.is_some() && !self.images {
            return Err(self.cannot("start from an image", "leave the image out"));
        }
        if let Some(cpus) = spec.cpus.filter(|cpus| !self.cpu_counts.contains(cpus)) {
            let remedy = match self.cpu_counts.as_slice() {
                [] => "leave the CPU count out".to_owned(),
                counts => format!("ask for one of {counts:?}"),
            };
            return Err(self.cannot(&format!("give a sandbox {cpus} CPUs"), &remedy));
        }
        if let Some(name) = spec.limits.names().find(|name| !self.spec_limits.contains(name)) {
            return Err(self.cannot(&format!("limit a sandbox's {name}"), "leave that limit out"));
        }
        spec.limits.check().map_err(Error::nothing_made)?;
        if !spec.service_credentials.is_empty() && !self.service_credentials {
            return Err(self.cannot("give a sandbox credentials of its own", "leave them out"));
        }
        if spec.gpu && !self.gpu {
            return Err(self.cannot("give a sandbox a GPU", "leave the GPU out"));
        }
        Ok(())
    }

    /// Refuses egress rules or routes that this provider cannot enforce.
    ///
    /// # Errors
    /// [`ErrorKind::Unsupported`], naming the setting.
    pub fn check_access(&self, access: &Access) -> Result<()> {
        let waits = access.approver.is_some() || !access.approval_timeout.is_zero();
        Err(if !access.allowed_hosts.is_empty() && !self.egress_rules {
            self.cannot("open the network to named hosts", "allow no hosts")
        } else if !access.denied_hosts.is_empty() && !self.asks {
            self.cannot("apply deny rules", "allow only the hosts you want")
        } else if !access.private_hosts.is_empty() && !self.asks && !self.private_hosts {
            self.cannot("open a private address to a name", "forward its port")
        } else if access.private_hosts.iter().any(|rule| rule.pattern().starts_with('*')) {
            Error::invalid("a private host takes no wildcard; name each one")
        } else if waits && !self.asks {
            self.cannot(
                "hold a connection for a decision",
                "approve or grant hosts as the run goes",
            )
        } else if access.allowed_hosts.len().max(access.denied_hosts.len()) > MAX_RULES {
            Error::invalid(format!("a sandbox takes {MAX_RULES} host rules at most; use wildcards"))
        } else if !access.routes.is_empty() && !self.routes {
            self.no_routes()
        } else {
            return Ok(());
        })
    }

    pub(crate) fn no_routes(&self) -> Error {
        self.cannot("add credentials on the host", "leave the routes out")
    }

    pub(crate) fn no_forks(&self) -> Error {
        self.cannot("fork a sandbox", "set each one up by itself")
    }

    fn cannot(&self, what: &str, remedy: &str) -> Error {
        let provider = &self.place.provider;
        let message =
            format!("the {provider} provider cannot {what}; {remedy}, or use another provider");
        Error::new(ErrorKind::Unsupported, message).nothing_made()
    }
}
