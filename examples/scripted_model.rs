//! Runs a command against a scripted model that works on `examples/sample`. `scripts/demo` uses it.
//!
//! `cargo run --example scripted_model -- sandlease run "Fix the test"`

use std::error::Error;
use std::process::{Command, ExitCode};

use sandlease::testing::{ModelRequest, Reply, ScriptedModel};
use serde_json::json;

fn reply(request: &ModelRequest) -> Reply {
    let (asked, file) = (request.user_texts().concat(), "src/lib.rs");
    let edit = |old, new| {
        Reply::tool("Edit", json!({"file_path": file, "old_string": old, "new_string": new}))
    };
    let read = Reply::tool("Read", json!({"file_path": file}));
    let replies = if asked.contains("Add a README") {
        vec![Reply::bash("echo '# slugify' > README.md"), Reply::text("I added a README.")]
    } else if asked.contains("Use underscores") {
        vec![read, edit("AsKebabCase", "AsSnakeCase"), Reply::text("Slugs now have underscores.")]
    } else {
        vec![
            Reply::text("I will run the test first.").and(Reply::bash("cargo test -q --lib")),
            read,
            Reply::text("It never lowers the case.").and(edit("AsTrainCase", "AsKebabCase")),
            Reply::bash("cargo test -q --lib"),
            Reply::text("slugify now uses AsKebabCase, and the test passes."),
        ]
    };
    replies.into_iter().nth(request.tool_results().len()).unwrap_or_else(|| Reply::text("Done."))
}

fn main() -> Result<ExitCode, Box<dyn Error>> {
    let model = ScriptedModel::start_with(reply)?;
    let mut words = std::env::args_os().skip(1);
    let status = Command::new(words.next().ok_or("name a command to run")?)
        .args(words)
        .env("ANTHROPIC_BASE_URL", model.url())
        .env("ANTHROPIC_API_KEY", "dummy")
        .status()?;
    Ok(if status.success() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
