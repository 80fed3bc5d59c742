//! A company of its own for each test, on the one server.

use std::fs;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use sandlease::testing::{Reply, ScriptedModel};
use sandlease_peers::Paperclip;
use serde_json::{Value, json};

use crate::fixture::*;

/// What an agent runs to finish its issue. Paperclip wakes one that does not.
pub(crate) const CLOSE: &str = r#"curl -sS -o /dev/null -X PATCH "$PAPERCLIP_API_URL/api/issues/$PAPERCLIP_TASK_ID" -H "Authorization: Bearer $PAPERCLIP_API_KEY" -H 'Content-Type: application/json' -d '{"status": "done", "comment": "Said from the sandbox."}'"#;

/// For a test that has its process to itself, to set before it makes a company.
pub(crate) static HAS_LOGINS: AtomicBool = AtomicBool::new(false);

/// Tests take turns, since they share the worker and one of them kills it.
static SERVER: LazyLock<Mutex<Paperclip>> = LazyLock::new(|| {
    // A copy, so that a build during the tests does not swap it.
    let programs = tempfile::tempdir().unwrap().keep();
    fs::copy(env!("CARGO_BIN_EXE_sandlease"), programs.join("sandlease")).unwrap();
    let has_logins = HAS_LOGINS.load(Ordering::Relaxed);
    let server = if has_logins { Paperclip::start_with_logins() } else { Paperclip::start() };
    let mut install = Command::new(programs.join("sandlease"));
    install.arg("paperclip-install").env_clear().env("SANDLEASE_STATE_DIR", &programs);
    install.envs(has_logins.then(|| ("PAPERCLIP_API_KEY", server.key())));
    // The second call repairs.
    for _ in 0..2 {
        assert!(install.status().unwrap().success(), "{}", server.server_log());
    }
    server.call(
        "PATCH",
        "instance/settings/experimental",
        &json!({"enableIsolatedWorkspaces": true}),
    );
    Mutex::new(server)
});

/// A model that has every run execute `command`, and then stop.
pub(crate) fn model_running(command: String) -> ScriptedModel {
    ScriptedModel::start_with(move |request| {
        if request.tool_results().is_empty() { Reply::bash(&command) } else { Reply::text("Ok.") }
    })
    .unwrap()
}

/// A model that keeps a run going, with a call every five seconds.
pub(crate) fn endless_model() -> ScriptedModel {
    ScriptedModel::start_with(|_| Reply::bash("echo tick; sleep 5")).unwrap()
}

/// One agent in one sandlease environment, and a project on the machine's repository.
pub(crate) struct Company {
    pub(crate) machine: Machine,
    pub(crate) server: MutexGuard<'static, Paperclip>,
    pub(crate) id: String,
    pub(crate) environment: String,
    pub(crate) agent: String,
    project: String,
}

pub(crate) fn id(of: &Value) -> String {
    of["id"].as_str().unwrap().to_owned()
}

impl Company {
    pub(crate) fn new(config: Value, model: &ScriptedModel) -> Self {
        Self::with_adapter(config, json!({"engine": "cli"}), model)
    }

    pub(crate) fn with_adapter(
        mut config: Value,
        mut adapter: Value,
        model: &ScriptedModel,
    ) -> Self {
        let server = SERVER.lock().unwrap_or_else(PoisonError::into_inner);
        let machine = Machine::new();
        let company = id(&server.call("POST", "companies", &json!({"name": "Acme"})));
        let make = |kind: &str, body: Value| {
            id(&server.call("POST", &format!("companies/{company}/{kind}"), &body))
        };

        let model = model.url();
        if config["backend"] == "local" {
            config["claudePath"] = json!(claude());
        }
        if config["boardUrl"].is_string() && !server.key().is_empty() {
            config["boardToken"] = json!(server.key());
        }
        config["env"] = json!({"ANTHROPIC_BASE_URL": model});
        config["provider"] = json!("sandlease");
        config["stateDir"] = json!(machine.path("state"));
        let environment =
            make("environments", json!({"name": company, "driver": "sandbox", "config": config}));
        let (kind, key) = match config["codex"] {
            Value::Null => ("claude_local", "ANTHROPIC_API_KEY"),
            _ => ("codex_local", "OPENAI_API_KEY"),
        };
        adapter["env"][key] = json!(KEY);
        let agent = make(
            "agents",
            json!({
                "name": "Builder",
                "adapterType": kind,
                "defaultEnvironmentId": environment,
                "adapterConfig": adapter,
            }),
        );
        let workspace = json!({"name": "repo", "cwd": machine.path("repo")});
        let project = make("projects", json!({"name": "Greeting", "workspace": workspace}));
        Self { machine, server, id: company, environment, agent, project }
    }

    /// Starts a run on a new issue, whose id it gives.
    pub(crate) fn assign(&self, workspace_mode: &str) -> String {
        let issue = json!({
            "title": "Change the greeting",
            "status": "todo",
            "assigneeAgentId": self.agent,
            "projectId": self.project,
            "executionWorkspaceSettings": {"mode": workspace_mode},
        });
        id(&self.server.call("POST", &format!("companies/{}/issues", self.id), &issue))
    }

    /// What starts the paths of its pages, and the ids of its issues.
    pub(crate) fn prefix(&self) -> String {
        self.get(&format!("companies/{}", self.id))["issuePrefix"].as_str().unwrap().to_owned()
    }

    pub(crate) fn get(&self, path: &str) -> Value {
        self.server.call("GET", path, &Value::Null)
    }

    /// The company's `approvals`, `heartbeat-runs` and the like, oldest first.
    pub(crate) fn list(&self, kind: &str) -> Vec<Value> {
        oldest_first(&self.get(&format!("companies/{}/{kind}", self.id)))
    }

    /// Paperclip's own records, oldest first.
    pub(crate) fn leases(&self) -> Vec<Value> {
        oldest_first(&self.get(&format!("environments/{}/leases", self.environment)))
    }

    pub(crate) fn pause_agent(&self) {
        self.server.call("POST", &format!("agents/{}/pause", self.agent), &json!({}));
    }

    /// The run with this index, once it has ended.
    pub(crate) fn ended_run(&self, index: usize) -> Value {
        self.wait_for("a run's end", || {
            self.list("heartbeat-runs").get(index).is_some_and(|run| run["finishedAt"].is_string())
        });
        self.get(&format!("heartbeat-runs/{}", id(&self.list("heartbeat-runs")[index])))
    }

    #[track_caller]
    pub(crate) fn assert_run_succeeds(&self, index: usize) {
        let run = self.ended_run(index);
        assert_eq!(run["status"], "succeeded", "{}", run["error"]);
    }

    #[track_caller]
    pub(crate) fn wait_for(&self, what: &str, is_so: impl FnMut() -> bool) {
        self.wait_up_to(Duration::from_secs(90), what, is_so);
    }

    #[track_caller]
    pub(crate) fn wait_up_to(&self, limit: Duration, what: &str, mut is_so: impl FnMut() -> bool) {
        let start = Instant::now();
        while !is_so() {
            assert!(start.elapsed() < limit, "gave up waiting for {what}");
            std::thread::sleep(Duration::from_millis(500));
        }
    }

    pub(crate) fn wait_until_idle(&self) {
        self.wait_for("the end of every run", || {
            let has_ended = |run: &Value| run["finishedAt"].is_string();
            self.list("heartbeat-runs").iter().all(has_ended) && self.machine.leases().is_empty()
        });
    }

    /// For a run on [`endless_model`] that was stopped just now.
    #[track_caller]
    pub(crate) fn assert_stops(&self, model: &ScriptedModel) {
        let calls = model.requests().len();
        self.assert_nothing_is_left();
        assert_eq!(model.requests().len(), calls);
    }

    #[track_caller]
    pub(crate) fn assert_nothing_is_left(&self) {
        let machine = &self.machine;
        self.wait_for("the cleanup", || {
            machine.leases().is_empty() && machine.sandbox_folders().is_empty()
        });
        machine.assert_nothing_is_left();
    }
}

impl Drop for Company {
    fn drop(&mut self) {
        if std::thread::panicking() {
            for run in self.list("heartbeat-runs") {
                println!("run {}: {}", run["status"], run["error"]);
            }
            println!("leases: {:?}", self.machine.leases());
            let log = self.server.server_log();
            let lines: Vec<_> = log.lines().filter(|line| !line.contains("GET /")).collect();
            lines[lines.len().saturating_sub(25)..].iter().for_each(|line| println!("{line:.500}"));
        }
    }
}

fn oldest_first(list: &Value) -> Vec<Value> {
    let mut list = list.as_array().unwrap().clone();
    list.sort_by_key(|it| it["createdAt"].to_string());
    list
}
