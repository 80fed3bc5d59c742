//! The time of the same work with little money and with plenty, on the pinned Claude Code.
//!
//! `scripts/setup claude && cargo bench -p sandlease-cli --bench budget`
#![allow(clippy::print_stdout)]

mod turns;

use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use sandlease::testing::{ModelRequest, Reply, ScriptedModel};
use serde_json::json;
use turns::{Result, compare, run};

const ROUNDS: usize = 3;
const RUNS: usize = 6;
const SUBAGENTS: usize = 5;

fn sandlease(home: &Path) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_sandlease"));
    command.env_clear().env("PATH", "/usr/bin:/bin").env("HOME", home);
    command.env("SANDLEASE_STATE_DIR", home.join("state")).current_dir(home.join("work"));
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
    command
}

/// Starts so many runs at once, on a fresh budget and each with this cap.
fn night(model: &ScriptedModel, runs: usize, budget: &str, cap: &str) -> Result<()> {
    let claude = Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../.tools/claude/node_modules/.bin/claude")
        .canonicalize()?;
    let home = tempfile::tempdir()?;
    std::fs::create_dir(home.path().join("work"))?;
    run(sandlease(home.path()).args(["budget", "set", "b", budget]))?;
    let mut agent = sandlease(home.path());
    agent.args(["run", "--budget=b", "--max-budget-usd", cap, "--claude"]).arg(claude).arg("Go");
    agent.env("ANTHROPIC_API_KEY", "dummy").env("ANTHROPIC_BASE_URL", model.url());
    let children = (0..runs).map(|_| agent.spawn()).collect::<std::io::Result<Vec<_>>>()?;
    for mut child in children {
        child.wait()?.success().then_some(()).ok_or("a run failed")?;
    }
    Ok(())
}

fn four_calls(request: &ModelRequest) -> Reply {
    let reply = match request.tool_results().len() {
        done @ 0..3 => Reply::bash(format!("echo {done}")),
        _ => Reply::text("Done."),
    };
    reply.after(Duration::from_secs(2))
}

fn subagents(request: &ModelRequest) -> Reply {
    if request.user_texts().iter().any(|text| text.contains("SUB"))
        && request.tool_results().is_empty()
    {
        return Reply::text("Done.").after(Duration::from_secs(3));
    }
    let task = json!({"description": "Count", "prompt": "SUB", "subagent_type": "general-purpose"});
    let count = if request.tool_results().is_empty() { SUBAGENTS } else { 0 };
    std::iter::repeat_n(Reply::tool("Agent", task), count).fold(Reply::text("Ok."), Reply::and)
}

fn main() -> Result<()> {
    let model = ScriptedModel::start_with(four_calls)?;
    for usd in ["10", "5"] {
        let what = format!("{RUNS} runs of four 2 s calls, on ${usd} and on $1000");
        let on = |budget| night(&model, RUNS, budget, "1000");
        compare(&what, ROUNDS, || on(usd), || on("1000"))?;
    }
    let model = ScriptedModel::start_with(subagents)?;
    let what = format!("{SUBAGENTS} subagents of one 3 s call, under $2 and under $1000");
    let under = |cap| night(&model, 1, "1000", cap);
    compare(&what, ROUNDS, || under("2"), || under("1000"))
}
