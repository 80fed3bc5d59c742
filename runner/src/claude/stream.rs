//! The exchange with Claude Code, whose output is stream-json already.

use std::collections::BTreeSet;

use sandlease_stream_json::event::ControlRequest;
use sandlease_stream_json::{Block, Event, FailureKind, Input, Line};

use super::servers::{self, Answer};
use super::{ClaudeVersion, tools};
use crate::agent::{Control, Dialogue};
use crate::failure::MCP_FAILED;
use crate::{RunResult, Settings};

const MAX_UNKNOWN_TOOLS: usize = 64;
const MAX_NAME_BYTES: usize = 128;

#[derive(Default)]
pub(crate) struct Stream {
    /// With none, its lines are only read.
    pub(super) settings: Option<Settings>,
    /// What the script that starts it reads.
    pub(super) opening: String,
    pub(super) prompt: Option<String>,
    pub(super) is_resumed: bool,
    /// Calls to tools that were withheld. Claude Code fails them without counting a denial.
    pub(super) withheld: BTreeSet<(String, String)>,
    pub(super) totals_carry_over: bool,
    /// Later versions also report what each result adds, which needs no correcting.
    pub(super) has_only_totals: bool,
}

impl Dialogue for Stream {
    fn begin(&mut self, control: &mut Control) {
        control.write(std::mem::take(&mut self.opening));
        // The prompt is held back until the servers are up, so that a failure costs nothing.
        let has_servers = self.settings.iter().any(|it| !it.mcp_servers.0.is_empty());
        control.write(self.prompt.take_if(|_| !has_servers).unwrap_or_else(servers::question));
    }

    fn read(&mut self, line: Line, control: &mut Control) -> Option<Line> {
        let Some(settings) = &self.settings else { return Some(line) };
        if let Some(answer) = servers::answer(settings, &line) {
            match answer {
                Answer::Ready => control.write(self.prompt.take()?),
                Answer::Pending => control.write_after(servers::ASK_EVERY, servers::question()),
                Answer::Failed(why) => control.stop(MCP_FAILED, why),
            }
            return None;
        }
        match line.event() {
            Event::Init(init) => {
                let version = ClaudeVersion::parse(&init.version().unwrap_or_default().decode());
                self.totals_carry_over = version >= Some(ClaudeVersion::CONFIG_ROOT);
                let missing = tools::missing(settings, |name| init.tools().any(|it| it == name));
                if let Some(name) = missing.filter(|_| init.json().get("tools").is_some()) {
                    control.stop(FailureKind::Startup, tools::no_such_tool(name));
                }
            }
            Event::ControlRequest(request) => {
                control.write(answer(settings, request).unwrap_or_default())
            }
            Event::BackgroundTasks(live) => control.is_busy = live.tasks().count() > 0,
            Event::Assistant(message) => {
                let withheld = message.blocks().filter_map(|block| withheld(settings, block));
                self.withheld.extend(withheld.take(MAX_UNKNOWN_TOOLS - self.withheld.len()));
            }
            Event::Result(result) => {
                self.has_only_totals = result.model_usage_since_last_result().is_none();
                for denial in result.permission_denials().filter_map(|it| it.tool_use_id()) {
                    self.withheld.retain(|(id, _)| denial != id.as_str());
                }
            }
            _ => {}
        }
        Some(line)
    }

    fn tell(&mut self, text: &str, control: &mut Control) -> bool {
        control.write(Input::User { text }.to_line());
        true
    }

    fn finish(&mut self, mut outcome: RunResult, stderr: &str) -> RunResult {
        for (_, name) in std::mem::take(&mut self.withheld) {
            outcome.permission_denials += 1;
            if !outcome.denied_tools.contains(&name) {
                outcome.denied_tools.push(name);
            }
        }
        if self.is_resumed && self.totals_carry_over && self.has_only_totals {
            (outcome.cost_usd, outcome.tokens) = (None, None);
        }
        if self.settings.is_some() && outcome.lines == 0 && stderr.contains("unknown option") {
            let message = format!("this Claude Code is too old ({}); upgrade it", stderr.trim());
            return outcome.into_failure(FailureKind::Startup, message);
        }
        outcome
    }
}

fn withheld(settings: &Settings, block: Block<'_>) -> Option<(String, String)> {
    let Block::ToolUse(call) = block else { return None };
    let (id, name) = (call.id()?.decode(), call.name()?.decode());
    let counts = !tools::allows(settings, &name) && id.len().max(name.len()) <= MAX_NAME_BYTES;
    counts.then(|| (id.into_owned(), name.into_owned()))
}

fn answer(settings: &Settings, request: ControlRequest<'_>) -> Option<String> {
    let request_id = &*request.request_id()?.decode();
    let answer = match request.can_use_tool() {
        Some(asked) if tools::allows(settings, &asked.tool_name.decode()) => {
            Input::Allow { request_id, input: asked.input }
        }
        Some(_) => Input::Deny { request_id, message: "This tool is not allowed in this run." },
        None => Input::Error { request_id, message: "This run is unattended." },
    };
    Some(answer.to_line())
}
