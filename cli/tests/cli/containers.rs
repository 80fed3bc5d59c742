//! Docker, Podman and rootless Podman.

use sandlease::sandbox::Command;
use serde_json::{Value, json};

use crate::{engines::*, fixture::*};

const DOCKER: &str = "unix:///run/docker.sock";
const PODMAN: &str = "unix:///run/root/podman.sock";
const ROOTLESS: &str = "unix:///run/rootless/podman.sock";

fn on(host: &str) -> Machine {
    let config = json!({"dockerHost": host, "image": "localhost/base:1"});
    let machine = machine_for("containers", &config, json!({}));
    // Here the rootless engine is another user's, who must reach the links to our programs.
    std::fs::create_dir_all(machine.path("state/programs")).unwrap();
    finish(machine.command("chmod").arg("o+x").args(["", "state"].map(|it| machine.path(it))))
        .success();
    machine
}

macro_rules! on_each {
    ($($engine:ident $host:ident),*) => {$(
        mod $engine {
            use super::*;

            #[test]
            #[ignore = "needs scripts/test --containers"]
            fn it_conforms() {
                conforms(&on($host));
            }

            #[test]
            #[ignore = "needs scripts/test --containers"]
            fn a_run_is_checked_approved_and_resumed_and_the_engine_sees_no_secret() {
                let says = format!(
                    "export DOCKER_HOST={}; for id in $(docker ps -q); do docker inspect $id || true; done
                    timeout 2 docker events --since 1 | grep ' container '",
                    $host
                );
                runs_checks_approves_and_resumes(&on($host), &says);
            }

            #[test]
            #[ignore = "needs scripts/test --containers"]
            fn a_container_is_confined_and_has_the_limits_asked_for_or_is_refused() {
                is_confined($host);
            }

            #[test]
            #[ignore = "needs scripts/test --containers"]
            fn a_parked_container_outlasts_an_update_of_claude_code() {
                outlasts_an_update($host);
            }
        }
    )*};
}
on_each!(docker DOCKER, podman PODMAN, rootless ROOTLESS);

fn is_confined(host: &str) {
    let machine = on(host);
    let look =
        "id -u; ls /sys/class/net; grep -E '^(CapBnd|NoNewPrivs)' /proc/self/status | tr -d '\t'";
    let seen = machine.call(&["exec", "sh", "-c", look]).success();
    assert_eq!(seen, "1000\nlo\nCapBnd:0000000000000000\nNoNewPrivs:1\n");

    let login = "PATH=/bin; . /etc/profile.d/sandlease.sh; echo $PATH";
    assert_eq!(machine.call(&["exec", "sh", "-c", login]).success(), "/bin:/opt/sandlease/bin\n");

    let hog =
        ["exec", "--memory=64M", "--cpus=1", "--processes=50", "perl", "-e", "$a = 1; $a x= 2e8"];
    let is_v1 = !std::path::Path::new("/sys/fs/cgroup/cgroup.controllers").exists();
    match machine.call(&hog) {
        refused if host == ROOTLESS && is_v1 => {
            refused.refused(2, "does not enforce the memory limit")
        }
        killed => assert!(
            killed.code == Some(137) || host == ROOTLESS && killed.code > Some(1),
            "{killed:?}"
        ),
    }
    machine.call(&["exec", "--disk=1G", "true"]).refused(2, "--disk");
    machine.call(&["exec", "--image=localhost/absent", "true"]).refused(2, "cannot pull");
    assert_eq!(machine.leases(), [""; 0]);
}

fn outlasts_an_update(host: &str) {
    let machine = on(host);
    let exec = |version: &str, script: &str| {
        let claude = machine.path(version).join("claude");
        std::fs::create_dir(machine.path(version)).unwrap();
        std::fs::copy("/bin/true", &claude).unwrap();
        let path = format!("{}:/usr/bin", machine.path(version).display());
        let mut exec = machine.sandlease(&["exec", "--reuse=k", "sh", "-c", script]);
        let said = finish(exec.env("PATH", path)).success();
        std::fs::remove_file(claude).unwrap();
        said
    };
    exec("1", "echo kept > ~/file");
    assert_eq!(exec("2", "claude && cat ~/file"), "kept\n");
    machine.call(&["rm", "k"]).success();
}

#[test]
#[ignore = "needs scripts/test --containers"]
fn the_proxy_comes_back_after_a_restart() {
    let machine = on(DOCKER);
    let config = config_of(&machine);
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let leases = config.runner().unwrap().leases().clone();
        let lease = leases.acquire(config.lease_request().unwrap()).await.unwrap();
        let name = lease.sandbox().name.as_str();
        finish(machine.command("docker").args(["restart", "-t0", name])).success();
        // The first command may be the one that finds the old relay gone.
        let _ = lease.output(Command::new("true")).await;
        let said = lease.output(Command::shell("curl -s http://site.test")).await.unwrap().stdout;
        assert!(String::from_utf8_lossy(&said).contains("sandlease gate"), "{said:?}");
        lease.release().await.unwrap();
    });
}

#[test]
#[ignore = "needs scripts/test --containers"]
fn fifty_killed_callers_leave_nothing() {
    killed_callers_leave_nothing(&on(DOCKER));
}

#[test]
#[ignore = "needs scripts/test --containers"]
fn the_engine_is_found_as_its_command_finds_it_and_a_parked_container_is_stopped() {
    let machine = machine_for("containers", &json!({"provider": "docker"}), json!({}));
    let place = |name: &str, value: &str| {
        finish(machine.sandlease(&["status", "--json"]).env(name, value)).json()["location"].clone()
    };
    assert_eq!(place("UNUSED", ""), DOCKER);
    assert_eq!(place("DOCKER_HOST", PODMAN), PODMAN);
    let context = json!({"Name": "other", "Endpoints": {"docker": {"Host": ROOTLESS}}});
    machine.write("home/.docker/contexts/meta/0/meta.json", context.to_string());
    assert_eq!(place("DOCKER_CONTEXT", "other"), ROOTLESS);

    machine.call(&["exec", "true"]).refused(2, "name an image");
    let exec = |script| {
        machine.call(&["exec", "--image=localhost/base:1", "--reuse=k", "sh", "-c", script])
    };
    exec("echo kept > ~/file").success();
    let name = machine.leases()[0]["sandbox"].as_str().unwrap().to_owned();
    let shown: Value = finish(machine.command("docker").args(["inspect", &name])).json();
    assert_eq!(shown[0]["State"]["Running"], false);
    assert_eq!(exec("cat ~/file").success(), "kept\n");
    machine.call(&["rm", "k"]).success();

    let probed = machine.call(&["probe", "--image=localhost/base:1"]);
    assert!(
        probed.stdout.contains("ok      sandbox") && probed.stdout.contains("Containerfile"),
        "{probed:?}"
    );
}
