//! Finds a cluster, and sets a provider up for it.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use std::{env, io};

use futures::FutureExt;
use kube::Config;
use kube::config::KubeconfigError::*;
use kube::config::{KubeConfigOptions, Kubeconfig};
use sandlease_gate::{Network, Relay, SystemNetwork, Upstream};
use sandlease_sandbox_core::{
    Capabilities, Error, ErrorKind, NameRule, Place, ProxyConfig, Result,
};

use crate::KubernetesProvider;
use crate::cluster::Cluster;

const CREATE_LAG: Duration = Duration::from_secs(10);

/// The settings of a [`KubernetesProvider`].
#[derive(Debug, derive_setters::Setters, smart_default::SmartDefault)]
#[setters(prefix = "with_", into, strip_option)]
#[must_use]
pub struct KubernetesBuilder {
    /// Reads this file, in place of those in `KUBECONFIG` or `~/.kube/config`.
    kubeconfig: Option<PathBuf>,
    /// Uses this context, in place of the current one.
    context: Option<String>,
    /// Uses this namespace, in place of the context's.
    namespace: Option<String>,
    /// Runs pods under this RuntimeClass, such as gVisor's.
    pub(crate) runtime_class: Option<String>,
    /// Runs pods only on nodes that have these labels.
    pub(crate) node_selector: BTreeMap<String, String>,
    /// Tolerates these taints, each as `KEY[=VALUE][:EFFECT]`. A part that is left out matches any.
    pub(crate) tolerations: Vec<String>,
    /// Pulls images with these Secrets.
    pub(crate) pull_secrets: Vec<String>,
    /// What a pod requests, by resource, in place of `25m` of `cpu` and `256Mi` of `memory`.
    pub(crate) requests: BTreeMap<String, String>,
    /// How long a pod may wait for a node; 10 seconds by default. An autoscaler needs minutes.
    #[default(Duration::from_secs(10))]
    pub(crate) schedule_timeout: Duration,
    /// Refuses a pod that reaches any of these: each `HOST:PORT`, or `dns` for its name servers.
    #[default(vec!["dns".into(), "api.anthropic.com:443".into()])]
    pub(crate) must_not_reach: Vec<String>,
    /// Has the proxy resolve and dial through `network`.
    #[setters(into = false)]
    #[default(Arc::new(SystemNetwork))]
    pub(crate) network: Arc<dyn Network>,
}

impl KubernetesProvider {
    /// For the cluster that `kubectl` would use, or else the one that this process runs in.
    pub fn builder() -> KubernetesBuilder {
        KubernetesBuilder::default()
    }
}

impl KubernetesBuilder {
    /// Reads the kubeconfig, and makes no request.
    ///
    /// # Errors
    /// `Setup` if there is no usable kubeconfig or no such context.
    pub fn build(self) -> Result<KubernetesProvider> {
        let mut config = self.load().map_err(|why| {
            let step = match why.downcast_ref() {
                Some(ParseNoProxy(_)) => "keep only hosts and ranges in that, and no last comma",
                _ => "check it with `kubectl config view`",
            };
            Error::new(ErrorKind::Setup, format!("cannot use the kubeconfig ({why}); {step}"))
        })?;
        config.default_namespace = self.namespace.clone().unwrap_or(config.default_namespace);
        let location = format!("{}, namespace {}", config.cluster_url, config.default_namespace);
        let mut capabilities =
            Capabilities::new(Place::new("kubernetes", location), NameRule::LOCAL);
        Relay::claim(&mut capabilities);
        (capabilities.confines, capabilities.images, capabilities.relabels) = (true, true, true);
        capabilities.spec_limits = &["memory", "cpus", "disk"];
        capabilities.create_lag = CREATE_LAG;
        let cluster = Arc::new(Cluster::new(config));
        let relay = Relay::new(cluster.clone(), self.network.clone());
        Ok(KubernetesProvider { cluster, capabilities, relay, settings: self })
    }

    fn load(&self) -> Result<Config, Box<dyn std::error::Error>> {
        let file = self.kubeconfig.as_ref().map_or_else(Kubeconfig::read, Kubeconfig::read_from);
        let is_named = self.kubeconfig.is_some() || env::var_os("KUBECONFIG").is_some();
        let is_absent = matches!(&file, Err(FindPath))
            || matches!(&file, Err(ReadConfig(why, _)) if why.kind() == io::ErrorKind::NotFound);
        if is_absent
            && !is_named
            && self.context.is_none()
            && let Ok(own) = Config::incluster()
        {
            return Ok(own);
        }
        let options = KubeConfigOptions { context: self.context.clone(), ..Default::default() };
        // It waits for nothing.
        let mut config =
            Config::from_custom_kubeconfig(file?, &options).now_or_never().ok_or("it blocks")??;
        // kube holds NO_PROXY against the proxy's address, and not against the cluster's.
        let uplink = ProxyConfig::from_variables(|name| env::var_os(name));
        if config.proxy_url.as_ref().is_none_or(|it| it == uplink.https_proxy.as_str()) {
            let upstream = Upstream::new(config.cluster_url.clone(), uplink.clone());
            config.proxy_url =
                upstream.has_proxy()?.then(|| uplink.https_proxy.parse()).transpose()?;
        }
        Ok(config)
    }
}
