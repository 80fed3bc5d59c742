//! Runs the Python in this folder.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use serde_json::Value;

/// A Python with a cleared environment, which appends its stderr to `log`.
///
/// The scripts exit when their stdin closes, which ties them to this process and to no thread.
pub(crate) fn command(home: &Path, log: &Path) -> Command {
    let peers = Path::new(env!("CARGO_MANIFEST_DIR"));
    let tools = peers.join("../../.tools");
    for tool in ["claude", "shoreguard"] {
        let installed = tools.join(tool).join("installed").exists();
        assert!(installed, ".tools/{tool} is not installed: run scripts/test");
    }
    let mut command = Command::new(tools.join("shoreguard/bin/python"));
    command
        .env_clear()
        .env("PATH", std::env::var_os("PATH").unwrap_or_default())
        .env("HOME", home)
        .env("PYTHONUNBUFFERED", "1")
        .current_dir(peers)
        // Out of reach of Ctrl-C, so that it lives to clean up.
        .process_group(0)
        .stdin(Stdio::piped())
        .stderr(append(log));
    command
}

pub(crate) fn append(log: &Path) -> File {
    File::options().create(true).append(true).open(log).unwrap()
}

pub(crate) fn read_log(log: &Path) -> String {
    String::from_utf8_lossy(&fs::read(log).unwrap_or_default()).into_owned()
}

/// The lines of JSON in `journal`, without one that is still being written.
pub(crate) fn read_journal(journal: &Path) -> Vec<Value> {
    let text = read_log(journal);
    let whole = text.split_inclusive('\n').filter(|line| line.ends_with('\n'));
    whole.map(|line| serde_json::from_str(line).unwrap()).collect()
}
