//! Parsing and matching hosts.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

fn allows(rule: &str, target: &str) -> bool {
    rule.parse::<HostRule>().unwrap().allows(&Target::parse(target, 443).unwrap())
}

#[test]
fn a_host_is_parsed_once_into_lower_case_ascii() {
    assert_eq!(Target::parse("Ex_1.COM.:80", 443).unwrap().to_string(), "ex_1.com:80");
    let long = [format!("{}.com", "a".repeat(64)), "a.".repeat(127) + "a"];
    let bad = "a..com a.com.. a%2e.com u@a.com [a.com] a.com:0 a.com:+1 a.com: a:1:2 a/b bücher.de *.a.com";
    for text in bad.split(' ').chain(["", "a\0.com", "a b", &long[0], &long[1]]) {
        assert!(Target::parse(text, 443).is_err(), "{text:?}");
        assert!(text.parse::<HostRule>().is_err() || text == "*.a.com", "{text:?}");
    }
}

#[test]
fn only_canonical_addresses_parse_and_no_rule_opens_one() {
    for text in
        ["127.1", "2130706433", "0x7f000001", "010.0.0.1", "1.2.3.0x4", "::1", "[fe80::1%1]"]
    {
        assert!(Target::parse(text, 443).is_err(), "{text}");
    }
    for text in ["192.0.2.1", "[2001:db8::1]", "[2001:db8::1]:8"] {
        let target = Target::parse(text, 443).unwrap();
        assert!(target.is_address() && text.parse::<HostRule>().is_err());
        assert!(!HostRule::from(target.clone()).allows(&target));
    }
}

#[test]
fn a_wildcard_is_exactly_one_label() {
    assert!(allows("*.a.com", "x.a.com"));
    assert!(!["a.com", "x.y.a.com", "xa.com"].iter().any(|target| allows("*.a.com", target)));
    assert!(["*", "*.com", "a.*.com", "*a.b.com"].iter().all(|it| it.parse::<HostRule>().is_err()));
}

#[test]
fn a_port_belongs_to_the_rule() {
    assert!(allows("a.com", "a.com:443") && !allows("a.com", "a.com:80"));
    assert!(allows("a.com:80", "a.com:80") && !allows("a.com:80", "a.com"));
}

#[test]
fn every_preset_expands() {
    for name in ["cargo", "github", "go", "maven", "NPM", "pip", "rubygems"] {
        assert!(HostRule::expand(&format!("@{name}")).unwrap().len() > 1);
    }
    assert!(HostRule::expand("@#").unwrap_err().to_string().contains("@npm"));
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 5000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn what_parses_is_plain_and_reads_back(text in r"(\*\.)?[aB0x1_.:\[\]%@ -]{0,9}(\.[cC]om\.?)?(:80)?") {
        if let Ok(target) = Target::parse(&text, 443) {
            prop_assert!(target.to_string().bytes().all(|it| b"abcmox018-_.:[]43".contains(&it)));
            prop_assert_eq!(&Target::parse(&target.to_string(), 1).unwrap(), &target);
            let as_rule = text.parse::<HostRule>().is_ok_and(|rule| rule.allows(&target));
            prop_assert_eq!(as_rule, !target.is_address());
        }
        if let Ok(rule) = text.parse::<HostRule>() {
            prop_assert_eq!(rule.to_string().parse::<HostRule>().unwrap(), rule);
        }
    }
}
