//! That every sandbox comes to an end.

use sandlease_naming::Ownership;
use tokio::time::{advance, sleep};

use super::*;

const MINUTE: Duration = Duration::from_secs(60);

fn dispositions(sweep: Sweep) -> Vec<Disposition> {
    let mut dispositions: Vec<_> =
        sweep.swept.into_iter().map(|swept| swept.disposition.unwrap()).collect();
    dispositions.sort_by_key(|disposition| *disposition as u8);
    dispositions
}

#[tokio::test(start_paused = true)]
async fn a_held_sandboxs_deadline_stays_ahead_even_if_renewals_fail() {
    let bench = Bench::new();
    let _lease = bench.leases().acquire(request()).await.unwrap();
    (0..5).for_each(|_| bench.once(Call::Renew, Moment::Before, FAIL));
    for _ in 0..30 {
        sleep(10 * MINUTE).await;
        let label = Ownership::from_labels(&bench.sandboxes().await[0].labels).unwrap().expires_at;
        assert!((30 * MINUTE..=61 * MINUTE).contains(&label.duration_since(bench.now()).unwrap()));
    }
}

#[tokio::test(start_paused = true)]
async fn a_callers_expiry_is_met_before_its_time_even_while_a_renewal_hangs() {
    let bench = Bench::new();
    let lease =
        bench.leases().acquire(keyed("k").with_expiry(bench.now() + 120 * MINUTE)).await.unwrap();
    bench.once(Call::Renew, Moment::Before, Fault::Delay(DAY));
    sleep(119 * MINUTE).await;
    assert_eq!(bench.states().await, [LeaseState::Held]);
    sleep(Duration::from_secs(59)).await;
    assert!(bench.is_empty().await);
    assert_eq!(lease.exec(Command::new("true")).await.unwrap_err().kind(), ErrorKind::NotRunning);
    assert_eq!(lease.release().await.unwrap(), Disposition::Destroyed);
}

#[tokio::test(start_paused = true)]
async fn a_failed_start_or_a_lost_reply_leaves_nothing() {
    let bench = Bench::new();
    for (call, moment) in [
        (Call::Create, Moment::Before),
        (Call::Create, Moment::After),
        (Call::SetEgress, Moment::Before),
    ] {
        bench.once(call, moment, FAIL);
        assert!(bench.leases().acquire(keyed("k")).await.is_err());
        assert!(bench.is_empty().await, "{call:?} {moment:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_cancelled_acquire_and_a_dropped_lease_leave_nothing() {
    let bench = Bench::new();
    bench.once(Call::Create, Moment::After, Fault::Delay(MINUTE));
    assert!(tokio::time::timeout(MINUTE / 2, bench.leases().acquire(request())).await.is_err());
    assert_eq!(
        (bench.sandboxes().await.len(), bench.states().await),
        (1, vec![LeaseState::Creating])
    );
    drop(bench.leases().acquire(request()).await.unwrap());
    sleep(MINUTE).await;
    assert!(bench.is_empty().await);
}

#[tokio::test(start_paused = true)]
async fn an_unconfirmed_deletion_stays_on_record_until_a_sweep_confirms_it() {
    let bench = Bench::new();
    let lease = bench.leases().acquire(request()).await.unwrap();
    (0..2).for_each(|_| bench.once(Call::Destroy, Moment::Before, FAIL));
    assert!(lease.release().await.is_err());
    assert!(!bench.leases().sweep().await.unwrap().is_clean());
    assert_eq!(bench.states().await, [LeaseState::Destroying]);
    assert_eq!(dispositions(bench.leases().sweep().await.unwrap()), [Disposition::Destroyed]);
    assert!(bench.is_empty().await);
}

#[tokio::test(start_paused = true)]
async fn a_sweep_settles_dead_holders_as_planned_and_never_a_quiet_one() {
    let bench = Bench::new();
    let leases = bench.leases();
    let _quiet = leases.acquire(request()).await.unwrap();
    bench.abandon(keyed("k"), None);
    bench.abandon(request(), Some("killed"));
    bench.abandon(request(), None);

    let all = [Disposition::Parked, Disposition::Kept, Disposition::Destroyed];
    assert_eq!(dispositions(leases.plan_sweep().await.unwrap()), all);
    assert_eq!(bench.states().await, [LeaseState::Held; 4]);
    assert_eq!(dispositions(leases.sweep().await.unwrap()), all);
    for (days, destroyed) in [(2, 0), (1, 1), (3, 0), (1, 1), (100, 0)] {
        advance(days * DAY).await;
        assert_eq!(
            dispositions(leases.sweep().await.unwrap()),
            vec![Disposition::Destroyed; destroyed]
        );
    }
    assert_eq!(bench.states().await, [LeaseState::Held]);
}

#[tokio::test(start_paused = true)]
async fn ordinary_use_sweeps_now_and_then() {
    let bench = Bench::new();
    let leases = bench.builder().with_sweep_interval(Some(10 * MINUTE)).build().unwrap();
    for (minutes, left) in [(0, 0), (9, 1), (1, 0)] {
        advance(minutes * MINUTE).await;
        bench.abandon(request(), None);
        leases.acquire(request()).await.unwrap().release().await.unwrap();
        assert_eq!(bench.sandboxes().await.len(), left);
    }
}

#[tokio::test(start_paused = true)]
async fn an_owner_whose_store_was_lost_sweeps_by_the_expiry_label() {
    let bench = Bench::new();
    park(&bench.builder().with_owner("ci").build().unwrap(), keyed("k")).await;
    let lost = Bench { store: Arc::new(MemoryStore::new().unwrap()), ..bench.clone() };
    let same_owner = lost.builder().with_owner("ci").build().unwrap();
    assert_eq!(dispositions(same_owner.sweep().await.unwrap()), []);
    advance(8 * DAY).await;
    assert_eq!(dispositions(lost.leases().sweep().await.unwrap()), []);
    assert_eq!(dispositions(same_owner.sweep().await.unwrap()), [Disposition::Destroyed]);
    assert!(lost.is_empty().await);
}

#[tokio::test(start_paused = true)]
async fn only_its_own_place_can_confirm_a_deletion() {
    let bench = Bench::new();
    bench.abandon(request(), None);
    let id = bench.leases().list(Query::All).await.unwrap().remove(0).id;
    let moved = Box::new(|record: &mut LeaseRecord| record.place.location = "far".into());
    bench.store.update(&id, moved).await.unwrap();
    let sweep = bench.leases().sweep().await.unwrap();
    assert_eq!((sweep.swept.len(), sweep.elsewhere.len()), (0, 1));
    assert!(bench.leases().remove(&id).await.unwrap_err().to_string().contains("far"));
    assert_eq!(bench.states().await, [LeaseState::Held]);
}

#[tokio::test(start_paused = true)]
async fn ending_an_agent_removes_its_sandboxes_held_or_not() {
    let bench = Bench::new();
    let leases = bench.leases();
    let of = |agent| Identity::default().with_agent(agent);
    let held = leases.acquire(keyed("held").with_identity(of("a"))).await.unwrap();
    park(&leases, keyed("parked").with_identity(of("a"))).await;
    let (other, _) = park(&leases, keyed("other").with_identity(of("b"))).await;
    assert_eq!(leases.remove(held.id()).await.unwrap_err().kind(), ErrorKind::Busy);

    assert_eq!(bench.leases().end_agent(None, "a").await.unwrap().len(), 2);
    assert_eq!(bench.sandboxes().await.into_iter().map(|it| it.id).collect::<Vec<_>>(), [other.id]);
    assert_eq!(held.release().await.unwrap(), Disposition::Destroyed);
    assert_eq!(bench.states().await, [LeaseState::Parked]);
}

#[tokio::test]
async fn a_probe_passes_only_if_every_step_does() {
    let bench = Bench::new();
    bench.leases().probe(request().spec).await.unwrap();
    bench.once(Call::Exec, Moment::Before, FAIL);
    assert!(bench.leases().probe(request().spec).await.is_err());
    assert!(bench.is_empty().await);

    bench.once(Call::Destroy, Moment::Before, FAIL);
    assert!(bench.leases().probe(request().spec).await.is_err());
    let record = bench.leases().list(Query::All).await.unwrap().remove(0);
    assert!(record.expires_at <= bench.now() + 15 * MINUTE);
}

#[tokio::test(start_paused = true)]
async fn a_create_that_got_no_answer_stays_on_record_while_it_may_still_land() {
    let provider = MemoryProvider::new().with_capabilities(|it| it.create_lag = 5 * MINUTE);
    let bench = Bench { provider: Arc::new(provider), ..Bench::new() };
    bench.once(Call::Create, Moment::Before, Fault::Refuse(ErrorKind::Unavailable));
    bench.once(Call::Create, Moment::Before, FAIL);
    for states in [&[][..], &[LeaseState::Destroying]] {
        assert!(bench.leases().acquire(request()).await.is_err());
        assert_eq!(bench.states().await, states);
    }
    assert!(!bench.leases().sweep().await.unwrap().is_clean());
    advance(5 * MINUTE).await;
    assert_eq!(dispositions(bench.leases().sweep().await.unwrap()), [Disposition::Destroyed]);
}
