//! Events, the pages' data and actions, and what Test finds.

use super::*;

pub(super) fn started(machine: &Machine, config: Value) -> Worker {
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
    let (machine, model) = (Machine::new(), ScriptedModel::start([Reply::text("Hi")]).unwrap());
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
    let record = &machine.call(&["runs", "--json"]).json()[0];
    assert_eq!(
        [&record["id"], &record["status"], &record["error_kind"]],
        ["r1", "error", "interrupted"]
    );
    assert!(record["cost_usd"].as_f64() > Some(0.0), "{record}");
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
    let nothing = json!({
        "sandboxes": [], "requests": [], "grants": [], "audit": [], "runs": [], "spentUsd": 0.0,
        "problems": {}, "tests": {},
    });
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
    let calls = |run, config: Value| {
        let mut worker = started(&machine, config);
        let lease = worker.acquire(run);
        let script = r#"curl -so /dev/null -w '%{http_code} ' -H "x-api-key: $ANTHROPIC_API_KEY" \
            -d '{"model":"claude-sonnet-4-5","max_tokens":9}' "$ANTHROPIC_BASE_URL/v1/messages""#;
        let env = json!({"ANTHROPIC_API_KEY": KEY, "ANTHROPIC_BASE_URL": model.url()});
        let command = merged(shell(&lease, script), &json!({"env": env}));
        let mut call =
            || worker.call("environmentExecute", &command)["stdout"].as_str().unwrap().to_owned();
        let said = [call(), call(), call()].concat();
        let spent = overview(&mut worker, "acme")["runs"].clone();
        let spent = &spent
            .as_array()
            .unwrap()
            .iter()
            .filter(|it| it["status"] == "running")
            .collect::<Vec<_>>()[0]["costUsd"];
        worker.call("environmentDestroyLease", &lease);
        format!("{said}{spent}")
    };
    assert_eq!(calls("r1", json!({})), "200 200 402 30.0");
    assert_eq!(calls("r2", json!({"maxBudgetUsd": 10})), "200 402 402 15.0");
    machine.call(&["budget", "set", "night", "100"]).success();
    assert_eq!(calls("r3", json!({"maxBudgetUsd": 50, "budget": "night"})), "200 200 200 45.0");
    assert_eq!(machine.call(&["budget", "--json"]).json()[0]["spent_usd"], 45.0);
    // As after a restart of the plugin.
    assert_eq!(calls("r3", json!({"maxBudgetUsd": 50})), "200 402 402 15.0");
    let prices = json!({"claude-sonnet-4-5": {"input": 1, "output": 2}});
    assert_eq!(calls("r4", json!({"prices": prices})), "200 200 200 6.0");
    let ended = |run| machine.call(&["show", run, "--json"]).json();
    assert_eq!([&ended("r2")["error_kind"], &ended("r4")["status"]], ["max_budget", "success"]);
}

#[test]
fn a_run_that_paperclip_fails_is_on_record_as_failed() {
    let machine = Machine::new();
    let mut worker = started(&machine, json!({}));
    let lease = worker.acquire("r1");
    let env = json!({"env": {"PAPERCLIP_RUN_ID": "r1"}});
    worker.call("environmentExecute", &merged(shell(&lease, "true"), &env));
    worker.end("Release", &lease);
    let payload = json!({"runId": "r1", "error": "No disk"});
    worker
        .call("onEvent", &json!({"event": {"eventType": "agent.run.failed", "payload": payload}}));
    let record = &machine.call(&["runs", "--failed", "--json"]).json()[0];
    assert_eq!([&record["error_message"], &record["agent"]], ["No disk", "a1"]);
    assert_eq!(record["cost_usd"], Value::Null);
}

#[test]
fn claude_code_is_looked_for_again_when_it_has_moved() {
    let machine = Machine::new();
    let [old, new] = ["old", "new"].map(|it| machine.script(it, &format!("echo {it}")));
    let link = machine.path("claude");
    let mut worker = started(&machine, json!({"claudePath": link}));
    for (place, run) in [(old, "old"), (new, "new")] {
        std::os::unix::fs::symlink(&place, &link).unwrap();
        let lease = worker.acquire(run);
        assert_eq!(worker.stdout(&lease, "claude"), format!("{run}\n"));
        worker.end("Release", &lease);
        [&place, &link].iter().for_each(|it| std::fs::remove_file(it).unwrap());
    }
}

#[test]
fn a_sandbox_in_an_earlier_state_folder_is_still_listed_after_a_restart() {
    let machine = Machine::new();
    let mut worker = started(&machine, json!({"reuseLease": true}));
    let parked = worker.acquire("r1");
    worker.end("Release", &parked);
    let mut known = worker.asked["state.set"]["value"].clone();

    let mut places = |action: Option<Value>| {
        let mut worker = started(&machine, json!({"stateDir": machine.path("moved")}));
        worker.facts["state.get"] = known.take();
        let lease = worker.acquire("r2");
        worker.end("Release", &lease);
        action.map(|it| worker.call("performAction", &it));
        known = worker.asked["state.set"]["value"].clone();
        (
            known.as_array().unwrap().len(),
            overview(&mut worker, "acme")["sandboxes"][0]["id"].clone(),
        )
    };
    let id = &parked["providerLeaseId"];
    assert_eq!(places(None), (2, id.clone()));
    assert_eq!(places(Some(action("remove", id, "user", "acme"))), (2, Value::Null));
    assert_eq!(places(None), (1, Value::Null));
}

#[test]
fn each_line_of_activity_names_the_agent_that_asked() {
    let machine = Machine::new();
    let mut worker = started(&machine, json!({}));
    for name in ["ann", "bob"] {
        worker.facts["agents.get"]["name"] = name.into();
        let asked = json!({"runId": name, "agentId": name, "issueId": "i1"});
        let lease = worker.call("environmentAcquireLease", &asked);
        worker.stdout(&lease, &format!("curl -s http://{name}.test"));
        worker.end("Release", &lease);
        let request = overview(&mut worker, "acme")["requests"][0]["id"].clone();
        worker.call("performAction", &action("approve", &request, "user", "acme"));
    }
    let lines = overview(&mut worker, "acme")["audit"].as_array().unwrap().clone();
    assert_eq!(lines.len(), 6);
    for line in lines {
        assert_eq!(line["host"], format!("{}.test:80", line["agent"].as_str().unwrap()));
    }
}

#[test]
fn codex_gets_a_token_and_a_route_unless_it_has_a_provider_of_its_own() {
    let machine = Machine::new();
    let [ours, theirs] = [(); 2].map(|()| ScriptedModel::start([Reply::text("Hi")]).unwrap());
    let mut worker = started(&machine, json!({}));
    let lease = worker.acquire("r1");
    machine.write("repo/auth.json", json!({"OPENAI_API_KEY": KEY}).to_string());
    let mut seen = |config: &str| {
        machine.write("repo/config.toml", config);
        let pack = "tar c auth.json config.toml | base64 -w0";
        let seed = finish(machine.command("sh").args(["-c", pack])).success();
        let upload =
            shell(&lease, "mkdir -p codex; base64 -d > codex/home-upload.tar; tar xf codex/*.tar");
        worker.call("environmentExecute", &merged(upload, &json!({"stdin": seed})));
        let call = r#"curl -so /dev/null -H "authorization: Bearer $OPENAI_API_KEY" -d '{}' \
            "$(sed -n "s/.*base_url = '\([^']*\)', env_key.*/\1/p" config.toml)/responses"; env; grep -ra . *"#;
        let env = json!({"CODEX_HOME": ".", "OPENAI_BASE_URL": theirs.url(), "_PAPERCLIP_CODEX_AUTH_JSON": KEY});
        worker.call("environmentExecute", &merged(shell(&lease, call), &json!({"env": env})))["stdout"].to_string()
    };
    assert!(!seen(&format!("openai_base_url = '{}/v1'", ours.url())).contains(KEY));
    assert_eq!(ours.requests()[0].header("authorization"), Some(&*format!("Bearer {KEY}")));
    let own = seen("model_provider = 'own'");
    assert!(own.contains(KEY) && !own.contains("# sandlease"), "{own}");
    assert_eq!((ours.requests().len(), theirs.requests().len()), (1, 0));
}
