#![doc = include_str!("../README.md")]

mod builder;
mod cluster;
mod create;
mod isolation;
mod pod;

use std::sync::Arc;
use std::time::SystemTime;

pub use builder::KubernetesBuilder;
use cluster::{Cluster, error};
use kube::api::ListParams;
use sandlease_gate::Relay;
use sandlease_sandbox_core::{
    Access, Attachment, Capabilities, Command, Execution, Labels, NewSandbox, Persistence, Result,
    Route, Sandbox, SandboxName, SandboxProvider, Spec, async_trait,
};

/// Makes pods in one namespace. A spec must name an image that has bash, Perl, git and the GNU
/// tools. `rbac.yaml` in this crate has the rights that it needs.
///
/// A parked pod keeps its files and its share of a node. A pod ends by itself at its lease's
/// deadline, and its files go with it. One with unsaved work ends only its processes then, and
/// stays as long as a kept one.
#[derive(Debug)]
pub struct KubernetesProvider {
    cluster: Arc<Cluster>,
    capabilities: Capabilities,
    relay: Relay,
    settings: KubernetesBuilder,
}

#[async_trait]
impl SandboxProvider for KubernetesProvider {
    fn capabilities(&self) -> &Capabilities {
        &self.capabilities
    }

    async fn check(&self, spec: &Spec) -> Result<()> {
        self.capabilities.check_spec(spec)?;
        self.check_policies().await.map(drop)
    }

    async fn create(&self, new: &NewSandbox) -> Result<Sandbox> {
        self.make(new).await
    }

    async fn inspect(&self, name: &SandboxName) -> Result<Option<Sandbox>> {
        let found = self.cluster.pods().await?.get_opt(name.as_str()).await.map_err(error)?;
        Ok(found.as_ref().and_then(pod::describe))
    }

    async fn list(&self, labels: &Labels) -> Result<Vec<Sandbox>> {
        let ours = ListParams::default().labels(&format!("{}={}", pod::MANAGER, pod::SANDBOX));
        let pods = self.cluster.pods().await?.list(&ours).await.map_err(error)?;
        Ok(pods.iter().filter_map(pod::describe).filter(|it| it.has_labels(labels)).collect())
    }

    async fn exec(&self, sandbox: &Sandbox, command: Command) -> Result<Execution> {
        self.relay.exec(sandbox, command).await
    }

    async fn set_egress(&self, sandbox: &Sandbox, access: &Access) -> Result<()> {
        self.capabilities.check_access(access)?;
        self.relay.set_egress(sandbox, access).await
    }

    async fn open_routes(&self, sandbox: &Sandbox, routes: &[Route]) -> Result<Attachment> {
        self.relay.open_routes(sandbox, routes).await
    }

    async fn stop(&self, sandbox: &Sandbox) -> Result<()> {
        self.relay.stop(sandbox).await
    }

    async fn wake(&self, sandbox: &Sandbox) -> Result<Persistence> {
        if let Some(restarts) = pod::out_of_memory(&self.cluster.find_running(sandbox).await?) {
            let seen = serde_json::json!({pod::RESTARTS: restarts.to_string()});
            self.cluster.annotate(sandbox, seen).await?;
        }
        // The policies may have changed while it was parked.
        self.deny_all().await.map(|()| Persistence::Files)
    }

    async fn renew(&self, sandbox: &Sandbox, labels: &Labels, deadline: SystemTime) -> Result<()> {
        self.cluster.annotate(sandbox, pod::annotations(labels, &[deadline])).await
    }

    async fn renew_keeping(
        &self,
        sandbox: &Sandbox,
        labels: &Labels,
        stop_at: SystemTime,
        deadline: SystemTime,
    ) -> Result<()> {
        self.cluster.annotate(sandbox, pod::annotations(labels, &[deadline, stop_at])).await
    }

    async fn destroy(&self, sandbox: &Sandbox) -> Result<()> {
        self.relay.forget(sandbox);
        // With no grace the pod would vanish before its node had ended it.
        self.cluster.delete(sandbox.name.as_str(), &sandbox.id, 1).await
    }
}
