//! Real tools in a local sandbox, through the proxy, to the test's own TLS server.
#![cfg(target_os = "linux")]
#![allow(clippy::unwrap_used)]

use std::io::{BufRead, BufReader};
use std::process::{self, Stdio};
use std::sync::Arc;

use sandlease::Config;
use sandlease::sandbox::{Command, Lease};
use sandlease::testing::LoopbackNetwork;
use tempfile::TempDir;

const SITE: &str = r#"set -e
openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out cert \
    -subj /CN=site.test -addext subjectAltName=DNS:site.test 2> /dev/null
git init -q source && echo hello > source/README && git -C source add .
git -C source -c user.name=a -c user.email=a@example.invalid commit -qm first
git clone -q --bare source repo.git && git -C repo.git update-server-info
mkdir -p simple/tiny tiny-1.0.dist-info npm api/v1
printf 'Metadata-Version: 2.1\nName: tiny\nVersion: 1.0\n' > tiny-1.0.dist-info/METADATA
printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' > tiny-1.0.dist-info/WHEEL
python3 -m zipfile -c simple/tiny/tiny-1.0-py3-none-any.whl tiny-1.0.dist-info
echo '{"name":"tiny","dist-tags":{"latest":"1.0.0"},"versions":{"1.0.0":{"name":"tiny","version":"1.0.0"}}}' > npm/tiny
echo '{"crates":[{"name":"tiny","max_version":"2.0.0"}],"meta":{"total":1}}' > api/v1/crates
exec python3 -c '
import http.server, ssl, sys, threading
server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), http.server.SimpleHTTPRequestHandler)
context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain("cert", "key")
server.socket = context.wrap_socket(server.socket, server_side=True)
threading.Thread(target=server.serve_forever, daemon=True).start()
print(server.server_port, flush=True)
sys.stdin.read()' 2> /dev/null"#;

fn config() -> (TempDir, Config) {
    let (state, mut config) = (tempfile::tempdir().unwrap(), Config::default());
    (config.state_dir, config.network) = (Some(state.path().into()), Arc::new(LoopbackNetwork));
    (state, config)
}

async fn acquire(config: &Config) -> Lease {
    config.runner().unwrap().leases().acquire(config.lease_request().unwrap()).await.unwrap()
}

async fn sh(lease: &Lease, script: &str) -> String {
    String::from_utf8(lease.output(Command::shell(script)).await.unwrap().into_stdout().unwrap())
        .unwrap()
}

#[tokio::test]
async fn git_pip_npm_cargo_and_curl_need_no_set_up_but_the_tests_certificate() {
    let site = tempfile::tempdir().unwrap();
    let mut server = process::Command::new("/bin/sh");
    server
        .args(["-c", SITE])
        .current_dir(&site)
        .env_clear()
        .env("PATH", "/usr/local/bin:/usr/bin:/bin");
    let mut server = server.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let port = BufReader::new(server.stdout.take().unwrap()).lines().next().unwrap().unwrap();

    let (_state, mut config) = config();
    config.allow_hosts = vec![format!("site.test:{port}").parse().unwrap()];
    config.programs.insert("cargo".to_owned(), env!("CARGO").into());
    let registry = format!(r#"{{"dl": "", "api": "https://site.test:{port}"}}"#);
    std::fs::write(site.path().join("config.json"), registry).unwrap();
    let lease = acquire(&config).await;
    lease.upload("cert", std::fs::read(site.path().join("cert")).unwrap()).await.unwrap();
    let script = format!(
        "set -e; url=https://site.test:{port}
        git -c http.sslCAInfo=/workspace/cert clone -q $url/repo.git; cat repo/README
        pip3 download -q --disable-pip-version-check --cert cert --index-url $url/simple tiny; ls *.whl
        npm view --no-update-notifier --cafile cert --registry $url/npm tiny version
        CARGO_HTTP_CAINFO=/workspace/cert cargo search --index sparse+$url/ tiny | cut -d'\"' -f2
        curl -sf --cacert cert $url/source/README
        git clone https://other.test/repo.git other 2>&1 | grep -o 403"
    );
    assert_eq!(
        sh(&lease, &script).await,
        "hello\ntiny-1.0-py3-none-any.whl\n1.0.0\n2.0.0\nhello\n403\n"
    );
    assert_eq!(lease.access_requests().await.unwrap()[0].hosts, ["other.test:443"]);
    server.wait().unwrap();
}

const FLOOD: &str = r#"use IO::Socket::INET; my $proxy = $ENV{HTTP_PROXY} =~ s{.*/}{}r;
    for my $round (1 .. 200) {
        my @asking = map { IO::Socket::INET->new($proxy) } 1 .. 50;
        print { $asking[$_] } "CONNECT h$round-$_.test:443 HTTP/1.1\r\n\r\n" for 0 .. 49;
        $refused += readline($_) =~ / 403 / for @asking;
    }
    my @idle = grep {$_} map { IO::Socket::INET->new(PeerAddr => $proxy, Blocking => 0) } 1 .. 1000;
    $| = 1; print "$refused ", scalar @idle; <STDIN>"#;

#[tokio::test(flavor = "multi_thread")]
async fn a_flood_of_hosts_and_idle_connections_is_bounded_and_stops_no_neighbour() {
    let (_state, config) = config();
    let (flooder, neighbour) = (acquire(&config).await, acquire(&config).await);
    let mut flood = flooder.exec(Command::new("perl").args(["-e", FLOOD])).await.unwrap();
    let neighbours_work = async || {
        assert!(sh(&neighbour, "curl -s http://mine.test").await.contains("approval_pending"));
        acquire(&config).await.release().await.unwrap();
    };
    let mut rounds = 0;
    let report = loop {
        tokio::select! {
            biased;
            report = flood.stdout.chunk() => break report.unwrap(),
            () = neighbours_work() => rounds += 1,
        }
    };
    neighbours_work().await;
    assert_eq!(report, "10000 1000");
    assert!(rounds > 0);
    assert_eq!(flooder.access_requests().await.unwrap().len(), 256);
    assert_eq!(config.gatekeeper().unwrap().audit(0, 1000).await.unwrap().len(), 257);
    assert!(std::fs::read_dir("/proc/self/fd").unwrap().count() < 300);
}
