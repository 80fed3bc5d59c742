//! What a listing says of one path.

use serde::{Deserialize, Serialize};

use crate::set::content::{Content, Digest};
use crate::set::format::{Entry, SkipReason};
use crate::set::path::Raw;

/// What stands at a path in the sandbox.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Seen {
    /// Files are hashed only where that matters.
    File {
        size: u64,
        executable: bool,
        sha256: Option<Digest>,
    },
    Symlink(Raw),
    Unfit(SkipReason),
}

impl From<&Entry> for Seen {
    fn from(entry: &Entry) -> Self {
        match entry.clone() {
            Entry::File { content: Content { size, sha256 }, executable } => {
                Self::File { size, executable, sha256: Some(sha256) }
            }
            Entry::Symlink { target } => Self::Symlink(target),
        }
    }
}

impl Seen {
    pub(super) fn content(&self) -> Option<Content> {
        let Self::File { size, sha256: Some(sha256), .. } = self else { return None };
        Some(Content { sha256: sha256.clone(), size: *size })
    }

    pub(super) fn entry(&self) -> Option<Entry> {
        match self {
            Self::File { executable, .. } => {
                Some(Entry::File { content: self.content()?, executable: *executable })
            }
            Self::Symlink(target) => Some(Entry::Symlink { target: target.clone() }),
            Self::Unfit(_) => None,
        }
    }
}
