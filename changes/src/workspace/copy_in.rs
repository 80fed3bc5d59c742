//! Copies a workspace into a sandbox: one command, after a scan if it may hold files already.
//! Its extras follow.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use sandlease_sandbox_core::{Command, Lease};
use tar::{EntryType, Header};

use super::baseline::Baseline;
use super::checkpoint::{agents_scan, settled};
use super::copy_extras::Extras;
use super::exchange::exchange;
use super::history;
use super::listing::{Look, Paths, name_list};
use super::merge::{Merge, merge};
use super::scan::{Scan, WIDE};
use super::snapshot::{Contents, Snapshot};
use super::stamps::Stamps;
use super::{Workspace, blocking};
use crate::error::{Context, Error, ErrorKind, Result};
use crate::set::ChangeStore;
use crate::set::blobs::Blobs;
use crate::set::format::{self, Entry};
use crate::set::path::TreePath;

/// Up to these, reading the copied files once more costs less than a listing that stamps them.
const MAX_REREAD_FILES: usize = 200;
const MAX_REREAD_BYTES: u64 = 1 << 20;

pub(crate) async fn copy_in(
    store: &ChangeStore,
    lease: &Lease,
    workspace: &Workspace,
) -> Result<()> {
    let before = settled(store, lease).await?;
    let held = before.as_ref().and_then(Baseline::root);
    if let Some(held) = held.filter(|&held| Some(held) != workspace.root()) {
        return Err(another_workspace(lease.id(), &held.display().to_string()));
    }
    let Some(root) = workspace.root() else { return Ok(()) };
    let was_empty = held.is_none();
    let may_hold_files = before.is_some() || lease.origin().is_reused();
    let blobs = Blobs::of(&store.lease_folder(lease.id()));
    let mut copy = Transfer { root: root.to_owned(), blobs, baseline: before.unwrap_or_default() };

    let (own_store, id) = (store.clone(), lease.id().to_owned());
    let mut saved = copy.baseline.outline();
    let workspace = workspace.clone();
    let (mut copy, host, mut extras) = blocking(move || {
        let host = copy.read_host(&own_store, &id, workspace.is_clean)?;
        let extras = Extras::read(&workspace, &host, &copy.baseline.excluded)?;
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
        return baseline.save_if_changed(store, lease, &mut saved).await.map(drop);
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
    let command = Command::shell(include_str!("copy_in.sh"));
    let feed = move |stdin: &mut dyn Write| payload.write(stdin).on("send", &copy.root);
    exchange(lease, "copy the workspace in", command, feed, |_| Ok(())).await?;
    baseline.extras = extras.send(lease).await?;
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
        Ok(())
    })
    .await
}

/// Writes and deletes files in the sandbox, and leaves its repository alone.
pub(super) async fn put_back(lease: &Lease, files: Merge, blobs: Blobs) -> Result<()> {
    let payload = Payload { files, blobs, clears_way: true };
    let command = Command::shell(include_str!("copy_in.sh"));
    let feed = move |stdin: &mut dyn Write| payload.write(stdin).on("write to", "the sandbox");
    exchange(lease, "put the agent's files back", command, feed, |_| Ok(())).await
}

pub(super) fn another_workspace(lease_id: &str, held: &str) -> Error {
    let message = format!(
        "lease {lease_id} holds a copy of {held}, and cannot be reused for another workspace; \
         use another reuse key, or remove the lease"
    );
    Error::new(ErrorKind::InvalidInput, message)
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
        is_clean: bool,
    ) -> Result<Snapshot> {
        let Self { root, blobs, baseline } = self;
        baseline.excluded = store.excluded_below(root)?;
        format::create_folder(blobs.folder())?;
        let stamps = &mut Stamps::load(store.lease_folder(lease_id).join("host-stamps"));
        let contents = &mut Contents::Stored { blobs, stamps, given: &baseline.files };
        let host = Snapshot::read(root, &baseline.excluded, contents, is_clean)?;
        stamps.save();
        store.pool().share(blobs);
        baseline.root = Some(root.as_path().into());
        baseline.outer_rules.clone_from(&host.outer_rules);
        Ok(host)
    }
}

/// The input of `copy_in.sh`.
struct Payload {
    files: Merge,
    blobs: Blobs,
    /// Whether a path to be written may be a folder of ignored files, which tar would not replace.
    clears_way: bool,
}

impl Payload {
    fn write(self, out: &mut dyn Write) -> io::Result<()> {
        let Merge { deletions, writes, folders } = &self.files;
        let replaced = writes.iter().filter(|_| self.clears_way).map(|(path, _)| path);
        part(out, &name_list(deletions.iter().chain(replaced)))?;
        let emptied: BTreeSet<_> = deletions.iter().flat_map(TreePath::parents).collect();
        part(out, &name_list(emptied.iter().rev()))?;

        let mut archive = tar::Builder::new(out);
        for path in folders {
            archive.append_data(
                &mut header(EntryType::Directory, 0o755, 0),
                path.as_path(),
                io::empty(),
            )?;
        }
        for (path, entry) in writes {
            match entry {
                Entry::File { content, executable } => {
                    let mode = if *executable { 0o755 } else { 0o644 };
                    let mut header = header(EntryType::Regular, mode, content.size);
                    let file = self.blobs.open(content)?;
                    archive.append_data(&mut header, path.as_path(), file)?;
                }
                Entry::Symlink { target } => append_link(&mut archive, path.as_path(), &target.0)?,
            }
        }
        archive.finish()
    }
}

pub(super) fn part(out: &mut dyn Write, bytes: &[u8]) -> io::Result<()> {
    writeln!(out, "{}", bytes.len())?;
    out.write_all(bytes)
}

pub(super) fn header(kind: EntryType, mode: u32, size: u64) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(mode);
    header.set_size(size);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(0);
    header
}

/// The `tar` crate would tidy a target such as `a//b`, which would then come back as a change.
pub(super) fn append_link(
    archive: &mut tar::Builder<impl Write>,
    path: &Path,
    target: &[u8],
) -> io::Result<()> {
    let mut link = header(EntryType::Symlink, 0o777, 0);
    if link.set_link_name_literal(target).is_err() {
        let mut long = header(EntryType::GNULongLink, 0o644, target.len() as u64 + 1);
        archive.append_data(&mut long, "@LongLink", &[target, b"\0"].concat()[..])?;
    }
    archive.append_data(&mut link, path, io::empty())
}
