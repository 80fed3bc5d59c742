//! An approver of one's own: each answer becomes a logged grant or rejection.
//!
//! `cargo run --example approver -- https://example.org https://example.com`
#![allow(clippy::print_stdout)]

use std::error::Error;
use std::time::Duration;

use sandlease::Config;
use sandlease::sandbox::approvals::Verdict;
use sandlease::sandbox::{Access, Command, LeaseRequest, Target};

async fn approver(target: Target) -> Verdict {
    // A real one would ask a person here, in chat or on a board.
    if target.host() == "example.org" { Verdict::Allow } else { Verdict::Deny }
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let runner = Config::from_env().runner()?;
    let access = Access::default().with_approver(approver, Duration::from_secs(60));
    let lease = runner.leases().acquire(LeaseRequest::default().with_access(access)).await?;
    for url in std::env::args().skip(1) {
        let fetched = lease.output(Command::new("curl").args(["-sf", "--url", &url])).await?;
        println!("{url}: curl {}", fetched.ending);
    }
    for request in lease.access_requests().await? {
        println!("{:?} is {}", request.hosts, request.status);
    }
    lease.release().await?;
    Ok(())
}
