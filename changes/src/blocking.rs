//! Keeps blocking work off the async threads.

use crate::{Error, ErrorKind, Result};

/// Runs file and git work off the async threads. It starts at once, not at the first poll.
pub(crate) fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> impl Future<Output = Result<T>> {
    let task = tokio::task::spawn_blocking(work);
    async {
        task.await.map_err(|error| match error.try_into_panic() {
            Ok(panic) => std::panic::resume_unwind(panic),
            Err(_) => Error::new(ErrorKind::Storage, "the Tokio runtime is shutting down"),
        })?
    }
}
