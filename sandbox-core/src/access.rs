use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::approvals::Approver;
use crate::{HostRule, ProxyConfig, Route};

/// What one holder lets a sandbox reach. The default is nothing.
///
/// It is applied at every acquire and never stored, so it is where secrets go.
#[derive(Clone, Default, derive_more::Debug, derive_setters::Setters)]
#[setters(prefix = "with_", generate = false)]
#[non_exhaustive]
#[must_use]
pub struct Access {
    /// The hosts that commands may connect to. Empty denies all.
    pub allowed_hosts: Vec<HostRule>,
    /// Allowed hosts whose names may lead to private addresses, though never to a cloud's metadata.
    pub private_hosts: Vec<HostRule>,
    /// For some of the allowed hosts, the only programs that were approved for them. It has an
    /// effect where the provider's [requests](crate::approvals::AccessRequest::program) name one.
    pub programs: BTreeMap<HostRule, BTreeSet<String>>,
    /// Hosts that neither a rule nor an approval opens, on any port.
    pub denied_hosts: Vec<HostRule>,
    /// Who is asked about any other host. With none, it is denied.
    #[debug("{}", approver.is_some())]
    pub approver: Option<Arc<dyn Approver>>,
    /// How long a connection to such a host waits for a decision. No answer means no.
    #[setters(generate)]
    pub approval_timeout: Duration,
    /// Upstreams that commands reach through the host.
    pub routes: Vec<Route>,
    /// How the host reaches all of these, where it is the one that connects.
    pub uplink: ProxyConfig,
}

impl Access {
    /// Lets commands connect to this host.
    pub fn with_host(mut self, rule: HostRule) -> Self {
        self.allowed_hosts.push(rule);
        self
    }

    /// Denies this host, whatever else allows it.
    pub fn with_denied_host(mut self, rule: HostRule) -> Self {
        self.denied_hosts.push(rule);
        self
    }

    /// Asks `approver` about unknown hosts, and waits up to `approval_timeout` for each answer.
    pub fn with_approver(mut self, approver: impl Approver, approval_timeout: Duration) -> Self {
        self.approver = Some(Arc::new(approver));
        self.with_approval_timeout(approval_timeout)
    }

    /// Adds a route.
    pub fn with_route(mut self, route: Route) -> Self {
        self.routes.push(route);
        self
    }
}

/// Who holds a sandbox, as far as grants care.
#[derive(Clone, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Holder {
    /// The run's id, or the lease's if the run has none.
    pub run: String,
    /// The lease's [key](crate::LeaseRecord::key), if it is reused.
    pub key: Option<String>,
    /// The issue that it works on, as `COMPANY/ISSUE` if it has a company.
    #[serde(default)]
    pub issue: Option<String>,
}

/// Open routes, or whatever else a holder keeps going. Dropping it closes them.
#[derive(Default, derive_more::Debug)]
#[debug("Attachment {{ env: {:?}, .. }}", env.keys())]
pub struct Attachment {
    env: BTreeMap<String, String>,
    _guard: Option<Box<dyn Send + Sync>>,
}

impl Attachment {
    /// An attachment whose routes stay open until `guard` is dropped.
    pub fn new(env: BTreeMap<String, String>, guard: impl Send + Sync + 'static) -> Self {
        Self { env, _guard: Some(Box::new(guard)) }
    }

    /// The variables that commands need in order to use the routes.
    pub fn env(&self) -> &BTreeMap<String, String> {
        &self.env
    }
}
