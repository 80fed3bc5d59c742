//! What can be learned of runs afterwards, from the commands alone.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use rustix::process::Signal;
use sandlease::testing::{Reply, ScriptedModel};
use serde_json::{Value, json};

use crate::fixture::*;
use crate::money::{MODEL, assert_calls};

fn runs(machine: &Machine, args: &[&str]) -> Vec<Value> {
    machine.call(&[&["runs", "--json"], args].concat()).json().as_array().unwrap().clone()
}

fn files(machine: &Machine, folder: &str) -> Vec<PathBuf> {
    let folder = machine.path(&format!("state/changes/records/{folder}"));
    let found = finish(machine.command("find").arg(folder).args(["-type", "f"]));
    found.stdout.lines().map(Into::into).collect()
}

fn job(machine: &Machine, run: &str, script: &str) -> Finished {
    machine.call(&["exec", "--run-id", run, "sh", "-c", script])
}

#[test]
fn twenty_runs_can_be_read_the_next_morning() {
    let machine = Machine::new();
    let model = ScriptedModel::start([]).unwrap();
    let claude = machine.stand_in(
        r#"task=$(head -n 1 | sed 's/.*Task \([0-9]*\).*/\1/'); ask; touch file-$task
        printf '{"type":"assistant","message":{"content":[{"type":"tool_use","id":"t","name":"Bash","input":{"command":"touch file-%s"}}]}}\n' $task
        case $task in
            16) exec echo '{"type":"result","subtype":"error_max_turns","is_error":true}' ;;
            17) exec echo '{"type":"result","subtype":"success","is_error":true,"result":"the model says no"}' ;;
            18 | 19) exec sleep 6$task ;;
        esac
        ask; said="Did $task.""#,
    );
    let start = |task: usize, more: &[&str]| {
        let (label, prompt) = (format!("--label=n={task}"), format!("Task {task}"));
        let args = [&[MODEL, &label, &prompt], more].concat();
        machine.agent_of(&claude, &model, &args).spawn().unwrap()
    };
    let killed = start(19, &[]);
    machine.wait_for_process("sleep 619");
    assert_eq!(runs(&machine, &[])[0]["status"], "running");
    signal(&killed, Signal::KILL);
    wait(killed);
    let slow = start(18, &["--timeout=15s"]);
    for three in Vec::from_iter(0..18).chunks(3) {
        let flags = |task| match task {
            15 => &["--check=echo it is wrong; false"][..],
            16 => &["--max-turns=1"],
            _ => &[],
        };
        Vec::from_iter(three.iter().map(|task| start(*task, flags(*task))))
            .into_iter()
            .for_each(|it| drop(wait(it)));
    }
    wait(slow);

    let all = runs(&machine, &["--since=1d"]);
    let served = model.requests().len();
    assert_calls(
        &json!(all.iter().map(|it| it["cost_usd"].as_f64().unwrap()).sum::<f64>()),
        served,
    );
    let mut failed: Vec<_> = (runs(&machine, &["--failed"]).iter())
        .map(|it| {
            format!("{} {} {}", it["prompt"], it["status"], it["error_kind"]).replace('"', "")
        })
        .collect();
    failed.sort();
    let expected = [
        "15 error check_failed",
        "16 error max_turns",
        "17 error other",
        "18 error timeout",
        "19 died died",
    ];
    assert_eq!(failed, expected.map(|it| format!("Task {it}")));

    let table = machine.call(&["runs"]).success();
    assert!(
        table.lines().count() == 22 && table.lines().all(|it| it.chars().count() <= 80),
        "{table}"
    );
    assert!(
        table.ends_with(&format!("20 runs, ${:.4} in all\n", 0.0045 * served as f64)),
        "{table}"
    );
    let head = machine.git("rev-parse HEAD");
    for task in 0..20 {
        let row = table.lines().find(|it| it.ends_with(&format!("Task {task}"))).unwrap();
        let id = row.split(' ').next().unwrap();
        assert!(
            machine
                .call(&["diff", id])
                .success()
                .starts_with(&format!("diff --git a/file-{task} "))
        );
        let run = &runs(&machine, &[&format!("--label=n={task}")])[0];
        assert_eq!(
            (changed_paths(run), run["base"].as_str()),
            (vec![&*format!("file-{task}")], Some(head.trim()))
        );
        let why = match task {
            15 => "it is wrong".to_owned(),
            16 => "max_turns".to_owned(),
            17 => "the model says no".to_owned(),
            18 => "did not finish in 15s".to_owned(),
            19 => "its process ended".to_owned(),
            _ => format!("Did {task}."),
        };
        assert!(machine.call(&["show", id]).success().contains(&why), "{why}");
        assert!(
            machine.call(&["logs", id]).success().contains(&format!("> Bash touch file-{task}"))
        );
    }
}

#[test]
fn show_has_what_run_printed_and_diff_and_apply_say_how_it_went() {
    let machine = Machine::new();
    let model = ScriptedModel::start_with(|request| match request.tool_results().len() {
        1.. => Reply::text("Done."),
        _ if request.body()["model"].to_string().contains("opus") => Reply::tool(
            "StructuredOutput",
            json!({"decision": "request_changes", "reasons": ["no test"]}),
        ),
        _ => Reply::bash("touch work"),
    });
    let model = model.unwrap();
    let report = machine
        .run(&model, &[MODEL, "--check=true", "--review=opus", "Go"])
        .failure(1, "changes_requested");
    let shown = machine.call(&["show", "last", "--json"]).json();
    report
        .as_object()
        .unwrap()
        .iter()
        .for_each(|(key, value)| assert_eq!(shown[key], *value, "{key}"));
    assert_eq!(runs(&machine, &[])[0]["reviews"], report["run_id"]);

    for command in ["diff", "apply"] {
        let said = machine.call(&[command, "last"]).stderr;
        let lines: Vec<_> = said.lines().collect();
        assert!(lines[1].contains("changes_requested") && lines[2].ends_with("passed"), "{said}");
        assert!(lines[3].ends_with("no test"), "{said}");
    }
    let applied = || machine.call(&["show", "last", "--json"]).json()["applied"].clone();
    assert_eq!(applied(), true);
    machine.call(&["undo", "last"]).success();
    assert_eq!(applied(), false);
    machine.git("config user.name test");
    machine.git("config user.email test@example.invalid");
    machine.call(&["apply", "last", "--branch=b"]).success();
    machine.call(&["rm", "--changes", "last"]).success();
    assert_eq!(applied(), true);
}

#[test]
fn a_live_run_is_followed_and_what_is_kept_is_private_harmless_and_without_the_key() {
    let machine = Machine::new();
    machine.write("repo/key", KEY);
    let (model, arrived) = holding_model("cat key; printf '\\033[2J' >&2; false".into());
    let run = machine.agent(&model, &[&format!("\x1b[2J\nstatus: fine {KEY}")]).spawn().unwrap();
    let held = arrived();
    let mut follower = machine.sandlease(&["logs", "-f", "--json", "last"]).spawn().unwrap();
    wait_until("the call", || machine.call(&["logs", "last"]).stdout.contains("failed:"));
    assert!(follower.try_wait().unwrap().is_none());
    drop(held);
    let (stream, report) = (wait(follower).success(), wait(run).json());
    let parsed = finish_with_input(&mut machine.sandlease(&["parse", "--json"]), stream).json();
    assert_eq!((&parsed["summary"], &parsed["lines"]), (&json!("Ok."), &report["lines"]));

    for view in [&["runs"][..], &["show", "last"], &["logs", "last"]] {
        let shown = machine.call(view).success();
        assert!(shown.contains("\\u{1b}[2J") && !shown.contains("\nstatus: fine"), "{shown}");
    }
    assert_eq!(files(&machine, "transcripts").len(), 2);
    for file in files(&machine, "") {
        assert_eq!(file.metadata().unwrap().permissions().mode() & 0o077, 0, "{file:?}");
        assert!(!String::from_utf8_lossy(&fs::read(&file).unwrap()).contains(KEY), "{file:?}");
    }
}

#[test]
fn a_transcript_is_kept_for_its_days_or_not_at_all() {
    let model = ScriptedModel::start([Reply::text("Ok.")]).unwrap();
    let machine = Machine::with_config(&json!({"transcripts": false}));
    machine.run(&model, &["Go"]).success();
    assert_eq!(files(&machine, "transcripts").len(), 0);
    machine.call(&["logs", "last"]).refused(2, "no transcript");

    for (config, days) in [(json!({}), 30), (json!({"transcriptDays": 2}), 2)] {
        let machine = Machine::with_config(&config);
        machine.run(&model, &["Go"]).success();
        machine.call(&["gc"]).success();
        let folder = files(&machine, "transcripts")[0].parent().unwrap().to_owned();
        let last_day = format!("{}T00:00:00Z", folder.file_name().unwrap().display());
        let left = humantime::parse_rfc3339(&last_day).unwrap().elapsed().unwrap_err().duration();
        assert!((days - 2..=days).contains(&(left.as_secs() / 86_400)), "{last_day}");
        fs::rename(&folder, folder.with_file_name("2020-01-01")).unwrap();
        machine.call(&["gc"]).success();
        assert_eq!(files(&machine, "transcripts").len(), 0);
        machine.call(&["logs", "last"]).refused(2, "expired");
        assert_eq!(runs(&machine, &[])[0]["status"], "success");
    }
}

#[test]
fn commands_are_on_record_and_a_damaged_record_hides_no_other() {
    let machine = Machine::new();
    job(&machine, "first", "touch a").success();
    let first = files(&machine, "started").remove(0);
    assert_eq!(job(&machine, "fine", "exit 7").code, Some(7));
    job(&machine, "first", "true").refused(2, "another id");
    machine.call(&["show", "firs"]).refused(2, "no run");
    let all = runs(&machine, &[]);
    let told = ["command", "exit_code", "error_kind"].map(|key| &all[0][key]);
    assert_eq!((all.len(), json!(told)), (2, json!(["sh -c 'exit 7'", 7, "command_failed"])));

    let whole = fs::read_to_string(&first).unwrap();
    fs::write(&first, format!("{whole}{{\"torn\":")).unwrap();
    assert_eq!(runs(&machine, &[]), all);
    for damage in
        ["", "\0\0", "[]", &whole[..9], &whole.replace(":1", ":2"), &format!("{whole}{{\"id\":1}}")]
    {
        fs::write(&first, damage).unwrap();
        let listed = machine.call(&["runs", "--json"]);
        assert!(listed.stderr.contains(first.to_str().unwrap()), "{damage:?}: {listed:?}");
        assert_eq!(listed.json(), json!([all[0]]));
        assert!(machine.call(&["diff", "first"]).success().contains("a/a"));
    }
    fs::remove_file(&first).unwrap();
    assert_eq!(machine.call(&["show", "first", "--json"]).json()["status"], "unknown");
}

#[test]
fn old_runs_go_only_when_asked_and_each_is_listed() {
    let machine = Machine::new();
    ["applied", "unapplied"]
        .iter()
        .for_each(|run| drop(job(&machine, run, &format!("touch {run}"))));
    machine.call(&["apply", "applied"]).success();
    job(&machine, "inside", "truncate -s 3G huge");
    let live = machine.sandlease(&["exec", "--run-id=live", "sleep", "620"]).spawn().unwrap();
    machine.wait_for_process("sleep 620");
    machine.call(&["gc", "--older-than=30"]).refused(2, "30d");
    assert_eq!(machine.call(&["gc", "--older-than=90d"]).success(), "");
    for (more, mood, left) in [(&["--dry-run"][..], "would be ", 4), (&[], "", 2)] {
        let said = machine.call(&[&["gc", "--older-than=1ms"], more].concat()).success();
        let mut lines: Vec<_> = said.lines().collect();
        lines.sort_unstable();
        assert_eq!(
            lines,
            [
                format!("applied {mood}deleted"),
                format!("unapplied {mood}deleted, with unapplied changes")
            ]
        );
        assert_eq!(runs(&machine, &[]).len(), left);
    }
    machine.call(&["diff", "unapplied"]).refused(2, "no changes");
    let month = machine.path("state/changes/records/started/2020-01");
    std::fs::create_dir_all(month.join("01T00")).unwrap();
    machine.call(&["gc", "--older-than=1d"]).success();
    assert!(!month.exists());
    signal(&live, Signal::INT);
    wait(live);
}

#[test]
fn a_long_wait_is_shown_only_on_a_terminal() {
    let machine = Machine::new();
    let args = ["exec", "--setup", "sleep 2", "true"];
    assert_eq!(machine.call(&args).stderr, "");
    let line = format!("{} exec --setup 'sleep 2' true", env!("CARGO_BIN_EXE_sandlease"));
    let shown = finish(machine.command("script").args(["-qec", &line, "/dev/null"])).success();
    assert!(shown.contains("running the set-up… 1s") && shown.ends_with("\r\x1b[K"), "{shown:?}");
}

#[test]
fn a_run_whose_apply_is_refused_or_whose_review_is_cut_short_is_no_success() {
    let machine = Machine::new();
    let model = ScriptedModel::start([Reply::bash("touch .envrc"), Reply::text("Ok.")]).unwrap();
    let refused = machine.run(&model, &["--apply", "Go"]);
    let printed: Value = serde_json::from_str(&refused.stdout).unwrap();
    assert_eq!(runs(&machine, &["--failed"])[0]["error_kind"], printed["error_kind"]);

    let model = ScriptedModel::start_with(|request| {
        if request.body()["model"].to_string().contains("opus") {
            std::thread::sleep(std::time::Duration::from_secs(20));
        }
        Reply::text("Ok.")
    });
    let model = model.unwrap();
    let child = machine.agent(&model, &[MODEL, "--run-id=r", "--review=opus", "Go"]).spawn();
    let (child, shown) = (child.unwrap(), || machine.call(&["show", "r", "--json"]).json());
    wait_until("the reviewer", || runs(&machine, &[]).len() == 3);
    assert_eq!(shown()["status"], "running");
    signal(&child, Signal::KILL);
    wait(child);
    assert_eq!(shown()["error_kind"], "review_blocked");
}

#[test]
fn a_key_is_masked_in_a_command_and_a_plain_header_is_not_masked_in_an_id() {
    let (id, model) = ("20270101-payments-service", ScriptedModel::start([Reply::text("Ok.")]));
    let machine = Machine::new().with_env("ANTHROPIC_API_KEY", KEY);
    let machine = machine.with_env("ANTHROPIC_CUSTOM_HEADERS", "X-Project: payments-service");
    machine.call(&["exec", "true", KEY]).success();
    machine.run(&model.unwrap(), &["--run-id", id, "Go"]).success();
    assert!(!machine.call(&["runs", "--json"]).success().contains(KEY));
    assert!(machine.call(&["runs"]).success().contains(id));
}
