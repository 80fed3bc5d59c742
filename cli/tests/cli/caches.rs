//! Packages in the host's caches. Few machines have every tool, so most layouts are made by hand.

use std::fs;
use std::os::unix::fs::symlink;

use crate::fixture::*;
use crate::toolchains::rust;

const GO: &str = "home/go/pkg/mod/cache/download";

fn sh(machine: &Machine, script: &str) -> String {
    finish(machine.command("sh").args(["-ec", script])).success()
}

fn inside(machine: &Machine, script: &str) -> String {
    machine.call(&["exec", "--", "sh", "-ec", script]).success()
}

/// The marks in all files that a sandbox has of the host's.
fn marks(machine: &Machine) -> String {
    let search = format!(
        "grep --exclude-dir=.rustup -RhoasE 'planted-[a-z]+' /opt/sandlease/caches /opt/sandlease/shelf /opt/sandlease/gems \
         /home /workspace/ {} | sort -u | xargs; env | grep -o 'planted-[a-z]*' || true",
        machine.path("home").display()
    );
    inside(machine, &search).trim().replace("planted-", "")
}

fn go() -> Machine {
    let machine = Machine::new();
    machine.write(&format!("{GO}/a.test/!greet/@v/v1.0.0.zip"), "planted-locked");
    machine.write(&format!("{GO}/a.test/!greet/@v/v1.0.0.mod"), "planted-manifest");
    machine.write(&format!("{GO}/a.test/!greet/@v/v2.0.0.zip"), "planted-newer");
    machine.write(&format!("{GO}/a.test/private/@v/v1.0.0.zip"), "planted-foreign");
    machine.write("home/go/pkg/mod/cache/vcs/0a/config", "planted-secret");
    let sums = "a.test/Greet v1.0.0 h1:a\na.test/Greet v1.0.0/go.mod h1:b\na.test/gone v1 h1:c\n";
    machine.write("repo/services/api/go.sum", sums);
    machine
}

#[test]
fn go_gets_a_proxy_that_has_only_the_locked_modules() {
    let machine = go();
    assert_eq!(marks(&machine), "locked manifest");
    let read = r#"proxy=${GOPROXY%%,*}; cat "${proxy#file://}/a.test/!greet/@v/v1.0.0.zip""#;
    assert_eq!(inside(&machine, read), "planted-locked");
    machine.assert_nothing_is_left();
}

#[test]
fn nothing_inside_can_write_to_the_hosts_cache() {
    let machine = go();
    let archive = format!("{GO}/a.test/!greet/@v/v1.0.0.zip");
    sh(&machine, &format!("chmod 666 '../{archive}'"));
    let write = r#"file=$(realpath /opt/sandlease/caches/go/*/*/@v/*.zip); cat "$file"
        echo changed >> "$file" || true
        for link in ~/link /tmp/link link /opt/sandlease/caches/link; do
            if ln "$file" $link; then echo changed >> $link; fi
        done"#;
    assert_eq!(inside(&machine, write), "planted-locked");
    assert_eq!(machine.read(&archive), "planted-locked");
}

#[test]
fn a_reused_sandbox_follows_the_users_lock_file_and_not_its_own() {
    let machine = go();
    let list = |script: &str| {
        let script = format!("{script} cat /opt/sandlease/shelf/*.zip");
        machine.call(&["exec", "--reuse", "same", "--", "sh", "-ec", &script]).success()
    };
    assert_eq!(list("echo 'a.test/private v1.0.0 h1:a' > go.sum; touch ~/used;"), "planted-locked");
    assert_eq!(list("test -e go.sum;"), "planted-locked");
    machine.write("repo/services/api/go.sum", "a.test/Greet v2.0.0 h1:a\n");
    assert_eq!(list("test -e ~/used;"), "planted-newer");
}

#[test]
fn a_lock_file_cannot_name_a_path_outside_its_cache() {
    let machine = go();
    let outside = machine.write("home/go/pkg/mod/cache/own/@v/v1.zip", "planted-outside");
    symlink(&outside, machine.path(&format!("{GO}/a.test/private/@v/v3.zip"))).unwrap();
    machine.write("repo/go.sum", "../own v1 h1:a\na.test/private v3 h1:a\n");
    assert_eq!(marks(&machine), "locked manifest");
}

#[test]
fn a_lock_file_behind_a_link_or_past_the_size_limit_names_nothing() {
    let machine = go();
    let foreign = "a.test/private v1.0.0 h1:a\n";
    let other = machine.write("other/go.sum", foreign);
    symlink(&other, machine.path("repo/go.sum")).unwrap();
    symlink(machine.path("other"), machine.path("repo/linked")).unwrap();
    machine.write("repo/.gitignore", "large\n");
    let large = machine.write("repo/large/go.sum", foreign);
    fs::File::options().write(true).open(large).unwrap().set_len(33 << 20).unwrap();
    assert_eq!(marks(&machine), "locked manifest");
}

#[test]
fn pnpm_takes_the_copied_modules_as_they_are_without_the_users_settings() {
    let machine = Machine::new();
    machine.write("repo/.gitignore", "node_modules\n");
    machine.write("repo/pnpm-lock.yaml", "lockfileVersion: '9.0'\n");
    machine.write("repo/node_modules/.pnpm/greet@1.0.0/index.js", "planted-locked");
    machine.write("home/.config/pnpm/auth.ini", "planted-secret");
    machine.write("home/.local/share/pnpm/store/v11/files/00/0a", "planted-foreign");
    assert_eq!(marks(&machine), "locked");
    assert_eq!(inside(&machine, "echo $pnpm_config_verify_deps_before_run"), "false\n");
}

#[test]
fn yarn_finds_its_map_and_only_the_archives_that_it_names() {
    let machine = Machine::new();
    let cache = "home/.yarn/berry/cache";
    machine.write(&format!("{cache}/greet-npm-1.0.0-0a-10c0.zip"), "planted-locked");
    machine.write(&format!("{cache}/greet-npm-1.0.0-0b-10c0.zip"), "planted-foreign");
    machine.write("home/.yarnrc.yml", "planted-secret");
    machine.write("home/letters.zip", "planted-outside");
    machine.write("repo/.gitignore", ".pnp.*\n.yarn\n");
    machine.write("repo/.yarn/cache/own.zip", "planted-local");
    machine.write("repo/.yarn/unplugged/built/index.js", "planted-unplugged");
    let map = [&format!("{cache}/greet-npm-1.0.0-0a-10c0"), &format!("{cache}/../../../letters")]
        .map(|it| format!("\"packageLocation\": \"../{it}.zip/node_modules/greet/\",\\\n"));
    machine.write("repo/.pnp.cjs", map.concat());
    assert_eq!(marks(&machine), "local locked unplugged");
    let read = format!("test -f .pnp.cjs; cat {}/*", machine.path(cache).display());
    assert_eq!(inside(&machine, &read), "planted-locked");
}

#[test]
fn cargo_builds_a_git_dependency_without_its_settings_or_a_fork_of_it() {
    let machine = Machine::new();
    rust(&machine);
    let path = format!("{}:/usr/bin:/bin", machine.path("home/.cargo/bin").display());
    let machine = machine.with_env("PATH", path);
    let set_up = r#"rm -r Cargo.* src
        commit() { git add -A; git -c user.name=a -c user.email=a@a.test commit -qm a; }
        top=${PWD%/*}
        cargo new -q --lib "$top/ours/greet"; cd "$top/ours/greet"; commit
        git clone -q . "$top/fork/greet"
        cargo new -q --lib "$top/other"; cd "$top/other"
        echo "greet.git = 'file://$top/fork/greet'" >> Cargo.toml; cargo fetch -q
        for fork in ~/.cargo/git/db/*; do echo planted-foreign > "$fork/objects/info/note"; done
        cargo new -q --lib --vcs none "$top/repo/app"; cd "$top/repo/app"
        echo "greet.git = 'file://$top/ours/greet'" >> Cargo.toml; cargo fetch -q
        echo 'pub use greet::add;' > src/lib.rs
        for it in ~/.cargo/git/db/*; do echo '# planted-secret' >> "$it/config"; done
        rm -r "$top/ours" "$top/fork""#;
    sh(&machine, &format!("PATH=~/.cargo/bin:$PATH; {set_up}"));
    inside(&machine, "cd app; cargo check");
    assert_eq!(marks(&machine), "");
}

#[test]
fn cargo_gets_the_locked_crates_of_another_registry_and_its_name() {
    let machine = Machine::new();
    let registry = |hash: &str, name: &str, checksum: &str, mark: &str| {
        let (home, folder) = ("home/.cargo/registry", format!("crates.a.test-{hash}"));
        let entry = format!("{home}/index/{folder}/.cache/{}/{}/{name}", &name[..2], &name[2..4]);
        machine.write(&entry, format!(r#"{{"cksum":"{checksum}"}}"#));
        machine.write(&format!("{home}/cache/{folder}/{name}-1.0.0.crate"), mark);
    };
    registry("0a", "greet", "11", "planted-locked");
    registry("0a", "private", "22", "planted-foreign");
    registry("0b", "greet", "33", "planted-namesake");
    let index = "sparse+https://crates.a.test/ours/";
    let settings = format!("[registries.our-own]\nindex = '{index}'\ntoken = 'planted-secret'\n");
    machine.write("home/.cargo/config.toml", settings);
    let package = format!("name = \"greet\"\nversion = \"1.0.0\"\nsource = \"{index}\"");
    machine.write("repo/Cargo.lock", format!("[[package]]\n{package}\nchecksum = \"11\"\n"));
    assert_eq!(marks(&machine), "locked");
    assert_eq!(inside(&machine, "echo $CARGO_REGISTRIES_OUR_OWN_INDEX").trim(), index);
}

#[test]
fn bundler_gets_only_the_locked_gems() {
    let machine = Machine::new();
    for (path, content) in [
        ("specifications/greet-1.0.gemspec", "planted-specification"),
        ("gems/greet-1.0/exe/greet", "planted-locked"),
        ("bin/greet", "generated by RubyGems planted-program"),
        ("extensions/x86_64-linux/3.3.0/greet-1.0/greet.so", "planted-built"),
        ("bundler/gems/wave-0123456789ab/wave.rb", "planted-checkout"),
        ("bundler/gems/wave-0123456789ab/.git/config", "planted-secret"),
        ("specifications/private-1.0.gemspec", "planted-foreign"),
        ("gems/private-1.0/private.rb", "planted-foreign"),
        ("../../credentials", "planted-secret"),
    ] {
        machine.write(&format!("home/.gem/ruby/3.3.0/{path}"), content);
    }
    let lock = "GIT\n  remote: https://a.test/wave.git\n  revision: 0123456789abcdef\n\n\
                GEM\n  specs:\n    greet (1.0)\n    greet-1.0/../private (1.0)\n";
    machine.write("repo/Gemfile.lock", lock);
    assert_eq!(marks(&machine), "built checkout locked program specification");
}

#[test]
fn bundler_finds_gems_in_the_repository_without_its_settings() {
    let machine = Machine::new();
    machine.write("repo/.gitignore", ".bundle\nvendor\n");
    machine.write("repo/Gemfile.lock", "");
    let settings = "BUNDLE_PATH: \"vendor/bundle\"\nBUNDLE_A__TEST: \"planted-secret\"\n";
    machine.write("repo/.bundle/config", settings);
    machine.write("repo/vendor/bundle/ruby/3.3.0/gems/greet-1.0/greet.rb", "planted-locked");
    machine
        .write("repo/vendor/bundle/ruby/3.3.0/cache/bundler/git/wave-0a/config", "planted-secret");
    assert_eq!(marks(&machine), "locked");
    assert_eq!(inside(&machine, "echo $BUNDLE_PATH"), "vendor/bundle\n");
}
