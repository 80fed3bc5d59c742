//! `sandlease diff` and `sandlease apply`.

use std::io::{self, IsTerminal};

use sandlease::runner::{Applied, ApplyOptions, ChangeLimits, ChangeSet, Runner};
use serde_json::json;

use crate::{
    args::{Apply, Diff, Global},
    config,
    failure::{Failure, Outcome, SUCCESS},
    terminal::{Harmless, note, print, print_json, print_table, quoted},
};

const MAX_LISTED: usize = 50;

pub(crate) async fn diff(args: Diff, global: &Global) -> Outcome {
    let Some(run) = args.run else { return list(global) };
    let unlimited = ChangeLimits::default().with_entries(usize::MAX).with_bytes(u64::MAX / 4);
    let set = fetch(&run, global, if args.no_limit { unlimited } else { ChangeLimits::default() })
        .await?;
    if global.json {
        let (changes, skipped, commits) = (set.changes(), set.skipped(), set.commits());
        print_json(
            &json!({"run_id": run, "changes": changes, "skipped": skipped, "commits": commits}),
        )?;
        return Ok(SUCCESS);
    }
    // Off a terminal it must stay byte for byte, for `git apply`.
    let written = match io::stdout().is_terminal() {
        true => set.write_diff(Harmless::new(io::stdout())),
        false => set.write_diff(io::stdout()),
    };
    if let Err(error) = written {
        let cause = std::error::Error::source(&error).and_then(|it| it.downcast_ref::<io::Error>());
        return Err(match cause.map(io::Error::kind) {
            Some(kind @ io::ErrorKind::BrokenPipe) => io::Error::from(kind).into(),
            _ => error.into(),
        });
    }
    note_the_rest(&set);
    Ok(SUCCESS)
}

fn list(global: &Global) -> Outcome {
    let runs = config::load_to_manage(global)?.change_store()?.runs()?;
    let rows = runs
        .into_iter()
        .map(|run| [run.run_id, humantime::format_rfc3339_seconds(run.saved_at).to_string()]);
    let rows: Vec<_> = rows.collect();
    if global.json {
        print_json(
            &rows.iter().map(|[id, at]| json!({"id": id, "saved_at": at})).collect::<Vec<_>>(),
        )?;
    } else {
        print_table(["RUN", "SAVED"], &rows)?;
    }
    Ok(SUCCESS)
}

pub(crate) async fn apply(args: Apply, global: &Global) -> Outcome {
    let set = fetch(&args.run, global, ChangeLimits::default()).await?;
    if set.workspace().is_none() && args.workspace.is_none() {
        return Err(Failure::usage(
            "that run's workspace was empty; name a folder with --workspace",
        ));
    }
    let options = options(args.include_held);
    let applied = set.apply(args.workspace.into_iter().fold(options, ApplyOptions::with_target))?;
    if global.json {
        print_json(&json!({
            "status": "success",
            "run_id": args.run,
            "workspace": applied.target().to_string_lossy(),
            "changes": applied.changes(),
            "already_applied": applied.already_applied(),
            "branch": applied.branch(),
            "skipped": set.skipped(),
        }))?;
    } else {
        applied.changes().iter().try_for_each(print)?;
        print(describe_applied(&applied))?;
        set.skipped().iter().for_each(|skipped| note(format_args!("skipped {skipped}")));
    }
    Ok(SUCCESS)
}

pub(crate) fn options(include_held: bool) -> ApplyOptions {
    if include_held { ApplyOptions::new().with_held() } else { ApplyOptions::new() }
}

async fn fetch(run: &str, global: &Global, limits: ChangeLimits) -> Result<ChangeSet, Failure> {
    let config = config::load_to_manage(global)?;
    let store = config.change_store()?.with_limits(limits);
    if store.contains(run) {
        return Ok(store.load(run)?);
    }
    Ok(Runner::new(config.runner()?.leases().clone(), store).changes(run).await?)
}

pub(crate) fn describe_applied(applied: &Applied) -> String {
    let mut text =
        format!("applied {} to {}", count(applied.changes().len()), applied.target().display());
    if applied.already_applied() > 0 {
        text += &format!("; {} there already", applied.already_applied());
    }
    text + &applied
        .branch()
        .map(|it| format!("; the commits are on branch {it}"))
        .unwrap_or_default()
}

fn count(changes: usize) -> String {
    if changes == 1 { "1 change".to_owned() } else { format!("{changes} changes") }
}

pub(crate) fn summarize(set: &ChangeSet) {
    note(count(set.changes().len()));
    set.changes().iter().take(MAX_LISTED).for_each(|change| note(format_args!("  {change}")));
    if let Some(more @ 1..) = set.changes().len().checked_sub(MAX_LISTED) {
        note(format_args!("  and {more} more"));
    }
    note_the_rest(set);
}

/// What a diff cannot show.
fn note_the_rest(set: &ChangeSet) {
    for commit in set.commits() {
        note(format_args!("  commit {:.12} {}", commit.id(), commit.subject()));
    }
    set.skipped().iter().for_each(|skipped| note(format_args!("  skipped {skipped}")));
}

pub(crate) fn suggest(set: &ChangeSet) {
    if !set.is_empty() {
        let run = quoted(set.run_id());
        let target = if set.workspace().is_none() { " --workspace DIR" } else { "" };
        note(format_args!("review: sandlease diff {run}\napply:  sandlease apply {run}{target}"));
    }
}
