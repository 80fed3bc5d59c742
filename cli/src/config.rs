//! Lays flags over the file and the environment, and `sandlease config`.

use sandlease::{
    Config, Provider,
    runner::{Credential, Permissions, Workspace},
    sandbox::{LeaseRequest, Reuse},
};
use serde_json::{Value, json};

use crate::{
    args::{self, Global, Sandbox},
    failure::{Failure, Outcome, SUCCESS},
    terminal::{print, print_json},
};

pub(crate) fn load(global: &Global) -> Result<Config, Failure> {
    let mut config = global.config.iter().try_fold(Config::from_env(), Config::with_file)?;
    config.provider = global.provider.unwrap_or(config.provider);
    Ok(config)
}

impl Sandbox {
    pub(crate) fn config(&self, global: &Global) -> Result<Config, Failure> {
        let mut config = load(global)?;
        config.allow_hosts.extend(self.allow.iter().flat_map(|hosts| hosts.0.clone()));
        config.deny_hosts.extend(self.deny.iter().flat_map(|hosts| hosts.0.clone()));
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
