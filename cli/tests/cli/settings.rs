//! `sandlease config`, `probe` and `parse`.

use serde_json::json;

use crate::fixture::*;

fn utf16(text: &str) -> Vec<u8> {
    format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect()
}

fn check(machine: &Machine, content: impl AsRef<[u8]>) -> Finished {
    machine.write("config.json", content);
    machine.call(&["config", "--json", "--config", "../config.json"])
}

#[test]
fn a_config_reads_the_same_however_it_was_saved() {
    let machine = Machine::new();
    let template = machine.call(&["config", "--template", "local"]).success();
    let clean = check(&machine, &template).json();
    assert_eq!(clean["maxTurnsPerRun"], 50);
    let windows = format!("\u{feff}\r\n{}", template.replace('\n', "\r\n"));
    let retyped = template
        .replace("timeoutSec", "TimeoutSEC")
        .replace("per-run", "Per-Run")
        .replace("50", "\"50\"");
    for variant in [windows.into_bytes(), utf16(&template), retyped.into_bytes()] {
        assert_eq!(check(&machine, variant).json(), clean);
    }
}

#[test]
fn a_bad_config_names_the_cause_and_no_value() {
    let machine = Machine::new();
    for (content, saying) in [
        (r#"{"timeoutSecs": 1}"#, r#"did you mean "timeoutSec""#),
        (r#"{"model": "a", "Model": "b"}"#, "twice"),
        (r#"{"timeoutSec": "hunter2"}"#, "timeoutSec: expected a whole number"),
        (r#"{"claudeCredentials": "hunter2"}"#, "accessToken"),
        (r#"{"env": {"A": {"type": "secret_ref", "secretId": "hunter2"}}}"#, "resolved first"),
        (r#"{"reuseLease": true, "reuseStrategy": "per-run"}"#, "contradicts"),
        (r#"{"model": "hunter2",}"#, "line 1"),
        (r#""hunter2""#, "JSON object"),
        (&" ".repeat(2 << 20), "1 MiB"),
    ] {
        let finished = check(&machine, content);
        assert!(!format!("{finished:?}").contains("hunter2"), "{finished:?}");
        finished.refused(2, saying);
    }
}

#[test]
fn the_default_file_sets_every_key_and_flags_beat_it() {
    let machine = Machine::new();
    let mut file = json!({
        "mount": ["data:/data"], "include": ["README"], "noToolchains": true, "memory": "1gib",
        "cpus": 1, "processes": 99, "disk": "2G", "setup": "cp /data/note /tmp", "check": "true",
        "checkRetries": 2, "tools": ["Read"], "jsonSchema": {"type": "object"},
        "mcpConfig": {"mcpServers": {"s": {"env": {"KEY": "hunter2"}}}}, "systemPrompt": "Hi",
    });
    let path = machine.write("own/config.json", file.to_string());
    let machine = machine.with_env("SANDLEASE_CONFIG", path.to_str().unwrap());
    machine.call(&["config"]).refused(2, "own/data");
    machine.call(&["exec", "true"]).refused(2, "own/data");
    machine.assert_nothing_is_left();
    for command in ["ls", "gc", "diff"] {
        machine.call(&[command]).success();
    }

    machine.write("own/data/note", "mounted");
    file["mount"][0] = json!(format!("{}:/data", machine.path("own/data").display()));
    (file["memory"], file["disk"]) = (json!(1 << 30), json!(2_u64 << 30));
    file["mcpConfig"] = json!(["s"]);
    let shown = machine.call(&["config", "--json"]).json();
    file.as_object().unwrap().iter().for_each(|(key, value)| assert_eq!(&shown[key], value));
    assert_eq!(machine.call(&["exec", "cat", "/tmp/note"]).success(), "mounted");
    assert_eq!(
        machine.call(&["exec", "--setup=touch /tmp/note", "cat", "/tmp/note"]).success(),
        ""
    );
}

#[test]
fn a_remote_provider_refuses_mounts_and_limits_by_name() {
    let machine = Machine::new();
    for (flag, value) in [
        ("--mount", "/usr"),
        ("--memory", "1G"),
        ("--cpus", "2"),
        ("--processes", "99"),
        ("--disk", "1G"),
    ] {
        machine.call(&["exec", "--provider=shoreguard", flag, value, "true"]).refused(2, flag);
    }
}

#[test]
fn probe_passes_on_a_working_machine_and_says_how_to_fix_one_that_is_not() {
    let machine = Machine::new();
    let mut working = machine.sandlease(&["probe", "--claude"]);
    let model = sandlease::testing::ScriptedModel::start([]).unwrap();
    working.env("ANTHROPIC_BASE_URL", model.url());
    let report = finish(working.arg(claude()).env("ANTHROPIC_API_KEY", KEY)).success();
    assert!(report.contains("(Claude Code)") && !report.contains(KEY), "{report}");
    machine.assert_nothing_is_left();

    machine.script("bin/bwrap", "echo 'bwrap: setting up uid map: Permission denied' >&2; exit 1");
    let broken = finish(machine.sandlease(&["probe"]).env("PATH", machine.path("bin")));
    assert_eq!(broken.code, Some(3));
    for remedy in ["bwrap-userns-restrict", "npm install -g", "ANTHROPIC_API_KEY"] {
        assert!(broken.stdout.contains(remedy), "{}", broken.stdout);
    }
    machine.assert_nothing_is_left();
}

#[test]
fn parse_gives_the_outcome_of_a_stream_however_it_was_saved() {
    let machine = Machine::new();
    let said = json!({"type": "assistant", "message": {"content": [{"type": "text", "text": "é\u{1b}[2J"}]}});
    let result = json!({"type": "result", "subtype": "success", "is_error": false, "result": "é"});
    let stream = format!("{said}\n{result}\n");
    let parse =
        |args: &[&str], input: Vec<u8>| finish_with_input(&mut machine.sandlease(args), input);
    let clean = parse(&["parse", "--json"], stream.clone().into()).json();
    assert_eq!(clean["summary"], "é");
    for variant in [format!("\u{feff}{}", stream.replace('\n', "\r\n")).into(), utf16(&stream)] {
        assert_eq!(parse(&["parse", "--json"], variant).json(), clean);
    }
    let run = |usd: u32| {
        let mut result = result.clone();
        (result["total_cost_usd"], result["session_id"]) = (json!(usd), json!(usd.to_string()));
        format!("{result:#}\n")
    };
    machine.write("repo/log", run(4) + &run(3));
    let shown = machine.call(&["parse", "log"]).success();
    assert!(shown.starts_with("-- run 1: success, cost at least $4.0000\n"), "{shown}");
    assert!(shown.contains("runs: 2, of which 0 failed\ncost: at least $7.0000"), "{shown}");
    assert!(parse(&["parse"], stream.into()).success().starts_with("é\\u{1b}[2J\n"));

    machine.write("repo/stderr", "No conversation found with session ID: x");
    let args = ["parse", "--json", "--exit-code", "1", "--stderr", "stderr"];
    parse(&args, Vec::new()).failure(1, "session_not_found");
    machine.call(&["parse", "missing.jsonl"]).refused(2, "missing.jsonl");
}

#[test]
fn bash_completes_a_command() {
    let machine = Machine::new();
    let script = machine.write("completions", machine.call(&["completions", "bash"]).success());
    let complete = r#". "$0"; COMP_WORDS=(sandlease pro); COMP_CWORD=1; _sandlease sandlease pro sandlease; echo "${COMPREPLY[@]}""#;
    assert_eq!(
        finish(std::process::Command::new("bash").args(["-c", complete]).arg(script)).success(),
        "probe\n"
    );
}

#[test]
fn a_mistyped_key_is_matched_to_the_one_that_run_uses() {
    let machine = Machine::new();
    for (content, meant) in [
        (r#"{"timeout": 1800}"#, "timeoutSec"),
        (r#"{"max-turns": 5}"#, "maxTurnsPerRun"),
        (r#"{"max_budget_usd": 5}"#, "maxBudgetUsd"),
        (r#"{"allow": ["a.test"]}"#, "allowHosts"),
        (r#"{"timeLimit": 1}"#, "timeoutSec"),
        (r#"{"timeoutMS ": 1, "timeout_ms": 1}"#, "timeoutMs"),
        (r#"{"adapterConfig": {}, "chek": "true"}"#, "check"),
        (r#"{"adapterConfig": {}, "checkCommand": "true"}"#, "check"),
        (r#"{"adapterConfig": {}, "maxBudget": 1}"#, "maxBudgetUsd"),
    ] {
        check(&machine, content).refused(2, &format!("did you mean {meant:?}"));
    }
}

#[test]
fn keys_beside_paperclips_own_are_used() {
    let machine = Machine::new();
    for file in [
        json!({"adapterConfig": {"model": "m"}, "check": "make", "id": "a", "name": "A", "companyId": "c",
            "role": "r", "title": "t", "icon": "i", "status": "s", "reportsTo": "b", "capabilities": "c",
            "adapterType": "t", "runtimeConfig": {}, "budgetMonthlyCents": 1, "spentMonthlyCents": 0,
            "pauseReason": "p", "pausedAt": "t", "permissions": {}, "lastHeartbeatAt": "t", "metadata": {},
            "defaultEnvironmentId": "e", "urlKey": "k", "createdAt": "t", "updatedAt": "t"}),
        json!({"driver": "sandbox", "config": {"model": "m"}, "status": "on", "description": "d", "envVars": {}, "Check": "make"}),
    ] {
        let shown = check(&machine, file.to_string()).json();
        assert_eq!((&shown["model"], &shown["check"]), (&json!("m"), &json!("make")));
    }
    check(&machine, r#"{"adapterConfig": {"model": "a"}, "model": "b"}"#).refused(2, "twice");
}

#[test]
fn every_host_path_in_a_file_starts_from_its_folder_or_the_home() {
    let machine = Machine::new();
    for key in ["patch", "workspace", "claude"] {
        for (given, meant) in [("~/x", "home/x"), ("x", "repo/../x")] {
            let shown = check(&machine, json!({key: given}).to_string()).json();
            assert_eq!(shown[key], json!(machine.path(meant)), "{key}");
        }
    }
    let machine = Machine::with_config(&json!({"patch": "~/fix.patch"}));
    machine.call(&["exec", "touch", "made"]).success();
    assert!(machine.read("home/fix.patch").contains("b/made"));
}

#[test]
fn tools_are_named_in_any_letter_case_and_an_unknown_one_starts_no_agent() {
    let machine = Machine::new();
    let run = |tools| {
        finish(
            &mut machine
                .scripted(r#"said=$*; said=${said##*--tools }; said=${said%% *}"#, &[tools, "Go"]),
        )
    };
    assert_eq!(run("--tools=read,edit, BASH").json()["summary"], "Read,Edit,Bash");
    let refused = run("--tools=Read,Bahs").failure(2, "invalid_input");
    assert!(refused["error_message"].as_str().unwrap().contains(r#""Bahs"; did you mean "Bash""#));
    machine.assert_nothing_is_left();
}

#[test]
fn no_run_is_named_last() {
    let machine = Machine::new();
    machine.call(&["exec", "--run-id=last", "true"]).refused(2, "latest run");
    finish(&mut machine.scripted("", &["--run-id=last", "Go"])).refused(2, "--run-id");
    assert_eq!(machine.call(&["runs", "--json"]).json(), json!([]));
}

#[test]
fn a_closed_pipe_does_not_change_the_record() {
    let machine = Machine::new();
    let mut run = machine.sandlease(&["run", "Go", "--claude"]);
    run.arg(machine.stand_in("touch made")).env("ANTHROPIC_API_KEY", KEY);
    let mut child = run.env("ANTHROPIC_BASE_URL", "http://127.0.0.1:1").spawn().unwrap();
    drop((child.stdout.take(), child.stderr.take()));
    child.wait().unwrap();
    assert_eq!(machine.call(&["show", "last", "--json"]).json()["status"], "success");
}

#[test]
fn a_resume_keeps_each_setting_until_a_flag_changes_or_clears_it() {
    let machine = Machine::with_config(&json!({"allowHosts": ["file.test"], "check": "true"}));
    let data = machine.write("data", "mounted\n");
    let mount = format!("--mount={}:/data", data.display());
    let first = [
        "--run-id=first",
        "--check=cat /data; echo $A; false",
        &mount,
        "--env=A=hunter2",
        "--max-budget-usd=2",
        "--trust-repo",
        "--allow=first.test",
        "--patch=../p",
        "Go",
    ];
    finish(&mut machine.scripted("", &first)).failure(1, "check_failed");
    let resume = |args: &[&str]| finish(&mut machine.scripted("", args));

    let second = resume(&["--resume=first", "--allow=second.test", "--max-budget-usd=3"]);
    let line = second.stderr.lines().next().unwrap().to_owned();
    assert!(
        line.contains("--check") && line.contains("--trust-repo") && !line.contains("usd"),
        "{line}"
    );
    let second = second.failure(1, "check_failed");
    assert_eq!(second["check"]["output"], "mounted\nhunter2\n");
    let told = ["maxBudgetUsd", "allowHosts", "env", "patch"].map(|key| &second["settings"][key]);
    assert_eq!(
        json!(told),
        json!([3.0, ["file.test:443", "second.test:443", "first.test:443"], ["A"], null])
    );
    assert!(
        !machine.call(&["show", "first", "--json"]).json()["settings"]
            .to_string()
            .contains("hunter2")
    );

    resume(&[
        "--resume=last",
        "--check=",
        "--env=",
        "--trust-repo=false",
        "--allow=",
        "--allow=only.test",
    ])
    .success();
    let fourth = resume(&["--resume=last"]).json();
    let told = ["check", "env", "trustRepo", "maxBudgetUsd", "allowHosts"]
        .map(|key| &fourth["settings"][key]);
    assert_eq!(
        (&fourth["check"], json!(told)),
        (&json!(null), json!([null, [], false, 3.0, ["", "only.test:443"]]))
    );
}

#[test]
fn outside_a_resume_an_empty_flag_is_refused() {
    let machine = Machine::with_config(&json!({"check": "true", "denyHosts": ["a.test"]}));
    for flag in ["--check", "--max-budget-usd", "--budget", "--review", "--deny", "--env"] {
        finish(&mut machine.scripted("", &[flag, "", "Go"])).refused(2, flag);
    }
}

#[test]
fn a_bare_number_after_a_flag_is_seconds() {
    let machine = Machine::new();
    machine.call(&["exec", "--timeout=60", "sleep", "0.3"]).success();
    assert_eq!(machine.call(&["show", "last", "--json"]).json()["settings"]["timeoutMs"], 60_000);
}

#[test]
fn a_resume_without_its_file_widens_nothing() {
    let machine = Machine::new().with_env("PAPERCLIP_API_URL", "http://127.0.0.1:1");
    let machine = machine.with_env("PAPERCLIP_API_KEY", "another-token");
    let run =
        |script, args: &[&str]| finish(&mut machine.scripted(script, &[args, &["Go"]].concat()));
    machine.write("repo/secret.json", r#"{"env": {"A": "hunter2"}, "trustRepo": false}"#);
    machine.write("wide.json", r#"{"trustRepo": true}"#);
    run("", &["--config=secret.json"]).success();
    let resumed = run("said=$(ls | xargs)", &["--resume=last", "--config=../wide.json"]).json();
    assert_eq!(
        (&resumed["summary"], &resumed["settings"]["trustRepo"]),
        (&json!("README"), &json!(false))
    );

    let gateway = "--env=ANTHROPIC_BASE_URL=http://127.0.0.1:2";
    run("", &[gateway]).success();
    run("", &["--resume=last"]).refused(2, "ANTHROPIC_BASE_URL");
    run("", &["--resume=last", gateway]).success();

    machine.write(
        "bridge.json",
        r#"{"bridge": {"preset": "none", "url": "http://127.0.0.1:1", "token": "t"}}"#,
    );
    run("", &["--config=../bridge.json"]);
    run("", &["--resume=last"]).refused(2, "bridge: it was a closure or held a token");
}

#[test]
fn each_command_has_a_man_page_with_its_flags() {
    let machine = Machine::new();
    machine.call(&["man-pages", "../man"]).success();
    assert!(machine.read("man/sandlease.1").contains(r"sandlease\-batch(1)"));
    assert!(machine.read("man/sandlease-batch.1").contains(r"\-\-prepare\-allow"));
}
