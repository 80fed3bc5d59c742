//! File contents, stored under their SHA-256.

use std::collections::HashSet;
use std::fmt::Write as _;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};

/// A SHA-256 in lower-case hex, so always safe as a file name.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct Digest(String);

impl Digest {
    pub(crate) fn of(bytes: &[u8]) -> Self {
        Self::from_hash(&Sha256::digest(bytes))
    }

    fn from_hash(hash: &[u8]) -> Self {
        Self(hash.iter().fold(String::with_capacity(64), |mut hex, byte| {
            let _ = write!(hex, "{byte:02x}");
            hex
        }))
    }

    pub(crate) fn as_str(&self) -> &str {
        &self.0
    }
}

impl TryFrom<String> for Digest {
    type Error = &'static str;

    fn try_from(hex: String) -> Result<Self, Self::Error> {
        if hex.len() == 64 && is_hex(&hex) { Ok(Self(hex)) } else { Err("not a SHA-256") }
    }
}

pub(crate) fn is_hex(text: &str) -> bool {
    text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

/// Names the content of a file.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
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
                Ok(0) => return Ok(Self { sha256: Digest::from_hash(&hasher.finalize()), size }),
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
pub(crate) struct Blobs(PathBuf);

impl Blobs {
    /// The contents that belong to the record in `folder`.
    pub(crate) fn of(folder: &Path) -> Self {
        Self(folder.join("blobs"))
    }

    pub(crate) fn folder(&self) -> &Path {
        &self.0
    }

    pub(crate) fn path(&self, content: &Content) -> PathBuf {
        self.0.join(content.sha256.as_str())
    }

    pub(crate) fn contains(&self, content: &Content) -> bool {
        fs::metadata(self.path(content)).is_ok_and(|meta| meta.len() == content.size)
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
        if !self.contains(content) && fs::hard_link(&from, &to).is_err() {
            fs::copy(&from, &to)?;
        }
        Ok(())
    }

    /// Writes a content out, and fails at the end if it is not what was stored.
    pub(crate) fn read(&self, content: &Content, to: impl Write) -> io::Result<()> {
        if Content::copy(File::open(self.path(content))?, to)? == *content {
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
