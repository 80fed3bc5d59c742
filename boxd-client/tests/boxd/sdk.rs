//! Our schema and our requests, against those of boxd's own SDK.

use std::time::Duration;

use sandlease_boxd_client::{CreateMachine, Egress, Exec, Labels, SecretScope, State};
use sandlease_peers::{Boxd, Mode};
use serde_json::{Value, json};

use crate::{TIMEOUT, connect, until};

#[test]
fn every_field_and_method_of_our_schema_is_the_sdks() {
    let ours = include_bytes!(concat!(env!("OUT_DIR"), "/boxd.descriptor"));
    assert_eq!(Boxd::shared().compare_descriptor(ours), [""; 0]);

    let at = ours.windows(8).position(|word| word == b"isolated").unwrap();
    let mut altered = ours.to_vec();
    altered[at] = b'a';
    assert!(!Boxd::shared().compare_descriptor(&altered).is_empty());
}

/// The steps of the peers' `boxd_sdk/lifecycle.py`.
async fn lifecycle(server: &Boxd) -> sandlease_boxd_client::Result<()> {
    let (client, ttl) = (connect(server), Duration::from_secs(900));
    let label = |key: &str, value: &str| Labels::from([(key.to_owned(), value.to_owned())]);
    let egress = Egress::Only(vec!["api.example.com".to_owned()]);
    let new = |name| CreateMachine::new(name).isolated();
    let whole = |name| {
        let sized = new(name).with_vcpu(2).with_labels(label("app", "demo"));
        sized.with_auto_suspend(None).with_delete_after(ttl)
    };

    let id = client.create(&whole("demo-1").without_ssh()).await?.id;
    let machine = client.machine(&id);
    machine.wait_until_ready(TIMEOUT).await?;
    assert_eq!(machine.output(&Exec::new(["echo", "hi"]), b"").await?.stdout, b"hi\n");
    machine.write_file("/tmp/a", b"hi", Some(0o600)).await?;
    assert_eq!(machine.read_file("/tmp/a").await?, b"hi");
    let labels = label("app", "demo").into_iter().chain(label("run", "2")).collect();
    machine.set_labels(&labels).await?;
    machine.set_egress(&egress).await?;
    machine.set_delete_after(Some(Duration::from_secs(600))).await?;
    machine.set_auto_hibernate(None).await?;
    assert_eq!(client.machines(&labels).await?[0].id, id);

    machine.suspend().await?;
    machine.resume().await?;
    machine.hibernate().await?;
    machine.wake().await?;
    machine.stop().await?;
    until("the stop", async || machine.get().await.unwrap().state == State::Stopped).await;
    machine.start().await?;
    machine.wait_until_ready(TIMEOUT).await?;

    client.wait_for_snapshot("golden", machine.save_snapshot("golden").await?, TIMEOUT).await?;
    let restored =
        client.create(&new("demo-2").with_snapshot("golden").with_delete_after(ttl)).await?;

    let scope = SecretScope::Unattached;
    client.set_secret("DEMO_KEY", &"fake".into(), scope, &["api.example.com"]).await?;
    let with_spec =
        client.create(&whole("demo-4").with_egress(egress).with_secret("DEMO_KEY")).await?;
    client.remove_secret("DEMO_KEY", scope).await?;

    client.delete_snapshot("golden").await?;
    for id in [with_spec.id, restored.id, id] {
        client.machine(id).delete().await?;
    }
    Ok(())
}

/// The method, bearer, deadline and request of each call, less the differences that we intend.
fn comparable(server: &Boxd, journal: Vec<Value>) -> Vec<Value> {
    let mut calls = Vec::new();
    for mut call in journal {
        let request = call["request"].as_object_mut().unwrap();
        // The SDK also asks for counts from other regions, which we have no use for.
        request.remove("with_elsewhere");
        // We quote every word, and add markers, since boxd marks neither a start nor exit code 0.
        const MARK: &str = r"printf '\000sandlease-mark\000' >&2";
        if let Some(Value::String(text)) = request.get_mut("command")
            && let Some(ours) = text.strip_prefix(&format!("{MARK}; "))
            && let Some(ours) = ours.strip_suffix(&format!(") && {MARK}"))
        {
            *text = ours.replace(['(', '\''], "");
        }
        let by_key = call["authorization"] == format!("Bearer {}", server.key());
        // A busy test server sees a little less than the 60 seconds that both send.
        let deadline = call["deadline_s"].as_u64().map(|seconds| seconds.div_ceil(30) * 30);
        calls.push(json!([call["method"], by_key, deadline, call["request"]]));
    }
    // Both poll, at their own pace.
    calls.dedup_by(|a, b| a == b && (a[0] == "GetVm" || a[0] == "GetSnapshot"));
    calls
}

#[tokio::test]
async fn our_requests_are_the_sdks_for_the_same_lifecycle() {
    let official = std::thread::spawn(|| {
        let server = Boxd::start(Mode::Current);
        comparable(&server, server.official_sdk_lifecycle())
    });
    let server = Boxd::start(Mode::Current);
    lifecycle(&server).await.unwrap();
    let (ours, official) = (comparable(&server, server.journal()), official.join().unwrap());
    for (step, (ours, official)) in ours.iter().zip(&official).enumerate() {
        assert_eq!(ours, official, "step {step}");
    }
    assert_eq!(ours.len(), official.len());
    assert!(ours.len() > 28);
}
