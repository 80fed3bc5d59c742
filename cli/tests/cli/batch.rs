//! `sandlease batch`.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::time::{Duration, Instant};

use rustix::process::Signal;
use sandlease::testing::{Reply, ScriptedModel};
use serde_json::{Value, json};

use crate::fixture::*;

struct Night {
    machine: Machine,
    model: ScriptedModel,
    agent: PathBuf,
}

impl Night {
    /// Each task is an id, and a script for the agent.
    fn new(tasks: &[(&str, &str)]) -> Self {
        let machine = Machine::new().with_git_user();
        let model = ScriptedModel::start_with(|_| Reply::text("Ok.")).unwrap();
        let night = Self { agent: machine.obedient(), machine, model };
        night.list(tasks);
        night
    }

    fn list(&self, tasks: &[(&str, &str)]) {
        let line = |(id, script): &(&str, &str)| {
            format!("{}\n", json!({"id": id, "prompt": format!("Do {id}\n<<{script}>>")}))
        };
        self.machine.write("tasks", tasks.iter().map(line).collect::<String>());
    }

    fn command(&self, flags: &[&str]) -> Command {
        let mut command = self.machine.sandlease(&["batch", "../tasks", "--claude"]);
        command.arg(&self.agent).args(flags);
        command.env("ANTHROPIC_API_KEY", KEY).env("ANTHROPIC_BASE_URL", self.model.url());
        command
    }

    fn call(&self, flags: &[&str]) -> Finished {
        finish(&mut self.command(flags))
    }

    /// The report of batch `n`, which must exit with this code.
    #[track_caller]
    fn run(&self, code: i32, flags: &[&str]) -> Value {
        let finished = self.call(&[&["--json", "--name=n"], flags].concat());
        assert_eq!(finished.code, Some(code), "{finished:#?}");
        serde_json::from_str(&finished.stdout).unwrap()
    }

    /// Oldest first, and then those that wait.
    fn runs(&self) -> Vec<Value> {
        let mut runs = self.machine.call(&["runs", "--batch=n", "--json"]).json();
        let runs = runs.as_array_mut().unwrap();
        runs.sort_by_key(|it| (it["status"] == "queued", it["started_at"].to_string()));
        runs.clone()
    }

    fn needs_a_person(&self) -> Vec<String> {
        let runs = self.machine.call(&["runs", "--batch=n", "--failed", "--json"]).json();
        runs.as_array().unwrap().iter().map(|it| it["task"].as_str().unwrap().to_owned()).collect()
    }

    fn history(&self) -> Vec<String> {
        let line = |run: &Value| {
            let end = run["error_kind"].as_str().or(run["status"].as_str()).unwrap();
            let resumed = if run["resumes"].is_null() { "" } else { " resumed" };
            format!("{} {end}{resumed}", run["task"].as_str().unwrap())
        };
        self.runs().iter().map(line).collect()
    }
}

fn column<'a>(report: &'a Value, key: &str) -> Vec<&'a str> {
    report["tasks"].as_array().unwrap().iter().map(|it| it[key].as_str().unwrap_or("-")).collect()
}

#[test]
fn the_real_agent_takes_a_list_to_checked_branches_and_a_table() {
    let machine = Machine::new().with_git_user();
    machine.write("repo/uncommitted", "");
    machine.write("tasks/Good One.MD", "\u{feff}# Add good\r\n\r\nAll of it.\r\n");
    machine.write("tasks/bad.md", "Add bad");
    machine.write("tasks/idle.md", "Look around");
    let model = ScriptedModel::start_with(|request| {
        let word = ["good", "bad"]
            .into_iter()
            .find(|it| request.user_texts().concat().contains(&format!("Add {it}")));
        match word.filter(|_| request.tool_results().is_empty()) {
            Some(word) => Reply::bash(format!("ls > {word}")),
            None => Reply::text("All done."),
        }
    });
    let night = Night { machine, model: model.unwrap(), agent: claude() };
    let ran =
        night.call(&["--branches=night", "--check=test ! -e bad", "--prepare=echo installing"]);
    assert_eq!(ran.code, Some(1), "{ran:#?}");
    let table: Vec<_> =
        ran.stdout.lines().map(|it| it.split_whitespace().collect::<Vec<_>>()).collect();
    let without_cost = |row: &[&str]| [row[0], row[1], row[2], row[4]].join(" ");
    assert_eq!(
        table[..4].iter().map(|it| without_cost(it)).collect::<Vec<_>>(),
        [
            "TASK RESULT ATTEMPTS BRANCH",
            "Good-One success 1 night/Good-One",
            "bad check_failed 1 -",
            "idle unchanged 1 -"
        ]
    );
    for said in
        ["implies --clean", "batch tasks-", "bad: started", "bad: check_failed", "--retry-failed"]
    {
        assert!(ran.stderr.contains(said), "{said}: {ran:#?}");
    }
    assert_eq!(ran.stderr.matches("installing").count(), 1, "{ran:#?}");
    let git = |args| night.machine.git(args);
    assert_eq!(git("show night/Good-One:good"), "README\ngood\n");
    let message = git("log -1 --format=%B night/Good-One");
    assert!(message.starts_with("Add good\n\nAll done.\n\nSandlease-Run: "), "{message}");
    assert!(message.ends_with("\nSandlease-Check: passed\n\n"), "{message}");
    assert_eq!(git("status -s"), "?? uncommitted\n");
}

#[test]
fn the_three_forms_give_the_same_tasks_however_they_are_saved() {
    let night = Night::new(&[]);
    let plan = |text: &[u8]| {
        night.machine.write("tasks", text);
        night.call(&["--dry-run", "--json", "--max-budget-usd=2"]).json()
    };
    let plain = plan(b"[ENG-1] Fix the login\nSay \"hi\"\n");
    assert_eq!(plain["max_cost_usd"], 4.0);
    assert!(column(&plain, "id")[0].starts_with("eng-1-fix-the-login-"), "{plain}");
    let utf16 =
        "\u{feff}[ENG-1] Fix the login\r\nSay \"hi\"".encode_utf16().flat_map(u16::to_le_bytes);
    for text in [
        "\u{feff}\r\n [ENG-1] Fix the login \r\n\r\n\t\r\nSay \"hi\"".as_bytes(),
        &utf16.collect::<Vec<_>>(),
        br#"[{"prompt": "[ENG-1] Fix the login"}, {"Prompt": "Say \"hi\"", "model": null}]"#,
        "\u{feff}{\"prompt\": \"[ENG-1] Fix the login\"}\r\n\r\n{\"prompt\": \"Say \\\"hi\\\"\"}"
            .as_bytes(),
    ] {
        assert_eq!(plan(text), plain);
    }
    let own =
        plan(br#"{"id": 7, "prompt": "a", "attempts": 3, "check": "true", "maxBudgetUsd": 0.5}"#);
    assert_eq!((column(&own, "id"), &own["max_cost_usd"]), (vec!["7"], &json!(1.5)));
    night.machine.call(&["budget", "set", "b", "1"]).success();
    assert!(night.call(&["--dry-run", "--budget=b"]).success().contains("for at most $1.00"));
    assert_eq!(night.machine.call(&["runs", "--json"]).json(), json!([]));
}

#[test]
fn all_is_checked_before_anything_runs_and_an_error_names_its_line() {
    let night = Night::new(&[]);
    let second = |object: &str| format!("{{\"id\": \"a\", \"prompt\": \"a\"}}\n\n{object}");
    for (text, says) in [
        (second(r#"{"prompt": "b", "allowHosts": ["*"]}"#), "line 3: unknown key \"allowHosts\""),
        (second(r#"{"prompt": "b", "setup": "x"}"#), "line 3: unknown key \"setup\""),
        (second(r#"{"prompt": "b", "id": "A"}"#), "line 3: line 1 has the id"),
        (second(r#"{"prompt": "b", "id": "../up"}"#), "line 3: the id"),
        (second(r#"{"id": "b"}"#), "line 3: there is no prompt"),
        (second(r#"{"prompt": "b", "timeoutSec": "soon"}"#), "line 3: timeoutSec"),
        (second(r#"{"prompt": "b", "maxBudgetUsd": 26}"#), "line 3: its cap of $26 is over"),
        (second(r#"{"prompt": "b", "attempts": 2}"#), "line 3: several attempts need a check"),
        (second(r#"{"prompt": "b", "labels": {"": "x"}}"#), "line 3: "),
        (second(r#"{"prompt": "b",}"#), "line 3 column"),
        ("[\n{\"prompt\": \"a\"},\n\n4]".to_owned(), "line 4: expected a JSON object"),
        ("same\nother\nsame".to_owned(), "line 3: line 1 has the id"),
        ("# Tonight\nFix it".to_owned(), "line 1: this does not look like a prompt"),
        ("Fix it\n---".to_owned(), "line 2: this does not look like a prompt"),
        (format!("```json\n{}", second("```")), "line 1: this does not look like a prompt"),
        (format!("Tasks:\n{}", second("")), "line 2: this does not look like a prompt"),
        (second(r#"{"prompt": "b\u0000"}"#), "line 3: the prompt has a NUL"),
        ("\n \n".to_owned(), "there is no task"),
        ((0..=10_000).map(|it| format!("task {it}\n")).collect(), "over 10,000"),
    ] {
        night.machine.write("tasks", text);
        night.call(&[]).refused(2, says);
    }
    night.list(&[("a", "true")]);
    for flag in ["--apply", "--patch=p", "--run-id=r", "--reuse=k", "--resume=last"] {
        night.call(&[flag]).refused(2, "suits one run only");
    }
    night.call(&["--attempts=2"]).refused(2, "need a check or a review");
    night.call(&["--jobs=0"]).refused(2, "from 1 to 1000");
    night.call(&["--from=nowhere"]).refused(2, "has no commit \"nowhere\"");
    night.call(&["--branches=a..b"]).refused(2, "is no branch name");
    for (taken, prefix) in [("x/A", "x"), ("y", "y"), ("z/a/b", "z")] {
        night.machine.git(&format!("branch {taken}"));
        night.call(&["--branches", prefix]).refused(2, "is in the way");
    }
    assert_eq!(night.machine.call(&["runs", "--json"]).json(), json!([]));
}

#[test]
fn all_are_queued_first_and_start_from_the_same_files_also_after_a_kill() {
    let wait = "ask; touch early; echo $told | grep -q G[o].on || sleep 600; ls > saw";
    let night = Night::new(&[
        ("a", "cat README wip > saw"),
        ("b", wait),
        ("c", "cat README wip > saw; git log --all --oneline | wc -l | tee -a saw"),
    ]);
    night.machine.write("repo/wip", "wip\n");
    let child = night.command(&["--name=n", "--jobs=1"]).spawn().unwrap();
    night.machine.wait_for_process("sleep 600");
    assert_eq!(night.history(), ["a success", "b running", "c queued"]);
    let queued_id = night.runs()[2]["id"].clone();
    night.machine.write("repo/README", "moved on\n");
    night.machine.write("repo/wip", "other\n");
    night.machine.commit();
    signal(&child, Signal::KILL);
    wait_until("the agent's end", || night.machine.processes().is_empty());
    drop(crate::fixture::wait(child));

    let report = night.run(0, &["--jobs=1"]);
    assert_eq!(night.history(), ["a success", "b died", "b success resumed", "c success"]);
    assert_eq!(report["tasks"][2]["run_id"], queued_id);
    let diff = |at: usize| night.machine.call(&["diff", column(&report, "run_id")[at]]).success();
    assert!(diff(1).contains("+early\n") && diff(2).ends_with("+hello\n+wip\n+1\n"), "{}", diff(2));
    assert_eq!(night.machine.call(&["runs", "--failed", "--json"]).json(), json!([]));
    night.machine.assert_nothing_is_left();
}

#[test]
fn the_same_command_adds_tasks_refuses_edits_and_retries_only_when_asked() {
    let fails_once =
        "test -e tried && touch fixed; touch tried; echo $told | grep -c las[t].run.failed > told";
    let tasks = [("a", "touch fixed"), ("b", fails_once), ("c", "touch fixed")];
    let (night, flags) =
        (Night::new(&tasks[..2]), ["--check=test -e fixed", "--branches=p", "--jobs=1"]);
    assert_eq!(column(&night.run(1, &flags), "status"), ["success", "error"]);
    night.list(&tasks);
    assert_eq!(column(&night.run(1, &flags), "branch"), ["p/a", "-", "p/c"]);
    night.list(&[("b", "edited")]);
    night.call(&[&flags[..], &["--name=n"]].concat()).refused(2, "line 1: task b has finished");
    night.call(&["--name=n"]).refused(2, "began on HEAD");

    night.list(&tasks);
    night.run(0, &[&flags[..], &["--retry-failed"]].concat());
    assert_eq!(night.history(), ["a success", "b check_failed", "c success", "b success resumed"]);
    assert_eq!(night.machine.git("show p/b:told"), "1\n");
    // Another batch may use the ids again, but not the branches.
    night.call(&flags).refused(2, "in the way of p/a");
    let tomorrow = night.call(&["--json"]).json();
    assert_eq!(night.call(&["--json"]).json(), tomorrow);
    night.list(&[("other", "true")]);
    assert_eq!(
        night.call(&["--json"]).json()["name"],
        format!("{}-2", tomorrow["name"].as_str().unwrap())
    );

    night.machine.call(&["gc", "--older-than=1ms"]).success();
    night.machine.call(&["runs", "--batch=n"]).refused(2, "no batch");
    assert_eq!(night.machine.path("state/changes/pins").read_dir().unwrap().count(), 0);
}

#[test]
fn two_processes_never_take_the_same_task() {
    let ids: Vec<_> = (0..12).map(|it| format!("t{it}")).collect();
    let night = Night::new(&ids.iter().map(|id| (&**id, "touch made")).collect::<Vec<_>>());
    let flags = ["--name=n", "--jobs=2", "--branches=p", "--on-finish=cat >> ../finished"];
    let both = [(); 2].map(|()| night.command(&flags).spawn().unwrap());
    for ran in both.map(wait) {
        assert!(ran.success().contains("12 of 12 tasks succeeded"));
    }
    assert_eq!((night.runs().len(), night.machine.read("finished").lines().count()), (12, 12));
}

#[test]
fn the_first_attempt_to_pass_wins_and_first_attempts_go_first() {
    let night = Night::new(&[("a", "touch own"), ("b", "touch ok")]);
    let report = night.run(1, &["--attempts=2", "--jobs=1", "--check=test -e ok"]);
    assert_eq!(night.history(), ["a check_failed", "b success", "a check_failed"]);
    assert_eq!(night.needs_a_person(), ["a"]);
    assert_eq!(
        (&report["tasks"][0]["attempts"], &night.runs()[2]["attempt"]),
        (&json!(2), &json!(2))
    );

    // Only the third to call the model gets an answer.
    let (mut night, calls) = (Night::new(&[("a", "ask && touch ok")]), AtomicU32::new(0));
    let reply = move |_: &_| match calls.fetch_add(1, Ordering::SeqCst) {
        2 => Reply::text("Ok."),
        _ => Reply::stall(),
    };
    night.model = ScriptedModel::start_with(reply).unwrap();
    night.run(0, &["--attempts=3", "--jobs=3", "--check=test -e ok", "--branches=p"]);
    let mut history = night.history();
    history.sort();
    assert_eq!(history, ["a success", "a superseded", "a superseded"]);
    assert_eq!(night.runs().iter().filter(|it| it["branch"] == "p/a").count(), 1);
    night.machine.assert_nothing_is_left();
}

#[test]
fn an_attempt_that_changes_nothing_wins_only_if_no_other_does() {
    let (mut night, calls) = (Night::new(&[("a", "ask && touch made; true")]), AtomicU32::new(0));
    let reply = move |_: &_| match calls.fetch_add(1, Ordering::SeqCst) {
        1 => Reply::text("Ok."),
        _ => Reply::error(400, "invalid_request_error", "no"),
    };
    night.model = ScriptedModel::start_with(reply).unwrap();
    let flags = ["--attempts=3", "--jobs=1", "--check=true", "--branches=p"];
    assert_eq!(column(&night.run(0, &flags), "branch"), ["p/a"]);
    assert_eq!(night.history(), ["a superseded", "a success"]);

    night.list(&[("idle", "true")]);
    let task = &night.run(0, &flags)["tasks"][0];
    assert_eq!((&task["attempts"], &task["files_changed"]), (&json!(3), &json!(0)));
}

#[test]
fn an_idle_attempt_wins_once_its_rivals_are_called_off() {
    let night = Night::new(&[("a", "true"), ("b", "test -e early || { touch early; sleep 600; }")]);
    let flags = ["--name=n", "--jobs=1", "--check=true", "--drain=0"];
    let child = night.command(&flags).arg("--attempts=2").spawn().unwrap();
    night.machine.wait_for_process("sleep 600");
    signal(&child, Signal::TERM);
    wait(child).refused(1, "the same command goes on");
    assert_eq!(night.needs_a_person(), ["b"]);
    assert_eq!(column(&night.run(0, &flags[1..]), "status"), ["success"; 2]);
}

/// Two tasks for the real agent, whose reviewer approves once it `is_paid`.
fn reviewed_night(is_paid: Arc<AtomicBool>) -> Night {
    let model = ScriptedModel::start_with(move |request| {
        let is_review = request.user_texts().concat().contains("You review a change");
        match (is_review, request.tool_results().is_empty()) {
            (true, _) if !is_paid.load(Ordering::SeqCst) => {
                Reply::error(400, "invalid_request_error", "Your credit balance is too low")
            }
            (true, true) => {
                Reply::tool("StructuredOutput", json!({"decision": "approve", "reasons": []}))
            }
            (false, true) => Reply::bash("touch made"),
            (_, false) => Reply::text("Done."),
        }
    });
    Night { model: model.unwrap(), agent: claude(), ..Night::new(&[("a", ""), ("b", "")]) }
}

#[test]
fn a_review_alone_does_not_stand_for_a_new_check() {
    let has_money = Arc::new(AtomicBool::new(false));
    let night = reviewed_night(has_money.clone());
    let flags = ["--jobs=1", "--model=sonnet", "--review=opus", "--branches=p"];
    night.run(1, &[&flags[..], &["--check=true"]].concat());
    has_money.store(true, Ordering::SeqCst);
    let report = night.run(1, &[&flags[..], &["--check=false"]].concat());
    assert_eq!(column(&report, "error_kind"), ["check_failed"; 2]);
}

#[test]
fn another_reviewer_can_take_the_place_of_the_builders_own_model() {
    let night = reviewed_night(Arc::new(true.into()));
    night.list(&[("a", "")]);
    night.run(1, &["--review=haiku", "--check=false"]);
    let own = format!("--review={}", night.runs()[0]["model"].as_str().unwrap());
    night.list(&[("b", "")]);
    assert_eq!(column(&night.run(1, &[&own]), "error_kind"), ["review_blocked"]);
    night.run(0, &["--review=haiku", "--retry-failed"]);
}

#[test]
fn a_reviewer_without_money_stops_the_batch_and_only_the_review_runs_again() {
    let has_money = Arc::new(AtomicBool::new(false));
    let night = reviewed_night(has_money.clone());
    let flags = ["--jobs=1", "--model=sonnet", "--review=opus", "--branches=p"];
    assert!(night.run(1, &flags)["stopped"].as_str().unwrap().starts_with("billing"));
    assert_eq!(night.history(), ["a review_blocked", "a billing", "b queued"]);

    has_money.store(true, Ordering::SeqCst);
    assert_eq!(column(&night.run(0, &flags), "branch"), ["p/a", "p/b"]);
    assert_eq!(night.runs().iter().filter(|it| it["reviews"].is_null()).count(), 2);
    assert_eq!(night.needs_a_person(), [""; 0]);
}

#[test]
fn a_spent_budget_a_bad_key_or_a_failed_preparation_leaves_the_rest_queued() {
    let tasks = [("a", "ask"), ("b", "ask"), ("c", "ask")];
    let night = Night::new(&tasks);
    let report = night.run(1, &["--jobs=1", "--prepare=exit 3"]);
    assert!(report["stopped"].as_str().unwrap().starts_with("prepare_failed"), "{report}");
    assert_eq!(night.history(), ["a prepare_failed", "b queued", "c queued"]);

    let other = Night::new(&tasks);
    other.run(1, &["--jobs=1", "--setup=exit 3"]);
    assert_eq!(other.history(), ["a setup_failed", "b queued", "c queued"]);

    night.machine.call(&["budget", "set", "b", "0.001"]).success();
    assert_eq!(
        column(&night.run(1, &["--jobs=1", "--budget=b"]), "status"),
        ["success", "queued", "queued"]
    );
    night.machine.call(&["budget", "set", "b", "10"]).success();
    night.run(0, &["--jobs=1", "--budget=b"]);
    assert_eq!(night.history()[1..], ["a success", "b budget_spent", "b success", "c success"]);

    let refuse = |_: &_| Reply::error(401, "authentication_error", "invalid x-api-key");
    let model = ScriptedModel::start_with(refuse).unwrap();
    let night = Night { model, agent: claude(), ..Night::new(&tasks) };
    night.run(1, &["--jobs=1"]);
    assert_eq!(night.history(), ["a auth", "b queued", "c queued"]);
}

#[test]
fn at_a_usage_limit_it_waits_for_the_reset() {
    let night = Night::new(&[("a", ""), ("b", "")]);
    let reset = std::time::SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs() + 6;
    let limited =
        include_str!("../../../stream-json/tests/fixtures/2.1.358-oauth-usage-limit.jsonl");
    let (_, rest) = limited.split_once("\"resetsAt\":").unwrap();
    let old: String = rest.chars().take_while(char::is_ascii_digit).collect();
    let limited = limited.replace(&old, &reset.to_string());
    night.machine.stand_in(&format!(
        "if [ $(date +%s) -lt {reset} ]; then cat <<'END'\n{limited}\nEND\nexit 1; fi"
    ));
    let ran = night.call(&["--name=n", "--jobs=1"]);
    assert!(ran.stderr.contains("waiting until"), "{ran:#?}");
    ran.success();
    assert_eq!(night.history(), ["a usage_limit", "a success", "b success"]);
}

#[test]
fn a_held_change_gets_its_branch_only_when_asked_and_runs_no_agent_again() {
    let night = Night::new(&[("a", "mkdir .claude; touch .claude/settings.json")]);
    let held = night.call(&["--name=n", "--branches=p"]);
    assert!(
        held.code == Some(1) && held.stdout.contains("none without --include-held"),
        "{held:#?}"
    );
    assert_eq!(night.machine.git("branch --list p/*"), "");
    assert!(!held.stderr.contains("--retry-failed"), "{held:#?}");
    assert_eq!(night.needs_a_person(), ["a"]);
    for prefix in ["p", "q"] {
        let report = night.run(0, &["--branches", prefix, "--include-held"]);
        assert_eq!(column(&report, "branch"), [format!("{prefix}/a")]);
    }
    assert_eq!(night.needs_a_person(), [""; 0]);
    night.machine.git("branch r/a");
    night.call(&["--name=n", "--branches=r"]).refused(2, "in the way of r/a");
    assert_eq!(night.history(), ["a success"]);
}

#[test]
fn the_command_after_a_task_gets_its_record_and_may_fail() {
    let night = Night::new(&[("a", "touch made; said='$(touch pwned)'"), ("b", "exit 1")]);
    let flags =
        ["--branches=p", "--jobs=1", "--on-finish=echo hi; test -e ../ready && cat >> ../seen"];
    assert_eq!(column(&night.run(1, &flags), "on_finish_error"), ["exit status: 1"; 2]);
    night.machine.write("ready", "");
    for _ in 0..2 {
        assert_eq!(column(&night.run(1, &flags), "on_finish_error"), ["-"; 2]);
    }
    let seen = night.machine.read("seen");
    let seen: Vec<Value> = seen.lines().map(|it| serde_json::from_str(it).unwrap()).collect();
    assert_eq!(seen, night.runs());
    assert_eq!(
        (&seen[0]["branch"], &seen[0]["summary"]),
        (&json!("p/a"), &json!("$(touch pwned)"))
    );
    assert_eq!(night.machine.git("status -s"), "");
}

#[test]
fn a_signal_drains_it_and_the_same_command_goes_on() {
    for how in [Signal::INT, Signal::TERM] {
        let night =
            Night::new(&[("a", "test -e early || { touch early; sleep 600; }"), ("b", "true")]);
        let child = night.command(&["--name=n", "--jobs=1", "--drain=0"]).spawn().unwrap();
        night.machine.wait_for_process("sleep 600");
        signal(&child, how);
        wait(child).refused(1, "the same command goes on");
        night.machine.assert_nothing_is_left();
        night.run(0, &["--jobs=1"]);
        assert_eq!(night.history(), ["a interrupted", "a success resumed", "b success"]);
    }
}

#[test]
fn after_a_signal_no_further_command_starts() {
    let night = Night::new(&[("a", "true"), ("b", "true")]);
    let flags = [
        "--name=n",
        "--jobs=2",
        "--on-finish=echo >> ../began; until test -e ../go; do sleep 0.1; done; sleep 1",
    ];
    let child = night.command(&flags).spawn().unwrap();
    let have_ended = || night.history().iter().all(|it| it.ends_with("success"));
    wait_until("the first command", || night.machine.path("began").exists() && have_ended());
    signal(&child, Signal::TERM);
    night.machine.write("go", "");
    wait(child).refused(1, "was interrupted first");
    assert_eq!(night.machine.read("began"), "\n");
}

#[test]
fn on_a_terminal_each_run_has_a_live_line() {
    let long = "a-task-with-a-name-that-is-much-too-long-for-one-line-of-a-narrow-terminal-to-hold";
    let night = Night::new(&[("short", "ask; sleep 4"), (long, "ask; sleep 4")]);
    let mut terminal = Terminal::start(&night.command(&["--jobs=2"]));
    let shown = terminal.expect("2 of 2 tasks succeeded");
    let mut frames = shown.split("\x1b[K").map(|it| it.trim_end_matches(['\r', '\n']));
    let frame = frames.find(|it| it.contains("2 tasks left, $0.01 so far")).expect(&shown);
    let lines: Vec<_> = frame.lines().filter(|it| it.contains('…')).collect();
    assert!(lines.len() == 3 && lines.iter().all(|it| it.chars().count() < 80), "{frame}");
    let table = shown.rsplit_once("TASK").unwrap().1;
    assert!(table.lines().all(|it| it.trim_end().chars().count() <= 80), "{table}");
    assert!(terminal.child.wait().unwrap().success());
}

#[test]
fn killed_at_random_points_each_task_ends_once_and_the_costs_add_up() {
    let seeds = std::env::var("SANDLEASE_TEST_SEEDS").map_or(1, |it| it.parse().unwrap());
    for seed in 1..=seeds {
        let ids: Vec<_> = (0..8).map(|it| format!("t{it}")).collect();
        let script = |at: usize| if at % 4 == 3 { "ask" } else { "ask; touch ok; ask" };
        let night = Night::new(
            &ids.iter().enumerate().map(|(at, id)| (&**id, script(at))).collect::<Vec<_>>(),
        );
        night.machine.call(&["budget", "set", "b", "100"]).success();
        let flags = [
            "--name=n",
            "--json",
            "--jobs=3",
            "--attempts=2",
            "--budget=b",
            "--branches=p",
            "--check=test -e ok",
        ];
        let (mut random, mut kills) = (seed * 0x9e37_79b9_u64, 0);
        let report: Value = loop {
            random = random
                .wrapping_mul(6_364_136_223_846_793_005)
                .wrapping_add(1_442_695_040_888_963_407);
            // The span grows, so that a slow machine ends too.
            let life = Duration::from_millis((random >> 33) % (300 + 25 * kills));
            let (mut child, start) = (night.command(&flags).spawn().unwrap(), Instant::now());
            while start.elapsed() < life && child.try_wait().unwrap().is_none() {
                std::thread::sleep(Duration::from_millis(2));
            }
            child.kill().unwrap();
            match wait(child) {
                Finished { code: None, .. } => kills += 1,
                ended => {
                    break serde_json::from_str(&ended.stdout)
                        .unwrap_or_else(|_| panic!("{ended:#?}"));
                }
            }
        };
        let context = format!("seed {seed}, {kills} kills: {report:#} {:#?}", night.history());
        assert!(kills >= 3, "{context}");
        let mut ends = BTreeMap::<_, Vec<_>>::new();
        for run in night
            .runs()
            .iter()
            .filter(|it| it["status"] == "success" || it["error_kind"] == "check_failed")
        {
            ends.entry(run["task"].as_str().unwrap().to_owned())
                .or_default()
                .push(run["status"].clone());
        }
        for (at, id) in ids.iter().enumerate() {
            let wanted = if at % 4 == 3 { vec![json!("error"); 2] } else { vec![json!("success")] };
            assert_eq!(ends[id], wanted, "{id}, {context}");
            let branch = night.machine.git(&format!("rev-list --count --branches=p/{id}*"));
            assert_eq!(branch, if at % 4 == 3 { "0\n" } else { "2\n" }, "{id}, {context}");
        }
        let spent =
            night.machine.call(&["budget", "--json"]).json()[0]["spent_usd"].as_f64().unwrap();
        let on_record: f64 = night.runs().iter().map(|it| it["cost_usd"].as_f64().unwrap()).sum();
        for sum in [on_record, report["cost_usd"].as_f64().unwrap()] {
            assert!(spent > 0.0 && (sum - spent).abs() < 1e-6, "{sum} against {spent}, {context}");
        }
        night.machine.assert_nothing_is_left();
    }
}
