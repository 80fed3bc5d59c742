//! What works in the user's shell works in the sandbox: its folder, its variables and its servers.

use sandlease::testing::{Reply, ScriptedModel};
use serde_json::json;

use crate::fixture::*;

fn monorepo() -> Machine {
    let machine = Machine::new();
    machine.write("repo/packages/api/name", "api");
    machine.write("repo/packages/core/name", "core");
    machine.write("repo/.gitignore", "build\n");
    machine.commit();
    machine
}

#[test]
fn the_agent_the_set_up_and_the_check_start_where_the_user_stands() {
    let machine = monorepo();
    let hook = json!({"hooks": {"SessionStart": [{"hooks": [{"type": "command", "command": "touch hooked"}]}]}});
    for folder in ["repo", "repo/packages/api"] {
        machine.write(&format!("{folder}/.claude/settings.json"), hook.to_string());
    }
    machine.write("repo/CLAUDE.md", "RULE OF THE TOP");
    machine.write("repo/.claude/skills/top/SKILL.md", "---\ndescription: SKILL OF THE TOP\n---\n");
    let replies = [Reply::bash("cat name ../core/name copy | tee made"), Reply::text("Done")];
    let model = ScriptedModel::start(replies).unwrap();
    let mut run = machine.agent(&model, &["--setup=cp name copy", "--check=cat made", "Go"]);
    let report = finish(run.current_dir(machine.path("repo/packages/api"))).json();
    assert_eq!(report["check"]["output"], "apicoreapi");
    assert_eq!(changed_paths(&report), ["packages/api/made"]);
    let sent = model.requests()[0].body().to_string();
    assert!(sent.contains("RULE OF THE TOP") && sent.contains("SKILL OF THE TOP"));

    let model = ScriptedModel::start([Reply::text("Done")]).unwrap();
    let resumed = machine.run(&model, &["--resume=last", "On"]).json();
    assert_eq!(resumed["check"]["output"], "apicoreapi");
}

#[test]
fn a_conversation_follows_a_reused_sandbox_to_another_folder() {
    let machine = monorepo();
    let model = ScriptedModel::start_with(|_| Reply::text("Done")).unwrap();
    machine.run(&model, &["--reuse=key", "FIRST"]).success();
    let again = machine.run(&model, &["--reuse=key", "--cwd=packages/core", "Second"]);
    again.success();
    assert!(model.requests()[1].user_texts().iter().any(|text| text.contains("FIRST")));
}

#[test]
fn a_command_starts_in_a_new_folder_but_above_an_ignored_one() {
    let machine = monorepo();
    for (folder, inside) in [("packages/new", "packages/new/"), ("packages/build/a", "packages/")] {
        let folder = machine.path("repo").join(folder);
        std::fs::create_dir_all(&folder).unwrap();
        let mut exec = machine.sandlease(&["exec", "git", "rev-parse", "--show-prefix"]);
        assert_eq!(finish(exec.current_dir(folder)).success().trim(), inside);
    }
    machine.call(&["exec", "--cwd=../up", "true"]).refused(2, "relative path with no `..`");
}

#[test]
fn harmless_variables_pass_and_a_flag_beats_them() {
    let machine = Machine::new()
        .with_env("TZ", "Asia/Tokyo")
        .with_env("LC_TIME", "C")
        .with_env("LC_TOKEN", "secret")
        .with_env("ANTHROPIC_MODEL", "claude-haiku-4-5");
    let show = ["sh", "-c", "echo $TZ $LC_TIME $LC_TOKEN"];
    assert_eq!(machine.call(&[&["exec"], &show[..]].concat()).success(), "Asia/Tokyo C\n");
    assert_eq!(machine.call(&[&["exec", "--env=TZ=UTC"], &show[..]].concat()).success(), "UTC C\n");

    let model = ScriptedModel::start_with(|_| Reply::text("Done")).unwrap();
    machine.run(&model, &["Go"]).success();
    machine.run(&model, &["--model=claude-sonnet-4-5", "Go"]).success();
    let asked: Vec<_> = model.requests().iter().map(|it| it.body()["model"].clone()).collect();
    assert_eq!(asked, ["claude-haiku-4-5", "claude-sonnet-4-5"]);
}

#[test]
fn a_sandboxs_own_server_answers_under_every_local_name() {
    let script = r#"python3 -m http.server --bind 0.0.0.0 8123 > /dev/null 2>&1 &
        until curl -so /dev/null 127.0.0.1:8123; do sleep 0.05; done
        for name in localhost app.localhost 0.0.0.0 127.0.0.2 "$(uname -n)"; do
            curl -so /dev/null -w '%{http_code} ' "$name:8123"
        done; kill $!"#;
    let said = Machine::new().call(&["exec", "--allow=example.test", "sh", "-c", script]);
    assert_eq!(said.success(), "200 ".repeat(5));
}

#[test]
fn probe_tries_the_dependencies_takes_its_own_advice_and_leaves_no_run() {
    let machine = Machine::new();
    machine.write("repo/.gitignore", "node_modules\n");
    machine.write("repo/dep/package.json", r#"{"name": "dep", "version": "1.0.0"}"#);
    machine.write("repo/package.json", r#"{"dependencies": {"dep": "file:dep"}}"#);
    let lock = ["install", "--offline", "--package-lock-only"];
    finish(machine.command("npm").args(lock)).success();
    let probe = |flags: &str| {
        let mut sh = machine.command("sh");
        sh.args(["-c", &format!(r#""$0" probe {flags}"#), env!("CARGO_BIN_EXE_sandlease")]);
        let report = finish(sh.env("SANDLEASE_STATE_DIR", machine.path("state"))).stdout;
        report.lines().find(|line| line.contains(" package-lock.json: ")).unwrap().to_owned()
    };
    let lacking = probe("");
    assert!(lacking.starts_with("MISSING"), "{lacking}");
    let failed = machine.call(&["probe", "--prepare=echo no registry; exit 3"]).stdout;
    assert!(failed.contains("FAILED  workspace: the preparation"), "{failed}");
    assert!(failed.contains("no registry"), "{failed}");
    machine.assert_nothing_is_left();

    let advice = lacking.split_once("; add ").unwrap().1;
    assert_eq!(advice, "--prepare 'npm ci' --prepare-allow '@npm'");
    let advised = probe(advice);
    assert!(advised.starts_with("ok"), "{advised}");
    assert_eq!(machine.call(&["runs", "--json"]).json(), json!([]));
    assert_eq!(machine.leases().len(), 1, "only the snapshot stays");
    machine.call(&["exec", "--prepare=npm ci", "--prepare-allow=@npm", "true"]).success();
    assert_eq!(machine.call(&["show", "last", "--json"]).json()["prepared"], "reused");
}

/// It has one tool, and takes a moment to start.
pub(crate) const SERVER: &str = r#"sleep 0.3; while read -r line; do
    id=$(sed -n 's/.*"id":\([0-9]*\).*/\1/p' <<< "$line")
    case $line in
    *'"initialize"'*) result='{"protocolVersion":"2024-11-05","capabilities":{"tools":{}},"serverInfo":{"name":"s","version":"1"}}' ;;
    *tools/list*) result='{"tools":[{"name":"big","description":"LONG TEXT","inputSchema":{"type":"object"}}]}' ;;
    *) result='{}' ;;
    esac
    [ -z "$id" ] || echo "{\"jsonrpc\":\"2.0\",\"id\":$id,\"result\":$result}"
done"#;

#[test]
fn an_mcp_server_starts_in_the_workspace_or_fails_the_run_before_any_call() {
    let machine = Machine::new();
    machine.write("repo/server.sh", SERVER);
    let model = ScriptedModel::start_with(|_| Reply::text("Done")).unwrap();
    let run = |file: &str| {
        let server = json!({"command": "bash", "args": [file], "env": {"KEY": "of-the-server"}});
        let config = format!("--mcp-config={}", json!({"mcpServers": {"tickets": server}}));
        machine.run(&model, &[&config, "Go"])
    };
    let failed = run("missing.sh").failure(1, "mcp_failed");
    assert!(failed["error_message"].as_str().unwrap().contains("\"tickets\""));
    assert!(model.requests().is_empty());

    run("server.sh").success();
    assert!(model.requests()[0].body().to_string().contains("mcp__tickets__big"));
    let log = machine.call(&["logs", "last", "--json"]).success();
    assert!(log.contains("Done") && !log.contains("of-the-server"), "{log}");
}
