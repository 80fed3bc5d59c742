//! A run and a batch against the pinned Claude Code under `xargs -P`, and the cost of a long queue.
//!
//! `scripts/setup claude && cargo bench -p sandlease-cli --bench batch`
#![allow(clippy::print_stdout)]

mod turns;

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use sandlease::testing::{Reply, ScriptedModel};
use turns::{Result, compare, run};

const TASKS: usize = 200;
const QUEUED: usize = 10_000;
const SET_UP: &str = "git init -q repo; cd repo; echo hello > README; git add .
    git -c user.name=a -c user.email=a@a.test commit -qm first";
const BARE: &str = r#"xargs -d '\n' -n 1 -P 2 "$CLAUDE" --output-format stream-json --verbose \
    --allowedTools Bash -p < ../tasks"#;
const BATCH: &str = r#"exec "$0" batch ../tasks --jobs 2 --claude "$CLAUDE""#;
const BARE_RUN: &str =
    r#"exec "$CLAUDE" --output-format stream-json --verbose --allowedTools Bash -p Go"#;
const RUN: &str = r#"exec "$0" run Go --claude "$CLAUDE""#;

/// A command in a fresh repository, beside a list of so many tasks.
fn night(
    script: &str,
    tasks: usize,
    model: &ScriptedModel,
) -> Result<(tempfile::TempDir, Command)> {
    let claude =
        Path::new(env!("CARGO_MANIFEST_DIR")).join("../.tools/claude/node_modules/.bin/claude");
    let home = tempfile::tempdir()?;
    let list: String = (0..tasks).map(|it| format!("Write note number {it}\n")).collect();
    fs::write(home.path().join("tasks"), list)?;
    run(Command::new("sh").args(["-ec", SET_UP]).current_dir(home.path()))?;
    let mut shell = Command::new("sh");
    shell.args(["-ec", script, env!("CARGO_BIN_EXE_sandlease")]);
    shell.env_clear().env("PATH", "/usr/bin:/bin").env("HOME", home.path());
    shell
        .env("CLAUDE", claude.canonicalize()?)
        .env("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1");
    shell.env("ANTHROPIC_API_KEY", "dummy").env("ANTHROPIC_BASE_URL", model.url());
    shell.current_dir(home.path().join("repo")).stdout(Stdio::null()).stderr(Stdio::null());
    Ok((home, shell))
}

fn model_of(calls: usize) -> std::io::Result<ScriptedModel> {
    ScriptedModel::start_with(move |request| match request.tool_results().len() + 1 {
        call if call < calls => Reply::bash(format!("date > note{call}")),
        _ => Reply::text("Done."),
    })
}

fn main() -> Result<()> {
    let model = model_of(5)?;
    let (mut ours, mut bare) = (night(RUN, 0, &model)?, night(BARE_RUN, 0, &model)?);
    let what = "A whole scripted run of five calls, and bare Claude Code";
    compare(what, 21, || run(&mut ours.1), || run(&mut bare.1))?;

    let whole = |script| {
        // A model keeps every request, so each round has its own.
        let model = model_of(2)?;
        let (_home, mut command) = night(script, TASKS, &model)?;
        run(&mut command)
    };
    compare(
        &format!("{TASKS} tasks, two at a time, and `xargs -P`"),
        1,
        || whole(BATCH),
        || whole(BARE),
    )?;

    let model = model_of(2)?;
    let (_home, mut command) = night(BATCH, QUEUED, &model)?;
    let (start, mut child) = (Instant::now(), command.stderr(Stdio::piped()).spawn()?);
    let mut lines = BufReader::new(child.stderr.take().ok_or("no stderr")?).lines();
    lines
        .find(|line| line.as_ref().is_ok_and(|it| it.contains(": started")))
        .ok_or("none started")??;
    let first = start.elapsed();
    std::thread::sleep(Duration::from_secs(10));
    let status = fs::read_to_string(format!("/proc/{}/status", child.id()))?;
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap_or_default();
    println!(
        "row | {QUEUED} queued tasks: time to the first start, and peak memory | {first:.2?}, {} | -",
        peak.trim()
    );
    child.kill()?;
    Ok(child.wait().map(drop)?)
}
