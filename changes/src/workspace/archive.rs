//! Writes the tar archives that go into a sandbox.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::path::Path;
use std::time::SystemTime;

use sandlease_sandbox_core::{Command, Lease};
use tar::{EntryType, Header};

use super::Merge;
use super::exchange::exchange;
use crate::error::{Context, Result};
use crate::set::{Blobs, Entry, TreePath, name_list};

impl Merge {
    /// Writes and deletes files in the sandbox, and leaves its repository alone.
    pub(super) async fn send(self, lease: &Lease, doing: &str, blobs: Blobs) -> Result<()> {
        // An image keeps whole seconds, and Cargo takes any other time for a change.
        let now = SystemTime::UNIX_EPOCH.elapsed().ok().filter(|_| lease.record().is_snapshot());
        let command =
            Command::shell(include_str!("copy_in.sh")).args(now.is_none().then_some("--touch"));
        let time = now.unwrap_or_default().as_secs();
        let feed = move |to: &mut dyn Write| self.write(to, &blobs, time).on("send", "the files");
        exchange(lease, doing, command, feed, |_| Ok(())).await
    }

    /// The input of `copy_in.sh`.
    fn write(self, out: &mut dyn Write, blobs: &Blobs, time: u64) -> io::Result<()> {
        let Self { deletions, writes, folders, is_first } = &self;
        // A path to be written may be a folder of ignored files, which tar would not replace.
        let replaced = writes.iter().filter(|_| !is_first).map(|(path, _)| path);
        let emptied: BTreeSet<_> = deletions.iter().flat_map(TreePath::parents).collect();
        for list in [name_list(deletions.iter().chain(replaced)), name_list(emptied.iter().rev())] {
            writeln!(out, "{}", list.len())?;
            out.write_all(&list)?;
        }

        let mut archive = tar::Builder::new(out);
        for path in folders {
            let mut header = header(EntryType::Directory, 0o755, 0, time);
            archive.append_data(&mut header, path, io::empty())?;
        }
        for (path, entry) in writes {
            match entry {
                Entry::File { content, executable } => {
                    let mode = if *executable { 0o755 } else { 0o644 };
                    let mut header = header(EntryType::Regular, mode, content.size, time);
                    archive.append_data(&mut header, path, blobs.open(content)?)?;
                }
                Entry::Symlink { target } => append_link(&mut archive, path.as_path(), &target.0)?,
            }
        }
        archive.finish()
    }
}

pub(super) fn header(kind: EntryType, mode: u32, size: u64, time: u64) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(mode);
    header.set_size(size);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(time);
    header
}

/// The `tar` crate would tidy a target such as `a//b`, which would then come back as a change.
pub(super) fn append_link(
    archive: &mut tar::Builder<impl Write>,
    path: &Path,
    target: &[u8],
) -> io::Result<()> {
    let mut link = header(EntryType::Symlink, 0o777, 0, 0);
    if link.set_link_name_literal(target).is_err() {
        let mut long = header(EntryType::GNULongLink, 0o644, target.len() as u64 + 1, 0);
        archive.append_data(&mut long, "@LongLink", &[target, b"\0"].concat()[..])?;
    }
    archive.append_data(&mut link, path, io::empty())
}
