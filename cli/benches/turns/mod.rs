//! Times two ways of doing one thing.

use std::error::Error;
use std::process::{self, Stdio};
use std::time::{Duration, Instant};

pub(crate) type Result<T> = std::result::Result<T, Box<dyn Error>>;

pub(crate) fn run(command: &mut process::Command) -> Result<()> {
    let status = command.stdin(Stdio::null()).status()?;
    status.success().then_some(()).ok_or_else(|| format!("{command:?}: {status}").into())
}

/// Takes turns, so that both see the same machine, and compares medians.
pub(crate) fn compare(
    what: &str,
    rounds: usize,
    mut ours: impl FnMut() -> Result<()>,
    mut peer: impl FnMut() -> Result<()>,
) -> Result<()> {
    let mut times = [Vec::new(), Vec::new()];
    for _ in 0..rounds {
        for (times, step) in times.iter_mut().zip([&mut ours as &mut dyn FnMut() -> _, &mut peer]) {
            let start = Instant::now();
            step()?;
            times.push(start.elapsed());
        }
    }
    let [ours, peer] = times.map(|mut times: Vec<Duration>| {
        times.sort_unstable();
        times[rounds / 2]
    });
    println!("row | {what} | {ours:.2?} against {peer:.2?} | {:.2}", ours.div_duration_f64(peer));
    Ok(())
}
