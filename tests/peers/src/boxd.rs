//! The boxd double, and boxd's official SDK as its reference client.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::{Mutex, OnceLock};
use std::time::Duration;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::double::Double;
use crate::python;

/// Which server a [`Boxd`] plays.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// Today's server, in plaintext.
    Current,
    /// Today's server at `https://localhost`, trusted through [`Boxd::ca_pem`].
    Tls,
    /// An older server, in plaintext. This crate's README lists what it lacks.
    Old,
}

/// When an injected failure strikes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum When {
    /// The call has no effect.
    Before,
    /// The call takes effect, and its reply is lost.
    After,
}

/// A boxd double with two regions: `fra`, which is home, and `nyc`.
///
/// It ends when dropped, or with this process.
#[derive(Debug)]
pub struct Boxd {
    url: String,
    key: String,
    ca_pem: String,
    // Dropped in this order.
    double: Mutex<Double>,
    folder: TempDir,
}

impl Boxd {
    /// Starts a server with no machines. Their ids will be `vm-1`, `vm-2` and so on.
    pub fn start(mode: Mode) -> Self {
        let mark = "../../.tools/shoreguard/installed-boxd";
        let installed = Path::new(env!("CARGO_MANIFEST_DIR")).join(mark).exists();
        assert!(installed, "the boxd SDK is not installed: run scripts/test");
        let folder = tempfile::Builder::new().prefix("sandlease-peer-").tempdir().unwrap();
        let (double, hello) = Double::start("boxd_double", folder.path(), &[&format!("{mode:?}")]);
        let text = |name: &str| hello[name].as_str().unwrap().to_owned();
        let ca_pem = fs::read_to_string(folder.path().join("ca.pem")).unwrap();
        Self { url: text("url"), key: text("key"), ca_pem, double: double.into(), folder }
    }

    /// One [`Mode::Current`] server for all the tests in this binary.
    pub fn shared() -> &'static Self {
        static SHARED: OnceLock<Boxd> = OnceLock::new();
        SHARED.get_or_init(|| Self::start(Mode::Current))
    }

    /// The home region's URL, for gRPC and the key exchange, with no trailing slash.
    pub fn url(&self) -> &str {
        &self.url
    }

    /// The one API key that it accepts.
    pub fn key(&self) -> &str {
        &self.key
    }

    /// The authority behind the certificate of [`Mode::Tls`].
    pub fn ca_pem(&self) -> &str {
        &self.ca_pem
    }

    /// Every RPC received, refused ones too, oldest first. This crate's README lists the fields.
    pub fn journal(&self) -> Vec<Value> {
        python::read_journal(&self.folder.path().join("journal"))
    }

    /// How many key exchanges have been asked for.
    pub fn exchanges(&self) -> usize {
        self.ask(&json!({ "ask": "exchanges" }))[0].parse().unwrap()
    }

    /// The machines of both regions, sorted. A deleted one stays for about 0.2 s.
    pub fn machine_names(&self) -> Vec<String> {
        self.ask(&json!({ "ask": "names" }))
    }

    /// The command lines alive in a machine: `sleep infinity` alone if idle, none if off or gone.
    pub fn processes(&self, name: &str) -> Vec<String> {
        self.ask(&json!({ "ask": "processes", "name": name }))
    }

    /// The folder that holds a machine's `home` and `tmp`. It stays until the name is used again.
    pub fn disk(&self, name: &str) -> PathBuf {
        self.folder.path().join("disks").join(name)
    }

    /// Forces a machine, by name or id, into `state`. `missing` and `destroyed` remove it.
    ///
    /// A transitional state, such as `starting` or `migrating`, moves on after 1.5 s.
    pub fn set_state(&self, name: &str, state: &str) {
        self.order(&json!({ "ask": "set_state", "name": name, "state": state }));
    }

    /// Fails the next authenticated call of `method`, such as `CreateVm`. Failures queue up.
    pub fn fail_next(&self, method: &str, when: When, grpc_code: impl Into<i32>) {
        let (after, code) = (when == When::After, grpc_code.into());
        self.order(&json!({ "ask": "fail_next", "method": method, "after": after, "code": code }));
    }

    /// Has `GetVm` answer `NOT_FOUND` for any machine that is younger than this.
    pub fn hide_young_machines(&self, age: Duration) {
        let seconds = age.as_secs_f64();
        self.order(&json!({ "ask": "set_delay", "delay": "visible_secs", "seconds": seconds }));
    }

    /// Puts a machine on a network.
    pub fn join(&self, name: &str, network: &str) {
        self.order(&json!({ "ask": "join", "name": name, "network": network }));
    }

    /// The networks that a machine is on.
    pub fn networks(&self, name: &str) -> Vec<String> {
        self.ask(&json!({ "ask": "networks", "name": name }))
    }

    /// Makes every token issued so far an `invalid token`.
    pub fn expire_tokens(&self) {
        self.order(&json!({ "ask": "expire_tokens" }));
    }

    /// Brings every delete timer, idle timer and token expiry nearer, and fires those now due.
    pub fn skip_ahead(&self, time: Duration) {
        self.order(&json!({ "ask": "skip_ahead", "seconds": time.as_secs_f64() }));
    }

    /// Runs `boxd_sdk/lifecycle.py` against this server and returns the journal lines it caused.
    pub fn official_sdk_lifecycle(&self) -> Vec<Value> {
        let before = self.journal().len();
        self.official_sdk("lifecycle", &[]);
        self.journal().into_iter().skip(before).filter(|line| line["sdk"].is_string()).collect()
    }

    /// Runs the module `boxd_sdk.<script>` against this server and returns what it printed.
    pub fn official_sdk(&self, script: &str, args: &[&str]) -> String {
        self.run_sdk(script, args, &[])
    }

    /// How a serialized `FileDescriptorSet` differs from the SDK's schema. A subset does not.
    pub fn compare_descriptor(&self, file_descriptor_set: &[u8]) -> Vec<String> {
        self.run_sdk("compare", &[], file_descriptor_set).lines().map(str::to_owned).collect()
    }

    fn run_sdk(&self, script: &str, args: &[&str], input: &[u8]) -> String {
        let folder = self.folder.path();
        let log = folder.join("double.log");
        let mut child = python::command(folder, &log)
            .args(["-m", &format!("boxd_sdk.{script}")])
            .args(args)
            .env("BOXD_BASE_URL", &self.url)
            .env("BOXD_API_KEY", &self.key)
            .env("BOXD_NO_UPDATE_NOTICE", "1")
            .env("GRPC_DEFAULT_SSL_ROOTS_FILE_PATH", folder.join("ca.pem"))
            .env("SSL_CERT_FILE", folder.join("ca.pem"))
            .stdout(Stdio::piped())
            .spawn()
            .expect("cannot start Python: run scripts/test");
        // If it has died, the log says why.
        let _ = child.stdin.take().unwrap().write_all(input);
        let output = child.wait_with_output().unwrap();
        assert!(output.status.success(), "{script} failed:\n{}", python::read_log(&log));
        String::from_utf8(output.stdout).unwrap()
    }

    fn ask(&self, question: &Value) -> Vec<String> {
        self.double.lock().unwrap().ask(question)
    }

    fn order(&self, order: &Value) {
        let complaints = self.ask(order);
        assert!(complaints.is_empty(), "{order}: {complaints:?}");
    }
}
