//! A user's machine: a fresh home, a state folder and a repository.

use std::fs;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};
use std::sync::{LazyLock, mpsc};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal};
use sandlease::testing::{Reply, ScriptedModel};
use serde_json::Value;
use tempfile::TempDir;

pub(crate) const KEY: &str = "dummy-key-marker-5f1c";

pub(crate) fn claude() -> PathBuf {
    let path =
        Path::new(env!("CARGO_MANIFEST_DIR")).join("../.tools/claude/node_modules/.bin/claude");
    path.canonicalize().unwrap_or_else(|_| panic!("Claude Code is missing: run scripts/test"))
}

pub(crate) struct Machine {
    folder: TempDir,
    config: Option<PathBuf>,
    env: Vec<(&'static str, String)>,
}

impl Machine {
    pub(crate) fn new() -> Self {
        let machine = Self { folder: tempfile::tempdir().unwrap(), config: None, env: Vec::new() };
        machine.write("home/.profile", "");
        machine.write("repo/README", "hello\n");
        machine.git("init -q -b main");
        machine.commit();
        machine
    }

    /// A machine whose every call has this `--config`.
    pub(crate) fn with_config(config: &Value) -> Self {
        let machine = Self::new();
        let config = machine.write("config.json", config.to_string());
        Self { config: Some(config), ..machine }
    }

    pub(crate) fn with_env(mut self, name: &'static str, value: impl Into<String>) -> Self {
        self.env.push((name, value.into()));
        self
    }

    pub(crate) fn path(&self, path: &str) -> PathBuf {
        self.folder.path().join(path)
    }

    pub(crate) fn write(&self, path: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        path
    }

    /// Written by another process, since a file that this one has open for writing cannot be run.
    pub(crate) fn script(&self, path: &str, body: &str) -> PathBuf {
        let (source, path) =
            (self.write("script", format!("#!/bin/sh\n{body}\n")), self.path(path));
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        assert!(Command::new("cp").arg(source).arg(&path).status().unwrap().success());
        fs::set_permissions(&path, fs::Permissions::from_mode(0o755)).unwrap();
        path
    }

    /// A stand-in for Claude Code.
    pub(crate) fn claude_script(&self, body: &str) -> PathBuf {
        self.script("bin/claude", &format!("[ \"$1\" != --version ] || exec echo 2.1.358\n{body}"))
    }

    /// A stand-in that succeeds after `script`. In it, `ask` calls the model and fails if refused.
    pub(crate) fn stand_in(&self, script: &str) -> PathBuf {
        // A call reserves its worst case, so `max_tokens` is as large as Claude Code's.
        let begin = r#"token=$(cat <&3)
            ask() { curl -sfo /dev/null -H "x-api-key: $token" -d '{"model":"claude-sonnet-4-5","max_tokens":32000}' "$ANTHROPIC_BASE_URL/v1/messages"; }
            echo '{"type":"system","subtype":"init","session_id":"s"}'"#;
        let end = r#"printf '{"type":"result","subtype":"success","is_error":false,"result":"%s"}\n' "${said-Done.}""#;
        self.claude_script(&format!("{begin}\n{script}\n{end}"))
    }

    /// `sandlease run --json` with a stand-in whose `script` needs no model.
    pub(crate) fn scripted(&self, script: &str, args: &[&str]) -> Command {
        static UNASKED: LazyLock<ScriptedModel> =
            LazyLock::new(|| ScriptedModel::start([]).unwrap());
        self.agent_of(&self.stand_in(script), &UNASKED, args)
    }

    /// Replaces its repository and state folder with those that an earlier version left.
    pub(crate) fn unpack(&self, fixture: &str) {
        let unpack = r#"cd ..; rm -r repo; tar --no-same-owner -xzf "$0"
            find state/changes -type f -name '*.json*' -exec sed -i "s|/tmp/sandlease-fixture|$(pwd -P)|" {} +"#;
        let archive = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(fixture);
        finish(self.command("sh").args(["-ec", unpack]).arg(archive)).success();
    }

    pub(crate) fn read(&self, path: &str) -> String {
        fs::read_to_string(self.path(path)).unwrap()
    }

    pub(crate) fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.env_clear().env("PATH", "/usr/bin:/bin").env("HOME", self.path("home"));
        command.current_dir(self.path("repo"));
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    pub(crate) fn git(&self, args: &str) -> String {
        let mut git = self.command("git");
        git.args(["-c", "user.name=test", "-c", "user.email=test@example.invalid"]);
        finish(git.args(args.split(' '))).success()
    }

    pub(crate) fn commit(&self) {
        self.git("add -A -f");
        self.git("commit -q -m files");
    }

    /// `sandlease` in the repository, with a cleared environment.
    pub(crate) fn sandlease(&self, args: &[&str]) -> Command {
        let mut command = self.command(env!("CARGO_BIN_EXE_sandlease"));
        command.envs(self.env.clone());
        command.args(self.config.iter().flat_map(|config| [Path::new("--config"), config]));
        command.env("SANDLEASE_STATE_DIR", self.path("state")).args(args);
        command
    }

    pub(crate) fn call(&self, args: &[&str]) -> Finished {
        finish(&mut self.sandlease(args))
    }

    /// `sandlease run --json` with the pinned Claude Code, a dummy key and this model.
    pub(crate) fn agent(&self, model: &ScriptedModel, args: &[&str]) -> Command {
        self.agent_of(&claude(), model, args)
    }

    pub(crate) fn agent_of(&self, claude: &Path, model: &ScriptedModel, args: &[&str]) -> Command {
        let mut command = self.sandlease(&["run", "--json", "--claude"]);
        command.arg(claude).args(args);
        command.env("ANTHROPIC_API_KEY", KEY).env("ANTHROPIC_BASE_URL", model.url());
        command
    }

    /// The doubles' sandboxes have Claude Code.
    pub(crate) fn remote_agent(&self, model: &ScriptedModel, args: &[&str]) -> Command {
        let mut command = self.sandlease(&[&["run", "--json"], args].concat());
        command.env("ANTHROPIC_API_KEY", KEY).env("ANTHROPIC_BASE_URL", model.url());
        command
    }

    /// The id of the pending request for a host, once there is one.
    pub(crate) fn wait_for_request(&self, host: &str) -> String {
        let mut id = None;
        wait_until(host, || {
            std::thread::sleep(Duration::from_millis(200));
            let pending = self.call(&["approvals", "list", "--json"]).json();
            let mut pending = pending.as_array().unwrap().iter();
            id = pending
                .find(|it| it["hosts"].to_string().contains(host))
                .map(|it| it["id"].clone());
            id.is_some()
        });
        id.unwrap().as_str().unwrap().to_owned()
    }

    pub(crate) fn run(&self, model: &ScriptedModel, args: &[&str]) -> Finished {
        finish(&mut self.agent(model, args))
    }

    pub(crate) fn leases(&self) -> Vec<Value> {
        self.call(&["ls", "--json"]).json().as_array().unwrap().clone()
    }

    pub(crate) fn sandbox_folders(&self) -> Vec<String> {
        let entries = fs::read_dir(self.path("state/sandboxes")).into_iter().flatten();
        let mut names: Vec<_> =
            entries.map(|it| it.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }

    /// Bubblewrap names this machine's folder, and what runs inside has it mounted.
    pub(crate) fn processes(&self) -> Vec<String> {
        let unique = self.folder.path().file_name().unwrap().to_str().unwrap();
        let needle = format!("{unique}/state/sandboxes");
        let read =
            |process: &Path, file: &str| fs::read_to_string(process.join(file)).unwrap_or_default();
        let all = fs::read_dir("/proc").unwrap().map(|entry| entry.unwrap().path());
        let ours = all.filter(|it| {
            ["cmdline", "mountinfo"].iter().any(|file| read(it, file).contains(&needle))
        });
        ours.map(|process| read(&process, "cmdline").replace('\0', " ")).collect()
    }

    pub(crate) fn wait_for_process(&self, command: &str) {
        wait_until(command, || self.processes().iter().any(|it| it.trim() == command));
    }

    #[track_caller]
    pub(crate) fn assert_nothing_is_left(&self) {
        assert_eq!(self.processes(), [""; 0]);
        assert_eq!(self.leases(), [""; 0]);
        assert_eq!(self.sandbox_folders(), [""; 0]);
    }
}

pub(crate) fn wait_until(what: &str, mut is_so: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_so() {
        assert!(start.elapsed() < Duration::from_secs(120), "gave up waiting for: {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

pub(crate) fn signal(child: &Child, signal: Signal) {
    rustix::process::kill_process(Pid::from_child(child), signal).unwrap();
}

pub(crate) fn finish(command: &mut Command) -> Finished {
    command.output().unwrap().into()
}

pub(crate) fn finish_with_input(command: &mut Command, input: impl Into<Vec<u8>>) -> Finished {
    let mut child = command.stdin(Stdio::piped()).spawn().unwrap();
    let (mut stdin, input) = (child.stdin.take().unwrap(), input.into());
    std::thread::spawn(move || stdin.write_all(&input));
    wait(child)
}

pub(crate) fn wait(child: Child) -> Finished {
    child.wait_with_output().unwrap().into()
}

#[derive(Debug)]
pub(crate) struct Finished {
    pub(crate) code: Option<i32>,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

impl From<Output> for Finished {
    fn from(output: Output) -> Self {
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        Self {
            code: output.status.code(),
            stdout: text(&output.stdout),
            stderr: text(&output.stderr),
        }
    }
}

impl Finished {
    #[track_caller]
    pub(crate) fn success(self) -> String {
        assert_eq!(self.code, Some(0), "{self:#?}");
        self.stdout
    }

    #[track_caller]
    pub(crate) fn json(self) -> Value {
        serde_json::from_str(&self.success()).unwrap()
    }

    /// The JSON of a call that failed with this exit code and `error_kind`.
    #[track_caller]
    pub(crate) fn failure(self, code: i32, kind: &str) -> Value {
        let json: Value = serde_json::from_str(&self.stdout).unwrap_or_default();
        let found = (self.code, json["status"].as_str(), json["error_kind"].as_str());
        assert_eq!(found, (Some(code), Some("error"), Some(kind)), "{self:#?}");
        json
    }

    #[track_caller]
    pub(crate) fn refused(self, code: i32, saying: &str) {
        assert!(self.code == Some(code) && self.stderr.contains(saying), "{self:#?}");
    }
}

pub(crate) fn changed_paths(report: &Value) -> Vec<&str> {
    report["changes"].as_array().unwrap().iter().map(|it| it["path"].as_str().unwrap()).collect()
}

pub(crate) fn tool_results(model: &ScriptedModel) -> Vec<String> {
    model.requests().last().unwrap().tool_results()
}

/// A model that runs `script` and then says "Ok.". The function waits until the agent is ready for
/// that last reply, which is held back for as long as the function's result lives.
pub(crate) fn holding_model(script: String) -> (ScriptedModel, impl FnOnce() -> mpsc::Sender<()>) {
    let (arrive, arrived) = mpsc::channel();
    let model = ScriptedModel::start_with(move |request| {
        if request.tool_results().is_empty() {
            return Reply::bash(script.clone());
        }
        let (hold, released) = mpsc::channel();
        let _ = arrive.send(hold);
        let _ = released.recv();
        Reply::text("Ok.")
    });
    (model.unwrap(), move || arrived.recv_timeout(Duration::from_secs(120)).unwrap())
}

/// A terminal of 80 columns, with a command running in it.
pub(crate) struct Terminal {
    shown: std::sync::Arc<parking_lot::Mutex<Vec<u8>>>,
    pub(crate) child: Child,
}

impl Terminal {
    pub(crate) fn start(command: &Command) -> Self {
        use rustix::pty::{OpenptFlags, openpt, ptsname, unlockpt};
        let master =
            openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap();
        unlockpt(&master).unwrap();
        let path = ptsname(&master, Vec::new()).unwrap().into_string().unwrap();
        let master = fs::File::from(master);
        let size = rustix::termios::Winsize { ws_row: 24, ws_col: 80, ws_xpixel: 0, ws_ypixel: 0 };
        rustix::termios::tcsetwinsize(&master, size).unwrap();
        let mut session = Command::new("setsid");
        session.args(["-w", "sh", "-c", r#"exec "$@" <>"$0" >&0 2>&0"#, &path]);
        session
            .arg(command.get_program())
            .args(command.get_args())
            .env_clear()
            .env("TERM", "xterm");
        session.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
        let child = session.current_dir(command.get_current_dir().unwrap()).spawn().unwrap();
        let shown = std::sync::Arc::new(parking_lot::Mutex::new(Vec::new()));
        let (mut output, own) = (master, shown.clone());
        std::thread::spawn(move || {
            let mut buffer = [0; 4096];
            while let Ok(count @ 1..) = std::io::Read::read(&mut output, &mut buffer) {
                own.lock().extend(&buffer[..count]);
            }
        });
        Self { shown, child }
    }

    /// Waits for this text, and gives and forgets all up to its end.
    pub(crate) fn expect(&self, text: &str) -> String {
        let start = Instant::now();
        loop {
            let mut shown = self.shown.lock();
            if let Some(at) = shown.windows(text.len()).position(|it| it == text.as_bytes()) {
                return String::from_utf8_lossy(shown.drain(..at + text.len()).as_slice()).into();
            }
            let is_late = start.elapsed() > Duration::from_secs(60);
            assert!(!is_late, "no {text:?} in {:?}", String::from_utf8_lossy(&shown));
            drop(shown);
            std::thread::sleep(Duration::from_millis(20));
        }
    }
}

impl Machine {
    /// Gives git a user, which commits on a branch need.
    pub(crate) fn with_git_user(self) -> Self {
        self.git("config user.name user");
        self.git("config user.email user@example.invalid");
        self
    }

    /// A stand-in that runs the first part of its prompt that is between `<<` and `>>`.
    pub(crate) fn obedient(&self) -> PathBuf {
        self.stand_in(r#"told=$(grep -m1 '<<'); eval "$(echo "$told" | grep -oP '<<\K.*?(?=>>)' | head -n1)""#)
    }
}
