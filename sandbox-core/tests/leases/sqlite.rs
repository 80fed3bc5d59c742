//! The store on disk.

use super::*;

/// What format 1 wrote. Every later release must open it whole.
const VERSION_1: &str = include_str!("store-v1.sql");

fn folder_with(sql: &str) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    rusqlite::Connection::open(folder.path().join("leases.db"))
        .unwrap()
        .execute_batch(sql)
        .unwrap();
    folder
}

#[tokio::test]
async fn a_store_of_version_1_opens_whole() {
    let folder = folder_with(VERSION_1);
    let store = SqliteStore::open(folder.path()).unwrap();
    assert_eq!(store.id(), "00c0ffee00c0ffee");
    let stored: serde_json::Value =
        serde_json::from_str(VERSION_1.split('\'').find(|it| it.starts_with('{')).unwrap())
            .unwrap();
    for query in [Query::All, Query::Key("key:nightly".into()), Query::Run("r1".into())] {
        let read = serde_json::to_value(store.select(query).await.unwrap().remove(0)).unwrap();
        stored.as_object().unwrap().iter().for_each(|(key, value)| assert_eq!(&read[key], value));
    }
}

#[test]
fn a_newer_or_damaged_store_is_refused_and_left_as_it_is() {
    let newer = folder_with(&format!("{VERSION_1}; PRAGMA user_version = 1000"));
    let damaged = tempfile::tempdir().unwrap();
    std::fs::write(damaged.path().join("leases.db"), "not a database, whatever it is").unwrap();
    for (folder, remedy) in [(newer, "upgrade sandlease"), (damaged, "damaged")] {
        let bytes = || std::fs::read(folder.path().join("leases.db")).unwrap();
        let before = bytes();
        let error = SqliteStore::open(folder.path()).unwrap_err();
        assert!(
            error.kind() == ErrorKind::Storage && error.to_string().contains(remedy),
            "{error}"
        );
        assert!(bytes() == before);
    }
}

#[test]
fn a_lock_has_one_holder_among_racing_stores_and_leaves_no_file() {
    let folder = tempfile::tempdir().unwrap();
    let inside = Mutex::new(());
    let race = || {
        let store = SqliteStore::open(folder.path()).unwrap();
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        let try_lock = || runtime.block_on(store.try_lock("k")).unwrap();
        for _lock in std::iter::repeat_with(try_lock).flatten().take(300) {
            let _alone = inside.try_lock().unwrap();
            std::thread::yield_now();
        }
    };
    std::thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(race))));
    assert_eq!(folder.path().join("locks").read_dir().unwrap().count(), 0);
}

#[tokio::test]
async fn a_read_does_not_wait_for_a_writer() {
    const ROWS: Table<u8> = Table::new("row");
    let folder = tempfile::tempdir().unwrap();
    let [writer, reader]: [Arc<dyn LeaseStore>; 2] =
        [(); 2].map(|()| Arc::new(SqliteStore::open(folder.path()).unwrap()) as _);
    let runtime = tokio::runtime::Handle::current();
    let seen_meanwhile = writer.write(move |documents| {
        ROWS.put(documents, "k", &1)?;
        runtime.block_on(reader.read(|documents| ROWS.get(documents, "k")))
    });
    assert_eq!(seen_meanwhile.await.unwrap(), None);
    assert_eq!(writer.read(|documents| ROWS.get(documents, "k")).await.unwrap(), Some(1));
}
