//! The agent's commits on the host. They arrive as a bundle, of which git sees only the pack, and
//! only through its strict checks.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::blobs::{Blobs, Content, Digest};
use super::format::{CommitRecord, HistoryRecord, ObjectId};
use super::guard;
use super::path::{Raw, one_line, shown};
use crate::error::{Context, Error, ErrorKind, Result};
use crate::workspace::git::{Git, id_lines, records};

const MAX_COMMITS: usize = 10_000;
const MAX_HEADER: u64 = 16 << 20;

/// `sandlease/<run>`. A run id that git could not take as a name is reduced to one that it can,
/// plus a hash that keeps it apart from others.
pub(super) fn branch_name(run_id: &str) -> String {
    let plain = |c: char| c.is_ascii_alphanumeric() || matches!(c, '-' | '_');
    let dots_fit = run_id.split('.').all(|part| !part.is_empty()) && !run_id.ends_with(".lock");
    if run_id.len() <= 200 && dots_fit && run_id.chars().all(|c| plain(c) || c == '.') {
        return format!("sandlease/{run_id}");
    }
    let readable = run_id.chars().take(60).map(|c| if plain(c) { c } else { '-' });
    let hash = Digest::of(run_id.as_bytes());
    format!("sandlease/{}-{}", readable.collect::<String>(), &hash.as_str()[..12])
}

/// Checks a bundle and reads its commits, in a repository of our own at `scratch` that borrows the
/// objects of the one at `root`. The sandbox's word on what its commits touch is worth nothing.
/// They may not add a path for which `is_extra` holds.
pub(crate) fn inspect(
    root: &Path,
    known: &BTreeSet<ObjectId>,
    blobs: &Blobs,
    bundle: Content,
    scratch: &Path,
    is_extra: impl Fn(&[u8]) -> bool,
) -> Result<HistoryRecord> {
    let host = Git::at(root);
    let format = format!("--object-format={}", host.object_format()?);
    Git::bare(scratch).run(&["init", "--quiet", "--bare", "--template=", &format])?;
    let alternates = [host.path("objects")?.as_os_str().as_bytes(), b"\n"].concat();
    fs::write(scratch.join("objects/info/alternates"), alternates).on("write in", scratch)?;
    let shallow = host.shallow()?;
    if !shallow.is_empty() {
        fs::write(scratch.join("shallow"), id_lines("", &shallow)).on("write in", scratch)?;
    }

    let git = Git::bare(scratch);
    let tip = unpack(&git, &blobs.path(&bundle))?;
    let range = id_lines("", [&tip]) + &id_lines("^", &git.existing(known)?);
    let most = format!("--max-count={}", MAX_COMMITS + 1);
    let format = "--format=%H %<(200,trunc)%s";
    let log =
        git.feed(&["rev-list", "--topo-order", &most, format, "--stdin"], range.as_bytes())?;
    let mut commits: Vec<CommitRecord> = records(&log, b'\n')
        .filter_map(|line| {
            let (id, subject) = line.split_at_checked(tip.as_str().len())?;
            let (id, subject) = (ObjectId::parse(id)?, one_line(subject));
            Some(CommitRecord { id, subject, held: Vec::new() })
        })
        .collect();
    if commits.len() > MAX_COMMITS {
        let message = format!("there are more than {MAX_COMMITS} of them");
        return Err(Error::new(ErrorKind::TooLarge, message));
    }
    commits.reverse();

    let mut held = held_by_commit(&git, &commits, is_extra)?;
    for commit in &mut commits {
        commit.held = held.remove(&commit.id).unwrap_or_default().into_iter().collect();
    }
    Ok(HistoryRecord { bundle, tip, commits })
}

fn held_by_commit(
    git: &Git<'_>,
    commits: &[CommitRecord],
    is_extra: impl Fn(&[u8]) -> bool,
) -> Result<BTreeMap<ObjectId, BTreeSet<Raw>>> {
    let ids = id_lines("", commits.iter().map(|commit| &commit.id));
    let args = ["diff-tree", "--stdin", "-r", "-m", "--root", "--no-renames", "--raw", "-z"];
    let listing = git.feed(&args, ids.as_bytes())?;
    let mut held = BTreeMap::<_, BTreeSet<_>>::new();
    let (mut fields, mut commit) = (records(&listing, 0), None);
    // A commit's id, then for each file a field of modes that starts with `:`, and its path.
    while let Some(field) = fields.next() {
        if !field.starts_with(b":") {
            commit = ObjectId::parse(field);
        } else if let Some((path, commit)) = fields.next().zip(commit.as_ref()) {
            if field.ends_with(b"A") && is_extra(path) {
                let message = format!("they add {}, which is ignored on the host", shown(path));
                return Err(Error::new(ErrorKind::InvalidInput, message));
            }
            if guard::is_held(path) {
                held.entry(commit.clone()).or_default().insert(Raw(path.to_vec()));
            }
        }
    }
    Ok(held)
}

/// Adds a bundle's objects to a repository and returns its tip. `git fetch` would do, but checks
/// the objects of a bundle only since git 2.46.
fn unpack(git: &Git<'_>, bundle: &Path) -> Result<ObjectId> {
    let (tip, pack) = open_bundle(bundle).on("read", bundle)?;
    git.feed_file(&["index-pack", "--stdin", "--fix-thin", "--strict"], pack)?;
    if git.run(&["cat-file", "-t", tip.as_str()])?.trim_ascii() != b"commit" {
        return Err(Error::new(ErrorKind::Sandbox, "the bundle does not end in a commit"));
    }
    Ok(tip)
}

/// The bundle's `HEAD`, and the file placed at the start of its pack.
fn open_bundle(path: &Path) -> io::Result<(ObjectId, File)> {
    let mut file = File::open(path)?;
    let (mut tip, mut offset) = (None, 0);
    for line in BufReader::new((&file).take(MAX_HEADER)).split(b'\n') {
        let line = line?;
        offset += line.len() as u64 + 1;
        if line.is_empty() {
            break;
        }
        tip = tip.or_else(|| ObjectId::parse(line.strip_suffix(b" HEAD")?));
    }
    file.seek(SeekFrom::Start(offset))?;
    let tip = tip.ok_or_else(|| io::Error::new(io::ErrorKind::InvalidData, "not a git bundle"))?;
    Ok((tip, file))
}

/// Puts the commits of a change set on their branch in the host's repository.
pub(super) struct Import<'a> {
    git: Git<'a>,
    history: &'a HistoryRecord,
    branch: String,
    needed: bool,
}

impl<'a> Import<'a> {
    /// Looks, and writes nothing.
    pub(super) fn plan(root: &'a Path, run_id: &str, history: &'a HistoryRecord) -> Result<Self> {
        let (git, branch) = (Git::at(root), branch_name(run_id));
        let name = format!("refs/heads/{branch}");
        let existing = git.ask(&["rev-parse", "--quiet", "--verify", &name])?;
        if existing.is_some() {
            // Someone may have gone on from the agent's commits.
            let has_them = !git.existing([&history.tip])?.is_empty()
                && git
                    .ask(&["merge-base", "--is-ancestor", history.tip.as_str(), &name])?
                    .is_some();
            if !has_them {
                let message = format!(
                    "nothing was applied, because the branch {branch} exists with other commits; \
                     rename or delete it and apply again"
                );
                return Err(Error::new(ErrorKind::Conflict, message));
            }
        }
        Ok(Self { git, history, branch, needed: existing.is_none() })
    }

    pub(super) fn branch(&self) -> &str {
        &self.branch
    }

    pub(super) fn is_needed(&self) -> bool {
        self.needed
    }

    pub(super) fn held(&self) -> impl Iterator<Item = &Path> {
        self.history.commits.iter().flat_map(|commit| &commit.held).map(Raw::as_path)
    }

    /// Needs no undoing: until a branch names them, the objects are garbage that git collects.
    pub(super) fn add_objects(&self, blobs: &Blobs) -> Result<()> {
        let path = blobs.path(&self.history.bundle);
        blobs.read(&self.history.bundle, io::sink()).on("read", &path)?;
        unpack(&self.git, &path).map(drop).map_err(|error| {
            let message = format!(
                "nothing was applied, because the agent's commits do not fit this repository \
                 ({error}); fetch the commits that they build on and apply again"
            );
            Error::new(error.kind(), message).with_source(error)
        })
    }

    pub(super) fn create_branch(&self) -> Result<()> {
        let name = format!("refs/heads/{}", self.branch);
        // The empty old value makes git refuse a branch that has appeared meanwhile.
        let tip = self.history.tip.as_str();
        self.git.run(&["update-ref", "--no-deref", "-m", "sandlease", &name, tip, ""]).map(drop)
    }
}
