//! What the provider adds to the contract: no leaked machine, no open network, no lost output.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use sandlease_boxd_client::{
    BoxdProvider, Client, CreateMachine, Egress, Labels, MachineInfo, State,
};
use sandlease_peers::{Boxd, CuttingProxy, Mode, When};
use sandlease_sandbox_core::{
    Access, Captured, Command, Disposition, Ending, ErrorKind, LeaseRequest, Leases, MemoryStore,
    NewSandbox, Origin, Persistence, Replacement, Reuse, Sandbox, SandboxProvider, Spec,
};
use serde_json::json;

use crate::{
    FAILED_PRECONDITION, PERMISSION_DENIED, RESOURCE_EXHAUSTED, TIMEOUT, UNAVAILABLE, calls,
    connect, ready, runs, until,
};

const NOT_FOUND: i32 = 5;
const TTL: Duration = Duration::from_secs(900);
const BACKGROUND: &str = "sleep 303 > /dev/null 2>&1 &";

async fn run(provider: &BoxdProvider, sandbox: &Sandbox, command: Command) -> Captured {
    provider.exec(sandbox, command).await.unwrap().capture("").await.unwrap()
}

async fn read(provider: &BoxdProvider, sandbox: &Sandbox, path: &str) -> Vec<u8> {
    run(provider, sandbox, Command::new("cat").arg(path)).await.into_stdout().unwrap()
}

fn provide(server: &Boxd) -> BoxdProvider {
    BoxdProvider::new(connect(server))
}

fn new(name: &str) -> NewSandbox {
    let name = name.to_owned().try_into().unwrap();
    let mut new = NewSandbox::new(name, Spec::default(), SystemTime::now() + TTL);
    new.labels.insert("owner".to_owned(), "us".to_owned());
    new
}

async fn info(server: &Boxd, name: &str) -> MachineInfo {
    connect(server).machine(name).get().await.unwrap()
}

#[tokio::test]
async fn a_machine_is_confined_and_timed_from_the_create_call_on() {
    let server = Boxd::start(Mode::Current);
    let (provider, mut new) = (provide(&server), new("born"));
    new.spec = Spec::default().with_cpus(4);
    let sandbox = provider.create(&new).await.unwrap();
    let sent = &calls(&server, "CreateVm")[0]["request"];
    let spec = json!({
        "version": 1, "size": "4x16", "labels": new.labels, "isolated": true, "egress": ["none"],
    });
    assert_eq!(sent["spec"], spec);
    let config = json!({ "srf": { "auto_suspend_timeout_secs": 0 }, "network": { "ssh": false } });
    assert_eq!(sent["config"], config);
    assert!(sent["delete_after_secs"].is_string());
    let seen = info(&server, "born").await;
    assert_eq!((seen.auto_suspend, seen.auto_hibernate), (None, None));
    assert!(seen.delete_at.is_some_and(|at| at <= new.deadline));

    let rules = ["b.example:8443", "*.a.example", "b.example"].map(|rule| rule.parse().unwrap());
    let open = rules.into_iter().fold(Access::default(), Access::with_host);
    let hosts = Egress::Only(vec!["*.a.example".to_owned(), "b.example".to_owned()]);
    for (access, egress) in [(open, hosts), (Access::default(), Egress::Blocked)] {
        provider.set_egress(&sandbox, &access).await.unwrap();
        assert_eq!(info(&server, "born").await.egress, egress);
    }

    let magic = Access::default().with_host("none".parse().unwrap());
    let refused = provider.set_egress(&sandbox, &magic).await;
    assert_eq!(refused.unwrap_err().kind(), ErrorKind::Unsupported);

    // A deadline in the past must not become the 0 that clears the timer.
    let _ = provider.renew(&sandbox, &new.labels, SystemTime::UNIX_EPOCH).await;
    assert_eq!(
        calls(&server, "SetDeleteAfter").pop().unwrap()["request"]["delete_after_secs"],
        "1"
    );
}

#[tokio::test]
async fn a_caller_that_dies_after_create_leaves_a_machine_that_deletes_itself() {
    let server = Boxd::start(Mode::Current);
    let (provider, new) = (provide(&server), new("orphan"));
    tokio::select! {
        biased;
        () = until("the create", async || !server.machine_names().is_empty()) => {}
        made = provider.create(&new) => drop(made.unwrap()),
    }
    drop(provider);
    assert_eq!(server.machine_names(), ["orphan"]);
    server.skip_ahead(TTL);
    until("the deletion", async || server.machine_names().is_empty()).await;
    assert!(calls(&server, "DestroyVm").is_empty());
}

#[tokio::test]
async fn a_lost_create_reply_never_makes_two() {
    for mode in [Mode::Current, Mode::Old] {
        let server = Boxd::start(mode);
        let provider = provide(&server);
        for (name, when) in [("lost-reply", When::After), ("lost-request", When::Before)] {
            server.fail_next("CreateVm", when, UNAVAILABLE);
            provider.create(&new(name)).await.unwrap();
            assert!(info(&server, name).await.delete_at.is_some());
        }
        assert_eq!(server.machine_names(), ["lost-reply", "lost-request"]);
        assert_eq!(calls(&server, "CreateVm").len(), 3);
    }
}

#[tokio::test]
async fn a_refused_or_failed_create_leaves_nothing() {
    let server = Boxd::start(Mode::Current);
    let provider = provide(&server);
    let refusal = async |change: fn(&mut NewSandbox)| {
        let mut new = new("refused");
        change(&mut new);
        let kind = provider.create(&new).await.unwrap_err().kind();
        assert_eq!(server.machine_names(), [""; 0]);
        kind
    };
    let invalid = ErrorKind::InvalidInput;
    assert_eq!(refusal(|new| new.deadline = SystemTime::now()).await, invalid);
    assert_eq!(refusal(|new| new.spec = Spec::default().with_image("absent")).await, invalid);
    assert_eq!(
        refusal(|new| new.spec = Spec::default().with_image("s").with_cpus(2)).await,
        invalid
    );
    server.fail_next("CreateVm", When::Before, RESOURCE_EXHAUSTED);
    let limited = provider.create(&new("limited")).await.unwrap_err();
    assert_eq!((limited.kind(), limited.may_have_made()), (ErrorKind::Unavailable, false));
    let source = std::error::Error::source(&limited).unwrap();
    let source: &sandlease_boxd_client::Error = source.downcast_ref().unwrap();
    assert_eq!(source.kind(), sandlease_boxd_client::ErrorKind::RateLimited);
    assert!(!limited.to_string().contains(&source.to_string()));
    server.fail_next("SetAutoHibernateTimeout", When::Before, PERMISSION_DENIED);
    assert_eq!(refusal(|_| {}).await, ErrorKind::Denied);
}

#[tokio::test]
async fn a_restore_has_the_files_but_not_the_labels_or_the_open_network() {
    let server = Boxd::start(Mode::Current);
    let client = connect(&server);
    let source = ready(&client, "source").await;
    source.set_labels(&Labels::from([("theirs".to_owned(), "1".to_owned())])).await.unwrap();
    source.write_file("/home/boxd/tool", b"kept", None).await.unwrap();
    server.join("source", "office");
    let version = source.save_snapshot("golden").await.unwrap();
    client.wait_for_snapshot("golden", version, TIMEOUT).await.unwrap();

    let (provider, mut new) = (provide(&server), new("restored"));
    new.spec = Spec::default().with_image("golden");
    let sandbox = provider.create(&new).await.unwrap();
    let sent = &calls(&server, "CreateVmFromSnapshot")[0]["request"];
    assert_eq!(sent["spec"]["egress"], json!(["none"]));
    assert_eq!(server.networks("restored"), [""; 0]);
    let seen = info(&server, "restored").await;
    assert_eq!((seen.labels, seen.isolated, seen.delete_at.is_some()), (new.labels, true, true));
    assert_eq!(read(&provider, &sandbox, "/home/boxd/tool").await, b"kept");
}

#[tokio::test]
async fn wake_works_from_every_state_and_says_what_survived() {
    use Persistence::{Files, Processes};
    let server = Boxd::start(Mode::Current);
    let provider = provide(&server);
    let sandbox = provider.create(&new("states")).await.unwrap();
    for (states, conflict, survived) in [
        (&["running"][..], None, Processes),
        (&["migrating"], None, Processes),
        (&["suspended"], None, Processes),
        (&["standby"], Some(("ResumeVm", When::After)), Processes),
        (&["hibernated"], Some(("WakeVm", When::After)), Processes),
        (&["stopped"], Some(("StartVm", When::Before)), Files),
        (&["stopping"], None, Files),
        (&["stopped", "pending"], None, Files),
        (&["stopped", "running"], None, Files),
    ] {
        run(&provider, &sandbox, Command::shell(BACKGROUND)).await;
        provider.park(&sandbox).await.unwrap();
        states.iter().for_each(|state| server.set_state("states", state));
        if let Some((method, when)) = conflict {
            server.fail_next(method, when, FAILED_PRECONDITION);
        }
        assert_eq!(provider.wake(&sandbox).await.unwrap(), survived, "{states:?}");
        assert_eq!(runs(&server, "states", "sleep 303"), survived == Processes, "{states:?}");
        let seen = info(&server, "states").await;
        assert_eq!((seen.auto_suspend, seen.auto_hibernate), (None, None));
    }
    server.set_state("states", "failed");
    assert_eq!(provider.wake(&sandbox).await.unwrap_err().kind(), ErrorKind::NotRunning);
}

#[tokio::test]
async fn park_waits_for_a_starting_machine_and_stop_works_on_a_sleeping_one() {
    let server = Boxd::start(Mode::Current);
    let provider = provide(&server);
    let sandbox = provider.create(&new("parked")).await.unwrap();
    server.set_state("parked", "starting");
    (0..4).for_each(|_| server.fail_next("SuspendVm", When::Before, UNAVAILABLE));
    provider.park(&sandbox).await.unwrap();
    let asleep = provider.exec(&sandbox, Command::new("true")).await.unwrap_err();
    assert_eq!(asleep.kind(), ErrorKind::NotRunning);
    assert_eq!(info(&server, "parked").await.state, State::Suspended);

    for state in ["suspended", "hibernated", "starting"] {
        server.set_state("parked", state);
        provider.stop(&sandbox).await.unwrap();
        assert_eq!(server.processes("parked"), [""; 0], "{state}");
    }
}

#[tokio::test]
async fn reuse_renews_checks_the_owner_and_replaces_a_failed_machine() {
    let server = Boxd::start(Mode::Current);
    let leases = Leases::new(Arc::new(provide(&server)), Arc::new(MemoryStore::new().unwrap()));
    let acquire = async |turn: &str| {
        let request = LeaseRequest::default().with_reuse(Reuse::Key("k".into()));
        leases.acquire(request.with_label("turn", turn)).await.unwrap()
    };
    let lease = acquire("1").await;
    let name = lease.sandbox().name.to_string();
    assert_eq!(lease.release().await.unwrap(), Disposition::Parked);
    let parked_until = info(&server, &name).await.delete_at.unwrap();

    let lease = acquire("2").await;
    assert_eq!(lease.origin(), Origin::Reused(Persistence::Processes));
    let seen = info(&server, &name).await;
    assert!(seen.labels["turn"] == "2" && seen.delete_at.unwrap() < parked_until);
    lease.release().await.unwrap();

    server.set_state(&name, "failed");
    let lease = acquire("3").await;
    assert_eq!(lease.origin(), Origin::Replaced(Replacement::Failed));
    let name = lease.sandbox().name.to_string();
    assert_eq!(server.machine_names(), [name.as_str()]);
    lease.release().await.unwrap();

    server.set_state(&name, "missing");
    connect(&server).create(&CreateMachine::new(&name)).await.unwrap();
    let lease = acquire("4").await;
    assert_eq!(lease.origin(), Origin::Replaced(Replacement::Vanished));
    assert!(info(&server, &name).await.labels.is_empty());
    lease.release().await.unwrap();
}

#[tokio::test]
async fn no_secret_is_in_a_request_and_a_timeout_keeps_the_output() {
    let server = Boxd::start(Mode::Current);
    let provider = provide(&server);
    let sandbox = provider.create(&new("secret")).await.unwrap();
    let command = Command::shell(r#"printf '%s %s \377' "$TOKEN" "$1"; sleep 304"#);
    let command = command.env("TOKEN", "hunter2").arg("hunter3").timeout(Duration::from_secs(2));
    let output = run(&provider, &sandbox, command).await;
    assert_eq!(
        (output.ending, &output.stdout[..]),
        (Ending::TimedOut, &b"hunter2 hunter3 \xff"[..])
    );
    for call in server.journal() {
        let request = call["request"].to_string();
        assert!(!request.contains("hunter") && !request.contains(server.key()), "{request}");
    }
}

#[tokio::test]
async fn a_cut_connection_loses_no_output() {
    let server = Boxd::shared();
    let proxy = CuttingProxy::to(server.url());
    let client = Client::builder(server.key().into()).with_url(proxy.url()).build().unwrap();
    let provider = BoxdProvider::new(client);
    let sandbox = provider.create(&new("cut")).await.unwrap();
    let execution = provider.exec(&sandbox, Command::shell("cat; exit 3")).await.unwrap();
    proxy.cut_every(700_000);
    let input: Vec<_> = (0..3_000_000_u32).map(|n| (n % 251) as u8).collect();
    let output = execution.capture(input.clone()).await.unwrap();
    assert_eq!(output.ending, Ending::Exited(3));
    assert!(output.stdout == input && proxy.cuts() >= 3);
}

#[tokio::test]
async fn a_young_machine_that_is_not_found_is_waited_for() {
    let server = Boxd::start(Mode::Current);
    server.hide_young_machines(Duration::from_secs(2));
    let provider = provide(&server);
    let sandbox = provider.create(&new("young")).await.unwrap();
    server.fail_next("GetVm", When::Before, NOT_FOUND);
    assert!(provider.inspect(&sandbox.name).await.unwrap().is_some());
    provider.destroy(&sandbox).await.unwrap();

    // One that fails before it can be seen is deleted all the same.
    server.fail_next("GetVm", When::Before, NOT_FOUND);
    server.fail_next("GetVm", When::Before, PERMISSION_DENIED);
    provider.create(&new("unseen")).await.unwrap_err();
    until("no machine", async || server.machine_names().is_empty()).await;
}

#[tokio::test]
async fn the_last_edits_outlast_a_stop() {
    let provider = provide(Boxd::shared());
    let sandbox = provider.create(&new("flushed")).await.unwrap();
    run(&provider, &sandbox, Command::shell("echo last > edit")).await;
    provider.stop(&sandbox).await.unwrap();
    provider.wake(&sandbox).await.unwrap();
    assert_eq!(read(&provider, &sandbox, "edit").await, b"last\n");
}

#[tokio::test]
async fn an_alarm_ends_the_processes_unless_it_is_moved_or_taken_back() {
    let server = Boxd::start(Mode::Current);
    let (provider, new) = (provide(&server), new("alarmed"));
    let sandbox = provider.create(&new).await.unwrap();
    run(&provider, &sandbox, Command::shell(BACKGROUND)).await;
    let stop_in = async |seconds| {
        let stop_at = SystemTime::now() + Duration::from_secs(seconds);
        provider.renew_keeping(&sandbox, &new.labels, stop_at, new.deadline).await.unwrap();
    };
    let alarms = || server.processes("alarmed").iter().filter(|it| it.contains("-alarm")).count();
    stop_in(500).await;
    stop_in(600).await;
    until("one alarm", async || alarms() == 1).await;
    provider.renew(&sandbox, &new.labels, new.deadline).await.unwrap();
    until("no alarm", async || alarms() == 0).await;
    assert_eq!(info(&server, "alarmed").await.auto_suspend, None);
    assert!(runs(&server, "alarmed", "sleep 303"));

    stop_in(1).await;
    until("the alarm", async || !runs(&server, "alarmed", "sleep 303")).await;
    server.skip_ahead(TTL / 2);
    assert_eq!(info(&server, "alarmed").await.state, State::Suspended);
    // A holder that only slept needs no wake.
    let output = run(&provide(&server), &sandbox, Command::new("true")).await;
    assert_eq!(output.ending, Ending::Exited(0));
}
