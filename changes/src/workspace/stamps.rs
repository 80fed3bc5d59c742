//! Remembers what each file held, by a stamp that differs once it has been written, so that no
//! unchanged file is read again. It only saves time: a lost or damaged list is as good as none.

use std::collections::BTreeMap;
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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Stamp([u8; 8]);

impl Stamp {
    /// `identity` is the path, inode and size. Nobody can set the time at which a file `changed`.
    /// One that changed just now gets no stamp, as a further write could leave that time the same.
    pub(super) fn new(identity: impl Hash, changed: Duration, now: Duration) -> Option<Self> {
        let tick = if changed.subsec_nanos() == 0 { Duration::from_secs(2) } else { TICK };
        let mut hasher = DefaultHasher::new();
        (identity, changed).hash(&mut hasher);
        (changed.saturating_add(tick) <= now).then(|| Self(hasher.finish().to_le_bytes()))
    }

    /// Of a file on the host.
    pub(super) fn of(path: &[u8], meta: &Stat) -> Option<Self> {
        let changed = Duration::new(meta.st_ctime as u64, meta.st_ctime_nsec as u32);
        Self::new(
            (path, meta.st_ino, meta.st_size),
            changed,
            SystemTime::UNIX_EPOCH.elapsed().ok()?,
        )
    }
}

/// Threads may share it.
#[derive(Default)]
pub(super) struct Stamps {
    path: PathBuf,
    /// The file, whose records are sorted, so that it is searched as it is.
    saved: Vec<u8>,
    is_used: Vec<AtomicBool>,
    new: Mutex<Vec<Vec<u8>>>,
    has_new: AtomicBool,
}

impl Stamps {
    pub(super) fn load(path: PathBuf) -> Self {
        let inherited = path.with_file_name(SNAPSHOT).join(path.file_name().unwrap_or_default());
        let saved = fs::read(&path).or_else(|_| fs::read(inherited)).unwrap_or_default();
        let is_used = (0..saved.len() / RECORD).map(|_| false.into()).collect();
        Self { path, saved, is_used, ..Self::default() }
    }

    fn records(&self) -> &[[u8; RECORD]] {
        self.saved.strip_prefix(MAGIC).unwrap_or_default().as_chunks().0
    }

    pub(super) fn get(&self, stamp: Option<Stamp>) -> Option<Digest> {
        let (Stamp(stamp), records) = (stamp?, self.records());
        let at = records.binary_search_by(|record| record[..8].cmp(&stamp)).ok()?;
        self.is_used[at].store(true, Relaxed);
        Digest::parse(&records[at][8..])
    }

    pub(super) fn insert(&self, stamp: Option<Stamp>, digest: &Digest) {
        self.new.lock().extend(stamp.map(|it| [&it.0, digest.as_str().as_bytes()].concat()));
        self.has_new.fetch_or(stamp.is_some(), Relaxed);
    }

    /// Keeps those that are in use.
    pub(super) fn save(&self) {
        if self.has_new.swap(false, Relaxed) {
            let (new, mut bytes) = (self.new.lock(), MAGIC.to_vec());
            let used = self.records().iter().zip(&self.is_used).filter(|it| it.1.load(Relaxed));
            let all = used.map(|it| &it.0[..]).chain(new.iter().map(Vec::as_slice));
            let sorted: BTreeMap<_, _> = all.map(|record| (&record[..8], record)).collect();
            sorted.values().for_each(|record| bytes.extend_from_slice(record));
            let _ = fs::write(&self.path, bytes);
        }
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
        (0..100).for_each(|at| first.insert(stamp(at), &digest(at)));
        first.save();
        let second = load();
        (0..50).for_each(|at| assert_eq!(second.get(stamp(at)), Some(digest(at))));
        second.insert(stamp(7), &digest(200));
        second.save();
        let found = [6, 7, 50].map(|at| load().get(stamp(at)));
        assert_eq!(found, [Some(digest(6)), Some(digest(200)), None]);
    }
}
