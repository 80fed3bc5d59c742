//! What a run expects of any agent.

use std::error::Error;
use std::time::Duration;

use super::{Reply, ScriptedModel};
use crate::runner::{ModelApi, Report, Runner, Task};
use crate::stream_json::FailureKind::{self, MaxBudget, Timeout};

/// Tests an agent against a [`ScriptedModel`], in sandboxes of `runner` that have its program.
/// `api` makes its API from the model's [URL](ScriptedModel::url).
///
/// # Errors
/// The first case that fails, by name, with what the run came to.
pub async fn check_agent(
    runner: &Runner,
    api: impl Fn(&str) -> crate::runner::Result<ModelApi>,
) -> Result<(), Box<dyn Error + Send + Sync>> {
    const PROMPT: &str = "--say \"it's\" $(id) `id` \\ é";
    let run = async |replies: &[Reply], set: &dyn Fn(Task) -> Task| {
        let model = ScriptedModel::start(replies.to_vec())?;
        let report = runner.start(set(Task::new(PROMPT, api(&model.url())?)))?.finish().await?;
        Ok::<_, Box<dyn Error + Send + Sync>>((report, model.requests()))
    };
    let case = |name: &str, holds: bool, report: &Report| {
        holds.then_some(()).ok_or_else(|| format!("{name}: {:?}", report.outcome))
    };
    let fails = |report: &Report, kind: FailureKind| report.outcome.error_kind == Some(kind);

    let work = [Reply::bash("echo made > file; env"), Reply::text("Done.")];
    let (first, calls) = run(&work, &|task| task.with_system_prompt("Be brief.")).await?;
    let [asked, answered] = &calls[..] else {
        return Ok(case("it makes two calls", false, &first)?);
    };
    case("it gives the answer", first.outcome.summary.as_deref() == Some("Done."), &first)?;
    case("the prompt stays text", asked.user_texts().iter().any(|it| it.contains(PROMPT)), &first)?;
    case("it adds the system prompt", asked.body().to_string().contains("Be brief."), &first)?;
    case("it shows its tool calls", first.outcome.tool_calls == 1, &first)?;
    case("it works in the workspace", first.changes.changes().len() == 1, &first)?;
    let env = answered.tool_results().concat();
    let is_token = |rest: &str| rest.bytes().take_while(u8::is_ascii_hexdigit).count() >= 32;
    case(
        "its shell lacks the token",
        env.contains("PATH=") && !env.split("sandlease-").any(is_token),
        &first,
    )?;

    let (report, calls) =
        run(&[Reply::text("More.")], &|task| task.with_resume(&first.run_id)).await?;
    let told = calls.iter().flat_map(|it| it.user_texts()).flat_map(|it| it.matches(PROMPT));
    case(
        "it goes on from an earlier run",
        report.outcome.is_success() && told.count() == 2,
        &report,
    )?;

    let (report, _) = run(&[Reply::error(400, "invalid_request_error", "No.")], &|it| it).await?;
    case("a refused call fails the run", !report.outcome.is_success(), &report)?;

    let (report, calls) = run(&work, &|task| task.with_max_budget_usd(1e-6)).await?;
    case("it stops at the cap", fails(&report, MaxBudget) && calls.len() == 1, &report)?;

    let (report, _) =
        run(&[Reply::stall()], &|task| task.with_timeout(Duration::from_secs(3))).await?;
    Ok(case("it stops when its time is up", fails(&report, Timeout), &report)?)
}
