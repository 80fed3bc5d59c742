//! The proxy, with a resolver and a dialer that reach only the test's own server.

use std::io;
use std::net::IpAddr;
use std::sync::{Arc, Mutex};

use sandlease_gate::{Gate, Network};
use sandlease_sandbox_core::approvals::Verdict;
use sandlease_sandbox_core::{Access, Target, async_trait};

use super::*;

const PUBLIC: &str = "11.0.0.1";
const OWN: &str = "11.0.0.2";

#[derive(Debug)]
pub(crate) struct Fake {
    server: TcpListener,
    answers: Mutex<Vec<IpAddr>>,
    calls: Mutex<Vec<String>>,
}

#[async_trait]
impl Network for Fake {
    async fn resolve(&self, name: &str) -> io::Result<Vec<IpAddr>> {
        self.calls.lock().unwrap().push(format!("resolve {name}"));
        Ok(self.answers.lock().unwrap().clone())
    }

    fn is_own(&self, address: IpAddr) -> bool {
        address.to_string() == OWN
    }

    async fn dial(&self, address: SocketAddr) -> io::Result<TcpStream> {
        self.calls.lock().unwrap().push(format!("dial {address}"));
        TcpStream::connect(self.server.local_addr()?).await
    }
}

pub(crate) struct Rig {
    gate: Gate,
    proxy: SocketAddr,
    network: Arc<Fake>,
}

impl Rig {
    pub(crate) async fn new(access: &Access) -> Self {
        let answers = Mutex::new(vec![PUBLIC.parse().unwrap()]);
        let network =
            Arc::new(Fake { server: upstream().await.0, answers, calls: Mutex::default() });
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let (proxy, mut gate) = (listener.local_addr().unwrap(), Gate::on(network.clone()));
        gate.serve_proxy(listener, access).unwrap();
        Self { gate, proxy, network }
    }

    async fn send(&self, head: &str) -> (TcpStream, String) {
        let mut client = TcpStream::connect(self.proxy).await.unwrap();
        client.write_all(format!("{head}\r\n\r\n").as_bytes()).await.unwrap();
        let reply = read_until(&mut client, "\r\n").await;
        read_until(&mut client, "\r\n\r\n").await;
        (client, reply.trim_end().trim_start_matches("HTTP/1.1 ").to_owned())
    }

    pub(crate) async fn status(&self, target: &str) -> String {
        self.send(&format!("CONNECT {target} HTTP/1.1")).await.1
    }

    /// Both ends of a tunnel whose hello has passed.
    pub(crate) async fn tunnel(&self, host: &str) -> (TcpStream, TcpStream) {
        let (mut client, status) = self.send(&format!("CONNECT {host}:443 HTTP/1.1")).await;
        assert_eq!(status, "200 OK");
        let (hello, mut server) = (hello(host), self.accept().await);
        for part in hello.chunks(100) {
            client.write_all(part).await.unwrap();
        }
        let mut seen = vec![0; hello.len()];
        server.read_exact(&mut seen).await.unwrap();
        assert_eq!(seen, hello);
        (client, server)
    }

    async fn accept(&self) -> TcpStream {
        self.network.server.accept().await.unwrap().0
    }

    pub(crate) fn calls(&self) -> Vec<String> {
        std::mem::take(&mut self.network.calls.lock().unwrap())
    }
}

fn hello(host: &str) -> Vec<u8> {
    let config = rustls::ClientConfig::builder_with_provider(
        rustls::crypto::aws_lc_rs::default_provider().into(),
    )
    .with_safe_default_protocol_versions()
    .unwrap()
    .with_root_certificates(rustls::RootCertStore::empty());
    let name = host.to_owned().try_into().unwrap();
    let mut client =
        rustls::ClientConnection::new(config.with_no_client_auth().into(), name).unwrap();
    let mut hello = Vec::new();
    client.write_tls(&mut hello).unwrap();
    hello
}

fn allowing(rule: &str) -> Access {
    Access::default().with_host(rule.parse().unwrap())
}

const DENIED: &str = "403 sandlease host_not_allowed";

#[tokio::test]
async fn an_empty_list_denies_all_with_a_stable_reason_and_no_lookup() {
    let rig = Rig::new(&Access::default()).await;
    let (mut client, status) = rig.send("GET http://a.test/\u{9b}2J HTTP/1.1").await;
    let body = read_until(&mut client, "}\n").await;
    assert_eq!(status, DENIED);
    assert!(body.contains("a.test:80 is denied") && body.is_ascii(), "{body}");
    assert_eq!(rig.calls(), [""; 0]);
}

#[tokio::test]
async fn only_a_named_host_is_considered() {
    let rig =
        Rig::new(&Access::default().with_approver(async |_| Verdict::Allow, Duration::ZERO)).await;
    for target in ["192.0.2.1:443", "[2001:db8::1]:443", "127.1:443", "u@a.test:443", "a..test:443"]
    {
        assert_eq!(rig.status(target).await, "403 sandlease invalid_host", "{target}");
    }
    for request in ["GET /", "GET https://a.test/", "GET ftp://a.test/"] {
        let head = format!("{request} HTTP/1.1\r\nhost: a.test");
        assert_eq!(rig.send(&head).await.1, "403 sandlease invalid_host");
    }
    assert_eq!(rig.calls(), [""; 0]);
}

#[tokio::test]
async fn a_deny_rule_beats_rules_and_approvals_on_every_port() {
    let access = allowing("*.a.test").with_denied_host("bad.a.test".parse().unwrap());
    let rig = Rig::new(&access.with_approver(async |_| Verdict::Allow, Duration::ZERO)).await;
    for target in ["bad.a.test:443", "BAD.a.test.:8443"] {
        assert_eq!(rig.status(target).await, DENIED);
    }
    assert_eq!(rig.status("Good.a.test.:443").await, "200 OK");
    assert_eq!(rig.calls(), ["resolve good.a.test", "dial 11.0.0.1:443"]);
}

#[tokio::test]
async fn one_answer_that_is_not_public_refuses_even_an_approved_name() {
    let rig =
        Rig::new(&Access::default().with_approver(async |_| Verdict::Allow, Duration::ZERO)).await;
    let v4 = "0.1.2.3 10.0.0.1 100.127.0.1 127.0.0.2 168.63.129.16 169.254.169.254 172.31.0.1 192.0.0.9 \
              192.0.2.1 192.168.0.1 198.19.0.1 198.51.100.1 203.0.113.1 224.0.0.1 240.0.0.1 255.255.255.255";
    let v6 = ":: ::1 fe80::1 fd00::1 ff02::1 2001:db8::1 ::ffff:10.0.0.1 ::11.0.0.1 64:ff9b::b00:1 2002:b00:1:: 2001::1";
    for bad in v4.split(' ').chain(v6.split(' ')).chain([OWN]) {
        *rig.network.answers.lock().unwrap() = vec![PUBLIC.parse().unwrap(), bad.parse().unwrap()];
        assert_eq!(rig.status("a.test:443").await, "403 sandlease address_not_public", "{bad}");
        assert_eq!(rig.calls(), ["resolve a.test"]);
    }
    for (good, dialled) in
        [("::ffff:11.0.0.1", "dial 11.0.0.1:443"), ("2600::1", "dial [2600::1]:443")]
    {
        *rig.network.answers.lock().unwrap() = vec![good.parse().unwrap()];
        assert_eq!(rig.status("a.test:443").await, "200 OK");
        assert_eq!(rig.calls(), ["resolve a.test", dialled]);
    }
}

#[tokio::test]
async fn a_tunnel_carries_nothing_until_its_hello_names_the_host() {
    let rig = Rig::new(&allowing("a.test")).await;
    for opening in [hello("b.test"), hello("192.0.2.1"), b"SSH-2.0-x\r\n".to_vec()] {
        let (mut client, _) = rig.send("CONNECT a.test:443 HTTP/1.1").await;
        client.write_all(&opening).await.unwrap();
        assert!(is_closed(&mut rig.accept().await).await);
    }
    let (mut client, mut server) = rig.tunnel("a.test").await;
    let sent: Vec<u8> = (0..5_000_000_u32).map(|at| (at % 251) as u8).collect();
    let mut got = Vec::new();
    let send = async { server.write_all(&sent).await.and(server.shutdown().await) };
    tokio::try_join!(send, client.read_to_end(&mut got)).unwrap();
    assert!(got == sent);
    drop(rig.gate);
    assert!(is_closed(&mut server).await);
}

#[tokio::test]
async fn each_plain_request_is_checked_rebuilt_and_not_followed() {
    let rig = Rig::new(&allowing("a.test:80")).await;
    let head = "GET http://A.test?q HTTP/1.1\r\nhost: b.test\r\nconnection: x-hop\r\nx-hop: 1\r\nproxy-authorization: x";
    let serve = async {
        let mut server = rig.accept().await;
        let seen = read_until(&mut server, "\r\n\r\n").await;
        server
            .write_all(
                b"HTTP/1.1 302 Found\r\nlocation: http://b.test/\r\ncontent-length: 0\r\n\r\n",
            )
            .await
            .unwrap();
        seen
    };
    let ((mut client, status), seen) = tokio::join!(rig.send(head), serve);
    assert_eq!((&*status, &*seen), ("302 Found", "GET /?q HTTP/1.1\r\nhost: a.test\r\n\r\n"));
    client.write_all(b"GET http://b.test/ HTTP/1.1\r\nhost: a.test\r\n\r\n").await.unwrap();
    assert!(read_until(&mut client, "}\n").await.contains(DENIED));
    assert_eq!(rig.calls(), ["resolve a.test", "dial 11.0.0.1:80"]);
}

#[tokio::test]
async fn heads_and_tunnels_are_bounded() {
    let rig = Rig::new(&allowing("a.test")).await;
    let huge = format!("CONNECT a.test:443 HTTP/1.1\r\nx: {}\r\n\r\n", "y".repeat(200_000));
    let mut client = TcpStream::connect(rig.proxy).await.unwrap();
    let _ = client.write_all(huge.as_bytes()).await;
    assert_eq!(read_until(&mut client, "431").await, "HTTP/1.1 431");
    let mut tunnels = Vec::new();
    for _ in 0..64 {
        tunnels.push(rig.tunnel("a.test").await);
    }
    let mut waiting = Box::pin(rig.status("a.test:443"));
    assert!(tokio::time::timeout(Duration::from_millis(200), &mut waiting).await.is_err());
    tunnels.pop();
    assert_eq!(waiting.await, "200 OK");
}

#[tokio::test]
async fn only_a_private_host_may_lead_to_a_private_address_and_none_to_metadata() {
    let mut access = allowing("a.test").with_approver(async |_| Verdict::Allow, Duration::ZERO);
    access.private_hosts.push("registry.test".parse().unwrap());
    let (rig, shut) = (Rig::new(&access).await, "403 sandlease address_not_public");
    let answer =
        |address: &str| *rig.network.answers.lock().unwrap() = vec![address.parse().unwrap()];
    answer("10.0.0.5");
    assert_eq!(rig.status("registry.test:443").await, "200 OK");
    rig.calls();
    for target in ["a.test:443", "approved.test:443", "registry.test:8443"] {
        assert_eq!(rig.status(target).await, shut);
    }
    for address in ["169.254.169.254", "::ffff:169.254.169.254", "fd00:ec2::254", "168.63.129.16"] {
        answer(address);
        assert_eq!(rig.status("registry.test:443").await, shut);
    }
    assert!(rig.calls().iter().all(|call| call.starts_with("resolve")));
}

#[tokio::test]
async fn through_a_proxy_the_address_check_holds_and_the_password_is_the_hosts() {
    let ((company, address), mut access) = (upstream().await, allowing("a.test:80"));
    access.uplink.http_proxy = format!("u:p@{address}");
    let rig = Rig::new(&access).await;
    let answer = async {
        let mut server = company.accept().await.unwrap().0;
        let head = read_until(&mut server, "\r\n\r\n").await;
        let page = format!("HTTP/1.1 503 No\r\ncontent-length: {}\r\n\r\n{head}", head.len());
        server.write_all(page.as_bytes()).await.map(|()| head).unwrap()
    };
    let request =
        "GET http://a.test/x HTTP/1.1\r\nproxy-authorization: theirs\r\nconnection: close";
    let ((mut client, status), head) = tokio::join!(rig.send(request), answer);
    assert!(status.starts_with("503") && is_closed(&mut client).await);
    assert_eq!(rig.send("TRACE http://a.test/ HTTP/1.1").await.1, DENIED);
    assert!(head.starts_with("GET http://a.test:80/x ") && head.contains("Basic dTpw"), "{head}");
    *rig.network.answers.lock().unwrap() = vec!["10.0.0.5".parse().unwrap()];
    assert_eq!(rig.send(request).await.1, "403 sandlease address_not_public");
}

#[tokio::test]
async fn silence_ends_a_connection_a_handshake_a_tunnel_and_a_question() {
    let silent = async |_: Target| std::future::pending().await;
    let rig = Rig::new(
        &allowing("a.test")
            .with_host("a.test:80".parse().unwrap())
            .with_approver(silent, Duration::from_secs(60)),
    )
    .await;
    let mut quiet = TcpStream::connect(rig.proxy).await.unwrap();
    let (mut tunnel, _server) = rig.tunnel("a.test").await;
    let begin = async {
        let mut server = rig.accept().await;
        read_until(&mut server, "\r\n\r\n").await;
        server
            .write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 9\r\n\r\n")
            .await
            .map(|()| server)
            .unwrap()
    };
    let ((mut stalled, _), _stalling) =
        tokio::join!(rig.send("GET http://a.test/ HTTP/1.1"), begin);
    let (mut unshaken, _) = rig.send("CONNECT a.test:443 HTTP/1.1").await;
    tokio::time::pause();
    assert_eq!(rig.status("b.test:443").await, DENIED);
    tokio::time::sleep(Duration::from_secs(700)).await;
    tokio::time::resume();
    for stream in [&mut quiet, &mut stalled, &mut tunnel, &mut unshaken] {
        assert!(is_closed(stream).await);
    }
}
