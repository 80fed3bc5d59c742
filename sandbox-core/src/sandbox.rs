use std::path::PathBuf;
use std::time::SystemTime;

use crate::{Error, Exceeded, Labels, Result, SandboxId, SandboxName, Spec};

/// What [`create`](crate::SandboxProvider::create) makes.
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
    /// The [snapshot](crate::SandboxProvider::snapshot) whose workspace and home it starts with.
    /// Nothing that it writes reaches that, or another fork.
    pub fork_of: Option<Sandbox>,
}

impl NewSandbox {
    /// A sandbox with no labels.
    pub fn new(name: SandboxName, spec: Spec, deadline: SystemTime) -> Self {
        Self { name, spec, deadline, labels: Labels::new(), source: None, fork_of: None }
    }
}

/// A sandbox as its provider last saw it.
#[derive(Clone, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub struct Sandbox {
    /// The name it was given.
    pub name: SandboxName,
    /// The provider's own id. A later sandbox of the same name has another.
    pub id: SandboxId,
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
    /// For a fork that is an overlay: the path, inside, of the workspace's upper layer. A folder
    /// that this lacks is, with all below it, as the snapshot has it.
    pub upper_layer: Option<String>,
}

impl Sandbox {
    /// A running sandbox with no labels.
    pub fn new(
        name: SandboxName,
        id: impl Into<SandboxId>,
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
            upper_layer: None,
        }
    }

    /// Whether it carries all of these labels.
    pub fn has_labels(&self, labels: &Labels) -> bool {
        labels.iter().all(|(key, value)| self.labels.get(key) == Some(value))
    }

    /// Checks that what a provider `found` under its name is this same sandbox.
    ///
    /// # Errors
    /// `NotFound` if there is none, or the name has passed to another.
    pub fn check_is(&self, found: Option<Self>) -> Result<()> {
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
