//! The provider against the real server.

use std::sync::Arc;

use futures::future::join_all;
use sandlease_peers::{CuttingProxy, ShoreGuard};
use sandlease_sandbox_core::approvals::{Decision, RequestStatus};
use sandlease_sandbox_core::{
    Access, Command, Disposition, ErrorKind, LeaseRequest, Leases, MemoryStore, Origin,
    Replacement, Reuse, SandboxProvider, Spec,
};
use sandlease_shoreguard_client::ShoreGuardProvider;
use serde_json::json;
use sha2::{Digest, Sha256};
use wiremock::MockServer;

use crate::{client, eventually, new_sandbox};

pub(crate) fn provider(peer: &ShoreGuard) -> ShoreGuardProvider {
    ShoreGuardProvider::new(client(peer.url(), peer.operator_key()), "dev")
}

fn leases(provider: ShoreGuardProvider) -> Leases {
    Leases::new(Arc::new(provider), Arc::new(MemoryStore::new().unwrap()))
}

#[tokio::test(flavor = "multi_thread")]
async fn binary_streams_arrive_whole_through_cut_connections() {
    let peer = ShoreGuard::shared();
    let proxy = CuttingProxy::to(peer.url());
    let provider = ShoreGuardProvider::new(client(proxy.url(), peer.operator_key()), "dev");
    let sandbox = provider.create(&new_sandbox("cut")).await.unwrap();
    let input: Vec<u8> = (0..156_250_u32).flat_map(|n| Sha256::digest(n.to_le_bytes())).collect();
    proxy.cut_every(4_000_000);
    let script = "cat > in; for n in 0 1 2 3 4 5 6 7 8 9; do cat in; printf $n >&2; done";
    let execution = provider.exec(&sandbox, Command::shell(script)).await.unwrap();
    let captured = execution.capture(input.clone()).await.unwrap();
    assert!(captured.ending.is_success(), "{}", captured.ending);
    assert_eq!((captured.stdout.len(), &*captured.stderr), (50_000_000, &b"0123456789"[..]));
    assert!(captured.stdout.chunks(input.len()).all(|copy| copy == input));
    assert!(proxy.cuts() >= 10, "{} cuts", proxy.cuts());
}

#[tokio::test]
async fn only_this_holders_hosts_and_approvals_are_open() {
    let (peer, upstream) = (ShoreGuard::shared(), MockServer::start().await);
    let (provider, port) = (provider(peer), upstream.address().port());
    let access = Access::default().with_host(format!("a.test:{port}").parse().unwrap());
    let sandbox = provider.create(&new_sandbox("egress")).await.unwrap();
    provider.set_egress(&sandbox, &access).await.unwrap();
    let loaded = || -> Vec<_> {
        let ours = peer.journal().into_iter().filter(|entry| entry["sandbox"] == "egress");
        ours.filter(|entry| entry["event"] == "policy").map(|it| it["hosts"].clone()).collect()
    };
    assert_eq!(loaded()[1..], [json!([]), json!(["a.test"])]);
    provider.set_egress(&sandbox, &access).await.unwrap();
    assert_eq!(loaded().len(), 3);

    // The upstream has no routes, so its 404 shows that the request got through.
    let reaches = async |host: &str| {
        let curl = format!("curl -s -o /dev/null -w '%{{http_code}}' http://{host}:{port}");
        let curl = provider.exec(&sandbox, Command::shell(curl)).await.unwrap();
        curl.capture("").await.unwrap().stdout == b"404"
    };
    assert!(reaches("a.test").await && !reaches("b.test").await);
    let approvals = provider.approvals().unwrap();
    approvals.flush(&sandbox).await.unwrap();
    let request = approvals.requests(&sandbox).await.unwrap().remove(0);
    assert_eq!(request.hosts, [format!("b.test:{port}")]);
    let (yes, no) = (Decision::Approve, Decision::Reject { reason: "no".to_owned() });
    for decision in [&yes, &yes, &no, &no, &yes] {
        approvals.decide(&sandbox, &request.id, decision).await.unwrap();
        assert_eq!(reaches("b.test").await, *decision == yes);
    }
    let unknown = approvals.decide(&sandbox, "absent", &yes).await;
    assert_eq!(unknown.unwrap_err().kind(), ErrorKind::NotFound);

    provider.set_egress(&sandbox, &access).await.unwrap();
    assert!(reaches("a.test").await && !reaches("b.test").await);
    assert_eq!(approvals.requests(&sandbox).await.unwrap()[0].status, RequestStatus::Pending);
}

fn with_providers(name: Option<&str>) -> LeaseRequest {
    LeaseRequest::default().with_spec(
        Spec::default().with_service_credentials(name.into_iter().map(Into::into).collect()),
    )
}

#[tokio::test]
async fn each_refusal_has_its_own_message_and_leaves_no_record() {
    let peer = ShoreGuard::shared();
    let (operator, viewer) = (peer.operator_key(), peer.viewer_key());
    for (key, gateway, providers, kind, words) in [
        ("sg_wrong", "dev", None, ErrorKind::Denied, "does not accept the API key"),
        (viewer, "dev", None, ErrorKind::Denied, "Requires operator role"),
        (operator, "nope", None, ErrorKind::InvalidInput, "use one of: dev, down"),
        (operator, "down", None, ErrorKind::Unavailable, "'down' not connected"),
        (operator, "dev", Some("absent"), ErrorKind::InvalidInput, r#"providers ["absent"]"#),
    ] {
        let provider = ShoreGuardProvider::new(client(peer.url(), key), gateway);
        let leases = leases(provider);
        let error = leases.acquire(with_providers(providers)).await.unwrap_err();
        assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
        assert!(leases.plan_sweep().await.unwrap().swept.is_empty());
    }
}

#[tokio::test]
async fn a_wrong_gateway_or_path_confirms_no_deletion() {
    let peer = ShoreGuard::shared();
    for (path, gateway) in [("", "nope"), ("/api/wrong", "dev")] {
        let client = client(&format!("{}{path}", peer.url()), peer.operator_key());
        let found = ShoreGuardProvider::new(client, gateway).inspect(&new_sandbox("a").name).await;
        assert_ne!(found.unwrap_err().kind(), ErrorKind::NotFound);
    }
}

#[tokio::test]
async fn a_change_of_providers_replaces_a_parked_sandbox() {
    let peer = ShoreGuard::shared();
    let gateway = client(peer.url(), peer.operator_key()).gateway("dev");
    gateway.create_provider("model", "claude", &"dummy".into()).await.unwrap();
    let store = Arc::new(MemoryStore::new().unwrap());
    let mut seen = Vec::new();
    for providers in [Some("model"), Some("model"), None] {
        let leases = Leases::new(Arc::new(provider(peer)), store.clone());
        let request = with_providers(providers).with_reuse(Reuse::Key("agent".into()));
        let lease = leases.acquire(request).await.unwrap();
        let has_key = lease.output(Command::new("printenv").arg("ANTHROPIC_API_KEY")).await;
        assert_eq!(has_key.unwrap().ending.is_success(), providers.is_some());
        seen.push(lease.origin());
        lease.release().await.unwrap();
    }
    assert!(seen[1].is_reused());
    assert_eq!(seen[2], Origin::Replaced(Replacement::SpecChanged));
}

#[tokio::test(flavor = "multi_thread")]
async fn ten_leases_at_once_fit_the_default_rate_limits() {
    let peer = ShoreGuard::start_with(&[]);
    let leases = leases(provider(&peer));
    let run = async |_| {
        let access = Access::default().with_host("a.test".parse().unwrap());
        let lease = leases.acquire(LeaseRequest::default().with_access(access)).await.unwrap();
        assert_eq!(lease.output(Command::shell("echo hi")).await.unwrap().stdout, b"hi\n");
        lease.release().await.unwrap()
    };
    assert_eq!(join_all((0..10).map(run)).await, [Disposition::Destroyed; 10]);
    assert!(peer.sandbox_names().is_empty());
    let log = peer.server_log();
    assert!(log.contains(r#"HTTP/1.1" 202"#) && !log.contains(r#"HTTP/1.1" 429"#), "{log}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_create_ends_ready_or_with_its_name_free() {
    let peer = Arc::new(ShoreGuard::start_with(&[("SHOREGUARD_SANDBOX_READY_TIMEOUT", "5")]));
    let provider = provider(&peer);
    let fail = async |(image, words)| {
        let mut new = new_sandbox(image);
        new.spec = Spec::default().with_image(image);
        let error = provider.create(&new).await.unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
    };
    join_all([("broken", "error phase"), ("never-ready", "did not become ready")].map(fail)).await;
    assert!(peer.sandbox_names().is_empty());

    let restart = async {
        eventually(async || !peer.sandbox_names().is_empty()).await;
        let peer = peer.clone();
        tokio::task::spawn_blocking(move || peer.restart_server()).await.unwrap();
    };
    let new = new_sandbox("restart");
    let (made, ()) = tokio::join!(provider.create(&new), restart);
    let made = made.unwrap();
    assert_eq!(made.labels, new.labels);
    assert_eq!(provider.inspect(&new.name).await.unwrap(), Some(made));
    assert_eq!(peer.journal().last().unwrap()["hosts"], json!([]));
}
