//! The limits of the server and the gateway, checked here since the gateway's reasons are lost on
//! the way back, and the server's repeat the secrets they refuse.

use std::collections::BTreeMap;

use secrecy::{ExposeSecret, SecretString};

use crate::{Error, Labels, Result};

pub(crate) type Env = BTreeMap<String, SecretString>;

pub(crate) fn ensure(holds: bool, message: impl FnOnce() -> String) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::invalid(message())) }
}

pub(crate) fn at_most(what: &str, count: usize, limit: usize) -> Result<()> {
    ensure(count <= limit, || format!("{count} {what} are too many; ShoreGuard takes {limit}"))
}

fn quote(text: &str) -> String {
    format!("{:?}", text.chars().take(64).collect::<String>())
}

/// The server decodes `%2F` before it routes, so escaping alone does not keep a name a name.
pub(crate) fn segment(text: &str) -> Result<()> {
    let plain = !text.contains(|c: char| c == '/' || c.is_control());
    ensure(plain && text.len() <= 253 && !matches!(text, "" | "." | ".."), || {
        format!("{} is not a name; use 1 to 253 bytes with no `/`", quote(text))
    })
}

pub(crate) fn sandbox_name(name: &str) -> Result<()> {
    let is_word = |word: &str| {
        !word.is_empty() && word.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9'))
    };
    ensure(name.len() <= 19 && name.split('-').all(is_word), || {
        format!(
            "{} is not a sandbox name; use 1 to 19 lower-case letters, digits and single inner \
             hyphens",
            quote(name)
        )
    })
}

pub(crate) fn labels(labels: &Labels) -> Result<()> {
    at_most("labels", labels.len(), 20)?;
    labels.iter().try_for_each(|(key, value)| {
        let plain = key.starts_with(|c: char| c.is_ascii_alphanumeric())
            && key.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c));
        ensure(plain && key.len() <= 63, || {
            format!("{} is not a label key; use 1 to 63 letters, digits and `._-`", quote(key))
        })?;
        at_most(&format!("characters in label {key}"), value.chars().count(), 253)
    })
}

pub(crate) fn env(env: &Env) -> Result<()> {
    at_most("variables", env.len(), 100)?;
    env.iter().try_for_each(|(key, value)| {
        let identifier = key.starts_with(|c: char| !c.is_ascii_digit())
            && key.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
        // The name is not shown: a whole `KEY=secret` is the likely mistake.
        ensure(identifier && key.len() <= 256, || {
            "a variable's name must be a shell identifier of at most 256 bytes".to_owned()
        })?;
        ensure(!key.starts_with("OPENSHELL_"), || {
            format!("{key} is reserved by the gateway; use a name outside OPENSHELL_*")
        })?;
        let value = value.expose_secret();
        at_most(&format!("characters in {key}"), value.chars().count(), 8192)?;
        ensure(!value.contains(['\r', '\n', '\0']), || {
            format!("{key} holds a line break or NUL, which the gateway refuses; send it on stdin")
        })
    })
}
