//! Makes any provider fail or dawdle on demand, to test what is built on it.

use std::fmt;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use futures::future::BoxFuture;

use crate::approvals::Approvals;
use crate::{
    Access, Attachment, Capabilities, Command, Error, ErrorKind, Execution, Labels, NewSandbox,
    Persistence, Result, Route, Sandbox, SandboxName, SandboxProvider, Spec,
};

/// When in a call a fault strikes.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub enum Moment {
    /// Before the provider hears of the call.
    Before,
    /// After it has acted, as when a reply is lost.
    After,
}

/// What happens to a call.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub enum Fault {
    /// It fails with this kind of error.
    Fail(ErrorKind),
    /// It fails with this kind of error, which says that [nothing was made](Error::nothing_made).
    Refuse(ErrorKind),
    /// It waits this long, and goes on.
    Delay(Duration),
}

impl Fault {
    /// Fails or waits.
    ///
    /// # Errors
    /// The injected one, which names `what`.
    pub async fn strike(self, what: impl fmt::Debug) -> Result<()> {
        let error = |kind| Error::new(kind, format!("a fault was injected at {what:?}"));
        match self {
            Self::Fail(kind) => Err(error(kind)),
            Self::Refuse(kind) => Err(error(kind).nothing_made()),
            Self::Delay(delay) => {
                tokio::time::sleep(delay).await;
                Ok(())
            }
        }
    }
}

type Plan = Box<dyn Fn(Call, Moment) -> Option<Fault> + Send + Sync>;

/// A provider that asks a plan, before and after each call, whether a fault strikes.
#[derive(derive_more::Debug)]
pub struct FaultyProvider {
    inner: Arc<dyn SandboxProvider>,
    #[debug(skip)]
    plan: Plan,
}

impl FaultyProvider {
    /// Wraps `inner`.
    pub fn new(
        inner: Arc<dyn SandboxProvider>,
        plan: impl Fn(Call, Moment) -> Option<Fault> + Send + Sync + 'static,
    ) -> Self {
        Self { inner, plan: Box::new(plan) }
    }

    async fn around<T>(&self, call: Call, work: impl Future<Output = Result<T>>) -> Result<T> {
        let strike = async |moment| match (self.plan)(call, moment) {
            Some(fault) => fault.strike((call, moment)).await,
            None => Ok(()),
        };
        strike(Moment::Before).await?;
        let done = work.await;
        strike(Moment::After).await?;
        done
    }
}

/// Passes every call on to `inner`. A fault can strike those that are listed, each under its `Call`.
macro_rules! forward {
    ($($call:ident: $($method:ident($($name:ident: $type:ty),*) -> $output:ty),+;)*) => {
        /// A method of [`SandboxProvider`].
        #[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
        #[non_exhaustive]
        #[expect(missing_docs, reason = "each is named for its method")]
        pub enum Call { $($call),* }

        #[async_trait]
        #[deny(clippy::missing_trait_methods)]
        impl SandboxProvider for FaultyProvider {
            $($(async fn $method(&self, $($name: $type),*) -> Result<$output> {
                self.around(Call::$call, self.inner.$method($($name),*)).await
            })+)*

            fn capabilities(&self) -> &Capabilities {
                self.inner.capabilities()
            }

            async fn check(&self, spec: &Spec) -> Result<()> {
                self.inner.check(spec).await
            }

            async fn fingerprint(&self, spec: &Spec, source: Option<&Path>) -> Result<String> {
                self.inner.fingerprint(spec, source).await
            }

            fn approvals(&self) -> Option<&dyn Approvals> {
                self.inner.approvals()
            }
        }
    };
}

forward! {
    Create: create(new: &NewSandbox) -> Sandbox;
    Inspect: inspect(name: &SandboxName) -> Option<Sandbox>;
    List: list(labels: &Labels) -> Vec<Sandbox>;
    SetEgress: set_egress(sandbox: &Sandbox, access: &Access) -> (),
        submit_egress(sandbox: &Sandbox, access: &Access) -> BoxFuture<'static, Result<()>>;
    OpenRoutes: open_routes(sandbox: &Sandbox, routes: &[Route]) -> Attachment;
    Exec: exec(sandbox: &Sandbox, command: Command) -> Execution;
    Stop: stop(sandbox: &Sandbox) -> ();
    Park: park(sandbox: &Sandbox) -> ();
    Wake: wake(sandbox: &Sandbox) -> Persistence;
    Renew: renew(sandbox: &Sandbox, labels: &Labels, deadline: SystemTime) -> (),
        renew_keeping(
            sandbox: &Sandbox, labels: &Labels, stop_at: SystemTime, deadline: SystemTime
        ) -> ();
    Snapshot: snapshot(sandbox: &Sandbox) -> u64;
    Destroy: destroy(sandbox: &Sandbox) -> ();
}
