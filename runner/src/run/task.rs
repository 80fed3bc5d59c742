use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures::future::BoxFuture;
use sandlease_gate::Bridge;
use sandlease_sandbox_core::{Command, Execution, LeaseRequest, Route, RunId};
use secrecy::{ExposeSecret, SecretString};
use serde_json::{Value, json};

use super::{Step, prompt};
use crate::settings::kinds::path_to_json;
use crate::{ApplyOptions, Attempt, Error, ModelApi, Result, Review, Settings, Workspace};

pub(crate) type Attach = dyn Fn(Execution) -> BoxFuture<'static, ()> + Send + Sync;

/// What happens between the set-up and the save.
#[derive(Clone)]
pub(crate) enum Work {
    /// With the agents that it may choose from. The first is the default.
    Agent(Vec<ModelApi>),
    Command(Command, Arc<Attach>),
    /// Whatever the holder of a [`Job`](crate::Job) does.
    Job,
}

/// A prompt or a command, and how to run it. `Debug` shows neither, nor any secret.
#[derive(Clone, derive_more::Debug)]
#[debug("Task {{ workspace: {:?}, lease: {lease:?}, .. }}", settings.workspace)]
#[must_use]
pub struct Task {
    pub(crate) work: Work,
    pub(crate) prompt: String,
    /// Those that are a lease's count as they are in `lease`.
    pub(crate) settings: Settings,
    pub(crate) lease: LeaseRequest,
    /// A set-up or a check that is no command, by its key.
    pub(super) closures: BTreeMap<&'static str, Step>,
    pub(super) bridge: Option<Bridge>,
    /// Variables that are no settings, so a resume takes its own caller's.
    pub(super) defaults: BTreeMap<String, String>,
    /// The preparation's variables that do not come from this process.
    pub(super) prepare_secrets: BTreeMap<String, SecretString>,
    /// From when on a snapshot counts as made anew, if not from the run's start.
    pub(crate) prepared_since: Option<SystemTime>,
    /// Its files, where a batch has fixed them.
    pub(crate) pinned: Option<Workspace>,
    pub(crate) attempt: Option<Attempt>,
    pub(crate) id_prefix: Option<String>,
    pub(crate) earlier_prompts: Vec<String>,
    pub(crate) reviews: Option<RunId>,
}

impl Task {
    /// The cap of a run that has none of its own, nor one from its budget.
    pub const DEFAULT_CAP_USD: f64 = 25.0;
    /// The longest prompt: 16 MiB.
    pub const MAX_PROMPT_BYTES: usize = 16 << 20;

    /// A task in an empty workspace and a fresh sandbox, with ten minutes to finish. The prompt
    /// reaches the model as text: no `/command` or `@path` in it is acted on.
    pub fn new(prompt: impl Into<String>, api: ModelApi) -> Self {
        Self { prompt: prompt.into(), ..Self::of(Work::Agent(vec![api])) }
    }

    /// A task that runs a command in place of an agent, with the settings' variables and time
    /// limit. `attach` is given its streams, and must read them to their ends.
    ///
    /// With no workspace, preparation, set-up or patch, it leaves neither a record nor a change set.
    pub fn command(
        command: Command,
        attach: impl Fn(Execution) -> BoxFuture<'static, ()> + Send + Sync + 'static,
    ) -> Self {
        Self::of(Work::Command(command, Arc::new(attach)))
    }

    pub(crate) fn of(work: Work) -> Self {
        Self {
            work,
            prompt: String::new(),
            settings: Settings::default(),
            lease: LeaseRequest::default(),
            closures: BTreeMap::new(),
            bridge: None,
            defaults: BTreeMap::new(),
            prepare_secrets: BTreeMap::new(),
            prepared_since: None,
            pinned: None,
            attempt: None,
            id_prefix: None,
            earlier_prompts: Vec::new(),
            reviews: None,
        }
    }

    /// Lets its [harness](Self::with_harness), a reviewer or a batch's task name this API's agent.
    pub fn with_api(mut self, api: ModelApi) -> Self {
        if let Work::Agent(apis) = &mut self.work {
            apis.push(api);
        }
        self
    }

    /// Sets a variable unless its settings do. It is not stored with the run.
    pub fn with_default_env(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.defaults.insert(name.into(), value.into());
        self
    }

    /// Replaces all of its settings.
    pub fn with_settings(mut self, settings: Settings) -> Self {
        settings.fill(&mut self.lease);
        Self { settings, ..self }
    }

    /// Sets the files that the sandbox gets a copy of.
    pub fn with_workspace(mut self, workspace: Workspace) -> Self {
        self.settings.workspace = workspace.root().map(Into::into);
        self = if workspace.root().is_some() { self.replacing("workspace") } else { self };
        self = workspace.start().into_iter().fold(self, Self::with_cwd);
        self = match workspace.commit() {
            Some("HEAD") => self.clean(),
            from => from.into_iter().fold(self, Self::starting_from),
        };
        self = if workspace.omits_dependencies() { self.without_dependencies() } else { self };
        workspace.included().fold(self, Self::with_included)
    }

    /// As [`Workspace::with_included`], for whichever workspace it has when it starts.
    pub fn with_included(mut self, path: impl Into<PathBuf>) -> Self {
        let path = path.into();
        self.settings.layers.adds("include", json!([path_to_json(&path)]));
        self.settings.include.push(path);
        self
    }

    /// Gives the preparation alone a variable that this process need not have.
    pub fn with_prepare_secret(
        mut self,
        name: impl Into<String>,
        value: impl Into<String>,
    ) -> Self {
        let name = name.into();
        self.settings.layers.adds("prepareEnv", json!([name]));
        self.settings.prepare_env.push(name.clone());
        self.prepare_secrets.insert(name, value.into().into());
        self
    }

    /// Runs this before the agent, which starts only if it passes. Its changes are not the agent's.
    pub fn with_setup(mut self, setup: impl Into<Step>) -> Self {
        self.settings.setup = self.keep_closure("setup", setup.into());
        self.replacing("setup")
    }

    /// Runs this once the agent has succeeded and its changes are saved. The run fails if it does.
    pub fn with_check(mut self, check: impl Into<Step>) -> Self {
        self.settings.check = self.keep_closure("check", check.into());
        self.replacing("check")
    }

    /// Adds to the request for a sandbox. The hosts and labels of `lease` join the task's, and
    /// whatever it leaves at its default stays as it was. [`lease_mut`](Self::lease_mut) replaces.
    pub fn with_lease(mut self, lease: LeaseRequest) -> Self {
        let own = &mut self.lease;
        join(&mut own.access.allowed_hosts, lease.access.allowed_hosts);
        join(&mut own.access.denied_hosts, lease.access.denied_hosts);
        join(&mut own.access.private_hosts, lease.access.private_hosts);
        overlay(&mut own.access.uplink, lease.access.uplink);
        let place = |route: &Route| (route.url_variable.clone(), route.forwarded_port);
        let places: Vec<_> = lease.access.routes.iter().map(place).collect();
        own.access.routes.retain(|old| !places.contains(&place(old)));
        own.access.routes.extend(lease.access.routes);
        own.access.approver = lease.access.approver.or(own.access.approver.take());
        overlay(&mut own.access.approval_timeout, lease.access.approval_timeout);
        overlay(&mut own.identity.company, lease.identity.company);
        overlay(&mut own.identity.agent, lease.identity.agent);
        overlay(&mut own.identity.company_name, lease.identity.company_name);
        overlay(&mut own.identity.agent_name, lease.identity.agent_name);
        overlay(&mut own.identity.issue, lease.identity.issue);
        overlay(&mut own.identity.run, lease.identity.run);
        overlay(&mut own.spec, lease.spec);
        overlay(&mut own.reuse, lease.reuse);
        overlay(&mut own.wait, lease.wait);
        overlay(&mut own.expires_at, lease.expires_at);
        own.labels.extend(lease.labels);
        self
    }

    /// Names the run, in place of a random id. Its changes are saved under this id.
    pub fn with_run_id(mut self, id: impl Into<RunId>) -> Self {
        self.lease.identity.run = Some(id.into().into());
        self
    }

    /// Sets a variable for the agent and its shell. The agent can read it.
    pub fn with_env(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        let (name, value) = (name.into(), value.into());
        self.settings.layers.adds("env", json!({&name: value}));
        self.settings.env.insert(name, value.into());
        self
    }

    /// Gives the agent `PREFIX_RUN_ID` and, where its identity has them, `PREFIX_AGENT_ID`,
    /// `PREFIX_COMPANY_ID` and its issue's id in `PREFIX_TASK_ID`.
    pub fn with_id_variables(self, prefix: impl Into<String>) -> Self {
        Self { id_prefix: Some(prefix.into()), ..self }
    }

    /// Adds to the agent's system prompt, up to 1 MiB in all.
    pub fn with_system_prompt(mut self, text: impl AsRef<str>) -> Self {
        let all: Vec<_> = self.settings.system_prompt.as_deref().into_iter().collect();
        let all = [&all[..], &[text.as_ref()]].concat().join("\n\n");
        self.settings.system_prompt = Some(all).filter(|all| !all.trim().is_empty());
        self.replacing("systemPrompt")
    }

    /// Adds an MCP server, as an entry of `mcpServers` in `.mcp.json`, and allows its tools. A
    /// server with a `command` runs inside the sandbox.
    pub fn with_mcp_server(mut self, name: impl Into<String>, config: Value) -> Self {
        let name = name.into();
        self.settings.layers.adds("mcpConfig", json!({&name: config}));
        self.settings.mcp_servers.0.insert(name, config);
        self
    }

    /// Lets the sandbox's shell call its orchestrator. The run fails before the agent starts if the
    /// bridge does not work from inside.
    pub fn with_bridge(mut self, bridge: Bridge) -> Self {
        self.settings.bridge.is_on = true;
        Self { bridge: Some(bridge), ..self }
    }

    /// The sandbox that it asks for.
    pub fn lease(&self) -> &LeaseRequest {
        &self.lease
    }

    /// The same, to take something away from it.
    pub fn lease_mut(&mut self) -> &mut LeaseRequest {
        &mut self.lease
    }

    fn replacing(mut self, key: &'static str) -> Self {
        self.settings.layers.replaces(key);
        self
    }

    /// Gives a command's text instead, which is a setting.
    fn keep_closure(&mut self, key: &'static str, step: Step) -> Option<String> {
        let text = step.text().map(str::to_owned);
        self.closures.remove(key);
        self.closures.extend(text.is_none().then_some((key, step)));
        text
    }

    pub(super) fn setup(&self) -> Option<Step> {
        self.closures.get("setup").cloned().or(self.settings.setup.clone().map(Into::into))
    }

    pub(crate) fn check(&self) -> Option<Step> {
        self.closures.get("check").cloned().or(self.settings.check.clone().map(Into::into))
    }

    pub(crate) fn resumes(&self) -> Option<RunId> {
        self.settings.resume.as_ref().map(Into::into)
    }

    pub(crate) fn apis(&self) -> &[ModelApi] {
        if let Work::Agent(apis) = &self.work { apis } else { &[] }
    }

    pub(crate) fn api(&self) -> Option<&ModelApi> {
        self.api_of(self.settings.harness.as_deref(), "harness").ok().or(self.apis().first())
    }

    /// That of this agent, which the setting `key` names, or else the first.
    fn api_of(&self, harness: Option<&str>, key: &'static str) -> Result<&ModelApi> {
        let found = self.apis().iter().find(|api| harness.is_none_or(|it| it == api.agent.name()));
        found.ok_or_else(|| {
            let (name, known) = (harness.unwrap_or_default(), self.harnesses().join(", "));
            let step = "install that agent and set a valid key for it, or choose another";
            Error::invalid(format!("the harness {name:?} is not set up, only {known}; {step}"))
                .about(key)
        })
    }

    fn harnesses(&self) -> Vec<&'static str> {
        self.apis().iter().map(|api| api.agent.name()).collect()
    }

    pub(crate) fn reviewer<'a>(&self, text: &'a str) -> Result<(&'static str, &'a str)> {
        let (harness, model) = crate::agent::harness_and_model(text, &self.harnesses());
        let api = self.api_of(harness.or(self.settings.harness.as_deref()), "review")?;
        Ok((api.agent.name(), model))
    }

    pub(crate) fn variables(&self) -> impl Iterator<Item = (&str, &str)> {
        let own = self.settings.env.iter().map(|(name, value)| (&**name, value.expose_secret()));
        let defaults = self.defaults.iter().filter(|it| !self.settings.prepare_env.contains(it.0));
        defaults.map(|(name, value)| (&**name, &**value)).chain(own)
    }

    /// Where the agent, a command, a set-up and a check start, from the workspace.
    pub(crate) fn cwd(&self) -> &Path {
        self.settings.cwd.as_deref().unwrap_or(Path::new("."))
    }

    pub(crate) fn system_prompt(&self) -> String {
        let template = self.settings.prompt_template.as_ref();
        let template = template.map(|it| prompt::fill(it, &self.lease.identity));
        let parts = template.filter(|it| *it != self.prompt).into_iter();
        parts.chain(self.settings.system_prompt.clone()).map(|part| part + "\n\n").collect()
    }

    pub(crate) fn workspace(&self) -> Result<Workspace> {
        let Some(pinned) = &self.pinned else {
            let root = self.settings.workspace.as_ref();
            return self.settings.shape(root.map_or(Ok(Workspace::empty()), Workspace::folder)?);
        };
        Ok(pinned.clone())
    }

    pub(crate) fn apply_options(&self) -> ApplyOptions {
        let options = ApplyOptions::new();
        let options = if self.settings.include_held { options.with_held() } else { options };
        // A reviewer does not see the commits.
        if self.settings.review.is_some() { options.without_commits() } else { options }
    }

    /// For a set-up, a check or a command.
    pub(super) fn step_timeout(&self) -> Duration {
        if self.api().is_some() { self.settings.timeout } else { self.settings.command_timeout }
    }

    /// Whether it has a record and a change set.
    pub(super) fn is_kept(&self) -> bool {
        let has_files = self.settings.workspace.is_some() || self.settings.patch.is_some();
        let has_steps = self.setup().is_some() || self.settings.prepare.is_some();
        !matches!(self.work, Work::Command(..)) || has_files || has_steps
    }

    /// A task with the same means and limits that shares nothing of this one's work or access.
    pub(crate) fn for_reviewer(&self, prompt: String) -> Self {
        let mut task =
            Self { prompt, id_prefix: self.id_prefix.clone(), ..Self::of(self.work.clone()) };
        (task.defaults, task.attempt) = (self.defaults.clone(), self.attempt.clone());
        let (own, lease) = (&self.settings, &mut task.lease);
        (lease.spec, lease.labels) = (self.lease.spec.clone(), self.lease.labels.clone());
        lease.identity.company = self.lease.identity.company.clone();
        lease.access.uplink = self.lease.access.uplink.clone();
        let settings = &mut task.settings;
        (settings.timeout, settings.max_budget_usd) = (own.timeout, own.max_budget_usd);
        (settings.transcripts, settings.transcript_ttl) = (own.transcripts, own.transcript_ttl);
        (settings.budget, settings.env) = (own.budget.clone(), own.env.clone());
        (settings.prices, settings.no_cap) = (own.prices.clone(), own.no_cap);
        settings.harness.clone_from(&own.harness);
        task
    }

    /// Refuses what no single setting shows to be wrong.
    pub(crate) fn validate(&self) -> Result<()> {
        self.lease.check(SystemTime::now())?;
        let settings = &self.settings;
        let refuse = |key, message: &str| Err(Error::invalid(message).about(key));
        let has_no_folder = |path: &Path| path.is_dir() || !path.parent().is_some_and(Path::is_dir);
        let is_bridges =
            |name: &str| self.bridge.iter().flat_map(Bridge::variables).any(|it| it == name);
        let variable = |is_it: &dyn Fn(&str) -> bool| settings.env.keys().find(|it| is_it(it));
        if self.lease.identity.run.as_ref().is_some_and(|id| id.eq_ignore_ascii_case("last")) {
            refuse("runId", "`last` stands for the latest run; give this run another id")
        } else if let Some(path) = settings.patch.as_ref().filter(|path| has_no_folder(path)) {
            refuse("patch", &format!("a patch needs a file in a folder that exists, not {path:?}"))
        } else if let Some(name) = variable(&is_bridges) {
            refuse("env", &format!("{name} must not be in the environment, as the bridge sets it"))
        } else if let Some(name) = variable(&|name| settings.prepare_env.contains(&name.into())) {
            refuse("env", &format!("{name} is the preparation's alone; give it only once"))
        } else if let Work::Command(command, _) = &self.work {
            Ok(command.check()?)
        } else if self.api().is_none() {
            Ok(())
        } else if self.prompt.trim().is_empty() {
            Err(Error::invalid("the prompt is empty; say what the agent should do"))
        } else if self.prompt.len() > Self::MAX_PROMPT_BYTES {
            Err(Error::invalid("the prompt is over 16 MiB; put large input in the workspace"))
        } else if settings.cwd.is_some() && settings.workspace.is_none() {
            refuse("cwd", "there is no folder to start in; name a workspace")
        } else if settings.from.is_some() && settings.workspace.is_none() {
            refuse("from", "there is no repository to start from; name a workspace")
        } else if settings.apply && settings.workspace.is_none() {
            refuse("workspace", "there is nothing to apply to; name a workspace")
        } else {
            self.api_of(settings.harness.as_deref(), "harness")?.agent.check(settings, "")?;
            let Some(reviewer) = &settings.review else { return Ok(()) };
            Review::check_models(settings.model.as_deref(), self.reviewer(reviewer)?.1)
        }
    }
}

impl Settings {
    /// `workspace` with [`include`](Self::include), [`clean`](Self::clean), [`from`](Self::from) and
    /// [`no_toolchains`](Self::no_toolchains) applied.
    ///
    /// # Errors
    /// As [`Workspace::with_included`].
    pub fn shape(&self, workspace: Workspace) -> Result<Workspace> {
        let whole = self.include.iter().try_fold(workspace, Workspace::with_included)?;
        let whole = if self.clean { whole.clean() } else { whole };
        let whole = self.from.iter().fold(whole, Workspace::starting_from);
        Ok(if self.no_toolchains { whole.without_dependencies() } else { whole })
    }
}

/// Takes `new` unless it is the default.
fn overlay<T: Default + PartialEq>(old: &mut T, new: T) {
    if new != T::default() {
        *old = new;
    }
}

fn join<T: PartialEq>(old: &mut Vec<T>, mut new: Vec<T>) {
    new.retain(|it| !old.contains(it));
    old.append(&mut new);
}
