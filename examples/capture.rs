//! Runs a Claude Code through scripted scenes, saves its streams, and lists what has no type yet.
//! `scripts/capture` installs any version and calls this.
//!
//! Claude Code runs unconfined, but with a fresh home, a dummy key and only the scripted commands.
#![allow(clippy::print_stdout)]

use std::collections::BTreeMap;
use std::error::Error;
use std::ffi::OsStr;
use std::fs;
use std::path::PathBuf;
use std::process::{Command, Output, Stdio};

use sandlease::stream_json::{Block, Decoder, Event, Fold, Json, Line};
use sandlease::testing::{Reply, ScriptedModel};
use serde_json::json;

type Scene = (&'static str, &'static [&'static str], Vec<Reply>);

const HOOK: &str =
    r#"{"hooks":{"SessionStart":[{"hooks":[{"type":"command","command":"echo hello"}]}]}}"#;

fn scenes() -> Vec<Scene> {
    let (echo, done) = (Reply::text("Looking.").and(Reply::bash("echo hi")), Reply::text("Done."));
    let task =
        json!({"description": "Greet", "prompt": "Say hi", "subagent_type": "general-purpose"});
    let background = json!({"command": "sleep 1", "run_in_background": true});
    let answer = Reply::tool("StructuredOutput", json!({}));
    let write = Reply::tool("Write", json!({"file_path": "denied", "content": ""}));
    vec![
        ("tools", &[], vec![echo.clone(), done.clone()]),
        ("partial-messages", &["--include-partial-messages"], vec![echo.clone(), done.clone()]),
        ("subagent", &[], vec![Reply::tool("Task", task), echo.clone(), done.clone()]),
        ("background", &[], vec![Reply::tool("Bash", background), done.clone()]),
        ("hooks", &["--settings", HOOK], vec![done.clone()]),
        ("denied", &["--permission-mode=default"], vec![write, done.clone()]),
        ("schema", &["--json-schema", r#"{"type":"object"}"#], vec![answer, done.clone()]),
        ("max-turns", &["--max-turns=1"], vec![echo]),
        ("retry", &[], vec![Reply::error(500, "api_error", "Try again"), done]),
        ("bad-key", &[], vec![Reply::error(401, "authentication_error", "invalid x-api-key")]),
    ]
}

fn play(claude: &OsStr, (_, flags, replies): Scene) -> Result<Output, Box<dyn Error>> {
    let mut turn = 0;
    let model = ScriptedModel::start_with(move |request| {
        // Old versions make side calls, which must not use up the script.
        let has_tools = request.body()["tools"].as_array().is_some_and(|tools| !tools.is_empty());
        if !has_tools || request.user_texts().contains(&"Warmup") {
            return Reply::text("Ok.");
        }
        turn += 1;
        replies[turn.min(replies.len()) - 1].clone()
    })?;
    let home = tempfile::tempdir()?;
    let mut command = Command::new("timeout");
    command.arg("120").arg(claude).args([
        "--print",
        "Go",
        "--verbose",
        "--output-format=stream-json",
    ]);
    command.args(flags).arg("--allowedTools=Bash,Task").current_dir(&home).stdin(Stdio::null());
    command.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
    command.env("HOME", home.path()).env("TMPDIR", home.path());
    command.env("ANTHROPIC_API_KEY", "dummy").env("ANTHROPIC_BASE_URL", model.url());
    command
        .env("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1")
        .env("CLAUDE_CODE_MAX_RETRIES", "1");
    Ok(command.output()?)
}

fn untyped(line: &Line) -> Vec<String> {
    let tag = |json: Json<'_>, key| Some(json.get(key)?.as_text()?.decode().into_owned());
    let block = |block| match block {
        Block::Other(json) => Some(format!("block {}", tag(json, "type").unwrap_or_default())),
        _ => None,
    };
    match line.event() {
        Event::Other(json) => {
            let tags: Vec<_> =
                ["type", "subtype"].iter().filter_map(|key| tag(json, key)).collect();
            vec![tags.join("/")]
        }
        Event::Assistant(message) => message.blocks().filter_map(block).collect(),
        Event::User(message) => message.blocks().filter_map(block).collect(),
        Event::Bad(_) => vec!["a bad line".to_owned()],
        _ => Vec::new(),
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let mut args = std::env::args_os().skip(1);
    let (claude, folder) = args.next().zip(args.next()).ok_or("usage: capture CLAUDE FOLDER")?;
    let folder = PathBuf::from(folder);
    fs::create_dir_all(&folder)?;
    let (mut counts, mut lines) = (BTreeMap::<String, usize>::new(), 0);
    for scene in scenes() {
        let name = scene.0;
        let output = play(&claude, scene)?;
        fs::write(folder.join(name).with_extension("jsonl"), &output.stdout)?;
        let mut fold = Fold::new();
        for line in Decoder::new().decode_slice(&output.stdout) {
            untyped(&line).into_iter().for_each(|what| *counts.entry(what).or_default() += 1);
            fold.push(&line);
        }
        let outcome = fold.finish(output.status.code(), &String::from_utf8_lossy(&output.stderr));
        let verdict = outcome.error_kind.map_or("success", |kind| kind.code());
        println!("{name:18}{:4} lines  {verdict}", outcome.lines);
        lines += outcome.lines;
    }
    if lines == 0 {
        return Err("Claude Code printed nothing in any scene; check that it runs".into());
    }
    println!("\nSaved in {}. Kinds with no type: {}", folder.display(), counts.len());
    counts.iter().for_each(|(what, count)| println!("{count:4}  {what:?}"));
    Ok(())
}
