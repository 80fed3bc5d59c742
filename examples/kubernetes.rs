//! Runs a command in a pod, in the namespace of your current context. Only one host is open to it.
//!
//! `cargo run --features kubernetes --example kubernetes -- rust:1`
#![allow(clippy::print_stdout)]

use std::error::Error;

use sandlease::sandbox::Command;
use sandlease::{Config, Provider};

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let mut config = Config::from_env();
    (config.provider, config.image) = (Provider::Kubernetes, std::env::args().nth(1));
    config.allow_hosts.push("example.com".parse()?);
    config.limits.memory = Some(1 << 30);

    let lease = config.runner()?.leases().acquire(config.lease_request()?).await?;
    let script =
        "id; for host in example.com example.org; do curl -sI https://$host | head -1; done";
    print!("{}", String::from_utf8_lossy(&lease.output(Command::shell(script)).await?.stdout));
    lease.release().await?;
    Ok(())
}
