//! JSON-RPC 2.0, one message to a line. No message is ever logged or quoted.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;
use sandlease_sandbox_core as sandbox;
use serde_json::{Value, json};
use tokio::sync::{mpsc, oneshot};

/// Paperclip's own limit, in both directions.
const MAX_LINE_BYTES: usize = 128 << 20;
const ASK_TIME: Duration = Duration::from_secs(5);
const LINES_IN_FLIGHT: usize = 16;

pub(super) type Answer<T = Value> = Result<T, Fault>;

#[derive(Debug, serde::Serialize)]
pub(super) struct Fault {
    code: i32,
    pub(super) message: String,
}

impl Fault {
    pub(super) fn new(message: impl Into<String>) -> Self {
        Self { code: -32002, message: message.into() }
    }

    pub(super) fn params(message: impl Into<String>) -> Self {
        Self { code: -32602, message: message.into() }
    }

    pub(super) fn not_implemented(method: &str) -> Self {
        Self { code: -32004, message: format!("sandlease does not implement {method:.64}") }
    }

    fn unreadable(message: &str) -> Self {
        Self { code: -32700, message: message.to_owned() }
    }
}

impl From<sandbox::Error> for Fault {
    fn from(error: sandbox::Error) -> Self {
        Self::new(error.to_string())
    }
}

pub(super) struct Request {
    /// `None` for a notification.
    pub(super) id: Option<Value>,
    pub(super) method: String,
    pub(super) params: Value,
    /// What notifications about this request must quote.
    pub(super) invocation: Option<String>,
}

/// The way to Paperclip.
pub(super) struct Host {
    /// `None` ends the output.
    lines: mpsc::Sender<Option<String>>,
    /// Who waits for the answer to which question.
    waiting: Mutex<HashMap<String, oneshot::Sender<Value>>>,
    /// It takes no questions before its `initialize`.
    is_listening: AtomicBool,
}

/// The streams block, so each direction has a thread.
pub(super) fn connect(
    input: impl Read + Send + 'static,
    output: impl Write + Send + 'static,
) -> (Arc<Host>, mpsc::Receiver<Request>) {
    let (lines, outgoing) = mpsc::channel(LINES_IN_FLIGHT);
    let (incoming, requests) = mpsc::channel(LINES_IN_FLIGHT);
    let host = Arc::new(Host { lines, waiting: Mutex::default(), is_listening: false.into() });
    let own = host.clone();
    thread::spawn(move || write_lines(outgoing, output));
    thread::spawn(move || {
        let mut input = BufReader::new(input);
        while let Some(line) = read_line(&mut input, MAX_LINE_BYTES) {
            let is_sent = match line.and_then(|line| parse(&line, &own)) {
                Ok(Some(request)) => incoming.blocking_send(request).is_ok(),
                Ok(None) => true,
                Err(fault) => {
                    own.lines.blocking_send(Some(response(&Value::Null, Err(fault)))).is_ok()
                }
            };
            if !is_sent {
                break;
            }
        }
    });
    (host, requests)
}

impl Host {
    pub(super) async fn reply(&self, id: &Value, answer: Answer) {
        let mut line = response(id, answer);
        if line.len() >= MAX_LINE_BYTES {
            let message = "the output is over 128 MiB as JSON; write it to a file instead";
            line = response(id, Err(Fault::new(message)));
        }
        let _ = self.lines.send(Some(line)).await;
    }

    pub(super) async fn log(&self, invocation: &str, stream: &str, chunk: &str) {
        let message = json!({
            "jsonrpc": "2.0",
            "method": "execute.log",
            "paperclipInvocationId": invocation,
            "params": {"stream": stream, "chunk": chunk},
        });
        let _ = self.lines.send(Some(message.to_string())).await;
    }

    pub(super) fn start_asking(&self) {
        self.is_listening.store(true, Relaxed);
    }

    /// Calls one of Paperclip's methods, on behalf of an invocation. `None` if it gives no result.
    pub(super) async fn ask(
        &self,
        method: &str,
        params: Value,
        invocation: Option<&str>,
    ) -> Option<Value> {
        let id = sandbox::random_id().ok().filter(|_| self.is_listening.load(Relaxed))?;
        let (answer, answered) = oneshot::channel();
        self.waiting.lock().insert(id.clone(), answer);
        let mut message = json!({"jsonrpc": "2.0", "id": id, "method": method, "params": params});
        invocation.into_iter().for_each(|it| message["paperclipInvocationId"] = it.into());
        let _ = self.lines.send(Some(message.to_string())).await;
        let result = tokio::time::timeout(ASK_TIME, answered).await;
        self.waiting.lock().remove(&id);
        result.ok()?.ok()
    }

    /// Ends the output, once all that was sent is written.
    pub(super) async fn close(&self) {
        let _ = self.lines.send(None).await;
        self.gone().await;
    }

    /// Waits until a write fails, as it does once Paperclip has ended.
    pub(super) async fn gone(&self) {
        self.lines.closed().await;
    }
}

fn write_lines(mut lines: mpsc::Receiver<Option<String>>, mut to: impl Write) -> io::Result<()> {
    while let Some(line) = lines.blocking_recv().flatten() {
        to.write_all((line + "\n").as_bytes())?;
        to.flush()?;
    }
    Ok(())
}

fn read_line(input: &mut impl BufRead, limit: usize) -> Option<Answer<Vec<u8>>> {
    let mut line = Vec::new();
    input.take(limit as u64 + 1).read_until(b'\n', &mut line).ok().filter(|read| *read > 0)?;
    if line.len() > limit && !line.ends_with(b"\n") {
        input.skip_until(b'\n').ok()?;
        return Some(Err(Fault::unreadable("a message is 128 MiB at most; send less at once")));
    }
    Some(Ok(line))
}

/// `None` for a blank line, and for a response, which goes to whoever waits for it.
fn parse(line: &[u8], host: &Host) -> Answer<Option<Request>> {
    if line.trim_ascii().is_empty() {
        return Ok(None);
    }
    let Ok(Value::Object(mut message)) = serde_json::from_slice(line) else {
        return Err(Fault::unreadable("expected one JSON-RPC object on each line"));
    };
    let id = message.remove("id");
    let Some(Value::String(method)) = message.remove("method") else {
        let asker = id.and_then(|id| host.waiting.lock().remove(id.as_str()?));
        if let Some((asker, result)) = asker.zip(message.remove("result")) {
            let _ = asker.send(result);
        }
        return Ok(None);
    };
    let invocation = message.get("paperclipInvocation").and_then(|it| it["id"].as_str());
    let invocation = invocation.map(str::to_owned);
    let params = message.remove("params").unwrap_or_default();
    Ok(Some(Request { id, method, params, invocation }))
}

fn response(id: &Value, answer: Answer) -> String {
    match answer {
        Ok(result) => format!(r#"{{"jsonrpc":"2.0","id":{id},"result":{result}}}"#),
        Err(fault) => json!({"jsonrpc": "2.0", "id": id, "error": fault}).to_string(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_that_is_too_long_costs_only_itself() {
        let mut input = &b"1234\n123456789\nend"[..];
        let lines: Vec<_> =
            std::iter::from_fn(|| read_line(&mut input, 4)).map(Result::ok).collect();
        assert_eq!(lines, [Some(b"1234\n".to_vec()), None, Some(b"end".to_vec())]);
    }
}
