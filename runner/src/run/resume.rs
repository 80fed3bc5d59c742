//! Takes a run's changes and conversation to a new sandbox.

use std::path::Path;
use std::time::{Duration, Instant};
use std::{fs, io};

use sandlease_sandbox_core::{Command, ErrorKind::Busy, Lease, Reuse, RunId};

use super::conversation::ID_NOTE;
use super::{Job, Runner, Task, kept};
use crate::error::{Error, ErrorKind, Result, blocking};
use crate::record::Secrets;
use crate::{ChangeSet, Records, RunStatus, Workspace};

const FETCH_TIME: Duration = Duration::from_secs(300);

/// Claude Code keeps a conversation, and a folder of what it refers to, under its working folder.
const PACK: &str = r#"for file in "${CLAUDE_CONFIG_DIR:-$HOME/.claude}"/projects/*/"$1.jsonl"; do
        cd "${file%/*}" && [ -f "$file" ] && TAR_OPTIONS= exec tar --create --file - -- "$1"*
    done; exit 0"#;
const UNPACK: &str = r#"folder=$(pwd -P | perl -CS -pe 'chomp; s/[^a-zA-Z0-9]/-/g') &&
    folder=${CLAUDE_CONFIG_DIR:-$HOME/.claude}/projects/$folder && mkdir -p "$folder" && cd "$folder" &&
    TAR_OPTIONS= tar --extract --no-same-owner --file - && ls -- *.jsonl"#;

/// What a run starts with, beyond its workspace.
#[derive(Default)]
pub(super) struct Inheritance {
    changes: Option<ChangeSet>,
    conversation: Option<Vec<u8>>,
}

impl Runner {
    /// Gives a task that resumes a run whatever of that run's it does not state itself.
    pub(super) fn continue_task(&self, task: &mut Task) -> Result<()> {
        let Some(id) = &task.resumes else { return Ok(()) };
        let run = self.records.get(id)?;
        if run.status == RunStatus::Running {
            let message = format!("run {id:?} is in progress; resume it once it has ended");
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        if let (None, Some(root)) = (task.workspace.root(), &run.workspace) {
            task.workspace = Workspace::folder(root)?;
        }
        (task.earlier_prompts, task.lease.reuse) = (run.prompts(), Reuse::PerRun);
        task.model = task.model.take().or(run.model);
        for (key, value) in run.labels {
            task.lease.labels.entry(key).or_insert(value);
        }
        Ok(())
    }

    pub(super) async fn inheritance(&self, from: Option<&RunId>) -> Result<Inheritance> {
        let Some(id) = from else { return Ok(Inheritance::default()) };
        let start = Instant::now();
        let changes = loop {
            match self.changes(id).await {
                // Another resume is fetching them.
                Err(error)
                    if error.sandbox_kind() == Some(Busy) && start.elapsed() < FETCH_TIME =>
                {
                    tokio::time::sleep(Duration::from_millis(250)).await;
                }
                changes => break changes,
            }
        };
        let changes = match changes {
            Ok(set) if set.is_incomplete() && self.lease_with(id).await?.is_some() => {
                let message =
                    format!("run {id:?} cannot go on yet: {}", kept::what_is_missing(&set));
                return Err(Error::new(ErrorKind::InvalidInput, message));
            }
            Err(error) if error.kind() == ErrorKind::NotFound => {
                let run = self.records.get(id)?;
                let had_work = run.files_changed().map_or(run.cost_usd != Some(0.0), |it| it > 0);
                if had_work && !run.applied {
                    return Err(error);
                }
                // It ended before it had taken over the work of the run that it resumed.
                let is_older = |earlier: &RunId| {
                    !self.records.get(earlier).is_ok_and(|it| it.started_at >= run.started_at)
                };
                if !run.applied && run.resumes.as_ref().is_some_and(is_older) {
                    return Box::pin(self.inheritance(run.resumes.as_ref())).await;
                }
                None
            }
            set => Some(set?),
        };
        let file = self.records.conversation_file(id);
        let conversation = blocking(|| Ok::<_, Error>(file.and_then(|it| fs::read(it).ok())));
        Ok(Inheritance { changes, conversation: conversation.await? })
    }
}

impl Inheritance {
    /// Puts it into a job's fresh copy of the workspace.
    pub(super) async fn hand_to(self, job: &Job) -> Result<()> {
        let lease = job.lease();
        if let Some(changes) = &self.changes {
            job.store().restore(lease, changes).await?;
        }
        let Some(archive) = self.conversation else { return Ok(()) };
        let unpacked = lease.exec(Command::shell(UNPACK)).await?.capture(archive).await?;
        // Without it, the agent starts fresh and is told the earlier prompts.
        let names = String::from_utf8_lossy(&unpacked.stdout);
        let Some(id) = names.trim().strip_suffix(".jsonl") else { return Ok(()) };
        Ok(lease.set_note(ID_NOTE, id).await?)
    }
}

/// Keeps the lease's conversation with the run's record, if that keeps a transcript.
pub(super) async fn save_conversation(
    records: &Records,
    lease: &Lease,
    run_id: &str,
    secrets: &Secrets,
) -> Result<()> {
    let Some(id) = lease.note(ID_NOTE).filter(|id| !id.is_empty()) else { return Ok(()) };
    let Some(path) = records.conversation_file(run_id) else { return Ok(()) };
    let archive = lease.output(Command::shell(PACK).arg(id)).await?.into_stdout()?;
    let archive = records.secrets().and(secrets).mask(archive);
    if archive.is_empty() {
        return Ok(());
    }
    let write = move || -> io::Result<()> {
        let file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(Path::new(".")))?;
        fs::write(&file, archive)?;
        Ok(file.persist(path).map(drop)?)
    };
    blocking(|| write().map_err(|error| Error::new(ErrorKind::Storage, error.to_string()))).await
}
