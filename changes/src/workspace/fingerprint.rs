//! Tells whether a sandbox's workspace has changed.

use std::hash::{DefaultHasher, Hash, Hasher};

use sandlease_sandbox_core::Lease;

use super::baseline::Baseline;
use super::listing::{Look, Paths};
use super::repository::Repository;
use super::scan::{Scan, WIDE};
use crate::error::Result;
use crate::set::store::ChangeStore;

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
        let mut scan =
            Scan::list(self, lease, &baseline, Paths::default(), (Look::Only, WIDE)).await?;
        let unignored: std::collections::HashSet<_> = scan.entries.keys().cloned().collect();
        scan.hash(lease, |path, _| unignored.contains(path)).await?;
        let mut hasher = DefaultHasher::new();
        (scan.entries, Repository::read(lease).await?.map(|inside| inside.head)).hash(&mut hasher);
        Ok(hasher.finish())
    }
}
