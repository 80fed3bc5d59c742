//! Tells whether a sandbox's workspace has changed, reading only the files written since last time.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hash, Hasher};

use sandlease_sandbox_core::Lease;
use serde::{Deserialize, Serialize};

use super::baseline::Baseline;
use super::blocking;
use super::repository::Repository;
use super::scan::{Paths, Scan, Seen, WIDE};
use crate::changes::ChangeStore;
use crate::changes::blobs::Digest;
use crate::changes::format::{self, Flush};
use crate::changes::path::TreePath;
use crate::error::Result;

const RECORD: &str = "hashes.json";

/// Each file's content, and the change time at which it had it.
#[derive(Default, Serialize, Deserialize)]
struct Hashes {
    files: BTreeMap<TreePath, (u64, Option<Digest>)>,
}

impl ChangeStore {
    /// A number that differs once the sandbox's unignored files, or its `HEAD`, have changed. A
    /// file's times do not count, so writing the same bytes again is no change. The agent may be
    /// running. Compare only numbers from one build of sandlease.
    ///
    /// # Errors
    ///
    /// [`TooLarge`](crate::ErrorKind::TooLarge) past 2,000,000 unignored files, and otherwise as
    /// [`bring_out`](Self::bring_out).
    pub async fn fingerprint(&self, lease: &Lease) -> Result<u64> {
        let baseline = Baseline::load(self, lease).await?.unwrap_or_default();
        let mut scan = Scan::run(lease, &baseline, Paths::default(), WIDE).await?;
        let folder = self.lease_folder(lease.id());
        let record = folder.join(RECORD);
        // It only saves time, so a damaged one is as good as none.
        let read = blocking(move || Ok(format::read(&record).ok().flatten()));
        let mut hashes: Hashes = read.await?.unwrap_or_default();

        hashes.files.retain(|path, (time, _)| scan.change_times.get(path) == Some(time));
        let mut stale = std::mem::take(&mut scan.change_times);
        stale.retain(|path, _| !hashes.files.contains_key(path));
        let is_current = stale.is_empty();
        if !is_current {
            let paths = Paths { known: stale.keys().cloned().collect(), hashed: BTreeSet::new() };
            let read = Scan::run(lease, &baseline, paths, WIDE).await?;
            hashes.files.extend(stale.into_iter().map(|(path, time)| {
                let content = read.entries.get(path.as_bytes()).and_then(Seen::content);
                (path, (time, content.map(|it| it.sha256)))
            }));
        }

        let mut hasher = DefaultHasher::new();
        for (path, seen) in &scan.entries {
            let digest = hashes.files.get(path.as_slice()).map(|(_, digest)| digest);
            (path, seen, digest).hash(&mut hasher);
        }
        Repository::read(lease).await?.map(|inside| inside.head).hash(&mut hasher);
        if !is_current {
            blocking(move || {
                format::create_folder(&folder)?;
                format::write(&folder.join(RECORD), &hashes, Flush::No)
            })
            .await?;
        }
        Ok(hasher.finish())
    }
}
