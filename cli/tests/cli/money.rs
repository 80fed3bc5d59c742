//! What runs cost and book, against what the scripted model served.

use rustix::process::Signal;
use sandlease::Config;
use sandlease::gate::Prices;
use sandlease::runner::{Credential, RunEvent};
use sandlease::stream_json::Event;
use sandlease::testing::{ModelRequest, Reply, ScriptedModel};
use sandlease_peers::{Boxd, CuttingProxy, ShoreGuard};
use serde_json::{Value, json};

use crate::fixture::*;

pub(crate) const MODEL: &str = "--model=claude-sonnet-4-5";
/// 1,000 tokens in at $3 a million, and 100 out at $15.
const CALL: f64 = 0.0045;

fn with_budget(machine: Machine, usd: &str) -> Machine {
    machine.call(&["budget", "set", "b", usd]).success();
    machine
}

fn budget(machine: &Machine, field: &str) -> Value {
    machine.call(&["budget", "--json"]).json()[0][field].clone()
}

#[track_caller]
pub(crate) fn assert_calls(usd: &Value, calls: usize) {
    assert!((usd.as_f64().unwrap() - CALL * calls as f64).abs() < 1e-7, "{usd} for {calls} calls");
}

fn counting(request: &ModelRequest) -> Reply {
    Reply::bash(format!("echo {}", request.tool_results().len()))
}

fn at_once(machine: &Machine, model: &ScriptedModel, script: &str, runs: usize) -> Vec<Value> {
    let claude = machine.stand_in(script);
    let start = |_| machine.agent_of(&claude, model, &["--budget=b", MODEL, "Go"]).spawn().unwrap();
    let children: Vec<_> = (0..runs).map(start).collect();
    children.into_iter().map(|it| serde_json::from_str(&wait(it).stdout).unwrap()).collect()
}

#[test]
fn eight_subagents_pass_the_cap_by_one_call_at_most() {
    let task = json!({"description": "Count", "prompt": "SUB", "subagent_type": "general-purpose"});
    let eight = std::iter::repeat_n(Reply::tool("Agent", task), 8).reduce(Reply::and).unwrap();
    let is_sub = |it: &ModelRequest| it.user_texts().iter().any(|text| text.contains("SUB"));
    let model =
        ScriptedModel::start_with(move |it| if is_sub(it) { counting(it) } else { eight.clone() });
    let (machine, model) = (with_budget(Machine::new(), "9"), model.unwrap());
    let args = ["--budget=b", "--max-budget-usd=0.05", MODEL, "Go"];
    let report = machine.run(&model, &args).failure(1, "max_budget");
    assert_eq!(model.requests().iter().filter(|it| is_sub(it)).count(), 11);
    assert_calls(&report["cost_usd"], 12);
    assert_calls(&budget(&machine, "spent_usd"), 12);
}

#[test]
fn a_shell_needs_the_token_and_with_it_is_metered_and_capped() {
    let (machine, model) = (with_budget(Machine::new(), "9"), ScriptedModel::start([]).unwrap());
    let thief = machine.claude_script(r#"token=$(cat <&3)
        call() { curl -s -H "x-api-key: $1" -d '{"model":"claude-sonnet-4-5","max_tokens":100}' "$ANTHROPIC_BASE_URL/v1/messages"; }
        call made-up > refused
        for _ in $(seq 20); do call "$token" > /dev/null & done; wait
        echo '{"type":"result","subtype":"success","is_error":false,"result":"ok","total_cost_usd":0.001}'"#);
    let args = ["--budget=b", "--max-budget-usd=0.02", "--apply", "Go"];
    let report = finish(&mut machine.agent_of(&thief, &model, &args)).json();
    assert!(machine.read("repo/refused").contains("only the agent's own token"));
    assert_eq!(model.requests().len(), 5);
    assert_calls(&report["cost_usd"], 5);
    assert_calls(&budget(&machine, "spent_usd"), 5);
}

#[test]
fn a_killed_run_and_the_run_that_resumes_it_book_what_each_was_served() {
    let machine = with_budget(Machine::new(), "4");
    let args = ["--budget=b", "--reuse=k", MODEL, "Go"];
    let model = ScriptedModel::start([Reply::bash("true"), Reply::bash("sleep 600")]).unwrap();
    let child = machine.agent(&model, &args).spawn().unwrap();
    machine.wait_for_process("sleep 600");
    assert_calls(&budget(&machine, "spent_usd"), 2);
    signal(&child, Signal::KILL);
    wait(child);
    assert_calls(&budget(&machine, "spent_usd"), 2);

    let report = machine.run(&ScriptedModel::start([Reply::text("Ok.")]).unwrap(), &args).json();
    assert_eq!((&report["reused"], &report["cost_is_estimate"]), (&json!(true), &json!(false)));
    assert_calls(&report["cost_usd"], 1);
    assert_calls(&budget(&machine, "spent_usd"), 3);

    // In mid-call, the estimate for its input is booked, and not its worst case.
    let stalled = ScriptedModel::start([Reply::stall()]).unwrap();
    let child = machine.agent(&stalled, &args).spawn().unwrap();
    wait_until("its call", || !stalled.requests().is_empty());
    assert!(budget(&machine, "reserved_usd").as_f64() > Some(0.1));
    signal(&child, Signal::KILL);
    wait(child);
    let input = stalled.requests()[0].body().to_string().len() as f64 / 4.0 * 3e-6;
    assert!((budget(&machine, "spent_usd").as_f64().unwrap() - 3.0 * CALL - input).abs() < 1e-4);
    assert_eq!(budget(&machine, "reserved_usd"), 0.0);
    assert!(budget(&machine, "unconfirmed_usd").as_f64() > Some(0.1));
}

#[test]
fn a_stream_that_is_cut_is_booked_as_far_as_it_came() {
    let machine = with_budget(Machine::new(), "4");
    let model =
        ScriptedModel::start([Reply::text("word".repeat(100)).cut(), Reply::text("Ok.")]).unwrap();
    let report: Value =
        serde_json::from_str(&machine.run(&model, &["--budget=b", MODEL, "Go"]).stdout).unwrap();
    assert!(report["tokens_at_least"].is_object(), "{report}");
    assert_calls(&report["cost_usd"], model.requests().len());
    assert_calls(&budget(&machine, "spent_usd"), model.requests().len());
}

#[test]
fn thirty_runs_on_one_budget_all_start() {
    let (machine, model) = (with_budget(Machine::new(), "1"), ScriptedModel::start([]).unwrap());
    assert!(at_once(&machine, &model, "ask", 30).iter().all(|it| it["status"] == "success"));
    assert_calls(&budget(&machine, "spent_usd"), 30);
}

#[test]
fn sixteen_runs_overspend_by_one_call_in_all_and_then_none_starts() {
    let (machine, model) =
        (with_budget(Machine::new(), "0.1"), ScriptedModel::start_with(counting).unwrap());
    let reports = at_once(&machine, &model, "while ask; do :; done; exit 1", 16);
    assert!(
        reports
            .iter()
            .all(|it| it["error_kind"] == "max_budget" || it["error_kind"] == "budget_spent")
    );
    assert_eq!(model.requests().len(), 23);
    assert_calls(&reports.iter().filter_map(|it| it["cost_usd"].as_f64()).sum::<f64>().into(), 23);
    assert_calls(&budget(&machine, "spent_usd"), 23);

    let refused = machine.run(&model, &["--budget=b", "Count"]).failure(1, "budget_spent");
    assert_eq!(refused["sandbox"], json!(null));
    assert!(refused["error_message"].as_str().unwrap().contains("`sandlease budget set`"));
    machine.run(&model, &["--budget=other", "Count"]).refused(2, "`sandlease budget set`");
    machine.call(&["grants", "add", "a.test", "--reuse=agent:a"]).refused(2, "`sandlease ls`");
    machine.assert_nothing_is_left();
}

#[test]
fn per_run_is_a_cap_and_an_unknown_model_is_an_estimate_until_it_is_priced() {
    let (machine, model) = (Machine::new(), ScriptedModel::start_with(counting).unwrap());
    machine.call(&["budget", "set", "b", "9", "--per-run=0.01"]).success();
    let args = ["--budget=b", "--model=own", "--config=../prices.json", "Go"];
    machine.write("prices.json", "{}");
    let report = machine.run(&model, &args).failure(1, "max_budget");
    assert_eq!(report["cost_is_estimate"], true);
    assert_eq!(report["cost_usd"], budget(&machine, "spent_usd"));
    assert_eq!(model.requests().len(), 1);
    machine.write("prices.json", r#"{"prices": {"own": {"input": 3, "output": 15}}}"#);
    assert_calls(&machine.run(&model, &args).failure(1, "max_budget")["cost_usd"], 3);
}

#[test]
fn a_gateways_id_is_booked_and_reported_at_its_models_price() {
    let (machine, model) = (with_budget(Machine::new(), "9"), ScriptedModel::start([]).unwrap());
    let args = ["--budget=b", "--model=anthropic/claude-haiku-4.5", "Go"];
    let report = machine.run(&model, &args).json();
    assert_eq!((&report["cost_usd"], &report["cost_is_estimate"]), (&json!(0.0015), &json!(false)));
    assert_eq!(budget(&machine, "spent_usd"), 0.0015);
}

#[test]
fn a_wait_for_a_budget_is_announced_and_takes_none_of_the_timeout() {
    let slow = Reply::text("Ok.").after(std::time::Duration::from_secs(14));
    let model = ScriptedModel::start([slow, Reply::text("Ok.")]).unwrap();
    let machine = with_budget(Machine::new(), "0.5");
    let claude = machine.stand_in("ask");
    let first = machine.agent_of(&claude, &model, &["--budget=b", "Go"]).spawn().unwrap();
    wait_until("its call", || !model.requests().is_empty());
    let second =
        finish(&mut machine.agent_of(&claude, &model, &["--budget=b", "--timeout=8s", "Go"]));
    assert!(second.stderr.contains("what is left of budget \"b\""), "{second:?}");
    assert_calls(&second.json()["cost_usd"], 1);
    wait(first).success();
}

#[tokio::test(flavor = "multi_thread")]
async fn the_prices_are_claude_codes_own() {
    let usage = json!({"input_tokens": 1000, "output_tokens": 100, "cache_read_input_tokens": 20_000,
        "cache_creation_input_tokens": 3000, "server_tool_use": {"web_search_requests": 1},
        "cache_creation": {"ephemeral_5m_input_tokens": 2000, "ephemeral_1h_input_tokens": 1000}});
    let (machine, mut config) = (Machine::new(), Config::default());
    let model = ScriptedModel::start([Reply::text("Ok.").with_usage(usage)]).unwrap();
    (config.state_dir, config.claude) = (Some(machine.path("state")), Some(claude()));
    (config.base_url, config.credential) =
        (Some(model.url()), Some(Credential::ApiKey(KEY.into())));
    let mut wrong = Vec::new();
    for name in Prices::published()
        .filter(|it| it.starts_with("claude"))
        .chain(["default", "fable", "opus", "sonnet", "haiku"].map(Into::into))
    {
        let task = config.task("Go").unwrap().with_model(&name);
        let (mut run, mut theirs) = (config.runner().unwrap().start(task).unwrap(), None);
        while let Some(event) = run.event().await {
            if let RunEvent::Line(line) = event
                && let Event::Result(result) = line.event()
            {
                theirs = result.total_cost_usd();
            }
        }
        let (live, report) = (run.cost_usd().unwrap(), run.finish().await.unwrap());
        if report.cost_is_estimate || (live - theirs.unwrap()).abs() > 1e-9 {
            wrong.push((name, report.outcome.model, live, theirs));
        }
    }
    assert_eq!(wrong, []);
}

/// `inside` gives all that the service and the sandbox of this name were given.
fn the_key_stays_on_the_host(
    machine: Machine,
    proxy: CuttingProxy,
    inside: impl Fn(&str) -> String,
) {
    let (machine, proxy) = (with_budget(machine, "9"), std::sync::Arc::new(proxy));
    let (cutter, mut calls) = (proxy.clone(), 0);
    let model = ScriptedModel::start_with(move |request| {
        calls += 1;
        if calls > 10 {
            return Reply::text("Ok.");
        }
        cutter.cut();
        let direct = request.header("host").unwrap().replace("127.0.0.1", "model.test");
        Reply::bash(format!(
            "echo {calls}; env > env; curl -so /dev/null -w '%{{http_code}}' http://{direct}"
        ))
    });
    let model = model.unwrap();
    let report =
        finish(&mut machine.remote_agent(&model, &["--budget=b", "--reuse=k", MODEL, "Go"])).json();
    assert!(
        proxy.cuts() >= 10 && model.requests().iter().all(|it| it.header("x-api-key") == Some(KEY))
    );
    assert!(tool_results(&model).iter().all(|it| it.contains("403")), "{:?}", tool_results(&model));
    assert_calls(&report["cost_usd"], 11);
    assert_calls(&budget(&machine, "spent_usd"), 11);
    let (name, given) =
        (report["sandbox"].as_str().unwrap(), inside(report["sandbox"].as_str().unwrap()));
    assert!(given.contains("ANTHROPIC_BASE_URL=http://127.0.0.1:") && !given.contains(KEY));

    // The agent outlives its caller, and its next call goes nowhere.
    let script = "echo begun-$?; echo begun-$? > state; sleep 2; curl -sm 2 -o /dev/null $ANTHROPIC_BASE_URL; echo ended-$? > state";
    let model = ScriptedModel::start([Reply::bash(script)]).unwrap();
    let child = machine.remote_agent(&model, &["--reuse=k", "Go"]).spawn().unwrap();
    wait_until("its command", || inside(name).contains("begun-0"));
    signal(&child, Signal::KILL);
    wait(child);
    wait_until("a call that times out", || inside(name).contains("ended-28"));
    assert_eq!(model.requests().len(), 1);
    machine.call(&["rm", name]).success();
}

fn text_of(disk: std::path::PathBuf) -> String {
    finish(std::process::Command::new("grep").args(["-rahD", "skip", ""]).arg(disk)).stdout
}

#[test]
fn on_shoreguard_a_run_is_metered_through_ten_cuts_with_no_key_inside() {
    let server = ShoreGuard::shared();
    let proxy = CuttingProxy::to(server.url());
    let machine = crate::shoreguard::machine_on(server, json!({"shoreguardUrl": proxy.url()}));
    let given = |name: &str| {
        text_of(server.disk(name)) + &json!(server.journal()).to_string() + &server.server_log()
    };
    the_key_stays_on_the_host(machine, proxy, given);
}

#[test]
fn on_boxd_a_run_is_metered_through_ten_cuts_with_no_key_inside() {
    let server = Boxd::shared();
    let proxy = CuttingProxy::to(server.url());
    let machine = crate::boxd::machine_on(server, json!({})).with_env("BOXD_BASE_URL", proxy.url());
    let given = |name: &str| text_of(server.disk(name)) + &json!(server.journal()).to_string();
    the_key_stays_on_the_host(machine, proxy, given);
}
