use std::path::Path;

use rusqlite::{Connection, OptionalExtension, params};

use super::error::explain;
use crate::{Documents, Result};

pub(super) const SCHEMA: &str = "
    CREATE TABLE documents (
        kind TEXT NOT NULL, key TEXT NOT NULL, json TEXT NOT NULL, PRIMARY KEY (kind, key)
    ) STRICT;
    CREATE TABLE logs (number INTEGER PRIMARY KEY, log TEXT NOT NULL, json TEXT NOT NULL) STRICT;
    CREATE TRIGGER logs_stay BEFORE UPDATE ON logs BEGIN SELECT RAISE(ABORT, 'append only'); END;
    CREATE TRIGGER logs_last BEFORE DELETE ON logs BEGIN SELECT RAISE(ABORT, 'append only'); END;";

pub(super) struct Tables<'a> {
    pub(super) connection: &'a Connection,
    pub(super) folder: &'a Path,
}

impl Tables<'_> {
    fn run<T>(&self, work: impl FnOnce(&Connection) -> rusqlite::Result<T>) -> Result<T> {
        work(self.connection).map_err(|error| explain(self.folder, error.into()))
    }
}

impl Documents for Tables<'_> {
    fn scan(&self, kind: &str, prefix: &str) -> Result<Vec<String>> {
        let sql =
            "SELECT json FROM documents WHERE kind = ?1 AND key BETWEEN ?2 AND ?3 ORDER BY key";
        let end = format!("{prefix}{}", char::MAX);
        self.run(|it| it.prepare(sql)?.query_map([kind, prefix, &end], |row| row.get(0))?.collect())
    }

    fn get(&self, kind: &str, key: &str) -> Result<Option<String>> {
        let sql = "SELECT json FROM documents WHERE kind = ?1 AND key = ?2";
        self.run(|it| it.query_row(sql, [kind, key], |row| row.get(0)).optional())
    }

    fn set(&mut self, kind: &str, key: &str, json: Option<&str>) -> Result<()> {
        let written = self.run(|it| match json {
            Some(json) => it
                .execute("INSERT OR REPLACE INTO documents VALUES (?1, ?2, ?3)", [kind, key, json]),
            None => it.execute("DELETE FROM documents WHERE kind = ?1 AND key = ?2", [kind, key]),
        });
        written.map(drop)
    }

    fn append(&mut self, log: &str, json: &str) -> Result<()> {
        self.run(|it| it.execute("INSERT INTO logs (log, json) VALUES (?1, ?2)", [log, json]))
            .map(drop)
    }

    fn entries(&self, log: &str, after: u64, limit: usize) -> Result<Vec<(u64, String)>> {
        let sql =
            "SELECT number, json FROM logs WHERE log = ?1 AND number > ?2 ORDER BY number LIMIT ?3";
        let (after, limit) =
            (i64::try_from(after).unwrap_or(i64::MAX), i64::try_from(limit).unwrap_or(-1));
        let entry =
            |row: &rusqlite::Row<'_>| Ok((row.get::<_, i64>(0)?.unsigned_abs(), row.get(1)?));
        self.run(|it| it.prepare(sql)?.query_map(params![log, after, limit], entry)?.collect())
    }
}
