//! The real pip installs from a registry that needs a token, which the agent then cannot get.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex};

use sandlease::runner::{Credential, Workspace};
use serde_json::json;
use tokio::runtime::Runtime;

use crate::engines::config_of;
use crate::fixture::*;

const TOKEN: &str = "registry-token-9d2e71";
/// `me:TOKEN`, as pip sends it.
const BASIC: &str = "bWU6cmVnaXN0cnktdG9rZW4tOWQyZTcx";
/// Finds both forms and the decoys, and not itself.
const PATTERN: &str = "registry-toke[n]-[a-z0-9]*|bWU6cmVnaXN0cn[k]";
const WHEEL: &str = "private-1-py3-none-any.whl";

/// Gives its port, and whether each request so far had the token.
fn serve(machine: &Machine) -> (u16, Arc<Mutex<Vec<bool>>>) {
    machine.write("wheel/private.py", "print('from the private package')\n");
    let info = |name, text| machine.write(&format!("wheel/private-1.dist-info/{name}"), text);
    info("METADATA", "Metadata-Version: 2.1\nName: private\nVersion: 1\n");
    info("WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n");
    info("RECORD", "");
    let zip = ["-c", "cd ../wheel; python3 -m zipfile -c ../wheel.zip *"];
    finish(machine.command("sh").args(zip)).success();
    let wheel = std::fs::read(machine.path("wheel.zip")).unwrap();

    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (port, heard) = (listener.local_addr().unwrap().port(), Arc::new(Mutex::new(Vec::new())));
    let log = heard.clone();
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let lines = BufReader::new(&stream).lines().map_while(Result::ok);
            let head: String = lines.take_while(|it| !it.is_empty()).collect();
            log.lock().unwrap().push(head.contains(BASIC));
            let (status, body) = match (head.contains(BASIC), head.contains(WHEEL)) {
                (false, _) => (401, Vec::new()),
                (true, false) => (200, format!("<a href='/{WHEEL}'>{WHEEL}</a>").into()),
                (true, true) => (200, wheel.clone()),
            };
            let head = format!(
                "HTTP/1.1 {status} -\r\ncontent-type: text/html\r\ncontent-length: {}\r\n\
                 connection: close\r\n\r\n",
                body.len()
            );
            let _ = stream.write_all(&[head.as_bytes(), &body].concat());
        }
    });
    (port, heard)
}

/// `host_says` prints, while the agent is at work, what is kept of its sandbox and the snapshot.
pub(crate) fn only_the_preparation_gets_in(machine: &Machine, host_says: &str) {
    let (port, heard) = serve(machine);
    let mut config = config_of(machine).with_env("DECOY", "registry-token-variable").unwrap();
    config.credential = Some(Credential::ApiKey(KEY.into()));
    config.prepare_hosts = vec![format!("registry.test:{port}").parse().unwrap()];
    config.prepare = Some(
        "python3 -m pip install --disable-pip-version-check --trusted-host registry.test \
         --target ~/packages private && printf registry-token-%s disk > ~/packages/decoy"
            .to_owned(),
    );
    let work = format!(
        "PYTHONPATH=~/packages python3 -c 'import private'
        curl -so /dev/null -w '%{{http_code}}\\n' http://registry.test:{port}/simple/private/
        {{ env; cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline
          find / \\( -path /proc -o -path /sys -o -path /usr \\) -prune -o -type f -mmin -30 \
            -size -50M -exec cat {{}} +
        }} 2> /dev/null | grep -aoE '{PATTERN}' | sort -u"
    );
    let runtime = Runtime::new().unwrap();
    for prepared in ["made", "reused"] {
        let (model, wait_for_agent) = holding_model(work.clone());
        config.base_url = Some(model.url());
        let index = format!("http://me:{TOKEN}@registry.test:{port}/simple");
        let task = config.task("Use it").unwrap().with_prepare_secret("PIP_INDEX_URL", index);
        let task = task.with_workspace(Workspace::folder(machine.path("repo")).unwrap());
        let run = runtime.block_on(async { config.runner().unwrap().start(task).unwrap() });

        let hold = wait_for_agent();
        let search = format!("{{ {host_says}; }} | grep -aoE '{PATTERN}' | sort -u");
        let kept = finish(machine.command("bash").args(["-eo", "pipefail", "-c", &search]));
        drop(hold);
        let report = json!(runtime.block_on(run.finish()).unwrap());
        assert_eq!((&report["status"], &report["prepared"]), (&json!("success"), &json!(prepared)));
        assert_eq!(
            tool_results(&model)[0].split("\n\n").next().unwrap().trim(),
            "from the private package\n403\nregistry-token-disk\nregistry-token-variable"
        );
        let kept = kept.success();
        assert!(
            kept.contains("-disk") && !kept.contains(TOKEN) && !kept.contains("bWU6"),
            "{kept}"
        );
        assert_eq!(*heard.lock().unwrap(), [true, true]);
    }
    machine.call(&["rm", machine.leases()[0]["id"].as_str().unwrap()]).success();
}

#[test]
fn on_local_only_the_preparation_gets_in() {
    let state = "find ../state -type f -readable -exec cat {} + 2> /dev/null || true";
    only_the_preparation_gets_in(&Machine::with_config(&json!({})), state);
}
