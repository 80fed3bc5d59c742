//! The real Paperclip server.

use std::ffi::OsStr;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use serde_json::Value;
use tempfile::TempDir;

use crate::{http, python};

const START_TIMEOUT: Duration = Duration::from_secs(300);

/// A server whose board is the caller.
///
/// It starts only under this folder's `isolated` script, which also ends it and its Postgres.
#[derive(Debug)]
pub struct Paperclip {
    folder: TempDir,
    key: String,
}

impl Paperclip {
    /// The default, which is free in a network namespace of its own.
    pub const URL: &str = "http://127.0.0.1:3100";

    /// The first user of a server with logins, as its form for signing up takes them.
    pub const USER: &str =
        r#"{"name": "test", "email": "test@example.invalid", "password": "dummy-password"}"#;

    /// Starts a server in `local_trusted` mode, where every caller is the board. A process can have
    /// only one server.
    pub fn start() -> Self {
        Self::start_with(&[])
    }

    /// Starts one in `authenticated` mode, and makes [`USER`](Self::USER) its admin.
    pub fn start_with_logins() -> Self {
        let mut server = Self::start_with(&[
            ("PAPERCLIP_DEPLOYMENT_MODE", "authenticated"),
            ("PAPERCLIP_SECRETS_STRICT_MODE", "false"),
            ("BETTER_AUTH_SECRET", "dummy-secret-that-is-long-enough-to-pass"),
        ]);
        let post = |path: &str, body: &str| {
            let mut curl = Command::new("curl");
            curl.args([
                "-sS",
                "--fail-with-body",
                "-b",
                "cookies",
                "-c",
                "cookies",
                "--json",
                body,
            ]);
            curl.args([
                "-H",
                &format!("Origin: {}", Self::URL),
                &format!("{}/api/{path}", Self::URL),
            ]);
            let output = curl.current_dir(server.home()).output().unwrap();
            assert!(output.status.success(), "{path}: {output:?}");
            serde_json::from_slice::<Value>(&output.stdout).unwrap()
        };
        post("auth/sign-up/email", Self::USER);
        post("bootstrap/claim", "{}");
        server.key =
            post("board-api-keys", r#"{"name": "test"}"#)["token"].as_str().unwrap().into();
        server
    }

    /// The admin's board token. It is empty without logins.
    pub fn key(&self) -> &str {
        &self.key
    }

    fn start_with(variables: &[(&str, &str)]) -> Self {
        let devices = fs::read_to_string("/proc/net/dev").unwrap();
        let first = fs::read_to_string("/proc/1/comm").unwrap();
        let is_isolated = first.trim() == "bwrap" && devices.contains("lo:");
        assert!(is_isolated, "Paperclip must be isolated: run scripts/test --paperclip");

        let tools = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../.tools/paperclip");
        let tools = tools.canonicalize().expect("this user cannot read .tools/paperclip");
        let folder = tempfile::Builder::new().prefix("paperclip-").tempdir().unwrap();
        let (home, log) = (folder.path(), folder.path().join("server.log"));
        let node = tools.join("node/bin");
        let path = [node.as_os_str(), OsStr::new("/usr/bin:/bin")];
        #[expect(clippy::zombie_processes, reason = "it ends with the namespace")]
        let mut server = Command::new(tools.join("node_modules/.bin/paperclipai"))
            .args(["onboard", "--yes", "--no-install-service", "-d", "data"])
            .env_clear()
            .env("PATH", path.join(OsStr::new(":")))
            .env("HOME", home)
            .env("PAPERCLIP_TELEMETRY_DISABLED", "1")
            .env("PAPERCLIP_UPDATE_CHECK", "0")
            .env("PAPERCLIP_ANNOUNCEMENTS_ENABLED", "false")
            .env("PAPERCLIP_NO_BROWSER", "1")
            .envs(variables.iter().copied())
            .current_dir(home)
            .stdin(Stdio::null())
            .stdout(python::append(&log))
            .stderr(python::append(&log))
            .spawn()
            .unwrap();
        let deadline = Instant::now() + START_TIMEOUT;
        while !matches!(
            http::send(Self::URL, "", "GET /api/companies", &Value::Null),
            Ok((200 | 401 | 403, _))
        ) {
            let starting = server.try_wait().unwrap().is_none() && Instant::now() < deadline;
            assert!(starting, "Paperclip did not start:\n{}", python::read_log(&log));
            thread::sleep(Duration::from_millis(200));
        }
        Self { folder, key: String::new() }
    }

    /// Sends a request that must succeed, to a path under `/api`, and returns the reply.
    #[track_caller]
    pub fn call(&self, method: &str, path: &str, body: &Value) -> Value {
        let (status, reply) = self.call_as(&self.key, method, path, body);
        assert!(status < 300, "{method} {path}: {status} {reply}");
        serde_json::from_str(&reply).unwrap()
    }

    /// Sends a request with an API key, and returns the status and the reply.
    pub fn call_as(&self, key: &str, method: &str, path: &str, body: &Value) -> (u16, String) {
        http::send(Self::URL, key, &format!("{method} /api/{path}"), body).unwrap()
    }

    /// The home folder of the server's user.
    pub fn home(&self) -> &Path {
        self.folder.path()
    }

    /// All that the server and its plugins have printed.
    pub fn server_log(&self) -> String {
        python::read_log(&self.folder.path().join("server.log"))
    }
}
