//! A run's events, queued so that a slow reader never holds up the agent.

use std::mem::take;
use std::sync::Arc;

use sandlease_sandbox_core::{Origin, SandboxName};
use sandlease_stream_json::Line;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

use super::StepOutput;
use crate::record::TranscriptWriter;
use crate::{Resumed, ReviewState};

const MAX_UNREAD_BYTES: usize = 256 << 20;
/// What a queued line costs beyond its text.
const LINE_OVERHEAD: usize = 512;

/// Something that happened in a run.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum RunEvent {
    /// A snapshot is looked for. That takes long while another run makes it.
    FindingSnapshot,
    /// The preparation starts.
    Preparing,
    /// The run has its sandbox, and the copy of its workspace starts.
    Acquired {
        /// The sandbox's name.
        sandbox: SandboxName,
        /// Whether it was reused.
        origin: Origin,
    },
    /// Not all of the earlier run's work went in as it was.
    Merged(Resumed),
    /// The set-up starts.
    SettingUp,
    /// Lines of the preparation's, the set-up's or the check's output. They are the sandbox's text:
    /// escape them for a terminal.
    Output(String),
    /// The agent or the command starts.
    Starting,
    /// A model call waits for money that other calls hold. That time is not the agent's.
    WaitingForMoney {
        /// The budget that has no room, or `None` for the run's cap.
        budget: Option<String>,
    },
    /// The agent has ended, and its changes are being saved.
    Saving,
    /// The changes are saved, and the check starts.
    Checking,
    /// The check has ended. If it failed and may be retried, the agent goes on.
    Checked(StepOutput),
    /// The review has come to this state.
    Review(ReviewState),
    /// The changes are being applied.
    Applying,
    /// A line of the agent's output, as stream-json.
    Line(Line),
    /// The earlier conversation is gone, so the agent starts a fresh one.
    ConversationLost,
    /// This many lines were left out here, as 256 MiB were unread. The outcome counts them all.
    LinesSkipped(u64),
}

/// Each event holds its share of the room until it is read.
type Queued = (RunEvent, Option<OwnedSemaphorePermit>);
pub(super) type Receiver = mpsc::UnboundedReceiver<Queued>;

pub(super) fn channel(transcript: Option<TranscriptWriter>) -> (Sender, Receiver) {
    let ((queue, receiver), room) = (mpsc::unbounded_channel(), Semaphore::new(MAX_UNREAD_BYTES));
    (Sender { queue, room: room.into(), skipped: 0, transcript }, receiver)
}

pub(crate) struct Sender {
    queue: mpsc::UnboundedSender<Queued>,
    room: Arc<Semaphore>,
    skipped: u64,
    transcript: Option<TranscriptWriter>,
}

impl Sender {
    pub(crate) fn send(&mut self, event: RunEvent) {
        if let (RunEvent::Line(line), Some(transcript)) = (&event, &mut self.transcript) {
            transcript.push(line.raw());
        }
        let size = match &event {
            RunEvent::Line(line) => line.raw().len() + LINE_OVERHEAD,
            RunEvent::Output(text) => text.len() + LINE_OVERHEAD,
            _ => 0,
        };
        match self.room.clone().try_acquire_many_owned(size.try_into().unwrap_or(u32::MAX)) {
            Ok(share) => {
                self.report_skipped();
                let _ = self.queue.send((event, Some(share)));
            }
            Err(_) => self.skipped += 1,
        }
    }

    fn report_skipped(&mut self) {
        if self.skipped > 0 {
            let _ = self.queue.send((RunEvent::LinesSkipped(take(&mut self.skipped)), None));
        }
    }
}

impl Drop for Sender {
    fn drop(&mut self) {
        self.report_skipped();
    }
}

#[cfg(test)]
mod tests {
    use sandlease_stream_json::Decoder;

    use super::*;

    #[test]
    fn lines_past_the_limit_are_counted_in_their_place() {
        let text = format!(r#"{{"type":"x","text":"{}"}}"#, "a".repeat((1 << 20) - 1024));
        let line = Decoder::new().decode_bytes(text.into()).next().unwrap();
        let (mut sender, mut receiver) = channel(None);
        (0..300).for_each(|_| sender.send(RunEvent::Line(line.clone())));
        drop(sender);
        let events: Vec<_> = std::iter::from_fn(|| Some(receiver.try_recv().ok()?.0)).collect();
        assert!(matches!(events[255..], [RunEvent::Line(_), RunEvent::LinesSkipped(44)]));
    }
}
