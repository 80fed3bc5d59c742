//! What parses as a host or a rule is plain text, reads back the same, and is no disguised address.
#![no_main]

use sandlease_sandbox_core::{HostRule, Target};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let rule = text.parse::<HostRule>();
    if let Ok(rule) = &rule {
        assert_eq!(&rule.to_string().parse::<HostRule>().unwrap(), rule);
    }
    if let Ok(target) = Target::parse(text, 443) {
        let is_plain =
            |it: u8| it.is_ascii_lowercase() || it.is_ascii_digit() || b"-_.:[]".contains(&it);
        assert!(target.to_string().bytes().all(is_plain));
        assert_eq!(Target::parse(&target.to_string(), 1).unwrap(), target);
        assert_eq!(rule.is_ok_and(|rule| rule.allows(&target)), !target.is_address());
        assert!(
            target.is_address()
                || target.host().contains(|it: char| !it.is_ascii_digit() && it != '.')
        );
    }
});
