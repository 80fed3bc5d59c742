use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use async_trait::async_trait;
use parking_lot::Mutex;

use super::{Documents, LeaseStore, Query, RecordEdit, StoreLock, Transaction};
use crate::{LeaseRecord, Result, random_id};

/// A store for tests. Its records die with the process, so it cannot tidy up after a crash.
#[derive(Debug)]
pub struct MemoryStore {
    id: String,
    records: Mutex<BTreeMap<String, LeaseRecord>>,
    locks: Mutex<BTreeMap<String, Weak<()>>>,
    shelf: Mutex<Shelf>,
}

#[derive(Clone, Debug, Default)]
struct Shelf {
    documents: BTreeMap<(String, String), String>,
    logs: Vec<(String, String)>,
}

impl Documents for Shelf {
    fn scan(&self, kind: &str, prefix: &str) -> Result<Vec<String>> {
        let found =
            self.documents.iter().filter(|(at, _)| at.0 == kind && at.1.starts_with(prefix));
        Ok(found.map(|(_, json)| json.clone()).collect())
    }

    fn get(&self, kind: &str, key: &str) -> Result<Option<String>> {
        Ok(self.documents.get(&(kind.into(), key.into())).cloned())
    }

    fn set(&mut self, kind: &str, key: &str, json: Option<&str>) -> Result<()> {
        match json {
            Some(json) => self.documents.insert((kind.into(), key.into()), json.into()),
            None => self.documents.remove(&(kind.into(), key.into())),
        };
        Ok(())
    }

    fn append(&mut self, log: &str, json: &str) -> Result<()> {
        self.logs.push((log.into(), json.into()));
        Ok(())
    }

    fn entries(&self, log: &str, after: u64, limit: usize) -> Result<Vec<(u64, String)>> {
        let found = (1..).zip(&self.logs).filter(|(number, it)| *number > after && it.0 == log);
        Ok(found.take(limit).map(|(number, it)| (number, it.1.clone())).collect())
    }
}

impl MemoryStore {
    /// An empty store with an id of its own.
    ///
    /// # Errors
    /// If the system has no source of random numbers.
    pub fn new() -> Result<Self> {
        let (records, locks, shelf) = Default::default();
        Ok(Self { id: random_id()?, records, locks, shelf })
    }
}

#[async_trait]
impl LeaseStore for MemoryStore {
    fn id(&self) -> &str {
        &self.id
    }

    async fn insert(&self, record: &LeaseRecord) -> Result<()> {
        self.records.lock().insert(record.id.to_string(), record.clone());
        Ok(())
    }

    async fn update(&self, id: &str, change: RecordEdit) -> Result<Option<LeaseRecord>> {
        Ok(self.records.lock().get_mut(id).map(|record| {
            change(record);
            record.clone()
        }))
    }

    async fn remove(&self, id: &str) -> Result<()> {
        self.records.lock().remove(id);
        Ok(())
    }

    async fn select(&self, query: Query) -> Result<Vec<LeaseRecord>> {
        Ok(self.records.lock().values().filter(|record| query.matches(record)).cloned().collect())
    }

    async fn transact(&self, work: Transaction) -> Result<()> {
        let mut shelf = self.shelf.lock();
        let mut draft = shelf.clone();
        work(&mut draft).map(|()| *shelf = draft)
    }

    async fn try_lock(&self, name: &str) -> Result<Option<StoreLock>> {
        let (mut locks, lock) = (self.locks.lock(), Arc::new(()));
        locks.retain(|_, held| held.strong_count() > 0);
        let held = locks.entry(name.to_owned()).or_insert_with(|| Arc::downgrade(&lock));
        Ok(held.ptr_eq(&Arc::downgrade(&lock)).then(|| Box::new(lock) as StoreLock))
    }
}
