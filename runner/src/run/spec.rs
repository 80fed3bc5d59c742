use serde::{Deserialize, Serialize};

use crate::settings::{Stored, withheld};
use crate::{Error, ModelApi, Result, Settings, Task};

const VERSION: u32 = 1;

/// An agent's task, to store as JSON and run later. It holds no secret: of `env` and `mcpConfig`
/// it has only the names, and a task from it does not start until those are given again.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RunSpec {
    version: u32,
    /// What the agent is asked.
    pub prompt: String,
    /// Those that are set, under a file's keys.
    pub settings: Stored,
}

impl Settings {
    /// Lays a stored task's settings over a file's, and under the caller's own.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if one is wrong, or it is from a later
    /// release.
    pub fn inherit_spec(&mut self, spec: &RunSpec) -> Result<()> {
        if spec.version != VERSION {
            let message = format!("the task has format {}; upgrade sandlease", spec.version);
            return Err(Error::invalid(message));
        }
        self.inherit(&spec.settings, &Stored::new(), |_| true)
    }
}

impl Task {
    /// Its prompt and its settings, as data.
    pub fn spec(&self) -> RunSpec {
        let mut settings = self.settings.clone();
        settings.absorb(&self.lease);
        // A relative path must not come to mean another. A bad value is refused at the start.
        let _ = settings.normalize();
        let mut settings = settings.stored();
        settings.extend(self.closures.keys().map(|key| ((*key).to_owned(), withheld())));
        RunSpec { version: VERSION, prompt: self.prompt.clone(), settings }
    }

    /// The task that `spec` describes. The settings that shape a provider, such as `mount`, are
    /// left to whoever makes the runner.
    ///
    /// # Errors
    /// As [`Settings::inherit_spec`].
    pub fn from_spec(spec: &RunSpec, api: ModelApi) -> Result<Self> {
        let mut settings = Settings::default();
        settings.inherit_spec(spec)?;
        let mut task = Self::new(&spec.prompt, api).with_settings(settings);
        (task.lease.spec.image, task.lease.spec.limits) =
            (task.settings.image.clone(), task.settings.limits);
        Ok(task)
    }
}
