use std::io::{self, IsTerminal, Read};
use std::path::Path;
use std::time::Duration;

use sandlease::Config;
use sandlease::runner::{
    Canceller, Report, Resumed, ReviewState, Run, RunEvent, RunRecord, Runner, Task,
};
use sandlease::sandbox::{Disposition, Origin};
use sandlease::stream_json::FailureKind;
use tokio::sync::watch;

use crate::failure::{self, FAILED, Failure, Outcome, SUCCESS};
use crate::flags::{self, Flags};
use crate::terminal::{note, print, print_json, quoted};
use crate::{Global, approvals, changes, config, parse, progress, render, review, signals};

pub(crate) async fn run(prompt: Option<String>, flags: &Flags, global: &Global) -> Outcome {
    let (mut record, ended) = match start(prompt, flags, global).await {
        Err(failure) => (RunRecord::default(), Err(failure)),
        Ok((run, config)) => match follow(run, &config).await {
            Ok(mut report) => {
                failure::advise(&mut report);
                (std::mem::take(&mut report.record), conclude(&report, global))
            }
            Err(error) => {
                error.outcome().inspect(|it| note(format_args!("\n{}", render::outcome(it))));
                (error.record().cloned().unwrap_or_default(), Err(error.into()))
            }
        },
    };
    let exit_code = ended.unwrap_or_else(|failure| {
        if record.has_failed() {
            record.error_kind = Some(failure.kind.to_owned());
            record.error_message = Some(failure.message.clone());
        }
        failure.report(false)
    });
    global.report(record, || Ok(())).and(Ok(exit_code))
}

async fn start(
    prompt: Option<String>,
    flags: &Flags,
    global: &Global,
) -> Result<(Run, Config), Failure> {
    let mut config = flags.config(global)?;
    if let Some(run) = config.resume.clone() {
        if flags.has("reuse") {
            return Err(Failure::usage("a resume gets a new sandbox; leave out --reuse"));
        }
        let id = crate::runs::resolve(&config.records()?, &run)?;
        config = config.with_resume(&id)?;
        let run = config.records()?.get(&id)?;
        note(carried_over(&config, &run));
        // Its work may still be in a sandbox, which only its own provider reaches. The runner
        // reports what is wrong.
        let _ = changes::fetch(&run.id, global, Default::default()).await;
    } else {
        config::default_workspace(&mut config)?;
    }
    let is_delivered = config.apply || config.patch.is_some();
    if flags.has("checkRetries") && config.check_retries > 0 && config.check.is_none() {
        return Err(Failure::usage("--check-retries needs a check; give one with --check"));
    } else if flags.has("includeHeld") && config.include_held && !is_delivered {
        return Err(Failure::usage("--include-held needs --apply or --patch"));
    }
    let task = crate::ask::prompt_if(config.ask, config.task(read_prompt(prompt)?)?);
    let (runner, signals) = (config.runner()?, signals::count(2)?);
    let run = runner.start(task)?;
    let _ = signals::RUN.set(run.canceller());
    tokio::spawn(drain_on_signal(signals, runner, run.canceller(), config.drain));
    Ok((run, config))
}

fn carried_over(config: &Config, run: &RunRecord) -> String {
    let shown = |(key, value): (&String, &serde_json::Value)| {
        let text = render::one_line(&value.as_str().map_or_else(|| value.to_string(), quoted));
        Some(format!("{} {}", flags::flag(key)?, console::truncate_str(&text, 40, "…")))
    };
    let all: Vec<_> = config.settings().inherited().iter().filter_map(shown).collect();
    let all = if all.is_empty() { "nothing".to_owned() } else { all.join(" ") };
    let rest = match run.settings {
        Some(_) => "",
        None => "; an earlier release stored no more, so give any check, cap or host again",
    };
    format!("carried over from {}: {all}{rest}", run.id)
}

async fn follow(mut run: Run, config: &Config) -> sandlease::runner::Result<Report> {
    let mut waiting = Some(progress::show("starting the sandbox"));
    while let Some(event) = run.event().await {
        keep_waiting(&mut waiting, &event);
        match event {
            RunEvent::Acquired { sandbox, origin } => {
                let files =
                    config.workspace.as_ref().map(|it| format!("a copy of {}", it.display()));
                let files = files.unwrap_or_else(|| "an empty workspace".to_owned());
                let origin = match origin {
                    Origin::Reused(_) => "reused".to_owned(),
                    Origin::Replaced(why) => format!("new, not reused: {why}"),
                    _ => "new".to_owned(),
                };
                note(format_args!("run {} in {sandbox} ({origin}), on {files}", run.id()));
            }
            RunEvent::Merged(merge) => note_merge(&merge),
            RunEvent::Preparing | RunEvent::SettingUp | RunEvent::Checking => {
                step_from(&event).iter().for_each(note);
            }
            RunEvent::Output(lines) => note(lines.trim_end_matches(['\r', '\n'])),
            RunEvent::Checked(check) if check.is_success() => note("the check passed"),
            RunEvent::Checked(check) => note(format_args!("the check {}", check.ending())),
            RunEvent::Review(ReviewState::Running { .. }) => {
                config.review.iter().for_each(|model| note(format!("{model} reviews the changes")));
            }
            RunEvent::Line(line) => render::line(&line).iter().for_each(note),
            RunEvent::WaitingForMoney { budget } => note(format_args!(
                "waiting for other model calls to end, as they hold what is left of {}",
                budget.map_or("the cap".to_owned(), |name| format!("budget {name:?}"))
            )),
            RunEvent::ConversationLost => note("the earlier conversation is gone; starting fresh"),
            RunEvent::LinesSkipped(count) => note(format_args!("({count} lines are not shown)")),
            _ => {}
        }
    }
    drop(waiting);
    run.finish().await
}

fn note_merge(merge: &Resumed) {
    for (paths, what) in [
        (&merge.conflicts, "in conflict with your changes, for the agent to resolve"),
        (&merge.unmerged, "cannot be merged, so the agent gets your version"),
        (&merge.taken_over, "applied earlier, and kept as you have changed it since"),
    ] {
        paths.iter().take(20).for_each(|path| note(format_args!("{path}: {what}")));
    }
    if merge.lost_commits {
        note("the earlier commits are left out, as the commit that they build on is gone");
    }
}

/// Says what the user waits for from this event on.
pub(crate) fn keep_waiting(waiting: &mut Option<progress::Guard>, event: &RunEvent) {
    if let Some(what) = step_from(event) {
        drop(waiting.take());
        *waiting = Some(progress::show(what));
    }
}

pub(crate) fn step_from(event: &RunEvent) -> Option<&'static str> {
    Some(match event {
        RunEvent::FindingSnapshot => "getting the snapshot",
        RunEvent::Preparing => "running the preparation",
        RunEvent::Acquired { .. } => "copying the workspace",
        RunEvent::SettingUp => "running the set-up",
        RunEvent::Starting => "starting the agent",
        RunEvent::Line(_) | RunEvent::ConversationLost => "the agent is working",
        RunEvent::Saving => "saving the changes",
        RunEvent::Checking => "running the check",
        RunEvent::Checked(_) => "tidying up after the check",
        RunEvent::Review(_) => "reviewing",
        RunEvent::Applying => "applying the changes",
        _ => return None,
    })
}

pub(crate) async fn drain_on_signal(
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

fn read_prompt(given: Option<String>) -> Result<String, Failure> {
    let mut prompt = given.clone().unwrap_or_default();
    if prompt == "-" || (given.is_none() && !io::stdin().is_terminal()) {
        prompt.clear();
        // One over the limit, so that the runner is the one to refuse.
        let mut input = parse::open(Path::new("-"))?.take(Task::MAX_PROMPT_BYTES as u64 + 1);
        let read = input.read_to_string(&mut prompt);
        read.map_err(|error| Failure::usage(format!("cannot read the prompt: {error}")))?;
    }
    Ok(prompt)
}

fn conclude(report: &Report, global: &Global) -> Outcome {
    let Report { outcome, changes, .. } = report;
    note(format_args!("\n{}", render::outcome(outcome)));
    if report.cost_is_estimate {
        note("the cost is an estimate: a model has no price, or its calls did not pass the meter");
    }
    if let Some(reviewed) = &report.review {
        review::show(reviewed);
        note(format_args!("cost in all: {}", render::dollars(report.total_cost_usd())));
    }
    if outcome.error_kind == Some(FailureKind::MaxBudget) {
        let run = quoted(&report.run_id);
        note(format_args!("go on with more: sandlease run --resume {run} --max-budget-usd USD"));
    }
    approvals::note_denied(&report.denied_hosts);
    changes::summarize(changes);
    match &report.released {
        Ok(Disposition::Destroyed) => {}
        Ok(disposition) => note(format_args!("sandbox {} is {disposition}", report.sandbox)),
        Err(error) => note(format_args!("warning: {error}; run `sandlease gc` to try again")),
    }
    match &report.delivered {
        Ok(Some(applied)) => {
            note(changes::describe_applied(applied));
            changes::note_applied(applied, report.check.is_some());
        }
        _ => changes::suggest(changes),
    }
    if let Err(error) = &report.delivered {
        let failure = Failure::from(error.clone());
        // If it was the first to fail, the outcome has just said so.
        let is_told = outcome.error_kind.is_some_and(|kind| kind.code() == failure.kind);
        return Ok(if is_told { failure.exit_code } else { failure.report(false) });
    } else if !outcome.is_success() {
        return Ok(FAILED);
    }
    // On a terminal it has just been shown as it came.
    let is_shown = io::stdout().is_terminal() && io::stderr().is_terminal();
    match (&outcome.structured_output, &outcome.summary) {
        _ if global.json => {}
        (Some(answer), _) => print_json(answer)?,
        (None, Some(summary)) if !is_shown => print(summary)?,
        _ => {}
    }
    Ok(SUCCESS)
}
