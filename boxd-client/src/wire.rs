//! The generated messages, and what reading them takes.

use std::time::{Duration, SystemTime};

use prost::Message;

#[allow(unreachable_pub)]
pub(crate) mod pb {
    include!(concat!(env!("OUT_DIR"), "/boxd.api.v1.rs"));
}

/// What one method takes. No two take the same type.
pub(crate) trait Request: Message + Clone + 'static {
    type Reply: Message + Default + 'static;
    const METHOD: &str;
    const PATH: &str;
}

/// boxd writes an unset time as 0.
pub(crate) fn time(count: i64, unit: fn(u64) -> Duration) -> Option<SystemTime> {
    let count = u64::try_from(count).ok().filter(|count| *count > 0)?;
    SystemTime::UNIX_EPOCH.checked_add(unit(count))
}
