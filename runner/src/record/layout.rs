//! Where records lie, and their format.
//!
//! ```text
//! records/started/2027-01/31T23/KEY.jsonl   a record, filed by the hour in which it started
//! records/ids/NAME                          a link to the record that a run id names
//! records/transcripts/2027-03-02/KEY.*      a transcript, a conversation and private settings, by
//!                                           their last day
//! ```
//!
//! Each line of a record is a JSON object whose keys replace those of the lines before it. So any
//! process can add to one, and a kill loses one line at most. A live run holds its file's lock.

use std::fmt::{Display, Write as _};
use std::fs::{self, DirBuilder, File};
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use sha2::{Digest, Sha256};

use crate::{Error, ErrorKind, Result};

pub(super) const VERSION: u64 = 1;
pub(super) const IDS: &str = "ids";
pub(super) const STARTED: &str = "started";
pub(super) const TRANSCRIPTS: &str = "transcripts";
/// Its presence says that each change set from before there were records has been given one.
pub(super) const ADOPTED: &str = "adopted";

pub(super) type Fields = Map<String, Value>;

pub(super) fn timestamp(time: SystemTime) -> String {
    let mut text = String::new();
    // The formatter panics before 1970 and fails after 9999.
    let _ = write!(text, "{}", humantime::format_rfc3339_millis(time.max(SystemTime::UNIX_EPOCH)));
    if text.is_empty() { "9999-12-31T23:59:59.999Z".to_owned() } else { text }
}

/// The folder below [`STARTED`] for this time. These sort as their times do.
pub(super) fn hour(timestamp: &str) -> PathBuf {
    [0..7, 8..13].into_iter().filter_map(|part| timestamp.get(part)).collect()
}

pub(super) fn day(time: SystemTime) -> String {
    timestamp(time)[..10].to_owned()
}

/// Any start of the id gives a start of this. It ends with a hash, since an id may be long, hold any
/// character, or differ from another only in case.
pub(super) fn name(id: &str) -> String {
    let plain = |it: char| if it.is_ascii_alphanumeric() { it.to_ascii_lowercase() } else { '-' };
    let readable: String = id.chars().take(64).map(plain).collect();
    format!("{readable}.{}", hex::encode(&Sha256::digest(id)[..12]))
}

/// A folder's entries, sorted. One that is missing has none.
pub(super) fn children(folder: &Path) -> Result<Vec<PathBuf>> {
    let all = fs::read_dir(folder).and_then(|all| all.map(|it| Ok(it?.path())).collect());
    let mut all: Vec<_> = match all {
        Err(error) if is_missing(&error) => Vec::new(),
        all => all.map_err(cannot("list", folder))?,
    };
    all.sort();
    Ok(all)
}

/// A stray file where a folder belongs counts too.
pub(super) fn is_missing(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory)
}

/// A new file to append to. It and its folders are for the owner alone.
pub(super) fn create(path: &Path) -> io::Result<File> {
    create_parent(path)?;
    File::options().append(true).create_new(true).mode(0o600).open(path)
}

pub(super) fn create_parent(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path.parent().unwrap_or(path))
}

pub(super) fn fields(line: impl Serialize) -> Fields {
    if let Ok(Value::Object(keys)) = serde_json::to_value(line) { keys } else { Fields::new() }
}

pub(super) fn first_line(id: &str, started_at: SystemTime, rest: impl Serialize) -> Fields {
    let own = json!({"version": VERSION, "id": id, "started_at": timestamp(started_at)});
    fields(rest).into_iter().chain(fields(own)).collect()
}

/// Appends a line whole or not at all.
pub(super) fn append(mut file: &File, line: &[u8]) -> io::Result<()> {
    let before = file.metadata()?.len();
    file.write_all(line).inspect_err(|_| drop(file.set_len(before)))
}

/// All that a record says, or `None` if it is gone or has no line yet.
pub(super) fn read(path: &Path) -> Result<Option<Fields>> {
    let bytes = match fs::read(path) {
        Err(error) if is_missing(&error) => return Ok(None),
        read => read.map_err(cannot("read", path))?,
    };
    let mut fields = Fields::new();
    for line in serde_json::Deserializer::from_slice(&bytes).into_iter::<Fields>() {
        match line {
            Ok(line) => fields.extend(line),
            // It is being written, or its writer was killed.
            Err(error) if error.is_eof() && (!fields.is_empty() || is_live(path)) => break,
            Err(error) => return Err(damaged(path, error)),
        }
    }
    match fields.remove("version").and_then(|it| it.as_u64()) {
        Some(VERSION) => Ok(Some(fields)),
        Some(version) => {
            let path = path.display();
            let message = format!("{path} has format {version}; upgrade sandlease to read it");
            Err(Error::new(ErrorKind::Storage, message))
        }
        None if fields.is_empty() && is_live(path) => Ok(None),
        None => Err(damaged(path, "it has no version")),
    }
}

/// From a record's first line alone.
pub(super) fn started_at(path: &Path) -> Option<SystemTime> {
    #[derive(Deserialize)]
    struct First {
        #[serde(with = "sandlease_sandbox_core::rfc3339")]
        started_at: SystemTime,
    }

    let line = BufReader::new(File::open(path).ok()?).split(b'\n').next()?.ok()?;
    serde_json::from_slice::<First>(&line).ok().map(|it| it.started_at)
}

pub(super) fn is_live(record: &Path) -> bool {
    let is_held = |file: File| matches!(file.try_lock_shared(), Err(fs::TryLockError::WouldBlock));
    File::open(record).is_ok_and(is_held)
}

pub(super) fn damaged(path: &Path, why: impl Display) -> Error {
    let message = format!("the record {} is damaged ({why}); remove it", path.display());
    Error::new(ErrorKind::Storage, message)
}

pub(super) fn cannot(verb: &str, path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |error| {
        let path = path.display();
        let message = format!("cannot {verb} {path}: {error}; check its rights and the free space");
        Error::new(ErrorKind::Storage, message)
    }
}
