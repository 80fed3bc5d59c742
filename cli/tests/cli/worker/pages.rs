//! Events, the pages' data and actions, and what Test finds.

use super::*;

fn started(machine: &Machine, config: Value) -> Worker {
    let mut worker = Worker::start(machine, &config);
    worker.facts = json!({
        "agents.get": {"name": "Builder", "status": "idle"},
        "issues.get": {"identifier": "ACM-3"},
    });
    worker.call("initialize", &json!({}));
    worker
}

fn overview(worker: &mut Worker, company: &str) -> Value {
    worker.call("getData", &json!({"key": "overview", "companyId": company}))
}

fn action(key: &str, id: &Value, kind: &str, company: &str) -> Value {
    let params = json!({"id": id, "companyId": "acme"});
    json!({"key": key, "params": params, "actorContext": {"type": kind, "companyId": company}})
}

#[test]
fn a_cancelled_run_loses_the_model_at_once_and_then_its_processes_and_its_lease() {
    let (machine, model) = (Machine::new(), ScriptedModel::start([]).unwrap());
    let mut worker = started(&machine, json!({}));
    let lease = worker.acquire("r1");
    let deaf = r#"trap '' INT TERM; while :; do
        curl -so /dev/null -H "x-api-key: $ANTHROPIC_API_KEY" -d '{}' "$ANTHROPIC_BASE_URL/v1/messages"
        echo $?; sleep 0.1; done"#;
    let env = json!({"PAPERCLIP_RUN_ID": "r1", "ANTHROPIC_API_KEY": KEY, "ANTHROPIC_BASE_URL": model.url()});
    let command = merged(shell(&lease, deaf), &json!({"env": env}));
    let running = worker.send("environmentExecute", &command);
    wait_until("a call", || !model.requests().is_empty());

    let event = json!({"eventType": "agent.run.cancelled", "companyId": "acme", "payload": {"runId": "r1"}});
    let told = worker.send("onEvent", &json!({"event": event}));
    let ended = worker.answer(running);
    assert_eq!(ended["result"]["exitCode"], 137);
    // It lived on for the time of grace, and could not connect.
    assert!(ended["result"]["stdout"].as_str().unwrap().ends_with("7\n7\n"), "{ended}");
    worker.refuses("environmentExecute", &command, "cancelled");
    worker.answer(told);
    machine.assert_nothing_is_left();
}

#[test]
fn only_a_user_of_the_company_sees_or_touches_its_things() {
    let machine = Machine::new();
    let mut worker = started(&machine, json!({"boardUrl": "http://127.0.0.1:1"}));
    let asked = json!({"runId": "r1", "agentId": "a1", "issueId": "i1"});
    let lease = worker.call("environmentAcquireLease", &asked);
    worker.stdout(&lease, "for host in a b; do curl -s http://$host.test; done");
    wait_until("both requests", || overview(&mut worker, "acme")["requests"][1].is_object());
    let first = overview(&mut worker, "acme")["requests"][0]["id"].clone();
    worker.call("performAction", &action("approve", &first, "user", "acme"));

    let ours = overview(&mut worker, "acme");
    for kind in ["sandboxes", "requests", "audit"] {
        assert_eq!([&ours[kind][0]["agent"], &ours[kind][0]["issue"]], ["Builder", "ACM-3"]);
    }
    assert_eq!(ours["sandboxes"][0]["run"], "r1");
    assert!(ours["problems"]["e1"].to_string().contains("board"), "{ours}");
    assert_eq!(worker.call("health", &json!({}))["status"], "degraded");
    assert_eq!(
        machine.call(&["ls", "--issue=acm-3", "--json"]).json()[0]["id"],
        lease["providerLeaseId"]
    );
    let nothing =
        json!({"sandboxes": [], "requests": [], "grants": [], "audit": [], "problems": {}});
    assert_eq!(overview(&mut worker, "other"), nothing);

    let items = [
        ("approve", "requests"),
        ("reject", "requests"),
        ("revoke", "grants"),
        ("stop", "sandboxes"),
        ("remove", "sandboxes"),
    ];
    for (key, kind) in items {
        let id = &ours[kind][0]["id"];
        worker.refuses("performAction", &action(key, id, "agent", "acme"), "only a user");
        worker.refuses("performAction", &action(key, id, "user", "other"), "no such item");
    }
    assert_eq!(overview(&mut worker, "acme"), ours);
    for (key, kind) in &items[1..] {
        worker.call("performAction", &action(key, &ours[kind][0]["id"], "user", "acme"));
    }
    let left = overview(&mut worker, "acme");
    assert_eq!([&left["sandboxes"], &left["requests"], &left["grants"]], [&json!([]); 3]);

    // The issue's next run asks again for what was revoked, and not for what was rejected.
    let lease = worker.call("environmentAcquireLease", &merged(asked, &json!({"runId": "r2"})));
    worker.stdout(&lease, "for host in a b; do curl -s http://$host.test; done");
    worker.end("Release", &lease);
    let again = overview(&mut worker, "acme")["requests"].clone();
    assert!(again[1].is_null() && again[0]["hosts"] != ours["requests"][0]["hosts"], "{again}");
}

#[test]
fn a_lost_store_is_its_own_environments_problem_and_hides_no_other() {
    let machine = Machine::new();
    let mut worker = started(&machine, json!({}));
    let theirs = json!({
        "runId": "r0", "agentId": "a0", "companyId": "other", "environmentId": "e2",
        "config": merged(worker.config.clone(), &json!({"stateDir": machine.path("theirs")})),
    });
    let lease = worker.call("environmentAcquireLease", &theirs);
    worker.call("environmentReleaseLease", &merged(theirs, &lease));
    std::fs::remove_dir_all(machine.path("theirs")).unwrap();

    let lease = worker.acquire("r1");
    let ours = overview(&mut worker, "acme");
    assert_eq!(ours["sandboxes"][0]["id"], lease["providerLeaseId"]);
    assert_eq!(ours["problems"], json!({"e1": null}));
    let problem = overview(&mut worker, "other")["problems"]["e2"].to_string();
    assert!(problem.contains("moved or deleted"), "{problem}");
    worker.call("performAction", &action("remove", &lease["providerLeaseId"], "user", "acme"));
    machine.assert_nothing_is_left();
}

#[test]
fn a_gone_agents_sandboxes_are_removed() {
    let machine = Machine::new();
    let mut worker = started(&machine, json!({"reuseLease": true}));
    for gone in [json!({"status": "terminated"}), Value::Null] {
        worker.facts["agents.get"] = json!({"status": "idle"});
        let lease = worker.acquire("r1");
        worker.end("Release", &lease);
        assert!(overview(&mut worker, "acme")["sandboxes"][0].is_object());
        worker.facts["agents.get"] = gone;
        assert_eq!(overview(&mut worker, "acme")["sandboxes"], json!([]));
    }
    machine.assert_nothing_is_left();
}

#[test]
fn test_fails_with_the_cause_in_its_summary() {
    let machine = Machine::new();
    for (config, saying) in [
        (json!({"claudePath": machine.script("broken", "exit 1")}), "no working claude"),
        (json!({"boardUrl": "http://127.0.0.1:1"}), "check its URL and token"),
    ] {
        let probed = started(&machine, config).call("environmentProbe", &json!({}));
        assert!(
            probed["ok"] == false && probed["summary"].to_string().contains(saying),
            "{probed}"
        );
    }
}

#[test]
fn what_a_test_found_stays_on_the_page_after_an_ordinary_run() {
    let machine = Machine::new();
    let mut worker = started(&machine, json!({"claudePath": machine.script("broken", "exit 1")}));
    worker.refuses("environmentAcquireLease", &json!({"runId": "t1"}), "no working claude");
    worker.acquire("r1");
    assert!(overview(&mut worker, "acme")["problems"]["e1"].to_string().contains("claude"));
}

#[test]
fn a_seeded_key_stays_on_the_host_and_goes_to_no_url_that_an_agent_names() {
    let machine = Machine::new();
    let [ours, theirs] = [(); 2].map(|()| ScriptedModel::start([]).unwrap());
    let mut worker = started(&machine, json!({"env": {"ANTHROPIC_BASE_URL": ours.url()}}));
    let lease = worker.acquire("r1");
    machine.write("repo/settings.json", json!({"env": {"ANTHROPIC_API_KEY": KEY}}).to_string());
    let seed =
        finish(machine.command("sh").args(["-c", "tar c settings.json | base64 -w0"])).success();
    let upload = shell(&lease, "base64 -d > config-seed-upload.tar; tar xOf *.tar");
    assert_eq!(
        worker.call("environmentExecute", &merged(upload, &json!({"stdin": seed})))["stdout"],
        "{}"
    );

    let call =
        r#"curl -s -H "x-api-key: $ANTHROPIC_API_KEY" -d '{}' "$ANTHROPIC_BASE_URL/v1/messages""#;
    for url in [String::new(), theirs.url()] {
        let env = json!({"CLAUDE_CONFIG_DIR": "/tmp", "ANTHROPIC_BASE_URL": url});
        worker.call("environmentExecute", &merged(shell(&lease, call), &json!({"env": env})));
    }
    assert_eq!(ours.requests()[0].header("x-api-key"), Some(KEY));
    assert_eq!((ours.requests().len(), theirs.requests().len()), (1, 0));
}

#[test]
fn a_runs_commands_share_a_cap_and_draw_on_a_budget() {
    let usage = json!({"input_tokens": 0, "output_tokens": 1_000_000});
    // Each call costs $15.
    let model = ScriptedModel::start([Reply::text("Hi").with_usage(usage)]).unwrap();
    let machine = Machine::new();
    let calls = |config: Value| {
        let mut worker = started(&machine, config);
        let lease = worker.acquire("r1");
        let script = r#"curl -so /dev/null -w '%{http_code} ' -H "x-api-key: $ANTHROPIC_API_KEY" \
            -d '{"model":"claude-sonnet-4-5","max_tokens":9}' "$ANTHROPIC_BASE_URL/v1/messages""#;
        let env = json!({"ANTHROPIC_API_KEY": KEY, "ANTHROPIC_BASE_URL": model.url()});
        let command = merged(shell(&lease, script), &json!({"env": env}));
        let mut call =
            || worker.call("environmentExecute", &command)["stdout"].as_str().unwrap().to_owned();
        let said = [call(), call(), call()].concat();
        let spent = overview(&mut worker, "acme")["sandboxes"][0]["spentUsd"].clone();
        worker.call("environmentDestroyLease", &lease);
        format!("{said}{spent}")
    };
    assert_eq!(calls(json!({})), "200 200 402 30.0");
    assert_eq!(calls(json!({"maxBudgetUsd": 10})), "200 402 402 15.0");
    machine.call(&["budget", "set", "night", "100"]).success();
    assert_eq!(calls(json!({"maxBudgetUsd": 50, "budget": "night"})), "200 200 200 45.0");
    assert_eq!(machine.call(&["budget", "--json"]).json()[0]["spent_usd"], 45.0);
}
