//! The typed client, and then a lease, on your own ShoreGuard server.
//!
//! `SHOREGUARD_URL=… SHOREGUARD_API_KEY=… cargo run --features shoreguard --example shoreguard -- GATEWAY`
#![allow(clippy::print_stdout)]

use std::error::Error;

use sandlease::sandbox::Command;
use sandlease::{Config, Provider};

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let mut config = Config::from_env();
    config.provider = Provider::ShoreGuard;
    config.shoreguard.gateway = std::env::args().nth(1);

    let (client, _) = config.shoreguard.client()?;
    println!("ShoreGuard {}, as {}", client.version().await?, client.role().await?);
    for gateway in client.gateways().await? {
        println!("gateway {:?} is {}", gateway.name, gateway.status);
    }

    let lease = config.runner()?.leases().acquire(config.lease_request()?).await?;
    let fetched =
        lease.output(Command::new("curl").args(["-sS", "https://example.invalid"])).await?;
    println!("in {}, curl {}", lease.sandbox().name, fetched.ending);
    for request in lease.access_requests().await? {
        println!("it asked for {:?}, which is {}", request.hosts, request.status);
    }
    println!("{}", lease.release().await?);
    Ok(())
}
