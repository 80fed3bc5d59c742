//! Lines are shortened from captured output, or follow the Agent SDK's type definitions.

use serde_json::{Value, json};

use super::{Block, Delta, Event};
use crate::{Decoder, Fold, Line, Tokens};

fn line(json: &Value) -> Line {
    Decoder::new().decode_bytes(json.to_string().into()).next().unwrap()
}

/// Checks a line's variant, and the `Debug` form of what each method gives.
macro_rules! check {
    ($variant:ident, $json:tt, $($method:ident $(.$then:ident())* = $expected:expr),+ $(,)?) => {{
        let line = line(&json!($json));
        let Event::$variant(view) = line.event() else { panic!("{line:?}") };
        $(assert_eq!(
            format!("{:?}", view.$method()$(.$then())*),
            format!("{:?}", Some($expected)),
            stringify!($method),
        );)+
    }};
}

#[test]
fn partial_messages() {
    check!(Partial, {"type": "stream_event", "parent_tool_use_id": "t",
        "event": {"type": "message_start", "message": {"id": "m"}}},
        kind = "message_start", message_id = "m", parent_tool_use_id = "t");
    check!(Partial, {"type": "stream_event", "event": {"type": "message_delta",
        "delta": {"stop_reason": "tool_use"}, "usage": {"output_tokens": 50}}},
        stop_reason = "tool_use", output_tokens = 50);
    check!(Partial, {"type": "stream_event", "event": {"type": "content_block_start",
        "index": 1, "content_block": {"type": "text", "text": ""}}},
        index = 1, block = Block::Text(Default::default()));
    check!(ThinkingTokens, {"type": "system", "subtype": "thinking_tokens", "estimated_tokens": 3},
        estimate = 3);
}

#[test]
fn captured_deltas_add_up_to_the_finished_blocks() {
    let stream = include_bytes!("../../tests/fixtures/2.1.358-partial-messages.jsonl");
    let (mut pieces, mut checked) = (String::new(), 0);
    for line in Decoder::new().decode_slice(stream) {
        match line.event() {
            Event::Partial(partial) => {
                if let Some(Delta::Text(text) | Delta::Thinking(text) | Delta::ToolInput(text)) =
                    partial.delta()
                {
                    pieces += &text.decode();
                }
            }
            Event::Assistant(message) => {
                let whole = std::mem::take(&mut pieces);
                match message.blocks().next().unwrap() {
                    Block::Text(text) | Block::Thinking(text) => assert_eq!(text, &*whole),
                    Block::ToolUse(call) => assert_eq!(
                        call.input().unwrap().deserialize::<Value>().unwrap(),
                        whole.parse::<Value>().unwrap()
                    ),
                    other => panic!("{other:?}"),
                }
                checked += 1;
            }
            _ => {}
        }
    }
    assert!(checked >= 3);
}

#[test]
fn tasks_hooks_and_tools() {
    check!(TaskStarted, {"type": "system", "subtype": "task_started", "task_id": "a",
        "tool_use_id": "t", "description": "d"},
        id = "a", tool_use_id = "t", text = "d");
    check!(TaskProgress, {"type": "system", "subtype": "task_progress", "task_id": "a"}, id = "a");
    check!(TaskUpdated, {"type": "system", "subtype": "task_updated", "patch": {"status": "failed"}},
        status = "failed");
    check!(TaskEnded, {"type": "system", "subtype": "task_notification", "status": "stopped",
        "summary": "s"},
        status = "stopped", text = "s");
    check!(HookStarted, {"type": "system", "subtype": "hook_started", "hook_id": "h"}, id = "h");
    check!(HookProgress, {"type": "system", "subtype": "hook_progress", "hook_id": "h"}, id = "h");
    check!(HookEnded, {"type": "system", "subtype": "hook_response", "outcome": "error"},
        status = "error");
    check!(ToolProgress, {"type": "tool_progress", "tool_use_id": "t"}, tool_use_id = "t");
    check!(ToolSummary, {"type": "tool_use_summary", "summary": "s"}, text = "s");
    check!(ToolDenied, {"type": "system", "subtype": "permission_denied", "tool_name": "Write",
        "tool_use_id": "t", "message": "m", "decision_reason": "r"},
        tool_name = "Write", tool_use_id = "t", message = "m", reason = "r");
}

#[test]
fn the_state_of_the_session() {
    check!(Activity, {"type": "system", "subtype": "status", "status": "compacting"},
        status = "compacting");
    check!(Compacted, {"type": "system", "subtype": "compact_boundary"}, subtype = "compact_boundary");
    check!(ConversationReset, {"type": "conversation_reset", "trigger": "clear"},
        text = "clear");
    check!(SessionState, {"type": "system", "subtype": "session_state_changed", "state": "idle"},
        status = "idle");
    check!(ApiRetry, {"type": "system", "subtype": "api_retry", "usage_limit": {"resets_at": 9}},
        limit_resets_at = 9);
}

#[test]
fn notices() {
    check!(Notice, {"type": "system", "subtype": "informational", "content": "c"}, text = "c");
    check!(Notice, {"type": "system", "subtype": "notification", "text": "t"}, text = "t");
    check!(Notice, {"type": "system", "subtype": "local_command_output", "content": "c"},
        text = "c", subtype = "local_command_output");
    check!(Refusal, {"type": "system", "subtype": "model_refusal_fallback"},
        subtype = "model_refusal_fallback");
    check!(Refusal, {"type": "system", "subtype": "model_refusal_no_fallback", "content": "c"},
        text = "c");
    check!(AuthStatus, {"type": "auth_status", "error": "e"}, text = "e");
    check!(WritesLost, {"type": "system", "subtype": "session_writes_lost"},
        subtype = "session_writes_lost");
    check!(ShuttingDown, {"type": "system", "subtype": "worker_shutting_down", "reason": "r"},
        text = "r");
}

#[test]
fn control_answers() {
    check!(ControlResponse, {"type": "control_response",
        "response": {"subtype": "success", "request_id": "1", "response": [7]}},
        request_id = "1", subtype = "success", body = [7]);
    check!(ControlResponse, {"type": "control_response", "response": {"subtype": "error", "error": "e"}},
        error = "e");
    check!(ControlCancel, {"type": "control_cancel_request", "request_id": "1"}, request_id = "1");
}

/// The input tokens of a run whose results have these running totals.
fn input_tokens(totals: &[Value]) -> Option<u64> {
    let result = |total| {
        let usage = json!({"m": {"inputTokens": total, "outputTokens": 1}});
        line(&json!({"type": "result", "modelUsage": usage}))
    };
    let fold: Fold = totals.iter().map(result).collect();
    fold.finish(None, "").tokens.map(|Tokens { input, .. }| input)
}

#[test]
fn unreadable_token_counts_are_unknown() {
    for count in [json!("40"), json!(null), json!(-1), json!(40.5), json!(1e30)] {
        assert_eq!(input_tokens(&[json!(7), count.clone()]), None, "{count}");
        assert_eq!(input_tokens(&[count.clone(), json!(7)]), Some(7), "{count}");
        assert_eq!(input_tokens(&[count]), None);
    }
    assert_eq!(input_tokens(&[json!(40.0)]), Some(40));
    assert_eq!(input_tokens(&[json!(0)]), Some(0));
}
