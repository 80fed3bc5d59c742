//! Locks that the kernel frees when their holder dies.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use sha2::{Digest, Sha256};

/// A younger file may be about to be locked, and a glance at it would make its key seem busy.
const STALE_AFTER: Duration = Duration::from_secs(3600);

/// Removes its file while it still holds it, so that the folder does not grow.
#[derive(Debug)]
pub(super) struct FileLock {
    file: File,
    path: PathBuf,
}

impl FileLock {
    pub(super) fn try_new(folder: &Path, name: &str) -> io::Result<Option<Self>> {
        Self::try_path(folder.join(hex::encode(&Sha256::digest(name)[..16])))
    }

    fn try_path(path: PathBuf) -> io::Result<Option<Self>> {
        loop {
            let file = File::options().create(true).truncate(false).write(true).open(&path)?;
            match file.try_lock() {
                Ok(()) if is_at(&file, &path)? => return Ok(Some(Self { file, path })),
                // The last holder removed this file between our open and our lock.
                Ok(()) => {}
                Err(TryLockError::WouldBlock) => return Ok(None),
                Err(TryLockError::Error(error)) => return Err(error),
            }
        }
    }

    pub(super) fn remove_stale(folder: &Path) -> io::Result<()> {
        for entry in fs::read_dir(folder)?.flatten() {
            let modified = entry.metadata().and_then(|metadata| metadata.modified());
            if modified.is_ok_and(|time| time.elapsed().is_ok_and(|age| age > STALE_AFTER)) {
                drop(Self::try_path(entry.path()));
            }
        }
        Ok(())
    }
}

impl Drop for FileLock {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
        // Closing is not enough: a child that another thread just forked shares the lock.
        let _ = self.file.unlock();
    }
}

pub(super) fn is_at(file: &File, path: &Path) -> io::Result<bool> {
    match fs::metadata(path) {
        Ok(named) => Ok(named.ino() == file.metadata()?.ino()),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
        Err(error) => Err(error),
    }
}
