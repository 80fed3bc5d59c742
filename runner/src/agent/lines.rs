//! The stream-json lines that a [`Dialogue`](super::Dialogue) gives for another format.

use sandlease_stream_json::{Decoder, Line};
use serde_json::{Value, json};

/// Any line.
pub fn of(json: &Value) -> Option<Line> {
    Decoder::new().decode_bytes(json.to_string().into()).next()
}

/// The start of a turn in this conversation.
pub fn init(conversation: &str) -> Value {
    json!({"type": "system", "subtype": "init", "session_id": conversation})
}

/// Something that the agent says. The last one is its answer.
pub fn text(text: &str) -> Value {
    json!({"type": "assistant", "message": {"content": [{"type": "text", "text": text}]}})
}

/// A call of a tool. A shell's is named `Bash`, and its input has a `command`.
pub fn tool_use(id: &str, name: &str, input: &Value) -> Value {
    let block = json!({"type": "tool_use", "id": id, "name": name, "input": input});
    json!({"type": "assistant", "message": {"content": [block]}})
}

/// What that call gave.
pub fn tool_result(id: &str, text: &str, is_error: bool) -> Value {
    let block =
        json!({"type": "tool_result", "tool_use_id": id, "content": text, "is_error": is_error});
    json!({"type": "user", "message": {"content": [block]}})
}

/// The end of a turn that succeeded.
pub fn success() -> Value {
    json!({"type": "result", "subtype": "success", "is_error": false, "result_index": 0})
}

/// The end of one that failed, with the model API's HTTP status if that was the cause.
pub fn failure(message: &str, status: Option<u16>) -> Value {
    json!({"type": "result", "is_error": true, "result": message, "api_error_status": status, "result_index": 0})
}
