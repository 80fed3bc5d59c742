//! Workspaces that start from other files than the present ones: a commit's, or pinned ones.

use std::collections::{BTreeMap, HashSet};
use std::fs::File;
use std::path::Path;
use std::time::{Duration, SystemTime};

use super::repository::{Head, read_refs};
use super::{Contents, Snapshot, Stamps, Workspace};
use crate::error::{Context, Error, ErrorKind, Result};
use crate::git::{Git, ObjectId, enclosing_repository, is_repository, records};
use crate::set::lineage::names_a_run;
use crate::set::{Blobs, ChangeStore, Raw, children, format, remove};

const PIN: &str = "files.json";
const PIN_TTL: Duration = Duration::from_secs(30 * 24 * 3600);
/// As `history.sh` sets it.
const AGENTS_EMAIL: &str = "agent@sandlease.invalid";

impl Workspace {
    /// Its files, with their contents put where `contents` says.
    pub(super) fn read(
        &self,
        root: &Path,
        excluded: &[Raw],
        contents: &Contents<'_>,
    ) -> Result<Snapshot> {
        if let Some((mut pinned, folder)) = self.pinned()?.zip(self.pin.as_ref()) {
            if let Contents::Stored { blobs, given, .. } = contents {
                let stored = Blobs::of(folder);
                let new =
                    pinned.files.iter().filter(|(path, entry)| given.get(*path) != Some(entry));
                for content in new.filter_map(|(_, entry)| entry.content()) {
                    stored.open(content).and_then(|it| blobs.put_packed(it)).on("read", folder)?;
                }
            }
            if let Some((refs, _)) = &mut pinned.refs {
                let existing = Git::at(root).existing(refs.values())?;
                refs.retain(|_, id| existing.contains(id));
            }
            return Ok(pinned);
        }
        let Some(from) = self.commit().filter(|from| *from != "HEAD") else {
            return Snapshot::read(root, excluded, contents, self.commit());
        };
        let (git, id) = resolve(root, from)?;
        let (refs, _) = read_refs(&git)?;
        let branch = format!("refs/heads/{}", from.strip_prefix("refs/heads/").unwrap_or(from));
        let branch = Some(Raw(branch.into_bytes())).filter(|it| refs.get(it) == Some(&id));
        let snapshot = Snapshot::read(root, excluded, contents, Some(id.as_str()))?;
        Ok(Snapshot { refs: Some((refs, Head { branch, id: Some(id) })), ..snapshot })
    }

    pub(super) fn pinned(&self) -> Result<Option<Snapshot>> {
        let Some(folder) = &self.pin else { return Ok(None) };
        let gone = || Error::new(ErrorKind::Storage, format!("{folder:?} is gone; start again"));
        format::read(&folder.join(PIN))?.map(Some).ok_or_else(gone)
    }
}

fn resolve(root: &Path, from: &str) -> Result<(Git, ObjectId)> {
    let git = enclosing_repository(root).filter(|_| !from.starts_with('-')).map(Git::at);
    let id = git.as_ref().map(|git| git.resolve(&format!("{from}^{{commit}}"))).transpose()?;
    git.zip(id.flatten()).ok_or_else(|| {
        Error::invalid(format!(
            "{} has no commit {from:?}; check the name, or fetch it",
            root.display()
        ))
    })
}

impl ChangeStore {
    /// Stores the workspace's files and refs under `name`, unless some are there already, and gives
    /// a workspace whose every copy has those. Ignored files are still read at each copy. A pin that
    /// is not asked for in 30 days is [tidied](Self::tidy) away. This blocks.
    ///
    /// # Errors
    /// As [`copy_in`](Self::copy_in).
    pub fn pin(&self, name: &str, mut workspace: Workspace) -> Result<Workspace> {
        let Some(root) = workspace.root() else { return Ok(workspace) };
        let folder = self.place("pins", name);
        if !folder.join(PIN).exists() {
            let (blobs, stamps) = (&Blobs::create(&folder)?, &Stamps::default().into());
            let contents = &Contents::Stored { blobs, stamps, given: &BTreeMap::new() };
            let mut files = workspace.read(root, &self.excluded_below(root)?, contents)?;
            if files.refs.is_none() && is_repository(root) {
                files.refs = Some(read_refs(&Git::at(root))?);
            }
            self.pool().share(blobs);
            format::sync(&[children(&folder)?, children(blobs.folder())?].concat())?;
            format::write(&folder.join(PIN), &files)?;
        }
        File::open(&folder)
            .and_then(|it| it.set_modified(SystemTime::now()))
            .on("write", &folder)?;
        workspace.pin = Some(folder);
        if workspace.from.is_some() {
            let base = workspace.pinned()?.and_then(|files| files.refs?.1.id);
            workspace.from = base.map(|id| id.to_string()).or(workspace.from);
        }
        Ok(workspace)
    }

    /// Removes a [pin](Self::pin), if there is one. This blocks.
    ///
    /// # Errors
    /// [`Storage`](ErrorKind::Storage) if it cannot be removed.
    pub fn unpin(&self, name: &str) -> Result<()> {
        remove(&self.place("pins", name))
    }

    pub(super) fn tidy_pins(&self) -> Result<()> {
        let age = |pin: &Path| pin.metadata().ok()?.modified().ok()?.elapsed().ok();
        let pins = children(&self.folder.join("pins"))?;
        pins.iter().filter(|pin| age(pin) > Some(PIN_TTL)).try_for_each(|pin| remove(pin))
    }

    /// If the workspace starts from commits of an agent's that `HEAD` lacks, the revision before
    /// them and the id that it starts from. Those are known by their author, by their trailer, or from a saved set. This blocks.
    ///
    /// # Errors
    /// As [`copy_in`](Self::copy_in).
    pub fn before_agents(&self, workspace: &Workspace) -> Result<Option<[String; 2]>> {
        let from = workspace.commit().filter(|from| *from != "HEAD");
        let Some((root, from)) = workspace.root().zip(from) else { return Ok(None) };
        let (git, tip) = resolve(root, from)?;
        let log = git.call("log -z --reverse --topo-order --format=%H%n%ae%n%ce%n%B");
        let log = log.args([tip.as_str(), "^HEAD", "--"]).run()?;
        let mut saved = HashSet::new();
        for run in if log.is_empty() { Vec::new() } else { self.runs()? } {
            let set = self.record(&run.run_id).ok().and_then(|set| set.history);
            saved.extend(set.into_iter().flat_map(|it| it.commits).map(|it| it.id.to_string()));
        }
        let is_agents =
            |line: &str| saved.contains(line) || line == AGENTS_EMAIL || names_a_run(line);
        let mut commits = records(&log, 0).map(String::from_utf8_lossy);
        let first = commits.find(|commit| commit.lines().any(is_agents));
        Ok(first.and_then(|it| Some([format!("{}^", it.lines().next()?), tip.to_string()])))
    }
}
