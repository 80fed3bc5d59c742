//! Git on the host. It runs in the user's repository or in one of our own, never in the agent's.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process_group};

use crate::error::{Context, Error, ErrorKind, Result};
use crate::set::format::ObjectId;
use crate::set::path::one_line;

/// Commits from a sandbox can make a listing as long as they like.
const MAX_OUTPUT: u64 = 512 << 20;

/// For one command, so that a stuck filter or file system cannot hold a run forever.
const TIMEOUT: Duration = Duration::from_secs(30 * 60);

/// These would point git elsewhere. They are set when the caller is itself a git hook.
const LOCATION_VARIABLES: &[&str] = &[
    "GIT_ALTERNATE_OBJECT_DIRECTORIES",
    "GIT_COMMON_DIR",
    "GIT_DIR",
    "GIT_GRAFT_FILE",
    "GIT_INDEX_FILE",
    "GIT_NAMESPACE",
    "GIT_OBJECT_DIRECTORY",
    "GIT_PREFIX",
    "GIT_QUARANTINE_PATH",
    "GIT_SHALLOW_FILE",
    "GIT_WORK_TREE",
];

pub(crate) struct Git<'a> {
    folder: &'a Path,
    bare: bool,
    env: Vec<(&'static str, OsString)>,
    config: Vec<OsString>,
    timeout: Duration,
}

impl<'a> Git<'a> {
    /// The repository whose working tree has its top at `root`.
    pub(crate) fn at(root: &'a Path) -> Self {
        Self { folder: root, bare: false, env: Vec::new(), config: Vec::new(), timeout: TIMEOUT }
    }

    pub(crate) fn bare(folder: &'a Path) -> Self {
        Self { bare: true, ..Self::at(folder) }
    }

    pub(crate) fn with_env(mut self, name: &'static str, value: impl Into<OsString>) -> Self {
        self.env.push((name, value.into()));
        self
    }

    /// Sets `KEY=VALUE` for each command.
    pub(crate) fn with_config(mut self, setting: impl Into<OsString>) -> Self {
        self.config.extend(["-c".into(), setting.into()]);
        self
    }

    pub(crate) fn run(&self, args: &[impl AsRef<OsStr>]) -> Result<Vec<u8>> {
        self.capture(args, Stdio::null())
    }

    /// For commands that answer "no" with status 1.
    pub(crate) fn ask(&self, args: &[impl AsRef<OsStr>]) -> Result<Option<Vec<u8>>> {
        let mut out = Vec::new();
        let status = self.execute(args, Stdio::null(), &mut out, MAX_OUTPUT, &[0, 1])?;
        Ok((status == 0).then_some(out))
    }

    pub(crate) fn feed(&self, args: &[impl AsRef<OsStr>], input: &[u8]) -> Result<Vec<u8>> {
        self.capture(args, spooled(input)?.into())
    }

    pub(crate) fn feed_file(&self, args: &[impl AsRef<OsStr>], input: File) -> Result<Vec<u8>> {
        self.capture(args, input.into())
    }

    /// For output of any size.
    pub(crate) fn feed_into(
        &self,
        args: &[impl AsRef<OsStr>],
        input: &[u8],
        out: &mut File,
    ) -> Result<()> {
        self.execute(args, spooled(input)?.into(), out, u64::MAX, &[0]).map(drop)
    }

    /// Those of `ids` that the repository has.
    pub(crate) fn existing<'i>(
        &self,
        ids: impl IntoIterator<Item = &'i ObjectId>,
    ) -> Result<BTreeSet<ObjectId>> {
        let ids = id_lines("", ids);
        if ids.is_empty() {
            return Ok(BTreeSet::new());
        }
        let found = self.feed(&["cat-file", "--batch-check=%(objectname)"], ids.as_bytes())?;
        Ok(records(&found, b'\n').filter_map(ObjectId::parse).collect())
    }

    /// The object that a revision names, if any.
    pub(crate) fn resolve(&self, revision: &str) -> Result<Option<ObjectId>> {
        let found = self.ask(&["rev-parse", "--quiet", "--verify", revision])?;
        Ok(found.and_then(|id| ObjectId::parse(&id)))
    }

    /// Where a file of the git folder is, also for a linked worktree.
    pub(crate) fn path(&self, name: &str) -> Result<PathBuf> {
        let line = self.run(&["rev-parse", "--git-path", name])?;
        Ok(self.folder.join(OsStr::from_bytes(line.strip_suffix(b"\n").unwrap_or(&line))))
    }

    pub(crate) fn object_format(&self) -> Result<String> {
        Ok(one_line(&self.run(&["rev-parse", "--show-object-format"])?))
    }

    /// Adds a pack of what `tips` lead to and `known` do not to `out`.
    pub(crate) fn pack<'i>(
        &self,
        tips: impl IntoIterator<Item = &'i ObjectId>,
        known: &BTreeSet<ObjectId>,
        out: &mut File,
    ) -> Result<()> {
        let range = id_lines("", tips) + &id_lines("^", known);
        let args =
            words("pack-objects -q --revs --stdout --delta-base-offset --missing=allow-promisor");
        self.feed_into(&args, range.as_bytes(), out)
    }

    fn capture(&self, args: &[impl AsRef<OsStr>], stdin: Stdio) -> Result<Vec<u8>> {
        let mut out = Vec::new();
        self.execute(args, stdin, &mut out, MAX_OUTPUT, &[0])?;
        Ok(out)
    }

    fn command(&self) -> Command {
        let mut command = Command::new("git");
        for name in LOCATION_VARIABLES {
            command.env_remove(name);
        }
        if self.bare {
            command.env("GIT_DIR", self.folder);
        } else {
            // If this repository is broken, git must not settle for one further up.
            command.envs(self.folder.parent().map(|up| ("GIT_CEILING_DIRECTORIES", up)));
            command.arg("-C").arg(self.folder);
        }
        command
            .args(["-c", "core.fsmonitor=false", "-c", "core.hooksPath=/dev/null"])
            .args(["-c", "safe.bareRepository=explicit"])
            .envs([("GIT_OPTIONAL_LOCKS", "0"), ("GIT_TERMINAL_PROMPT", "0")])
            .envs([("GIT_NO_REPLACE_OBJECTS", "1"), ("GIT_NO_LAZY_FETCH", "1")])
            // Older versions know no other way to keep a partial clone off the network.
            .env("GIT_ALLOW_PROTOCOL", "")
            .args(&self.config)
            .envs(self.env.iter().cloned())
            // So that Ctrl-C, which a terminal sends to the whole group, does not end it half-way.
            .process_group(0);
        command
    }

    fn execute(
        &self,
        args: &[impl AsRef<OsStr>],
        stdin: Stdio,
        out: &mut dyn Write,
        limit: u64,
        good: &[i32],
    ) -> Result<i32> {
        let name = args.first().map(|name| name.as_ref().to_string_lossy()).unwrap_or_default();
        let failed = |why: &dyn std::fmt::Display| {
            let message = format!("git {name} failed in {}: {why}", self.folder.display());
            Error::new(ErrorKind::Git, message)
        };
        let mut command = self.command();
        command.args(args).stdin(stdin).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().map_err(|error| {
            failed(&format!("{error}; a git workspace needs git on this machine"))
        })?;
        let (stdout, stderr) = (child.stdout.take(), child.stderr.take());
        let (group, timeout, (ended, end)) =
            (Pid::from_child(&child), self.timeout, mpsc::channel::<()>());
        let (copied, said, status, is_late) = std::thread::scope(|scope| {
            let watchdog = scope.spawn(move || {
                end.recv_timeout(timeout) == Err(mpsc::RecvTimeoutError::Timeout)
                    && kill_process_group(group, Signal::KILL).is_ok()
            });
            let said = scope.spawn(|| {
                let mut said = Vec::new();
                if let Some(mut stderr) = stderr {
                    let _ = (&mut stderr).take(2048).read_to_end(&mut said);
                    let _ = io::copy(&mut stderr, &mut io::sink());
                }
                said
            });
            // Closing the pipe early ends git.
            let copied = stdout.map_or(Ok(0), |stdout| io::copy(&mut stdout.take(limit), out));
            let (said, status) = (said.join().unwrap_or_default(), child.wait());
            drop(ended);
            (copied, said, status, watchdog.join().unwrap_or_default())
        });
        let status = status.map_err(|error| failed(&error))?;
        match (copied, status.code()) {
            _ if is_late => Err(failed(&format!(
                "it did not end in {timeout:?}; check the repository's filters"
            ))),
            (Err(error), _) => Err(failed(&error)),
            (Ok(copied), _) if copied == limit => Err(failed(&"its output is too long")),
            (_, Some(code)) if good.contains(&code) => Ok(code),
            _ if said.is_empty() => Err(failed(&status)),
            _ => Err(failed(&one_line(&said))),
        }
    }
}

/// Lets the object folder `own` read the objects in `lender`.
pub(crate) fn borrow_objects(own: &Path, lender: &Path) -> Result<()> {
    let (info, line) = (own.join("info"), [lender.as_os_str().as_bytes(), b"\n"].concat());
    fs::create_dir_all(&info)
        .and_then(|()| fs::write(info.join("alternates"), line))
        .on("write in", own)
}

/// Input as a file, so that neither side ever waits for the other.
fn spooled(input: &[u8]) -> Result<File> {
    let spool = || {
        let mut file = tempfile::tempfile()?;
        file.write_all(input)?;
        file.rewind()?;
        Ok(file)
    };
    spool().on("write in", std::env::temp_dir())
}

/// Arguments that hold no spaces.
pub(crate) fn words(line: &str) -> Vec<&str> {
    line.split(' ').collect()
}

pub(crate) fn records(output: &[u8], end: u8) -> impl Iterator<Item = &[u8]> {
    output.split(move |&byte| byte == end).filter(|record| !record.is_empty())
}

/// One id a line, each after `prefix`.
pub(crate) fn id_lines<'a>(prefix: &str, ids: impl IntoIterator<Item = &'a ObjectId>) -> String {
    ids.into_iter().flat_map(|id| [prefix, id.as_str(), "\n"]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_command_that_hangs_is_killed_with_its_children() {
        let folder = tempfile::tempdir().unwrap();
        let git = Git { timeout: Duration::from_millis(50), ..Git::at(folder.path()) };
        let error = git.with_config("alias.hang=!sleep 60").run(&["hang"]).unwrap_err();
        assert!(error.to_string().contains("did not end"), "{error}");
    }
}
