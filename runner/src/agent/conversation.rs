//! The conversation that a reused lease or a resumed run goes on with.

use sandlease_sandbox_core::{Command, Lease};
use sandlease_stream_json::{Event, Line};

use super::Agent;
use crate::Result;

const MAX_ID_BYTES: usize = 128;
const UUID_BYTES: usize = 36;

/// One agent's, as its lease has it noted.
pub(crate) struct Conversation<'a> {
    lease: &'a Lease,
    key: String,
    pub(crate) id: Option<String>,
}

impl<'a> Conversation<'a> {
    pub(crate) fn of(lease: &'a Lease, agent: &str) -> Self {
        let key = format!("{agent}.conversation");
        Self { id: lease.note(&key).filter(|id| !id.is_empty()), lease, key }
    }

    /// Gives the step that notes a new id at once: then even a killed run's conversation is resumed.
    pub(super) fn observe(&mut self, line: &Line) -> Option<impl Future + use<'a>> {
        let Event::Init(init) = line.event() else { return None };
        let id = String::from(init.session_id()?);
        let is_plain = id.bytes().all(|it| it.is_ascii_alphanumeric() || it == b'-');
        let is_new = is_plain && id.len() <= MAX_ID_BYTES && self.id.as_ref() != Some(&id);
        is_new.then(|| self.note(id))
    }

    pub(super) fn note(&mut self, id: String) -> impl Future<Output = Result<()>> + use<'a> {
        let (lease, key, id) = (self.lease, self.key.clone(), self.id.insert(id).clone());
        async move { Ok(lease.set_note(&key, id).await?) }
    }
}

fn script(folder: &str) -> Command {
    Command::shell(format!("folder={folder}\n{}", include_str!("conversation.sh")))
}

/// The lease's conversation as an archive, which is empty if there is none.
pub(crate) async fn pack(lease: &Lease, agent: &str, folder: &str) -> Result<Vec<u8>> {
    let Some(id) = Conversation::of(lease, agent).id else { return Ok(Vec::new()) };
    Ok(lease.output(script(folder).args(["pack", &id])).await?.into_stdout()?)
}

/// Makes that the conversation of another lease. If it cannot, the agent starts a fresh one.
pub(crate) async fn unpack(lease: &Lease, agent: &dyn Agent, archive: Vec<u8>) -> Result<()> {
    let Some(folder) = agent.conversations() else { return Ok(()) };
    let unpacked = lease.exec(script(folder).arg("unpack")).await?.capture(archive).await?;
    let names = String::from_utf8_lossy(&unpacked.stdout);
    let Some(name) = names.trim().strip_suffix(".jsonl") else { return Ok(()) };
    let id = name.get(name.len().saturating_sub(UUID_BYTES)..).unwrap_or(name);
    Conversation::of(lease, agent.name()).note(id.to_owned()).await
}
