//! A full run on the repository you stand in, with your own key. It spends up to about a dollar.
//!
//! `cargo run --example run -- "Fix the failing test"`
#![allow(clippy::print_stdout)]

use std::error::Error;

use sandlease::Config;
use sandlease::runner::{RunEvent, Workspace};
use sandlease::stream_json::{Block, Event};

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let prompt = std::env::args().nth(1).ok_or("give a prompt")?;
    let config = Config::from_env();
    let task =
        config.task(prompt)?.with_workspace(Workspace::discover(".")?).with_max_budget_usd(1.0);

    let mut run = config.runner()?.start(task)?;
    while let Some(event) = run.event().await {
        if let RunEvent::Line(line) = event
            && let Event::Assistant(message) = line.event()
        {
            // `Debug` escapes the agent's text, which must not reach a terminal raw.
            message
                .blocks()
                .filter_map(Block::as_text)
                .for_each(|text| println!("{:?}", text.decode()));
        }
    }
    let report = run.finish().await?;

    println!("cost in dollars: {:?}", report.outcome.cost_usd);
    report.changes.changes().iter().for_each(|change| println!("{change}"));
    println!("apply them with: sandlease apply {}", report.run_id);
    match report.outcome.error_kind {
        None => Ok(()),
        Some(kind) => Err(format!("the agent failed ({kind}); {}", kind.hint()).into()),
    }
}
