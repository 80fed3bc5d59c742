use std::net::{Ipv4Addr, Ipv6Addr};
use std::str::FromStr;

use derive_more::Display;
use serde::{Deserialize, Serialize};

use crate::{Error, Result};

const PRESETS: &str = include_str!("presets.txt");
const DEFAULT_PORT: u16 = 443;
const MAX_NAME: usize = 253;
const MAX_LABEL: usize = 63;

/// A named host that a sandbox may reach: `HOST[:PORT]`, on port 443 unless stated.
///
/// A leading `*.` stands for exactly one label. Addresses are refused: a rule names a host.
#[derive(Clone, Debug, Eq, Hash, Ord, PartialEq, PartialOrd, Deserialize, Serialize, Display)]
#[display("{pattern}:{port}")]
#[serde(into = "String", try_from = "String")]
pub struct HostRule {
    pattern: String,
    port: u16,
}

impl HostRule {
    /// The rule for an upstream that the operator configured, which may be an address.
    pub fn for_upstream(url: &http::Uri) -> Self {
        let default_port = if url.scheme_str() == Some("http") { 80 } else { DEFAULT_PORT };
        let pattern = url.host().unwrap_or_default().to_ascii_lowercase();
        Self { pattern, port: url.port_u16().unwrap_or(default_port) }
    }

    /// One rule, or for `@NAME` those of a preset: `@cargo`, `@github`, `@go`, `@maven`, `@npm`,
    /// `@pip` or `@rubygems`.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if it is neither.
    pub fn expand(text: &str) -> Result<Vec<Self>> {
        let Some(name) = text.strip_prefix('@') else { return Ok(vec![text.parse()?]) };
        let lines = PRESETS.lines().filter(|line| !line.starts_with('#'));
        let presets = lines.filter_map(|line| line.split_once(' '));
        let Some((_, rules)) = presets.clone().find(|it| it.0.eq_ignore_ascii_case(name)) else {
            let known = Vec::from_iter(presets.map(|(name, _)| name)).join(", @");
            return Err(Error::invalid(format!("there is no such preset; use one of @{known}")));
        };
        rules.split(' ').map(str::parse).collect()
    }

    /// Whether the rule opens this target.
    pub fn allows(&self, target: &Target) -> bool {
        self.port == target.port && self.names(target)
    }

    /// Whether the rule opens a `host[:port]` as a request gives it. A malformed one is shut.
    pub fn allows_text(&self, host: &str) -> bool {
        Target::parse(host, DEFAULT_PORT).is_ok_and(|target| self.allows(&target))
    }

    /// Whether the rule names this target's host, on whichever port.
    pub fn names(&self, target: &Target) -> bool {
        let parent = target.host.split_once('.').map(|(_, parent)| parent);
        let wildcard = self.pattern.strip_prefix("*.");
        !target.is_address && wildcard.map_or(self.pattern == target.host, |it| parent == Some(it))
    }

    /// The name in lower case, with its leading `*.` if it has one.
    pub fn pattern(&self) -> &str {
        &self.pattern
    }

    /// The one port that the rule opens.
    pub fn port(&self) -> u16 {
        self.port
    }
}

impl FromStr for HostRule {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        parse(text).map_err(|why| {
            let shown: String = text.chars().take(MAX_NAME).collect();
            Error::invalid(format!(
                "{shown:?} is not a host rule: {why}; write it like example.com or *.example.com:8443"
            ))
        })
    }
}

impl From<HostRule> for String {
    fn from(rule: HostRule) -> Self {
        rule.to_string()
    }
}

/// Unlike `parse`, this reads back the rule of an upstream that is an address.
impl TryFrom<String> for HostRule {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        Target::parse(&text, DEFAULT_PORT).map(Self::from).or_else(|_| text.parse())
    }
}

impl From<Target> for HostRule {
    fn from(target: Target) -> Self {
        Self { pattern: target.host, port: target.port }
    }
}

/// A host and port that a sandbox asks for, parsed once for matching, asking, logging and dialling.
/// It holds only letters, digits and `-_.:[]`, so it is safe to show.
#[derive(Clone, Debug, Eq, Hash, Ord, PartialEq, PartialOrd, Display)]
#[display("{host}:{port}")]
pub struct Target {
    host: String,
    port: u16,
    is_address: bool,
}

impl Target {
    /// Reads `HOST[:PORT]`. An address must be a canonical dotted quad, or IPv6 in brackets.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput), without repeating the text.
    pub fn parse(text: &str, default_port: u16) -> Result<Self> {
        let invalid = || Error::invalid("that is not a valid host and port");
        let (host, port) = match text.rsplit_once(':').filter(|_| !text.ends_with(']')) {
            Some((host, port)) => (host, parse_port(port).ok_or_else(invalid)?),
            None => (text, default_port),
        };
        let bracketed = host.strip_prefix('[').and_then(|host| host.strip_suffix(']'));
        if host.parse::<Ipv4Addr>().is_ok()
            || bracketed.is_some_and(|it| it.parse::<Ipv6Addr>().is_ok())
        {
            return Ok(Self { host: host.to_ascii_lowercase(), port, is_address: true });
        }
        let name = parse(host).ok().filter(|_| !host.contains([':', '*'])).ok_or_else(invalid)?;
        Ok(Self { host: name.pattern, port, is_address: false })
    }

    /// The name in lower case with no final dot, or the address.
    pub fn host(&self) -> &str {
        &self.host
    }

    /// The port.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// Whether the host is an address, which no rule can open.
    pub fn is_address(&self) -> bool {
        self.is_address
    }
}

fn parse(text: &str) -> Result<HostRule, &'static str> {
    if text.contains('/') {
        return Err("it has a scheme or a path");
    }
    let (host, port) = match text.split_once(':') {
        Some((host, port)) => (host, parse_port(port).ok_or("the port is not from 1 to 65535")?),
        None => (text, DEFAULT_PORT),
    };
    let pattern = host.strip_suffix('.').unwrap_or(host).to_ascii_lowercase();
    let name = match pattern.strip_prefix("*.") {
        Some(parent) if !parent.contains('.') => return Err("it covers a whole top-level domain"),
        Some(parent) => parent,
        None => &pattern,
    };
    if pattern.len() > MAX_NAME || !name.split('.').all(is_label) {
        return Err("a name has only letters, digits, `-` and `_` between its dots");
    }
    if name.rsplit('.').next().is_some_and(is_number) {
        return Err("it is an address, not a name");
    }
    Ok(HostRule { pattern, port })
}

fn parse_port(text: &str) -> Option<u16> {
    text.parse().ok().filter(|port| *port != 0 && !text.starts_with('+'))
}

fn is_label(label: &str) -> bool {
    (1..=MAX_LABEL).contains(&label.len())
        && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
}

/// Resolvers read `127.1` and `0x7f000001` as addresses.
fn is_number(label: &str) -> bool {
    match label.strip_prefix("0x") {
        Some(digits) => digits.bytes().all(|byte| byte.is_ascii_hexdigit()),
        None => label.bytes().all(|byte| byte.is_ascii_digit()),
    }
}
