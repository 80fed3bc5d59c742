//! The bridge's route.

use sandlease_gate::{Bridge, Gate};
use sandlease_paperclip::BridgePreset;
use sandlease_sandbox_core::*;

use super::*;

struct Rig {
    upstream: TcpListener,
    gate: Gate,
}

impl Rig {
    async fn new(change: impl FnOnce(Bridge) -> Result<Bridge>) -> Self {
        let (upstream, address) = upstream().await;
        let bridge =
            change(Bridge::paperclip(&format!("http://{address}/api/"), &"real".into()).unwrap());
        let mut provider = Capabilities::new(Place::new("own", ""), NameRule::LOCAL);
        let (mut access, mut gate) = (Access::default(), Gate::new());
        provider.routes = true;
        bridge.unwrap().prepare(&mut access, &provider, "run-1").unwrap();
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        gate.serve_route(listener, access.routes.remove(0)).unwrap();
        Self { upstream, gate }
    }

    async fn send(&self, request: &str, headers: &str, body: &[u8]) -> TcpStream {
        let env = self.gate.env();
        let mut client =
            TcpStream::connect(&env["PAPERCLIP_API_URL"]["http://".len()..]).await.unwrap();
        let headers = headers.replace("TOKEN", &env["PAPERCLIP_API_KEY"]);
        let head = format!("{request} HTTP/1.1\r\nhost: a\r\n{headers}\r\n\r\n");
        client.write_all(&[head.as_bytes(), body].concat()).await.unwrap();
        client
    }

    async fn refusal(&self, request: &str, headers: &str) -> String {
        read_until(&mut self.send(request, headers, b"").await, "\r\n").await[9..12].to_owned()
    }
}

const BEARER: &str = "authorization: Bearer TOKEN";

#[tokio::test]
async fn the_upstream_gets_a_normal_path_a_binary_body_and_only_the_hosts_credentials() {
    let rig = Rig::new(Ok).await;
    let body: Vec<u8> = (0..3_000_000_u32).map(|at| (at % 256) as u8).collect();
    let headers = format!(
        "{BEARER}\r\nx-paperclip-run-id: forged\r\ncookie: a\r\nx-other: b\r\ncontent-length: 3000000"
    );
    let mut client = rig.send("POST //api/x/../issues/%41/./comments/?a=b", &headers, &body).await;
    let mut server = rig.upstream.accept().await.unwrap().0;
    let head = read_until(&mut server, "\r\n\r\n").await;
    let mut lines: Vec<_> =
        head.lines().filter(|it| !it.is_empty() && !it.starts_with("host")).collect();
    lines.sort_unstable();
    let expected = [
        "POST /api/issues/A/comments?a=b HTTP/1.1",
        "accept: */*",
        "authorization: Bearer real",
        "content-length: 3000000",
        "x-paperclip-run-id: run-1",
    ];
    assert_eq!(lines, expected);

    let mut got = vec![0; body.len()];
    server.read_exact(&mut got).await.unwrap();
    server
        .write_all(
            b"HTTP/1.1 201 Created\r\nx-secret: a\r\netag: e\r\ncontent-length: 3000000\r\n\r\n",
        )
        .await
        .unwrap();
    server.write_all(&got).await.unwrap();
    let head = read_until(&mut client, "\r\n\r\n").await;
    assert!(head.contains("201") && head.contains("etag") && !head.contains("x-secret"), "{head}");
    client.read_exact(&mut got).await.unwrap();
    assert!(got == body);
}

#[tokio::test]
async fn what_needs_a_persons_word_is_refused_and_a_decision_always_is() {
    let rig = Rig::new(|bridge| bridge.with_route("POST /api/approvals/*/*")).await;
    for path in [
        "/api/approvals/1/approve",
        "/api/approvals/1/REJECT/",
        "/api/approvals/1/%61pprove",
        "/api/approvals/1/%2561pprove",
        "/api/approvals/1/approve;x",
        "/api/issues/1/comments/../../../approvals/1/request-revision",
        "/api/issues/..%2fapprovals%2f1%2fapprove%3f/comments",
        "/api/companies/1/email/send",
        "/api/companies/1/agent-hires",
        "/api/issues/1/interactions/2/accept",
        "/runtime-tools/github/credentials",
    ] {
        assert_eq!(rig.refusal(&format!("POST {path}"), BEARER).await, "403", "{path}");
    }
    assert_eq!(rig.refusal("GET /api/agents/me", "authorization: Bearer real").await, "401");
    assert_eq!(
        rig.refusal(
            "POST /api/issues/1/comments",
            &format!("{BEARER}\r\ncontent-length: 10551297")
        )
        .await,
        "413"
    );
    assert!(rig.upstream.into_std().unwrap().accept().is_err());
}

#[tokio::test]
async fn a_write_that_may_have_happened_is_sent_once_and_said_to_be_so() {
    let rig = Rig::new(|bridge| bridge.with_opt_in("email")).await;
    for (request, status) in
        [("POST /api/companies/1/email/send", "409"), ("GET /api/agents/me", "502")]
    {
        let hang_up =
            async { read_until(&mut rig.upstream.accept().await.unwrap().0, "\r\n\r\n").await };
        assert_eq!(tokio::join!(rig.refusal(request, BEARER), hang_up).0, status);
    }
    assert!(rig.upstream.into_std().unwrap().accept().is_err());
}

#[tokio::test]
async fn an_orchestrator_that_is_not_there_fails_the_check() {
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let url = format!("http://{}", socket.local_addr().unwrap());
    let rig = Rig::new(|_| Bridge::paperclip(&url, &"real".into())).await;
    let mut client = rig.send("GET /.sandlease/check", BEARER, b"").await;
    assert!(read_until(&mut client, "}\n").await.contains("Connection refused"));
}
