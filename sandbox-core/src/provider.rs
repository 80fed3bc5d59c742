use std::fmt;
use std::path::Path;
use std::time::SystemTime;

use async_trait::async_trait;
use futures::future::BoxFuture;
use sandlease_naming::{Labels, SandboxName};

use crate::approvals::Approvals;
use crate::{
    Access, Attachment, Capabilities, Command, Execution, NewSandbox, Persistence, Result, Route,
    Sandbox, Spec,
};

/// A back end that makes sandboxes and runs commands in them.
///
/// It has no lease logic: [`Leases`](crate::Leases) adds that, once, for every provider. The
/// `conformance` suite checks an implementation against this contract. Seven methods are required;
/// the defaults of the rest suit a provider that claims nothing in its [`Capabilities`].
///
/// Calls that take a [`Sandbox`] act only if its `id` still matches, since a name can be taken
/// again; otherwise they fail with [`NotFound`](crate::ErrorKind::NotFound), but for `destroy`,
/// which succeeds. Any call fails if the provider cannot be reached or refuses. One that was
/// cancelled, or failed with [`Unavailable`](crate::ErrorKind::Unavailable), may have taken effect.
/// All but `create` and `exec` are safe to repeat.
#[async_trait]
pub trait SandboxProvider: fmt::Debug + Send + Sync + 'static {
    /// What this provider can do, and where its sandboxes live.
    fn capabilities(&self) -> &Capabilities;

    /// Makes a sandbox with no network, and returns once it can run commands.
    ///
    /// # Errors
    /// `Unsupported` for a spec it cannot enforce. `AlreadyExists` if the name is taken. Unless the
    /// error is marked [`nothing_made`](crate::Error::nothing_made), the sandbox may exist, and
    /// [`Leases`](crate::Leases) finds it by its name and labels and destroys it.
    async fn create(&self, new: &NewSandbox) -> Result<Sandbox>;

    /// The sandbox of this name, or `None` if there is certainly none.
    ///
    /// # Errors
    /// Whenever it cannot tell: `None` confirms a deletion.
    async fn inspect(&self, name: &SandboxName) -> Result<Option<Sandbox>>;

    /// The sandboxes that carry all of these labels.
    ///
    /// # Errors
    /// If the listing could not be read whole.
    async fn list(&self, labels: &Labels) -> Result<Vec<Sandbox>>;

    /// Starts a command. Many may run at once, and their background processes outlive them.
    ///
    /// A program or folder that is missing shows as a failed command, not as an error.
    ///
    /// # Errors
    /// `InvalidInput` if [`Command::check`] fails. `NotRunning` if the sandbox needs waking.
    async fn exec(&self, sandbox: &Sandbox, command: Command) -> Result<Execution>;

    /// Ends every process, whoever started it, and keeps the files.
    ///
    /// # Errors
    /// If it cannot confirm that the processes ended.
    async fn stop(&self, sandbox: &Sandbox) -> Result<()>;

    /// Deletes the sandbox, which may linger as [`Deleting`](crate::Status::Deleting). One that is
    /// gone is no error.
    async fn destroy(&self, sandbox: &Sandbox) -> Result<()>;

    /// Asks the service whether it could make a sandbox of this spec as things stand, and makes
    /// nothing. The default asks only the [`Capabilities`].
    ///
    /// # Errors
    /// What [`create`](Self::create) would fail with, as far as that can be known beforehand.
    async fn check(&self, spec: &Spec) -> Result<()> {
        self.capabilities().check_spec(spec)
    }

    /// Sets the sandbox aside, keeping as much as the provider can. The default stops it.
    async fn park(&self, sandbox: &Sandbox) -> Result<()> {
        self.stop(sandbox).await
    }

    /// Makes a stopped or parked sandbox ready for commands, and says what it still has. The
    /// default suits sandboxes that take commands again as soon as they have been stopped.
    ///
    /// # Errors
    /// If it did not become ready.
    async fn wake(&self, sandbox: &Sandbox) -> Result<Persistence> {
        sandbox.check_is(self.inspect(&sandbox.name).await?).map(|()| Persistence::Files)
    }

    /// Moves the service's own timer, if it has one, to `deadline`, and replaces the labels if it
    /// [can](Capabilities::relabels). The default does neither.
    async fn renew(&self, sandbox: &Sandbox, labels: &Labels, deadline: SystemTime) -> Result<()> {
        let _ = (labels, deadline);
        sandbox.check_is(self.inspect(&sandbox.name).await?)
    }

    /// As [`renew`](Self::renew), for a held sandbox with work inside. Unless either is called
    /// again, its processes end at about `stop_at`, and its files stay until `deadline`. The default
    /// only keeps the files.
    async fn renew_keeping(
        &self,
        sandbox: &Sandbox,
        labels: &Labels,
        stop_at: SystemTime,
        deadline: SystemTime,
    ) -> Result<()> {
        let _ = stop_at;
        self.renew(sandbox, labels, deadline).await
    }

    /// Replaces the sandbox's host rules and approver with those of `access`, and takes back the
    /// [approvals](Self::approvals) of any other host. Routes are left as they are. It is called
    /// again after each [`wake`](Self::wake).
    ///
    /// # Errors
    /// `Unsupported` for rules it cannot enforce.
    async fn set_egress(&self, sandbox: &Sandbox, access: &Access) -> Result<()> {
        let _ = sandbox;
        self.capabilities().check_access(access)
    }

    /// As [`set_egress`](Self::set_egress), in two steps, for a service that takes a while to put
    /// rules in force. It returns once the service has them, and gives the rest of the wait, which
    /// changes nothing and may be dropped. The default does it all at once.
    async fn submit_egress(
        &self,
        sandbox: &Sandbox,
        access: &Access,
    ) -> Result<BoxFuture<'static, Result<()>>> {
        self.set_egress(sandbox, access).await?;
        Ok(Box::pin(async { Ok(()) }))
    }

    /// Opens routes beside any that are open, until the result is dropped or the sandbox stops.
    ///
    /// # Errors
    /// `Unsupported` unless it [serves routes](Capabilities::routes).
    async fn open_routes(&self, sandbox: &Sandbox, routes: &[Route]) -> Result<Attachment> {
        let _ = (sandbox, routes);
        Err(self.capabilities().no_routes())
    }

    /// Makes a stopped sandbox a snapshot, which [forks](NewSandbox::fork_of) start from, and gives
    /// its size in bytes. It is never woken again, and is destroyed only once its forks are. That
    /// removes all that this made.
    ///
    /// # Errors
    /// `Unsupported` unless it [forks](Capabilities::forks).
    async fn snapshot(&self, sandbox: &Sandbox) -> Result<u64> {
        let _ = sandbox;
        Err(self.capabilities().no_forks())
    }

    /// A text that changes with the programs which a sandbox of this spec and
    /// [source](NewSandbox::source) would get, such as an image's id. A snapshot serves only while
    /// it is the same, so fetch a missing image first.
    ///
    /// # Errors
    /// `Unsupported` if this spec cannot be forked, and if the provider could not be reached.
    async fn fingerprint(&self, spec: &Spec, source: Option<&Path>) -> Result<String> {
        let _ = (spec, source);
        Ok(String::new())
    }

    /// Its sandboxes' requests for network access, if it records any.
    fn approvals(&self) -> Option<&dyn Approvals> {
        None
    }
}
