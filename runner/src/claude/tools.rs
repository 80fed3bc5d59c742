//! The names of Claude Code's tools and models.

use serde_json::{Value, json};

use super::ClaudeVersion;
use crate::settings::kinds::{Kind, words};
use crate::settings::{Base, Parsed, Permissions, Settings};
use crate::{Error, Result};

/// The tools that act only inside the sandbox.
const LOCAL: [&str; 9] =
    ["Read", "Edit", "Write", "NotebookEdit", "Glob", "Grep", "Bash", "Task", "Skill"];
/// The others that some version up to [`ClaudeVersion::TESTED`] has.
const OTHERS: &str = "Agent AskUserQuestion BashOutput CronCreate CronDelete CronList \
    EnterPlanMode EnterWorktree ExitPlanMode ExitWorktree KillShell LSP ListAgents \
    ListMcpResourcesTool Monitor MultiEdit PowerShell PushNotification ReadMcpResourceTool \
    RemoteTrigger ReportFindings ScheduleWakeup SendMessage SlashCommand StructuredOutput \
    TaskCreate TaskGet TaskList TaskOutput TaskStop TaskUpdate TodoWrite ToolSearch WebFetch \
    WebSearch Workflow";

fn known() -> impl Iterator<Item = &'static str> {
    LOCAL.into_iter().chain(OTHERS.split_whitespace())
}

/// Names in any letter case, which commas or spaces separate. `default` is the usual ones.
pub(crate) fn tools() -> Kind<Option<Vec<String>>> {
    let read = |value: &Value, base: Base<'_>| {
        let lists = words("").parse(value, base)?;
        let names: Vec<_> = lists.iter().flat_map(|list| list.split_whitespace()).collect();
        if value.is_null() || matches!(names[..], [name] if name.eq_ignore_ascii_case("default")) {
            return Ok(None);
        }
        let spelled = |name: &str| {
            check_name(name)?;
            Ok(known().find(|it| it.eq_ignore_ascii_case(name)).unwrap_or(name).to_owned())
        };
        names.into_iter().map(spelled).collect::<Parsed<_>>().map(Some)
    };
    Kind::new("NAMES", read, |names| json!(names))
}

pub(crate) fn check_name(name: &str) -> Parsed<()> {
    let is_name = name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte));
    let wrong = || format!("{name:?} cannot name a tool or a server; use letters, digits, _ and -");
    is_name.then_some(()).ok_or_else(wrong)
}

fn unknown(settings: &Settings) -> impl Iterator<Item = &String> {
    let is_known = |name: &str| is_of_a_server(settings, name) || known().any(|it| it == name);
    settings.tools.iter().flatten().filter(move |name| !is_known(name))
}

/// The first named tool that is not among those that Claude Code says it `has`.
pub(super) fn missing(settings: &Settings, has: impl Fn(&str) -> bool) -> Option<&String> {
    settings.tools.iter().flatten().find(|name| match name.as_str() {
        "Agent" | "Task" => !has("Agent") && !has("Task"),
        // A server may still be starting.
        name => !has(name) && !is_of_a_server(settings, name),
    })
}

fn is_of_a_server(settings: &Settings, tool: &str) -> bool {
    let is_of = |server: &String| tool.starts_with(&format!("mcp__{server}__"));
    (tool.starts_with("mcp__") && settings.trust_repo) || settings.mcp_servers.0.keys().any(is_of)
}

pub(super) fn no_such_tool(name: &str) -> String {
    let likeness = |it: &str| strsim::jaro_winkler(&it.to_lowercase(), &name.to_lowercase());
    let others = known().filter(|it| *it != name);
    let nearest = others.max_by(|a, b| likeness(a).total_cmp(&likeness(b))).unwrap_or_default();
    format!("this Claude Code has no tool {name:?}; did you mean {nearest:?}?")
}

/// A later version may have a tool that we do not know, and says so as it starts.
pub(crate) fn check_tools(settings: &Settings, version: Option<ClaudeVersion>) -> Result<()> {
    let is_tested = version.is_some_and(|version| version <= ClaudeVersion::TESTED);
    let name = unknown(settings).next().filter(|_| is_tested);
    name.map_or(Ok(()), |name| Err(Error::invalid(no_such_tool(name)).about("tools")))
}

pub(super) fn names(settings: &Settings) -> Vec<&str> {
    let named = settings.tools.as_ref().map(|names| names.iter().map(String::as_str).collect());
    named.unwrap_or_else(|| LOCAL.to_vec())
}

pub(super) fn allows(settings: &Settings, tool: &str) -> bool {
    match tool {
        _ if settings.permissions == Permissions::Bypass && settings.tools.is_none() => true,
        // The one tool has both names.
        "Agent" | "Task" => names(settings).iter().any(|name| ["Agent", "Task"].contains(name)),
        // It only finds tools.
        "ToolSearch" => true,
        "StructuredOutput" => settings.json_schema.is_some(),
        _ => is_of_a_server(settings, tool) || names(settings).contains(&tool),
    }
}
