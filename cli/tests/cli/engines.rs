//! What must hold on Docker, Podman and Kubernetes alike. `tests/peers/engines/run` starts them.

use std::net::TcpListener;
use std::sync::Arc;
use std::time::Duration;

use rustix::process::Signal;
use sandlease::Config;
use sandlease::runner::{Credential, Workspace};
use sandlease::sandbox::{Labels, conformance};
use sandlease::testing::{LoopbackNetwork, Reply, ScriptedModel};
use serde_json::Value;
use tokio::runtime::Runtime;

use crate::fixture::*;

/// Refuses to go on outside the tests' namespaces, where the engine would be the user's own.
pub(crate) fn machine_for(engines: &str, config: &Value, more: Value) -> Machine {
    let running = std::env::var("SANDLEASE_ENGINES").unwrap_or_default();
    assert_eq!(running, engines, "run this with scripts/test --{engines}");
    let mut config = config.clone();
    more.as_object().unwrap().iter().for_each(|(key, value)| config[key] = value.clone());
    Machine::with_config(&config)
}

pub(crate) fn config_of(machine: &Machine) -> Config {
    let mut config = Config::default().with_file(machine.path("config.json")).unwrap();
    (config.state_dir, config.claude) = (Some(machine.path("state")), Some(claude()));
    config.network = Arc::new(LoopbackNetwork);
    config
}

pub(crate) fn conforms(machine: &Machine) {
    let config = config_of(machine);
    let provider = config.runner().unwrap().leases().provider().clone();
    let suite = conformance::run_with_host(provider, config.spec(), "suite.test");
    let report = Runtime::new().unwrap().block_on(suite);
    assert!(report.passed(), "{report}");
}

/// `engine_says` prints all that the engine shows of its sandboxes.
pub(crate) fn runs_checks_approves_and_resumes(machine: &Machine, engine_says: &str) {
    const VARIABLE: &str = "variable-marker-5f1c";
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let serve =
        "openssl req -x509 -newkey ed25519 -nodes -subj /CN=site -keyout ~/pem -out ~/pem &&
        exec openssl s_server -www -cert ~/pem -accept 127.0.0.1:$0";
    let mut site = machine.command("sh").args(["-c", serve, &port.to_string()]).spawn().unwrap();
    let fetch = format!("until curl -sfk https://site.test:{port} > fetched; do sleep 0.5; done");
    let model = ScriptedModel::start([Reply::bash(fetch), Reply::text("Ok.")]).unwrap();
    let mut config = config_of(machine).with_env("OWN", VARIABLE).unwrap();
    (config.credential, config.base_url) =
        (Some(Credential::ApiKey(KEY.into())), Some(model.url()));
    config.check = Some(r#"test -s fetched && test -n "$OWN""#.to_owned());
    let task = config.task("Fetch").unwrap().with_run_id("first");
    let task = task.with_workspace(Workspace::folder(machine.path("repo")).unwrap());
    let runtime = Runtime::new().unwrap();
    let run = runtime.block_on(async { config.runner().unwrap().start(task).unwrap() });

    let request = machine.wait_for_request("site.test");
    let said = finish(machine.command("bash").args(["-ec", engine_says])).success();
    let name = machine.leases()[0]["sandbox"].as_str().unwrap().to_owned();
    assert!(said.contains(&name), "{said}");
    assert!(!said.contains("marker-5f1c"), "{said}");
    // Only Claude Code's program and the images' layers are larger.
    let search = r#"find /var/lib /var/log /run -type f -size -100M -mmin -5 -not -path '*/proc/*' \
        -exec grep -ahosF -e "$0" -e "$1" -e "$2" {} + | sort -u"#;
    // `find` can give up when another test removes a container under it.
    wait_until("a search that finds the sandbox's name", || {
        let found = finish(machine.command("sh").args(["-c", search, KEY, VARIABLE, &name])).stdout;
        assert!(!found.contains("marker-5f1c"), "{found}");
        found.contains(&name)
    });
    machine.call(&["approvals", "approve", &request]).success();
    let report = runtime.block_on(run.finish()).unwrap();
    site.kill().and_then(|()| site.wait()).unwrap();
    assert!(
        report.outcome.is_success() && report.check.unwrap().is_success(),
        "{:?}",
        report.outcome
    );

    let model = ScriptedModel::start([Reply::bash("cp fetched copy"), Reply::text("Ok.")]).unwrap();
    let report = machine.run(&model, &["--resume=first", "--check=test -s copy", "--apply"]).json();
    assert_eq!(changed_paths(&report), ["copy", "fetched"]);
    assert!(model.requests()[0].body().to_string().contains("site.test"));
    assert_eq!(machine.leases(), [""; 0]);
}

pub(crate) fn killed_callers_leave_nothing(machine: &Machine) {
    let start = || {
        let mut exec = machine.sandlease(&["exec", "true"]);
        exec.current_dir("/").spawn().unwrap()
    };
    let timed = std::time::Instant::now();
    wait(start()).success();
    let whole = timed.elapsed();
    for number in 0..25 {
        // Two at a time, at moments spread over a whole run.
        let children = [start(), start()];
        for (child, share) in children.into_iter().zip([number * 7 % 25, 3]) {
            std::thread::sleep(whole * share / 25);
            signal(&child, Signal::KILL);
            wait(child);
        }
    }
    // A create that got no answer may land for some seconds yet.
    wait_until("an empty store", || {
        machine.call(&["gc"]);
        std::thread::sleep(Duration::from_secs(1));
        machine.leases().is_empty()
    });
    let runner = config_of(machine).runner().unwrap();
    let ours = [(sandlease::naming::OWNER_LABEL.to_owned(), runner.leases().owner().to_owned())];
    let left =
        Runtime::new().unwrap().block_on(runner.leases().provider().list(&Labels::from(ours)));
    assert_eq!(left.unwrap(), []);
}

/// For an image with `own-user.tar`, whose tool needs its user's home as rustup does.
pub(crate) fn has_the_images_user(machine: &Machine) {
    let script = "id -u; tool; touch /home/ci/.tool/new made; git status -s";
    assert_eq!(machine.call(&["exec", "sh", "-ec", script]).success(), "1001\nstable\n?? made\n");
}

/// A command that edits a file and then writes without end.
pub(crate) fn fills_the_disk(machine: &Machine, flags: &[&str], saying: &str) {
    let hog = "echo kept > work; while :; do head -c 8M /dev/zero; sleep 0.02; done > /tmp/hog";
    machine
        .call(&[&["exec", "--timeout=15m"], flags, &["sh", "-c", hog]].concat())
        .refused(137, saying);
    let run = machine.call(&["show", "last", "--json"]).json();
    assert_eq!((changed_paths(&run), run["error_kind"].as_str()), (vec!["work"], Some("limit")));
    assert_eq!(machine.leases(), [""; 0]);
}
