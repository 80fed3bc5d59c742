//! Turns what differs from the baseline into a change set: a scan, then a fetch of new content.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use sandlease_sandbox_core::{Command, Lease};

use super::baseline::Baseline;
use super::blocking;
use super::checkpoint::{agents_scan, settled};
use super::export::Export;
use super::extras::has_within;
use super::fetch::fetch;
use super::history::Given;
use super::listing::{Seen, too_large};
use super::scan::Scan;
use crate::error::{Context, Result};
use crate::set::blobs::{Blobs, Content};
use crate::set::format::{self, ChangeRecord, Entry, SetRecord, SkipRecord};
use crate::set::path::{Raw, TreePath, is_within, parents, shown};
use crate::set::{ChangeLimits, ChangeSet, ChangeStore, SkipReason, guard};

/// How many of a path's versions are remembered as brought out.
const VERSIONS_KEPT: usize = 16;

pub(crate) async fn bring_out(
    store: &ChangeStore,
    lease: &Lease,
    run_id: &str,
) -> Result<ChangeSet> {
    let mut baseline = settled(store, lease).await?.unwrap_or_default();
    let (own_store, id) = (store.clone(), lease.id().to_owned());
    let (scratch, draft) = blocking(move || {
        let scratch = own_store.scratch(&id)?;
        let draft = scratch.path().join("draft");
        format::create_folder(Blobs::of(&draft).folder()).map(|()| (scratch, draft))
    })
    .await?;
    let (blobs, limits) = (Blobs::of(&draft), store.limits());

    let mut saved = baseline.outline();
    let mut scan = agents_scan(store, lease, &mut baseline, BTreeSet::new(), limits).await?;
    let mut found = Differences::between(&baseline, &scan, limits)?;
    let mut wanted = std::mem::take(&mut found.to_fetch);
    // Where another command has replaced the agent's version, the host has it.
    let mut set_aside = Vec::new();
    for path in baseline.disowned.paths.keys() {
        if let Some(seen @ &Seen::File { executable, .. }) = scan.entries.get(&path.0)
            && let Some(content) = seen.content()
            && let Some(path) = wanted.take(&path.0[..])
        {
            set_aside.push(content.clone());
            found.changed.insert(path, Some(Entry::File { content, executable }));
        }
    }
    // What an earlier set of this lease holds is not fetched again. The sandbox's word alone must
    // not bring up another workspace's content.
    let known = wanted.iter().filter_map(|path| {
        let entry = scan.entries.get(path.as_bytes())?.entry();
        baseline.brought_out.get(path)?.contains(&entry).then_some((path.clone(), entry?))
    });
    let (mut known, pool, own): (Vec<_>, _, _) = (known.collect(), store.pool(), blobs.clone());
    let known = blocking(move || {
        known.retain(|(_, entry)| entry.content().is_some_and(|it| own.adopt(&pool.0, it).is_ok()));
        Ok(known)
    });
    for (path, entry) in known.await? {
        wanted.remove(&path);
        found.changed.insert(path, Some(entry));
    }
    for (path, fetched) in fetch(lease, wanted, blobs.clone(), limits.bytes).await? {
        match fetched {
            Ok(entry) => {
                entry.content().into_iter().for_each(|content| scan.learn(&path, content));
                found.changed.insert(path, Some(entry));
            }
            Err(reason) => found.skip(path.as_bytes(), reason, None),
        }
    }
    scan.save_stamps().await?;
    let nested = found.skipped.iter().filter(|it| it.reason == SkipReason::GitFolder);
    if has_hidden_work(lease, nested.map(|it| &it.path)).await? {
        let detail = "a nested repository has a stash, or a branch that is not checked out";
        found.skip(b".git", SkipReason::Commits, Some(detail.to_owned()));
    }

    let mut export = Export::fetch(store, lease, &baseline, scratch.path()).await?;
    let (own_store, run_id) = (store.clone(), run_id.to_owned());
    let lease_folder = store.lease_folder(lease.id());
    let (set, baseline) = blocking(move || {
        export.smudge(&baseline, &mut found.changed, &blobs, &mut found.skipped);
        let changes = found.changes(&mut baseline, &scan);
        let undone = found.undone(&baseline, &changes);
        let all = || changes.iter().chain(&undone);
        let given = Blobs::of(&lease_folder);
        for content in &set_aside {
            blobs.adopt(&given, content).on("write in", blobs.folder())?;
        }
        for content in all().filter_map(|change| change.old.as_ref()?.content()) {
            // The old side serves only the diff, so its loss must not cost the agent's work.
            if given.contains(content) {
                blobs.adopt(&given, content).on("write in", blobs.folder())?;
            }
        }
        let sides = all().flat_map(|change| change.old.iter().chain(&change.new));
        blobs.retain(sides.filter_map(Entry::content));

        let history = export.finish(&baseline, &run_id, &changes, &blobs, &mut found.skipped);
        let base = baseline.git.as_ref().and_then(Given::base);
        let workspace = baseline.root.clone();
        let record = SetRecord {
            run_id,
            workspace,
            changes,
            undone,
            incomplete: found.skipped.iter().any(|skipped| loses_work(skipped, &baseline)),
            left_behind: scan.left_behind(),
            skipped: found.skipped,
            history,
            base,
        };
        let set = own_store.save(&draft, record)?;
        drop(scratch);
        // It is empty if the workspace was.
        let _ = fs::remove_dir(lease_folder);
        Ok((set, baseline))
    })
    .await?;
    baseline.save_if_changed(store, lease, &mut saved).await.map(|_| set)
}

/// Whether any of these repositories has work that neither its files nor a remote show.
async fn has_hidden_work(lease: &Lease, folders: impl Iterator<Item = &Raw>) -> Result<bool> {
    const SCRIPT: &str = r#"xargs -0r sh -c 'for dir; do timeout 30 git --git-dir="$dir" rev-list -1 \
        --branches --glob="refs/stash*" --not --remotes HEAD; done' sh 2>/dev/null | head -1"#;
    let names: Vec<u8> = folders.flat_map(|path| [&path.0[..], b"\0"].concat()).collect();
    Ok(!names.is_empty()
        && !lease.exec(Command::shell(SCRIPT)).await?.capture(names).await?.stdout.is_empty())
}

/// A link or a FIFO is all in its record, and a nested repository's files do come back. But a link
/// in the place of a folder hides what became of the files there.
fn loses_work(SkipRecord { path, reason, .. }: &SkipRecord, baseline: &Baseline) -> bool {
    match reason {
        SkipReason::LinkLeavesTree => has_within(&baseline.files, &path.0),
        SkipReason::SpecialFile | SkipReason::GitFolder => false,
        _ => true,
    }
}

#[derive(Default)]
pub(super) struct Differences {
    changed: BTreeMap<TreePath, Option<Entry>>,
    pub(super) to_fetch: BTreeSet<TreePath>,
    skipped: Vec<SkipRecord>,
}

impl Differences {
    pub(super) fn between(baseline: &Baseline, scan: &Scan, limits: ChangeLimits) -> Result<Self> {
        let mut found = Self::default();
        let mut sizes = Vec::new();
        // Both are sorted, and a walk in step is much quicker than a search for each.
        let (mut given, mut gone) = (baseline.files.iter().peekable(), Vec::new());
        for (name, seen) in &scan.entries {
            gone.extend(std::iter::from_fn(|| given.next_if(|it| it.0.as_bytes() < &name[..])));
            let base = given.next_if(|it| it.0.as_bytes() == &name[..]).map(|it| it.1);
            if base.is_some_and(|base| seen.is(base))
                || baseline.unsettled.contains(name.as_slice())
                || (name == b".git" && baseline.git.is_some())
            {
                continue;
            }
            let excluded = is_within(name, guard::STAGE.as_bytes())
                || baseline.excluded.iter().any(|folder| is_within(name, &folder.0));
            match (seen, TreePath::new(name).filter(|_| !excluded)) {
                (Seen::Unfit(reason), _) => found.skip(name, *reason, None),
                (_, None) => found.skip(name, SkipReason::ForbiddenPath, None),
                (Seen::Symlink(target), Some(path)) => {
                    if guard::link_stays_inside(name, &target.0) {
                        found.changed.insert(path, Some(Entry::Symlink { target: target.clone() }));
                    } else {
                        let detail = format!("it points to {}", shown(&target.0));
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
            return Err(too_large(&what, sizes.iter().map(|(_, path)| (path.as_bytes(), 1))));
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

    fn skip(&mut self, path: &[u8], reason: SkipReason, detail: Option<String>) {
        self.skipped.push(SkipRecord { path: Raw(path.to_vec()), reason, detail });
    }

    /// The changes, which `baseline` then remembers as brought out.
    fn changes(&mut self, baseline: &mut Baseline, scan: &Scan) -> Vec<ChangeRecord> {
        self.skipped.sort_by(|a, b| a.path.cmp(&b.path));
        let skipped: BTreeSet<_> = self.skipped.iter().map(|it| it.path.0.as_slice()).collect();
        let mut changes = Vec::new();
        for (path, new) in std::mem::take(&mut self.changed) {
            let old = baseline.files.get(&path).cloned();
            // Files behind something that was skipped are out of sight, not deleted.
            if old == new || parents(path.as_bytes()).any(|parent| skipped.contains(parent)) {
                continue;
            }
            // Once it is applied it is just an ignored file, which a later set must not take back.
            if scan.moved.contains(path.as_bytes()) {
                changes.push(ChangeRecord { path, old, new, earlier: Vec::new() });
                continue;
            }
            let versions = baseline.brought_out.entry(path.clone()).or_default();
            versions.retain(|version| *version != new);
            versions.drain(..versions.len().saturating_sub(VERSIONS_KEPT));
            let earlier = versions.clone();
            versions.push(new.clone());
            changes.push(ChangeRecord { path, old, new, earlier });
        }
        changes
    }

    /// The paths that were brought out changed before, and are as they were given again.
    fn undone(&self, baseline: &Baseline, changes: &[ChangeRecord]) -> Vec<ChangeRecord> {
        let skipped: BTreeSet<_> = self.skipped.iter().map(|it| it.path.0.as_slice()).collect();
        let is_back = |path: &TreePath| {
            let bytes = path.as_bytes();
            changes.binary_search_by(|change| change.path.cmp(path)).is_err()
                && !baseline.unsettled.contains(path)
                && !parents(bytes).chain([bytes]).any(|part| skipped.contains(part))
        };
        let back = baseline.brought_out.iter().filter(|(path, _)| is_back(path));
        let undo = |(path, earlier): (&TreePath, &Vec<_>)| {
            let given = baseline.files.get(path).cloned();
            ChangeRecord {
                path: path.clone(),
                old: given.clone(),
                new: given,
                earlier: earlier.clone(),
            }
        };
        back.map(undo).collect()
    }
}
