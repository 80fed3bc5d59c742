//! The host's record of what a lease's sandbox was given. Whatever differs from it is a change.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use sandlease_sandbox_core::Lease;
use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};

use super::extra_edits::ExtraEdits;
use super::filter_shim::Pair;
use super::{Head, OuterRules, Seen, Stamp};
use crate::error::{Context, Error, ErrorKind, Result, blocking};
use crate::git::ObjectId;
use crate::set::{Blobs, ChangeStore, Digest, Entry, Lineage, Raw, SNAPSHOT, TreePath, format};

const RECORD: &str = "baseline.json";
/// The lease's note that it has a baseline. It tells an empty workspace, which needs none, from a
/// baseline that was lost, without which every file would look like the agent's.
const NOTE: &str = "baseline";

type Files = Arc<BTreeMap<TreePath, Entry>>;

/// A clone is cheap, and so is comparing it, as long as they share their files.
#[derive(Clone, Debug, Default, derive_more::PartialEq, Serialize, Deserialize)]
pub(super) struct Baseline {
    pub(super) root: Option<Raw>,
    /// For each path, the host's version that the sandbox's descends from.
    #[serde(deserialize_with = "sorted", serialize_with = "BTreeMap::serialize")]
    pub(super) files: Files,
    /// The paths that an unfinished copy was writing. They held none of the agent's work, so
    /// whatever they hold now is no change.
    pub(super) unsettled: BTreeSet<TreePath>,
    /// The agent's versions that were exported, by which we know one that the host has taken.
    #[serde(rename = "brought_out")]
    pub(super) exported: BTreeMap<TreePath, Vec<Option<Entry>>>,
    pub(super) excluded: Vec<Raw>,
    pub(super) outer_rules: Vec<OuterRules>,
    pub(super) git: Option<RepoBaseline>,
    /// The ignored paths that went in, each with the host's stamp unless its copy is unfinished.
    #[serde(default)]
    pub(super) extras: BTreeMap<TreePath, Option<Digest>>,
    /// The extras and other ignored paths that a preparation wrote in, once it has.
    pub(super) prepared: Option<BTreeSet<TreePath>>,
    pub(super) paused: Option<Paused>,
    #[serde(default)]
    pub(super) disowned: Disowned,
    #[serde(default)]
    pub(super) extra_edits: ExtraEdits,
    #[serde(default)]
    pub(super) lineage: Lineage,
    /// Whether a resume put conflict markers in.
    #[serde(default)]
    pub(super) had_conflicts: bool,
    /// Whether the lease had a record, of its own or its snapshot's.
    #[serde(skip)]
    pub(super) is_on_record: bool,
    /// As it was last loaded or saved.
    #[serde(skip)]
    saved: Option<Arc<Self>>,
    /// The lease's folder in the store.
    #[serde(skip)]
    pub(super) folder: PathBuf,
    #[serde(skip)]
    #[partial_eq(skip)]
    pub(super) blobs: Blobs,
}

/// A map is built at once from sorted entries, where each insertion would search it.
fn sorted<'de, D: Deserializer<'de>>(from: D) -> Result<Files, D::Error> {
    struct Entries;

    impl<'de> Visitor<'de> for Entries {
        type Value = BTreeMap<TreePath, Entry>;

        fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            f.write_str("files by path")
        }

        fn visit_map<M: MapAccess<'de>>(self, mut map: M) -> Result<Self::Value, M::Error> {
            std::iter::from_fn(|| map.next_entry().transpose()).collect()
        }
    }

    from.deserialize_map(Entries).map(Arc::new)
}

/// The record that was read last. A run needs its own several times, and forks share theirs.
static LAST: Mutex<Option<(Stamp, Baseline)>> = Mutex::new(None);

fn read(file: &Path) -> Result<Option<Baseline>> {
    let meta = File::open(file).ok().and_then(|file| rustix::fs::fstat(file).ok());
    let stamp = meta.and_then(|meta| Stamp::of(&Raw::of(file).0, &meta));
    if let Some((_, same)) = LAST.lock().as_ref().filter(|it| Some(it.0) == stamp) {
        return Ok(Some(same.clone()));
    }
    format::read(file).inspect(|found| *LAST.lock() = stamp.zip(found.clone()))
}

impl Baseline {
    /// The lease's baseline, which is empty if it never had anything but an empty workspace.
    /// A fork gets a link to its snapshot's folder, and has that baseline until it saves its own.
    pub(super) async fn load(store: &ChangeStore, lease: &Lease) -> Result<Self> {
        let (id, folder) = (lease.id(), store.lease_folder(lease.id()));
        let snapshot = lease.record().fork_of.map(|id| store.lease_folder(&id));
        let (own, is_saved) = (folder.clone(), Self::is_saved(lease));
        let found = blocking(move || {
            let link = own.join(SNAPSHOT);
            if let Some(snapshot) = snapshot.as_ref().filter(|_| !link.is_symlink()) {
                format::create_folder(&own)?;
                let target = Path::new("..").join(snapshot.file_name().unwrap_or_default());
                symlink(target, &link).on("write", &link)?;
            }
            let holder = is_saved.then_some(own).or(snapshot);
            holder.map_or(Ok(None), |holder| read(&holder.join(RECORD)))
        })
        .await?;
        if found.is_none() && is_saved {
            let message = format!(
                "the record of what lease {id} was given, {}, is missing; use the state folder \
                 that the lease was made with, or remove the lease",
                folder.join(RECORD).display()
            );
            return Err(Error::new(ErrorKind::Storage, message));
        }
        let (is_on_record, blobs) = (found.is_some(), Blobs::of(&folder));
        let loaded = Self { is_on_record, folder, blobs, ..found.unwrap_or_default() };
        Ok(Self { saved: Some(loaded.clone().into()), ..loaded })
    }

    pub(super) fn is_saved(lease: &Lease) -> bool {
        lease.note(NOTE).is_some()
    }

    /// Saves it, unless the record says the same.
    pub(super) async fn save(&mut self, lease: &Lease) -> Result<()> {
        let record = Arc::new(Self { saved: None, ..self.clone() });
        if self.saved.replace(record.clone()).as_ref() == Some(&record) {
            return Ok(());
        }
        blocking(move || {
            format::create_folder(&record.folder)?;
            format::write(&record.folder.join(RECORD), &*record)
        })
        .await?;
        if !Self::is_saved(lease) {
            lease.set_note(NOTE, "saved").await?;
        }
        Ok(())
    }

    /// Its work's lineage, which is this lease's unless a resume brought another.
    pub(super) fn lineage(&self, lease_id: &str) -> Lineage {
        let id = self.lineage.id.clone().or(Some(lease_id.to_owned()));
        Lineage { id, ..self.lineage.clone() }
    }

    /// The host's `HEAD` at the last copy.
    pub(super) fn base(&self) -> Option<&ObjectId> {
        let git = self.git.as_ref()?;
        git.base.as_ref().or_else(|| git.head.as_ref()?.id.as_ref())
    }

    /// Whether the host gave the sandbox this commit, or another command left `HEAD` there.
    pub(super) fn is_known(&self, id: &ObjectId) -> bool {
        self.git.iter().any(|git| git.tips.contains(id)) || self.disowned.head.as_ref() == Some(id)
    }

    pub(super) fn root(&self) -> Option<&Path> {
        self.root.as_ref().map(Raw::as_path)
    }
}

/// What a sandbox was given of the repository.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct RepoBaseline {
    /// Commits that these do not lead to are the agent's.
    pub(super) tips: BTreeSet<ObjectId>,
    pub(super) refs: BTreeMap<Raw, ObjectId>,
    /// The host's `HEAD` when the sandbox's last followed it. It is set once the repository inside
    /// is complete.
    pub(super) head: Option<Head>,
    pub(super) shallow: BTreeSet<ObjectId>,
    pub(super) base: Option<ObjectId>,
    /// The latest that the filter shim has for each path.
    pub(super) pairs: BTreeMap<TreePath, Pair>,
    /// Whether none of the host's filters applied.
    pub(super) is_unfiltered: bool,
    /// Of the config, the attributes and the ignore rules inside.
    pub(super) settings: Option<Digest>,
}

/// The workspace as the agent left it at a checkpoint that is still open.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Paused {
    pub(super) entries: BTreeMap<Raw, Seen>,
    pub(super) has_commits: bool,
    /// Whether its files are put back when it is closed.
    pub(super) rewinds: bool,
}

/// What other commands changed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Disowned {
    pub(super) paths: BTreeMap<Raw, Versions>,
    /// Where they left `HEAD`, if it leads to none of the agent's commits.
    pub(super) head: Option<ObjectId>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Versions {
    /// The agent's, whose content is among the lease's blobs.
    pub(super) own: Option<Seen>,
    /// What the other command left.
    pub(super) left: Option<Seen>,
}

pub(super) fn another_workspace(lease_id: &str, held: &str) -> Error {
    let message = format!(
        "lease {lease_id} holds a copy of {held}, and cannot be reused for another workspace; \
         use another reuse key, or remove the lease"
    );
    Error::invalid(message)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_that_was_replaced_is_read_anew() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join(RECORD);
        for (root, wait) in [("a", 0), ("b", 0), ("c", 20), ("d", 0), ("e", 20), ("f", 20)] {
            let baseline = Baseline { root: Some(Raw::of(root)), ..Baseline::default() };
            format::write(&file, &baseline).unwrap();
            // Only then does it have a stamp.
            std::thread::sleep(std::time::Duration::from_millis(wait));
            for _ in 0..2 {
                assert_eq!(read(&file).unwrap().as_ref(), Some(&baseline));
            }
        }
        format::remove(&file).unwrap();
        assert_eq!(read(&file).unwrap(), None);
    }
}
