//! Whether leases slow down as the store fills.
//!
//! `cargo bench -p sandlease-sandbox-core --features sqlite --bench store`
#![allow(clippy::print_stdout)]

use std::error::Error;
use std::sync::Arc;
use std::time::Instant;

use sandlease_sandbox_core::{
    Identity, LeaseRequest, Leases, MemoryProvider, Reuse, Spec, SqliteStore, random_id,
};

const SIZES: [usize; 2] = [100, 10_000];
const ROUNDS: usize = 1000;

async fn cycle(leases: &Leases, reuse: Reuse) -> Result<(), Box<dyn Error>> {
    let request = LeaseRequest::default().with_spec(Spec::default().unconfined()).with_reuse(reuse);
    let identity = Identity::default().with_run(random_id()?);
    leases.acquire(request.with_identity(identity)).await?.release().await?;
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
    let key = |number: usize| Reuse::Key(number.to_string());
    let mut stores = Vec::new();
    for size in SIZES {
        let store = SqliteStore::open(folder.path().join(size.to_string()))?;
        let leases = Leases::new(Arc::new(MemoryProvider::new()), Arc::new(store));
        for number in 0..size {
            cycle(&leases, key(number)).await?;
        }
        stores.push(leases);
    }
    for (what, is_reused) in [("fresh", false), ("reused", true)] {
        let mut times = [Vec::new(), Vec::new()];
        for round in 0..ROUNDS {
            for ((leases, times), size) in stores.iter().zip(&mut times).zip(SIZES) {
                let start = Instant::now();
                cycle(leases, if is_reused { key(round * 7919 % size) } else { Reuse::PerRun })
                    .await?;
                times.push(start.elapsed());
            }
        }
        let [few, many] = times.map(|mut times| *times.select_nth_unstable(ROUNDS / 2).1);
        let ratio = many.div_duration_f64(few);
        println!("{what}: {many:.2?} with 10,000 stored, {few:.2?} with 100, {ratio:.2} times");
    }
    Ok(())
}
