//! Random sequences of lease calls from several processes that overlap, fail and crash.
//!
//! `SEQUENCES=100000 cargo test --release -p sandlease-sandbox-core --test leases model::` runs more.

mod process;
mod snapshots;
mod world;

use std::time::Duration;

use world::{Breach, Sabotage, World};

const STEPS: usize = 40;

fn run(seed: u64, forks: bool, sabotage: Sabotage) -> Vec<(Breach, String)> {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime.enable_time().start_paused(true).build().unwrap().block_on(async {
        let mut world = World::new(seed, forks, sabotage).await;
        for _ in 0..STEPS {
            world.step().await;
            // Shorter than most calls take, so that steps overlap.
            tokio::time::sleep(Duration::from_millis(world.shared.roll(12))).await;
        }
        world.end().await
    })
}

fn holds(forks: bool) {
    let sequences = std::env::var("SEQUENCES").map_or(500, |count| count.parse().unwrap());
    for seed in 0..sequences {
        assert_eq!(run(seed, forks, Sabotage::None), [], "seed {seed}");
    }
}

#[test]
fn leases_hold_under_every_fault() {
    holds(false);
}

#[test]
fn snapshots_and_their_forks_hold_under_every_fault() {
    holds(true);
}

#[test]
fn each_check_can_fail() {
    for (forks, sabotage, breach) in [
        (false, Sabotage::LocksNeverExclude, Breach::TwoHolders),
        (false, Sabotage::LocksNeverExclude, Breach::WronglyDestroyed),
        (false, Sabotage::SweepsSeeNothing, Breach::LeftBehind),
        (true, Sabotage::LocksNeverExclude, Breach::MadeTwice),
        (true, Sabotage::ForksAreUnseen, Breach::PulledAway),
        (true, Sabotage::SizesAreUnseen, Breach::OverLimit),
        (true, Sabotage::SnapshotsLookWhole, Breach::HalfMade),
        (true, Sabotage::SnapshotsLookNew, Breach::Stale),
        (true, Sabotage::SnapshotsLookUsed, Breach::Stale),
        (true, Sabotage::SnapshotsLookUsed, Breach::LeftBehind),
        (true, Sabotage::SnapshotsLookUnused, Breach::WronglyDestroyed),
    ] {
        let is_caught = |seed| run(seed, forks, sabotage).iter().any(|found| found.0 == breach);
        assert!((0..500).any(is_caught), "{sabotage:?} never showed as {breach:?}");
    }
}
