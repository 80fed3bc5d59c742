//! Limits on input, checked before anything is sent.

use std::time::Duration;

use crate::error::printable;
use crate::{Error, Labels, Result};

const MAX_LABELS: usize = 64;
const MAX_LABEL_VALUE_BYTES: usize = 256;
const MAX_REFERENCE_BYTES: usize = 255;
const MAX_PATH_BYTES: usize = 4096;
const MAX_ENTRIES: usize = 256;
/// The labels that boxd keeps for itself.
pub(crate) const RESERVED_LABELS: &str = "boxd/";

pub(crate) fn ensure(holds: bool, message: impl FnOnce() -> String) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::invalid(message())) }
}

/// 1 to 63 lower-case letters and digits, with `inner` allowed between them.
fn is_word(text: &str, inner: &[char]) -> bool {
    let allowed = |char: char| matches!(char, 'a'..='z' | '0'..='9') || inner.contains(&char);
    (1..=63).contains(&text.len()) && text.chars().all(allowed) && text.trim_matches(inner) == text
}

pub(crate) fn machine_name(name: &str) -> Result<()> {
    ensure(is_word(name, &['-']), || {
        format!(
            "{:?} cannot name a machine; use up to 63 lower-case letters, digits and inner hyphens",
            printable(name)
        )
    })
}

/// A name or an id, whose exact rule is the server's.
pub(crate) fn reference(what: &str, text: &str) -> Result<()> {
    let fits = (1..=MAX_REFERENCE_BYTES).contains(&text.len());
    ensure(fits && !text.contains(char::is_control), || {
        format!("{what} must be 1 to {MAX_REFERENCE_BYTES} bytes, with no control character")
    })
}

pub(crate) fn references(what: &str, entries: &[String]) -> Result<()> {
    ensure(entries.len() <= MAX_ENTRIES, || {
        format!("{what} may be given {MAX_ENTRIES} times at most; leave some out")
    })?;
    entries.iter().try_for_each(|entry| reference(what, entry))
}

/// Labels to search by, which may be boxd's own.
pub(crate) fn selector(labels: &Labels) -> Result<()> {
    ensure(labels.len() <= MAX_LABELS, || {
        format!("boxd takes {MAX_LABELS} labels; leave some out")
    })?;
    labels.iter().try_for_each(|(key, value)| {
        let plain = value.len() <= MAX_LABEL_VALUE_BYTES && !value.contains(char::is_control);
        ensure(is_word(key, &['.', '_', '/', '-']) && plain, || {
            format!(
                "boxd refuses the label {:?}; a key is up to 63 of a-z, 0-9 and inner `._/-`, and \
                 a value up to {MAX_LABEL_VALUE_BYTES} bytes with no control character",
                printable(key)
            )
        })
    })
}

pub(crate) fn labels(labels: &Labels) -> Result<()> {
    selector(labels)?;
    let Some(key) = labels.keys().find(|key| key.starts_with(RESERVED_LABELS)) else {
        return Ok(());
    };
    Err(Error::invalid(format!("the label {key:?} is reserved by boxd; use another prefix")))
}

pub(crate) fn path(path: &str) -> Result<()> {
    ensure(path.starts_with('/') && path.len() <= MAX_PATH_BYTES && !path.contains('\0'), || {
        format!("a path in a machine must be absolute, up to {MAX_PATH_BYTES} bytes, with no NUL")
    })
}

/// A timer in whole seconds. boxd reads 0 as "never", so only `None` may give that.
pub(crate) fn timer(after: Option<Duration>) -> Result<u32> {
    let Some(after) = after else { return Ok(0) };
    let seconds = u32::try_from(after.as_secs()).ok().filter(|seconds| *seconds > 0);
    seconds.ok_or_else(|| Error::invalid("a timer must be from 1 second to 136 years"))
}
