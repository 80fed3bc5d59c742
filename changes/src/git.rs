//! Git on the host. It runs in the user's repository or in one of our own, never in the agent's.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::time::Duration;

use derive_more::{AsRef, Display};
use rustix::process::{Pid, Signal, kill_process_group};
use serde::{Deserialize, Serialize};

use crate::error::{Context, Error, ErrorKind, Result};
use crate::set::{Raw, is_hex, nul_ended, one_line, spool};

/// Commits from a sandbox can make a listing as long as they like.
const MAX_OUTPUT: u64 = 512 << 20;

/// For one command, so that a stuck filter or file system cannot hold a run forever.
const TIMEOUT: Duration = Duration::from_secs(30 * 60);

/// These would point git elsewhere. They are set when the caller is itself a git hook.
const LOCATION_VARIABLES: &str = "
    GIT_DIR GIT_COMMON_DIR GIT_WORK_TREE GIT_PREFIX GIT_INDEX_FILE GIT_NAMESPACE GIT_GRAFT_FILE
    GIT_SHALLOW_FILE GIT_OBJECT_DIRECTORY GIT_ALTERNATE_OBJECT_DIRECTORIES GIT_QUARANTINE_PATH";

#[derive(Clone)]
pub(crate) struct Git {
    pub(crate) folder: PathBuf,
    is_bare: bool,
}

impl Git {
    /// The repository whose working tree has its top at `root`.
    pub(crate) fn at(root: &Path) -> Self {
        Self { folder: root.to_owned(), is_bare: false }
    }

    pub(crate) fn bare(folder: &Path) -> Self {
        Self { is_bare: true, ..Self::at(folder) }
    }

    /// A command that begins with these `words`.
    pub(crate) fn call(&self, words: &'static str) -> Call {
        let mut command = Command::new("git");
        for name in LOCATION_VARIABLES.split_whitespace() {
            command.env_remove(name);
        }
        if self.is_bare {
            command.env("GIT_DIR", &self.folder);
        } else {
            // If this repository is broken, git must not settle for one further up.
            command.envs(self.folder.parent().map(|up| ("GIT_CEILING_DIRECTORIES", up)));
            command.arg("-C").arg(&self.folder);
        }
        command
            .args(["-c", "core.fsmonitor=false", "-c", "core.hooksPath=/dev/null"])
            .args(["-c", "safe.bareRepository=explicit"])
            .envs([("GIT_OPTIONAL_LOCKS", "0"), ("GIT_TERMINAL_PROMPT", "0")])
            .envs([("GIT_NO_REPLACE_OBJECTS", "1"), ("GIT_NO_LAZY_FETCH", "1")])
            // Older versions know no other way to keep a partial clone off the network.
            .env("GIT_ALLOW_PROTOCOL", "")
            // So that Ctrl-C, which a terminal sends to the whole group, does not end it half-way.
            .process_group(0);
        let args = words.split(' ').map(Into::into).collect();
        Call { command, args, folder: self.folder.clone(), timeout: TIMEOUT }
    }

    /// Those of `names` that stand for an object of the repository, as ids.
    pub(crate) fn find(&self, names: impl AsRef<[u8]>) -> Result<BTreeSet<ObjectId>> {
        if names.as_ref().is_empty() {
            return Ok(BTreeSet::new());
        }
        Ok(ids(&self.call("cat-file --batch-check=%(objectname)").feed(names)?).collect())
    }

    /// Those of `ids` that the repository has.
    pub(crate) fn existing<'a>(&self, ids: impl Ids<'a>) -> Result<BTreeSet<ObjectId>> {
        self.find(id_lines("", ids))
    }

    /// The object that a revision names, if any.
    pub(crate) fn resolve(&self, revision: &str) -> Result<Option<ObjectId>> {
        let found = self.call("rev-parse --quiet --verify").arg(revision).ask()?;
        Ok(found.and_then(|id| ObjectId::parse(&id)))
    }

    /// The full name of the branch that is checked out, if one is.
    pub(crate) fn head_branch(&self) -> Result<Option<Raw>> {
        let name = self.call("symbolic-ref --quiet HEAD").ask()?;
        Ok(name.map(|name| Raw(name.trim_ascii().to_vec())))
    }

    /// Where the repository keeps this file or folder of its own.
    pub(crate) fn path(&self, name: &str) -> Result<PathBuf> {
        let line = self.call("rev-parse --git-path").arg(name).run()?;
        Ok(self.folder.join(OsStr::from_bytes(line.trim_ascii_end())))
    }

    pub(crate) fn is_checked_out(&self, reference: &str) -> Result<bool> {
        let worktree = self.call("for-each-ref --format=%(worktreepath)").arg(reference).run()?;
        Ok(!worktree.trim_ascii().is_empty())
    }

    pub(crate) fn ignores(&self, path: &Path) -> Result<bool> {
        Ok(self.call("check-ignore --quiet").arg(path).ask()?.is_some())
    }

    pub(crate) fn files(&self, commit: Option<impl AsRef<OsStr>>) -> Result<Files> {
        let Some(commit) = commit else { return Ok(Files::new()) };
        let listing = self.call("ls-tree -r -z --end-of-options").arg(commit).run()?;
        // "MODE TYPE ID\tPATH".
        let file = |record: &[u8]| {
            let mut words = record.splitn(4, |byte| b" \t".contains(byte));
            let version = Version::parse(words.next()?, words.nth(1)?)?;
            Some((Raw(words.next()?.to_vec()), version))
        };
        Ok(records(&listing, 0).filter_map(file).collect())
    }

    /// A blob as it would be checked out at `path`.
    pub(crate) fn checkout(&self, path: &Raw, blob: &ObjectId) -> Call {
        self.call("cat-file --filters").arg(path_option(path)).arg(blob)
    }

    /// Each of `paths` with the value of each attribute that it has of those in `asked`.
    pub(crate) fn attributes<'a>(
        &self,
        asked: &[&str],
        paths: impl IntoIterator<Item = &'a Raw>,
    ) -> Result<Vec<(Raw, Vec<u8>)>> {
        let found = self.call("check-attr -z --stdin").args(asked).feed(nul_ended(paths))?;
        let fields: Vec<_> = found.split(|&byte| byte == 0).collect();
        Ok(fields.chunks_exact(3).map(|it| (Raw(it[0].into()), it[2].into())).collect())
    }

    /// Creates, moves or deletes branches, all or none. Git refuses one that has moved meanwhile.
    pub(crate) fn update_refs(&self, commands: &str) -> Result<()> {
        self.call("update-ref --no-deref -m sandlease -z --stdin").feed(commands).map(drop)
    }

    /// A pack of a [`range`], in a nameless file in `folder`.
    pub(crate) fn pack(&self, range: &str, folder: &Path) -> Result<File> {
        let pack = "pack-objects -q --revs --stdout --delta-base-offset --missing=allow-promisor";
        self.call(pack).spool(range, folder)
    }
}

pub(crate) struct Call {
    command: Command,
    args: Vec<OsString>,
    folder: PathBuf,
    timeout: Duration,
}

impl Call {
    pub(crate) fn arg(self, arg: impl AsRef<OsStr>) -> Self {
        self.args([arg])
    }

    pub(crate) fn args(mut self, args: impl IntoIterator<Item: AsRef<OsStr>>) -> Self {
        self.args.extend(args.into_iter().map(|arg| arg.as_ref().to_owned()));
        self
    }

    pub(crate) fn config(mut self, key: &str, value: impl AsRef<OsStr>) -> Self {
        self.command.arg("-c").arg([key.as_ref(), value.as_ref()].join("=".as_ref()));
        self
    }

    /// Has git write its objects in `folder`, and not among the user's.
    pub(crate) fn objects_in(mut self, folder: &Path) -> Self {
        self.command.env("GIT_OBJECT_DIRECTORY", folder);
        self
    }

    pub(crate) fn run(self) -> Result<Vec<u8>> {
        self.feed_file(Stdio::null())
    }

    /// For commands that answer "no" with status 1.
    pub(crate) fn ask(self) -> Result<Option<Vec<u8>>> {
        let mut out = Vec::new();
        let status = self.execute(Stdio::null(), &mut out, MAX_OUTPUT, &[0, 1])?;
        Ok((status == 0).then_some(out))
    }

    pub(crate) fn feed(self, input: impl AsRef<[u8]>) -> Result<Vec<u8>> {
        self.feed_file(as_file(input.as_ref())?)
    }

    pub(crate) fn feed_file(self, input: impl Into<Stdio>) -> Result<Vec<u8>> {
        let mut out = Vec::new();
        self.execute(input.into(), &mut out, MAX_OUTPUT, &[0]).map(|_| out)
    }

    /// Output of any size, in a nameless file in `folder`.
    pub(crate) fn spool(self, input: &str, folder: &Path) -> Result<File> {
        let input = as_file(input.as_bytes())?.into();
        spool(folder, |out| self.execute(input, out, u64::MAX, &[0]).map(drop))
    }

    fn execute(self, stdin: Stdio, out: &mut dyn Write, limit: u64, good: &[i32]) -> Result<i32> {
        let Self { mut command, args, folder, timeout } = self;
        let name = args.first().map(|name| name.to_string_lossy()).unwrap_or_default();
        let failed = |why: &dyn std::fmt::Display| {
            let message = format!("git {name} failed in {}: {why}", folder.display());
            Error::new(ErrorKind::Git, message)
        };
        command.args(&args).stdin(stdin).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().map_err(|error| {
            failed(&format!("{error}; a git workspace needs git on this machine"))
        })?;
        let (stdout, stderr) = (child.stdout.take(), child.stderr.take());
        let (group, (ended, end)) = (Pid::from_child(&child), mpsc::channel::<()>());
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

/// Whether this is the top of a working tree. In a linked worktree, `.git` is a file.
pub(crate) fn is_repository(folder: &Path) -> bool {
    let git = folder.join(".git");
    git.is_file() || git.read_dir().map_or_else(|_| git.is_dir(), |mut all| all.next().is_some())
}

pub(crate) fn enclosing_repository(folder: &Path) -> Option<&Path> {
    folder.ancestors().find(|folder| is_repository(folder))
}

/// Lets the object folder `own` read the objects in `lender`.
pub(crate) fn borrow_objects(own: &Path, lender: &Path) -> Result<()> {
    let (info, line) = (own.join("info"), [lender.as_os_str().as_bytes(), b"\n"].concat());
    fs::create_dir_all(&info)
        .and_then(|()| fs::write(info.join("alternates"), line))
        .on("write in", own)
}

/// Input as a file, so that neither side ever waits for the other.
fn as_file(input: &[u8]) -> Result<File> {
    let folder = std::env::temp_dir();
    spool(&folder, |file| file.write_all(input).on("write in", &folder))
}

pub(crate) fn path_option(path: &Raw) -> OsString {
    OsString::from_vec([b"--path=", &path.0[..]].concat())
}

pub(crate) fn records(output: &[u8], end: u8) -> impl Iterator<Item = &[u8]> {
    output.split(move |&byte| byte == end).filter(|record| !record.is_empty())
}

/// The id of a git object: hex, so never an option or a revision expression.
#[derive(
    Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, AsRef, Display,
)]
#[as_ref(OsStr)]
#[serde(try_from = "String")]
pub(crate) struct ObjectId(pub(crate) String);

impl ObjectId {
    pub(crate) fn parse(bytes: &[u8]) -> Option<Self> {
        String::from_utf8(bytes.trim_ascii().to_vec()).ok()?.try_into().ok()
    }

    pub(crate) fn as_str(&self) -> &str {
        &self.0
    }
}

impl TryFrom<String> for ObjectId {
    type Error = &'static str;

    fn try_from(hex: String) -> Result<Self, Self::Error> {
        let valid = matches!(hex.len(), 40 | 64) && is_hex(hex.as_bytes());
        if valid { Ok(Self(hex)) } else { Err("not a git object id") }
    }
}

/// Any list of ids.
pub(crate) trait Ids<'a>: IntoIterator<Item = &'a ObjectId> {}
impl<'a, T: IntoIterator<Item = &'a ObjectId>> Ids<'a> for T {}

/// One id a line, each after `prefix`.
pub(crate) fn id_lines<'a>(prefix: &str, ids: impl Ids<'a>) -> String {
    ids.into_iter().flat_map(|id| [prefix, id.as_str(), "\n"]).collect()
}

/// What `tips` lead to and `known` do not, for git's `--stdin`.
pub(crate) fn range<'a>(tips: impl Ids<'a>, known: &BTreeSet<ObjectId>) -> String {
    id_lines("", tips) + &id_lines("^", known)
}

/// The lines that are an id.
pub(crate) fn ids(output: &[u8]) -> impl Iterator<Item = ObjectId> {
    records(output, b'\n').filter_map(ObjectId::parse)
}

pub(crate) fn object_id(line: &[u8]) -> Result<ObjectId> {
    ObjectId::parse(line).ok_or_else(|| Error::new(ErrorKind::Git, "git printed no object id"))
}

/// What a tree holds at a path.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Version {
    pub(crate) mode: u32,
    pub(crate) id: ObjectId,
}

impl Version {
    pub(crate) fn parse(mode: &[u8], id: &[u8]) -> Option<Self> {
        let mode = u32::from_str_radix(str::from_utf8(mode).ok()?, 8).ok().filter(|it| *it != 0)?;
        Some(Self { mode, id: ObjectId::parse(id)? })
    }

    pub(crate) fn is_file(&self) -> bool {
        self.mode >> 12 == 0o10
    }

    pub(crate) fn is_submodule(&self) -> bool {
        self.mode == 0o160_000
    }
}

/// A commit's files, by their paths from the repository's top.
pub(crate) type Files = BTreeMap<Raw, Version>;

/// The old and the new version of a path.
pub(crate) type Sides = (Option<Version>, Option<Version>);

/// Reads a `--raw -z` diff, which has ":MODE MODE ID ID STATUS" and then the path for each file.
/// Any other field, such as a commit's id, gives `None`.
pub(crate) fn raw_diff(listing: &[u8]) -> impl Iterator<Item = Option<(Raw, Sides)>> {
    let mut fields = records(listing, 0);
    std::iter::from_fn(move || {
        let Some(about) = fields.next()?.strip_prefix(b":") else { return Some(None) };
        let words: Vec<_> = records(about, b' ').collect();
        let side = |at: usize| Version::parse(words.get(at)?, words.get(at + 2)?);
        Some(Some((Raw(fields.next()?.to_vec()), (side(0), side(1)))))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_command_that_hangs_is_killed_with_its_children() {
        let folder = tempfile::tempdir().unwrap();
        let call = Git::at(folder.path()).call("hang").config("alias.hang", "!sleep 60");
        let error = Call { timeout: Duration::from_millis(50), ..call }.run().unwrap_err();
        assert!(error.to_string().contains("did not end"), "{error}");
    }
}
