use crate::{Error, ErrorKind, Result};

/// A fresh id of 16 hex digits, fit for a label, a file name or a branch name.
///
/// # Errors
/// [`ErrorKind::Setup`] if the system has no source of random numbers.
pub fn random_id() -> Result<String> {
    let bits = getrandom::u64().map_err(|error| {
        Error::new(ErrorKind::Setup, format!("the system gave no random numbers: {error}"))
    })?;
    Ok(format!("{bits:016x}"))
}
