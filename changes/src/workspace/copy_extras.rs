//! Copies the extras into a sandbox, straight from the host's files, as one tar archive.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::ErrorKind::{NotFound, PermissionDenied};
use std::io::{self, Read, Write};
use std::iter::repeat;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use sandlease_sandbox_core::{Command, Lease};
use tar::EntryType;

use super::archive::{append_link, header};
use super::exchange::exchange;
use super::extras::{self, Kind, children, is_secret};
use super::relocate::{as_given, may_name_workspace};
use super::{Baseline, Merge, Scan, Snapshot, Workspace};
use crate::error::{Context, Error, Remedy, Result};
use crate::set::{Digest, Raw, TreePath, has_within, is_within, is_within_any, open_file};

/// For all extras together.
const MAX_ENTRIES: usize = 2_000_000;
const MAX_BYTES: u64 = 16 << 30;

/// An extra as the host has it.
struct Listing {
    /// Each folder comes before what it holds.
    paths: Vec<TreePath>,
    /// Differs once any of them has changed.
    stamp: Digest,
    /// Whether it replaces files that something may have been built from.
    is_input: bool,
}

pub(super) struct Extras {
    root: PathBuf,
    all: BTreeMap<TreePath, Listing>,
    to_send: BTreeSet<TreePath>,
}

impl Extras {
    /// The packages that a preparation has installed stay as it left them.
    pub(super) fn read(
        workspace: &Workspace,
        host: &Snapshot,
        baseline: &Baseline,
    ) -> Result<Self> {
        let root = workspace.root().map(PathBuf::from).unwrap_or_default();
        let (mut all, mut entries, mut bytes) = (BTreeMap::new(), 0, 0_u64);
        let excluded = &baseline.excluded;
        let mut found = extras::find(workspace, host, excluded)?;
        if let Some(prepared) = &baseline.prepared {
            let is_prepared = |path: &TreePath| path.ancestors().any(|it| prepared.contains(it));
            found.retain(|path, kind| {
                matches!(kind, Kind::Plain | Kind::Instructions) || !is_prepared(path)
            });
            all.extend(prepared.iter().filter_map(|path| {
                let stamp = baseline.extras.get(path)?.clone()?;
                Some((path.clone(), Listing { paths: Vec::new(), stamp, is_input: false }))
            }));
        }
        for (extra, kind) in found {
            let (mut paths, mut states, mut left) = (Vec::new(), Vec::new(), vec![extra.clone()]);
            while let Some(path) = left.pop() {
                let Ok(meta) = root.join(path.as_path()).symlink_metadata() else { continue };
                let name = path.as_bytes();
                let is_asked_for =
                    || workspace.included.iter().any(|it| is_within(name, it.as_bytes()));
                if is_within_any(name, excluded)
                    || (!meta.is_dir() && is_secret(name) && !is_asked_for())
                {
                    continue;
                }
                (entries, bytes) = (entries + 1, bytes.saturating_add(meta.len()));
                if entries > MAX_ENTRIES || bytes > MAX_BYTES {
                    return Err(over_limit(&extra));
                }
                states.extend(name.iter().chain(b"\0"));
                // Package managers set the same mtime on every version, but cannot set ctime.
                states.extend([meta.ctime(), meta.ctime_nsec()].map(i64::to_le_bytes).concat());
                states.extend(meta.len().to_le_bytes());
                if meta.is_dir() {
                    left.extend(children(&root, name).into_iter().map(|(path, _)| path));
                }
                paths.push(path);
            }
            let is_input = matches!(kind, Kind::Plain) && baseline.extras.contains_key(&extra);
            all.insert(extra, Listing { paths, stamp: Digest::of(&states), is_input });
        }
        Ok(Self { root, all, to_send: BTreeSet::new() })
    }

    /// The baseline's record of a sandbox that has exactly these.
    pub(super) fn stamps(&self) -> BTreeMap<TreePath, Option<Digest>> {
        self.all.iter().map(|(path, it)| (path.clone(), Some(it.stamp.clone()))).collect()
    }

    /// Adds the removal of outdated extras to `files`, and marks them as unfinished in `baseline`.
    pub(super) fn plan(&mut self, baseline: &mut Baseline, inside: &Scan, files: &mut Merge) {
        // The agent's own work at such a path stays, and stays visible.
        let remains =
            |path: &[u8]| inside.entries.contains_key(path) && !files.deletions.contains(path);
        let is_taken =
            |it: &TreePath| it.ancestors().chain(inside.below(it.as_bytes())).any(remains);
        self.all.retain(|path, _| !is_taken(path) && !has_within(&baseline.files, path.as_bytes()));
        baseline.extras.retain(|path, _| !is_taken(path));

        let stamp = |path: &TreePath| self.all.get(path).map(|listing| &listing.stamp);
        let given = |path: &TreePath| baseline.extras.get(path)?.as_ref();
        let paths = baseline.extras.keys().chain(self.all.keys());
        let outdated = paths.filter(|path| stamp(path).is_none() || stamp(path) != given(path));
        for path in outdated.cloned().collect::<Vec<_>>() {
            if self.all.contains_key(&path) {
                self.to_send.insert(path.clone());
            }
            baseline.extras.insert(path.clone(), None);
            files.deletions.insert(path);
        }
    }

    /// Carries the plan out. Save `baseline` afterwards.
    pub(super) async fn send(self, lease: &Lease, baseline: &mut Baseline) -> Result<()> {
        baseline.extras = self.stamps();
        if self.to_send.is_empty() {
            return Ok(());
        }
        let (copied, place) = (self.to_send.clone(), lease.sandbox().workspace.clone());
        let feed = move |stdin: &mut dyn Write| self.write(stdin, place.as_bytes());
        let command = Command::shell(include_str!("copy_extras.sh"));
        exchange(lease, "copy the ignored files in", command, feed, |_| Ok(())).await?;
        baseline.watch_extras(lease, &copied).await
    }

    fn write(&self, out: &mut dyn Write, place: &[u8]) -> Result<()> {
        let mut archive = tar::Builder::new(out);
        let listings = self.to_send.iter().filter_map(|extra| self.all.get(extra));
        for (path, is_input) in listings.flat_map(|it| it.paths.iter().zip(repeat(it.is_input))) {
            match self.append(&mut archive, path, place, is_input) {
                // Caches come and go, and what the user cannot read their build does not need.
                Err(error) if matches!(error.kind(), NotFound | PermissionDenied) => {}
                other => other.on("send", path)?,
            }
        }
        archive.finish().on("send", &self.root)
    }

    fn append(
        &self,
        archive: &mut tar::Builder<impl Write>,
        path: &TreePath,
        place: &[u8],
        is_input: bool,
    ) -> io::Result<()> {
        let (full, root) = (self.root.join(path.as_path()), self.root.as_os_str().as_bytes());
        let meta = full.symlink_metadata()?;
        // A file that was moved or unpacked keeps its old time, and would cause no rebuild.
        let time = if is_input { meta.ctime() } else { meta.mtime() }.try_into().unwrap_or(0);
        let head = |kind, rights, size| header(kind, meta.mode() & 0o777 | rights, size, time);
        if meta.is_dir() {
            // The owner must be able to replace it later.
            let mut head = head(EntryType::Directory, 0o700, 0);
            return archive.append_data(&mut head, path, io::empty());
        } else if meta.is_symlink() {
            let Raw(target) = Raw::of(fs::read_link(&full)?);
            let moved = is_within(&target, root).then(|| [place, &target[root.len()..]].concat());
            return append_link(archive, path.as_path(), &moved.unwrap_or(target));
        } else if !meta.is_file() {
            return Ok(());
        }
        let file = open_file(rustix::fs::CWD, full.as_os_str())?;
        let mut head = head(EntryType::Regular, 0o400, meta.len());
        // Exactly as long as its header says, whatever happens to the file meanwhile.
        let mut content = file.chain(io::repeat(0)).take(meta.len());
        if !may_name_workspace(path.as_bytes(), meta.len()) {
            return archive.append_data(&mut head, path.as_path(), content);
        }
        let mut text = Vec::new();
        content.read_to_end(&mut text)?;
        if let Some(moved) = as_given(path.as_bytes(), &text, root, place) {
            text = moved;
            head.set_size(text.len() as u64);
            // Python trusts a .pyc while its source has the same size and time.
            head.set_mtime(time.saturating_sub(1));
        }
        archive.append_data(&mut head, path.as_path(), &text[..])
    }
}

fn over_limit(extra: &TreePath) -> Error {
    let message = format!(
        "with {extra}, the ignored files to copy in are over the limit of {MAX_ENTRIES} entries or \
         {} GiB; include less, move it out of the workspace, or leave the dependency folders out",
        MAX_BYTES >> 30
    );
    Error::invalid(message).with_remedy(Remedy::NoDependencies)
}
