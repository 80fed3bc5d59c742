//! Every call of the client, against the real server.

use futures::{StreamExt, TryStreamExt};
use sandlease_peers::ShoreGuard;
use sandlease_shoreguard_client::*;
use serde_json::json;
use wiremock::matchers::method;
use wiremock::{Mock, MockServer, ResponseTemplate};

use crate::{TIMEOUT, client, eventually, kind};

fn with_key(key: &str) -> Client {
    client(ShoreGuard::shared().url(), key)
}

fn operator() -> Client {
    with_key(ShoreGuard::shared().operator_key())
}

async fn create(name: &str) -> Sandbox {
    let gateway = operator().gateway("dev");
    gateway.create(&CreateSandbox::new(name)).await.unwrap();
    gateway.sandbox(name)
}

fn sh(script: &str) -> Exec {
    Exec::new(["sh", "-c", script])
}

async fn get_denied(sandbox: &Sandbox, hosts: &str) -> Vec<Chunk> {
    let script = format!("for host in {hosts}; do curl -s http://$host; done");
    sandbox.exec(&sh(&script), TIMEOUT).await.unwrap();
    sandbox.chunks().await.unwrap()
}

#[tokio::test]
async fn the_server_tells_its_health_and_our_role() {
    let peer = ShoreGuard::shared();
    assert_eq!(operator().health().await.unwrap().status, "ready");
    assert_eq!(operator().version().await.unwrap(), "0.40.0");
    assert_eq!(operator().role().await.unwrap(), Role::Operator);
    assert_eq!(with_key(peer.viewer_key()).role().await.unwrap(), Role::Viewer);
    assert_eq!(kind(with_key("sg_wrong").role().await), ErrorKind::Unauthenticated);
    let refusal = with_key("sg_wrong").gateways().await.unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::Unauthenticated);
    assert!(refusal.to_string().contains(refusal.request_id().unwrap()));
}

#[tokio::test]
async fn a_gateway_is_connected_down_or_unknown() {
    let client = operator();
    let listed = client.gateways().await.unwrap();
    assert_eq!(listed.iter().map(|each| &each.name).collect::<Vec<_>>(), ["dev", "down"]);
    let dev = client.gateway("dev").info().await.unwrap();
    assert_eq!((dev.status, dev.version.is_some()), (GatewayStatus::Connected, true));
    assert_ne!(client.gateway("down").info().await.unwrap().status, GatewayStatus::Connected);
    assert_eq!(kind(client.gateway("nope").info().await), ErrorKind::UnknownGateway);
    assert_eq!(kind(client.gateway("nope").sandbox("a").get().await), ErrorKind::UnknownGateway);
    assert_eq!(kind(client.gateway("down").sandbox("a").get().await), ErrorKind::GatewayDown);
}

#[tokio::test]
async fn a_sandbox_is_made_listed_relabelled_and_deleted() {
    let gateway = operator().gateway("dev");
    let labels = |value: &str| Labels::from([("team".to_owned(), value.to_owned())]);
    let new = CreateSandbox::new("life").with_image("example/base:1");
    let new = new.with_labels(labels("a b")).with_description("mine").with_env("A", "b");
    let made = gateway.create(&new).await.unwrap();
    assert_eq!((made.image.as_deref(), made.gpu), (Some("example/base:1"), false));
    assert_eq!((made.labels, made.description.as_deref()), (labels("a b"), Some("mine")));
    assert_eq!(kind(gateway.create(&new).await), ErrorKind::Conflict);

    let sandbox = gateway.sandbox("life");
    let relabelled = sandbox.set_labels(&labels("c")).await.unwrap();
    assert_eq!(relabelled.description.as_deref(), Some("mine"));
    let all: Vec<_> = gateway.sandboxes().try_collect().await.unwrap();
    assert_eq!(all.iter().find(|each| each.id == made.id).unwrap().labels, labels("c"));
    assert!(!sandbox.logs(1).await.unwrap()[0].message.is_empty());
    for name in ["life?x", "life#x", "%6cife"] {
        assert_eq!(kind(gateway.sandbox(name).delete().await), ErrorKind::NotFound, "{name}");
    }

    sandbox.delete().await.unwrap();
    eventually(async || sandbox.get().await.is_err()).await;
    assert_eq!(kind(sandbox.get().await), ErrorKind::NotFound);
    let broken = CreateSandbox::new("breaks").with_image("broken");
    assert_eq!(kind(gateway.create(&broken).await), ErrorKind::Failed);
}

#[tokio::test]
async fn exec_gives_whole_output_or_an_error() {
    let sandbox = create("rest").await;
    let exec =
        Exec::new(["env", "-C", "/tmp", "A=b", "sh", "-c", "echo $A $PWD; echo no >&2; exit 3"]);
    let output = sandbox.exec(&exec, TIMEOUT).await.unwrap();
    assert_eq!((output.exit_code, &*output.stdout, &*output.stderr), (Some(3), "b /tmp\n", "no\n"));
    for script in ["seq 99999", "seq 99999 >&2"] {
        assert_eq!(kind(sandbox.exec(&sh(script), TIMEOUT).await), ErrorKind::Truncated);
    }
    let absent = operator().gateway("dev").sandbox("absent");
    assert_eq!(kind(absent.exec(&exec, TIMEOUT).await), ErrorKind::NotFound);
}

#[tokio::test]
async fn an_operation_is_read_waited_for_and_cancelled() {
    let (client, sandbox) = (operator(), create("cancel").await);
    let id = sandbox.start_exec(&sh("sleep 300"), TIMEOUT).await.unwrap();
    let waited = client.wait_for_operation(&id, std::time::Duration::ZERO).await;
    assert_eq!(kind(waited), ErrorKind::TimedOut);
    assert_eq!(kind(client.operation(&id).await.unwrap().output()), ErrorKind::Conflict);
    assert_eq!(client.cancel_operation(&id).await.unwrap().id, id);
    let over = client.wait_for_operation(&id, TIMEOUT).await.unwrap();
    assert_eq!(over.error_code.as_deref(), Some("cancelled"));
    assert_eq!(kind(client.operation("absent").await), ErrorKind::NotFound);
}

#[tokio::test]
async fn a_terminal_carries_input_output_and_the_exit_code() {
    let exec = sh("read word; echo got $word; exit 4");
    let (mut input, mut output) = create("tty").await.open_terminal(&exec).await.unwrap();
    input.write(b"this\n").await.unwrap();
    let mut shown = Vec::new();
    while let TerminalEvent::Output(bytes) = output.read().await.unwrap() {
        shown.extend(bytes);
    }
    assert!(shown.ends_with(b"got this\r\n"), "{shown:?}");
    assert_eq!(output.read().await.unwrap(), TerminalEvent::Exit(4));

    let absent = operator().gateway("dev").sandbox("absent");
    let (_input, mut output) = absent.open_terminal(&exec).await.unwrap();
    assert_eq!(kind(output.read().await), ErrorKind::NotFound);
    let viewer = ShoreGuard::shared().viewer_key();
    for (key, refusal) in [(viewer, ErrorKind::Forbidden), ("sg_no", ErrorKind::Unauthenticated)] {
        let sandbox = with_key(key).gateway("dev").sandbox("tty");
        assert_eq!(kind(sandbox.open_terminal(&exec).await), refusal);
    }
}

#[tokio::test]
async fn events_tell_of_state_log_and_denials() {
    let sandbox = create("events").await;
    let mut events = sandbox.events().await.unwrap();
    let mut next = async || events.next().await.unwrap().unwrap();
    assert!(matches!(next().await, Event::Status(info) if info.phase == Phase::Ready));
    assert!(matches!(next().await, Event::Log(_)));
    get_denied(&sandbox, "a.test").await;
    eventually(async || matches!(next().await, Event::Approvals { pending: 1 })).await;
    let mut absent = operator().gateway("dev").sandbox("absent").events().await.unwrap();
    assert_eq!(kind(absent.next().await.unwrap()), ErrorKind::NotFound);
}

#[tokio::test]
async fn chunks_are_approved_undone_and_rejected() {
    let sandbox = create("chunks").await;
    let chunks = get_denied(&sandbox, "a.test b.test c.test:22").await;
    let (a, b) = (&chunks[0].id, &chunks[1].id);
    assert_eq!(chunks[0].proposed_rule.endpoints[0].host, "a.test");
    assert_eq!(sandbox.approve(a).await.unwrap(), Approval::Applied { policy_version: 2 });
    assert_eq!(sandbox.policy().await.unwrap().active_version, 2);
    assert_eq!(kind(sandbox.approve(a).await), ErrorKind::Conflict);
    sandbox.undo(a).await.unwrap();
    sandbox.reject(b, "not needed").await.unwrap();
    let left: Vec<_> = sandbox.chunks().await.unwrap().into_iter().map(|it| it.status).collect();
    assert_eq!(left, [ChunkStatus::Pending, ChunkStatus::Rejected, ChunkStatus::Pending]);

    let quorum = "PUT /api/gateways/dev/sandboxes/chunks/approval-workflow";
    ShoreGuard::shared().request(quorum, &json!({"required_approvals": 2}));
    assert_eq!(sandbox.approve(b).await.unwrap(), Approval::Voted { votes: 1, needed: 2 });
}

#[tokio::test]
async fn a_policy_is_edited_by_preset_and_whole() {
    let sandbox = create("policy").await;
    let rules = |state: Result<PolicyState>| state.unwrap().policy.unwrap().network;
    let rule = NetworkRule::new("mine").with_endpoint("a.test", 443).with_binary("/bin/x");
    let mut policy = sandbox.policy().await.unwrap().policy.unwrap();
    policy.network.insert("mine".to_owned(), rule.clone());
    assert_eq!(rules(sandbox.set_policy(&policy).await)["mine"], rule);
    assert!(operator().presets().await.unwrap().iter().any(|preset| preset.name == "slack"));
    let preset = "POST /api/gateways/dev/sandboxes/policy/policy/presets/slack";
    ShoreGuard::shared().request(preset, &json!({}));
    assert!(rules(sandbox.policy().await).contains_key("slack"));

    let mut policy = sandbox.policy().await.unwrap().policy.unwrap();
    policy.network.clear();
    let written = sandbox.set_policy(&policy).await.unwrap();
    let loaded = sandbox.wait_for_policy(written, TIMEOUT).await.unwrap();
    assert_eq!((loaded.active_version, loaded.policy), (4, Some(policy.clone())));
    ShoreGuard::shared().request("POST /api/gateways/dev/sandboxes/policy/policy/pin", &json!({}));
    assert_eq!(kind(sandbox.set_policy(&policy).await), ErrorKind::Pinned);
}

#[tokio::test]
async fn a_credential_provider_is_stored_listed_and_deleted() {
    let gateway = operator().gateway("dev");
    let made = gateway.create_provider("stored", "claude", &"hunter2".into()).await.unwrap();
    assert_eq!(made.name, "stored");
    assert_eq!(gateway.provider("stored").await.unwrap().kind, "claude");
    let all: Vec<_> = gateway.providers().try_collect().await.unwrap();
    assert!(all.iter().any(|provider| provider.name == "stored"));
    gateway.delete_provider("stored").await.unwrap();
    assert_eq!(kind(gateway.provider("stored").await), ErrorKind::NotFound);

    let error = gateway.create_provider("a b", "claude", &"hunter2".into()).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
    assert!(error.to_string().contains("name: ") && !format!("{error:?}").contains("hunter2"));
}

#[tokio::test]
async fn a_template_makes_a_sandbox_with_its_presets() {
    let (client, gateway) = (operator(), operator().gateway("dev"));
    assert!(client.templates().await.unwrap().iter().any(|each| each.name == "web-dev"));
    let new = client.template("web-dev").await.unwrap().with_name("web");
    assert_eq!(kind(gateway.create(&new.clone().with_preset("x")).await), ErrorKind::InvalidInput);
    gateway.create(&new).await.unwrap();
    let policy = gateway.sandbox("web").policy().await.unwrap().policy.unwrap();
    assert!(policy.network.contains_key("slack"));
}

#[tokio::test]
async fn only_a_delivery_that_the_server_signed_is_accepted() {
    let (admin, receiver) = (with_key(ShoreGuard::shared().admin_key()), MockServer::start().await);
    Mock::given(method("POST")).respond_with(ResponseTemplate::new(200)).mount(&receiver).await;
    assert_eq!(kind(operator().webhooks().await), ErrorKind::Forbidden);
    let (hook, secret) = admin.create_webhook(&receiver.uri(), &["webhook.test"]).await.unwrap();
    assert_eq!(admin.webhooks().await.unwrap()[0].id, hook.id);
    ShoreGuard::shared().request(&format!("POST /api/webhooks/{}/test", hook.id), &json!({}));
    eventually(async || !receiver.received_requests().await.unwrap().is_empty()).await;
    admin.delete_webhook(hook.id).await.unwrap();
    assert!(admin.webhooks().await.unwrap().is_empty());

    let posted = receiver.received_requests().await.unwrap().remove(0);
    let (good, body) = (posted.headers[Delivery::SIGNATURE_HEADER].to_str().unwrap(), &posted.body);
    assert_eq!(Delivery::verify(&secret, Some(good), body).unwrap().event, "webhook.test");
    let longer = format!("{good}0");
    for bad in [None, Some("sha256="), Some(&good[..69]), Some(&longer), Some("sha256=éé")] {
        assert_eq!(kind(Delivery::verify(&secret, bad, body)), ErrorKind::BadSignature);
    }
    assert_eq!(kind(Delivery::verify(&secret, Some(good), b"{}")), ErrorKind::BadSignature);
    assert_eq!(kind(Delivery::verify(&"other".into(), Some(good), body)), ErrorKind::BadSignature);
}
