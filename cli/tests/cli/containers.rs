//! Docker, Podman and rootless Podman.

use serde_json::{Value, json};

use crate::{engines::*, fixture::*};

const DOCKER: &str = "unix:///run/docker.sock";
const PODMAN: &str = "unix:///run/root/podman.sock";
const ROOTLESS: &str = "unix:///run/rootless/podman.sock";

fn on(host: &str) -> Machine {
    machine_for("containers", &json!({"dockerHost": host, "image": "localhost/base:1"}), json!({}))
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
                    timeout 1 docker events --since 1 || true",
                    $host
                );
                runs_checks_approves_and_resumes(&on($host), &says);
            }

            #[test]
            #[ignore = "needs scripts/test --containers"]
            fn a_container_is_confined_and_has_the_limits_asked_for_or_is_refused() {
                is_confined($host);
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
