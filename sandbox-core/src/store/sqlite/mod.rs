mod ballast;
mod documents;
mod error;
mod file_lock;

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use parking_lot::Mutex;
use rusqlite::TransactionBehavior::Immediate;
use rusqlite::config::DbConfig;
use rusqlite::types::Value;
use rusqlite::{Connection, params};

use self::documents::Tables;
use self::error::{Fault, explain};
use self::file_lock::{FileLock, is_at};
use super::{LeaseStore, Query, RecordEdit, StoreLock, Transaction};
use crate::{LeaseRecord, Result, joined, random_id};

const FORMAT_VERSION: i64 = 1;
/// Locked while the store is opened. It also counts the writes, to detect a store that lost some.
const WITNESS: &str = "leases.lock";
const BUSY_PATIENCE: Duration = Duration::from_secs(60);

/// `record` is the whole truth; the other columns only index it. `sweeps` is for earlier releases.
const SCHEMA: &str = "
    CREATE TABLE store (id TEXT NOT NULL, writes INTEGER NOT NULL) STRICT;
    CREATE TABLE sweeps (place TEXT PRIMARY KEY, at_ms INTEGER NOT NULL) STRICT;
    CREATE TABLE leases (
        id TEXT PRIMARY KEY, key TEXT, run TEXT, due_ms INTEGER NOT NULL, record TEXT NOT NULL
    ) STRICT;
    CREATE INDEX leases_by_key ON leases (key) WHERE key IS NOT NULL;
    CREATE INDEX leases_by_run ON leases (run) WHERE run IS NOT NULL;
    CREATE INDEX leases_by_due ON leases (due_ms);";

/// Leases in a SQLite file, shared by every process that opens the same folder.
///
/// The folder must be on a local file system, as both SQLite and the locks depend on that.
/// If it is moved, every call fails until it is back.
#[derive(Debug)]
pub struct SqliteStore {
    id: String,
    folder: PathBuf,
    /// The folder itself, wherever it goes.
    opened: Arc<Option<File>>,
    connection: Arc<Mutex<Connection>>,
}

impl SqliteStore {
    /// Opens the store in `folder`, making both if need be. A new folder is private to this user.
    ///
    /// # Errors
    /// [`Storage`](crate::ErrorKind::Storage) if the folder cannot be written, or the store is damaged or from a
    /// newer version. Nothing is deleted or repaired.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self> {
        let given = folder.as_ref();
        let open = || -> Result<Self, Fault> {
            let folder = std::path::absolute(given)?;
            fs::DirBuilder::new().mode(0o700).recursive(true).create(folder.join("locks"))?;
            let _ = ballast::make_room(&folder);
            let (connection, id) = connect(&folder)?;
            let opened = Arc::new(File::open(&folder).ok());
            Ok(Self { id, folder, opened, connection: Arc::new(Mutex::new(connection)) })
        };
        open().map_err(|fault| explain(given, fault))
    }

    async fn write<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Connection, &Path) -> Result<T, Fault> + Send + 'static,
    ) -> Result<T> {
        self.run(|connection, folder| {
            let _ = ballast::make_room(folder);
            let transaction = connection.transaction_with_behavior(Immediate)?;
            let before = transaction.total_changes();
            let done = work(&transaction, folder)?;
            if transaction.total_changes() == before {
                return Ok(done);
            }
            let count = "UPDATE store SET writes = writes + 1 RETURNING writes";
            let writes: i64 = transaction.query_row(count, [], |row| row.get(0))?;
            transaction.commit()?;
            // Not flushed, and not checked: a count that lags is still a true lower bound.
            let witness = File::options().write(true).open(folder.join(WITNESS));
            let _ = witness.and_then(|mut witness| witness.write_all(&writes.to_le_bytes()));
            Ok(done)
        })
        .await
    }

    async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Connection, &Path) -> Result<T, Fault> + Send + 'static,
    ) -> Result<T> {
        let (connection, opened) = (self.connection.clone(), self.opened.clone());
        self.blocking(move |folder| {
            // SQLite would follow the move, and forget each sandbox that is not at the old place.
            if opened.iter().any(|opened| matches!(is_at(opened, folder), Ok(false))) {
                return Err(Fault::Moved);
            }
            work(&mut connection.lock(), folder)
        })
        .await
    }

    async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Path) -> Result<T, Fault> + Send + 'static,
    ) -> Result<T> {
        let folder = self.folder.clone();
        let work = move || work(&folder).map_err(|fault| explain(&folder, fault));
        joined(tokio::task::spawn_blocking(work)).await?
    }
}

fn connect(folder: &Path) -> Result<(Connection, String), Fault> {
    // SQLite does not wait for others while it switches to WAL, so openers take turns.
    let mut options = File::options();
    options.mode(0o600).create(true).truncate(false).write(true);
    let turn = options.open(folder.join(WITNESS))?;
    turn.lock()?;
    let path = folder.join("leases.db");
    // Made here for its mode. Closing a file that SQLite has open would drop SQLite's locks.
    if !path.try_exists()? {
        options.open(&path)?;
    }

    let mut connection = Connection::open(path)?;
    connection.busy_timeout(BUSY_PATIENCE)?;
    // A command-line call then pays for its own commits only.
    connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
    let version: i64 = connection.pragma_query_value(None, "user_version", |row| row.get(0))?;
    if version > FORMAT_VERSION {
        return Err(Fault::Newer(version, FORMAT_VERSION));
    }
    // SQLite takes an emptied file for a new one, and drops a damaged log without a word.
    let witnessed = fs::read(folder.join(WITNESS))?.try_into().map_or(0, i64::from_le_bytes);
    let count = || connection.query_row("SELECT writes FROM store", [], |row| row.get(0));
    if witnessed > if version == 0 { 0 } else { count()? } {
        return Err(Fault::Behind);
    }
    connection.execute_batch(
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA wal_autocheckpoint = 100",
    )?;
    if version == 0 {
        let transaction = connection.transaction_with_behavior(Immediate)?;
        transaction.execute_batch(SCHEMA)?;
        transaction.execute_batch(documents::SCHEMA)?;
        transaction.execute("INSERT INTO store VALUES (?1, 0)", [random_id()?])?;
        transaction.pragma_update(None, "user_version", FORMAT_VERSION)?;
        transaction.commit()?;
        // From here on the main file alone is a store, if not the latest one.
        connection.execute_batch("PRAGMA wal_checkpoint(TRUNCATE)")?;
    }
    let id = connection.query_row("SELECT id FROM store", [], |row| row.get(0))?;
    turn.unlock()?;
    Ok((connection, id))
}

fn millis(time: SystemTime) -> i64 {
    let since = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    i64::try_from(since.as_millis()).unwrap_or(i64::MAX)
}

fn write(connection: &Connection, record: &LeaseRecord) -> Result<(), Fault> {
    let due = record.due_at().map_or(0, millis);
    let json = serde_json::to_string(record)?;
    connection
        .prepare("INSERT OR REPLACE INTO leases VALUES (?1, ?2, ?3, ?4, ?5)")?
        .execute(params![record.id.as_str(), record.key, record.identity.run, due, json])?;
    Ok(())
}

fn read(connection: &Connection, query: Query) -> Result<Vec<LeaseRecord>, Fault> {
    let (condition, value) = match query {
        Query::All => ("?1", Value::from(true)),
        Query::Id(id) => ("id = ?1", id.to_string().into()),
        Query::Key(key) => ("key = ?1", key.into()),
        Query::Run(run) => ("run = ?1", run.into()),
        Query::Due(now) => ("due_ms <= ?1", millis(now).into()),
    };
    let mut select = connection.prepare(&format!("SELECT record FROM leases WHERE {condition}"))?;
    let rows = select.query_map([value], |row| row.get::<_, String>(0))?;
    rows.map(|json| Ok(serde_json::from_str(&json?)?)).collect()
}

#[async_trait]
impl LeaseStore for SqliteStore {
    fn id(&self) -> &str {
        &self.id
    }

    fn folder(&self) -> Option<&Path> {
        Some(&self.folder)
    }

    async fn insert(&self, record: &LeaseRecord) -> Result<()> {
        let record = record.clone();
        self.write(move |connection, folder| match ballast::is_disk_full(folder) {
            true => Err(std::io::Error::from(std::io::ErrorKind::StorageFull).into()),
            false => write(connection, &record),
        })
        .await
    }

    async fn update(&self, id: &str, change: RecordEdit) -> Result<Option<LeaseRecord>> {
        let query = Query::Id(id.into());
        self.write(|connection, _| {
            let Some(mut record) = read(connection, query)?.pop() else { return Ok(None) };
            change(&mut record);
            write(connection, &record)?;
            Ok(Some(record))
        })
        .await
    }

    async fn remove(&self, id: &str) -> Result<()> {
        let id = id.to_owned();
        self.write(|it, _| Ok(it.execute("DELETE FROM leases WHERE id = ?1", [id]).map(drop)?))
            .await
    }

    async fn select(&self, query: Query) -> Result<Vec<LeaseRecord>> {
        self.run(|connection, _| read(connection, query)).await
    }

    async fn transact(&self, work: Transaction) -> Result<()> {
        self.write(|connection, folder| Ok(work(&mut Tables { connection, folder })?)).await
    }

    async fn snapshot(&self, work: Transaction) -> Result<()> {
        self.run(|connection, folder| {
            Ok(work(&mut Tables { connection: &*connection.transaction()?, folder })?)
        })
        .await
    }

    async fn try_lock(&self, name: &str) -> Result<Option<StoreLock>> {
        let name = name.to_owned();
        let lock =
            self.blocking(move |folder| Ok(FileLock::try_new(&folder.join("locks"), &name)?));
        Ok(lock.await?.map(|lock| Box::new(lock) as StoreLock))
    }

    async fn tidy(&self) {
        let _ = self.blocking(|folder| Ok(FileLock::remove_stale(&folder.join("locks"))?)).await;
    }
}
