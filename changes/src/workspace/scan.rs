//! What a sandbox's workspace holds: a listing, and the contents of the files that matter. A file
//! is read only if it was written since it was last seen.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use sandlease_sandbox_core::{Command, Lease};
use serde::{Deserialize, Serialize};

use super::exchange::{bytes, exchange, garbled, item};
use super::{Baseline, Stamp, Stamps, moved};
use crate::error::{Result, blocking};
use crate::set::{Content, Digest, Entry, Raw, SkipReason, TreePath, below, name_list};

const MAX_LEFT_BEHIND: usize = 1000;

const HASH: &str = include_str!("scan.sh");

/// How to scan. Its paths are hashed like the baseline's, and do not count against the limit.
#[derive(Clone, Default)]
pub(super) struct Request {
    pub(super) look: Look,
    pub(super) max_new: Option<usize>,
    /// These are listed even if a rule ignores them.
    pub(super) known: BTreeSet<TreePath>,
    pub(super) hashed: BTreeSet<TreePath>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Look {
    /// It changes nothing, so the agent may be running.
    Only,
    /// It first makes readable what the agent's `chmod` hid.
    #[default]
    Unlock,
    /// It first lets the clock tick, so that files which were just written get a stamp.
    AfterCopy,
}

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

/// A new file that a rule ignores.
pub(super) struct Ignored {
    pub(super) path: Vec<u8>,
    pub(super) seen: Seen,
    pub(super) part: usize,
}

impl Ignored {
    /// The outermost part of its path that is ignored.
    pub(super) fn part(&self) -> &[u8] {
        &self.path[..self.part]
    }
}

#[derive(Default)]
pub(super) struct Scan {
    /// All that is known, tracked, unignored or moved, except for extras and folders that can be
    /// entered.
    pub(super) entries: BTreeMap<Vec<u8>, Seen>,
    /// The entries that are ignored, and there only because a file was moved to them.
    pub(super) moved: BTreeSet<Vec<u8>>,
    pub(super) ignored: Vec<Ignored>,
    /// The files whose content is not known.
    pub(super) unread: BTreeMap<Vec<u8>, Option<Stamp>>,
    pub(super) stamps: Stamps,
}

impl Scan {
    /// Lists the workspace with the contents of the baseline's files and of the request's.
    pub(super) async fn run(lease: &Lease, baseline: &Baseline, request: Request) -> Result<Self> {
        let mut scan = Self::list(lease, baseline, request.clone()).await?;
        let mut deleted = Vec::new();
        if !scan.ignored.is_empty() {
            let is_gone = |path: &TreePath| {
                !scan.entries.contains_key(path.as_bytes()) && !baseline.unsettled.contains(path)
            };
            deleted.extend(baseline.files.iter().filter(|(path, _)| is_gone(path)));
        }
        // At these, a new file may be one that was moved.
        let sizes: HashSet<_> =
            deleted.iter().filter_map(|it| Some(it.1.content()?.size)).collect();
        let is_wanted = |path: &[u8], size| {
            baseline.files.contains_key(path)
                || request.known.contains(path)
                || request.hashed.contains(path)
                || (size > 0 && sizes.contains(&size))
        };
        scan.hash(lease, is_wanted).await?;
        if !deleted.is_empty() {
            let added = scan.entries.iter().filter(|(it, _)| !baseline.files.contains_key(&it[..]));
            scan.moved = moved::find(baseline, &mut deleted, added, &scan.ignored);
            scan.moved.extend(moved::find_similar(lease, baseline, &deleted, &scan.ignored).await?);
            let moved = scan.ignored.extract_if(.., |file| scan.moved.contains(&file.path));
            scan.entries.extend(moved.map(|file| (file.path, file.seen)));
        }
        Ok(scan)
    }

    /// Learns the contents of the files whose path and size are `wanted`.
    pub(super) async fn hash(
        &mut self,
        lease: &Lease,
        wanted: impl Fn(&[u8], u64) -> bool,
    ) -> Result<()> {
        let entries = self.unread.keys().filter_map(|path| self.entries.get_key_value(path));
        let files = entries.chain(self.ignored.iter().map(|file| (&file.path, &file.seen)));
        let paths = files.filter_map(|(path, seen)| match *seen {
            Seen::File { size, sha256: None, .. } if wanted(path, size) => TreePath::new(path),
            _ => None,
        });
        let paths: BTreeSet<_> = paths.collect();
        if paths.is_empty() {
            return Ok(());
        }
        let digests = digests(lease, paths).await?;
        let entries = self.entries.iter_mut();
        for (path, seen) in
            entries.chain(self.ignored.iter_mut().map(|it| (&it.path, &mut it.seen)))
        {
            if let Seen::File { sha256: sha256 @ None, .. } = seen
                && let Some(digest) = digests.get(&path[..])
            {
                self.stamps.insert(self.unread.remove(path).flatten(), digest);
                *sha256 = Some(digest.clone());
            }
        }
        self.save_stamps().await
    }

    /// Notes a content that the host has just sent or fetched.
    pub(super) fn learn(&mut self, path: &TreePath, content: &Content) {
        if let Some(Seen::File { size, .. }) = self.entries.get(path.as_bytes())
            && *size == content.size
        {
            self.stamps.insert(self.unread.remove(path.as_bytes()).flatten(), &content.sha256);
        }
    }

    pub(super) async fn save_stamps(&mut self) -> Result<()> {
        let stamps = std::mem::take(&mut self.stamps);
        self.stamps = blocking(|| Ok(stamps.save())).await?;
        Ok(())
    }

    /// The agent's edits to extras, and the outermost ignored folders and files that hold something
    /// new.
    pub(super) fn left_behind(&self, baseline: &Baseline) -> Vec<Raw> {
        let edited = baseline.extra_edits.own.iter().map(TreePath::as_bytes);
        let new: BTreeSet<_> = self.ignored.iter().map(Ignored::part).collect();
        let new = new.into_iter().take(MAX_LEFT_BEHIND);
        edited.take(MAX_LEFT_BEHIND).chain(new).map(|it| Raw(it.to_vec())).collect()
    }

    /// The entries below a folder.
    pub(super) fn below(&self, folder: &[u8]) -> impl Iterator<Item = &[u8]> {
        below(&self.entries, folder).map(|(path, _)| path)
    }
}

pub(super) async fn digests(
    lease: &Lease,
    mut paths: BTreeSet<TreePath>,
) -> Result<BTreeMap<TreePath, Digest>> {
    let feed = bytes(name_list(&paths));
    exchange(lease, "read the workspace", Command::shell(HASH), feed, move |stdout| {
        let mut digests = BTreeMap::new();
        while let Some(line) = item(stdout)? {
            let parts = line.split_at_checked(64).and_then(|(hex, rest)| {
                Some((paths.take(rest.strip_prefix(b"  ./")?)?, Digest::parse(hex)?))
            });
            digests.extend([parts.ok_or_else(|| garbled("a malformed checksum"))?]);
        }
        Ok(digests)
    })
    .await
}
