//! Takes an agent from a prompt to a verdict, in as many starts as that needs.

use std::time::Duration;

use sandlease_sandbox_core::Lease;
use sandlease_stream_json::FailureKind::{
    Connection, Overloaded, RateLimit, ServerError, SessionNotFound,
};
use serde_json::json;

use super::{Pipeline, RunEvent, prompt};
use crate::agent::{Ended, Launch, conversation, drive, lines};
use crate::guards::Deadline;
use crate::{ModelApi, Result, RunResult};

const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// Starts that cost money, call no tool and fail. An outage costs nothing.
const MAX_PAID_IN_VAIN: u32 = 3;

pub(super) struct Turn {
    pub(super) prompt: String,
    pub(super) max_turns: Option<u32>,
    pub(super) max_budget_usd: Option<f64>,
    /// For an agent that has lost its conversation.
    pub(super) earlier_prompts: Vec<String>,
}

impl Turn {
    pub(super) fn go_on(&mut self, prompt: String) {
        self.earlier_prompts.push(std::mem::replace(&mut self.prompt, prompt));
    }
}

impl Pipeline {
    /// Runs the agent, in the lease's earlier conversation if that is still there.
    pub(super) async fn converse(
        &mut self,
        lease: &Lease,
        api: &ModelApi,
        turn: &mut Turn,
    ) -> Result<Ended> {
        let Self { task, version, canceller, runner, events, billing, result, .. } = self;
        events.send(RunEvent::Starting);
        let deadline = Deadline { at: self.deadline, meter: billing.meter.as_ref() };
        let (mut is_lost, mut is_warned, mut pauses, mut paid_in_vain) = (false, false, 0, 0);
        let used = || deadline.meter.map_or(0, |meter| meter.usage().tokens.prompt());
        let mut earlier: Option<RunResult> = None;
        loop {
            let may_resume = !is_lost && api.agent.conversations().is_some();
            let resume = conversation::of(lease, api.agent.name()).filter(|_| may_resume);
            if is_lost || (resume.is_none() && !turn.earlier_prompts.is_empty()) {
                events.send(RunEvent::ConversationLost);
                turn.prompt =
                    prompt::retold(&std::mem::take(&mut turn.earlier_prompts), &turn.prompt);
            }
            let launch = Launch {
                prompt: &turn.prompt,
                system_prompt: task.system_prompt(),
                settings: &task.settings,
                resume: resume.as_deref(),
                is_restart: result.is_some() || earlier.is_some(),
                time_left: deadline.left(),
                max_turns: turn.max_turns,
                max_budget_usd: turn.max_budget_usd.filter(|_| !api.is_metered),
                version,
                task,
                api,
                lease,
            };
            let (store, cancelled, before) = (&runner.changes, &canceller.work, used());
            let mut ended = drive(launch, store, deadline, cancelled, is_warned, events).await?;
            is_lost = resume.is_some() && ended.outcome.error_kind == Some(SessionNotFound);
            if is_lost {
                continue;
            }
            ended.outcome = billing.explain(ended.outcome).await;
            paid_in_vain += u32::from(used() > before && ended.outcome.tool_calls == 0);
            earlier.into_iter().for_each(|earlier| ended.outcome.add_earlier(earlier));
            // A way to the API that has never worked is set up wrong.
            let outage = ended.outcome.error_kind.filter(|kind| {
                matches!(kind, RateLimit | Overloaded | ServerError)
                    || (*kind == Connection && used() > 0)
            });
            let pause = LONGEST_PAUSE.min(Duration::from_secs(2_u64.saturating_pow(pauses)));
            if let Some(warning) = ended.warning.take() {
                is_warned = true;
                turn.go_on(warning);
            } else if outage.is_some()
                && !api.agent.waits_out_outages()
                && paid_in_vain < MAX_PAID_IN_VAIN
                && pause * 2 < deadline.left()
            {
                pauses += 1;
                let retry = json!({"type": "system", "subtype": "api_retry", "attempt": pauses, "error": outage, "retry_delay_ms": pause.as_millis()});
                lines::of(&retry).into_iter().for_each(|line| events.send(RunEvent::Line(line)));
                cancelled.run_until_cancelled(tokio::time::sleep(pause)).await;
                turn.go_on("The model API failed for a while. Go on with the task.".to_owned());
            } else {
                return Ok(ended);
            }
            earlier = Some(ended.outcome);
        }
    }
}
