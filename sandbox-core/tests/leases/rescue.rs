//! Work that would expire with its sandbox.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::*;

#[derive(Clone, Debug, Default)]
struct Shelf {
    runs: Arc<Mutex<Vec<String>>>,
    is_full: Arc<AtomicBool>,
}

#[async_trait]
impl Saver for Shelf {
    async fn save(&self, lease: &Lease, run: &str) -> Result<()> {
        if self.is_full.load(Relaxed) {
            return Err(Error::new(ErrorKind::Storage, "the shelf is full"));
        }
        self.runs.lock().unwrap().push(run.to_owned());
        lease.clear_unsaved().await
    }
}

async fn with_work(bench: &Bench, request: LeaseRequest) -> (Leases, Shelf) {
    let (leases, shelf) = (bench.leases(), Shelf::default());
    leases.set_saver(shelf.clone());
    let lease = leases.acquire(request).await.unwrap();
    lease.mark_unsaved("r").await.unwrap();
    lease.release().await.unwrap();
    tokio::time::advance(8 * DAY).await;
    (leases, shelf)
}

#[tokio::test(start_paused = true)]
async fn an_expired_sandbox_is_destroyed_only_once_its_work_is_saved() {
    let bench = Bench::new();
    let (leases, shelf) = with_work(&bench, request()).await;
    shelf.is_full.store(true, Relaxed);
    let error = leases.sweep().await.unwrap().swept.remove(0).disposition.unwrap_err();
    assert!(error.to_string().contains("the shelf is full"), "{error}");
    assert_eq!(bench.states().await, [LeaseState::Kept]);

    shelf.is_full.store(false, Relaxed);
    tokio::time::advance(4 * DAY).await;
    bench.once(Call::Wake, Moment::Before, FAIL);
    assert!(!leases.sweep().await.unwrap().is_clean());
    tokio::time::advance(4 * DAY).await;
    assert!(leases.sweep().await.unwrap().is_clean() && bench.is_empty().await);
    assert_eq!(*shelf.runs.lock().unwrap(), ["r"]);
}

#[tokio::test(start_paused = true)]
async fn an_expired_key_is_replaced_only_once_its_work_is_saved() {
    for is_full in [false, true] {
        let (leases, shelf) = with_work(&Bench::new(), keyed("k")).await;
        shelf.is_full.store(is_full, Relaxed);
        let lease = leases.acquire(keyed("k")).await.unwrap();
        assert_eq!(lease.origin() == Origin::Replaced(Replacement::Expired), !is_full);
        assert_eq!(lease.record().unsaved_run.is_some(), is_full);
        assert_eq!(shelf.runs.lock().unwrap().is_empty(), is_full);
    }
}

#[tokio::test(start_paused = true)]
async fn a_dead_holders_work_is_saved_and_stays_inside() {
    let (bench, shelf) = (Bench::new(), Shelf::default());
    bench.abandon(request(), Some("r"));
    let leases = bench.leases();
    leases.set_saver(shelf.clone());
    assert!(leases.sweep().await.unwrap().is_clean());
    assert_eq!(*shelf.runs.lock().unwrap(), ["r"]);
    assert_eq!(bench.states().await, [LeaseState::Kept]);
}

#[tokio::test(start_paused = true)]
async fn expired_work_can_be_resumed_but_not_past_the_callers_own_expiry() {
    let bench = Bench::new();
    let (leases, _) = with_work(&bench, request()).await;
    let id = leases.list(Query::All).await.unwrap().remove(0).id;
    leases.resume(&id, Access::default()).await.unwrap().discard().await.unwrap();

    let (leases, shelf) = with_work(&bench, request().with_expiry(bench.now() + DAY)).await;
    shelf.is_full.store(true, Relaxed);
    assert!(leases.sweep().await.unwrap().is_clean() && bench.is_empty().await);
}

#[tokio::test(start_paused = true)]
async fn work_moves_the_deadline_even_if_the_first_try_fails_but_not_past_the_callers_expiry() {
    let bench = Bench::new();
    let leases = bench.leases();
    for (request, days) in [(request(), 3), (request().with_expiry(bench.now() + DAY), 1)] {
        let (start, lease) = (bench.now(), leases.acquire(request).await.unwrap());
        bench.once(Call::Renew, Moment::Before, FAIL);
        lease.mark_unsaved("r").await.unwrap();
        tokio::time::sleep(Duration::from_secs(31)).await;
        let labels = leases.sandbox_of(&lease.record()).await.unwrap().unwrap().labels;
        let end = sandlease_naming::Ownership::from_labels(&labels).unwrap().expires_at;
        let left = end.duration_since(start).unwrap();
        assert!(left.abs_diff(days * DAY) < DAY / 12, "{left:?}");
    }
}
