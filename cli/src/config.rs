//! Lays flags over the file and the environment, and `sandlease config`.

use sandlease::{
    Config, Provider,
    runner::{Credential, Permissions, Workspace},
    sandbox::{LeaseRequest, Limits, Reuse},
};
use serde_json::{Value, json};

use crate::{
    args::{self, Global, Run, Sandbox},
    failure::{Failure, Outcome, SUCCESS},
    terminal::{print, print_json},
};

pub(crate) fn load(global: &Global) -> Result<Config, Failure> {
    let mut config = Config::load(global.config.as_deref())?;
    config.provider = global.provider.unwrap_or(config.provider);
    Ok(config)
}

/// For commands that start no work, which a bad mount or limit must not stop.
pub(crate) fn load_to_manage(global: &Global) -> Result<Config, Failure> {
    let mut config = load(global)?;
    (config.mounts, config.limits) = (Vec::new(), Limits::default());
    Ok(config)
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
        config =
            self.mcp_config.iter().try_fold(config, |config, it| config.with_mcp_config(it))?;
        Ok(self.json_schema.iter().try_fold(config, |config, it| config.with_json_schema(it))?)
    }
}

impl Sandbox {
    pub(crate) fn config(&self, global: &Global) -> Result<Config, Failure> {
        let mut config = load(global)?;
        config.allow_hosts.extend(self.allow.iter().flat_map(|hosts| hosts.0.clone()));
        config.deny_hosts.extend(self.deny.iter().flat_map(|hosts| hosts.0.clone()));
        config = self.mount.iter().try_fold(config, |config, it| config.with_mount(it))?;
        for variable in &self.env {
            // Not left to the parser, whose errors repeat the value.
            let wrong = || Failure::usage("write --env as NAME=VALUE");
            let (name, value) = variable.split_once('=').ok_or_else(wrong)?;
            config = config.with_env(name, value)?;
        }
        config.include.extend(self.include.iter().cloned());
        config.no_toolchains |= self.no_toolchains;
        config.clean |= self.clean;
        config.setup = self.setup.clone().or(config.setup);
        config.patch = self.patch.clone().or(config.patch);
        config.patch.as_deref().map_or(Ok(()), crate::changes::check_patch)?;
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
    let settings = describe(&config);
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
        Provider::Boxd => include_str!("templates/boxd.json"),
        _ => include_str!("templates/local.json"),
    }
}

/// The settings in force, with only the names of secrets.
fn describe(config: &Config) -> Value {
    let mounts = config.mounts.iter().map(|(a, b)| format!("{}:{}", a.display(), b.display()));
    let mut settings = json!({
        "provider": config.provider.to_string(),
        "stateDir": config.state_dir.as_ref().map(|folder| folder.to_string_lossy()),
        "model": config.model,
        "maxTurnsPerRun": config.max_turns,
        "timeoutSec": config.timeout.as_secs(),
        "timeoutMs": config.command_timeout.as_millis(),
        "dangerouslySkipPermissions": config.permissions == Permissions::Bypass,
        "reuseStrategy": match config.reuse {
            Reuse::PerAgent => "per-agent",
            Reuse::PerIssue => "per-issue",
            _ => "per-run",
        },
        "allowHosts": config.allow_hosts.iter().map(ToString::to_string).collect::<Vec<_>>(),
        "denyHosts": config.deny_hosts.iter().map(ToString::to_string).collect::<Vec<_>>(),
        "bridge": config.bridge.is_on,
        "companyName": config.identity.company_name,
        "owner": config.owner,
        "namePrefix": config.name_prefix,
        "promptTemplate": config.prompt_template,
        "env": config.env.keys().collect::<Vec<_>>(),
        "mount": mounts.collect::<Vec<_>>(),
        "include": config.include.iter().map(|path| path.to_string_lossy()).collect::<Vec<_>>(),
        "noToolchains": config.no_toolchains,
        "clean": config.clean,
        "memory": config.limits.memory,
        "cpus": config.limits.cpus,
        "processes": config.limits.processes,
        "disk": config.limits.disk,
        "setup": config.setup,
        "patch": config.patch.as_ref().map(|path| path.to_string_lossy()),
        "check": config.check,
        "checkRetries": config.check_retries,
        "tools": config.tools,
        "mcpConfig": config.mcp_servers().collect::<Vec<_>>(),
        "jsonSchema": config.json_schema,
        "systemPrompt": config.system_prompt,
        "credential": config.credential.as_ref().map(credential_kind),
    });
    if config.provider == Provider::ShoreGuard {
        let own = &config.shoreguard;
        (settings["shoreguardUrl"], settings["gateway"]) = (json!(own.url), json!(own.gateway));
        (settings["sandboxImage"], settings["gpu"]) = (json!(own.image), json!(own.gpu));
        settings["providers"] = json!(own.providers);
    } else if config.provider == Provider::Boxd {
        let own = &config.boxd;
        (settings["org"], settings["snapshot"]) = (json!(own.org), json!(own.snapshot));
        settings["vcpu"] = json!(own.vcpu);
    }
    settings
}

pub(crate) fn credential_kind(credential: &Credential) -> &'static str {
    if matches!(credential, Credential::ApiKey(_)) { "API key" } else { "OAuth token" }
}
