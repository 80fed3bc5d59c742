//! Reading replies, in a way that a newer server does not break.

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::{Error, ErrorKind, Result};

/// An enum of the server's words that keeps the ones it does not know.
macro_rules! open_enum {
    ($(#[$doc:meta])* $name:ident { $($(#[$about:meta])* $variant:ident = $word:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Debug, Eq, PartialEq, serde::Deserialize, serde::Serialize)]
        #[derive(derive_more::Display)]
        #[non_exhaustive]
        pub enum $name {
            $($(#[$about])* #[serde(rename = $word)] #[display($word)] $variant,)*
            /// A value that this client does not know.
            #[serde(untagged)]
            Other(String),
        }
    };
}
pub(crate) use open_enum;

#[derive(Deserialize)]
pub(crate) struct Page<T> {
    #[serde(alias = "chunks")]
    pub(crate) items: Vec<T>,
}

pub(crate) fn parse<T: DeserializeOwned>(body: &[u8], what: &str) -> Result<T> {
    let value = serde_json::from_slice(body).map_err(|error| strange(what).with_source(error))?;
    decode(value, what)
}

pub(crate) fn decode<T: DeserializeOwned>(mut value: Value, what: &str) -> Result<T> {
    drop_nulls(&mut value);
    serde_json::from_value(value).map_err(|error| {
        // The other messages quote the value, which may be a secret.
        let is_safe = error.to_string().starts_with("missing field");
        if is_safe { strange(what).with_source(error) } else { strange(what) }
    })
}

pub(crate) fn strange(what: &str) -> Error {
    let message = format!(
        "the reply to {what} is not one that ShoreGuard 0.40 gives; check the URL and the \
         server's version"
    );
    Error::new(ErrorKind::Protocol, message)
}

/// The server writes an absent field as `null` on some routes and leaves it out on others.
fn drop_nulls(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null());
            fields.values_mut().for_each(drop_nulls);
        }
        Value::Array(items) => items.iter_mut().for_each(drop_nulls),
        _ => {}
    }
}
