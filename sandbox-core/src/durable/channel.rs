//! One command of a session. Each stream has its own credit, so that none holds up another.

use std::sync::Arc;

use bytes::Bytes;
use tokio::sync::{Semaphore, mpsc, oneshot};

use super::link::{CHUNK, Frame};
use crate::{Control, Driver, Ending, Execution, Input, Output, Signal};

/// The unread bytes that each stream may have in flight. `relay.pl` has the same figure.
const WINDOW: usize = 1 << 20;

type Outbox = mpsc::UnboundedSender<Frame>;

pub(super) struct Channel {
    pub(super) is_socket: bool,
    outputs: [Stream; 2],
    input_credit: Arc<Semaphore>,
    ending: Option<oneshot::Sender<Ending>>,
}

struct Stream {
    queue: Option<mpsc::UnboundedSender<Bytes>>,
    unread: usize,
}

impl Channel {
    pub(super) fn open(id: u32, is_socket: bool, outbox: &Outbox) -> (Self, Execution) {
        let (execution, Driver { stdin, stdout, stderr, mut control }) = Execution::channel();
        let input_credit = Arc::new(Semaphore::new(WINDOW));
        let input = feed(id, stdin, input_credit.clone(), outbox.clone());
        let ((ending, ended), signals) = (oneshot::channel(), outbox.clone());
        tokio::spawn(async move {
            let serve = async {
                tokio::join!(input, pass_signals(id, &mut control, signals));
                std::future::pending().await
            };
            let ended = tokio::select! { ended = ended => ended, never = serve => never };
            control.end(ended.unwrap_or(Ending::Lost));
        });
        let outputs = [(b'1', stdout), (b'2', stderr)].map(|(kind, to)| {
            let (queue, queued) = mpsc::unbounded_channel();
            tokio::spawn(deliver(kind, id, queued, to, outbox.clone()));
            Stream { queue: Some(queue), unread: 0 }
        });
        (Self { is_socket, outputs, input_credit, ending: Some(ending) }, execution)
    }

    fn output(&mut self, kind: u8) -> Option<&mut Stream> {
        self.outputs.get_mut(usize::from(kind.checked_sub(b'1')?))
    }

    pub(super) fn note_sent(&mut self, frame: &Frame) {
        if let Some(stream) = self.output(frame.kind) {
            stream.unread = stream.unread.saturating_sub(frame.count().unwrap_or(0));
        }
    }

    /// `None` for a frame that the relay would never send.
    pub(super) fn take(&mut self, frame: Frame) -> Option<()> {
        match frame.kind {
            b'0' if frame.payload.is_empty() => self.input_credit.close(),
            b'0' => {
                let room = WINDOW - self.input_credit.available_permits();
                self.input_credit.add_permits(frame.count().filter(|count| *count <= room)?);
            }
            b'E' => {
                let ending = match frame.count()? {
                    -1 => Ending::TimedOut,
                    status if status & 0x7f == 0 => Ending::Exited(status >> 8),
                    status => Ending::Signaled(status & 0x7f),
                };
                let _ = self.ending.take()?.send(ending);
            }
            kind if frame.payload.is_empty() => drop(self.output(kind)?.queue.take()?),
            kind => {
                let stream = self.output(kind)?;
                stream.unread += frame.payload.len();
                let _ =
                    stream.queue.as_ref().filter(|_| stream.unread <= WINDOW)?.send(frame.payload);
            }
        }
        Some(())
    }

    pub(super) fn is_done(&self) -> bool {
        self.ending.is_none() && self.outputs.iter().all(|stream| stream.queue.is_none())
    }
}

async fn feed(id: u32, mut input: Output, credit: Arc<Semaphore>, outbox: Outbox) {
    while let Some(mut bytes) = input.chunk().await {
        while !bytes.is_empty() {
            let chunk = bytes.split_to(bytes.len().min(CHUNK));
            let size = u32::try_from(chunk.len()).unwrap_or(u32::MAX);
            let Ok(permit) = credit.acquire_many(size).await else { return };
            permit.forget();
            let _ = outbox.send(Frame::new(b'0', id, chunk));
        }
    }
    let _ = outbox.send(Frame::new(b'0', id, ""));
}

async fn pass_signals(id: u32, control: &mut Control, outbox: Outbox) {
    while control.signal().await == Some(Signal::Interrupt) {
        let _ = outbox.send(Frame::new(b'S', id, "INT"));
    }
    let _ = outbox.send(Frame::new(b'S', id, "KILL"));
}

async fn deliver(
    kind: u8,
    id: u32,
    mut queued: mpsc::UnboundedReceiver<Bytes>,
    to: Input,
    outbox: Outbox,
) {
    let mut owed = 0;
    while let Some(chunk) = queued.recv().await {
        owed += chunk.len();
        let _ = to.write(chunk).await;
        if owed >= WINDOW / 4 {
            let _ = outbox.send(Frame::counting(kind, id, std::mem::take(&mut owed)));
        }
    }
}
