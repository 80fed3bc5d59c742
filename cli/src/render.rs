//! A stream and its outcome, as people read them.

use std::time::{Duration, SystemTime};

use sandlease::runner::{RunResult, failure};
use sandlease::stream_json::event::ToolUse;
use sandlease::stream_json::{Block, Event, Line, Tokens};

const WIDTH: usize = 160;

/// The fields that say most about a tool call.
const SUBJECTS: [&str; 7] =
    ["command", "file_path", "notebook_path", "pattern", "url", "query", "description"];

pub(crate) fn line(line: &Line) -> Vec<String> {
    match line.event() {
        Event::Assistant(message) => {
            let is_subagent = message.parent_tool_use_id().is_some();
            let shown = message.blocks().filter_map(|block| match block {
                Block::Text(text) => Some(text.decode().trim().to_owned()),
                Block::ToolUse(call) => Some(tool_call(call)),
                _ => None,
            });
            let indent = |text: String| match is_subagent {
                true => format!("    {}", text.replace('\n', "\n    ")),
                false => text,
            };
            shown.filter(|text| !text.is_empty()).map(indent).collect()
        }
        Event::User(message) => {
            let failures = message.blocks().filter_map(|block| match block {
                Block::ToolResult(result) if result.is_error() => Some(result.text()),
                _ => None,
            });
            failures.map(|text| format!("  failed: {}", one_line(&text))).collect()
        }
        Event::ApiRetry(retry) => {
            let cause = retry.error().map(|error| one_line(&error.decode())).unwrap_or_default();
            let wait = retry.delay().unwrap_or_default().as_secs_f64().ceil();
            let wait = humantime::format_duration(Duration::from_secs(wait as u64));
            let attempt = retry.attempt().unwrap_or(1);
            vec![format!("retrying the model ({cause}), attempt {attempt}, in {wait}")]
        }
        Event::Bad(error) => vec![format!("skipped: {error}")],
        _ => Vec::new(),
    }
}

fn tool_call(call: ToolUse<'_>) -> String {
    let name = call.name().map(|name| one_line(&name.decode())).unwrap_or_default();
    let subject = call.input().map(|input| {
        let ranked = input.members().filter_map(|(key, value)| {
            Some((SUBJECTS.iter().position(|subject| key == *subject)?, value.as_text()?))
        });
        let named = ranked.min_by_key(|(rank, _)| *rank);
        named.map_or_else(|| one_line(input.raw()), |(_, text)| one_line(&text.decode()))
    });
    ["> ", &name, " ", &subject.unwrap_or_default()].concat()
}

pub(crate) fn one_line(text: &str) -> String {
    let mut line = String::with_capacity(text.len().min(WIDTH));
    for word in text.split_whitespace() {
        line.extend([if line.is_empty() { "" } else { " " }, word]);
        if line.len() > WIDTH
            && let Some((end, _)) = line.char_indices().nth(WIDTH)
        {
            line.replace_range(end.., "…");
            break;
        }
    }
    line
}

/// The verdict, the cost, and what to try.
pub(crate) fn outcome(outcome: &RunResult) -> String {
    let flag = match outcome.error_kind {
        Some(failure::SETUP_FAILED) => " (--allow)",
        Some(failure::CHECK_FAILED) => " (--check-retries)",
        _ => "",
    };
    let mut lines = vec![outcome.error_kind.map_or("success".to_owned(), |kind| {
        format!("error ({kind}): {}\ntry: {}{flag}", cause(outcome), kind.hint())
    })];
    if outcome.runs > 1 {
        let failed = outcome.earlier_failures + u64::from(!outcome.is_success());
        lines.push(format!("runs: {}, of which {failed} failed", outcome.runs));
    }
    lines.push(format!("cost: {}", cost(outcome)));
    let bound = if outcome.tokens_at_least.is_some() { "at least " } else { "" };
    let counted = outcome.tokens_at_least.or(outcome.tokens);
    lines.extend(counted.map(|it| format!("tokens: {bound}{}", tokens(it))));
    lines.push(format!("tool calls: {}", outcome.tool_calls));
    if outcome.permission_denials > 0 {
        let tools = outcome.denied_tools.join(", ");
        lines.push(format!("denied: {} ({tools})", outcome.permission_denials));
    }
    if outcome.bad_lines > 0 {
        lines.push(format!("bad lines: {} of {}", outcome.bad_lines, outcome.lines));
    }
    lines.join("\n")
}

/// A set-up's output has been shown as it came, so it is not repeated.
pub(crate) fn cause(outcome: &RunResult) -> &str {
    let cause = outcome.cause().unwrap_or_default().trim();
    let is_set_up = outcome.error_kind == Some(failure::SETUP_FAILED);
    cause.split_once(":\n").filter(|_| is_set_up).map_or(cause, |it| it.0)
}

/// One line on a run that another follows in the same log.
pub(crate) fn earlier_run(number: u64, run: &RunResult) -> String {
    let verdict = run.error_kind.map_or("success", |kind| kind.code());
    format!("-- run {number}: {verdict}, cost {}", cost(run))
}

fn cost(outcome: &RunResult) -> String {
    let is_bound = outcome.cost_usd.and(outcome.tokens_at_least).is_some();
    format!("{}{}", if is_bound { "at least " } else { "" }, dollars(outcome.cost_usd))
}

/// Such as `1 task` or `2 tasks`.
pub(crate) fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

pub(crate) fn time(time: SystemTime) -> String {
    humantime::format_rfc3339_seconds(time).to_string()
}

pub(crate) fn dollars(usd: Option<f64>) -> String {
    usd.map_or_else(|| "unknown".to_owned(), |usd| format!("${usd:.4}"))
}

fn tokens(Tokens { input, output, cache_read, cache_creation, .. }: Tokens) -> String {
    format!("{input} in, {output} out, {cache_read} cache read, {cache_creation} cache write")
}
