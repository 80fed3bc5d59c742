//! The real ShoreGuard server, with the gateway double behind it.

use std::fmt::Write;
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::Child;
use std::sync::{Mutex, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::double::Double;
use crate::{http, python};

const START_TIMEOUT: Duration = Duration::from_secs(180);

/// A server with auth on and two gateways: `dev`, which is the double, and `down`.
///
/// It ends when dropped, or with this process.
#[derive(Debug)]
pub struct ShoreGuard {
    url: String,
    keys: Vec<String>,
    // Dropped in this order.
    server: Mutex<Server>,
    double: Mutex<Double>,
    folder: TempDir,
}

impl ShoreGuard {
    /// Starts a server whose rate limits are out of reach.
    pub fn start() -> Self {
        Self::start_with(&[
            ("SHOREGUARD_WRITE_RATE_LIMIT_ATTEMPTS", "1000000"),
            ("SHOREGUARD_GLOBAL_RATE_LIMIT_ATTEMPTS", "1000000"),
        ])
    }

    /// Starts a server with the default limits and these `SHOREGUARD_*` variables, named in full.
    pub fn start_with(variables: &[(&str, &str)]) -> Self {
        let folder = tempfile::Builder::new().prefix("sandlease-peer-").tempdir().unwrap();
        let (double, ports) = Double::start("openshell", folder.path(), &[]);
        let url = format!("http://127.0.0.1:{}", ports["server"]);
        let mut server = Server::new(folder.path(), &url, variables);
        server.start();
        let keys = fs::read_to_string(folder.path().join("keys")).unwrap();
        let keys = keys.lines().filter_map(|line| line.strip_prefix("API key: "));
        let keys = keys.map(str::to_owned).collect();
        let peer = Self { url, keys, server: server.into(), double: double.into(), folder };
        for name in ["dev", "down"] {
            let endpoint = format!("127.0.0.1:{}", ports[name]);
            let gateway = json!({
                "name": name, "endpoint": endpoint, "scheme": "http", "auth_mode": "insecure",
            });
            let (status, reply) = peer.request("POST /api/gateway/register", &gateway);
            assert!(status < 300, "cannot register {name}: {reply}\n{}", peer.server_log());
        }
        peer
    }

    /// One server, as from [`start`](Self::start), for all the tests in this binary.
    pub fn shared() -> &'static Self {
        static SHARED: OnceLock<ShoreGuard> = OnceLock::new();
        SHARED.get_or_init(Self::start)
    }

    /// The server's URL, with no trailing slash.
    pub fn url(&self) -> &str {
        &self.url
    }

    /// A key with the admin role.
    pub fn admin_key(&self) -> &str {
        &self.keys[0]
    }

    /// A key with the operator role.
    pub fn operator_key(&self) -> &str {
        &self.keys[1]
    }

    /// A key with the viewer role.
    pub fn viewer_key(&self) -> &str {
        &self.keys[2]
    }

    /// Sends `request`, such as `GET /version`, as the admin. Returns the status and the reply.
    pub fn request(&self, request: &str, body: &Value) -> (u16, Value) {
        let (status, reply) = http::send(&self.url, self.admin_key(), request, body).unwrap();
        (status, serde_json::from_str(&reply).unwrap_or(Value::String(reply)))
    }

    /// What the double has seen, oldest first. This crate's README lists the entries.
    pub fn journal(&self) -> Vec<Value> {
        python::read_journal(&self.folder.path().join("journal"))
    }

    /// All that the server has printed, across restarts.
    pub fn server_log(&self) -> String {
        python::read_log(&self.folder.path().join("server.log"))
    }

    /// The server's SQLite files, write-ahead log included, end to end.
    pub fn database_bytes(&self) -> Vec<u8> {
        let state = fs::read_dir(self.folder.path().join("config/shoreguard")).unwrap();
        let mut files: Vec<_> = state.map(|entry| entry.unwrap().path()).collect();
        files.retain(|path| path.file_name().unwrap().to_string_lossy().contains(".db"));
        assert!(!files.is_empty(), "the server has no database");
        // The log first, so that a checkpoint between the reads hides nothing.
        files.sort();
        files.iter().rev().flat_map(|path| fs::read(path).unwrap_or_default()).collect()
    }

    /// Has the double play another gateway: `openshell/settings.py` with these keys changed.
    pub fn play(&self, settings: &Value) {
        self.double.lock().unwrap().ask(&json!({ "ask": "play", "settings": settings }));
    }

    /// The double's sandboxes, sorted. A deleted one stays for about half a second.
    pub fn sandbox_names(&self) -> Vec<String> {
        self.double.lock().unwrap().ask(&json!({ "ask": "names" }))
    }

    /// The command lines alive in a sandbox: `sleep infinity` alone if idle, none if gone.
    pub fn processes(&self, name: &str) -> Vec<String> {
        self.double.lock().unwrap().ask(&json!({ "ask": "processes", "name": name }))
    }

    /// The folder that holds a sandbox's `home` and `tmp`. It stays until the name is used again.
    pub fn disk(&self, name: &str) -> PathBuf {
        self.folder.path().join("disks").join(name)
    }

    /// Kills the server with SIGKILL and starts it again on the same port. The double lives on.
    pub fn restart_server(&self) {
        let mut server = self.server.lock().unwrap();
        server.kill();
        server.start();
    }
}

#[derive(Debug)]
struct Server {
    folder: PathBuf,
    url: String,
    variables: Vec<(String, String)>,
    child: Option<Child>,
}

impl Server {
    fn new(folder: &Path, url: &str, extra: &[(&str, &str)]) -> Self {
        let (secret, password) = (random_hex(), random_hex());
        let base = [
            ("SHOREGUARD_SECRET_KEY", secret.as_str()),
            // With no admin user, every key gets 401.
            ("SHOREGUARD_ADMIN_PASSWORD", password.as_str()),
            ("SHOREGUARD_SSRF_ALLOWED_IPS", "127.0.0.1/32"),
            ("SHOREGUARD_GATEWAY_REQUIRE_MTLS", "false"),
        ];
        let variables = base.iter().chain(extra).map(|&(k, v)| (k.into(), v.into())).collect();
        Self { folder: folder.into(), url: url.into(), variables, child: None }
    }

    fn start(&mut self) {
        let log = self.folder.join("server.log");
        let spawned = python::command(&self.folder, &log)
            .args(["shoreguard_server.py", self.url.rsplit(':').next().unwrap()])
            .arg(self.folder.join("keys"))
            .env("XDG_CONFIG_HOME", self.folder.join("config"))
            .envs(self.variables.iter().cloned())
            .stdout(python::append(&log))
            .spawn();
        let child = self.child.insert(spawned.expect("cannot start Python: run scripts/test"));
        let deadline = Instant::now() + START_TIMEOUT;
        while !matches!(http::send(&self.url, "", "GET /healthz", &Value::Null), Ok((200, _))) {
            let starting = child.try_wait().unwrap().is_none() && Instant::now() < deadline;
            assert!(starting, "ShoreGuard did not start:\n{}", python::read_log(&log));
            thread::sleep(Duration::from_millis(50));
        }
    }

    fn kill(&mut self) {
        if let Some(mut child) = self.child.take() {
            let _ = child.kill();
            let _ = child.wait();
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.kill();
    }
}

fn random_hex() -> String {
    let mut bytes = [0; 32];
    File::open("/dev/urandom").unwrap().read_exact(&mut bytes).unwrap();
    bytes.iter().fold(String::new(), |mut hex, byte| {
        write!(hex, "{byte:02x}").unwrap();
        hex
    })
}
