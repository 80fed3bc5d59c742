//! `sandlease diff`, `apply` and `undo`.

use std::io::{self, IsTerminal};

use sandlease::runner::{Applied, ApplyOptions, ChangeLimits, ChangeSet, Commit, Runner, Undone};
use sandlease::sandbox::{Query, first_few};
use serde_json::{Value, json};

use crate::args::{Apply, Diff, Global, OneRun};
use crate::failure::{Failure, Outcome, SUCCESS};
use crate::render::count;
use crate::terminal::{note, print, print_from, print_json, print_table, quoted};
use crate::{config, progress, render, runs, signals};

const MAX_LISTED: usize = 50;

pub(crate) async fn diff(args: Diff, global: &Global) -> Outcome {
    let Some(run) = args.run else { return list(global).await };
    let run = runs::introduce(&run, global)?;
    let unlimited = ChangeLimits::default().with_entries(usize::MAX).with_bytes(u64::MAX / 4);
    let limits = if args.no_limit { unlimited } else { ChangeLimits::default() };
    let set = fetch(&run, global, limits).await?;
    if global.json {
        print_json(&set)?;
        return Ok(SUCCESS);
    }
    // Off a terminal it must stay byte for byte, for `git apply`.
    let written = match io::stdout().is_terminal() {
        _ if args.stat => Ok(set.stat()?.lines().try_for_each(print)?),
        true => print_from(|to| set.write_text_diff(to))?,
        false => set.write_diff(io::stdout()),
    };
    if let Err(error) = written {
        let cause = std::error::Error::source(&error).and_then(|it| it.downcast_ref::<io::Error>());
        return Err(match cause.map(io::Error::kind) {
            Some(kind @ io::ErrorKind::BrokenPipe) => io::Error::from(kind).into(),
            _ => error.into(),
        });
    }
    set.changes().iter().filter(|it| it.held).for_each(|it| note(format_args!("  {it}")));
    note_the_rest(&set);
    Ok(SUCCESS)
}

async fn list(global: &Global) -> Outcome {
    let config = config::load_to_manage(global)?;
    let saved = config.change_store()?.runs()?.into_iter();
    let saved = saved.map(|run| (run.run_id, Some(render::time(run.saved_at)), None));
    let mut runs: Vec<_> = saved.collect();
    let leases = async { Ok::<_, Failure>(config.runner()?.leases().list(Query::All).await?) };
    let leases = leases.await.inspect_err(|failure| {
        note(format_args!("warning: work in sandboxes is not listed: {}", failure.message));
    });
    for lease in leases.unwrap_or_default() {
        let Some(id) = lease.unsaved_run else { continue };
        match runs.iter_mut().find(|run| run.0 == id) {
            Some(run) => run.2 = Some(lease.sandbox.to_string()),
            None => runs.insert(0, (id, None, Some(lease.sandbox.to_string()))),
        }
    }
    let json = runs.iter().map(|(id, at, it)| json!({"id": id, "saved_at": at, "sandbox": it}));
    let cell = |text: &Option<String>| text.as_deref().unwrap_or("-").to_owned();
    let rows = runs.iter().map(|(id, at, sandbox)| [id.to_string(), cell(at), cell(sandbox)]);
    global.report(Vec::from_iter(json), || print_table(["RUN", "SAVED", "IN SANDBOX"], rows))
}

/// What an apply or an undo did, under the command's keys.
fn done(done: impl serde::Serialize, set: &ChangeSet) -> Value {
    let mut json = json!(done);
    json["workspace"] = json!(json.as_object_mut().and_then(|it| it.remove("target")));
    (json["status"], json["run_id"]) = (json!("success"), json!(set.run_id()));
    json
}

pub(crate) async fn apply(args: Apply, global: &Global) -> Outcome {
    let run = runs::introduce(&args.run, global)?;
    let config = config::load_to_manage(global)?;
    config.change_store()?.check_unclaimed(&run)?;
    let set = fetch(&run, global, ChangeLimits::default()).await?;
    if set.workspace().is_none() && args.workspace.is_none() {
        return Err(Failure::usage(
            "that run's workspace was empty; name a folder with --workspace",
        ));
    }
    let (is_to_branch, mut options) = (args.branch.is_some(), ApplyOptions::new());
    (options.branch, options.message, options.target) = (args.branch, args.message, args.workspace);
    (options.include_held, options.is_dry_run) = (args.include_held, args.dry_run);
    signals::ignore()?;
    let records = config.records()?;
    let applied = records.apply(&set, options)?;
    let check = records.get(&run).ok().and_then(|run| run.check);
    // A set of an earlier release does not say which tree was checked.
    let checked = applied.checked.or(check.as_ref().map(|_| false));
    note_applied(&applied, check.is_some_and(|it| it.is_success()));
    if global.json {
        let mut json = done(&applied, &set);
        (json["dry_run"], json["checked"]) = (json!(args.dry_run), json!(checked));
        json["skipped"] = json!(set.skipped());
        print_json(&json)?;
    } else {
        applied.changes.iter().try_for_each(print)?;
        match applied.branch.as_ref().filter(|_| is_to_branch) {
            _ if args.dry_run => print("this would be applied; nothing was changed")?,
            Some(branch) => print(format_args!("the changes are on branch {branch}"))?,
            None => print(describe_applied(&applied))?,
        }
        set.skipped().iter().for_each(|skipped| note(format_args!("skipped {skipped}")));
    }
    let own = set.branch();
    let commits = if applied.lost_commits || args.dry_run { &[] } else { set.commits() };
    let others = commits.iter().map(|it| &it.branch).filter(|it| Some(*it) != own.as_ref());
    for branch in others.collect::<std::collections::BTreeSet<_>>() {
        let state =
            if is_to_branch { "is not on it; `apply` without --branch makes" } else { "is on" };
        note(format_args!("other work of the agent's {state} {branch}"));
    }
    Ok(SUCCESS)
}

pub(crate) fn undo(args: &OneRun, global: &Global) -> Outcome {
    let config = config::load_to_manage(global)?;
    let set = config.change_store()?.load(runs::resolve(&config.records()?, &args.run)?)?;
    signals::ignore()?;
    let undone = set.undo()?;
    let Undone { target, changes, deleted_branches, reset_branches, kept_branches, .. } = &undone;
    global.report(done(&undone, &set), || {
        changes.iter().try_for_each(print)?;
        deleted_branches.iter().try_for_each(|it| print(format!("deleted branch {it}")))?;
        reset_branches.iter().try_for_each(|it| print(format!("reset branch {it}")))?;
        kept_branches
            .iter()
            .try_for_each(|it| print(format!("kept branch {it}, which has moved")))?;
        print(format_args!("took back {} in {}", count(changes.len(), "change"), target.display()))
    })
}

pub(crate) async fn fetch(
    run: &str,
    global: &Global,
    limits: ChangeLimits,
) -> Result<ChangeSet, Failure> {
    let mut config = config::load_to_manage(global)?;
    let _progress = progress::show("fetching the changes");
    // Changes that are still in a sandbox are on that run's provider.
    let own = config.records()?.get(run).ok().and_then(|it| it.provider?.parse().ok());
    config.provider = own.unwrap_or(config.provider);
    let store = config.change_store()?.with_limits(limits);
    let is_default = limits == ChangeLimits::default();
    let fetched = async {
        let runner = Runner::new(config.runner()?.leases().clone(), store.clone());
        Ok::<_, Failure>(match is_default {
            true => runner.changes(run).await?,
            false => runner.fetch_changes(run).await?,
        })
    };
    match fetched.await {
        // A saved set needs neither the provider's settings nor the lease store.
        Err(failure) if is_default && failure.kind != "busy" && store.contains(run) => {
            Ok(store.load(run)?)
        }
        fetched => fetched,
    }
}

/// Says what is not as the run had it.
pub(crate) fn note_applied(applied: &Applied, has_passed: bool) {
    if has_passed && applied.checked != Some(true) {
        note("not checked: the check passed on other files than these; run it again here");
    }
    if applied.lost_commits {
        note(
            "the agent's commits are left out, as the commit that they build on is gone; `diff` shows them",
        );
    }
}

pub(crate) fn describe_applied(applied: &Applied) -> String {
    let changes = count(applied.changes.len(), "change");
    let mut text = format!("applied {changes} to {}", applied.target.display());
    if applied.already_applied > 0 {
        text += &format!("; {} there already", applied.already_applied);
    }
    text.extend(applied.branch.iter().map(|it| format!("; the commits are on branch {it}")));
    text
}

pub(crate) fn summarize(set: &ChangeSet) {
    note(count(set.changes().len(), "change"));
    first_few(set.changes().iter(), MAX_LISTED).iter().for_each(|it| note(format!("  {it}")));
    note_the_rest(set);
}

/// What a diff cannot show.
fn note_the_rest(set: &ChangeSet) {
    for Commit { id, subject, branch, .. } in set.commits() {
        note(format_args!("  commit {id:.12} {subject} (on {branch})"));
    }
    set.skipped().iter().for_each(|skipped| note(format_args!("  skipped {skipped}")));
    note_left_behind(set);
}

pub(crate) fn note_left_behind(set: &ChangeSet) {
    let names = first_few(set.left_behind().iter().map(|path| format!("{path:?}")), 5);
    if !names.is_empty() {
        note(format_args!("  ignored, so left behind: {}", names.join(", ")));
    }
    if set.lacks_dependency_edits() {
        note(
            "  installed packages were edited there, and no lock file; the work may depend on that",
        );
    }
}

pub(crate) fn suggest(set: &ChangeSet) {
    if !set.is_empty() {
        let run = quoted(set.run_id());
        let target = if set.workspace().is_none() { " --workspace DIR" } else { "" };
        note(format_args!("review: sandlease diff {run}\napply:  sandlease apply {run}{target}"));
    }
}
