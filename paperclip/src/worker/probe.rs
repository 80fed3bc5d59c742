//! Tries a real sandbox, and looks in it for the programs that Paperclip needs.

use std::time::{Duration, SystemTime};

use sandlease_sandbox_core::{Command, LeaseRequest};
use serde_json::{Value, json};

use super::{backend::Backends, params::Params, wire::Answer};

const LIFE: Duration = Duration::from_secs(15 * 60);
const COMMAND_TIME: Duration = Duration::from_secs(60);
const FIND_MISSING: &str = r#"for it; do command -v "$it" > /dev/null || echo "$it"; done
node -e 0 2> /dev/null || echo node"#;

/// Each with whether every run needs it, and how to get it.
const PROGRAMS: [(&str, bool, &str); 5] = [
    ("node", true, "set nodePath, or use an image that has it"),
    ("tar", true, "install it on this machine, or in the image"),
    ("base64", true, "install coreutils on this machine, or in the image"),
    ("git", false, "install it to work on repositories"),
    ("claude", false, "set claudePath, or use an image that has it"),
];

pub(super) async fn probe(backends: &Backends, params: &Params) -> Value {
    let missing = match find_missing(backends, params).await {
        Ok(missing) => missing,
        Err(fault) => return json!({"ok": false, "summary": fault.message}),
    };
    let lacking = PROGRAMS.iter().filter(|(name, ..)| missing.lines().any(|it| it == *name));
    let ok = lacking.clone().all(|(_, is_needed, _)| !is_needed);
    let diagnose = |(name, is_needed, remedy): &(&str, bool, &str)| {
        json!({
            "severity": if *is_needed { "error" } else { "warning" },
            "message": format!("the sandbox has no working {name}; {remedy}"),
        })
    };
    let summary = if ok {
        "A sandbox was made, ran a command and was destroyed."
    } else {
        "The sandbox lacks a program that Paperclip needs."
    };
    json!({"ok": ok, "summary": summary, "diagnostics": Vec::from_iter(lacking.map(diagnose))})
}

async fn find_missing(backends: &Backends, params: &Params) -> Answer<String> {
    // Settings that are only being tried must not replace those that sweep.
    let backend = backends.open(&backends.environments.select(&params.config, &Value::Null))?;
    let request = LeaseRequest::default().with_spec(backend.request.spec.clone());
    let lease = backend.leases.acquire(request.with_expiry(SystemTime::now() + LIFE)).await?;
    let command = Command::shell(FIND_MISSING).args(PROGRAMS.map(|(name, ..)| name));
    let output = lease.output(command.timeout(COMMAND_TIME)).await;
    lease.release().await?;
    Ok(String::from_utf8_lossy(&output?.into_stdout()?).into_owned())
}
