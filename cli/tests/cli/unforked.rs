//! `--prepare` on providers that have no forks, where the command runs in each new sandbox.

use rustix::process::Signal;
use sandlease::testing::ScriptedModel;
use sandlease_peers::{Boxd, ShoreGuard};
use serde_json::json;

use crate::fixture::*;

const TOKEN: &str = "token-marker-3c9e";

fn sh(machine: &Machine, flags: &[&str], script: &str) -> std::process::Command {
    let is_prepared = flags.iter().any(|it| it.starts_with("--prepare="));
    let secret = Vec::from_iter(is_prepared.then_some("--prepare-env=TOKEN"));
    let args = [&["exec"], &secret[..], flags, &["sh", "-c", script]].concat();
    let mut command = machine.sandlease(&args);
    command.env("TOKEN", TOKEN);
    command
}

pub(crate) fn runs_in_each_new_sandbox(machine: &Machine) {
    let prepare =
        "--prepare=date +%N > ~/id; echo ${#TOKEN} > made; setsid sleep 600 &>/dev/null &";
    let look =
        "cat made ~/id; { env; cat /proc/[0-9]*/cmdline /proc/[0-9]*/environ; } 2> /dev/null |
        tr '\\0' ' ' | grep -ao -e 'marker-3c9[e]' -e 'slee[p] 600'; true";
    let run = |reuse: &[&str]| {
        let said = finish(&mut sh(machine, &[&[prepare], reuse].concat(), look)).success();
        let run = machine.call(&["show", "last", "--json"]).json();
        assert!(said.starts_with("17\n") && said.lines().count() == 2, "{said}");
        assert_eq!(changed_paths(&run), [""; 0]);
        (said, run["prepared"].as_str().unwrap().to_owned())
    };
    let [alone, first, second] = [&[][..], &["--reuse=k"], &["--reuse=k"]].map(run);
    assert_eq!([alone.1, first.1, second.1], ["made", "made", "reused"]);
    assert!(alone.0 != first.0 && first.0 == second.0);
    machine.call(&["rm", "k"]).success();

    for file in ["~/.npmrc", "/tmp/pip.log"] {
        let leak = format!("--prepare=echo $TOKEN > {file}");
        let failed = finish(&mut sh(machine, &[&leak, "--reuse=k"], "echo ran"));
        assert!(failed.stdout.is_empty() && failed.stderr.contains(&file[1..]), "{failed:?}");
        failed.refused(1, "prepare_failed");
        assert_eq!(machine.leases(), [""; 0]);
    }
}

fn has_its_hosts_only_while_it_runs(machine: &Machine) {
    let site = ScriptedModel::start([]).unwrap();
    let host = site.url().replace("http://127.0.0.1", "site.test");
    let fetch = format!("curl -s http://{host} | grep -c scripted");
    let flags = [&*format!("--prepare={fetch} > ~/got"), &format!("--prepare-allow={host}")];
    let said = finish(&mut sh(machine, &flags, &format!("cat ~/got; {fetch}; true"))).success();
    assert_eq!((&*said, site.requests().len()), ("1\n0\n", 1));
}

fn a_killed_one_reaches_no_agent(machine: &Machine) {
    let prepare =
        "--prepare=echo $TOKEN > ~/rc; test -e go || { echo waits; sleep 600; }; rm -f ~/rc";
    for next in [&[prepare, "--reuse=k"][..], &["--reuse=k"]] {
        let _ = std::fs::remove_file(machine.path("repo/go"));
        let mut child = sh(machine, &[prepare, "--reuse=k"], "true").spawn().unwrap();
        let mut lines =
            std::io::BufRead::lines(std::io::BufReader::new(child.stderr.take().unwrap()));
        assert!(lines.any(|it| it.unwrap() == "waits"));
        signal(&child, Signal::KILL);
        wait(child);
        let killed = machine.leases().remove(0);
        machine.write("repo/go", "");
        finish(&mut sh(machine, next, "test ! -e ~/rc")).success();
        let [lease] = &machine.leases()[..] else { panic!("{:?}", machine.leases()) };
        assert_ne!(lease["sandbox"], killed["sandbox"]);
        machine.call(&["rm", "k"]).success();
    }
}

macro_rules! on_each {
    ($($provider:ident $server:ident),*) => {$(
        mod $provider {
            use super::*;

            fn machine() -> Machine {
                crate::$provider::machine_on($server::shared(), json!({}))
            }

            #[test]
            fn it_runs_in_each_new_sandbox_and_leaves_the_agent_no_secret() {
                runs_in_each_new_sandbox(&machine());
            }

            #[test]
            fn its_hosts_are_withdrawn() {
                has_its_hosts_only_while_it_runs(&machine());
            }

            #[test]
            fn one_that_was_killed_under_a_reuse_key_reaches_no_agent() {
                a_killed_one_reaches_no_agent(&machine());
            }
        }
    )*};
}
on_each!(shoreguard ShoreGuard, boxd Boxd);
