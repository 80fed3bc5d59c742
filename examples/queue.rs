//! Works through a queue of prompts, four at a time, on the repository you stand in. It spends up
//! to $20 of your own key's. Each change that passes the check goes on a branch. Ctrl-C drains.
//!
//! `cargo run --example queue -- "cargo test" < prompts.txt > events.jsonl`
#![allow(clippy::print_stdout)]

use std::{error::Error, time::Duration};

use futures::{StreamExt, stream};
use sandlease::{
    Config,
    runner::{ApplyOptions, Runner, Task, Workspace},
};
use serde_json::json;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

#[tokio::main]
async fn main() -> Result<()> {
    let check = std::env::args().nth(1).ok_or("give a command that checks the work")?;
    let (config, workspace) = (Config::load(None)?, Workspace::discover(".")?.clean());
    let runner = config.runner()?;
    runner.budgets().set("queue", 20.0, Some(2.0)).await?;

    let mut tasks = Vec::new();
    for prompt in
        std::io::read_to_string(std::io::stdin())?.lines().filter(|it| !it.trim().is_empty())
    {
        let task = config.task(prompt)?.with_workspace(workspace.clone()).with_check(&check);
        tasks.push(task.with_budget("queue").with_check_retries(1));
    }

    // A drain starts nothing new, and ends the active runs with their work saved.
    let draining = runner.clone();
    tokio::spawn(async move {
        if tokio::signal::ctrl_c().await.is_ok() {
            draining.drain(Duration::from_secs(30)).await;
        }
    });
    let all = stream::iter(tasks).for_each_concurrent(4, |task| async {
        if let Err(error) = work(&runner, task).await {
            println!("{}", json!({"error": error.to_string()}));
        }
    });
    all.await;
    Ok(())
}

async fn work(runner: &Runner, task: Task) -> Result<()> {
    let mut run = runner.start(task)?;
    while let Some(event) = run.event().await {
        println!("{}", json!({"run_id": run.id(), "event": event}));
    }
    let report = run.finish().await?;
    println!("{}", json!({"run_id": report.run_id, "report": report}));
    if report.outcome.is_success() && !report.changes.is_empty() {
        let options = ApplyOptions::new().with_branch(format!("queue/{}", report.run_id));
        let changes = report.changes;
        let applied = tokio::task::spawn_blocking(move || changes.apply(options)).await??;
        println!("{}", json!({"run_id": report.run_id, "applied": applied}));
    }
    Ok(())
}
