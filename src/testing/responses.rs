//! A scripted message, as the Responses API gives it.

use serde_json::{Value, json};

use super::ModelRequest;

pub(super) fn response(message: &Value, request: &ModelRequest) -> Value {
    let blocks = message["content"].as_array().into_iter().flatten();
    let output: Vec<_> = blocks.map(|block| item(block, request)).collect();
    let mut usage = message["usage"].clone();
    let count = |key| usage[key].as_u64().unwrap_or_default();
    usage["total_tokens"] = count("input_tokens").saturating_add(count("output_tokens")).into();
    json!({"id": message["id"], "object": "response", "model": message["model"], "status": "completed", "output": output, "usage": usage})
}

fn item(block: &Value, request: &ModelRequest) -> Value {
    let (name, input) = match block["name"].as_str() {
        None => {
            let content = json!([{"type": "output_text", "text": block["text"]}]);
            return json!({"type": "message", "role": "assistant", "content": content});
        }
        Some("Bash") => {
            ("exec_command", json!({"cmd": block["input"]["command"], "yield_time_ms": 30_000}))
        }
        Some(name) => (name, block["input"].clone()),
    };
    // Most of Codex's models reach every tool from JavaScript, through the one tool `exec`.
    let is_direct = request.body()["tools"].as_array().is_some_and(|it| !it.is_empty());
    let script =
        format!("// @exec: {{\"yield_time_ms\": 60000}}\ntext(await tools.{name}({input}));");
    let (kind, name, key, input) = match input {
        _ if !is_direct => ("custom_tool_call", "exec", "input", script),
        Value::String(text) => ("custom_tool_call", name, "input", text),
        input => ("function_call", name, "arguments", input.to_string()),
    };
    json!({"type": kind, "call_id": block["id"], "name": name, key: input})
}

pub(super) fn events(response: &Value) -> Vec<Value> {
    let begun = json!({"id": response["id"], "model": response["model"], "usage": null});
    let mut events = vec![json!({"type": "response.created", "response": begun})];
    for (index, item) in response["output"].as_array().into_iter().flatten().enumerate() {
        let event = |step| json!({"type": format!("response.output_item.{step}"), "output_index": index, "item": item});
        events.extend(["added", "done"].map(event));
    }
    events.push(json!({"type": "response.completed", "response": response}));
    events
}
