//! Writes records.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use sandlease_sandbox_core::{Command, Identity, LeaseRecord, Place, RunId, random_id};
use sandlease_stream_json::FailureKind;
use serde::Serialize;
use serde_json::{Value, json};

use super::layout::{self, ADOPTED, Fields, STARTED, TRANSCRIPTS, cannot};
use super::{Records, RunRecord, Secrets, TranscriptWriter};
use crate::run::Work;
use crate::settings::Stored;
use crate::{Result, Settings, Task};

/// Adds to one record. A run that it started counts as live until it ends or the last clone goes.
#[derive(Clone, Debug, Default)]
pub(crate) struct Recorder {
    file: Option<Arc<File>>,
    path: PathBuf,
    link: PathBuf,
    /// What has been added, so that a run knows its record even if that cannot be written.
    fields: Arc<Mutex<Fields>>,
    pub(crate) secrets: Secrets,
}

impl Records {
    /// Starts the record of a run.
    pub(crate) fn start(&self, task: &Task, settings: Stored, place: &Place) -> Result<Recorder> {
        self.adopt_once()?;
        let (lease, api) = (&task.lease, task.api());
        let id = RunId::from(lease.identity.run.as_deref().unwrap_or_default());
        // A reviewer's prompt is a copy of the diff.
        let review = task.reviews.as_ref().map(|run| format!("Review run {run}"));
        let command = if let Work::Command(it, _) = &task.work { Some(typed(it)) } else { None };
        let started = json!({
            "prompt": api.map(|_| review.as_deref().unwrap_or(&task.prompt)),
            "command": command,
            "earlier_prompts": task.earlier_prompts,
            "resumes": task.resumes(),
            "reviews": task.reviews,
            "settings": settings,
            "workspace": lease.source.as_ref().map(|it| it.to_string_lossy()),
            "labels": lease.labels,
            "company": lease.identity.company,
            "agent": lease.identity.agent,
            "issue": lease.identity.issue,
            "provider": place.provider,
            "harness": api.map(|api| api.agent.name()),
            "conversations": api.and_then(|api| api.agent.conversations()),
            "model": api.and(task.settings.model.as_deref()),
            "cost_usd": api.is_none_or(|api| api.is_metered).then_some(0.0),
        });
        let mut first = layout::first_line(&id, SystemTime::now(), started);
        first.extend(layout::fields(&task.attempt));
        let secrets = Secrets::of(
            lease.access.routes.iter().chain(task.apis().iter().map(|it| it.route())),
            &id,
        );
        self.create(first, secrets)
    }

    /// Starts the record of a run that another program drives.
    pub(crate) fn start_observed(&self, id: &str, lease: &LeaseRecord) -> Result<Recorder> {
        self.adopt_once()?;
        let Identity { company, agent, issue, .. } = &lease.identity;
        let started = json!({
            "company": company, "agent": agent, "issue": issue, "labels": lease.labels,
            "provider": lease.place.provider, "lease_id": lease.id, "sandbox": lease.sandbox,
        });
        let first = layout::first_line(id, SystemTime::now(), started);
        self.create(first, Secrets::default()).inspect(Recorder::claim_id)
    }

    /// Says why an [observed](crate::Observed) run failed, unless its record has a cause already.
    pub fn mark_failed(&self, id: &str, kind: FailureKind, message: &str) {
        if self.get(id).is_ok_and(|it| it.error_kind.is_none()) {
            self.reopen(id).fail(kind.code(), message);
        }
    }

    pub(super) fn create(&self, first: Fields, secrets: Secrets) -> Result<Recorder> {
        let text = |key| first.get(key).and_then(Value::as_str).unwrap_or_default();
        let hour = self.folder.join(STARTED).join(layout::hour(text("started_at")));
        let (path, link) = (hour.join(random_id()? + ".jsonl"), self.link(text("id")));
        let file = layout::create(&path).map_err(cannot("create", &path))?;
        let locked = file.lock();
        let (file, secrets) = (Some(file.into()), secrets.and(&self.secrets()));
        let recorder = Recorder { file, path, link, fields: Arc::default(), secrets };
        let written = locked.and_then(|()| recorder.append(first));
        if let Err(error) = written.and_then(|()| layout::create_parent(&recorder.link)) {
            let _ = fs::remove_file(&recorder.path);
            return Err(cannot("write", &recorder.path)(error));
        }
        if !recorder.link.exists() {
            recorder.claim_id();
        }
        Ok(recorder)
    }

    /// Adds to the record that a run id names, if there is one.
    pub(crate) fn reopen(&self, id: &str) -> Recorder {
        let link = self.link(id);
        if !link.exists() && self.changes.contains(id) {
            let _ = self.adopt_all().inspect_err(warn);
        }
        let file = File::options().append(true).open(&link);
        file.as_ref().err().filter(|error| !layout::is_missing(error)).inspect(warn);
        let (file, secrets) = (file.ok().map(Into::into), self.secrets());
        Recorder { file, path: link.clone(), link, fields: Arc::default(), secrets }
    }

    fn adopt_once(&self) -> Result<()> {
        if self.folder.join(ADOPTED).exists() { Ok(()) } else { self.adopt_all() }
    }

    /// Gives a record to each change set that has none.
    pub(super) fn adopt_all(&self) -> Result<()> {
        let mut is_whole = true;
        for saved in self.unrecorded()? {
            // Another process may have been quicker.
            let adopted = self.orphan(&saved).and_then(|it| self.create(it, Secrets::default()));
            is_whole &= adopted.map(|record| record.withdraw()).is_ok();
        }
        if is_whole {
            let _ = layout::create(&self.folder.join(ADOPTED));
        }
        Ok(())
    }
}

impl Recorder {
    /// One that keeps its record in memory alone.
    pub(crate) fn unsaved(id: &str) -> Self {
        let first = layout::first_line(id, SystemTime::now(), ());
        Self { fields: Arc::new(first.into()), ..Self::default() }
    }

    fn append(&self, mut keys: Fields) -> io::Result<()> {
        keys.entry("updated_at").or_insert_with(|| layout::timestamp(SystemTime::now()).into());
        let line = self.secrets.mask(format!("{}\n", Value::from(keys)).into_bytes());
        self.fields.lock().extend(serde_json::from_slice::<Fields>(&line).unwrap_or_default());
        self.file.iter().try_for_each(|file| layout::append(file, &line))
    }

    /// Lays these keys over the record's. A run goes on though its record cannot.
    pub(crate) fn add(&self, keys: impl Serialize) {
        let _ = self.append(layout::fields(keys)).inspect_err(warn);
    }

    pub(crate) fn set(&self, key: &str, value: impl Serialize) {
        self.add(BTreeMap::from([(key, value)]));
    }

    pub(crate) fn fail(&self, error_kind: &str, error_message: &str) {
        self.add(json!({"error_kind": error_kind, "error_message": error_message}));
    }

    /// Has a run that has ended count as live again.
    pub(crate) fn hold(&self) {
        let _ = self.file.as_ref().map(|file| file.try_lock());
    }

    pub(crate) fn mark_ended(&self) {
        self.set("ended_at", layout::timestamp(SystemTime::now()));
    }

    /// Ends the record, and gives it.
    pub(crate) fn end(&self) -> RunRecord {
        self.mark_ended();
        let _ = self.file.as_ref().map(|file| file.unlock());
        RunRecord::of(self.fields.lock().clone(), false).unwrap_or_default()
    }

    /// Whether the run id names this record.
    pub(crate) fn has_id(&self) -> bool {
        self.link.canonicalize().ok() == self.path.canonicalize().ok()
    }

    /// Makes the run id name this record, in place of an earlier one's.
    pub(crate) fn claim_id(&self) {
        let (mut target, spare): (PathBuf, _) = ("..".into(), self.path.file_name());
        target.extend(self.path.iter().skip(self.link.iter().count() - 2));
        let spare = self.link.with_file_name(".").join(spare.unwrap_or_default());
        let linked = symlink(target, &spare).and_then(|()| fs::rename(&spare, &self.link));
        let _ = linked.inspect_err(warn);
    }

    /// For a run that got no sandbox: if its id names another run, it was never one of its own.
    pub(crate) fn withdraw(&self) {
        if !self.has_id() {
            let _ = fs::remove_file(&self.path);
        }
    }

    /// Opens the transcript, and keeps the private settings beside it, both for `ttl` from now.
    pub(crate) fn transcript(
        &self,
        records: &Records,
        ttl: Duration,
        settings: &Settings,
    ) -> Result<TranscriptWriter> {
        let last_day = layout::day(SystemTime::now() + ttl);
        let place = Path::new(&last_day).join(self.path.file_stem().unwrap_or_default());
        let path =
            |extension| records.folder.join(TRANSCRIPTS).join(&place).with_extension(extension);
        let file = layout::create(&path("jsonl")).map_err(cannot("create", &path("jsonl")))?;
        self.set("transcript_path", &place);
        let mut private = settings.private();
        // A credential is never stored, and a masked value would be a wrong one.
        for values in private.values_mut().filter_map(Value::as_object_mut) {
            values.retain(|_, value| !self.secrets.is_in(value.to_string().as_bytes()));
        }
        if !private.is_empty() {
            let text = json!({"version": layout::VERSION, "settings": private}).to_string();
            let written =
                layout::create(&path("json")).and_then(|mut it| it.write_all(text.as_bytes()));
            written.map_err(cannot("write", &path("json")))?;
        }
        Ok(TranscriptWriter::new(file, self.clone()))
    }
}

/// A command as it would be typed in a shell.
fn typed(command: &Command) -> String {
    let words =
        [command.get_program()].into_iter().chain(command.get_args().iter().map(AsRef::as_ref));
    Vec::from_iter(words.map(|word| crate::quoted(&word.to_string_lossy()))).join(" ")
}

fn warn(error: &impl std::fmt::Display) {
    tracing::warn!(%error, "the run's record could not be added to");
}
