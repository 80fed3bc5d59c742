//! What is kept beside the leases, such as grants and budgets.

use std::sync::mpsc;

use serde::{Serialize, de::DeserializeOwned};

use super::LeaseStore;
use crate::{Error, ErrorKind, Result};

/// A store's JSON documents, by kind and key, and its append-only logs, within one transaction.
#[expect(clippy::missing_errors_doc, reason = "as for `LeaseStore`")]
pub trait Documents {
    /// The documents of a kind whose keys start with `prefix`, in the order of their keys.
    fn scan(&mut self, kind: &str, prefix: &str) -> Result<Vec<String>>;

    /// One document.
    fn get(&mut self, kind: &str, key: &str) -> Result<Option<String>>;

    /// Writes a document, or with `None` removes it.
    fn set(&mut self, kind: &str, key: &str, json: Option<&str>) -> Result<()>;

    /// Adds an entry to a log. Nothing changes or removes one.
    fn append(&mut self, log: &str, json: &str) -> Result<()>;

    /// Up to `limit` entries of a log whose numbers are above `after`, with those numbers.
    fn entries(&mut self, log: &str, after: u64, limit: usize) -> Result<Vec<(u64, String)>>;
}

/// The work of one transaction.
pub type Transaction = Box<dyn FnOnce(&mut dyn Documents) -> Result<()> + Send>;

#[expect(clippy::missing_errors_doc, reason = "as for `LeaseStore`")]
impl dyn Documents + '_ {
    /// As [`scan`](Documents::scan), parsed.
    pub fn load_all<T: DeserializeOwned>(&mut self, kind: &str, prefix: &str) -> Result<Vec<T>> {
        self.scan(kind, prefix)?.iter().map(|json| parse(kind, json)).collect()
    }

    /// As [`get`](Documents::get), parsed.
    pub fn load<T: DeserializeOwned>(&mut self, kind: &str, key: &str) -> Result<Option<T>> {
        self.get(kind, key)?.map(|json| parse(kind, &json)).transpose()
    }

    /// As [`set`](Documents::set), from a value.
    pub fn save(&mut self, kind: &str, key: &str, value: &impl Serialize) -> Result<()> {
        let json = serde_json::to_string(value).map_err(|error| damaged(kind, error))?;
        self.set(kind, key, Some(&json))
    }

    /// As [`append`](Documents::append), from a value.
    pub fn log(&mut self, log: &str, value: &impl Serialize) -> Result<()> {
        self.append(log, &serde_json::to_string(value).map_err(|error| damaged(log, error))?)
    }

    /// As [`entries`](Documents::entries), parsed.
    pub fn read_log<T: DeserializeOwned>(
        &mut self,
        log: &str,
        after: u64,
        limit: usize,
    ) -> Result<Vec<(u64, T)>> {
        let entries = self.entries(log, after, limit)?.into_iter();
        entries.map(|(number, json)| Ok((number, parse(log, &json)?))).collect()
    }
}

impl dyn LeaseStore {
    /// As [`transact`](LeaseStore::transact), with a result.
    ///
    /// # Errors
    /// The error of `work` or of the store. Nothing was written.
    pub async fn with_documents<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut dyn Documents) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (give, take) = mpsc::channel();
        self.transact(Box::new(move |documents| work(documents).map(|done| drop(give.send(done)))))
            .await?;
        take.try_recv().map_err(|_| Error::new(ErrorKind::Storage, "the store ran no transaction"))
    }
}

fn parse<T: DeserializeOwned>(kind: &str, json: &str) -> Result<T> {
    serde_json::from_str(json).map_err(|error| damaged(kind, error))
}

fn damaged(kind: &str, error: serde_json::Error) -> Error {
    let message =
        format!("a stored {kind} is damaged ({error}); restore the state folder from a backup");
    Error::new(ErrorKind::Storage, message).with_source(error)
}
