//! The host's record of what a lease's sandbox was given. Whatever differs from it is a change.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use sandlease_sandbox_core::Lease;
use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};

use super::extra_edits::ExtraEdits;
use super::filter_shim::Pair;
use super::{Head, OuterRules, Seen};
use crate::error::blocking;
use crate::error::{Context, Error, ErrorKind, Result};
use crate::git::ObjectId;
use crate::set::format::{self, Entry, Flush};
use crate::set::{Blobs, ChangeStore, Digest, Lineage, Raw, SNAPSHOT, TreePath};

const RECORD: &str = "baseline.json";
/// The lease's note that it has a baseline. It tells an empty workspace, which needs none, from a
/// baseline that was lost, without which every file would look like the agent's.
const NOTE: &str = "baseline";

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Baseline {
    pub(super) root: Option<Raw>,
    /// For each path, the host's version that the sandbox's descends from.
    #[serde(deserialize_with = "sorted")]
    pub(super) files: BTreeMap<TreePath, Entry>,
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
    /// Whether the lease has a record, of its own or its snapshot's.
    #[serde(skip)]
    pub(super) is_on_record: bool,
    /// The lease's folder in the store.
    #[serde(skip)]
    pub(super) folder: PathBuf,
    #[serde(skip)]
    pub(super) blobs: Blobs,
}

/// A map is built at once from sorted entries, where each insertion would search it.
fn sorted<'de, D: Deserializer<'de>>(from: D) -> Result<BTreeMap<TreePath, Entry>, D::Error> {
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

    from.deserialize_map(Entries)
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
            holder.map_or(Ok(None), |holder| format::read::<Self>(&holder.join(RECORD)))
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
        Ok(Self { is_on_record, folder, blobs, ..found.unwrap_or_default() })
    }

    pub(super) fn is_saved(lease: &Lease) -> bool {
        lease.note(NOTE).is_some()
    }

    /// Saves it, and hands it back.
    pub(super) async fn save(self, lease: &Lease) -> Result<Self> {
        let saved = blocking(move || {
            format::create_folder(&self.folder)?;
            format::write(&self.folder.join(RECORD), &self, Flush::ToDisk).map(|()| self)
        });
        let saved = saved.await?;
        if !Self::is_saved(lease) {
            lease.set_note(NOTE, "saved").await?;
        }
        Ok(saved)
    }

    /// All that can change while the files stay the same.
    pub(super) fn outline(&self) -> Vec<u8> {
        let Self { exported, excluded, outer_rules, git, extra_edits, lineage, .. } = self;
        serde_json::to_vec(&(exported, excluded, outer_rules, git, extra_edits, lineage))
            .unwrap_or_default()
    }

    /// Spares the rewriting of a long record, if its outline is still the `saved` one.
    pub(super) async fn save_if_changed(self, lease: &Lease, saved: &mut Vec<u8>) -> Result<Self> {
        if std::mem::replace(saved, self.outline()) == *saved {
            Ok(self)
        } else {
            self.save(lease).await
        }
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
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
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
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Paused {
    pub(super) entries: BTreeMap<Raw, Seen>,
    pub(super) has_commits: bool,
    /// Whether its files are put back when it is closed.
    pub(super) rewinds: bool,
}

/// What other commands changed.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Disowned {
    pub(super) paths: BTreeMap<Raw, Versions>,
    /// Where they left `HEAD`, if it leads to none of the agent's commits.
    pub(super) head: Option<ObjectId>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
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
