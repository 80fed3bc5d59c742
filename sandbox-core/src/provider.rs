use std::{fmt, path::PathBuf, time::SystemTime};

use async_trait::async_trait;
use sandlease_naming::{Labels, SandboxName};

use crate::{
    Access, Attachment, Capabilities, Command, Error, Exceeded, Execution, Result, Route, Spec,
    Survived, approvals::Approvals,
};

/// A back end that makes sandboxes and runs commands in them.
///
/// It has no lease logic: [`Leases`](crate::Leases) adds that, once, for every provider. The
/// `conformance` suite checks an implementation against this contract. Seven methods are required;
/// the defaults of the rest suit a provider that claims nothing in its [`Capabilities`].
///
/// Calls that take a [`Sandbox`] act only if its `id` still matches, since a name can be taken
/// again; otherwise they fail with [`NotFound`](crate::ErrorKind::NotFound). A call that was
/// cancelled, or failed with [`Unavailable`](crate::ErrorKind::Unavailable), may have taken
/// effect. All but `create` and `exec` are safe to repeat.
#[async_trait]
pub trait SandboxProvider: fmt::Debug + Send + Sync + 'static {
    /// What this provider can do, and where its sandboxes live.
    fn capabilities(&self) -> &Capabilities;

    /// Makes a sandbox with no network, and returns once it can run commands.
    ///
    /// # Errors
    /// `Unsupported` for a spec it cannot enforce. `AlreadyExists` if the name is taken. Unless the
    /// error is marked [`nothing_made`](Error::nothing_made), the sandbox may exist, and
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

    /// Deletes the sandbox, which may linger as [`Status::Deleting`]. One that is gone is no error.
    ///
    /// # Errors
    /// If the provider could not be reached or refused.
    async fn destroy(&self, sandbox: &Sandbox) -> Result<()>;

    /// Sets the sandbox aside, keeping as much as the provider can. The default stops it.
    ///
    /// # Errors
    /// If the provider could not be reached or refused.
    async fn park(&self, sandbox: &Sandbox) -> Result<()> {
        self.stop(sandbox).await
    }

    /// Makes a stopped or parked sandbox ready for commands, and says what it still has. The
    /// default suits sandboxes that take commands again as soon as they have been stopped.
    ///
    /// # Errors
    /// If it did not become ready.
    async fn wake(&self, sandbox: &Sandbox) -> Result<Survived> {
        sandbox.check_is(self.inspect(&sandbox.name).await?).map(|()| Survived::Files)
    }

    /// Moves the service's own timer, if it has one, to `deadline`, and replaces the labels if it
    /// [can](Capabilities::relabels). The default does neither.
    ///
    /// # Errors
    /// If the provider could not be reached or refused.
    async fn renew(&self, sandbox: &Sandbox, labels: &Labels, deadline: SystemTime) -> Result<()> {
        let _ = (labels, deadline);
        sandbox.check_is(self.inspect(&sandbox.name).await?)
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

    /// Opens routes beside any that are open, until the result is dropped or the sandbox stops.
    ///
    /// # Errors
    /// `Unsupported` unless it [serves routes](Capabilities::routes).
    async fn open_routes(&self, sandbox: &Sandbox, routes: &[Route]) -> Result<Attachment> {
        let _ = (sandbox, routes);
        Err(self.capabilities().no_routes())
    }

    /// Its sandboxes' requests for network access, if it records any.
    fn approvals(&self) -> Option<&dyn Approvals> {
        None
    }
}

/// What [`SandboxProvider::create`] makes.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct NewSandbox {
    /// Its name, within the provider's rule.
    pub name: SandboxName,
    /// What it is made of.
    pub spec: Spec,
    /// When a service with a timer must have deleted it, unless it is renewed.
    pub deadline: SystemTime,
    /// The labels it carries from birth.
    pub labels: Labels,
    /// As [`LeaseRequest::source`](crate::LeaseRequest::source).
    pub source: Option<PathBuf>,
}

impl NewSandbox {
    /// A sandbox with no labels.
    pub fn new(name: SandboxName, spec: Spec, deadline: SystemTime) -> Self {
        Self { name, spec, deadline, labels: Labels::new(), source: None }
    }
}

/// A sandbox as its provider last saw it.
#[derive(Clone, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub struct Sandbox {
    /// The name it was given.
    pub name: SandboxName,
    /// The provider's own id. A later sandbox of the same name has another.
    pub id: String,
    /// Its state.
    pub status: Status,
    /// Its labels.
    pub labels: Labels,
    /// The absolute path, inside, of the folder where commands start.
    pub workspace: String,
    /// The absolute path, inside, of the folder that `HOME` names.
    pub home: String,
    /// The limit that ended its processes, until it is next stopped or woken.
    pub exceeded: Option<Exceeded>,
}

impl Sandbox {
    /// A running sandbox with no labels.
    pub fn new(
        name: SandboxName,
        id: impl Into<String>,
        workspace: impl Into<String>,
        home: impl Into<String>,
    ) -> Self {
        Self {
            name,
            id: id.into(),
            status: Status::Running,
            labels: Labels::new(),
            workspace: workspace.into(),
            home: home.into(),
            exceeded: None,
        }
    }

    /// Whether it carries all of these labels.
    pub fn has_labels(&self, labels: &Labels) -> bool {
        labels.iter().all(|(key, value)| self.labels.get(key) == Some(value))
    }

    fn check_is(&self, found: Option<Self>) -> Result<()> {
        let is_it = |found: &Option<Self>| found.as_ref().is_some_and(|it| it.id == self.id);
        crate::remote::find(self, Ok::<_, Error>(found), is_it).map(drop)
    }
}

/// The state of a sandbox.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub enum Status {
    /// Not ready for commands yet.
    Starting,
    /// Ready for commands.
    Running,
    /// Stopped or parked: it needs waking.
    Asleep,
    /// Broken for good, but still holding its name.
    Failed,
    /// On its way out.
    Deleting,
}
