//! The host's failures, as a provider's errors.

use std::io;
use std::path::Path;
use std::process::Command;

use sandlease_sandbox_core::{Error, ErrorKind, Result, SandboxName, joined};

pub(super) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    joined(tokio::task::spawn_blocking(work)).await?
}

pub(super) fn succeed(command: &mut Command) -> io::Result<()> {
    let done = command.output()?;
    let failed = || io::Error::other(String::from_utf8_lossy(&done.stderr).trim());
    done.status.success().then_some(()).ok_or_else(failed)
}

pub(super) fn storage_error(path: &Path, error: io::Error) -> Error {
    let remedy = match error.kind() {
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => "free some disk space",
        _ => "check that this user can write there",
    };
    let message = format!("cannot use {}: {error}; {remedy}", path.display());
    Error::new(ErrorKind::Storage, message).with_source(error)
}

pub(super) fn not_running(name: &SandboxName) -> Error {
    Error::new(ErrorKind::NotRunning, format!("sandbox {name} is stopped; wake it first"))
}

pub(super) fn control_error(name: &SandboxName, error: io::Error) -> Error {
    use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
    if matches!(error.kind(), BrokenPipe | ConnectionReset | UnexpectedEof) {
        return not_running(name).with_source(error);
    }
    let message = format!("cannot reach sandbox {name}: {error}; check `ulimit -n`");
    Error::new(ErrorKind::Unavailable, message).with_source(error)
}
