//! Turns the output of `codex exec --json` into stream-json, line for line.

use jsonschema::Validator;
use sandlease_stream_json::{Event, FailureKind, Json, Line};
use serde_json::{Value, json};

use crate::RunResult;
use crate::agent::{Control, Dialogue, lines};
use crate::failure::MCP_FAILED;

/// Codex gives a failure only as words. These stand for a status of the API.
const STATUSES: [(&str, u16); 6] = [
    // After a 401 it reads the token's pipe again.
    ("produced an empty token", 401),
    ("Quota exceeded", 402),
    ("does not exist", 404),
    ("context window", 413),
    ("high demand", 500),
    ("at capacity", 529),
];
/// What its stderr says of a turn that never began.
const CAUSES: [(&str, FailureKind); 3] = [
    ("no rollout found", FailureKind::SessionNotFound),
    ("MCP servers failed to initialize", MCP_FAILED),
    ("input_too_large", FailureKind::Other),
];
const HELPER_FAILURES: [&str; 2] =
    ["router: error=gRPC code-mode", "router: error=failed to spawn code-mode"];
const ON_404: &str = "check the model, and that the base URL ends in /v1";

/// Lines of other formats pass as they are.
#[derive(Default)]
pub(crate) struct Stream {
    pub(super) input: String,
    pub(super) validator: Option<Validator>,
    has_begun: bool,
    /// Its count leaves out subagents, and replies that were cut.
    is_count_short: bool,
    /// Whether its last line is half of one, which may have begun another turn.
    is_cut: bool,
    /// What it said of a helper that is missing.
    no_helper: Option<String>,
}

impl Dialogue for Stream {
    fn begin(&mut self, control: &mut Control) {
        control.write(std::mem::take(&mut self.input));
        control.close();
    }

    fn read(&mut self, line: Line, control: &mut Control) -> Option<Line> {
        self.is_cut = self.has_begun && line.json().is_none() && line.raw().starts_with(b"{");
        let Event::Other(json) = line.event() else { return Some(line) };
        // Claude Code's session logs are full of unknown lines, which need not be decoded.
        let kind = json.get("type").and_then(Json::as_text);
        let kind = kind.filter(|it| *it == "error" || it.decode().contains('.'));
        let event = kind.and_then(|_| json.deserialize().ok());
        event.and_then(|it| lines::of(&self.translate(&it, control)?)).or(Some(line))
    }

    fn finish(&mut self, mut outcome: RunResult, stderr: &str) -> RunResult {
        outcome.tokens_at_least =
            outcome.tokens_at_least.or(outcome.tokens.filter(|_| self.is_count_short));
        let last_said = |words: &str| stderr.lines().rfind(|line| line.contains(words));
        let cause = CAUSES.iter().find_map(|(words, kind)| Some((*kind, last_said(words)?)));
        // It replaces a helper that dies, so that counts only if no tool ever ran.
        let died =
            HELPER_FAILURES.into_iter().find_map(last_said).filter(|_| outcome.tool_calls == 0);
        match (outcome.error_kind, cause, self.no_helper.as_deref().or(died)) {
            (None, _, Some(why)) => outcome
                .into_failure(FailureKind::Startup, format!("Codex could run no commands: {why}")),
            (None, ..) if self.is_cut => outcome
                .into_failure(FailureKind::NoResult, "the stream ends in the middle of a line"),
            (None, ..) => self.check_answer(outcome),
            (Some(FailureKind::Startup | FailureKind::NoResult), Some((kind, why)), _) => {
                outcome.into_failure(kind, why)
            }
            // At SIGINT or SIGTERM it exits at once, and says nothing.
            (Some(FailureKind::NoResult), ..)
                if self.has_begun
                    && outcome.exit_code == Some(1)
                    && last_said("Error: ").is_none() =>
            {
                outcome.into_failure(FailureKind::Interrupted, "a signal ended the agent")
            }
            _ => outcome,
        }
    }
}

impl Stream {
    fn translate(&mut self, event: &Value, control: &mut Control) -> Option<Value> {
        let item = &event["item"];
        let id = item["id"].as_str().unwrap_or_default();
        Some(match (event["type"].as_str()?, item["type"].as_str().unwrap_or_default()) {
            ("thread.started", _) => {
                (self.has_begun, self.is_count_short, self.no_helper) = (true, false, None);
                lines::init(event["thread_id"].as_str()?)
            }
            ("item.completed", "agent_message") => lines::text(item["text"].as_str()?),
            ("item.completed", "error") => {
                let why = item["message"].as_str().filter(|it| it.contains("code-mode host"))?;
                control.stop(FailureKind::Startup, &*self.no_helper.insert(why.to_owned()));
                return None;
            }
            (_, "reasoning" | "todo_list") => return None,
            ("item.started", "command_execution") => {
                lines::tool_use(id, "Bash", &json!({"command": item["command"]}))
            }
            ("item.started", "file_change") => {
                let input =
                    json!({"file_path": item["changes"][0]["path"], "changes": item["changes"]});
                lines::tool_use(id, "Edit", &input)
            }
            ("item.started", "mcp_tool_call") => {
                let name = format!("mcp__{}__{}", item["server"].as_str()?, item["tool"].as_str()?);
                lines::tool_use(id, &name, &item["arguments"])
            }
            ("item.started", kind) => {
                self.is_count_short |= kind == "collab_tool_call";
                lines::tool_use(
                    id,
                    item["tool"].as_str().unwrap_or(kind),
                    &json!({"query": item["query"]}),
                )
            }
            ("item.completed", _) => {
                let said = [&item["aggregated_output"], &item["error"]["message"], &item["result"]];
                let said = said.into_iter().find(|it| !it.is_null()).unwrap_or(&item["status"]);
                let text = said.as_str().map_or_else(|| said.to_string(), Into::into);
                lines::tool_result(id, &text, item["status"] == "failed")
            }
            ("error", _) => {
                let (count, why) = event["message"]
                    .as_str()?
                    .strip_prefix("Reconnecting... ")?
                    .split_once(" (")?;
                let (why, attempt) =
                    (why.strip_suffix(')')?, count.split('/').next()?.parse::<u32>().ok());
                self.is_count_short = true;
                match (FailureKind::of_spent_account(why), status(why)) {
                    (Some(kind), _) => control.stop(kind, why),
                    (_, Some(402)) => control.stop(FailureKind::Billing, why),
                    // It does not retry the 404 for an unknown model.
                    (_, Some(404)) => {
                        control.stop(FailureKind::Connection, [why, ON_404].join("; "))
                    }
                    _ => {}
                }
                json!({"type": "system", "subtype": "api_retry", "attempt": attempt, "error": why, "error_status": status(why)})
            }
            ("turn.failed", _) => {
                let why = event["error"]["message"].as_str().unwrap_or("the turn failed");
                lines::failure(why, status(why))
            }
            ("turn.completed", _) => {
                let count = |key| event["usage"][key].as_u64().unwrap_or_default();
                let (read, written) =
                    (count("cached_input_tokens"), count("cache_write_input_tokens"));
                let mut result = lines::success();
                result["modelUsage"]["codex"] = json!({
                    "inputTokens": count("input_tokens").saturating_sub(read).saturating_sub(written),
                    "outputTokens": event["usage"]["output_tokens"],
                    "cacheReadInputTokens": read,
                    "cacheCreationInputTokens": written,
                });
                result
            }
            _ => return None,
        })
    }

    /// Codex itself does not.
    fn check_answer(&self, mut outcome: RunResult) -> RunResult {
        let Some(validator) = &self.validator else { return outcome };
        let text = outcome.summary.as_deref().unwrap_or_default().trim();
        let answer = serde_json::from_str(text.trim_matches('`').trim_start_matches("json"));
        let answer = answer.map_err(|error| error.to_string());
        let why = match answer.as_ref().map(|it| validator.validate(it)) {
            Ok(Ok(())) => {
                outcome.structured_output = answer.ok();
                return outcome;
            }
            Ok(Err(error)) => error.to_string(),
            Err(why) => why.clone(),
        };
        outcome.into_failure(
            FailureKind::StructuredOutput,
            format!("the answer did not follow the schema: {why:.300}"),
        )
    }
}

fn status(message: &str) -> Option<u16> {
    let after = message.split_once("unexpected status ").or(message.split_once("last status: "));
    let stated = after.and_then(|(_, rest)| rest.get(..3)?.parse().ok());
    stated.or(STATUSES.iter().find(|it| message.contains(it.0)).map(|it| it.1))
}
