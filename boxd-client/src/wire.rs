//! The generated messages, and what reading them takes.

use std::marker::PhantomData;
use std::time::{Duration, SystemTime};

#[allow(unreachable_pub)]
pub(crate) mod pb {
    use super::{Method, PhantomData};
    include!(concat!(env!("OUT_DIR"), "/boxd.api.v1.rs"));
}

/// A method that takes `Q` and gives `R`.
pub(crate) struct Method<Q, R> {
    pub(crate) name: &'static str,
    pub(crate) path: &'static str,
    types: PhantomData<fn(Q) -> R>,
}

/// boxd writes an unset time as 0.
pub(crate) fn time(count: i64, unit: fn(u64) -> Duration) -> Option<SystemTime> {
    let count = u64::try_from(count).ok().filter(|count| *count > 0)?;
    SystemTime::UNIX_EPOCH.checked_add(unit(count))
}
