//! What the model cannot say of snapshots: which one goes, and when.

use super::*;

async fn snapshot(leases: &Leases, name: &str) -> (LeaseId, bool) {
    tokio::time::advance(Duration::from_secs(2)).await;
    match leases.snapshot(name, &request(), None).await.unwrap() {
        Snapshot::Found(id) => (id, false),
        Snapshot::Missing(lease) => {
            lease.snapshot().await.unwrap();
            (lease.id().clone(), true)
        }
    }
}

#[tokio::test(start_paused = true)]
async fn past_the_limit_only_the_least_recently_used_that_has_no_fork_goes() {
    let leases = Bench::new().builder().with_snapshot_limit(3).build().unwrap();
    let forked = snapshot(&leases, "forked").await.0;
    park(&leases, keyed("k").with_fork_of(forked)).await;
    let mut made = Vec::new();
    for name in ["a", "b", "a", "c", "a", "c", "forked", "b"] {
        made.extend(snapshot(&leases, name).await.1.then_some(name));
    }
    assert_eq!(made, ["a", "b", "c", "b"]);
}

#[tokio::test(start_paused = true)]
async fn each_use_gives_it_another_week() {
    let bench = Bench::new();
    let leases = bench.leases();
    snapshot(&leases, "a").await;
    for _ in 0..2 {
        tokio::time::advance(6 * DAY).await;
        leases.sweep().await.unwrap();
        assert!(!snapshot(&leases, "a").await.1);
    }
    tokio::time::advance(7 * DAY).await;
    leases.sweep().await.unwrap();
    assert!(bench.is_empty().await);
}

#[tokio::test(start_paused = true)]
async fn a_fork_of_one_that_is_gone_is_an_ordinary_sandbox() {
    let leases = Bench::new().leases();
    let id = snapshot(&leases, "a").await.0;
    leases.remove(&id).await.unwrap();
    assert_eq!(leases.acquire(request().with_fork_of(id)).await.unwrap().record().fork_of, None);
}
