//! What goes wrong with the SQLite store, and what to do about it.

use std::path::Path;

use rusqlite::ErrorCode;

use crate::{Error, ErrorKind, describe_largest};

#[derive(Debug, thiserror::Error)]
pub(super) enum Fault {
    #[error(transparent)]
    Sqlite(#[from] rusqlite::Error),
    #[error(transparent)]
    Io(#[from] std::io::Error),
    #[error(transparent)]
    Record(#[from] serde_json::Error),
    #[error(transparent)]
    Other(#[from] Error),
    #[error("its format is version {0}, and this program knows up to {1}")]
    Newer(i64, i64),
    #[error("it has lost its latest writes")]
    Behind,
    #[error("it was moved or deleted while in use")]
    Moved,
}

pub(super) fn explain(folder: &Path, fault: Fault) -> Error {
    use std::io::ErrorKind as Io;
    if let Fault::Other(error) = fault {
        return error;
    }
    const FULL: &str = "free some disk space, as by removing leases or saved change sets";
    const DENIED: &str = "make the folder writable for this user, or use another state folder";
    const DAMAGED: &str = "it is damaged: restore the folder from a backup, or move it \
                           aside to start afresh";
    let remedy = match &fault {
        Fault::Newer(..) => "upgrade sandlease",
        Fault::Moved => {
            "its sandboxes are kept: move it back, or use its new place as the state folder"
        }
        Fault::Record(_) => DAMAGED,
        Fault::Behind => {
            "it is damaged, or from a backup: restore leases.db with leases.db-wal, or delete \
             leases.lock to go on without the lost leases"
        }
        Fault::Sqlite(error) => match error.sqlite_error_code() {
            Some(ErrorCode::DiskFull) => FULL,
            Some(ErrorCode::SystemIoFailure) => "free some disk space, or check the disk",
            Some(ErrorCode::DatabaseBusy) => "another process has kept it locked; end that one",
            Some(ErrorCode::ReadOnly | ErrorCode::CannotOpen | ErrorCode::PermissionDenied) => {
                DENIED
            }
            _ => DAMAGED,
        },
        Fault::Io(error) if matches!(error.kind(), Io::StorageFull | Io::QuotaExceeded) => FULL,
        Fault::Io(_) | Fault::Other(_) => DENIED,
    };
    let mut message =
        format!("cannot use the lease store in {}: {fault}; {remedy}", folder.display());
    if remedy == FULL {
        message += &format!("; {}", describe_largest(folder, vec![folder.to_owned()]));
        return Error::new(ErrorKind::Storage, message)
            .with_source(std::io::Error::from(Io::StorageFull));
    }
    Error::new(ErrorKind::Storage, message)
}
