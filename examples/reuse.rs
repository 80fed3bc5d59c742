//! One sandbox for each key, across processes. Run it twice: the count goes on.
//!
//! `cargo run --example reuse`, and `sandlease rm counter` when you are done.
#![allow(clippy::print_stdout)]

use std::error::Error;
use std::time::Duration;

use sandlease::Config;
use sandlease::sandbox::{Command, LeaseRequest, Reuse};

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let runner = Config::from_env().runner()?;
    let request = LeaseRequest::default()
        .with_reuse(Reuse::Key("counter".into()))
        .with_wait(Duration::from_secs(30));

    let lease = runner.leases().acquire(request).await?;
    println!("{}: {:?}", lease.sandbox().name, lease.origin());
    let visits = lease.output(Command::shell("echo >> visits && wc -l < visits")).await?;
    println!("visit {}", String::from_utf8(visits.into_stdout()?)?.trim());
    println!("{}", lease.release().await?);
    Ok(())
}
