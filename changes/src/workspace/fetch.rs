//! Takes files out of a sandbox as a tar archive. Nothing is extracted by name: an entry must be
//! one that we asked for, and only its bytes and its executable bit are kept.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, BufRead, Read};

use sandlease_sandbox_core::{Command, Lease};
use tar::EntryType;

use super::exchange::{bytes, exchange, garbled};
use crate::error::{Context, Error, ErrorKind, Result};
use crate::set::{Blobs, Entry, SkipReason, TreePath, is_executable, name_list, shown};

const SCRIPT: &str = include_str!("fetch.sh");
const MAX_LONG_NAME: u64 = 8192;

/// An answer for every path that was asked for.
pub(super) type Fetched = BTreeMap<TreePath, Result<Entry, SkipReason>>;

pub(super) async fn fetch(
    lease: &Lease,
    paths: BTreeSet<TreePath>,
    blobs: Blobs,
    max_bytes: u64,
) -> Result<Fetched> {
    if paths.is_empty() {
        return Ok(Fetched::new());
    }
    let names = bytes(name_list(&paths));
    let read = move |stdout: &mut dyn BufRead| read_archive(stdout, paths, &blobs, max_bytes);
    exchange(lease, "export the changed files", Command::shell(SCRIPT), names, read).await
}

fn read_archive(
    input: impl Read,
    mut wanted: BTreeSet<TreePath>,
    blobs: &Blobs,
    mut bytes_left: u64,
) -> Result<Fetched> {
    let damaged = |error: io::Error| garbled(format_args!("a damaged archive ({error})"));
    let (mut fetched, mut long_name) = (Fetched::new(), None);
    let mut archive = tar::Archive::new(input);
    // Raw, because the `tar` crate would hold a long name of any size in memory.
    for entry in archive.entries().map_err(damaged)?.raw(true) {
        let mut entry = entry.map_err(damaged)?;
        let (kind, size) = (entry.header().entry_type(), entry.size());
        if matches!(kind, EntryType::GNULongName | EntryType::GNULongLink) && size <= MAX_LONG_NAME
        {
            let mut name = Vec::new();
            entry.read_to_end(&mut name).map_err(damaged)?;
            name.pop_if(|last| *last == 0);
            long_name = (kind == EntryType::GNULongName).then_some(name).or(long_name);
            continue;
        }
        let name = long_name.take().unwrap_or_else(|| entry.header().path_bytes().into_owned());
        let path = name.strip_prefix(b"./").map(|path| path.strip_suffix(b"/").unwrap_or(path));
        let path = path.and_then(|path| wanted.take(path));
        let path = path.ok_or_else(|| garbled(format_args!("{} unasked", shown(&name))))?;
        bytes_left = bytes_left.checked_sub(size).ok_or_else(|| {
            let message =
                format!("{path} grew past the limit for a change set; stop what writes it");
            Error::new(ErrorKind::TooLarge, message)
        })?;
        if kind != EntryType::Regular {
            fetched.insert(path, Err(SkipReason::SpecialFile));
            continue;
        }
        let executable = is_executable(entry.header().mode().map_err(damaged)?);
        let content = blobs.put(&mut entry).on("write in", blobs.folder())?;
        if content.size != size {
            return Err(garbled(format_args!("only a part of {path}")));
        }
        fetched.insert(path, Ok(Entry::File { content, executable }));
    }
    fetched.extend(wanted.into_iter().map(|path| (path, Err(SkipReason::Unreadable))));
    Ok(fetched)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Reads an archive of one entry, where `a` was asked for and 100 bytes are allowed.
    fn read(name: &str, kind: EntryType, size: u64, data: &[u8]) -> Result<Fetched> {
        let mut header = tar::Header::new_gnu();
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.set_entry_type(kind);
        header.set_mode(0o4755);
        header.set_size(size);
        header.set_cksum();
        let archive = [header.as_bytes(), data].concat();
        let folder = tempfile::tempdir().unwrap();
        let blobs = Blobs::of(folder.path());
        std::fs::create_dir(blobs.folder()).unwrap();
        read_archive(&archive[..], [TreePath::new(b"a").unwrap()].into(), &blobs, 100)
    }

    #[test]
    fn an_entry_that_was_not_asked_for_fails_the_archive() {
        for name in ["/a", "../a", "./../a", "./b", "./.git/config"] {
            let error = read(name, EntryType::Regular, 0, b"").unwrap_err();
            assert!(error.to_string().contains(&format!("{name} unasked")), "{error}");
        }
    }

    #[test]
    fn only_plain_files_are_taken() {
        use EntryType::{Block, Char, Directory, Fifo, Link, Symlink};
        for kind in [Link, Symlink, Char, Block, Fifo, Directory] {
            let fetched = read("./a", kind, 0, b"").unwrap();
            assert_eq!(fetched[&b"a"[..]], Err(SkipReason::SpecialFile), "{kind:?}");
        }
        assert!(read("./a", EntryType::Regular, 1, &[0; 512]).unwrap()[&b"a"[..]].is_ok());
    }

    #[test]
    fn sizes_are_bounded_and_checked() {
        let kind = |entry, size, data| read("./a", entry, size, data).unwrap_err().kind();
        assert_eq!(kind(EntryType::Regular, 101, b""), ErrorKind::TooLarge);
        assert_eq!(kind(EntryType::GNULongName, 1 << 40, b""), ErrorKind::TooLarge);
        assert_eq!(kind(EntryType::Regular, 100, b"cut"), ErrorKind::Sandbox);
    }
}
