//! What is kept beside the leases, such as grants and budgets.

use std::marker::PhantomData;
use std::sync::mpsc;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{LOCK_POLL, LeaseStore, StoreLock};
use crate::{Error, ErrorKind, Result};

/// A store's JSON documents, by kind and key, and its append-only logs, within one transaction.
/// A store implements this; its users go through a [`Table`] or a [`Log`].
#[expect(clippy::missing_errors_doc, reason = "as for `LeaseStore`")]
pub trait Documents {
    /// The documents of a kind whose keys start with `prefix`, in the order of their keys.
    fn scan(&self, kind: &str, prefix: &str) -> Result<Vec<String>>;

    /// One document.
    fn get(&self, kind: &str, key: &str) -> Result<Option<String>>;

    /// Writes a document, or with `None` removes it.
    fn set(&mut self, kind: &str, key: &str, json: Option<&str>) -> Result<()>;

    /// Adds an entry to a log. Nothing changes or removes one.
    fn append(&mut self, log: &str, json: &str) -> Result<()>;

    /// Up to `limit` entries of a log whose numbers are above `after`, with those numbers.
    fn entries(&self, log: &str, after: u64, limit: usize) -> Result<Vec<(u64, String)>>;
}

/// The work of one transaction.
pub type Transaction = Box<dyn FnOnce(&mut dyn Documents) -> Result<()> + Send>;

/// The documents of one kind, all of one type. Only the module that declares a table touches it.
#[derive(Debug)]
pub struct Table<T>(&'static str, PhantomData<fn() -> T>);

#[expect(clippy::missing_errors_doc, reason = "as for `LeaseStore`")]
impl<T: Serialize + DeserializeOwned> Table<T> {
    /// The table that is stored under this name.
    pub const fn new(kind: &'static str) -> Self {
        Self(kind, PhantomData)
    }

    /// The rows whose keys start with `prefix`, in the order of their keys.
    pub fn scan(&self, documents: &dyn Documents, prefix: &str) -> Result<Vec<T>> {
        documents.scan(self.0, prefix)?.iter().map(|json| parse(self.0, json)).collect()
    }

    /// One row.
    pub fn get(&self, documents: &dyn Documents, key: &str) -> Result<Option<T>> {
        documents.get(self.0, key)?.map(|json| parse(self.0, &json)).transpose()
    }

    /// Adds or replaces a row.
    pub fn put(&self, documents: &mut dyn Documents, key: &str, row: &T) -> Result<()> {
        documents.set(self.0, key, Some(&print(self.0, row)?))
    }

    /// Removes a row, if it is there.
    pub fn remove(&self, documents: &mut dyn Documents, key: &str) -> Result<()> {
        documents.set(self.0, key, None)
    }
}

/// An append-only log whose entries are all of one type.
#[derive(Debug)]
pub struct Log<T>(&'static str, PhantomData<fn() -> T>);

#[expect(clippy::missing_errors_doc, reason = "as for `LeaseStore`")]
impl<T: Serialize + DeserializeOwned> Log<T> {
    /// The log that is stored under this name.
    pub const fn new(name: &'static str) -> Self {
        Self(name, PhantomData)
    }

    /// Adds an entry.
    pub fn append(&self, documents: &mut dyn Documents, entry: &T) -> Result<()> {
        documents.append(self.0, &print(self.0, entry)?)
    }

    /// Up to `limit` entries whose numbers are above `after`, with those numbers.
    pub fn read(
        &self,
        documents: &dyn Documents,
        after: u64,
        limit: usize,
    ) -> Result<Vec<(u64, T)>> {
        let entries = documents.entries(self.0, after, limit)?.into_iter();
        entries.map(|(number, json)| Ok((number, parse(self.0, &json)?))).collect()
    }
}

#[expect(clippy::missing_errors_doc, reason = "the error of `work` or of the store")]
impl dyn LeaseStore {
    /// As [`try_lock`](LeaseStore::try_lock), but it waits this long for the lock to come free.
    pub async fn lock_within(&self, name: &str, wait: Duration) -> Result<Option<StoreLock>> {
        let start = tokio::time::Instant::now();
        loop {
            let lock = self.try_lock(name).await?;
            if lock.is_some() || start.elapsed() >= wait {
                return Ok(lock);
            }
            tokio::time::sleep(LOCK_POLL).await;
        }
    }

    /// As [`transact`](LeaseStore::transact), with a result.
    pub async fn write<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut dyn Documents) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        with_result(work, |work| self.transact(work)).await
    }

    /// As [`snapshot`](LeaseStore::snapshot), with a result.
    pub async fn read<T: Send + 'static>(
        &self,
        work: impl FnOnce(&dyn Documents) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        with_result(|documents| work(documents), |work| self.snapshot(work)).await
    }
}

async fn with_result<T: Send + 'static, F: Future<Output = Result<()>>>(
    work: impl FnOnce(&mut dyn Documents) -> Result<T> + Send + 'static,
    run: impl FnOnce(Transaction) -> F,
) -> Result<T> {
    let (give, take) = mpsc::channel();
    run(Box::new(move |documents| work(documents).map(|done| drop(give.send(done))))).await?;
    take.try_recv().map_err(|_| Error::new(ErrorKind::Storage, "the store ran no transaction"))
}

fn print(kind: &str, value: &impl Serialize) -> Result<String> {
    serde_json::to_string(value).map_err(|error| damaged(kind, error))
}

fn parse<T: DeserializeOwned>(kind: &str, json: &str) -> Result<T> {
    serde_json::from_str(json).map_err(|error| damaged(kind, error))
}

fn damaged(kind: &str, error: serde_json::Error) -> Error {
    let message =
        format!("a stored {kind} is damaged ({error}); restore the state folder from a backup");
    Error::new(ErrorKind::Storage, message)
}
