//! Limits under cgroup v2 and systemd. `tests/peers/vm/run` runs the local ones as three users.

use serde_json::json;

use crate::fixture::*;

const MEMORY_HOG: &str = "echo kept > work; perl -e '$a = 1; $a x= 3e8; sleep 60'; sleep 60";

/// `root`, `user` under their own systemd, or a user's login `session`.
fn who() -> String {
    std::env::var("SANDLEASE_VM").unwrap_or_else(|_| panic!("run this with scripts/test --vm"))
}

fn groups_left() -> String {
    finish(Machine::new().command("find").args(["/sys/fs/cgroup", "-name", "sandlease-*"])).stdout
}

#[test]
#[ignore = "needs scripts/test --vm"]
fn local_limits_are_kept_by_a_cgroup_where_one_can_be_had() {
    let means = if who() == "session" { "a watchdog" } else { "a cgroup" };
    let machine = Machine::new();
    let probed = machine.call(&["probe", "--memory=128M"]).stdout;
    assert!(probed.contains(&format!("128 MiB of memory, by {means}")), "{probed}");
    for (flag, hog, saying) in [
        ("--memory=128M", MEMORY_HOG, "memory limit of 128 MiB"),
        (
            "--processes=30",
            "echo kept > work; for _ in $(seq 60); do sleep 60 & done; wait",
            "30 processes",
        ),
    ] {
        machine.call(&["exec", flag, "sh", "-c", hog]).refused(137, saying);
        assert_eq!(changed_paths(&machine.call(&["show", "last", "--json"]).json()), ["work"]);
    }
    crate::engines::fills_the_disk(&machine, &["--disk=20M"], "limit of 20 MiB");
    machine.assert_nothing_is_left();
    assert_eq!(groups_left(), "");
}

#[test]
#[ignore = "needs scripts/test --vm"]
fn a_local_sandbox_gets_its_share_of_the_cpus() {
    who();
    let spin =
        "TIMEFORMAT=%P; time (for _ in 1 2; do timeout 8 sh -c 'while :; do :; done' & done; wait)";
    let used = Machine::new().call(&["exec", "--cpus=1", "bash", "-c", spin]);
    let percent: f64 = used.stderr.lines().find_map(|it| it.parse().ok()).unwrap();
    assert!(percent < 120.0, "{used:#?}");
}

#[test]
#[ignore = "needs scripts/test --vm"]
fn a_container_has_its_limits_and_cannot_fill_the_disk() {
    who();
    let machine = Machine::with_config(&json!({"provider": "docker", "image": "localhost/base:1"}));
    let look = "cd /sys/fs/cgroup; cat memory.max memory.swap.max cpu.max pids.max";
    let limited = ["exec", "--memory=128M", "--cpus=1", "--processes=50", "sh", "-c"];
    let seen = machine.call(&[&limited[..], &[look]].concat()).success();
    assert_eq!(seen, "134217728\n0\n100000 100000\n50\n");
    let killed = machine.call(&[&limited[..], &["perl -e '$a = 1; $a x= 3e8'; echo $?"]].concat());
    assert_eq!(killed.success(), "137\n");
    crate::engines::fills_the_disk(&machine, &[], "passed its disk limit");
}
