//! The conversation that a reused lease goes on with, and what it had cost before.

use sandlease_sandbox_core::Lease;
use sandlease_stream_json::{Event, FailureKind, Line, Outcome, Tokens};

const ID_NOTE: &str = "claude.conversation";
const TOTALS_NOTE: &str = "claude.totals";
const MAX_ID_BYTES: usize = 128;
/// From this version on, a resumed conversation's totals include its earlier runs.
const TOTALS_CARRY_OVER: [u32; 3] = [2, 1, 277];

type Totals = (f64, Tokens);

pub(super) struct Conversation<'a> {
    lease: &'a Lease,
    resumed: Option<String>,
    noted: Option<String>,
    earlier_totals: Option<Totals>,
    totals_carry_over: bool,
    /// Later versions also report what each result adds, which needs no correcting.
    has_only_totals: bool,
}

impl<'a> Conversation<'a> {
    pub(super) fn fresh(lease: &'a Lease) -> Self {
        Self {
            lease,
            resumed: None,
            noted: None,
            earlier_totals: None,
            totals_carry_over: false,
            has_only_totals: false,
        }
    }

    /// The lease's earlier conversation, or else a fresh one.
    pub(super) async fn of(lease: &'a Lease) -> Self {
        let resumed = lease.note(ID_NOTE).filter(|id| !id.is_empty());
        let earlier_totals = lease.note(TOTALS_NOTE).and_then(|it| serde_json::from_str(&it).ok());
        if earlier_totals.is_some() {
            // They are out of date from here on, also if this run is killed.
            let _ = lease.set_note(TOTALS_NOTE, "").await;
        }
        Self { noted: resumed.clone(), resumed, earlier_totals, ..Self::fresh(lease) }
    }

    pub(super) fn resumed(&self) -> Option<&str> {
        self.resumed.as_deref()
    }

    /// Gives an id that is new, to [`note`] at once: then even a killed run's conversation is resumed.
    pub(super) fn observe(&mut self, line: &Line) -> Option<String> {
        let id = match line.event() {
            Event::Init(init) => {
                let version = init.version().unwrap_or_default().decode();
                let numbers = version.split('.').map_while(|number| number.parse::<u32>().ok());
                self.totals_carry_over = numbers.ge(TOTALS_CARRY_OVER);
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
        Some(self.noted.insert(id).clone())
    }

    /// Leaves in `outcome` only what this run spent, or unknown if that cannot be told.
    pub(super) async fn close(self, outcome: &mut Outcome, exited_by_itself: bool) {
        if outcome.error_kind == Some(FailureKind::PromptTooLong) {
            // Resuming it could only fail the same way.
            let _ = self.lease.set_note(ID_NOTE, "").await;
        }
        if !(self.totals_carry_over && self.has_only_totals) {
            return;
        }
        let totals = outcome.cost_usd.zip(outcome.tokens);
        // A Claude Code that is killed does not save its totals.
        if exited_by_itself && let Ok(json) = serde_json::to_string(&totals) {
            let _ = self.lease.set_note(TOTALS_NOTE, json).await;
        }
        if self.resumed.is_some() {
            let spent = totals.zip(self.earlier_totals).and_then(|(now, then)| since(now, then));
            (outcome.cost_usd, outcome.tokens) = spent.unzip();
        }
    }
}

pub(super) async fn note(lease: &Lease, id: String) {
    let _ = lease.set_note(ID_NOTE, id).await;
}

fn since((cost, mut tokens): Totals, (earlier_cost, earlier): Totals) -> Option<Totals> {
    tokens.input = tokens.input.checked_sub(earlier.input)?;
    tokens.output = tokens.output.checked_sub(earlier.output)?;
    tokens.cache_read = tokens.cache_read.checked_sub(earlier.cache_read)?;
    tokens.cache_creation = tokens.cache_creation.checked_sub(earlier.cache_creation)?;
    (cost >= earlier_cost).then_some((cost - earlier_cost, tokens))
}
