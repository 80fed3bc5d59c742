//! A holder's hosts as OpenShell's network rules.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, Ipv4Addr},
};

use sandlease_sandbox_core::{Access, HostRule};
use serde_json::{Value, json};

use crate::{Chunk, Endpoint, NetworkRule};

pub(super) type Rules = BTreeMap<String, NetworkRule>;

const OPEN: &str = "sandlease";
const SHUT: &str = "sandlease_shut";
/// An empty list of programs would match none.
const ANY_PROGRAM: &str = "/**";
/// What the gateway itself takes for internal, as a first address and a prefix length.
const INTERNAL: [([u8; 4], u32); 13] = [
    ([0, 0, 0, 0], 8),
    ([10, 0, 0, 0], 8),
    ([100, 64, 0, 0], 10),
    ([127, 0, 0, 0], 8),
    ([169, 254, 0, 0], 16),
    ([172, 16, 0, 0], 12),
    ([192, 0, 0, 0], 24),
    ([192, 0, 2, 0], 24),
    ([192, 168, 0, 0], 16),
    ([198, 18, 0, 0], 15),
    ([198, 51, 100, 0], 24),
    ([203, 0, 113, 0], 24),
    ([224, 0, 0, 0], 3),
];

/// What a sandbox's rules are made from.
pub(super) struct Plan<'a> {
    pub(super) access: &'a Access,
    /// The requests that are approved and stay so.
    pub(super) approved: Vec<Chunk>,
    /// What its providers add to the policy, which no edit of ours removes.
    pub(super) brought: Vec<Endpoint>,
}

impl Plan<'_> {
    /// The gateway refuses a host that has a credential unless it may read the requests, and does
    /// not say which hosts those are. `is_read` picks them by port.
    pub(super) fn rules(&self, is_read: fn(u16) -> bool) -> Rules {
        let all: BTreeSet<_> =
            self.access.allowed_hosts.iter().chain(&self.access.private_hosts).collect();
        let wildcards: Vec<_> = all.iter().filter(|it| it.pattern().starts_with('*')).collect();
        let mut rules = Rules::new();
        let mut add = |name: &str, program: &str, endpoint: Endpoint| {
            let new = || NetworkRule::new(name).with_binary(program);
            rules.entry(name.to_owned()).or_insert_with(new).endpoints.push(endpoint);
        };
        // The gateway trusts a name that is spelled out to lead anywhere, unless it lists addresses.
        let public = json!(public_networks());
        for host in &all {
            let (name, text) = (host.pattern(), host.to_string());
            let is_private = self.access.private_hosts.contains(host);
            if !is_private && wildcards.iter().any(|it| it.allows_text(&text)) {
                continue;
            }
            // Two endpoints for one host must agree on how it is reached.
            let brought = self.brought.iter().find(|it| is(it, host));
            let finish = |mut endpoint: Endpoint| {
                let is_named = !name.starts_with(['*', '[']) && name.parse::<IpAddr>().is_err();
                if is_named && !is_private {
                    endpoint.other.insert("allowed_ips".into(), public.clone());
                }
                if is_read(host.port()) && !endpoint.other.contains_key("protocol") {
                    let read =
                        [("protocol", "rest"), ("access", "full"), ("enforcement", "enforce")];
                    endpoint.other.extend(read.map(|(key, value)| (key.into(), value.into())));
                    // npm asks for `@scope%2fname`.
                    endpoint.other.insert("allow_encoded_slash".into(), true.into());
                }
                brought.cloned().unwrap_or(endpoint)
            };
            // An approval is for the program that asked, as the gateway proposed it.
            let mut is_approved = false;
            for (number, chunk) in self.approved.iter().enumerate() {
                let NetworkRule { endpoints, binaries, .. } = &chunk.proposed_rule;
                let program = binaries.first().map_or(ANY_PROGRAM, |it| &it.path);
                for endpoint in endpoints.iter().filter(|it| is(it, host)) {
                    add(&format!("{OPEN}_approved_{number}"), program, finish(endpoint.clone()));
                    is_approved = true;
                }
            }
            if !is_approved {
                let other = [("ports".into(), json!([host.port()]))].into_iter().collect();
                add(
                    OPEN,
                    ANY_PROGRAM,
                    finish(Endpoint { host: name.into(), port: host.port(), other }),
                );
            }
        }
        // A deny rule wins over any other rule's permission.
        for endpoint in &self.brought {
            let text = format!("{}:{}", endpoint.host, endpoint.port);
            if !all.iter().any(|host| is(endpoint, host) || host.allows_text(&text)) {
                let mut endpoint = endpoint.clone();
                endpoint.other.insert(
                    "deny_rules".into(),
                    json!([{"method": "*", "path": "**", "command": ""}]),
                );
                add(SHUT, ANY_PROGRAM, endpoint);
            }
        }
        rules
    }
}

fn is(endpoint: &Endpoint, host: &HostRule) -> bool {
    super::approvals::hosts(endpoint).iter().any(|it| it.eq_ignore_ascii_case(&host.to_string()))
}

/// Whether `stored` is `wanted`, but for a key that the server does not read back.
pub(super) fn are_stored(wanted: &Rules, stored: &Rules) -> bool {
    let comparable = |rules: &Rules| {
        let mut rules = rules.clone();
        let endpoints = rules.values_mut().flat_map(|rule| &mut rule.endpoints);
        endpoints.for_each(|it| drop::<Option<Value>>(it.other.remove("allow_encoded_slash")));
        rules
    };
    comparable(wanted) == comparable(stored)
}

fn public_networks() -> Vec<String> {
    let (mut networks, mut next) = (vec!["2000::/3".to_owned()], 0);
    for (first, length) in INTERNAL {
        let first = u32::from_be_bytes(first);
        while next < first {
            let bits = next.trailing_zeros().min((first - next).ilog2());
            networks.push(format!("{}/{}", Ipv4Addr::from(next), 32 - bits));
            next += 1 << bits;
        }
        next = first.wrapping_add(1 << (32 - length));
    }
    networks
}
