//! The provider, when the server dies between making a sandbox and storing its labels.

use sandlease_peers::ShoreGuard;
use sandlease_sandbox_core::{ErrorKind, SandboxProvider};
use sandlease_shoreguard_client::{CreateSandbox, ShoreGuardProvider};
use serde_json::{Value, json};
use wiremock::matchers::any;
use wiremock::{Mock, MockServer, Request};

use crate::faults::reply;
use crate::{client, new_sandbox};

/// The real server, except that a create is passed on with `labels` in place of its own, and its
/// operation is reported as orphaned.
async fn interrupted(labels: Value) -> (MockServer, ShoreGuardProvider) {
    let (peer, front) = (ShoreGuard::shared(), MockServer::start().await);
    let respond = move |request: &Request| {
        let (method, path) = (&request.method, request.url.path());
        let mut body: Value = request.body_json().unwrap_or_default();
        if method == "POST" {
            body = json!({"name": body["name"], "labels": labels});
        }
        let query = request.url.query().unwrap_or_default();
        match peer.request(&format!("{method} {path}?{query}"), &body) {
            (_, operation) if operation["status"] == "succeeded" => {
                reply(200, json!({"id": "op", "status": "failed", "error_code": "orphaned"}))
            }
            (status, body) => reply(status, body),
        }
    };
    Mock::given(any()).respond_with(respond).mount(&front).await;
    let provider = ShoreGuardProvider::new(client(&front.uri(), "sg_dummy"), "dev");
    (front, provider)
}

#[tokio::test]
async fn a_sandbox_whose_labels_were_lost_gets_them_back() {
    let ((_front, provider), new) = (interrupted(Value::Null).await, new_sandbox("lost-labels"));
    provider.create(&new).await.unwrap();
    assert_eq!(provider.inspect(&new.name).await.unwrap().unwrap().labels, new.labels);
}

#[tokio::test]
async fn a_sandbox_with_other_labels_is_left_alone() {
    let ((_front, provider), new) = (interrupted(json!({"a": "b"})).await, new_sandbox("theirs"));
    assert_eq!(provider.create(&new).await.unwrap_err().kind(), ErrorKind::AlreadyExists);
    assert_eq!(provider.inspect(&new.name).await.unwrap().unwrap().labels["a"], "b");
}

#[tokio::test]
async fn an_unmarked_sandbox_is_neither_adopted_nor_passed_off_as_a_strangers() {
    let peer = ShoreGuard::shared();
    let client = client(peer.url(), peer.operator_key());
    client.gateway("dev").create(&CreateSandbox::new("unmarked")).await.unwrap();
    let (provider, new) = (ShoreGuardProvider::new(client, "dev"), new_sandbox("unmarked"));
    assert_eq!(provider.create(&new).await.unwrap_err().kind(), ErrorKind::AlreadyExists);
    let error = provider.inspect(&new.name).await.unwrap_err();
    assert!(error.to_string().contains("has no labels"), "{error}");
}
