//! The client's plain commands.

use std::time::Duration;

use sandlease_boxd_client::{Client, ErrorKind, Exec, ExecEvent};
use sandlease_peers::{Boxd, Mode};

use crate::{builder, calls, connect, ready, runs, until};

#[tokio::test]
async fn words_bytes_and_exit_codes_arrive_unchanged() {
    let machine = ready(&connect(Boxd::shared()), "bytes").await;
    let word = "it's \"$HOME\" `x` \\ ;\n*";
    let output = machine.output(&Exec::new(["printf", "%s", word]), b"").await.unwrap();
    assert_eq!((output.exit_code, output.stdout, output.stderr), (0, word.into(), vec![]));

    let input = vec![0xff; 5 << 20];
    let script = Exec::shell(r"cat; printf 'e\000' >&2; exit 7");
    let output = machine.output(&script, &input).await.unwrap();
    assert_eq!((output.exit_code, output.stderr), (7, b"e\0".into()));
    assert!(output.stdout == input);
    assert_eq!(machine.output(&Exec::new(["exit", "0"]), &input).await.unwrap().exit_code, 0);
}

#[tokio::test]
async fn dropping_the_output_kills_the_command_though_its_input_is_open() {
    let server = Boxd::shared();
    let machine = ready(&connect(server), "dropped").await;
    let (input, events) = machine.exec(&Exec::new(["sleep", "301"])).await.unwrap();
    until("the start", async || runs(server, "dropped", "sleep 301")).await;
    drop(events);
    until("the kill", async || !runs(server, "dropped", "sleep 301")).await;
    assert_eq!(input.write(b"late").await.unwrap_err().kind(), ErrorKind::Conflict);
}

#[tokio::test]
async fn a_command_has_its_own_timeout_and_keeps_its_output() {
    let server = Boxd::start(Mode::Current);
    ready(&connect(&server), "slow").await;
    let client = builder(&server).with_timeout(Duration::from_secs(3)).build().unwrap();
    let machine = client.machine("slow");
    let quiet = async {
        let output = machine.output(&Exec::shell("sleep 4; echo done"), b"").await.unwrap();
        assert_eq!(output.stdout, b"done\n");
    };
    let limited = async {
        let exec = Exec::shell("echo early; sleep 302").with_timeout(Duration::from_secs(4));
        let (_input, mut events) = machine.exec(&exec).await.unwrap();
        assert_eq!(events.read().await.unwrap(), ExecEvent::Stdout(b"early\n".into()));
        assert_eq!(events.read().await.unwrap_err().kind(), ErrorKind::TimedOut);
        until("the kill", async || !runs(&server, "slow", "sleep 302")).await;
    };
    tokio::join!(quiet, limited);
    assert!(calls(&server, "Exec").iter().all(|call| call["deadline_s"].is_null()));
}

/// Plays a server whose stream ends with status OK after only data, which the SDKs take for exit 0.
#[tokio::test]
async fn a_stream_that_ends_without_our_marker_is_a_lost_connection() {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = listener.local_addr().unwrap().to_string();
    tokio::spawn(async move {
        let mut link = h2::server::handshake(listener.accept().await.unwrap().0).await.unwrap();
        while let Some(Ok((_request, mut reply))) = link.accept().await {
            let head = http::Response::builder().header("content-type", "application/grpc");
            let mut body = reply.send_response(head.body(()).unwrap(), false).unwrap();
            // Field 1 holds "cut": a user id for Whoami, and output for Exec.
            body.send_data(b"\0\0\0\0\x05\x0a\x03cut"[..].into(), false).unwrap();
            let status = ("grpc-status".parse().unwrap(), 0.into());
            body.send_trailers([status].into_iter().collect()).unwrap();
        }
    });
    let machine = Client::builder("k".into()).with_url(url).build().unwrap().machine("a");
    let (_, mut events) = machine.exec(&Exec::new(["true"])).await.unwrap();
    assert_eq!(events.read().await.unwrap(), ExecEvent::Stdout(b"cut".into()));
    let error = events.read().await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unavailable);
    assert!(error.to_string().contains("without an exit code"), "{error}");
}

#[tokio::test]
async fn a_command_that_never_began_is_sent_again_with_its_input() {
    let server = Boxd::shared();
    let machine = ready(&connect(server), "booting").await;
    server.set_state("booting", "migrating");
    assert_eq!(machine.output(&Exec::new(["cat"]), b"once").await.unwrap().stdout, b"once");
    server.set_state("booting", "stopped");
    let stopped = machine.output(&Exec::new(["true"]), b"").await.unwrap_err();
    assert_eq!(stopped.kind(), ErrorKind::Conflict);
}
