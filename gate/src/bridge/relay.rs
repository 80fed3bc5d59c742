//! Carries a remote sandbox's connections to the bridge over one command's stdin and stdout.

use std::{collections::HashMap, io, sync::Arc, time::Duration};

use bytes::{BufMut, Bytes};
use futures::{FutureExt, StreamExt};
use sandlease_sandbox_core::{
    Command, Error, ErrorKind, Execution, Input, Lease, Process, Result, Route,
};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWriteExt, DuplexStream, WriteHalf},
    task::JoinSet,
};
use tokio_util::io::StreamReader;

use crate::{Gate, route::Forwarder, server};

const RELAY: &str = include_str!("relay.pl");
/// `relay.pl` has the same two figures.
const MAX_CONNECTIONS: usize = 16;
const CHUNK: usize = 32 * 1024;
/// There is no flow control, so a connection that sends more than this ahead is closed.
const MAX_UNREAD_BYTES: usize = super::MAX_BODY_BYTES + (1 << 20);
const START_TIME: Duration = Duration::from_secs(60);

pub(super) async fn start(
    lease: &Lease,
    life: Duration,
    gate: &mut Gate,
    route: Route,
) -> Result<Process> {
    let command = Command::new("perl").args(["-e", RELAY]).timeout(life);
    let Execution { stdin, stdout, process, .. } = lease.exec(command).await?;
    let mut frames = StreamReader::new(stdout.map(io::Result::Ok));
    let start = async {
        let port = tokio::time::timeout(START_TIME, frames.read_u16()).await??;
        gate.forwarder(route, port)
    };
    let forwarder = start.await.map_err(|error| {
        let message = "the bridge's relay did not start; check that the sandbox has perl";
        Error::new(ErrorKind::Unavailable, message).with_source(error)
    })?;
    gate.tasks.spawn(relay(frames, Arc::new(stdin), forwarder).map(drop));
    Ok(process)
}

/// A frame is a connection's number and a length, in four bytes each, then data. No data closes it.
async fn relay(
    mut frames: impl AsyncRead + Unpin,
    stdin: Arc<Input>,
    forwarder: Arc<Forwarder>,
) -> io::Result<()> {
    let mut open: HashMap<u32, WriteHalf<DuplexStream>> = HashMap::new();
    let (mut tasks, mut newest) = (JoinSet::new(), 0);
    loop {
        let (id, length) = (frames.read_u32().await?, frames.read_u32().await? as usize);
        while tasks.try_join_next().is_some() {}
        if length > CHUNK || open.len() > MAX_CONNECTIONS || tasks.len() > 8 * MAX_CONNECTIONS {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let mut data = vec![0; length];
        frames.read_exact(&mut data).await?;
        if id > newest {
            newest = id;
            let (ours, theirs) = tokio::io::duplex(MAX_UNREAD_BYTES);
            let (replies, requests) = tokio::io::split(ours);
            open.insert(id, requests);
            tasks.spawn(server::converse(theirs, forwarder.clone()));
            tasks.spawn(reply(id, replies, stdin.clone()));
        }
        let Some(requests) = open.get_mut(&id) else { continue };
        let written = tokio::task::unconstrained(requests.write_all(&data)).now_or_never();
        if data.is_empty() || !matches!(written, Some(Ok(()))) {
            requests.shutdown().await?;
            open.remove(&id);
        }
    }
}

async fn reply(id: u32, mut replies: impl AsyncRead + Unpin, stdin: Arc<Input>) {
    let mut buffer = vec![0; CHUNK];
    loop {
        let length = replies.read(&mut buffer).await.unwrap_or(0);
        let mut frame = Vec::with_capacity(8 + length);
        frame.put_u32(id);
        frame.put_u32(length as u32);
        frame.put_slice(&buffer[..length]);
        if stdin.write(Bytes::from(frame)).await.is_err() || length == 0 {
            return;
        }
    }
}
