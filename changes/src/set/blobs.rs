//! File contents, stored under their SHA-256.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};

use super::pack::Pack;

/// Larger contents get a file of their own, which change sets and leases can share.
const MAX_PACKED: u64 = 256 << 10;

/// A SHA-256 in lower-case hex, so always safe as a file name.
#[derive(Clone, PartialEq, Eq, Hash, Deserialize)]
#[serde(try_from = "&str")]
pub(crate) struct Digest([u8; 64]);

impl Digest {
    pub(crate) fn of(bytes: &[u8]) -> Self {
        Self::from_hash(Sha256::digest(bytes).into())
    }

    fn from_hash(hash: [u8; 32]) -> Self {
        let digit = |at: usize| hash[at / 2] >> (4 - at % 2 * 4) & 15;
        Self(std::array::from_fn(|at| b"0123456789abcdef"[usize::from(digit(at))]))
    }

    pub(crate) fn parse(hex: &[u8]) -> Option<Self> {
        hex.try_into().ok().filter(|_| is_hex(hex)).map(Self)
    }

    pub(crate) fn as_str(&self) -> &str {
        str::from_utf8(&self.0).unwrap_or_default()
    }
}

impl TryFrom<&str> for Digest {
    type Error = &'static str;

    fn try_from(hex: &str) -> Result<Self, Self::Error> {
        Self::parse(hex.as_bytes()).ok_or("not a SHA-256")
    }
}

impl Serialize for Digest {
    fn serialize<S: serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_str(self.as_str())
    }
}

impl std::fmt::Debug for Digest {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.as_str())
    }
}

pub(crate) fn is_hex(text: &[u8]) -> bool {
    // Without a branch, which random digits would mispredict.
    text.iter().fold(true, |all, byte| all & matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

/// Names the content of a file.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Content {
    pub(crate) sha256: Digest,
    pub(crate) size: u64,
}

impl Content {
    /// Copies `from` to `to`, and names what went through.
    pub(crate) fn copy(mut from: impl Read, mut to: impl Write) -> io::Result<Self> {
        let (mut hasher, mut size, mut buffer) = (Sha256::new(), 0, [0; 32 * 1024]);
        loop {
            let read = match from.read(&mut buffer) {
                Ok(0) => {
                    return Ok(Self { sha256: Digest::from_hash(hasher.finalize().into()), size });
                }
                Ok(read) => read,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                Err(error) => return Err(error),
            };
            hasher.update(&buffer[..read]);
            to.write_all(&buffer[..read])?;
            size += read as u64;
        }
    }
}

/// A folder of contents.
#[derive(Clone, Debug)]
pub(crate) struct Blobs(PathBuf, Arc<Mutex<Option<Pack>>>);

impl Blobs {
    /// The contents that belong to the record in `folder`.
    pub(crate) fn of(folder: &Path) -> Self {
        Self(folder.join("blobs"), Arc::default())
    }

    pub(crate) fn folder(&self) -> &Path {
        &self.0
    }

    /// Where a content is, unless it is packed.
    pub(crate) fn path(&self, content: &Content) -> PathBuf {
        self.0.join(content.sha256.as_str())
    }

    pub(crate) fn contains(&self, content: &Content) -> bool {
        self.has_file(content) || self.packed(content).is_some()
    }

    fn has_file(&self, content: &Content) -> bool {
        fs::metadata(self.path(content)).is_ok_and(|meta| meta.len() == content.size)
    }

    fn in_pack<T>(
        &self,
        creates: bool,
        work: impl FnOnce(&mut Pack) -> io::Result<T>,
    ) -> io::Result<T> {
        match &mut *self.1.lock().unwrap_or_else(PoisonError::into_inner) {
            Some(pack) => work(pack),
            closed => match self.0.with_file_name("pack") {
                path if creates || path.exists() => work(closed.insert(Pack::open(&path)?)),
                _ => Err(io::ErrorKind::NotFound.into()),
            },
        }
    }

    fn packed(&self, content: &Content) -> Option<Vec<u8>> {
        let is_small = content.size <= MAX_PACKED;
        is_small.then(|| self.in_pack(false, |pack| Ok(pack.get(content))).ok()?).flatten()
    }

    /// As [`put`](Self::put), for the many files of a workspace. `size` is what `from` should have.
    pub(crate) fn put_packed(&self, mut from: impl Read, size: u64) -> io::Result<Content> {
        let mut start = Vec::with_capacity(size.min(MAX_PACKED) as usize + 1);
        if (&mut from).take(MAX_PACKED + 1).read_to_end(&mut start)? as u64 <= MAX_PACKED {
            return self.in_pack(true, |pack| pack.put(&start));
        }
        self.put(start.chain(from))
    }

    pub(crate) fn open(&self, content: &Content) -> io::Result<Box<dyn Read>> {
        Ok(match self.packed(content) {
            Some(bytes) => Box::new(io::Cursor::new(bytes)),
            None => Box::new(File::open(self.path(content))?),
        })
    }

    pub(crate) fn put(&self, from: impl Read) -> io::Result<Content> {
        let mut file = tempfile::NamedTempFile::new_in(&self.0)?;
        let content = Content::copy(from, &mut file)?;
        file.persist(self.path(&content))?;
        Ok(content)
    }

    /// Takes a content over from `other`, sharing the file where the file system can.
    pub(crate) fn adopt(&self, other: &Self, content: &Content) -> io::Result<()> {
        let (from, to) = (other.path(content), self.path(content));
        if !self.has_file(content) && fs::hard_link(&from, &to).is_err() {
            self.put(other.open(content)?)?;
        }
        Ok(())
    }

    /// Writes a content out, and fails at the end if it is not what was stored.
    pub(crate) fn read(&self, content: &Content, to: impl Write) -> io::Result<()> {
        if Content::copy(self.open(content)?, to)? == *content {
            return Ok(());
        }
        let message = format!("{} is damaged", self.path(content).display());
        Err(io::Error::new(io::ErrorKind::InvalidData, message))
    }

    /// Removes every other file. What cannot be removed only wastes space.
    pub(crate) fn retain<'a>(&self, keep: impl Iterator<Item = &'a Content>) {
        let keep: HashSet<&str> = keep.map(|content| content.sha256.as_str()).collect();
        for entry in fs::read_dir(&self.0).into_iter().flatten().flatten() {
            if !entry.file_name().to_str().is_some_and(|name| keep.contains(name)) {
                let _ = fs::remove_file(entry.path());
            }
        }
    }
}
