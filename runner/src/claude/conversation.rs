//! The conversation that a reused lease or a resumed run goes on with.

use sandlease_sandbox_core::{Command, Lease};
use sandlease_stream_json::{Event, FailureKind, Line, Outcome};

use super::ClaudeVersion;
use crate::Result;

const ID_NOTE: &str = "claude.conversation";
const MAX_ID_BYTES: usize = 128;

pub(crate) struct Conversation<'a> {
    lease: &'a Lease,
    resumed: Option<String>,
    noted: Option<String>,
    totals_carry_over: bool,
    /// Later versions also report what each result adds, which needs no correcting.
    has_only_totals: bool,
}

impl<'a> Conversation<'a> {
    pub(crate) fn fresh(lease: &'a Lease) -> Self {
        Self { lease, resumed: None, noted: None, totals_carry_over: false, has_only_totals: false }
    }

    /// The lease's earlier conversation, or else a fresh one.
    pub(crate) fn of(lease: &'a Lease) -> Self {
        let resumed = lease.note(ID_NOTE).filter(|id| !id.is_empty());
        Self { noted: resumed.clone(), resumed, ..Self::fresh(lease) }
    }

    pub(crate) fn resumed(&self) -> Option<&str> {
        self.resumed.as_deref()
    }

    /// Gives the step that notes a new id at once: then even a killed run's conversation is resumed.
    pub(super) fn observe(&mut self, line: &Line) -> Option<impl Future + use<'a>> {
        let id = match line.event() {
            Event::Init(init) => {
                let version = init.version().unwrap_or_default().decode();
                self.totals_carry_over =
                    ClaudeVersion::parse(&version) >= Some(ClaudeVersion::CONFIG_ROOT);
                init.session_id().map(|id| id.decode().into_owned())
            }
            Event::Result(result) => {
                self.has_only_totals = result.model_usage_since_last_result().is_none();
                None
            }
            _ => None,
        };
        let is_plain = |id: &String| {
            id.len() <= MAX_ID_BYTES
                && id.bytes().all(|it| it.is_ascii_alphanumeric() || it == b'-')
        };
        let id = id.filter(|id| is_plain(id) && self.noted.as_ref() != Some(id))?;
        Some(self.lease.set_note(ID_NOTE, self.noted.insert(id).clone()))
    }

    /// Takes Claude Code's figures out of `outcome` if they include earlier runs.
    pub(super) async fn close(self, outcome: &mut Outcome) {
        if outcome.error_kind == Some(FailureKind::PromptTooLong) {
            // Resuming it could only fail the same way.
            let _ = self.lease.set_note(ID_NOTE, "").await;
        }
        if self.resumed.is_some() && self.totals_carry_over && self.has_only_totals {
            (outcome.cost_usd, outcome.tokens) = (None, None);
        }
    }
}

/// The lease's conversation as an archive, which is empty if there is none.
pub(crate) async fn pack(lease: &Lease) -> Result<Vec<u8>> {
    let Some(id) = Conversation::of(lease).resumed else { return Ok(Vec::new()) };
    let pack = Command::shell(include_str!("conversation.sh")).args(["pack", &id]);
    Ok(lease.output(pack).await?.into_stdout()?)
}

/// Makes that the conversation of another lease. If it cannot, the agent starts a fresh one.
pub(crate) async fn unpack(lease: &Lease, archive: Vec<u8>) -> Result<()> {
    let unpack = Command::shell(include_str!("conversation.sh")).arg("unpack");
    let unpacked = lease.exec(unpack).await?.capture(archive).await?;
    let names = String::from_utf8_lossy(&unpacked.stdout);
    let Some(id) = names.trim().strip_suffix(".jsonl") else { return Ok(()) };
    Ok(lease.set_note(ID_NOTE, id).await?)
}
