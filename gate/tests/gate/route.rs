//! A route between a raw client and a raw upstream, both on loopback.

use sandlease_gate::Gate;
use sandlease_sandbox_core::Route;
use sandlease_sandbox_core::http::{HeaderName, Method};

use super::*;

async fn gate_to(upstream: SocketAddr) -> (Gate, TcpStream) {
    let route = Route::new("URL", &format!("http://{upstream}/base/"))
        .unwrap()
        .with_endpoint(Method::POST, "/v1/messages")
        .with_credential(HeaderName::from_static("x-api-key"), &"real".into())
        .unwrap();
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let client = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
    let mut gate = Gate::new();
    gate.serve_route(listener, route).unwrap();
    (gate, client)
}

const REQUEST: &[u8] = b"POST /v1/messages?beta=true HTTP/1.1\r\nhost: other.invalid\r\n\
    x-api-key: placeholder\r\nauthorization: Bearer theirs\r\nconnection: x-hop\r\nx-hop: 1\r\n\
    anthropic-beta: kept\r\ncontent-length: 4\r\n\r\nbody";

#[tokio::test]
async fn the_upstream_sees_only_the_hosts_credential() {
    let (listener, address) = upstream().await;
    let (_gate, mut client) = gate_to(address).await;
    client.write_all(REQUEST).await.unwrap();
    let seen = read_until(&mut listener.accept().await.unwrap().0, "body").await;
    let mut lines: Vec<_> = seen.lines().collect();
    lines[1..6].sort_unstable();
    let host = format!("host: {address}");
    let expected = [
        "POST /base/v1/messages?beta=true HTTP/1.1",
        "accept: */*",
        "anthropic-beta: kept",
        "content-length: 4",
        &host,
        "x-api-key: real",
        "",
        "body",
    ];
    assert_eq!(lines, expected);
}

#[tokio::test]
async fn a_reply_streams_until_the_gate_is_dropped() {
    let (listener, address) = upstream().await;
    let (gate, mut client) = gate_to(address).await;
    client.write_all(REQUEST).await.unwrap();
    let (mut server, _) = listener.accept().await.unwrap();
    read_until(&mut server, "body").await;
    let start = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n5\r\nfirst\r\n";
    server.write_all(start).await.unwrap();
    assert!(read_until(&mut client, "first\r\n").await.starts_with("HTTP/1.1 200"));

    drop(gate);
    assert_eq!(client.read(&mut [0]).await.unwrap(), 0);
    assert_eq!(server.read(&mut [0]).await.unwrap(), 0);
}

#[tokio::test]
async fn everything_else_is_refused_without_a_connection_upstream() {
    let (listener, address) = upstream().await;
    let (_gate, mut client) = gate_to(address).await;
    for target in [
        "GET /v1/messages",
        "POST /v1/messages/batches",
        "POST /v1/messages/../files",
        "POST /v1%2fmessages",
        "POST http://other.invalid/v1/messages",
        "CONNECT other.invalid:443",
    ] {
        client.write_all(format!("{target} HTTP/1.1\r\nhost: a\r\n\r\n").as_bytes()).await.unwrap();
        let reply = read_until(&mut client, "}\n").await;
        assert!(
            reply.starts_with("HTTP/1.1 403") && reply.contains("route_not_allowed"),
            "{reply}"
        );
    }
    let huge = b"POST /v1/messages HTTP/1.1\r\nhost: a\r\ncontent-length: 67108865\r\n\r\n";
    client.write_all(huge).await.unwrap();
    assert!(read_until(&mut client, "}\n").await.starts_with("HTTP/1.1 413"));
    assert!(listener.into_std().unwrap().accept().is_err());
}

#[tokio::test]
async fn an_upstream_that_hangs_up_is_named_without_the_credential() {
    let (listener, address) = upstream().await;
    let (_gate, mut client) = gate_to(address).await;
    client.write_all(REQUEST).await.unwrap();
    drop(listener.accept().await.unwrap());
    let reply = read_until(&mut client, "}\n").await;
    assert!(reply.starts_with("HTTP/1.1 502") && reply.contains(&address.to_string()), "{reply}");
    assert!(!reply.contains("real"));
}
