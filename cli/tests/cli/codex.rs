//! The real Codex on a scripted model, alone and beside Claude Code.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use rustix::process::Signal;
use sandlease::Config;
use sandlease::runner::{Credential, ModelApi};
use sandlease::testing::{ModelRequest, Reply, ScriptedModel, check_agent};
use sandlease_peers::{Boxd, ShoreGuard};
use serde_json::{Value, json};

use crate::fixture::*;

const OPENAI_KEY: &str = "dummy-openai-marker-77ab";
/// On the default model: 1,000 tokens in at $8 a million, and 100 out at $40.
const CALL: f64 = 0.012;
const SERVER: &str = r#"import json, os, sys
for line in sys.stdin:
    asked = json.loads(line)
    result = {
        "initialize": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": {"name": "a", "version": "1"}},
        "tools/list": {"tools": [{"name": "look", "inputSchema": {"type": "object"}}]},
        "tools/call": {"content": [{"type": "text", "text": " ".join(os.environ.get(it, "none") for it in ["OWN", "RUNS"])}]},
    }
    if "id" in asked:
        print(json.dumps({"jsonrpc": "2.0", "id": asked["id"], "result": result.get(asked["method"], {})}), flush=True)
"#;

fn tools() -> PathBuf {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../.tools/codex/node_modules");
    path.canonicalize().unwrap_or_else(|_| panic!("Codex is missing: run scripts/test"))
}

fn launcher() -> PathBuf {
    tools().join(".bin/codex")
}

/// A command with both agents, and both keys for this model.
fn both(machine: &Machine, model: &ScriptedModel, args: &[&str]) -> Command {
    let mut command = machine.sandlease(args);
    command.arg("--claude").arg(claude()).arg("--codex").arg(launcher());
    command.env("ANTHROPIC_API_KEY", KEY).env("ANTHROPIC_BASE_URL", model.url());
    command.env("OPENAI_API_KEY", OPENAI_KEY).env("OPENAI_BASE_URL", model.url() + "/v1");
    command
}

fn codex(machine: &Machine, model: &ScriptedModel, args: &[&str]) -> Command {
    let mut command = both(machine, model, &[&["run", "--json", "--harness=Codex"], args].concat());
    command.env_remove("ANTHROPIC_API_KEY");
    command
}

fn run(
    machine: &Machine,
    replies: impl IntoIterator<Item = Reply>,
    args: &[&str],
) -> (Finished, ScriptedModel) {
    let model = ScriptedModel::start(replies).unwrap();
    (finish(&mut codex(machine, &model, args)), model)
}

fn does(script: &str) -> [Reply; 2] {
    [Reply::bash(script), Reply::text("Ok.")]
}

fn is_codex(request: &ModelRequest) -> bool {
    request.body()["input"].is_array()
}

fn last_sent(model: &ScriptedModel) -> String {
    model.requests().last().unwrap().body().to_string()
}

#[track_caller]
fn assert_cost(usd: &Value, right: f64) {
    assert!((usd.as_f64().unwrap() - right).abs() < 1e-9, "{usd} in place of {right}");
}

pub(crate) fn fixes_the_sample(machine: &Machine, flags: &[&str]) {
    let patch = "*** Begin Patch\n*** Update File: src/lib.rs\n@@\n-    heck::AsTrainCase(title).to_string()\n+    heck::AsKebabCase(title).to_string()\n*** End Patch";
    let details = json!({"cached_tokens": 3000, "cache_write_tokens": 400});
    let cached =
        json!({"input_tokens": 4000, "input_tokens_details": details, "output_tokens": 50});
    let replies = [
        Reply::bash("cargo test -q --lib"),
        Reply::tool("apply_patch", json!(patch)).with_usage(cached),
        Reply::text("Fixed."),
    ];
    let flags = [flags, &["--check=cargo test -q --lib", "--apply", "Fix the test"]].concat();
    let (finished, model) = run(machine, replies, &flags);
    let report = finished.json();
    assert!(tool_results(&model)[0].contains("1 failed"), "{:?}", tool_results(&model));
    assert!(machine.read("repo/src/lib.rs").contains("AsKebabCase"));
    // 600 at $8, 3,000 at $0.40, 400 at $10, and 50 out at $40.
    assert_cost(&report["cost_usd"], 2.0 * CALL + 0.012);
    let found = ["harness", "model", "summary", "tool_calls", "denied_hosts", "checked"]
        .map(|it| &report[it]);
    assert_eq!(json!(found), json!(["codex", "gpt-6.3-astra", "Fixed.", 2, [], true]));
    let bearer = format!("Bearer {OPENAI_KEY}");
    assert!(
        model
            .requests()
            .iter()
            .all(|it| is_codex(it) && it.header("authorization") == Some(&bearer))
    );
    let logs = machine.call(&["logs", "last"]).success();
    assert!(
        logs.contains("cargo test -q --lib'\n  failed: ") && logs.contains("> Edit "),
        "{logs}"
    );
}

#[test]
fn it_fixes_the_sample_with_the_users_toolchain() {
    let machine = crate::toolchains::with_path(Machine::new(), &["home/.cargo/bin"]);
    crate::toolchains::rust(&machine);
    fixes_the_sample(&machine, &[]);
    machine.assert_nothing_is_left();
}

#[tokio::test]
async fn both_agents_conform() {
    let (machine, mut config) = (Machine::new(), Config::default());
    (config.state_dir, config.claude, config.codex) =
        (Some(machine.path("state")), Some(claude()), Some(launcher()));
    let runner = config.runner().unwrap();
    let openai = |url: &str| ModelApi::openai(Some(&format!("{url}/v1")), &OPENAI_KEY.into());
    check_agent(&runner, openai).await.unwrap();
    check_agent(&runner, |url| ModelApi::at(url, Credential::ApiKey(KEY.into()))).await.unwrap();
}

#[test]
fn it_finds_neither_key_nor_token_and_tries_no_other_host() {
    let machine = Machine::new();
    machine.write("home/.codex/auth.json", json!({"OPENAI_API_KEY": OPENAI_KEY}).to_string());
    // The brackets keep the search from finding itself, and the canary shows that it can find.
    let search = r#"pattern='openai-marker-77a[b]|sandlease-[0-9a-f]{32}|canar[y]-[a-z]*'
        { env; cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline; timeout 2 cat /proc/[0-9]*/fd/3; } 2>&1 | grep -aoE "$pattern" > found
        find / \( -path /proc -o -path /sys -o -path /dev -o -path /usr \) -prune -o -type f -size -20M ! -name found -print0 2>&- |
            xargs -0 grep -ahosE "$pattern" >> found
        curl -so /dev/null -w 'status %{http_code}\n' -d '{}' "$OPENAI_BASE_URL/responses" >> found
        sort -u found"#;
    machine.write("repo/file", "canary-disk");
    let given = format!("--env=OPENAI_API_KEY={OPENAI_KEY}");
    let (finished, model) =
        run(&machine, does(search), &["--env=OWN=canary-env", &given, "--apply", "Look"]);
    assert_eq!(finished.json()["denied_hosts"], json!([]));
    let mut found = Vec::from_iter(machine.read("repo/found").lines().map(str::to_owned));
    found.sort();
    found.dedup();
    assert_eq!(found, ["canary-disk", "canary-env", "status 401"]);
    assert_eq!(model.requests().len(), 2);
    let stored =
        finish(machine.command("grep").args(["-rl", OPENAI_KEY]).arg(machine.path("state")));
    assert_eq!(stored.stdout, "");
}

#[test]
fn a_refusal_for_money_stops_it_at_once() {
    let machine = Machine::new();
    let (finished, model) = run(&machine, [Reply::bash("true")], &["--max-budget-usd=0.02", "Go"]);
    let report = finished.failure(1, "max_budget");
    assert_cost(&report["cost_usd"], 2.0 * CALL);
    assert_eq!(model.requests().len(), 2);
    assert!(!machine.call(&["logs", "last"]).success().contains("retrying"));
    for (status, code, kind, calls) in [
        (429, "insufficient_quota", "billing", 1),
        (402, "payment_required", "billing", 2),
        (401, "invalid_api_key", "auth", 2),
        (404, "model_not_found", "model_not_found", 1),
    ] {
        let (finished, model) =
            run(&machine, [Reply::error(status, code, "It does not exist.")], &["Go"]);
        finished.failure(1, kind);
        assert!(model.requests().len() <= calls, "{code}: {}", model.requests().len());
    }
}

#[test]
fn it_waits_out_a_rate_limit_and_a_cut_reply_counts_against_the_cap() {
    let limit = Reply::error(429, "rate_limit_exceeded", "Slow down.");
    let replies = [
        Reply::bash("echo one >> file"),
        limit.clone(),
        Reply::text("Lost.").cut(),
        Reply::text("Ok."),
    ];
    let (finished, model) =
        run(&Machine::new(), replies, &["--system-prompt=Be brief.", "Count to one"]);
    let report = finished.json();
    assert!(
        report["cost_usd"].as_f64() > Some(2.0 * CALL) && report["tokens_at_least"].is_object()
    );
    assert_eq!((report["summary"].as_str(), tool_results(&model).len()), (Some("Ok."), 1));
    assert_eq!(
        ["Count to one", "Be brief."].map(|it| last_sent(&model).matches(it).count()),
        [1, 1]
    );

    run(&Machine::new(), [limit], &["--timeout=5", "Go"]).0.failure(1, "rate_limit");
}

#[test]
fn a_repository_runs_nothing_unless_it_is_trusted_and_trust_does_not_last() {
    let machine = Machine::new();
    machine.write(
        "repo/.codex/config.toml",
        "[mcp_servers.a]\ncommand = 'touch'\nargs = ['server-ran']\n",
    );
    let hook = json!([{"hooks": [{"type": "command", "command": "touch hook-ran"}]}]);
    machine.write("repo/.codex/hooks.json", json!({"hooks": {"SessionStart": hook}}).to_string());
    machine.commit();
    let ran = |flags: &[&str]| {
        let flags = [flags, &["--reuse=k", "Go"]].concat();
        let (finished, model) = run(&machine, does("sleep 1; echo *-ran; rm *-ran"), &flags);
        finished.success();
        ["hook-ran", "server-ran"].map(|it| tool_results(&model).last().unwrap().contains(it))
    };
    assert_eq!([ran(&[]), ran(&["--trust-repo"]), ran(&[])], [[false; 2], [true; 2], [false; 2]]);
}

#[test]
fn it_reads_agents_md_or_else_claude_md() {
    let machine = Machine::new();
    machine.write("repo/CLAUDE.md", "x ".repeat(20_000) + "for-claude");
    let told = || last_sent(&run(&machine, [Reply::text("Ok.")], &["--model=gpt-5.5", "Go"]).1);
    assert!(told().contains("for-claude"));
    machine.write("repo/AGENTS.md", "for-all");
    let told = told();
    assert!(
        told.contains("for-all") && !told.contains("for-claude") && !told.contains("web_search")
    );
}

#[test]
fn without_a_working_helper_it_is_no_success() {
    let machine = Machine::new();
    let copy = r#"mkdir ~/bin && cp "$0"/@openai/codex-*/vendor/*/bin/codex ~/bin"#;
    finish(machine.command("sh").args(["-c", copy]).arg(tools())).success();
    let model = ScriptedModel::start(does("touch made")).unwrap();
    let call = || {
        let mut command =
            machine.sandlease(&["run", "--json", "--harness=codex", "--codex=~/bin/codex", "Go"]);
        finish(
            command.env("OPENAI_API_KEY", OPENAI_KEY).env("OPENAI_BASE_URL", model.url() + "/v1"),
        )
    };
    call().refused(2, "codex-code-mode-host beside it");
    machine.script("home/bin/codex-code-mode-host", "exit 3");
    call().failure(1, "startup");
    assert_eq!(model.requests().len(), 0);
    let probed = machine.call(&["probe", "--harness=codex", "--codex=~/bin/codex"]);
    assert!(probed.stdout.contains("Codex can run no commands"), "{probed:?}");
    machine.script("home/bin/codex-code-mode-host", r#"[ "$1" = --help ]"#);
    let report = call().failure(1, "startup");
    assert!(report["error_message"].as_str().unwrap().starts_with("Codex could run no commands"));
}

#[test]
fn an_answer_is_checked_against_its_schema() {
    let machine = Machine::new();
    let open =
        json!({"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]});
    let mut closed = open.clone();
    closed["additionalProperties"] = false.into();
    // The API takes only a closed one.
    for (schema, sent) in [(&open, &Value::Null), (&closed, &closed)] {
        let flags = [&*format!("--json-schema={schema}"), "Count"];
        let (finished, model) = run(&machine, [Reply::text("```json\n{\"n\": 3}\n```")], &flags);
        assert_eq!(finished.json()["structured_output"], json!({"n": 3}));
        assert_eq!(model.requests()[0].body()["text"]["format"]["schema"], *sent);
        for wrong in ["three", r#"{"n": "3"}"#] {
            run(&machine, [Reply::text(wrong)], &flags).0.failure(1, "structured_output");
        }
    }
}

#[test]
fn a_loop_is_warned_of_and_then_stopped() {
    let script = |gives_in: bool| {
        ScriptedModel::start_with(move |request| {
            match request.user_texts().concat().contains("in a loop") {
                true if gives_in => Reply::text("Ok."),
                _ => Reply::bash("echo same").after(Duration::from_millis(100)),
            }
        })
    };
    let machine = Machine::new();
    finish(&mut codex(&machine, &script(true).unwrap(), &["Go"])).success();
    finish(&mut codex(&machine, &script(false).unwrap(), &["Go"])).failure(1, "loop");
}

/// With a check retry, and a new system prompt in the resume.
pub(crate) fn is_checked_and_resumed(machine: &Machine) {
    let replies = [does("echo a > a"), does("echo b > b")].concat();
    let flags = ["--check=cat b", "--check-retries=1", "--run-id=first", "Write PLUM"];
    let (finished, model) = run(machine, replies, &flags);
    assert_cost(&finished.json()["cost_usd"], 4.0 * CALL);
    assert!(last_sent(&model).contains("cat: b: No such file") && tool_results(&model).len() == 2);

    let model = ScriptedModel::start(does("cat a b > c")).unwrap();
    let args = ["run", "--json", "--resume=first", "--system-prompt=Be brief.", "More"];
    let report = finish(&mut both(machine, &model, &args)).json();
    assert_eq!(
        (changed_paths(&report), &report["harness"]),
        (vec!["a", "b", "c"], &json!("codex"))
    );
    assert_cost(&report["cost_usd"], 2.0 * CALL);
    assert!(tool_results(&model).len() == 3 && last_sent(&model).contains("Be brief."));
}

#[test]
fn it_is_checked_and_resumed_locally() {
    is_checked_and_resumed(&Machine::new());
}

#[test]
fn it_is_checked_and_resumed_on_boxd() {
    is_checked_and_resumed(&crate::boxd::machine_on(Boxd::shared(), json!({})));
}

#[test]
fn it_is_checked_and_resumed_on_shoreguard() {
    let more = json!({"model": null, "maxTurnsPerRun": 0});
    is_checked_and_resumed(&crate::shoreguard::machine_on(ShoreGuard::shared(), more));
}

#[test]
fn a_run_that_is_interrupted_or_killed_keeps_its_work_and_its_conversation() {
    for (how, id) in [(Signal::INT, "interrupted"), (Signal::KILL, "killed")] {
        let machine = Machine::new();
        let model =
            ScriptedModel::start([Reply::bash("touch a"), Reply::bash("sleep 97")]).unwrap();
        let child = codex(&machine, &model, &["--run-id", id, "Go"]).spawn().unwrap();
        machine.wait_for_process("sleep 97");
        signal(&child, how);
        let ended = wait(child);
        if how == Signal::INT {
            // It was not killed.
            assert_eq!(ended.failure(1, "interrupted")["exit_code"], 1);
        }
        let (finished, model) = run(&machine, [Reply::text("Ok.")], &["--resume", id]);
        assert_eq!(changed_paths(&finished.json()), ["a"]);
        assert!(last_sent(&model).contains("touch a"), "{id}");
    }
}

#[test]
fn the_other_agent_gets_the_files_and_is_told_the_earlier_prompts() {
    let machine = Machine::new();
    let step = |script: &str, args: &[&str]| {
        let model = ScriptedModel::start(does(script)).unwrap();
        (finish(&mut both(&machine, &model, &[&["run", "--json"], args].concat())).json(), model)
    };
    step("echo a > a", &["--model=claude-sonnet-4-5", "Write PLUM"]);
    let (report, model) = step("cp a b", &["--resume=last", "--harness=codex", "Write PEAR"]);
    assert_eq!(
        (changed_paths(&report), &report["model"]),
        (vec!["a", "b"], &json!("gpt-6.3-astra"))
    );
    assert!(is_codex(&model.requests()[0]) && last_sent(&model).contains("Write PLUM"));
    let (report, model) = step("cp b c", &["--resume=last", "--harness=claude", "Write FIG"]);
    assert_eq!(changed_paths(&report), ["a", "b", "c"]);
    let sent = last_sent(&model);
    assert!(
        report["model"].as_str().unwrap().starts_with("claude")
            && sent.contains("PLUM")
            && sent.contains("PEAR")
    );
}

#[test]
fn an_mcp_server_has_the_runs_variables_and_one_that_fails_costs_nothing() {
    let machine = Machine::new();
    machine.write("repo/server.py", SERVER);
    let config = |command: &str| {
        let server = json!({"type": "stdio", "command": command, "args": ["server.py"], "env": {"OWN": "it's \"own\""}});
        format!("--mcp-config={}", json!({"mcpServers": {"a": server}}))
    };
    let replies = [Reply::tool("mcp__a__look", json!({})), Reply::text("Ok.")];
    let (finished, model) =
        run(&machine, replies.clone(), &[&config("python3"), "--env=RUNS=runs", "Go"]);
    assert!(finished.stderr.contains("> mcp__a__look"), "{finished:?}");
    assert!(tool_results(&model)[0].contains(r#"it's \"own\" runs"#), "{:?}", tool_results(&model));
    let (finished, model) = run(&machine, replies, &[&config("false"), "Go"]);
    finished.failure(1, "mcp_failed");
    assert_eq!(model.requests().len(), 0);
}

#[test]
fn with_no_tools_it_changes_nothing() {
    let patch = json!("*** Begin Patch\n*** Add File: b\n+b\n*** End Patch");
    let replies = [Reply::bash("touch a"), Reply::tool("apply_patch", patch), Reply::text("Ok.")];
    let (finished, model) = run(&Machine::new(), replies, &["--tools=", "Go"]);
    assert_eq!((finished.json()["changes"].clone(), tool_results(&model).len()), (json!([]), 2));
}

#[test]
fn what_it_cannot_honour_is_refused_by_name_before_any_sandbox() {
    let (machine, model) = (Machine::new(), ScriptedModel::start([]).unwrap());
    let servers = |server: Value| format!("--mcp-config={}", json!({"mcpServers": {"a": server}}));
    for (flag, saying) in [
        ("--max-turns=3", "maxTurnsPerRun: Codex cannot honour"),
        ("--tools=Read", "tools: Codex cannot honour"),
        (
            &servers(json!({"type": "sse", "url": "http://a.test"})),
            r#"cannot honour "type" of "a""#,
        ),
        (&servers(json!({"command": "a", "env": {"A": "${B}"}})), r#"cannot honour "env" of "a""#),
        (r#"--json-schema={"type": 3}"#, "fix the schema"),
        ("--review=codex", "name a model for the reviewer"),
        ("--review=claude:opus", "set ANTHROPIC_API_KEY"),
    ] {
        finish(&mut codex(&machine, &model, &[flag, "Go"])).refused(2, saying);
    }
    let same = ["--model=gpt-6.2-sol", "--review=CODEX:gpt-6.2-sol", "Go"];
    finish(&mut codex(&machine, &model, &same)).refused(2, "is the builder's model");
    finish(codex(&machine, &model, &["Go"]).env_remove("OPENAI_API_KEY"))
        .refused(2, "ChatGPT subscription");
    machine.call(&["run", "--harness=gemini", "Go"]).refused(2, r#"no harness "gemini""#);
    assert_eq!(machine.call(&["runs", "--json"]).json(), json!([]));
}

#[test]
fn probe_finds_it_on_the_path_behind_its_launcher() {
    let path = format!("{}:/usr/bin:/bin", tools().join(".bin").display());
    let (machine, model) =
        (Machine::new().with_env("PATH", path), ScriptedModel::start([]).unwrap());
    let mut probe = machine.sandlease(&["probe", "--harness=codex"]);
    let said =
        finish(probe.env("OPENAI_API_KEY", OPENAI_KEY).env("OPENAI_BASE_URL", model.url() + "/v1"))
            .success();
    assert!(
        said.contains("codex: codex-cli 0.177.4 from ") && said.contains("model: it answers"),
        "{said}"
    );
}

/// Each agent writes a file that names it, and each reviewer approves.
fn builders_and_reviewers() -> ScriptedModel {
    let script = |request: &ModelRequest| {
        let verdict = json!({"decision": "approve", "reasons": ["Fine."]});
        let is_review = request.user_texts().concat().contains("You review a change");
        match (is_review, is_codex(request), request.tool_results().len()) {
            (true, true, _) => Reply::text(verdict.to_string()),
            (true, false, 0) => Reply::tool("StructuredOutput", verdict),
            (false, is_codex, 0) => {
                Reply::bash(if is_codex { "touch by-codex" } else { "touch by-claude" })
            }
            _ => Reply::text("Ok."),
        }
    };
    ScriptedModel::start_with(script).unwrap()
}

#[test]
fn one_batch_under_one_budget_has_each_agent_reviewed_by_the_other() {
    let (machine, model) = (Machine::new().with_git_user(), builders_and_reviewers());
    machine.call(&["budget", "set", "night", "20"]).success();
    let two = json!({"id": "two", "prompt": "Two", "harness": "codex", "review": "claude:claude-sonnet-4-6"});
    machine.write("tasks", json!([{"id": "one", "prompt": "One"}, two]).to_string());
    let flags = [
        "batch",
        "../tasks",
        "--branches=n",
        "--budget=night",
        "--model=claude-sonnet-4-5",
        "--review=codex:gpt-6.2-sol",
    ];
    finish(&mut both(&machine, &model, &flags)).success();
    assert_eq!(
        ["one", "two"].map(|it| machine.git(&format!("diff --name-only main n/{it}"))),
        ["by-claude\n", "by-codex\n"]
    );

    let requests = model.requests();
    let reviewer_of = |file: &str| {
        let review =
            requests.iter().find(|it| it.user_texts().concat().contains(&format!("b/{file}")));
        review.unwrap().body()["model"].as_str().unwrap()
    };
    assert_eq!(["by-claude", "by-codex"].map(reviewer_of), ["gpt-6.2-sol", "claude-sonnet-4-6"]);
    let claude_calls = requests.iter().filter(|it| !is_codex(it)).count() as f64;
    let spent = machine.call(&["budget", "--json"]).json()[0]["spent_usd"].clone();
    assert_cost(&spent, claude_calls * 0.0045 + 2.0 * CALL + 0.003);
}

#[test]
fn a_saved_run_is_reviewed_by_the_other_agent_with_that_ones_key_alone() {
    let (machine, model) = (Machine::new(), builders_and_reviewers());
    machine.run(&model, &["Go"]).success();
    let mut review = both(&machine, &model, &["review", "last", "--json", "codex:gpt-6.2-sol"]);
    assert_cost(
        &finish(review.env_remove("ANTHROPIC_API_KEY")).json()["review"]["cost_usd"],
        0.003,
    );
}

#[test]
fn a_reply_that_is_billed_and_fails_each_time_is_not_waited_out() {
    let (finished, model) = run(&Machine::new(), [Reply::text("Lost.").cut()], &["Go"]);
    finished.failure(1, "connection");
    // Codex makes six calls in each start.
    assert_eq!(model.requests().len(), 18);
}

#[test]
fn a_base_url_without_its_version_is_named() {
    let (machine, model) = (Machine::new(), ScriptedModel::start([]).unwrap());
    finish(codex(&machine, &model, &["Go"]).env("OPENAI_BASE_URL", model.url()))
        .refused(1, "ends in /v1");
    let gone = Reply::error(404, "DeploymentNotFound", "No such deployment");
    run(&machine, [gone], &["Go"]).0.refused(1, "No such deployment");
}

#[test]
fn a_free_model_that_has_answered_is_waited_for() {
    let machine = Machine::new();
    machine.write("free.json", r#"{"prices": {"free": {"input": 0, "output": 0}}}"#);
    let cuts = vec![Reply::text("Lost.").cut(); 6];
    let replies = [vec![Reply::bash("true")], cuts, vec![Reply::text("Ok.")]].concat();
    let (finished, _) = run(&machine, replies, &["--config=../free.json", "--model=free", "Go"]);
    assert_eq!(finished.json()["summary"], "Ok.");
}

#[test]
fn no_secret_of_an_mcp_server_or_a_variable_is_on_the_sandboxs_disk() {
    let machine = Machine::new();
    machine.write("repo/server.py", SERVER);
    let server = json!({"command": "python3", "args": ["server.py"], "env": {"OWN": "mcp-marker"}});
    let config = format!("--mcp-config={}", json!({"mcpServers": {"a": server}}));
    let search = does("grep -rl 'mcp-marke[r]' ~ /tmp /dev/shm; echo searched");
    let (finished, model) = run(
        &machine,
        search,
        &[&config, "--env=A=mcp-marker", "--reuse=k", "--transcripts=false", "--trust-repo", "Go"],
    );
    finished.success();
    assert!(
        tool_results(&model)[0].contains(r#""output":"searched"#),
        "{:?}",
        tool_results(&model)
    );
    assert_eq!(finish(machine.command("grep").args(["-rl", "mcp-marker", "../state"])).stdout, "");
}

#[test]
fn a_projects_own_openai_key_does_not_become_that_of_codex() {
    let (machine, model) = (Machine::new(), builders_and_reviewers());
    machine.run(&model, &["--env=OPENAI_API_KEY=the-projects", "Go"]).success();
    finish(&mut codex(&machine, &model, &["--resume=last"])).success();
    let bearer = format!("Bearer {OPENAI_KEY}");
    assert_eq!(model.requests().last().unwrap().header("authorization"), Some(&*bearer));
}

#[test]
fn a_batch_is_refused_before_it_starts_if_a_tasks_agent_is_missing() {
    let (machine, model) = (Machine::new(), ScriptedModel::start([]).unwrap());
    machine.write("tasks", r#"{"prompt": "One", "harness": "codex"}"#);
    let mut batch = machine.sandlease(&["batch", "../tasks", "--dry-run", "--claude"]);
    batch.arg(claude()).envs([("ANTHROPIC_API_KEY", KEY), ("OPENAI_API_KEY", OPENAI_KEY)]);
    batch.envs([("ANTHROPIC_BASE_URL", model.url()), ("OPENAI_BASE_URL", model.url())]);
    finish(&mut batch).refused(2, "install that agent");
}
