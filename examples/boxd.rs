//! Suspends a boxd machine with a process in it, and resumes both. It rents a real machine, for
//! about a minute.
//!
//! `BOXD_API_KEY=… cargo run --features boxd --example boxd`
#![allow(clippy::print_stdout)]

use std::error::Error;

use sandlease::sandbox::{Command, Reuse};
use sandlease::{Config, Provider};

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let mut config = Config::from_env();
    (config.provider, config.reuse) = (Provider::Boxd, Reuse::Key("example".into()));
    let runner = config.runner()?;
    let leases = runner.leases();

    let lease = leases.acquire(config.lease_request()?).await?;
    lease.output(Command::shell("sleep 600 & echo $! > pid")).await?.into_stdout()?;
    println!("{} is {}", lease.sandbox().name.clone(), lease.release().await?);

    let lease = leases.acquire(config.lease_request()?).await?;
    let alive = lease.output(Command::shell(r#"kill -0 "$(cat pid)""#)).await?;
    println!("{:?}; the process is alive: {}", lease.origin(), alive.ending.is_success());
    let id = lease.id().to_owned();
    lease.release().await?;
    Ok(leases.remove(&id).await?)
}
