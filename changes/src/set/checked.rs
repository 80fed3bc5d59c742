//! A check's verdict is about one tree. This tells whether an apply makes that tree.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use sha2::{Digest as _, Sha256};

use super::store::RECORD;
use super::{ChangeRecord, ChangeSet, Digest, Entry, TreePath, format};
use crate::Result;
use crate::workspace::files_of;

/// Stands for all of `files` that `changes` leave alone.
pub(crate) fn rest(files: &BTreeMap<TreePath, Entry>, changes: &[ChangeRecord]) -> Digest {
    let changed: BTreeSet<_> = changes.iter().map(|change| &change.path).collect();
    let mut all = Sha256::new();
    for (path, entry) in files.iter().filter(|(path, _)| !changed.contains(path)) {
        let kind = if let Entry::File { executable, .. } = *entry { executable.into() } else { 2 };
        [path.as_bytes(), &[0, kind], entry.identity(), &[0]].iter().for_each(|it| all.update(it));
    }
    Digest::from_hash(all.finalize().into())
}

impl ChangeSet {
    /// Records the verdict of a check that ran in the sandbox just as it was saved. This blocks.
    ///
    /// # Errors
    /// [`Storage`](crate::ErrorKind::Storage) if it cannot be written.
    pub fn set_checked(&mut self, has_passed: bool) -> Result<()> {
        self.record.checked = Some(has_passed);
        let file = self.store.run_folder(self.run_id()).join(RECORD);
        format::write(&file, &self.record)
    }

    /// Whether a check passed on the tree that `changes` make of the files in `root`, or of those
    /// of the commit `base` there. `None` if no check ran.
    pub(super) fn is_checked(
        &self,
        root: &Path,
        base: Option<&str>,
        changes: &[ChangeRecord],
    ) -> Option<bool> {
        let is_same = || {
            let mut files = files_of(&self.store, root, base).ok()?;
            for ChangeRecord { path, old, new, .. } in changes {
                let had = files.remove(path);
                // A branch gets the agent's edit alone, without the user's that lay under it.
                if base.is_some() && new.is_some() && had != *old && had != *new {
                    return None;
                }
                files.extend(new.clone().map(|new| (path.clone(), new)));
            }
            Some(self.record.rest.as_ref()? == &rest(&files, &self.record.changes))
        };
        Some(self.record.checked? && !self.lacks_dependency_edits() && is_same() == Some(true))
    }
}
