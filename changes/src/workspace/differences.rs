//! Compares a scan with the baseline.

use std::collections::{BTreeMap, BTreeSet};

use super::listing::too_large;
use super::{Baseline, Scan, Seen};
use crate::Result;
use crate::set::guard::{self, STAGE};
use crate::set::path::{Raw, TreePath, is_within, is_within_any, parents};
use crate::set::{ChangeLimits, ChangeRecord, Content, Entry, SkipReason, SkipRecord};

#[derive(Default)]
pub(super) struct Differences {
    pub(super) changed: BTreeMap<TreePath, Option<Entry>>,
    pub(super) to_fetch: BTreeSet<TreePath>,
    pub(super) skipped: Vec<SkipRecord>,
    moved: BTreeSet<Vec<u8>>,
}

impl Differences {
    pub(super) fn between(baseline: &Baseline, scan: &Scan, limits: ChangeLimits) -> Result<Self> {
        let mut found = Self { moved: scan.moved.clone(), ..Self::default() };
        let mut sizes = Vec::new();
        // Both are sorted, and a walk in step is much quicker than a search for each.
        let (mut given, mut gone) = (baseline.files.iter().peekable(), Vec::new());
        for (name, seen) in &scan.entries {
            gone.extend(std::iter::from_fn(|| given.next_if(|it| it.0.as_bytes() < &name[..])));
            let base = given.next_if(|it| it.0.as_bytes() == &name[..]).map(|it| it.1);
            if (base.is_some() && seen.entry().as_ref() == base)
                || baseline.unsettled.contains(name.as_slice())
                || (name == b".git" && baseline.git.is_some())
            {
                continue;
            }
            let excluded =
                is_within(name, STAGE.as_bytes()) || is_within_any(name, &baseline.excluded);
            match (seen, TreePath::new(name).filter(|_| !excluded)) {
                (Seen::Unfit(reason), _) => found.skip(name, *reason, None),
                (_, None) => found.skip(name, SkipReason::ForbiddenPath, None),
                (Seen::Symlink(target), Some(path)) => {
                    if guard::link_stays_inside(name, &target.0) {
                        found.changed.insert(path, Some(Entry::Symlink { target: target.clone() }));
                    } else {
                        let detail = format!("it points to {target}");
                        found.skip(name, SkipReason::LinkLeavesTree, Some(detail));
                    }
                }
                (&Seen::File { size, executable, .. }, Some(path)) => {
                    let same = |content: &Content| base.and_then(Entry::content) == Some(content);
                    if let Some(content) = seen.content().filter(same) {
                        found.changed.insert(path, Some(Entry::File { content, executable }));
                    } else {
                        sizes.push((size, path));
                    }
                }
            }
        }
        if found.changed.len() + sizes.len() + found.skipped.len() > limits.entries {
            let what = format!("more than {} changed files", limits.entries);
            return Err(too_large(&what, sizes.iter().map(|(_, path)| path.as_bytes())));
        }
        // The smallest first, so that edits are saved whatever else has filled the workspace.
        sizes.sort_unstable();
        let mut total = 0_u64;
        for (size, path) in sizes {
            total = total.saturating_add(size);
            if total > limits.bytes {
                found.skip(path.as_bytes(), SkipReason::TooLarge, Some(format!("{size} bytes")));
            } else {
                found.to_fetch.insert(path);
            }
        }
        let gone = gone.into_iter().chain(given).filter(|it| !baseline.unsettled.contains(it.0));
        found.changed.extend(gone.map(|(path, _)| (path.clone(), None)));
        Ok(found)
    }

    pub(super) fn skip(&mut self, path: &[u8], reason: SkipReason, detail: Option<String>) {
        self.skipped.push(SkipRecord { path: Raw(path.to_vec()), reason, detail });
    }

    /// Notes why some of the work in the repository cannot come back.
    pub(super) fn skip_commits(&mut self, why: impl ToString) {
        self.skip(b".git", SkipReason::Commits, Some(why.to_string()));
    }

    /// The changes, which `baseline` then remembers as exported. And the paths that were exported
    /// changed before, and are as they were given again.
    pub(super) fn changes(&mut self, baseline: &mut Baseline) -> [Vec<ChangeRecord>; 2] {
        self.skipped.sort_by(|a, b| a.path.cmp(&b.path));
        let skipped: BTreeSet<_> = self.skipped.iter().map(|it| it.path.0.as_slice()).collect();
        let (mut changes, mut undone) = (Vec::new(), Vec::new());
        for (path, new) in std::mem::take(&mut self.changed) {
            let old = baseline.files.get(&path).cloned();
            // Files behind something that was skipped are out of sight, not deleted.
            if old == new || parents(path.as_bytes()).any(|parent| skipped.contains(parent)) {
                continue;
            }
            // Once it is applied it is just an ignored file, which a later set must not take back.
            if self.moved.contains(path.as_bytes()) {
                changes.push(ChangeRecord::new(path, old, new));
                continue;
            }
            let versions = baseline.exported.entry(path.clone()).or_default();
            versions.retain(|version| *version != new);
            versions.drain(..versions.len().saturating_sub(VERSIONS_KEPT));
            let earlier = versions.clone();
            versions.push(new.clone());
            changes.push(ChangeRecord { path, old, new, earlier });
        }
        let is_back = |path: &TreePath| {
            changes.binary_search_by(|change| change.path.cmp(path)).is_err()
                && !baseline.unsettled.contains(path)
                && !path.ancestors().any(|part| skipped.contains(part))
        };
        for (path, earlier) in baseline.exported.iter().filter(|(path, _)| is_back(path)) {
            let (old, earlier) = (baseline.files.get(path).cloned(), earlier.clone());
            undone.push(ChangeRecord { path: path.clone(), new: old.clone(), old, earlier });
        }
        [changes, undone]
    }
}

/// How many of a path's versions are remembered as exported.
const VERSIONS_KEPT: usize = 16;
