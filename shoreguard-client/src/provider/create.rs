//! A create that ends with a ready, confined sandbox, or with none.
//!
//! The server has the gateway make the sandbox, and only then stores its labels. If it dies in
//! between, the sandbox has none. So we check first that the name is free, and after any failure
//! take an unmarked sandbox of that name for our own.

use std::time::Duration;

use sandlease_sandbox_core::{Error, ErrorKind, NewSandbox, Result};
use tokio::time::{Instant, sleep};

use super::{ShoreGuardProvider, delete, egress, is_unmarked, look, restate};
use crate::{
    CreateSandbox, ErrorKind as Cause, Phase, Sandbox, SandboxInfo,
    operation::RESTART_TIME,
    sandbox::{OPERATION_TIME, not_ready},
};

/// The server's own default.
const READY_TIME: Duration = Duration::from_secs(180);
const DELETE_TIME: Duration = Duration::from_secs(60);
const POLL_EVERY: Duration = Duration::from_secs(2);

impl ShoreGuardProvider {
    pub(super) async fn make(&self, new: &NewSandbox) -> Result<SandboxInfo> {
        let remote = self.gateway.sandbox(new.name.as_str());
        let request = Self::request(new);
        request.check().map_err(nothing_made)?;
        if look(&remote).await.map_err(nothing_made)?.is_some() {
            return Err(taken(new));
        }
        let outcome = match self.gateway.start_create(&request).await {
            Ok(operation) => self.outcome(&operation).await,
            Err(error) if error.is_passing() || error.kind() == Cause::Protocol => Err(error),
            Err(error) if error.kind() == Cause::Conflict => return Err(taken(new)),
            Err(error) => return Err(nothing_made(error)),
        };
        let (info, started) = match outcome {
            Ok(info) if info.phase == Phase::Ready => (info, Ok(())),
            Ok(info) => (info, Err(not_ready(remote.name()))),
            Err(error) => self.recover(&remote, new, error).await?,
        };
        let confine = || egress::allow_only(&remote, &[]);
        let confined = match started {
            Ok(()) => through_restart(confine).await,
            failed => failed,
        };
        match confined {
            Ok(()) => Ok(SandboxInfo { phase: Phase::Ready, ..info }),
            Err(error) => Err(discard(&remote, &info.id, error).await),
        }
    }

    fn request(new: &NewSandbox) -> CreateSandbox {
        let request = CreateSandbox::new(new.name.as_str())
            .with_image(new.spec.image.as_deref().unwrap_or_default())
            .with_labels(new.labels.clone())
            .with_description(super::DESCRIPTION);
        let request = if new.spec.gpu { request.with_gpu() } else { request };
        new.spec.service_credentials.iter().fold(request, CreateSandbox::with_provider)
    }

    async fn outcome(&self, operation: &str) -> crate::Result<SandboxInfo> {
        self.gateway.client.wait_for_operation(operation, OPERATION_TIME).await?.result("its start")
    }

    /// Finds what a failed create left, and says whether that became ready all the same.
    async fn recover(
        &self,
        remote: &Sandbox,
        new: &NewSandbox,
        error: crate::Error,
    ) -> Result<(SandboxInfo, crate::Result<()>)> {
        let name = &new.name;
        let unsure = |error| {
            restate(error, ErrorKind::Unavailable, &format!("sandbox {name} may have been made: "))
        };
        let refused = matches!(error.kind(), Cause::InvalidInput | Cause::Conflict);
        let Some(mut info) = through_restart(|| look(remote)).await.map_err(unsure)? else {
            if !refused {
                return Err(unsure(error));
            }
            let prefix = format!(
                "gateway {} refused sandbox {name}; check its image, GPU and providers {:?}: ",
                self.gateway.name(),
                Vec::from_iter(&new.spec.service_credentials)
            );
            return Err(restate(error, ErrorKind::InvalidInput, &prefix).nothing_made());
        };
        if is_unmarked(&info) {
            let mark = || remote.annotate(&new.labels, Some(super::DESCRIPTION));
            match through_restart(mark).await {
                Ok(marked) => info = marked,
                Err(error) => return Ok((info, Err(error))),
            }
        } else if refused || info.labels != new.labels {
            return Err(taken(new));
        }
        // If it is refused and yet ours, the server's own second try met its first.
        let started = match refused || error.is_passing() {
            true => until_ready(remote, &info.id).await,
            false => Err(error),
        };
        Ok((info, started))
    }
}

fn taken(new: &NewSandbox) -> Error {
    let message = format!("there is a sandbox {} already; use another name", new.name);
    Error::new(ErrorKind::AlreadyExists, message)
}

/// Only these two kinds let a lease drop its record, which it could otherwise never settle with a
/// mistyped URL or a gateway that is gone for good.
fn nothing_made(error: crate::Error) -> Error {
    let kind = match error.kind() {
        Cause::InvalidInput | Cause::UnknownGateway | Cause::Protocol => ErrorKind::InvalidInput,
        _ => ErrorKind::Denied,
    };
    restate(error, kind, "no sandbox was made: ").nothing_made()
}

async fn until_ready(remote: &Sandbox, id: &str) -> crate::Result<()> {
    let start = Instant::now();
    while start.elapsed() < READY_TIME {
        let found = through_restart(|| look(remote)).await?.filter(|info| info.id == id);
        match found.map(|info| info.phase) {
            Some(Phase::Ready) => return Ok(()),
            Some(Phase::Provisioning | Phase::Other(_)) => sleep(POLL_EVERY).await,
            _ => return Err(crate::Error::new(Cause::Failed, "it broke; see the gateway's log")),
        }
    }
    Err(not_ready(remote.name()))
}

/// Frees the name, and gives the error for the create.
async fn discard(remote: &Sandbox, id: &str, error: crate::Error) -> Error {
    let (name, start) = (remote.name(), Instant::now());
    while start.elapsed() < DELETE_TIME {
        match through_restart(|| delete(remote, id)).await {
            Ok(false) => sleep(POLL_EVERY / 2).await,
            Ok(true) => {
                // Nothing is left, and the same image would break again.
                let broke = error.kind() == Cause::Failed;
                let kind = if broke { ErrorKind::InvalidInput } else { ErrorKind::Unavailable };
                return restate(error, kind, &format!("sandbox {name} failed and was deleted: "))
                    .nothing_made();
            }
            Err(error) => {
                tracing::warn!(sandbox = name, %error, "cannot delete a failed sandbox");
                break;
            }
        }
    }
    restate(error, ErrorKind::Unavailable, &format!("sandbox {name} failed and may still exist: "))
}

/// Repeats a step that is safe to repeat, for as long as the server may take to come back.
async fn through_restart<T, F>(step: impl Fn() -> F) -> crate::Result<T>
where
    F: Future<Output = crate::Result<T>>,
{
    let start = Instant::now();
    loop {
        match step().await {
            Err(error) if error.is_passing() && start.elapsed() < RESTART_TIME => {
                sleep(POLL_EVERY).await;
            }
            done => return done,
        }
    }
}
