//! Writes records.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::sync::{Arc, PoisonError};
use std::time::{Duration, SystemTime};

use sandlease_sandbox_core::{LeaseRequest, Place, Route, RunId, random_id};
use secrecy::{ExposeSecret, SecretSlice, SecretString};
use serde_json::{Value, json};

use super::layout::{self, IDS, STARTED, TRANSCRIPT_KEY, TRANSCRIPTS, VERSION, cannot, timestamp};
use super::{Records, TranscriptWriter};
use crate::error::{Error, Result};

/// A shorter value is no credential, and may be any word.
const MIN_SECRET_BYTES: usize = 12;
/// Other headers hold such things as a project's name, which paths and ids hold too.
const SECRET_WORDS: [&str; 8] =
    ["auth", "cookie", "credential", "jwt", "key", "pass", "secret", "token"];

/// The credentials that a run's routes hold.
#[derive(Clone, Debug, Default)]
pub(crate) struct Secrets(Arc<[SecretSlice<u8>]>);

impl Secrets {
    pub(crate) fn of<'a>(routes: impl Iterator<Item = &'a Route>, run: &RunId) -> Self {
        let all = routes.flat_map(|route| {
            let is_secret = |name: &str| SECRET_WORDS.iter().any(|word| name.contains(word));
            let headers =
                route.added_headers.iter().filter(move |(name, _)| is_secret(name.as_str()));
            let values = headers.map(|(_, value)| value.as_bytes());
            let values = values.map(|it| it.strip_prefix(b"Bearer ").unwrap_or(it));
            values.chain(route.token.iter().map(|it| it.expose_secret().as_bytes()))
        });
        let all = all.filter(|it| it.len() >= MIN_SECRET_BYTES && *it != run.as_bytes());
        Self(all.map(|it| it.to_vec().into()).collect())
    }

    pub(crate) fn and(&self, more: &Self) -> Self {
        Self(self.0.iter().chain(more.0.iter()).cloned().collect())
    }

    /// Keeps the length, so that an archive stays whole.
    pub(crate) fn mask(&self, mut bytes: Vec<u8>) -> Vec<u8> {
        for secret in self.0.iter().map(ExposeSecret::expose_secret) {
            let found: Vec<_> = memchr::memmem::find_iter(&bytes, secret).collect();
            found.into_iter().for_each(|at| bytes[at..at + secret.len()].fill(b'*'));
        }
        bytes
    }
}

/// The record of a run in progress. The run counts as live until the last clone is dropped.
#[derive(Clone, Debug)]
pub(crate) struct Recorder {
    file: Arc<File>,
    path: PathBuf,
    link: PathBuf,
    pub(crate) secrets: Secrets,
}

impl Records {
    /// Keeps this out of all that these records and their clones write from now on. A run's own
    /// credentials are kept out of its record without this.
    pub fn mask(&self, secret: &SecretString) {
        let secret = secret.expose_secret().as_bytes();
        if secret.len() >= MIN_SECRET_BYTES {
            let mut known = self.secrets.lock().unwrap_or_else(PoisonError::into_inner);
            *known = known.and(&Secrets([secret.to_vec().into()].into()));
        }
    }

    pub(crate) fn secrets(&self) -> Secrets {
        self.secrets.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// Marks a run as failed by a step of yours that followed it, such as an apply.
    pub fn fail(&self, id: &str, kind: &str, message: &str) {
        self.add(id, json!({"error_kind": kind, "error_message": message}));
    }

    /// Has a run that has ended count as live for as long as the result is kept.
    pub(crate) fn hold(&self, id: &str) -> Option<File> {
        File::open(self.link(id)).ok().filter(|file| file.try_lock().is_ok())
    }

    /// Starts the record of a run or a job, with these further keys.
    pub(crate) fn start(
        &self,
        request: &LeaseRequest,
        place: &Place,
        secrets: Secrets,
        mut keys: Value,
    ) -> Result<Recorder> {
        let identity = &request.identity;
        keys["workspace"] = json!(request.source.as_deref().map(Path::to_string_lossy));
        (keys["labels"], keys["provider"]) = (json!(request.labels), json!(place.provider));
        (keys["company"], keys["agent"]) = (json!(identity.company), json!(identity.agent));
        keys["issue"] = json!(identity.issue);
        self.create(identity.run.as_deref().unwrap_or_default(), SystemTime::now(), secrets, keys)
    }

    pub(super) fn create(
        &self,
        id: &str,
        started_at: SystemTime,
        secrets: Secrets,
        mut keys: Value,
    ) -> Result<Recorder> {
        let name = format!("{}.jsonl", random_id()?);
        let path = self.folder.join(STARTED).join(layout::hour(started_at)).join(name);
        let link = self.folder.join(IDS).join(layout::name(id));
        (keys["version"], keys["id"]) = (json!(VERSION), json!(id));
        keys["started_at"] = json!(timestamp(started_at));
        let file = layout::create(&path).map_err(cannot("create", &path))?;
        let secrets = secrets.and(&self.secrets());
        let recorder = Recorder { file: file.into(), path, link, secrets };
        let written = recorder.file.lock().and_then(|()| {
            layout::append(&recorder.file, &recorder.secrets.mask(layout::line(keys)))?;
            layout::create_parent(&recorder.link)
        });
        if let Err(error) = written {
            let _ = fs::remove_file(&recorder.path);
            return Err(cannot("write", &recorder.path)(error));
        }
        if !recorder.link.exists() {
            recorder.claim_id();
        }
        Ok(recorder)
    }

    /// Adds keys to the record that a run id names, if there is one.
    pub(crate) fn add(&self, id: &str, keys: Value) {
        let opened = File::options().append(true).open(self.link(id));
        match opened
            .and_then(|file| layout::append(&file, &self.secrets().mask(layout::line(keys))))
        {
            Err(error) if !layout::is_missing(&error) => warn(&error),
            _ => {}
        }
    }
}

impl Recorder {
    /// A run goes on though its record cannot.
    pub(crate) fn add(&self, keys: Value) {
        let line = self.secrets.mask(layout::line(keys));
        layout::append(&self.file, &line).unwrap_or_else(|error| warn(&error));
    }

    pub(crate) fn fail(&self, error: &Error) {
        self.add(json!({"error_kind": error.code(), "error_message": error.to_string()}));
    }

    pub(crate) fn end(&self) {
        self.add(json!({"ended_at": timestamp(SystemTime::now())}));
    }

    /// Makes the run id name this record, in place of an earlier one's.
    pub(crate) fn claim_id(&self) {
        let (mut target, spare): (PathBuf, _) = ("..".into(), self.path.file_name());
        target.extend(self.path.iter().skip(self.link.iter().count() - 2));
        let spare = self.link.with_file_name(".").join(spare.unwrap_or_default());
        let linked = symlink(target, &spare).and_then(|()| fs::rename(&spare, &self.link));
        linked.unwrap_or_else(|error| warn(&error));
    }

    /// For a run that got no sandbox: if its id names another run, it was never one of its own.
    pub(crate) fn withdraw(&self) {
        if self.link.canonicalize().ok() != self.path.canonicalize().ok() {
            let _ = fs::remove_file(&self.path);
        }
    }

    /// Opens the transcript, which is kept for `ttl` from now.
    pub(crate) fn transcript(&self, records: &Records, ttl: Duration) -> Result<TranscriptWriter> {
        let last_day = layout::day(SystemTime::now() + ttl);
        let place = Path::new(&last_day).join(self.path.file_stem().unwrap_or_default());
        let path = records.folder.join(TRANSCRIPTS).join(&place).with_extension("jsonl");
        let file = layout::create(&path).map_err(cannot("create", &path))?;
        self.add(json!({TRANSCRIPT_KEY: place}));
        Ok(TranscriptWriter::new(file, self.clone()))
    }
}

fn warn(error: &std::io::Error) {
    tracing::warn!(%error, "the run's record could not be added to");
}
