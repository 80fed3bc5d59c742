//! What the real Claude Code does when the API is overloaded or refuses, and what it sends.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use sandlease::testing::{Reply, ScriptedModel};
use serde_json::json;

use crate::environment::SERVER;
use crate::fixture::*;

/// So that a dozen retries take no minutes.
const HURRY: [&str; 2] = [
    "--env=CLAUDE_CODE_OVERLOADED_RETRY_BASE_DELAY_MS=500",
    "--env=CLAUDE_CODE_OVERLOADED_RETRY_MAX_DELAY_MS=500",
];

fn always(reply: Reply) -> ScriptedModel {
    ScriptedModel::start_with(move |_| reply.clone()).unwrap()
}

fn overloaded() -> Reply {
    Reply::error(529, "overloaded_error", "Overloaded")
}

#[test]
fn an_overload_is_waited_out_and_each_wait_is_shown() {
    let calls = AtomicUsize::new(0);
    let answer = move |_: &_| match calls.fetch_add(1, Relaxed) {
        ..4 => overloaded(),
        _ => Reply::text("Done"),
    };
    let model = ScriptedModel::start_with(answer).unwrap();
    // By itself, Claude Code gives up on this model at the third.
    let ran = Machine::new().run(&model, &["--model=opus", "Go"]);
    assert!(
        ran.stderr.contains("retrying the model (overloaded), attempt 1, in "),
        "{}",
        ran.stderr
    );
    assert_eq!(ran.json()["summary"], "Done");
}

#[test]
fn an_overload_that_outlasts_the_run_is_named_as_the_cause() {
    let args = [HURRY[0], HURRY[1], "--timeout=15s", "Go"];
    Machine::new().run(&always(overloaded()), &args).failure(1, "overloaded");
}

#[test]
fn so_is_a_server_that_stays_down() {
    let down = always(Reply::error(503, "api_error", "Down"));
    Machine::new().run(&down, &["--timeout=15s", "Go"]).failure(1, "server_error");
}

#[test]
fn a_url_that_never_answers_is_given_up() {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    // It takes the start of each request, and hangs up.
    std::thread::spawn(move || {
        listener.incoming().flatten().for_each(|it| drop(it.peek(&mut [0])))
    });
    let machine = Machine::new();
    let mut run = machine.agent(&always(overloaded()), &["--timeout=90s", "Go"]);
    let ran = finish(run.env("ANTHROPIC_BASE_URL", url));
    assert!(ran.stderr.matches("retrying").count() <= 2, "{}", ran.stderr);
    ran.failure(1, "connection");
}

#[test]
fn a_spent_gateway_is_a_billing_error_and_no_other_model_is_tried() {
    let spent = "Budget has been exceeded! Current cost: 50.31, Max budget: 50.0";
    let crossed = "No deployments available - crossed budget: Exceeded budget for deployment";
    let under_429 = [crossed, "Insufficient Balance"].map(|words| (429, words));
    for (status, words) in [(400, spent), (402, spent), (422, spent)].into_iter().chain(under_429) {
        let model = always(Reply::error(status, "api_error", words));
        let ran = Machine::new().run(&model, &["--timeout=30s", "Go"]);
        assert!(!ran.stderr.contains("retrying"), "{status}: {}", ran.stderr);
        ran.failure(1, "billing");
        let requests = model.requests();
        let is_first_model = |it: &_| *it == requests[0].body()["model"];
        assert!(requests.iter().all(|it| is_first_model(&it.body()["model"])), "{status}");
    }
}

#[test]
fn tool_search_is_switched_on_for_anthropics_own_api_alone() {
    let machine = Machine::new();
    let claude = machine.claude_script(
        r#"echo '{"type":"result","subtype":"success","is_error":false,"result":"'"${ENABLE_TOOL_SEARCH-off}"'"}'"#,
    );
    let model = ScriptedModel::start([]).unwrap();
    assert_eq!(finish(&mut machine.agent_of(&claude, &model, &["Go"])).json()["summary"], "off");
    // This agent makes no call.
    let mut direct = machine.agent_of(&claude, &model, &["Go"]);
    assert_eq!(finish(direct.env_remove("ANTHROPIC_BASE_URL")).json()["summary"], "true");
}

#[test]
fn with_tool_search_an_mcp_tool_is_sent_only_once_it_is_looked_up() {
    let servers = json!({"mcpServers": {"s": {"command": "bash", "args": ["-c", SERVER]}}});
    let search = Reply::tool("ToolSearch", json!({"query": "select:mcp__s__big"}));
    let model = ScriptedModel::start([search, Reply::text("Done")]).unwrap();
    let config = format!("--mcp-config={servers}");
    Machine::new().run(&model, &["--env=ENABLE_TOOL_SEARCH=true", &config, "Go"]).success();
    let has_tool = |it: &serde_json::Value| it["tools"].to_string().contains("LONG TEXT");
    let sent: Vec<_> = model.requests().iter().map(|it| has_tool(it.body())).collect();
    assert_eq!(sent, [false, true]);
}
