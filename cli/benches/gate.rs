//! The proxy, the meter and the bridge, each against the direct way on loopback, in one run.
//!
//! `cargo bench -p sandlease-cli --bench gate`
#![allow(clippy::print_stdout)]

use std::error::Error;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process;
use std::sync::Arc;
use std::time::{Duration, Instant};

use sandlease::Config;
use sandlease::gate::{Bridge, Gate, Meter, Prices};
use sandlease::paperclip::BridgePreset;
use sandlease::sandbox::http::Method;
use sandlease::sandbox::{Access, Command, LeaseRequest, Route};
use sandlease::testing::LoopbackNetwork;

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

const BYTES: usize = 1 << 30;
const PROMPT_BYTES: usize = 100_000;
const CALLS: usize = 500;

fn serve(each: fn(TcpStream) -> Result<()>) -> Result<u16> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let port = listener.local_addr()?.port();
    std::thread::spawn(move || {
        listener
            .incoming()
            .flatten()
            .for_each(|stream| drop(std::thread::spawn(move || each(stream))));
    });
    Ok(port)
}

/// With no encryption to hide behind, which is the hardest case for a proxy.
fn bulk(mut stream: TcpStream) -> Result<()> {
    let mut block = vec![0; 256 * 1024];
    let _opening = stream.read(&mut block)?;
    write!(stream, "HTTP/1.1 200 OK\r\ncontent-length: {BYTES}\r\n\r\n")?;
    Ok((0..BYTES / block.len()).try_for_each(|_| stream.write_all(&block))?)
}

fn api(stream: TcpStream) -> Result<()> {
    let mut closes = false;
    for line in BufReader::new(&stream).lines() {
        let line = line?;
        closes |= line.eq_ignore_ascii_case("connection: close");
        if line.is_empty() {
            let connection = if closes { "close" } else { "keep-alive" };
            let reply =
                format!("HTTP/1.1 200 OK\r\nconnection: {connection}\r\ncontent-length: 0\r\n\r\n");
            (&stream).write_all(reply.as_bytes())?;
        }
    }
    Ok(())
}

fn download(address: &str, connect: Option<&str>, opening: &[u8]) -> Result<Duration> {
    let (start, mut stream, mut block) =
        (Instant::now(), TcpStream::connect(address)?, vec![0; 256 * 1024]);
    if let Some(target) = connect {
        stream.write_all(format!("CONNECT {target} HTTP/1.1\r\n\r\n").as_bytes())?;
        let _established = stream.read(&mut block)?;
    }
    stream.write_all(opening)?;
    let mut got = 0;
    while got < BYTES {
        got += Some(stream.read(&mut block)?).filter(|read| *read > 0).ok_or("it was cut short")?;
    }
    Ok(start.elapsed())
}

fn median(mut times: Vec<Duration>) -> Duration {
    times.sort_unstable();
    times[times.len() / 2]
}

fn proxy() -> Result<()> {
    let (port, listener) = (serve(bulk)?, TcpListener::bind("127.0.0.1:0")?);
    let (site, proxy) = (format!("site.test:{port}"), listener.local_addr()?.to_string());
    let mut gate = Gate::on(Arc::new(LoopbackNetwork));
    gate.serve_proxy(listener, &Access::default().with_host(site.parse()?))?;
    let tls = rustls::ClientConfig::builder_with_provider(
        rustls::crypto::aws_lc_rs::default_provider().into(),
    )
    .with_safe_default_protocol_versions()?
    .with_root_certificates(rustls::RootCertStore::empty());
    let mut hello = Vec::new();
    rustls::ClientConnection::new(tls.with_no_client_auth().into(), "site.test".try_into()?)?
        .write_tls(&mut hello)?;

    let mut times = [Vec::new(), Vec::new(), Vec::new()];
    for _ in 0..9 {
        times[0].push(download(&format!("127.0.0.1:{port}"), None, &hello)?);
        times[1].push(download(&proxy, Some(&site), &hello)?);
        times[2].push(download(
            &proxy,
            None,
            format!("GET http://{site}/ HTTP/1.1\r\n\r\n").as_bytes(),
        )?);
    }
    let [direct, tunnel, plain] =
        times.map(|times| BYTES as f64 / 1e6 / median(times).as_secs_f64());
    for (what, rate) in [("a CONNECT tunnel", tunnel), ("plain HTTP", plain)] {
        let share = 100.0 * rate / direct;
        println!(
            "row | A download by {what}, and direct | {rate:.0} MB/s against {direct:.0} | {share:.0}%"
        );
    }
    Ok(())
}

/// Streams 200 events at once. A paced one first waits 10 ms, and then 0.1 ms between events, which
/// is still some fifty times quicker than a real model.
fn model(stream: TcpStream) -> Result<()> {
    stream.set_nodelay(true)?;
    let (mut reader, mut line) = (BufReader::new(&stream), String::new());
    while reader.read_line(&mut line)? > 0 {
        if !line.ends_with("\r\n\r\n") {
            continue;
        }
        reader.read_exact(&mut vec![0; PROMPT_BYTES])?;
        let is_paced = std::mem::take(&mut line).contains("paced");
        let pause =
            |micros| std::thread::sleep(Duration::from_micros(micros * u64::from(is_paced)));
        let event = |data: &str| {
            (&stream).write_all(format!("{:x}\r\ndata: {data}\n\n\r\n", data.len() + 8).as_bytes())
        };
        pause(10_000);
        (&stream).write_all(b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n")?;
        event(r#"{"type":"message_start","message":{"usage":{"input_tokens":25000}}}"#)?;
        for _ in 0..200 {
            pause(100);
            event(
                r#"{"type":"content_block_delta","index":0,"delta":{"type":"text_delta","text":"some words"}}"#,
            )?;
        }
        event(r#"{"type":"message_delta","usage":{"output_tokens":400}}"#)?;
        (&stream).write_all(b"0\r\n\r\n")?;
    }
    Ok(())
}

/// The time to the reply's first byte, and to its last.
fn call(mut stream: &TcpStream, request: &[u8]) -> Result<[Duration; 2]> {
    let (start, mut first, mut reply, mut block) =
        (Instant::now(), None, Vec::new(), [0; 32 * 1024]);
    stream.write_all(request)?;
    while !reply.ends_with(b"\r\n0\r\n\r\n") {
        let read =
            Some(stream.read(&mut block)?).filter(|read| *read > 0).ok_or("it was cut short")?;
        first.get_or_insert_with(|| start.elapsed());
        reply.extend(&block[..read]);
    }
    Ok([first.unwrap_or_default(), start.elapsed()])
}

fn meter() -> Result<()> {
    let (api, listener) =
        (format!("127.0.0.1:{}", serve(model)?), TcpListener::bind("127.0.0.1:0")?);
    let route =
        Route::new("URL", &format!("http://{api}"))?.with_endpoint(Method::POST, "/v1/messages");
    let streams = [TcpStream::connect(listener.local_addr()?)?, TcpStream::connect(api)?];
    streams.iter().try_for_each(|stream| stream.set_nodelay(true))?;
    let mut gate = Gate::new();
    gate.serve_route(listener, Meter::new(Prices::default()).with_cap(1e6).attach(route))?;
    let body =
        format!(r#"{{"model":"claude-sonnet-4-5","system":"{}"}}"#, "a".repeat(PROMPT_BYTES - 41));
    for pace in ["paced", "instant"] {
        let request = format!(
            "POST /v1/messages?{pace} HTTP/1.1\r\ncontent-length: {}\r\n\r\n{body}",
            body.len()
        );
        let round = |_| streams.iter().map(|it| call(it, request.as_bytes())).collect();
        let rounds: Vec<Vec<_>> = (0..100).map(round).collect::<Result<_>>()?;
        for (at, what) in ["first byte", "whole time"].into_iter().enumerate() {
            let [metered, direct] =
                [0, 1].map(|way| median(rounds.iter().map(|it| it[way][at]).collect()));
            let ratio = metered.div_duration_f64(direct);
            println!(
                "row | The {what} of {pace} replies, and direct | {metered:.2?} against {direct:.2?} | {ratio:.2}"
            );
        }
    }
    Ok(())
}

async fn bridge() -> Result<()> {
    let (url, state) = (format!("http://127.0.0.1:{}", serve(api)?), tempfile::tempdir()?);
    let mut config = Config::default();
    config.state_dir = Some(state.path().into());
    let (runner, mut request) = (config.runner()?, LeaseRequest::default());
    let bridge = Bridge::paperclip(&url, &"token".into())?;
    bridge.prepare(&mut request.access, runner.leases().provider().capabilities(), "run")?;
    let lease = runner.leases().acquire(request).await?;

    // Each call has a connection of its own, as an agent's has. curl times them itself.
    let script = format!(
        r#"curl -sf -H "Authorization: Bearer $PAPERCLIP_API_KEY" -H 'Connection: close' \
            -w '%{{time_total}}\n' "$PAPERCLIP_API_URL/api/issues/[1-{CALLS}]""#
    );
    let mut times = [Vec::new(), Vec::new()];
    for _ in 0..5 {
        let mut direct = process::Command::new("/bin/sh");
        direct.args(["-c", &script]).env_clear().env("PAPERCLIP_API_URL", &url);
        let outputs =
            [lease.output(Command::shell(&script)).await?.into_stdout()?, direct.output()?.stdout];
        for (times, output) in times.iter_mut().zip(outputs) {
            for line in String::from_utf8(output)?.lines() {
                times.push(Duration::from_secs_f64(line.parse()?));
            }
        }
    }
    let [bridged, direct] = times.map(median);
    println!(
        "row | A bridge call, and direct | {bridged:.2?} against {direct:.2?} | {:.2}",
        bridged.div_duration_f64(direct)
    );
    Ok(lease.release().await.map(drop)?)
}

#[tokio::main]
async fn main() -> Result<()> {
    proxy()?;
    meter()?;
    bridge().await
}
