//! All of one sandbox's commands, as two numbered streams of frames that outlive any connection.

use std::collections::{HashMap, VecDeque};
use std::ops::ControlFlow::{self, Break, Continue};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;
use tokio::time::{Instant, interval_at, sleep_until, timeout};

use super::channel::Channel;
use super::link::{Frame, Link, retry};
use super::{CONNECT_TIMEOUT, Transport};
use crate::{Command, Error, ErrorKind, Execution, Result, Sandbox, random_id};

const RELAY: &str = include_str!("relay.pl");
const RECONNECT_TIMEOUT: Duration = Duration::from_secs(300);
/// The time between pings. After two with no commands the relay is dismissed, and after three with
/// no answer the connection counts as cut.
const QUIET: Duration = Duration::from_secs(15);
const GOODBYE_TIME: Duration = Duration::from_secs(2);
const ACK_EVERY: u64 = 16;

type Started = oneshot::Receiver<Result<Execution>>;

pub(super) struct Start {
    command: Command,
    /// `PORT:NAME` of the listening socket that the command gets, or empty.
    socket: String,
    reply: oneshot::Sender<Result<Execution>>,
}

impl Start {
    pub(super) fn new(command: Command, socket: &str) -> (Self, Started) {
        let (reply, started) = oneshot::channel();
        (Self { command, socket: socket.to_owned(), reply }, started)
    }
}

/// Dropping it ends the task, and with it the connection.
#[derive(Debug)]
pub(super) struct Session {
    pub(super) starts: mpsc::UnboundedSender<Start>,
    task: JoinSet<()>,
}

impl Session {
    pub(super) fn spawn(transport: Arc<dyn Transport>, sandbox: Sandbox) -> Result<Self> {
        let (starts, to_start) = mpsc::unbounded_channel();
        let (outbox, to_send) = mpsc::unbounded_channel();
        let state = State {
            sandbox,
            to_start,
            outbox,
            to_send,
            channels: HashMap::new(),
            last_channel: 0,
            unconfirmed: VecDeque::new(),
            confirmed: 0,
            received: 0,
        };
        let mut task = JoinSet::new();
        task.spawn(state.run(transport, random_id()? + &random_id()?));
        Ok(Self { starts, task })
    }

    pub(super) async fn close(mut self) {
        drop(self.starts);
        let _ = timeout(GOODBYE_TIME, self.task.join_next()).await;
    }
}

struct State {
    sandbox: Sandbox,
    to_start: mpsc::UnboundedReceiver<Start>,
    /// Unbounded, but a channel sends only what it has credit for.
    outbox: mpsc::UnboundedSender<Frame>,
    to_send: mpsc::UnboundedReceiver<Frame>,
    channels: HashMap<u32, Channel>,
    last_channel: u32,
    unconfirmed: VecDeque<Bytes>,
    /// How many of our frames the relay has, and how many of its frames we have.
    confirmed: u64,
    received: u64,
}

impl State {
    /// When it returns, every command that is left is reported as lost.
    async fn run(mut self, transport: Arc<dyn Transport>, token: String) {
        let (mut received, mut limit) = (None, CONNECT_TIMEOUT);
        loop {
            let Sandbox { workspace, home, .. } = &self.sandbox;
            // Only with "new" may a relay be started.
            let from = received.map_or_else(|| "new".to_owned(), |count: u64| count.to_string());
            let input = format!("{token}\0{from}\0{workspace}\0{home}\0");
            let connect = || async {
                let connected = Link::open(&*transport, &self.sandbox, RELAY, &input).await;
                // A proxy in front of a restarting server may answer anything.
                connected.map_err(|error| match error.kind() {
                    ErrorKind::NotFound | ErrorKind::NotRunning | ErrorKind::Denied => error,
                    _ if received.is_none() => error,
                    _ => Error::new(ErrorKind::Unavailable, error.to_string()),
                })
            };
            let (link, hello) = match retry(limit, connect).await {
                Ok(connected) => connected,
                Err(error) => return self.refuse_starts(error),
            };
            if hello.kind != b'A' || self.confirm(&hello).is_none() {
                return;
            }
            if self.exchange(link).await.is_break() || self.channels.is_empty() {
                return;
            }
            tracing::debug!(sandbox = %self.sandbox.name, "the connection was cut");
            (received, limit) = (Some(self.received), RECONNECT_TIMEOUT);
        }
    }

    fn refuse_starts(&mut self, error: Error) {
        if !self.channels.is_empty() {
            tracing::warn!(sandbox = %self.sandbox.name, %error, "its commands are lost");
        }
        self.to_start.close();
        while let Ok(start) = self.to_start.try_recv() {
            let _ = start.reply.send(Err(error.clone()));
        }
    }

    /// Serves one connection. If that was only cut, the session continues on another.
    async fn exchange(&mut self, mut link: Link) -> ControlFlow<()> {
        // What this connection has been given, and what it has been told that we have.
        let (mut written, mut acknowledged) = (self.confirmed, self.received);
        let (mut heard_at, mut used_at, mut must_ping) = (Instant::now(), Instant::now(), false);
        let mut heartbeat = interval_at(heard_at + QUIET, QUIET);
        loop {
            written = written.max(self.confirmed);
            let must_ack = must_ping || self.received - acknowledged >= ACK_EVERY;
            let next = if must_ack {
                let kind = if must_ping { b'P' } else { b'A' };
                Some(Frame::counting(kind, 0, self.received).encode())
            } else {
                let at = usize::try_from(written - self.confirmed).ok();
                at.and_then(|at| self.unconfirmed.get(at)).cloned()
            };
            tokio::select! {
                sent = link.writer.write(next.clone().unwrap_or_default()), if next.is_some() => {
                    match sent {
                        Err(_) => return Continue(()),
                        Ok(()) if must_ack => (acknowledged, must_ping) = (self.received, false),
                        Ok(()) => written += 1,
                    }
                }
                frame = link.reader.frame() => {
                    let Some(frame) = frame else { return Continue(()) };
                    heard_at = Instant::now();
                    if self.take(frame).is_none() {
                        tracing::warn!(sandbox = %self.sandbox.name, "its relay broke the protocol");
                        return Break(());
                    }
                }
                start = self.to_start.recv() => match start {
                    Some(start) => self.start(start),
                    None => return self.leave(link).await,
                },
                // The relay hangs up on a caller that it has not heard from.
                _ = heartbeat.tick() => must_ping = true,
                Some(frame) = self.to_send.recv() => self.send(&frame),
                () = sleep_until(heard_at + QUIET * 3) => return Continue(()),
                () = sleep_until(used_at + QUIET * 2), if self.channels.is_empty() => {
                    return self.leave(link).await;
                }
            }
            if !self.channels.is_empty() {
                used_at = Instant::now();
            }
        }
    }

    async fn leave(&mut self, mut link: Link) -> ControlFlow<()> {
        self.to_start.close();
        if self.channels.values().all(|channel| channel.is_socket) {
            let goodbye = async {
                let _ = link.writer.write(Frame::new(b'Q', 0, "").encode()).await;
                while link.reader.frame().await.is_some() {}
            };
            let _ = timeout(GOODBYE_TIME, goodbye).await;
        }
        Break(())
    }

    fn start(&mut self, Start { command, socket, reply }: Start) {
        if reply.is_closed() {
            return;
        }
        self.last_channel = self.last_channel.wrapping_add(1);
        let id = self.last_channel;
        let (channel, execution) = Channel::open(id, !socket.is_empty(), &self.outbox);
        self.channels.insert(id, channel);
        let head = format!("{socket}\0{}\0", command.get_timeout().as_millis()).into_bytes();
        self.send(&Frame::new(b'X', id, [head, command.encode(&self.sandbox.workspace)].concat()));
        let _ = reply.send(Ok(execution));
    }

    fn send(&mut self, frame: &Frame) {
        if let Some(channel) = self.channels.get_mut(&frame.channel) {
            channel.note_sent(frame);
            self.unconfirmed.push_back(frame.encode());
        }
    }

    /// `None` for a frame that the relay would never send.
    fn take(&mut self, frame: Frame) -> Option<()> {
        if frame.kind == b'A' {
            return self.confirm(&frame);
        }
        self.received += 1;
        let id = frame.channel;
        let channel = self.channels.get_mut(&id)?;
        channel.take(frame)?;
        if channel.is_done() {
            self.channels.remove(&id);
        }
        Some(())
    }

    fn confirm(&mut self, frame: &Frame) -> Option<()> {
        let count: u64 = frame.count()?;
        let newly = usize::try_from(count.checked_sub(self.confirmed)?).ok()?;
        (newly <= self.unconfirmed.len()).then(|| {
            self.unconfirmed.drain(..newly);
            self.confirmed = count;
        })
    }
}
