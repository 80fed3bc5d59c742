use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use serde_json::Value;

use crate::runner::settings::kinds::*;
use crate::runner::settings::{Base, Parsed, key};

sandlease_runner::declare_settings! {
    /// Which cluster makes the pods, and where it puts them.
    KubernetesConfig {}
    /// The kubeconfig, in place of the one that `kubectl` would read.
    kubeconfig: Option<PathBuf> => [key("kubeconfig", path("FILE"))];
    /// Its context, in place of the current one.
    context: Option<String> => [key("context", word("NAME"))];
    /// The namespace, in place of the context's.
    namespace: Option<String> => [key("namespace", word("NAME"))];
    /// The pods' RuntimeClass.
    runtime_class: Option<String> => [key("runtimeClass", word("NAME"))];
    /// The labels that a pod's node must have.
    node_selector: BTreeMap<String, String> => [key("nodeSelector", trimmed_pairs())];
    /// The taints that a pod tolerates, each as `KEY[=VALUE][:EFFECT]`.
    tolerations: Vec<String> => [key("tolerations", Kind::plain("TAINT", taint).list())];
    /// The Secrets that images are pulled with.
    pull_secrets: Vec<String> => [key("imagePullSecrets", words("NAME"))];
    /// What a pod requests, by resource.
    requests: BTreeMap<String, String> => [key("requests", trimmed_pairs())];
    /// What a pod is refused for reaching, in place of `dns` and the model API's host.
    must_not_reach: Vec<String> => [key("mustNotReach", words("HOST[:PORT]"))];
    /// How long a pod may wait for a node.
    schedule_timeout: Option<Duration> => [
        key("scheduleTimeoutSec", time(Duration::from_secs(1), Duration::ZERO..=MAX_TIME).optional()),
    ];
}

fn trimmed_pairs() -> Kind<BTreeMap<String, String>> {
    let trim = |(key, value): (String, String)| (key, value.trim().to_owned());
    Kind::plain("", move |value, base| {
        Ok(pairs("KEY=VALUE").parse(value, base)?.into_iter().map(trim).collect())
    })
}

/// A taint, or a toleration as a pod has it.
fn taint(item: &Value, base: Base<'_>) -> Parsed<String> {
    let part = |(key, mark): (&str, &str)| {
        item[key].as_str().filter(|it| !it.is_empty()).map(|it| format!("{mark}{it}"))
    };
    let parts = [("key", ""), ("value", "="), ("effect", ":")].into_iter().filter_map(part);
    if item.is_object() { Ok(parts.collect()) } else { text("", 1 << 10).parse(item, base) }
}

#[cfg(feature = "kubernetes")]
impl KubernetesConfig {
    pub(super) fn builder(self, model_url: Option<&str>) -> crate::kubernetes::KubernetesBuilder {
        use crate::kubernetes::KubernetesBuilder as Builder;
        let mut builder = Builder::default()
            .with_node_selector(self.node_selector)
            .with_tolerations(self.tolerations)
            .with_pull_secrets(self.pull_secrets)
            .with_requests(self.requests);
        let model = model_url
            .and_then(|it| Some(crate::sandbox::HostRule::for_upstream(&it.parse().ok()?)));
        // A pod's loopback is its own, so that would prove nothing.
        let model = model.filter(|it| !["localhost", "127.0.0.1", "[::1]"].contains(&it.pattern()));
        let outside = Some(self.must_not_reach).filter(|it| !it.is_empty());
        let outside = outside.or(model.map(|host| vec!["dns".into(), host.to_string()]));
        builder = outside.into_iter().fold(builder, Builder::with_must_not_reach);
        builder = self.kubeconfig.iter().fold(builder, Builder::with_kubeconfig);
        builder = self.context.iter().fold(builder, Builder::with_context);
        builder = self.namespace.iter().fold(builder, Builder::with_namespace);
        builder = self.runtime_class.iter().fold(builder, Builder::with_runtime_class);
        self.schedule_timeout.into_iter().fold(builder, Builder::with_schedule_timeout)
    }
}
