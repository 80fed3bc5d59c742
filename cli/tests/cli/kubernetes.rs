//! A real cluster of one node. Only the enforcer of its NetworkPolicies is a stand-in.

use std::io::Read;
use std::sync::RwLock;
use std::time::Duration;

use sandlease::sandbox::{Access, Command, Disposition, LeaseRecord, Leases, MemoryStore};
use sandlease::testing::{Reply, ScriptedModel};
use serde_json::{Value, json};
use tokio::runtime::Runtime;
use tokio::task::JoinSet;

use crate::engines::*;
use crate::fixture::*;

const KUBECTL: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../.tools/kubernetes/bin/kubectl");
const KUBECONFIG: &str = "/var/lib/cluster/config";
/// Written by the tests that would disturb others.
static CLUSTER: RwLock<()> = RwLock::new(());

fn with(more: Value) -> Machine {
    let config = json!({
        "kubeconfig": KUBECONFIG, "context": "runner", "image": "localhost/agent:1",
        "mustNotReach": ["dns", "10.96.0.11"],
    });
    machine_for("kubernetes", &config, more)
}

fn kubectl(args: &str, input: &str) -> String {
    let mut kubectl = std::process::Command::new(KUBECTL);
    kubectl
        .env_clear()
        .env("KUBECONFIG", KUBECONFIG)
        .current_dir("/var/lib/cluster")
        .args(args.split(' '));
    kubectl.stdout(std::process::Stdio::piped()).stderr(std::process::Stdio::piped());
    finish_with_input(&mut kubectl, input).success()
}

#[test]
#[ignore = "needs scripts/test --kubernetes"]
fn it_conforms() {
    let _shared = CLUSTER.read();
    conforms(&with(json!({})));
}

#[test]
#[ignore = "needs scripts/test --kubernetes"]
fn a_run_is_checked_approved_and_resumed_and_the_cluster_sees_no_secret() {
    let _shared = CLUSTER.read();
    let says = format!("{KUBECTL} --kubeconfig {KUBECONFIG} get pods,events -o json");
    runs_checks_approves_and_resumes(&with(json!({})), &says);
}

#[test]
#[ignore = "needs scripts/test --kubernetes"]
fn a_cluster_that_ignores_the_policy_or_undoes_it_is_refused_and_no_pod_is_left() {
    let _shared = CLUSTER.read();
    let machine = with(json!({"namespace": "ignored"}));
    // Neither a default deny nor a least size may keep the probe from showing it.
    let deny = json!({
        "apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": {"name": "all"},
        "spec": {"podSelector": {}, "policyTypes": ["Ingress", "Egress"]},
    });
    let least = json!({
        "apiVersion": "v1", "kind": "LimitRange", "metadata": {"name": "least"},
        "spec": {"limits": [{"type": "Container", "min": {"memory": "64Mi"}}]},
    });
    kubectl("-n ignored apply -f -", &format!("{deny}{least}"));
    machine.call(&["exec", "true"]).refused(2, "does not enforce NetworkPolicies");
    assert_eq!(
        (kubectl("-n ignored get pods -o name", ""), machine.leases()),
        (String::new(), vec![])
    );

    let policy = json!({
        "apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": {"name": "dns"},
        "spec": {"podSelector": {}, "egress": [{"ports": [{"port": 53, "protocol": "UDP"}]}]},
    });
    kubectl("-n opened apply -f -", &policy.to_string());
    with(json!({"namespace": "opened"}))
        .call(&["exec", "true"])
        .refused(2, r#"NetworkPolicy "dns""#);
}

/// The stand-in leaves a pod's own node open, which here plays a rule that no NetworkPolicy shows.
#[test]
#[ignore = "needs scripts/test --kubernetes"]
fn a_pod_that_reaches_a_name_server_or_the_model_is_refused() {
    let _alone = CLUSTER.write();
    let model = std::net::TcpListener::bind("10.99.0.1:0").unwrap();
    let url = format!("http://{}", model.local_addr().unwrap());
    let machine = with(json!({"mustNotReach": []})).with_env("ANTHROPIC_BASE_URL", &url);
    machine.call(&["exec", "true"]).refused(2, "it reached 10.99.0.1:");
    drop(model);

    let address = |verb| {
        let mut ip = std::process::Command::new("ip");
        assert!(
            ip.args(["address", verb, "10.96.0.10/32", "dev", "node"]).status().unwrap().success()
        );
    };
    address("add");
    let server = std::net::UdpSocket::bind("10.96.0.10:53").unwrap();
    std::thread::spawn(move || {
        let mut query = [0; 512];
        while let Ok((size, from)) = server.recv_from(&mut query) {
            let _ = server.send_to(&query[..size], from);
        }
    });
    let refused = machine.call(&["exec", "true"]);
    address("del");
    refused.refused(2, "it reached 10.96.0.10:53 past");
    assert_eq!(machine.leases(), [""; 0]);
    machine.call(&["exec", "true"]).success();
}

#[test]
#[ignore = "needs scripts/test --kubernetes"]
fn each_obstacle_has_its_own_error() {
    let _shared = CLUSTER.read();
    kubectl("-n limited create quota none --hard pods=0", "");
    wait_until("the quota", || kubectl("-n limited get quota -o json", "").contains("used"));
    for (setting, code, saying) in [
        (json!({"image": "localhost/absent:1"}), 2, "image cannot be pulled"),
        (json!({"image": "localhost/pause:1"}), 2, "needs Perl"),
        (json!({"nodeSelector": {"a": "b"}, "scheduleTimeoutSec": 1}), 3, "no node takes it"),
        (json!({"namespace": "limited"}), 3, "exceeded quota"),
        (json!({"context": "stranger"}), 3, "rbac.yaml"),
        (json!({"runtimeClass": "absent"}), 2, "RuntimeClass"),
    ] {
        let machine = with(setting);
        machine.call(&["exec", "true"]).refused(code, saying);
        assert_eq!(machine.leases(), [""; 0]);
    }
    let filled = with(json!({"disk": "8M"})).call(&[
        "exec",
        "sh",
        "-c",
        "head -c 20M /dev/zero > /tmp/f; sleep 200",
    ]);
    filled.refused(3, "was evicted");
}

#[test]
#[ignore = "needs scripts/test --kubernetes"]
fn a_pod_has_its_settings_and_no_token_and_ends_when_nobody_renews_it() {
    let _shared = CLUSTER.read();
    let taints = json!(["a=b:NoSchedule", {"key": "c", "operator": "Exists"}]);
    let machine = with(
        json!({"tolerations": taints, "imagePullSecrets": "s", "memory": "1G", "nodeSelector": ["kubernetes.io/os=linux"]}),
    );
    let config = config_of(&machine);
    let provider = config.runner().unwrap().leases().provider().clone();
    let leases = Leases::builder(provider, std::sync::Arc::new(MemoryStore::new().unwrap()));
    let leases = leases.with_held_ttl(Duration::from_secs(20)).build().unwrap();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let lease = runtime.block_on(async {
        let lease = leases.acquire(config.lease_request().unwrap()).await.unwrap();
        // It outlives its first deadline.
        let script = "sleep 22; ls /var/run/secrets 2> /dev/null; echo alive";
        assert_eq!(lease.output(Command::shell(script)).await.unwrap().stdout, b"alive\n");
        lease
    });
    let pod = || -> Value {
        serde_json::from_str(&kubectl(&format!("get pod {} -o json", lease.sandbox().name), ""))
            .unwrap()
    };
    let spec = &pod()["spec"];
    assert_eq!(spec["tolerations"][0], json!({"key": "a", "value": "b", "effect": "NoSchedule"}));
    assert_eq!(spec["tolerations"][1], json!({"key": "c", "operator": "Exists"}));
    assert_eq!(spec["containers"][0]["resources"]["limits"]["memory"], "1073741824");
    assert_eq!(spec["imagePullSecrets"], json!([{"name": "s"}]));
    // Nothing drives the runtime now, as if the caller had died.
    wait_until("its end", || {
        std::thread::sleep(Duration::from_secs(2));
        pod()["status"]["phase"] == "Succeeded"
    });
    runtime.block_on(lease.mark_unsaved("lost")).unwrap();
    assert_eq!(runtime.block_on(lease.release()).unwrap(), Disposition::Destroyed);
}

#[test]
#[ignore = "needs scripts/test --kubernetes"]
fn a_pod_with_work_ends_only_its_processes_when_nobody_renews_it() {
    let (_shared, machine) = (CLUSTER.read(), with(json!({})));
    let config = config_of(&machine);
    let store = std::sync::Arc::new(MemoryStore::new().unwrap());
    let leases = |held_ttl| {
        let provider = config.runner().unwrap().leases().provider().clone();
        Leases::builder(provider, store.clone()).with_held_ttl(held_ttl).build().unwrap()
    };
    let runtime = Runtime::new().unwrap();
    let lease = runtime.block_on(async {
        let leases = leases(Duration::from_secs(30));
        let lease = leases.acquire(config.lease_request().unwrap()).await.unwrap();
        lease.mark_unsaved("night").await.unwrap();
        let script = "echo night > work; setsid sleep 601 > /dev/null 2>&1 &";
        lease.output(Command::shell(script)).await.unwrap();
        lease
    });
    let LeaseRecord { id, sandbox, .. } = lease.record();
    // With its runtime gone, nothing renews or releases it.
    drop(runtime);
    drop(lease);
    let sleeps =
        || kubectl(&format!("exec {sandbox} -i -- sh"), "cat /proc/*/comm; true").contains("sleep");
    assert!(sleeps());
    wait_until("the end of its processes", || {
        std::thread::sleep(Duration::from_secs(2));
        !sleeps()
    });
    Runtime::new().unwrap().block_on(async {
        let leases = leases(Duration::from_secs(3600));
        let lease = leases.resume(id, Access::default()).await.unwrap();
        assert_eq!(
            lease.output(Command::shell("sleep 5; cat work")).await.unwrap().stdout,
            b"night\n"
        );
        lease.discard().await.unwrap();
    });
}

#[test]
#[ignore = "needs scripts/test --kubernetes"]
fn a_restart_of_the_api_server_loses_no_output() {
    let (_alone, machine) = (CLUSTER.write(), with(json!({})));
    let script = "for n in $(seq 300); do echo $n; sleep 0.05; done";
    let mut child = machine.sandlease(&["exec", "sh", "-c", script]).spawn().unwrap();
    child.stdout.as_mut().unwrap().read_exact(&mut [0; 2]).unwrap();
    finish(machine.command("pkill").args(["-KILL", "kube-apiserver"])).success();
    assert_eq!(wait(child).success(), (2..=300).map(|n| format!("{n}\n")).collect::<String>());
}

#[test]
#[ignore = "needs scripts/test --kubernetes"]
fn fifty_killed_callers_leave_nothing() {
    let _alone = CLUSTER.write();
    killed_callers_leave_nothing(&with(json!({})));
    wait_until("no probe", || !kubectl("get pods -o name", "").contains("probe"));
}

#[test]
#[ignore = "needs scripts/test --kubernetes"]
fn one_process_holds_fifty_pods() {
    let (_alone, machine) =
        (CLUSTER.write(), with(json!({"requests": {"memory": "32Mi", "cpu": "10m"}})));
    let config = config_of(&machine);
    let leases = config.runner().unwrap().leases().clone();
    Runtime::new().unwrap().block_on(async {
        let acquire = |_| {
            let (leases, request) = (leases.clone(), config.lease_request().unwrap());
            async move { leases.acquire(request).await.unwrap() }
        };
        let held = JoinSet::from_iter((0..50).map(acquire)).join_all().await;
        for lease in &held {
            let name = lease.output(Command::new("uname").arg("-n")).await.unwrap().stdout;
            assert_eq!(name.trim_ascii(), lease.sandbox().name.as_str().as_bytes());
        }
        let dispositions =
            JoinSet::from_iter(held.into_iter().map(|it| it.release())).join_all().await;
        assert!(
            dispositions
                .into_iter()
                .all(|disposition| disposition.unwrap() == Disposition::Destroyed)
        );
    });
}

#[test]
#[ignore = "needs scripts/test --kubernetes"]
fn a_preparation_runs_in_each_new_pod_and_leaves_the_agent_no_secret() {
    let _shared = CLUSTER.read();
    crate::unforked::runs_in_each_new_sandbox(&with(json!({})));
}

#[test]
#[ignore = "needs scripts/test --kubernetes"]
fn a_batch_of_eight_jobs_ends_in_checked_branches() {
    let _alone = CLUSTER.write();
    let machine = with(json!({})).with_git_user();
    machine.write("tasks", (0..10).map(|it| format!("Task {it}\n")).collect::<String>());
    let model = ScriptedModel::start_with(|request| match request.tool_results().is_empty() {
        true => Reply::bash("cp ~/prepared made"),
        false => Reply::text("Done."),
    });
    let model = model.unwrap();
    let mut batch = machine.sandlease(&["batch", "../tasks", "--jobs=8", "--branches=night"]);
    batch.args(["--prepare=date > ~/prepared", "--check=test -s made"]);
    batch.env("ANTHROPIC_API_KEY", KEY).env("ANTHROPIC_BASE_URL", model.url());
    let table = finish(&mut batch).success();
    assert!(table.contains("10 of 10 tasks succeeded"), "{table}");
    assert_eq!(machine.git("branch --list night/*").lines().count(), 10);
    assert_eq!(machine.leases(), [""; 0]);
}

#[test]
#[ignore = "needs scripts/test --kubernetes"]
fn codex_from_npm_in_the_image_is_checked_and_resumed() {
    let _shared = CLUSTER.read();
    crate::codex::is_checked_and_resumed(&with(json!({})));
}

#[test]
#[ignore = "needs scripts/test --kubernetes"]
fn claude_reaches_a_cloud_from_a_pod() {
    let _shared = CLUSTER.read();
    let machine = with(json!({})).with_env("NO_PROXY", "10.0.0.0/8");
    crate::clouds::is_checked_through_an_expiry(machine, "VERTEX", &[]);
}

#[test]
#[ignore = "needs scripts/test --kubernetes"]
fn an_images_own_user_is_kept_with_its_tools_and_conforms() {
    let _shared = CLUSTER.read();
    let machine = with(json!({"image": "localhost/own:1"}));
    has_the_images_user(&machine);
    conforms(&machine);
    // A cluster that assigns a uid refuses any other.
    machine.call(&["exec", "--reuse=k", "true"]).success();
    let pod = kubectl(
        &format!("get pod {} -o json", machine.leases()[0]["sandbox"].as_str().unwrap()),
        "",
    );
    assert!(pod.contains("runAsNonRoot") && !pod.contains("runAsUser"), "{pod}");
    machine.call(&["rm", "k"]).success();
    assert_eq!(with(json!({})).call(&["exec", "id", "-u"]).success(), "1000\n");
}

#[test]
#[ignore = "needs scripts/test --kubernetes"]
fn the_right_to_make_policies_is_needed_only_once() {
    let _shared = CLUSTER.read();
    let machine = with(json!({"namespace": "least", "image": "localhost/own:1"}));
    machine.call(&["exec", "true"]).success();
    let patch = json!([{"op": "replace", "path": "/rules/2/verbs", "value": ["list"]}]);
    kubectl(&format!("-n least patch role sandlease --type json -p {patch}"), "");
    machine.call(&["exec", "true"]).success();
    kubectl("-n least delete networkpolicy sandlease-deny-all", "");
    machine.call(&["exec", "true"]).refused(3, "rbac.yaml");
}

#[test]
#[ignore = "needs scripts/test --kubernetes"]
fn a_clusters_own_disk_limit_is_announced() {
    let _shared = CLUSTER.read();
    let range = json!({"apiVersion": "v1", "kind": "LimitRange", "metadata": {"name": "disk"},
        "spec": {"limits": [{"type": "Container", "default": {"ephemeral-storage": "1Gi"}}]}});
    kubectl("-n small apply -f -", &range.to_string());
    let machine = with(json!({"namespace": "small", "image": "localhost/own:1"}));
    machine.call(&["exec", "true"]).refused(0, "gives a pod 1Gi of disk");
    assert!(!machine.call(&["exec", "--disk=2G", "true"]).stderr.contains("of disk"));
}

/// Under cgroup v2 the kernel kills them all at once. Here process 1 offers itself first.
#[test]
#[ignore = "needs scripts/test --kubernetes"]
fn a_container_that_is_killed_for_memory_ends_its_run_as_limit_and_only_that_run() {
    let _shared = CLUSTER.read();
    let machine = with(json!({"memory": "128M", "image": "localhost/own:1"}));
    let hog = "echo kept > work; echo 1000 > /proc/1/oom_score_adj
        while :; do perl -e 'sleep 600' & sleep 0.01; done";
    machine.call(&["exec", "--reuse=k", "sh", "-c", hog]).refused(137, "memory limit of 128 MiB");
    assert_eq!(changed_paths(&machine.call(&["show", "last", "--json"]).json()), ["work"]);
    machine.call(&["exec", "--reuse=k", "true"]).success();
    machine.call(&["rm", "k"]).success();
}

#[test]
#[ignore = "needs scripts/test --kubernetes"]
fn no_proxy_exempts_the_cluster() {
    let _shared = CLUSTER.read();
    let sweep = |exempt: &str| {
        let machine = with(json!({})).with_env("HTTPS_PROXY", "http://127.0.0.1:1");
        machine.with_env("NO_PROXY", exempt).call(&["gc"])
    };
    sweep("localhost,10.99.0.0/16").success();
    sweep("localhost,").refused(3, "no last comma");
    with(json!({})).with_env("NO_PROXY", "localhost,").call(&["gc"]).success();
    let through_it = sweep("127.0.0.1");
    assert_ne!(through_it.code, Some(0), "{through_it:#?}");
}

#[test]
#[ignore = "needs scripts/test --kubernetes"]
fn a_login_programs_certificate_is_fetched_again_before_it_expires() {
    let _shared = CLUSTER.read();
    let logins = |seconds: u32| {
        let machine = with(json!({"kubeconfig": "kube.json", "context": "own"}));
        let login = format!(
            r#"cd {}; echo >> logins
            openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=a -keyout key -out own 2> /dev/null
            jq -n --rawfile key key --rawfile own own --arg ends $(date -ud '{seconds} seconds' +%FT%TZ) \
                '{{status: {{clientCertificateData: $own, clientKeyData: $key, expirationTimestamp: $ends}}}}'"#,
            machine.path("").display()
        );
        let exec = json!({"apiVersion": "client.authentication.k8s.io/v1", "command": machine.script("login", &login), "interactiveMode": "Never"});
        let cluster = json!({"server": "https://10.99.0.1:6443", "certificate-authority": "/var/lib/cluster/apiserver.crt"});
        let context = json!({"cluster": "own", "user": "own", "namespace": "agents"});
        let all = json!({"clusters": [{"name": "own", "cluster": cluster}], "users": [{"name": "own", "user": {"exec": exec}}],
            "contexts": [{"name": "own", "context": context}]});
        machine.write("kube.json", all.to_string());
        let provider = config_of(&machine).runner().unwrap().leases().provider().clone();
        let runtime = Runtime::new().unwrap();
        let count = || {
            // The cluster does not know this certificate.
            runtime.block_on(provider.list(&Default::default())).unwrap_err();
            machine.read("logins").len()
        };
        let first = count();
        count() - first
    };
    assert_eq!((logins(3600), logins(20) > 0), (0, true));
}
