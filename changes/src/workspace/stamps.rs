//! Remembers what each file held, by a stamp that differs once it has been written, so that no
//! unchanged file is read again. It only saves time: a lost or damaged list is as good as none.

use std::collections::HashMap;
use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use rustix::fs::Stat;

use crate::set::{Digest, SNAPSHOT};

const MAGIC: &[u8] = b"sandlease stamps 1\n";
const RECORD: usize = 8 + 64;
/// The kernel's coarsest clock tick, and some.
pub(super) const TICK: Duration = Duration::from_millis(11);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Stamp(u64);

impl Stamp {
    /// `identity` is the path, inode and size. Nobody can set the time at which a file `changed`.
    /// One that changed just now gets no stamp, as a further write could leave that time the same.
    pub(super) fn new(identity: impl Hash, changed: Duration, now: Duration) -> Option<Self> {
        let tick = if changed.subsec_nanos() == 0 { Duration::from_secs(2) } else { TICK };
        let mut hasher = DefaultHasher::new();
        (identity, changed).hash(&mut hasher);
        (changed.saturating_add(tick) <= now).then(|| Self(hasher.finish()))
    }

    /// Of a file on the host.
    pub(super) fn of(path: &[u8], meta: &Stat) -> Option<Self> {
        let changed = Duration::new(meta.st_ctime as u64, meta.st_ctime_nsec as u32);
        let now = SystemTime::UNIX_EPOCH.elapsed().ok()?;
        Self::new((path, meta.st_ino, meta.st_size), changed, now)
    }
}

#[derive(Default)]
pub(super) struct Stamps {
    path: PathBuf,
    /// Each says whether it was used since it was loaded.
    digests: HashMap<Stamp, (Digest, bool)>,
    has_new: bool,
}

impl Stamps {
    pub(super) fn load(path: PathBuf) -> Self {
        let inherited = path.with_file_name(SNAPSHOT).join(path.file_name().unwrap_or_default());
        let bytes = fs::read(&path).or_else(|_| fs::read(inherited)).unwrap_or_default();
        let records = bytes.strip_prefix(MAGIC).unwrap_or_default().chunks_exact(RECORD);
        let mut digests = HashMap::with_capacity(records.len());
        digests.extend(records.filter_map(|record| {
            let (stamp, digest) = record.split_first_chunk()?;
            Some((Stamp(u64::from_le_bytes(*stamp)), (Digest::parse(digest)?, false)))
        }));
        Self { path, digests, has_new: false }
    }

    pub(super) fn get(&mut self, stamp: Option<Stamp>) -> Option<&Digest> {
        let (digest, is_used) = self.digests.get_mut(&stamp?)?;
        *is_used = true;
        Some(digest)
    }

    pub(super) fn insert(&mut self, stamp: Option<Stamp>, digest: &Digest) {
        self.digests.extend(stamp.map(|stamp| (stamp, (digest.clone(), true))));
        self.has_new |= stamp.is_some();
    }

    /// Keeps those that are in use, and hands all back.
    pub(super) fn save(mut self) -> Self {
        if std::mem::take(&mut self.has_new) {
            let mut bytes = MAGIC.to_vec();
            for (Stamp(stamp), (digest, _)) in self.digests.iter().filter(|(_, it)| it.1) {
                bytes.extend(stamp.to_le_bytes());
                bytes.extend(digest.as_str().as_bytes());
            }
            let _ = fs::write(&self.path, bytes);
        }
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_that_could_change_within_its_clocks_tick_has_no_stamp() {
        let stamp = |changed, now| {
            Stamp::new("a", Duration::from_millis(changed), Duration::from_millis(now))
        };
        assert!(stamp(1001, 1005).is_none() && stamp(1001, 1012).is_some());
        assert!(stamp(1000, 2900).is_none() && stamp(1000, 3000).is_some());
    }
}
