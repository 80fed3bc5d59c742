//! Copies a workspace into a sandbox: one command, after a scan if it may hold files already.
//! Its extras follow.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Seek, Write};
use std::path::{Path, PathBuf};

use sandlease_sandbox_core::{Command, Lease};
use tar::{EntryType, Header};

use super::baseline::Baseline;
use super::checkpoint::{agents_scan, settled};
use super::copy_extras::Extras;
use super::exchange::exchange;
use super::history::Update;
use super::merge::{Merge, merge};
use super::scan::{Ask, Scan, name_list};
use super::snapshot::Snapshot;
use super::{Workspace, blocking, is_repository};
use crate::changes::ChangeStore;
use crate::changes::blobs::Blobs;
use crate::changes::format::{self, Entry};
use crate::changes::path::TreePath;
use crate::error::{Context, Error, ErrorKind, Result};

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
    let workspace = workspace.clone();
    let (mut copy, host, mut extras, is_git) = blocking(move || {
        let is_git = is_repository(&copy.root);
        let host = copy.read_host(&own_store, &id, is_git)?;
        let extras = Extras::read(&workspace, &host, &copy.baseline.excluded)?;
        Ok((copy, host, extras, is_git))
    })
    .await?;

    let mut inside = Scan::default();
    if may_hold_files {
        let known = copy.baseline.unsettled.iter().chain(host.files.keys()).chain(&host.folders);
        let ask = if is_git { Ask::Refs } else { Ask::Nothing };
        let known = known.cloned().collect();
        // A sandbox with too many files for a change set must still be usable, to delete them.
        let limits = store.limits().with_entries(store.limits().entries.saturating_mul(20));
        inside = agents_scan(lease, &mut copy.baseline, known, ask, limits).await?;
        if was_empty && !inside.entries.is_empty() {
            return Err(another_workspace(lease.id(), "an empty workspace, with files added"));
        }
    }

    let (own_store, id) = (store.clone(), lease.id().to_owned());
    let (copy, payload, extras) = blocking(move || {
        let given = copy.baseline.git.take().unwrap_or_default();
        let scratch = own_store.scratch(&id)?;
        let plan = || Update::plan(&copy.root, &given, inside.repository.as_ref(), scratch.path());
        let git = is_git.then(plan).transpose()?;
        copy.baseline.git = git.as_ref().map(|git| git.during.clone());
        let mut files = merge(&mut copy.baseline, &host, &inside);
        extras.plan(&mut copy.baseline, &inside, &mut files);
        let (blobs, sparse) = (copy.blobs.clone(), host.sparse);
        Ok((copy, Payload { files, git, sparse, blobs, clears_way: may_hold_files }, extras))
    })
    .await?;

    // Saved first with its paths unsettled, so that a copy that breaks off is never taken for work.
    let mut baseline = copy.baseline.save(store, lease).await?;
    baseline.unsettled.clear();
    baseline.git = payload.git.as_ref().map(|git| git.after.clone());
    let command = payload.command();
    let feed = move |stdin: &mut dyn Write| payload.write(stdin).on("send", &copy.root);
    exchange(lease, "copy the workspace in", command, feed, |_| Ok(())).await?;
    baseline.extras = extras.send(lease).await?;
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
    let payload = Payload { files, git: None, sparse: Vec::new(), blobs, clears_way: true };
    let command = payload.command();
    let feed = move |stdin: &mut dyn Write| payload.write(stdin).on("write to", "the sandbox");
    exchange(lease, "put the agent's files back", command, feed, |_| Ok(())).await
}

fn another_workspace(lease_id: &str, held: &str) -> Error {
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
    fn read_host(&mut self, store: &ChangeStore, lease_id: &str, is_git: bool) -> Result<Snapshot> {
        let Self { root, blobs, baseline } = self;
        if let Some(given) = baseline.git.as_ref().filter(|_| is_git)
            && given.is_foreign_to(root)?
        {
            let held = format!("the repository that was earlier at {}", root.display());
            return Err(another_workspace(lease_id, &held));
        }
        baseline.excluded = store.excluded_below(root)?;
        format::create_folder(blobs.folder())?;
        let host = Snapshot::take(root, &baseline.excluded, blobs, baseline.root.is_some())?;
        baseline.root = Some(root.as_path().into());
        baseline.outer_rules.clone_from(&host.outer_rules);
        Ok(host)
    }
}

/// The arguments and input of `copy_in.sh`.
struct Payload {
    files: Merge,
    git: Option<Update>,
    sparse: Vec<TreePath>,
    blobs: Blobs,
    /// Whether a path to be written may be a folder of ignored files, which tar would not replace.
    clears_way: bool,
}

impl Payload {
    fn command(&self) -> Command {
        let command = Command::shell(include_str!("copy_in.sh"));
        let Some(git) = &self.git else { return command.arg("plain") };
        let head = git.new_head.as_ref();
        let branch = head.and_then(|head| head.branch.as_ref());
        command
            .arg(if git.start_over { "new" } else { "keep" })
            .arg(&git.object_format)
            .arg(branch.map_or(OsStr::new(""), |branch| branch.as_path().as_os_str()))
            .arg(head.and_then(|head| head.id.as_ref()).map_or("", |id| id.as_str()))
    }

    fn write(mut self, out: &mut dyn Write) -> io::Result<()> {
        let Merge { deletions, writes, folders } = &self.files;
        let replaced = writes.iter().filter(|_| self.clears_way).map(|(path, _)| path);
        part(out, &name_list(deletions.iter().chain(replaced)))?;
        let emptied: BTreeSet<_> = deletions.iter().flat_map(TreePath::parents).collect();
        part(out, &name_list(emptied.iter().rev()))?;

        if let Some(git) = &mut self.git {
            part(out, git.shallow.as_bytes())?;
            writeln!(out, "{}", git.pack.metadata()?.len())?;
            git.pack.rewind()?;
            io::copy(&mut git.pack, out)?;
            part(out, &git.deletions)?;
            part(out, &git.updates)?;
            part(out, &name_list(&self.sparse))?;
        }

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
                    let file = File::open(self.blobs.path(content))?;
                    archive.append_data(&mut header, path.as_path(), file)?;
                }
                Entry::Symlink { target } => append_link(&mut archive, path.as_path(), &target.0)?,
            }
        }
        archive.finish()
    }
}

fn part(out: &mut dyn Write, bytes: &[u8]) -> io::Result<()> {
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
