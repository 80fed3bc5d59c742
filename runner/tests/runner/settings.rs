//! Settings as data: stored, carried over and overridden.

use sandlease_runner::settings::{Base, Keyed, Rule};
use sandlease_runner::{Credential, ModelApi, RunSpec, Settings, Step, Task, Trust};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::fixture::*;

fn api() -> ModelApi {
    ModelApi::new(Credential::FromSandbox).unwrap()
}

/// A value for every key, none of them its default.
fn everything() -> Value {
    json!({
        "harness": "codex", "codex": "/x", "resume": "r", "model": "m", "maxTurnsPerRun": 3, "maxBudgetUsd": 0.5, "budget": "b",
        "noCap": true,
        "prices": {"m": {"input": 1.0, "output": 2.0, "cacheRead": null, "cacheWrite": null}},
        "check": "true", "checkRetries": 2, "review": "other", "apply": true, "includeHeld": true,
        "tools": ["Read"], "mcpConfig": {"s": {"command": "x"}}, "jsonSchema": {"type": "object"},
        "systemPrompt": "Hi", "promptTemplate": "Go", "trustRepo": true,
        "dangerouslySkipPermissions": true, "noLoopBreaker": true, "timeoutSec": "1s 500ms",
        "timeoutMs": 5, "drain": 0, "transcripts": false, "transcriptDays": 2, "claude": "/c",
        "provider": "docker", "workspace": {"Unix": [47, 255]}, "cwd": "a/b", "include": ["a,b"], "secretFile": ["/s"], "clean": true,
        "noToolchains": true, "image": "i", "mount": ["/a:/b"], "env": {"A": " 1"}, "setup": "make",
        "prepare": "make deps", "prepareAllow": ["d.test:443"], "prepareEnv": ["TOKEN"],
        "prepareKey": ["Makefile"], "from": "main", "noFork": true, "prepareAgain": true,
        "patch": "/p", "memory": 1024, "cpus": 1, "processes": 9, "disk": 2048,
        "reuseStrategy": null, "reuse": "key", "wait": 4, "allowHosts": ["a.test:443"],
        "allowPrivate": ["b.test:443"], "forward": ["8080:db:80"], "denyHosts": ["c.test:443"],
        "ask": true, "bridge": true, "company": "c", "companyName": "C", "agent": "a",
        "agentName": "A", "issue": "7", "runId": "id", "label": {"k": "v"},
    })
}

#[test]
fn every_setting_survives_being_stored_as_json() {
    let (mut all, mut settings) = (everything(), Settings::default());
    for key in Settings::keys() {
        let value = all.get(key.name).unwrap_or_else(|| panic!("give {} a value", key.name));
        settings.set(key.name, value, Base::default()).unwrap();
    }
    let json = serde_json::to_string(&Task::new("Work", api()).with_settings(settings).spec());
    let spec: RunSpec = serde_json::from_str(&json.unwrap()).unwrap();
    (all["env"], all["mcpConfig"]) = (json!(["A"]), json!(["s"]));
    assert_eq!((spec.prompt.as_str(), json!(spec.settings)), ("Work", all.clone()));

    let later = Task::from_spec(&spec, api()).unwrap();
    let later = later.with_env("A", "1").with_mcp_server("s", json!({"command": "x"}));
    assert_eq!(json!(later.spec().settings), all);
}

#[test]
fn what_belongs_to_one_call_is_what_the_manual_says() {
    let keys = Settings::keys().iter().filter(|key| key.is(Rule::OneCall));
    let names: Vec<_> = keys.map(|key| key.name).collect();
    assert_eq!(
        names,
        [
            "resume",
            "apply",
            "prepareAgain",
            "patch",
            "includeHeld",
            "reuseStrategy",
            "reuse",
            "runId"
        ]
    );
}

#[tokio::test]
async fn a_stored_task_runs_later_once_its_variables_are_given_again() {
    let home = TempDir::new().unwrap();
    let runner = runner(&home, |_| None);
    let spec = agent(&home, "touch made").with_check("test -e made && exit 4").spec();
    let later = Task::from_spec(&spec, api()).unwrap().with_lease(request());
    let refusal = runner.start(later.clone()).unwrap_err();
    assert!(refusal.to_string().contains(r#"["PATH","TEST"]"#), "{refusal}");

    let path = format!("{}:/usr/bin:/bin", home.path().display());
    let later = later.with_env("PATH", path).with_env("TEST", home.path().to_str().unwrap());
    assert_eq!(finish(&runner, later).await.check.unwrap().exit_code, Some(4));
}

#[tokio::test]
async fn a_resume_lies_over_a_file_and_under_the_callers_own_settings() {
    let home = TempDir::new().unwrap();
    let runner = runner(&home, |_| None);
    let first = agent(&home, "echo >> count").with_run_id("first").with_max_turns(7);
    let first = first.with_env("A", "first").with_env("B", "first").with_trust(Trust::Trusted);
    let first = first.with_check("echo $A $B $C; false").with_patch(home.path().join("patch"));
    assert_ended(&finish(&runner, first).await, Some("check_failed"));

    let mut file = Settings::default();
    (file.check, file.check_retries) = (Some("true".into()), 0);
    file.env.extend(["A", "C"].map(|name| (name.into(), "file".into())));
    let second = Task::new("", api()).with_settings(file).with_lease(request());
    let second = second.with_resume("first").with_env("B", "own").with_trust(Trust::Untrusted);
    let report = finish(&runner, second).await;
    assert_eq!(report.check.unwrap().output, "first own file\n");
    let settings = json!(report.record.settings);
    let told = ["maxTurnsPerRun", "trustRepo", "patch", "runId"].map(|key| &settings[key]);
    assert_eq!(json!(told), json!([7, false, null, null]));
    assert!(!serde_json::to_string(&report.record.settings).unwrap().contains("own"));
}

#[tokio::test]
async fn a_resume_does_not_start_without_what_was_not_stored() {
    let home = TempDir::new().unwrap();
    let runner = runner(&home, |_| None);
    let check = Step::from_fn(|_| Box::pin(async { Err("no".into()) }));
    let first = agent(&home, "").with_check(check).with_env("A", "1").with_run_id("first");
    assert_ended(&finish(&runner, first.with_transcripts(false)).await, Some("check_failed"));

    let resume = prompted(&home, "Again").with_resume("first");
    assert_eq!(runner.start(resume.clone()).unwrap_err().setting(), Some("check"));
    let refusal = runner.start(resume.clone().with_check("true")).unwrap_err();
    assert!(refusal.to_string().contains(r#"["A"]"#), "{refusal}");
    assert_ended(&finish(&runner, resume.with_check("true").with_env("A", "1")).await, None);
}

#[tokio::test]
async fn setters_are_held_to_the_limits_of_their_keys() {
    let home = TempDir::new().unwrap();
    let (runner, task) = (runner(&home, |_| None), agent(&home, ""));
    for (task, key) in [
        (task.clone().with_max_turns(0), "maxTurnsPerRun"),
        (task.clone().with_max_budget_usd(f64::NAN), "maxBudgetUsd"),
        (task.clone().with_check_retries(101), "checkRetries"),
        (task.clone().with_check(" "), "check"),
        (task.clone().with_timeout(Default::default()), "timeoutSec"),
        (task.clone().with_run_id("Last"), "runId"),
    ] {
        assert_eq!(runner.start(task).unwrap_err().setting(), Some(key));
    }
}

#[tokio::test]
async fn a_tool_that_a_later_version_lacks_fails_the_run_as_it_starts() {
    let home = TempDir::new().unwrap();
    let runner = runner(&home, |_| None);
    let init = r#"echo '{"type":"system","subtype":"init","tools":["Read","Novel"]}'"#;
    let task = task(&home, &format!("{init}; {DONE}"));
    let claude = home.path().join("claude");
    let later = std::fs::read_to_string(&claude).unwrap().replace("2.1.358", "9.0.0");
    std::fs::write(claude, later).unwrap();
    assert_ended(&finish(&runner, task.clone().with_tools(["read", "Novel"])).await, None);
    assert_ended(&finish(&runner, task.clone().with_tools(["multiedit"])).await, Some("startup"));
    let report = finish(&runner, task.with_tools(["Raed"])).await;
    assert_ended(&report, Some("startup"));
    assert!(report.outcome.cause().unwrap().contains(r#""Raed"; did you mean "Read""#));
}
