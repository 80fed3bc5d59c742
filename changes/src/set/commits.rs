//! The agent's commits in a change set: showing them, and putting them on their branches.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, BufRead, BufReader, Seek, SeekFrom};
use std::path::Path;

use super::change_set::{ChangeSet, branch_name};
use super::hold::{hooks_folder, is_on_own_branch, meets};
use super::{Blobs, HistoryRecord, Raw};
use crate::error::{Context, Error, ErrorKind, Result};
use crate::git::{Git, ObjectId};

/// Past this many versions of held files, none is looked for.
const MAX_SOUGHT: usize = 1000;

/// A bundle, placed at the start of its pack.
pub(crate) fn open_pack(path: &Path) -> io::Result<File> {
    let mut bundle = BufReader::new(File::open(path)?);
    // An empty line ends its header.
    while bundle.skip_until(b'\n')? > 1 {}
    let start = SeekFrom::Start(bundle.stream_position()?);
    bundle.seek(start).map(|_| bundle.into_inner())
}

impl ChangeSet {
    /// Its commits unless they are `skipped`, and whether they are lost instead: the base that they
    /// build on was rewritten and pruned in its own workspace. Another clone could fetch it.
    pub(crate) fn usable_history(
        &self,
        root: &Path,
        skipped: bool,
    ) -> Result<(Option<&HistoryRecord>, bool)> {
        let history = self.record.history.as_ref().filter(|_| !skipped);
        let is_lost = history.is_some() && self.has_lost_its_base(root)?;
        Ok((history.filter(|_| !is_lost), is_lost))
    }

    pub(super) fn has_lost_its_base(&self, root: &Path) -> Result<bool> {
        let Some(base) = self.record.base.as_ref().filter(|_| self.workspace() == Some(root))
        else {
            return Ok(false);
        };
        Ok(Git::at(root).existing([base])?.is_empty())
    }
}

/// Puts the commits of a change set on their branches in the host's repository.
pub(super) struct Import<'a> {
    git: Git,
    history: &'a HistoryRecord,
    /// The branches that are still to be made, with their tips.
    pub(super) missing: BTreeMap<String, ObjectId>,
    pub(super) held: BTreeSet<&'a Raw>,
}

impl<'a> Import<'a> {
    /// Looks, and writes nothing.
    pub(super) fn plan(root: &Path, run_id: &str, history: &'a HistoryRecord) -> Result<Self> {
        let (git, mut missing) = (Git::at(root), BTreeMap::new());
        let further = history.branches.iter().map(|it| (Some(it.name.as_str()), &it.tip));
        for (name, tip) in history.tip.iter().map(|tip| (None, tip)).chain(further) {
            let branch = branch_name(run_id, name);
            let name = format!("refs/heads/{branch}");
            if git.resolve(&name)?.is_none() {
                missing.insert(branch, tip.clone());
            // Someone may have gone on from the agent's commits.
            } else if git.existing([tip])?.is_empty()
                || git.call("merge-base --is-ancestor").arg(tip).arg(&name).ask()?.is_none()
            {
                let message = format!(
                    "nothing was applied, because the branch {branch} exists with other commits; \
                     rename or delete it and apply again"
                );
                return Err(Error::new(ErrorKind::Conflict, message));
            }
        }
        let held = held(&git, history)?;
        Ok(Self { git, history, missing, held })
    }

    /// Needs no undoing: until a branch names them, the objects are garbage that git collects.
    pub(super) fn add_objects(&self, blobs: &Blobs) -> Result<()> {
        let path = blobs.path(&self.history.bundle);
        blobs.read(&self.history.bundle, io::sink()).on("read", &path)?;
        // `git fetch` would do, but checks the objects of a bundle only since git 2.46.
        let index = self.git.call("index-pack --stdin --fix-thin --strict");
        index.feed_file(open_pack(&path).on("read", &path)?).map(drop).map_err(|error| {
            let message = format!(
                "nothing was applied, because the agent's commits do not fit this repository \
                 ({error}); fetch the commits that they build on and apply again"
            );
            Error::new(error.kind(), message)
        })
    }

    pub(super) fn create_branches(&self) -> Result<()> {
        let line = |(name, tip)| format!("create refs/heads/{name}\0{tip}\0");
        self.git.update_refs(&self.missing.iter().map(line).collect::<String>())
    }
}

/// The held paths, but for files whose every version is on one of the user's own branches.
fn held<'a>(git: &Git, history: &'a HistoryRecord) -> Result<BTreeSet<&'a Raw>> {
    let (mut versions, hooks) = (BTreeSet::new(), hooks_folder(git)?);
    let is_hook = |path: &&Raw| meets(&git.folder.join(path), &hooks);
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
            Some(blob) if is_on_own_branch(git, path, blob)? => {}
            _ => drop(held.insert(path)),
        }
    }
    Ok(held)
}
