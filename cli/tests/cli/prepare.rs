//! `--prepare`, snapshots and their forks, on the local provider.

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::fixture::*;

/// What it makes differs each time that it runs.
const PREPARE: &str = "--prepare=mkdir -p out; date +%N > out/id; cp out/id ~/id; echo prepared";
const TOKEN: &str = "tok/en+marker-77ab";

fn project() -> Machine {
    let machine = Machine::new().with_env("TOKEN", TOKEN);
    machine.write("repo/.gitignore", "out\nnode_modules\n");
    machine.write("repo/pkg/yarn.lock", "1\n");
    machine.write("repo/src/a", "a\n");
    machine.commit();
    machine
}

fn sh(machine: &Machine, flags: &[&str], script: &str) -> Finished {
    machine.call(&[&["exec"], flags, &["sh", "-ec", script]].concat())
}

fn last(machine: &Machine) -> Value {
    machine.call(&["show", "last", "--json"]).json()
}

fn snapshots(machine: &Machine) -> Vec<Value> {
    machine.leases().into_iter().filter(|it| it["state"] == "snapshot").collect()
}

#[test]
fn it_runs_once_and_no_fork_sees_anothers_writes() {
    let machine = project();
    let first = sh(&machine, &[PREPARE], "cat out/id ~/id; echo x > out/id; rm ~/id; touch own");
    assert!(first.stderr.contains("prepared\n"), "{first:?}");
    let made = last(&machine);
    assert_eq!((&made["prepared"], changed_paths(&made)), (&json!("made"), vec!["own"]));

    let second = sh(&machine, &[PREPARE], "cat out/id ~/id; test ! -e own");
    assert!(!second.stderr.contains("prepared\n"), "{second:?}");
    assert_eq!(second.success(), first.success());
    let reused = last(&machine);
    assert_eq!((&reused["prepared"], changed_paths(&reused)), (&json!("reused"), vec![]));

    let [snapshot] = &machine.leases()[..] else { panic!("{:?}", machine.leases()) };
    assert!(snapshot["bytes"].as_u64().unwrap() > 4096);
    assert!(machine.call(&["ls"]).success().contains("snapshot (1 MiB)"));
    assert!(snapshot["about"].as_str().unwrap().contains("/repo: mkdir -p out"), "{snapshot}");
    machine.call(&["rm", snapshot["id"].as_str().unwrap()]).success();
    machine.assert_nothing_is_left();
}

#[test]
fn a_fork_has_the_users_present_files_and_only_the_changed_ones_are_newer() {
    let machine = project();
    machine.write("repo/src/gone", "");
    sh(&machine, &[PREPARE], "true").success();
    machine.write("repo/src/a", "new\n");
    machine.write("repo/more/b", "b\n");
    std::fs::remove_file(machine.path("repo/src/gone")).unwrap();
    machine.commit();
    let script = "find . -name .git -prune -o -type f -newer out/id -print | sort; ls src; \
                  git status -s; git rev-parse HEAD; echo edit >> pkg/yarn.lock";
    let seen = sh(&machine, &[PREPARE], script).success();
    assert_eq!(seen, format!("./more/b\n./src/a\na\n{}", machine.git("rev-parse HEAD")));
    assert_eq!(last(&machine)["prepared"], "reused");
    assert!(machine.call(&["diff", "last"]).success().contains("\n 1\n+edit\n"));
}

#[test]
fn an_included_file_that_is_replaced_by_an_older_one_is_newer_than_the_build() {
    let machine = project();
    machine.write("repo/.git/info/exclude", "data\n");
    machine.write("repo/data", "one");
    let flags = ["--include=data", "--prepare=touch ~/built; sleep 1"];
    let is_newer = "find data -newer ~/built";
    assert_eq!(sh(&machine, &flags, is_newer).success(), "");
    finish(machine.command("sh").args(["-c", "echo two > data; touch -d 2001-01-01 data"]))
        .success();
    assert_eq!(sh(&machine, &flags, is_newer).success(), "data\n");
}

#[test]
fn what_the_snapshot_depends_on_has_it_made_anew() {
    let machine = project();
    let is_made = |flags: &[&str]| {
        sh(&machine, &[&[PREPARE], flags].concat(), "true").success();
        last(&machine)["prepared"] == "made"
    };
    assert!(is_made(&[]) && !is_made(&["--allow=a.test", "--memory=1G"]));
    for flags in ["--env=A=1", "--env=A=2", "--cwd=src", "--prepare-env=TOKEN", "--prepare-key=src"]
    {
        assert!(is_made(&[flags]) && !is_made(&[flags]), "{flags}");
    }
    machine.write("repo/src/a", "edited\n");
    assert!(!is_made(&[]) && is_made(&["--prepare-key=src"]));
    assert!(is_made(&["--clean"]));
    machine.write("repo/pkg/yarn.lock", "2\n");
    assert!(is_made(&[]) && !is_made(&["--clean"]));
    machine.commit();
    assert!(is_made(&["--clean"]));

    let before = snapshots(&machine).len();
    assert!(is_made(&["--prepare-again"]));
    assert_eq!(snapshots(&machine).len(), before);
    for text in ["1", "2"] {
        machine.write("repo/out/ignored", text);
        assert!(is_made(&["--prepare-key=out"]));
    }
    assert!(is_made(&["--no-fork"]) && is_made(&["--no-fork"]));
    sh(&machine, &[PREPARE, "--prepare-key=typo"], "true").refused(2, "typo");
    sh(&machine, &["--prepare-env=TOKEN"], "true").refused(2, "needs --prepare");
}

#[test]
fn the_hosts_packages_do_not_replace_the_prepared_ones() {
    let machine = project();
    machine.write("repo/node_modules/p/index.js", "host\n");
    let prepare = "--prepare=echo prepared >> node_modules/p/index.js";
    for _ in 0..2 {
        let seen = sh(&machine, &[prepare], "cat node_modules/p/index.js").success();
        assert_eq!((&*seen, &last(&machine)["left_behind"]), ("host\nprepared\n", &json!([])));
        machine.write("repo/node_modules/.cache/new", "");
    }
    sh(&machine, &[prepare], "echo edit >> node_modules/p/index.js").success();
    assert_eq!(last(&machine)["left_behind"], json!(["node_modules/p/index.js"]));
}

#[test]
fn ten_that_start_at_once_prepare_once() {
    let machine = project();
    let start = |_| machine.sandlease(&["exec", PREPARE, "cat", "out/id"]).spawn().unwrap();
    let all: Vec<_> = (0..10).map(start).collect();
    let mut ids: Vec<_> = all.into_iter().map(|it| wait(it).success()).collect();
    ids.dedup();
    assert_eq!((ids.len(), machine.leases().len()), (1, 1));
}

#[test]
fn a_failed_or_killed_preparation_leaves_no_snapshot() {
    let machine = project();
    let flags = ["--prepare=echo no such package; exit 4", "Go"];
    let report = finish(&mut machine.scripted("touch ran", &flags)).failure(1, "prepare_failed");
    let said = machine.call(&["diff", "last", "--json"]).failure(2, "not_found").to_string();
    assert!(said.contains("it saved none"), "{said}");
    assert_eq!(report["error_message"], "the preparation exited with code 4:\nno such package");
    assert_eq!(changed_paths(&report), [""; 0]);
    machine.assert_nothing_is_left();

    let slow = ["exec", "--prepare=touch half; test -e go || sleep 600", "ls"];
    for (how, tidy) in [(Signal::TERM, false), (Signal::KILL, true)] {
        let child = machine.sandlease(&slow).spawn().unwrap();
        machine.wait_for_process("sleep 600");
        signal(&child, how);
        assert!(wait(child).stdout.is_empty() && snapshots(&machine).is_empty());
        if tidy {
            machine.call(&["gc"]).success();
        }
        machine.assert_nothing_is_left();
    }
}

#[test]
fn the_agent_gets_neither_its_variables_nor_its_processes() {
    let machine = project();
    let prepare =
        "--prepare=echo token $TOKEN; echo ${#TOKEN} > out; setsid sleep 600 &>/dev/null &";
    let search = "cat out; env; cat /proc/[0-9]*/cmdline /proc/[0-9]*/environ 2>/dev/null || true";
    let ran = sh(&machine, &[prepare, "--prepare-env=TOKEN"], search);
    assert!(ran.stderr.contains("token ***\n"), "{ran:?}");
    let seen = ran.success();
    assert!(seen.starts_with("18\n") && !seen.contains(TOKEN) && !seen.contains("sleep"), "{seen}");
    let grep = finish(machine.command("grep").args(["-rF", TOKEN, "../state"]));
    assert_eq!(grep.code, Some(1), "{grep:?}");

    sh(&machine, &[prepare, "--prepare-env=UNSET"], "true").refused(2, "UNSET is not set");
    let pasted = sh(&machine, &[prepare, "--prepare-env=A=hunter2"], "true");
    assert!(pasted.code == Some(2) && !pasted.stderr.contains("hunter2"), "{pasted:?}");
}

#[test]
fn a_secret_that_is_left_on_disk_fails_it_and_the_file_is_named() {
    let machine = project().with_env("INDEX", "https://me:pass%2Fword-1@registry.test/simple");
    for (script, file) in [
        ("echo //r/:_authToken=$TOKEN > ~/.npmrc", ".npmrc"),
        ("mkdir out; echo $TOKEN > out/shut; chmod 0 out/shut out", "out/shut"),
        ("git config remote.o.url https://$TOKEN@host", ".git/config"),
        ("echo $TOKEN > /tmp/log; touch -d 2001-01-01 /tmp/log", "/tmp/log"),
        ("printf me:$TOKEN | base64 > basic", "basic"),
        ("printf user:$TOKEN | base64 > basic", "basic"),
        ("echo tok%2Fen%2Bmarker-77ab > url", "url"),
        ("ln -s /$TOKEN link", "link"),
        ("echo password pass/word-1 > ~/.netrc", ".netrc"),
    ] {
        let flags = [&*format!("--prepare={script}"), "--prepare-env=TOKEN", "--prepare-env=INDEX"];
        let failed = sh(&machine, &flags, "echo ran");
        assert!(failed.stdout.is_empty() && !failed.stderr.contains(TOKEN), "{failed:?}");
        assert!(failed.stderr.contains(file), "{script}: {failed:?}");
        failed.refused(1, "prepare_failed");
    }
    machine.assert_nothing_is_left();
}

#[test]
fn a_resume_and_a_reuse_never_prepare_on_an_agents_files() {
    let machine = project();
    let flags = ["--prepare=mkdir out; cat src/a > out/saw", "--prepare-env=TOKEN", "--reuse=k"];
    let first = [&flags[..], &["--run-id=first", "Go"]].concat();
    finish(&mut machine.scripted("echo agent > src/a", &first)).success();
    assert_eq!(sh(&machine, &flags, "cat src/a out/saw").success(), "agent\na\n");

    let resume = ["--resume=first", "--prepare-again", "On"];
    let report = finish(&mut machine.scripted("said=$(cat src/a out/saw | xargs)", &resume)).json();
    assert_eq!((&report["summary"], &report["prepared"]), (&json!("agent a"), &json!("made")));
    assert_eq!(changed_paths(&report), ["src/a"]);

    machine.write("repo/pkg/yarn.lock", "2\n");
    let replaced = sh(&machine, &flags, "cat src/a out/saw");
    assert!(replaced.stderr.contains("preparation is out of date"), "{replaced:?}");
    assert_eq!(replaced.success(), "a\na\n");
}

#[test]
fn a_snapshot_in_use_stays_and_the_least_recently_used_go_first() {
    let machine = Machine::with_config(&json!({"snapshotLimit": "5M"}));
    let run = |name: &str, reuse: &[&str]| {
        let prepare = format!("--prepare=head -c 2M /dev/urandom > ~/{name}");
        sh(&machine, &[&[&*prepare], reuse].concat(), "ls ~").success();
        // Uses within one second count as one.
        std::thread::sleep(std::time::Duration::from_millis(1100));
        last(&machine)["prepared"].as_str().unwrap().to_owned()
    };
    assert_eq!(
        ["a", "b", "a", "c", "a", "b"].map(|it| run(it, &[])).join(" "),
        "made made reused made reused made"
    );

    run("held", &["--reuse=k"]);
    let fork = machine.leases().into_iter().find(|it| it["key"] == "k").unwrap();
    let snapshot = fork["fork_of"].as_str().unwrap();
    machine.call(&["rm", snapshot]).refused(3, "in use by lease");
    ["d", "e"].iter().for_each(|it| drop(run(it, &[])));
    assert_eq!(run("held", &["--reuse=k"]), "reused");
    machine.call(&["rm", "k", snapshot]).success();
}

#[test]
fn without_overlays_a_fork_is_a_copy() {
    let machine = project();
    machine.write("repo/node_modules/p/index.js", "host\n");
    let old = r#"case " $* " in *" --overlay"*) exit 1; esac; exec /usr/bin/bwrap "$@""#;
    let bin = machine.script("old/bwrap", old).parent().unwrap().display().to_string();
    let machine = machine.with_env("PATH", format!("{bin}:/usr/bin:/bin"));
    let prepare = format!("{PREPARE}; echo more >> node_modules/p/index.js");
    let script =
        "grep -q overlay /proc/mounts && exit 9; cat out/id; echo x > out/id; echo b >> src/a";
    let [first, second] = [(); 2].map(|()| sh(&machine, &[&prepare], script).success());
    assert_eq!(first, second);
    let run = last(&machine);
    assert_eq!((changed_paths(&run), &run["left_behind"]), (vec!["src/a"], &json!(["out"])));
}

/// An overlay's export looks only at written folders, and must see what a whole scan sees.
#[test]
fn a_large_workspace_forks_by_itself_and_gives_the_same_changes() {
    let [small, large] = [20, 5000].map(|count| {
        let machine = project();
        for name in ["a/b/c/f", "a/b/g", "a/h", "d/e/f", "d/.gitignore", "s p/a*ce/[f]"] {
            machine.write(&format!("repo/{name}"), format!("{name}\n*.log\n"));
        }
        (0..count).for_each(|it| drop(machine.write(&format!("repo/many/{}/{it}", it % 50), "")));
        machine.commit();
        machine
    });
    for script in [
        "true",
        "echo x >> a/b/c/f; chmod +x d/e/f; echo > 's p/a*ce/[f]'",
        "rm -r a; mkdir -p a/b; echo new > a/b/n",
        "rm -r a/b; echo file > a/b; rm a/h; mkdir a/h; touch a/h/in",
        "mv a moved; ln -s d a",
        "git mv a/ moved; mkdir to; git mv d moved to",
        "rm -r d/e; mkdir d/e; touch d/e/x.log d/e/kept",
        "touch d/e/forced.log; git add -f d/e/forced.log; git rm -q a/h; git commit -qm commit",
        "echo x > a/b/c/n; chmod 0 a/b",
        "mkdir out; mv a/b/g out; git init -q a/b/c; mkfifo d/fifo",
    ] {
        let [whole, written] = [&small, &large].map(|machine| {
            sh(machine, &[], script).success();
            let run = last(machine);
            (json!([run["changes"], run["skipped"], run["left_behind"]]), run["prepared"].clone())
        });
        assert_eq!(whole.0, written.0, "{script}");
        assert_eq!((whole.1.is_null(), written.1.is_null()), (true, false));
    }
    assert_eq!((small.leases().len(), large.leases().len()), (0, 1));
}

#[test]
fn the_hosts_packages_go_in_unless_the_preparation_installed_its_own() {
    let machine = project();
    let own = "--prepare=mkdir node_modules; touch node_modules/prepared";
    [PREPARE, own].iter().for_each(|it| drop(sh(&machine, &[it], "true").success()));
    machine.write("repo/node_modules/hosts", "");
    let seen = [PREPARE, own].map(|it| sh(&machine, &[it], "ls node_modules").success());
    assert_eq!(seen, ["hosts\n", "prepared\n"]);
}

#[test]
fn what_the_preparation_built_comes_back_once_the_agent_tracks_it() {
    let machine = project();
    let prepare = "--prepare=mkdir -p out/x; echo built > out/x/b";
    sh(&machine, &[prepare], "git add -f out/x/b").success();
    assert_eq!(changed_paths(&last(&machine)), ["out/x/b"]);
    sh(&machine, &[prepare], "rm .gitignore").success();
    assert_eq!(changed_paths(&last(&machine)), [".gitignore", "out/x/b"]);
}

#[test]
fn a_fork_has_the_users_history_and_none_that_was_purged() {
    let machine = project();
    let prepare = "--prepare=touch p; git add p; git commit -qm prepared";
    machine.write("repo/leak", "purge-marker\n");
    machine.commit();
    sh(&machine, &[prepare], "true").success();
    machine.write("repo/src/a", "later\n");
    machine.commit();
    let head = sh(&machine, &[prepare], "git rev-parse HEAD; git status -s").success();
    assert_eq!(
        (head, &last(&machine)["prepared"]),
        (machine.git("rev-parse HEAD"), &json!("reused"))
    );

    for purge in ["reset -q --hard HEAD~2", "reflog expire --expire=now --all", "gc -q --prune=now"]
    {
        machine.git(purge);
    }
    let objects = sh(&machine, &[prepare], "git cat-file --batch-all-objects --batch").success();
    assert!(objects.contains("hello") && !objects.contains("purge-marker"));
    assert_eq!(snapshots(&machine).len(), 1);
}

#[test]
fn a_kept_fork_is_taken_up_again_by_its_run_id_alone() {
    let machine = project();
    let child = machine
        .sandlease(&["exec", PREPARE, "--run-id=r", "sh", "-c", "touch own; sleep 600"])
        .spawn()
        .unwrap();
    machine.wait_for_process("sleep 600");
    signal(&child, Signal::KILL);
    wait(child);
    assert_eq!(sh(&machine, &["--run-id=r"], "ls own out").success(), "own\n\nout:\nid\n");
}
