//! `sandlease run`.

use std::{
    io::{self, IsTerminal, Read},
    path::{Path, PathBuf},
    time::Duration,
};

use sandlease::{
    runner::{
        Canceller, Records, Report, Review, ReviewState, Reviewed, RunEvent, Runner, StepOutput,
        Task, Trust, Workspace,
    },
    sandbox::{Disposition, Origin},
    stream_json::Outcome as AgentOutcome,
};
use serde_json::{Value, json};
use tokio::sync::watch;

use crate::{
    approvals,
    args::{Global, Run},
    changes,
    failure::{FAILED, Failure, Outcome, SUCCESS},
    parse, progress, render, signals,
    terminal::{note, print, print_json},
};

/// One over the runner's own limit, so that it is the one to refuse.
const MAX_PROMPT_BYTES: u64 = (16 << 20) + 1;

/// What is known of a run, however far it got.
#[derive(Default)]
struct Known {
    run_id: Option<String>,
    sandbox: Option<String>,
    reused: bool,
    patch: Option<PathBuf>,
    records: Option<Records>,
    outcome: Option<AgentOutcome>,
    check: Option<StepOutput>,
    review: Option<Result<Reviewed, Failure>>,
}

pub(crate) async fn run(args: Run, global: &Global) -> Outcome {
    let mut known = Known::default();
    let report = follow(&args, global, &mut known).await;
    let mut json = json!(known.outcome.clone().unwrap_or_else(AgentOutcome::empty));
    (json["run_id"], json["sandbox"]) = (json!(known.run_id), json!(known.sandbox));
    json["check"] = json!(known.check);
    (json["reused"], json["changes"]) = (json!(known.reused), json!([]));
    if let Some(outcome) = &known.outcome {
        note(format_args!("\n{}", render::outcome(outcome)));
    }
    let succeeded = report.as_ref().ok().filter(|it| it.outcome.is_success());
    let (succeeded, records) = (succeeded.map(|it| it.run_id.clone()), known.records.take());
    let exit_code =
        match report.and_then(|report| conclude(&args, global, &report, known, &mut json)) {
            Ok(exit_code) => exit_code,
            Err(failure) => {
                (json["status"], json["error_kind"]) = (json!("error"), json!(failure.kind));
                json["error_message"] = json!(failure.message);
                // A review's verdict is on record already, and a later review may replace it.
                if let Some((id, records)) = succeeded.zip(records)
                    && records.get(&id).is_ok_and(|run| !run.has_failed())
                {
                    records.fail(&id, failure.kind, &failure.message);
                }
                failure.report(false)
            }
        };
    if global.json {
        print_json(&json)?;
    }
    Ok(exit_code)
}

async fn follow(args: &Run, global: &Global, known: &mut Known) -> Result<Report, Failure> {
    let config = args.config(global)?;
    known.patch = config.patch.clone();
    let records = config.records()?;
    let resumed = args.resume.as_ref().map(|it| records.get(&records.resolve(it)?)).transpose()?;
    let workspace = match &resumed {
        Some(run) if args.sandbox.workspace.is_none() => {
            run.workspace.as_ref().map_or(Ok(Workspace::empty()), Workspace::folder)?
        }
        _ => args.sandbox.workspace()?,
    };
    if args.apply && workspace.root().is_none() {
        return Err(Failure::usage("--apply needs a workspace; name one with --workspace"));
    }
    let task = config.task(prompt(args)?)?;
    let request = args.sandbox.complete(task.lease().clone());
    let trust = if args.trust_repo { Trust::Trusted } else { Trust::Untrusted };
    let mut task = task.with_lease(request).with_workspace(workspace.clone()).with_trust(trust);
    if let Some(usd) = args.max_budget_usd {
        task = task.with_max_budget_usd(usd);
    }

    if let Some(run) = resumed {
        // Its work may still be in a sandbox, which only its own provider reaches. The runner
        // reports what is wrong.
        let _ = changes::fetch(&run.id, global, Default::default()).await;
        task = task.with_resume(run.id);
    }
    task = args.budget.iter().fold(task, Task::with_budget);
    if args.no_loop_breaker {
        task = task.without_loop_breaker();
    }
    args.review
        .iter()
        .try_for_each(|model| Review::check_models(config.model.as_deref(), model))?;

    let runner = config.runner()?;
    known.records = Some(runner.records().clone());
    let signals = signals::count(2)?;
    let mut run = runner.start(task.clone())?;
    tokio::spawn(drain_on_signal(signals, runner.clone(), run.canceller(), args.drain));
    known.run_id = Some(run.id().into());
    let mut waiting = Some(progress::show("starting the sandbox"));
    while let Some(event) = run.event().await {
        drop(waiting.take());
        waiting = wait_after(&event).map(progress::show);
        match event {
            RunEvent::Acquired { sandbox, origin } => {
                let files = workspace.root().map(|root| format!("a copy of {}", root.display()));
                let files = files.unwrap_or_else(|| "an empty workspace".to_owned());
                note(format_args!(
                    "run {} in {sandbox} ({}), on {files}",
                    run.id(),
                    describe(origin)
                ));
                (known.sandbox, known.reused) = (Some(sandbox.to_string()), origin.is_reused());
            }
            RunEvent::SettingUp => note("running the set-up"),
            RunEvent::Checking => note("running the check"),
            RunEvent::Checked(check) => {
                match check.is_success() {
                    true => note("the check passed"),
                    false => note(format_args!("the check {check}")),
                }
                known.check = Some(check);
            }
            RunEvent::Line(line) => render::line(&line).iter().for_each(note),
            RunEvent::ConversationLost => note("the earlier conversation is gone; starting fresh"),
            RunEvent::LinesSkipped(count) => note(format_args!("({count} lines are not shown)")),
            _ => {}
        }
    }
    drop(waiting);
    let report = run.finish().await.map(crate::failure::advise);
    known.outcome =
        report.as_ref().map_or_else(|error| error.outcome(), |it| Some(&it.outcome)).cloned();
    let report = report?;
    if let Some(model) = args.review.as_ref().filter(|_| report.outcome.is_success()) {
        let show = |state: &ReviewState| {
            if matches!(state, ReviewState::Running { .. }) {
                note(format_args!("{model} reviews the changes"));
            }
        };
        known.review = Some(match Review::new(&task, &report, model) {
            Ok(review) => Ok(progress::during("reviewing", runner.review(review, show)).await),
            Err(error) => Err(error.into()),
        });
    }
    Ok(report)
}

/// What the user waits for from this event until the next.
fn wait_after(event: &RunEvent) -> Option<&'static str> {
    Some(match event {
        RunEvent::Acquired { .. } => "copying the workspace",
        RunEvent::SettingUp => "running the set-up",
        RunEvent::Starting => "starting Claude Code",
        RunEvent::Line(_) | RunEvent::ConversationLost => "the agent is working",
        RunEvent::Saving => "saving the changes",
        RunEvent::Checking => "running the check",
        RunEvent::Checked(_) => "tidying up after the check",
        _ => return None,
    })
}

async fn drain_on_signal(
    mut signals: watch::Receiver<signals::Seen>,
    runner: Runner,
    run: Canceller,
    mut grace: Duration,
) {
    let _ = signals.changed().await;
    if !signals.borrow().is_terminate {
        // A drain alone would wait for a check.
        run.cancel();
        grace = Duration::ZERO;
    }
    let grace_shown = humantime::format_duration(grace);
    // Apart, since stderr may be full.
    std::thread::spawn(move || {
        note(format_args!(
            "stopping the agent in {grace_shown} and saving its changes; again to quit at once"
        ))
    });
    runner.drain(grace).await;
}

/// Passes only an approval.
pub(crate) fn check_review(reviewed: Reviewed, json: &mut Value) -> Result<(), Failure> {
    json["review"] = json!(reviewed);
    let cost = reviewed.cost_usd.map_or_else(|| "unknown".to_owned(), |usd| format!("${usd:.4}"));
    note(format_args!("cost of the review: {cost}"));
    if let ReviewState::Approved { reasons } = &reviewed.state {
        note(format_args!("the reviewer approves: {}", reasons.join("; ")));
    }
    let refusal = reviewed.refusal();
    refusal.map_or(Ok(()), |(kind, message)| Err(Failure { exit_code: FAILED, kind, message }))
}

fn prompt(args: &Run) -> Result<String, Failure> {
    let mut prompt = args.prompt.clone().unwrap_or_default();
    if prompt == "-" || (args.prompt.is_none() && !io::stdin().is_terminal()) {
        prompt.clear();
        parse::open(Path::new("-"))?.take(MAX_PROMPT_BYTES).read_to_string(&mut prompt).map_err(
            |error| Failure::usage(format!("cannot read the prompt, of up to 16 MiB: {error}")),
        )?;
    }
    if args.resume.is_some() && prompt.trim().is_empty() {
        prompt = "Go on with the task from where you stopped, and finish it.".to_owned();
    }
    Ok(prompt)
}

fn describe(origin: Origin) -> String {
    match origin {
        Origin::Reused(_) => "reused".to_owned(),
        Origin::Replaced(why) => format!("new, not reused: {why}"),
        _ => "new".to_owned(),
    }
}

fn conclude(
    args: &Run,
    global: &Global,
    report: &Report,
    Known { review, patch, .. }: Known,
    json: &mut Value,
) -> Outcome {
    let Report { outcome, changes, .. } = report;
    *json = json!(report);
    json["applied"] = json!(false);
    if report.cost_is_estimate {
        note(format_args!("the cost is Claude Code's own estimate"));
    }
    approvals::note_denied(&report.denied_hosts);
    changes::summarize(changes);
    match &report.released {
        Ok(Disposition::Destroyed) => {}
        Ok(disposition) => note(format_args!("sandbox {} is {disposition}", report.sandbox)),
        Err(error) => note(format_args!("warning: {error}; run `sandlease gc` to try again")),
    }
    changes::write_patch(changes, patch.as_deref())?;
    if let Some(review) = review {
        review.and_then(|it| check_review(it, json)).inspect_err(|_| changes::suggest(changes))?;
    }
    if args.apply && outcome.is_success() {
        crate::shield::raise()?;
        let options = changes::options(args.include_held);
        let applied =
            changes.apply(if args.review.is_some() { options.without_commits() } else { options });
        note(changes::describe_applied(&applied.inspect_err(|_| changes::suggest(changes))?));
        json["applied"] = json!(true);
    } else {
        changes::suggest(changes);
    }
    // On a terminal it has just been shown as it came.
    let is_shown = io::stdout().is_terminal() && io::stderr().is_terminal();
    let answer = outcome.structured_output.as_ref().filter(|_| !global.json);
    if let Some(answer) = answer {
        print_json(answer)?;
    } else if let Some(summary) = outcome.summary.as_ref().filter(|_| !global.json && !is_shown) {
        print(summary)?;
    }
    Ok(if outcome.is_success() { SUCCESS } else { FAILED })
}
