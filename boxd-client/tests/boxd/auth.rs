//! Where the key goes, and when it is exchanged.

use futures::future::join_all;
use sandlease_boxd_client::{Client, ErrorKind, Exec};
use sandlease_peers::{Boxd, Mode};

use crate::{builder, calls, connect, ready};

/// `build` runs with no runtime here, so it cannot have dialled.
#[test]
fn the_key_is_refused_over_plaintext_off_loopback() {
    for url in ["http://boxd.invalid", "http://192.0.2.1:9443", "http://127.0.0.1.invalid"] {
        let error = Client::builder("bxd_k".into()).with_url(url).build().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        assert!(error.to_string().contains("plain text"), "{error}");
    }
}

#[test]
fn bad_settings_are_refused_and_no_secret_is_shown() {
    let local = |key: &str| Client::builder(key.into()).with_url("localhost:1");
    for builder in [
        local("hunter2\nx"),
        local(" "),
        local("k").with_url("https://u:hunter2@localhost"),
        local("k").with_url("ftp://localhost"),
        local("k").with_url(""),
        local("k").with_root_certificate("hunter2"),
        local("k").with_timeout(std::time::Duration::MAX),
    ] {
        let shown = format!("{builder:?}");
        let error = builder.build().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        assert!(!format!("{shown} {error:?}").contains("hunter2"));
    }
    assert!(!format!("{:?}", local("hunter2").build().unwrap()).contains("hunter2"));
}

#[tokio::test]
async fn the_key_is_the_bearer_and_tls_needs_a_trusted_root() {
    let server = Boxd::start(Mode::Tls);
    let untrusting = builder(&server).with_retries(0).build().unwrap();
    assert_eq!(untrusting.whoami().await.unwrap_err().kind(), ErrorKind::Unavailable);
    assert!(server.journal().is_empty());

    let client = builder(&server).with_root_certificate(server.ca_pem()).build().unwrap();
    assert_eq!(client.whoami().await.unwrap().display_name, "Test User");
    assert_eq!(server.journal()[0]["authorization"], format!("Bearer {}", server.key()));
    assert_eq!(server.exchanges(), 0);
}

#[tokio::test]
async fn calls_share_one_exchange_and_one_refresh() {
    let server = Boxd::start(Mode::Old);
    let client = connect(&server);
    for exchanges in 1..=2 {
        let users = join_all((0..16).map(|_| client.whoami())).await;
        assert!(users.iter().all(Result::is_ok), "{users:?}");
        assert_eq!(server.exchanges(), exchanges);
        server.expire_tokens();
    }

    // A command that is refused for its token is sent again with its input.
    let machine = ready(&client, "refresh").await;
    server.expire_tokens();
    assert_eq!(machine.output(&Exec::new(["cat"]), b"once").await.unwrap().stdout, b"once");
    assert_eq!(server.exchanges(), 4);

    // So is a new client's first, however long its input.
    let (before, input) = (calls(&server, "Exec").len(), vec![0; 3 << 20]);
    let counted =
        connect(&server).machine("refresh").output(&Exec::new(["wc", "-c"]), &input).await;
    assert_eq!(counted.unwrap().stdout, b"3145728\n");
    assert_eq!(calls(&server, "Exec").len(), before + 2);
}

#[tokio::test]
async fn a_wrong_key_is_final_and_is_not_repeated_in_the_error() {
    for server in [Boxd::shared(), &Boxd::start(Mode::Old)] {
        let client = Client::builder("bxd_hunter2".into()).with_url(server.url()).build().unwrap();
        let error = client.whoami().await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unauthenticated);
        assert!(!format!("{error:?}").contains("hunter2"));
    }
}
