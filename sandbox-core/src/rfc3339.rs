//! How stored records write a time, for `#[serde(with)]`. Shared with our other crates.
#![allow(clippy::missing_errors_doc, missing_docs)]

use std::time::SystemTime;

use serde::{Deserialize, Deserializer, Serializer, de, ser};

pub fn serialize<S: Serializer>(time: &SystemTime, to: S) -> Result<S::Ok, S::Error> {
    use std::fmt::Write;
    // The formatter panics before 1970 and fails after 9999.
    let time = (*time).max(SystemTime::UNIX_EPOCH);
    let mut text = String::new();
    write!(text, "{}", humantime::format_rfc3339_millis(time)).map_err(ser::Error::custom)?;
    to.serialize_str(&text)
}

pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<SystemTime, D::Error> {
    humantime::parse_rfc3339(&String::deserialize(from)?).map_err(de::Error::custom)
}

pub mod optional {
    use serde::Serialize;

    use super::*;

    #[derive(Deserialize, Serialize)]
    struct Time(#[serde(with = "super")] SystemTime);

    pub fn serialize<S: Serializer>(time: &Option<SystemTime>, to: S) -> Result<S::Ok, S::Error> {
        time.map(Time).serialize(to)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Option<SystemTime>, D::Error> {
        Ok(Option::<Time>::deserialize(from)?.map(|time| time.0))
    }
}
