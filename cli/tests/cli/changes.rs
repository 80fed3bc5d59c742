//! Changes on their way from a real sandbox to the host.

use std::{fs, os::unix::fs::PermissionsExt};

use crate::fixture::*;

fn work(machine: &Machine, run: &str, script: &str) {
    machine.call(&["exec", "--run-id", run, "--", "sh", "-ec", script]).success();
}

#[test]
fn every_kind_of_change_comes_back() {
    let machine = Machine::new();
    for file in ["gone", "tool", "build/tracked"] {
        machine.write(&format!("repo/{file}"), "old\n");
    }
    machine.write("repo/.gitignore", "build\n");
    machine.commit();
    let head = machine.git("rev-parse HEAD");
    let script = r"echo more >> README; git commit -qam 'Say more'
        printf '\0\377\r\n' > binary; rm gone; chmod +x tool; ln -s README link
        echo new > build/tracked; touch build/ignored; mkdir vendor; echo new > vendor/lib";
    work(&machine, "r", script);
    let paths = ["README", "binary", "build/tracked", "gone", "link", "tool", "vendor/lib"];
    assert_eq!(changed_paths(&machine.call(&["apply", "r", "--json"]).json()), paths);

    assert_eq!(fs::read(machine.path("repo/binary")).unwrap(), b"\0\xff\r\n");
    assert!(!machine.path("repo/gone").exists());
    assert_ne!(machine.path("repo/tool").metadata().unwrap().permissions().mode() & 0o100, 0);
    assert_eq!(fs::read_link(machine.path("repo/link")).unwrap().as_os_str(), "README");
    assert_eq!(machine.read("repo/build/tracked") + &machine.read("repo/vendor/lib"), "new\nnew\n");
    assert_eq!(machine.git("log -1 --format=%s sandlease/r"), "Say more\n");
    assert_eq!(machine.git("rev-parse HEAD"), head);
    machine.assert_nothing_is_left();
}

#[test]
fn a_conflict_is_named_and_nothing_is_applied() {
    let machine = Machine::new();
    work(&machine, "r", "echo theirs > README; touch A");
    machine.write("repo/README", "mine\n");
    let error = machine.call(&["apply", "r", "--json"]).failure(1, "conflict");
    assert!(error["error_message"].as_str().unwrap().contains("README"));
    assert_eq!(machine.git("status --porcelain"), " M README\n");
    assert_eq!(machine.read("repo/README"), "mine\n");
}

#[test]
fn files_that_the_host_runs_need_a_word() {
    let machine = Machine::new();
    work(&machine, "r", "touch .envrc A");
    machine.call(&["apply", "r"]).refused(1, ".envrc");
    assert_eq!(machine.git("status --porcelain"), "");
    machine.call(&["apply", "r", "--include-held"]).success();
    assert_eq!(machine.git("status --porcelain"), "?? .envrc\n?? A\n");
}

#[test]
fn only_change_sets_with_something_in_them_stay_until_removed() {
    let machine = Machine::new();
    work(&machine, "idle", "true");
    work(&machine, "busy", "touch A");
    let listed = machine.call(&["diff", "--json"]).json();
    assert_eq!((listed.as_array().unwrap().len(), listed[0]["id"].as_str()), (1, Some("busy")));
    machine.call(&["rm", "--changes", "busy"]).success();
    machine.call(&["diff", "busy"]).refused(2, "busy");
}
