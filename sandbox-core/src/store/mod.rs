//! Where leases are recorded and locked.

mod documents;
mod memory;
#[cfg(feature = "sqlite")]
mod sqlite;

use std::fmt;
use std::path::Path;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
pub use documents::{Documents, Log, Table, Transaction};
pub use memory::MemoryStore;
#[cfg(feature = "sqlite")]
pub use sqlite::SqliteStore;

use crate::{LeaseId, LeaseRecord, Result};

pub(crate) const LOCK_POLL: Duration = Duration::from_millis(20);

/// Keeps lease records, and the locks that tell a live holder from a dead one.
///
/// All who share a store run on one host, which may drive sandboxes on many others.
///
/// A write is atomic, and durable once it returns. Every method fails with
/// [`Storage`](crate::ErrorKind::Storage) if the store cannot be read or written.
#[async_trait]
pub trait LeaseStore: fmt::Debug + Send + Sync + 'static {
    /// This store's own id, which is the default owner label.
    fn id(&self) -> &str;

    /// The folder on this machine that it is in, if any.
    fn folder(&self) -> Option<&Path> {
        None
    }

    /// Adds a record.
    async fn insert(&self, record: &LeaseRecord) -> Result<()>;

    /// Reads, changes and writes a record in one step. Returns it, or `None` if there is none.
    async fn update(&self, id: &str, change: RecordEdit) -> Result<Option<LeaseRecord>>;

    /// Removes a record, if it is there.
    async fn remove(&self, id: &str) -> Result<()>;

    /// The records that match, in any order.
    async fn select(&self, query: Query) -> Result<Vec<LeaseRecord>>;

    /// Takes a lock, or gives `None` if anyone has it, this process too. The lock must come free
    /// when its holder dies, and at no other time.
    async fn try_lock(&self, name: &str) -> Result<Option<StoreLock>>;

    /// Runs `work` on the documents, alone among all processes. If it fails, nothing is written.
    async fn transact(&self, work: Transaction) -> Result<()>;

    /// Runs `work`, which only reads, on one state of the documents. It should hold up no writer.
    async fn snapshot(&self, work: Transaction) -> Result<()> {
        self.transact(work).await
    }

    /// Clears away what dead lock holders left behind.
    async fn tidy(&self) {}
}

/// An edit to one record.
pub type RecordEdit = Box<dyn FnOnce(&mut LeaseRecord) + Send>;

/// Which records to read.
#[derive(Clone, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub enum Query {
    /// All of them.
    All,
    /// The one with this lease id.
    Id(LeaseId),
    /// Those with this [`LeaseRecord::key`].
    Key(String),
    /// Those whose latest holder had this run id.
    Run(String),
    /// Those that a sweep at this time must look at: see [`LeaseRecord::due_at`].
    Due(SystemTime),
}

impl Query {
    /// Whether a record matches.
    pub fn matches(&self, record: &LeaseRecord) -> bool {
        match self {
            Self::All => true,
            Self::Id(id) => record.id == *id,
            Self::Key(key) => record.key.as_ref() == Some(key),
            Self::Run(run) => record.identity.run.as_ref() == Some(run),
            Self::Due(now) => record.due_at().is_none_or(|due| due <= *now),
        }
    }
}

/// A lock, held until it is dropped.
pub type StoreLock = Box<dyn fmt::Debug + Send + Sync>;
