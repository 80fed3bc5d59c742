//! A double's process.

use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Stdio};

use serde_json::Value;

use crate::python;

#[derive(Debug)]
pub(crate) struct Double {
    child: Child,
    replies: BufReader<ChildStdout>,
    log: PathBuf,
}

impl Double {
    /// Runs the Python `module` and returns it with its ports. It removes `folder` when it ends.
    pub(crate) fn start(module: &str, folder: &Path, args: &[&str]) -> (Self, Value) {
        let log = folder.join("double.log");
        let mut child = python::command(folder, &log)
            .args(["-m", module])
            .arg(folder)
            .args(args)
            .stdout(Stdio::piped())
            .spawn()
            .expect("cannot start Python: run scripts/test");
        let replies = BufReader::new(child.stdout.take().unwrap());
        let mut double = Self { child, replies, log };
        let ports = double.reply();
        (double, ports)
    }

    pub(crate) fn ask(&mut self, question: &Value) -> Vec<String> {
        // If it has died, `reply` says why.
        let _ = writeln!(self.child.stdin.as_ref().unwrap(), "{question}");
        serde_json::from_value(self.reply()).unwrap()
    }

    fn reply(&mut self) -> Value {
        let mut line = String::new();
        self.replies.read_line(&mut line).unwrap();
        serde_json::from_str(&line)
            .unwrap_or_else(|_| panic!("the double died:\n{}", python::read_log(&self.log)))
    }
}

impl Drop for Double {
    fn drop(&mut self) {
        // Closes its stdin first, which ends it.
        let _ = self.child.wait();
    }
}
