//! A run's events, queued so that a slow reader never holds up the agent.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::{Context, Poll};

use sandlease_sandbox_core::{Origin, SandboxName};
use sandlease_stream_json::Line;
use serde::{Serialize, Serializer};
use tokio::sync::mpsc;

use super::StepOutput;
use crate::record::TranscriptWriter;
use crate::{Resumed, ReviewState};

const MAX_UNREAD_BYTES: usize = 256 << 20;
/// What a queued line costs beyond its text.
const LINE_OVERHEAD: usize = 512;

/// Something that happened in a run. It serialises as `{"event": "setting_up"}`, with any content
/// under `data`.
#[derive(Clone, Debug, Serialize)]
#[serde(tag = "event", content = "data", rename_all = "snake_case")]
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
    /// Claude Code or the command starts.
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
    /// A line of Claude Code's output. It serialises as its JSON, or if it is bad as text.
    Line(#[serde(serialize_with = "serialize_line")] Line),
    /// The earlier conversation is gone, so the agent starts a fresh one.
    ConversationLost,
    /// This many lines were left out here, as 256 MiB were unread. The outcome counts them all.
    LinesSkipped(u64),
}

impl RunEvent {
    fn size(&self) -> usize {
        match self {
            Self::Line(line) => line.raw().len() + LINE_OVERHEAD,
            Self::Output(text) => text.len() + LINE_OVERHEAD,
            _ => 0,
        }
    }
}

fn serialize_line<S: Serializer>(line: &Line, serializer: S) -> Result<S::Ok, S::Error> {
    match serde_json::from_slice::<serde_json::Value>(line.raw()) {
        Ok(json) => json.serialize(serializer),
        Err(_) => serializer.serialize_str(&String::from_utf8_lossy(line.raw())),
    }
}

pub(super) fn channel(transcript: Option<TranscriptWriter>) -> (Sender, Receiver) {
    let (sender, receiver) = mpsc::unbounded_channel();
    let unread = Arc::new(AtomicUsize::new(0));
    (
        Sender { queue: sender, unread: unread.clone(), skipped: 0, transcript },
        Receiver { queue: receiver, unread },
    )
}

pub(crate) struct Sender {
    queue: mpsc::UnboundedSender<RunEvent>,
    unread: Arc<AtomicUsize>,
    skipped: u64,
    transcript: Option<TranscriptWriter>,
}

impl Sender {
    pub(crate) fn send(&mut self, event: RunEvent) {
        if let (RunEvent::Line(line), Some(transcript)) = (&event, &mut self.transcript) {
            transcript.push(line.raw());
        }
        let size = event.size();
        if size > 0 && self.unread.load(Relaxed) + size > MAX_UNREAD_BYTES {
            self.skipped += 1;
            return;
        }
        self.report_skipped();
        self.unread.fetch_add(size, Relaxed);
        let _ = self.queue.send(event);
    }

    fn report_skipped(&mut self) {
        if self.skipped > 0 {
            let _ = self.queue.send(RunEvent::LinesSkipped(std::mem::take(&mut self.skipped)));
        }
    }
}

impl Drop for Sender {
    fn drop(&mut self) {
        self.report_skipped();
    }
}

#[derive(Debug)]
pub(super) struct Receiver {
    queue: mpsc::UnboundedReceiver<RunEvent>,
    unread: Arc<AtomicUsize>,
}

impl Receiver {
    pub(super) fn poll(&mut self, context: &mut Context<'_>) -> Poll<Option<RunEvent>> {
        self.queue.poll_recv(context).map(|event| {
            event.inspect(|event| {
                self.unread.fetch_sub(event.size(), Relaxed);
            })
        })
    }

    pub(super) fn close(&mut self) {
        self.queue.close();
        while self.queue.try_recv().is_ok() {}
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
        let events: Vec<_> = std::iter::from_fn(|| receiver.queue.try_recv().ok()).collect();
        assert!(matches!(events[255..], [RunEvent::Line(_), RunEvent::LinesSkipped(44)]));
    }
}
