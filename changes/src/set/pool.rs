//! Stores each content once across runs and leases: their files of one name are hard links to one
//! file, which the pool also links to so that it can be found. No record depends on the pool.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::blobs::Blobs;
use super::content::Content;
use super::format;

pub(crate) struct Pool(pub(crate) Blobs);

fn files(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

impl Pool {
    /// Gives up the files of `blobs` that the pool has, and adds the others to it. Where that
    /// fails, as on a file system with no hard links, a content is only stored again.
    pub(crate) fn share(&self, blobs: &Blobs) {
        for own in files(blobs.folder()).filter(|it| it.metadata().is_ok_and(|it| it.nlink() == 1))
        {
            let (pooled, spare) = (self.twin(&own), own.with_extension("link"));
            // A copy that was damaged meanwhile must not replace a good one.
            let found = File::open(&pooled).and_then(|file| Content::copy(file, io::sink()));
            let _ = if found.is_ok_and(|found| own.ends_with(found.sha256.as_str())) {
                fs::hard_link(&pooled, &spare).and_then(|()| fs::rename(&spare, &own))
            } else {
                let _ = (format::create_folder(self.0.folder()), fs::remove_file(&pooled));
                fs::hard_link(&own, &pooled)
            };
        }
    }

    /// Calls `remove`, and then frees the contents that only `blobs` had.
    pub(crate) fn release<T>(&self, blobs: &Blobs, remove: impl FnOnce() -> T) -> T {
        let pooled: Vec<_> = files(blobs.folder()).map(|own| self.twin(&own)).collect();
        let removed = remove();
        pooled.into_iter().for_each(remove_if_unused);
        removed
    }

    pub(crate) fn tidy(&self) {
        files(self.0.folder()).for_each(remove_if_unused);
    }

    fn twin(&self, own: &Path) -> PathBuf {
        self.0.folder().join(own.file_name().unwrap_or_default())
    }
}

fn remove_if_unused(pooled: PathBuf) {
    if pooled.metadata().is_ok_and(|it| it.nlink() == 1) {
        let _ = fs::remove_file(pooled);
    }
}
