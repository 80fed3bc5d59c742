use std::hash::BuildHasher;
use std::mem;

use foldhash::HashMap;

use crate::Text;

/// How many ids are remembered at the least. Repeats of an id come close together.
const WINDOW: usize = 25_000;

/// A value for each recent id, in memory that does not grow with the stream.
#[derive(Clone, Debug, Default)]
pub(super) struct Recent<V> {
    /// Keyed by a randomly seeded hash, so that no id is copied.
    newer: HashMap<u64, V>,
    older: HashMap<u64, V>,
}

impl<V: Default> Recent<V> {
    pub(super) fn clear(&mut self) {
        self.newer.clear();
        self.older.clear();
    }

    pub(super) fn entry(&mut self, id: Text<'_>) -> &mut V {
        let key = self.newer.hasher().hash_one(id.bytes());
        if self.newer.len() == WINDOW {
            let fresh = HashMap::with_hasher(*self.newer.hasher());
            self.older = mem::replace(&mut self.newer, fresh);
        }
        self.newer.entry(key).or_insert_with(|| self.older.remove(&key).unwrap_or_default())
    }
}
