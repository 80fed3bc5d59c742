//! The conversation that a reused lease or a resumed run goes on with.

use std::{fs, io};

use sandlease_sandbox_core::{Command, Lease, joined};
use sandlease_stream_json::{Event, Line};
use tokio::task::spawn_blocking;

use super::Agent;
use crate::error::{Error, ErrorKind, Result, blocking};
use crate::record::{Records, Secrets};

const MAX_ID_BYTES: usize = 128;
const UUID_BYTES: usize = 36;

/// The id of this agent's, as its lease has it noted.
pub(crate) fn of(lease: &Lease, agent: &str) -> Option<String> {
    lease.note(&key(agent)).filter(|id| !id.is_empty())
}

pub(super) async fn note(lease: &Lease, agent: &str, id: String) -> Result<()> {
    Ok(lease.set_note(key(agent), id).await?)
}

fn key(agent: &str) -> String {
    format!("{agent}.conversation")
}

pub(super) fn begun_by(line: &Line) -> Option<String> {
    let Event::Init(init) = line.event() else { return None };
    let id = String::from(init.session_id()?);
    let is_plain = id.bytes().all(|it| it.is_ascii_alphanumeric() || it == b'-');
    (is_plain && id.len() <= MAX_ID_BYTES).then_some(id)
}

fn script(folder: &str) -> Command {
    Command::shell(format!("folder={folder}\n{}", include_str!("conversation.sh")))
}

/// Keeps the lease's conversation with the run's record, if that keeps a transcript.
pub(crate) async fn save(
    records: &Records,
    run: &str,
    lease: &Lease,
    secrets: &Secrets,
) -> Result<()> {
    let Some(kept) = records.conversation(run) else { return Ok(()) };
    let Some(id) = of(lease, &kept.harness) else { return Ok(()) };
    let archive = lease.output(script(&kept.folder).args(["pack", &id])).await?.into_stdout()?;
    let archive = records.secrets().and(secrets).mask(archive);
    if archive.is_empty() {
        return Ok(());
    }
    let write = move || -> io::Result<()> {
        let file = tempfile::NamedTempFile::new_in(kept.file.parent().unwrap_or(&kept.file))?;
        fs::write(&file, archive)?;
        Ok(file.persist(kept.file).map(drop)?)
    };
    blocking(|| write().map_err(|error| Error::new(ErrorKind::Storage, error.to_string()))).await
}

/// Makes that the conversation of another lease. If it cannot, the agent starts a fresh one.
pub(crate) async fn restore(
    records: &Records,
    run: &str,
    lease: &Lease,
    agent: &dyn Agent,
) -> Result<()> {
    let kept = records.conversation(run).filter(|it| it.harness == agent.name());
    let Some((kept, folder)) = kept.zip(agent.conversations()) else { return Ok(()) };
    let Ok(archive) = joined(spawn_blocking(|| fs::read(kept.file))).await? else { return Ok(()) };
    let unpacked = lease.exec(script(folder).arg("unpack")).await?.capture(archive).await?;
    let names = String::from_utf8_lossy(&unpacked.stdout);
    let Some(name) = names.trim().strip_suffix(".jsonl") else { return Ok(()) };
    let id = name.get(name.len().saturating_sub(UUID_BYTES)..).unwrap_or(name);
    note(lease, agent.name(), id.to_owned()).await
}
