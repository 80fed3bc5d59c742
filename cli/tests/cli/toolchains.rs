//! Repositories that need the caller's toolchains and their own dependency folders.

use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use sandlease::testing::{Reply, ScriptedModel};

use crate::fixture::*;

const NODE: &str = "home/.nvm/versions/node/v1.0.0";

fn sh(machine: &Machine, script: &str, args: &[&Path]) -> String {
    finish(machine.command("sh").args(["-ec", script, "sh"]).args(args)).success()
}

fn installed(program: &str) -> PathBuf {
    let path = env::var_os("PATH").unwrap();
    let found = env::split_paths(&path).find_map(|folder| folder.join(program).canonicalize().ok());
    found.unwrap_or_else(|| panic!("{program} is missing: run scripts/test"))
}

fn printed(program: &str, args: &[&str]) -> PathBuf {
    finish(Command::new(program).args(args)).success().trim().into()
}

pub(crate) fn with_path(machine: Machine, folders: &[&str]) -> Machine {
    let folders = folders.iter().map(|folder| format!("{}:", machine.path(folder).display()));
    let path = folders.collect::<String>() + "/usr/bin:/bin";
    machine.with_env("PATH", path)
}

fn sysroot() -> PathBuf {
    printed("rustc", &["--print", "sysroot"])
}

/// The sample, with this machine's rustup, and in cargo's cache the one crate that it needs.
pub(crate) fn rust(machine: &Machine) {
    let home = env::home_dir().unwrap().join(".cargo");
    let registry = env::var_os("CARGO_HOME").map_or(home, PathBuf::from).join("registry");
    let sample = Path::new(env!("CARGO_MANIFEST_DIR")).join("../examples/sample");
    let script = r#"cp -R "$1/Cargo.toml" "$1/Cargo.lock" "$1/src" "$1/.gitignore" .
        mkdir -p ~/.cargo/bin ~/.cargo/registry ~/.rustup
        cp "$2" ~/.cargo/bin/rustup
        for proxy in cargo rustc rustdoc; do ln -s rustup ~/.cargo/bin/$proxy; done
        ln -s "${3%/*}" ~/.rustup/toolchains
        printf 'version = "12"\ndefault_toolchain = "%s"\n' "${3##*/}" > ~/.rustup/settings.toml
        cd "$4"
        cp --parents cache/*/heck-0.5.0.crate index/*/config.json index/*/.cache/he/ck/heck \
            ~/.cargo/registry"#;
    sh(machine, script, &[&sample, &installed("rustup"), &sysroot(), &registry]);
    machine.commit();
}

fn node(machine: &Machine) {
    machine.write("repo/.gitignore", "node_modules\n");
    machine.write("repo/package.json", "{}");
    machine.write("repo/sum.js", "module.exports = (a, b) => a - b;\n");
    machine.commit();
    let test = "#!/usr/bin/env node
        const assert = require('assert');
        assert(process.execPath.includes('.nvm'), process.execPath);
        assert.equal(require(process.cwd() + '/sum')(1, 2), 3);";
    machine.write("repo/node_modules/tester/cli.js", test);
    let script = r#"mkdir -p node_modules/.bin "$2/bin"
        chmod +x node_modules/tester/cli.js
        ln -s ../tester/cli.js node_modules/.bin/tester
        cp "$1" "$2/bin/node""#;
    sh(machine, script, &[&printed("node", &["-p", "process.execPath"]), &machine.path(NODE)]);
}

/// An activated virtualenv, which holds the host's paths as `pip install -e .` leaves them.
fn python(machine: &Machine) {
    machine.write("repo/.gitignore", ".venv\n__pycache__\n");
    machine.write("repo/pyproject.toml", "");
    machine.write("repo/src/adder.py", "def add(a, b):\n    return a - b\n");
    machine.commit();
    let script = r#"python3 -m venv --without-pip .venv
        echo "$PWD/src" > "$(echo .venv/lib/*/site-packages)/__editable__.adder-1.pth"
        printf '#!%s\nimport adder\nassert adder.add(1, 2) == 3\n' "$PWD/.venv/bin/python" \
            > .venv/bin/tester
        chmod +x .venv/bin/tester"#;
    sh(machine, script, &[]);
}

/// The same call by `nobody`, who owns the machine, and can reach what it uses of root's.
fn as_nobody(machine: &Machine, call: &Command) -> Command {
    sh(machine, "chown -hR 65534:65534 ..", &[]);
    let used = [call.get_program().into(), claude(), sysroot().parent().unwrap().into()];
    let is_closed = |folder: &&Path| fs::metadata(folder).unwrap().mode() & 1 == 0;
    let mut command = machine.command("bwrap");
    command.args(["--dev-bind", "/", "/"]);
    for closed in used.iter().filter_map(|it| it.ancestors().filter(is_closed).last()) {
        command.arg("--tmpfs").arg(closed);
    }
    for path in &used {
        command.arg("--dir").arg(path.parent().unwrap()).arg("--ro-bind").args([path, path]);
    }
    command.args(["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]);
    command.arg(call.get_program()).args(call.get_args());
    command.envs(call.get_envs().filter_map(|(name, value)| Some((name, value?))));
    command
}

/// Runs as whoever started the tests. Started as root, it runs again as `nobody`.
fn fixes(set_up: fn(&Machine), bin: &str, test: &str, file: &str, edit: &str) {
    let machine = with_path(Machine::new(), &[bin]);
    set_up(&machine);
    let run = |wrap: fn(&Machine, Command) -> Command| {
        let model = ScriptedModel::start([
            Reply::bash(format!("{test}; echo ended $?")),
            Reply::bash(format!("sed -i '{edit}' {file}")),
            Reply::text("Mended."),
        ])
        .unwrap();
        let call = machine.agent(&model, &["--check", test, "Fix the test"]);
        let report = finish(&mut wrap(&machine, call)).json();
        let before = &tool_results(&model)[0];
        assert!(
            before.to_lowercase().contains("assertion") && before.contains("ended 1"),
            "{before}"
        );
        assert_eq!(report["check"]["exit_code"], 0, "{report}");
        assert_eq!(changed_paths(&report), [file]);
    };
    run(|_, call| call);
    if rustix::process::geteuid().is_root() {
        run(|machine, call| as_nobody(machine, &call));
    }
}

#[test]
fn a_rust_test_is_fixed_under_rustup_with_a_cached_crate() {
    fixes(rust, "home/.cargo/bin", "cargo test --lib", "src/lib.rs", "s/Train/Kebab/");
}

#[test]
fn a_node_test_is_fixed_under_nvm_with_its_node_modules() {
    fixes(node, &format!("{NODE}/bin"), "node_modules/.bin/tester", "sum.js", "s/ - / + /");
}

#[test]
fn a_python_test_is_fixed_in_a_virtualenv_with_an_editable_install() {
    // Python trusts its cache of a file whose size and second are unchanged.
    fixes(python, "repo/.venv/bin", "tester", "src/adder.py", "s/a - b/sum([a, b])/");
}

#[test]
fn cargo_without_rustup_or_a_lock_file_gets_crates_that_the_host_fetches_later() {
    let machine = Machine::new();
    rust(&machine);
    machine.git("rm -q Cargo.lock");
    // Only the toolchain's own folder, so no proxy of rustup's is in the way.
    let machine = with_path(machine, &[sysroot().join("bin").to_str().unwrap()]);
    let fetch = || {
        let script = "cargo fetch & cargo fetch && wait $! && touch ~/.cargo/registry/cache/*/ &&
            echo mine > $(echo ~/.cargo/registry/cache/*)/mine.crate";
        machine.call(&[
            "exec",
            "--reuse",
            "k",
            "--env",
            "CARGO_NET_RETRY=0",
            "--",
            "sh",
            "-c",
            script,
        ])
    };
    sh(&machine, "mv ~/.cargo/registry/cache/*/heck-0.5.0.crate ~", &[]);
    fetch().refused(101, "crates.io");
    sh(&machine, "mv ~/heck-0.5.0.crate ~/.cargo/registry/cache/index.crates.io-1949*", &[]);
    fetch().success();
    assert_eq!(sh(&machine, "find ~ -name mine.crate", &[]), "");
}

#[test]
fn no_credential_beside_a_toolchain_is_found_inside() {
    let machine =
        with_path(Machine::new(), &["home/.cargo/bin", &format!("{NODE}/bin"), "home/bin"]);
    rust(&machine);
    machine.write("repo/.gitignore", ".env\n");
    let npmrc = format!("{NODE}/etc/npmrc");
    for file in [
        "home/.cargo/credentials.toml",
        "home/.cargo/config.toml",
        "home/.cargo/registry/cache/private.example-1/own-1.0.0.crate",
        "home/.npmrc",
        "home/.pypirc",
        "home/bin/deploy",
        "repo/.env",
        &npmrc,
    ] {
        machine.write(file, "# marker-7d1e\n");
    }
    let shown = machine.write(&format!("{NODE}/bin/shown"), "marker-7d1e");
    if rustix::process::geteuid().is_root() {
        sh(&machine, "umask 077; echo marker-7d1e > ~/.cargo/bin/root-only", &[]);
    }
    // All but the system's programs and Rust's, which are too large to read.
    let search = r#"cargo -V > /dev/null && env | grep 'marker-7d1[e]'
        find / \( -path /proc -o -path /dev -o -path /usr -o -path "$0" \) -prune -o \
            -type f -size -2000 -exec grep -l 'marker-7d1[e]' {} + 2> /dev/null; true"#;
    let toolchains = sysroot().parent().unwrap().display().to_string();
    let found = machine.call(&["exec", "--", "sh", "-c", search, &toolchains]).success();
    assert_eq!(found.trim(), shown.to_str().unwrap());
}

#[test]
fn an_activated_environment_shows_with_no_secret_or_foreign_package_beside_it() {
    for (variable, prefix, foreign) in [
        ("VIRTUAL_ENV", "home/.cache/pypoetry/virtualenvs/adder-py3", "../other-py3"),
        ("VIRTUAL_ENV", "home/.local/share/virtualenvs/adder", "../other"),
        ("CONDA_PREFIX", "home/conda", "envs/other"),
        ("CONDA_PREFIX", "home/conda/envs/adder", "../.."),
        ("CONDA_PREFIX", "repo/.pixi/envs/default", "../../../../home/.pixi/envs/other"),
    ] {
        let machine = with_path(Machine::new(), &[&format!("{prefix}/bin")]);
        let top = machine.path(prefix);
        let machine = machine.with_env(variable, top.to_str().unwrap());
        machine.write("repo/.gitignore", ".pixi\n");
        machine.write("repo/src/adder.py", "COPY = 'host'\n");
        machine.commit();
        let make = r#"python3 -m venv --without-pip "$1"
            echo "$PWD/src" > "$(echo "$1"/lib/*/site-packages)/adder.pth""#;
        sh(&machine, make, &[&top]);
        let mut secrets = vec![".condarc", ".env", "pip.conf", "conda-meta/state"];
        if prefix.starts_with("home") {
            secrets.extend(["bin/activate", "etc/conda/activate.d/keys.sh", "pkgs/own/own.py"]);
        }
        let foreign = ["pyvenv.cfg", "bin/own", "lib/own.py"].map(|it| format!("{foreign}/{it}"));
        for file in secrets.into_iter().chain(foreign.iter().map(String::as_str)) {
            machine.write(&format!("{prefix}/{file}"), "# marker-7d1e\n");
        }
        let shown = machine.write(&format!("{prefix}/lib/python3/shown"), "marker-7d1e");

        let script = r#"sed -i s/host/sandbox/ src/adder.py; printenv "$0"
            python -Bc 'import adder; print(adder.COPY)'
            grep -rls 'marker-7d1[e]' /tmp /home /opt /etc; true"#;
        let said = machine.call(&["exec", "--", "sh", "-c", script, variable]).success();
        assert_eq!(said, format!("{}\nsandbox\n{}\n", top.display(), shown.display()));
    }
}

#[test]
fn a_virtualenv_is_copied_as_it_is_and_works_in_a_sandbox_parked_at_workspace() {
    let machine = with_path(Machine::new(), &["repo/.venv/bin"]);
    python(&machine);
    let exec = |script| machine.call(&["exec", "--reuse", "k", "--", "sh", "-c", script]).success();
    let stat = "stat -c '%Y %s' .venv/bin/tester; pwd -P";
    assert_eq!(exec(stat), sh(&machine, stat, &[]));

    // As versions that knew no other place left it.
    let age = r#"cd ../state/sandboxes/*; sed -i 's/,"workspace":"[^"]*"//' sandbox.json
        sed -i "s|$1|/workspace|" workspace/.venv/bin/tester workspace/.venv/lib/*/*/*.pth"#;
    sh(&machine, age, &[&machine.path("repo")]);
    assert_eq!(exec("sed -i 's/ - / + /' src/adder.py; tester && pwd -P"), "/workspace\n");
}

#[test]
fn probe_tries_what_the_repository_needs_and_its_advice_works() {
    let machine = with_path(Machine::new(), &["my tools/bin", &format!("{NODE}/bin")]);
    node(&machine);
    machine.write("repo/Gemfile", "");
    machine.write("repo/requirements.txt", "");
    machine.write("my tools/share/version", "ruby 9\n");
    machine.script("my tools/bin/ruby9", r#"cat "${0%/*}/../share/version""#);
    symlink("ruby9", machine.path("my tools/bin/ruby")).unwrap();

    let mut probe = machine.sandlease(&["probe", "--claude"]);
    let model = sandlease::testing::ScriptedModel::start([]).unwrap();
    probe.env("ANTHROPIC_BASE_URL", model.url());
    let report = finish(probe.arg(claude()).env("ANTHROPIC_API_KEY", KEY)).success();
    for line in
        ["ok      limits: ", "ok      node: v", "ok      node_modules", "MISSING virtualenv"]
    {
        assert!(report.contains(line), "{report}");
    }
    machine.assert_nothing_is_left();

    let ruby = report.lines().find(|line| line.starts_with("MISSING ruby")).unwrap();
    let call = format!(r#""$1" exec {} -- ruby"#, ruby.split_once("; add ").unwrap().1);
    assert_eq!(sh(&machine, &call, &[env!("CARGO_BIN_EXE_sandlease").as_ref()]), "ruby 9\n");
}
