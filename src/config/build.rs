//! Turns settings into a provider, a runner and a task.

use std::path::Path;
use std::sync::Arc;

use super::{Config, Provider};
use crate::gate::Gatekeeper;
use crate::naming::{NameRule, Namer};
use crate::runner::agent::{BUILT_IN, harness_and_model};
use crate::runner::{Budgets, ChangeStore, Records, Runner, Task};
use crate::sandbox::{
    self, LeaseRequest, Leases, LeasesBuilder, Reuse, SandboxProvider, Spec, SqliteStore,
};
use crate::{Error, Result};

/// What a [`Config`] opens, on one provider and one connection to the store.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Services {
    /// Starts runs, and has their leases and change sets.
    pub runner: Runner,
    /// The grants and the audit log of its sandboxes.
    pub gatekeeper: Gatekeeper,
    /// The budgets that its runs draw on.
    pub budgets: Budgets,
}

impl Config {
    /// Opens the provider, and the store in the state folder.
    ///
    /// # Errors
    /// If a setting is wrong or unsupported, or the state folder cannot be used.
    pub fn open(&self) -> Result<Services> {
        let state = self.state()?;
        // First, so that a bad setting makes nothing.
        let provider = match self.provider {
            #[cfg(feature = "local")]
            Provider::Local => Arc::new(self.local_provider(state)?),
            _ => self.remote_provider()?,
        };
        let store = Arc::new(SqliteStore::open(state)?);
        let gatekeeper = Gatekeeper::new(provider.clone(), store.clone());
        let mut leases = Leases::builder(provider, store).with_egress_hook(gatekeeper.clone());
        leases = self.owner.iter().fold(leases, |leases, owner| leases.with_owner(owner));
        leases = self.name_prefix.iter().fold(leases, |leases, it| leases.with_name_prefix(it));
        leases = self.snapshot_limit.into_iter().fold(leases, LeasesBuilder::with_snapshot_limit);
        let runner = Runner::new(leases.build()?, self.change_store()?);
        let secrets = self.credential.iter().flat_map(|credential| credential.variables());
        secrets.map(|it| it.1).chain(&self.openai_key).for_each(|it| runner.records().mask(it));
        Ok(Services { budgets: runner.budgets(), runner, gatekeeper })
    }

    /// Only the runner of [`open`](Self::open).
    ///
    /// # Errors
    /// As `open`.
    pub fn runner(&self) -> Result<Runner> {
        Ok(self.open()?.runner)
    }

    /// Only the gatekeeper of [`open`](Self::open).
    ///
    /// # Errors
    /// As `open`.
    pub fn gatekeeper(&self) -> Result<Gatekeeper> {
        Ok(self.open()?.gatekeeper)
    }

    /// Checks all that can be checked without a run, a sandbox or the state folder.
    ///
    /// # Errors
    /// The first setting that is wrong or unsupported.
    pub fn check(&self) -> Result<()> {
        if self.provider != Provider::Local {
            let provider = self.remote_provider()?;
            provider.capabilities().check_spec(&self.spec())?;
            provider.capabilities().check_access(&self.any_lease_request().access)?;
        }
        self.settings().normalize()?;
        self.limits.check()?;
        self.check_network()?;
        for (host, _) in &self.mounts {
            host.metadata().map_err(|error| {
                Error::config(format!("cannot mount {}: {error}; check the path", host.display()))
            })?;
        }
        self.bridge()?;
        if let Some(prefix) = &self.name_prefix {
            Namer::new("", NameRule::LOCAL).with_prefix(prefix).map_err(sandbox::Error::from)?;
        }
        if self.credential.is_some() || self.harness.is_some() || self.cloud.name().is_some() {
            self.model_api()?;
        }
        Ok(())
    }

    /// The saved change sets. Reading and applying them needs no provider.
    ///
    /// # Errors
    /// If there is no state folder.
    pub fn change_store(&self) -> Result<ChangeStore> {
        let state = self.state()?;
        let store = ChangeStore::new(state.join("changes")).with_excluded(state);
        let secrets = self.secret_files.iter().chain(&self.kubernetes.kubeconfig);
        Ok(secrets.cloned().chain(self.cloud.files()).fold(store, ChangeStore::with_excluded))
    }

    /// The records of runs. Reading them needs no provider.
    ///
    /// # Errors
    /// If there is no state folder.
    pub fn records(&self) -> Result<Records> {
        self.change_store().map(Records::new)
    }

    /// What sandboxes are made of.
    pub fn spec(&self) -> Spec {
        let mut spec = Spec::default();
        if self.provider == Provider::ShoreGuard {
            (spec.image, spec.gpu) = (self.shoreguard.image.clone(), self.shoreguard.gpu);
            spec.service_credentials.extend(self.shoreguard.providers.iter().cloned());
        } else if self.provider == Provider::Boxd {
            (spec.image, spec.cpus) =
                (self.boxd.snapshot.clone(), self.limits.cpus.or(self.boxd.vcpu));
        } else if self.provider != Provider::Local {
            spec.limits = self.limits;
        }
        spec.image = self.image.clone().or(spec.image);
        spec
    }

    /// The sandbox to ask for.
    ///
    /// # Errors
    /// If the reuse strategy lacks its id.
    pub fn lease_request(&self) -> Result<LeaseRequest> {
        let lacks = match self.reuse {
            Reuse::PerAgent if self.identity.agent.is_none() => Some("agent"),
            Reuse::PerIssue if self.identity.issue.is_none() => Some("issue"),
            _ => None,
        };
        if let Some(id) = lacks {
            let message = format!("reuse per {id} needs an {id} id; give one");
            return Err(Error::config(message).about(id));
        }
        self.check_network()?;
        Ok(self.any_lease_request())
    }

    fn check_network(&self) -> Result<()> {
        let mut rules = self.allow_hosts.iter().chain(&self.private_hosts);
        if let Some(rule) = rules.find(|it| it.pattern().rsplit('.').next() == Some("localhost")) {
            let message = format!(
                "{rule} is the sandbox's own loopback; to reach this machine's, forward the port"
            );
            return Err(Error::config(message).about("forward"));
        }
        if self.allow_hosts.is_empty() && self.private_hosts.is_empty() && !self.bridge.is_on {
            return Ok(());
        }
        Ok(self.uplink.check()?)
    }

    /// For a caller that fills in the identity itself.
    pub(super) fn any_lease_request(&self) -> LeaseRequest {
        let mut request = LeaseRequest::default().with_spec(self.spec());
        self.settings().fill(&mut request);
        request.access.uplink = self.uplink.clone();
        request
    }

    /// A task with these settings. Its workspace is empty unless they name one.
    ///
    /// With a blank `prompt`, the prompt is the template, or a standard one if there is an agent
    /// id. Otherwise the template, if any, is added to the system prompt.
    ///
    /// # Errors
    /// As [`lease_request`](Self::lease_request) and [`model_api`](Self::model_api), and on the
    /// local provider as [`find_agent`](Self::find_agent).
    pub fn task(&self, prompt: impl Into<String>) -> Result<Task> {
        let prompt = prompt.into();
        let standing = [&self.prompt_template, &self.identity.agent, &self.resume];
        if prompt.trim().is_empty() && standing.iter().all(|it| it.is_none()) {
            return Err(Error::config("there is no prompt; give one, or set promptTemplate"));
        }
        let api = self.model_api()?;
        let own = api.agent().name();
        let mut task = self.configure(Task::new(prompt, api))?;
        let reviewer = self.review.as_ref().and_then(|it| harness_and_model(it, &[]).0);
        for name in BUILT_IN {
            let is_needed = name == own || Some(name) == reviewer;
            let is_there =
                || (self.provider == Provider::Local).then(|| self.find_agent(name)).transpose();
            match self.api_of(Some(name)).and_then(|api| is_there().map(|_| api)) {
                Err(error) if is_needed => return Err(error),
                Ok(api) if name != own => task = task.with_api(api),
                _ => {}
            }
        }
        Ok(task)
    }

    /// Gives these settings to a task, such as a [command](Task::command), in place of its own.
    ///
    /// # Errors
    /// As [`lease_request`](Self::lease_request) and [`bridge`](Self::bridge()).
    pub fn configure(&self, task: Task) -> Result<Task> {
        let mut task = task.with_settings(self.settings()).with_id_variables("PAPERCLIP");
        task = self.passed().fold(task, |task, (name, value)| task.with_default_env(name, value));
        *task.lease_mut() = self.lease_request()?;
        Ok(self.bridge()?.into_iter().fold(task, Task::with_bridge))
    }

    pub(super) fn state(&self) -> Result<&Path> {
        let missing = || Error::config("there is no state folder; set SANDLEASE_STATE_DIR or HOME");
        self.state_dir.as_deref().ok_or_else(missing)
    }

    fn remote_provider(&self) -> Result<Arc<dyn SandboxProvider>> {
        self.check_remote()?;
        match self.provider {
            Provider::Custom => (self.custom.clone())
                .ok_or_else(|| Error::config("give the provider with `Config::with_provider`")),
            #[cfg(feature = "docker")]
            Provider::Docker => Ok(Arc::new(self.docker_provider()?)),
            #[cfg(feature = "kubernetes")]
            Provider::Kubernetes => {
                let model_url = self.cloud.base_url().or(self.base_url.clone());
                let builder = self.kubernetes.clone().builder(model_url.as_deref());
                Ok(Arc::new(builder.with_network(self.network.clone()).build()?))
            }
            #[cfg(feature = "shoreguard")]
            Provider::ShoreGuard => {
                let (client, gateway) = self.shoreguard.client()?;
                Ok(Arc::new(crate::shoreguard::ShoreGuardProvider::new(client, gateway)))
            }
            #[cfg(feature = "boxd")]
            Provider::Boxd => Ok(Arc::new(crate::boxd::BoxdProvider::new(self.boxd.client()?))),
            other => Err(Error::unsupported(format!(
                "this build has no {other} provider; turn on sandlease's `{other}` feature"
            ))),
        }
    }

    #[cfg(feature = "local")]
    fn local_provider(&self, state: &Path) -> Result<crate::local::LocalProvider> {
        use crate::local::{LocalBuilder, LocalProvider, Mount};
        let tools = if self.no_toolchains { Default::default() } else { self.toolchains.clone() };
        let mut builder = LocalProvider::builder(state.join("sandboxes"))
            .with_hidden(state)
            .with_location("")
            .with_limits(self.limits)
            .with_toolchains(tools)
            // A bad file stops runs, but must not stop the tidying up after them.
            .with_certificates(self.uplink.certificates().unwrap_or_default())
            .with_network(self.network.clone());
        builder = self.host.home.iter().fold(builder, LocalBuilder::with_hidden);
        builder = self.host.program("bwrap").into_iter().fold(builder, LocalBuilder::with_bwrap);
        for (host, inside) in &self.mounts {
            builder = builder.with_mount(Mount::new(host, inside));
        }
        for (name, path) in self.all_programs() {
            builder = builder.with_program(name, path);
        }
        Ok(builder.build()?)
    }
}
