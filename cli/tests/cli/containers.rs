//! Docker, Podman and rootless Podman.

use std::time::{Duration, Instant, SystemTime};

use rustix::process::Signal;
use sandlease::sandbox::{Command, Leases};
use serde_json::{Value, json};

use crate::engines::*;
use crate::fixture::*;

const DOCKER: &str = "unix:///run/docker.sock";
const PODMAN: &str = "unix:///run/root/podman.sock";
const ROOTLESS: &str = "unix:///run/rootless/podman.sock";

fn on(host: &str) -> Machine {
    with_image(host, "localhost/base:1")
}

fn with_image(host: &str, image: &str) -> Machine {
    let config = json!({"dockerHost": host, "image": image});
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

            #[test]
            #[ignore = "needs scripts/test --containers"]
            fn a_fork_is_private_and_rebuilds_only_what_changed() {
                forks($host);
            }

            #[test]
            #[ignore = "needs scripts/test --containers"]
            fn an_image_with_a_volume_in_the_home_is_prepared_in_each_sandbox() {
                is_not_forked($host);
            }

            #[test]
            #[ignore = "needs scripts/test --containers"]
            fn an_images_own_user_is_kept_with_its_tools_and_conforms() {
                keeps_the_images_user($host);
            }

            #[test]
            #[ignore = "needs scripts/test --containers"]
            fn passing_the_disk_limit_ends_a_container_and_its_edits_are_saved() {
                fills_the_disk(&on($host), &["--disk=20M"], "limit of 20 MiB");
            }

            #[test]
            #[ignore = "needs scripts/test --containers"]
            fn a_kill_during_the_commit_leaves_nothing_that_a_sweep_misses() {
                outlives_a_kill_in_its_commit($host);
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

fn docker(machine: &Machine, host: &str, script: &str) -> String {
    finish(machine.command("bash").env("DOCKER_HOST", host).args(["-ec", script])).success()
}

/// The containers and images that the engine has for a sandbox.
fn traces(machine: &Machine, host: &str, lease: &Value) -> Vec<String> {
    let all =
        "docker ps -a --format 'container {{.Names}}'; docker images --format 'image {{.Tag}}'";
    let name = format!(" {}", lease["sandbox"].as_str().unwrap());
    let all = docker(machine, host, all);
    all.lines().filter_map(|it| Some(it.strip_suffix(&name)?.to_owned())).collect()
}

/// An image with this instruction, and these files of this machine's with the libraries they need.
fn derive(machine: &Machine, host: &str, name: &str, change: &str, files: &str) {
    // Podman may refuse an archive with padding after its end, hence the block size.
    let script = format!(
        "id=$(docker create localhost/base:1 true)
        cd /; libraries=$(ldd {files} 2> /dev/null | grep -oP '=> /\\K\\S+' | sort -u)
        tar -chb1 --hard-dereference --ignore-failed-read $libraries {files} | docker cp - $id:/
        docker commit -c '{change}' $id localhost/{name}:1; docker rm $id"
    );
    docker(machine, host, &script);
}

fn is_not_forked(host: &str) {
    let machine = on(host);
    derive(&machine, host, "volumes", "VOLUME /sandbox/cache /tmp", "usr/bin/tac");
    for _ in 0..2 {
        let exec = [
            "exec",
            "--image=localhost/volumes:1",
            "--prepare=echo made >> ~/p",
            "sh",
            "-c",
            "cat ~/p",
        ];
        assert_eq!(machine.call(&exec).success(), "made\n");
        assert_eq!(machine.leases(), [""; 0]);
    }
}

fn keeps_the_images_user(host: &str) {
    for (name, user) in [("number", "1001"), ("name", "ci")] {
        let script = format!(
            "id=$(docker create localhost/base:1 true); docker cp - $id:/ < /var/lib/own-user.tar
            docker commit -c 'USER {user}' -c 'ENV PATH=/home/ci/bin:/usr/bin:/bin' $id localhost/{name}:1; docker rm $id"
        );
        let machine = with_image(host, &format!("localhost/{name}:1"));
        docker(&machine, host, &script);
        has_the_images_user(&machine);
        if name == "number" {
            conforms(&machine);
        }
    }
}

#[test]
#[ignore = "needs scripts/test --containers"]
fn an_engine_is_reached_with_tls_and_pulls_from_a_registry() {
    const IMAGE: &str = "127.0.0.1:5000/pulled:1";
    let config = json!({"provider": "docker", "image": IMAGE});
    let machine = machine_for("containers", &config, json!({}));
    derive(&machine, DOCKER, "pushed", "ENV FROM=registry", "usr/bin/rev");
    let script = format!(
        "docker tag localhost/pushed:1 {IMAGE}; docker push {IMAGE}; docker rmi {IMAGE} localhost/pushed:1
        cd /var/lib/tls; docker context create far --docker host=tcp://localhost:2376,ca=ca.pem,cert=cert.pem,key=key.pem
        unset DOCKER_HOST; docker context use far"
    );
    docker(&machine, DOCKER, &script);
    let exec = || machine.sandlease(&["exec", "sh", "-c", "echo $FROM | rev"]);
    assert_eq!(finish(&mut exec()).success(), "yrtsiger\n");

    let host = ("DOCKER_HOST", "tcp://127.0.0.1:2376");
    finish(exec().envs([host])).refused(2, "HTTPS");
    finish(exec().envs([host, ("DOCKER_TLS_VERIFY", "1"), ("DOCKER_CERT_PATH", "/var/lib/tls")]))
        .success();
}

#[test]
#[ignore = "needs scripts/test --containers"]
fn podmans_socket_is_found_where_macos_has_it() {
    let machine = machine_for(
        "containers",
        &json!({"provider": "docker", "image": "localhost/base:1"}),
        json!({}),
    );
    // Without the usual sockets, and with only a link to the engine's.
    let script = r#"mkdir ~/podman ~/engine; mount --bind /run/root ~/engine; mount -t tmpfs none /run
        "$0" --config ../config.json exec true 2>&1 | grep -o 'podman machine start'
        ln -s ~/engine/podman.sock ~/podman/podman-machine-default-api.sock
        TMPDIR=~ "$0" --config ../config.json exec echo found"#;
    let mut hidden = machine.command("unshare");
    hidden.args(["--mount", "sh", "-ec", script, env!("CARGO_BIN_EXE_sandlease")]);
    assert_eq!(finish(&mut hidden).success(), "podman machine start\nfound\n");
}

#[test]
#[ignore = "needs scripts/test --containers"]
fn under_selinux_programs_are_copied_in() {
    let machine = on(DOCKER);
    machine.claude_script("");
    let script = r#"mount -t tmpfs none /sys/fs; mkdir /sys/fs/selinux; echo 1 > /sys/fs/selinux/enforce
        PATH=$PWD/../bin:$PATH "$0" --config ../config.json exec sh -c 'claude --version; ! grep /opt/ /proc/mounts'"#;
    let mut enforcing = machine.command("unshare");
    enforcing.args(["--mount", "sh", "-ec", script, env!("CARGO_BIN_EXE_sandlease")]);
    assert_eq!(finish(&mut enforcing).success(), "2.1.358\n");
}

#[test]
#[ignore = "needs scripts/test --containers"]
fn hard_links_count_once_against_the_disk_limit() {
    let script = "cd /tmp; head -c 20M /dev/zero > a; ln a b; ln a c
        for _ in $(seq 8); do head -c 10M /dev/zero > d; sleep 0.4; rm d; sleep 0.4; done";
    on(DOCKER).call(&["exec", "--disk=50M", "sh", "-c", script]).success();
}

fn forks(host: &str) {
    let machine = on(host).with_env("TOKEN", "left-in-a-volume");
    machine.write("repo/.gitignore", "*.out\n");
    machine.write("repo/Makefile", "all: a.out b.out\n%.out: %\n\t@cp $< $@; echo built $<\n");
    ["repo/a", "repo/b"].iter().for_each(|it| drop(machine.write(it, "old\n")));
    machine.commit();
    let (name, change) = ("make", "ENV A=1");
    // Anyone may write in that folder.
    let files = "usr/bin/make --no-recursion --transform s,^dev/shm,sandbox/cache, dev/shm";
    derive(&machine, host, name, change, files);
    let image = format!("--image=localhost/{name}:1");
    let exec = |script: &str| {
        let prepare = "--prepare=make; head -c 3M /dev/urandom > ~/cache/big";
        let said = machine.call(&["exec", &image, prepare, "sh", "-ec", script]).success();
        let run = machine.call(&["show", "last", "--json"]).json();
        format!("{} {:?} {said}", run["prepared"].as_str().unwrap(), changed_paths(&run))
    };
    assert_eq!(exec("make -s; rm ~/cache/big a.out; touch own /tmp/own"), r#"made ["own"] "#);
    machine.write("repo/b", "new\n");
    let look = "make -s; cat a.out b.out; test -s ~/cache/big -a ! -e own -a ! -e /tmp/own";
    assert_eq!(exec(look), "reused [] built b\nold\nnew\n");

    let leak = ["exec", &image, "--prepare=echo $TOKEN > ~/cache/rc", "--prepare-env=TOKEN", "id"];
    machine.call(&leak).refused(1, "/sandbox/cache/rc");

    let [snapshot] = &machine.leases()[..] else { panic!("{:?}", machine.leases()) };
    let sandbox = snapshot["sandbox"].as_str().unwrap();
    // What a user's own tidying takes away is made anew.
    assert_eq!(traces(&machine, host, snapshot), ["image"]);
    assert!((3 << 20..4 << 20).contains(&snapshot["bytes"].as_u64().unwrap()), "{snapshot}");
    docker(&machine, host, &format!("docker rmi localhost/sandlease-snapshot:{sandbox}"));
    assert_eq!(exec("make -s"), "made [] ");
    assert_eq!(traces(&machine, host, snapshot), [""; 0]);

    derive(&machine, host, name, change, &format!("{files} usr/bin/tac"));
    assert_eq!(exec("make -s"), "made [] ");
    assert_eq!(machine.leases().len(), 2);
    for snapshot in machine.leases() {
        machine.call(&["stop", snapshot["id"].as_str().unwrap()]).success();
        machine.call(&["rm", snapshot["id"].as_str().unwrap()]).success();
        assert_eq!(traces(&machine, host, &snapshot), [""; 0]);
    }
}

/// The engine goes on with a commit whose caller has died, so the image may come after its lease's
/// record has gone.
fn outlives_a_kill_in_its_commit(host: &str) {
    let machine = on(host);
    let prepare = "--prepare=head -c 300M /dev/zero > ~/big";
    let child = machine.sandlease(&["exec", prepare, "true"]).spawn().unwrap();
    wait_until("a lease", || machine.leases().first().is_some_and(|it| it["state"] == "held"));
    let lease = machine.leases().remove(0);
    let name = lease["sandbox"].as_str().unwrap();
    // It is stopped before and after the command, and then for the commit.
    let stops = format!(
        "grep -m3 -c . <(timeout 100 docker events --since 1 -f container={name} -f event={} 2>&1)",
        if host == DOCKER { "die" } else { "died" }
    );
    assert_eq!(docker(&machine, host, &stops), "3\n");
    std::thread::sleep(Duration::from_millis(500));
    signal(&child, Signal::KILL);
    wait(child);
    assert_eq!(machine.leases()[0]["state"], "held");
    machine.call(&["gc"]).success();
    assert_eq!(machine.leases(), [""; 0]);

    let runner = config_of(&machine).runner().unwrap();
    let (provider, store) = (runner.leases().provider(), runner.leases().store());
    let later = || SystemTime::now() + Duration::from_secs(2 * 3600);
    let leases = Leases::builder(provider.clone(), store.clone()).with_clock(later);
    // Docker's commit lands. Podman gives it up.
    let (start, seconds) = (Instant::now(), if host == DOCKER { 60 } else { 3 });
    while traces(&machine, host, &lease).is_empty() && start.elapsed().as_secs() < seconds {
        std::thread::sleep(Duration::from_secs(1));
    }
    let runtime = tokio::runtime::Runtime::new().unwrap();
    assert!(runtime.block_on(leases.build().unwrap().sweep()).unwrap().is_clean());
    let id = lease["id"].as_str().unwrap();
    let labels = "for id in $(docker images -aq); do docker inspect $id || true; done";
    assert!(!docker(&machine, host, labels).contains(id));
    assert_eq!(traces(&machine, host, &lease), [""; 0]);
}

#[test]
#[ignore = "needs scripts/test --containers"]
fn only_the_preparation_gets_into_a_private_registry() {
    let machine = on(DOCKER);
    let folders =
        "import os, pip; print('/usr/bin/python3', os.path.dirname(os.__file__), *pip.__path__)";
    let folders = finish(machine.command("python3").args(["-c", folders])).success();
    let files = format!("{} usr/lib/python3*/lib-dynload/*", folders.trim());
    derive(&machine, DOCKER, "pip", "ENV A=1", &files);
    let config = json!({"dockerHost": DOCKER, "image": "localhost/pip:1"});
    machine.write("config.json", config.to_string());
    // A saved image has its settings, its history and its layers.
    let says = "fork=$(docker ps -q -f ancestor=localhost/pip:1); docker inspect $fork
        image=$(docker inspect -f {{.Image}} $fork); docker inspect $image
        docker history --no-trunc $image; docker save $image
        docker events --since 1 --until $(date +%s)";
    crate::registry::only_the_preparation_gets_in(&machine, says);
}

#[test]
#[ignore = "needs scripts/test --containers"]
fn codex_fixes_the_sample_in_docker() {
    let machine = on(DOCKER);
    // The image gets the toolchain that built this test, and the one crate that the sample needs.
    let import = r#"cd "$0/../examples/sample" && cp -R Cargo.toml Cargo.lock src .gitignore "$OLDPWD"
        cp "$0/../.tools/images/gcc.tar" ~/image.tar
        tar -rf ~/image.tar -C "${1%/bin/*}" --transform 's,^,usr/local/,S' bin/cargo bin/rustc lib
        cd "$2" && tar -rf ~/image.tar --transform 's,^,opt/,' registry/cache/*/heck-0.5.0.crate \
            registry/index/*/config.json registry/index/*/.cache/he/ck/heck
        docker import ~/image.tar localhost/rust:1 && rm ~/image.tar"#;
    let home = option_env!("CARGO_HOME").unwrap_or(concat!(env!("HOME"), "/.cargo"));
    let mut sh = machine.command("sh");
    sh.args(["-ec", import, env!("CARGO_MANIFEST_DIR"), env!("CARGO"), home]);
    finish(sh.env("DOCKER_HOST", DOCKER)).success();
    machine.commit();
    let flags = [
        "--image=localhost/rust:1",
        "--env=RUSTFLAGS=-Clinker=gcc",
        "--env=CARGO_NET_OFFLINE=true",
        "--setup=mkdir ~/.cargo && cp -r /opt/registry ~/.cargo",
    ];
    crate::codex::fixes_the_sample(&machine, &flags);
}

#[tokio::test]
async fn a_listing_is_repeated_if_an_image_went_meanwhile() {
    use std::io::{BufRead, BufReader, Write};
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let host = format!("tcp://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        let mut refusal = Some((500, r#"{"message": "reading image: image not known"}"#));
        for mut stream in listener.incoming().flatten() {
            let lines = BufReader::new(&stream).lines().map_while(Result::ok);
            let head: String = lines.take_while(|line| !line.is_empty()).collect();
            let refusal = refusal.take_if(|_| head.contains("/images/json"));
            let (status, body) = refusal.unwrap_or((200, "[]"));
            let fields = format!("content-length: {}\r\nconnection: close", body.len());
            write!(stream, "HTTP/1.1 {status} X\r\n{fields}\r\n\r\n{body}").unwrap();
        }
    });
    let provider = sandlease::docker::DockerProvider::builder(host).build().unwrap();
    assert_eq!(
        sandlease::sandbox::SandboxProvider::list(&provider, &Default::default()).await.unwrap(),
        []
    );
}

#[test]
#[ignore = "needs scripts/test --containers"]
fn claude_reaches_a_cloud_from_a_container() {
    let claude = format!("--claude={}", claude().display());
    crate::clouds::is_checked_through_an_expiry(on(DOCKER), "MANTLE", &[&claude]);
}
