//! An HTTP server on the host's loopback, for a sandbox to reach or to miss.

use std::io;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

pub(super) const REPLY: &str = "the-suite's-server";

pub(super) struct Server {
    pub(super) port: u16,
    heard: Arc<Mutex<String>>,
    _task: JoinSet<()>,
}

impl Server {
    pub(super) async fn start() -> io::Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let (port, heard) = (listener.local_addr()?.port(), Arc::default());
        let (mut task, log) = (JoinSet::new(), Arc::clone(&heard));
        task.spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let _ = answer(BufReader::new(stream), &log).await;
            }
        });
        Ok(Self { port, heard, _task: task })
    }

    /// The heads of the requests since the last call.
    pub(super) fn take_heard(&self) -> String {
        std::mem::take(&mut self.heard.lock())
    }
}

async fn answer(mut stream: BufReader<TcpStream>, log: &Mutex<String>) -> io::Result<()> {
    let mut head = String::new();
    while stream.read_line(&mut head).await? > "\r\n".len() {}
    log.lock().push_str(&head);
    let reply = format!("HTTP/1.0 200 OK\r\nContent-Length: {}\r\n\r\n{REPLY}", REPLY.len());
    stream.write_all(reply.as_bytes()).await
}
