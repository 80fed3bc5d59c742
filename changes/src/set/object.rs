//! What git makes of an entry: its id and its mode.

use std::io::{self, Write};

use sha2::Digest;

use super::blobs::Blobs;
use super::format::Entry;

/// How a repository names its objects.
#[derive(Clone, Copy)]
pub(crate) enum Hash {
    Sha1,
    Sha256,
}

impl Hash {
    pub(super) fn null(self) -> String {
        "0".repeat(if matches!(self, Self::Sha1) { 40 } else { 64 })
    }

    /// The id of the blob with exactly these bytes.
    pub(super) fn of(self, entry: &Entry, blobs: &Blobs) -> io::Result<String> {
        fn hex<D: Digest>(entry: &Entry, blobs: &Blobs) -> io::Result<String> {
            let mut digest = D::new();
            match entry {
                Entry::File { content, .. } => {
                    digest.update(format!("blob {}\0", content.size));
                    blobs.read(content, Tap(|bytes: &[u8]| digest.update(bytes)))?;
                }
                Entry::Symlink { target } => {
                    digest.update(format!("blob {}\0", target.0.len()));
                    digest.update(&target.0);
                }
            }
            Ok(digest.finalize().iter().map(|byte| format!("{byte:02x}")).collect())
        }
        match self {
            Self::Sha1 => hex::<sha1::Sha1>(entry, blobs),
            Self::Sha256 => hex::<sha2::Sha256>(entry, blobs),
        }
    }
}

/// Shows a function all that is written.
pub(super) struct Tap<F>(pub(super) F);

impl<F: FnMut(&[u8])> Write for Tap<F> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub(super) fn mode(entry: &Entry) -> &'static str {
    match entry {
        Entry::File { executable: false, .. } => "100644",
        Entry::File { executable: true, .. } => "100755",
        Entry::Symlink { .. } => "120000",
    }
}
