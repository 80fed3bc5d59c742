//! Names, rules and the namer.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use sandlease_naming::{ErrorKind, Identity, NameRule, Namer, SandboxName};

fn split(rule: NameRule, identity: &Identity) -> (String, String) {
    let name = Namer::new("owner", rule).name(identity, "key").to_string();
    (name[..name.len() - 11].to_owned(), name[name.len() - 10..].to_owned())
}

#[test]
fn bad_names_are_refused_when_parsed_and_deserialised() {
    for bad in ["", "-a", "a-", "a--b", "A", "a.b", "a/b", "é", &"a".repeat(64)] {
        assert_eq!(bad.parse::<SandboxName>().unwrap_err().kind(), ErrorKind::InvalidName);
        assert!(serde_json::from_value::<SandboxName>(bad.into()).is_err(), "{bad}");
    }
    let name: SandboxName = serde_json::from_str(r#""a-1""#).unwrap();
    assert_eq!(serde_json::to_string(&name).unwrap(), r#""a-1""#);
}

#[test]
fn rules_limit_length() {
    assert_eq!((NameRule::SHOREGUARD.max_len(), NameRule::BOXD.max_len()), (19, 43));
    for len in [0, 12, 64] {
        assert_eq!(NameRule::with_max_len(len).unwrap_err().kind(), ErrorKind::InvalidRule);
    }
}

#[test]
fn a_prefix_must_be_a_name_and_leave_room_for_the_hash() {
    let namer = Namer::new("owner", NameRule::SHOREGUARD);
    for bad in ["", "CI", "ci-", "123456789"] {
        assert_eq!(namer.clone().with_prefix(bad).unwrap_err().kind(), ErrorKind::InvalidPrefix);
    }
    let name = namer.with_prefix("12345678").unwrap().name(&Identity::default().with_run("r"), "");
    assert!(name.as_str().starts_with("12345678-") && name.as_str().len() == 19, "{name}");
}

#[test]
fn the_longest_part_is_cut_first() {
    let identity = Identity::default()
        .with_company("International Business Widgets, Inc.")
        .with_agent("QA")
        .with_run("3f2a9c1e-77b0-4d5e");
    let readable = |rule| split(rule, &identity).0;
    assert_eq!(readable(NameRule::LOCAL), "pc-international-business-widgets-inc-qa-3f2a9c1e");
    assert_eq!(readable(NameRule::BOXD), "pc-international-bus-qa-3f2a9c1e");
    assert_eq!(readable(NameRule::SHOREGUARD), "pc-in-qa");
    assert_eq!(split(NameRule::LOCAL, &Identity::default()).0, "pc");
}

#[test]
fn readable_names_replace_ids_but_leave_the_hash() {
    let ids = Identity::default().with_company("c1").with_agent("a1");
    let named = ids.clone().with_company_name("Acme").with_agent_name("レビュー");
    let hash = split(NameRule::LOCAL, &ids).1;
    assert_eq!(split(NameRule::LOCAL, &named), ("pc-acme-a1".to_owned(), hash));
}

#[test]
fn every_hashed_input_has_its_own_place() {
    let none = Identity::default;
    let name = |owner, identity, key| Namer::new(owner, NameRule::LOCAL).name(&identity, key);
    // "é" has no readable part, so only the hash differs.
    let names = [
        name("", none(), ""),
        name("é", none(), ""),
        name("", none(), "é"),
        name("", none().with_company(""), ""),
        name("", none().with_company("é"), ""),
        name("", none().with_agent("é"), ""),
        name("", none().with_issue("é"), ""),
        name("", none().with_run("é"), ""),
    ];
    assert_eq!(names.iter().collect::<std::collections::BTreeSet<_>>().len(), names.len());
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_identity_gives_a_valid_name_with_a_whole_hash(
        parts in prop::array::uniform3(prop::option::of("[a-cA-C0-9 é🦀./-]{0,80}")),
        max_len in 13..=63_usize,
    ) {
        let mut identity = Identity::default();
        [identity.company, identity.agent, identity.run] = parts;
        let rule = NameRule::with_max_len(max_len).unwrap();
        let name = Namer::new("owner", rule).name(&identity, "key");
        prop_assert!(name.as_str().parse::<SandboxName>().unwrap().as_str().len() <= max_len);
        prop_assert_eq!(split(rule, &identity).1, split(NameRule::LOCAL, &identity).1);
    }
}
