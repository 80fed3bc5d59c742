//! Loads the settings, and `sandlease config`.

use std::path::PathBuf;

use sandlease::runner::{Credential, Records, Runner, Workspace};
use sandlease::sandbox::Limits;
use sandlease::{Config, Provider};

use crate::Global;
use crate::failure::{Failure, Outcome, SUCCESS};
use crate::terminal::print;

pub(crate) fn load(global: &Global) -> Result<Config, Failure> {
    let mut config = Config::load(global.config.as_deref())?;
    if let Some(provider) = global.provider {
        config = config.with_setting("provider", provider.to_string())?;
    }
    config.docker.progress = Some(crate::progress::set_detail);
    Ok(config)
}

/// For commands that start no work, which a bad mount or limit must not stop.
pub(crate) fn load_to_manage(global: &Global) -> Result<Config, Failure> {
    let mut config = load(global)?;
    (config.mounts, config.limits) = (Vec::new(), Limits::default());
    Ok(config)
}

impl Global {
    pub(crate) fn runner(&self) -> Result<Runner, Failure> {
        Ok(load_to_manage(self)?.runner()?)
    }

    pub(crate) fn records(&self) -> Result<Records, Failure> {
        Ok(load_to_manage(self)?.records()?)
    }
}

/// The git repository that the user stands in, unless another folder is named.
pub(crate) fn default_workspace(config: &mut Config) -> Result<(), Failure> {
    let named = config.workspace.as_ref().map(Workspace::folder);
    let workspace = named.unwrap_or_else(|| Workspace::discover("."))?;
    config.workspace = workspace.root().map(Into::into);
    config.cwd = config.cwd.take().or(workspace.start().map(Into::into));
    Ok(())
}

pub(crate) fn check(file: Option<PathBuf>, mut global: Global) -> Outcome {
    global.config = file.or(global.config);
    let config = load(&global)?;
    config.check()?;
    let mut settings = config.describe();
    settings["stateDir"] = config.state_dir.as_ref().map(|it| it.to_string_lossy()).into();
    settings["credential"] = credential_kind(&config).into();
    let mut all = settings.as_object().into_iter().flatten();
    global.report(&settings, || all.try_for_each(|(key, it)| print(format_args!("{key}: {it}"))))
}

pub(crate) fn template(provider: Provider) -> Outcome {
    let text = match provider {
        Provider::ShoreGuard => include_str!("templates/shoreguard.json"),
        Provider::Docker => include_str!("templates/docker.json"),
        Provider::Kubernetes => include_str!("templates/kubernetes.json"),
        Provider::Boxd => include_str!("templates/boxd.json"),
        _ => include_str!("templates/local.json"),
    };
    Ok(print(text.trim_end()).map(|()| SUCCESS)?)
}

pub(crate) fn credential_kind(config: &Config) -> Option<&'static str> {
    if config.harness.as_deref() == Some("codex") {
        return config.openai_key.as_ref().map(|_| "API key");
    }
    if let Some(cloud) = config.cloud.name() {
        return Some(cloud);
    }
    Some(match config.credential.as_ref()? {
        Credential::ApiKey(_) => "API key",
        Credential::AuthToken { .. } => "auth token",
        _ => "OAuth token",
    })
}
