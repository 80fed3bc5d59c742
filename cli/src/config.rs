//! Lays flags over the file and the environment, and `sandlease config`.

use std::path::Path;

use sandlease::{
    Config, Provider,
    runner::{Credential, Workspace},
    sandbox::{LeaseRequest, Limits, Reuse},
};

use crate::{
    args::{self, Global, Run, Sandbox},
    failure::{Failure, Outcome, SUCCESS},
    terminal::{print, print_json},
};

pub(crate) fn load(global: &Global) -> Result<Config, Failure> {
    let mut config = Config::load(global.config.as_deref())?;
    config.provider = global.provider.unwrap_or(config.provider);
    config.docker.progress = Some(crate::progress::set_detail);
    Ok(config)
}

/// For commands that start no work, which a bad mount or limit must not stop.
pub(crate) fn load_to_manage(global: &Global) -> Result<Config, Failure> {
    let mut config = load(global)?;
    (config.mounts, config.limits) = (Vec::new(), Limits::default());
    Ok(config)
}

/// Refuses a place for the patch that cannot work, before anything is spent.
fn check_patch(path: &Path) -> Result<(), Failure> {
    let whole = std::path::absolute(path).ok();
    if whole.is_some_and(|it| !it.is_dir() && it.parent().is_some_and(Path::is_dir)) {
        return Ok(());
    }
    Err(Failure::usage(format!("--patch needs a file in a folder that exists, not {path:?}")))
}

fn in_flag(flag: &str, error: sandlease::Error) -> Failure {
    Failure { message: format!("{flag}: {error}"), ..error.into() }
}

impl Run {
    pub(crate) fn config(&self, global: &Global) -> Result<Config, Failure> {
        let mut config = self.sandbox.config(global)?;
        config.model = self.model.clone().or(config.model);
        config.max_turns = self.max_turns.or(config.max_turns);
        config.claude = self.claude.clone();
        config.check = self.check.clone().or(config.check);
        config.check_retries = self.check_retries.unwrap_or(config.check_retries);
        if self.check_retries > Some(0) && config.check.is_none() {
            return Err(Failure::usage("--check-retries needs a check; give one with --check"));
        }
        config.system_prompt = self.system_prompt.clone().or(config.system_prompt);
        if let Some(lists) = &self.tools {
            let names = lists.iter().flat_map(|list| list.split([',', ' ']));
            config.tools = Some(names.filter(|it| !it.is_empty()).map(Into::into).collect());
        }
        let config = self.mcp_config.iter().try_fold(config, |all, it| all.with_mcp_config(it));
        let config = config.map_err(|error| in_flag("--mcp-config", error))?;
        let config = self.json_schema.iter().try_fold(config, |all, it| all.with_json_schema(it));
        config.map_err(|error| in_flag("--json-schema", error))
    }
}

impl Sandbox {
    pub(crate) fn config(&self, global: &Global) -> Result<Config, Failure> {
        let mut config = load(global)?;
        config.allow_hosts.extend(self.allow.iter().flat_map(|hosts| hosts.0.clone()));
        config.deny_hosts.extend(self.deny.iter().flat_map(|hosts| hosts.0.clone()));
        config.private_hosts.extend(self.allow_private.iter().flat_map(|hosts| hosts.0.clone()));
        config.forwards.extend(self.forward.iter().cloned());
        config = self.mount.iter().try_fold(config, |config, it| config.with_mount(it))?;
        for variable in &self.env {
            // Not left to the parser, whose errors repeat the value.
            let wrong = || Failure::usage("write --env as NAME=VALUE");
            let (name, value) = variable.split_once('=').ok_or_else(wrong)?;
            config = config.with_env(name, value)?;
        }
        config.image = self.image.clone().or(config.image);
        config.include.extend(self.include.iter().cloned());
        config.no_toolchains |= self.no_toolchains;
        config.clean |= self.clean;
        config.setup = self.setup.clone().or(config.setup);
        config.patch = self.patch.clone().or(config.patch);
        config.patch.as_deref().map_or(Ok(()), check_patch)?;
        let limits = &mut config.limits;
        (limits.memory, limits.disk) = (self.memory.or(limits.memory), self.disk.or(limits.disk));
        limits.cpus = self.cpus.or(limits.cpus);
        limits.processes = self.processes.or(limits.processes);
        config.bridge.is_on |= self.bridge;
        config.reuse = self.reuse.clone().map_or(config.reuse, Reuse::Key);
        if let Some(timeout) = self.timeout {
            (config.timeout, config.command_timeout) = (timeout, timeout);
        }
        let identity = &mut config.identity;
        (identity.company, identity.issue) = (self.company.clone(), self.issue.clone());
        (identity.agent, identity.agent_name) = (self.agent.clone(), self.agent_name.clone());
        identity.run = self.run_id.clone();
        Ok(config)
    }

    pub(crate) fn complete(&self, request: LeaseRequest) -> LeaseRequest {
        let mut request = request.with_wait(self.wait.unwrap_or_default());
        if self.ask {
            request.access = crate::ask::ask(request.access);
        }
        self.label.iter().fold(request, |request, (key, value)| request.with_label(key, value))
    }

    pub(crate) fn workspace(&self) -> Result<Workspace, Failure> {
        Ok(self.workspace.as_ref().map_or_else(|| Workspace::discover("."), Workspace::folder)?)
    }
}

pub(crate) fn check(args: args::Config, mut global: Global) -> Outcome {
    if let Some(provider) = args.template {
        print(template(provider).trim_end())?;
        return Ok(SUCCESS);
    }
    global.config = args.file.or(global.config);
    let config = load(&global)?;
    config.check()?;
    let mut settings = config.describe();
    settings["stateDir"] = config.state_dir.as_ref().map(|it| it.to_string_lossy()).into();
    settings["credential"] = config.credential.as_ref().map(credential_kind).into();
    if global.json {
        print_json(&settings)?;
    } else {
        for (key, value) in settings.as_object().into_iter().flatten() {
            print(format_args!("{key}: {value}"))?;
        }
    }
    Ok(SUCCESS)
}

fn template(provider: Provider) -> &'static str {
    match provider {
        Provider::ShoreGuard => include_str!("templates/shoreguard.json"),
        Provider::Docker => include_str!("templates/docker.json"),
        Provider::Kubernetes => include_str!("templates/kubernetes.json"),
        Provider::Boxd => include_str!("templates/boxd.json"),
        _ => include_str!("templates/local.json"),
    }
}

pub(crate) fn credential_kind(credential: &Credential) -> &'static str {
    match credential {
        Credential::ApiKey(_) => "API key",
        Credential::AuthToken { .. } => "auth token",
        _ => "OAuth token",
    }
}
