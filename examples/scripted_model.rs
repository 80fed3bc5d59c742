//! Runs a command against a scripted model that fixes `examples/sample`. `scripts/demo` uses it.
//!
//! `cargo run --example scripted_model -- sandlease run "Fix the test"`

use std::{
    error::Error,
    process::{Command, ExitCode},
};

use sandlease::testing::{Reply, ScriptedModel};
use serde_json::json;

fn main() -> Result<ExitCode, Box<dyn Error>> {
    let file = "/workspace/src/lib.rs";
    let model = ScriptedModel::start([
        Reply::text("I will run the test first.").and(Reply::bash("cargo test -q --lib")),
        Reply::tool("Read", json!({"file_path": file})),
        Reply::text("It never lowers the case.").and(Reply::tool(
            "Edit",
            json!({"file_path": file, "old_string": "AsTrainCase", "new_string": "AsKebabCase"}),
        )),
        Reply::bash("cargo test -q --lib"),
        Reply::text("slugify now uses AsKebabCase, and the test passes."),
    ])?;

    let mut words = std::env::args_os().skip(1);
    let status = Command::new(words.next().ok_or("name a command to run")?)
        .args(words)
        .env("ANTHROPIC_BASE_URL", model.url())
        .env("ANTHROPIC_API_KEY", "dummy")
        .status()?;
    Ok(if status.success() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
