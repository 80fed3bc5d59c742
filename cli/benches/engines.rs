//! What a container or a pod costs, as a ratio to the engine's own command, in one run.
//!
//! `scripts/bench --containers` or `scripts/bench --kubernetes`
#![allow(clippy::print_stdout)]

mod turns;

use std::io::{Read, Write};
use std::net::TcpListener;
use std::sync::Arc;
use std::{env, process};

use sandlease::Config;
use sandlease::sandbox::Command;
use sandlease::testing::LoopbackNetwork;
use serde_json::json;
use turns::{Result, compare, run};

const ROUNDS: usize = 30;
const MEBIBYTES: usize = 512;

fn command(line: &str) -> process::Command {
    let (program, args) = line.split_once(' ').unwrap_or((line, ""));
    let mut command = process::Command::new(program);
    command.args(args.split(' ')).current_dir("/");
    command
}

fn serve_zeros() -> Result<u16> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let port = listener.local_addr()?.port();
    std::thread::spawn(move || {
        let zeros = vec![0; 1 << 20];
        for mut stream in listener.incoming().flatten() {
            let _ = stream.read(&mut [0; 4096]);
            let _ =
                write!(stream, "HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n", MEBIBYTES << 20);
            let _ = (0..MEBIBYTES).try_for_each(|_| stream.write_all(&zeros));
        }
    });
    Ok(port)
}

fn main() -> Result<()> {
    let Ok(engines) = env::var("SANDLEASE_ENGINES") else {
        println!("skipped: run this with scripts/bench --containers or --kubernetes");
        return Ok(());
    };
    let (state, port) = (tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?, serve_zeros()?);
    let (provider, image) = match engines.as_str() {
        "containers" => ("docker", "localhost/base:1"),
        _ => ("kubernetes", "localhost/agent:1"),
    };
    if provider == "docker" {
        let mut cold = process::Command::new(env!("CARGO_BIN_EXE_sandlease"));
        cold.args(["exec", "--provider", provider, "--image", image, "true"]).current_dir("/");
        cold.env_clear().env("SANDLEASE_STATE_DIR", state.path());
        for flags in ["--rm", "--rm --network=none"] {
            let mut peer = command(&format!("docker run {flags} {image} true"));
            compare(
                &format!("cold exec, docker run {flags}"),
                ROUNDS,
                || run(&mut cold),
                || run(&mut peer),
            )?;
        }
    }

    let settings =
        json!({"provider": provider, "image": image, "allowHosts": [format!("site.test:{port}")]});
    let mut config = Config::default().with_json(&settings.to_string())?;
    (config.state_dir, config.network) = (Some(state.path().into()), Arc::new(LoopbackNetwork));
    let runtime = tokio::runtime::Runtime::new()?;
    let lease = runtime.block_on(config.runner()?.leases().acquire(config.lease_request()?))?;
    let ours = |script: &str| {
        Ok(runtime.block_on(lease.output(Command::shell(script)))?.into_stdout().map(drop)?)
    };
    let exec = match provider {
        "docker" => format!("docker exec -i {}", lease.sandbox().name),
        _ => format!("kubectl exec -i {} --", lease.sandbox().name),
    };
    let mut peer = command(&format!("{exec} sh -c true"));
    compare("a command in a live lease, exec", ROUNDS, || ours("true"), || run(&mut peer))?;

    let fetch = format!("curl -sf -o /dev/null http://site.test:{port}");
    let mut peer = process::Command::new("sh");
    // containerd cuts an exec's input once its stdout closes, so that stays open and gives the count.
    let count = format!("{exec} sh -c 'dd of=/dev/null bs=1M 2>&1'");
    let send = format!("head -c {MEBIBYTES}M /dev/zero | {count}");
    peer.args(["-c", &format!("{send} | grep -q '^{} bytes'", MEBIBYTES << 20)]);
    compare("a download, the same bytes into exec", 5, || ours(&fetch), || run(&mut peer))?;
    runtime.block_on(lease.release())?;
    Ok(())
}
