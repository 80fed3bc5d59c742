use std::{fmt, str::FromStr};

use crate::{Error, Result};

const DEFAULT_PORT: u16 = 443;
const MAX_NAME: usize = 253;
const MAX_LABEL: usize = 63;

/// A named host that a sandbox may reach: `HOST[:PORT]`, on port 443 unless stated.
///
/// A leading `*.` stands for exactly one label. Addresses are refused: a rule names a host.
///
/// ```
/// use sandlease_sandbox_core::HostRule;
///
/// let rule: HostRule = "*.Example.com.".parse()?;
/// assert_eq!(rule.to_string(), "*.example.com:443");
/// assert!("127.1".parse::<HostRule>().is_err());
/// # Ok::<(), sandlease_sandbox_core::Error>(())
/// ```
#[derive(Clone, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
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

impl fmt::Display for HostRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.pattern, self.port)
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_port_belongs_to_the_rule() {
        let rule: HostRule = "Crates.IO:8443".parse().unwrap();
        assert_eq!((rule.pattern(), rule.port()), ("crates.io", 8443));
    }

    #[test]
    fn what_is_not_one_named_host_is_refused() {
        let long = format!("{}.com", "a".repeat(64));
        let refused = "* *.com a.*.com a..com a%2e.com u@a.com [a.com] a.com:0 a.com:+1 a.com: \
                       10.0.0.1 2130706433 0x7f000001 [::1] https://a.com bücher.de";
        for text in refused.split(' ').chain(["", "a\0.com", &long]) {
            assert!(text.parse::<HostRule>().is_err(), "{text:?}");
        }
    }
}
