//! What an agent's process is started with.

use std::time::Duration;

use sandlease_sandbox_core::{Command, Lease};
use secrecy::ExposeSecret;

use crate::{Agent, ModelApi, Settings, Task, command_with_env};

/// Marks the agent's processes with the lease's id.
const MARK: &str = "SANDLEASE_AGENT";
/// Finds the program by the sandbox's own `PATH`, whatever the task makes of that.
const FIND: &str = r#"agent=$(PATH=${SANDLEASE_PATH-$PATH} command -v "$0") || agent=$0"#;
const VERSION_TIME: Duration = Duration::from_secs(60);

/// One start of an agent. `Debug` shows no text.
#[derive(derive_more::Debug)]
#[debug("Launch")]
#[non_exhaustive]
pub struct Launch<'a> {
    /// What it is told.
    pub prompt: &'a str,
    /// What to add to its system prompt.
    pub system_prompt: String,
    /// The run's settings.
    pub settings: &'a Settings,
    /// The conversation to go on with.
    pub resume: Option<&'a str>,
    /// Whether this run has started it before.
    pub is_restart: bool,
    /// What its program said to `--version`.
    pub version: &'a str,
    /// After this it is interrupted.
    pub time_left: Duration,
    /// What is left of the run's turns.
    pub max_turns: Option<u32>,
    /// What is left of the run's cap, if its calls do not pass the meter.
    pub max_budget_usd: Option<f64>,
    pub(crate) task: &'a Task,
    pub(crate) api: &'a ModelApi,
    pub(crate) lease: &'a Lease,
}

impl Launch<'_> {
    /// Runs a script for `bash` in the starting folder, with the task's variables over `defaults`.
    /// It has the path of the agent's program in `$agent`.
    pub fn command(&self, script: &str, defaults: &[(&str, &str)]) -> Command {
        let Self { task, api, .. } = self;
        let identity = &task.lease.identity;
        let ids = [
            ("AGENT_ID", &identity.agent),
            ("COMPANY_ID", &identity.company),
            ("RUN_ID", &identity.run),
            ("TASK_ID", &identity.issue),
        ];
        let variable = |(name, id): (&str, &Option<String>)| {
            Some((format!("{}_{name}", task.id_prefix.as_ref()?), id.clone()?))
        };
        let url = api.route.upstream.to_string();
        let direct = (&api.route.url_variable, url.trim_end_matches('/'));
        bash(api.agent(), script, defaults.iter().copied().chain(task.variables()))
            .cwd(task.cwd())
            .envs(ids.into_iter().filter_map(variable))
            .envs((!api.is_metered).then_some(direct))
            .env(MARK, self.lease.id())
    }

    /// What its calls bear in place of the credential. Hand it over on stdin, so that it is in no
    /// argument, variable or file. It is empty if the sandbox's service has the credential.
    pub fn token(&self) -> &str {
        self.api.route.token.as_ref().map_or("", ExposeSecret::expose_secret)
    }
}

/// A command that prints the version of a sandbox's agent, for a task with this `PATH`.
pub fn version_command(agent: &dyn Agent, path: Option<&str>) -> Command {
    bash(agent, agent.version_script(), path.map(|path| ("PATH", path))).timeout(VERSION_TIME)
}

fn bash<'a>(
    agent: &dyn Agent,
    script: &str,
    env: impl IntoIterator<Item = (&'a str, &'a str)>,
) -> Command {
    command_with_env("bash", env).args(["--norc", "-c", &format!("{FIND}\n{script}"), agent.name()])
}

/// A command that kills what the agent left running, and nothing else.
pub(crate) fn end_leftovers(lease_id: &str) -> Command {
    Command::shell(include_str!("end_leftovers.sh")).arg(format!("{MARK}={lease_id}"))
}
