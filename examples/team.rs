//! A lead plans, a builder works, a reviewer reads the diff and a person applies, all under one
//! budget of five dollars, on your own key and the repository you stand in.
//!
//! `cargo run --example team -- "Add a --quiet flag"`
#![allow(clippy::print_stdout)]

use std::error::Error;
use std::io;

use sandlease::Config;
use sandlease::runner::{ApplyOptions, ErrorKind, Report, Review, Runner, Task, Workspace};

async fn succeed(runner: &Runner, task: Task) -> Result<Report, Box<dyn Error>> {
    let report = runner.start(task)?.finish().await?;
    match report.outcome.error_kind {
        None => Ok(report),
        Some(kind) => Err(format!("run {} failed ({kind}); {}", report.run_id, kind.hint()).into()),
    }
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let goal = std::env::args().nth(1).ok_or("say what the team should do")?;
    let (config, workspace) = (Config::from_env(), Workspace::discover(".")?);
    let runner = config.runner()?;
    if runner.budgets().get("team").await.is_err_and(|it| it.kind() == ErrorKind::NotFound) {
        runner.budgets().set("team", 5.0, Some(2.0)).await?;
    }
    let task = |prompt: String, model: &str| -> sandlease::Result<Task> {
        Ok(config
            .task(prompt)?
            .with_model(model)
            .with_workspace(workspace.clone())
            .with_budget("team"))
    };

    let lead = task(format!("Write a short plan for this, and change nothing: {goal}"), "opus")?;
    let plan = succeed(&runner, lead.with_tools(["Read", "Glob", "Grep"])).await?.outcome.summary;

    let builder =
        task(format!("{goal}\n\nFollow this plan:\n{}", plan.unwrap_or_default()), "sonnet")?;
    let built = succeed(&runner, builder.clone()).await?;

    let reviewed = runner.review(Review::new(&builder, &built, "opus")?, |_| {}).await;
    println!("{:?}; ${:.2} spent", reviewed.state, runner.budgets().get("team").await?.spent_usd);
    if !reviewed.state.is_approved() {
        return Err(format!("not approved; see `sandlease diff {}`", built.run_id).into());
    }

    built.changes.changes().iter().for_each(|change| println!("{change}"));
    println!("Apply these? [y/N]");
    if io::stdin().lines().next().transpose()?.is_some_and(|answer| answer.trim() == "y") {
        built.changes.apply(ApplyOptions::new().without_commits())?;
    }
    Ok(())
}
