//! Works through a list of tasks on the repository you stand in. It spends up to $20 of your own
//! key's. Each change that passes the check goes on a branch. Run it again to go on.
//!
//! `cargo run --example queue -- tasks.txt "cargo test"`
#![allow(clippy::print_stdout)]

use sandlease::Config;
use sandlease::runner::{Batch, TaskList, Workspace};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut args = std::env::args().skip(1);
    let (list, check) = args.next().zip(args.next()).ok_or("give a list of tasks, and a check")?;
    let config = Config::load(None)?;
    let runner = config.runner()?;
    runner.budgets().set("queue", 20.0, Some(2.0)).await?;

    let task = config.task("Each task has its own.")?.with_workspace(Workspace::discover(".")?);
    let batch = Batch::new(TaskList::read(list)?, task.with_check(check).with_budget("queue"));
    let report = runner.run_batch(&batch.with_branches("queue"), |_| {}).await?;
    println!("{}", serde_json::to_string_pretty(&report)?);
    Ok(())
}
