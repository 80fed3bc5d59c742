//! Copies a workspace into a sandbox: one command, after a scan if it may hold files already.
//! Its extras follow.

use std::path::Path;

use sandlease_sandbox_core::Lease;

use super::baseline::{Baseline, another_workspace};
use super::copy_extras::Extras;
use super::merge::{as_seen_in, merge, take_delivered};
use super::{Contents, Look, Request, Scan, Snapshot, Stamps, Workspace, history};
use crate::error::{Result, blocking};
use crate::set::{ChangeStore, Entry, Raw, format};

/// Up to these, reading the copied files once more costs less than a listing that stamps them.
const MAX_REREAD_FILES: usize = 200;
const MAX_REREAD_BYTES: u64 = 1 << 20;

impl ChangeStore {
    /// Copies `workspace` into the lease's sandbox, and marks the lease as having the changes of
    /// `run_id` inside. From then on any process can [`bring_out`](Self::bring_out) those changes.
    /// It gives the workspace's `HEAD`, if it has one.
    ///
    /// If the sandbox has an earlier copy, what the host changed since goes in, except where the
    /// agent's own work is in the way. An empty workspace takes no command in the sandbox.
    ///
    /// After an error or a cancellation, do not let an agent work there: call this again, which
    /// fixes the half-made copy.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the lease holds another workspace,
    /// [`Sandbox`](crate::ErrorKind::Sandbox) if a command fails inside, and [`Git`](crate::ErrorKind::Git) or
    /// [`Storage`](crate::ErrorKind::Storage) if the host's files cannot be read or recorded.
    pub async fn copy_in(
        &self,
        lease: &Lease,
        workspace: &Workspace,
        run_id: &str,
    ) -> Result<Option<String>> {
        let baseline = self.fill(lease, workspace).await?;
        lease.mark_unsaved(run_id).await?;
        Ok(baseline.base().map(ToString::to_string))
    }

    /// Makes the copy, and gives the baseline that the sandbox then has.
    pub(super) async fn fill(&self, lease: &Lease, workspace: &Workspace) -> Result<Baseline> {
        let mut baseline = self.settled(lease).await?;
        let held = baseline.root();
        if let Some(held) = held.filter(|&held| Some(held) != workspace.root()) {
            return Err(another_workspace(lease.id(), &held.display().to_string()));
        }
        let Some(root) = workspace.root().map(Path::to_owned) else { return Ok(baseline) };
        let was_empty = held.is_none();
        let may_hold_files = baseline.is_on_record || lease.origin().is_reused();

        let (store, id) = (self.clone(), lease.id().to_owned());
        if lease.sandbox().upper_layer.is_none() && !Baseline::is_saved(lease) && !was_empty {
            // In a fork that is a copy, every file has a new change time.
            baseline.watch_from_now(lease).await?;
        }
        let workspace = workspace.clone();
        let (mut baseline, host, mut extras) = blocking(move || {
            let host = read_host(&mut baseline, &store, &id, &root, &workspace)?;
            let extras = Extras::read(&workspace, &host, &baseline)?;
            Ok((baseline, host, extras))
        })
        .await?;

        let mut inside = Scan::default();
        // With nothing new on the host, what the sandbox holds does not matter.
        let is_current = !was_empty
            && baseline.unsettled.is_empty()
            && host.files == *baseline.files
            && extras.stamps() == baseline.extras;
        if may_hold_files && !is_current {
            let new = host.files.keys().filter(|path| !baseline.files.contains_key(*path));
            let known = baseline.unsettled.iter().chain(new).chain(&host.folders);
            let known = known.cloned().collect();
            // A sandbox with too many files for a change set must still be usable, to delete them.
            let max_new = Some(self.limits().entries.saturating_mul(20));
            let request = Request { known, max_new, ..Request::default() };
            inside = baseline.agents_scan(lease, request).await?;
            if was_empty && !inside.entries.is_empty() {
                return Err(another_workspace(lease.id(), "an empty workspace, with files added"));
            }
        }

        let history = history::plan(self, lease, &mut baseline, &host, may_hold_files).await?;
        if is_current {
            baseline.save(lease).await?;
            history::send(lease, history, &mut baseline).await?;
            return baseline.save(lease).await.map(|()| baseline);
        }
        let (mut baseline, mut files, extras) = blocking(move || {
            let mut files = merge(&mut baseline, &host, &inside);
            extras.plan(&mut baseline, &inside, &mut files);
            Ok((baseline, files, extras))
        })
        .await?;
        files.is_first = !may_hold_files;

        // Saved first with its paths unsettled, so that a copy that breaks off is never taken for work.
        baseline.save(lease).await?;
        let written = std::mem::take(&mut baseline.unsettled);
        let sizes = files.writes.iter().filter_map(|(_, entry)| Some(entry.content()?.size));
        let is_large = written.len() > MAX_REREAD_FILES || sizes.sum::<u64>() > MAX_REREAD_BYTES;
        files.send(lease, "copy the workspace in", baseline.blobs.clone()).await?;
        extras.send(lease, &mut baseline).await?;
        history::send(lease, history, &mut baseline).await?;
        if is_large {
            let request = Request { look: Look::AfterCopy, ..Request::default() };
            let mut scan = Scan::list(lease, &baseline, request).await?;
            let contents =
                written.iter().filter_map(|it| Some((it, baseline.files.get(it)?.content()?)));
            contents.for_each(|(path, content)| scan.learn(path, content));
            scan.save_stamps().await?;
        }
        baseline.save(lease).await?;
        blocking(move || {
            // Only the host still has these.
            let own = baseline.disowned.paths.values().filter_map(|it| it.own.as_ref()?.content());
            let set_aside: Vec<_> = own.collect();
            baseline
                .blobs
                .retain(baseline.files.values().filter_map(Entry::content).chain(&set_aside));
            Ok(baseline)
        })
        .await
    }
}

fn read_host(
    baseline: &mut Baseline,
    store: &ChangeStore,
    lease_id: &str,
    root: &Path,
    workspace: &Workspace,
) -> Result<Snapshot> {
    let blobs = &baseline.blobs;
    baseline.excluded = store.excluded_below(root)?;
    format::create_folder(blobs.folder())?;
    let stamps = Stamps::load(baseline.folder.join("host-stamps")).into();
    let contents = &Contents::Stored { blobs, stamps: &stamps, given: &baseline.files };
    let host = workspace.read(root, &baseline.excluded, contents)?;
    stamps.into_inner().save();
    store.pool().share(blobs);
    baseline.root = Some(Raw::of(root));
    baseline.outer_rules.clone_from(&host.outer_rules);

    let versions = baseline.exported.iter().map(|(path, exported)| {
        let merged = baseline.lineage.merged.get(path).into_iter().flatten().chain(exported);
        let all = [baseline.files.get(path).cloned()].into_iter().chain(merged.cloned());
        (path.clone(), all.collect())
    });
    let (lineage, place) = (baseline.lineage(lease_id), (root, baseline.base()));
    let mut delivered = store.delivered(&lineage, place, &versions.collect(), |_| true)?;
    if workspace.from.is_some() {
        as_seen_in(&host.files, root, &mut delivered);
    }
    for content in delivered.files.values().flatten().filter_map(Entry::content) {
        // Only a diff needs the old side.
        let _ = blobs.adopt(&store.pool(), content);
    }
    take_delivered(baseline, delivered);
    Ok(host)
}
