//! A holder's hosts as OpenShell's network rules.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr};

use sandlease_sandbox_core::{Access, HostRule};
use serde_json::{Map, Value, json};

use crate::{Endpoint, NetworkRule};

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

/// `brought` is what the sandbox's providers add to its policy, which no edit of ours removes.
///
/// The gateway refuses a host that has a credential unless it may read the requests, and does not
/// say which hosts those are. `is_read` picks them by port.
pub(super) fn plan(access: &Access, brought: &[Endpoint], is_read: fn(u16) -> bool) -> Rules {
    let Access { allowed_hosts, private_hosts, programs, .. } = access;
    let all: BTreeSet<_> = allowed_hosts.iter().chain(private_hosts).collect();
    let wildcards: Vec<_> = all.iter().filter(|it| it.pattern().starts_with('*')).collect();
    let (mut rules, public) = (Rules::new(), json!(public_networks()));
    let any_program = BTreeSet::from([ANY_PROGRAM.to_owned()]);
    let mut add = |name: &str, programs: &BTreeSet<String>, endpoint: Endpoint| {
        let new = || programs.iter().fold(NetworkRule::new(name), NetworkRule::with_binary);
        rules.entry(name.to_owned()).or_insert_with(new).endpoints.push(endpoint);
    };
    for (number, host) in all.iter().enumerate() {
        let (name, port, is_private) = (host.pattern(), host.port(), private_hosts.contains(host));
        if !is_private && wildcards.iter().any(|it| it.allows_text(&host.to_string())) {
            continue;
        }
        // Two endpoints for one host must agree on how it is reached.
        let mut endpoints: Vec<_> = brought.iter().filter(|it| is(it, host)).cloned().collect();
        if endpoints.is_empty() {
            let mut other = Map::from_iter([("ports".into(), json!([port]))]);
            // The gateway trusts a name that is spelled out to lead anywhere, unless it has these.
            if !is_private && !name.starts_with(['*', '[']) && name.parse::<IpAddr>().is_err() {
                other.insert("allowed_ips".into(), public.clone());
            }
            if is_read(port) {
                // npm asks for `@scope%2fname`.
                other.insert("allow_encoded_slash".into(), true.into());
            }
            endpoints.push(Endpoint { host: name.into(), port, other });
        }
        for endpoint in endpoints {
            let is_read = is_read(port) || endpoint.other.contains_key("protocol");
            let endpoint = if is_read { read_in_full(endpoint) } else { endpoint };
            match programs.get(host) {
                Some(programs) => add(&format!("{OPEN}_approved_{number}"), programs, endpoint),
                None => add(OPEN, &any_program, endpoint),
            }
        }
    }
    // A deny rule wins over any other rule's permission.
    for endpoint in brought {
        let text = format!("{}:{}", endpoint.host, endpoint.port);
        if !all.iter().any(|host| is(endpoint, host) || host.allows_text(&text)) {
            let mut endpoint = read_in_full(endpoint.clone());
            let everything = match endpoint.other["protocol"] == "graphql" {
                true => json!({"method": "", "path": "", "command": "", "operation_type": "*"}),
                false => json!({"method": "*", "path": "**", "command": ""}),
            };
            endpoint.other.insert("deny_rules".into(), json!([everything]));
            add(SHUT, &any_program, endpoint);
        }
    }
    rules
}

fn read_in_full(mut endpoint: Endpoint) -> Endpoint {
    if !endpoint.other.contains_key("protocol") {
        endpoint.other.insert("protocol".into(), "rest".into());
        endpoint.other.insert("enforcement".into(), "enforce".into());
    }
    endpoint.other.remove("rules");
    endpoint.other.insert("access".into(), "full".into());
    endpoint
}

/// The server replaces a program's path if that is a link on its own host. A pattern is left alone.
/// Says whether any had been replaced.
pub(super) fn keep_programs(wanted: &mut Rules, stored: &Rules) -> bool {
    let mut is_changed = false;
    for (name, rule) in wanted {
        let kept = stored.get(name).map(|it| &it.binaries[..]).unwrap_or_default();
        for program in rule.binaries.iter_mut().filter(|it| !kept.contains(it)) {
            program.path.push('*');
            is_changed = true;
        }
    }
    is_changed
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
