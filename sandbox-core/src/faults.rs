//! Makes any provider fail or dawdle on demand, to test what is built on it.
//!
//! ```
//! use std::sync::Arc;
//!
//! use sandlease_sandbox_core::faults::{Call, Fault, FaultyProvider, Moment};
//! use sandlease_sandbox_core::*;
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<()> {
//! // Each sandbox is made, but the reply is lost.
//! let provider = Arc::new(FaultyProvider::new(Arc::new(MemoryProvider::new()), |call, moment| {
//!     ((call, moment) == (Call::Create, Moment::After)).then_some(Fault::Fail(ErrorKind::Unavailable))
//! }));
//! let leases = Leases::new(provider.clone(), Arc::new(MemoryStore::new()?));
//!
//! let request = LeaseRequest::default().with_spec(Spec::default().unconfined());
//! assert!(leases.acquire(request).await.is_err());
//! assert_eq!(provider.list(&Labels::new()).await?, []);
//! # Ok(())
//! # }
//! ```

use std::fmt;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;

use crate::approvals::Approvals;
use crate::{
    Access, Attachment, Capabilities, Command, Error, ErrorKind, Execution, Labels, NewSandbox,
    Persistence, Result, Route, Sandbox, SandboxName, SandboxProvider, Spec,
};

/// A method of [`SandboxProvider`].
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each is named for its method")]
pub enum Call {
    Create,
    Inspect,
    List,
    SetEgress,
    OpenRoutes,
    Exec,
    Stop,
    Park,
    Wake,
    Renew,
    Snapshot,
    Destroy,
}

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

#[async_trait]
#[deny(clippy::missing_trait_methods)]
impl SandboxProvider for FaultyProvider {
    fn capabilities(&self) -> &Capabilities {
        self.inner.capabilities()
    }

    async fn create(&self, new: &NewSandbox) -> Result<Sandbox> {
        self.around(Call::Create, self.inner.create(new)).await
    }

    async fn inspect(&self, name: &SandboxName) -> Result<Option<Sandbox>> {
        self.around(Call::Inspect, self.inner.inspect(name)).await
    }

    async fn list(&self, labels: &Labels) -> Result<Vec<Sandbox>> {
        self.around(Call::List, self.inner.list(labels)).await
    }

    async fn set_egress(&self, sandbox: &Sandbox, access: &Access) -> Result<()> {
        self.around(Call::SetEgress, self.inner.set_egress(sandbox, access)).await
    }

    async fn submit_egress(
        &self,
        sandbox: &Sandbox,
        access: &Access,
    ) -> Result<futures::future::BoxFuture<'static, Result<()>>> {
        self.around(Call::SetEgress, self.inner.submit_egress(sandbox, access)).await
    }

    async fn open_routes(&self, sandbox: &Sandbox, routes: &[Route]) -> Result<Attachment> {
        self.around(Call::OpenRoutes, self.inner.open_routes(sandbox, routes)).await
    }

    async fn exec(&self, sandbox: &Sandbox, command: Command) -> Result<Execution> {
        self.around(Call::Exec, self.inner.exec(sandbox, command)).await
    }

    async fn stop(&self, sandbox: &Sandbox) -> Result<()> {
        self.around(Call::Stop, self.inner.stop(sandbox)).await
    }

    async fn check(&self, spec: &Spec) -> Result<()> {
        self.inner.check(spec).await
    }

    async fn park(&self, sandbox: &Sandbox) -> Result<()> {
        self.around(Call::Park, self.inner.park(sandbox)).await
    }

    async fn wake(&self, sandbox: &Sandbox) -> Result<Persistence> {
        self.around(Call::Wake, self.inner.wake(sandbox)).await
    }

    async fn renew(&self, sandbox: &Sandbox, labels: &Labels, deadline: SystemTime) -> Result<()> {
        self.around(Call::Renew, self.inner.renew(sandbox, labels, deadline)).await
    }

    async fn renew_keeping(
        &self,
        sandbox: &Sandbox,
        labels: &Labels,
        stop_at: SystemTime,
        deadline: SystemTime,
    ) -> Result<()> {
        self.around(Call::Renew, self.inner.renew_keeping(sandbox, labels, stop_at, deadline)).await
    }

    async fn destroy(&self, sandbox: &Sandbox) -> Result<()> {
        self.around(Call::Destroy, self.inner.destroy(sandbox)).await
    }

    async fn snapshot(&self, sandbox: &Sandbox) -> Result<u64> {
        self.around(Call::Snapshot, self.inner.snapshot(sandbox)).await
    }

    async fn fingerprint(&self, spec: &Spec, source: Option<&Path>) -> Result<String> {
        self.inner.fingerprint(spec, source).await
    }

    fn approvals(&self) -> Option<&dyn Approvals> {
        self.inner.approvals()
    }
}
