//! Turns what differs from the baseline into a change set: a scan, then a fetch of new content.

use std::fs;

use sandlease_sandbox_core::{Command, Lease};

use super::export::Export;
use super::fetch::fetch;
use super::{Baseline, Differences, Request, Seen};
use crate::error::{Context, Result, blocking};
use crate::set::text_merge::has_markers;
use crate::set::{
    Blobs, ChangeRecord, ChangeSet, ChangeStore, Entry, Raw, SetRecord, SkipReason, SkipRecord,
    checked, diff, has_within, nul_ended,
};

const DRAFT: &str = "draft";

impl ChangeStore {
    /// Saves what differs in the sandbox from what was copied in, as the change set of `run_id`,
    /// and then clears the lease's mark, unless the set is [incomplete](ChangeSet::is_incomplete).
    /// A set that was saved under that id is replaced.
    ///
    /// Stop the agent first: a file that it is still writing would come back half written. After
    /// an error or a cancellation the mark stays, and this can be called again.
    ///
    /// # Errors
    /// [`TooLarge`](crate::ErrorKind::TooLarge) past the [limits](crate::ChangeLimits),
    /// [`Sandbox`](crate::ErrorKind::Sandbox) if a command fails inside or sends what it should not, and
    /// [`Storage`](crate::ErrorKind::Storage) if the set cannot be saved.
    pub async fn bring_out(&self, lease: &Lease, run_id: &str) -> Result<ChangeSet> {
        let mut baseline = self.settled(lease).await?;
        let (store, id) = (self.clone(), lease.id().to_owned());
        let (scratch, blobs) = blocking(move || {
            let scratch = store.scratch(&id)?;
            Blobs::create(&scratch.path().join(DRAFT)).map(|blobs| (scratch, blobs))
        })
        .await?;
        let limits = self.limits();

        let request = Request { max_new: Some(limits.entries), ..Request::default() };
        let scan = baseline.agents_scan(lease, request).await?;
        let mut found = Differences::between(&baseline, &scan, limits)?;
        let (pool, draft) = (self.pool(), blobs.clone());
        let (mut baseline, mut scan, mut found) = blocking(move || {
            // What the host has is not fetched: the agent's version where another command has
            // replaced it, and what an earlier set of this lease holds.
            for path in found.to_fetch.clone() {
                let entry = scan.entries.get(path.as_bytes()).and_then(Seen::entry);
                let Some(content) = entry.as_ref().and_then(Entry::content) else { continue };
                // The sandbox's word alone must not bring up another workspace's content.
                let is_known = baseline.exported.get(&path).is_some_and(|it| it.contains(&entry));
                if baseline.disowned.paths.contains_key(path.as_bytes()) {
                    draft.adopt(&baseline.blobs, content).on("write in", draft.folder())?;
                } else if !is_known || draft.adopt(&pool, content).is_err() {
                    continue;
                }
                found.to_fetch.remove(&path);
                found.changed.insert(path, entry);
            }
            Ok((baseline, scan, found))
        })
        .await?;
        let wanted = std::mem::take(&mut found.to_fetch);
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
            found.skip_commits(
                "a nested repository has a stash, or a branch that is not checked out",
            );
        }

        baseline.find_extra_edits(lease).await?;
        let (left_behind, lineage) = (scan.left_behind(&baseline), baseline.lineage(lease.id()));
        let room = self.limits().bytes;
        let mut export = Export::fetch(lease, &baseline, scratch.path(), room, &mut found).await?;
        let (store, run_id) = (self.clone(), run_id.to_owned());
        let (set, mut baseline) = blocking(move || {
            export.smudge(&baseline, &mut found, &blobs);
            let [changes, undone] = found.changes(&mut baseline);
            let all = || changes.iter().chain(&undone);
            // The old side serves only the diff, so its loss must not cost the agent's work.
            let olds = all().filter_map(|change| change.old.as_ref()?.content());
            for content in olds.filter(|old| baseline.blobs.contains(old)) {
                blobs.adopt(&baseline.blobs, content).on("write in", blobs.folder())?;
            }
            let sides = all().flat_map(|change| change.old.iter().chain(&change.new));
            blobs.retain(sides.filter_map(Entry::content));

            // Commits that cannot come back are skipped, so the files still do.
            let history = export.history(&baseline, &run_id, &changes, &blobs);
            let history = history.map_err(|error| found.skip_commits(error)).unwrap_or_default();
            let has_dependency_edits = baseline.has_unlocked_edits(&changes);
            let has_markers = |change: &&ChangeRecord| {
                baseline.had_conflicts
                    && diff::text(change.new.as_ref(), &blobs)
                        .is_ok_and(|it| it.is_some_and(|it| has_markers(&it)))
            };
            let record = SetRecord {
                lineage,
                rest: Some(checked::rest(&baseline.files, &changes)),
                checked: None,
                has_dependency_edits,
                unresolved: changes.iter().filter(has_markers).map(|it| it.path.clone()).collect(),
                run_id: run_id.into(),
                workspace: baseline.root.clone(),
                changes,
                undone,
                incomplete: found.skipped.iter().any(|skipped| loses_work(skipped, &baseline)),
                left_behind,
                skipped: found.skipped,
                history,
                base: baseline.base().cloned(),
            };
            let set = store.save(&scratch.path().join(DRAFT), record)?;
            drop(scratch);
            // It is empty if the workspace was.
            let _ = fs::remove_dir(&baseline.folder);
            Ok((set, baseline))
        })
        .await?;
        baseline.save(lease).await?;
        if !set.is_incomplete() {
            lease.clear_unsaved().await?;
        }
        Ok(set)
    }
}

/// Whether any of these repositories has work that neither its files nor a remote show.
async fn has_hidden_work(lease: &Lease, folders: impl Iterator<Item = &Raw>) -> Result<bool> {
    const SCRIPT: &str = include_str!("hidden_work.sh");
    let names = nul_ended(folders);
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
