//! Decides, path by path, what of the host's goes into a sandbox that may hold the agent's work.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;

use super::{Baseline, Scan, Seen, Snapshot};
use crate::set::{Delivered, Entry, Found, SkipReason, Tree, TreePath, parents};

#[derive(Default)]
pub(super) struct Merge {
    pub(super) deletions: BTreeSet<TreePath>,
    pub(super) writes: Vec<(TreePath, Entry)>,
    pub(super) folders: Vec<TreePath>,
    /// Whether the sandbox is known to hold no files.
    pub(super) is_first: bool,
}

/// Plans the copy, and moves `baseline` to what holds once it is done. Where both sides changed a
/// path the baseline stays, which is what makes it a conflict at `apply`.
pub(super) fn merge(baseline: &mut Baseline, host: &Snapshot, inside: &Scan) -> Merge {
    let unsettled = std::mem::take(&mut baseline.unsettled);
    let paths = baseline.files.keys().chain(host.files.keys()).chain(&unsettled);
    let paths: BTreeSet<TreePath> = paths.cloned().collect();
    let (mut deletions, mut writes) = (BTreeSet::new(), Vec::new());
    for path in paths {
        let (base, ours) = (baseline.files.get(&path), host.files.get(&path));
        let theirs = inside.entries.get(path.as_bytes());
        let holds = |entry: Option<&Entry>| match theirs {
            Some(seen) => entry.is_some() && seen.entry().as_ref() == entry,
            None => entry.is_none() && !is_hidden(inside, &path),
        };
        let was_applied = || {
            let mut versions = baseline.exported.get(&path).into_iter().flatten();
            versions.any(|version| version.as_ref() == ours)
        };
        if !unsettled.contains(&path) && ours == base {
            continue;
        } else if holds(ours) {
            advance(baseline, &path, ours);
        } else if unsettled.contains(&path) || holds(base) {
            if let Some(entry) = ours {
                writes.push((path, entry.clone()));
            } else {
                advance(baseline, &path, None);
                deletions.extend(theirs.map(|_| path));
            }
        } else if was_applied() {
            advance(baseline, &path, ours);
        }
    }

    let remains = |path: &[u8]| inside.entries.contains_key(path) && !deletions.contains(path);
    writes.retain(|(path, entry)| {
        let path_bytes = path.as_bytes();
        let is_free = !parents(path_bytes).chain(inside.below(path_bytes)).any(remains);
        advance(baseline, path, is_free.then_some(entry));
        is_free
    });
    let is_free = |path: &[u8]| !parents(path).chain([path]).any(remains);
    let folders = host.folders.iter().filter(|path| is_free(path.as_bytes())).cloned().collect();
    // The scan hid what other commands left, which gives way to the host's files.
    let disowned = &mut baseline.disowned.paths;
    let is_left =
        |path: &TreePath| disowned.get(path.as_bytes()).is_some_and(|it| it.left.is_some());
    deletions.extend(writes.iter().flat_map(|(path, _)| path.parents()).filter(is_left));
    baseline.unsettled = writes.iter().map(|(path, _)| path).chain(&deletions).cloned().collect();
    disowned.retain(|path, _| !baseline.unsettled.contains(&path.0[..]));
    Merge { deletions, writes, folders, is_first: false }
}

/// Leaves out of `delivered` the paths at which `host`, being a commit's files, lacks what is in
/// the working tree: the user has taken nothing out there. Those deliveries are not done with.
pub(super) fn as_seen_in(host: &BTreeMap<TreePath, Entry>, root: &Path, delivered: &mut Delivered) {
    let (tree, before) = (Tree::open(root).ok(), delivered.files.len());
    delivered.files.retain(|path, _| match tree.as_ref().and_then(|tree| tree.look(path).ok()) {
        Some(Found::Entry(entry)) => host.get(path) == Some(&entry),
        _ => !host.contains_key(path),
    });
    if delivered.files.len() < before {
        delivered.ids.clear();
    }
}

/// Has each version that the host took count as the host's own, which the sandbox's descends from.
/// Whatever the user did to it since is then a change of the host's like any other.
pub(super) fn take_delivered(baseline: &mut Baseline, delivered: Delivered) {
    for (path, version) in delivered.files {
        let mut later = baseline.exported.remove(&path).unwrap_or_default();
        let at = later.iter().position(|it| *it == version);
        let is_merged = baseline.lineage.merged.get(&path).is_some_and(|it| it.contains(&version));
        later.drain(..at.map_or(if is_merged { 0 } else { later.len() }, |at| at + 1));
        advance(baseline, &path, version.as_ref());
        baseline.exported.extend((!later.is_empty()).then_some((path, later)));
    }
    baseline.lineage.known.extend(delivered.ids);
}

fn advance(baseline: &mut Baseline, path: &TreePath, entry: Option<&Entry>) {
    baseline.exported.remove(path);
    baseline.lineage.merged.remove(path);
    match entry {
        Some(entry) => Arc::make_mut(&mut baseline.files).insert(path.clone(), entry.clone()),
        None => Arc::make_mut(&mut baseline.files).remove(path),
    };
}

/// Whether the path lies in a folder that the scan could not enter.
fn is_hidden(inside: &Scan, path: &TreePath) -> bool {
    let unreadable = Seen::Unfit(SkipReason::Unreadable);
    parents(path.as_bytes()).any(|parent| inside.entries.get(parent) == Some(&unreadable))
}
