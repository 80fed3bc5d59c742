//! Copies a workspace into a sandbox: one command, after a scan if it may hold files already.
//! Its extras follow.

use std::path::PathBuf;

use sandlease_sandbox_core::Lease;

use super::archive::Payload;
use super::baseline::{Baseline, another_workspace};
use super::checkpoint::{agents_scan, settled};
use super::copy_extras::Extras;
use super::folder::Workspace;
use super::history;
use super::listing::{Look, Paths};
use super::merge::{as_seen_in, merge, take_delivered};
use super::scan::{Scan, WIDE};
use super::snapshot::{Contents, Snapshot};
use super::stamps::Stamps;
use crate::blocking::blocking;
use crate::error::Result;
use crate::set::blobs::Blobs;
use crate::set::format::{self, Entry, ObjectId};
use crate::set::store::ChangeStore;

/// Up to these, reading the copied files once more costs less than a listing that stamps them.
const MAX_REREAD_FILES: usize = 200;
const MAX_REREAD_BYTES: u64 = 1 << 20;

pub(super) async fn copy_in(
    store: &ChangeStore,
    lease: &Lease,
    workspace: &Workspace,
) -> Result<Option<ObjectId>> {
    let before = settled(store, lease).await?;
    let held = before.as_ref().and_then(Baseline::root);
    if let Some(held) = held.filter(|&held| Some(held) != workspace.root()) {
        return Err(another_workspace(lease.id(), &held.display().to_string()));
    }
    let Some(root) = workspace.root() else { return Ok(None) };
    let was_empty = held.is_none();
    let may_hold_files = before.is_some() || lease.origin().is_reused();
    let blobs = Blobs::of(&store.lease_folder(lease.id()));
    let mut copy = Transfer { root: root.to_owned(), blobs, baseline: before.unwrap_or_default() };

    let (own_store, id) = (store.clone(), lease.id().to_owned());
    let mut saved = copy.baseline.outline();
    if lease.sandbox().upper_layer.is_none() && !Baseline::is_saved(lease) && !was_empty {
        // In a fork that is a copy, every file has a new change time.
        copy.baseline.watch_from_now(lease).await?;
    }
    let workspace = workspace.clone();
    let (mut copy, host, mut extras) = blocking(move || {
        let host = copy.read_host(&own_store, &id, &workspace)?;
        let extras = Extras::read(&workspace, &host, &copy.baseline)?;
        Ok((copy, host, extras))
    })
    .await?;

    let mut inside = Scan::default();
    // With nothing new on the host, what the sandbox holds does not matter.
    let is_current = !was_empty
        && copy.baseline.unsettled.is_empty()
        && host.files == copy.baseline.files
        && extras.are_sent(&copy.baseline);
    if may_hold_files && !is_current {
        let new = host.files.keys().filter(|path| !copy.baseline.files.contains_key(*path));
        let known = copy.baseline.unsettled.iter().chain(new).chain(&host.folders);
        let known = known.cloned().collect();
        // A sandbox with too many files for a change set must still be usable, to delete them.
        let limits = store.limits().with_entries(store.limits().entries.saturating_mul(20));
        inside = agents_scan(store, lease, &mut copy.baseline, known, limits).await?;
        if was_empty && !inside.entries.is_empty() {
            return Err(another_workspace(lease.id(), "an empty workspace, with files added"));
        }
    }

    let history = history::plan(store, lease, &mut copy.baseline, &host, may_hold_files).await?;
    if is_current {
        let mut baseline = copy.baseline.save_if_changed(store, lease, &mut saved).await?;
        history::send(lease, history, &mut baseline).await?;
        let baseline = baseline.save_if_changed(store, lease, &mut saved).await?;
        return Ok(baseline.git.and_then(|git| git.base()));
    }
    let (copy, payload, extras) = blocking(move || {
        let mut files = merge(&mut copy.baseline, &host, &inside);
        extras.plan(&mut copy.baseline, &inside, &mut files);
        let blobs = copy.blobs.clone();
        Ok((copy, Payload { files, blobs, clears_way: may_hold_files }, extras))
    })
    .await?;

    // Saved first with its paths unsettled, so that a copy that breaks off is never taken for work.
    let mut baseline = copy.baseline.save(store, lease).await?;
    let written = std::mem::take(&mut baseline.unsettled);
    let sizes = payload.files.writes.iter().filter_map(|(_, entry)| Some(entry.content()?.size));
    let is_large = written.len() > MAX_REREAD_FILES || sizes.sum::<u64>() > MAX_REREAD_BYTES;
    payload.send(lease, "copy the workspace in").await?;
    let copied = extras.to_send.clone();
    baseline.extras = extras.send(lease).await?;
    baseline.watch_extras(lease, &copied).await?;
    history::send(lease, history, &mut baseline).await?;
    if is_large {
        let mut scan =
            Scan::list(store, lease, &baseline, Paths::default(), (Look::AfterCopy, WIDE)).await?;
        let contents =
            written.iter().filter_map(|it| Some((it, baseline.files.get(it)?.content()?)));
        contents.for_each(|(path, content)| scan.learn(path, content));
        scan.save_stamps().await?;
    }
    let baseline = baseline.save(store, lease).await?;
    blocking(move || {
        let set_aside = baseline.disowned.contents();
        copy.blobs.retain(baseline.files.values().filter_map(Entry::content).chain(&set_aside));
        Ok(baseline.git.and_then(|git| git.base()))
    })
    .await
}

struct Transfer {
    root: PathBuf,
    blobs: Blobs,
    baseline: Baseline,
}

impl Transfer {
    fn read_host(
        &mut self,
        store: &ChangeStore,
        lease_id: &str,
        workspace: &Workspace,
    ) -> Result<Snapshot> {
        let Self { root, blobs, baseline } = self;
        baseline.excluded = store.excluded_below(root)?;
        format::create_folder(blobs.folder())?;
        let stamps = &mut Stamps::load(store.lease_folder(lease_id).join("host-stamps"));
        let contents = &mut Contents::Stored { blobs, stamps, given: &baseline.files };
        let host = workspace.read(root, &baseline.excluded, contents)?;
        stamps.save();
        store.pool().share(blobs);
        baseline.root = Some(root.as_path().into());
        baseline.outer_rules.clone_from(&host.outer_rules);

        let versions = baseline.exported.iter().map(|(path, exported)| {
            let merged = baseline.lineage.merged.get(path).into_iter().flatten().chain(exported);
            let all = [baseline.files.get(path).cloned()].into_iter().chain(merged.cloned());
            (path.clone(), all.collect())
        });
        let base = baseline.git.as_ref().and_then(|git| git.base());
        let (lineage, place) = (baseline.lineage(lease_id), (root.as_path(), base.as_ref()));
        let mut delivered = store.delivered(&lineage, place, &versions.collect(), |_| true)?;
        if workspace.is_clean() {
            as_seen_in(&host.files, root, &mut delivered);
        }
        for content in delivered.files.values().flatten().filter_map(Entry::content) {
            // Only a diff needs the old side.
            let _ = blobs.adopt(&store.pool().0, content);
        }
        take_delivered(baseline, delivered);
        Ok(host)
    }
}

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
        let base = copy_in(self, lease, workspace).await?;
        lease.mark_unsaved(run_id).await?;
        Ok(base.map(|id| id.as_str().to_owned()))
    }
}
