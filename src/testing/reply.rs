use std::time::Duration;

use bytes::Bytes;
use http_body_util::Full;
use hyper::header::HeaderValue;
use hyper::{Response, StatusCode};
use serde_json::{Value, json};

use super::{ModelRequest, responses};

/// What every scripted reply says it used, so that a test can work out the right totals.
const INPUT_TOKENS: u32 = 1000;
const OUTPUT_TOKENS: u32 = 100;

/// One answer of a [`ScriptedModel`](super::ScriptedModel). Each message counts 1,000 input and
/// 100 output tokens.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Reply {
    blocks: Vec<Value>,
    usage: Option<Value>,
    is_cut: bool,
    delay: Duration,
    /// It takes the message's place.
    failure: Option<Failure>,
}

#[derive(Clone, Debug)]
enum Failure {
    Error(u16, Value),
    Stall,
}

impl Reply {
    fn of(block: Value) -> Self {
        Self { blocks: vec![block], ..Self::default() }
    }

    /// Says this and ends the turn.
    pub fn text(text: impl Into<String>) -> Self {
        Self::of(json!({"type": "text", "text": text.into()}))
    }

    /// Calls a tool. For Codex that may be `apply_patch` with a text, or `mcp__SERVER__TOOL`.
    pub fn tool(name: &str, input: Value) -> Self {
        Self::of(json!({"type": "tool_use", "name": name, "input": input}))
    }

    /// Runs a command in the agent's shell.
    pub fn bash(command: impl Into<String>) -> Self {
        Self::tool("Bash", json!({"command": command.into()}))
    }

    /// Fails the request, with one of the API's error types such as `authentication_error`.
    pub fn error(status: u16, kind: &str, message: &str) -> Self {
        let error =
            json!({"type": "error", "error": {"type": kind, "code": kind, "message": message}});
        Self { failure: Some(Failure::Error(status, error)), ..Self::default() }
    }

    /// Never answers.
    pub fn stall() -> Self {
        Self { failure: Some(Failure::Stall), ..Self::default() }
    }

    /// Holds this answer back for so long. Other requests are answered meanwhile.
    pub fn after(self, delay: Duration) -> Self {
        Self { delay, ..self }
    }

    /// Has this message report this `usage` object, in its API's own form.
    pub fn with_usage(self, usage: Value) -> Self {
        Self { usage: Some(usage), ..self }
    }

    /// Ends this message's stream before its last usage and its stop reason.
    pub fn cut(self) -> Self {
        Self { is_cut: true, ..self }
    }

    /// Adds the text or tool calls of `more` to this message. An error or a stall stands alone.
    pub fn and(self, more: Self) -> Self {
        let blocks = [self.blocks, more.blocks].concat();
        Self { blocks, failure: self.failure.or(more.failure), ..self }
    }

    pub(super) async fn respond(self, to: &ModelRequest, number: usize) -> Response<Full<Bytes>> {
        if !self.delay.is_zero() {
            tokio::time::sleep(self.delay).await;
        }
        let mut message = message(self.blocks, to, number);
        self.usage.into_iter().for_each(|usage| message["usage"] = usage);
        let is_responses = to.0.0.uri.path().ends_with("/responses");
        if is_responses {
            message = responses::response(&message, to);
        }
        let (status, content_type, body) = match self.failure {
            Some(Failure::Stall) => std::future::pending().await,
            Some(Failure::Error(status, error)) => (status, "application/json", error.to_string()),
            None if to.body()["stream"] == true => {
                let mut events =
                    if is_responses { responses::events(&message) } else { events(message) };
                events.truncate(events.len() - if self.is_cut { 2 } else { 0 });
                let frame = |event: &Value| {
                    format!(
                        "event: {}\ndata: {event}\n\n",
                        event["type"].as_str().unwrap_or_default()
                    )
                };
                (200, "text/event-stream", events.iter().map(frame).collect())
            }
            None => (200, "application/json", message.to_string()),
        };
        let mut response = Response::new(Full::from(body));
        *response.status_mut() =
            StatusCode::from_u16(status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        response.headers_mut().insert("content-type", HeaderValue::from_static(content_type));
        response
    }
}

fn message(mut blocks: Vec<Value>, request: &ModelRequest, number: usize) -> Value {
    // The length of the conversation keeps ids apart when it is resumed against a new server.
    let turn = request.history().count();
    let mut stop_reason = "end_turn";
    for (index, block) in blocks.iter_mut().enumerate().filter(|(_, it)| it["type"] == "tool_use") {
        block["id"] = json!(format!("toolu_{turn}_{number}_{index}"));
        stop_reason = "tool_use";
    }
    json!({
        "id": format!("msg_{turn}_{number}"),
        "type": "message",
        "role": "assistant",
        "model": request.body()["model"],
        "content": blocks,
        "stop_reason": stop_reason,
        "usage": {"input_tokens": INPUT_TOKENS, "output_tokens": OUTPUT_TOKENS},
    })
}

fn events(mut message: Value) -> Vec<Value> {
    let blocks = std::mem::replace(&mut message["content"], json!([]));
    let stop_reason = message["stop_reason"].take();
    let output = std::mem::replace(&mut message["usage"]["output_tokens"], json!(1));
    let mut events = vec![json!({"type": "message_start", "message": message})];
    for (index, block) in blocks.as_array().into_iter().flatten().enumerate() {
        let mut empty = block.clone();
        let delta = if block["type"] == "text" {
            json!({"type": "text_delta", "text": std::mem::replace(&mut empty["text"], json!(""))})
        } else {
            let input = std::mem::replace(&mut empty["input"], json!({}));
            json!({"type": "input_json_delta", "partial_json": input.to_string()})
        };
        events.push(json!({"type": "content_block_start", "index": index, "content_block": empty}));
        events.push(json!({"type": "content_block_delta", "index": index, "delta": delta}));
        events.push(json!({"type": "content_block_stop", "index": index}));
    }
    let (delta, usage) = (json!({"stop_reason": stop_reason}), json!({"output_tokens": output}));
    events.push(json!({"type": "message_delta", "delta": delta, "usage": usage}));
    events.push(json!({"type": "message_stop"}));
    events
}
