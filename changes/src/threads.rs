//! Work on many files, spread over threads.

use std::sync::LazyLock;
use std::thread::{self, available_parallelism};

/// Fewer items are not worth a thread.
pub(crate) const FEW: usize = 16;

/// For work that the processor bounds.
pub(crate) static CORES: LazyLock<usize> =
    LazyLock::new(|| available_parallelism().map_or(1, usize::from).min(8));

/// Has up to so many `threads` each do a stretch of `items`, and gives the results in order.
pub(crate) fn spread<'a, T: Sync, R: Send>(
    items: &'a [T],
    threads: usize,
    work: impl Fn(&'a [T]) -> Vec<R> + Sync,
) -> Vec<R> {
    let mut stretches = items.chunks(items.len().div_ceil(threads).max(FEW));
    let first = stretches.next().unwrap_or_default();
    let work = &work;
    thread::scope(|scope| {
        let start = |items| thread::Builder::new().spawn_scoped(scope, move || work(items));
        let started: Vec<_> = stretches.map(|items| (items, start(items))).collect();
        let mut all = work(first);
        for (items, thread) in started {
            all.extend(thread.map_or_else(
                |_| work(items),
                |thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
            ));
        }
        all
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_item_is_done_once_and_in_its_place() {
        for (count, threads) in [(0, 4), (1, 4), (FEW + 1, 64), (1000, 1), (1000, 7), (1025, 64)] {
            let items: Vec<_> = (0..count).collect();
            assert_eq!(spread(&items, threads, <[usize]>::to_vec), items);
            assert!(spread(&items, threads, |_| vec![()]).len() <= threads);
        }
    }
}
