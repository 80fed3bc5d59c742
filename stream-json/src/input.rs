use serde_json::Value;

use crate::Json;

/// A line for the stdin of `claude --input-format stream-json`.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Input<'a> {
    /// A prompt. It is marked `client_composed`, so a leading `/` runs no command
    /// and `@path` attaches no file.
    User {
        /// What the model is given.
        text: &'a str,
    },
    /// Ends the current turn, which then reports its cost.
    Interrupt {
        /// An id of your choice, repeated in the reply.
        request_id: &'a str,
    },
    /// Asks how each MCP server stands. The reply holds their settings.
    McpStatus {
        /// An id of your choice, repeated in the reply.
        request_id: &'a str,
    },
    /// Grants a [`CanUseTool`](crate::event::CanUseTool) request.
    Allow {
        /// The request's id.
        request_id: &'a str,
        /// What the tool runs with: the request's own input, or a changed one.
        input: Json<'a>,
    },
    /// Refuses a [`CanUseTool`](crate::event::CanUseTool) request.
    Deny {
        /// The request's id.
        request_id: &'a str,
        /// The reason, which the model reads.
        message: &'a str,
    },
    /// Answers a control request that you do not support, so that Claude Code
    /// stops waiting.
    Error {
        /// The request's id.
        request_id: &'a str,
        /// The reason.
        message: &'a str,
    },
}

impl Input<'_> {
    /// One line of JSON, with its LF.
    pub fn to_line(&self) -> String {
        let quote = |text: &str| Value::from(text).to_string();
        let request = |subtype: &str, id: &str| {
            let body = format!(r#"{{"subtype":"{subtype}"}}"#);
            format!(r#"{{"type":"control_request","request_id":{},"request":{body}}}"#, quote(id))
        };
        let response = |subtype: &str, id: &str, rest: String| {
            let body = format!(r#"{{"subtype":"{subtype}","request_id":{},{rest}}}"#, quote(id));
            format!(r#"{{"type":"control_response","response":{body}}}"#)
        };
        let json = match *self {
            Self::User { text } => format!(
                r#"{{"type":"user","message":{{"role":"user","content":{}}},"client_composed":true}}"#,
                quote(text)
            ),
            Self::Interrupt { request_id } => request("interrupt", request_id),
            Self::McpStatus { request_id } => request("mcp_status", request_id),
            Self::Allow { request_id, input } => {
                // Not decoded, so the tool gets exactly what was approved. In valid JSON
                // a line break can only be space between tokens.
                let input = input.raw().replace(['\n', '\r'], " ");
                let rest = format!(r#""response":{{"behavior":"allow","updatedInput":{input}}}"#);
                response("success", request_id, rest)
            }
            Self::Deny { request_id, message } => {
                let message = quote(message);
                let rest = format!(r#""response":{{"behavior":"deny","message":{message}}}"#);
                response("success", request_id, rest)
            }
            Self::Error { request_id, message } => {
                response("error", request_id, format!(r#""error":{}"#, quote(message)))
            }
        };
        // Some JavaScript line readers also split at these two.
        json.replace('\u{2028}', "\\u2028").replace('\u{2029}', "\\u2029") + "\n"
    }
}
