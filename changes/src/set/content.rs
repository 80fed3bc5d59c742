//! The names of file contents.

use std::io::{self, BufReader, Read, Write};

use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};

/// A SHA-256 in lower-case hex, so always safe as a file name.
#[derive(Clone, derive_more::Debug, PartialEq, Eq, Hash, Deserialize)]
#[debug("{}", self.as_str())]
#[serde(try_from = "&str")]
pub(crate) struct Digest([u8; 64]);

impl Digest {
    pub(crate) fn of(bytes: &[u8]) -> Self {
        Self::from_hash(Sha256::digest(bytes).into())
    }

    pub(super) fn from_hash(hash: [u8; 32]) -> Self {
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
    pub(crate) fn of(bytes: &[u8]) -> Self {
        Self { sha256: Digest::of(bytes), size: bytes.len() as u64 }
    }

    /// Copies `from` to `to`, and names what went through.
    pub(crate) fn copy(from: impl Read, mut to: impl Write) -> io::Result<Self> {
        let mut hasher = Sha256::new();
        let mut both = Sink(|bytes: &[u8]| to.write_all(bytes).map(|()| hasher.update(bytes)));
        let size = io::copy(&mut BufReader::with_capacity(32 << 10, from), &mut both)?;
        Ok(Self { sha256: Digest::from_hash(hasher.finalize().into()), size })
    }
}

/// Hands a function all that is written.
pub(crate) struct Sink<F>(pub(crate) F);

impl<F: FnMut(&[u8]) -> io::Result<()>> Write for Sink<F> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0(bytes).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
