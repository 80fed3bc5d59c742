//! A sandbox as a pod, and back.

use std::time::SystemTime;

use k8s_openapi::api::core::v1::{Pod, PodCondition};
use kube::ResourceExt;
use sandlease_sandbox_core::{Error, ErrorKind, Exceeded, Labels, NewSandbox, Sandbox, Status};
use serde_json::{Value, json};

use crate::KubernetesBuilder;

pub(crate) const MANAGER: &str = "app.kubernetes.io/managed-by";
pub(crate) const SANDBOX: &str = "sandlease";
pub(crate) const CONTAINER: &str = "sandbox";
/// Kubernetes restricts the values of labels, so ours are one annotation, in JSON.
const LABELS: &str = "sandlease.labels";
const DEADLINE: &str = "sandlease.deadline";
const MEMORY: &str = "sandlease.memory";
/// How often its container had been restarted when it was last woken.
pub(crate) const RESTARTS: &str = "sandlease.restarts";
const HOME: &str = "/sandbox";
const WORKSPACE: &str = "/sandbox/workspace";
const DEFAULT_CPUS: u32 = 4;
const DEFAULT_MEMORY: u64 = 8 << 30;
const MEMORY_REQUEST: u64 = 256 << 20;
const INIT: &str = include_str!("init.pl");

impl KubernetesBuilder {
    /// A pod at the `restricted` level that runs a Perl program, as `user` or else as the image or
    /// the cluster says.
    pub(crate) fn restricted(&self, image: &str, program: &str, user: Option<u32>) -> Value {
        let secrets = self.pull_secrets.iter().map(|name| json!({"name": name}));
        json!({"spec": {
            "automountServiceAccountToken": false,
            "enableServiceLinks": false,
            "terminationGracePeriodSeconds": 1,
            // A container that is killed for its memory comes back, with its volumes.
            "restartPolicy": "OnFailure",
            "runtimeClassName": self.runtime_class,
            "nodeSelector": self.node_selector,
            "tolerations": Vec::from_iter(self.tolerations.iter().map(|taint| toleration(taint))),
            "imagePullSecrets": Vec::from_iter(secrets),
            "securityContext": {
                "runAsNonRoot": true, "runAsUser": user, "runAsGroup": user,
                "seccompProfile": {"type": "RuntimeDefault"},
            },
            "containers": [{
                "name": CONTAINER, "image": image, "command": ["perl", "-e", program], "workingDir": "/",
                "securityContext": {"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}},
            }],
        }})
    }

    pub(crate) fn sandbox(&self, new: &NewSandbox, image: &str, user: Option<u32>) -> Value {
        let mut pod = self.restricted(image, INIT, user);
        let annotations = annotations(&new.labels, &[new.deadline]);
        pod["metadata"] =
            json!({"name": new.name, "labels": {MANAGER: SANDBOX}, "annotations": annotations});
        let deadline = json!({"fieldPath": format!("metadata.annotations['{DEADLINE}']")});
        pod["spec"]["volumes"] = json!([
            {"name": "home", "emptyDir": {}},
            {"name": "tmp", "emptyDir": {}},
            {"name": "deadline", "downwardAPI": {"items": [{"path": "deadline", "fieldRef": deadline}]}},
        ]);
        let (container, asked) = (&mut pod["spec"]["containers"][0], new.spec.limits);
        let mounts = [("home", HOME), ("tmp", "/tmp"), ("deadline", "/etc/sandlease")];
        container["volumeMounts"] =
            mounts.map(|(name, at)| json!({"name": name, "mountPath": at})).into();
        let env = [("HOME", HOME), ("USER", "sandbox"), ("LOGNAME", "sandbox")];
        container["env"] = env.map(|(name, value)| json!({"name": name, "value": value})).into();
        let (cpus, memory) =
            (asked.cpus.unwrap_or(DEFAULT_CPUS), asked.memory.unwrap_or(DEFAULT_MEMORY));
        let resources = &mut container["resources"];
        resources["limits"] = json!({"cpu": cpus.to_string(), "memory": memory.to_string()});
        resources["requests"] =
            json!({"cpu": "25m", "memory": memory.min(MEMORY_REQUEST).to_string()});
        if let Some(bytes) = asked.disk {
            resources["limits"]["ephemeral-storage"] = bytes.to_string().into();
        }
        self.requests.iter().for_each(|(name, amount)| resources["requests"][name] = json!(amount));
        pod["metadata"]["annotations"][MEMORY] = memory.to_string().into();
        pod
    }
}

fn toleration(taint: &str) -> Value {
    let (rest, effect) = taint.split_once(':').unwrap_or((taint, ""));
    match rest.split_once('=') {
        Some((key, value)) => json!({"key": key, "value": value, "effect": effect}),
        None => json!({"key": rest, "operator": "Exists", "effect": effect}),
    }
}

/// `times` are when the pod ends and, if they end sooner, when its processes do.
pub(crate) fn annotations(labels: &Labels, times: &[SystemTime]) -> Value {
    let since = |time: &SystemTime| time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    let seconds: Vec<_> = times.iter().map(|it| since(it).as_secs().max(1).to_string()).collect();
    json!({
        LABELS: json!(labels).to_string(),
        DEADLINE: seconds.join(" "),
        // Its volumes hold work that is nowhere else.
        "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
        "karpenter.sh/do-not-disrupt": "true",
    })
}

pub(crate) fn describe(pod: &Pod) -> Option<Sandbox> {
    let name = pod.metadata.name.as_ref()?.parse().ok()?;
    let mut sandbox = Sandbox::new(name, pod.metadata.uid.clone()?, WORKSPACE, HOME);
    let labels = pod.annotations().get(LABELS);
    sandbox.labels = labels.and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default();
    sandbox.status = status(pod);
    let number = |key| pod.annotations().get(key)?.parse().ok();
    let is_news = |restarts: &u64| Some(*restarts) != number(RESTARTS);
    sandbox.exceeded = out_of_memory(pod).filter(is_news).and(number(MEMORY)).map(Exceeded::Memory);
    Some(sandbox)
}

/// The number of the restart that a kill for memory last caused, if nothing else has since.
pub(crate) fn out_of_memory(pod: &Pod) -> Option<u64> {
    let container = json!(pod.status.as_ref()?.container_statuses.as_ref()?.first()?);
    let is_killed = |state: &str| container[state]["terminated"]["reason"] == "OOMKilled";
    let is_due = u64::from(container["state"]["running"].is_null());
    (is_killed("state") || is_killed("lastState"))
        .then_some(container["restartCount"].as_u64()? + is_due)
}

pub(crate) fn status(pod: &Pod) -> Status {
    match pod.status.as_ref().and_then(|status| status.phase.as_deref()) {
        _ if pod.metadata.deletion_timestamp.is_some() => Status::Deleting,
        Some("Running") => Status::Running,
        // Its files have gone, so there is nothing to keep it for.
        Some("Succeeded" | "Failed") => Status::Deleting,
        _ => Status::Starting,
    }
}

pub(crate) fn condition<'a>(pod: &'a Pod, kind: &str) -> Option<&'a PodCondition> {
    pod.status.as_ref()?.conditions.as_ref()?.iter().find(|it| it.type_ == kind)
}

pub(crate) fn ended(pod: &Pod) -> Error {
    let status = pod.status.clone().unwrap_or_default();
    let disruption = condition(pod, "DisruptionTarget").and_then(|it| it.message.clone());
    let is_evicted = disruption.is_some() || status.reason.as_deref() == Some("Evicted");
    let said = status.message.or(disruption).unwrap_or_default();
    let why = match status.phase.as_deref() {
        _ if is_evicted => format!("was evicted ({}); raise its requests or limits", said.trim()),
        _ if pod.metadata.deletion_timestamp.is_some() => "is being deleted".to_owned(),
        Some("Succeeded") => "ended at its lease's deadline, which nobody had renewed".to_owned(),
        _ => format!("failed ({}); see `kubectl describe pod`", said.trim()),
    };
    let name = pod.metadata.name.as_deref().unwrap_or_default();
    Error::new(ErrorKind::NotRunning, format!("pod {name} {why}"))
}
