//! The calls and failures that the lifecycle in `sdk` leaves out.

use std::time::Duration;

use sandlease_boxd_client::{
    Client, CreateMachine, Egress, ErrorKind, Exec, Labels, Result, State,
};
use sandlease_peers::{Boxd, Mode, When};

use crate::{TIMEOUT, UNAVAILABLE, calls, connect, ready};

fn kind<T>(result: Result<T>) -> Option<ErrorKind> {
    result.err().map(|error| error.kind())
}

#[tokio::test]
async fn files_go_in_and_come_out() {
    let large: Vec<_> = (0..5_000_000_u32).map(|n| (n % 251) as u8).collect();
    let client = connect(Boxd::shared());
    let machine = ready(&client, "files").await;
    for content in [&large[..], b""] {
        machine.write_file("/tmp/a b/it's", content, None).await.unwrap();
        assert!(machine.read_file("/tmp/a b/it's").await.unwrap() == content);
    }
    machine.write_file("/tmp/a b/private", b"key", Some(0o600)).await.unwrap();
    let stat = Exec::new(["stat", "-c", "%a %s", "/tmp/a b/private"]);
    assert_eq!(machine.output(&stat, b"").await.unwrap().stdout, b"600 3\n");

    let missing = machine.read_file("/tmp/a b/absent").await.unwrap_err();
    assert_eq!((missing.kind(), missing.reason()), (ErrorKind::File, Some("not_found")));
    let nowhere = client.machine("absent").read_file("/tmp/a").await;
    assert_eq!(kind(nowhere), Some(ErrorKind::NotFound));
}

#[tokio::test]
async fn a_machine_with_an_outdated_agent_says_how_to_update_it() {
    let server = Boxd::start(Mode::Old);
    let error = ready(&connect(&server), "old").await.read_file("/tmp/a").await.unwrap_err();
    assert!(error.kind() == ErrorKind::Unsupported && error.to_string().contains("reboot"));
}

#[tokio::test]
async fn an_old_server_still_gets_the_timer_and_gives_filtered_lists() {
    let server = Boxd::start(Mode::Old);
    let client = connect(&server);
    let labels = Labels::from([("app".to_owned(), "a".to_owned())]);
    let new = CreateMachine::new("timed").with_labels(labels).with_delete_after(TIMEOUT);
    assert!(client.create(&new).await.unwrap().delete_at.is_some());
    client.create(&CreateMachine::new("other")).await.unwrap();
    let app = |value: &str| Labels::from([("app".to_owned(), value.to_owned())]);
    for (labels, count) in [(Labels::new(), 2), (app("a"), 1), (app("b"), 0)] {
        assert_eq!(client.machines(&labels).await.unwrap().len(), count);
    }
}

#[tokio::test]
async fn settings_and_snapshots_read_back() {
    let client = connect(Boxd::shared());
    let machine = ready(&client, "settings").await;
    let labels = Labels::from([("only".to_owned(), "this".to_owned())]);
    machine.set_labels(&labels).await.unwrap();
    machine.set_auto_suspend(Some(TIMEOUT)).await.unwrap();
    machine.set_delete_after(None).await.unwrap();
    machine.set_egress(&Egress::Only(Vec::new())).await.unwrap();
    machine.reboot().await.unwrap();
    let info = machine.wait_until_ready(TIMEOUT).await.unwrap();
    assert_eq!((info.labels, info.egress), (labels, Egress::Blocked));
    assert_eq!((info.auto_suspend, info.delete_at), (Some(TIMEOUT), None));
    assert_eq!(kind(machine.resume().await), Some(ErrorKind::Conflict));

    for version in 1..=2 {
        assert_eq!(machine.save_snapshot("twice").await.unwrap(), version);
        let saved = client.wait_for_snapshot("twice", version, TIMEOUT).await.unwrap();
        assert_eq!(saved.version, version);
    }
    assert!(client.snapshots().await.unwrap().iter().any(|it| it.name == "twice"));
    assert_eq!(kind(client.snapshot("absent").await), Some(ErrorKind::NotFound));
}

#[tokio::test]
async fn waiting_outlasts_a_stale_stopped_and_ends_at_a_failure() {
    let server = Boxd::shared();
    let machine = ready(&connect(server), "waiting").await;
    server.set_state("waiting", "stopped");
    let late = machine.wait_until_ready(Duration::from_millis(200)).await;
    assert_eq!(kind(late), Some(ErrorKind::TimedOut));
    let (ready, started) = tokio::join!(machine.wait_until_ready(TIMEOUT), machine.start());
    assert_eq!((ready.unwrap().state, kind(started)), (State::Running, None));
    server.set_state("waiting", "failed");
    assert_eq!(kind(machine.wait_until_ready(TIMEOUT).await), Some(ErrorKind::Failed));
}

#[tokio::test]
async fn a_region_has_its_own_machines_and_the_account_stays_at_home() {
    let home = connect(Boxd::shared());
    assert_eq!(home.regions().await.unwrap().iter().filter(|region| region.home).count(), 1);
    let nyc = home.in_region("nyc").await.unwrap();
    assert_eq!(nyc.create(&CreateMachine::new("abroad")).await.unwrap().region, "nyc");
    assert_eq!(kind(home.machine("abroad").get().await), Some(ErrorKind::NotFound));
    assert_eq!(nyc.whoami().await.unwrap().id, "user-1");
    assert_eq!(kind(home.in_region("moon").await), Some(ErrorKind::NotFound));
}

#[tokio::test]
async fn reads_are_repeated_and_creates_are_not() {
    let server = Boxd::start(Mode::Current);
    let (client, new) = (connect(&server), CreateMachine::new("once"));
    server.fail_next("CreateVm", When::After, UNAVAILABLE);
    assert_eq!(kind(client.create(&new).await), Some(ErrorKind::Unavailable));
    assert_eq!(calls(&server, "CreateVm").len(), 1);
    server.fail_next("GetVm", When::Before, UNAVAILABLE);
    assert_eq!(client.machine("once").get().await.unwrap().name, "once");
    assert_eq!(kind(client.create(&new).await), Some(ErrorKind::AlreadyExists));
}

#[tokio::test]
async fn a_silent_server_is_a_timeout_and_bad_input_is_never_sent() {
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let builder = Client::builder("k".into()).with_url(silent.local_addr().unwrap().to_string());
    let client = builder.with_timeout(Duration::from_millis(100)).build().unwrap();
    assert_eq!(kind(client.whoami().await), Some(ErrorKind::TimedOut));

    let (new, invalid) = (|| CreateMachine::new("a"), Some(ErrorKind::InvalidInput));
    for request in [
        CreateMachine::new("Upper"),
        new().with_vcpu(3),
        new().with_vcpu(2).with_snapshot("s"),
        new().with_delete_after(Duration::from_millis(999)),
        new().with_egress(Egress::Only(vec![String::new()])),
        new().with_labels(Labels::from([("boxd/x".to_owned(), String::new())])),
    ] {
        assert_eq!(kind(client.create(&request).await), invalid, "{request:?}");
    }
    let machine = client.machine("a");
    assert_eq!(kind(client.machine("").delete().await), invalid);
    assert_eq!(kind(machine.set_delete_after(Some(Duration::ZERO)).await), invalid);
    assert_eq!(kind(machine.read_file("relative").await), invalid);
    for exec in [Exec::new([""; 0]), Exec::shell("\0"), Exec::shell("x".repeat(200_000))] {
        assert_eq!(kind(machine.exec(&exec).await), invalid);
    }
}
