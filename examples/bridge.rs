//! A run whose shell can call Paperclip, while Paperclip's token stays on the host.
//!
//! `PAPERCLIP_API_URL=… PAPERCLIP_API_KEY=… PAPERCLIP_RUN_ID=… cargo run --example bridge -- ISSUE`
#![allow(clippy::print_stdout)]

use std::env;
use std::error::Error;

use sandlease::Config;
use sandlease::gate::Bridge;
use sandlease::paperclip::BridgePreset;

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let mut config = Config::from_env();
    config.identity.issue = Some(env::args().nth(1).ok_or("give an issue's id")?);
    config.identity.run = Some(env::var("PAPERCLIP_RUN_ID")?);
    let bridge =
        Bridge::paperclip(&env::var("PAPERCLIP_API_URL")?, &env::var("PAPERCLIP_API_KEY")?.into())?;

    let prompt = "Read $PAPERCLIP_API_URL/api/issues/$PAPERCLIP_TASK_ID with curl, bearing \
                  $PAPERCLIP_API_KEY, and post a plan to its /comments.";
    let task = config.task(prompt)?.with_bridge(bridge).with_max_budget_usd(1.0);
    let report = config.runner()?.start(task)?.finish().await?;
    println!("{:?}: {:?}", report.outcome.status, report.outcome.summary);
    Ok(())
}
