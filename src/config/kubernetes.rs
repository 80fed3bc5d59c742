//! The settings of the Kubernetes provider.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    time::Duration,
};

use serde::{Deserialize, Deserializer, Serialize, de::Error as _};
use serde_json::Value;

use super::json::{lay, paths};

/// Which cluster makes the pods, and where it puts them.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct KubernetesConfig {
    /// The kubeconfig, in place of the one that `kubectl` would read.
    pub kubeconfig: Option<PathBuf>,
    /// Its context, in place of the current one.
    pub context: Option<String>,
    /// The namespace, in place of the context's.
    pub namespace: Option<String>,
    /// The pods' RuntimeClass.
    pub runtime_class: Option<String>,
    /// The labels that a pod's node must have.
    pub node_selector: BTreeMap<String, String>,
    /// The taints that a pod tolerates, each as `KEY[=VALUE][:EFFECT]`.
    pub tolerations: Vec<String>,
    /// The Secrets that images are pulled with.
    pub pull_secrets: Vec<String>,
    /// What a pod requests, by resource.
    pub requests: BTreeMap<String, String>,
    /// How long a pod may wait for a node.
    pub schedule_timeout: Option<Duration>,
}

#[derive(Default, Deserialize, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Keys {
    kubeconfig: Option<String>,
    context: Option<String>,
    namespace: Option<String>,
    runtime_class: Option<String>,
    #[serde(deserialize_with = "pairs")]
    node_selector: Option<BTreeMap<String, String>>,
    #[serde(deserialize_with = "taints")]
    tolerations: Option<Vec<String>>,
    image_pull_secrets: Option<Vec<String>>,
    #[serde(deserialize_with = "pairs")]
    requests: Option<BTreeMap<String, String>>,
    schedule_timeout_sec: Option<u32>,
}

/// An object, or a list of `KEY=VALUE`, which is what a form can hold.
fn pairs<'de, D: Deserializer<'de>>(from: D) -> Result<Option<BTreeMap<String, String>>, D::Error> {
    let text = |value: Value| value.as_str().map_or_else(|| value.to_string(), Into::into);
    let pair =
        |it: &str| it.split_once('=').map(|(key, value)| (key.trim().into(), value.trim().into()));
    let pairs = match Value::deserialize(from)? {
        Value::Object(all) => Some(all.into_iter().map(|(key, it)| (key, text(it))).collect()),
        list => paths(list).ok().flatten().and_then(|all| all.iter().map(|it| pair(it)).collect()),
    };
    pairs.map(Some).ok_or_else(|| D::Error::custom("expected an object, or a list of KEY=VALUE"))
}

/// A list of taints, or of tolerations as a pod has them.
fn taints<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Vec<String>>, D::Error> {
    let mut list = Value::deserialize(from)?;
    for item in list.as_array_mut().into_iter().flatten().filter(|it| it.is_object()) {
        let part = |key: &str, mark| {
            item[key].as_str().filter(|it| !it.is_empty()).map(|it| format!("{mark}{it}"))
        };
        *item = [part("key", ""), part("value", "="), part("effect", ":")]
            .into_iter()
            .flatten()
            .collect::<String>()
            .into();
    }
    paths(list).map_err(D::Error::custom)
}

impl super::Config {
    pub(super) fn apply_kubernetes(&mut self, keys: Keys, base: &Path) {
        let kubeconfig = keys.kubeconfig.map(|path| self.host_path(&path, base));
        let own = &mut self.kubernetes;
        lay(&mut own.kubeconfig, kubeconfig);
        lay(&mut own.context, keys.context);
        lay(&mut own.namespace, keys.namespace);
        lay(&mut own.runtime_class, keys.runtime_class);
        lay(&mut own.node_selector, keys.node_selector);
        lay(&mut own.tolerations, keys.tolerations);
        lay(&mut own.pull_secrets, keys.image_pull_secrets);
        lay(&mut own.requests, keys.requests);
        lay(
            &mut own.schedule_timeout,
            keys.schedule_timeout_sec.map(|it| Duration::from_secs(it.into())),
        );
    }

    #[cfg(feature = "kubernetes")]
    pub(super) fn kubernetes_provider(
        &self,
    ) -> crate::Result<crate::kubernetes::KubernetesProvider> {
        use crate::kubernetes::{KubernetesBuilder as Builder, KubernetesProvider};
        let own = &self.kubernetes;
        let mut builder = KubernetesProvider::builder().with_network(self.network.clone());
        builder = own.kubeconfig.iter().fold(builder, Builder::with_kubeconfig);
        builder = own.context.iter().fold(builder, Builder::with_context);
        builder = own.namespace.iter().fold(builder, Builder::with_namespace);
        builder = own.runtime_class.iter().fold(builder, Builder::with_runtime_class);
        builder = own
            .node_selector
            .iter()
            .fold(builder, |it, (key, value)| it.with_node_label(key, value));
        builder = own.tolerations.iter().fold(builder, |it, taint| it.with_toleration(taint));
        builder = own.pull_secrets.iter().fold(builder, Builder::with_pull_secret);
        builder =
            own.requests.iter().fold(builder, |it, (name, amount)| it.with_request(name, amount));
        Ok(own
            .schedule_timeout
            .into_iter()
            .fold(builder, Builder::with_schedule_timeout)
            .build()?)
    }
}

impl KubernetesConfig {
    pub(super) fn keys(&self) -> Keys {
        let own = self.clone();
        Keys {
            kubeconfig: own.kubeconfig.map(|path| path.display().to_string()),
            context: own.context,
            namespace: own.namespace,
            runtime_class: own.runtime_class,
            node_selector: Some(own.node_selector),
            tolerations: Some(own.tolerations),
            image_pull_secrets: Some(own.pull_secrets),
            requests: Some(own.requests),
            schedule_timeout_sec: own.schedule_timeout.and_then(|it| it.as_secs().try_into().ok()),
        }
    }
}
