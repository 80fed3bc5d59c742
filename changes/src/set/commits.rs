//! The agent's commits in a change set: showing them, and putting them on their branches.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use serde::{Serialize, Serializer};

use super::blobs::{Blobs, Digest};
use super::format::{ChangeRecord, HistoryRecord, ObjectId};
use super::hold::{hooks_folder, is_on_own_branch, meets};
use super::path::Raw;
use super::repository::Repository;
use super::{ChangeSet, diff};
use crate::error::{Context, Error, ErrorKind, Result};
use crate::workspace::git::Git;

const MAX_HEADER: u64 = 16 << 20;
/// Past this many versions of held files, none is looked for.
const MAX_SOUGHT: usize = 1000;

/// `sandlease/<run>[-<further>]`. A run id that git could not take as a name is reduced to one that it can,
/// plus a hash that keeps it apart from others.
pub(crate) fn branch_name(run_id: &str, further: Option<&str>) -> String {
    if let Some(name) = further {
        return format!("{}-{name}", branch_name(run_id, None));
    }
    let plain = |c: char| c.is_ascii_alphanumeric() || matches!(c, '-' | '_');
    let dots_fit = run_id.split('.').all(|part| !part.is_empty()) && !run_id.ends_with(".lock");
    if run_id.len() <= 200 && dots_fit && run_id.chars().all(|c| plain(c) || c == '.') {
        return format!("sandlease/{run_id}");
    }
    let readable = run_id.chars().take(60).map(|c| if plain(c) { c } else { '-' });
    let hash = Digest::of(run_id.as_bytes());
    format!("sandlease/{}-{}", readable.collect::<String>(), &hash.as_str()[..12])
}

pub(crate) fn write_change(
    change: &ChangeRecord,
    blobs: &Blobs,
    out: &mut dyn Write,
) -> io::Result<()> {
    diff::write(change, blobs, &mut diff::Reader::Person, out).map(drop)
}

/// Writes the commits with each line behind `# `, which `git apply` passes over.
pub(super) fn write_preamble(set: &ChangeSet, out: &mut dyn Write) -> io::Result<()> {
    struct Commented<'a> {
        out: &'a mut dyn Write,
        in_line: bool,
    }

    impl Write for Commented<'_> {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            for line in bytes.split_inclusive(|&byte| byte == b'\n') {
                if !std::mem::replace(&mut self.in_line, !line.ends_with(b"\n")) {
                    self.out.write_all(b"# ")?;
                }
                self.out.write_all(line)?;
            }
            Ok(bytes.len())
        }

        fn flush(&mut self) -> io::Result<()> {
            self.out.flush()
        }
    }

    match set.record.history.as_ref().and_then(|history| history.preamble.as_ref()) {
        Some(preamble) => set.blobs.read(preamble, Commented { out, in_line: false }),
        None => set.commits.iter().try_for_each(|it| {
            writeln!(
                out,
                "# commit {} on {}, whose content was not recorded: {}",
                it.id, it.branch, it.subject
            )
        }),
    }
}

pub(super) fn serialize_files<S: Serializer>(
    files: &[PathBuf],
    serializer: S,
) -> Result<S::Ok, S::Error> {
    #[derive(Serialize)]
    struct Name<'a>(#[serde(serialize_with = "super::serialize_path")] &'a Path);

    serializer.collect_seq(files.iter().map(|path| Name(path)))
}

/// A bundle, placed at the start of its pack.
fn open_pack(path: &Path) -> io::Result<File> {
    let (mut file, mut offset) = (File::open(path)?, 0);
    for line in BufReader::new((&file).take(MAX_HEADER)).split(b'\n') {
        let length = line?.len() as u64;
        offset += length + 1;
        if length == 0 {
            break;
        }
    }
    file.seek(SeekFrom::Start(offset)).map(|_| file)
}

/// Puts the commits of a change set on their branches in the host's repository.
pub(super) struct Import<'a> {
    git: Git<'a>,
    history: &'a HistoryRecord,
    branch: Option<String>,
    missing: BTreeMap<String, &'a ObjectId>,
    held: BTreeSet<&'a Raw>,
}

impl<'a> Import<'a> {
    /// Looks, and writes nothing.
    pub(super) fn plan(root: &'a Path, run_id: &str, history: &'a HistoryRecord) -> Result<Self> {
        let (git, mut missing) = (Git::at(root), BTreeMap::new());
        let further = history.branches.iter().map(|it| (Some(it.name.as_str()), &it.tip));
        for (name, tip) in history.tip.iter().map(|tip| (None, tip)).chain(further) {
            let branch = branch_name(run_id, name);
            let name = format!("refs/heads/{branch}");
            if git.ask(&["rev-parse", "--quiet", "--verify", &name])?.is_none() {
                missing.insert(branch, tip);
            // Someone may have gone on from the agent's commits.
            } else if git.existing([tip])?.is_empty()
                || git.ask(&["merge-base", "--is-ancestor", tip.as_str(), &name])?.is_none()
            {
                let message = format!(
                    "nothing was applied, because the branch {branch} exists with other commits; \
                     rename or delete it and apply again"
                );
                return Err(Error::new(ErrorKind::Conflict, message));
            }
        }
        let branch = history.tip.as_ref().map(|_| branch_name(run_id, None));
        let held = held(&Repository::required(root)?, history)?;
        Ok(Self { git, history, branch, missing, held })
    }

    /// The branch of `HEAD`'s commits.
    pub(super) fn branch(&self) -> Option<&str> {
        self.branch.as_deref()
    }

    /// The branches that [`create_branches`](Self::create_branches) makes, with their tips.
    pub(super) fn new_branches(&self) -> impl Iterator<Item = (String, String)> {
        self.missing.iter().map(|(name, &tip)| (name.clone(), tip.as_str().to_owned()))
    }

    pub(super) fn is_needed(&self) -> bool {
        !self.missing.is_empty()
    }

    pub(super) fn held(&self) -> impl Iterator<Item = &Path> {
        self.held.iter().map(|path| path.as_path())
    }

    /// Needs no undoing: until a branch names them, the objects are garbage that git collects.
    pub(super) fn add_objects(&self, blobs: &Blobs) -> Result<()> {
        let path = blobs.path(&self.history.bundle);
        blobs.read(&self.history.bundle, io::sink()).on("read", &path)?;
        // `git fetch` would do, but checks the objects of a bundle only since git 2.46.
        let args = ["index-pack", "--stdin", "--fix-thin", "--strict"];
        self.git.feed_file(&args, open_pack(&path).on("read", &path)?).map(drop).map_err(|error| {
            let message = format!(
                "nothing was applied, because the agent's commits do not fit this repository \
                 ({error}); fetch the commits that they build on and apply again"
            );
            Error::new(error.kind(), message).with_source(error)
        })
    }

    /// All or none. Git refuses a branch that has appeared meanwhile.
    pub(super) fn create_branches(&self) -> Result<()> {
        let line = |(name, tip)| format!("create refs/heads/{name}\0{tip}\0");
        let lines: String = self.new_branches().map(line).collect();
        let args = ["update-ref", "--no-deref", "-m", "sandlease", "-z", "--stdin"];
        self.git.feed(&args, lines.as_bytes()).map(drop)
    }
}

/// The held paths, but for files whose every version is on one of the user's own branches.
fn held<'a>(repository: &Repository, history: &'a HistoryRecord) -> Result<BTreeSet<&'a Raw>> {
    let (mut versions, hooks) = (BTreeSet::new(), hooks_folder(repository)?);
    let is_hook = |path: &&Raw| {
        hooks.as_ref().is_some_and(|it| meets(&repository.top.join(path.as_path()), it))
    };
    for commit in &history.commits {
        for path in commit.files.iter().map(|it| &it.path).filter(is_hook).chain(&commit.held) {
            let file = commit.files.binary_search_by(|file| file.path.cmp(path)).ok();
            // A link is no safer for being known: what it leads to may be new.
            let file = file.and_then(|at| commit.files.get(at)).filter(|it| it.mode >> 12 == 0o10);
            versions.insert((path, file.and_then(|file| file.blob.as_ref())));
        }
    }
    let mut held = BTreeSet::new();
    let is_sought = versions.len() <= MAX_SOUGHT;
    for (path, blob) in versions {
        match blob.filter(|_| is_sought) {
            Some(blob) if is_on_own_branch(repository, &path.0, blob.as_str())? => {}
            _ => drop(held.insert(path)),
        }
    }
    Ok(held)
}
