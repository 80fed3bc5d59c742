//! Cuts pods off from the network, and proves it: many clusters take a policy and ignore it.

use k8s_openapi::api::networking::v1::NetworkPolicy;
use kube::api::{ListParams, PostParams};
use kube::core::{Selector, SelectorExt};
use kube::{Api, ResourceExt};
use sandlease_sandbox_core::{Command, Error, ErrorKind, Result, Sandbox, Target};
use serde_json::{Value, json};

use crate::KubernetesProvider;
use crate::cluster::error;
use crate::pod::{MANAGER, SANDBOX};

const PROBE: &str = "sandlease-probe";
const PORT: u16 = 8080;
const TRY: &str = include_str!("try_port.pl");

impl KubernetesProvider {
    /// Refuses any policy that opens something to our pods, since policies add up. Says whether one
    /// closes them both ways.
    pub(crate) async fn check_policies(&self) -> Result<bool> {
        let policies = Api::<NetworkPolicy>::default_namespaced(self.cluster.client().await?);
        let (ours, mut is_closed) = ([(MANAGER.to_owned(), SANDBOX.to_owned())].into(), false);
        for policy in policies.list(&ListParams::default()).await.map_err(error)? {
            let (name, spec) = (policy.name_any(), policy.spec.unwrap_or_default());
            if Selector::try_from(spec.pod_selector.unwrap_or_default())
                .is_ok_and(|it| !it.matches(&ours))
            {
                continue;
            }
            if spec.egress.iter().flatten().count() + spec.ingress.iter().flatten().count() > 0 {
                let message = format!(
                    "the NetworkPolicy {name:?} lets traffic reach or leave sandboxes; use a namespace \
                     of their own, or have its podSelector leave out {MANAGER}={SANDBOX}"
                );
                return Err(Error::new(ErrorKind::Unsupported, message));
            }
            is_closed |= spec.policy_types.is_some_and(|types| types.len() == 2);
        }
        Ok(is_closed)
    }

    pub(crate) async fn deny_all(&self) -> Result<()> {
        let policies = Api::<NetworkPolicy>::default_namespaced(self.cluster.client().await?);
        let on = |kind| json!({"matchLabels": {MANAGER: kind}});
        let deny = json!({"podSelector": on(SANDBOX), "policyTypes": ["Ingress", "Egress"]});
        // Under a namespace's default deny, a closed probe would prove nothing about the sandbox.
        let open = json!({"podSelector": on(PROBE), "ingress": [{"ports": [{"port": PORT}]}]});
        // A user who may not make them is refused even those that exist.
        let known = policies.list_metadata(&ListParams::default()).await.map_err(error)?;
        let all = [("sandlease-deny-all", deny), (PROBE, open)].into_iter();
        for (name, spec) in all.filter(|(name, _)| known.iter().all(|it| it.name_any() != *name)) {
            let policy = serde_json::from_value(json!({"metadata": {"name": name}, "spec": spec}));
            let policy = policy.map_err(|it| error(kube::Error::SerdeError(it)))?;
            match policies.create(&PostParams::default(), &policy).await.map_err(error) {
                Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error),
                _ => {}
            }
        }
        let changed = "the NetworkPolicy sandlease-deny-all was changed; delete it";
        let is_closed = self.check_policies().await?;
        if is_closed { Ok(()) } else { Err(Error::new(ErrorKind::Unsupported, changed)) }
    }

    /// Starts a second pod that is open to all. Its node can reach it, and the sandbox
    /// must not. Failing to reach some other address would prove nothing: it might be down. But
    /// reaching one shows a rule of the plugin's own, or an address family that it does not cover.
    pub(crate) async fn prove_cut_off(
        &self,
        sandbox: &Sandbox,
        mut pod: Value,
        resources: &Value,
    ) -> Result<()> {
        let owner =
            json!({"apiVersion": "v1", "kind": "Pod", "name": sandbox.name, "uid": sandbox.id});
        pod["metadata"] = json!({
            "generateName": "sandlease-probe-", "labels": {MANAGER: PROBE}, "ownerReferences": [owner],
        });
        pod["spec"]["activeDeadlineSeconds"] = json!(900);
        let container = &mut pod["spec"]["containers"][0];
        container["readinessProbe"] = json!({"tcpSocket": {"port": PORT}, "periodSeconds": 1});
        container["resources"] = json!({"requests": {"cpu": "1m", "memory": "16Mi"}, "limits": {"cpu": "1", "memory": "256Mi"}});
        let mut probe = self.add(pod.clone()).await;
        // A LimitRange may refuse so small a pod.
        if probe.as_ref().is_err_and(|error| error.kind() == ErrorKind::InvalidInput) {
            pod["spec"]["containers"][0]["resources"] = resources.clone();
            probe = self.add(pod).await;
        }
        let (probe, mut addresses) = (probe?, Vec::new());
        let attempt = async {
            self.until(sandbox, "Ready").await?;
            let found = self.until(&probe, "Ready").await?.status.and_then(|it| it.pod_ips);
            addresses.extend(found.into_iter().flatten().map(|it| format!("{}:{PORT}", it.ip)));
            if addresses.is_empty() {
                return Err(Error::new(ErrorKind::Unavailable, "its probe has no address"));
            }
            let command = Command::new("perl").args(["-e", TRY]).args(&addresses);
            let command = command.args(self.outside().await?);
            self.relay.exec(sandbox, command).await?.capture(Vec::new()).await?.into_stdout()
        };
        let said = attempt.await;
        if let Err(error) = self.cluster.delete(probe.name.as_str(), &probe.id, 0).await {
            tracing::warn!(pod = %probe.name, %error, "it goes with its sandbox");
        }
        let message = match String::from_utf8_lossy(&said?).trim() {
            "closed" => return Ok(()),
            open if addresses.iter().any(|it| open.contains(it)) => String::from(
                "it reached another pod, so this cluster does not enforce NetworkPolicies; use a \
                 network plugin that does, such as Calico or Cilium",
            ),
            open => format!(
                "it reached {open:.200} past its NetworkPolicy; close that in the network plugin's \
                 own policies, or on EKS with IPv6 set ENABLE_V4_EGRESS=false"
            ),
        };
        Err(Error::new(ErrorKind::Unsupported, message))
    }

    /// Names are resolved here, since the sandbox must not be able to.
    async fn outside(&self) -> Result<Vec<String>> {
        let (mut addresses, hosts): (Vec<_>, Vec<_>) =
            self.settings.must_not_reach.iter().cloned().partition(|it| it == "dns");
        for host in hosts {
            let target = Target::parse(&host, 443)
                .map_err(|it| it.context(ErrorKind::InvalidInput, &host))?;
            let found = self.settings.network.resolve(target.host().trim_matches(['[', ']'])).await;
            addresses.extend(found.iter().flatten().map(|ip| format!("{ip}:{}", target.port())));
        }
        Ok(addresses)
    }
}
