//! The callback bridge on each provider, from the real Claude Code's shell.

use std::path::Path;
use std::process::Command;

use sandlease::testing::{Reply, ScriptedModel};
use sandlease_peers::{Boxd, ShoreGuard};
use serde_json::{Value, json};

use crate::fixture::*;

const HOST_TOKEN: &str = "host-marker-5f1c";

/// The orchestrator is a second scripted server, which records what it is sent.
fn posts_a_comment(
    machine: &Machine,
    is_local: bool,
    disk: impl Fn(&str) -> std::path::PathBuf,
    seen: impl Fn() -> String,
) {
    let orchestrator = ScriptedModel::start([]).unwrap();
    let script = r#"curl -s -H "Authorization: Bearer $PAPERCLIP_API_KEY" -d '{"body":"hi"}' "$PAPERCLIP_API_URL/api/issues/1/comments" > /dev/null
        curl -s -H "Authorization: Bearer $PAPERCLIP_API_KEY" -d "\"$PAPERCLIP_API_KEY\"" "$PAPERCLIP_API_URL/api/issues/1/comments" > /dev/null
        grep -la 'host-marker-5f1[c]' /proc/*/environ /proc/*/cmdline 2> /dev/null; echo searched"#;
    let model = ScriptedModel::start([Reply::bash(script), Reply::text("Ok.")]).unwrap();
    let args = ["--bridge", "--verbose", "--run-id=r1", "--reuse=k", "Comment"];
    let mut command =
        if is_local { machine.agent(&model, &args) } else { machine.remote_agent(&model, &args) };
    let finished = finish(
        command.env("PAPERCLIP_API_URL", orchestrator.url()).env("PAPERCLIP_API_KEY", HOST_TOKEN),
    );
    let output = format!("{}{}", finished.stdout, finished.stderr);
    let sandbox = finished.json()["sandbox"].as_str().unwrap().to_owned();

    let [comment, echo] = &orchestrator.requests()[..] else {
        panic!("{:?}", tool_results(&model))
    };
    assert_eq!(comment.body(), &json!({"body": "hi"}));
    assert_eq!(comment.header("authorization"), Some(&*format!("Bearer {HOST_TOKEN}")));
    assert_eq!(comment.header("x-paperclip-run-id"), Some("r1"));
    assert!(tool_results(&model)[0].starts_with("searched"));
    let is_in = |token: &str, folder: &Path| {
        finish(Command::new("grep").args(["-rqaD", "skip", token]).arg(folder)).code == Some(0)
    };
    assert!(is_in("searched", &disk(&sandbox)));
    for token in [HOST_TOKEN, echo.body().as_str().unwrap()] {
        assert!(token.len() > 10 && !output.contains(token) && !seen().contains(token));
        assert!(!is_in(token, &disk(&sandbox)) && !is_in(token, &machine.path("state")));
    }
    machine.call(&["rm", "k"]).success();
}

#[test]
fn on_the_local_provider() {
    let machine = Machine::new();
    posts_a_comment(&machine, true, |_| machine.path("state/sandboxes"), String::new);
}

#[test]
fn on_shoreguard() {
    let server = ShoreGuard::shared();
    let seen = || Value::from(server.journal()).to_string() + &server.server_log();
    posts_a_comment(
        &crate::shoreguard::machine_on(server, json!({})),
        false,
        |name| server.disk(name),
        seen,
    );
}

#[test]
fn on_boxd() {
    let server = Boxd::shared();
    let seen = || Value::from(server.journal()).to_string();
    posts_a_comment(
        &crate::boxd::machine_on(server, json!({})),
        false,
        |name| server.disk(name),
        seen,
    );
}

#[test]
fn names_and_routes_are_configuration() {
    let tracker = ScriptedModel::start([]).unwrap();
    let bridge = json!({"preset": "none", "url": tracker.url(), "token": "t", "routes": ["PUT /notes/*"], "urlVariable": "NOTES", "runHeader": "x-job"});
    let machine = Machine::with_config(&json!({"bridge": bridge}));
    let script = r#"for m in PUT GET; do curl -s -X $m -H "Authorization: Bearer $BRIDGE_TOKEN" $NOTES/notes/1; done"#;
    let said = machine.call(&["exec", "--run-id=r", "sh", "-c", script]).success();
    assert!(said.contains("GET /notes/1 is not forwarded"), "{said}");
    assert_eq!(
        tracker.requests().iter().map(|it| it.header("x-job")).collect::<Vec<_>>(),
        [Some("r")]
    );
    let borrowing = Machine::with_config(
        &json!({"bridge": {"preset": "none", "url": tracker.url(), "token": ""}}),
    );
    borrowing
        .with_env("PAPERCLIP_API_KEY", HOST_TOKEN)
        .call(&["exec", "true"])
        .refused(2, "its own url and token");
    Machine::new().call(&["exec", "--bridge", "true"]).refused(2, "PAPERCLIP_API_URL");
}
