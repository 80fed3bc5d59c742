//! Keeps what other commands do in a sandbox out of the agent's changes. Their files stay where
//! they are; a scan shows the agent's version in the place of each, until the agent changes it.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::hash::{DefaultHasher, Hash, Hasher};

use sandlease_sandbox_core::{Lease, LeaseId};

use super::fetch::fetch;
use super::history::exclude_disowned;
use super::{
    Baseline, Differences, Disowned, Ignores, Look, Merge, Paused, Repository, Request, Scan, Seen,
    Versions,
};
use crate::ChangeSet;
use crate::error::{Error, Result, blocking};
use crate::set::{Blobs, ChangeStore, Entry, Raw, TreePath, format, parents};

/// The point from which changes in a sandbox are not the agent's. See
/// [`ChangeStore::checkpoint`].
#[derive(Debug)]
#[must_use = "until it is passed to `disown`, nothing in the sandbox counts as the agent's work"]
pub struct Checkpoint {
    lease_id: LeaseId,
}

impl Disowned {
    fn hide(&mut self, scan: &mut Scan) {
        self.paths.retain(|path, versions| scan.entries.get(&path.0) == versions.left.as_ref());
        for path in self.paths.keys() {
            scan.entries.remove(&path.0);
        }
        for (Raw(path), versions) in &self.paths {
            // The agent may since have worked in a folder that took a file's place, or the reverse.
            let is_taken = |other: &[u8]| scan.entries.contains_key(other);
            if let Some(own) = &versions.own
                && !parents(path).chain(scan.below(path)).any(is_taken)
            {
                scan.entries.insert(path.clone(), own.clone());
            }
        }
    }
}

impl Baseline {
    /// The workspace as it would be had only the agent worked there.
    pub(super) async fn agents_scan(&mut self, lease: &Lease, mut wanted: Request) -> Result<Scan> {
        // A rule that the host has added since must not hide the agent's earlier work.
        let mut outer = Ignores::new(&self.outer_rules);
        let hidden = self.exported.keys().filter(|it| outer.ignores(it.as_bytes(), false));
        wanted.known.extend(hidden.cloned());
        for (path, versions) in &self.disowned.paths {
            let list = if versions.own.is_some() { &mut wanted.known } else { &mut wanted.hashed };
            list.extend(TreePath::new(&path.0));
        }
        let mut scan = Scan::run(lease, self, wanted).await?;
        self.disowned.hide(&mut scan);
        Ok(scan)
    }
}

impl ChangeStore {
    /// Sets the agent's work aside before another command runs, such as a set-up or a check. Pass
    /// the result to [`disown`](Self::disown) before the agent goes on.
    ///
    /// If the process is killed first, the next [`bring_out`](Self::bring_out) or
    /// [`copy_in`](Self::copy_in) disowns all that changed since.
    ///
    /// # Errors
    /// As [`bring_out`](Self::bring_out). After an error or a cancellation the work is still in the
    /// sandbox.
    pub async fn checkpoint(&self, lease: &Lease) -> Result<Checkpoint> {
        self.pause(lease, false).await
    }

    /// A checkpoint whose files [`disown`](Self::disown) also puts back in the sandbox. A check
    /// must leave nothing that the next one would test but no change set would hold.
    ///
    /// # Errors
    /// As [`checkpoint`](Self::checkpoint).
    pub async fn checkpoint_to_rewind(&self, lease: &Lease) -> Result<Checkpoint> {
        self.pause(lease, true).await
    }

    /// Whether each file of the tree that `set` makes is the same in the sandbox. If a set-up or a
    /// check has rewritten one, the check's verdict is about another tree. New files do not count.
    ///
    /// # Errors
    /// As [`bring_out`](Self::bring_out).
    pub async fn is_as_saved(&self, lease: &Lease, set: &ChangeSet) -> Result<bool> {
        let baseline = Baseline::load(self, lease).await?;
        let changes = set.record.changes.iter().map(|it| (&it.path, it.new.as_ref()));
        let known = changes.clone().map(|(path, _)| path.clone()).collect();
        let scan = Scan::run(lease, &baseline, Request { known, ..Request::default() }).await?;
        let given = baseline.files.iter().map(|(path, entry)| (path, Some(entry)));
        let tree: BTreeMap<_, _> = given.chain(changes).collect();
        let seen = |path: &TreePath| scan.entries.get(path.as_bytes()).map(Seen::entry);
        Ok(tree.into_iter().all(|(path, entry)| seen(path) == entry.cloned().map(Some)))
    }

    async fn pause(&self, lease: &Lease, rewinds: bool) -> Result<Checkpoint> {
        let mut baseline = self.settled(lease).await?;
        let limits = self.limits();
        let request = Request { max_new: Some(limits.entries), ..Request::default() };
        let mut scan = baseline.agents_scan(lease, request).await?;
        let mut wanted = Differences::between(&baseline, &scan, limits)?.to_fetch;
        wanted.retain(|path| !baseline.disowned.paths.contains_key(path.as_bytes()));

        let folder = baseline.folder.clone();
        let blobs = blocking(move || Blobs::create(&folder)).await?;
        let mut stored = Vec::new();
        for (path, fetched) in fetch(lease, wanted, blobs.clone(), limits.bytes).await? {
            stored.extend(fetched.iter().filter_map(Entry::content).map(|it| blobs.path(it)));
            let seen = fetched.as_ref().map_or_else(|reason| Seen::Unfit(*reason), Seen::from);
            scan.entries.insert(path.as_bytes().to_vec(), seen);
        }
        // These may soon be the only copies.
        blocking(move || format::sync(&stored)).await?;

        baseline.find_extra_edits(lease).await?;
        let head = Repository::read(lease, "look").await?.and_then(|inside| inside.head.id);
        let has_commits = head.is_some_and(|id| !baseline.is_known(&id));
        let entries = scan.entries.into_iter().map(|(path, seen)| (Raw(path), seen)).collect();
        baseline.paused = Some(Paused { entries, has_commits, rewinds });
        baseline.save(lease).await?;
        Ok(Checkpoint { lease_id: lease.id().to_owned() })
    }

    /// Records that what changed since `checkpoint` is not the agent's. It stays in the sandbox,
    /// but a change set holds each such path as the agent left it, until the agent changes it
    /// again.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the checkpoint is another lease's,
    /// [`TooLarge`](crate::ErrorKind::TooLarge) past 2,000,000 new unignored files, and otherwise as
    /// [`bring_out`](Self::bring_out). After an error or a cancellation the checkpoint stays open.
    pub async fn disown(&self, lease: &Lease, checkpoint: Checkpoint) -> Result<()> {
        let (own, given) = (&checkpoint.lease_id, lease.id());
        if own != given {
            let message =
                format!("the checkpoint was made on lease {own}, not on {given}; pass that lease");
            return Err(Error::invalid(message));
        }
        self.settled(lease).await.map(drop)
    }

    /// The lease's baseline, with any open checkpoint closed.
    pub(super) async fn settled(&self, lease: &Lease) -> Result<Baseline> {
        let mut baseline = Baseline::load(self, lease).await?;
        let Some(Paused { entries: before, has_commits, rewinds }) = baseline.paused.take() else {
            return Ok(baseline);
        };
        let listed = Scan::run(lease, &baseline, Request::default()).await?;
        let names: BTreeSet<_> =
            before.keys().map(|it| &it.0).chain(listed.entries.keys()).collect();
        let is_new =
            |name: &&Vec<u8>| !baseline.files.contains_key(name.as_slice()) && *name != b".git";
        let mut hashed = None;
        if names.iter().any(is_new) {
            let known = names.iter().filter_map(|name| TreePath::new(name)).collect();
            hashed =
                Some(Scan::run(lease, &baseline, Request { known, ..Request::default() }).await?);
        }
        let after = &hashed.as_ref().unwrap_or(&listed).entries;
        let differing = names.into_iter().filter_map(|name| {
            let path = Raw(name.clone());
            let (own, left) = (before.get(&path).cloned(), after.get(name).cloned());
            // A file of the agent's that is the same, but ignored now, must not be lost either.
            let is_hidden = own.is_some() && !listed.entries.contains_key(name);
            (own != left || is_hidden).then_some((path, Versions { own, left }))
        });
        let head = Repository::read(lease, "look").await?.and_then(|it| it.head.id);
        let disowned = Disowned { paths: differing.collect(), head: head.filter(|_| !has_commits) };
        let earlier = std::mem::replace(&mut baseline.disowned, disowned);
        let mut written = baseline.disown_extras(lease).await?;
        // A preparation is the first command in its sandbox.
        if lease.record().spec.preparation.is_some() && baseline.prepared.is_none() {
            written
                .extend(listed.left_behind(&baseline).iter().filter_map(|it| TreePath::new(&it.0)));
            baseline.prepared = Some(written);
        }
        if !rewinds {
            exclude_disowned(lease, &mut baseline).await?;
        }
        // Saved first, so that a rewind that breaks off is never taken for work.
        baseline.save(lease).await?;
        if !rewinds {
            return Ok(baseline);
        }
        let mut files = Merge::default();
        baseline.disowned.paths.retain(|name, versions| {
            let Some(path) = TreePath::new(&name.0).filter(|_| !earlier.paths.contains_key(name))
            else {
                return true;
            };
            match versions.own.as_ref().map(Seen::entry) {
                None => drop(files.deletions.insert(path)),
                Some(Some(entry)) => files.writes.push((path, entry)),
                Some(None) => return true,
            }
            false
        });
        if !(files.deletions.is_empty() && files.writes.is_empty()) {
            files.send(lease, "put the agent's files back", baseline.blobs.clone()).await?;
        }
        baseline.save(lease).await.map(|()| baseline)
    }

    /// A number that differs once the sandbox's unignored files, or its `HEAD`, have changed. A
    /// file's times do not count, so writing the same bytes again is no change. The agent may be
    /// running. Compare only numbers from one build of sandlease.
    ///
    /// # Errors
    /// [`TooLarge`](crate::ErrorKind::TooLarge) past 2,000,000 unignored files, and otherwise as
    /// [`bring_out`](Self::bring_out).
    pub async fn fingerprint(&self, lease: &Lease) -> Result<u64> {
        let baseline = Baseline::load(self, lease).await?;
        let request = Request { look: Look::Only, ..Request::default() };
        let mut scan = Scan::list(lease, &baseline, request).await?;
        let unignored: HashSet<_> = scan.entries.keys().cloned().collect();
        scan.hash(lease, |path, _| unignored.contains(path)).await?;
        let mut hasher = DefaultHasher::new();
        (scan.entries, Repository::read(lease, "look").await?.map(|it| it.head)).hash(&mut hasher);
        Ok(hasher.finish())
    }
}
