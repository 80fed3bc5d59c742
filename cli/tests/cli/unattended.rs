//! The loop breaker, draining and review, with the real Claude Code.

use rustix::process::Signal;
use sandlease::Config;
use sandlease::runner::Credential;
use sandlease::testing::{ModelRequest, Reply, ScriptedModel};
use serde_json::json;

use crate::fixture::*;

fn is_warned(request: &ModelRequest) -> bool {
    request.body()["messages"].to_string().contains("You seem to be in a loop")
}

#[test]
fn a_loop_and_a_cycle_are_warned_and_then_stopped_with_their_cost_and_changes() {
    let machine = Machine::new();
    for calls in [&["touch new; false"][..], &["echo a > new", "echo b > new"]] {
        let again =
            move |it: &ModelRequest| Reply::bash(calls[it.tool_results().len() % calls.len()]);
        let model = ScriptedModel::start_with(again).unwrap();
        let report = machine.run(&model, &["--max-turns=100", "Go"]).failure(1, "loop");
        assert!(report["error_message"].as_str().unwrap().contains(calls[0]), "{report}");
        assert!(report["cost_usd"].as_f64() > Some(0.0), "{report}");
        assert!(model.requests().iter().any(is_warned));
        assert_eq!(changed_paths(&report), ["new"]);
    }
}

#[test]
fn an_agent_that_heeds_the_warning_finishes() {
    let script = |it: &_| if is_warned(it) { Reply::text("Stuck.") } else { Reply::bash("false") };
    let model = ScriptedModel::start_with(script).unwrap();
    assert_eq!(Machine::new().run(&model, &["--max-turns=100", "Go"]).json()["summary"], "Stuck.");
}

#[test]
fn sigterm_lets_a_run_finish_until_the_deadline() {
    let machine = Machine::new();
    for (drain, code) in [("--drain=5m", 0), ("--drain=1s", 1)] {
        let (model, hold) = holding_model("touch new".to_owned());
        let child = machine.agent(&model, &[drain, "Go"]).spawn().unwrap();
        let held = hold();
        signal(&child, Signal::TERM);
        let _held_past_the_deadline = (code == 1).then_some(held);
        let finished = wait(child);
        assert!(
            finished.code == Some(code) && finished.stdout.contains(r#""path":"new""#),
            "{finished:?}"
        );
    }
    machine.assert_nothing_is_left();
}

fn is_reviewer(request: &ModelRequest) -> bool {
    request.body()["model"].as_str().is_some_and(|model| model.contains("opus"))
}

/// A builder that edits the README, and a reviewer that answers with `decision`, if any.
fn team(decision: Option<&'static str>) -> ScriptedModel {
    let script = move |request: &ModelRequest| match (
        is_reviewer(request),
        request.tool_results().len(),
        decision,
    ) {
        (false, 0, _) => {
            Reply::text("private-thought").and(Reply::bash("echo bye > README # private-command"))
        }
        (true, 0, Some(it)) => {
            Reply::tool("StructuredOutput", json!({"decision": it, "reasons": ["because"]}))
        }
        (false, ..) => Reply::text("private-summary"),
        _ => Reply::text("Hmm."),
    };
    ScriptedModel::start_with(script).unwrap()
}

const REVIEWED: [&str; 4] = ["--model=sonnet", "--review=opus", "--apply", "Say bye"];

#[test]
fn only_an_approved_change_is_applied() {
    let machine = Machine::new();
    let refused =
        machine.run(&team(Some("request_changes")), &REVIEWED).failure(1, "changes_requested");
    assert_eq!(
        (&refused["review"]["reasons"], &*machine.read("repo/README")),
        (&json!(["because"]), "hello\n")
    );
    let approved = machine.run(&team(Some("approve")), &REVIEWED).json();
    assert_eq!(
        (&approved["review"]["state"], &*machine.read("repo/README")),
        (&json!("approved"), "bye\n")
    );

    let model = team(None);
    machine
        .run(&model, &["--model=claude-opus-4-1", "--review=opus", "Go"])
        .failure(2, "invalid_input");
    assert!(model.requests().is_empty());
    machine.assert_nothing_is_left();
}

#[test]
fn a_silent_reviewer_runs_twice_sees_only_task_and_diff_and_blocks() {
    let (machine, model) = (Machine::new(), team(None));
    let review = machine.run(&model, &REVIEWED).failure(1, "review_blocked")["review"].clone();
    assert_eq!((&review["state"], &review["runs"]), (&json!("blocked"), &json!(2)));
    assert!(review["evidence"][1].is_string() && review["next_action"].is_string());
    assert_eq!(machine.read("repo/README"), "hello\n");

    let mut conversations = std::collections::BTreeSet::new();
    for request in model.requests().iter().filter(|it| is_reviewer(it)) {
        let sent = request.body().to_string();
        assert!(
            sent.contains("Say bye")
                && sent.contains(r"-hello\n+bye")
                && !sent.contains("private-")
        );
        conversations.insert(request.body()["metadata"].to_string());
    }
    assert_eq!(conversations.len(), 2);
    machine.assert_nothing_is_left();
}

#[test]
fn what_the_reviewer_cannot_see_is_not_applied() {
    let machine = Machine::new();
    let with = |work: &'static str| {
        let approve =
            Reply::tool("StructuredOutput", json!({"decision": "approve", "reasons": []}));
        let script = move |it: &ModelRequest| match (is_reviewer(it), it.tool_results().len()) {
            (false, 0) => Reply::bash(work),
            (true, 0) => approve.clone(),
            _ => Reply::text("Ok."),
        };
        machine.run(&ScriptedModel::start_with(script).unwrap(), &REVIEWED)
    };
    let blocked = with(r"printf 'unseen\n#\0' > run.sh").failure(1, "review_blocked");
    assert!(blocked["error_message"].as_str().unwrap().contains("run.sh"));
    with("touch hidden; git add .; git commit -qm x; rm hidden; touch seen").success();
    assert_eq!(
        (machine.git("status -s"), machine.git("branch")),
        ("?? seen\n".into(), "* main\n".into())
    );
}

#[test]
fn a_saved_run_is_reviewed_from_its_records() {
    let machine = Machine::new();
    let lines =
        |name: &str| (0..500_000).map(|n| format!("{name} number {n:08}\n")).collect::<String>();
    for (name, content) in
        [("lock", lines("locked")), ("big", lines("large")), ("cut", lines("short"))]
    {
        machine.write(&format!("repo/{name}"), content);
    }
    machine.write("repo/logo", b"\0logo");
    machine.write("repo/icon", b"\0icon");
    machine.commit();
    let work = r"mv logo moved; rm icon big; sed -i 9s/locked/bumped/ lock; echo left >cut
        printf 'x\rdiff --git a/fake b/fake\nBinary files a and b differ\n' >text";
    let approve = Reply::tool("StructuredOutput", json!({"decision": "approve", "reasons": []}));
    let script = move |it: &ModelRequest| match (is_reviewer(it), it.tool_results().len()) {
        (false, 0) => Reply::bash(work),
        (true, 0) => approve.clone(),
        _ => Reply::text("Ok."),
    };
    let model = ScriptedModel::start_with(script).unwrap();
    machine.run(&model, &["--model=sonnet", "--run-id=r", "Tidy up"]).success();
    let review = |reviewer| {
        let mut command = machine.sandlease(&["review", "r", reviewer, "--json", "--claude"]);
        command.arg(claude()).env("ANTHROPIC_API_KEY", KEY).env("ANTHROPIC_BASE_URL", model.url());
        finish(&mut command)
    };
    review("sonnet").failure(2, "invalid_input");
    assert_eq!(review("opus").json()["review"]["state"], "approved");
    let sent = model.requests().iter().find(|it| is_reviewer(it)).unwrap().body().to_string();
    for part in ["Tidy up", "rename to moved", "+bumped", "+left", "a/icon", "a/big", r"x\\rdiff"] {
        assert!(sent.contains(part), "{part}");
    }
}

#[test]
fn a_stored_review_counts_the_run_that_died_and_a_spent_budget_blocks_it() {
    use sandlease::runner::{Review, ReviewState};
    let (machine, model) = (Machine::new(), team(None));
    machine.call(&["exec", "--run-id=r", "touch", "new"]).success();
    machine.call(&["budget", "set", "spent", "0"]).success();
    let mut config = Config::default();
    (config.state_dir, config.claude) = (Some(machine.path("state")), Some(claude()));
    (config.credential, config.base_url) =
        (Some(Credential::ApiKey(KEY.into())), Some(model.url()));
    let (runner, task) = (config.runner().unwrap(), config.task("Go").unwrap());
    let running = |earlier| ReviewState::Running { evidence: vec!["silent".to_owned(); earlier] };
    for (task, state, runs, saying) in [
        (task.clone(), running(0), 1, "process died"),
        (task.clone(), running(1), 0, "process died"),
        (task.with_budget("spent"), ReviewState::default(), 0, "raise it"),
    ] {
        let review = Review::resume(
            &task,
            "sonnet",
            runner.change_store().load("r").unwrap(),
            "opus",
            state,
        );
        let reviewed = tokio::runtime::Runtime::new()
            .unwrap()
            .block_on(runner.review(review.unwrap(), |_| {}));
        let json = json!(reviewed);
        assert!(
            json["state"] == "blocked" && json["runs"] == runs && json.to_string().contains(saying),
            "{json}"
        );
    }
}
