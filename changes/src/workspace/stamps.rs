//! Remembers what each file held, by a stamp that differs once it has been written, so that no
//! unchanged file is read again. It only saves time: a lost or damaged list is as good as none.

use std::collections::HashMap;
use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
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
    digests: HashMap<Stamp, (Digest, AtomicBool)>,
    /// Those that are not saved yet.
    new: Mutex<Vec<(Stamp, Digest)>>,
}

impl Stamps {
    pub(super) fn load(path: PathBuf) -> Self {
        let inherited = path.with_file_name(SNAPSHOT).join(path.file_name().unwrap_or_default());
        let bytes = fs::read(&path).or_else(|_| fs::read(inherited)).unwrap_or_default();
        let records = bytes.strip_prefix(MAGIC).unwrap_or_default().chunks_exact(RECORD);
        let mut digests = HashMap::with_capacity(records.len());
        digests.extend(records.filter_map(|record| {
            let (stamp, digest) = record.split_first_chunk()?;
            Some((Stamp(u64::from_le_bytes(*stamp)), (Digest::parse(digest)?, false.into())))
        }));
        Self { path, digests, new: Mutex::default() }
    }

    pub(super) fn get(&self, stamp: Option<Stamp>) -> Option<&Digest> {
        let (digest, is_used) = self.digests.get(&stamp?)?;
        is_used.store(true, Relaxed);
        Some(digest)
    }

    pub(super) fn insert(&self, stamp: Option<Stamp>, digest: &Digest) {
        self.new.lock().extend(stamp.map(|stamp| (stamp, digest.clone())));
    }

    /// Keeps those that are in use, and hands all back.
    pub(super) fn save(mut self) -> Self {
        if !self.new.get_mut().is_empty() {
            let new = self.new.get_mut().drain(..);
            self.digests.extend(new.map(|(stamp, digest)| (stamp, (digest, true.into()))));
            let mut bytes = MAGIC.to_vec();
            for (Stamp(stamp), (digest, _)) in self.digests.iter().filter(|it| it.1.1.load(Relaxed))
            {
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

    #[test]
    fn a_saved_list_has_the_used_and_the_new_ones() {
        let folder = tempfile::tempdir().unwrap();
        let load = || Stamps::load(folder.path().join("stamps"));
        let stamp = |at: u8| Stamp::new(at, Duration::ZERO, Duration::MAX);
        let (digest, first) = (|at| Digest::of(&[at]), load());
        (0..3).for_each(|at| first.insert(stamp(at), &digest(at)));
        first.save();
        let second = load();
        (0..2).for_each(|at| assert_eq!(second.get(stamp(at)), Some(&digest(at))));
        second.insert(stamp(1), &digest(9));
        second.save();
        let found = [0, 1, 2].map(|at| load().get(stamp(at)).cloned());
        assert_eq!(found, [Some(digest(0)), Some(digest(9)), None]);
    }
}
