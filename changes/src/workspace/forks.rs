//! What snapshots need of a workspace: whether one pays, what it depends on, and a first copy.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use sandlease_sandbox_core::{Command, Lease};

use super::extra_edits::{NODE_LOCKS, PYTHON_LOCKS};
use super::extras::children;
use super::{Contents, RepoBaseline, Snapshot, Workspace};
use crate::error::{Context, Error, Result, blocking};
use crate::git::{Git, enclosing_repository};
use crate::set::{ChangeStore, Content, Digest, format, is_like};

const MANY_FILES: usize = 5000;
const LONG_HISTORY_BYTES: u64 = 8 << 20;
/// With other ignore rules, what was installed could look like an agent's work.
const OTHER_LOCKS: &str =
    "*.lock *.lockfile *.lock.json *.lock.hcl go.sum go.work.sum Package.resolved .gitignore";
/// Or each fork's first `git status` would read every file.
const REFRESH_INDEX: &str =
    "[ ! -d .git ] || git -c core.fsmonitor=false update-index -q --refresh";

/// A [`RepoBaseline`] with only its tips, since the whole baseline takes long to read.
const TIPS: &str = "tips.json";

impl Workspace {
    /// Whether it has 5,000 files or 8 MiB of history, so that a fork is much quicker than a copy.
    /// This blocks.
    pub fn is_large(&self) -> bool {
        let Some(root) = self.root() else { return false };
        let is_linked = root.join(".git").is_file();
        let packs = is_linked.then(|| Git::at(root).path("objects/pack").ok()).flatten();
        let packs = format::children(&packs.unwrap_or(root.join(".git/objects/pack")));
        let history: u64 =
            packs.iter().flatten().flat_map(|it| it.metadata()).map(|it| it.len()).sum();
        let mut walk = ignore::WalkBuilder::new(root);
        walk.hidden(false)
            .ignore(false)
            .require_git(false)
            .filter_entry(|it| it.file_name() != ".git");
        let mut files =
            walk.build().flatten().filter(|it| it.file_type().is_some_and(|it| !it.is_dir()));
        history >= LONG_HISTORY_BYTES || files.nth(MANY_FILES - 1).is_some()
    }

    /// A text that changes with the repository, with what is included and with the lock files at
    /// its top. With `further` paths, even none, those count too, and lock files at any depth. This
    /// blocks.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if a further path is missing, and
    /// [`Git`](crate::ErrorKind::Git) or [`Storage`](crate::ErrorKind::Storage) if the workspace cannot be read.
    pub fn fingerprint(&self, further: Option<&[PathBuf]>) -> Result<String> {
        let Some(root) = self.root() else { return Ok(String::new()) };
        let mut paths: Vec<_> =
            children(root, b"").into_iter().map(|it| it.0.as_path().to_owned()).collect();
        if further.is_some() && self.from.is_none() && self.pin.is_none() {
            let all = Snapshot::read(root, &[], &Contents::Unread, None)?.files;
            paths.extend(all.keys().map(|it| it.as_path().to_owned()));
        }
        let mut named = Vec::new();
        for path in further.unwrap_or_default() {
            let found = root.join(path).canonicalize().map_err(|error| {
                Error::invalid(format!(
                    "cannot read {path:?} ({error}); name it from the workspace's top"
                ))
            })?;
            named.push(found.strip_prefix(root).unwrap_or(&found).to_owned());
        }
        let counts = |path: &Path| {
            let is_lock = |names| is_like(path.as_os_str().as_bytes(), names);
            [NODE_LOCKS, PYTHON_LOCKS, OTHER_LOCKS].into_iter().any(is_lock)
                || named.iter().any(|it| path.starts_with(it))
        };
        let (top, mut contents) = (enclosing_repository(root).unwrap_or(root), BTreeMap::new());
        // The copy reports a missing commit.
        let committed = Git::at(top).files(self.commit().filter(|_| further.is_some()));
        for (name, it) in committed.unwrap_or_default() {
            if let Some(path) = top.join(name).strip_prefix(root).ok().filter(|it| counts(it)) {
                contents.insert(path.to_owned(), format!("{:o} {}", it.mode, it.id).into_bytes());
            }
        }
        if let Some(pinned) = self.pinned()?.filter(|_| contents.is_empty()) {
            let is_sought =
                |path: &Path| counts(path) && (further.is_some() || path.iter().count() == 1);
            let files = pinned.files.iter().filter(|(path, _)| is_sought(path.as_path()));
            contents.extend(files.filter_map(|(path, entry)| {
                Some((path.as_path().to_owned(), entry.content()?.sha256.as_str().into()))
            }));
        }
        let below = |path| {
            let walk = ignore::WalkBuilder::new(root.join(path)).standard_filters(false).build();
            walk.flatten().map(|it| it.path().strip_prefix(root).unwrap_or(it.path()).to_owned())
        };
        for path in paths.into_iter().filter(|it| counts(it)).chain(named.iter().flat_map(below)) {
            let full = root.join(&path);
            if full.is_file() && !contents.contains_key(&path) {
                let content = File::open(&full).and_then(|it| Content::copy(it, io::sink()));
                contents.insert(path, content.on("read", &full)?.sha256.as_str().into());
            }
        }
        // Another clone at the same path need not share a commit with this one.
        let clone = root.join(".git").metadata().ok().map(|it| (it.ino(), it.created().ok()));
        let all = (root, clone, &self.included, self.omits_dependencies, contents);
        Ok(Digest::of(format!("{all:?}").as_bytes()).as_str().to_owned())
    }
}

impl ChangeStore {
    /// As [`copy_in`](Self::copy_in), for a sandbox that no run has yet, so the lease gets no mark.
    /// If it becomes a snapshot, a copy into a fork of it sends only what differs.
    ///
    /// # Errors
    /// As `copy_in`.
    pub async fn seed(&self, lease: &Lease, workspace: &Workspace) -> Result<()> {
        let baseline = self.fill(lease, workspace).await?;
        let Some(RepoBaseline { tips, .. }) = baseline.git else { return Ok(()) };
        lease.output(Command::shell(REFRESH_INDEX)).await?;
        let seeded = RepoBaseline { tips, ..RepoBaseline::default() };
        blocking(move || format::write(&baseline.folder.join(TIPS), &seeded)).await
    }

    /// Whether a lease was [seeded](Self::seed) with commits that the workspace's repository has
    /// since lost. The user may have purged them, so no agent should get them. This blocks.
    ///
    /// # Errors
    /// [`Git`](crate::ErrorKind::Git) or [`Storage`](crate::ErrorKind::Storage) if that cannot be told.
    pub fn has_lost_commits(&self, lease_id: &str, workspace: &Workspace) -> Result<bool> {
        let seeded = format::read::<RepoBaseline>(&self.lease_folder(lease_id).join(TIPS))?;
        let Some((seeded, root)) = seeded.zip(workspace.root()) else { return Ok(false) };
        Ok(Git::at(root).existing(&seeded.tips)?.len() < seeded.tips.len())
    }
}
