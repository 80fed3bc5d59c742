//! What the real server will not do on demand.

use std::time::Duration;

use futures::TryStreamExt;
use hmac::{Hmac, KeyInit, Mac};
use sandlease_peers::CuttingProxy;
use sandlease_shoreguard_client::*;
use serde_json::{Value, json};
use wiremock::matchers::{any, query_param};
use wiremock::{Mock, MockServer, Request, ResponseTemplate};

use crate::{TIMEOUT, client, kind};

const KEY: &str = "sg_hunter2";

pub(crate) fn reply(status: u16, body: Value) -> ResponseTemplate {
    ResponseTemplate::new(status).set_body_json(body)
}

/// Gives each reply once, in order, and the last one ever after.
async fn script(replies: impl IntoIterator<Item = ResponseTemplate>) -> (MockServer, Client) {
    let server = MockServer::start().await;
    let mut replies = replies.into_iter().peekable();
    while let Some(reply) = replies.next() {
        let times = if replies.peek().is_some() { 1 } else { u64::MAX };
        Mock::given(any()).respond_with(reply).up_to_n_times(times).mount(&server).await;
    }
    let client = Client::builder(server.uri(), KEY.into()).with_retries(2).build().unwrap();
    (server, client)
}

async fn seen(server: &MockServer) -> Vec<Request> {
    server.received_requests().await.unwrap()
}

fn sandbox(client: &Client) -> Sandbox {
    client.gateway("dev").sandbox("box")
}

fn limited(seconds: &str) -> ResponseTemplate {
    reply(429, json!({"detail": "Too many requests"})).insert_header("retry-after", seconds)
}

#[tokio::test]
async fn a_429_is_waited_out_even_for_a_write() {
    let [a, b, c, d, e] = ["1", "0", "0", "0", "0"].map(limited);
    let (server, client) = script([a, b, c, d, e, reply(200, json!({}))]).await;
    sandbox(&client).delete().await.unwrap();
    assert_eq!(seen(&server).await.len(), 6);
}

#[tokio::test]
async fn a_retry_after_beyond_our_timeout_is_reported_and_not_cut_short() {
    for wait in ["3600", "18446744073709551615", "Fri, 01 Jan 2100 00:00:00 GMT"] {
        let (server, client) = script([limited(wait)]).await;
        let error = client.version().await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::RateLimited);
        assert!(error.retry_after().unwrap() >= Duration::from_secs(3600));
        assert_eq!(seen(&server).await.len(), 1);
    }
}

#[tokio::test]
async fn after_a_5xx_a_read_is_repeated_and_a_plain_write_is_not() {
    let (server, client) = script([ResponseTemplate::new(502)]).await;
    assert_eq!(kind(sandbox(&client).approve("1").await), ErrorKind::Unavailable);
    assert_eq!(seen(&server).await.len(), 1);
    assert_eq!(kind(sandbox(&client).get().await), ErrorKind::Unavailable);
    assert_eq!(seen(&server).await.len(), 1 + 3);
}

#[tokio::test]
async fn a_create_whose_reply_is_lost_is_repeated_under_the_same_key() {
    let server = MockServer::start().await;
    let proxy = std::sync::Arc::new(CuttingProxy::to(server.uri()));
    let cutter = proxy.clone();
    let respond = move |_: &Request| {
        if cutter.cuts() == 0 {
            cutter.cut();
        }
        reply(202, json!({"operation_id": "op"}))
    };
    Mock::given(any()).respond_with(respond).mount(&server).await;
    let gateway = client(proxy.url(), KEY).gateway("dev");
    for _ in 0..2 {
        assert_eq!(gateway.start_create(&CreateSandbox::new("box")).await.unwrap(), "op");
    }
    let requests = seen(&server).await;
    let keys: Vec<_> = requests.iter().map(|it| &it.headers["idempotency-key"]).collect();
    assert!(matches!(keys[..], [first, again, next] if first == again && again != next));
}

#[tokio::test]
async fn a_refusal_after_an_unanswered_try_promises_nothing() {
    let (_server, client) = script([ResponseTemplate::new(504), limited("3600")]).await;
    let started = client.gateway("dev").start_create(&CreateSandbox::new("box")).await;
    assert_eq!(kind(started), ErrorKind::Unavailable);
}

#[tokio::test]
async fn unknown_fields_and_states_are_kept_or_ignored() {
    let info = json!({"id": "1", "name": "box", "phase": "frozen", "labels": null, "new": [1]});
    let output = json!({"exit_code": null, "stdout": "hi", "new": 1});
    let policy = json!({"new": {"a": 1}, "network_policies": {}});
    let (server, client) = script([
        reply(200, info),
        reply(200, json!({"id": "op", "status": "queued"})),
        reply(200, json!({"id": "op", "status": "succeeded", "result": output})),
        reply(200, json!({"revision": {"version": 1, "status": "new"}, "policy": policy})),
    ])
    .await;
    let sandbox = sandbox(&client);
    assert_eq!(sandbox.get().await.unwrap().phase, Phase::Other("frozen".to_owned()));
    let output = client.wait_for_operation("op", TIMEOUT).await.unwrap().output().unwrap();
    assert_eq!((output.exit_code, &*output.stdout), (None, "hi"));
    sandbox.set_policy(&sandbox.policy().await.unwrap().policy.unwrap()).await.unwrap();
    assert_eq!(seen(&server).await.pop().unwrap().body_json::<Value>().unwrap(), policy);
}

#[tokio::test]
async fn cut_or_missing_output_is_never_given_as_whole() {
    let cut = json!({"exit_code": 0, "stdout": "the start", "truncated": true});
    for (result, expected) in [(cut, ErrorKind::Truncated), (json!({}), ErrorKind::Protocol)] {
        let body = json!({"id": "op", "status": "succeeded", "result": result});
        let (_server, client) = script([reply(200, body)]).await;
        assert_eq!(kind(client.operation("op").await.unwrap().output()), expected);
    }
}

#[tokio::test]
async fn a_list_goes_on_past_a_full_page() {
    let server = MockServer::start().await;
    for (offset, count) in [("0", 1000), ("1000", 1)] {
        let items = vec![json!({"id": offset, "name": "box", "phase": "ready"}); count];
        let page = reply(200, json!({"items": items}));
        Mock::given(query_param("offset", offset)).respond_with(page).mount(&server).await;
    }
    let sandboxes = client(&server.uri(), KEY).gateway("dev").sandboxes();
    let all: Vec<_> = sandboxes.try_collect().await.unwrap();
    assert_eq!((all.len(), &*all[1000].id), (1001, "1000"));
}

#[tokio::test]
async fn what_is_not_shoreguards_answer_is_no_answer() {
    for answer in [
        reply(404, json!({"detail": "Not Found"})),
        ResponseTemplate::new(307).insert_header("location", "/elsewhere"),
        ResponseTemplate::new(200).set_body_string("<html>"),
        ResponseTemplate::new(200).set_body_string(" ".repeat(32 << 20) + r#"{"items": []}"#),
        reply(200, json!({})),
    ] {
        let (server, client) = script([answer]).await;
        assert_eq!(kind(client.gateways().await), ErrorKind::Protocol);
        assert_eq!(seen(&server).await.len(), 1);
    }
}

#[tokio::test]
async fn no_error_holds_a_key() {
    let exec = Exec::new(["true"]);
    let fault = json!({"loc": ["body", "env"], "msg": "bad", "input": {"TOKEN": "hunter2"}});
    for answer in [
        reply(422, json!({"detail": "Validation error", "errors": [fault]})),
        reply(400, json!({"detail": format!("no route /ws?token={KEY}")})),
        reply(200, json!(KEY)),
    ] {
        let (_server, client) = script([answer]).await;
        let rest = sandbox(&client).start_exec(&exec, TIMEOUT).await.unwrap_err();
        let socket = sandbox(&client).open_terminal(&exec).await.unwrap_err();
        let shown = format!("{rest:?} {socket:?} {client:?} {exec:?}");
        assert!(!shown.contains("hunter2"), "{shown}");
    }
    let server = MockServer::start().await;
    let proxy = CuttingProxy::to(server.uri());
    proxy.cut_every(1);
    let error = sandbox(&client(proxy.url(), KEY)).open_terminal(&exec).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unavailable);
    assert!(!format!("{error:?}").contains("hunter2"), "{error:?}");
}

#[tokio::test]
async fn what_would_be_refused_is_never_sent() {
    let (server, client) = script([reply(200, json!({}))]).await;
    let (gateway, new) = (client.gateway("dev"), CreateSandbox::new);
    let labels = new("box").with_labels([("a/b".to_owned(), String::new())].into());
    for new in [new(""), new("Box"), new("a--b"), new("twenty-characters-xx"), labels] {
        assert_eq!(kind(gateway.start_create(&new).await), ErrorKind::InvalidInput);
    }
    for (key, value) in [("A", "b\nc"), ("1", ""), ("OPENSHELL_A", "")] {
        assert_eq!(
            kind(gateway.start_create(&new("box").with_env(key, value)).await),
            ErrorKind::InvalidInput
        );
    }
    let long = |count, size| Exec::new(vec!["x".repeat(size); count]);
    for exec in [long(0, 0), long(1025, 1), long(1, 32769), long(9, 32768)].iter() {
        assert_eq!(kind(sandbox(&client).start_exec(exec, TIMEOUT).await), ErrorKind::InvalidInput);
    }
    for name in ["", ".", "..", "box/policy"] {
        assert_eq!(kind(gateway.sandbox(name).delete().await), ErrorKind::InvalidInput);
    }
    assert!(seen(&server).await.is_empty());
    for (url, key) in [("a", KEY), ("http://u:hunter2@a", KEY), ("http://a", "hunter2\nx")] {
        let error = Client::builder(url, key.into()).build().unwrap_err();
        assert!(!format!("{error:?}").contains("hunter2"));
    }
}

#[test]
fn an_unset_webhook_secret_accepts_nothing() {
    let body = br#"{"event": "sandbox.deleted"}"#;
    let verify = |secret: &str| {
        let mac = Hmac::<sha2::Sha256>::new_from_slice(secret.as_bytes()).unwrap();
        let digest = mac.chain_update(body).finalize().into_bytes();
        let hex: String = digest.iter().map(|byte| format!("{byte:02x}")).collect();
        Delivery::verify(&secret.into(), Some(&format!("sha256={hex}")), body)
    };
    assert_eq!(verify("set").unwrap().event, "sandbox.deleted");
    assert_eq!(kind(verify("")), ErrorKind::BadSignature);
}
