//! Host rules as boxd's egress list.
//!
//! The list has no ports. Every rule has one, so refusing them would leave no way to allow a
//! host: a rule opens its host on every port. What the list cannot say at all is refused.

use std::collections::BTreeSet;
use std::time::Duration;

use sandlease_sandbox_core::{Error, ErrorKind, HostRule, Result};

use crate::{Egress, Machine, MachineInfo};

/// boxd answers before a change applies, and has no call that says when it has.
const APPLY_TIME: Duration = Duration::from_secs(1);

pub(super) fn of_rules(rules: &[HostRule]) -> Result<Egress> {
    let hosts: BTreeSet<_> = rules.iter().map(|rule| rule.pattern().to_owned()).collect();
    // `none` is boxd's word for blocking everything, and a colon marks an IPv6 address.
    if let Some(host) = hosts.iter().find(|host| *host == "none" || host.contains(':')) {
        let message = format!("boxd cannot allow the host {host}; use its full DNS name");
        return Err(Error::new(ErrorKind::Unsupported, message));
    }
    Ok(if hosts.is_empty() { Egress::Blocked } else { Egress::Only(hosts.into_iter().collect()) })
}

pub(super) async fn enforce(
    machine: &Machine,
    seen: &MachineInfo,
    wanted: &Egress,
) -> crate::Result<()> {
    if seen.egress != *wanted {
        machine.set_egress(wanted).await?;
        tokio::time::sleep(APPLY_TIME).await;
    }
    Ok(())
}
