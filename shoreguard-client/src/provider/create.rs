//! A create that ends with a ready, confined sandbox, or with none.
//!
//! The server has the gateway make the sandbox, and only then stores its labels. If it dies in
//! between, the sandbox has none. So we check first that the name is free, and after any failure
//! take an unmarked sandbox of that name for our own.

use std::error::Error as _;
use std::time::Duration;

use backon::{ConstantBuilder, Retryable};
use futures::{TryFutureExt, future};
use sandlease_sandbox_core::remote::{self, found, taken};
use sandlease_sandbox_core::{Access, Error, ErrorKind, NewSandbox, Result};
use tokio::time::{Instant, sleep};

use super::{ShoreGuardProvider, delete, egress, is_unmarked};
use crate::operation::RESTART_TIME;
use crate::sandbox::{OPERATION_TIME, not_ready};
use crate::{CreateSandbox, ErrorKind as Cause, Phase, Sandbox, SandboxInfo};

/// The server's own default.
const READY_TIME: Duration = Duration::from_secs(180);
const POLL_EVERY: Duration = Duration::from_secs(2);
const POLLS: ConstantBuilder = ConstantBuilder::new().with_delay(POLL_EVERY).without_max_times();

impl ShoreGuardProvider {
    pub(super) async fn make(&self, new: &NewSandbox) -> Result<SandboxInfo> {
        let remote = self.gateway.sandbox(new.name.as_str());
        let mut request = CreateSandbox::new(new.name.as_str())
            .with_image(new.spec.image.as_deref().unwrap_or_default())
            .with_labels(new.labels.clone())
            .with_description(super::DESCRIPTION);
        request = new.spec.service_credentials.iter().fold(request, CreateSandbox::with_provider);
        let request = if new.spec.gpu { request.with_gpu() } else { request };
        request.check().map_err(remote::refused)?;
        if found(remote.get().await).map_err(remote::refused)?.is_some() {
            return Err(taken(&new.name));
        }
        let outcome = match self.gateway.start_create(&request).await {
            Ok(id) => {
                let operation = self.gateway.client.wait_for_operation(&id, OPERATION_TIME).await;
                operation.and_then(|it| it.result::<SandboxInfo>("its start"))
            }
            Err(error) if error.is_transient() || error.kind() == Cause::Protocol => Err(error),
            Err(error) if error.kind() == Cause::Conflict => return Err(taken(&new.name)),
            Err(error) => return Err(remote::refused(error)),
        };
        let (info, started) = match outcome {
            Ok(info) if info.phase == Phase::Ready => (info, Ok(())),
            Ok(info) => (info, Err(broke(not_ready(remote.name())))),
            Err(error) => self.recover(&remote, new, error).await?,
        };
        let (nothing, start) = (Access::default(), Instant::now());
        let confine = (|| egress::allow_only(&remote, &nothing)).retry(POLLS).when(|error| {
            let cause = error.source().and_then(|it| it.downcast_ref::<crate::Error>());
            cause.is_some_and(crate::Error::is_transient) && start.elapsed() < RESTART_TIME
        });
        if let Err(error) = future::ready(started).and_then(|()| confine).await {
            return Err(remote::discard(&new.name, error, until_gone(&remote, &info.id)).await);
        }
        Ok(SandboxInfo { phase: Phase::Ready, ..info })
    }

    /// Finds what a failed create left, and says whether that became ready all the same.
    async fn recover(
        &self,
        remote: &Sandbox,
        new: &NewSandbox,
        error: crate::Error,
    ) -> Result<(SandboxInfo, Result<()>)> {
        let name = &new.name;
        let refused = matches!(error.kind(), Cause::InvalidInput | Cause::Conflict);
        let left = found(through_restart(|| remote.get()).await);
        let Some(mut info) = left.map_err(|error| remote::unsure(name, error))? else {
            if !refused {
                return Err(remote::unsure(name, error));
            }
            let prefix = format!(
                "gateway {} refused sandbox {name}; check its image, GPU and providers {:?}",
                self.gateway.name(),
                Vec::from_iter(&new.spec.service_credentials)
            );
            return Err(Error::from(error).context(ErrorKind::InvalidInput, prefix).nothing_made());
        };
        if is_unmarked(&info) {
            let mark = || remote.mark(&new.labels, Some(super::DESCRIPTION));
            match through_restart(mark).await {
                Ok(marked) => info = marked,
                Err(error) => return Ok((info, Err(error.into()))),
            }
        } else if refused || info.labels != new.labels {
            return Err(taken(&new.name));
        }
        // If it is refused and yet ours, the server's own second try met its first.
        let started = match refused || error.is_transient() {
            true => until_ready(remote, &info.id).await,
            false => Err(broke(error)),
        };
        Ok((info, started))
    }
}

/// A failure here is the sandbox's own, where elsewhere it may be the gateway's.
fn broke(error: crate::Error) -> Error {
    match error.kind() {
        Cause::Failed => Error::from(error).context(ErrorKind::NotRunning, "it did not start"),
        _ => error.into(),
    }
}

async fn until_ready(remote: &Sandbox, id: &str) -> Result<()> {
    let start = Instant::now();
    while start.elapsed() < READY_TIME {
        let found = found(through_restart(|| remote.get()).await)?.filter(|info| info.id == id);
        match found.map(|info| info.phase) {
            Some(Phase::Ready) => return Ok(()),
            Some(Phase::Provisioning | Phase::Other(_)) => sleep(POLL_EVERY).await,
            _ => return Err(Error::new(ErrorKind::NotRunning, "it broke; see the gateway's log")),
        }
    }
    Err(broke(not_ready(remote.name())))
}

async fn until_gone(remote: &Sandbox, id: &str) -> Result<()> {
    let lingers = || Error::new(ErrorKind::Unavailable, "it is still being deleted");
    let step = || async { delete(remote, id).await?.then_some(()).ok_or_else(lingers) };
    let start = Instant::now();
    step.retry(POLLS)
        .when(|it| it.kind() == ErrorKind::Unavailable && start.elapsed() < RESTART_TIME)
        .await
}

/// Repeats a step that is safe to repeat, for as long as the server may take to come back.
async fn through_restart<T, F>(step: impl Fn() -> F) -> crate::Result<T>
where
    F: Future<Output = crate::Result<T>>,
{
    let start = Instant::now();
    step.retry(POLLS).when(|error| error.is_transient() && start.elapsed() < RESTART_TIME).await
}
