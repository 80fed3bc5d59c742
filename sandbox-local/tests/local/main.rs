//! The local provider against real bubblewrap.
#![cfg(target_os = "linux")]
#![allow(clippy::unwrap_used)]

mod durable;
mod limits;
mod mounts;
mod system;
mod workspace;

use std::fs;
use std::io::{Read, Write};
use std::net::{IpAddr, SocketAddr, TcpListener};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::sync::Arc;

use sandlease_sandbox_core::http::Method;
use sandlease_sandbox_core::{
    Access, Command, Ending, ErrorKind, Lease, LeaseRequest, Leases, MemoryStore, Query, Reuse,
    Route, SandboxProvider, Spec, conformance,
};
use sandlease_sandbox_local::{LocalBuilder, LocalProvider};
use tempfile::TempDir;

fn leases_with(change: impl FnOnce(LocalBuilder) -> LocalBuilder) -> (TempDir, Leases) {
    let folder = tempfile::tempdir().unwrap();
    let provider = change(LocalProvider::builder(folder.path())).build().unwrap();
    (folder, Leases::new(Arc::new(provider), Arc::new(MemoryStore::new().unwrap())))
}

async fn lease() -> (TempDir, Lease) {
    let (folder, leases) = leases_with(|builder| builder);
    (folder, leases.acquire(LeaseRequest::default()).await.unwrap())
}

async fn sh(lease: &Lease, script: &str) -> String {
    let captured = lease.output(Command::shell(script)).await.unwrap();
    String::from_utf8(captured.into_stdout().unwrap()).unwrap()
}

/// Gives every name a public address, and dials loopback in its place.
#[derive(Debug)]
struct Loopback;

#[sandlease_sandbox_core::async_trait]
impl sandlease_gate::Network for Loopback {
    async fn resolve(&self, _: &str) -> std::io::Result<Vec<IpAddr>> {
        Ok(vec![[11, 0, 0, 1].into()])
    }

    fn is_own(&self, _: IpAddr) -> bool {
        false
    }

    async fn dial(&self, address: SocketAddr) -> std::io::Result<tokio::net::TcpStream> {
        tokio::net::TcpStream::connect(("127.0.0.1", address.port())).await
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn passes_the_conformance_suite() {
    let (folder, leases) =
        leases_with(|it| it.with_limits(limits::small()).with_network(Arc::new(Loopback)));
    let report =
        conformance::run_with_host(leases.provider().clone(), Spec::default(), "suite.test").await;
    assert!(report.passed() && !report.to_string().contains("skipped"), "{report}");
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
}

#[tokio::test]
async fn destroy_removes_any_tree_and_follows_no_link() {
    let outside = tempfile::tempdir().unwrap();
    fs::write(outside.path().join("file"), "safe").unwrap();
    let (folder, lease) = lease().await;
    let script = r#"ln -s "$1" link; mkdir -p shut/in; touch shut/in/f; chmod 0 shut/in shut ~
        perl -e 'for (1..3000) { mkdir "deep" and chdir "deep" or die }'; chmod 0 ."#;
    let made = lease.output(Command::shell(script).arg(outside.path())).await.unwrap();
    assert_eq!((made.ending, made.stderr), (Ending::Exited(0), Vec::new()));
    lease.release().await.unwrap();
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
    assert!(outside.path().join("file").exists());
}

/// The tests above ran as whoever started them. Started as root, they run again as `nobody`.
#[test]
fn works_for_an_ordinary_user() {
    let folder = tempfile::tempdir().unwrap();
    fs::set_permissions(folder.path(), fs::Permissions::from_mode(0o755)).unwrap();
    let copy = folder.path().join("tests");
    // By `cp`, since a file that this process has open for writing cannot be run.
    let mut cp = std::process::Command::new("cp");
    assert!(cp.arg(std::env::current_exe().unwrap()).arg(&copy).status().unwrap().success());
    let mut tests = std::process::Command::new(copy);
    tests.args(["--skip", "works_for_an_ordinary_user"]).env_clear().current_dir("/");
    if rustix::process::geteuid().is_root() {
        tests.uid(65534).gid(65534);
    }
    let output = tests.output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && report.contains("conformance_suite ... ok"), "{report}");
}

#[tokio::test]
async fn the_root_is_bare_and_read_only() {
    let (_folder, lease) = lease().await;
    let root = sh(&lease, "ls -A / | grep -v -e '^lib' -e 'bin$'").await;
    assert_eq!(root, "dev\netc\nhome\nproc\ntmp\nusr\nvar\nworkspace\n");
    assert_eq!(sh(&lease, "ls -A /home /tmp /var").await, "/home:\nagent\n\n/tmp:\n\n/var:\ntmp\n");
    let writable =
        "for f in /x /usr/x /etc/x /etc/passwd /home/x; do touch $f && echo $f; done; true";
    assert_eq!(sh(&lease, writable).await, "");
    assert_eq!(sh(&lease, "ls /etc/shadow /etc/ssh /etc/ssl/private; true").await, "");
}

#[tokio::test]
async fn commands_get_no_privilege_environment_or_descriptor() {
    let leaked = rustix::fs::open("/", rustix::fs::OFlags::RDONLY, rustix::fs::Mode::empty());
    let (_folder, lease) = lease().await;
    drop(leaked.unwrap());
    assert_eq!(sh(&lease, "id -u; ls /proc/$$/fd").await, "1000\n0\n1\n2\n");
    let names = sh(
        &lease,
        "env | cut -d= -f1 | sort | grep -vix -e _ -e SHLVL -e .*proxy -e .*_OPTS | xargs",
    )
    .await;
    assert_eq!(names, "HOME LANG LOGNAME PATH PWD SHELL USER\n");
    let status = sh(&lease, "grep -E '^(SigBlk|CapEff|CapBnd|NoNewPrivs)' /proc/self/status").await;
    let values: Vec<_> = status.lines().map(|line| line.split('\t').nth(1).unwrap()).collect();
    assert_eq!(values, ["0000000000000000", "0000000000000000", "0000000000000000", "1"]);
    assert_eq!(sh(&lease, "unshare --user true && echo nested; true").await, "");
    // Its own session, with no terminal to push keys into.
    assert_eq!(sh(&lease, "cut -d' ' -f6,7 /proc/self/stat").await, "1 0\n");
}

#[tokio::test]
async fn the_first_process_is_out_of_the_agents_reach() {
    let (_folder, lease) = lease().await;
    let script = "kill -KILL 1; kill -STOP 1; prlimit --pid 1 --nofile=0:0 && echo limited
        for f in environ mem exe fd/0 fd/1; do head -c1 /proc/1/$f && echo $f; done
        gdb -q -batch -p 1 2>&1 | grep -c 'ptrace: Operation not permitted'
        grep CapPrm /proc/1/status";
    assert_eq!(sh(&lease, script).await, "1\nCapPrm:\t0000000000000000\n");
    assert_eq!(sh(&lease, "echo alive").await, "alive\n");
}

#[cfg(target_arch = "x86_64")]
#[tokio::test]
async fn the_filter_denies_its_calls() {
    let (_folder, lease) = lease().await;
    // vsock, io_uring_setup, keyctl, and getpid by its x32 number.
    let calls = "[41,40,1,0], [425,0,0], [250,0,-3,0], [0x40000027]";
    let perl =
        format!("for ({calls}) {{ my ($n, @a) = @$_; $! = 0; syscall($n, @a); print $! + 0 }}");
    assert_eq!(sh(&lease, &format!("perl -e '{perl}'")).await, "1111");
}

#[tokio::test]
async fn the_only_way_out_is_a_route_and_it_ends_with_the_lease() {
    let upstream = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", upstream.local_addr().unwrap());
    let route = Route::new("API", &url).unwrap().with_endpoint(Method::GET, "/ping");
    let server = std::thread::spawn(move || {
        let (mut stream, _) = upstream.accept().unwrap();
        let mut start = [0; 1024];
        assert!(stream.read(&mut start).unwrap() > 0 && start.starts_with(b"GET /ping"));
        stream.write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 4\r\n\r\npong").unwrap();
    });
    let (_folder, leases) = leases_with(|builder| builder);
    let request = LeaseRequest::default().with_reuse(Reuse::Key("k".into()));
    let routed = request.clone().with_access(Access::default().with_route(route));

    let lease = leases.acquire(routed).await.unwrap();
    assert_eq!(sh(&lease, "tail -n +2 /proc/net/route").await, "");
    assert_eq!(sh(&lease, &format!("curl -s {url}/direct; echo $?")).await, "7\n");
    lease.restart().await.unwrap();
    assert_eq!(sh(&lease, "curl -s $API/ping").await, "pong");
    server.join().unwrap();
    lease.release().await.unwrap();

    let lease = leases.acquire(request).await.unwrap();
    assert_eq!(sh(&lease, "echo ${API-none}; tail -n +2 /proc/net/tcp | wc -l").await, "none\n1\n");
}

#[tokio::test]
async fn another_provider_on_the_folder_can_stop_it_with_processes_that_left_their_group() {
    let (folder, lease) = lease().await;
    let marker = format!("sleep 300.{}", std::process::id());
    sh(&lease, &format!("setsid {marker} & until pgrep -x sleep; do :; done")).await;
    let is_alive = || {
        let pgrep = std::process::Command::new("/usr/bin/pgrep").args(["-fx", &marker]).output();
        pgrep.unwrap().status.success()
    };
    assert!(is_alive());
    let running = lease.exec(Command::new("cat")).await.unwrap();

    let other = LocalProvider::builder(folder.path()).build().unwrap();
    assert_eq!(other.wake(lease.sandbox()).await.unwrap_err().kind(), ErrorKind::Busy);
    other.stop(lease.sandbox()).await.unwrap();
    assert!(!is_alive());
    assert_eq!(running.process.wait().await, Ending::Lost);
}

#[test]
fn a_sandbox_outlives_the_thread_that_asked_for_it() {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let (folder, leases) = leases_with(|builder| builder);
    let provider = leases.provider();
    let name = "box".parse().unwrap();
    let new = sandlease_sandbox_core::NewSandbox::new(name, Spec::default(), std::time::UNIX_EPOCH);
    let create = || runtime.block_on(provider.create(&new)).unwrap();
    let sandbox = std::thread::scope(|scope| scope.spawn(create).join().unwrap());
    runtime.block_on(async {
        let sleep = provider.exec(&sandbox, Command::new("sleep").arg("0.2")).await.unwrap();
        assert_eq!(sleep.wait().await, Ending::Exited(0));
        provider.destroy(&sandbox).await.unwrap();
    });
    drop(folder);
}

#[tokio::test]
async fn a_program_from_a_private_folder_shows_alone() {
    let home = tempfile::tempdir().unwrap();
    fs::write(home.path().join("secret"), "").unwrap();
    fs::write(home.path().join("tool"), "#!/bin/sh\nls \"${0%/*}\"").unwrap();
    fs::set_permissions(home.path().join("tool"), fs::Permissions::from_mode(0o755)).unwrap();
    let (_folder, leases) = leases_with(|it| it.with_program("mine", home.path().join("tool")));
    let lease = leases.acquire(LeaseRequest::default()).await.unwrap();
    assert_eq!(sh(&lease, "sh $(command -v mine); ls /tmp").await, "mine\n");
}

#[tokio::test]
async fn a_program_is_found_on_the_path_as_a_shell_finds_it() {
    let (_folder, lease) = lease().await;
    let make = "mkdir -p a/sh b c; touch b/sh; echo 'echo plain' > c/sh; chmod +x c/sh";
    sh(&lease, make).await;
    for (folders, said) in [
        ("/workspace/a:/workspace/b:/usr/bin", "sh\n"),
        ("/workspace/c:/usr/bin", "plain\n"),
        ("c:/usr/bin", "plain\n"),
    ] {
        let command = Command::new("sh").args(["-c", "echo $0"]).env("PATH", folders);
        assert_eq!(lease.output(command).await.unwrap().into_stdout().unwrap(), said.as_bytes());
    }
}

#[tokio::test]
async fn a_failed_start_says_what_to_do_and_leaves_nothing() {
    for (bwrap, remedy) in
        [("/no/bwrap", "apt install bubblewrap"), ("/bin/false", "exit status: 1")]
    {
        let (folder, leases) = leases_with(|builder| builder.with_bwrap(bwrap));
        let error = leases.acquire(LeaseRequest::default()).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Setup);
        assert!(error.to_string().contains(remedy), "{error}");
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
        assert_eq!(leases.list(Query::All).await.unwrap(), []);
    }
}

#[tokio::test]
async fn a_hundred_commands_run_at_once() {
    let (_folder, lease) = lease().await;
    let mut running = Vec::new();
    for _ in 0..100 {
        running.push(lease.exec(Command::new("cat")).await.unwrap());
    }
    for (index, execution) in running.into_iter().enumerate() {
        let captured = execution.capture(index.to_string()).await.unwrap();
        assert_eq!(captured.into_stdout().unwrap(), index.to_string().as_bytes());
    }
}

#[tokio::test]
async fn a_hundred_leases_are_held_at_once() {
    let (folder, leases) = leases_with(|builder| builder);
    let mut held = Vec::new();
    for index in 0..100 {
        let lease = leases.acquire(LeaseRequest::default()).await.unwrap();
        lease.upload("/tmp/mine", index.to_string()).await.unwrap();
        held.push(lease);
    }
    for (index, lease) in held.into_iter().enumerate() {
        assert_eq!(sh(&lease, "cat /tmp/mine").await, index.to_string());
        lease.release().await.unwrap();
    }
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
}

#[tokio::test]
async fn tmp_survives_a_restart_even_if_it_was_locked() {
    let (_folder, lease) = lease().await;
    sh(&lease, "echo work > /tmp/mine; chmod 0 /tmp").await;
    lease.restart().await.unwrap();
    assert_eq!(sh(&lease, "cat /tmp/mine").await, "work\n");
}
