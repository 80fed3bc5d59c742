//! File contents, stored under their SHA-256.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use rayon::prelude::*;

use super::pack::Pack;
use super::{Content, close, create, create_folder, remove};
use crate::Result;

/// Larger contents get a file of their own, which change sets and leases can share.
const MAX_PACKED: u64 = 256 << 10;

/// In a fork's folder, a link to its snapshot's. What the fork lacks is read from there.
pub(crate) const SNAPSHOT: &str = "snapshot";

/// A folder of contents.
#[derive(Clone, Debug, Default)]
pub(crate) struct Blobs(PathBuf, Arc<Mutex<Option<Pack>>>, Arc<OnceLock<Option<Self>>>);

impl Blobs {
    /// The contents that belong to the record in `folder`.
    pub(crate) fn of(folder: &Path) -> Self {
        Self(folder.join("blobs"), Arc::default(), Arc::default())
    }

    fn inherited(&self) -> Option<&Self> {
        let link = || Some(self.0.with_file_name(SNAPSHOT)).filter(|it| it.exists());
        self.2.get_or_init(|| link().map(|it| Self::of(&it))).as_ref()
    }

    /// The same, once their folder is there.
    pub(crate) fn create(folder: &Path) -> Result<Self> {
        let blobs = Self::of(folder);
        create_folder(blobs.folder()).map(|()| blobs)
    }

    pub(crate) fn folder(&self) -> &Path {
        &self.0
    }

    /// Where a content is, unless it is packed.
    pub(crate) fn path(&self, content: &Content) -> PathBuf {
        self.0.join(content.sha256.as_str())
    }

    pub(crate) fn contains(&self, content: &Content) -> bool {
        self.has_file(content)
            || self.packed(content).is_some()
            || self.inherited().is_some_and(|it| it.contains(content))
    }

    pub(crate) fn has_file(&self, content: &Content) -> bool {
        fs::metadata(self.path(content)).is_ok_and(|meta| meta.len() == content.size)
    }

    fn pack(&self, creates: bool) -> io::Result<MappedMutexGuard<'_, Pack>> {
        let (mut pack, path) = (self.1.lock(), || self.0.with_file_name("pack"));
        if pack.is_none() && (creates || path().exists()) {
            *pack = Some(Pack::open(&path())?);
        }
        MutexGuard::try_map(pack, Option::as_mut).map_err(|_| io::ErrorKind::NotFound.into())
    }

    fn packed(&self, content: &Content) -> Option<Vec<u8>> {
        (content.size <= MAX_PACKED).then(|| self.pack(false).ok()?.get(content))?
    }

    /// As [`put`](Self::put), for the many files of a workspace.
    pub(crate) fn put_packed(&self, mut from: impl Read) -> io::Result<Content> {
        let (start, is_all) = read_start(&mut from)?;
        if is_all { self.pack(true)?.put(&start) } else { self.put(start.chain(from)) }
    }

    pub(crate) fn open(&self, content: &Content) -> io::Result<Box<dyn Read>> {
        Ok(match (self.packed(content), self.inherited()) {
            (Some(bytes), _) => Box::new(io::Cursor::new(bytes)),
            (None, Some(snapshot)) if !self.has_file(content) => snapshot.open(content)?,
            (None, _) => Box::new(File::open(self.path(content))?),
        })
    }

    pub(crate) fn put(&self, mut from: impl Read) -> io::Result<Content> {
        let (start, is_all) = read_start(&mut from)?;
        // A new small file is spared the rename. If a kill cuts it short, its size tells.
        if let Some(content) = is_all.then(|| Content::of(&start))
            && let Ok(mut file) = create(&self.path(&content))
        {
            return file.write_all(&start).and_then(|()| close(file)).map(|()| content);
        }
        let mut file = tempfile::NamedTempFile::new_in(&self.0)?;
        let content = Content::copy(start.chain(from), &mut file)?;
        close(file.persist(self.path(&content))?).map(|()| content)
    }

    /// Takes a content over from `other`, sharing the file where the file system can.
    pub(crate) fn adopt(&self, other: &Self, content: &Content) -> io::Result<()> {
        let link = || fs::hard_link(other.path(content), self.path(content)).is_ok();
        if self.has_file(content) || (other.has_file(content) && link()) {
            return Ok(());
        }
        let from = other.contains(content).then(|| other.open(content));
        self.put(from.ok_or(io::ErrorKind::NotFound)??).map(drop)
    }

    /// Writes a content out, and fails at the end if it is not what was stored.
    pub(crate) fn read(&self, content: &Content, to: impl Write) -> io::Result<()> {
        if Content::copy(self.open(content)?, to)? == *content {
            return Ok(());
        }
        let message = format!("{} is damaged", self.path(content).display());
        Err(io::Error::new(io::ErrorKind::InvalidData, message))
    }

    pub(crate) fn bytes(&self, content: &Content) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.read(content, &mut bytes).map(|()| bytes)
    }

    /// Removes every other file. What cannot be removed only wastes space.
    pub(crate) fn retain<'a>(&self, keep: impl Iterator<Item = &'a Content>) {
        let keep: HashSet<_> = keep.map(|content| OsStr::new(content.sha256.as_str())).collect();
        let is_kept = |file: &PathBuf| file.file_name().is_some_and(|name| keep.contains(name));
        self.files().filter(|file| !is_kept(file)).for_each(|file| _ = fs::remove_file(file));
    }

    fn files(&self) -> impl Iterator<Item = PathBuf> + use<> {
        fs::read_dir(&self.0).into_iter().flatten().flatten().map(|entry| entry.path())
    }
}

/// The pool stores each content once across runs and leases: their files of one name are hard links
/// to one file, which the pool also links to so that it can be found. No record depends on the pool.
impl Blobs {
    /// Gives up the files of `blobs` that the pool has, and adds the others to it. Where that
    /// fails, as on a file system with no hard links, a content is only stored again.
    pub(crate) fn share(&self, blobs: &Blobs) {
        let _ = create_folder(&self.0);
        blobs.files().par_bridge().filter(|own| is_unshared(own)).for_each(|own| {
            let (pooled, spare) = (self.twin(&own), own.with_extension("link"));
            let add = || fs::hard_link(&own, &pooled);
            let _ = add().or_else(|_| {
                // A copy that was damaged meanwhile must not replace a good one.
                let found = File::open(&pooled).and_then(|file| Content::copy(file, io::sink()));
                if found.is_ok_and(|found| own.ends_with(found.sha256.as_str())) {
                    fs::hard_link(&pooled, &spare).and_then(|()| fs::rename(&spare, &own))
                } else {
                    fs::remove_file(&pooled).and_then(|()| add())
                }
            });
        });
    }

    /// Removes a run's or a lease's folder, with the contents that no other has.
    pub(crate) fn discard(&self, folder: &Path) -> Result<()> {
        let pooled: Vec<_> = Self::of(folder).files().map(|own| self.twin(&own)).collect();
        let removed = remove(folder);
        pooled.iter().filter(|it| is_unshared(it)).for_each(|it| _ = fs::remove_file(it));
        removed
    }

    pub(crate) fn tidy(&self) {
        self.files().filter(|it| is_unshared(it)).for_each(|it| _ = fs::remove_file(it));
    }

    fn twin(&self, own: &Path) -> PathBuf {
        self.0.join(own.file_name().unwrap_or_default())
    }
}

/// As much as a small content has, and whether that is all.
fn read_start(from: impl Read) -> io::Result<(Vec<u8>, bool)> {
    let mut start = Vec::with_capacity(8 << 10);
    from.take(MAX_PACKED + 1).read_to_end(&mut start).map(|size| (start, size as u64 <= MAX_PACKED))
}

fn is_unshared(file: &Path) -> bool {
    file.metadata().is_ok_and(|it| it.nlink() == 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_that_was_cut_short_is_never_passed_on_and_is_written_again() {
        let folder = tempfile::tempdir().unwrap();
        let [own, other, pool] =
            ["own", "other", "pool"].map(|it| Blobs::create(&folder.path().join(it)).unwrap());
        let content = own.put(&b"whole"[..]).unwrap();
        fs::write(own.path(&content), "who").unwrap();
        pool.share(&own);
        for from in [&own, &pool] {
            assert!(!from.contains(&content) && other.adopt(from, &content).is_err());
        }
        assert_eq!(own.put(&b"whole"[..]).unwrap(), content);
        pool.share(&own);
        other.adopt(&pool, &content).unwrap();
        assert_eq!(other.bytes(&content).unwrap(), b"whole");
        assert_eq!(other.path(&content).metadata().unwrap().nlink(), 3);
    }
}
