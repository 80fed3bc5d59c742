use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::{Arc, Mutex},
    time::{Duration, SystemTime},
};

use async_trait::async_trait;

use super::{Change, LeaseStore, Query, StoreLock, is_sweep_due};
use crate::{LeaseRecord, Place, Result, lock, random_id};

/// A store for tests. Its records die with the process, so it cannot tidy up after a crash.
#[derive(Debug)]
pub struct MemoryStore {
    id: String,
    records: Mutex<BTreeMap<String, LeaseRecord>>,
    locks: Arc<Mutex<HashSet<String>>>,
    sweeps: Mutex<HashMap<Place, SystemTime>>,
}

impl MemoryStore {
    /// An empty store with an id of its own.
    ///
    /// # Errors
    /// If the system has no source of random numbers.
    pub fn new() -> Result<Self> {
        Ok(Self {
            id: random_id()?,
            records: Mutex::default(),
            locks: Arc::default(),
            sweeps: Mutex::default(),
        })
    }
}

struct Unlock(Arc<Mutex<HashSet<String>>>, String);

impl Drop for Unlock {
    fn drop(&mut self) {
        lock(&self.0).remove(&self.1);
    }
}

#[async_trait]
impl LeaseStore for MemoryStore {
    fn id(&self) -> &str {
        &self.id
    }

    async fn insert(&self, record: &LeaseRecord) -> Result<()> {
        lock(&self.records).insert(record.id.clone(), record.clone());
        Ok(())
    }

    async fn update(&self, id: &str, change: Change) -> Result<Option<LeaseRecord>> {
        Ok(lock(&self.records).get_mut(id).map(|record| {
            change(record);
            record.clone()
        }))
    }

    async fn remove(&self, id: &str) -> Result<()> {
        lock(&self.records).remove(id);
        Ok(())
    }

    async fn select(&self, query: Query) -> Result<Vec<LeaseRecord>> {
        Ok(lock(&self.records).values().filter(|record| query.matches(record)).cloned().collect())
    }

    fn try_lock(&self, name: &str) -> Result<Option<StoreLock>> {
        let taken = lock(&self.locks).insert(name.to_owned());
        Ok(taken.then(|| StoreLock::new(Unlock(self.locks.clone(), name.to_owned()))))
    }

    async fn claim_sweep(
        &self,
        place: &Place,
        now: SystemTime,
        interval: Duration,
    ) -> Result<bool> {
        let mut sweeps = lock(&self.sweeps);
        let due = is_sweep_due(sweeps.get(place).copied(), now, interval);
        if due {
            sweeps.insert(place.clone(), now);
        }
        Ok(due)
    }
}
