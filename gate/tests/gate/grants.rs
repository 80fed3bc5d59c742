//! Requests, grants and the audit log, behind a real proxy.

use std::sync::{Arc, Mutex};

use sandlease_gate::AuditAction::*;
use sandlease_gate::{Gatekeeper, Reach, Scope};
use sandlease_sandbox_core::approvals::*;
use sandlease_sandbox_core::*;

use super::proxy::Rig;
use super::*;

const HOUR: Duration = Duration::from_secs(3600);
const PENDING: &str = "403 sandlease approval_pending";

/// Stands in for the local provider: it hands over the access that it would give to its gate.
#[derive(Debug)]
struct Spy(MemoryProvider, Mutex<Access>);

#[async_trait]
impl SandboxProvider for Spy {
    fn capabilities(&self) -> &Capabilities {
        self.0.capabilities()
    }
    async fn create(&self, new: &NewSandbox) -> Result<Sandbox> {
        self.0.create(new).await
    }
    async fn inspect(&self, name: &SandboxName) -> Result<Option<Sandbox>> {
        self.0.inspect(name).await
    }
    async fn list(&self, labels: &Labels) -> Result<Vec<Sandbox>> {
        self.0.list(labels).await
    }
    async fn set_egress(&self, _: &Sandbox, access: &Access) -> Result<()> {
        *self.1.lock().unwrap() = access.clone();
        Ok(())
    }
    async fn exec(&self, sandbox: &Sandbox, command: Command) -> Result<Execution> {
        self.0.exec(sandbox, command).await
    }
    async fn stop(&self, sandbox: &Sandbox) -> Result<()> {
        self.0.stop(sandbox).await
    }
    async fn destroy(&self, sandbox: &Sandbox) -> Result<()> {
        self.0.destroy(sandbox).await
    }
}

struct Office {
    spy: Arc<Spy>,
    keeper: Gatekeeper,
    leases: Leases,
}

impl Office {
    fn new() -> Self {
        let provider =
            MemoryProvider::new().with_capabilities(|it| (it.asks, it.egress_rules) = (true, true));
        let (spy, store) =
            (Arc::new(Spy(provider, Mutex::default())), Arc::new(MemoryStore::new().unwrap()));
        let keeper = Gatekeeper::new(spy.clone(), store.clone());
        let leases = Leases::builder(spy.clone(), store).with_egress_hook(keeper.clone());
        Self { spy, leases: leases.build().unwrap(), keeper }
    }

    async fn hold(&self, run: &str, key: &str, access: Access) -> (Lease, Rig) {
        let request =
            LeaseRequest::default().with_spec(Spec::default().unconfined()).with_access(access);
        let request = request
            .with_identity(Identity::default().with_run(run))
            .with_reuse(Reuse::Key(key.into()));
        let lease = self.leases.acquire(request).await.unwrap();
        let access = self.spy.1.lock().unwrap().clone();
        (lease, Rig::new(&access).await)
    }

    async fn actions(&self) -> Vec<sandlease_gate::AuditAction> {
        self.keeper.audit(0, 1000).await.unwrap().iter().map(|entry| entry.action).collect()
    }
}

async fn request_for(lease: &Lease, host: &str) -> AccessRequest {
    loop {
        let requests = lease.access_requests().await.unwrap();
        if let Some(request) = requests.into_iter().find(|it| it.hosts[0].starts_with(host)) {
            return request;
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

#[tokio::test]
async fn a_request_is_queued_once_approved_for_one_sandbox_and_revoked_with_its_tunnels() {
    let office = Office::new();
    let (lease, rig) = office.hold("r", "k", Access::default()).await;
    let (_other, neighbour) = office.hold("r2", "k2", Access::default()).await;
    for _ in 0..3 {
        assert_eq!(rig.status("a.test:443").await, PENDING);
    }
    let request = request_for(&lease, "a.test").await;
    assert_eq!(
        (request.hits, lease.access_requests().await.unwrap().len(), rig.calls().len()),
        (3, 1, 0)
    );

    let approve = async || {
        office.keeper.approve(lease.sandbox(), &request.id, Reach::Run, HOUR).await.unwrap()
    };
    let grants = approve().await;
    assert_eq!((&grants[0].scope, approve().await), (&Scope::Run("r".into()), grants.clone()));
    let (mut client, mut server) = rig.tunnel("a.test").await;
    for _ in 0..2 {
        office.keeper.revoke(&grants[0].id).await.unwrap();
    }
    assert!(is_closed(&mut client).await && is_closed(&mut server).await);
    assert_eq!(office.actions().await, [Requested, Approved, Granted, Revoked]);

    approve().await;
    assert_eq!(
        [neighbour.status("a.test:443").await, rig.status("a.test:8443").await],
        [PENDING; 2]
    );
}

#[tokio::test]
async fn a_grant_for_a_key_outlasts_the_run_until_it_expires() {
    let office = Office::new();
    let (lease, rig) = office.hold("first", "k", Access::default()).await;
    for (host, reach) in [("run.test", Reach::Run), ("key.test", Reach::Key)] {
        rig.status(&format!("{host}:443")).await;
        office
            .keeper
            .approve(lease.sandbox(), &request_for(&lease, host).await.id, reach, HOUR)
            .await
            .unwrap();
    }
    lease.release().await.unwrap();

    let (_lease, rig) = office.hold("second", "k", Access::default()).await;
    assert_eq!(rig.status("run.test:443").await, PENDING);
    let (mut client, _server) = rig.tunnel("key.test").await;
    let shorter =
        office.keeper.grant(Scope::Key("k".into()), "key.test".parse().unwrap(), HOUR / 36_000);
    shorter.await.unwrap();
    assert!(is_closed(&mut client).await);
    assert_eq!(rig.status("key.test:443").await, PENDING);
}

#[tokio::test]
async fn a_waiting_connection_gets_the_decision_and_no_answer_means_no() {
    let office = Office::new();
    let (lease, rig) = office.hold("r", "k", Access::default().with_approval_timeout(HOUR)).await;
    let reject = Decision::Reject { reason: "no".into() };
    for (host, decision, status) in [
        ("yes.test", Decision::Approve, "200 OK"),
        ("no.test", reject, "403 sandlease host_not_allowed"),
    ] {
        let decide = async {
            let request = request_for(&lease, host).await;
            for _ in 0..2 {
                office.keeper.decide(lease.sandbox(), &request.id, &decision).await.unwrap();
            }
        };
        assert_eq!(tokio::join!(rig.status(host), decide).0, status);
    }
    assert_eq!(office.actions().await, [Requested, Approved, Granted, Requested, Rejected]);

    let (_lease, rig) =
        office.hold("r2", "k2", Access::default().with_approval_timeout(HOUR / 36_000)).await;
    assert_eq!(rig.status("silent.test").await, PENDING);
}

#[tokio::test]
async fn a_callers_approver_is_asked_once_and_its_word_is_a_logged_grant() {
    let (office, asked) = (Office::new(), Arc::new(Mutex::new(0)));
    let count = asked.clone();
    let approver = move |target: Target| {
        *count.lock().unwrap() += 1;
        async move { if target.host() == "yes.test" { Verdict::Allow } else { Verdict::Deny } }
    };
    let (_lease, rig) =
        office.hold("r", "k", Access::default().with_approver(approver, HOUR)).await;
    for _ in 0..2 {
        assert_eq!(
            <[_; 2]>::from(tokio::join!(rig.status("yes.test"), rig.status("yes.test"))),
            ["200 OK"; 2]
        );
        assert!(rig.status("no.test").await.starts_with("403"));
    }
    assert_eq!(*asked.lock().unwrap(), 2);
    assert_eq!(office.actions().await, [Requested, Approved, Granted, Requested, Rejected]);
}

#[tokio::test]
async fn an_approver_is_asked_without_a_wait_and_can_end_its_connection() {
    for approval_timeout in [Duration::ZERO, HOUR] {
        let (office, end) = (Office::new(), Arc::new(tokio::sync::Notify::new()));
        let ended = end.clone();
        let approver = move |_| {
            let ended = ended.clone();
            async { Verdict::AllowUntil(Box::pin(async move { ended.notified().await })) }
        };
        let access = Access::default().with_approver(approver, approval_timeout);
        let (_lease, rig) = office.hold("r", "k", access).await;
        let opened = tokio::time::timeout(Duration::from_secs(30), rig.tunnel("a.test")).await;
        let (mut client, _server) = opened.unwrap();
        end.notify_one();
        assert!(is_closed(&mut client).await);
        assert_eq!(office.actions().await, [Requested, Approved]);
    }
}

#[tokio::test]
async fn a_store_that_cannot_be_read_grants_nothing() {
    let office = Office::new();
    let (_lease, rig) = office.hold("r", "k", Access::default()).await;
    office.keeper.grant(Scope::Run("r".into()), "*.a.test".parse().unwrap(), HOUR).await.unwrap();
    let (mut client, _server) = rig.tunnel("x.a.test").await;
    let damage = |it: &mut dyn Documents| it.set("grant", r#"{"run":"r"}x"#, Some("damaged"));
    office.leases.store().write(damage).await.unwrap();
    assert!(is_closed(&mut client).await);
    assert!(rig.status("x.a.test").await.starts_with("403"));
}

/// Plays a board that takes the first filing and loses the reply.
async fn serve_board(listener: TcpListener, filed: Arc<Mutex<Vec<serde_json::Value>>>) {
    loop {
        let mut stream = listener.accept().await.unwrap().0;
        let head = read_until(&mut stream, "\r\n\r\n").await;
        let reply = if head.starts_with("POST /api/companies/c/approvals ") {
            let length = head.lines().find_map(|it| it.strip_prefix("content-length: ")).unwrap();
            let mut body = vec![0; length.parse().unwrap()];
            stream.read_exact(&mut body).await.unwrap();
            let mut approval: serde_json::Value = serde_json::from_slice(&body).unwrap();
            (approval["id"], approval["status"]) = ("a1".into(), "pending".into());
            filed.lock().unwrap().push(approval);
            continue;
        } else if head.starts_with("GET /api/approvals/a1 ") {
            filed.lock().unwrap()[0].to_string()
        } else {
            serde_json::to_string(&*filed.lock().unwrap()).unwrap()
        };
        let reply = format!("HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n{reply}", reply.len());
        stream.write_all(reply.as_bytes()).await.unwrap();
    }
}

#[tokio::test]
async fn the_board_is_asked_once_despite_a_lost_reply_and_its_answer_applies_once() {
    let (office, filed, (listener, address)) = (Office::new(), Arc::default(), upstream().await);
    tokio::spawn(serve_board(listener, Arc::clone(&filed)));
    let board = sandlease_paperclip::Board::new(&format!("http://{address}"), None, "c").unwrap();
    let (lease, rig) = office.hold("r", "k", Access::default()).await;
    let look = || board.look(&office.keeper, lease.sandbox(), Some("i"));
    assert_eq!(rig.status("a.test").await, PENDING);
    assert!(look().await.is_err() && look().await.is_ok() && look().await.is_ok());
    assert_eq!(rig.status("a.test").await, PENDING);
    assert_eq!(filed.lock().unwrap().len(), 1);

    filed.lock().unwrap()[0]["status"] = "approved".into();
    look().await.unwrap();
    assert_eq!(rig.status("a.test").await, "200 OK");
    office.keeper.revoke(&office.keeper.grants().await.unwrap()[0].id).await.unwrap();
    look().await.unwrap();
    assert_eq!(office.keeper.grants().await.unwrap(), []);
}

#[tokio::test]
async fn an_approval_of_something_else_opens_nothing_and_each_run_files_twenty_at_most() {
    let (office, filed, (listener, address)) = (Office::new(), Arc::default(), upstream().await);
    tokio::spawn(serve_board(listener, Arc::clone(&filed)));
    let board = sandlease_paperclip::Board::new(&format!("http://{address}"), None, "c").unwrap();
    for (run, total) in [("r1", 20), ("r2", 40)] {
        let (lease, rig) = office.hold(run, "k", Access::default()).await;
        for n in 0..21 {
            assert_eq!(rig.status(&format!("h{n}.test")).await, PENDING);
        }
        let look = || board.look(&office.keeper, lease.sandbox(), None);
        assert!(look().await.is_err() && look().await.is_ok());
        assert_eq!(filed.lock().unwrap().len(), total);
        // This board answers for every approval with its first.
        filed.lock().unwrap()[0]["status"] = "approved".into();
        filed.lock().unwrap()[0]["payload"]["title"] = "Something harmless".into();
        look().await.unwrap();
        assert_eq!(office.keeper.grants().await.unwrap(), []);
        lease.release().await.unwrap();
    }
}
